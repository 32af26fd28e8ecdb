"""The `fma` family: a Gluon kernel for IEEE fp32, which runs on the FMA units. It needs sm80 or later.

Its layouts are what set it apart from `pointer`. Both operands lie in shared memory with K as the slow axis, so one
read gives a thread four rows or columns. Neighbouring lanes read the same columns, which halves the cost of that read.
"""

import itertools

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from autotune_kernels.gemm import cost_model
from autotune_kernels.gemm.config import DEFAULT_GROUP, GemmConfig, fits_grid, is_legal, tile_constants
from autotune_kernels.gemm.epilogue import epilogue_args, finish, pre_activation
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.tiles import store_tile, tile_origin, tile_pointers
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Family
from autotune_kernels.intrinsics import await_inputs, multiple_of
from autotune_kernels.knobs import Choices
from autotune_kernels.launch.arguments import Pointer
from autotune_kernels.launch.call import KernelCall

copy = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)  # Renamed in Triton 3.8.


@gluon.constexpr_function
def copy_layout(lines, warps, transposes):
    """A copy that transposes moves single elements. Each 8 lanes then read one sector, and write to 8 banks."""
    if transposes:
        return gl.BlockedLayout([1, 1], [4, 8], [warps, 1], [1, 0])
    lanes = min(32, lines // 4)
    return gl.BlockedLayout([4, 1], [lanes, 32 // lanes], [1, warps], [0, 1])


@gluon.constexpr_function
def buffer_layout(transposes):
    return gl.SwizzledSharedLayout(4, 1, 8 if transposes else 1, [0, 1])


@gluon.jit
def open_operand(ptr, batch, first, size, strides, SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
    """Prepare to load the lines from `first` on of A, or of B's transpose. `SHAPE` is the stages, lines and terms."""
    layout: gl.constexpr = copy_layout(SHAPE[1], gl.num_warps(), LAYOUT == "N")
    lines = first + gl.arange(0, SHAPE[1], gl.SliceLayout(1, layout))
    terms = gl.arange(0, SHAPE[2], gl.SliceLayout(0, layout))
    buffers = gl.allocate_shared_memory(gl.float32, SHAPE, buffer_layout(LAYOUT == "N"))
    if LAYOUT == "N":  # Repeating the last line spares each of the many small copies a mask of its own.
        lines, has_line = gl.minimum(lines, size - 1), True
    else:
        has_line = lines[:, None] < multiple_of(size, 4)
    return buffers, tile_pointers(ptr, batch, lines, terms, *strides, LAYOUT, 4), has_line, terms, strides[2]


@gluon.jit
def load_step(operand, stage, k0, K, LAYOUT: gl.constexpr):
    buffers, pointers, has_line, terms, stride_k = operand
    offset = k0 if LAYOUT == "N" else k0.to(gl.int64) * multiple_of(stride_k, 4)
    copy(buffers.index(stage), pointers + offset, (terms[None, :] < K - k0) & has_line)


@gluon.jit(do_not_specialize=range(4, 14))
def fma_gemm(
    a_ptr, b_ptr, c_ptr, fused, M, N, K, stride_ab, stride_am, stride_ak, stride_bb, stride_bk, stride_bn, group_m,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, BLOCK_K: gl.constexpr, LAYOUT_A: gl.constexpr, LAYOUT_B: gl.constexpr,
    STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    LAYOUT_BT: gl.constexpr = "T" if LAYOUT_B == "N" else "N"
    layout: gl.constexpr = gl.BlockedLayout([4, 4], [2, 16], [gl.num_warps(), 1], [0, 1])
    batch, m0, n0 = tile_origin(gl.program_id(0), M, N, group_m, BLOCK_M, BLOCK_N)
    a = open_operand(a_ptr, batch, m0, M, (stride_ab, stride_am, stride_ak), (STAGES, BLOCK_M, BLOCK_K), LAYOUT_A)
    b = open_operand(b_ptr, batch, n0, N, (stride_bb, stride_bn, stride_bk), (STAGES, BLOCK_N, BLOCK_K), LAYOUT_BT)

    await_inputs(PDL)
    for early in range(STAGES - 1):
        load_step(a, early, early * BLOCK_K, K, LAYOUT_A)
        load_step(b, early, early * BLOCK_K, K, LAYOUT_BT)
        async_copy.commit_group()
    acc, stage, free = gl.zeros((BLOCK_M, BLOCK_N), gl.float32, layout), 0, STAGES - 1
    for step in range(gl.cdiv(K, BLOCK_K)):
        async_copy.wait_group(STAGES - 2)
        for k in gl.static_range(0, BLOCK_K, 16):  # Gluon warns of any larger multiplication.
            left = a[0].index(stage).slice(k, 16, 1).load(gl.DotOperandLayout(0, layout, 0))
            right = b[0].index(stage).permute((1, 0)).slice(k, 16, 0).load(gl.DotOperandLayout(1, layout, 0))
            acc = gl.dot_fma(left, right, acc)
        load_step(a, free, (step + STAGES - 1) * BLOCK_K, K, LAYOUT_A)
        load_step(b, free, (step + STAGES - 1) * BLOCK_K, K, LAYOUT_BT)
        async_copy.commit_group()
        stage, free = gl.where(stage == STAGES - 1, 0, stage + 1), stage
    async_copy.wait_group(0)

    rows = m0 + gl.arange(0, BLOCK_M, gl.SliceLayout(1, layout))
    cols = n0 + gl.arange(0, BLOCK_N, gl.SliceLayout(0, layout))
    acc = pre_activation(acc, fused, 0, rows[:, None], cols[None, :], M, N)
    acc = finish(acc, None, fused, batch, rows[:, None], cols[None, :], M, N)
    # Wide stores would tie the sums to particular registers, which gives the loop more bank conflicts.
    store_tile(c_ptr, acc, batch, rows, cols, M, N, 1)


CHOICES: Choices = {
    "block_m": (32, 64, 128, 256),
    "block_n": (64, 128, 256),
    "block_k": (16, 32),
    "warps": (4, 8),
    "stages": (3,),
    "group_m": (DEFAULT_GROUP,),
}
MATH_SHARE = 0.75


def fits(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> bool:
    fused = problem.epilogue
    return (
        problem.precision == "ieee"
        and problem.align_a == problem.align_b == 4
        and not (gpu.interpreted or problem.invariant or fused.gated or fused.siblings or fused.keep_sums)
        and is_legal(problem, config, gpu, CHOICES)
        and config.block_m >= 8 * config.warps
        and fits_grid(problem, config)
    )


def space(problem: GemmProblem, gpu: Gpu) -> list[GemmConfig]:
    """A thread with fewer sums would mostly read shared memory. Small outputs need `pointer`'s split of K."""
    configs = (GemmConfig("fma", *knobs) for knobs in itertools.product(*CHOICES.values()))
    return [
        config
        for config in configs
        if fits(problem, config, gpu) and config.accumulators(problem) >= 32 and 2 * config.tiles(problem) > gpu.sms
    ]


def call(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> KernelCall:
    actual = problem.call_strides
    return KernelCall(
        fma_gemm,
        programs=config.tiles(problem),
        arguments=(
            *(Pointer(problem.slots.index(name), "fp32") for name in "abc"),
            *(epilogue_args(problem), problem.m, problem.n, problem.k, *actual.a, *actual.b, config.group_m),
        ),
        constants={**tile_constants(problem, config), "STAGES": config.stages, "PDL": gpu.has_pdl},
        warps=config.warps,
        stages=1,
        pdl=gpu.has_pdl,
    )


def _estimate(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> cost_model.Estimate:
    capacity = min(gpu.room_for(config.pipeline_bytes(problem)), 8 // config.warps)
    return cost_model.loop_estimate(problem, config, gpu, capacity=capacity, feed=0, math_share=MATH_SHARE)


def cost(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> float:
    return cost_model.cost(problem, config, gpu, _estimate(problem, config, gpu))


def features(problem: GemmProblem, config: GemmConfig, gpu: Gpu) -> list[float]:
    return cost_model.features(problem, config, gpu, _estimate(problem, config, gpu))


FMA = Family("fma", fits, space, call, cost=cost, features=features)
