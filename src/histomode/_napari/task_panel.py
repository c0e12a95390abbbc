"""Running one task at a time off the UI thread, with its progress and its messages."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any

from napari.utils.notifications import notification_manager
from qtpy.QtCore import Qt, QTimer
from qtpy.QtWidgets import QApplication, QGridLayout, QLabel, QProgressBar, QPushButton, QWidget

import histomode as hm
from histomode._napari.parameters import format_message

_POLL_INTERVAL_MS = 50
_ERROR_STYLE = "border-left: 3px solid #e5484d; padding-left: 6px"


class _Task:
    """A function on a Python thread. A Qt pool thread has too small a stack on macOS for Numba's compiler."""

    def __init__(self, function: Callable[[], Any], on_success: Callable[[Any], None]) -> None:
        self.on_success = on_success
        self.future: Future[Any] = Future()
        self.cancelled = threading.Event()
        self.fraction: float | None = None
        threading.Thread(target=self._run, args=(function,), daemon=True).start()

    def _run(self, function: Callable[[], Any]) -> None:
        try:
            with hm.subscribe_to_progress(self._record_progress):
                self.future.set_result(function())
        except BaseException as error:
            self.future.set_exception(error)

    def _record_progress(self, fraction: float) -> None:
        if self.cancelled.is_set():
            raise CancelledError
        self.fraction = fraction


class TaskPanel(QWidget):
    """A progress bar with a Cancel button, and a message. The task is polled, so it never touches Qt."""

    def __init__(self) -> None:
        super().__init__()
        self._task: _Task | None = None
        self._timer = QTimer(self, interval=_POLL_INTERVAL_MS)
        self._timer.timeout.connect(self._poll_task)
        self.progress_bar, self.cancel_button, self.message = (QProgressBar(), QPushButton("Cancel"), make_label())
        self.cancel_button.clicked.connect(self.cancel_task)
        layout = QGridLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.progress_bar, 0, 0)
        layout.addWidget(self.cancel_button, 0, 1)
        layout.addWidget(self.message, 1, 0, 1, 2)
        if application := QApplication.instance():  # Python would wait for the job before it exits.
            application.aboutToQuit.connect(self.cancel_task)
        self._set_task(None)

    @property
    def is_running(self) -> bool:
        return self._task is not None

    def start_task(self, function: Callable[[], Any], on_success: Callable[[Any], None]) -> None:
        """Cancel any running task, call `function` on a thread, and pass its value to `on_success`."""
        self.cancel_task()
        task = _Task(function, on_success)
        self.destroyed.connect(lambda _=None, event=task.cancelled: event.set())
        self._set_task(task)
        self.show_message("")

    def cancel_task(self) -> None:
        """Discard the task's value. A task that reports progress also stops at its next report."""
        if self._task:
            self._task.cancelled.set()
            self._set_task(None)
            self.show_message("Cancelled.")

    def show_message(self, text: str, *, is_error: bool = False) -> None:
        self.message.setText(format_message(text))
        self.message.setStyleSheet(_ERROR_STYLE if is_error else "")

    def show_error(self, error: Exception) -> None:
        """Show `error`. Unless the input caused it, napari also offers its traceback."""
        is_input_error = isinstance(error, hm.InputError | OSError)
        self.show_message(f"{'Error' if is_input_error else type(error).__name__}: {error}", is_error=True)
        if not is_input_error:
            notification_manager.receive_error(type(error), error, error.__traceback__)

    def _set_task(self, task: _Task | None) -> None:
        self._task = task
        self.progress_bar.setRange(0, 0)  # Indeterminate until the task reports a fraction.
        self.progress_bar.setVisible(task is not None)
        self.cancel_button.setVisible(task is not None)
        (self._timer.start if task else self._timer.stop)()

    def _poll_task(self) -> None:
        if not (task := self._task):
            return
        if task.future.done():
            self._set_task(None)
            self.show_message("")
            try:
                task.on_success(task.future.result())
            except Exception as error:
                self.show_error(error)
        elif task.fraction is not None:
            self.progress_bar.setRange(0, 100)
            self.progress_bar.setValue(round(100 * task.fraction))


def make_label() -> QLabel:
    """Return a label for wrapped, selectable text that is never interpreted as HTML."""
    label = QLabel()
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(True)
    label.setMinimumWidth(1)  # A long path must not widen the panel.
    label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    return label
