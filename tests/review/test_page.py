"""The page in a real browser, against the real server."""

import itertools

import numpy as np
import pytest
import shapely
import tifffile
from cohort import read_rows, write_field
from reviewing import (
    count_field,
    count_marked_nuclei,
    draw_nuclei,
    open_editor,
    read_actions,
    read_summary,
    run_command,
    run_job,
    run_server,
    wait_until,
    write_regions,
)

import histomode as hm
from histomode._output.locking import lock_directory

in_both_browsers = pytest.mark.parametrize("open_tab", ["chromium", "firefox"], indirect=True)
IMAGE_CANVAS = "#viewer canvas"


def wait_until_still(tab):
    viewport = "OpenSeadragon.getViewer('viewer').viewport"
    wait_until(lambda: tab.evaluate(f"{viewport}.getZoom() === {viewport}.getZoom(true)"))


@in_both_browsers
def test_edits_survive_reload_and_kill_and_update_tables(open_tab, tmp_path):
    output = count_field(tmp_path)
    # The lock prevents a table update before the kill.
    with lock_directory(output), run_command(output) as (process, address):
        tab = open_tab(address).wait_until_open()
        for count, edit_count in ((4, 1), (5, 2), (4, 3)):
            tab.click(30, 60)
            tab.expect_count(count, edit_count)
            assert len(read_actions(output / "field")) == edit_count
        tab.press("a")
        tab.click(55, 100)
        tab.expect_count(5, 4)
        tab.drag((100, 10), (120, 10), (120, 30), (100, 30))
        tab.expect_count(6, 5)
        tab.press("m")
        tab.click(80, 60)
        tab.click(130, 60)
        tab.expect_count(5, 6)
        tab.press("s")
        tab.drag((180, 35), (180, 85))
        tab.expect_count(6, 7)
        tab.press("m")
        tab.drag((165, 60), (195, 60))
        tab.expect_count(5, 8)
        tab.press("Control+z")
        tab.expect_count(6, 7)
        tab.press("x")
        tab.drag((205, 5), (255, 5), (255, 115), (205, 115))
        tab.expect_count(5, 8)
        tab.press("Control+z")
        tab.expect_count(6, 7)

        tab = open_tab(address).wait_until_open()
        tab.expect_count(6, 7)
        tab.press("Control+Shift+z")
        tab.expect_count(5, 8)
        process.kill()
        process.wait()
        tab.click(180, 60)
        tab.expect_text("#banner", "server has stopped")
        tab.expect_count(5, 8)
    assert read_summary(output)["edits"] == "0"

    with run_command(output) as (_, address):
        tab = open_tab(address).wait_until_open()
        tab.expect_count(5, 8)
        wait_until(lambda: read_summary(output)["edits"] == "8")
        tab.click(30, 60)
        tab.expect_count(6, 9)
        density = tab.query("#live-density", "e.textContent")
        tab.press("r")
        tab.expect_text("#progress-text", "1 of 1 reviewed")
        wait_until(lambda: read_summary(output)["reviewed"] == "True")
    row = read_summary(output)
    assert (row["count"], row["corrected_count"]) == ("5", "6")
    assert f"{float(row['corrected_density_per_mm2']):,.1f}" == density
    assert [row["edited"] for row in read_rows(output / "field" / "corrected_objects.csv")] == ["0"] + ["1"] * 5


def test_two_tabs_share_edits_and_names_are_escaped(open_tab, tmp_path):
    name, patient = "a&amp;b 'é'.png", "<img src=x onerror=alert(1)>"
    write_field(tmp_path / name, 5)
    write_field(tmp_path / "second.png", 2)
    manifest = tmp_path / "cohort.csv"
    manifest.write_text(f"image,patient\n{name},{patient}\nsecond.png,2\n<b>.png,3\n", encoding="utf-8")
    output = tmp_path / "out"
    hm.run_batch("vessels", manifest=manifest, output=output, pixel_size_um=0.5)
    with run_server(output) as client:
        first, second = (open_tab(client.address).wait_until_open() for _ in range(2))
        first.expect_text("#name", name)
        first.expect_text("#patient", patient)
        assert first.query("#images img, aside img", "e === null")
        first.click(30, 60)
        first.expect_count(4, 1)
        second.click(80, 60)
        second.expect_count(3, 2)
        first.expect_count(3, 2)

        first.press("Enter")
        first.expect_text("#name", "second.png")
        first.expect_text("#progress-text", "1 of 2 reviewed, 1 failed")
        first.wait_until_open()
        first.press("n", "Delete")
        first.expect_count(1, 1)
        first.press("ArrowDown")
        first.expect_text("#placeholder", "<b>.png has no result")
    assert [row["corrected_count"] for row in read_rows(output / "patients.csv")] == ["3", "1", ""]


@in_both_browsers
def test_each_corner_of_viewer_takes_clicks(open_tab, tmp_path):
    output = run_job(tmp_path, "nuclei", draw_nuclei((900, 900), [(20, 20), (20, 60)]), "YX")
    with run_server(output) as client:
        for index, size in enumerate([(1500, 900), (820, 640)]):
            tab = open_tab(client.address, size=size).wait_until_open()
            tab.press("a")
            x, y, width, height = tab.get_rectangle("#viewer")
            tab.press(*"=" * (1 + index))  # The image then fills the viewer.
            wait_until_still(tab)
            for dx, dy in itertools.product((20, width - 20), (20, height - 20)):
                tab.move_pointer([(x + dx, y + dy)])
            tab.expect_count(6 + 4 * index, 4 + 4 * index)


@in_both_browsers
def test_delete_rejects_only_visible_object(open_tab, tmp_path):
    frame = draw_nuclei((120, 900), [(60, 410), (60, 450), (60, 490)])
    output = run_job(tmp_path, "nuclei", np.stack([frame, frame]), "TYX")
    with run_server(output) as client:
        tab = open_tab(client.address).wait_until_open()
        for keys in ([".", ","], ["Shift+ArrowRight"] * 3, []):
            tab.query("#toast", "e.hidden = true")
            previous = tab.query("#confidence", "e.textContent")
            tab.press("n")
            wait_until(lambda old=previous: tab.query("#confidence", "e.textContent") not in ("", old))
            tab.press(*keys, "Delete")
            if keys:
                tab.expect_text("#toast", "No framed object")
        tab.expect_count(5, 1)


def test_undo_shows_frame_of_its_edit(open_tab, tmp_path):
    frame = draw_nuclei((60, 120), [(30, 30), (30, 90)])
    output = run_job(tmp_path, "nuclei", np.stack([frame, frame]), "TYX")
    open_editor(output / "image").add_edit("reject", [(30, 30, 1)])
    with run_server(output) as client:
        tab = open_tab(client.address).wait_until_open()
        tab.press("Control+z")
        tab.expect_text("#toast", "Undone: reject")
        tab.expect_text("#planes", "2 of 2")


def test_double_click_discards_one_edit_and_undo_restores_it(open_tab, output, tmp_path):
    editor = open_editor(output / "field")
    for x in (180, 230, 30):
        editor.add_edit("reject", [(x, 60)])
    write_field(tmp_path / "images" / "field.png", 3)
    with run_server(count_field(tmp_path)) as client:
        tab = open_tab(client.address).wait_until_open()
        x, y, width, height = tab.get_rectangle("#unapplied button + button")
        tab.page.mouse.dblclick(x + width / 2, y + height / 2, delay=100)
        tab.expect_count(2, 2)
        tab.press("Control+z")
        tab.expect_count(2, 3)


def test_repeated_click_from_stale_tab_changes_nothing(open_tab, tmp_path):
    output = run_job(tmp_path, "nuclei", draw_nuclei((400, 900), [(200, 440), (200, 460)]), "YX")
    with run_server(output) as client:
        tab = open_tab(client.address, (400, 900)).wait_until_open()
        held_requests = []
        tab.page.route(
            "**/run?*", lambda route: held_requests.append(route)
        )  # The tab no longer learns of other edits.
        tab.page.wait_for_event("request", lambda request: "/run?" in request.url)
        client.post_edit("reject", (440, 200)).raise_for_status()
        # Without its 5 s timer, only a successful edit hides the error.
        tab.evaluate("void (set => window.setTimeout = (task, ms) => ms >= 5000 ? 0 : set(task, ms))(setTimeout)")
        tab.click(446, 200)
        tab.expect_text("#toast", "Not saved: that object is no longer counted")
        assert read_actions(output / "image") == ["reject"]
        tab.press("a")
        tab.click(100, 100)
        tab.expect_count(2, 2)
        wait_until(lambda: tab.query("#toast", "e.hidden"))
        for route in held_requests:
            route.abort()


@in_both_browsers
def test_channel_contrast_and_shortcuts_persist(open_tab, tmp_path):
    channels = np.stack([draw_nuclei((60, 80), [(30, 40)]), np.full((60, 80), 3000, np.uint16)])
    for name in ("a", "b"):
        tifffile.imwrite(tmp_path / f"{name}.tif", channels, imagej=True, metadata={"axes": "CYX"})
    hm.run_batch("nuclei", tmp_path, output=tmp_path / "out", channel=0)
    with run_server(tmp_path / "out") as client:
        tab = open_tab(client.address, (60, 80)).wait_until_open()
        tab.query("#channel", "e.focus()")
        tab.press("ArrowDown")
        wait_until(lambda: tab.query("#low-value", "e.value") == "3000")
        tab.query("#low-value", "(e.focus(), e.select())")
        tab.press("0", "Enter", "j")
        tab.expect_text("#name", "b.tif")
        tab.wait_until_open()
        wait_until(lambda: tab.read_pixel(10, 10, IMAGE_CANVAS) == [128, 128, 128, 255])


def test_classes_and_thresholds_follow_frame(open_tab, tmp_path):
    frames = np.full((2, 60, 80), 1000, np.uint16)
    frames[0, :, 60:], frames[1, :, 20:], frames[1, :, 40:] = 2000, 1500, 4000
    with run_server(run_job(tmp_path, "segment", frames, "TYX", classes=2)) as client:
        tab = open_tab(client.address, (60, 80)).wait_until_open()
        tab.expect_text("#classes", "up to 1500")
        wait_until(lambda: (pixel := tab.read_pixel(50, 30, IMAGE_CANVAS))[2] > pixel[0] > 0)
        tab.press(".")
        tab.expect_text("#classes", "up to 2625")
        tab.expect_text("#charts", "log₁₀")
        wait_until(lambda: (pixel := tab.read_pixel(50, 30, IMAGE_CANVAS))[0] > pixel[2] > 100)
        tab.press("o")
        wait_until(lambda: tab.read_pixel(50, 30, IMAGE_CANVAS) == [255] * 4)


@in_both_browsers
def test_controls_fit_narrow_windows(open_tab, output):
    with run_server(output) as client:
        for width in (700, 1000, 1280):
            tab = open_tab(client.address, size=(width, 700)).wait_until_open()
            for selector in ("aside", "#reviewed", "#legend", "#fit", "#images"):
                x, y, dx, dy = tab.get_rectangle(selector)
                assert 0 <= x < x + dx <= tab.evaluate("innerWidth"), (width, selector)
                assert 0 <= y < y + dy <= tab.evaluate("innerHeight"), (width, selector)


def test_escape_clears_filter(open_tab, output, tmp_path):
    hm.run_batch("vessels", write_field(tmp_path / "other.png", 2), output=output, pixel_size_um=0.5)
    with run_server(output) as client:
        tab = open_tab(client.address).wait_until_open()
        tab.click_element("#filter")
        tab.press("z")
        assert tab.query("#images", "e.innerText") == ""
        tab.press("Escape", "j")
        tab.expect_text("#name", "other.png")


def test_neighbours_get_different_colours_on_request(open_tab, tmp_path):
    output = run_job(tmp_path, "nuclei", draw_nuclei((60, 120), [(30, 50), (30, 70)]), "YX")
    with run_server(output) as client:
        tab = open_tab(client.address, (60, 120)).wait_until_open()
        tab.press("i")
        wait_until(lambda: (left := tab.read_pixel(50, 30))[3] > 0 and left != tab.read_pixel(70, 30))


def test_click_changes_marker_class(open_tab, tmp_path):
    with run_server(output := count_marked_nuclei(tmp_path)) as client:
        tab = open_tab(client.address, (100, 180)).wait_until_open()
        tab.expect_text("#positive-fraction", "20.0%")
        tab.press("c")
        tab.click(90, 30)
        tab.expect_text("#positive-fraction", "30.0%")
    row = read_summary(output)
    assert (row["positive_count"], row["corrected_positive_count"]) == ("2", "3")


def test_region_table_follows_edits(open_tab, tmp_path):
    regions = {"Tumor": shapely.box(0, 0, 105, 120), "<b>Stroma": shapely.box(105, 0, 260, 120)}
    with run_server(count_field(tmp_path, roi=write_regions(tmp_path / "roi.geojson", **regions))) as client:
        tab = open_tab(client.address).wait_until_open()
        tab.expect_text("#regions", "<b>Stroma3")
        tab.click(180, 60)
        tab.expect_text("#regions", "<b>Stroma2")
