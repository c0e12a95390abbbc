"""The widgets in a real viewer. On Linux these tests need a display: ``xvfb-run python -m pytest``."""

import gc
import os
import sys
import threading
import time

import numpy as np
import pytest
import tifffile
from brain_phantom import make_scan
from image_files import make_noise, write_nifti
from scanner import make_slide, make_stained_section, write_slide

import histomode as hm
from histomode._core.progress import report_progress

if sys.platform == "linux" and not os.environ.get("DISPLAY"):
    pytest.skip("no display", allow_module_level=True)

import napari
from qtpy.QtCore import QEvent, Qt
from qtpy.QtTest import QTest
from qtpy.QtWidgets import QApplication, QComboBox

from histomode._napari import reader, task_panel, views

TIMEOUT_S = 300  # A job may have to compile.


@pytest.fixture(scope="module")
def shared_viewer():
    viewer = napari.Viewer()
    gc.freeze()  # napari collects garbage whenever it removes a layer.
    yield viewer
    gc.unfreeze()
    viewer.close()


@pytest.fixture
def viewer(shared_viewer):
    yield shared_viewer
    for widget in list(shared_viewer.window.dock_widgets.values()):
        shared_viewer.window.remove_dock_widget(widget)
        widget.deleteLater()
    QApplication.sendPostedEvents(None, QEvent.Type.DeferredDelete)
    # napari deletes OpenGL objects without making its context current, after which Mesa can crash.
    shared_viewer.window._qt_viewer.canvas.native.makeCurrent()
    shared_viewer.layers.clear()


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        QApplication.processEvents()
        time.sleep(0.01)


def open_widget(viewer, title):
    return viewer.window.add_plugin_dock_widget("histomode", title)[1]


def run_widget(widget, **texts):
    """Type `texts` into the fields, click Run, and return the message."""
    for name, text in texts.items():
        editor = widget.form.editors[name]
        (editor.setCurrentText if isinstance(editor, QComboBox) else editor.setText)(text)
    widget.run_button.click()
    return wait_for_message(widget)


def wait_for_message(widget):
    wait_until(lambda: not widget.task_panel.is_running)
    return widget.task_panel.message.text()


def test_demo_vessels_equal_those_of_the_library(viewer):
    viewer.open_sample("histomode", "demo")
    run_widget(open_widget(viewer, "Count vessels"))
    np.testing.assert_array_equal(viewer.layers[-1].data, hm.count_vessels(hm.make_demo_field()[0]).labels)


def test_slide_gives_multiscale_labels_and_hot_spots(viewer, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(views, "_MAX_SINGLE_SCALE_PX", 1000)
    viewer.open(write_slide(tmp_path / "a.tif", make_slide((4200, 4200), np.s_[:900, :900])), plugin="histomode")
    widget = open_widget(viewer, "Count vessels")
    run_widget(widget, size_limit_gb="0.05", hot_spot_area_mm2="0.02")
    actual = [(layer.name, layer.multiscale) for layer in viewer.layers]
    assert actual == [("a.tif", True), ("vessels (a.tif)", True), ("hot spots (a.tif)", False)]


def test_rerun_updates_the_hot_spots(viewer):
    viewer.add_image(make_stained_section(), scale=(0.5, 0.5), units="um")
    widget = open_widget(viewer, "Count vessels")
    for count, area_mm2 in [("1", "0.02"), ("3", "0.01")]:
        run_widget(widget, hot_spot_number=count, hot_spot_area_mm2=area_mm2)
    [layer], spots = viewer.layers[2:], widget.output.result.hot_spots
    actual = np.column_stack([layer.data, layer.size / 2, layer.text.values.astype(int)])
    np.testing.assert_allclose(actual, [(s.y_px, s.x_px, s.radius_px, s.count) for s in spots], rtol=1e-5)


def test_nuclei_are_counted_in_the_dna_channel_whichever_is_selected(viewer, cells_path):
    viewer.open(cells_path, plugin="histomode")
    assert run_widget(open_widget(viewer, "Count nuclei")).startswith("3 nuclei")


def test_threshold_uses_the_selected_channel(viewer, cells_path, cells):
    widget = open_widget(viewer, "Threshold")
    viewer.layers.selection.active = viewer.open(cells_path, plugin="histomode")[0]
    run_widget(widget, method="otsu")
    np.testing.assert_array_equal(viewer.layers[-1].data > 0, cells[0] > 1000)


def test_choosing_a_threshold_method_applies_it(viewer, cells):
    viewer.add_image(cells[0], name="a")
    widget = open_widget(viewer, "Threshold")
    QTest.keyClick(widget.form.editors["method"], Qt.Key.Key_Down)
    wait_for_message(widget)
    assert viewer.layers[-1].name == "slmhq (a)"


def test_enter_key_runs_the_job(viewer, cells):
    viewer.add_image(cells[0])
    widget = open_widget(viewer, "Count nuclei")
    QTest.keyClick(widget.form.editors["diameter_px"], Qt.Key.Key_Return)
    assert wait_for_message(widget).startswith("3 nuclei")


def test_brain_labels_align_with_a_reoriented_scan(viewer, tmp_path):
    scan = np.pad(make_scan(), [(0, 3), (0, 5), (0, 7)])
    [layer] = viewer.open(write_nifti(tmp_path / "a.nii", scan, np.diag([2.0, -2, 2, 1])), plugin="histomode")
    run_widget(open_widget(viewer, "Segment brain"))
    np.testing.assert_array_equal(viewer.layers[-1].data > 0, layer.data > 0)


def test_mask_layer_aligns_with_a_reoriented_scan(viewer, tmp_path):
    [layer] = viewer.open(write_nifti(tmp_path / "a.nii", make_noise((9, 9, 9))), plugin="histomode")
    mask = viewer.add_labels(make_noise((9, 9, 9), seed=1) % 2, name="m", scale=layer.scale, units=layer.units)
    run_widget(open_widget(viewer, "Segment"), classes="2", mask="m")
    np.testing.assert_array_equal(viewer.layers[-1].data > 0, mask.data > 0)


def test_smooth_returns_one_layer_per_channel(viewer, cells_path):
    viewer.open(cells_path, plugin="histomode")
    run_widget(open_widget(viewer, "Smooth"), channel="", spatial_radius="2")
    actual = [layer.data for layer in viewer.layers[2:]]
    np.testing.assert_array_equal(actual, hm.smooth(cells_path, spatial_radius=2).image)


@pytest.mark.parametrize(("units", "expected_um"), [("nm", 0.25), (None, None)])
def test_scale_is_a_pixel_size_only_with_units(units, expected_um, viewer, cells):
    viewer.add_image(cells[0], scale=(250, 250), units=units)
    run_widget(widget := open_widget(viewer, "Count nuclei"))
    assert widget.output.result.summary["pixel_size_um"] == expected_um


def test_labels_have_the_transform_of_their_image(viewer, cells):
    layer = viewer.add_image(cells[0], scale=(2, 3), translate=(5, 7), rotate=30)
    run_widget(open_widget(viewer, "Segment"))
    np.testing.assert_allclose(viewer.layers[-1].data_to_world((9, 4)), layer.data_to_world((9, 4)))


def test_axes_field_names_the_channel_axis(viewer, cells):
    viewer.add_image(cells)
    (widget := open_widget(viewer, "Segment")).axes_edit.setText("cyx")
    run_widget(widget, channel="1", classes="2")
    np.testing.assert_array_equal(viewer.layers[-1].data == 2, [cells[1] > 1000] * 2)


def test_another_layer_serves_as_a_channel(viewer, cells):
    viewer.add_image(cells, channel_axis=0, name=["DNA", "EdU"])
    run_widget(widget := open_widget(viewer, "Count nuclei"), channel="DNA")
    assert widget.output.result.count == 3


def test_pixels_changed_in_memory_are_used_instead_of_the_file(viewer, cells_path):
    viewer.open(cells_path, plugin="histomode")[0].data[:, 90:] = 100
    assert run_widget(open_widget(viewer, "Count nuclei")).startswith("2 nuclei")


def test_file_changed_on_disk_is_not_used(viewer, cells_path, cells):
    viewer.open(cells_path, plugin="histomode")
    tifffile.imwrite(cells_path, cells[1])
    assert run_widget(open_widget(viewer, "Count nuclei")).startswith("3 nuclei")


@pytest.mark.parametrize("max_in_memory_bytes", [0, 10**9])
def test_changed_scale_is_used(max_in_memory_bytes, viewer, cells_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_IN_MEMORY_BYTES", max_in_memory_bytes)
    viewer.open(cells_path, plugin="histomode")[-1].scale = (2, 2)
    run_widget(widget := open_widget(viewer, "Count nuclei"))
    assert widget.output.result.summary["pixel_size_um"] == 2


@pytest.mark.parametrize(
    ("change_layer", "expected_layer_count"),
    [
        (lambda layer: None, 2),
        (lambda layer: layer.paint((5, 5), 9), 3),
        (lambda layer: setattr(layer, "name", "a"), 3),
    ],
    ids=["unchanged", "painted", "renamed"],
)
def test_rerun_replaces_only_unchanged_output(change_layer, expected_layer_count, viewer, cells):
    viewer.add_image(cells[0])
    run_widget(widget := open_widget(viewer, "Segment"))
    change_layer(viewer.layers[-1])
    run_widget(widget, classes="3")
    assert len(viewer.layers) == expected_layer_count


def test_rerun_updates_the_labels_and_keeps_their_display_settings(viewer, cells):
    viewer.add_image(cells[0])
    run_widget(widget := open_widget(viewer, "Segment"), classes="2")
    viewer.layers[-1].opacity = 0.2
    run_widget(widget, classes="3")
    layer = viewer.layers[-1]
    assert (layer.data.max(), len(layer.features), len(layer.colormap.colors), layer.opacity) == (3, 4, 4, 0.2)


def test_saved_result_records_its_input_file(viewer, cells_path, tmp_path):
    viewer.open(cells_path, plugin="histomode")
    run_widget(widget := open_widget(viewer, "Count nuclei"))
    widget.save_result(str(tmp_path / "out"))
    wait_for_message(widget)
    assert hm.find_source_files(hm.load_result(tmp_path / "out")) == [cells_path]


def test_clicking_a_table_row_selects_its_object(viewer, cells):
    viewer.add_image(cells[0])
    run_widget(widget := open_widget(viewer, "Count nuclei"))
    widget.table_button.click()
    viewer.window.dock_widgets["Features table widget (napari)"].table.selectRow(3)
    assert viewer.layers[-1].selected_label == viewer.layers[-1].features["label"][3]


def test_series_widget_opens_another_image(viewer, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "show_info", print)
    with tifffile.TiffWriter(tmp_path / "a.tif", ome=True) as writer:
        for shape in [(8, 9), (6, 7)]:
            writer.write(make_noise(shape))
    viewer.open(tmp_path / "a.tif", plugin="histomode")
    wait_for_message(widget := open_widget(viewer, "Open series"))
    widget.series_list.activated.emit(widget.series_list.model().index(1))
    wait_for_message(widget)
    assert viewer.layers[-1].data.shape == (6, 7)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"classes": "many"}, "Classes is 'many'"),
        ({"classes": "999"}, "“Classes” is 999"),
        ({"mask": "absent"}, "no such file"),
    ],
)
def test_invalid_option_is_shown_as_a_message(texts, expected, viewer, cells):
    viewer.add_image(cells[0])
    assert expected in run_widget(open_widget(viewer, "Segment"), **texts)


def test_run_without_an_image_is_shown_as_a_message(viewer):
    assert "there is no image layer" in run_widget(open_widget(viewer, "Smooth"))


def test_unexpected_exception_is_shown_as_a_message(viewer, cells, monkeypatch):
    monkeypatch.setattr(task_panel.notification_manager, "receive_error", lambda *arguments: None)
    viewer.add_image(cells[0])
    widget = open_widget(viewer, "Smooth")
    monkeypatch.setattr(hm, "smooth", lambda image: 1 / 0)
    assert run_widget(widget).startswith("ZeroDivisionError")


@pytest.fixture
def blocked_widget(viewer, cells, monkeypatch):
    """A widget whose job reports 40% until it is cancelled, and an event that is set when the job stops."""

    def report_forever(image):
        try:
            while True:
                report_progress(0.4)
                time.sleep(0.01)
        finally:
            stopped.set()

    stopped = threading.Event()
    viewer.add_image(cells[0])
    widget = open_widget(viewer, "Smooth")
    monkeypatch.setattr(hm, "smooth", report_forever)
    widget.run_button.click()
    wait_until(lambda: widget.task_panel.progress_bar.value() == 40)
    return widget, stopped


def test_cancel_stops_a_job_that_reports_progress(blocked_widget):
    widget, stopped = blocked_widget
    widget.task_panel.cancel_button.click()
    assert stopped.wait(10)


def test_closing_the_widget_stops_its_job(blocked_widget):
    widget, stopped = blocked_widget
    widget.parent().destroyOnClose()
    assert stopped.wait(10)
