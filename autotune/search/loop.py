"""The rules for tuning one bucket: how many trials it gets, which config is next, and which are the finalists.

The loop compiles, times and stores nothing. A sweep's `Job` and the in-process tuner of users' kernels do that:

    while loop.remaining:
        for config in loop.ask(4):
            loop.tell(config, run_trial(config))
    winner = rebenchmark(loop.finalists())
"""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, Self, TypeVar, cast

from autotune.measure.ranking import finalist_count
from autotune.measure.trial_result import TrialResult
from autotune.search.libraries import import_libraries
from autotune.search.options import DEFAULT_TRIALS, Options, Sampler
from autotune.search.surrogate import Surrogate
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnySearchable, Config, Problem
from tuning_db import Status

if TYPE_CHECKING:
    from autotune.search.study import ConfigStudy

C = TypeVar("C", bound=Config)

BATCH = 4
"""The number of configs that a sweep asks for at a time. They compile together, and the sampler learns in between."""
PERSISTENCE = 3
"""While no config has worked, a search continues for up to this many times its usual number of trials."""
LOSING = 0.97
"""A default search that is shorter than most goes on, up to their length, while no config has reached this speedup."""
RANDOM_START = 15
"""The number of configs drawn at random before a user's kernel is searched, since it has no cost model."""
CLOSE = 1.1
"""A family's fastest config is a finalist if its time is within this factor of the best."""


def first_to_try(configs: Sequence[C], *, search: bool) -> list[C]:
    """Return all of a user's configs in their order, or a sample of them if they are a large space to `search`."""
    return random.Random(0).sample(configs, RANDOM_START) if search and len(configs) > DEFAULT_TRIALS else list(configs)


class TuningLoop(Generic[C]):
    def __init__(
        self,
        problem: Problem,
        gpu: Gpu,
        space: Callable[[], Iterable[C]],
        surrogate: Callable[[], Surrogate],
        options: Options,
        *,
        default_trials: int | None = None,
        earlier: Mapping[C, TrialResult] | None = None,
        listed: Sequence[C] = (),
        seeds: Sequence[C] = (),
        incumbent: C | None = None,
    ) -> None:
        """Prepare to tune a problem. `space` and `surrogate` are slow, so they are not called before the first `ask`.

        `earlier` holds the trials of a run that was stopped. Either the configs that a kernel's author has `listed`
        are tried first, or the `seeds`: the finalists of a stale winner, or the `incumbent`, which is the present one.
        """
        self._problem, self._gpu, self._options = problem, gpu, options
        self._space, self._surrogate = space, surrogate
        self._default_trials = default_trials
        self.results: dict[C, TrialResult] = dict(earlier or {})
        if not self.times:  # The machine may have been at fault, as with a full disk, and be mended by now.
            self.results = {}
        self.incumbent = incumbent
        self.first_configs: list[C] = []
        """The configs that are tried, in this order, before the sampler proposes any."""
        self._listed, self._seeds = list(listed), list(seeds)
        self._configs: list[C] | None = None
        self._max_trials = 0
        self._running: list[C] = []
        self._study: ConfigStudy | None = None

    @classmethod
    def for_user_kernel(
        cls, kernel: AnySearchable, problem: Problem, gpu: Gpu, configs: Sequence[C], *, search: bool
    ) -> Self:
        """Try every config in the author's order or, with `search`, sample a large space and then search it.

        Only `first_configs` should vote on the right output, because a search is drawn to fast and wrong configs.
        """
        first = first_to_try(configs, search=search)
        trials = len(configs) if len(first) == len(configs) else DEFAULT_TRIALS
        loop = cls(problem, gpu, lambda: configs, lambda: Surrogate(kernel), Options(trials=trials))
        loop._list_configs()
        loop.first_configs = first
        return loop

    @property
    def times(self) -> dict[C, float]:
        """The time in microseconds of every config that worked."""
        return {config: result.time_us for config, result in self.results.items() if result.time_us}

    @property
    def seeds_only(self) -> bool:
        """Whether only the seeds are tried. That is so after an upgrade, unless none of them works any more."""
        hopeful = any(seed not in self.results or self.results[seed].time_us for seed in self._seeds)
        return hopeful and not self._options.retune and self._options.sampler is not Sampler.EXHAUSTIVE

    @property
    def remaining(self) -> int:
        """The number of trials without a result yet, running ones included. It grows while all fail or lose."""
        if self._configs is None:
            return BATCH
        pending = len(self._running) + len(self._untried_first_configs())
        if self.seeds_only:
            return pending
        max_trials = self._max_trials
        if len(self.results) >= max_trials and not self.times:
            max_trials = min(len(self.results) + 1, PERSISTENCE * max_trials)
        elif len(self.results) >= max_trials and self._options.trials is None and self._is_losing():
            max_trials = min(len(self.results) + BATCH, DEFAULT_TRIALS)
        return max(pending, min(max_trials, len(self._configs)) - len(self.results))

    def ask(self, count: int = 1) -> list[C]:
        """Return up to `count` configs to try next. No config is returned twice, or after its result was told."""
        if self._configs is None:
            self._list_configs()
        count = max(0, min(count, self.remaining - len(self._running)))
        configs = self._untried_first_configs()[:count]
        if self._study or len(configs) < count:
            study = self._open_study()
            for config in configs:
                study.start(config)
            configs += cast("list[C]", study.ask(count - len(configs)))
        self._running += configs
        return configs

    def tell(self, config: C, result: TrialResult) -> None:
        """Record a config's result, whether or not it was asked for. A second result replaces the first."""
        if config in self._running:
            self._running.remove(config)
            if self._study:
                self._study.tell(config, result.time_us)
        else:
            self._study = None  # Optuna cannot take a result back, so the next `ask` opens a new study.
        self.results[config] = result

    def finalists(self) -> list[C]:
        """Return the configs to rebenchmark, fastest first: the top few, close families' best, and the incumbent."""
        times = self.times
        ranked = sorted(times, key=times.__getitem__)
        family_best = {config.family: config for config in reversed(ranked) if times[config] < CLOSE * times[ranked[0]]}
        chosen = {*ranked[: finalist_count(len(ranked))], *family_best.values(), self.incumbent}
        return [config for config in ranked if config in chosen]

    def failure(self) -> TrialResult | None:
        """Return the result that best explains why no config worked, or None if one did or none was tried.

        A config that ran and was wrong says more than one that did not compile.
        """
        if self.times:
            return None
        return min(self.results.values(), key=lambda result: result.status is Status.COMPILE_ERROR, default=None)

    def _list_configs(self) -> None:
        self._configs = list(dict.fromkeys([*self._space(), *self._seeds, *self.results]))
        interpreted, listed = self._gpu.interpreted, len(self._listed)
        trials = self._options.max_trials(len(self._configs), interpreted, self._default_trials, listed)
        self._max_trials = trials + (self.incumbent is not None)
        self._seeds = self._seeds[: max(1, (self._max_trials - 1) // 4)]
        self.first_configs = self._listed[:trials] or self._seeds

    def _is_losing(self) -> bool:
        return max((result.speedup for result in self.results.values() if result.speedup), default=1) < LOSING

    def _untried_first_configs(self) -> list[C]:
        return [config for config in self.first_configs if config not in self.results and config not in self._running]

    def _open_study(self) -> "ConfigStudy":
        if self._study is None:
            import_libraries()
            from autotune.search.study import ConfigStudy

            assert self._configs
            self._study = ConfigStudy(self._problem, self._configs, self._gpu, self._options.sampler, self._surrogate())
            for config in (*self.results, *self._running):
                self._study.start(config)
            for config, result in self.results.items():
                self._study.tell(config, result.time_us)
        return self._study
