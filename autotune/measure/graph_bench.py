"""Checking and timing configs. This runs in the worker process, which holds one problem's tensors at a time."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotune.measure import timing
from autotune.measure.expectation import Expectation, WrongResultError
from autotune.measure.trial_result import TrialResult, compile_failure
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, Config, Problem
from autotune_kernels.launch import binding, scratch
from tuning_db import Status

HOST_SAMPLE_US = 1500
"""A sample of the host's time has only as many calls as the GPU finishes in this time."""
MAX_CACHED = 0.25
"""The share of the GPU's memory that may stay cached from one problem to the next. Allocating it anew takes time."""


class GraphBench:
    def __init__(self, op: AnyOp, problem: Problem, gpu: Gpu, device: torch.device, timer: timing.GraphTimer) -> None:
        self.op, self.problem, self._gpu, self._device, self._timer = op, problem, gpu, device, timer
        self._harness = harness = op.harness(problem, device)
        size = op.bytes_read(problem)
        sets = [harness.inputs()] if gpu.interpreted else timing.input_sets(harness.inputs, gpu.l2_bytes, size)
        self._inputs, output = sets[0], harness.output()
        self._outputs = _as_sequence(output)
        self._expected = [
            Expectation(tensor, harness.tolerance) for tensor in _as_sequence(harness.reference(*self._inputs))
        ]
        self._baseline = functools.partial(harness.baseline, out=output)
        self._calls = sets if gpu.interpreted else timer.calls_for(self._baseline, sets)
        self._baseline_graph: torch.cuda.CUDAGraph | None = None

    def trial(self, config: Config) -> TrialResult:
        try:
            kernel = self._bind(config)
        except Exception as error:
            return compile_failure(error)
        try:
            runner = self._check(kernel)
        except WrongResultError as error:
            return TrialResult(Status.WRONG, reason=str(error))
        if self._gpu.interpreted:
            time_us, torch_us = timing.wall_us(runner, self._inputs), None
        else:
            time_us, torch_us = self._time_against_baseline(runner)
        if not 0 < time_us < math.inf:
            return TrialResult(Status.CRASHED, reason=f"its time came out as {time_us}")
        speedup = torch_us / time_us if torch_us and self._harness.has_torch_op else None
        return TrialResult(Status.OK, time_us, speedup=speedup)

    def time_interleaved(self, configs: Sequence[Config], rounds: int) -> tuple[list[list[float]], list[float] | None]:
        """Return each config's samples, and PyTorch's if it is an alternative. Raise if an output is wrong."""
        runners = [self._check(self._bind(config)) for config in configs]
        if self._gpu.interpreted or not self._harness.has_torch_op:
            return self._sample(runners, rounds), None
        *samples, torch_samples = self._sample([*runners, self._baseline], rounds)
        return samples, torch_samples

    def host_times(self, config: Config, time_us: float) -> tuple[float, float]:
        """Return the host time of an eager call that allocates its output, for the config and for PyTorch."""
        kernel, output = self._bind(config), self._harness.output
        runners: list[timing.Runner] = [
            lambda *inputs: kernel(*inputs, *_as_sequence(output())),
            self._harness.baseline,
        ]
        calls = max(1, min(30, round(HOST_SAMPLE_US / time_us)))
        samples, torch_samples = timing.host_us(runners, self._inputs, calls, rounds=5)
        return min(samples), min(torch_samples)  # The compilers are using the other cores.

    def _bind(self, config: Config) -> binding.Launch:
        return binding.bind(self.op.call(self.problem, config, self._gpu), self._device)

    def _check(self, kernel: binding.Launch) -> timing.Runner:
        for expected, output in zip(self._expected, self._outputs, strict=True):
            expected.poison(output)
        kernel(*self._inputs, *self._outputs)
        for expected, output in zip(self._expected, self._outputs, strict=True):
            expected.check(output)
        return lambda *inputs: kernel(*inputs, *self._outputs)

    def _time_against_baseline(self, runner: timing.Runner) -> tuple[float, float]:
        """Return the runner's time and PyTorch's, both scaled to the GPU's clock at the problem's first trial.

        Near the power limit, the clock differs by 10% between trials. PyTorch is timed with every trial to show it.
        """
        self._baseline_graph = self._baseline_graph or self._timer.capture(self._baseline, self._calls)
        graphs = self._timer.capture(runner, self._calls), self._baseline_graph
        # A graph that has been filled out with repeats is short, and can afford more samples.
        samples, torch_samples = self._timer.replay(graphs, len(self._calls), 3 if len(self._calls) > 2 else 2)
        if (key := (self.op.name, self.problem)) not in _first_baseline_us:
            _first_baseline_us[key] = min(self._timer.replay([self._baseline_graph], len(self._calls), rounds=5)[0])
        ratio = statistics.median(us / torch_us for us, torch_us in zip(samples, torch_samples, strict=True))
        return ratio * _first_baseline_us[key], _first_baseline_us[key]

    def _sample(self, runners: Sequence[timing.Runner], rounds: int) -> list[list[float]]:
        if not self._gpu.interpreted:
            return self._timer.time_interleaved(runners, self._calls, rounds)
        by_round = [[timing.wall_us(runner, self._inputs) for runner in runners] for _ in range(rounds)]
        return [list(samples) for samples in zip(*by_round, strict=True)]


def _as_sequence(outputs: torch.Tensor | Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    return [outputs] if isinstance(outputs, torch.Tensor) else outputs


_timer = timing.GraphTimer()
_bench: GraphBench | None = None
_first_baseline_us: dict[tuple[str, Problem], float] = {}
"""PyTorch's best time at each problem's first trial."""


def bench_type_of(op: AnyOp) -> type[GraphBench]:
    return op.bench_type or GraphBench


def set_up(index: int | None) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if index is not None:
        torch.cuda.set_device(index)
        torch.cuda.set_stream(torch.cuda.Stream())


def load(op: AnyOp, problem: Problem, gpu: Gpu, index: int | None) -> bool:
    """Make the problem's inputs and reference, unless they are loaded. Return False if they do not fit in memory."""
    global _bench
    # Users' kernels may share a name and their arguments.
    if _bench is None or (_bench.op.name, _bench.problem) != (op.name, problem) or not (op.built_in or _bench.op == op):
        _bench = None  # Frees the last problem's tensors first.
        if index is not None and torch.cuda.memory_reserved() > MAX_CACHED * gpu.memory_bytes:
            _timer.release_memory()
        try:
            _bench = bench_type_of(op)(
                op, problem, gpu, torch.device("cpu" if index is None else f"cuda:{index}"), _timer
            )
        except torch.OutOfMemoryError:
            return False
    return True


def run(method: Callable[..., Any], *args: Any) -> Any:
    """Call a method of the loaded `GraphBench`."""
    global _bench
    result = method(_bench, *args)
    if isinstance(result, TrialResult) and result.status is Status.WRONG:
        _bench = None  # A wrong kernel may have written anywhere, and the next must not be blamed for it.
        scratch.discard_workspaces()
    return result
