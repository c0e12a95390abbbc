import io
import shutil
import signal
import socket
import sys

import httpx
import nibabel
import numpy as np
import pytest
import shapely
import tifffile
from cohort import make_field, write_field
from PIL import Image
from reviewing import (
    Client,
    count_field,
    draw_nuclei,
    open_editor,
    read_actions,
    read_summary,
    run_command,
    run_server,
    wait_until,
)

import histomode as hm
from histomode._cli.main import main
from histomode._output.job import RGB_CHANNEL
from histomode._output.locking import lock_directory
from histomode._output.source_search import SourceFinder
from histomode._results.roi import Region, Roi
from histomode._review import outlines, pixels
from histomode._review.image_session import ImageSession
from histomode._review.legends import encode_roi
from histomode._review.run_index import RunIndex
from histomode._review.table_updater import update_tables
from histomode._review.tiles import TileRequest

FULL_VIEW = {"left": 0, "top": 0, "right": 260, "bottom": 120, "downsample": 1}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """A shared server, for read-only tests."""
    with run_server(count_field(tmp_path_factory.mktemp("served"))) as client:
        yield client


def open_session(output, images=()):
    """Open the first image as the server does."""
    run = RunIndex(output).run
    finder = SourceFinder(output, images)
    return ImageSession(
        output / run.inputs[0].name, None, lambda record: finder.find_source(run, run.inputs[0], record)
    )


def render_tile(session, layer="image", *, level=0, column=0, layout=0, channel=RGB_CHANNEL, limits=None, **position):
    request = TileRequest(layout, position, level, column, 0, channel, limits)
    return np.array(Image.open(io.BytesIO(session.render_tile(layer, request).content)), int)


def test_page_has_security_headers_and_no_cookie(client):
    page = httpx.get(client.address, trust_env=False)
    assert client.address.startswith("http://127.0.0.1:")
    assert page.status_code == 200
    assert "set-cookie" not in page.headers
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "unsafe" not in page.headers["content-security-policy"]
    assert page.headers["cache-control"] == "no-store"


def test_every_request_requires_token(client):
    origin, image = client.address.partition("/?")[0], client.get_image_url()
    for path in ("page/main.js", "run", f"{image}/state", f"{image}/image/0/0/0"):
        assert client.get(path).status_code == 200
        for start in ("", "wrong/", "%C3%A9/", "/"):
            assert client.get(f"{origin}/{start}{path}").status_code == 403
    assert {client.get(f"{origin}/{query}").status_code for query in ("", "?token=", "?token=x")} == {403}
    assert client.post(f"{origin}/{image}/edits", json={"action": "set_reviewed"}).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Host": "127.0.0.1.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_foreign_host_or_origin_is_rejected(client, headers):
    assert client.get(client.address, headers=headers).status_code == 403
    assert (
        client.post(f"{client.get_image_url()}/edits", json={"action": "set_reviewed"}, headers=headers).status_code
        == 403
    )


def test_files_are_not_served_by_path(client):
    for path in ("images/field/state", "images/..%2Fout/state", "page/..%2Fapp.py", "run.json", "field/edits.json"):
        assert client.get(path).status_code == 404


@pytest.mark.parametrize(
    "body",
    [
        "[1",
        "7",
        '{"action": "paint", "points": [[1, 1]]}',
        '{"action": ["add"], "points": [[1, 1]]}',
        '{"action": "add"}',
        '{"action": "add", "points": [[NaN, 1]]}',
        '{"action": "add", "points": [["1", 1]]}',
        '{"action": "add", "points": [[1, 1, 1]]}',
        '{"action": "reject", "points": [[5, 5]]}',
        '{"action": "reject", "points": [[30, 60]], "tolerance_px": "far"}',
        '{"action": "reject", "points": [[30, 60]], "object_ids": 3}',
        '{"action": "classify", "points": [[30, 60]], "is_positive": true}',
        '{"action": "discard", "index": 0.5}',
    ],
)
def test_invalid_edit_returns_error_message(client, body):
    response = client.post(f"{client.get_image_url()}/edits", content=body)
    assert (response.status_code, list(response.json())) == (422, ["error"])
    assert client.get(f"{client.get_image_url()}/state").json()["revision"] == 0


@pytest.mark.parametrize(
    "path",
    [
        "image/0/9/0",
        "image/99/0/0",
        "image/0/0/0?channel=7",
        "image/0/0/0?low=5&high=5",
        "classes/0/0/0",
        "objects?left=nan",
    ],
)
def test_invalid_query_returns_422(client, path):
    assert client.get(f"{client.get_image_url()}/{path}").status_code == 422


def test_only_visible_objects_are_sent(client, monkeypatch):
    def get_objects(**window):
        return client.get(f"{client.get_image_url()}/objects", params=FULL_VIEW | window).json()

    assert len(get_objects()["properties"]["id"]) == 5
    single = get_objects(left=60, right=100, downsample=0.2)
    assert len(single["properties"]["id"]) == 1
    assert shapely.Polygon(np.reshape(single["vertices"], (-1, 2))).centroid.coords[0] == pytest.approx(
        (80.5, 60.5), abs=0.5
    )
    monkeypatch.setattr(outlines, "_MAX_OUTLINE_COUNT", 2)
    monkeypatch.setattr(outlines, "_MAX_DOT_COUNT", 3)
    assert (get_objects()["subsampling"], len(get_objects()["dots"])) == (2, 2 * 3)


def test_counted_objects_are_visited_by_ascending_confidence(output):
    session, order = (open_session(output), np.argsort(hm.load_result(output).objects["confidence"], kind="stable"))
    first = session.find_low_confidence_object(-1, 1)
    assert first["id"] == order[0]
    session.run_command({"action": "reject", "points": [first["point"]]})
    assert session.find_low_confidence_object(-1, 1)["id"] == order[1]
    assert session.find_low_confidence_object(1, -1) is session.find_low_confidence_object(4, 1) is None


def test_two_servers_share_edits_and_update_tables(output):
    with run_server(output) as first, run_server(output) as second:
        assert first.post_edit("reject", (30, 60)).json()["count"] == 4
        assert second.post_edit("reject", (80, 60), revision=0).json()["count"] == 3
        assert first.post_edit("undo", revision=1).status_code == 409
        assert first.get(f"{first.get_image_url()}/state").json()["count"] == 3
        wait_until(lambda: read_summary(output)["corrected_count"] == "3")


def test_edits_are_saved_during_run_and_rerun_is_detected(output, tmp_path):
    with run_server(output) as client:
        result_id = client.get(f"{client.get_image_url()}/metadata").json()["result_id"]
        with lock_directory(output):
            assert client.post_edit("reject", (30, 60)).status_code == 200
            wait_until(lambda: client.get("run").json()["tables"]["state"] == "waiting")
            assert (read_actions(output / "field"), read_summary(output)["corrected_count"]) == (["reject"], "5")
        write_field(tmp_path / "images" / "field.png", 3)
        count_field(tmp_path)
        assert client.post_edit("reject", (80, 60), result_id=result_id).status_code == 409
        assert client.get(f"{client.get_image_url()}/state").json()["count"] == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch")
def test_tables_are_updated_on_sigterm(output):
    with run_command(output) as (process, address), Client(address) as client:
        client.post_edit("reject", (30, 60))
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert read_summary(output)["corrected_count"] == "4"


def test_corrupt_log_makes_image_read_only(output):
    (output / "field" / "edits.json").write_text("{")
    state = open_session(output).get_state()
    assert (state["is_locked"], state["count"]) == (True, 5)
    assert "edits.json is" in state["notes"][0]
    assert "edits.json is" in RunIndex(output).list_images()["images"][0]["notes"][0]


def test_invalid_arguments_exit_with_error(output, tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
        cases = {"run.json": [tmp_path], "in use": [output, "--port", port], "not exist": [output, "--images", "lost"]}
        for message, arguments in cases.items():
            assert main(["review", *map(str, arguments), "--no-browser"]) == 2
            assert message in capsys.readouterr().err


def test_source_moved_with_output_directory_is_found(tmp_path):
    count_field(tmp_path / "old")
    (tmp_path / "old").rename(tmp_path / "new")
    session = open_session(tmp_path / "new" / "out")
    assert session.renderer.warning is None
    assert np.abs(render_tile(session) - make_field(5)).mean() < 2


def test_missing_or_changed_source_is_reported_and_relocatable(output, tmp_path):
    source = tmp_path / "images" / "field.png"
    write_field(tmp_path / "archive" / "a" / "field.png", 2)
    (tmp_path / "archive" / "b").mkdir()
    shutil.move(source, tmp_path / "archive" / "b")
    session = open_session(output)
    assert f"{source} is missing" in session.renderer.warning
    assert "--images" in session.renderer.warning
    assert np.abs(render_tile(session) - hm.load_result(output).overlay).mean() < 3
    assert session.run_command({"action": "reject", "points": [(30, 60)]})["count"] == 4

    write_field(source, 1)
    assert "has changed" in open_session(output).renderer.warning
    assert "differs" in open_session(output, [tmp_path / "archive" / "a"]).renderer.warning
    relocated = open_session(output, [tmp_path / "archive"])
    assert relocated.renderer.warning is None
    assert np.abs(render_tile(relocated) - make_field(5)).mean() < 2


def test_result_saved_from_array_is_editable(tmp_path):
    hm.count_vessels(make_field(3), pixel_size_um=0.5).save(tmp_path)
    session = open_session(tmp_path)
    assert "from an array" in session.renderer.warning
    assert session.run_command({"action": "add", "points": [(200, 60)]})["count"] == 4


def test_object_can_be_added_to_empty_result(tmp_path):
    hm.count_vessels(make_field(0), pixel_size_um=0.5).save(tmp_path)
    session = open_session(tmp_path)
    assert session.get_objects({}, (0, 0, 260, 120), 1)["properties"]["id"] == []
    assert session.find_low_confidence_object(-1, 1) is None
    for action, count in (("add", 1), ("reject", 0)):
        assert session.run_command({"action": action, "points": [(50, 50)]})["count"] == count
        update_tables(tmp_path)
        assert read_summary(tmp_path)["corrected_count"] == str(count)


def test_nifti_stack_is_shown_along_its_slices(tmp_path):
    nibabel.save(nibabel.Nifti1Image(draw_nuclei((60, 40, 24), [(40, 15, 12)], 7), np.eye(4)), tmp_path / "a.nii")
    hm.run_batch("nuclei", tmp_path / "a.nii", output=tmp_path / "out")
    session = open_session(tmp_path / "out")
    tile = render_tile(session, Z=12, channel=0, limits=(500.0, 600.0))
    assert (tile.shape, tile[15, 40], tile[15, 15]) == ((40, 60), 255, 0)
    assert session.renderer.layouts[0].orientation_labels == "PALR"
    vertices = np.reshape(session.get_objects({"Z": 12}, (0, 0, 60, 40), 0.1)["vertices"], (-1, 2))
    assert shapely.Polygon(vertices).centroid.coords[0] == pytest.approx((40.5, 15.5), abs=0.5)


def test_brain_mask_is_outlined(tmp_path):
    labels = np.digitize(np.linalg.norm(np.indices((48, 48, 48)) - 23.5, axis=0), [13, 18, 21])
    voxels = np.array([300, 200, 80, 0])[labels] + np.random.default_rng(0).normal(0, 4, labels.shape) * (labels < 3)
    nibabel.save(nibabel.Nifti1Image(voxels.astype(np.float32), np.diag([3, 3, 3, 1])), tmp_path / "brain.nii")
    hm.run_batch("brain", tmp_path / "brain.nii", output=tmp_path / "out", contrast="T1")
    session = open_session(tmp_path / "out")
    assert session.get_metadata()["masks"][0]["title"] == "Brain mask"
    assert np.flatnonzero(render_tile(session, "brain_mask", Z=24)[24, :, 3]).tolist() == [3, 44]


def test_channel_files_are_shown_as_one_image(tmp_path):
    for channel in (1, 2):
        tifffile.imwrite(tmp_path / f"A01_s1_w{channel}.tif", draw_nuclei((60, 90), [(30, 30 * channel)]))
    pattern = "{well}_s{site}_w{channel}.tif"
    hm.run_batch("nuclei", tmp_path, output=tmp_path / "out", name_pattern=pattern, channel=0)
    tile = render_tile(open_session(tmp_path / "out"), channel=1, limits=(500.0, 600.0))
    assert tile[30, [30, 60]].tolist() == [0, 255]


@pytest.mark.parametrize("downsample", [0.5, 1, 2, 4, 8])
def test_simplified_outline_keeps_corners_of_drawn_rectangle(downsample):
    jagged_top = [(x, x // 2 % 2) for x in range(0, 30, 2)]
    rectangle = shapely.Polygon([*jagged_top, (200, 0), (200, 100), (0, 100)])
    vertices = outlines.encode_polygons([rectangle], downsample)["vertices"]
    assert shapely.Polygon(np.reshape(vertices, (-1, 2))).area == pytest.approx(rectangle.area, rel=0.01)


def test_notes_and_protocol_follow_excluded_hot_spots(tmp_path):
    output = count_field(tmp_path, hot_spot_area_mm2=0.001, hot_spot_number=3)
    session = open_session(output)
    assert "the 3 densest" in session.get_state()["protocols"][0]
    session.run_command({"action": "exclude", "points": [(70, 0), (260, 0), (260, 120), (70, 120)]})
    update_tables(output)
    state = session.get_state()
    assert "the densest circle" in state["protocols"][0]
    assert state["notes"][-1].code == "too_few_hot_spots"


def test_live_density_matches_tables_with_roi(tmp_path):
    (tmp_path / "roi.geojson").write_text(shapely.to_geojson(shapely.box(0, 0, 200, 120)))
    output = count_field(tmp_path, roi=tmp_path / "roi.geojson")
    session = open_session(output)
    assert min(session.get_plane(0, {})["roi"]["outside"]["vertices"][::2]) == 200
    with pytest.raises(hm.InputError, match="regions of interest"):
        session.run_command({"action": "add", "points": [(230, 60)]})
    original = session.render_density_map()
    state = session.run_command({"action": "exclude", "points": [(0, 0), (60, 0), (50, 120), (0, 120)]})
    assert state["density"] == hm.load_result(output).corrected.density_per_mm2
    assert session.render_density_map()["png"] != original["png"]


def test_image_list_has_failed_inputs_and_review_status(output, tmp_path):
    (tmp_path / "empty.png").touch()
    hm.run_batch("vessels", tmp_path / "empty.png", output=output, pixel_size_um=0.5)
    run_index = RunIndex(output)
    assert [(image["count"], image["is_failed"]) for image in run_index.list_images()["images"]] == [
        (5, False),
        (None, True),
    ]
    open_editor(output / "field").set_reviewed(True)
    assert run_index.list_images()["images"][0]["is_reviewed"]


def test_contrast_and_class_tiles_of_16_bit_stack(tmp_path):
    stack = np.zeros((3, 2, 40, 50), np.uint16) + 1000
    stack[2, 1, :, 25:] = 3000
    tifffile.imwrite(tmp_path / "stack.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    hm.run_batch("segment", tmp_path / "stack.tif", output=tmp_path / "out", classes=2, channel=1)
    session = open_session(tmp_path / "out")
    metadata = session.get_metadata()
    assert (metadata["image"]["channel"], metadata["is_editable"]) == (1, False)
    assert session.renderer.measure_contrast(1)["max"] == 3000
    assert render_tile(session, Z=2, channel=1, limits=(0, 5100))[0, 24:26].tolist() == [50, 150]
    colours = [[*entry["colour"], 255] for entry in session.get_plane(0, {})["classes"]]
    assert render_tile(session, "classes", Z=2)[0, 24:26].tolist() == colours
    assert render_tile(session, "classes", Z=1)[0, 25].tolist() == colours[0]


@pytest.mark.parametrize("directions", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, 1], [1, -1]]])
def test_anatomical_views_are_independent_of_storage_order(tmp_path, directions):
    volume = np.zeros((10, 12, 8), np.int16)
    volume[5:, 6:, 4:] = 100  # Right, anterior and superior.
    scan = nibabel.Nifti1Image(volume, np.diag([1, 1, 2, 1])).as_reoriented(np.array(directions))
    nibabel.save(scan, tmp_path / "scan.nii")
    hm.run_batch("segment", tmp_path / "scan.nii", output=tmp_path / "out", classes=2)
    session = open_session(tmp_path / "out")
    sizes = session.get_metadata()["image"]["sizes"]
    bright = np.argwhere(np.asarray(scan.dataobj))[0]
    for layout, (height, width) in enumerate([(12, 10), (16, 10), (16, 12)]):
        expected = np.zeros((height, width))
        expected[: height // 2, : width // 2] = 255
        position = dict(zip(sizes, bright.tolist(), strict=True))
        assert np.array_equal(render_tile(session, layout=layout, channel=0, limits=(0, 100), **position), expected)


@pytest.mark.parametrize("levels", [1, 2])
def test_windowed_tiles_match_in_memory_tiles(tmp_path, monkeypatch, levels):
    y, x = np.mgrid[:333, :2049]
    ramps = (128 + 100 * np.sin(x / 150) * np.cos(y / 90)).astype(np.uint8)
    with tifffile.TiffWriter(tmp_path / "wide.ome.tif") as file:
        file.write(ramps, tile=(128, 128), subifds=levels - 1)
        for _ in range(1, levels):
            file.write(ramps[::2, ::2], tile=(128, 128), subfiletype=1)
    hm.run_batch("segment", tmp_path / "wide.ome.tif", output=tmp_path / "out", classes=2)
    in_memory = open_session(tmp_path / "out")
    in_memory.get_metadata()
    monkeypatch.setattr(pixels, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(pixels, "_MAX_OVERVIEW_SIZE_PX", 300)
    windowed = open_session(tmp_path / "out")
    for level, column in ((0, 1), (0, 4), (1, 2), (2, 0), (2, 1), (3, 0)):
        first, second = (
            render_tile(s, level=level, column=column, channel=0, limits=(0, 255)) for s in (in_memory, windowed)
        )
        assert np.abs(first - second).max() <= 8


def test_labels_of_adjacent_regions_are_each_inside_their_own():
    boxes = shapely.box(0, 0, 80, 160), shapely.box(80, 0, 160, 160)
    roi = Roi(tuple(Region(name, box, False) for name, box in zip(("Tumor", "Stroma"), boxes, strict=True)), (160, 160))
    points = shapely.points(encode_roi(roi, 0)["regions"]["properties"]["label_point"])
    assert shapely.contains(boxes, points).all()
