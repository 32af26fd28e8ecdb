"""Tuning one bucket of a recorded kernel.

A trial only runs and times its config, so that a crash or a hang is blamed on that config alone. The results are
compared before the finalists are rebenchmarked, when all the configs that vote have been seen to run.
"""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from autotune.base.task import Task
from autotune.measure.ranking import RebenchmarkResult
from autotune.measure.trial_result import TrialResult
from autotune.replay.checks import FATAL, UNPROVEN, Checks, cannot_replay
from autotune.replay.problem import RecordedProblem
from autotune.search.loop import TuningLoop
from autotune.sweep.job import Job, WorkerContext
from autotune.sweep.worker import UntunableError
from autotune.user_kernels.problem import UserConfig
from autotune.user_kernels.storing import winner_problem, with_runners_up
from tuning_db import Status, Winner

MAX_UNEXPLAINED = 4
"""If this many configs crash or hang before any has run, the replay is taken to be at fault."""


class ReplayJob(Job):
    loop: TuningLoop[Any]
    _op: Any

    def __init__(self, task: Task, context: WorkerContext) -> None:
        problem, banned = cast(RecordedProblem, task.problem), context.history.banned(task.op)
        listed = tuple(config for config in problem.listed if config not in banned)
        searched = tuple(config for config in problem.searched if config not in banned)
        super().__init__(replace(task, problem=replace(problem, listed=listed, searched=searched)), context)
        self.task, self._launches, self._timed_launch = task, problem.launches, problem.launches[0]
        self._problem = RecordedProblem((self._timed_launch,))  # This is sent to a child process with every call.
        self._checks = Checks(task.op, problem, self.loop, context, self._record)
        self._listed = set(listed)
        self._unexplained: dict[UserConfig, TrialResult] = {}
        self._banned = dict.fromkeys(banned, TrialResult(Status.CRASHED))
        if not listed:
            self.skip_reason = f"all of its configs are banned; `autotune forget --op {task.op.name}` lifts that"

    @property
    def needs_rebenchmark(self) -> bool:
        """Under a budget, a winner may have been picked before all had voted. Even a slow config can overturn it."""
        return super().needs_rebenchmark or bool(self._checks.new_configs and not self.skip_reason)

    @property
    def rebenchmark_seconds(self) -> float:
        """A budget must also leave time for the checks, which come first."""
        return super().rebenchmark_seconds + self._checks.expected_seconds(self.time_us)

    async def run_trials(self, count: int, seconds_left: Callable[[], float] | None = None) -> None:
        """The author's configs are all tried whatever their times, so with no budget they make one batch."""
        untried = len(self._listed - self.loop.results.keys())
        await super().run_trials(count if seconds_left else max(count, untried), seconds_left)

    async def _screen_finalists(self) -> bool:
        if self._checks.new_configs:
            self._rebenchmarked = []
        try:
            await self._checks.run()
        except UntunableError as error:
            self.skip_reason = str(error)
        return self.needs_rebenchmark

    def _compile(self, config: Any) -> asyncio.Task[TrialResult | None]:
        """A compiler has no real tensors and may see another GPU, so the worker must confirm an error or a crash."""
        compilation = super()._compile(config)

        async def keep_only_timeout() -> TrialResult | None:
            failure = await compilation
            return failure if failure and failure.status is Status.TIMEOUT else None

        return asyncio.create_task(keep_only_timeout())

    def _record(self, config: Any, result: TrialResult) -> None:
        """Store no crash until some config has run. Random inputs can crash a kernel whose configs are all healthy."""
        if result.status in FATAL and not (self.loop.times or result.inconclusive):
            self.loop.tell(config, result)
            self._unexplained[config] = result
            if len(self._unexplained) >= MAX_UNEXPLAINED:
                raise cannot_replay(self._unexplained)
            return
        super()._record(config, result)
        while self._unexplained and self.loop.times:
            super()._record(*self._unexplained.popitem())

    def _save(self, problem: Any, result: RebenchmarkResult) -> Winner:
        results: dict[Any, TrialResult] = self._banned | self.loop.results
        results = {config: result for config, result in results.items() if result != UNPROVEN}
        signatures = {launch.entry["variant"]: launch.entry["signature"] for launch in self._launches}
        stored = winner_problem(
            problem.bucket, self._timed_launch.key, results, self._op.location, [*signatures.values()],
            checked=self._checks.conclusive, widened=self._op.widens,
        )  # fmt: skip
        listed = {config: time for config, time in self.loop.times.items() if config in self._timed_launch.candidates}
        return super()._save(stored, with_runners_up(result, listed))
