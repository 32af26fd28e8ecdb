"""Compare our kernels with the other ways to get a tuned Triton matmul, and print CSV and then a summary.

A speedup is over PyTorch, in device time. A peer tunes at its first call for a shape, and `tuning_s` is that call's
wall time, so start from empty caches. Helion and FlagGems are left out unless they are installed.
"""

import argparse
import csv
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from autotune import dispatch
from autotune.measure.timing import wall_us
from autotune_kernels.gemm.problem import Epilogue, GemmProblem
from common import GemmBench, read_workload, start, summarize

Matmul = Callable[[Tensor, Tensor], Tensor]

# Each is a tile, stages and warps. The list is like that of Triton's matmul tutorial, plus small tiles for decoding.
_CONFIGS = [
    *((128, 256, 64, 3, 8), (256, 128, 64, 3, 8), (128, 128, 64, 4, 4), (128, 128, 32, 4, 4), (64, 256, 32, 4, 4)),
    *((128, 64, 64, 4, 4), (64, 128, 64, 4, 4), (128, 32, 32, 4, 4), (64, 32, 32, 5, 2), (32, 64, 32, 5, 2)),
    *((64, 64, 128, 4, 4), (16, 64, 128, 4, 4), (16, 32, 256, 3, 2)),
]


@triton.autotune(
    [
        triton.Config({"BM": m, "BN": n, "BK": k}, num_stages=stages, num_warps=warps)
        for m, n, k, stages, warps in _CONFIGS
    ],
    key=["M", "N", "K"],
)
@triton.jit(do_not_specialize=["M"])
def _tiled(
    a_ptr, b_ptr, c_ptr, M, N, K, stride_am, stride_ak, stride_bk, stride_bn,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    row, col = tl.swizzle2d(
        tl.program_id(0) // tl.cdiv(N, BN), tl.program_id(0) % tl.cdiv(N, BN), tl.cdiv(M, BM), tl.cdiv(N, BN), 8
    )
    rows, cols, depth = row * BM + tl.arange(0, BM)[:, None], col * BN + tl.arange(0, BN)[None, :], tl.arange(0, BK)
    a_ptrs = a_ptr + rows * stride_am + depth[None, :] * stride_ak
    b_ptrs = b_ptr + depth[:, None] * stride_bk + cols * stride_bn
    acc = tl.zeros((BM, BN), tl.float32)
    for k0 in range(0, K, BK):
        a = tl.load(a_ptrs + k0 * stride_ak, (rows < M) & (depth[None, :] < K - k0), 0.0)
        b = tl.load(b_ptrs + k0 * stride_bk, (cols < N) & (depth[:, None] < K - k0), 0.0)
        acc = tl.dot(a, b, acc)
    tl.store(c_ptr + rows * N + cols, acc.to(c_ptr.dtype.element_ty), (rows < M) & (cols < N))


def triton_autotune(a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    _tiled[lambda tile: (triton.cdiv(m, tile["BM"]) * triton.cdiv(n, tile["BN"]),)](
        a, b, c, m, n, k, *a.stride(), *b.stride()
    )
    return c


def inductor() -> Matmul:
    """Return a max-autotuned matmul for one shape. It may use only Triton templates, and so nothing calls cuBLAS."""
    torch.compiler.reset()
    options: dict[str, Any] = {
        "max_autotune_gemm": True,
        "max_autotune_gemm_backends": "TRITON",
        "triton.num_decompose_k_splits": 0,
    }
    return torch.compile(lambda a, b: a @ b, options=options, dynamic=False, fullgraph=True)


def helion() -> Matmul:
    """Return a Helion matmul for one shape. Its own variable HELION_AUTOTUNE_EFFORT sets how long it searches."""
    import helion

    from helion_matmul import matmul

    return helion.kernel(matmul, static_shapes=True, force_autotune=True)  # type: ignore[no-any-return]


def flag_gems() -> Matmul:
    import flag_gems

    return flag_gems.mm  # type: ignore[no-any-return]


PEERS: dict[str, Callable[[], Matmul]] = {
    "inductor": inductor,
    "triton_autotune": lambda: triton_autotune,
    **{make.__name__: make for make in (helion, flag_gems) if importlib.util.find_spec(make.__name__)},
}


def measure(problem: GemmProblem, peer: Matmul) -> tuple[float, float, float]:
    """Return our kernel's speedup, the peer's, and the seconds for which the peer tuned."""
    bench = GemmBench(problem)
    tuning_s = wall_us(peer, bench.inputs) / 1e6
    bench.check(bench.dispatched, every_element=True)
    bench.check(peer, every_element=False)
    torch_us, our_us, peer_us = bench.time_interleaved([bench.baseline, bench.dispatched, peer])
    return torch_us / our_us, torch_us / peer_us, tuning_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path, help="a CSV workload, of which the plain matmuls are timed")
    parser.add_argument("--db", type=Path)
    parser.add_argument("--peer", action="append", choices=PEERS, help="time only these")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="time only every Nth row")
    args = parser.parse_args()
    print(start(), file=sys.stderr)
    dispatch.configure(db=args.db, use="kernels")
    matmuls = [task.problem for _, task in read_workload(args.workload) if isinstance(task.problem, GemmProblem)]
    problems = [problem for problem in matmuls if problem.batch == 1 and problem.epilogue == Epilogue()]

    table, speedups = csv.writer(sys.stdout, lineterminator="\n"), defaultdict(list)
    table.writerow(["problem", "peer", "ours", "theirs", "tuning_s"])
    for problem in problems[:: args.every]:
        for name in args.peer or PEERS:
            ours, theirs, tuning_s = measure(problem, PEERS[name]())
            table.writerow([problem, name, f"{ours:.3f}", f"{theirs:.3f}", f"{tuning_s:.1f}"])
            speedups[name].append(theirs)
            speedups["ours"].append(ours)
    for name, values in speedups.items():
        print(f"{name}: {summarize(values)}", file=sys.stderr)


if __name__ == "__main__":
    main()
