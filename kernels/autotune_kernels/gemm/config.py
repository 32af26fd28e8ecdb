"""The knobs of the GEMM families, and the rules that prune all of their spaces."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autotune_kernels.dtypes import FP8
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gpu import Gpu
from autotune_kernels.knobs import Choices, Knobs
from autotune_kernels.sizes import cdiv

DEFAULT_GROUP = 8
INTERPRETER_BLOCK = 64
MAX_TILES = 2**31 - 2**16


@dataclass(frozen=True)
class GemmConfig(Knobs):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    group_m: int = DEFAULT_GROUP
    """The tile order. Tiles are visited in bands of this many rows of tiles."""
    split_k: int = 1
    """The number of programs that share one tile's sum over K."""
    per_sm: int = 1
    """The number of programs on each SM, in a persistent kernel."""
    in_flight: int = 1
    """How many steps of wgmma a warp group may have pending. Only `hopper` chooses this; Triton does for the others."""
    pitch: int = 1
    """An operand whose rows do not start on this many bytes is first copied into one whose rows do."""
    turns: int = 1
    """With 2, two warp groups take turns at whole tiles, so that one stores while the other multiplies."""
    cluster_m: int = 1
    """The number of programs with the same columns that share their loads of B, by multicast."""
    cluster_n: int = 1
    """The same for programs with the same rows, and their loads of A."""

    def tiles(self, problem: GemmProblem) -> int:
        columns = cdiv(problem.n, self.block_n)
        for width in problem.epilogue.siblings:
            columns += cdiv(width, self.block_n)
        return problem.batch * cdiv(problem.m, self.block_m) * columns

    def steps(self, problem: GemmProblem) -> int:
        """Return the number of iterations of one program's loop over K."""
        return cdiv(problem.k, self.block_k * self.split_k)

    def stage_bytes(self, problem: GemmProblem) -> int:
        return (self.block_m + self.block_n * problem.b_matrices) * self.block_k * problem.itemsize

    def pipeline_bytes(self, problem: GemmProblem) -> int:
        """Return the pipeline's shared memory. `tf32x3` splits a block of B in two, and so holds one block more."""
        halves = self.block_n * problem.b_matrices * self.block_k * problem.itemsize * (problem.precision == "tf32x3")
        return self.stages * self.stage_bytes(problem) + halves

    def area(self, problem: GemmProblem) -> int:
        """Return the number of accumulators in a tile."""
        return self.block_m * self.block_n * problem.b_matrices

    def accumulators(self, problem: GemmProblem) -> int:
        """Return the number of fp32 registers that each thread uses for accumulators."""
        return self.area(problem) // (32 * self.warps)


def tile_constants(problem: GemmProblem, config: GemmConfig) -> dict[str, int | str]:
    blocks = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k}
    return {**blocks, "LAYOUT_A": problem.layout[0], "LAYOUT_B": problem.layout[1]}


def is_legal(problem: GemmProblem, config: GemmConfig, gpu: Gpu, choices: Choices) -> bool:
    """Return whether the config is within the limits that apply to every family, whatever the problem's sizes."""
    return (
        config.is_among(choices)
        and config.pipeline_bytes(problem) <= gpu.shared_bytes
        # A thread has 255 registers, and needs some for addresses and operands.
        and config.accumulators(problem) <= 192
        # No instruction sums fewer than 32 bytes of K.
        and config.block_k * problem.itemsize >= 32
        and (not problem.invariant or sums_in_fixed_order(problem, config, gpu))
    )


def fits_grid(problem: GemmProblem, config: GemmConfig) -> bool:
    """Return whether the tiles can be numbered in 32 bits, as the grid's first axis and the kernels require."""
    return config.tiles(problem) * config.split_k < MAX_TILES


def sums_in_fixed_order(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    """Return whether the config gives a row the same bits, however many rows the problem has.

    Such configs traverse K from end to end, in steps of one length, with one kind of instruction. The interpreter sums
    with BLAS, whose order may depend on any of a block's sizes.
    """
    if gpu.interpreted:
        return config.split_k == 1 and (config.block_m, config.block_n, config.block_k) == (32, 32, INTERPRETER_BLOCK)
    # From sm90 on, Triton gives a tile of fewer than 64 rows the older instruction.
    one_kind = config.block_m >= 64 or gpu.capability < 90 or problem.uses_fma
    return config.split_k == 1 and config.block_k * problem.itemsize == 128 and one_kind


def tilings(family: str, problem: GemmProblem, gpu: Gpu, choices: Choices) -> Iterator[GemmConfig]:
    """Yield the tile shapes, pipelines and tile orders that could win. A family adds its other knobs to these."""
    sizes = {"block_m": problem.m, "block_n": max(problem.b_widths), "block_k": max(problem.k, 32 // problem.itemsize)}
    if problem.invariant:  # Invariance may require a block that is mostly padding.
        sizes = {knob: max(size, 128 if knob == "block_k" else 64) for knob, size in sizes.items()}
    blocks = [_blocks(choices[knob], size, gpu) for knob, size in sizes.items()]
    # The interpreter has neither warps nor a pipeline.
    warps, stages = ((4,), (3,)) if gpu.interpreted else (choices["warps"], choices["stages"])
    for knobs in itertools.product(*blocks, warps, stages):
        config = GemmConfig(family, *knobs)
        if gpu.interpreted or _is_promising(problem, config, gpu):
            # Order matters most when the tiles take several waves and several bands.
            order_matters = config.tiles(problem) > gpu.sms and problem.m > DEFAULT_GROUP * config.block_m
            order_matters &= sum(problem.b_widths) > config.block_n
            for group in choices["group_m"] if order_matters else (DEFAULT_GROUP,):
                yield replace(config, group_m=group)


def _blocks(values: Sequence[int], size: int, gpu: Gpu) -> list[int]:
    """Return the block sizes worth trying.

    One that is half padding does nothing that the next smaller one would not.
    """
    blocks = [value for value in values if value == values[0] or value < 2 * size]
    # The interpreter takes as long for a small block as for a large one, so many small ones would take minutes.
    return [block for block in blocks if block <= INTERPRETER_BLOCK][-2:] if gpu.interpreted else blocks


def _is_promising(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    area, stage_bytes = config.area(problem), config.stage_bytes(problem)
    row_bytes = config.block_k * problem.itemsize
    many_tiles = config.tiles(problem) > 2 * gpu.sms
    if problem.uses_fma:
        # The FMA units' loop is unrolled in full: past this it spills, and takes many seconds to compile.
        if config.accumulators(problem) * config.block_k > 2048:
            return False
    elif row_bytes < 128 and area < 128 * 64 and problem.k > config.block_k:
        return False  # Rows shorter than a cache line pay only where large tiles need the shared memory.
    two_sums = problem.precision in ("tf32x3", "precise") or problem.dtype == FP8
    return not (
        row_bytes > 512
        # Triton's own loops spill sooner than the limit, and some types hold a second sum beside the first.
        or config.accumulators(problem) > (64 if two_sums else 128)
        # Eight warps would have too little work.
        or (config.warps == 8 and area < 128 * 64)
        # Two stages hide little, so they are for when three do not fit. Stages beyond the loop's length stay empty.
        or (config.stages == 2 and 3 * stage_bytes <= gpu.shared_bytes)
        or config.stages > max(3, config.steps(problem))
        # Once there are tiles to spare, a narrow one only reads the other operand more often.
        or (many_tiles and config.block_m < min(64, problem.m))
        or (many_tiles and config.block_n < min(64, problem.n) and problem.m > 64)
    )
