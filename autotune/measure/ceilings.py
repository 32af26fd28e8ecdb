"""The highest rates that PyTorch reaches on a GPU, for the report's roofline. This runs in the worker process."""

import functools

import torch

from autotune.measure import timing
from autotune_kernels.dtypes import FP8
from autotune_kernels.gemm.harness import GemmHarness
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import Epilogue, GemmProblem
from autotune_kernels.gpu import Gpu

COPY_BYTES = 2**30
SIDES = (4096, 8192)
ROUNDS = 5

_square = functools.partial(GemmProblem.dense, layout="NT")
_MATMULS = {
    "bf16": functools.partial(_square, dtype="bf16"),
    FP8: functools.partial(_square, dtype=FP8, epilogue=Epilogue(scales="tensor", out_dtype="bf16")),
    "tf32": functools.partial(_square, dtype="fp32", precision="tf32"),
    "ieee": functools.partial(_square, dtype="fp32", precision="ieee"),
}


def measure(gpu: Gpu) -> dict[str, float]:
    timer, rates = timing.GraphTimer(), dict[str, float]()
    for kind, matmul in _MATMULS.items():
        for problem in (matmul(side, side, 4096) for side in SIDES):
            if not GEMM.unsupported_reason(problem, gpu):
                harness = GemmHarness(problem, torch.device("cuda"))
                rate = problem.flops / _fastest_seconds(timer, harness.baseline, harness.inputs())
                rates[kind] = max(rate, rates.get(kind, 0))
    rates["copy"] = copy_rate(timer)
    torch.cuda.empty_cache()
    return rates


def copy_rate(timer: timing.GraphTimer) -> float:
    """Return the bytes read and written per second. A kernel is timed too, since a graph's copy node can be slower."""
    source, target = torch.randn(2, COPY_BYTES // 4, device="cuda")
    copies: list[timing.Runner] = [target.copy_, functools.partial(torch.neg, out=target)]
    return 2 * COPY_BYTES / min(_fastest_seconds(timer, copy, (source,)) for copy in copies)


def _fastest_seconds(timer: timing.GraphTimer, runner: timing.Runner, inputs: timing.Inputs) -> float:
    runner(*inputs)
    [samples] = timer.time_interleaved([runner], [inputs] * 2, ROUNDS)
    return min(samples) / 1e6
