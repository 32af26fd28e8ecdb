"""A grouped matmul as one stage of a call, with what `moe` fuses into it, and the rules that both families share."""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from autotune_kernels.gemm.config import MAX_TILES, GemmConfig, tilings
from autotune_kernels.gemm.epilogue import activate
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gpu import Gpu
from autotune_kernels.grouped import schedule
from autotune_kernels.grouped.problem import GroupedProblem
from autotune_kernels.interfaces import Family
from autotune_kernels.knobs import Choices
from autotune_kernels.launch.arguments import Pointer
from autotune_kernels.launch.call import KernelCall

SMALL_GROUP, LARGE_GROUP = 0.7, 1.4
"""Groups are uneven, so a config is judged on groups of these shares of the mean size."""


@triton.jit
def within(indices, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Return the mask of a block's indices. It is compiled out if whole blocks make up the size."""
    return tl.full(indices.shape, True, tl.int1) if SIZE % BLOCK == 0 else indices < SIZE


@triton.jit
def gate(gates, ups, ACTIVATION: tl.constexpr):
    return activate(gates, ACTIVATION) * ups


@dataclass(frozen=True)
class Stage:
    problem: GroupedProblem
    activation: str | None = None
    """If this is set, A's rows are gathered, and the first half of B's columns gates the second half."""
    fp8: bool = False
    """Whether B is fp8, with a scale for each block."""

    @property
    def slots(self) -> tuple[str, ...]:
        """`groups` holds the table of tiles, or the offsets if the groups divide K. `sources` holds rows of A."""
        return "a", "b", "groups", "c", *["sources"] * bool(self.activation), *["scales"] * self.fp8

    def pointer(self, name: str) -> Pointer | None:
        if name not in self.slots:
            return None
        data = "uint8" if self.fp8 and name == "b" else self.problem.dtype
        dtype = {"groups": "int32", "sources": "int32", "scales": "fp32"}.get(name, data)
        return Pointer(self.slots.index(name), dtype, aligned=dtype == data)

    def tiles(self, config: GemmConfig) -> int:
        """Return the most tiles that any division of the rows can need."""
        return schedule.most_tiles(self.problem, config.block_m, config.block_n)

    def constants(self, config: GemmConfig, gpu: Gpu) -> dict[str, Any]:
        """The sizes that are fixed within a bucket are compiled in, since a model has few kinds of expert."""
        problem, blocks = self.problem, {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n}
        rest = {"K": problem.k, "LAYOUT_B": problem.layout[1], "ACTIVATION": self.activation}
        rest = {"M": problem.m} if problem.divides_k else rest
        return {"N": problem.n, **rest, **blocks, "BLOCK_K": config.block_k, "PDL": gpu.has_pdl}

    @property
    def typical_gemms(self) -> tuple[GemmProblem, ...]:
        """Batched GEMMs like the problem, through which the GEMM's search spaces and cost models serve it."""
        return _typical_gemms(self.problem)

    def tilings(self, family: str, gpu: Gpu, choices: Choices) -> list[GemmConfig]:
        """Return the tilings that could win on small groups or on large ones."""
        found = (tiling for gemm in self.typical_gemms for tiling in tilings(family, gemm, gpu, choices))
        return list(dict.fromkeys(found))

    def is_legal(self, config: GemmConfig, choices: Choices) -> bool:
        return (
            config.is_among(choices)
            and config.block_m * config.block_n <= 128 * 32 * config.warps  # More accumulators would spill.
            and self.tiles(config) < MAX_TILES
        )

    def pipeline_bytes(self, config: GemmConfig) -> int:
        return config.stages * config.block_k * 2 * (config.block_m + config.block_n)


@functools.lru_cache(maxsize=1024)
def _typical_gemms(problem: GroupedProblem) -> tuple[GemmProblem, ...]:
    batch = problem.groups if problem.divides_k else problem.groups_in_use

    def with_groups_of(share: float) -> GemmProblem:
        rows = min(problem.rows, math.ceil(share * problem.rows / batch))
        m, k = (problem.m, rows) if problem.divides_k else (rows, problem.k)
        return GemmProblem.dense(m, problem.n, k, batch=batch, dtype=problem.dtype, layout=problem.layout)

    return with_groups_of(SMALL_GROUP), with_groups_of(LARGE_GROUP)


@dataclass(frozen=True)
class StageFamily:
    """One design of the grouped kernels. It borrows the name and the cost model of the GEMM family that it is like."""

    dense: Family[GemmProblem, GemmConfig]
    fits: Callable[[Stage, GemmConfig, Gpu], bool]
    space: Callable[[Stage, Gpu], list[GemmConfig]]
    call: Callable[[Stage, GemmConfig, Gpu], KernelCall]

    def cost(self, stage: Stage, config: GemmConfig, gpu: Gpu) -> float:
        return statistics.fmean(self.dense.cost(gemm, config, gpu) for gemm in stage.typical_gemms)

    def features(self, stage: Stage, config: GemmConfig, gpu: Gpu) -> list[float]:
        return [*self.dense.features(stage.typical_gemms[-1], config, gpu), stage.fp8]
