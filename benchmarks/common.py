"""What the GPU benchmarks share."""

import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import triton

from autotune.tuning import timing
from autotune.workloads.table import grouped_tasks
from autotune.workloads.task import Task
from autotune.workloads.values import Dtype
from autotune_kernels.devices import describe_card
from autotune_kernels.gemm.harness import GemmHarness
from autotune_kernels.gemm.problem import GemmProblem

WORKLOAD = Path(__file__).with_name("gemm.csv")
ROUNDS, SAMPLE_US = 11, 3000


def start() -> str:
    """Take the first GPU, and say what it is."""
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU")
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream cannot be captured.
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def read_workload(path: Path) -> list[tuple[str, Task]]:
    return grouped_tasks(path, Dtype("bf16"), "NT", lambda text: print(text, file=sys.stderr))


class Track:
    """One problem's inputs, to check runners on and to race them over."""

    timer = timing.GraphTimer()

    def __init__(self, problem: GemmProblem) -> None:
        self._harness = GemmHarness(problem, torch.device("cuda", 0))
        sets = timing.input_sets(self._harness.inputs, describe_card(0).l2_bytes)
        self.inputs, self._calls = sets[0], self.timer.calls_for(torch.matmul, sets)

    def check(self, runner: timing.Runner) -> None:
        expected, tolerance = self._harness.reference(*self.inputs), self._harness.tolerance
        floor = tolerance * float(expected.square().mean().sqrt())
        torch.testing.assert_close(runner(*self.inputs).to(expected.dtype), expected, rtol=tolerance, atol=floor)

    def race(self, runners: Sequence[timing.Runner]) -> list[float]:
        """Each runner's median device time in microseconds, from interleaved graph replays."""
        return [statistics.median(each) for each in self.timer.race(runners, self._calls, ROUNDS, SAMPLE_US)]
