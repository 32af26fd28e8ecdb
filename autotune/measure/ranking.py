"""Ranking configs from their timing samples."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from autotune_kernels.interfaces import Config

FINALISTS, TRIALS_PER_FINALIST = 4, 50
ROUNDS, INTERPRETER_ROUNDS = 7, 3
TIE = 0.05
"""Two times that differ by less than their noise are a tie if the noise is within this share, and undecided if not."""


def finalist_count(trials: int) -> int:
    """A long search has more finalists, because about one trial in a hundred is timed far too fast by chance."""
    return max(FINALISTS, trials // TRIALS_PER_FINALIST)


class Timing(NamedTuple):
    time_us: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        """Return the median, and a relative standard deviation from the median deviation. An outlier moves neither."""
        if not _are_times(samples):
            return cls(math.inf, 0.0)
        median = statistics.median(samples)
        return cls(median, 1.4826 * statistics.median(abs(sample - median) for sample in samples) / median)

    def is_within_noise_of(self, other: Self) -> bool:
        noise = math.hypot(self.spread, other.spread)
        return noise > TIE and abs(math.log(self.time_us / other.time_us)) < noise


def _are_times(samples: Sequence[float]) -> bool:
    return all(0 < sample < math.inf for sample in samples)


def remove_drift(series: Sequence[Sequence[float]]) -> Sequence[Sequence[float]]:
    """Divide out what a whole round has in common. At its power limit, a GPU's clock swings by 10% between rounds."""
    valid = [samples for samples in series if _are_times(samples)]
    if len(valid) < 2:
        return series
    levels = [statistics.geometric_mean(round_) for round_ in zip(*valid, strict=True)]
    median_level = statistics.median(levels)
    return [
        [sample * median_level / level for sample, level in zip(samples, levels, strict=True)] for samples in series
    ]


@dataclass(frozen=True)
class Ranking:
    timings: dict[Config, Timing]
    """The timing of every config, fastest first."""
    torch: Timing | None

    @classmethod
    def of(
        cls,
        configs: Sequence[Config],
        samples_by_config: Sequence[Sequence[float]],
        torch_samples: Sequence[float] | None,
    ) -> Self:
        timings = [
            Timing.of(samples)
            for samples in remove_drift([*samples_by_config, torch_samples] if torch_samples else samples_by_config)
        ]
        ranking = sorted(zip(configs, timings, strict=False), key=lambda entry: entry[1])
        return cls(dict(ranking), timings[-1] if torch_samples else None)

    @property
    def config(self) -> Config:
        return next(iter(self.timings))

    @property
    def best(self) -> Timing:
        return self.timings[self.config]

    @property
    def noisy(self) -> bool:
        others = [*list(self.timings.values())[1:], *([self.torch] if self.torch else [])]
        return any(self.best.is_within_noise_of(other) for other in others)

    @property
    def beats_torch(self) -> bool:
        return self.torch is None or self.best.time_us < self.torch.time_us


@dataclass(frozen=True)
class RebenchmarkResult:
    finalists: dict[Config, Timing]
    final: Ranking
    """The last measurement of the winner and PyTorch. These are the times that are stored."""
    serves: dict[str, list[int]]
    host_us: float | None
    torch_host_us: float | None
