"""The `pointer` family: a program for each tile, with plain loads. It runs on sm80 and later."""

import triton
import triton.language as tl

from autotune_kernels.block_scaled.swapped import slices
from autotune_kernels.block_scaled.tile_scales import BLOCK
from autotune_kernels.gemm import pointer as dense
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.tiles import tile_origin
from autotune_kernels.gpu import Gpu
from autotune_kernels.grouped import fp8
from autotune_kernels.grouped.fp8 import sum_fp8
from autotune_kernels.grouped.schedule import group_bounds, read_tile
from autotune_kernels.grouped.stage import Stage, StageFamily, gate, within
from autotune_kernels.intrinsics import await_inputs
from autotune_kernels.knobs import Choices
from autotune_kernels.launch.call import KernelCall


@triton.jit
def multiply_rows(
    a_ptr, b_ptr, scales_ptr, c_ptr, sources, targets, has_row, group, n0,
    N: tl.constexpr, K: tl.constexpr, LAYOUT_B: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Multiply some rows of A by a strip of one group's B, and store the results in some rows of C."""
    cols, offs_k = n0 + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    has_col = within(cols, N, BLOCK_N)
    if ACTIVATION is not None:  # A thread holds neighbouring columns, so each gate is put next to its up projection.
        cols = cols % 2 * (N // 2) + cols // 2
    STRIDE_BK: tl.constexpr = N if LAYOUT_B == "N" else 1
    STRIDE_BN: tl.constexpr = 1 if LAYOUT_B == "N" else K
    a_ptrs = a_ptr + sources.to(tl.int64)[:, None] * K + offs_k[None, :]
    b_ptrs = b_ptr + group.to(tl.int64) * (K * N) + (offs_k[:, None] * STRIDE_BK + cols[None, :] * STRIDE_BN)

    if scales_ptr is None:
        acc = tl.zeros((sources.shape[0], BLOCK_N), tl.float32)
        for k0 in range(0, K, BLOCK_K):
            has_k = within(k0 + offs_k, K, BLOCK_K)
            a = tl.load(a_ptrs, has_row[:, None] & has_k[None, :], 0.0)
            acc = tl.dot(a, tl.load(b_ptrs, has_k[:, None] & has_col[None, :], 0.0), acc)
            a_ptrs += BLOCK_K
            b_ptrs += BLOCK_K * STRIDE_BK
    else:
        scale_ptrs = scales_ptr + (group * tl.cdiv(N, BLOCK) + cols // BLOCK) * tl.cdiv(K, BLOCK)
        a_rows, b_rows = a_ptr + sources.to(tl.int64) * K, b_ptr + group.to(tl.int64) * (K * N) + cols * K
        acc = sum_fp8(a_rows, b_rows, scale_ptrs, has_row, has_col, K, BLOCK_K, SLICES, STAGES)

    HALVES: tl.constexpr = 1 if ACTIVATION is None else 2
    if ACTIVATION is not None:
        gates, ups = acc.reshape(acc.shape[0], BLOCK_N // 2, 2).split()
        acc = gate(gates, ups, ACTIVATION)
    out_cols = tl.multiple_of(n0 // HALVES, BLOCK_N // HALVES) + tl.arange(0, BLOCK_N // HALVES)
    c_ptrs = c_ptr + targets.to(tl.int64)[:, None] * (N // HALVES) + out_cols[None, :]
    has_out_col = within(out_cols, N // HALVES, BLOCK_N // HALVES)
    tl.store(c_ptrs, acc.to(c_ptr.dtype.element_ty), has_row[:, None] & has_out_col[None, :])


@triton.jit(do_not_specialize=["group_m"])
def pointer_grouped_m(
    a_ptr, b_ptr, scales_ptr, c_ptr, tiles_ptr, sources_ptr, group_m,
    N: tl.constexpr, K: tl.constexpr, LAYOUT_B: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
    SLICES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    row_tiles = tl.load(tiles_ptr)
    if tl.program_id(0) >= row_tiles * tl.cdiv(N, BLOCK_N):  # The grid has room for the worst division of the rows.
        return
    group, start, end, n0 = read_tile(tiles_ptr, tl.program_id(0), row_tiles, N, group_m, BLOCK_N)
    rows = start + tl.arange(0, BLOCK_M)
    sources = rows if sources_ptr is None else tl.load(sources_ptr + rows, rows < end, 0)
    multiply_rows(
        a_ptr, b_ptr, scales_ptr, c_ptr, sources, rows, rows < end, group, n0,
        N, K, LAYOUT_B, ACTIVATION, BLOCK_N, BLOCK_K, SLICES, STAGES,
    )  # fmt: skip


@triton.jit(do_not_specialize=["K", "group_m"])
def pointer_grouped_k(
    a_ptr, b_ptr, c_ptr, offs_ptr, K, group_m,
    N: tl.constexpr, M: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    group, m0, n0 = tile_origin(tl.program_id(0), M, N, group_m, BLOCK_M, BLOCK_N)
    rows, cols, offs_k = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    has_row, has_col = within(rows, M, BLOCK_M)[:, None], within(cols, N, BLOCK_N)[None, :]
    await_inputs(PDL)
    start, end = group_bounds(offs_ptr, group, True, K)
    a_ptrs = a_ptr + start.to(tl.int64) * M + (offs_k[None, :] * M + rows[:, None])
    b_ptrs = b_ptr + start.to(tl.int64) * N + (offs_k[:, None] * N + cols[None, :])
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(start, end, BLOCK_K):
        has_k = offs_k < end - k0
        a, b = tl.load(a_ptrs, has_row & has_k[None, :], 0.0), tl.load(b_ptrs, has_k[:, None] & has_col, 0.0)
        acc = tl.dot(a, b, acc)
        a_ptrs += BLOCK_K * M
        b_ptrs += BLOCK_K * N
    c_ptrs = c_ptr + group.to(tl.int64) * (M * N) + (rows[:, None] * N + cols[None, :])
    tl.store(c_ptrs, acc.to(c_ptr.dtype.element_ty), has_row & has_col)


CHOICES: Choices = {
    "block_m": (16, 32, 64, 128),
    "block_n": (16, 32, 64, 128, 256),
    "block_k": (32, 64, 128, 256),
    "warps": (4, 8),
    "stages": (2, 3, 4, 6),
    "group_m": (4, 8, 16),
}


def fits(stage: Stage, config: GemmConfig, gpu: Gpu) -> bool:
    if stage.fp8:
        return fp8.fits(stage, config, gpu)
    return stage.is_legal(config, CHOICES) and stage.pipeline_bytes(config) <= gpu.shared_bytes


def space(stage: Stage, gpu: Gpu) -> list[GemmConfig]:
    if stage.fp8:
        return fp8.space(stage, gpu)
    return [config for config in stage.tilings("pointer", gpu, CHOICES) if fits(stage, config, gpu)]


def loop_constants(stage: Stage, config: GemmConfig) -> dict[str, int]:
    return {"SLICES": slices(config) if stage.fp8 else 1, "STAGES": config.stages}


def call(stage: Stage, config: GemmConfig, gpu: Gpu) -> KernelCall:
    if stage.problem.divides_k:
        kernel, arguments = pointer_grouped_k, (*map(stage.pointer, ("a", "b", "c", "groups")), stage.problem.k)
    else:
        kernel, arguments = pointer_grouped_m, (*map(stage.pointer, ("a", "b", "scales", "c", "groups", "sources")),)
    return KernelCall(
        kernel,
        programs=stage.tiles(config),
        arguments=(*arguments, config.group_m),
        constants=stage.constants(config, gpu) | ({} if stage.problem.divides_k else loop_constants(stage, config)),
        warps=config.warps,
        stages=config.stages,
        pdl=gpu.has_pdl,
    )


class _PointerFamily(StageFamily):
    def cost(self, stage: Stage, config: GemmConfig, gpu: Gpu) -> float:
        return fp8.cost(stage, config, gpu) if stage.fp8 else super().cost(stage, config, gpu)


POINTER = _PointerFamily(dense.POINTER, fits, space, call)
