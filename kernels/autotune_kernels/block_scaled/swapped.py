"""The `swapped` family: plain loads with split-K, on sm80 and later. It is made for few rows.

It computes the result's transpose. The weight then fills the 64 rows of a wgmma, and can be converted in registers,
while the tokens take the dimension that may be as small as 8.
"""

import itertools
from collections.abc import Iterator

import triton
import triton.language as tl

from autotune_kernels.block_scaled.problem import SCALE_BLOCK, BlockScaledProblem
from autotune_kernels.block_scaled.tile_scales import BLOCK
from autotune_kernels.dtypes import FP8, ITEMSIZE, VECTOR_BYTES
from autotune_kernels.fp8 import decode_e4m3, pointer_dtype
from autotune_kernels.gemm import cost_model
from autotune_kernels.gemm.config import GemmConfig, fits_grid
from autotune_kernels.gemm.pointer import BYTES_PER_CYCLE, MATH_SHARE, MAX_PARTIALS, publish_part, sum_parts
from autotune_kernels.gemm.roofline import memory_cycles
from autotune_kernels.gemm.tiles import store_tile, tile_mask, tile_origin
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Family
from autotune_kernels.intrinsics import await_inputs, multiple_of
from autotune_kernels.knobs import Choices
from autotune_kernels.launch.arguments import Pointer
from autotune_kernels.launch.call import SCRATCH, KernelCall, Scratch

GROUP_M = tl.constexpr(16)
"""The tile order. With few rows there is only one band of tiles, so it is not searched."""


@triton.jit
def multiply_block(b, a, FP8_DOT: tl.constexpr):
    """Return the unscaled sums of one block's terms."""
    if a.dtype.primitive_bitwidth == 16:
        return tl.dot(decode_e4m3(b, a.dtype), a)
    elif FP8_DOT:
        return tl.dot(b, a)
    else:
        return tl.dot(decode_e4m3(b, tl.float16), decode_e4m3(a, tl.float16))


# The sizes and strides are not compiled in. `scale_a_ptr` is None unless A is fp8.
@triton.jit(do_not_specialize=range(7, 17))
def swapped_gemm(
    a_ptr, b_ptr, scale_a_ptr, scale_b_ptr, bias_ptr, c_ptr, scratch,
    M, N, K, stride_am, stride_bn, stride_sam, stride_sak, stride_sbk, stride_sbn, split_k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr,
    ALIGN: tl.constexpr, ALIGN_C: tl.constexpr, EVEN_K: tl.constexpr, FP8_DOT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    ALIGN_A: tl.constexpr = max(1, ALIGN * 8 // a_ptr.dtype.element_ty.primitive_bitwidth)
    BLOCKS: tl.constexpr = BLOCK_K // BLOCK
    tile, part, step = tl.program_id(0), 0, BLOCKS
    if scratch is not None:  # The parts of a tile take turns along K.
        tile, part, step = tile // split_k, tile % split_k, split_k * BLOCKS
    batch, m0, n0 = tile_origin(tile, M, N, GROUP_M, BLOCK_M, BLOCK_N)
    offs_m, offs_n, offs_k = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK)
    a_ptrs = a_ptr + offs_k[:, None] + offs_m.to(tl.int64)[None, :] * multiple_of(stride_am, ALIGN_A)
    b_ptrs = b_ptr + offs_k[None, :] + offs_n.to(tl.int64)[:, None] * multiple_of(stride_bn, ALIGN)
    # A tile has one scale of B's in each block. It is loaded as a vector, since Triton pipelines no scalar's load.
    scale_b_ptrs = scale_b_ptr + tl.full((BLOCK_N, 1), n0 // BLOCK, tl.int64) * stride_sbn
    if scale_a_ptr is not None:
        scale_a_ptrs = scale_a_ptr + tl.minimum(offs_m, M - 1).to(tl.int64)[None, :] * stride_sam
    if SLICES == 1:
        slices, acc = 0, tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:  # Triton gives each warp its own matrices of a batch.
        slices, acc = tl.arange(0, SLICES)[:, None, None], tl.zeros((SLICES, BLOCK_N, BLOCK_M), tl.float32)

    await_inputs(PDL)
    # Only a loop that names its stages has the loads pipelined that feed no dot, as the scales' do not.
    for first in tl.range(part * BLOCKS, tl.cdiv(K, BLOCK), step, num_stages=STAGES):
        for index in tl.static_range(0, BLOCKS, SLICES):
            block = tl.cast(first + index + slices, tl.int64)
            left = BLOCK if EVEN_K else K - (first + index + slices) * BLOCK
            b = tl.load(b_ptrs + block * BLOCK, tile_mask(offs_n, offs_k, N, left, "N", ALIGN), 0.0)
            a = tl.load(a_ptrs + block * BLOCK, tile_mask(offs_k, offs_m, left, M, "T", ALIGN_A), 0.0)
            if BLOCKS > 1 and not EVEN_K:  # A block past the end has only zeros, and may take another's scales.
                block = tl.where(left > 0, block, first)
            sums = multiply_block(b, a, FP8_DOT)
            if scale_a_ptr is not None:
                sums *= tl.load(scale_a_ptrs + block * stride_sak)
            acc = tl.fma(sums, tl.load(scale_b_ptrs + block * stride_sbk), acc)

    if SLICES > 1:
        acc = tl.sum(acc, 0)
    acc = acc.T
    if scratch is not None:
        inside = tile_mask(offs_m, offs_n, M, N + 3, "N", 4)
        last, partials = publish_part(acc, None, inside, scratch, tile, part, split_k)
        if not last:
            return
        tl.store(scratch[1] + tile, 0)
        acc = sum_parts(partials, inside, split_k, acc.numel)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, offs_n < multiple_of(N, ALIGN_C)).to(tl.float32)[None, :]
    store_tile(c_ptr, acc, batch, offs_m, offs_n, M, N, ALIGN_C)


CHOICES: Choices = {
    "block_m": (8, 16, 32, 64, 128),
    "block_n": (16, 32, 64, 128),
    "block_k": (128, 256, 512, 1024),
    "warps": (2, 4, 8),
    "stages": (2, 3, 4, 6, 8),
    "group_m": (GROUP_M.value,),
    "split_k": (1, 2, 3, 4, 6, 8, 16),
}
INVARIANT_TILE = 64, 4
"""The `block_n` and warps of every invariant config. They decide the instruction, and so the order of a sum."""
DECODED_PER_CYCLE, DECODED_PER_WARP_CYCLE = 40, 5
"""The weights that an SM, and one warp, can convert in a cycle. These come from counting instructions, not timing."""


def slices(config: GemmConfig) -> int:
    """Return how many blocks along K are multiplied side by side.

    If a step has a block for each warp, and the tile is too narrow for the warps to divide, each takes its own block.
    That keeps an SM busy with few rows of the weight, and without the wait for other programs that split-K has.
    """
    return config.warps if config.block_n < 16 * config.warps and config.block_k == config.warps * SCALE_BLOCK else 1


def shared_bytes(dtype: str, config: GemmConfig) -> int:
    """Return an upper bound on the shared memory. The result passes through it too, but after the loop."""
    scales = 4 * (config.block_m + config.block_n) * config.block_k // SCALE_BLOCK
    stage = (config.block_n + config.block_m * ITEMSIZE[dtype]) * config.block_k + scales
    return max(config.stages * stage, 4 * 32 * config.warps * _accumulators(config))


def fits_sm(dtype: str, config: GemmConfig, gpu: Gpu) -> bool:
    """A thread holds a block's sums beside the running ones. `dtype` is A's."""
    return shared_bytes(dtype, config) <= gpu.shared_bytes and _accumulators(config) <= 64


def fits(problem: BlockScaledProblem, config: GemmConfig, gpu: Gpu) -> bool:
    return (
        config.is_among(CHOICES)
        and fits_sm(problem.dtype, config, gpu)
        and fits_grid(problem.as_gemm, config)
        and (config.split_k == 1 or _scratch(problem, config).floats <= MAX_PARTIALS)
        and (not problem.invariant or _sums_in_fixed_order(config, gpu))
    )


def _sums_in_fixed_order(config: GemmConfig, gpu: Gpu) -> bool:
    """The interpreter sums with BLAS, whose order may depend on any of a block's sizes."""
    same_instruction = (config.block_n, config.warps) == INVARIANT_TILE and config.block_m >= 16
    return config.split_k == 1 and same_instruction and (config.block_m == 16 or not gpu.interpreted)


def space(problem: BlockScaledProblem, gpu: Gpu) -> list[GemmConfig]:
    configs = (
        GemmConfig("swapped", *tile, stages, GROUP_M.value, split_k=split)
        for tile in tile_shapes(problem, gpu)
        for stages, split in itertools.product((3,) if gpu.interpreted else CHOICES["stages"], CHOICES["split_k"])
    )
    return [config for config in configs if fits(problem, config, gpu) and _is_promising(problem, config, gpu)]


def tile_shapes(problem: BlockScaledProblem, gpu: Gpu) -> Iterator[tuple[int, int, int, int]]:
    """Yield `block_m`, `block_n`, `block_k` and the warps. Each warp takes 16 or 32 of the weight's rows."""
    # A tile that is half padding does nothing that a smaller one would not, and a short one reads the weight again.
    tokens = min(problem.m, 128 if problem.aligned else 32)  # Narrow loads take a register each.
    heights = {size for size in CHOICES["block_m"] if tokens <= 2 * size < max(4 * tokens, 33)}
    for block_m in sorted(heights | {16} if problem.invariant else heights):
        if gpu.interpreted:  # It takes as long for a small block as for a large one.
            yield from ((block_m, block_n, SCALE_BLOCK, 4) for block_n in (64, 128))
            continue
        for block_n, block_k, warps in itertools.product(CHOICES["block_n"], CHOICES["block_k"], CHOICES["warps"]):
            rows_per_warp = (16, 32) if block_m <= 32 else (16,)  # With more, a warp would spill.
            by_rows = block_n / warps in rows_per_warp and block_k <= 512
            by_slices = block_n <= 32 and block_n < 16 * warps and block_k == warps * SCALE_BLOCK
            # A tile that has many more tokens than weights mostly loads tokens.
            if (by_rows or by_slices) and block_m <= 2 * block_n and block_k * block_m <= 256 * 64:
                yield block_m, block_n, block_k, warps


def _is_promising(problem: BlockScaledProblem, config: GemmConfig, gpu: Gpu) -> bool:
    gemm = problem.as_gemm
    tiles, steps = config.tiles(gemm), config.steps(gemm)
    if config.split_k > 1 and (tiles > 2 * gpu.sms or tiles * config.split_k > 5 * gpu.sms or steps < 2):
        return False
    if gpu.interpreted:
        return True
    in_flight = (config.stages - 1) * config.block_k
    return not (
        # A step that is half padding is too long, and stages beyond the loop's length stay empty.
        config.block_k >= 2 * max(problem.k, SCALE_BLOCK)
        or config.stages > max(3, steps + 1)
        # Two stages hide little, so they are for loads that are too narrow to be pipelined.
        or (config.stages == 2) == problem.aligned
        or (not problem.aligned and (config.block_k > SCALE_BLOCK or config.block_n > min(64, 16 * config.warps)))
        # Beyond this, a program only takes the room of another.
        or in_flight > 1024 * max(1, slices(config) // 2)
        # One program reads all of a tile's parts back.
        or config.split_k * config.area(gemm) > 128 * 256
        # Once there are tiles to spare, a narrow one only reads the tokens more often.
        or (config.block_n < 64 and tiles > 8 * gpu.sms)
        # Slices are there to take the place of split-K.
        or (slices(config) > 1 and config.split_k > 1 and tiles >= gpu.sms // 2)
    )


def _accumulators(config: GemmConfig) -> int:
    return config.block_m * config.block_n * slices(config) // (32 * config.warps)


def _scratch(problem: BlockScaledProblem, config: GemmConfig) -> Scratch:
    tiles = config.tiles(problem.as_gemm)
    return Scratch(floats=tiles * config.split_k * config.block_m * config.block_n, counters=tiles)


def call(problem: BlockScaledProblem, config: GemmConfig, gpu: Gpu) -> KernelCall:
    slots, strides, split = problem.slots, problem.strides, config.split_k > 1

    def pointer(name: str, dtype: str, aligned: bool) -> Pointer | None:
        return (
            Pointer(slots.index(name), pointer_dtype(gpu) if dtype == FP8 else dtype, aligned)
            if name in slots
            else None
        )

    return KernelCall(
        swapped_gemm,
        programs=config.tiles(problem.as_gemm) * config.split_k,
        arguments=(
            *(pointer("a", problem.dtype, problem.aligned), pointer("b", FP8, problem.aligned)),
            *(pointer("scale_a", "fp32", False), pointer("scale_b", "fp32", False)),
            *(pointer("bias", problem.out_dtype, True), pointer("c", problem.out_dtype, True)),
            SCRATCH if split else None,
            *(
                problem.m,
                problem.n,
                problem.k,
                strides.a,
                strides.b,
                *strides.scale_a,
                *strides.scale_b,
                config.split_k,
            ),
        ),
        scratch=_scratch(problem, config) if split else None,
        constants={
            "BLOCK_M": config.block_m,
            "BLOCK_N": config.block_n,
            "BLOCK_K": config.block_k,
            "SLICES": slices(config),
            "STAGES": config.stages,
            "ALIGN": VECTOR_BYTES if problem.aligned else 1,
            "ALIGN_C": problem.as_gemm.align_c,
            "EVEN_K": problem.k % config.block_k == 0,
            "FP8_DOT": gpu.has_fp8 and not gpu.interpreted,
            "PDL": gpu.has_pdl,
        },
        warps=config.warps,
        stages=config.stages,
        pdl=gpu.has_pdl,
    )


def _estimate(problem: BlockScaledProblem, config: GemmConfig, gpu: Gpu) -> cost_model.Estimate:
    """Estimate the loop as the GEMM's `pointer` family does, with this kernel's bytes and conversions."""
    gemm = problem.as_gemm
    loaded = (config.block_n + min(config.block_m, problem.m) * gemm.itemsize) * config.block_k
    # Hopper multiplies fp8 only with wgmma, and converts it for narrower tiles.
    native = gpu.has_fp8 and (not gpu.has_wgmma or (config.block_n >= 64 and config.warps >= 4))
    decoded = config.block_n * config.block_k * (problem.weight_only or not native)
    registers = (2 * _accumulators(config) + 64) * 32 * config.warps
    estimate = cost_model.loop_estimate(
        gemm,
        config,
        gpu,
        capacity=min(gpu.room_for(shared_bytes(problem.dtype, config)), 2**16 // registers),
        feed=max(loaded / BYTES_PER_CYCLE, decoded / DECODED_PER_CYCLE),
        math_share=MATH_SHARE,
        latency=max(cost_model.LOAD_LATENCY / (config.stages - 1), decoded / config.warps / DECODED_PER_WARP_CYCLE),
    )
    return estimate._replace(memory=memory_cycles(problem.traffic, gpu))


def cost(problem: BlockScaledProblem, config: GemmConfig, gpu: Gpu) -> float:
    return cost_model.cost(problem.as_gemm, config, gpu, _estimate(problem, config, gpu))


def features(problem: BlockScaledProblem, config: GemmConfig, gpu: Gpu) -> list[float]:
    return cost_model.features(problem.as_gemm, config, gpu, _estimate(problem, config, gpu))


SWAPPED = Family("swapped", fits, space, call, cost=cost, features=features)
