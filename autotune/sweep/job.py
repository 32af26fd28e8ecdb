"""Tuning one bucket in a sweep: compile and time the configs that its `TuningLoop` asks for, and store the results."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune.base.task import Task
from autotune.measure.ranking import RebenchmarkResult
from autotune.measure.trial_result import TrialResult
from autotune.search.history import TrialHistory
from autotune.search.loop import BATCH, TuningLoop
from autotune.search.options import Options
from autotune.search.surrogate import Observation, Surrogate
from autotune.sweep import rebenchmarking
from autotune.sweep.compilers import Compilers
from autotune.sweep.worker import UntunableError, Worker
from autotune_kernels.interfaces import AnyOp, Config, Problem
from tuning_db import Winner

COMPILE_WAIT = 5
"""Under a budget, a batch waits this many seconds for its compiles. A slower compile joins a later batch."""
MAX_INCONCLUSIVE = 3
"""A job stops once the machine has spoilt this many of its trials, because it might not find the best config."""


@dataclass(frozen=True, eq=False)
class WorkerContext:
    """The objects that all jobs of one worker share."""

    options: Options
    compilers: Compilers
    worker: Worker
    history: TrialHistory
    surrogate_for: Callable[[AnyOp], Surrogate]


class Job:
    """A job is cheap until its first trials, because a budget may never reach it and listing a space is slow."""

    def __init__(self, task: Task, context: WorkerContext) -> None:
        self.task, self._context = task, context
        self._op, self._problem, self._gpu = op, problem, gpu = task.op, task.problem, context.worker.gpu
        self.new_trials = 0
        self.winner: Winner | None = None
        self.skip_reason: str | None = None
        """The reason why this worker cannot tune the problem, once that is clear."""
        self._queue: dict[Config, asyncio.Task[TrialResult | None]] = {}
        self._rebenchmarked: list[Config] = []
        self._rebenchmark_seconds: float | None = None

        history, listed = context.history, op.listed(task.problem)
        present = history.winner(op, problem)
        seeds = [op.config(present.family, present.config)] if present else history.old_finalists(op, problem)
        seeds = [config for config in seeds if op.fits(problem, config, gpu) and not listed]
        earlier = history.earlier_trials(op, problem)
        self.loop = TuningLoop[Config](
            problem,
            gpu,
            lambda: op.space(problem, gpu),
            lambda: context.surrogate_for(op),
            context.options,
            default_trials=op.default_trials(problem, gpu),
            earlier={config: result for config, result in earlier.items() if not result.inconclusive},
            listed=listed,
            seeds=seeds,
            incumbent=seeds[0] if present and seeds else None,
        )

    @property
    def remaining(self) -> int:
        """The number of trials still to run, as far as can be told now."""
        return 0 if self.skip_reason else self.loop.remaining

    @property
    def inconclusive_trials(self) -> int:
        return sum(result.inconclusive for result in self.loop.results.values())

    @property
    def waiting_for_compilers(self) -> bool:
        compiling = bool(self._queue) and not any(compilation.done() for compilation in self._queue.values())
        return compiling and not self.skip_reason and len(self._queue) >= min(self.remaining, 2 * BATCH)

    @property
    def needs_rebenchmark(self) -> bool:
        """Whether there are finalists that the last rebenchmark did not include."""
        return not self.skip_reason and not set(self.loop.finalists()) <= set(self._rebenchmarked)

    @property
    def time_us(self) -> float:
        """The time of one call: the best one measured, or an estimate before the first trial."""
        return min(self.loop.times.values(), default=None) or self._op.least_cost(self._problem, self._gpu)

    @property
    def rebenchmark_seconds(self) -> float:
        trials = len(self.loop.results)
        return self._rebenchmark_seconds or rebenchmarking.expected_seconds(self.time_us, trials, self._gpu)

    async def run_trials(self, count: int, seconds_left: Callable[[], float] | None = None) -> None:
        """Run a batch of trials. Those that are not compiled in time, or get no time, stay queued."""
        ready = sum(compilation.done() for compilation in self._queue.values())
        proposed = {config: self._compile(config) for config in self.loop.ask(count - ready)}
        self._queue |= proposed
        if not (self._queue or self.loop.results):
            self.skip_reason = "no config fits it"
            return
        if awaited := proposed if seconds_left and proposed else self._queue:
            await asyncio.wait(awaited.values(), timeout=seconds_left and max(0, min(COMPILE_WAIT, seconds_left())))
        worker = self._context.worker
        try:
            async with worker.lock:
                for config, compilation in list(self._queue.items()):
                    if compilation.done() and (seconds_left is None or seconds_left() > 0):
                        result = compilation.result() or await worker.trial(self._op, self._problem, config)
                        del self._queue[config]
                        self._record(config, result)
        except UntunableError as error:
            self.skip_reason = str(error)

    async def pick_winner(self) -> None:
        """Rebenchmark the finalists and store the fastest."""
        worker = self._context.worker
        while self.needs_rebenchmark and await self._screen_finalists():
            finalists = self.loop.finalists()
            # After a restart the finalists may have left Triton's cache.
            await asyncio.wait([self._compile(config) for config in finalists])
            try:
                async with worker.lock:
                    started = time.monotonic()
                    result = await rebenchmarking.rebenchmark(worker, self._op, self._problem, finalists)
            except rebenchmarking.DisqualifiedError as error:
                self._record(error.config, error.result)
            except UntunableError as error:
                self.skip_reason = str(error)
            else:
                self._rebenchmark_seconds = time.monotonic() - started
                self._rebenchmarked, self.loop.incumbent = finalists, result.final.config
                self.winner = self._save(self._problem, result)

    async def _screen_finalists(self) -> bool:
        """Return whether there are finalists left after any checks that their trials did not make."""
        return True

    def _save(self, problem: Problem, result: RebenchmarkResult) -> Winner:
        context = self._context
        return context.history.save_winner(self._op, problem, result, context.worker.target.host.torch, self.task.count)

    def _compile(self, config: Config) -> asyncio.Task[TrialResult | None]:
        return self._context.compilers.compile(self._op, self._problem, config, self._gpu)

    def _record(self, config: Config, result: TrialResult) -> None:
        self.loop.tell(config, result)
        if result.inconclusive:  # The config is out of this search, but the next sweep must be free to try it.
            if self.inconclusive_trials >= MAX_INCONCLUSIVE:
                raise UntunableError(f"its trials keep failing through no fault of their configs: {result.reason}")
            return
        self._context.history.add_trial(self._op, self._problem, config, result)
        self.new_trials += 1
        if result.time_us:
            self._context.surrogate_for(self._op).observe(Observation(self._gpu, self._problem, config, result.time_us))
