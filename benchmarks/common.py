"""Helpers that the GPU benchmarks share."""

import functools
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import triton
from torch import Tensor

from autotune import dispatch
from autotune.base.task import Task
from autotune.measure import timing
from autotune.measure.ranking import remove_drift
from autotune.workloads.table import grouped_tasks
from autotune.workloads.values import Dtype
from autotune_kernels.devices import describe_gpu
from autotune_kernels.gemm.harness import GemmHarness
from autotune_kernels.gemm.problem import GemmProblem

WORKLOAD = Path(__file__).with_name("gemm.csv")
ROUNDS = 31
TIMER = timing.GraphTimer()


def start() -> str:
    """Prepare the first GPU for timing, and return a line that describes it."""
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def read_workload(path: Path) -> list[tuple[str, Task]]:
    return grouped_tasks(path, Dtype("bf16"), "NT", lambda text: print(text, file=sys.stderr))


def run_sweep(workload: Path, database: Path) -> None:
    command = sys.executable, "-m", "autotune", "sweep", workload, "--db", database
    subprocess.run(command, stdout=sys.stderr, check=True)


def device_times(runners: Sequence[timing.Runner], calls: Sequence[timing.Inputs]) -> list[float]:
    """Return each runner's median microseconds in interleaved graph replays, with changes of the clock divided out."""
    return [statistics.median(samples) for samples in remove_drift(TIMER.time_interleaved(runners, calls, ROUNDS))]


def summarize(speedups: Sequence[float]) -> str:
    geomean = statistics.geometric_mean(speedups)
    return f"geomean x{geomean:.3f}, worst x{min(speedups):.3f}, best x{max(speedups):.3f}"


def dispatch_call(problem: GemmProblem, out_dtype: torch.dtype) -> timing.Runner:
    """Return a function that runs the problem through `autotune.dispatch`, given the inputs of its harness."""
    epilogue, precision = problem.epilogue, problem.precision
    unsupported = epilogue.in_place or epilogue.siblings or epilogue.keep_sums or epilogue.activation_grad
    if unsupported or (problem.batch > 1 and str(epilogue)):
        sys.exit(f"this benchmark cannot run {problem}")

    def linear(a: Tensor, b: Tensor, *rest: Tensor) -> Tensor:
        named = dict(zip(problem.slots[2:], rest, strict=False))
        return dispatch.linear(a, b.T, **named, activation=epilogue.activation, precision=precision)

    if epilogue.scales:
        return lambda a, b, scale_a, scale_b, bias=None: dispatch.scaled_mm(
            a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype
        )
    if epilogue.gated:
        return lambda a, b, up: dispatch.gated_linear(a, b.T, up.T, activation=epilogue.activation or "silu")
    return linear if str(epilogue) else functools.partial(dispatch.matmul, precision=precision)


class ConfiguredRunner:
    """A runner that configures dispatch with its settings whenever a different runner was called last."""

    current: "ConfiguredRunner | None" = None

    def __init__(self, runner: timing.Runner, *, use: str, invariant: bool = False) -> None:
        self._runner, self._use, self._invariant = runner, use, invariant

    def __call__(self, *inputs: Tensor) -> Tensor:
        if ConfiguredRunner.current is not self:
            ConfiguredRunner.current = self
            dispatch.configure(use=self._use, invariant=self._invariant)
        return self._runner(*inputs)  # type: ignore[no-any-return]


class GemmBench:
    """The inputs of one GEMM problem, on which runners are checked and timed."""

    def __init__(self, problem: GemmProblem) -> None:
        self._harness = harness = GemmHarness(problem, torch.device("cuda", 0))
        self.baseline, self.dispatched = harness.baseline, dispatch_call(problem, harness.out_dtype)
        sets = timing.input_sets(harness.inputs, describe_gpu(0).l2_bytes)
        self.inputs, self._calls = sets[0], TIMER.calls_for(self.baseline, sets)
        expected = harness.reference(*self.inputs)
        assert isinstance(expected, Tensor), "`dispatch_call` refuses problems with several outputs"
        self._expected = expected

    def check(self, runner: timing.Runner, *, every_element: bool) -> None:
        """Only our kernels are held to the bound on every element. cuBLAS may add the parts of a long sum in fp16."""
        expected, tolerance = self._expected, self._harness.tolerance
        if every_element:
            floor = tolerance * float(expected.square().mean().sqrt())
            torch.testing.assert_close(runner(*self.inputs).to(expected.dtype), expected, rtol=tolerance, atol=floor)
        elif not (error := self.error(runner)) <= tolerance:
            sys.exit(f"{self._harness.problem}: an error of {error:.1e}, where {tolerance:.1e} is allowed")

    def error(self, runner: timing.Runner) -> float:
        return float((runner(*self.inputs) - self._expected).norm() / self._expected.norm())

    def time_interleaved(self, runners: Sequence[timing.Runner]) -> list[float]:
        return device_times(runners, self._calls)
