"""Execution of one task per tile, on the thread pool or on an executor."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, as_completed
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from histomode._core.processes import AdaptiveWorkers
from histomode._core.progress import report_progress
from histomode._core.threads import map_threads


@dataclass(frozen=True)
class TaskRunner:
    """An optional `executor`, and the range `start` to `stop` of the progress that its tasks report."""

    executor: Executor | None = None
    start: float = 0.0
    stop: float = 1.0

    def with_progress_range(self, start: float, stop: float) -> Self:
        """Return a runner for the fractions `start` to `stop` of this runner's progress range."""
        span = self.stop - self.start
        return replace(self, start=self.start + start * span, stop=self.start + stop * span)

    def map[Item, Output](
        self, task: Callable[[Item], Output], items: Sequence[Item], receive: Callable[[Output], Output] | None = None
    ) -> list[Output]:
        """Return ``task(item)`` for each item, in order. With an executor, `task` must be picklable.

        `receive` replaces each output in this process, as soon as it is complete.
        """
        completed_count = itertools.count(1)

        def report_completion(output: Output) -> Output:
            report_progress(self.start + (self.stop - self.start) * next(completed_count) / len(items))
            return receive(output) if receive else output

        if self.executor is None:
            return map_threads(lambda item: report_completion(task(item)), items)
        if isinstance(self.executor, AdaptiveWorkers):
            call: Callable[[Callable[[], Output]], Output] = self.executor.make_caller(len(items))
            return map_threads(lambda item: report_completion(call(partial(task, item))), items)
        indices, outputs = dict[Future[Output], int](), dict[int, Output]()
        try:
            indices |= ((self.executor.submit(task, item), index) for index, item in enumerate(items))
            for future in as_completed(indices):
                outputs[indices.pop(future)] = report_completion(future.result())
            return [outputs[index] for index in range(len(items))]
        finally:
            for future in indices:
                future.cancel()
