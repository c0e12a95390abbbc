"""A run replaces and removes only the files that it wrote, and a refused call changes nothing."""

import errno
import fcntl
import os
import socket

import pytest
from cohort import make_region, read_counts, read_rows, read_tree, write_field, write_regions

import histomode as hm
from histomode._output.locking import lock_directory


@pytest.fixture
def image(tmp_path):
    return write_field(tmp_path / "in" / "a.png", 2)


@pytest.fixture
def manifest(image):
    image.with_name("cohort.csv").write_text("image,patient\na.png,007\n")
    return image.with_name("cohort.csv")


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["patients.csv", "agreement.csv", "regions.csv", "a/corrected_labels.tif"])
def test_users_file_survives_rerun(image, output, run_vessels, name, overwrite):
    run_vessels(image)
    (output / name).write_text("mine")
    run_vessels(image, overwrite=overwrite)
    assert (output / name).read_text() == "mine"


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["summary.csv", "patients.csv", "report.html", "run.json"])
def test_users_file_with_needed_name_refuses_run(manifest, output, run_vessels, name, overwrite):
    output.mkdir()
    (output / name).write_text("mine")
    before = read_tree(output)
    with pytest.raises(hm.InputError, match=name):
        run_vessels(manifest=manifest, overwrite=overwrite)
    assert read_tree(output) == before


@pytest.mark.parametrize("name", ["summary.csv", "a/objects.csv"])
def test_modified_output_is_preserved_under_another_name(image, output, run_vessels, name):
    run_vessels(image)
    path, original = output / name, (output / name).read_bytes()
    path.write_bytes(original + b"my comment")
    run_vessels(image, overwrite=True)
    assert path.read_bytes() == original
    assert path.with_name(f"modified_{path.name}").read_bytes() == original + b"my comment"


def test_table_that_is_no_longer_produced_is_removed(manifest, output, run_vessels):
    run_vessels(manifest=manifest)
    manifest.write_text("image\na.png\n")
    run_vessels(manifest=manifest)
    assert not (output / "patients.csv").exists()


@pytest.mark.parametrize("name", ["patients.csv", "summary.csv"])
def test_manifest_with_name_of_output_is_refused(image, run_vessels, name):
    manifest = image.with_name(name)
    manifest.write_text("image,patient\na.png,007\n")
    before = read_tree(image.parent)
    with pytest.raises(hm.InputError, match="is an input"):
        run_vessels(manifest=manifest, output=image.parent, overwrite=True)
    assert read_tree(image.parent) == before


@pytest.mark.parametrize("use", ["input", "link", "mask"])
def test_own_output_as_input_is_refused(image, output, tmp_path, use):
    hm.run_batch("smooth", image, output=output, spatial_radius=2)
    smoothed = next(output.glob("a/smoothed.*"))
    (tmp_path / "link.tif").symlink_to(smoothed)
    inputs = {"input": smoothed, "link": tmp_path / "link.tif", "mask": image}[use]
    before = read_tree(output)
    with pytest.raises(hm.InputError, match="is an input"):
        hm.run_batch("segment", inputs, output=output, overwrite=True, mask=smoothed if use == "mask" else None)
    assert read_tree(output) == before


@pytest.mark.parametrize("size", [0, 40])
@pytest.mark.parametrize("name", ["objects.csv", "labels.tif", "objects.npz", "result.json"])
def test_truncated_result_file_is_recomputed(image, output, run_vessels, name, size):
    run_vessels(image)
    expected = (output / "a" / name).read_bytes()
    os.truncate(output / "a" / name, size)
    run_vessels(image)
    assert (output / "a" / name).read_bytes() == expected
    assert len(list(output.glob("a/modified_*"))) <= bool(size)


@pytest.mark.parametrize("size", [0, 100])
def test_overwrite_recovers_from_truncated_run_file(image, output, run_vessels, reject_first_vessel, size):
    run_vessels(image)
    reject_first_vessel(output / "a")
    os.truncate(output / "run.json", size)
    with pytest.raises(hm.InputError, match="--overwrite"):
        run_vessels(image)
    run_vessels(image, overwrite=True)
    assert read_counts(output, "corrected_count") == {"a.png": "1"}


def test_refused_run_creates_no_directory(image, output, tmp_path, run_vessels):
    roi = write_regions(tmp_path / "a.geojson", make_region(0, 50, "Tumor"))
    with pytest.raises(hm.InputError, match="matches no region"):
        run_vessels(image, roi=roi, roi_exclude="Necrosis")
    assert not output.exists()


@pytest.fixture(params=[None, errno.ENOSYS, errno.ENOLCK], ids=["flock", "ENOSYS", "ENOLCK"])
def file_system(request, monkeypatch):
    def fail(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    if request.param:
        monkeypatch.setattr(fcntl, "flock", fail)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_busy_directory_error_names_holder_and_lock_file(image, output, run_vessels, file_system):
    output.mkdir()
    expected = rf"another run .* process {os.getpid()} on {socket.gethostname()}.* delete .*\.lock"
    with lock_directory(output), pytest.raises(hm.InputError, match=expected):
        run_vessels(image)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_run_and_rerun_work_on_any_file_system(image, output, run_vessels, file_system):
    run_vessels(image)
    run_vessels(image)
    assert read_rows(output / "summary.csv")[0]["count"] == "2"
