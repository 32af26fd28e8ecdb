"""Kernel arguments whose values are known only at launch. A `slot` is an index into the values that a launch gets.

Nothing changes an argument once it is made. The classes are not frozen because every new shape makes a dozen, and a
frozen one takes three times as long.
"""

import functools
import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune_kernels.dtypes import FP8, ITEMSIZE


@functools.cache
def triton_dtype(name: str) -> Any:
    return tl.dtype({FP8: "fp8e4nv", "bool": "int1"}.get(name, name))


@dataclass(slots=True, unsafe_hash=True)
class Address:
    """A stand-in for a tensor, with the two things that Triton reads from one."""

    dtype: Any
    address: int = 0

    def data_ptr(self) -> int:
        return self.address


@dataclass(slots=True, unsafe_hash=True)
class Pointer:
    """A tensor that the kernel takes by its address."""

    slot: int
    dtype: str
    aligned: bool = True

    def wrap(self, tensor: Any) -> Any:
        return tensor

    def placeholder(self) -> Address:
        return Address(triton_dtype(self.dtype), 0 if self.aligned else ITEMSIZE[self.dtype])


@dataclass(slots=True, unsafe_hash=True)
class Descriptor:
    """A tensor that the kernel takes as a TMA descriptor. It may not be inside a tuple."""

    slot: int
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    gluon: bool = False
    rows: int | None = None
    """The rows that TMA really copies, for a kernel that issues its own copies. They are not compiled in."""

    def wrap(self, tensor: Any) -> Any:
        fields = tensor, list(self.shape), list(self.strides), list(self.block)
        if self.gluon:
            return GluonDescriptor(*fields, NVMMASharedLayout.get_default_for(fields[-1], triton_dtype(self.dtype)))
        return TensorDescriptor(*fields)

    def placeholder(self) -> Any:
        return self.wrap(Address(triton_dtype(self.dtype)))


@dataclass(slots=True, unsafe_hash=True)
class Factor:
    """A Python number, which reaches the kernel as fp32."""

    slot: int

    def wrap(self, value: float) -> float:
        return float(value)

    def placeholder(self) -> float:
        return 1.0


@dataclass(slots=True, unsafe_hash=True)
class Scalar:
    """A Python number, which reaches the kernel unrounded: as an int64, or as an int64 that holds an fp64's bits."""

    slot: int
    floating: bool

    def wrap(self, value: float) -> int:
        return _INT64.unpack(_FP64.pack(value))[0] if self.floating else int(value)

    def placeholder(self) -> int:
        return _ORDINARY_INT64


@dataclass(slots=True, unsafe_hash=True)
class Count:
    """An int that is not compiled in. Inside a tuple, Triton would specialise a bare one on 1 and multiples of 16."""

    value: int
    wide: bool

    def placeholder(self) -> int:
        return _ORDINARY_INT64 if self.wide else 3


class Reused:
    """A tuple of arguments that many calls share, and that is therefore flattened only once."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        key, numbers = list[Any](), list[Any]()
        flatten_into(key, numbers, (arguments,))
        self.arguments, self.key, self.numbers = arguments, tuple(key), numbers


_INT64, _FP64, _ORDINARY_INT64 = struct.Struct("q"), struct.Struct("d"), 2**32 + 3
SlotArgument = Pointer | Descriptor | Factor | Scalar


def flatten_into(key: list[Any], numbers: list[Any], arguments: tuple[Any, ...], in_tuple: bool = True) -> None:
    """Append what Triton compiles in to `key`, and the rest to `numbers`, as `KernelCall.flatten` describes."""
    for argument in arguments:
        kind, number = type(argument), None
        if argument is None:
            key.append(None)
        elif kind is tl.constexpr:
            key += kind, type(argument.value), argument.value
        elif kind is int:
            number = argument
            key.append("i32" if -(2**31) <= argument < 2**31 else "i64" if argument < 2**63 else "u64")
            if in_tuple:  # Here Triton specialises on an int despite `do_not_specialize`.
                key += argument == 1, argument % 16 == 0
        elif kind is Count:
            number = argument.value
            key += kind, argument.wide
        elif kind is Pointer:
            key += kind, argument.slot, argument.dtype, argument.aligned
        elif kind is Descriptor:
            key += kind, argument.slot, argument.dtype, argument.block, argument.gluon
            numbers += argument.rows, *argument.shape, *argument.strides
            continue
        elif kind is Reused:
            key.append(argument.key)
            numbers += argument.numbers
            continue
        elif isinstance(argument, tuple):
            key += kind, len(argument)
            flatten_into(key, numbers, argument)
            continue
        else:
            number = argument
            key += kind, argument
        numbers.append(number)


def leaves(arguments: Any) -> Iterator[Any]:
    """Yield the arguments one by one, with any tuples among them flattened."""
    if isinstance(arguments, Reused):
        yield from leaves(arguments.arguments)
    elif isinstance(arguments, tuple):
        for argument in arguments:
            yield from leaves(argument)
    else:
        yield arguments


def counts(values: tuple[int, ...], wide: bool) -> tuple[Count, ...]:
    return tuple(map(Count, values, itertools.repeat(wide)))


def constexprs(constants: Any) -> Any:
    """Wrap a tuple of constants, so that a kernel can take it as one argument."""
    kind: Any = type(constants)
    return _constexprs(kind, *constants)


@functools.lru_cache(maxsize=4096, typed=True)
def _constexprs(kind: Any, *constants: Any) -> Any:
    return _map_leaves(tl.constexpr, getattr(kind, "_make", tuple)(constants))


def fill_slots(arguments: Any, values: tuple[Any, ...] | None = None) -> Any:
    """Return the arguments as Triton takes them, with `values` in their slots, or with placeholders if it is None."""

    def fill(argument: Any) -> Any:
        if isinstance(argument, Count):
            return argument.placeholder() if values is None else argument.value
        if not isinstance(argument, SlotArgument):
            return argument
        return argument.placeholder() if values is None else argument.wrap(values[argument.slot])

    return _map_leaves(fill, arguments)


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Reused):
        return _map_leaves(function, tree.arguments)
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", tuple)(_map_leaves(function, branch) for branch in tree)
    return function(tree)
