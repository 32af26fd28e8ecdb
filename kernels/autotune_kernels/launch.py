"""Binding a kernel call to a device, so that a launch does no work that could have been done before.

`kernel[grid](...)` inspects every argument on every call, and takes longer than `torch.matmul` does. A bound launch
goes straight to the compiled kernel's launcher. The caller vouches that its tensors are the ones the call describes.
"""

import copy
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from autotune_kernels import scratch, tensor_maps
from autotune_kernels.arguments import Descriptor, Late, Pointer, leaves
from autotune_kernels.call import KernelCall
from autotune_kernels.devices import INTERPRETING
from autotune_kernels.interpreter import interpreted_launch

T = TypeVar("T")

Launch = Callable[..., None]
"""Takes a value for each slot, and queues the kernel on the current stream. Its device must be current."""


def bind(call: KernelCall, device: torch.device) -> Launch:
    if INTERPRETING:
        launch = interpreted_launch(call, device)
    else:
        with torch.cuda.device(device):
            launch = compiled_launch(call, device.index, torch._C._cuda_getCurrentRawStream)
    return _after_copies(launch, call, device) if call.copies else launch


def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """`torch.empty_strided` on the current device, as Inductor calls it: without parsing arguments or dispatching."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")  # type: ignore[no-any-return]


def on_device(function: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """Have `function` run with this device current."""
    if device.type != "cuda" or torch.cuda.device_count() == 1:
        return function
    index, current = device.index, torch._C._cuda_getDevice

    def guarded(*args: object) -> T:
        if current() == index:
            return function(*args)
        with torch.cuda.device(index):
            return function(*args)

    return guarded


def compiled_launch(call: KernelCall, device: int, current_stream: Callable[[int], int]) -> Launch:
    compiled = call.compile()
    types, fixed, late = _parameters(call, compiled)
    loaded = _load(compiled, tuple(types))
    run, function = loaded.run, loaded.function  # In this order: the first loads the binary.
    warps, _, shared = loaded.packed_metadata
    programs, metadata, size = call.programs // call.cluster, (warps, call.cluster, shared), call.scratch

    def launch(*values: Any) -> None:
        stream = current_stream(device)
        if size is not None:
            values += scratch.workspace_for(size, device, stream).tensors
        parameters = fixed.copy()
        for position, slot, encode in late:
            parameters[position] = encode(values[slot])
        run(
            programs, 1, 1, stream, function, metadata, None, None, None, *parameters
        )  # No metadata for hooks, or hooks.

    return launch


@functools.cache
def _load(compiled: Any, types: tuple[str, ...]) -> Any:
    """With a launcher that takes the binary's own parameters. Triton's would unpack and encode them on every call."""
    flat = copy.copy(compiled)
    flat.src = SimpleNamespace(signature=dict(enumerate(types)))
    flat.metadata = compiled.metadata._replace(tensordesc_meta=None)
    return flat


def _parameters(call: KernelCall, compiled: Any) -> tuple[list[str], list[Any], list[tuple[int, int, Any]]]:
    """The binary's parameters: their types, the values known now, and the position, slot and encoder of the others."""
    types: list[str] = []
    fixed: list[Any] = []
    late = []
    layouts = iter(getattr(compiled.metadata, "tensordesc_meta", None) or ())
    for argument, declared in zip(leaves(call.arguments), leaves(tuple(compiled.src.signature.values())), strict=False):
        if isinstance(argument, Descriptor):
            rank = len(argument.shape)
            late.append((len(fixed), argument.slot, tensor_maps.encoder(argument, next(layouts))))
            types += ["nvTmaDesc", *["i32"] * rank, *["i64"] * rank]
            fixed += [None, *argument.shape, *argument.strides]
        elif declared != "constexpr":
            if isinstance(argument, Late):
                late.append((len(fixed), argument.slot, torch.Tensor.data_ptr if type(argument) is Pointer else float))
            types.append(declared)
            fixed.append(argument)
    return types, fixed, late


def _after_copies(launch: Launch, call: KernelCall, device: torch.device) -> Launch:
    copies = [(each.slot, (each.elements,), bind(each.call, device)) for each in call.copies]
    empty = allocator(device)

    def launch_all(*given: Any) -> None:
        values = list(given)
        for slot, shape, fill in copies:
            values[slot] = empty(shape, (1,), given[slot].dtype)
            fill(given[slot], values[slot])
        launch(*values)

    return launch_all
