"""Response times of the review server over HTTP, on the kidney slide and with 200,000 vessels.

An edit is timed until it is on disk and the visible outlines are received, since the page waits for both.
"""

import contextlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np
import tifffile
from harness import KIDNEY, print_table

import histomode as hm

TILE_PX, PITCH_PX, TILE_COUNT = 384, 24, 28  # 448 by 448 rings.
SCREEN = np.array([1400, 1000])
ROUND_COUNT = 12


def write_crowded_slide(path: Path) -> None:
    """Brown rings at 1 µm per pixel, in a tiled TIFF with no smaller levels."""
    y, x = np.mgrid[:TILE_PX, :TILE_PX] % PITCH_PX - PITCH_PX / 2
    wall = (abs(np.hypot(y, x) - 5) < 1.6)[..., None]
    density = 0.25 * np.array([0.65, 0.70, 0.29]) + wall * 0.9 * np.array([0.27, 0.57, 0.78])
    tile = (240 * 10**-density + np.random.default_rng(0).normal(0, 1.5, density.shape)).astype(np.uint8)
    shape, tiles = (TILE_COUNT * TILE_PX, TILE_COUNT * TILE_PX, 3), (tile for _ in range(TILE_COUNT**2))
    tifffile.imwrite(path, tiles, shape=shape, dtype=np.uint8, tile=tile.shape[:2], compression="jpeg")


@contextlib.contextmanager
def run_server(directory: Path) -> Iterator[httpx.Client]:
    """Start a server, and yield a client for its first image."""
    command = [sys.executable, "-m", "histomode", "review", str(directory), "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as server:
        try:
            root = server.stdout.readline().strip().replace("?token=", "")
            image = httpx.get(f"{root}/run", trust_env=False).json()["images"][0]["id"]
            with httpx.Client(base_url=f"{root}/images/{image}/", timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.kill()


def time_requests(title: str, directory: Path) -> None:
    objects, random = hm.load_result(directory).objects, np.random.default_rng(0)
    times: dict[str, list[float]] = defaultdict(list)

    @contextlib.contextmanager
    def record_time(name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        times[name].append(1000 * (time.perf_counter() - start))

    with run_server(directory) as client:

        def get_objects(centre: np.ndarray, downsample: float) -> None:
            (left, top), (right, bottom) = centre - SCREEN * downsample / 2, centre + SCREEN * downsample / 2
            window = {"left": left, "top": top, "right": right, "bottom": bottom, "downsample": downsample}
            client.get("objects", params=window).raise_for_status()

        def post_edit(action: str, centre: np.ndarray, points: list, revision: int = 0) -> int:
            command = {"action": action, "points": np.array(points).tolist(), "tolerance_px": 100}
            with record_time(f"Edit: {action}"):
                state = client.post("edits", json=command | {"revision": revision}).raise_for_status().json()
                get_objects(centre, 0.5)
            return state["revision"]

        with record_time("Opening the image"):
            size = np.array(client.get("metadata").json()["image"]["layouts"][0]["size"][::-1])
        with record_time("First view of the whole image"):
            levels = int(np.ceil(np.log2(size.max() / 512)))
            client.get(f"image/{levels}/0/0?channel=-1").raise_for_status()
            get_objects(size / 2, (size / SCREEN).max())
        for row in random.choice(objects[objects["solidity"] > 0.8], ROUND_COUNT, replace=False):
            centre = np.array([row["x_px"], row["y_px"]]) + 0.5
            for level in range(levels + 1):
                column, tile_row = (centre // (512 << level)).astype(int)
                with record_time("Tile"):
                    client.get(f"image/{level}/{column}/{tile_row}?channel=-1").raise_for_status()
                with record_time("Objects in view"):
                    get_objects(centre, 2**level * 0.7)
            x, y = centre
            post_edit("split", centre, [(x, row["y_start_px"] - 1), (x, row["y_stop_px"] + 1)])
            post_edit("merge", centre, [(x - 3, y), (x + 3, y)])
            post_edit("reject", centre, [centre])
            post_edit("add", centre, [centre])
            angles = np.linspace(0, 2 * np.pi, 200)
            revision = post_edit("exclude", centre, list(centre + 400 * np.c_[np.cos(angles), np.sin(angles)]))
            post_edit("undo", centre, [], revision)
    rows = [(name, len(ms), statistics.median(ms), max(ms)) for name, ms in times.items()]
    print_table(f"{title}: {len(objects):,} vessels", ["Request", "Requests", "Median (ms)", "Longest (ms)"], rows)


def review() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        crowded, kidney = Path(temporary, "crowded.tif"), KIDNEY / "slide.tif"
        write_crowded_slide(crowded)
        for title, path, pixel_size_um in (("Kidney slide", kidney, None), ("Crowded slide", crowded, 1.0)):
            hm.run_batch("vessels", path, output=Path(temporary, path.stem), pixel_size_um=pixel_size_um)
            time_requests(title, Path(temporary, path.stem))
