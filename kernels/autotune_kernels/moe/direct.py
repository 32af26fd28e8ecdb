"""The `direct` family: for so few tokens that one tile holds them all, so that nothing needs sorting.

Each program reads all of the ids, and multiplies the tokens that chose its expert by one strip of that expert. So each
chosen expert is read once, by many SMs. Intermediate results are kept in the row of their pair.
"""

from dataclasses import replace

import triton
import triton.language as tl

from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gpu import Gpu
from autotune_kernels.grouped.pointer import POINTER, loop_constants, multiply_rows
from autotune_kernels.grouped.stage import Stage
from autotune_kernels.interfaces import Family
from autotune_kernels.intrinsics import await_inputs
from autotune_kernels.launch.arguments import Pointer
from autotune_kernels.launch.call import CallSequence, KernelCall, Step
from autotune_kernels.moe import combine
from autotune_kernels.moe.config import SMALL_LAUNCH_US, MoeConfig, for_both, pairings, sequence
from autotune_kernels.moe.problem import MoeProblem
from autotune_kernels.moe.routing import load_ids
from autotune_kernels.moe.sorted import sorted_family
from autotune_kernels.sizes import cdiv, next_power_of_2, size_range_of


@triton.jit(do_not_specialize=["size"])
def direct_experts(
    a_ptr, b_ptr, scales_ptr, c_ptr, ids_ptr, size,
    N: tl.constexpr, K: tl.constexpr, LAYOUT_B: tl.constexpr, ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
    SLICES: tl.constexpr, STAGES: tl.constexpr,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, CHOICES: tl.constexpr, BY_PAIR: tl.constexpr,
):  # fmt: skip
    """There are programs for every expert or, if there are fewer pairs than experts, for every pair."""
    index, strip = tl.program_id(0) // tl.cdiv(N, BLOCK_N), tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    tokens, choices = tl.arange(0, BLOCK_M), tl.arange(0, CHOICES)[None, :]
    pairs = tokens[:, None] * TOP_K + choices
    await_inputs(PDL)
    ids = load_ids(ids_ptr, pairs, (choices < TOP_K) & (pairs < size), EXPERTS)
    expert = load_ids(ids_ptr, index, True, EXPERTS) if BY_PAIR else index
    rows = tl.min(tl.where((ids == expert) & (ids >= 0), pairs, size), 1)
    first = tl.min(rows)
    if first != index if BY_PAIR else first == size:  # An expert is left to the programs of the first pair to name it.
        return
    multiply_rows(
        a_ptr, b_ptr, scales_ptr, c_ptr, rows if ACTIVATION is None else tokens, rows, rows < size, expert,
        strip * BLOCK_N, N, K, LAYOUT_B, ACTIVATION, BLOCK_N, BLOCK_K, SLICES, STAGES,
    )  # fmt: skip


BLOCKS_M = (8, 16, 32)
"""With more tokens, most of a tile's rows are padding whose arithmetic the loads no longer hide."""
_SORTED = sorted_family(POINTER, fingerprint="")


def fits(problem: MoeProblem, config: MoeConfig, gpu: Gpu) -> bool:
    return config.block_m in BLOCKS_M and problem.tokens <= config.block_m and _SORTED.fits(problem, config, gpu)


def space(problem: MoeProblem, gpu: Gpu) -> list[MoeConfig]:
    """Only the lowest tile that holds the tokens is tried. Which that is depends on the experts' type."""
    tilings = list(pairings("direct", POINTER, problem, gpu)) if problem.tokens <= BLOCKS_M[-1] else []
    for block_m in BLOCKS_M:
        configs = dict.fromkeys(replace(config, block_m=block_m) for config in tilings)
        if fitting := [config for config in configs if fits(problem, config, gpu)]:
            return fitting
    return []


def call(problem: MoeProblem, config: MoeConfig, gpu: Gpu) -> CallSequence:
    by_pair = size_range_of(problem.tokens).high * problem.top_k < problem.experts  # It is the same across a bucket.
    routing = {"EXPERTS": problem.experts, "TOP_K": problem.top_k, "CHOICES": next_power_of_2(problem.top_k)}

    def matmul(stage: Stage, tiling: GemmConfig, gpu: Gpu) -> KernelCall:
        ids = Pointer(stage.slots.index("groups"), problem.id_dtype, aligned=False)
        return KernelCall(
            direct_experts,
            programs=(problem.pairs if by_pair else problem.experts) * cdiv(stage.problem.n, tiling.block_n),
            arguments=(*map(stage.pointer, ("a", "b", "scales", "c")), ids, problem.pairs),
            constants={**stage.constants(tiling, gpu), **loop_constants(stage, tiling), **routing, "BY_PAIR": by_pair},
            warps=tiling.warps,
            stages=tiling.stages,
            pdl=gpu.has_pdl,
        )

    add_up = Step(combine.call(problem, gpu, is_sorted=False), ("results", "ids", "weights", "out"))
    return sequence(
        problem, (), for_both(matmul, problem, config, gpu), add_up, {"groups": "ids", "sources": "ids"}, {}
    )


def cost(problem: MoeProblem, config: MoeConfig, gpu: Gpu) -> float:
    return _SORTED.cost(problem, config, gpu) - 2 * SMALL_LAUNCH_US


DIRECT = Family("direct", fits, space, call, fingerprint="1", cost=cost, features=_SORTED.features)
