"""Finding a program's tiles. The host prepares the divisions, each of which would idle the tensor cores 200 cycles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.gemm.tiles import pick
from autotune_kernels.launch.arguments import Count
from autotune_kernels.sizes import cdiv

DIVISION_BITS = gl.constexpr(20)
"""A division is exact if both of its numbers have at most this many bits."""


class Divisor(NamedTuple):
    value: Any
    reciprocal: Any


def divisor(value: int) -> Divisor:
    return Divisor(Count(value, wide=False), Count(cdiv(4**DIVISION_BITS.value, value), wide=True))


class Tiling(NamedTuple):
    """An item is the tile or tiles that one cluster computes at a time. Items are numbered down bands of rows."""

    M: Any
    widths: Any
    height: Any
    """The tokens of a tile."""
    steps: Any
    items: Any
    full_bands: Any
    band_items: Any
    """This and the next two are `Divisor`s."""
    band_rows: Any
    last_band_rows: Any


class Tile(NamedTuple):
    m0: Any
    m_end: Any
    n0: Any
    N: Any
    sibling: Any


@gluon.jit
def divide(dividend, by):
    quotient = (dividend * by.reciprocal >> 2 * DIVISION_BITS).to(gl.int32)
    return quotient, dividend - quotient * by.value


@gluon.jit
def place(D):
    """Return this program's rank in its cluster, the cluster's index, and the number of clusters."""
    SIZE: gl.constexpr = D.PARTS * D.CLUSTER_M * D.CLUSTER_N
    return gl.program_id(0) % SIZE, gl.program_id(0) // SIZE, gl.num_programs(0) // SIZE


@gluon.jit
def locate(tiling, item, rank, D):
    band, within = divide(item, tiling.band_items)
    column, row = divide(within, tiling.band_rows)
    if band == tiling.full_bands:
        column, row = divide(within, tiling.last_band_rows)
    m0 = ((band * tiling.band_rows.value + row) * D.CLUSTER_M + rank % D.CLUSTER_M) * tiling.height
    WIDTH: gl.constexpr = D.BLOCK_N * D.CLUSTER_N
    sibling = 0
    for index in gl.static_range(len(tiling.widths) - 1):  # The outputs stand side by side, in whole items.
        columns = gl.cdiv(tiling.widths[index], WIDTH)
        if (sibling == index) & (column >= columns):
            column, sibling = column - columns, index + 1
    n0 = column * WIDTH + rank % D.CLUSTER_N * D.BLOCK_N
    return Tile(m0, gl.minimum(m0 + tiling.height, tiling.M), n0, pick(tiling.widths, sibling), sibling)
