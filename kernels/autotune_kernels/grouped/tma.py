"""The `tma` family: kernels that the tensor memory accelerator feeds. They need sm90.

A and C are ragged descriptors, with which TMA itself stops at the end of a group's rows.
"""

from dataclasses import replace
from types import SimpleNamespace

import triton
import triton.language as tl
from triton.tools.ragged_tma import create_ragged_descriptor, to_ragged_indices

from autotune_kernels.gemm import tma as dense
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.tiles import tile_origin
from autotune_kernels.gpu import Gpu
from autotune_kernels.grouped.problem import ITEMSIZE
from autotune_kernels.grouped.schedule import group_bounds, read_tile
from autotune_kernels.grouped.stage import Stage, StageFamily, gate, within
from autotune_kernels.intrinsics import await_inputs
from autotune_kernels.launch.arguments import Descriptor, triton_dtype
from autotune_kernels.launch.call import KernelCall


# Triton's own `load_ragged` and `store_ragged` do the same as these two, but its interpreter cannot run them.
@triton.jit
def load_rows(desc, start, end, row, col):
    """Load a block of the rows from `start` to `end`, with zeros past their end. `row` counts from `start`."""
    outer, middle, inner = to_ragged_indices(start, end - start, row)
    block = desc.load([outer, middle, inner, col])
    return block.reshape(block.shape[2], block.shape[3])


@triton.jit
def store_rows(desc, values, start, end, col):
    outer, middle, inner = to_ragged_indices(start, end - start, 0)
    desc.store([outer, middle, inner, col], values.to(desc.dtype).reshape(1, 1, values.shape[0], values.shape[1]))


# `a` is a descriptor, or a pointer if its rows are gathered, which Hopper's TMA cannot do.
@triton.jit(do_not_specialize=["group_m"])
def tma_grouped_m(
    a, b_desc, c_desc, tiles_ptr, sources_ptr, group_m,
    N: tl.constexpr, K: tl.constexpr, LAYOUT_B: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BLOCK_C: tl.constexpr = c_desc.block_shape[3]
    await_inputs(PDL)
    row_tiles = tl.load(tiles_ptr)
    # The loops are flattened into one, so that a tile's first loads overlap the store of the tile before it.
    for tile in tl.range(tl.program_id(0), row_tiles * tl.cdiv(N, BLOCK_N), tl.num_programs(0), flatten=True):
        group, start, end, n0 = read_tile(tiles_ptr, tile, row_tiles, N, group_m, BLOCK_N)
        if ACTIVATION is not None:
            # Rows past the end repeat the last one, which is cheaper than a mask. They are never stored.
            sources = tl.load(sources_ptr + tl.minimum(start + tl.arange(0, BLOCK_M), end - 1))
            row_ptrs, n0 = a + sources.to(tl.int64)[:, None] * K, n0 // 2
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            k0 = step * BLOCK_K
            if ACTIVATION is None:
                rows = load_rows(a, start, end, 0, k0)
                strip = dense.load_tile(b_desc, group, k0, n0, BLOCK_K, BLOCK_N, LAYOUT_B)
            else:  # One block holds the gates' weights and then the up projections', so one accumulator serves both.
                offs_k = k0 + tl.arange(0, BLOCK_K)[None, :]
                rows = tl.load(row_ptrs + offs_k, within(offs_k, K, BLOCK_K), 0.0)
                strip = dense.load_tile(b_desc, 2 * group, k0, n0, BLOCK_K, BLOCK_N, LAYOUT_B)
            acc = tl.dot(rows, strip, acc)
        if BLOCK_C == BLOCK_N:
            store_rows(c_desc, acc, start, end, n0)
        else:
            left, right = acc.reshape(BLOCK_M, 2, BLOCK_C).permute(0, 2, 1).split()
            if ACTIVATION is None:
                store_rows(c_desc, left, start, end, n0)
                store_rows(c_desc, right, start, end, n0 + BLOCK_C)
            else:
                store_rows(c_desc, gate(left, right, ACTIVATION), start, end, n0)


@triton.jit(do_not_specialize=["K", "group_m"])
def tma_grouped_k(
    a_desc, b_desc, c_desc, offs_ptr, K, group_m,
    N: tl.constexpr, M: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Compute one tile. The groups' loops have different lengths, so they are not flattened into one."""
    group, m0, n0 = tile_origin(tl.program_id(0), M, N, group_m, BLOCK_M, BLOCK_N)
    await_inputs(PDL)
    start, end = group_bounds(offs_ptr, group, True, K)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(0, end - start, BLOCK_K):
        a, b = load_rows(a_desc, start, end, k0, m0), load_rows(b_desc, start, end, k0, n0)
        acc = tl.dot(a.T, b, acc)
    dense.store_block(c_desc, acc, group, m0, n0)


CHOICES = dense.CHOICES
BARRIER_BYTES = 128
OTHER_REGISTERS = 48
"""What a thread needs beside its accumulators."""


def fits(stage: Stage, config: GemmConfig, gpu: Gpu) -> bool:
    if not (gpu.has_tma and stage.is_legal(config, CHOICES)) or stage.fp8:
        return False
    if stage.problem.divides_k:  # The output leaves through the memory that the pipeline has finished with.
        shared = max(stage.pipeline_bytes(config), ITEMSIZE * config.block_m * config.block_n) + BARRIER_BYTES
        return config.per_sm == 1 and shared <= gpu.shared_bytes
    out_block = _out_block(stage, config, gpu)
    # Warp groups that share rows divide the columns, so they would exchange a tile's halves through shared memory.
    if out_block < config.block_n and config.block_m < 16 * config.warps:
        return False
    registers = config.block_m * config.block_n + OTHER_REGISTERS * 32 * config.warps
    return config.per_sm * registers <= 2**16 and _has_room(stage, config, gpu, out_block)


def space(stage: Stage, gpu: Gpu) -> list[GemmConfig]:
    configs = (
        replace(tiling, per_sm=per_sm)
        for tiling in stage.tilings("tma", gpu, CHOICES)
        for per_sm in CHOICES["per_sm"]
        if per_sm == 1 or stage.tiles(tiling) > gpu.sms
    )
    return [config for config in configs if fits(stage, config, gpu)]


def call(stage: Stage, config: GemmConfig, gpu: Gpu) -> KernelCall:
    problem, programs = stage.problem, stage.tiles(config)
    if problem.divides_k:
        kernel = tma_grouped_k
        arguments: tuple[object, ...] = (
            _ragged(stage, "a", problem.m, (config.block_k, config.block_m)),
            _ragged(stage, "b", problem.n, (config.block_k, config.block_n)),
            _stack(stage, "c", (problem.groups, problem.m, problem.n), (1, config.block_m, config.block_n)),
            *(stage.pointer("groups"), problem.k),
        )
    else:
        kernel, programs, halves = tma_grouped_m, min(programs, gpu.sms * config.per_sm), 2 if stage.activation else 1
        width, block = problem.n // halves, config.block_n // halves
        if problem.layout == "NN":
            b = _stack(stage, "b", (problem.groups, problem.k, width), (1, config.block_k, block))
        else:
            b = _stack(stage, "b", (halves * problem.groups, width, problem.k), (halves, block, config.block_k))
        a = stage.pointer("a") if halves > 1 else _ragged(stage, "a", problem.k, (config.block_m, config.block_k))
        c = _ragged(stage, "c", width, (config.block_m, _out_block(stage, config, gpu)))
        arguments = a, b, c, stage.pointer("groups"), stage.pointer("sources")
    return KernelCall(
        kernel,
        programs=programs,
        arguments=(*arguments, config.group_m),
        constants=stage.constants(config, gpu),
        warps=config.warps,
        stages=config.stages,
        pdl=gpu.has_pdl,
    )


def _out_block(stage: Stage, config: GemmConfig, gpu: Gpu) -> int:
    """Return the columns of one store. A tile leaves in halves where that makes room for the pipeline."""
    is_whole = not stage.activation and _has_room(stage, config, gpu, config.block_n)
    return config.block_n if is_whole else config.block_n // 2


def _has_room(stage: Stage, config: GemmConfig, gpu: Gpu, out_block: int) -> bool:
    gathered_row = 8 if stage.activation else 0  # Its index may change its layout in shared memory.
    shared = stage.pipeline_bytes(config) + config.block_m * (ITEMSIZE * out_block + gathered_row) + BARRIER_BYTES
    return gpu.room_for(shared) >= config.per_sm


def _stack(stage: Stage, name: str, shape: tuple[int, int, int], block: tuple[int, int, int]) -> Descriptor:
    return Descriptor(stage.slots.index(name), stage.problem.dtype, shape, (shape[1] * shape[2], shape[2], 1), block)


def _ragged(stage: Stage, name: str, width: int, block: tuple[int, int]) -> Descriptor:
    """Describe a matrix with rows of this width. A ragged descriptor does not depend on how many there are."""
    dtype = stage.problem.dtype
    matrix = SimpleNamespace(shape=(1, width), stride=(width, 1).__getitem__, dtype=triton_dtype(dtype), data_ptr=int)
    ragged = create_ragged_descriptor(matrix, block)
    shape, strides, block_shape = map(tuple, (ragged.shape, ragged.strides, ragged.block_shape))
    return Descriptor(stage.slots.index(name), dtype, shape, strides, block_shape)


TMA = StageFamily(dense.TMA, fits, space, call)
