"""A result is identified by its image's content, series, region and name, and edits follow the content."""

import hashlib
import shutil

import numpy as np
import pytest
import tifffile
from cohort import make_field, make_region, read_counts, read_rows, read_tree, write_field, write_regions

import histomode as hm


@pytest.fixture
def images(tmp_path):
    return write_field(tmp_path / "a.png", 4), write_field(tmp_path / "b.png", 3)


@pytest.fixture
def regions(tmp_path):
    """Two files, around one ring and around the others."""
    return (
        write_regions(tmp_path / "tumour.geojson", make_region(0, 55, "Tumor")),
        write_regions(tmp_path / "stroma.geojson", make_region(55, 260, "Stroma")),
    )


@pytest.fixture
def manifest(tmp_path, images, regions):
    path = tmp_path / "cohort.csv"
    path.write_text(
        "image,patient,roi,pixel_size_um,grade\n"
        "a.png,007,tumour.geojson,,II\na.png,007,stroma.geojson,,II\nb.png,8,,0.4,I\ngone.png,8,,,I\n"
    )
    return path


def read_tables(directory):
    return {path.name: path.read_text() for path in directory.glob("*.csv")}


def test_one_file_saved_with_two_regions_has_two_rows(images, regions, output):
    for name, roi in zip(("tumour", "stroma"), regions, strict=True):
        hm.count_vessels(images[0], pixel_size_um=0.5, roi=roi).save(output, name=name)
    assert read_counts(output) == {"tumour": "1", "stroma": "3"}


def test_refused_save_changes_nothing(images, regions, output):
    first, second = (hm.count_vessels(images[0], pixel_size_um=0.5, roi=roi) for roi in regions)
    first.save(output, name="tumour")
    before = read_tree(output)
    with pytest.raises(hm.InputError, match="name="):
        second.save(output, name="tumour")
    assert read_tree(output) == before


def test_one_file_run_with_two_regions_has_two_rows(images, regions, output, run_vessels):
    for roi in (*regions, *regions):
        run_vessels(images[0], roi=roi)
    assert read_counts(output) == {"a.png (roi tumour.geojson)": "1", "a.png (roi stroma.geojson)": "3"}


def test_series_of_one_file_do_not_share_edits(tmp_path, output, run_vessels, reject_first_vessel):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        writer.write(make_field(2))
        writer.write(make_field(3))
    run_vessels(path, series=0)
    reject_first_vessel(output / "a")
    assert [row["corrected_count"] for row in run_vessels(path, series=1).summary] == [1, 3]


def test_edits_follow_renamed_file(images, output, run_vessels, reject_first_vessel):
    run_vessels(*images)
    reject_first_vessel(output / "a")
    (_, row) = run_vessels(images[0].rename(images[0].with_name("c.png"))).summary[::-1]
    assert (row["image"], row["corrected_count"], "changed" in row["notes"]) == ("c.png", 3, False)


def test_edits_follow_swapped_files(images, output, tmp_path, run_vessels, reject_first_vessel):
    run_vessels(*images)
    reject_first_vessel(output / "a")
    for source, target in ((images[0], tmp_path / "x"), images[::-1], (tmp_path / "x", images[1])):
        source.rename(target)
    run_vessels(*images)
    assert read_counts(output, "edits") == {"a.png": "0", "b.png": "1"}


def test_edits_follow_image_into_added_regions(images, tmp_path, output, run_vessels, reject_first_vessel):
    write_regions(tmp_path / "two.geojson", make_region(0, 105))
    write_regions(tmp_path / "three.geojson", make_region(0, 155))
    (manifest := tmp_path / "cohort.csv").write_text("image\na.png\n")
    run_vessels(manifest=manifest)
    reject_first_vessel(output / "a")
    manifest.write_text("image,roi\na.png,two.geojson\na.png,three.geojson\n")
    summary = run_vessels(manifest=manifest).summary
    assert [(row["corrected_count"], "changed" in row["notes"]) for row in summary] == [(1, False), (2, False)]


def test_loaded_result_is_saved_with_its_edits(images, output, tmp_path, run_vessels, reject_first_vessel):
    run_vessels(images[0])
    reject_first_vessel(output / "a")
    images[0].unlink()
    hm.load_result(output).save(tmp_path / "new")
    assert read_counts(tmp_path / "new", "corrected_count") == {"a.png": "3"}


@pytest.mark.parametrize("target", ["again", "out"])
def test_config_repeats_manifest_with_added_file(manifest, output, tmp_path, run_command, reject_first_vessel, target):
    run_command("vessels --manifest cohort.csv --pixel-size-um 0.5 -o out")
    reject_first_vessel(output / "b")
    write_field(tmp_path / "c.png", 1)
    run_command("vessels c.png --pixel-size-um 0.5 -o out")
    expected = read_tables(output)
    assert [row["failed_images"] for row in read_rows(output / "patients.csv")] == ["0", "1"]
    manifest.unlink()
    assert run_command(f"vessels --config out/run.json -o {target}") == 1
    assert read_tables(tmp_path / target) == expected


def test_config_keeps_each_inputs_region(images, regions, output, tmp_path, run_command):
    run_command("vessels a.png --roi tumour.geojson --pixel-size-um 0.5 -o out")
    run_command("vessels b.png --roi stroma.geojson --pixel-size-um 0.5 -o out")
    run_command("vessels --config out -o again")
    assert read_counts(output) == {"a.png": "1", "b.png": "2"}
    assert read_tables(tmp_path / "again") == read_tables(output)


def test_config_repeats_results_saved_from_arrays(output, tmp_path):
    image = np.repeat([[10, 20, 200, 210]], 4, axis=0)
    hm.segment(image, classes=2, mask=image > 10).save(output, name="first")
    hm.run_batch("segment", config=output, output=tmp_path / "again")
    assert read_tables(tmp_path / "again") == read_tables(output)


def test_file_with_own_pixel_size_joins_manifest_run(images, tmp_path, run_vessels):
    (tmp_path / "cohort.csv").write_text("image,pixel_size_um\na.png,0.4\n")
    run_vessels(manifest=tmp_path / "cohort.csv", pixel_size_um=None)
    assert [row["pixel_size_um"] for row in run_vessels(images[1]).summary] == [0.4, 0.5]


def test_named_file_keeps_its_manifest_rows(manifest, images, output, run_vessels):
    run_vessels(manifest=manifest)
    expected = read_tables(output)
    run_vessels(*images)
    assert read_tables(output) == expected


def test_changed_earlier_input_is_recomputed(images, output, run_vessels):
    run_vessels(*images)
    write_field(images[0], 1)
    run_vessels(images[1])
    assert read_counts(output) == {"a.png": "1", "b.png": "3"}


def test_changed_input_of_saved_result_is_marked_failed(images, output, run_vessels):
    hm.count_vessels(images[0], pixel_size_um=0.5).save(output)
    write_field(images[0], 1)
    run_vessels(images[1])
    assert read_counts(output, "status") == {"a.png": "failed", "b.png": "ok"}


def test_every_region_of_changed_input_is_recomputed(images, regions, run_vessels):
    for roi in regions:
        run_vessels(images[0], roi=roi)
    write_field(images[0], 2)
    assert [row["count"] for row in run_vessels(images[0], roi=regions[0]).summary] == [1, 1]


def test_copy_with_another_name_is_another_row(images, output, tmp_path, run_vessels):
    run_vessels(images[0])
    run_vessels(shutil.copy(images[0], tmp_path / "copy.png"))
    assert read_counts(output) == {"a.png": "4", "copy.png": "4"}


def test_each_file_is_hashed_once(tmp_path, output, monkeypatch):
    paths = [tmp_path / f"p{n}" / "image.tif" for n in range(12)]
    for index, path in enumerate(paths):
        path.parent.mkdir()
        tifffile.imwrite(path, np.full((4, 4), index, np.uint8))
    hm.run_batch("segment", paths[:6], output=output)
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(
        hashlib, "file_digest", lambda file, digest: hashed.append(file.name) or file_digest(file, digest)
    )
    hm.run_batch("segment", paths[6:], output=output)
    assert sorted(hashed) == sorted(map(str, paths[6:]))


def test_save_reads_no_earlier_result_again(output, monkeypatch):
    result = hm.segment(np.eye(4), classes=2)
    for index in range(5):
        result.save(output, name=f"r{index}")
    read_names, read = [], type(result.record).read.__func__
    monkeypatch.setattr(
        type(result.record), "read", classmethod(lambda cls, path: read_names.append(path.name) or read(cls, path))
    )
    result.save(output, name="last")
    assert set(read_names) == {"last"}


@pytest.fixture
def moved_study(tmp_path, reject_first_vessel):
    """A directory with images, a region file and edited results, which has been renamed since the run."""
    study = tmp_path / "study"
    write_field(study / "images" / "a.png", 4)
    write_field(study / "images" / "b.png", 3)
    roi = write_regions(study / "tumour.geojson", make_region(0, 105, "Tumor"))
    hm.run_batch("vessels", study / "images", output=study / "out", roi=roi, pixel_size_um=0.5)
    reject_first_vessel(study / "out" / "a")
    return study.rename(tmp_path / "moved")


def test_moved_study_is_extended_with_its_earlier_rows_and_sources(moved_study):
    hm.run_batch("vessels", write_field(moved_study / "c.png", 5), output=moved_study / "out", pixel_size_um=0.5)
    assert read_counts(moved_study / "out", "corrected_count") == {"a.png": "1", "b.png": "2", "c.png": "5"}
    assert hm.find_source_files(hm.load_result(moved_study / "out" / "a")) == [moved_study / "images" / "a.png"]


def test_config_of_moved_study_finds_its_images_and_regions(moved_study, run_command, output):
    assert run_command(["vessels", "--config", "moved/out/run.json", "-o", "out"]) == 0
    assert read_counts(output, "corrected_count") == {"a.png": "1", "b.png": "2"}


def test_other_image_at_the_moved_path_is_not_taken_for_the_input(moved_study, output):
    write_field(moved_study / "images" / "b.png", 1)
    hm.run_batch("vessels", config=moved_study / "out", output=output)
    assert read_counts(output, "status") == {"a.png": "ok", "b.png": "failed"}


def test_config_with_overwrite_keeps_a_result_that_was_saved_from_an_array(output):
    hm.count_vessels(make_field(2), pixel_size_um=0.5).save(output, name="array")
    hm.run_batch("vessels", config=output, output=output, overwrite=True)
    assert read_counts(output) == {"array": "2"}
    before = read_tree(output)
    with pytest.raises(hm.InputError, match="saved from an array"):
        hm.run_batch("vessels", config=output, output=output, overwrite=True, min_size_um=9)
    assert read_tree(output) == before


def test_config_repeats_the_marker_thresholds_of_saved_results(tmp_path, output):
    y, x = np.mgrid[:60, :200]
    is_nucleus = np.hypot(y - 30, x % 40 - 20) < 12
    for name, brightness in (("dim", 40), ("bright", 2000)):
        channels = np.random.default_rng(0).poisson([100 + 900 * is_nucleus, 100 + brightness * is_nucleus])
        hm.count_nuclei(channels, channel_axis=0, channel=0, marker=1).save(output, name=name)
    hm.run_batch("nuclei", config=output, output=tmp_path / "again")
    assert read_tables(tmp_path / "again") == read_tables(output)
