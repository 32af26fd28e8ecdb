"""The search space and the launch of the Hopper kernel."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from autotune_kernels.dtypes import ITEMSIZE
from autotune_kernels.gemm import cost_model as dense
from autotune_kernels.gemm.config import GemmConfig, fits_grid
from autotune_kernels.gemm.epilogue import epilogue_args
from autotune_kernels.gemm.hopper.cost_model import HANDSHAKE, LOAD_LATENCY, PART_PER_ELEMENT
from autotune_kernels.gemm.hopper.resources import groups, last_wave, registers
from autotune_kernels.gemm.roofline import memory_cycles
from autotune_kernels.gpu import Gpu
from autotune_kernels.int4 import cost_model
from autotune_kernels.int4.operands import in_order, pointer, stage_bytes
from autotune_kernels.int4.problem import BLOCK, WORDS, Int4Problem
from autotune_kernels.int4.wgmma.kernel import KernelConstants, int4_wgmma
from autotune_kernels.interfaces import Family
from autotune_kernels.knobs import Choices
from autotune_kernels.launch.arguments import Descriptor, constexprs
from autotune_kernels.launch.call import SCRATCH, AnyCall, KernelCall, Scratch
from autotune_kernels.sizes import cdiv

NAME = "int4_wgmma"
CHOICES: Choices = {
    # wgmma also takes 8 tokens, but ptxas then moves the reads of its four sums ahead of the wait for them.
    "block_m": (16, 32, 64, 128, 256),
    "block_n": (64, 128, 256),
    "block_k": (BLOCK,),
    "warps": (4, 8, 16),
    "stages": (3, 4, 5, 6, 8, 12),
    "group_m": (1, 4, 8),
    "split_k": (1, 2, 3, 4, 6, 8),
    "per_sm": (1, 2),
    "in_flight": (1, 2),
}


def group_rows(config: GemmConfig) -> int:
    return config.block_n // groups(config)


def shared_bytes(problem: Int4Problem, config: GemmConfig) -> int:
    transposing = groups(config) * min(2 * config.block_m * group_rows(config), 4096)
    # The last term is the barriers, the buffers' alignment, and the arguments that are passed to the warp groups.
    return config.stages * stage_bytes(problem, config) + transposing + 1024


def has_registers(problem: Int4Problem, config: GemmConfig) -> bool:
    """Return whether a thread can hold its sums, the weights in flight and being unpacked, and a step's words.

    ptxas also serialises wgmmas whose operands do not fit in the registers that a thread starts with.
    """
    limits, row_pairs = registers(config), len(problem.weights) * group_rows(config) // 64
    operands = config.accumulators(problem.dense) + 8 * row_pairs * (config.in_flight + 1)
    packed = row_pairs * (8 + 2 * problem.block_scales)
    return operands + 8 <= limits.start and operands + packed + 24 <= limits.multiplier


def fits(problem: Int4Problem, config: GemmConfig, gpu: Gpu) -> bool:
    return (
        gpu.has_wgmma
        and config.is_among(CHOICES)
        and config.block_n in (64 * groups(config), 128 * groups(config))
        and has_registers(problem, config)
        and gpu.room_for(shared_bytes(problem, config)) >= config.per_sm
        and fits_grid(problem.dense, config)
        and (config.split_k == 1 or not problem.invariant)
    )


def space(problem: Int4Problem, gpu: Gpu) -> list[GemmConfig]:
    configs = (
        replace(pipeline, split_k=split, group_m=order)
        for pipeline in _pipelines(problem, gpu)
        for split in _splits(problem, pipeline, gpu)
        for order in CHOICES["group_m"]
        if order == 8 or problem.m > order * pipeline.block_m  # Any other would visit the tiles as 8 does.
    )
    return [config for config in configs if fits(problem, config, gpu)]


def _pipelines(problem: Int4Problem, gpu: Gpu) -> Iterator[GemmConfig]:
    """Yield each promising tile with its deepest ring, and with one that leaves room for the next kernel to start."""
    knobs = "block_m", "block_n", "warps", "per_sm", "in_flight"
    for block_m, block_n, warps, per_sm, in_flight in itertools.product(*map(CHOICES.__getitem__, knobs)):
        tile = GemmConfig(NAME, block_m, block_n, BLOCK, warps, 3, per_sm=per_sm, in_flight=in_flight)
        if _is_promising(problem, tile) and fits(problem, tile, gpu):
            rings = [replace(tile, stages=stages) for stages in CHOICES["stages"]]
            deepest = (
                [ring for ring in rings if gpu.room_for(shared_bytes(problem, ring)) >= room] for room in (2, per_sm)
            )
            yield from dict.fromkeys(found[-1] for found in deepest if found)


def _is_promising(problem: Int4Problem, tile: GemmConfig) -> bool:
    return not (
        # Each tile of tokens unpacks the weights again, and one that is half padding multiplies for nothing.
        tile.block_m < min(problem.m / 4, 128)
        or (tile.block_m < problem.m and tile.block_m < 32)
        or tile.block_m >= max(32, 2 * problem.m)
        or tile.block_n >= max(128, 2 * problem.n)
        # A wide wgmma takes longer than unpacking the next weights does.
        or (tile.block_m >= 128 and tile.in_flight > 1)
    )


def _splits(problem: Int4Problem, config: GemmConfig, gpu: Gpu) -> list[int]:
    """Return the values of `split_k` that have idle SMs to use, and whose parts outweigh the cost of combining them."""
    most = last_wave(problem.dense, replace(config, split_k=max(CHOICES["split_k"])), gpu).parts
    return [split for split in CHOICES["split_k"] if split <= max(1, min(most, problem.blocks // 4))]


def _descriptors(problem: Int4Problem, config: GemmConfig) -> list[Descriptor | None]:
    def describe(name: str, shape: tuple[int, int], block: tuple[int, int]) -> Descriptor:
        operand = pointer(problem, name)
        return Descriptor(operand.slot, operand.dtype, shape, (shape[1], 1), block, gluon=True)

    rows, n = config.block_n, problem.padded_n
    found: list[Descriptor | None] = [describe("a", (problem.m, problem.k), (config.block_m, BLOCK))]
    for words, scales in zip(problem.weights, problem.scales, strict=True):
        found.append(describe(words, (problem.blocks * n // 2, 2 * WORDS), (rows // 2, 2 * WORDS)))
        found.append(describe(scales, (problem.scale_rows, n), (problem.block_scales, rows)))
    return found + [None] * (5 - len(found))


def call(problem: Int4Problem, config: GemmConfig, gpu: Gpu) -> AnyCall:
    wave, limits, split = last_wave(problem.dense, config, gpu), registers(config), config.split_k > 1
    whole, parts = config.tiles(problem.dense) - wave.tiles, wave.tiles * wave.parts
    constants = KernelConstants(
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        STAGES=config.stages,
        STAGE_BYTES=stage_bytes(problem, config, ITEMSIZE[problem.scale_dtype]),
        IN_FLIGHT=config.in_flight,
        ZEROS=problem.zeros,
        LOADER_REGISTERS=limits.loader,
        PDL=gpu.has_pdl,
    )
    matmul = KernelCall(
        int4_wgmma,
        programs=min(whole + parts, gpu.sms * config.per_sm),
        arguments=(
            *_descriptors(problem, config),
            *(pointer(problem, "c"), pointer(problem, "residual") if problem.residual else None),
            *(epilogue_args(replace(problem, residual=False).dense), SCRATCH if split else None),
            *(problem.m, problem.n, problem.padded_n, problem.scale_step, config.group_m),
            *(whole + parts, whole, wave.tiles, problem.blocks, wave.part_steps),
            constexprs(constants),
        ),
        constants={},
        scratch=Scratch(parts * config.area(problem.dense), parts) if split else None,
        warps=config.warps,
        stages=1,
        pdl=gpu.has_pdl,
        registers=limits.start,
    )
    return in_order(problem, matmul, gpu)


def _estimate(problem: Int4Problem, config: GemmConfig, gpu: Gpu) -> dense.Estimate:
    wave, placement = last_wave(problem.dense, config, gpu), dense.occupancy(problem.dense, config, gpu, config.per_sm)
    last = (problem.blocks - (wave.parts - 1) * wave.part_steps) * cdiv(wave.tiles * wave.parts, gpu.sms)
    busiest = (config.tiles(problem.dense) - wave.tiles) // gpu.sms * problem.blocks + last
    work = busiest * cost_model.step_cycles(problem, config, gpu, placement.resident)
    wait = LOAD_LATENCY * (1 + busiest / ((config.stages - 1) * placement.resident))
    return dense.Estimate(placement, work, wait, memory_cycles(problem.traffic, gpu))


def cost(problem: Int4Problem, config: GemmConfig, gpu: Gpu) -> float:
    earlier = last_wave(problem.dense, config, gpu).parts - 1
    combining = earlier * (HANDSHAKE + PART_PER_ELEMENT * config.area(problem.dense))
    return cost_model.cost(problem, config, gpu, _estimate(problem, config, gpu), combining)


def features(problem: Int4Problem, config: GemmConfig, gpu: Gpu) -> list[float]:
    shared = dense.features(problem.dense, config, gpu, _estimate(problem, config, gpu))
    return cost_model.features(problem, shared, cost(problem, config, gpu), gpu)


WGMMA = Family(NAME, fits, space, call, fingerprint="1", cost=cost, features=features)
