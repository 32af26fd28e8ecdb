"""The configs that are legal for the swapped kernel, and those of them that are worth searching."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from autotune_kernels.dtypes import vector_width
from autotune_kernels.gemm.caching import size_independent
from autotune_kernels.gemm.config import DEFAULT_GROUP, GemmConfig
from autotune_kernels.gemm.hopper.resources import groups
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.swapped.loop import MIN_HEIGHT
from autotune_kernels.gemm.swapped.memory import MAX_STAGES
from autotune_kernels.gemm.swapped.resources import (
    BLOCK,
    LINE,
    STRIP,
    buffers,
    chunks,
    cluster,
    grid,
    resident_clusters,
    shared_bytes,
    strips,
    weight_in_registers,
)
from autotune_kernels.gemm.swapped.tiling import DIVISION_BITS
from autotune_kernels.gpu import Gpu
from autotune_kernels.knobs import Choices
from autotune_kernels.sizes import cdiv

CHOICES: Choices = {
    "block_m": range(MIN_HEIGHT, 257, 8),
    "block_n": (64, 128, 192, 256, 384),
    "block_k": (32, 64, 128, 256),
    "warps": (4, 8, 12),
    "stages": range(2, MAX_STAGES.value + 1),
    "group_m": (1, 2, 4, 8, 16),
    "split_k": range(1, 9),
    "per_sm": (1, 2),
    "turns": (1, 2),
    "cluster_m": (1, 2),
    "cluster_n": (1, 2),
}
HEIGHT_LIMITS = 32, 64, 96, 128, 192, 256


def accepts(problem: GemmProblem, gpu: Gpu) -> bool:
    fused = problem.epilogue
    return (
        gpu.has_wgmma
        and (problem.itemsize == 2 or problem.precision == "tf32")
        and problem.layout in ("NN", "NT")
        and problem.batch == 1
        and min(problem.align_a, problem.align_b) == vector_width(problem.dtype)
        and not (problem.invariant or fused.activation_grad)
    )


def fits(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    return (
        accepts(problem, gpu)
        and _fits_form(problem, config, gpu)
        and config.split_k <= (steps := cdiv(problem.k, config.block_k))
        and max(grid(problem, config, gpu).items, 4 * steps) < 2**DIVISION_BITS.value
    )


@size_independent
def _fits_form(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    return (
        config.is_among(CHOICES)
        and config.block_n * config.turns % (BLOCK * groups(config)) == 0
        and (config.turns == 1 or (groups(config) == 2 and config.split_k == 1))
        and cluster(config) == max(config.split_k, config.cluster_m, config.cluster_n)
        and chunks(problem, config) in ((1,) if weight_in_registers(problem) else (1, 2, 4))
        and config.block_m <= STRIP * strips(problem, config)
        and gpu.room_for(shared_bytes(problem, config, buffers(problem, config, gpu))) >= config.per_sm
    )


def space(problem: GemmProblem, gpu: Gpu) -> list[GemmConfig]:
    if not accepts(problem, gpu):
        return []
    shared = (config for tile in _tiles(problem, gpu) for config in _clusters(problem, tile, gpu))
    return [pipeline for config in shared for pipeline in _pipelines(problem, config, gpu)]


def _heights(problem: GemmProblem) -> set[int]:
    """Return the values of `block_m` to try. Those that need only a few tiles are no higher than the bucket needs."""
    tokens = problem.size_range("m").high
    divisions = {limit: cdiv(tokens, limit) for limit in HEIGHT_LIMITS}
    return {max(MIN_HEIGHT, 8 * cdiv(tokens, 8 * rows)) if rows <= 4 else limit for limit, rows in divisions.items()}


def _tiles(problem: GemmProblem, gpu: Gpu) -> Iterator[GemmConfig]:
    knobs = (CHOICES[knob] for knob in ("block_n", "warps", "per_sm", "turns"))
    for block_m, block_n, warps, per_sm, turns in itertools.product(sorted(_heights(problem)), *knobs):
        tile = GemmConfig("swapped", block_m, block_n, LINE // problem.itemsize, warps, 3, per_sm=per_sm, turns=turns)
        if fits(problem, tile, gpu) and _is_promising(problem, tile, gpu):
            yield tile


def _is_promising(problem: GemmProblem, tile: GemmConfig, gpu: Gpu) -> bool:
    tiles = tile.tiles(problem)
    return not (
        # A tile that is mostly padding does nothing that a smaller one would not.
        tile.block_n >= max(problem.b_widths) + BLOCK
        # Even a split of K would leave most SMs idle.
        or (tile.block_n > BLOCK and tiles * 12 < gpu.sms)
        # Taking turns needs a second tile.
        or (tile.turns > 1 and (tiles <= gpu.sms or tile.per_sm > 1))
        # Once there are tiles to spare, small ones only read more.
        or (tiles > 2 * gpu.sms and tile.area(problem) < min(128, problem.m) * min(128, problem.m, problem.n))
        or (tiles > 2 * gpu.sms and tile.block_m < min(96, problem.m))
        # Three warp groups need all of an SM's registers.
        or (tile.per_sm > 1 and groups(tile) > 2)
    )


def _clusters(problem: GemmProblem, tile: GemmConfig, gpu: Gpu) -> Iterator[GemmConfig]:
    """Yield the ways for neighbouring programs to work together: not at all, by multicast, or by splitting K."""
    tiles = tile.tiles(problem)
    yield tile
    if problem.m > tile.block_m and tiles > gpu.sms // 2:
        yield replace(tile, cluster_m=2)
    if tile.block_m >= BLOCK and tiles > gpu.sms // 2:
        yield replace(tile, cluster_n=2)
    for parts in (2, 3, 4, 5, 6, 8):
        split = replace(tile, split_k=parts)
        if gpu.sms // 3 < tiles * parts and tiles <= resident_clusters(split, gpu) and split.steps(problem) >= 2:
            yield split


def _pipelines(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> Iterator[GemmConfig]:
    """Yield the deepest useful ring for each length of step. Long steps are for tiles whose steps are quick."""
    for lines in (1, 2) if config.stage_bytes(problem) <= 192 * LINE else (1,):
        longer = replace(config, block_k=lines * config.block_k)
        steps = longer.steps(problem) * cdiv(longer.tiles(problem), gpu.sms)
        most = min(max(3, steps), MAX_STAGES.value, gpu.shared_bytes // config.per_sm // longer.stage_bytes(problem))
        rings = (replace(longer, stages=stages) for stages in range(most, 2, -1))
        if deepest := next((ring for ring in rings if fits(problem, ring, gpu)), None):
            yield deepest
            if problem.m > DEFAULT_GROUP * config.block_m * config.cluster_m and config.tiles(problem) > 2 * gpu.sms:
                yield replace(deepest, group_m=16)
