"""Moving from threads to worker processes."""

import contextlib
import math
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tifffile
from cohort import write_field

import histomode as hm
from histomode._core.processes import AdaptiveWorkers, estimate_gain_s, make_process_pool, map_workers
from histomode._tiling.tasks import TaskRunner


def get_process_id(_):
    return os.getpid()


@pytest.fixture(autouse=True)
def _use_two_threads(set_threads):
    set_threads(2)


@pytest.mark.parametrize(("cpu_per_second", "expected_s"), [(2, 0), (1.5, 25), (1, 50)])
def test_gain_is_the_idle_time_of_the_remaining_tasks(cpu_per_second, expected_s):
    completions = [(0, 0), *((60 + n, n * cpu_per_second) for n in range(9))]  # The first tasks compiled.
    assert estimate_gain_s(completions, 110) == pytest.approx(expected_s)


@pytest.mark.parametrize(("min_gain_s", "uses_processes"), [(math.inf, False), (-math.inf, True)])
def test_processes_start_only_for_enough_gain(min_gain_s, uses_processes):
    with AdaptiveWorkers(min_gain_s) as workers:
        process_ids = TaskRunner(workers).map(get_process_id, range(8))
        assert (os.getpid() not in map_workers(get_process_id, range(3))) == uses_processes
        assert list(map_workers(str, range(50), 3)) == list(map(str, range(50)))
    assert (process_ids[-1] != os.getpid()) == uses_processes
    assert list(map_workers(get_process_id, [0])) == [os.getpid()]


@pytest.mark.parametrize("make_executor", [contextlib.nullcontext, AdaptiveWorkers, ThreadPoolExecutor])
def test_outputs_are_received_in_order(make_executor):
    with make_executor() as executor:
        assert TaskRunner(executor).map(str, range(20), receive=float) == list(map(float, range(20)))


def test_processes_produce_equal_tables_and_failed_rows(tmp_path):
    paths = [*(write_field(tmp_path / f"{count}.png", count) for count in range(5)), tmp_path / "gone.png"]
    run = partial(hm.run_batch, "vessels", paths, pixel_size_um=0.5)
    with AdaptiveWorkers(-math.inf) as workers:
        assert run(output=tmp_path / "a", executor=workers).summary == run(output=tmp_path / "b").summary


def test_processes_produce_equal_files_with_a_shared_marker_threshold(tmp_path):
    y, x = np.mgrid[:80, :160]
    is_nucleus = np.hypot(y - 40, x % 40 - 20) < 12
    paths = [tmp_path / f"{index}.ome.tif" for index in range(3)]
    for path, level in zip(paths, (50, 60, 2000), strict=True):
        planes = np.random.default_rng(0).poisson([100 + 900 * is_nucleus, 100 + level * is_nucleus])
        tifffile.imwrite(path, planes.astype(np.uint16), metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "EdU"]}})
    run = partial(hm.run_batch, "nuclei", paths, marker="EdU")
    with AdaptiveWorkers(-math.inf) as workers:
        run(output=tmp_path / "a", executor=workers)
    assert [row["positive_count"] for row in run(output=tmp_path / "b").summary] == [0, 0, 4]
    for name in ("report.html", "summary.csv", "0/objects.csv", "0/objects.geojson"):
        assert (tmp_path / "a" / name).read_bytes() == (tmp_path / "b" / name).read_bytes()


@pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="needs signal masks")
def test_worker_survives_an_interrupt_while_it_starts():
    earlier_children = set(multiprocessing.active_children())
    with make_process_pool(1) as pool:
        future = pool.submit(os.getpid)
        (worker,) = set(multiprocessing.active_children()) - earlier_children
        os.kill(worker.pid, signal.SIGINT)
        assert future.result() == worker.pid
