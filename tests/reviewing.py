"""Review helpers, for a field of five rings at x = 30, 80, 130, 180 and 230 and y = 60."""

import contextlib
import json
import subprocess
import sys
import threading
import time

import httpx
import numpy as np
import tifffile
from cohort import read_rows, write_field

import histomode as hm
from histomode._review.editor import Editor
from histomode._review.server import open_server

SHAPE = (120, 260)


def count_field(tmp_path, **options):
    """Return the output directory, which contains the result directory ``field``."""
    path = tmp_path / "images" / "field.png"
    if not path.exists():
        write_field(path, 5)
    hm.run_batch("vessels", path, output=tmp_path / "out", pixel_size_um=0.5, **options)
    return tmp_path / "out"


def draw_nuclei(shape, centres, radii=9):
    """Return bright ellipsoids on a noisy background. `centres` and `radii` are in the order of the axes."""
    grid = np.moveaxis(np.indices(shape), 0, -1)
    is_nucleus = sum((((grid - centre) / radii) ** 2).sum(axis=-1) < 1 for centre in centres) > 0
    return np.random.default_rng(0).normal(100 + 1000 * is_nucleus, 5).astype(np.uint16)


def run_job(tmp_path, job, pixels, axes, **options):
    """Run `job` on a TIFF of `pixels`, and return the output directory. The result directory is ``image``."""
    tifffile.imwrite(tmp_path / "image.tif", pixels, imagej=True, metadata={"axes": axes})
    hm.run_batch(job, tmp_path / "image.tif", output=tmp_path / "out", **options)
    return tmp_path / "out"


def count_marked_nuclei(tmp_path):
    """Count nuclei at x = 20, 55, 90, 125 and 160 and y = 30 and 70. Those at x = 20 are positive."""
    centres = [(y, x) for x in range(20, 170, 35) for y in (30, 70)]
    channels = np.stack([draw_nuclei((100, 180), centres), draw_nuclei((100, 180), centres[:2])])
    return run_job(tmp_path, "nuclei", channels, "CYX", channel=0, marker=1)


def write_regions(path, **regions):
    """Write Shapely geometries as QuPath annotations, each with its keyword as its class."""
    features = [
        {"type": "Feature", "geometry": geometry.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, geometry in regions.items()
    ]
    path.write_text(json.dumps(features))
    return path


def open_editor(directory):
    editor = Editor(directory, hm.load_result(directory))
    editor.reload_log()
    return editor


def read_actions(directory):
    return [edit["action"] for edit in json.loads((directory / "edits.json").read_text())["edits"]]


def read_summary(output):
    return read_rows(output / "summary.csv")[0]


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Client(httpx.Client):
    """Prefixes each path with the token, as the page does."""

    def __init__(self, address):
        super().__init__(base_url=address.replace("?token=", ""), trust_env=False, timeout=60)
        self.address = address

    def get_image_url(self, index=0):
        return f"images/{self.get('run').json()['images'][index]['id']}"

    def post_edit(self, action, *points, **command):
        return self.post(f"{self.get_image_url()}/edits", json={"action": action, "points": points, **command})


@contextlib.contextmanager
def run_server(directory, **options):
    """Run a server in this process, and yield a client."""
    with open_server(directory, **options) as server:
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with Client(server.address) as client:
                yield client
        finally:
            server.stop()
            thread.join()


@contextlib.contextmanager
def run_command(directory):
    """Run ``histomode review``, and yield its process and the address that it prints."""
    arguments = [sys.executable, "-m", "histomode", "review", str(directory), "--no-browser"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()
