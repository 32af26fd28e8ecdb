"""A persistent kernel fed by the tensor memory accelerator: 16-byte aligned operands, sm90 and later."""

from dataclasses import replace

import triton
import triton.language as tl

from autotune_kernels.call import Descriptor, KernelCall
from autotune_kernels.dtypes import vector_width
from autotune_kernels.gemm.config import Choices, GemmConfig, is_legal, tilings
from autotune_kernels.gemm.problem import GemmProblem, Strides
from autotune_kernels.gemm.tiles import await_inputs, tile_origin
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Family


@triton.jit
def load_tile(desc, batch, row, col, ROWS: tl.constexpr, COLS: tl.constexpr, LAYOUT: tl.constexpr):
    if LAYOUT == "N":
        tile = desc.load([batch, row, col]).reshape(ROWS, COLS)
    else:
        tile = desc.load([batch, col, row]).reshape(COLS, ROWS).T
    return tile


# `step_a` and `step_b` are 1, or 0 for an operand that the whole batch shares.
@triton.jit(do_not_specialize=range(3, 10))
def tma_gemm(
    a_desc, b_desc, c_desc, M, N, K, tiles, step_a, step_b, group_m,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    LAYOUT_A: tl.constexpr, LAYOUT_B: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    steps = tl.cdiv(K, BLOCK_K)
    tl.assume(steps > 0)
    await_inputs(PDL)
    # Flattened into one loop, so that a tile's first loads overlap the store of the tile before it.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        batch, m0, n0 = tile_origin(tile, M, N, group_m, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            a = load_tile(a_desc, batch * step_a, m0, step * BLOCK_K, BLOCK_M, BLOCK_K, LAYOUT_A)
            b = load_tile(b_desc, batch * step_b, step * BLOCK_K, n0, BLOCK_K, BLOCK_N, LAYOUT_B)
            acc = tl.dot(a, b, acc, input_precision=PRECISION)
        c_desc.store([batch, m0, n0], acc.to(c_desc.dtype).reshape(1, BLOCK_M, BLOCK_N))


CHOICES: Choices = {
    "block_m": (64, 128, 256),  # wgmma works on 64 rows at a time.
    "block_n": (32, 64, 128, 256),
    "block_k": (32, 64, 128, 256),
    "warps": (4, 8),
    "stages": (2, 3, 4, 5, 6),
    "group_m": (4, 8, 16),
    "split_k": (1,),
    "per_sm": (1, 2),
}


def accepts(problem: GemmProblem, gpu: Gpu) -> bool:
    aligned = min(problem.align_a, problem.align_b, problem.align_c) == vector_width(problem.dtype)
    # IEEE fp32 runs on the FMA units, which plain loads already keep fed.
    return gpu.has_tma and aligned and problem.precision != "ieee"


def fits(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    # The output leaves through shared memory too, and the pipeline's barriers live there.
    shared = config.stages * config.stage_bytes(problem) + config.block_m * config.block_n * problem.itemsize + 128
    return accepts(problem, gpu) and is_legal(problem, config, gpu, CHOICES) and gpu.room_for(shared) >= config.per_sm


def space(problem: GemmProblem, gpu: Gpu) -> list[GemmConfig]:
    configs = (
        replace(tiling, per_sm=per_sm)
        for tiling in tilings("tma", problem, gpu, CHOICES)
        for per_sm in CHOICES["per_sm"]
        if per_sm == 1 or tiling.tiles(problem) > gpu.sms
    )
    return [config for config in configs if fits(problem, config, gpu)] if accepts(problem, gpu) else []


def _descriptor(
    problem: GemmProblem, layout: str, shape: tuple[int, int], strides: Strides, block: tuple[int, int]
) -> Descriptor:
    """TMA wants the contiguous dimension last and no stride of zero."""
    leading = strides.row
    if layout == "T":
        shape, block, leading = shape[::-1], block[::-1], strides.col
    count, between = (problem.batch, strides.batch) if strides.batch else (1, leading)
    return Descriptor(problem.dtype, (count, *shape), (between, leading, 1), (1, *block))


def call(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> KernelCall:
    m, n, k, tiles = problem.m, problem.n, problem.k, config.tiles(problem)
    a, b = problem.strides_a, problem.strides_b
    return KernelCall(
        tma_gemm,
        programs=min(tiles, gpu.sms * config.per_sm),
        operands=(
            _descriptor(problem, problem.layout[0], (m, k), a, (config.block_m, config.block_k)),
            _descriptor(problem, problem.layout[1], (k, n), b, (config.block_k, config.block_n)),
            _descriptor(problem, "N", (m, n), Strides(m * n, n, 1), (config.block_m, config.block_n)),
        ),
        scalars=(m, n, k, tiles, int(a.batch != 0), int(b.batch != 0), config.group_m),
        constants={
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "LAYOUT_A": problem.layout[0],
            "LAYOUT_B": problem.layout[1],
            "PRECISION": problem.precision,
            "PDL": gpu.has_pdl,
        },
        warps=config.warps,
        stages=config.stages,
        pdl=gpu.has_pdl,
    )


TMA = Family("tma", fits, space, call)
