"""A form with one editor per parameter of a function."""

import html
from collections.abc import Iterable
from typing import Any

from qtpy.QtCore import Qt
from qtpy.QtWidgets import (
    QCheckBox,
    QComboBox,
    QFileDialog,
    QFormLayout,
    QHBoxLayout,
    QLabel,
    QLineEdit,
    QPushButton,
    QVBoxLayout,
    QWidget,
)

from histomode._napari.parameters import Parameter, format_label

_MIN_FIELD_CHARACTERS = 8


class Dropdown(QComboBox):
    """A combo box that long items do not widen, and that scrolling the panel does not change."""

    def __init__(self) -> None:
        super().__init__()
        self.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
        self.setMinimumContentsLength(_MIN_FIELD_CHARACTERS)
        self.setFocusPolicy(Qt.FocusPolicy.StrongFocus)

    def wheelEvent(self, event: Any) -> None:
        event.ignore()

    def set_suggestions(self, texts: Iterable[str]) -> None:
        """Replace the items of an editable combo box, and keep its text."""
        text = self.currentText()
        self.clear()
        self.addItems(list(texts))
        self.setCurrentIndex(-1)
        self.setEditText(text)


class OptionForm(QWidget):
    """Shows the parameters in `main_names` and hides the others at first. An empty field means the default."""

    def __init__(self, parameters: list[Parameter], main_names: tuple[str, ...]) -> None:
        super().__init__()
        self.parameters = {parameter.name: parameter for parameter in parameters}
        self.editors: dict[str, Any] = {}
        main, others = make_form_layout(), make_form_layout()
        for name in dict.fromkeys([*filter(self.parameters.__contains__, main_names), *self.parameters]):
            label, field = QLabel(format_label(name)), self._make_field(self.parameters[name])
            for widget in (label, field):
                widget.setToolTip(f"<p><b>{name}</b>: {html.escape(self.parameters[name].description)}</p>")
            (main if name in main_names else others).addRow(label, field)
        layout = QVBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addLayout(main)
        if others.rowCount():
            self.more_box, panel = QCheckBox("Show all options"), QWidget()
            panel.setLayout(others)
            layout.addWidget(self.more_box)
            layout.addWidget(panel)
            panel.hide()
            self.more_box.toggled.connect(panel.setVisible)

    def get_values(self) -> dict[str, Any]:
        """Return the values that differ from their defaults. Invalid text raises InputError."""
        values = {}
        for name, editor in self.editors.items():
            if isinstance(editor, QCheckBox):
                values[name] = editor.isChecked()
            elif text := self.get_text(name):
                values[name] = self.parameters[name].parse_text(text)
        return {name: value for name, value in values.items() if value != self.parameters[name].default}

    def get_text(self, name: str) -> str:
        editor = self.editors[name]
        return str(editor.currentText() if isinstance(editor, QComboBox) else editor.text()).strip()

    def _make_field(self, parameter: Parameter) -> QWidget:
        editor = self.editors[parameter.name] = _make_editor(parameter)
        return _add_browse_button(editor) if parameter.accepts_path else editor


def _make_editor(parameter: Parameter) -> Any:
    default, choices = parameter.default, [str(choice) for choice in parameter.choices]
    editor: Any
    if isinstance(default, bool):
        editor = QCheckBox()
        editor.setChecked(default)
    elif not parameter.types:
        editor = Dropdown()
        editor.addItems([""] * (default is None) + choices)
        editor.setCurrentText("" if default is None else str(default))
    else:
        editor = QLineEdit()
        editor.setPlaceholderText("default" if default is None else str(default).strip("()"))
        if choices or parameter.accepts_array or parameter.accepts_channel:
            line_edit, editor = editor, Dropdown()
            editor.setLineEdit(line_edit)
            editor.setInsertPolicy(QComboBox.InsertPolicy.NoInsert)
            editor.setCompleter(None)
            editor.set_suggestions(choices)
    return editor


def make_form_layout() -> QFormLayout:
    layout = QFormLayout()
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
    return layout


def _add_browse_button(editor: Any) -> QWidget:
    line_edit: Any = editor.lineEdit() if isinstance(editor, QComboBox) else editor
    field, button = QWidget(), QPushButton("…")
    button.clicked.connect(lambda: line_edit.setText(QFileDialog.getOpenFileName(field)[0] or line_edit.text()))
    layout = QHBoxLayout(field)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.addWidget(editor, 1)
    layout.addWidget(button)
    return field
