"""Launching TMA kernels without encoding their tensor maps each time.

Triton's launcher turns each descriptor into a tensor map on every launch, in Python, which doubles the host time. A map
depends only on the address, and a model's addresses recur: weights stay put, and the allocator reuses activations'
blocks. So we keep the maps, and ask Triton for a launcher that takes them as they are.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.nvidia.driver import make_tensordesc_arg

from autotune_kernels.call import Address, Descriptor, Pointer

Encoder = Callable[[int], Sequence[Any]]
"""From a tensor's address to the launcher's arguments for it."""

# Later Tritons pass a third argument, which the NVIDIA backend ignores.
_UNUSED = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)


def premapped(
    compiled: Any, operands: Sequence[Pointer | Descriptor]
) -> tuple[Callable[..., None], Callable[[Sequence[torch.Tensor]], list[Any]]] | None:
    """A launcher that takes tensor maps, and the function from tensors to its arguments. None if there are no maps."""
    if not any(isinstance(operand, Descriptor) for operand in operands):
        return None
    layouts = iter(compiled.metadata.tensordesc_meta)
    types = list(compiled.src.signature.values())
    expanded: list[str] = []
    encoders: list[Encoder] = []
    for operand, declared in zip(operands, types, strict=False):
        if isinstance(operand, Descriptor):
            rank = len(operand.shape)
            expanded += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]
            encoders.append(functools.partial(_encode, _Template(operand, next(layouts))))
        else:
            expanded.append(declared)
            encoders.append(lambda address: (address,))
    source = SimpleNamespace(signature=dict(enumerate(expanded + types[len(operands) :])))
    launcher = triton.runtime.driver.active.launcher_cls(source, compiled.metadata._replace(tensordesc_meta=None))

    def arguments(tensors: Sequence[torch.Tensor]) -> list[Any]:
        flat: list[Any] = []
        for index, tensor in enumerate(tensors):
            flat += encoders[index](tensor.data_ptr())
        return flat

    return launcher, arguments


class _Template:
    """A tensor map less its address. Hashed by identity, which is quick."""

    def __init__(self, operand: Descriptor, layout: dict[str, Any]) -> None:
        self.fields, self.layout = vars(operand.placeholder()), layout


@functools.lru_cache(maxsize=8192)
def _encode(template: _Template, address: int) -> Sequence[Any]:
    descriptor = SimpleNamespace(**{**template.fields, "base": Address(None, address)})
    try:
        return tuple(make_tensordesc_arg(descriptor, template.layout, *_UNUSED))
    except RuntimeError:
        # The driver wants a context, and a new thread, such as autograd's, has none until its first runtime call.
        torch.cuda.set_device(torch.cuda.current_device())
        return tuple(make_tensordesc_arg(descriptor, template.layout, *_UNUSED))
