"""Computing a binary's flat parameters from the values that a launch is given.

Triton's launcher does this on every launch, and encoding TMA's tensor maps in Python doubles the host time. The
parameters depend only on addresses, and a model's addresses recur, since weights stay in place and the allocator reuses
the blocks of activations. So they are cached here.
"""

import functools
import inspect
import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.nvidia.driver import make_tensordesc_arg

from autotune_kernels.launch.arguments import Address, Descriptor, Factor, Pointer, Scalar, leaves

# Later Tritons pass a third argument, which the NVIDIA backend ignores.
_UNUSED = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)


class Signature:
    """The types of a binary's flat parameters, and where their values come from.

    Tuples are unpacked, constants are left out, and each descriptor becomes a tensor map, a shape and strides.
    """

    def __init__(self, arguments: tuple[Any, ...], compiled: Any) -> None:
        self.types: list[str] = []
        self.kept: list[bool] = []
        """For each of the numbers of `KernelCall.flatten`, whether the binary takes it."""
        self.plain: list[tuple[int, int, Callable[[Any], Any]]] = []
        """For each address or number that is known only at launch: its position, its slot and its type."""
        self.tensor_maps: list[tuple[int, int, slice, _Template]] = []
        """For each tensor map: its position, its slot, the positions of its numbers, and its template."""
        layouts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
        for argument, declared in zip(leaves(arguments), leaves(tuple(compiled.src.signature.values())), strict=False):
            position = len(self.types)
            if isinstance(argument, Descriptor):
                rank, template = len(argument.shape), _Template(argument, next(layouts))
                self.types += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]
                self.tensor_maps.append((position, argument.slot, slice(position, len(self.types)), template))
            elif declared != "constexpr":
                self.types.append(declared)
                if isinstance(argument, Pointer | Factor | Scalar):
                    self.plain.append((position, argument.slot, float if isinstance(argument, Factor) else int))
            self.kept += [True] * (len(self.types) - position) or [False]


class Parameters:
    """The flat parameters of one call, except those that are known only at launch. It is hashed by identity."""

    __slots__ = "known", "signature"

    def __init__(self, signature: Signature, numbers: list[Any]) -> None:
        self.signature, self.known = signature, tuple(itertools.compress(numbers, signature.kept))


@functools.lru_cache(maxsize=8192)
def parameters_at(parameters: Parameters, *slots: float) -> tuple[Any, ...]:
    """Return the parameters of a launch. `slots` has each tensor's address, and each number as the kernel takes it."""
    signature, known = parameters.signature, parameters.known
    values = list(known)
    for position, slot, kind in signature.plain:
        values[position] = kind(slots[slot])
    for position, slot, sizes, template in signature.tensor_maps:
        values[position] = _tensor_map(template, known[sizes], slots[slot])
    return tuple(values)


class _Template:
    """A tensor map without its address, shape and strides. It is hashed by identity, which is quick."""

    def __init__(self, descriptor: Descriptor, layout: dict[str, Any]) -> None:
        self.rank, self.layout = len(descriptor.shape), layout
        self.descriptor = functools.partial(SimpleNamespace, **vars(descriptor.placeholder()))


@functools.lru_cache(maxsize=8192)
def _tensor_map(template: _Template, numbers: tuple[int, ...], address: int) -> Any:
    """Encode a tensor map. `numbers` is `Descriptor.rows`, the shape and the strides."""
    (rows, *sizes), rank, layout = numbers, template.rank, template.layout
    descriptor = template.descriptor(base=Address(None, address), shape=sizes[:rank], strides=sizes[rank:])
    if rows:
        layout = layout | {"block_size": [rows, layout["block_size"][-1]]}
    try:
        return make_tensordesc_arg(descriptor, layout, *_UNUSED)[0]
    except RuntimeError:
        # The driver wants a context, and a new thread, such as autograd's, has none until its first runtime call.
        torch.cuda.set_device(torch.cuda.current_device())
        return make_tensordesc_arg(descriptor, layout, *_UNUSED)[0]
