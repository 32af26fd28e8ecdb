"""What the `pointer` family does differently for fp8 experts.

Its loop is like that of `block_scaled`'s `swapped` family, whose tiles and cost model it borrows.
"""

import statistics
from collections.abc import Iterator

import triton
import triton.language as tl

from autotune_kernels.block_scaled import swapped
from autotune_kernels.block_scaled.problem import SCALE_BLOCK, BlockScaledProblem
from autotune_kernels.block_scaled.tile_scales import BLOCK
from autotune_kernels.fp8 import decode_e4m3
from autotune_kernels.gemm.config import DEFAULT_GROUP, GemmConfig
from autotune_kernels.gpu import Gpu
from autotune_kernels.grouped.stage import Stage, within
from autotune_kernels.knobs import Choices

CHOICES: Choices = {**swapped.CHOICES, "stages": (3,), "group_m": (DEFAULT_GROUP,), "split_k": (1,)}
"""The conversion keeps an SM busy only if the SM holds many programs, so a deeper pipeline loses."""


@triton.jit
def sum_fp8(
    a_rows, b_rows, scale_ptrs, has_row, has_col,
    K: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Return the sums of some rows of A with some rows of the weight, given pointers to each row and its scales.

    This computes the transpose, so that each weight is converted once and in registers. With several slices, each warp
    takes its own block along K.
    """
    if SLICES == 1:
        slices, acc = 0, tl.zeros((b_rows.shape[0], a_rows.shape[0]), tl.float32)
    else:
        slices = tl.arange(0, SLICES)[:, None, None] * BLOCK
        acc = tl.zeros((SLICES, b_rows.shape[0], a_rows.shape[0]), tl.float32)
    offs_k = tl.arange(0, BLOCK)
    for k0 in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        for offset in tl.static_range(0, BLOCK_K, SLICES * BLOCK):
            first = k0 + offset + slices
            down, across = first + offs_k[:, None], first + offs_k[None, :]
            b = tl.load(b_rows[:, None] + across, has_col[:, None] & within(across, K, BLOCK_K), 0.0)
            a = tl.load(a_rows[None, :] + down, has_row[None, :] & within(down, K, BLOCK_K), 0.0)
            scales = tl.load(scale_ptrs[:, None] + tl.minimum(first, K - 1) // BLOCK, has_col[:, None], 0.0)
            acc = tl.fma(tl.dot(decode_e4m3(b, a.dtype), a), scales, acc)
    return (acc if SLICES == 1 else tl.sum(acc, 0)).T


def _as_layers(stage: Stage) -> Iterator[BlockScaledProblem]:
    """Yield layers like the stage, each of which has all the experts in use side by side."""
    for gemm in stage.typical_gemms:
        yield BlockScaledProblem(gemm.m, gemm.batch * gemm.n, gemm.k, gemm.dtype, gemm.dtype)


def fits(stage: Stage, config: GemmConfig, gpu: Gpu) -> bool:
    return stage.is_legal(config, CHOICES) and swapped.fits_sm(stage.problem.dtype, config, gpu)


def space(stage: Stage, gpu: Gpu) -> list[GemmConfig]:
    tiles = dict.fromkeys(tile for layer in _as_layers(stage) for tile in swapped.tile_shapes(layer, gpu))
    configs = (GemmConfig("pointer", *tile, stages) for tile in tiles for stages in CHOICES["stages"])
    return [config for config in configs if fits(stage, config, gpu) and (gpu.interpreted or _is_promising(config))]


def _is_promising(config: GemmConfig) -> bool:
    """Triton waits for each wgmma whose weights it has converted, which only a tile of many tokens makes up for.

    So the other tiles have too few rows or too few warps for a wgmma, and use the older instruction.
    """
    if config.block_m > 32:
        return config.block_k == SCALE_BLOCK
    narrow = config.block_n < 64 and config.block_k <= config.warps * SCALE_BLOCK <= 512
    return narrow or (config.block_n, config.block_k, config.warps) == (64, SCALE_BLOCK, 2)


def cost(stage: Stage, config: GemmConfig, gpu: Gpu) -> float:
    return statistics.fmean(swapped.cost(layer, config, gpu) for layer in _as_layers(stage))
