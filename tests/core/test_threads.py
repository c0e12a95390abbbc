import threading
import time
import weakref

import pytest

from histomode._core.threads import map_threads, split_range


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_nested_maps_preserve_order(set_threads, threads):
    set_threads(threads)
    table = map_threads(lambda row: map_threads(lambda column: row * column, range(7)), range(9))
    assert table == [[row * column for column in range(7)] for row in range(9)]


def test_exception_cancels_nested_work_and_propagates(set_threads):
    set_threads(2)
    started, done = threading.Event(), []

    def record_index(index):
        started.set()
        done.append(index)
        time.sleep(0.01)

    def run_task(name):
        if name == "long":
            map_threads(record_index, range(1000))
        else:
            started.wait()
            raise KeyError(name)

    with pytest.raises(KeyError):
        map_threads(run_task, ["long", "bad"])
    assert len(done) < 1000


def test_split_range_covers_range(set_threads):
    set_threads(3)
    assert split_range(10) == [(0, 3), (3, 6), (6, 10)]
    assert split_range(10, min_length=6) == [(0, 10)]


def test_nested_maps_release_their_outputs(set_threads):
    set_threads(2)
    both_busy = threading.Barrier(2)

    def run_task(_):
        both_busy.wait()
        output = weakref.ref(map_threads(lambda _: threading.Event(), range(2))[0])
        is_freed = output() is None
        both_busy.wait()
        return is_freed

    assert map_threads(run_task, range(2)) == [True, True]
