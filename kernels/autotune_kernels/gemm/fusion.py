"""Adding an epilogue's tensors to a product, in the order of its slots. `feed` is a tensor's place among the call's."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autotune_kernels.dtypes import VECTOR_BYTES
from autotune_kernels.gemm.operands import Product, merged_stride
from autotune_kernels.gemm.problem import Strides
from autotune_kernels.tensors import DTYPE_NAMES


def with_gate(product: Product, feed: int) -> Product:
    return _fused(product, (feed,), {"gated": True})


def with_scales(product: Product, scales: tuple[Tensor, Tensor], feeds: tuple[int, int], out: torch.dtype) -> Product:
    """Each scale is one value, or a column for A and a row for B."""
    strides = tuple(scale.stride(axis) if scale.numel() > 1 else 0 for axis, scale in enumerate(scales))
    kind = "row" if max(scale.numel() for scale in scales) > 1 else "tensor"
    # Whether PyTorch can do without us depends on more than the operands' shapes.
    return _fused(
        replace(product, stems=frozenset()), feeds, {"scales": kind, "out_dtype": DTYPE_NAMES[out]}, scales=strides
    )


def takes_bias(product: Product, bias: Tensor) -> bool:
    n = product.problem.n
    return DTYPE_NAMES.get(bias.dtype) == product.problem.out_dtype and bias.shape in ((n,), (1, n))


def with_bias(product: Product, bias: Tensor, feed: int) -> Product:
    if not bias.is_contiguous():
        return _fused(_copying(product, feed, bias.shape), (feed,), {"bias": True})
    return _fused(product, (feed,), {"bias": True}, aligned=_aligned(product, bias))


def with_activation(product: Product, activation: str | None) -> Product:
    return _fused(product, (), {"activation": activation})


def takes_residual(product: Product, residual: Tensor) -> bool:
    """Whether adding it leaves the result's dtype and shape as they are."""
    sizes = zip(reversed(residual.shape), reversed(product.shape), strict=False)
    fits = residual.dim() <= len(product.shape) and all(own in (1, size) for own, size in sizes)
    return fits and DTYPE_NAMES.get(residual.dtype) == product.problem.out_dtype


def with_residual(product: Product, residual: Tensor, feed: int, *, in_place: bool = False) -> Product:
    problem, sizes, steps = product.problem, product.shape, residual.expand(product.shape).stride()
    epilogue = {"residual": True, "in_place": in_place}
    first_row = 0 if problem.batch == 1 else len(sizes) - 2
    batch, row = (
        merged_stride(sizes[:first_row], steps[:first_row]),
        merged_stride(sizes[first_row:-1], steps[first_row:-1]),
    )
    if batch is None or row is None:
        return _fused(_copying(product, feed, sizes), (feed,), epilogue, residual=problem.strides_c)
    strides = Strides(batch, row, steps[-1])
    return _fused(product, (feed,), epilogue, residual=strides, aligned=_aligned(product, residual))


def with_weights(product: Product, alpha: int, beta: int) -> Product:
    return _fused(product, (alpha, beta), {}, weighted=True)


def _aligned(product: Product, tensor: Tensor) -> bool:
    return product.problem.particulars.aligned and tensor.data_ptr() % VECTOR_BYTES == 0


def _copying(product: Product, feed: int, shape: tuple[int, ...]) -> Product:
    return replace(product, copies={**product.copies, feed: shape})


def _fused(product: Product, feeds: tuple[int, ...], epilogue: dict[str, Any], **particulars: Any) -> Product:
    problem = product.problem
    given = replace(problem.particulars, **particulars)
    problem = replace(problem, epilogue=replace(problem.epilogue, **epilogue), given=given)
    return replace(product, problem=problem, feeds=product.feeds + feeds)
