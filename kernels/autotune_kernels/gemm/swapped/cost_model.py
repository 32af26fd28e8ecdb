"""The cost model of the swapped kernel. Its constants are in SM clock cycles, and were fitted on an H200.

They rank configs, on the same scale as the other families' models, and are not the hardware's true rates.
"""

import math

from autotune_kernels.gemm import cost_model
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.cost_model import Estimate, Occupancy
from autotune_kernels.gemm.hopper.resources import groups
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.roofline import flops_per_cycle, memory_cycles
from autotune_kernels.gemm.swapped.resources import BLOCK, blocks, cluster, grid, weight_in_registers
from autotune_kernels.gpu import Gpu
from autotune_kernels.sizes import cdiv

LAUNCH = 2900
LOAD_LATENCY = 1200
BYTES_PER_CYCLE = 85
"""How fast one SM can take in data."""
SHARED_BYTES_PER_CYCLE = 190
"""How fast TMA fills shared memory and wgmma reads it, between them."""
LOAD_PER_BYTE = 0.0023
"""How much loading from L2 slows a compute-bound kernel, since loads and multiplies share one power limit."""
STEP_OVERHEAD = 3.6
FRAGMENTS = 280
"""The time in which a warp group loads one block of a TF32 weight into registers."""
STORE_PER_TOKEN = 6.7
"""The time in which a warp group stores one token of one block."""
MULTICAST = 860
"""What a pair of programs loses by starting and ending together."""
HANDSHAKE = 890
"""This and the next are the time to add up the parts of a split tile."""
PART_PER_ELEMENT = 0.27
OVERLAP = 2.7
"""Work, waiting and memory combine as a norm of this order. With a higher one, they would overlap more perfectly."""


def _step(problem: GemmProblem, config: GemmConfig, gpu: Gpu, height: int) -> float:
    """Return the cycles for which one step occupies an SM."""
    columns, line_bytes = config.block_n * problem.b_matrices, config.block_k * problem.itemsize
    multiply = 2 * height * columns * config.block_k / flops_per_cycle(problem, gpu)
    if weight_in_registers(problem):
        multiply += FRAGMENTS * columns / BLOCK / (groups(config) // config.turns * config.per_sm) ** 2
    arriving, read = (height + columns) * line_bytes, columns // BLOCK * (BLOCK + height) * line_bytes
    loaded = (height / config.cluster_n + columns / config.cluster_m) * line_bytes
    busy = max(multiply, (arriving + read) / SHARED_BYTES_PER_CYCLE) + LOAD_PER_BYTE * loaded
    return max(busy, arriving / BYTES_PER_CYCLE) + STEP_OVERHEAD


def _estimate(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> tuple[Estimate, int]:
    tiles = grid(problem, config, gpu)
    load = cdiv(programs := tiles.items * cluster(config), gpu.sms)
    occupancy, steps = Occupancy(programs, load, min(load, config.per_sm)), config.steps(problem)
    work = load * steps * _step(problem, config, gpu, tiles.height)
    wait = occupancy.waves * steps * LOAD_LATENCY / (config.stages - 1)
    return Estimate(occupancy, work, wait, memory_cycles(problem.traffic, gpu)), tiles.height


def cost(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> float:
    (occupancy, work, wait, memory), height = _estimate(problem, config, gpu)
    cycles = LAUNCH + math.pow(work**OVERLAP + wait**OVERLAP + memory**OVERLAP, 1 / OVERLAP)
    if config.split_k > 1:
        cycles += HANDSHAKE + PART_PER_ELEMENT * height * config.block_n * problem.b_matrices * occupancy.load
    else:  # Warp groups that take turns hide every epilogue but the last.
        exposed = 1 if config.turns > 1 else occupancy.waves
        cycles += exposed * STORE_PER_TOKEN * height * blocks(config) * (1 + problem.epilogue.keep_sums)
        cycles += MULTICAST * (cluster(config) > 1)
    return cycles / gpu.clock_mhz


def features(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> list[float]:
    return cost_model.features(problem, config, gpu, _estimate(problem, config, gpu)[0])
