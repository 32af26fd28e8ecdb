"""Telling autograd of a launch. It sums each gradient to its input's shape, and converts its dtype, by itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotune.routing.streaming.operation import Call, Values


class Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, compute: Callable[[Values], Any], *values: Any) -> Any:
        result = compute(values)
        kept, ctx.pass_back = call.operation.derivative(call, result, ctx.needs_input_grad[2:])
        ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in kept))
        ctx.numbers = [None if isinstance(each, Tensor) else each for each in kept]
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        kept = (number if x is None else x for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True))
        return None, None, *ctx.pass_back(*grads, *kept)
