"""Shared benchmark code: the data directory, timing and Markdown tables."""

import contextlib
import math
import os
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import histomode as hm

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # For the generators of images and files.

DATA = Path(os.environ.get("HISTOMODE_DATA", Path(__file__).parents[2] / "shared" / "data"))
KIDNEY = DATA / "cd34-kidney"
KIDNEY_PIXEL_UM = 0.526
# Linux only. getrusage would report the peak of the process that started this one.
PRINT_PEAK = "print(int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) / 1e3)"
ROUNDS = 3  # Implementations are interleaved, so that a load spike does not affect only one of them.

Work = Callable[[], object]


class Case(NamedTuple):
    """A benchmark: our callable, and the peer's callable or its measured time in seconds."""

    name: str
    ours: Work
    peer_name: str = ""
    peer: Work | float | None = None


def measure_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure_min_seconds(work: Work, budget_s: float) -> float:
    """Call `work` until `budget_s` is spent, at least once, and return the minimum duration."""
    durations = [measure_seconds(work)]
    while sum(durations) < budget_s:
        durations.append(measure_seconds(work))
    return min(durations)


@contextlib.contextmanager
def use_threads(count: int) -> Iterator[None]:
    """Set histomode's thread count to `count` within the context."""
    hm.set_thread_count(count)
    try:
        yield
    finally:
        hm.set_thread_count(None)


def measure_peak_mb(work: Work) -> float:
    """Return the peak memory that NumPy and Python allocate during `work`, including its result."""
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def compare_timings(title: str, cases: Iterable[Case]) -> None:
    """Time each case on one and two threads, compare it with its peer, and print the table."""
    header = ["Work", "Peer", "Peer, ms", "Ours, ms", "Ratio", "On 1 thread", "2 over 1", "Peak MB"]
    print_table(title, header, map(_time_case, cases))


def _time_case(case: Case) -> list[object]:
    case.ours()  # It may compile.
    best = {1: math.inf, 2: math.inf}
    peer_s = math.inf if callable(case.peer) else case.peer
    for round_index in range(ROUNDS):
        if callable(case.peer) and (not round_index or peer_s < 1):
            peer_s = min(peer_s, measure_min_seconds(case.peer, 0.1))
        for count in best:
            with use_threads(count):
                best[count] = min(best[count], measure_min_seconds(case.ours, 0.15))
    ratios = [format_ratio(peer_s / best[count]) if peer_s else "" for count in (2, 1)]
    peer_ms = 1e3 * peer_s if peer_s else ""
    scaling = f"{best[1] / best[2]:.2f}"
    return [case.name, case.peer_name, peer_ms, 1e3 * best[2], *ratios, scaling, round(measure_peak_mb(case.ours))]


def format_ratio(ratio: float) -> str:
    return f"{ratio:.1f}×" if ratio < 10 else f"{float(f'{ratio:.3g}'):,.0f}×"


def run_process(code: str, *arguments: object, **environment: str) -> tuple[float, float]:
    """Run `code` in a new Python process, and return its duration in seconds and its peak memory in MB."""
    instrumented_code = f"import atexit; atexit.register(exec, {PRINT_PEAK!r}, {{}})\n{code}"
    command = [sys.executable, "-c", instrumented_code, *map(str, arguments)]
    start = time.perf_counter()
    process = subprocess.run(
        command, check=True, capture_output=True, cwd=Path(__file__).parent, env=os.environ | environment
    )
    return time.perf_counter() - start, float(process.stdout.split()[-1])


def run_command(*arguments: object, **environment: str) -> tuple[float, float]:
    """Like `run_process`, for the ``histomode`` command."""
    return run_process("import histomode.__main__", *arguments, **environment)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(_format_cell, row))} |", flush=True)


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return f"{cell:.4g}" if abs(cell) < 1000 else f"{cell:,.0f}"
    return str(cell)


def run_selected(benchmarks: Sequence[Work]) -> None:
    """Run the `benchmarks` that the command line names, or all of them."""
    by_name = {benchmark.__name__: benchmark for benchmark in benchmarks}
    if not set(sys.argv[1:]) <= set(by_name):
        sys.exit(f"Available benchmarks: {', '.join(by_name)}")
    for name in sys.argv[1:] or by_name:
        by_name[name]()
