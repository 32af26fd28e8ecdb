"""The launch of the swapped kernel."""

from typing import NamedTuple

from autotune_kernels.gemm.caching import size_independent
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.epilogue import epilogue_args
from autotune_kernels.gemm.hopper.resources import groups, pairs_up
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.swapped import memory
from autotune_kernels.gemm.swapped.constants import KernelConstants
from autotune_kernels.gemm.swapped.cost_model import cost, features
from autotune_kernels.gemm.swapped.kernel import swapped_gemm
from autotune_kernels.gemm.swapped.loop import write_loop
from autotune_kernels.gemm.swapped.resources import (
    BLOCK,
    LINE,
    Grid,
    blocks,
    buffers,
    chunk_bytes,
    chunks,
    cluster,
    grid,
    registers,
    shared_bytes,
    strips,
    weight_in_registers,
)
from autotune_kernels.gemm.swapped.space import fits, space
from autotune_kernels.gemm.swapped.tiling import Tiling, divisor
from autotune_kernels.gemm.tiles import width_args
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Family
from autotune_kernels.launch.arguments import Descriptor, Pointer, Reused, constexprs, counts
from autotune_kernels.launch.call import KernelCall
from autotune_kernels.sizes import cdiv


class _Template(NamedTuple):
    """The parts of a launch that do not depend on the problem's sizes."""

    weights: tuple[int, ...]
    """This and `outputs` hold slots."""
    outputs: tuple[int, ...]
    c_ptrs: tuple[Pointer, ...] | None
    constants: Reused
    registers: int
    shared: range


@size_independent
def _template(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> _Template:
    fused, slot = problem.epilogue, problem.slots.index
    constants = KernelConstants(
        DTYPE={"fp16": "f16", "bf16": "bf16", "fp32": "tf32"}[problem.dtype],
        LAYOUT_B=problem.layout[1],
        BLOCK_N=config.block_n,
        CHUNKS=chunks(problem, config),
        CHUNK_K=LINE // problem.itemsize,
        GATED=fused.gated,
        KEEP_SUMS=fused.keep_sums,
        GROUPS=groups(config),
        TURNS=config.turns,
        BLOCKS=blocks(config),
        ACCUMULATORS=blocks(config) * problem.b_matrices,
        STRIPS=strips(problem, config),
        WEIGHT_BYTES=config.block_n * problem.b_matrices * LINE,
        WEIGHT_IN_REGISTERS=weight_in_registers(problem),
        BUFFERS=buffers(problem, config, gpu),
        PARTS=config.split_k,
        CLUSTER_M=config.cluster_m,
        CLUSTER_N=config.cluster_n,
        REGISTERS=registers(config).multiplier,
    )
    outputs = tuple(map(slot, fused.outputs))
    return _Template(
        weights=tuple(map(slot, fused.for_each_b("b") + ("up",) * fused.gated)),
        outputs=outputs if constants.BUFFERS else (),
        c_ptrs=None if constants.BUFFERS else tuple(Pointer(output, problem.out_dtype) for output in outputs),
        constants=Reused(constexprs(constants._replace(LOOP=write_loop(constants)))),
        registers=registers(config).start,
        shared=range(memory.FILLED.value, shared_bytes(problem, config, constants.BUFFERS)),
    )


def _descriptors(problem: GemmProblem, template: _Template, tokens: int) -> list[Descriptor | None]:
    """Return the arguments from `a_desc` to `c2_desc`. A box is 128 bytes wide, and A's is `tokens` high."""
    m, k, dtype, line = problem.m, problem.k, problem.dtype, LINE // problem.itemsize
    widths, strides = problem.b_widths * problem.b_matrices, problem.strides_b * problem.b_matrices
    weights = [
        Descriptor(slot, dtype, (k, n), (stride.row, 1), (line, line), gluon=True)
        if problem.layout[1] == "N"
        else Descriptor(slot, dtype, (n, k), (stride.col, 1), (BLOCK, line), gluon=True)
        for slot, n, stride in zip(template.weights, widths, strides, strict=True)
    ]
    outputs = [
        Descriptor(slot, dtype, (m, n), (n, 1), (8, line), gluon=True)
        for slot, n in zip(template.outputs, problem.widths, strict=False)
    ]
    a = Descriptor(0, dtype, (m, k), (problem.call_strides.a.row, 1), (8, line), gluon=True, rows=tokens)
    return [a, *weights, *[None] * (3 - len(weights)), *outputs, *[None] * (3 - len(outputs))]


def _tiling(problem: GemmProblem, config: GemmConfig, tiles: Grid) -> Tiling:
    band = cdiv(tiles.rows, cdiv(tiles.rows, config.group_m))
    height, steps, items, full_bands, m = counts(
        (tiles.height, cdiv(problem.k, config.block_k), tiles.items, tiles.rows // band, problem.m), wide=False
    )
    divisors = map(divisor, (band * tiles.columns, band, tiles.rows % band or band))
    return Tiling(m, width_args(problem.b_widths), height, steps, items, full_bands, *divisors)


def call(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> KernelCall:
    template, tiles, size = _template(problem, config, gpu), grid(problem, config, gpu), cluster(config)
    tokens = min(tiles.height, problem.m)  # TMA is slow to fill a row with zeros, and no sum of such a row is stored.
    clusters = tiles.items if config.split_k > 1 else min(tiles.items, gpu.sms * config.per_sm // size)
    return KernelCall(
        swapped_gemm,
        programs=clusters * size,
        arguments=(
            *_descriptors(problem, template, tokens),
            *(template.c_ptrs, epilogue_args(problem), _tiling(problem, config, tiles)),
            *(divisor(config.stages), chunk_bytes(problem, config)),
            (config.block_n * problem.b_matrices + tokens) * config.block_k * problem.itemsize,
            template.constants,
        ),
        constants={},
        warps=4,
        stages=1,
        pdl=True,
        registers=template.registers,
        cluster=2 if size == 1 and pairs_up(clusters, config, gpu) else size,
        own_shared=template.shared,
    )


SWAPPED = Family("swapped", fits, space, call, cost=cost, features=features)
