"""The op `moe`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from autotune_kernels.gpu import Gpu
from autotune_kernels.grouped.op import GROUPED_MM
from autotune_kernels.grouped.pointer import POINTER
from autotune_kernels.grouped.tma import TMA
from autotune_kernels.interfaces import Harness, Op, PlotPoint
from autotune_kernels.moe.combine import MAX_TOP_K
from autotune_kernels.moe.config import MoeConfig
from autotune_kernels.moe.direct import DIRECT
from autotune_kernels.moe.problem import ID_DTYPES, MoeProblem
from autotune_kernels.moe.sorted import sorted_family

if TYPE_CHECKING:
    import torch

FAMILIES = DIRECT, sorted_family(POINTER, fingerprint="1"), sorted_family(TMA, fingerprint="1")


class Moe(Op[MoeProblem, MoeConfig]):
    name, label, size_unit = "moe", "layers of experts", "tokens"
    families = {family.name: family for family in FAMILIES}  # noqa: RUF012

    def problem(self, fields: Mapping[str, Any]) -> MoeProblem:
        return MoeProblem.of_fields(fields)

    def config(self, family: str, knobs: Mapping[str, Any]) -> MoeConfig:
        return MoeConfig.read(family, knobs)

    def harness(self, problem: MoeProblem, device: torch.device) -> Harness:
        from autotune_kernels.moe.harness import MoeHarness  # Imports torch.

        return MoeHarness(self, problem, device)

    def unsupported_reason(self, problem: MoeProblem, gpu: Gpu) -> str | None:
        if problem.top_k > MAX_TOP_K:
            return f"the kernels take up to {MAX_TOP_K} experts for a token"
        if problem.tokens * problem.hidden >= 2**38:
            return "the kernels take fewer than 2^38 elements of x"
        return GROUPED_MM.unsupported_reason(problem.up, gpu) or GROUPED_MM.unsupported_reason(problem.down, gpu)

    def default_trials(self, problem: MoeProblem, gpu: Gpu) -> int:
        """A config tunes two matmuls at once."""
        return 48

    def bytes_read(self, problem: MoeProblem) -> int:
        return problem.traffic

    def least_cost(self, problem: MoeProblem, gpu: Gpu) -> float:
        return GROUPED_MM.least_cost(problem.up, gpu) + GROUPED_MM.least_cost(problem.down, gpu)

    def plot_point(self, problem: MoeProblem) -> PlotPoint:
        return PlotPoint(problem.layer, problem.size_range("tokens").high, problem.traffic, "bf16", problem.flops)

    def warmup_variants(self, problem: MoeProblem) -> Iterator[MoeProblem]:
        """No binary depends on the number of tokens within a bucket."""
        for id_dtype, routing_dtype in itertools.product(ID_DTYPES, ("fp32", problem.dtype)):
            yield replace(problem, id_dtype=id_dtype, routing_dtype=routing_dtype)


MOE = Moe()
