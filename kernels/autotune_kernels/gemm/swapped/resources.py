"""How a config of the swapped kernel divides up a problem, and an SM's registers and shared memory."""

from typing import NamedTuple

from autotune_kernels.dtypes import vector_width
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.hopper.resources import groups
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.swapped import memory
from autotune_kernels.gemm.swapped.loop import heights_for
from autotune_kernels.gpu import Gpu
from autotune_kernels.sizes import cdiv

BLOCK, LINE, STRIP = (int(size.value) for size in (memory.BLOCK, memory.LINE, memory.STRIP))
LOADER_REGISTERS = 40
OTHER_REGISTERS = 32
"""What a thread needs beside its sums and any weights."""


def blocks(config: GemmConfig) -> int:
    """Return the blocks of 64 columns that one warp group computes."""
    return config.block_n * config.turns // (BLOCK * groups(config))


def chunks(problem: GemmProblem, config: GemmConfig) -> int:
    return config.block_k * problem.itemsize // LINE


def weight_in_registers(problem: GemmProblem) -> bool:
    return problem.itemsize == 4 and problem.layout[1] == "N"


def cluster(config: GemmConfig) -> int:
    return config.split_k * config.cluster_m * config.cluster_n


class Registers(NamedTuple):
    """The registers that every thread starts with, and those that a thread has once the loader has given up its own."""

    start: int
    multiplier: int


def registers(config: GemmConfig) -> Registers:
    start = min(168, 512 // config.per_sm // (groups(config) + 1) // 8 * 8)
    return Registers(start, min(232, start + (start - LOADER_REGISTERS) // groups(config) // 8 * 8))


def strips(problem: GemmProblem, config: GemmConfig) -> int:
    """Return the strips of tokens that the binary has registers for. Few sizes are used, so that configs share one."""
    limits, accumulators = registers(config), blocks(config) * problem.b_matrices
    spare = (limits.multiplier - OTHER_REGISTERS) // accumulators - 16 * weight_in_registers(problem)
    most = min(spare, limits.start - OTHER_REGISTERS, 128) // 16  # ptxas wants a wgmma to fit in the first count.
    return min(most, 2 * cdiv(config.block_m, 2 * STRIP))


def chunk_bytes(problem: GemmProblem, config: GemmConfig) -> int:
    return (config.block_n * problem.b_matrices + config.block_m) * LINE


def buffers(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> int:
    """Return a warp group's staging buffers, or 0 if the output is written with plain stores."""
    if config.split_k > 1 or problem.itemsize > 2 or problem.align_c < vector_width(problem.out_dtype):
        return 0
    has_room = gpu.room_for(shared_bytes(problem, config, 4)) >= config.per_sm
    return 4 if has_room and config.block_m > 2 * STRIP else 2


def shared_bytes(problem: GemmProblem, config: GemmConfig, buffers: int) -> int:
    """The sums of a split tile take the ring's place."""
    row_floats = config.block_n * problem.b_matrices + memory.PADDING.value
    sums = 4 * cdiv(config.block_m, STRIP) * STRIP * row_floats * (config.split_k > 1)
    staging = groups(config) * buffers * memory.STRIP_BYTES.value
    return int(memory.STAGING.value + staging + max(config.stages * config.stage_bytes(problem), sums))


class Grid(NamedTuple):
    height: int
    """The tokens of a tile. They are spread evenly over as few tiles as `block_m` allows."""
    rows: int
    columns: int
    """This and `rows` count clusters."""

    @property
    def items(self) -> int:
        return self.rows * self.columns


def resident_clusters(config: GemmConfig, gpu: Gpu) -> int:
    """A cluster must fit in one group of 16 or 18 SMs, so large clusters leave some SMs out."""
    size = cluster(config)
    return gpu.sms * config.per_sm // size if size <= 2 else gpu.sms // 16 * (16 * config.per_sm // size)


def grid(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> Grid:
    """Take as few waves as `block_m` allows, and then make the tiles as low as those waves have room for."""
    columns = sum(cdiv(width, config.block_n * config.cluster_n) for width in problem.b_widths)
    tokens, room = cdiv(problem.m, config.cluster_m), resident_clusters(config, gpu)
    fewest, lowest = cdiv(tokens, config.block_m), max(heights_for(strips(problem, config))[0], config.block_m * 5 // 8)
    rows = max(fewest, min(cdiv(fewest * columns, room) * room // columns, tokens // (lowest - 7)))
    height = 8 * cdiv(tokens, 8 * rows)
    return Grid(height, cdiv(tokens, height), columns)
