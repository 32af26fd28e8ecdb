"""Binding a kernel call to a device, so that a launch does no work that could have been done before.

`kernel[grid](...)` inspects every argument on every call, and takes longer than `torch.matmul` does. A bound launch
goes straight to the compiled kernel's launcher. The caller vouches that its tensors are the ones the call describes.
"""

from collections.abc import Callable
from typing import TypeVar

import torch

from autotune_kernels import scratch, tensor_maps
from autotune_kernels.call import KernelCall
from autotune_kernels.devices import INTERPRETING
from autotune_kernels.interpreter import interpreted_launch

T = TypeVar("T")

Launch = Callable[..., None]
"""Takes one tensor for each operand, and queues the kernel on the current stream. Its device must be current."""


def bind(call: KernelCall, device: torch.device) -> Launch:
    if INTERPRETING:
        return interpreted_launch(call, device)
    with torch.cuda.device(device):
        return compiled_launch(call, device.index, torch._C._cuda_getCurrentRawStream)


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
    run = compiled.run  # Loads the binary, and so sets `function`.
    run, addresses = tensor_maps.premapped(compiled, call.operands) or (run, None)
    programs, size, data_ptr = call.programs, call.scratch, torch.Tensor.data_ptr
    # No launch metadata and no hooks. Constants keep their places in the signature, though nothing reads them.
    header = compiled.function, compiled.packed_metadata, None, None, None
    trailer = *call.scalars, *call.constants.values()

    def launch(*tensors: torch.Tensor, _loaded: object = compiled) -> None:
        stream = current_stream(device)
        operands = addresses(tensors) if addresses else map(data_ptr, tensors)
        if size is None:
            run(programs, 1, 1, stream, *header, *operands, *trailer)
        else:
            workspace = scratch.workspace_for(size, device, stream)
            run(programs, 1, 1, stream, *header, *operands, *workspace.addresses, *trailer)

    return launch
