"""The widget that opens the other images of a file that contains several."""

from functools import partial
from pathlib import Path
from typing import Any

from napari.layers import Layer
from qtpy.QtWidgets import QListWidget, QVBoxLayout, QWidget

import histomode as hm
from histomode._napari.inputs import SOURCE_KEY
from histomode._napari.layers import LayerData
from histomode._napari.reader import read_image_layers
from histomode._napari.task_panel import TaskPanel


class SeriesWidget(QWidget):
    """Lists the images in the selected layer's file."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self.viewer, self._path = napari_viewer, Path()
        self.series_list, self.task_panel = QListWidget(), TaskPanel()
        layout = QVBoxLayout(self)
        layout.addWidget(self.series_list)
        layout.addWidget(self.task_panel)
        self.task_panel.show_message("Select a layer that the histomode reader opened.")
        self.series_list.activated.connect(self._open_series)
        self.viewer.layers.selection.events.active.connect(self._follow_selection)
        self._follow_selection()

    def _follow_selection(self, _event: Any = None) -> None:
        layer = self.viewer.layers.selection.active
        source = None if layer is None else layer.metadata.get(SOURCE_KEY)
        if source and source.file and source.file.path != self._path:
            self._path = source.file.path
            self.series_list.clear()
            self.task_panel.start_task(partial(hm.list_series, self._path), self._show_series)

    def _show_series(self, descriptions: list[str]) -> None:
        self.series_list.addItems([f"#{series}  {text}" for series, text in enumerate(descriptions)])
        self.task_panel.show_message(f"Double-click an image of {self._path.name} to open it.")

    def _open_series(self, index: Any) -> None:
        self.task_panel.start_task(partial(read_image_layers, self._path, index.row()), self._add_layers)

    def _add_layers(self, layers: list[LayerData]) -> None:
        for layer_data in layers:
            self.viewer.add_layer(Layer.create(*layer_data))
