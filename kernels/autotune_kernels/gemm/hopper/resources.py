"""How a config of the Hopper kernel divides up an SM's registers and shared memory, and the last wave's work."""

from typing import NamedTuple

from autotune_kernels.dtypes import FP8, ITEMSIZE, vector_width
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gpu import Gpu
from autotune_kernels.sizes import cdiv


def groups(config: GemmConfig) -> int:
    return config.warps // 4


class Registers(NamedTuple):
    """The registers of each thread.

    All threads start with the same number. The loading warp group then gives most of its registers to the groups that
    multiply.
    """

    start: int
    loader: int
    multiplier: int


def registers(config: GemmConfig) -> Registers:
    # A single group leaves room for a second program, which may be the next kernel as it starts.
    resident = 2 if groups(config) == 1 else config.per_sm
    start, loader = 512 // resident // (groups(config) + 1) // 8 * 8, 40 if groups(config) < 3 else 32
    if _loads_a_in_halves(config):  # ptxas serialises such wgmmas unless their operands fit in every group's registers.
        loader = 136
    return Registers(start, loader, start + (start - loader) // groups(config) // 8 * 8)


def pieces(problem: GemmProblem, config: GemmConfig) -> tuple[int, ...]:
    """Return the widths of a tile's one or two accumulators."""
    if problem.epilogue.gated:
        return config.block_n, config.block_n
    # fp8 needs registers for the widest piece twice, and ptxas wants a wgmma to fit in what a thread starts with.
    widest = 128 if problem.dtype == FP8 or registers(config).start < 168 else 256
    first = min(1 << config.block_n.bit_length() - 1, widest)
    return (first, config.block_n - first) if first < config.block_n else (first,)


def has_registers(problem: GemmProblem, config: GemmConfig) -> bool:
    limits, widest = registers(config), pieces(problem, config)[0]
    step_sums = config.block_m * widest // (32 * config.warps) if problem.dtype == FP8 else 0
    return config.accumulators(problem) + step_sums + 32 <= limits.multiplier and widest // 2 + 32 <= limits.start


def a_in_registers(problem: GemmProblem, config: GemmConfig) -> bool:
    """Return whether A is loaded into registers, so that two pieces read it only once. That pays for wide tiles."""
    long_steps = pieces(problem, config)[0] == 256 < config.block_n and config.block_k <= 64 and config.in_flight == 1
    return problem.itemsize == 2 and (long_steps or _loads_a_in_halves(config))


def _loads_a_in_halves(config: GemmConfig) -> bool:
    tile = config.block_m, config.block_k, config.warps, config.per_sm, config.in_flight
    return tile == (128, 64, 8, 1, 2) and 128 < config.block_n <= 160


def strips(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> tuple[int, ...]:
    """Return the width of the strips that a tile is stored in, and that of a narrower last strip if it has one.

    The result is empty if there is no room for any. Narrow strips need more barriers, so they are used only when the
    ring leaves no room for wide ones.
    """
    widths, column_bytes = pieces(problem, config), config.block_m * ITEMSIZE[problem.out_dtype]
    for group_bytes in (8192, 4096):
        width = min(widths[0], max(16, group_bytes * groups(config) // column_bytes))
        found = (width, widths[-1]) if widths[-1] < width else (width,)
        staging = min(config.block_n, width + sum(found)) * column_bytes
        # The last term is the barriers, and the arguments that are passed to the warp groups.
        if gpu.room_for(config.stages * config.stage_bytes(problem) + staging + 512) >= config.per_sm:
            return found
    return ()


def sums_steps(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> int:
    """Return the number of extra steps in which the ring brings a tile of `sums`, or 0 if plain loads must read it.

    Each step fills A's buffers with the tile's next `block_k` columns. So the sums need A's layout, and rows that TMA
    can read, and a strip must lie within one step.
    """
    aligned = problem.call_strides.aligned and problem.align_c == vector_width(problem.out_dtype)
    like_a = problem.epilogue.activation_grad and problem.layout[0] == "N" and aligned
    return cdiv(config.block_n, config.block_k) if like_a and strips(problem, config, gpu)[0] <= config.block_k else 0


class LastWave(NamedTuple):
    """The tiles of the last wave. Each is cut into as many parts as there are idle SMs for, up to `split_k`."""

    tiles: int
    parts: int
    part_steps: int
    """The number of steps in each part except the last."""


def last_wave(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> LastWave:
    capacity, steps = gpu.sms * config.per_sm, cdiv(problem.k, config.block_k)
    tiles = config.tiles(problem) % capacity or capacity
    parts = min(config.split_k, capacity // tiles, steps)
    if parts == 1:
        return LastWave(tiles, 1, steps)
    # The last part is longer, so that it has work to do while the others publish their sums.
    publishing = 96 * 1024 + 6 * config.area(problem)  # The bytes loaded in a microsecond, and during the stores.
    extra_steps = publishing / config.stage_bytes(problem)
    return LastWave(tiles, parts, max(1, min(round((steps - extra_steps) / parts), (steps - 1) // (parts - 1))))


def pairs_up(programs: int, config: GemmConfig, gpu: Gpu) -> bool:
    """Return whether to launch the programs in clusters of two.

    Two paired SMs fetch a line that both need only once. A cluster puts neighbours on such a pair.
    """
    return config.per_sm == 1 and programs % 2 == 0 and programs > 0.9 * gpu.sms
