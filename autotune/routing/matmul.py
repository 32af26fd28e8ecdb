"""`dispatch.matmul`: the part that runs on every call, where each tenth of a microsecond shows."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from autotune.routing import outputs
from autotune.routing.matmul_plan import Plan, make_plan, needs_cast, torch_precision
from autotune.routing.policy import TORCH, Choice, Explanation
from autotune.routing.router import Router, calls, capturing, plans, remember, torch_shapes, with_router
from autotune.settings import checked
from autotune_kernels.devices import INTERPRETING

_DEVICE_TYPE = "cpu" if INTERPRETING else "cuda"
_PLAIN = frozenset((Tensor, torch.nn.Parameter))
_FLOAT32 = torch.float32
_NOT_PLAIN = Choice(TORCH, "our kernels take only plain, dense tensors")
_INTERCEPTED = Choice(TORCH, "a tracer or transform is active, or an operand's values are not in its memory")
_torch_matmul = torch.matmul


def matmul(a: Tensor, b: Tensor, *, out: Tensor | None = None, precision: str | None = None) -> Tensor:
    """`torch.matmul(a, b)`, by our tuned kernel where that is the faster.

    `precision`, 'ieee' or 'tf32', applies to fp32. Unset, it follows `configure`, and then torch's own setting.
    `out` may not overlap an input.
    """
    if is_dynamo_compiling():
        return _by_torch(a, b, out, precision or _configured_precision())
    try:
        shapes = (a.shape, b.shape) if type(a) in _PLAIN and type(b) in _PLAIN else None
    except RuntimeError:  # Nested.
        shapes = None
    if shapes in torch_shapes and out is None and precision is None:
        calls[TORCH] += 1
        return _torch_matmul(a, b)

    try:
        # All that a plan depends on. A kernel may assume its strides, and 16-byte alignment.
        key = shapes and (
            shapes, a.stride(), (dtype := a.dtype), a.device, a.data_ptr() & 15,
            b.stride(), b.dtype, b.device, b.data_ptr() & 15,
            precision, dtype is _FLOAT32 and torch_precision(), _is_any_autocast_enabled() and _autocast(out),
        )  # fmt: skip
    except RuntimeError:  # Sparse, or batched by vmap.
        key = None
    if key is None:
        calls[TORCH] += 1
        return _by_torch(a, b, out, precision or _configured_precision())
    plan: Plan = plans.get(key) or with_router(functools.partial(_first_call, key, a, b, out, precision))

    if out is not None and any(entangled := [outputs.interleaves(out, a), outputs.interleaves(out, b)]):
        a, b = (each.clone() if copy else each for each, copy in zip((a, b), entangled, strict=True))
        return matmul(a, b, out=out, precision=precision)
    multiply = plan.multiply
    if multiply is None or (plan.choice.graphs_only and not capturing(a.device)) or _is_intercepted(a, b):
        calls[TORCH] += 1
        if out is None and plan.precision is None:
            return _torch_matmul(a, b)
        return _by_torch(a, b, out, plan.precision)
    if plan.cast:
        return matmul(_cast(a, plan.cast), _cast(b, plan.cast))
    if out is not None:
        return _into(out, plan, a, b)
    calls[plan.choice.source] += 1
    if (a.requires_grad or b.requires_grad) and is_grad_enabled():
        return _Matmul.apply(a, b, multiply, precision)  # type: ignore[no-any-return, no-untyped-call]
    return multiply(a, b)


def explain(a: Tensor, b: Tensor, *, out: Tensor | None = None, precision: str | None = None) -> Explanation:
    if not all(type(x) in _PLAIN and x.layout == torch.strided and not x.is_nested for x in (a, b)):
        return _NOT_PLAIN.explanation()
    if _is_intercepted(a, b):
        return _INTERCEPTED.explanation()

    def explained(router: Router) -> Explanation:
        choice = make_plan(router, a, b, precision, _autocast(out), load=False).choice
        return router.explain(choice, a.device)

    return with_router(explained)


def _first_call(key: Hashable, a: Tensor, b: Tensor, out: Tensor | None, precision: str | None, router: Router) -> Plan:
    if key in plans:  # Another thread has just made it.
        return plans[key]  # type: ignore[no-any-return]
    if _is_intercepted(a, b):
        return Plan(_INTERCEPTED, precision or router.settings.precision)
    plan = make_plan(router, a, b, precision, _autocast(out))
    if not router.is_provisional(plan.choice, a.device):
        remember(key, plan, (a.shape, b.shape) if plan.by_shape else None)
    return plan


def _is_intercepted(a: Tensor, b: Tensor) -> bool:
    """Whether PyTorch has more to do than multiply, which a bare launch would silently leave out."""
    return bool(
        _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_tracing()
        or a.is_neg()
        or b.is_neg()
        or not (a.data_ptr() and b.data_ptr())  # Autograd's zero tensors have no memory.
    )


def _autocast(out: Tensor | None) -> torch.dtype | None:
    """Autocast leaves calls with an `out` alone."""
    return torch.get_autocast_dtype(_DEVICE_TYPE) if out is None and torch.is_autocast_enabled(_DEVICE_TYPE) else None


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not needs_cast(tensor, dtype):
        return tensor
    if tensor.is_cuda and tensor.is_leaf and tensor.requires_grad:
        # Autocast keeps one copy of each weight for its whole region. An einsum that does nothing returns that copy.
        tensor = torch.einsum("...->...", tensor)
    return tensor.to(dtype)


def _by_torch(a: Tensor, b: Tensor, out: Tensor | None, precision: str | None) -> Tensor:
    ieee = precision is not None and checked("precision", precision) == "ieee"
    if ieee and a.is_cuda and a.dtype == b.dtype == _FLOAT32 and not _autocast(out) and _may_be_tf32():
        # Torch's switch is global, and other threads rely on it. Going through fp64 needs no switch.
        result = _torch_matmul(a.double(), b.double()).float()
        return result if out is None else outputs.fitted(out, result.shape).copy_(result)
    return _torch_matmul(a, b) if out is None else _torch_matmul(a, b, out=out)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _may_be_tf32() -> bool:
    return torch_precision() == "tf32"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _configured_precision() -> str | None:
    return with_router(lambda router: router.settings.precision)


def _into(out: Tensor, plan: Plan, a: Tensor, b: Tensor) -> Tensor:
    if not outputs.is_plain(out, like=a) or (is_grad_enabled() and any(each.requires_grad for each in (a, b, out))):
        calls[TORCH] += 1
        return _by_torch(a, b, out, plan.precision)  # Which mostly means: raise as torch does.
    assert plan.multiply is not None
    calls[plan.choice.source] += 1
    outputs.fitted(out, plan.shape)
    if not outputs.is_direct(out):
        return out.copy_(plan.multiply(a, b))
    torch.autograd.graph.increment_version(out)
    return plan.multiply(a, b, out)


class _Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, multiply: Any, precision: str | None) -> Tensor:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.shapes, ctx.precision = (a.shape, b.shape), precision
        ctx.b_transposed = b.dim() == 2 and b.stride(0) == 1
        return multiply(a, b)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (a, b), (a_shape, b_shape) = ctx.saved_tensors, ctx.shapes
        product = functools.partial(matmul, precision=ctx.precision)
        # Vectors become matrices, as in the forward product.
        a_matrix, b_matrix = (a_shape if a_shape[1:] else (1, *a_shape)), (b_shape if b_shape[1:] else (*b_shape, 1))
        grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
        grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
        grad_a = grad_b = None
        if b is not None:
            grad_a = product(grad, b.reshape(b_matrix).mT).sum_to_size(a_matrix).reshape(a_shape)
        if a is not None:
            a = a.reshape(a_matrix)
            if len(b_matrix) == 2:  # A weight: one product over all tokens, in the weight's own layout.
                a, grad = a.reshape(-1, b_matrix[0]), grad.reshape(-1, b_matrix[1])
            grad_b = product(grad.mT, a).mT if ctx.b_transposed else product(a.mT, grad)
            grad_b = grad_b.sum_to_size(b_matrix).reshape(b_shape)
        return grad_a, grad_b, None, None
