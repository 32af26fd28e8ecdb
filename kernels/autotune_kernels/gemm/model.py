"""What a config should cost, from waves, traffic and occupancy alone; and the features that a search learns from.

The model only has to rank configs. Its constants are in SM clock cycles, fitted to exhaustive searches on an H100;
other GPUs enter through their own SM count, clock, bandwidth and shared memory.
"""

import math
from dataclasses import dataclass

from autotune_kernels.dtypes import VECTOR_BYTES
from autotune_kernels.gemm.config import INTERPRETER_BLOCK, GemmConfig, cdiv
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gpu import Gpu

LAUNCH = 4100
LOAD_LATENCY = 1170
STEP_OVERHEAD = 95
STEP_BUBBLE = 100
"""Cycles of each step in which the SM neither loads nor multiplies, which is what makes short steps slow."""
STORE_PER_ELEMENT = 0.33
SPLIT_HANDSHAKE = 2200
SPLIT_PER_ELEMENT = 0.23
TMA_BYTES_PER_CYCLE = 58
POINTER_BYTES_PER_CYCLE = 37
POINTER_MATH_SHARE = 0.64
"""What is left of the tensor cores' rate when the same threads compute addresses and issue loads."""
NARROW_MATH_SHARE = 0.8
"""And when a tile has fewer than the 64 rows of a wgmma."""

HALF_FLOPS_PER_CYCLE = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
"""Of one SM's tensor cores, by compute capability. Every other card has 1024."""
FMA_FLOPS_PER_CYCLE = 256
INTERPRETER_STEP_US = 3000


@dataclass(frozen=True)
class Schedule:
    """How a config's programs fall on the busiest SM."""

    programs: int
    load: int
    """Tiles, or parts of tiles, that it computes."""
    resident: int
    """How many of them at a time."""

    @property
    def waves(self) -> int:
        return cdiv(self.load, self.resident)


def schedule(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> Schedule:
    programs = config.tiles(problem) * config.split_k
    load = cdiv(programs, gpu.sms)
    room = config.per_sm
    if _uses_pointers(config):
        registers = (config.accumulators + 48) * 32 * config.warps
        room = min(gpu.room_for(config.stages * config.stage_bytes(problem)), 2**16 // registers)
    return Schedule(programs, load, max(1, min(room, load)))


def cost(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> float:
    """Estimated microseconds."""
    plan = schedule(problem, config, gpu)
    if gpu.interpreted:
        return INTERPRETER_STEP_US * plan.programs * (config.steps(problem) + 2)
    # Work, waiting and memory overlap, but not perfectly: the root of their squares fits better than their maximum.
    cycles = LAUNCH + math.hypot(*_bounds(problem, config, gpu, plan))
    cycles += plan.waves * STORE_PER_ELEMENT * config.block_m * config.block_n
    if config.split_k > 1:
        cycles += SPLIT_HANDSHAKE + SPLIT_PER_ELEMENT * config.split_k * min(config.block_m, problem.m) * config.block_n
    return cycles / gpu.clock_mhz


def least_cost(problem: GemmProblem, gpu: Gpu) -> float:
    """The roofline, in microseconds."""
    if gpu.interpreted:
        block = INTERPRETER_BLOCK
        return cost(problem, GemmConfig("pointer", block, block, block, warps=4, stages=3), gpu)
    multiply = problem.flops / (gpu.sms * _flops_per_cycle(problem, gpu))
    return (LAUNCH + math.hypot(multiply, _memory_cycles(problem, gpu))) / gpu.clock_mhz


def features(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> list[float]:
    """For trees, so their scale is of no account."""
    plan = schedule(problem, config, gpu)
    work, wait, memory = _bounds(problem, config, gpu, plan)
    tiles, stage_bytes = config.tiles(problem), config.stage_bytes(problem)
    return [
        *(problem.m, problem.n, problem.k, problem.batch, problem.itemsize, problem.precision == "ieee"),
        *(problem.layout[0] == "N", problem.layout[1] == "T", problem.align_a, problem.align_b, problem.align_c),
        *(gpu.capability, gpu.bandwidth_gbps / gpu.sms),
        *config.knobs.values(),
        *(plan.programs / gpu.sms, plan.resident, plan.waves, config.steps(problem), config.accumulators),
        plan.programs / (plan.load * gpu.sms),  # How full the waves are.
        problem.batch * problem.m * problem.n / (tiles * config.block_m * config.block_n),  # What is not padding.
        *(config.block_m * config.block_n, config.block_m / config.block_n, config.block_m / problem.m),
        *(stage_bytes, config.stages * stage_bytes, config.stages * stage_bytes * min(plan.programs, gpu.sms)),
        plan.programs * config.steps(problem) * stage_bytes / problem.traffic,
        *(work / memory, wait / memory, wait / work, memory / LAUNCH),
    ]


def _uses_pointers(config: GemmConfig) -> bool:
    return config.family == "pointer"


def _flops_per_cycle(problem: GemmProblem, gpu: Gpu) -> float:
    if problem.precision == "ieee":
        return FMA_FLOPS_PER_CYCLE
    return HALF_FLOPS_PER_CYCLE.get(gpu.capability, 1024) * 2 / problem.itemsize


def _memory_cycles(problem: GemmProblem, gpu: Gpu) -> float:
    return problem.traffic * gpu.clock_mhz / (gpu.bandwidth_gbps * 1e3)


def _bounds(problem: GemmProblem, config: GemmConfig, gpu: Gpu, plan: Schedule) -> tuple[float, float, float]:
    """Cycles that the busiest SM works, that it waits for loads, and that the memory needs."""
    width = max(config.block_n, 8 * config.warps)  # In a narrower tile, warps repeat each other's work.
    rate = _flops_per_cycle(problem, gpu)
    if config.block_m < 64 and problem.precision != "ieee":
        rate *= NARROW_MATH_SHARE
    if _uses_pointers(config):
        rate *= POINTER_MATH_SHARE
        # Masked rows load nothing, and a narrow load takes as long to issue as a wide one.
        loads = min(config.block_m, problem.m) / problem.align_a + min(width, problem.n) / problem.align_b
        feed = loads * config.block_k * VECTOR_BYTES / POINTER_BYTES_PER_CYCLE
    else:
        feed = config.stage_bytes(problem) / TMA_BYTES_PER_CYCLE
    multiply = 2 * config.block_m * width * config.block_k / rate
    steps = config.steps(problem)
    return (
        plan.load * steps * (max(multiply, feed) + STEP_BUBBLE),
        plan.waves * steps * (LOAD_LATENCY / max(1, config.stages - 1) + STEP_OVERHEAD),
        _memory_cycles(problem, gpu),
    )
