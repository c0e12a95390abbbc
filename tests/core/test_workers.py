"""The jobs return equal results from threads and from other processes."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from brain_phantom import make_scan
from nucleus_phantom import make_nuclei

import histomode as hm
from histomode._jobs.vessels.synthetic import make_stained_field


def run_every_job(seed):
    nuclei = make_nuclei(seed=seed)[0]
    results = (
        hm.count_vessels(make_stained_field(seed, (400, 400)).image),
        hm.count_nuclei(nuclei),
        hm.segment(nuclei, refine="relax"),
        hm.smooth(nuclei),
        hm.segment_brain(make_scan()),
    )
    return [result.summary for result in results]


@pytest.fixture(scope="module")
def expected():
    return list(map(run_every_job, range(2)))


def test_results_are_equal_in_threads(expected):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run_every_job, [0, 1, 0, 1])) == expected * 2


@pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & {*multiprocessing.get_all_start_methods()}))
def test_results_are_equal_in_processes_started_after_the_thread_pool(method, expected):
    with ProcessPoolExecutor(2, multiprocessing.get_context(method)) as pool:
        assert list(pool.map(run_every_job, range(2), timeout=300)) == expected
