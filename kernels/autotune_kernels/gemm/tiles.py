"""Device code that the GEMM families share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def tile_origin(tile, M, N, group_m, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """A tile's batch, first row and first column. Bands of `group_m` rows let neighbours share operands in L2."""
    rows, cols = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    batch, within_batch = tile // (rows * cols), tile % (rows * cols)
    first_row = within_batch // (group_m * cols) * group_m
    within_band = within_batch - first_row * cols
    height = tl.minimum(rows - first_row, group_m)
    return batch, (first_row + within_band % height) * BLOCK_M, within_band // height * BLOCK_N


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Wait for the kernel before this one, then let the next one start up. Touch no memory before this."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
