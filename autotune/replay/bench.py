"""Running, timing and checking a recorded launch's configs. This runs in a sweep's worker process."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import triton

from autotune.measure.trial_result import TrialResult, compile_failure
from autotune.replay.problem import RecordedProblem
from autotune.search.loop import TuningLoop
from autotune.user_kernels.copies import Copies, comparable
from autotune.user_kernels.dummy_inputs import vary_inputs_
from autotune.user_kernels.errors import InconclusiveError, NoMajorityError, NoRightConfigError, context_is_lost
from autotune.user_kernels.event_bench import TRIAL_ROUNDS, EventBench
from autotune.user_kernels.footprint import Footprint
from autotune.user_kernels.problem import UserConfig
from autotune.user_kernels.recorded import contents
from autotune.user_kernels.recorded.grids import Grid
from autotune.user_kernels.recorded.locating import importer_for
from autotune.user_kernels.recorded.replaying import Replay
from autotune.user_kernels.tuner import InProcessTuner
from autotune_kernels.gpu import Gpu
from tuning_db import Status

RULED_OUT = TrialResult(Status.COMPILE_ERROR, reason="the kernel's pruning rules it out for this launch")


class Verdict(NamedTuple):
    failures: dict[UserConfig, TrialResult]
    checked: bool
    refusal: str | None = None
    """Why no winner may be stored. A `tunable` kernel gets none without a check."""


class WorkerEventBench(EventBench):
    """An author's `do_bench` may only wrap Triton's, which takes 125 ms a config and would be most of a sweep's time.

    So the wrapper runs, but the timing beneath it is ours. Only a worker may do that, as it has no other threads.
    """

    def _call_do_bench(self, launch: Callable[[], None], candidate: UserConfig) -> float:
        tritons = triton.testing.do_bench

        def do_bench(fn: Callable[[], None], *args: Any, quantiles: Sequence[float] | None = None, **more: Any) -> Any:
            if fn is not launch or not quantiles:
                return tritons(fn, *args, quantiles=quantiles, **more)
            samples = [self._queue_sample(candidate) for _ in range(TRIAL_ROUNDS)]
            return np.quantile([read() / 1e3 for read in samples], quantiles).tolist()

        with mock.patch.object(triton.testing, "do_bench", do_bench):
            return super()._call_do_bench(launch, candidate)


class ReplayBench:
    def __init__(self, op: Any, problem: RecordedProblem, gpu: Gpu, device: torch.device, _timer: object) -> None:
        self.op, self.problem, self._gpu, self._device = op, problem, gpu, device
        # A kernel that makes TMA descriptors needs an allocator, which the recorded program may have set.
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
        entry, indices = problem.launches[0].entry, problem.launches[0].indices or ()
        self._grid = Grid(entry["grid"])
        self._replay = replay = Replay.of(
            op.location, entry["signature"], importer_for(op.packages), device, self._grid
        )
        contents.fill(replay.arguments, entry["contents"], indices)
        jitted = replay.kernel.op_for(replay.launch.arguments).jitted
        self._footprint = footprint = Footprint(jitted, replay.launch.arguments, follow_addresses=False)
        if entry.get("dummy"):
            inputs = [comparable(operand.tensor) for operand in footprint.operands if footprint.is_read_only(operand)]
            vary_inputs_(inputs, everything=False)
        self._bench: EventBench | None = self._new_bench()

    def trial(self, stored: UserConfig) -> TrialResult:
        """Run and time a config. Whether its result is right is known only once the others have run."""
        if (config := self._resolve(stored)) is None:
            return RULED_OUT
        bench = self._bench = self._bench or self._new_bench()
        try:
            with bench.run(config):
                pass
            time_us = bench.time_us(config)
        except Exception as error:
            if context_is_lost():
                raise
            return compile_failure(error)
        if 0 < time_us < math.inf:
            return TrialResult(Status.OK, time_us)
        return TrialResult(Status.COMPILE_ERROR, reason=f"its time came out as {time_us}")

    def time_interleaved(self, stored: Sequence[UserConfig], _rounds: int) -> tuple[list[list[float]], None]:
        bench, configs = self._bench or self._new_bench(), self._resolve_all(stored)
        for config in configs:
            with bench.run(config):
                pass
        return bench.time_interleaved(configs, bench.time_us(configs[0])), None

    def check(self, voters: Sequence[UserConfig], challengers: Sequence[UserConfig]) -> Verdict:
        """Find the configs that differ from the reference, or else from most of the voters."""
        kernel, voters = self._replay.kernel, self._resolve_all(voters)
        if not kernel.checks:
            return Verdict({}, checked=False)
        self._bench = None  # The check changes its copies' inputs, and may need the memory of these.
        loop = TuningLoop.for_user_kernel(self.op, self.problem, self._gpu, voters, search=False)
        tuner, refusal = InProcessTuner(loop, self._new_bench()), None
        try:
            with contextlib.suppress(NoRightConfigError):
                tuner.check(self._resolve_all(challengers))
        except InconclusiveError as error:
            refusal = f"its recorded launch cannot tell right configs from wrong ones: {error}"
        except NoMajorityError as error:
            refusal = str(error)
        failures = {UserConfig(config.items): result for config, result in loop.results.items()}
        return Verdict(failures, tuner.checked, None if kernel.is_library else refusal)

    def _resolve(self, stored: UserConfig) -> UserConfig | None:
        config = self._replay.resolve(stored)
        return config if config and self._grid.covers(self._replay.kernel, config.config) else None

    def _resolve_all(self, stored: Sequence[UserConfig]) -> list[UserConfig]:
        return [*filter(None, map(self._resolve, stored))]

    def _new_bench(self) -> EventBench:
        kernel, launch, _ = self._replay
        return WorkerEventBench(
            kernel, launch.grid, Copies(self._footprint, launch.args, launch.kwargs), self._gpu, self._device
        )
