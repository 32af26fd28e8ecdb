"""Tuning one bucket: rounds of trials, then a play-off."""

import asyncio
import functools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from autotune.search.study import Search
from autotune.search.surrogate import Observation, Surrogate
from autotune.tuning import playoff
from autotune.tuning.child import Outcome
from autotune.tuning.compilers import Compilers
from autotune.tuning.ledger import Ledger
from autotune.tuning.options import Options
from autotune.tuning.worker import UntunableError, Worker
from autotune.workloads.task import Task
from autotune_kernels.interfaces import Config
from tuning_db import Winner

PERSISTENCE = 3
"""While no config has worked, a search goes on for this many times its allowance."""


@dataclass(frozen=True)
class Rig:
    """What the jobs of one sweep share."""

    options: Options
    compilers: Compilers
    worker: Worker
    ledger: Ledger
    surrogates: Callable[[str], Surrogate]
    """By op name."""


class Job:
    def __init__(self, task: Task, rig: Rig) -> None:
        self.task, self._rig = task, rig
        self._op, self._problem, self._gpu = op, problem, gpu = task.op, task.problem, rig.worker.gpu
        self.outcomes = rig.ledger.earlier_trials(op, problem)
        self.new_trials = 0
        self.winner: Winner | None = None
        self.obstacle: str | None = None
        """Why the problem cannot be tuned, once that is clear."""
        self._raced: list[Config] = []
        self._playoff_seconds: float | None = None

        present = rig.ledger.winner(op, problem)
        seeds = [op.config(present.family, present.config)] if present else rig.ledger.old_finalists(op, problem)
        seeds = [config for config in seeds if op.fits(problem, config, gpu)]
        self._incumbent = seeds[0] if present and seeds else None
        self._configs = list(dict.fromkeys([*op.space(problem, gpu), *seeds, *self.outcomes]))
        self._allowance = rig.options.allowance(len(self._configs), gpu.interpreted) + (self._incumbent is not None)
        # After an upgrade the old finalists are nearly always still the best, so they are all that is tried.
        self._retiming = bool(seeds) and not rig.options.retune
        self._seeds = seeds[: max(1, (self._allowance - 1) // 4)]
        self._queue = [config for config in self._seeds if config not in self.outcomes]

    @property
    def times(self) -> dict[Config, float]:
        return {config: outcome.time_us for config, outcome in self.outcomes.items() if outcome.time_us}

    @property
    def remaining(self) -> int:
        """Trials still to run, as far as can be told now."""
        if self.obstacle:
            return 0
        seeds = sum(config not in self.outcomes for config in self._seeds)
        if self._retiming and (seeds or not self.times.keys().isdisjoint(self._seeds)):
            return seeds
        allowance = self._allowance
        if len(self.outcomes) >= allowance and not self.times:
            allowance = min(len(self.outcomes) + 1, PERSISTENCE * allowance)
        return max(seeds, min(allowance, len(self._configs)) - len(self.outcomes))

    @property
    def undecided(self) -> bool:
        """Whether a play-off would have finalists that the last one had not."""
        return not self.obstacle and not set(self._finalists()) <= set(self._raced)

    @property
    def time_us(self) -> float:
        """Of one call: measured if it has been, else estimated."""
        return min(self.times.values(), default=None) or self._estimate_us

    @property
    def playoff_seconds(self) -> float:
        return self._playoff_seconds or playoff.expected_seconds(self.time_us, self._gpu)

    async def explore(self, count: int, slack: Callable[[], float] = lambda: math.inf) -> None:
        """Run up to `count` trials, while `slack` has seconds left. Those that do not get their turn stay queued."""
        count = min(count, self.remaining)
        self._queue += self._search.ask(count - len(self._queue))
        compiles = {each: self._rig.compilers.compile(self._op, self._problem, each) for each in self._queue[:count]}
        await asyncio.wait(compiles.values(), timeout=None if math.isinf(seconds := slack()) else max(0, seconds))
        fresh: dict[Config, Outcome] = {}
        try:
            async with self._rig.worker.turn:
                for config, compiled in compiles.items():
                    if compiled.done() and slack() > 0:
                        outcome = compiled.result() or await self._rig.worker.trial(self._op, self._problem, config)
                        fresh[config] = outcome
                        self._learn(config, outcome)
        except UntunableError as error:
            self.obstacle = str(error)
        finally:
            self._rig.ledger.add_trials(self._op, self._problem, fresh)

    async def decide(self) -> None:
        """Hold the play-off and store its winner."""
        while self.undecided:
            entrants = self._finalists()
            # After a restart the finalists may have left Triton's cache.
            await asyncio.wait([self._rig.compilers.compile(self._op, self._problem, each) for each in entrants])
            try:
                async with self._rig.worker.turn:
                    started = time.monotonic()
                    verdict = await playoff.play_off(self._rig.worker, self._op, self._problem, entrants)
            except playoff.DisqualifiedError as error:
                self.outcomes[error.config] = error.outcome
                self._rig.ledger.add_trials(self._op, self._problem, {error.config: error.outcome})
            except UntunableError as error:
                self.obstacle = str(error)
            else:
                self._playoff_seconds = time.monotonic() - started
                self._raced, self._incumbent = entrants, verdict.standings.config
                self.winner = self._rig.ledger.crown(self._op, self._problem, verdict)

    def _finalists(self) -> list[Config]:
        return playoff.finalists(self.times, self._incumbent)

    def _learn(self, config: Config, outcome: Outcome) -> None:
        self._search.tell(config, outcome.time_us)
        self._queue.remove(config)
        self.outcomes[config] = outcome
        self.new_trials += 1
        if outcome.time_us:
            self._rig.surrogates(self._op.name).observe(Observation(self._gpu, self._problem, config, outcome.time_us))

    @functools.cached_property
    def _estimate_us(self) -> float:
        return min(self._op.cost(self._problem, config, self._gpu) for config in self._configs)

    @functools.cached_property
    def _search(self) -> Search:
        options, surrogate = self._rig.options, self._rig.surrogates(self._op.name)
        search = Search(self._problem, self._configs, self._gpu, options.sampler, surrogate)
        for config in (*self.outcomes, *self._queue):
            search.claim(config)
        for config, outcome in self.outcomes.items():
            search.tell(config, outcome.time_us)
        return search
