"""Inputs, reference and baseline for tuning one product."""

import torch
from torch import Tensor

from autotune_kernels.dtypes import TORCH_NAMES
from autotune_kernels.gemm.problem import GemmProblem, Strides

# Twice the output's rounding step for the half types. TF32 truncates each input to 10 bits.
ROUNDING = {"fp16": 2**-10, "bf16": 2**-7, "tf32": 2**-7, "ieee": 2**-18}


def tolerance(problem: GemmProblem) -> float:
    # Tensor cores truncate as they accumulate, so that error grows with K itself and not with its root.
    return ROUNDING[problem.precision or problem.dtype] + min(problem.k * 2**-26, 2**-4)


class GemmHarness:
    """For a process of its own: it sets torch's TF32 switch and draws from torch's generator."""

    def __init__(self, problem: GemmProblem, device: torch.device) -> None:
        self.problem, self.device = problem, device
        self.dtype: torch.dtype = getattr(torch, TORCH_NAMES[problem.dtype])
        self.tolerance = tolerance(problem)
        torch.backends.cuda.matmul.fp32_precision = problem.precision or "ieee"

    def inputs(self) -> tuple[Tensor, ...]:
        problem = self.problem
        return self._random(problem.m, problem.k, problem.strides_a), self._random(
            problem.k, problem.n, problem.strides_b
        )

    def output(self) -> Tensor:
        return torch.empty(self._shape(self.problem.m, self.problem.n), dtype=self.dtype, device=self.device)

    def reference(self, *inputs: Tensor) -> Tensor:
        wide = torch.float64 if self.dtype == torch.float32 else torch.float32
        return torch.matmul(*(each.to(wide) for each in inputs))

    def baseline(self, *inputs: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.matmul(*inputs) if out is None else torch.matmul(*inputs, out=out)

    def _shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return (self.problem.batch, rows, cols) if self.problem.batch > 1 else (rows, cols)

    def _random(self, rows: int, cols: int, strides: Strides) -> Tensor:
        shape = self._shape(rows, cols)
        steps = strides[-len(shape) :]
        span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
        storage = torch.empty(span, dtype=self.dtype, device=self.device)
        return storage.normal_(std=self.problem.k**-0.25).as_strided(shape, steps)  # Outputs are near 1 at any K.
