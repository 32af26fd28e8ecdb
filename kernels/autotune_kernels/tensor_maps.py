"""Tensor maps, which a TMA kernel takes in place of pointers.

Triton's launcher encodes each map on every launch, in Python, which doubles the host time. A map depends only on the
address, and a model's addresses recur: weights stay put, and the allocator reuses activations' blocks. So we keep them.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg

from autotune_kernels.arguments import Address, Descriptor

# Later Tritons pass a third argument, which the NVIDIA backend ignores.
_UNUSED = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)


def encoder(descriptor: Descriptor, layout: dict[str, Any]) -> Callable[[torch.Tensor], Any]:
    """From a tensor to its map. `layout` is what the compiler chose for it."""
    template = _Template(descriptor, layout)
    return lambda tensor: _encode(template, tensor.data_ptr())


class _Template:
    """A tensor map less its address. Hashed by identity, which is quick."""

    def __init__(self, descriptor: Descriptor, layout: dict[str, Any]) -> None:
        self.fields, self.layout = vars(descriptor.placeholder()), layout


@functools.lru_cache(maxsize=8192)
def _encode(template: _Template, address: int) -> Any:
    descriptor = SimpleNamespace(**{**template.fields, "base": Address(None, address)})
    try:
        return make_tensordesc_arg(descriptor, template.layout, *_UNUSED)[0]
    except RuntimeError:
        # The driver wants a context, and a new thread, such as autograd's, has none until its first runtime call.
        torch.cuda.set_device(torch.cuda.current_device())
        return make_tensordesc_arg(descriptor, template.layout, *_UNUSED)[0]
