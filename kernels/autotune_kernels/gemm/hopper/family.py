"""The problems that the Hopper kernel accepts, its search space and its launch."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from autotune_kernels.dtypes import FP8, VECTOR_BYTES, vector_width
from autotune_kernels.gemm.caching import size_independent
from autotune_kernels.gemm.config import GemmConfig, fits_grid, is_legal
from autotune_kernels.gemm.descriptors import Block, block_of, descriptors, padded
from autotune_kernels.gemm.epilogue import epilogue_args
from autotune_kernels.gemm.hopper.cost_model import cost, features
from autotune_kernels.gemm.hopper.kernel import KernelConstants, hopper_gemm
from autotune_kernels.gemm.hopper.resources import (
    a_in_registers,
    groups,
    has_registers,
    last_wave,
    pairs_up,
    pieces,
    registers,
    strips,
    sums_steps,
)
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.repack import LINE_BYTES, after_copies, new_layouts, plan_repack
from autotune_kernels.gemm.tiles import width_args
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Family
from autotune_kernels.knobs import Choices
from autotune_kernels.launch.arguments import Pointer, Reused, constexprs
from autotune_kernels.launch.call import SCRATCH, AnyCall, KernelCall, Scratch
from autotune_kernels.sizes import cdiv

CHOICES: Choices = {
    "block_m": (64, 128, 192, 256),
    "block_n": (16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256, 272, 288, 320),
    "block_k": (16, 32, 64, 128, 256),
    "warps": (4, 8, 12),
    "stages": (3, 4, 5, 6, 7, 8),
    "group_m": (1, 2, 4, 8, 16),
    "split_k": (1, 2, 3, 4, 6, 8),
    "per_sm": (1, 2),
    "in_flight": (1, 2),
    "pitch": (VECTOR_BYTES, LINE_BYTES),
}


def accepts(problem: GemmProblem, gpu: Gpu) -> bool:
    return gpu.has_wgmma and problem.precision in (None, "tf32")


def fits(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    repacks_siblings = problem.epilogue.siblings and new_layouts(problem, config.pitch)[1]
    return _fits_form(problem, config, gpu) and fits_grid(problem, config) and not repacks_siblings


@size_independent
def _fits_form(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    return (
        accepts(problem, gpu)
        and is_legal(problem, config, gpu, CHOICES)
        and config.block_m in (64 * groups(config), 128 * groups(config))
        and all(width.bit_count() == 1 and width <= 256 for width in pieces(problem, config))
        and has_registers(problem, config)
        and bool(strips(problem, config, gpu))
        and (problem.dtype != FP8 or (config.block_k <= 128 and config.in_flight == 1))
    )


def space(problem: GemmProblem, gpu: Gpu) -> list[GemmConfig]:
    if not accepts(problem, gpu):
        return []
    pitches = {new_layouts(problem, pitch): pitch for pitch in reversed(CHOICES["pitch"])}.values()
    configs = (
        replace(pipeline, split_k=split, group_m=group, pitch=pitch)
        for pipeline in _pipelines(problem, gpu)
        for split in _splits(problem, pipeline, gpu)
        for group in _orders(problem, pipeline, gpu)
        for pitch in pitches
    )
    return [config for config in configs if fits(problem, config, gpu)]


def _pipelines(problem: GemmProblem, gpu: Gpu) -> Iterator[GemmConfig]:
    """Yield each promising tile with the deepest useful ring. A short loop also gets a shallow one, to start sooner."""
    for block_m, block_n, line_bytes, warps, per_sm in itertools.product(
        CHOICES["block_m"], CHOICES["block_n"], (64, 128, 256), CHOICES["warps"], CHOICES["per_sm"]
    ):
        tile = GemmConfig("hopper", block_m, block_n, line_bytes // problem.itemsize, warps, 3, per_sm=per_sm, pitch=16)
        if _is_promising(problem, tile, gpu) and fits(problem, tile, gpu):
            steps = tile.steps(problem) * cdiv(tile.tiles(problem), gpu.sms)
            useful = (stages for stages in CHOICES["stages"] if stages <= max(3, steps))
            deepest = max(stages for stages in useful if strips(problem, replace(tile, stages=stages), gpu))
            for stages in (deepest, 4) if deepest > 4 and steps <= 32 else (deepest,):
                yield from (
                    replace(tile, stages=stages, in_flight=pending) for pending in _in_flight(problem, tile, stages)
                )


def _is_promising(problem: GemmProblem, tile: GemmConfig, gpu: Gpu) -> bool:
    line_bytes, tiles, area = tile.block_k * problem.itemsize, tile.tiles(problem), tile.area(problem)
    return not (
        # A block that is mostly padding does nothing that a smaller one would not.
        tile.block_m >= problem.m + 64
        or tile.block_n >= max(32, 2 * max(problem.b_widths))
        or (line_bytes > 128 and tile.block_k > problem.k)
        # Short steps are for tiles so large that few long ones fit, and long steps for tiles whose steps are quick.
        or (line_bytes < 128 and area <= 128 * 256 // tile.per_sm**2)
        or (line_bytes > 128 and area > 128 * 80)
        # A second program needs tiles and registers of its own.
        or (tile.per_sm > 1 and (tiles <= gpu.sms or groups(tile) > 2))
        # Once there are tiles to spare, small ones only read more.
        or (tiles > 2 * gpu.sms and area < min(128, problem.m) * min(128, problem.n) // tile.per_sm)
    )


def _in_flight(problem: GemmProblem, tile: GemmConfig, stages: int) -> tuple[int, ...]:
    """Return the values of `in_flight` to try.

    A second pending step keeps the tensor cores busy, but holds a stage. With long steps, the other warp group keeps
    them busy anyway.
    """
    if problem.dtype == FP8 or (groups(tile) > 1 and tile.area(problem) * tile.block_k * problem.itemsize >= 2**22):
        return (1,)
    return (1, 2) if stages <= 4 else (2,)


def _splits(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> list[int]:
    """Return the values of `split_k` that have idle SMs to use, and whose parts outweigh the cost of combining them."""
    most = last_wave(problem, replace(config, split_k=max(CHOICES["split_k"])), gpu).parts
    return [split for split in CHOICES["split_k"] if split <= max(1, min(most, config.steps(problem) // 6))]


def _orders(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> tuple[int, ...]:
    """Return the values of `group_m` to try.

    Over many waves, the order decides what stays in L2. In one or two, it decides whether neighbouring programs share A
    or B.
    """
    if problem.m <= config.block_m or sum(problem.b_widths) <= config.block_n:
        return (8,)
    rows = cdiv(problem.m, config.block_m)
    if config.tiles(problem) <= 2 * gpu.sms:
        return (1, 2, 8) if rows > 2 else (1, 8)
    return (8, 16) if rows > 8 else (8,)


def _constants(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> KernelConstants:
    return KernelConstants(
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        LAYOUT_A=problem.layout[0],
        LAYOUT_B=problem.layout[1],
        GROUPS=groups(config),
        WIDTHS=pieces(problem, config),
        GATED=problem.epilogue.gated,
        KEEP_SUMS=problem.epilogue.keep_sums,
        SUMS_STEPS=sums_steps(problem, config, gpu),
        STAGES=config.stages,
        STAGE_BYTES=config.stage_bytes(problem),
        IN_FLIGHT=config.in_flight,
        A_IN_REGISTERS=a_in_registers(problem, config),
        TMA_STORES=problem.align_c == vector_width(problem.out_dtype),
        STRIP=strips(problem, config, gpu)[0],
        REGISTERS=registers(config).multiplier,
        LOADER_REGISTERS=registers(config).loader,
        PDL=gpu.has_pdl,
    )


class _Template(NamedTuple):
    """The parts of a launch that do not depend on the problem's sizes."""

    blocks: tuple[Block | None, ...]
    """These become the kernel's arguments from `a_desc` to `sums_desc`."""
    c_ptrs: tuple[Pointer, ...] | None
    constants: Reused
    registers: int


@size_independent
def _template(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> _Template:
    fused, constants, rows = problem.epilogue, _constants(problem, config, gpu), config.block_m // groups(config)
    weights: list[Block | None] = []
    for name in fused.for_each_b("b"):
        sources = zip((name, "up" if fused.gated else name), constants.WIDTHS, strict=False)
        weights += padded([block_of(problem, source, config.block_k, width) for source, width in sources], 2)
    outputs: list[Block | None] = []
    for name in fused.outputs if constants.TMA_STORES else ():
        outputs += padded([block_of(problem, name, rows, width) for width in strips(problem, config, gpu)], 2)
    sums = block_of(problem, "sums", rows, config.block_k) if constants.SUMS_STEPS else None
    blocks = block_of(problem, "a", rows, config.block_k), *padded(weights, 6), *padded(outputs, 6), sums
    c_ptrs = tuple(Pointer(problem.slots.index(name), problem.out_dtype) for name in fused.outputs)
    return _Template(
        blocks, None if constants.TMA_STORES else c_ptrs, Reused(constexprs(constants)), registers(config).start
    )


def call(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> AnyCall:
    problem, copies = plan_repack(problem, config.pitch, gpu)
    template = _template(problem, config, gpu)
    wave, actual, split = last_wave(problem, config, gpu), problem.call_strides, config.split_k > 1
    whole, parts = config.tiles(problem) - wave.tiles, wave.tiles * wave.parts
    programs = min(whole + parts, gpu.sms * config.per_sm)
    matmul = KernelCall(
        hopper_gemm,
        programs=programs,
        arguments=(
            *descriptors(problem, template.blocks, gluon=True),
            *(template.c_ptrs, epilogue_args(problem), SCRATCH if split else None),
            *(problem.m, width_args(problem.b_widths), config.group_m),
            *(int(actual.a.batch != 0), int(actual.b.batch != 0)),
            *(whole + parts, whole, wave.tiles, cdiv(problem.k, config.block_k), wave.part_steps),
            template.constants,
        ),
        constants={},
        scratch=Scratch(parts * config.area(problem), parts * groups(config)) if split else None,
        warps=4,
        stages=1,
        pdl=gpu.has_pdl,
        registers=template.registers,
        cluster=1 + pairs_up(programs, config, gpu),
    )
    return after_copies(copies, matmul, problem)


HOPPER = Family("hopper", fits, space, call, fingerprint="cb7a600c3cab", cost=cost, features=features)
