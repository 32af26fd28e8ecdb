"""Pointer loads with split-K: any strides and alignment, sm80 and later."""

from dataclasses import replace

import triton
import triton.language as tl

from autotune_kernels.call import KernelCall, Pointer, Scratch
from autotune_kernels.gemm.config import Choices, GemmConfig, is_legal, tilings
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.tiles import await_inputs, tile_origin
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Family


@triton.jit
def multiple_of(value, UNIT: tl.constexpr):
    """Tell the compiler what the host has checked. `tl.multiple_of` is lost on a kernel's own arguments."""
    return value // UNIT * UNIT


@triton.jit
def tile_pointers(ptr, batch, rows, cols, stride_b, stride_r, stride_c, LAYOUT: tl.constexpr, ALIGN: tl.constexpr):
    ptr += batch.to(tl.int64) * multiple_of(stride_b, ALIGN)
    rows, cols = rows.to(tl.int64)[:, None], cols.to(tl.int64)[None, :]
    if LAYOUT != "T":
        rows *= multiple_of(stride_r, ALIGN)
    if LAYOUT != "N":
        cols *= multiple_of(stride_c, ALIGN)
    return ptr + rows + cols


@triton.jit
def tile_mask(rows, cols, height, width, LAYOUT: tl.constexpr, ALIGN: tl.constexpr):
    """A load is as wide as its mask is constant, so the contiguous extent carries the alignment too."""
    if LAYOUT == "T":
        height = multiple_of(height, ALIGN)
    else:
        width = multiple_of(width, ALIGN)
    return (rows[:, None] < height) & (cols[None, :] < width)


@triton.jit
def store_split(c_ptrs, inside, acc, partials_ptr, arrivals_ptr, tile, part, split_k, MAX_SPLIT: tl.constexpr):
    """The last part to arrive adds all parts in order: one launch, fp32 throughout, the same bits on every run."""
    AREA: tl.constexpr = acc.shape[0] * acc.shape[1]
    offsets = tl.arange(0, acc.shape[0])[:, None] * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :]
    partials = partials_ptr + tile * split_k * AREA + offsets
    tl.store(partials + part * AREA, acc, inside)
    tl.debug_barrier()  # Every thread has stored before one of them announces it.
    if tl.atomic_add(arrivals_ptr + tile, 1, sem="acq_rel") == split_k - 1:
        total = tl.zeros_like(acc)
        for index in tl.static_range(MAX_SPLIT):  # Unrolled, so that the loads are all in flight together.
            wanted = tl.where(index < split_k, inside, False)
            total += tl.load(partials + index * AREA, wanted, 0.0, cache_modifier=".cg")
        tl.store(c_ptrs, total.to(c_ptrs.dtype.element_ty), inside)
        tl.store(arrivals_ptr + tile, 0)


# Only the constants shape the binary, so it serves every size of every bucket with the same layout and alignment.
@triton.jit(do_not_specialize=range(5, 16))
def pointer_gemm(
    a_ptr, b_ptr, c_ptr, partials_ptr, arrivals_ptr,
    M, N, K, stride_ab, stride_am, stride_ak, stride_bb, stride_bk, stride_bn, group_m, split_k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, MAX_SPLIT: tl.constexpr,
    LAYOUT_A: tl.constexpr, LAYOUT_B: tl.constexpr, ALIGN_A: tl.constexpr, ALIGN_B: tl.constexpr, ALIGN_C: tl.constexpr,
    EVEN_K: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    tile, part, step = tl.program_id(0), 0, BLOCK_K
    if MAX_SPLIT > 1:  # The parts of a tile take turns along K.
        tile, part, step = tile // split_k, tile % split_k, BLOCK_K * split_k
    batch, m0, n0 = tile_origin(tile, M, N, group_m, BLOCK_M, BLOCK_N)
    offs_m, offs_n, offs_k = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    first_k = part * BLOCK_K
    a_ptrs = tile_pointers(a_ptr, batch, offs_m, first_k + offs_k, stride_ab, stride_am, stride_ak, LAYOUT_A, ALIGN_A)
    b_ptrs = tile_pointers(b_ptr, batch, first_k + offs_k, offs_n, stride_bb, stride_bk, stride_bn, LAYOUT_B, ALIGN_B)

    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    await_inputs(PDL)
    for k0 in range(first_k, K, step):
        left = BLOCK_K if EVEN_K else K - k0
        a = tl.load(a_ptrs, tile_mask(offs_m, offs_k, M, left, LAYOUT_A, ALIGN_A), 0.0)
        b = tl.load(b_ptrs, tile_mask(offs_k, offs_n, left, N, LAYOUT_B, ALIGN_B), 0.0)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
        a_ptrs += step * stride_ak.to(tl.int64)
        b_ptrs += step * stride_bk.to(tl.int64)

    c_ptrs = tile_pointers(c_ptr, batch, offs_m, offs_n, M.to(tl.int64) * N, N, 1, "N", ALIGN_C)
    inside = tile_mask(offs_m, offs_n, M, N, "N", ALIGN_C)
    if MAX_SPLIT > 1:
        store_split(c_ptrs, inside, acc, partials_ptr, arrivals_ptr, tile, part, split_k, MAX_SPLIT)
    else:
        tl.store(c_ptrs, acc.to(c_ptr.dtype.element_ty), inside)


CHOICES: Choices = {
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (16, 32, 64, 128, 256),
    "warps": (4, 8),
    "stages": (2, 3, 4, 6),
    "group_m": (4, 8, 16),
    "split_k": (1, 2, 3, 4, 6, 8),
    "per_sm": (1,),
}
MAX_PARTIALS = 2**24
"""fp32 values in split-K's workspace: 64 MiB for each stream, at most."""


def fits(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    return is_legal(problem, config, gpu, CHOICES) and (
        config.split_k == 1 or _scratch(problem, config).floats <= MAX_PARTIALS
    )


def space(problem: GemmProblem, gpu: Gpu) -> list[GemmConfig]:
    configs = (
        replace(tiling, split_k=split)
        for tiling in tilings("pointer", problem, gpu, CHOICES)
        for split in CHOICES["split_k"]
        if split == 1 or _split_pays(problem, tiling, split, gpu)
    )
    return [config for config in configs if fits(problem, config, gpu)]


def _split_pays(problem: GemmProblem, tiling: GemmConfig, split: int, gpu: Gpu) -> bool:
    return (
        # Splitting is for SMs that would idle.
        tiling.tiles(problem) <= gpu.sms
        and tiling.tiles(problem) * split <= 3 * gpu.sms
        # Each part needs a loop that fills its pipeline.
        and tiling.steps(problem) >= split * (tiling.stages - 1)
        # One program reads all of a tile's parts back, and holds their sum beside its own.
        and tiling.block_m * tiling.block_n * split <= 128 * 256
        and tiling.accumulators <= 64
    )


def _scratch(problem: GemmProblem, config: GemmConfig) -> Scratch:
    tiles = config.tiles(problem)
    return Scratch(floats=tiles * config.split_k * config.block_m * config.block_n, counters=tiles)


def call(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> KernelCall:
    scratch = _scratch(problem, config) if config.split_k > 1 else None
    sizes = problem.m, problem.n, problem.k, *problem.strides_a, *problem.strides_b, config.group_m, config.split_k
    return KernelCall(
        pointer_gemm,
        programs=config.tiles(problem) * config.split_k,
        operands=tuple(
            Pointer(problem.dtype, each > 1) for each in (problem.align_a, problem.align_b, problem.align_c)
        ),
        scratch=scratch,
        scalars=sizes if scratch else (None, None, *sizes),
        constants={
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "MAX_SPLIT": max(CHOICES["split_k"]) if scratch else 1,
            "LAYOUT_A": problem.layout[0],
            "LAYOUT_B": problem.layout[1],
            "ALIGN_A": problem.align_a,
            "ALIGN_B": problem.align_b,
            "ALIGN_C": problem.align_c,
            # Where K counts tokens it varies within the bucket, and a new count should not compile anything.
            "EVEN_K": problem.k % config.block_k == 0 and problem.tokens != "k",
            "PRECISION": problem.precision,
            "PDL": gpu.has_pdl,
        },
        warps=config.warps,
        stages=config.stages,
        pdl=gpu.has_pdl,
    )


POINTER = Family("pointer", fits, space, call)
