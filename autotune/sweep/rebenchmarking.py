"""Timing the finalists and PyTorch again, interleaved, because the fastest of many trials was also a lucky one."""

import math
from collections.abc import Iterator, Sequence

from autotune.measure.ranking import INTERPRETER_ROUNDS, ROUNDS, Ranking, RebenchmarkResult, finalist_count
from autotune.measure.timing import GRAPH_US
from autotune.measure.trial_result import TrialResult
from autotune.sweep.child import ChildError
from autotune.sweep.worker import UntunableError, Worker
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, Config, Problem

BASELINE_ROUNDS, PROBE_ROUNDS = 15, 5
ATTEMPTS = 3
PROBES = 4
"""The winner and PyTorch are timed at this many sizes across a bucket, because cuBLAS changes kernels within one."""


class DisqualifiedError(Exception):
    """A finalist that passed its trial has now crashed, hung or given a wrong result."""

    def __init__(self, config: Config, result: TrialResult) -> None:
        self.config, self.result = config, result


def expected_seconds(time_us: float, trials: int, gpu: Gpu) -> float:
    """Return a generous estimate of how long a rebenchmark takes, for a budget to set aside."""
    if gpu.interpreted:
        return 1.5 * finalist_count(trials) * (1 + INTERPRETER_ROUNDS) * time_us / 1e6
    samples = (finalist_count(trials) + 2) * ROUNDS + 2 * BASELINE_ROUNDS + 2 * PROBES * PROBE_ROUNDS
    return 0.2 + samples * 2 * (GRAPH_US + 2 * time_us) / 1e6  # A sample replays its graph twice.


async def rebenchmark(worker: Worker, op: AnyOp, problem: Problem, configs: Sequence[Config]) -> RebenchmarkResult:
    ranking = await _rank_until_clear(
        worker, op, problem, configs, INTERPRETER_ROUNDS if worker.gpu.interpreted else ROUNDS
    )
    finalists = ranking.timings
    if ranking.torch is None:
        whole = {name: list(problem.size_range(name)) for name in problem.dynamic_sizes}
        return RebenchmarkResult(finalists, ranking, whole, None, None)
    if ranking.beats_torch:  # The best of several was also the luckiest, so its speedup is measured afresh.
        ranking = await _rank_until_clear(worker, op, problem, [ranking.config], BASELINE_ROUNDS)
    try:
        host_times = await worker.host_times(op, problem, ranking.config, ranking.best.time_us)
    except ChildError as error:
        raise _blame(ranking.config, error.result) from None
    serves = {name: [size, size] for name, size in problem.dynamic_sizes.items()}
    if ranking.beats_torch:
        for name in problem.dynamic_sizes:
            serves[name] = [
                await _last_winning_size(worker, op, problem, ranking.config, name, end)
                for end in problem.size_range(name)
            ]
    return RebenchmarkResult(finalists, ranking, serves, *host_times)


async def _rank_until_clear(
    worker: Worker, op: AnyOp, problem: Problem, configs: Sequence[Config], rounds: int
) -> Ranking:
    """Rank the configs and PyTorch, and repeat that while the noise hides which is fastest."""
    for _ in range(1 if worker.gpu.interpreted else ATTEMPTS):
        ranking = await _rank(worker, op, problem, configs, rounds)
        if not ranking.noisy:
            break
    if math.isinf(ranking.best.time_us) or (ranking.torch and math.isinf(ranking.torch.time_us)):
        raise UntunableError("the rebenchmark gave no usable time")
    return ranking


async def _rank(worker: Worker, op: AnyOp, problem: Problem, configs: Sequence[Config], rounds: int) -> Ranking:
    try:
        return Ranking.of(configs, *await worker.time_interleaved(op, problem, configs, rounds))
    except ChildError as error:
        if len(configs) == 1 or error.result.inconclusive:
            raise _blame(configs[0], error.result._replace(reason=f"at {problem}: {error}")) from None
        for config in configs:  # Run each alone, to find the one at fault.
            await _rank(worker, op, problem, [config], rounds)
        raise UntunableError(f"the rebenchmark failed, though no finalist does alone: {error}") from None


def _blame(config: Config, result: TrialResult) -> Exception:
    """Return the error to raise for a finalist that failed. It stays a finalist if the machine was at fault."""
    if result.inconclusive:
        return UntunableError(f"the rebenchmark was interrupted: {result.reason}")
    return DisqualifiedError(config, result)


async def _last_winning_size(
    worker: Worker, op: AnyOp, problem: Problem, config: Config, dimension: str, end: int
) -> int:
    """Return the size up to which the winner stays faster than PyTorch, going towards one end of the bucket."""
    reached = size = problem.dynamic_sizes[dimension]
    for probe in probes(problem, dimension, end):
        try:
            fits = op.fits(probe, config, worker.gpu)
            if not (fits and (await _rank(worker, op, probe, [config], PROBE_ROUNDS)).beats_torch):
                return reached
        except UntunableError:
            return reached
        reached = probe.dynamic_sizes[dimension]
    return size if reached == size else end  # The last probe was as near the end as its shape allows.


def probes(problem: Problem, dimension: str, end: int) -> Iterator[Problem]:
    """Yield problems of the same bucket, evenly spaced from just past this problem's size to one end of its range."""
    size = last = problem.dynamic_sizes[dimension]
    size_range, inwards = problem.size_range(dimension), 1 if end < size else -1
    count = math.ceil(PROBES * abs(end - size) / max(1, size_range.high - size_range.low))
    for step in range(1, count + 1):
        target = size + (end - size) * step // count
        # Where the size decides the alignment, not every size in the range is in the bucket.
        members = (problem.resized(dimension, near) for near in range(target, last, inwards)[:64])
        probe = next((member for member in members if member.bucket == problem.bucket), None)
        if probe and probe.dynamic_sizes[dimension] != last:
            last = probe.dynamic_sizes[dimension]
            yield probe
