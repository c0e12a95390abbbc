import shutil

import pytest
from browsers import ChromiumTab, launch_firefox
from playwright.sync_api import sync_playwright
from reviewing import SHAPE, count_field

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture
def output(tmp_path):
    return count_field(tmp_path)


@pytest.fixture(scope="module")
def chromium():
    executable = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def firefox():
    with launch_firefox(shutil.which("firefox-esr") or pytest.skip("firefox-esr is not on PATH")) as tab:
        yield tab


@pytest.fixture
def open_tab(request):
    """Opens tabs of Chromium or, given the parameter "firefox", of Firefox.

    In Chromium, a script error or a content security policy violation fails the test.
    """
    if getattr(request, "param", None) == "firefox":
        tab = request.getfixturevalue("firefox")
        yield lambda address, shape=SHAPE, size=(1300, 700): tab.open(address, size, shape)
        tab.navigate("about:blank", (1300, 700))
        return
    errors = []
    with request.getfixturevalue("chromium").new_context() as context:
        context.on("weberror", lambda error: errors.append(error.error))
        context.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        yield lambda address, shape=SHAPE, size=(1300, 700): ChromiumTab(context.new_page()).open(address, size, shape)
    assert errors == []
