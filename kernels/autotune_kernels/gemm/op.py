"""The op `gemm`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune_kernels.dtypes import FP8
from autotune_kernels.gemm import cost_model
from autotune_kernels.gemm.config import INTERPRETER_BLOCK, GemmConfig
from autotune_kernels.gemm.fma import FMA
from autotune_kernels.gemm.hopper.family import HOPPER
from autotune_kernels.gemm.pointer import POINTER
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.swapped import space as swapped_space
from autotune_kernels.gemm.swapped.family import SWAPPED
from autotune_kernels.gemm.tma import TMA
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Harness, Op, PlotPoint, bucket_without

if TYPE_CHECKING:
    import torch

MAX_SIZE = 2**30
"""Rows, columns and tiles are numbered in 32 bits, with room for a tile to overhang. Offsets have 64 bits."""


class Gemm(Op[GemmProblem, GemmConfig]):
    name, label, size_unit = "gemm", "matmuls", "tokens"
    families = {family.name: family for family in (POINTER, TMA, HOPPER, SWAPPED, FMA)}  # noqa: RUF012

    def problem(self, fields: Mapping[str, Any]) -> GemmProblem:
        return GemmProblem.of_fields(fields)

    def config(self, family: str, knobs: Mapping[str, Any]) -> GemmConfig:
        return GemmConfig.read(family, knobs)

    def harness(self, problem: GemmProblem, device: torch.device) -> Harness:
        from autotune_kernels.gemm.harness import GemmHarness  # Imports torch.

        return GemmHarness(problem, device)

    def unsupported_reason(self, problem: GemmProblem, gpu: Gpu) -> str | None:
        if gpu.interpreted and problem.out_dtype == "bf16":
            return "Triton's interpreter computes bf16 wrongly"
        if problem.dtype == FP8 and not gpu.has_fp8:
            return "fp8 needs sm89 or later"
        if max(problem.m, sum(problem.b_widths), problem.k, problem.batch) > MAX_SIZE:
            return "the kernels take sizes up to 2^30"
        return None

    def default_trials(self, problem: GemmProblem, gpu: Gpu) -> int | None:
        """Most trials that ship in the package are of problems that `swapped` takes, so their search starts well."""
        return 12 if swapped_space.accepts(problem, gpu) else None

    def plot_point(self, problem: GemmProblem) -> PlotPoint:
        """Plot a matmul by its tokens.

        The category is `bf16` (which fp16 shares), the fp8 type, or an fp32 precision.
        """
        arithmetic = "ieee" if problem.uses_fma else problem.precision or (FP8 if problem.dtype == FP8 else "bf16")
        series, tokens = bucket_without(problem.bucket, problem.tokens), problem.size_range(problem.tokens).high
        return PlotPoint(series, tokens, problem.traffic, arithmetic, problem.flops)

    def to_invariant(self, problem: GemmProblem) -> GemmProblem:
        return replace(problem, invariant=True, actual=None)

    def warmup_variants(self, problem: GemmProblem) -> Iterator[GemmProblem]:
        for variant in super().warmup_variants(problem):
            yield variant
            if variant.epilogue.in_place:  # A call that accumulates often passes `alpha` and `beta`.
                yield replace(variant, actual=replace(variant.call_strides, weighted=True))

    def least_cost(self, problem: GemmProblem, gpu: Gpu) -> float:
        if gpu.interpreted:
            block = INTERPRETER_BLOCK
            return self.cost(problem, GemmConfig(POINTER.name, block, block, block, warps=4, stages=3), gpu)
        return cost_model.roofline_us(problem, gpu)


GEMM = Gemm()
