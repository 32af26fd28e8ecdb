"""The swapped kernel. One warp loads, and up to three warp groups multiply."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from autotune_kernels.gemm.swapped import ptx
from autotune_kernels.gemm.swapped.loop import sum_steps
from autotune_kernels.gemm.swapped.memory import (
    BLOCK,
    BLOCK_BYTES,
    FILLED,
    FREED,
    MAX_STAGES,
    STAGING,
    STRIP_BYTES,
    TURNS,
)
from autotune_kernels.gemm.swapped.output import publish_part, staging_for, write, write_parts
from autotune_kernels.gemm.swapped.tiling import divide, locate, place
from autotune_kernels.gemm.tiles import pick


class Ring(NamedTuple):
    base: Any
    """The address of the program's shared memory."""
    start: Any
    stages: Any
    chunk_bytes: Any


@gluon.jit
def load_weight(address, b_map, n0, k0, filled, D):
    COLUMNS: gl.constexpr = D.CHUNK_K if D.LAYOUT_B == "N" else BLOCK
    for column in gl.static_range(0, D.BLOCK_N, COLUMNS):
        box = address + column * BLOCK_BYTES // BLOCK
        if D.LAYOUT_B == "N":
            ptx.load_box(box, b_map, k0, n0 + column, filled, D.CLUSTER_M > 1)
        else:
            ptx.load_box(box, b_map, n0 + column, k0, filled, D.CLUSTER_M > 1)


@gluon.jit
def produce(a_map, b_maps, ring, tiling, stage_bytes, D):
    """Fill the ring. Two programs that need the same operand take turns to load a step of it for both."""
    rank, first_item, clusters = place(D)
    stage, phase = 0, 1
    for item in range(first_item, tiling.items, clusters):
        tile = locate(tiling, item, rank, D)
        b_map = b_maps[0] if D.GATED else pick(b_maps, tile.sibling)
        if item == first_item:
            gdc_wait()  # The other warps read and write nothing until the first loads have arrived.
        for step in range(rank % D.PARTS, tiling.steps, D.PARTS):
            filled = ring.base + FILLED + 8 * stage
            ptx.wait(ring.base + FREED + 8 * stage, phase)
            ptx.expect(filled, stage_bytes)
            for chunk in gl.static_range(D.CHUNKS):
                address = ring.start + (stage * D.CHUNKS + chunk) * ring.chunk_bytes
                k0 = (step * D.CHUNKS + chunk) * D.CHUNK_K
                if (step + rank) & D.CLUSTER_M - 1 == 0:
                    load_weight(address, b_map, tile.n0, k0, filled, D)
                    if D.GATED:
                        load_weight(address + D.WEIGHT_BYTES // 2, b_maps[1], tile.n0, k0, filled, D)
                if (step + rank) & D.CLUSTER_N - 1 == 0:
                    ptx.load_box(address + D.WEIGHT_BYTES, a_map, tile.m0, k0, filled, D.CLUSTER_N > 1)
            wraps = stage == ring.stages.value - 1
            stage, phase = gl.where(wraps, 0, stage + 1), phase ^ wraps
    gdc_launch_dependents()
    if D.CLUSTER_M * D.CLUSTER_N > 1:  # This program must outlast the other's arrivals at its barriers.
        for other in range(ring.stages.value):
            ptx.wait(ring.base + FREED + 8 * other, phase ^ (other < stage))


@gluon.jit
def run_loader(a_map, b_maps, ring, tiling, stage_bytes, D):
    if D.CLUSTER_M * D.CLUSTER_N > 1:
        ptx.sync_cluster()
    if ptx.warp_in_group() == 0:
        produce(a_map, b_maps, ring, tiling, stage_bytes, D)
    if D.PARTS > 1:
        ptx.sync_cluster()
        ptx.sync_cluster()


@gluon.jit
def outputs_of(tile, outputs, D):
    return outputs if D.KEEP_SUMS else (pick(outputs, tile.sibling),)


@gluon.jit
def consume_part(outputs, fused, ring, tiling, GROUP: gl.constexpr, D):
    """The programs of a cluster take turns along K, and then add up their sums through each other's shared memory."""
    rank, item, _ = place(D)
    tile = locate(tiling, item, rank, D)
    sums = sum_steps(ring, 0, 0, rank, tiling.steps, tiling.height, GROUP, D)
    publish_part(ring.start, sums, tile, GROUP, D)
    ptx.sync_cluster()
    write_parts(outputs_of(tile, outputs, D), ring.start, rank, fused, tile, GROUP, D)
    ptx.sync_cluster()  # No program ends while another reads its sums.


@gluon.jit
def consume_tiles(outputs, fused, ring, tiling, GROUP: gl.constexpr, D):
    if D.CLUSTER_M * D.CLUSTER_N > 1:
        ptx.sync_cluster()
    rank, first_item, clusters = place(D)
    TURN: gl.constexpr = GROUP % D.TURNS
    staging = staging_for(ring.base, GROUP, D)
    position, stored, turn = TURN * tiling.steps, 0, 1 - TURN
    for item in range(first_item + TURN * clusters, tiling.items, D.TURNS * clusters):
        tile = locate(tiling, item, rank, D)
        laps, stage = divide(position, ring.stages)
        phase = laps & 1
        if D.TURNS > 1:
            ptx.wait(ring.base + TURNS + 8 * TURN, turn)
            turn ^= 1
        sums = sum_steps(ring, stage, phase, 0, tiling.steps, tiling.height, GROUP, D)
        stored = write(outputs_of(tile, outputs, D), staging, stored, fused, sums, tile, GROUP, D)
        position = phase * ring.stages.value + stage + D.TURNS * tiling.steps
    if D.BUFFERS:
        ptx.wait_for_stores(0)


@gluon.jit
def run_group(GROUP: gl.constexpr, outputs, fused, ring, tiling, D):
    if D.PARTS > 1:
        consume_part(outputs, fused, ring, tiling, GROUP, D)
    else:
        consume_tiles(outputs, fused, ring, tiling, GROUP, D)


@gluon.jit
def run_role(ROLE: gl.constexpr, inputs, outputs, fused, ring, tiling, stage_bytes, D):
    if ROLE < 0:
        run_loader(*inputs, ring, tiling, stage_bytes, D)
    else:
        run_group(ROLE, outputs, fused, ring, tiling, D)


# The descriptors are used through the addresses of their tensor maps. `b1_desc` is the first sibling, or else `up`.
# The outputs are either descriptors or `c_ptrs`.
@gluon.jit(do_not_specialize=(11, 12))
def swapped_gemm(
    a_desc, b_desc, b1_desc, b2_desc, c_desc, c1_desc, c2_desc, c_ptrs, fused,
    tiling, stages, chunk_bytes, stage_bytes, D,
):  # fmt: skip
    WEIGHTS: gl.constexpr = len(tiling.widths) + D.GATED
    OUTPUTS: gl.constexpr = len(tiling.widths) + D.KEEP_SUMS if D.BUFFERS else 0
    maps = ptx.tensor_maps("swapped_gemm", 1 + WEIGHTS + OUTPUTS)
    for index in gl.static_range(len(maps)):
        ptx.prefetch_map(maps[index])
    base, warp = ptx.shared_base(), ptx.warp_in_group()
    FREEING: gl.constexpr = 4 * D.GROUPS // D.TURNS * D.CLUSTER_M * D.CLUSTER_N
    # Two warps set up the barriers at FILLED, and two those at FREED, which follow them.
    ptx.init_barriers(base + FILLED + 4 * MAX_STAGES * warp, MAX_STAGES // 2, gl.where(warp < 2, 1, FREEING))
    if D.TURNS > 1 and warp == 0:
        ptx.init_barriers(base + TURNS, 2, 4)

    ring = Ring(base, base + STAGING + D.GROUPS * D.BUFFERS * STRIP_BYTES, stages, chunk_bytes)
    inputs, outputs = (maps[0], maps[1 : 1 + WEIGHTS]), maps[1 + WEIGHTS :] if D.BUFFERS else c_ptrs
    gl.warp_specialize(
        [
            (run_role, (role, inputs, outputs, fused, ring, tiling, stage_bytes, D))
            for role in (-1, 0, 1, 2)[: D.GROUPS + 1]
        ],
        (4, 4, 4)[: D.GROUPS],
        (D.REGISTERS, D.REGISTERS, D.REGISTERS)[: D.GROUPS],
    )
