"""The sweep's handle on the child process that runs kernels on one GPU."""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from autotune.measure import ceilings, graph_bench
from autotune.measure.graph_bench import GraphBench, bench_type_of
from autotune.measure.trial_result import TrialResult
from autotune.sweep.child import START_TIMEOUT, ChildError, retry_if_inconclusive
from autotune.sweep.targets import Target
from autotune_kernels.interfaces import AnyOp, Config, Problem

T = TypeVar("T")

HANG_FACTOR = 30
"""A run counts as hung once it has taken this many times its estimated cost, on top of the fixed timeout."""


class UntunableError(Exception):
    """This worker cannot tune the problem, whatever the config."""


class Worker:
    def __init__(self, target: Target, timeout: float) -> None:
        self.target, self.gpu, self._index, self._timeout = target, target.gpu, target.device, timeout
        environment = {"TRITON_INTERPRET": str(int(self.gpu.interpreted)), "OMP_NUM_THREADS": "1"}
        self._child = target.host.child(environment, functools.partial(graph_bench.set_up, self._index))
        self.lock = asyncio.Lock()
        """A job holds this for a series of calls, because a change of problem costs new tensors and a new reference."""

    def start(self) -> None:
        self._child.start()

    async def preload(self, function: Callable[[], object]) -> None:
        async with self.lock:
            await self._child.call(function, timeout=START_TIMEOUT)

    async def trial(self, op: AnyOp, problem: Problem, config: Config) -> TrialResult:
        try:
            return await self.run(op, problem, [config], bench_type_of(op).trial, config)
        except ChildError as error:
            return error.result

    async def time_interleaved(
        self, op: AnyOp, problem: Problem, configs: Sequence[Config], rounds: int
    ) -> tuple[list[list[float]], list[float] | None]:
        return await self.run(op, problem, [*configs] * rounds, bench_type_of(op).time_interleaved, configs, rounds)

    async def host_times(self, op: AnyOp, problem: Problem, config: Config, time_us: float) -> tuple[float, float]:
        return await self.run(op, problem, [config], GraphBench.host_times, config, time_us)

    async def ceilings(self) -> dict[str, float]:
        """Return the GPU's peak rates, or none if it has too little free memory to measure them."""
        try:
            return await self._child.call(ceilings.measure, self.gpu, timeout=self._timeout)
        except ChildError:
            return {}

    def close(self) -> None:
        self._child.close()

    async def run(self, op: AnyOp, problem: Problem, runs: list[Config], method: Callable[..., T], *args: Any) -> T:
        """Call a method of the problem's bench. `runs` has a config for each launch, and sets the time limit."""
        timeout = self._timeout + HANG_FACTOR * sum(op.cost(problem, config, self.gpu) for config in runs) / 1e6

        async def attempt() -> T:
            await self._load(op, problem)
            result: T = await self._child.call(graph_bench.run, method, *args, timeout=timeout)
            return result

        try:
            return await retry_if_inconclusive(attempt)
        except ChildError:
            # A GPU that fails takes a healthy config down with it. So the config is blamed only if a new process works.
            await self._load(op, problem)
            raise

    async def _load(self, op: AnyOp, problem: Problem) -> None:
        arguments = op, problem, self.gpu, self._index
        try:
            loaded = await retry_if_inconclusive(
                lambda: self._child.call(graph_bench.load, *arguments, timeout=START_TIMEOUT)
            )
        except ChildError as error:
            raise UntunableError(f"its inputs and reference could not be made: {error}") from None
        if not loaded:
            raise UntunableError(f"it needs about {problem.footprint / 2**30:.1f} GiB, more than the GPU has free")
