"""From a warp group's sums to the output: directly for a whole tile, or through the cluster for one that is split."""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from autotune_kernels.gemm.epilogue import finish, pre_activation
from autotune_kernels.gemm.swapped import ptx
from autotune_kernels.gemm.swapped.loop import sums_layout
from autotune_kernels.gemm.swapped.memory import BLOCK, LINE, PADDING, STAGING, STRIP, STRIP_BYTES
from autotune_kernels.gemm.tiles import store_tile
from autotune_kernels.intrinsics import multiple_of


@gluon.jit
def indices(like):
    layout: gl.constexpr = like.type.layout
    return gl.arange(0, like.shape[0], gl.SliceLayout(1, layout)), gl.arange(0, BLOCK, gl.SliceLayout(0, layout))


@gluon.constexpr_function
def element_type(dtype):
    return {"f16": gl.float16, "bf16": gl.bfloat16, "tf32": gl.float32}[dtype]


@gluon.jit
def apply_epilogue(sums, up, fused, tile, m0, n0, D):
    """Return the values of each of the tile's outputs."""
    rows, cols = indices(sums)
    rows, cols = m0 + rows[:, None], n0 + cols[None, :]
    sums = pre_activation(sums, fused, tile.sibling, rows, cols, tile.m_end, tile.N)
    if D.KEEP_SUMS:
        sums = sums.to(element_type(D.DTYPE)).to(gl.float32)
    values = finish(sums, up, fused, gl.to_tensor(0), rows, cols, tile.m_end, tile.N)
    return (values, sums) if D.KEEP_SUMS else (values,)


@gluon.jit
def store_by_pointers(c_ptr, values, fused, tile, m0, n0):
    rows, cols = indices(values)
    store_tile(c_ptr, values, gl.to_tensor(0), m0 + rows, n0 + cols, tile.m_end, tile.N, fused.ALIGN)


@gluon.constexpr_function
def stage_text(dtype):
    """Return PTX that rounds 8 sums from $8 on, and stores them transposed as four 8 x 8 matrices at $16."""
    pairs = "".join(f"cvt.rn.{dtype}x2.f32 pair{index}, ${9 + 2 * index}, ${8 + 2 * index};" for index in range(4))
    store = "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$16], {pair0, pair1, pair2, pair3};"
    return f"{{ .reg .b32 pair<4>; {pairs} {store} }}"


@gluon.constexpr_function
def stage_constraints():
    return ",".join(["=r"] * 8 + ["f"] * 8 + ["r"] * 8)


class Staging(NamedTuple):
    """A warp group's buffers, each of which holds a strip for TMA to store."""

    start: Any
    warp: Any
    offset: Any
    """What this thread tells `stmatrix`: where one token's 16 bytes go in a buffer."""


@gluon.jit
def staging_for(base, GROUP: gl.constexpr, D):
    """The four matrices of a `stmatrix` are the two halves of a warp's 16 columns, for twice 8 tokens."""
    lane, warp = ptx.read("mov.u32 $0, %laneid;"), ptx.warp_in_group()
    line, vector = (lane >> 4) * 8 + (lane & 7), 2 * warp + (lane >> 3 & 1)
    return Staging(base + STAGING + GROUP * D.BUFFERS * STRIP_BYTES, warp, line * LINE + (vector ^ lane & 7) * 16)


@gluon.jit
def store_by_tma(c_map, staging, stored, values, tile, m0, n0, D):
    """Store a strip through the next buffer. Each warp sends 8 tokens, so that a tile can end after any 8."""
    buffer, warp = staging.start + (stored & D.BUFFERS - 1) * STRIP_BYTES, staging.warp
    addresses = buffer + staging.offset + (indices(values)[0][:, None] & 16) * LINE
    gl.inline_asm_elementwise(stage_text(D.DTYPE), stage_constraints(), [values, addresses], gl.int32, False, 8)
    ptx.execute("fence.proxy.async.shared::cta;", "=r", ())
    ptx.wait_for_stores(D.BUFFERS - 2)  # After the barrier, every warp knows that the next buffer is free.
    tl.debug_barrier()
    if m0 + 8 * warp < tile.m_end:
        ptx.store_box(c_map, m0 + 8 * warp, n0, buffer + 8 * warp * LINE)
    ptx.execute("cp.async.bulk.commit_group;", "=r", ())


@gluon.jit
def write(outputs, staging, stored, fused, sums, tile, GROUP: gl.constexpr, D):
    """Store a warp group's columns of a whole tile. `stored` counts the strips so far, and is returned."""
    BY_COLUMNS: gl.constexpr = sums_layout(D.WEIGHT_IN_REGISTERS, columns_first=True)
    for strip in gl.static_range(D.STRIPS):
        m0 = tile.m0 + strip * STRIP
        if m0 < tile.m_end:
            for block in gl.static_range(D.BLOCKS):
                n0 = multiple_of(tile.n0, BLOCK) + (block + (D.TURNS == 1) * GROUP * D.BLOCKS) * BLOCK
                up = sums[(D.BLOCKS + block) * D.STRIPS + strip] if D.GATED else None
                results = apply_epilogue(sums[block * D.STRIPS + strip], up, fused, tile, m0, n0, D)
                for index in gl.static_range(len(outputs)):
                    if D.BUFFERS:
                        store_by_tma(outputs[index], staging, stored, results[index], tile, m0, n0, D)
                        stored += 1
                    else:
                        values = gl.convert_layout(results[index], BY_COLUMNS, assert_trivial=True)
                        store_by_pointers(outputs[index], values, fused, tile, m0, n0)
    return stored


@gluon.constexpr_function
def sync_groups_text(groups):
    """Triton numbers its own barriers from 0."""
    return f"bar.sync 15, {128 * groups};"


@gluon.jit
def publish_part(start, sums, tile, GROUP: gl.constexpr, D):
    """Put a warp group's sums where the ring was, in rows of tokens."""
    ptx.execute(sync_groups_text(D.GROUPS), "=r", ())  # Another group may still be reading its last stage.
    WIDTH: gl.constexpr = D.BLOCK_N * (1 + D.GATED) + PADDING
    rows, cols = indices(sums[0])
    addresses = start + 4 * (rows[:, None] * WIDTH + GROUP * D.BLOCKS * BLOCK + cols[None, :])
    for strip in gl.static_range(D.STRIPS):
        if tile.m0 + strip * STRIP < tile.m_end:
            for index in gl.static_range(D.ACCUMULATORS):
                offset = 4 * (strip * STRIP * WIDTH + index // D.BLOCKS * D.BLOCK_N + index % D.BLOCKS * BLOCK)
                operands = [addresses + offset, sums[index * D.STRIPS + strip]]
                gl.inline_asm_elementwise("st.shared.f32 [$1], $2;", "=r,r,f", operands, gl.int32, False, 1)


@gluon.jit
def sum_parts(addresses, PARTS: gl.constexpr):
    total = ptx.load_from_rank(addresses, 0)
    for part in gl.static_range(1, PARTS):
        total += ptx.load_from_rank(addresses, part)
    return total


@gluon.jit
def write_parts(c_ptrs, start, rank, fused, tile, GROUP: gl.constexpr, D):
    """Add up and store this program's share of a tile's tokens. The parts are added in order, so the bits repeat."""
    WIDTH: gl.constexpr = D.BLOCK_N * (1 + D.GATED) + PADDING
    ROWS: gl.constexpr = 8 if D.PARTS * D.ACCUMULATORS > 4 else 16
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    rows, cols = gl.arange(0, ROWS, gl.SliceLayout(1, layout)), gl.arange(0, BLOCK, gl.SliceLayout(0, layout))
    for row in range(rank * ROWS, tile.m_end - tile.m0, D.PARTS * ROWS):
        for block in gl.static_range(GROUP * D.BLOCKS, (GROUP + 1) * D.BLOCKS):
            addresses = start + 4 * ((row + rows[:, None]) * WIDTH + block * BLOCK + cols[None, :])
            up = sum_parts(addresses + 4 * D.BLOCK_N, D.PARTS) if D.GATED else None
            m0, n0 = tile.m0 + row, multiple_of(tile.n0, BLOCK) + block * BLOCK
            results = apply_epilogue(sum_parts(addresses, D.PARTS), up, fused, tile, m0, n0, D)
            for index in gl.static_range(len(c_ptrs)):
                store_by_pointers(c_ptrs[index], results[index], fused, tile, m0, n0)
