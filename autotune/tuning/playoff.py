"""The play-off. The fastest trial flatters itself, so the finalists and PyTorch are raced again, interleaved."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from autotune.tuning.bench import SAMPLE_US
from autotune.tuning.child import ChildError, Outcome
from autotune.tuning.timing import GRAPH_US
from autotune.tuning.worker import UntunableError, Worker
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, Config, Problem

FINALISTS = 4
ROUNDS, DUEL_ROUNDS, PROBE_ROUNDS, INTERPRETER_ROUNDS = 7, 15, 5, 3
ATTEMPTS = 3
PROBES = 4
"""Sizes across a rung at which the winner meets PyTorch again. cuBLAS changes kernels within a rung."""
TIE = 0.05
"""Noise up to this share of the time may leave two entrants tied. More than this leaves them undecided."""


class Timing(NamedTuple):
    time_us: float
    spread: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        """The median, and a standard deviation from the median deviation. One odd sample moves neither."""
        if not _are_times(samples):
            return cls(math.inf, 0.0)
        median = statistics.median(samples)
        return cls(median, 1.4826 * statistics.median(abs(sample - median) for sample in samples) / median)

    def blurs_with(self, other: Self) -> bool:
        noise = math.hypot(self.spread, other.spread)
        return noise > TIE and abs(math.log(self.time_us / other.time_us)) < noise


def _are_times(samples: Sequence[float]) -> bool:
    return all(0 < sample < math.inf for sample in samples)


def _levelled(series: Sequence[Sequence[float]]) -> Sequence[Sequence[float]]:
    """Take out what a whole round has in common. At its power limit a card's clock swings by a tenth between rounds."""
    sound = [samples for samples in series if _are_times(samples)]
    if len(sound) < 2:
        return series
    levels = [statistics.geometric_mean(turn) for turn in zip(*sound, strict=True)]
    usual = statistics.median(levels)
    return [[sample * usual / level for sample, level in zip(samples, levels, strict=True)] for samples in series]


@dataclass(frozen=True)
class Standings:
    ranking: dict[Config, Timing]
    """The fastest first."""
    torch: Timing | None

    @classmethod
    def of(cls, configs: Sequence[Config], ours: Sequence[Sequence[float]], theirs: Sequence[float] | None) -> Self:
        timings = [Timing.of(samples) for samples in _levelled([*ours, theirs] if theirs else ours)]
        ranking = sorted(zip(configs, timings, strict=False), key=lambda entry: entry[1])
        return cls(dict(ranking), timings[-1] if theirs else None)

    @property
    def config(self) -> Config:
        return next(iter(self.ranking))

    @property
    def best(self) -> Timing:
        return self.ranking[self.config]

    @property
    def noisy(self) -> bool:
        rivals = [*list(self.ranking.values())[1:], *([self.torch] if self.torch else [])]
        return any(self.best.blurs_with(rival) for rival in rivals)

    @property
    def ahead(self) -> bool:
        return self.torch is None or self.best.time_us < self.torch.time_us


@dataclass(frozen=True)
class Verdict:
    finalists: dict[Config, Timing]
    standings: Standings
    """Of the winner's last race with PyTorch."""
    serves: dict[str, list[int]]
    host_us: float | None
    torch_host_us: float | None


class DisqualifiedError(Exception):
    """A finalist that passed its trial has now crashed, hung or given a wrong result."""

    def __init__(self, config: Config, outcome: Outcome) -> None:
        self.config, self.outcome = config, outcome


def finalists(times: Mapping[Config, float], incumbent: Config | None) -> list[Config]:
    """The fastest few, each family's fastest if it is close, and the present winner."""
    ranked = sorted(times, key=times.__getitem__)
    leaders = {config.family: config for config in reversed(ranked) if times[config] < 1.1 * times[ranked[0]]}
    return [each for rank, each in enumerate(ranked) if rank < FINALISTS or each in (*leaders.values(), incumbent)]


def expected_seconds(time_us: float, gpu: Gpu) -> float:
    """On the high side, for a budget to set aside."""
    if gpu.interpreted:
        return 1.5 * FINALISTS * (1 + INTERPRETER_ROUNDS) * time_us / 1e6
    samples = (FINALISTS + 2) * (ROUNDS + 1) + 2 * DUEL_ROUNDS + 2 * PROBES * (PROBE_ROUNDS + 1)
    return 0.2 + samples * max(SAMPLE_US + GRAPH_US, 4 * time_us) / 1e6


async def play_off(worker: Worker, op: AnyOp, problem: Problem, configs: Sequence[Config]) -> Verdict:
    standings = await _decide(worker, op, problem, configs, INTERPRETER_ROUNDS if worker.gpu.interpreted else ROUNDS)
    ranking = standings.ranking
    if standings.torch is None:
        whole = {name: list(problem.rung(name)) for name in problem.ladder}
        return Verdict(ranking, standings, whole, None, None)
    if standings.ahead:  # The best of several was also the luckiest, so its lead over PyTorch is measured afresh.
        standings = await _decide(worker, op, problem, [standings.config], DUEL_ROUNDS)
    try:
        host_times = await worker.host_times(op, problem, standings.config, standings.best.time_us)
    except ChildError as error:
        raise DisqualifiedError(standings.config, error.outcome) from None
    serves = {name: [size, size] for name, size in problem.ladder.items()}
    if standings.ahead:
        for name in problem.ladder:
            serves[name] = [
                await _reach(worker, op, problem, standings.config, name, end) for end in problem.rung(name)
            ]
    return Verdict(ranking, standings, serves, *host_times)


async def _decide(worker: Worker, op: AnyOp, problem: Problem, configs: Sequence[Config], rounds: int) -> Standings:
    """Race, and race again while the noise hides who won."""
    for _ in range(1 if worker.gpu.interpreted else ATTEMPTS):
        standings = await _race(worker, op, problem, configs, rounds)
        if not standings.noisy:
            break
    if math.isinf(standings.best.time_us) or (standings.torch and math.isinf(standings.torch.time_us)):
        raise UntunableError("the play-off gave no usable time")
    return standings


async def _race(worker: Worker, op: AnyOp, problem: Problem, configs: Sequence[Config], rounds: int) -> Standings:
    try:
        return Standings.of(configs, *await worker.race(op, problem, configs, rounds))
    except ChildError as error:
        if len(configs) == 1:
            raise DisqualifiedError(configs[0], error.outcome._replace(reason=f"at {problem}: {error}")) from None
        for config in configs:  # Alone, to find out whose fault it was.
            await _race(worker, op, problem, [config], rounds)
        raise UntunableError(f"the play-off failed, though no finalist does alone: {error}") from None


async def _reach(worker: Worker, op: AnyOp, problem: Problem, config: Config, dimension: str, end: int) -> int:
    """How far towards an end of its rung the winner stays ahead of PyTorch."""
    reached = size = problem.ladder[dimension]
    for probe in probes(problem, dimension, end):
        try:
            if not (
                op.fits(probe, config, worker.gpu) and (await _race(worker, op, probe, [config], PROBE_ROUNDS)).ahead
            ):
                return reached
        except UntunableError:
            return reached
        reached = probe.ladder[dimension]
    return size if reached == size else end  # The last probe was as near the end as its shape allows.


def probes(problem: Problem, dimension: str, end: int) -> Iterator[Problem]:
    """Members of the bucket, evenly spaced from the problem's size, which is left out, to an end of its rung."""
    size = last = problem.ladder[dimension]
    rung, inwards = problem.rung(dimension), 1 if end < size else -1
    count = math.ceil(PROBES * abs(end - size) / max(1, rung.high - rung.low))
    for step in range(1, count + 1):
        target = size + (end - size) * step // count
        # Where the size decides the alignment, not every size in the rung is in the bucket.
        members = (problem.resized(dimension, each) for each in range(target, last, inwards)[:64])
        probe = next((member for member in members if member.bucket == problem.bucket), None)
        if probe and probe.ladder[dimension] != last:
            last = probe.ladder[dimension]
            yield probe
