"""The op `int4`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.fma import FMA
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gpu import Gpu
from autotune_kernels.int4 import cost_model
from autotune_kernels.int4.mma.family import MMA
from autotune_kernels.int4.problem import BLOCK, Int4Problem
from autotune_kernels.int4.unpack import unpacking_family
from autotune_kernels.int4.wgmma.family import WGMMA
from autotune_kernels.interfaces import Harness, Op, PlotPoint, bucket_without

if TYPE_CHECKING:
    import torch

MAX_WEIGHTS = 2**33
"""The packed words are numbered in 32 bits, with room for a pipeline to run ahead."""
UNPACKING = [unpacking_family(family) for family in GEMM.families.values() if family is not FMA]


class Int4(Op[Int4Problem, GemmConfig]):
    name, label, size_unit = "int4", "int4 layers", "tokens"
    families = {family.name: family for family in (MMA, WGMMA, *UNPACKING)}  # noqa: RUF012

    def problem(self, fields: Mapping[str, Any]) -> Int4Problem:
        return Int4Problem.of_fields(fields)

    def config(self, family: str, knobs: Mapping[str, Any]) -> GemmConfig:
        return GemmConfig.read(family, knobs)

    def harness(self, problem: Int4Problem, device: torch.device) -> Harness:
        from autotune_kernels.int4.harness import Int4Harness  # Imports torch.

        return Int4Harness(problem, device)

    def unsupported_reason(self, problem: Int4Problem, gpu: Gpu) -> str | None:
        if problem.padded_n * problem.blocks * BLOCK > MAX_WEIGHTS:
            return "the kernels take up to 2^33 weights"
        return GEMM.unsupported_reason(problem.dense, gpu)

    def plot_point(self, problem: Int4Problem) -> PlotPoint:
        series, tokens = f"int4 {bucket_without(problem.bucket, 'm')}", problem.size_range("m").high
        return PlotPoint(series, tokens, problem.traffic, "bf16", problem.dense.flops)

    def to_invariant(self, problem: Int4Problem) -> Int4Problem:
        return replace(problem, invariant=True)

    def warmup_variants(self, problem: Int4Problem) -> Iterator[Int4Problem]:
        """A bucket does not say what type the scales have. Checkpoints have them in fp16, or in the model's type."""
        for variant in super().warmup_variants(problem):
            for scale_dtype in dict.fromkeys((problem.scale_dtype, problem.dtype, "fp16")):
                yield replace(variant, scale_dtype=scale_dtype)

    def least_cost(self, problem: Int4Problem, gpu: Gpu) -> float:
        return GEMM.least_cost(problem.dense, gpu) if gpu.interpreted else cost_model.roofline_us(problem, gpu)


INT4 = Int4()
