"""The base of the widgets: choose an image layer, fill in a generated form, run, and add the layers."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from napari import layers as napari_layers
from napari.utils.colormaps import label_colormap
from qtpy.QtCore import QEvent, Qt
from qtpy.QtWidgets import QLineEdit, QPushButton, QScrollArea, QVBoxLayout, QWidget

import histomode as hm
from histomode._napari.form import Dropdown, OptionForm, make_form_layout
from histomode._napari.inputs import LayerInput, get_channel_names, get_full_resolution, get_source, guess_axes
from histomode._napari.layers import LayerData
from histomode._napari.parameters import Parameter, list_parameters
from histomode._napari.task_panel import TaskPanel, make_label

# The layer supplies these, or they have no text form.
_OMITTED_PARAMETERS = ("channel_axis", "executor", "series")
_MIN_WIDTH_PX = 330


@dataclass(frozen=True)
class Output:
    """What a run produces: its `layers`, a `message`, and the job's `result` if it has one."""

    layers: list[LayerData]
    message: str
    result: hm.Result | None = None
    input_name: str = ""


class FunctionWidget(QScrollArea):
    """Runs a public function on an image layer.

    Attributes
    ----------
    function_name : str
    main_names : tuple of str
        The parameters that are always visible.
    follows_channel : bool
        Whether selecting a channel's layer sets ``channel``. A job that finds its stain by name leaves it empty.
    """

    function_name: ClassVar[str]
    main_names: ClassVar[tuple[str, ...]]
    follows_channel: ClassVar[bool] = False

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        # napari passes a proxy, whose layers would fail identity tests.
        self.viewer = getattr(napari_viewer, "__wrapped__", napari_viewer)
        self._image_layers: list[Any] = []  # One layer per image, however many channels it has.
        # Each layer that a run added and nobody has painted in, with the ID of its input and its name.
        self._outputs: weakref.WeakKeyDictionary[Any, tuple[str, str]] = weakref.WeakKeyDictionary()
        self.layer_box, self.axes_edit, self.layer_description = Dropdown(), QLineEdit(), make_label()
        self.axes_edit.setToolTip("One letter per axis of the layer: T (time), Z, C (channel), Y and X.")
        self.form = OptionForm(self.list_parameters(), self.main_names)
        self.run_button, self.task_panel = QPushButton("Run"), TaskPanel()

        self._input_layout = make_form_layout()
        self._input_layout.addRow("Image", self.layer_box)
        self._input_layout.addRow("Axes", self.axes_edit)
        content = QWidget()
        self.content_layout = QVBoxLayout(content)
        self.content_layout.addLayout(self._input_layout)
        for widget in (self.layer_description, self.form, self.run_button, self.task_panel):
            self.content_layout.addWidget(widget)
        self.content_layout.addStretch()
        self.setWidget(content)
        self.setWidgetResizable(True)
        self.setMinimumWidth(_MIN_WIDTH_PX)

        self.run_button.clicked.connect(self.run)
        self.layer_box.activated.connect(self._load_layer_settings)
        self.axes_edit.textChanged.connect(self._describe_layer)
        events = self.viewer.layers.events
        for emitter in (events.inserted, events.removed, events.renamed):
            emitter.connect(self._list_layers)
        self.viewer.layers.selection.events.active.connect(self._follow_selection)
        self._list_layers()
        self._follow_selection()

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(hm, self.function_name)

    @property
    def layer(self) -> Any:
        """The chosen image layer, or None."""
        return self._image_layers[self.layer_box.currentIndex()] if self._image_layers else None

    def list_parameters(self) -> list[Parameter]:
        return [one for one in list_parameters(self.function) if one.name not in _OMITTED_PARAMETERS]

    def compute_output(self, layer_input: LayerInput, options: dict[str, Any]) -> Output:
        """Run the function. This is called off the UI thread."""
        raise NotImplementedError

    def run(self) -> None:
        """Start the function on the chosen layer with the form's values."""
        self.task_panel.cancel_task()
        try:
            if self.layer is None:
                raise hm.InputError("there is no image layer; open an image, or File > Open Sample")
            layer_input = LayerInput.from_layer(self.layer, self.axes_edit.text().strip())
            options = self.form.get_values()
        except hm.InputError as error:
            self.task_panel.show_error(error)
            return
        self._describe_layer()
        layers = {layer.name: get_full_resolution(layer) for layer in self._list_array_layers()}
        parameters = self.form.parameters
        masks = {
            name: layers[text]
            for name in options
            if parameters[name].accepts_array and (text := self.form.get_text(name)) in layers
        }
        channel_names = [
            item
            for name, value in options.items()
            if parameters[name].accepts_channel and not set("CS") & set(layer_input.image.axes)
            for item in (value if isinstance(value, tuple) else [value])
        ]
        channels = {name: layers[name] for name in channel_names if name in layers}
        task = partial(self._run_task, layer_input, options, masks, channels)
        input_id = f"{get_image_id(self.layer)} {options.get('channel')}"
        self.task_panel.start_task(task, partial(self.show_output, input_id))
        self.task_panel.show_message("Running. The first run after installation takes longer, to compile.")

    def keyPressEvent(self, event: Any) -> None:
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
            self.run()
        else:
            super().keyPressEvent(event)

    def changeEvent(self, event: Any) -> None:
        if event.type() == QEvent.Type.ParentChange and self.parent() is None:  # napari has closed the dock.
            self.task_panel.cancel_task()
        super().changeEvent(event)

    def show_output(self, input_id: str, output: Output) -> None:
        """Add the layers of `output` in place of the unchanged ones that the same input gave before."""
        previous = [layer for layer in self.viewer.layers if self._outputs.get(layer) == (input_id, layer.name)]
        reused = [layer for layer, new in zip(previous, output.layers, strict=False) if _can_update_layer(layer, *new)]
        for layer in set(previous) - set(reused):
            self.viewer.layers.remove(layer)
        shown = []
        for data, arguments, layer_type in output.layers:
            if reused and _can_update_layer(reused[0], data, arguments, layer_type):
                _update_layer(layer := reused.pop(0), data, arguments)
            else:
                layer = napari_layers.Layer.create(data, arguments, layer_type)
                self._outputs[layer] = input_id, ""  # So that selecting it does not make it the input.
                self.viewer.add_layer(layer)
            self._outputs[layer] = input_id, layer.name  # napari has made the name unique.
            shown.append(layer)
            if layer_type == "labels":
                layer.events.paint.connect(self._keep_layer)
                layer.editable = layer.editable and isinstance(layer.data, np.ndarray)
        self.viewer.layers.selection.active = shown[0]
        self.task_panel.show_message(output.message)

    def _run_task(
        self, layer_input: LayerInput, options: dict[str, Any], masks: dict[str, Any], channels: dict[str, Any]
    ) -> Output:
        for name, data in masks.items():
            options[name] = layer_input.layout.restore(np.asarray(data), layer_input.image.label_axes)
        if channels:
            layer_input = layer_input.add_channels(channels)
            if "channel" in self.form.parameters and "channels" not in options:
                options.setdefault("channel", 0)
        elif "channels" in options:
            options.pop("channel", None)
        return self.compute_output(layer_input, options)

    def _keep_layer(self, event: Any) -> None:
        self._outputs.pop(event.source, None)

    def _list_array_layers(self) -> list[Any]:
        types = napari_layers.Image, napari_layers.Labels
        return [layer for layer in self.viewer.layers if isinstance(layer, types)]

    def _list_layers(self, _event: Any = None, chosen: Any = None) -> None:
        previous = self.layer
        chosen = previous if chosen is None else chosen
        layers = [layer for layer in self._list_array_layers() if isinstance(layer, napari_layers.Image)]
        by_image = {get_image_id(layer): layer for layer in layers + [chosen] * (chosen in layers)}
        self._image_layers = list(by_image.values())[::-1]
        self.layer_box.clear()
        self.layer_box.addItems([(get_source(layer) or layer).name for layer in self._image_layers])
        if chosen in layers:
            self.layer_box.setCurrentIndex(self._image_layers.index(chosen))
        if self.layer is previous and previous is not None:
            self._suggest_values()
        else:
            self._load_layer_settings()

    def _follow_selection(self, _event: Any = None) -> None:
        active = self.viewer.layers.selection.active
        if isinstance(active, napari_layers.Image) and active not in self._outputs:
            self._list_layers(chosen=active)

    def _load_layer_settings(self) -> None:
        layer = self.layer
        source = None if layer is None else get_source(layer)
        needs_axes = layer is not None and not source and layer.ndim > 2
        self._input_layout.setRowVisible(self.axes_edit, needs_axes)
        self.axes_edit.setText(guess_axes(layer) if needs_axes else "")
        if self.follows_channel:
            names = get_channel_names(source.image) if source and "S" not in source.image.axes else []
            self.form.editors["channel"].setEditText(names[source.layout.channel or 0] if source and names else "")
        self._suggest_values()
        self._describe_layer()

    def _suggest_values(self) -> None:
        source = None if self.layer is None else get_source(self.layer)
        channel_names = get_channel_names(source.image) if source else []
        if self.layer is not None and not channel_names:
            channel_names = (
                ["red", "green", "blue"]
                if self.layer.rgb
                else [x.name for x in self._list_array_layers() if isinstance(x, napari_layers.Image)]
            )
        layer_names = [layer.name for layer in self._list_array_layers() if layer is not self.layer]
        for name, parameter in self.form.parameters.items():
            if parameter.accepts_array or parameter.accepts_channel:
                suggestions = layer_names if parameter.accepts_array else channel_names
                self.form.editors[name].set_suggestions(["", *suggestions])

    def _describe_layer(self) -> None:
        text = "Open an image, or choose File > Open Sample > histomode."
        if self.layer is not None:
            try:
                text = describe_image(LayerInput.from_layer(self.layer, self.axes_edit.text().strip()).image)
            except hm.InputError as error:
                text = str(error)
        self.layer_description.setText(text)


def _can_update_layer(layer: Any, data: Any, arguments: dict[str, Any], layer_type: str) -> bool:
    if type(layer).__name__.lower() != layer_type or layer.multiscale != arguments.get("multiscale", False):
        return False
    shape = (data[0] if layer.multiscale else data).shape
    return layer_type == "points" or get_full_resolution(layer).shape == shape


def _update_layer(layer: Any, data: Any, arguments: dict[str, Any]) -> None:
    """Replace the content of `layer`, and keep display settings such as its opacity, contour and contrast."""
    layer.data, layer.visible = data, True
    for name, value in arguments.items():
        if name not in ("multiscale", "rgb", "opacity", "blending", "colormap"):
            setattr(layer, name, value)
    if isinstance(layer, napari_layers.Labels):
        layer.colormap = arguments.get("colormap") or label_colormap()


def describe_image(image: hm.Image) -> str:
    """State the shape and the spacing that a job will use."""
    shape = " × ".join(f"{axis} {size}" for axis, size in image.sizes.items() if axis != "S")
    spacing = " × ".join(f"{size:.4g}" if size else "?" for size in image.spacing_um or ())
    return f"{shape}{', RGB' * ('S' in image.axes)}\nPixel size {spacing + ' µm' if spacing else 'unknown'}"


def get_image_id(layer: Any) -> Any:
    """Return a value that the layers of one image's channels share."""
    source = get_source(layer)
    return source.image_id if source else layer.unique_id
