"""The fraction of a run that holds the main process's GIL, and the speed-up that it predicts on 16 cores.

As a script, this module is the process that py-spy samples.
"""

import math
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import DATA, KIDNEY, KIDNEY_PIXEL_UM, print_table
from timing.slides import write_copies

import histomode as hm
from histomode._core.processes import AdaptiveWorkers

SAMPLE_RATE_HZ = 200
PREDICTED_CORE_COUNT = 16
START_UP_FRAMES = ("importlib", "numba/core/", "jinja2/bccache")  # Imports, and loading cached code.


def run_sampled(job, inputs, mode):
    """Run `job` on one thread or on worker processes, and print the seconds that it took."""
    options = {"pixel_size_um": KIDNEY_PIXEL_UM} if job == "vessels" else {}
    hm.set_thread_count(1 if mode == "thread" else 2)
    with tempfile.TemporaryDirectory() as output, AdaptiveWorkers(-math.inf) as workers:
        start = time.perf_counter()
        hm.run_batch(job, inputs, output=output, executor=None if mode == "thread" else workers, **options)
        print("seconds", time.perf_counter() - start)


def sample_gil(job, inputs, mode, profile):
    """Return the seconds of the run, those of its start-up, and those for which the rest held the GIL."""
    sampler = ["py-spy", "record", "--gil", "--nonblocking", "-r", str(SAMPLE_RATE_HZ), "-f", "raw", "-o", profile]
    command = [*sampler, "--", sys.executable, "-m", "timing.scaling", job, inputs, mode]
    printed = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], check=False).stdout
    seconds = {True: 0.0, False: 0.0}
    for stack, count in (line.rsplit(" ", 1) for line in profile.read_text().splitlines()):
        if "run_sampled" in stack or "threading.py" in stack:
            seconds[any(frame in stack for frame in START_UP_FRAMES)] += int(count) / SAMPLE_RATE_HZ
    return float(printed.split("seconds")[1].split()[0]), seconds[True], seconds[False]


def copy_images(source, target, copy_count):
    target.mkdir()
    for index in range(copy_count):
        for path in source.iterdir():
            shutil.copyfile(path, target / f"{index}_{path.name}")
    return target


def measure_scaling(name, job, inputs, profile):
    total_s, start_up_s, thread_gil_s = sample_gil(job, inputs, "thread", profile)
    gil_seconds = thread_gil_s, sample_gil(job, inputs, "processes", profile)[2]
    row = [name]
    for fraction in (gil_s / (total_s - start_up_s) for gil_s in gil_seconds):
        row += [f"{fraction:.1%}", f"{1 / (fraction + (1 - fraction) / PREDICTED_CORE_COUNT):.1f}×"]  # Amdahl's law.
    return row


def scaling():
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        cases = [
            ("`vessels`, 6 copies of the kidney slide", "vessels", write_copies(directory / "slide.tif", 6)),
            ("`vessels`, 120 fields", "vessels", copy_images(KIDNEY / "fields", directory / "fields", 10)),
            ("`nuclei`, 390 fields", "nuclei", copy_images(DATA / "nuclei-bbbc039/images", directory / "plate", 13)),
        ]
        header = ["Work", "Threads: GIL held", "Predicted", "Processes: GIL held", "Predicted"]
        rows = (measure_scaling(*case, directory / "profile.txt") for case in cases)
        print_table(f"Serial fraction, and the speed-up that it predicts on {PREDICTED_CORE_COUNT} cores", header, rows)


if __name__ == "__main__":
    run_sampled(*sys.argv[1:])
