"""Tabs of Chromium, through Playwright, and of Firefox, through its Marionette protocol."""

import contextlib
import json
import socket
import subprocess
import tempfile
from pathlib import Path

from reviewing import SHAPE, wait_until

_WEBDRIVER_KEYS = {
    "Backspace": "\ue003",
    "Enter": "\ue006",
    "Shift": "\ue008",
    "Control": "\ue009",
    "Escape": "\ue00c",
    "ArrowLeft": "\ue012",
    "ArrowRight": "\ue014",
    "ArrowDown": "\ue015",
    "Delete": "\ue017",
}


class Tab:
    """Drives the page. Image coordinates are valid while `box` is fitted to the viewer."""

    def open(self, address, size, shape=SHAPE):
        self.box = -0.02 * shape[1], -0.02 * shape[0], 1.02 * shape[1], 1.02 * shape[0]
        self.navigate(address, size)
        return self

    def query(self, selector, expression):
        """Evaluate `expression` on the element `e`."""
        return self.evaluate(f"(e => {expression})(document.querySelector({json.dumps(selector)}))")

    def wait_until_open(self):
        wait_until(lambda: self.evaluate("!!document.querySelector('#placeholder[hidden]')"))
        wait_until(lambda: self.query("#reviewed", "!e.disabled"))
        return self

    def get_rectangle(self, selector):
        return self.query(selector, "['x', 'y', 'width', 'height'].map(k => e.getBoundingClientRect()[k])")

    def to_screen(self, x, y):
        (left, top, right, bottom), (x0, y0, width, height) = self.box, self.get_rectangle("#viewer")
        scale = min(width / (right - left), height / (bottom - top))
        return x0 + width / 2 + (x - (left + right) / 2) * scale, y0 + height / 2 + (y - (top + bottom) / 2) * scale

    def click(self, *point):
        self.drag(point)

    def drag(self, *points):
        self.move_pointer([self.to_screen(*point) for point in points])

    def click_element(self, selector):
        x, y, width, height = self.get_rectangle(selector)
        self.move_pointer([(x + width / 2, y + height / 2)])

    def read_pixel(self, x, y, canvas="#overlay-canvas"):
        (x, y), (x0, y0, _, _) = self.to_screen(x, y), self.get_rectangle("#viewer")
        return self.query(canvas, f"[...e.getContext('2d').getImageData({x - x0}, {y - y0}, 1, 1).data]")

    def expect_text(self, selector, text):
        wait_until(lambda: text in self.query(selector, "e?.checkVisibility() ? e.textContent : ''"))

    def expect_count(self, count, edit_count):
        self.expect_text("#automatic", f"After {edit_count} edit" if edit_count else "no edits")
        assert self.query("#count", "e.textContent") == str(count)


class ChromiumTab(Tab):
    def __init__(self, page):
        self.page, self.evaluate = page, page.evaluate

    def navigate(self, address, size):
        self.page.set_viewport_size({"width": size[0], "height": size[1]})
        self.page.goto(address)

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def move_pointer(self, points):
        self.page.mouse.move(*points[0])
        self.page.mouse.down()
        for point in points[1:]:
            self.page.mouse.move(*point, steps=2)
        self.page.mouse.up()


class FirefoxTab(Tab):
    def __init__(self, stream):
        self._stream = stream
        self._receive()
        self._call("NewSession")

    def navigate(self, address, size):
        self._call("SetWindowRect", width=size[0], height=size[1])
        self._call("Navigate", url=address)

    def evaluate(self, expression):
        return self._call("ExecuteScript", script=f"return {expression}", args=[], sandbox=None)["value"]

    def press(self, *keys):
        for key in keys:
            values = [_WEBDRIVER_KEYS.get(name, name) for name in key.split("+")]
            actions = [{"type": kind, "value": value} for kind in ("keyDown", "keyUp") for value in values]
            self._call("PerformActions", actions=[{"type": "key", "id": "keyboard", "actions": actions}])

    def move_pointer(self, points):
        first, *others = ({"type": "pointerMove", "x": round(x), "y": round(y)} for x, y in points)
        actions = [first, {"type": "pointerDown", "button": 0}, *others, {"type": "pointerUp", "button": 0}]
        self._call("PerformActions", actions=[{"type": "pointer", "id": "mouse", "actions": actions}])

    def _call(self, command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters])
        self._stream.write(f"{len(message)}:{message}".encode())
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error["message"]
        return result

    def _receive(self):
        length = b""
        while (character := self._stream.read(1)).isdigit():
            length += character
        return json.loads(self._stream.read(int(length)))


@contextlib.contextmanager
def launch_firefox(executable):
    """Yield the only tab of a headless Firefox that cannot resolve host names."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        preferences = 'user_pref("marionette.port", 0);\nuser_pref("network.dns.disabled", true);\n'
        Path(profile, "user.js").write_text(preferences)
        arguments = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
        with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            try:
                port_file = Path(profile, "MarionetteActivePort")
                wait_until(lambda: port_file.exists() and port_file.read_text())
                address = "127.0.0.1", int(port_file.read_text())
                with socket.create_connection(address, 120) as connection, connection.makefile("rwb") as stream:
                    yield FirefoxTab(stream)
            finally:
                process.terminate()
