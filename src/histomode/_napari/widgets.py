"""The widgets of the five jobs and of the threshold methods."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from qtpy.QtWidgets import QFileDialog, QHBoxLayout, QPushButton, QVBoxLayout, QWidget

import histomode as hm
from histomode._napari.form import make_form_layout
from histomode._napari.function_widget import FunctionWidget, Output
from histomode._napari.inputs import LayerInput
from histomode._napari.layers import RESULT_KEY, make_colourmap, make_features, make_labels_layer, make_result_layers
from histomode._napari.parameters import Parameter, format_label, list_parameters
from histomode._napari.task_panel import make_label

_FOREGROUND_COLOUR = (255, 0, 0)
_MAX_SUMMARY_CHARACTERS = 24  # A longer value gets a row of its own.


class JobWidget(FunctionWidget):
    """Runs a job, lists its summary, and saves its result."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.output = Output([], "")
        self.table_button, self.save_button = QPushButton("Show table"), QPushButton("Save result…")
        self.save_button.setToolTip("Write the labels, tables and report as computed, without painted changes.")
        self.table_button.clicked.connect(self._show_table)
        self.save_button.clicked.connect(self._choose_output_directory)
        buttons, self.summary_layout, self._result_panel = QHBoxLayout(), make_form_layout(), QWidget()
        buttons.addWidget(self.table_button)
        buttons.addWidget(self.save_button)
        layout = QVBoxLayout(self._result_panel)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(buttons)
        layout.addLayout(self.summary_layout)
        self.summary_layout.setVerticalSpacing(0)
        self.content_layout.insertWidget(self.content_layout.count() - 1, self._result_panel)
        self._result_panel.hide()

    def run(self) -> None:
        self._result_panel.hide()
        super().run()

    def compute_output(self, layer_input: LayerInput, options: dict[str, Any]) -> Output:
        result = self.function(**layer_input.make_job_arguments(options))
        name = format_input_name(layer_input, options)
        layers = make_result_layers(result, name, layer_input.layout, layer_input.transform)
        lines = [hm.describe_result(result).summary_line, *(f"Note: {note}" for note in result.notes)]
        return Output(layers, "\n\n".join(lines), result, layer_input.name)

    def show_output(self, input_id: str, output: Output) -> None:
        super().show_output(input_id, output)
        assert output.result
        self.output = output
        while self.summary_layout.rowCount():
            self.summary_layout.removeRow(0)
        for name, value in output.result.summary.items():
            if value is None:
                continue
            label, text = make_label(), format_value(value)
            if len(text) > _MAX_SUMMARY_CHARACTERS:
                text = f"{format_label(name)}: {text}"
                self.summary_layout.addRow(label)
            else:
                self.summary_layout.addRow(format_label(name), label)
            label.setText(text)
        self.table_button.setVisible(output.layers[0][2] == "labels")
        self._result_panel.show()

    def save_result(self, output_directory: str) -> None:
        """Add the latest result to `output_directory`, off the UI thread."""
        output, panel = self.output, self.task_panel
        assert output.result
        task = partial(output.result.save, output_directory, name=output.input_name)
        panel.start_task(task, lambda path: panel.show_message(f"{output.message}\n\nSaved in {path}"))

    def _choose_output_directory(self) -> None:
        if output_directory := QFileDialog.getExistingDirectory(self, "Output directory"):
            self.save_result(output_directory)

    def _show_table(self) -> None:
        for layer in self.viewer.layers:
            if layer.metadata.get(RESULT_KEY) is self.output.result:
                self.viewer.layers.selection.active = layer
        dock, _ = self.viewer.window.add_plugin_dock_widget("napari", "Features table widget", tabify=True)
        dock.show()
        dock.raise_()


class VesselWidget(JobWidget):
    function_name = "count_vessels"
    main_names = ("pixel_size_um", "channel", "modality", "chromogen", "cut_od", "min_size_um", "roi")


class NucleusWidget(JobWidget):
    function_name = "count_nuclei"
    main_names = ("channel", "marker", "modality", "diameter_px", "min_confidence", "exclude_border", "roi")


class SegmentWidget(JobWidget):
    function_name = "segment"
    follows_channel = True
    main_names = ("channel", "channels", "classes", "method", "refine", "mask", "objects")


class BrainWidget(JobWidget):
    function_name = "segment_brain"
    main_names = ("contrast", "mask", "spacing_mm")


class SmoothWidget(JobWidget):
    function_name = "smooth"
    follows_channel = True
    main_names = ("channel", "spatial_radius", "range_radius", "recursive")


class ThresholdWidget(FunctionWidget):
    """Applies one set of thresholds to a whole layer, again whenever another method is chosen."""

    function_name = "find_thresholds"
    follows_channel = True
    main_names = ("channel", "method", "classes", "mask")

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__(napari_viewer)
        self.form.editors["method"].activated.connect(self.run)

    def list_parameters(self) -> list[Parameter]:
        # `find_thresholds` takes any string and has no channels, so `segment` supplies both annotations.
        borrowed = {one.name: one for one in list_parameters(hm.segment)}
        return [replace(borrowed["channel"], description="The channel, by index from 0 or by name.")] + [
            replace(one, types=(), choices=borrowed["method"].choices) if one.name == "method" else one
            for one in super().list_parameters()
        ]

    def compute_output(self, layer_input: LayerInput, options: dict[str, Any]) -> Output:
        name = format_input_name(layer_input, options)
        image = layer_input.load_image().select_channel(options.pop("channel", None))
        if image.mask is not None:
            options["mask"] = image.mask & (options.get("mask", True) != 0)
        quantization = hm.find_thresholds(image.data, **options)
        labels = replace(image, data=quantization.apply(image.data, options.get("mask")))
        arguments = layer_input.transform | {"name": f"{quantization.method} ({name})"}
        arguments["features"] = make_features(
            {
                "label": np.arange(1, quantization.classes + 1),
                "mean": quantization.means,
                "variance": quantization.variances,
                "fraction": quantization.weights,
            }
        )
        if quantization.classes == 2:
            labels.data[labels.data == 1] = 0  # The image stays visible, and the layer can serve as a mask.
            arguments["colormap"] = make_colourmap([_FOREGROUND_COLOUR])
        lines = [
            f"Thresholds: {format_value(quantization.thresholds.tolist()) or 'none'}\n"
            f"Class sizes: {', '.join(f'{weight:.1%}' for weight in quantization.weights)}",
            *(f"Note: {note}" for note in quantization.notes),
        ]
        return Output([make_labels_layer(labels, layer_input.layout, arguments)], "\n\n".join(lines))


def format_input_name(layer_input: LayerInput, options: dict[str, Any]) -> str:
    is_named = isinstance(options.get("channel"), str)
    return f"{options['channel']}, {layer_input.name}" if is_named else layer_input.name


def format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(format_value, value))
    return f"{value:.6g}" if isinstance(value, float) else str(value)
