"""The gradients of alpha * (a @ b) + beta * addends. Their products are dispatched in turn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class Recorded(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, compute: Callable[[], Tensor], matmul: Callable[[Tensor, Tensor], Tensor], alpha: float, beta: float,
        a: Tensor, b: Tensor, *addends: Tensor | None,
    ) -> Tensor:  # fmt: skip
        needs_a, needs_b = ctx.needs_input_grad[4:6]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.matmul, ctx.alpha, ctx.beta = matmul, alpha, beta
        ctx.shapes = [None if each is None else each.shape for each in (a, b, *addends)]
        ctx.b_transposed = b.dim() == 2 and b.stride(0) == 1
        return compute()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        addends = (
            _times(grad.sum_to_size(shape), ctx.beta) if needed else None
            for shape, needed in zip(ctx.shapes[2:], ctx.needs_input_grad[6:], strict=True)
        )
        operands = (None if each is None else _times(each, ctx.alpha) for each in _operand_gradients(ctx, grad))
        return None, None, None, None, *operands, *addends


def _operand_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (a_shape, b_shape, *_) = ctx.saved_tensors, ctx.shapes
    # Vectors become matrices, as in the forward product.
    a_matrix, b_matrix = (a_shape if a_shape[1:] else (1, *a_shape)), (b_shape if b_shape[1:] else (*b_shape, 1))
    grad = grad.unsqueeze(-1) if len(b_shape) == 1 else grad
    grad = grad.unsqueeze(-2) if len(a_shape) == 1 else grad
    grad_a = grad_b = None
    if b is not None:
        grad_a = ctx.matmul(grad, b.reshape(b_matrix).mT).sum_to_size(a_matrix).reshape(a_shape)
    if a is not None:
        a = a.reshape(a_matrix)
        if len(b_matrix) == 2:  # A weight: one product over all tokens, in the weight's own layout.
            a, grad = a.reshape(-1, b_matrix[0]), grad.reshape(-1, b_matrix[1])
        grad_b = ctx.matmul(grad.mT, a).mT if ctx.b_transposed else ctx.matmul(a.mT, grad)
        grad_b = grad_b.sum_to_size(b_matrix).reshape(b_shape)
    return grad_a, grad_b


def _times(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor
