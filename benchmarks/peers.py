"""The other ways to get a tuned Triton GEMM, which `gemm.py` compares with. Each tunes at its first call."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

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


def installed() -> dict[str, Callable[[], Matmul]]:
    """Return a function that makes each peer's matmul. Helion and FlagGems are left out unless they are installed."""
    libraries = {make.__name__: make for make in (helion, flag_gems) if importlib.util.find_spec(make.__name__)}
    return {"inductor": inductor, "triton_autotune": lambda: triton_autotune, **libraries}
