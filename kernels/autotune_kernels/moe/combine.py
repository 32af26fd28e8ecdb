"""Adding up each token's results, weighted, in fp32 and in the order of its choices."""

import triton
import triton.language as tl

from autotune_kernels.gpu import Gpu
from autotune_kernels.grouped.stage import within
from autotune_kernels.intrinsics import await_inputs
from autotune_kernels.launch.arguments import Pointer
from autotune_kernels.launch.call import KernelCall
from autotune_kernels.moe.problem import MoeProblem
from autotune_kernels.moe.routing import load_ids
from autotune_kernels.sizes import cdiv, next_power_of_2

MAX_TOP_K = 32
WARP_COLUMNS = 256
"""The columns that a warp reads with one load. If its warps span a block, each thread has whole sums to itself."""


@triton.jit
def combine(
    results_ptr, index_ptr, weights_ptr, out_ptr,
    HIDDEN: tl.constexpr, EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SORTED: tl.constexpr,
    CHOICES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, block = tl.program_id(0) // tl.cdiv(HIDDEN, BLOCK), tl.program_id(0) % tl.cdiv(HIDDEN, BLOCK)
    choices, cols = tl.arange(0, CHOICES), block * BLOCK + tl.arange(0, BLOCK)
    pairs, has_col = token * TOP_K + choices, within(cols, HIDDEN, BLOCK)
    await_inputs(PDL)
    if SORTED:
        rows = tl.load(index_ptr + pairs, choices < TOP_K, -1)
    else:  # An expert that a token names twice has left its result in the row of the first of those pairs.
        ids = load_ids(index_ptr, pairs, choices < TOP_K, EXPERTS)
        rows = tl.min(tl.where(ids[:, None] == ids[None, :], pairs[None, :], pairs[:, None]), 1)
        rows = tl.where(ids >= 0, rows, -1)
    weights = tl.where(rows >= 0, tl.load(weights_ptr + pairs, choices < TOP_K).to(tl.float32), 0.0)
    result_ptrs = results_ptr + rows.to(tl.int64)[:, None] * HIDDEN + cols[None, :]
    results = tl.load(result_ptrs, (rows >= 0)[:, None] & has_col[None, :], 0.0)
    total = tl.sum(weights[:, None] * results.to(tl.float32), 0)
    tl.store(out_ptr + token.to(tl.int64) * HIDDEN + cols, total.to(out_ptr.dtype.element_ty), has_col)


def call(problem: MoeProblem, gpu: Gpu, *, is_sorted: bool) -> KernelCall:
    """The call takes the results, their positions (or the ids if they are not sorted), the weights and the output."""
    choices = next_power_of_2(problem.top_k)
    block = min(4 * WARP_COLUMNS, 8192 // choices, next_power_of_2(problem.hidden))
    index = Pointer(1, "int32" if is_sorted else problem.id_dtype, aligned=False)
    weights = Pointer(2, problem.routing_dtype, aligned=False)
    sizes = {"HIDDEN": problem.hidden, "EXPERTS": problem.experts, "TOP_K": problem.top_k}
    return KernelCall(
        combine,
        programs=problem.tokens * cdiv(problem.hidden, block),
        arguments=(Pointer(0, problem.dtype), index, weights, Pointer(3, problem.dtype)),
        constants={**sizes, "SORTED": is_sorted, "CHOICES": choices, "BLOCK": block, "PDL": gpu.has_pdl},
        warps=cdiv(block, WARP_COLUMNS),
        stages=1,
        pdl=gpu.has_pdl,
    )
