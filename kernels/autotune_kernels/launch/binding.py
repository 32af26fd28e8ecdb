"""Binding a kernel call to a device, so that a launch does no work that could have been done before.

`kernel[grid](...)` inspects every argument on every call, and takes longer than `torch.matmul` does. A bound launch
goes straight to the compiled kernel's launcher. The caller must pass tensors that match the call's description.

Binding is on the path of every new shape, so whatever depends only on the binary is worked out once for each binary.
"""

from __future__ import annotations  # Otherwise each binding would evaluate the annotations of its closures.

import contextlib
import copy
import functools
import itertools
import operator
import os
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import torch
from triton import knobs

from autotune_kernels.devices import INTERPRETING
from autotune_kernels.launch import scratch
from autotune_kernels.launch.arguments import Factor, Scalar, SlotArgument, leaves
from autotune_kernels.launch.call import AnyCall, CallSequence, KernelCall
from autotune_kernels.launch.entry import Entry, entry_of
from autotune_kernels.launch.interpreter import interpreted_launch
from autotune_kernels.launch.parameters import Parameters, Signature, parameters_at
from autotune_kernels.tensors import TORCH_DTYPES

T = TypeVar("T")

Launch = Callable[..., None]
"""A launch takes a value for each slot, and queues the kernel on the current stream. Its device must be current."""

MAX_BINARIES = 4096


class _Binary(NamedTuple):
    signature: Signature
    entry: Entry
    read: Callable[[tuple[Any, ...]], Iterable[float]]


_binaries: dict[Hashable, _Binary] = {}
"""Threads share this without a lock. At worst two of them make equal entries."""


def bind(call: AnyCall, device: torch.device) -> Launch:
    if isinstance(call, CallSequence):
        return _bind_sequence(call, device)
    if INTERPRETING:
        return interpreted_launch(call, device)
    return on_device(compiled_launch, device)(call, device.index, torch._C._cuda_getCurrentRawStream)


@functools.cache
def allocator(device: torch.device) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Return Inductor's `empty_strided` for the current device, which skips argument parsing and dispatch."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")  # type: ignore[no-any-return]


def on_device(function: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """Wrap `function` so that it runs with this device current."""
    # Until CUDA is initialised, torch counts devices through NVML, which does not see MIG instances as CUDA does.
    if device.type != "cuda" or (torch.cuda.is_initialized() and torch.cuda.device_count() == 1):
        return function
    index, current = device.index, torch._C._cuda_getDevice

    def guarded(*args: object) -> T:
        if current() == index:
            return function(*args)
        with torch.cuda.device(index):
            return function(*args)

    return guarded


def compiled_launch(call: KernelCall, device: int, current_stream: Callable[[int], int]) -> Launch:
    variant, numbers = call.flatten()
    key = variant, device, call.cluster, call.own_shared, knobs.runtime.debug, knobs.compilation.instrumentation_mode
    signature, (run, fixed, packed), read = _binaries.get(key) or _load_binary(call, key)
    parameters, programs, size = Parameters(signature, numbers), call.programs // call.cluster, call.scratch

    def launch(*values: Any) -> None:
        stream = current_stream(device)
        if size is None:
            flat = parameters_at(parameters, *read(values))
        else:
            workspace = scratch.workspace_for(size, device, stream)
            flat = parameters_at(parameters, *read(values), *workspace.addresses)
        run(programs, 1, 1, stream, *fixed, *((flat,) if packed else flat))

    return launch


def _load_binary(call: KernelCall, key: Hashable) -> _Binary:
    with _usual_triton_cache():
        compiled = call.compile()
        signature = Signature(call.arguments, compiled)
        loaded = _load(compiled, tuple(signature.types), call.own_shared.stop)
        metadata = loaded.packed_metadata[0], call.cluster, loaded.metadata.shared
        binary = _Binary(signature, entry_of(loaded, metadata), _reader(call))
    if not _specialises_on_bare_int(call):  # The key would not tell such a kernel's binaries apart.
        if len(_binaries) >= MAX_BINARIES:
            _binaries.clear()
        _binaries[key] = binary
    return binary


@contextlib.contextmanager
def _usual_triton_cache() -> Iterator[None]:
    """Use the cache that the sweep filled. If the user has named none, Inductor redirects Triton to one of its own."""
    cache = Path(os.environ.get("TRITON_CACHE_DIR", ""))
    inductors = cache.name.isdigit() and cache.parent == Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""), "triton")
    redirection = os.environ.pop("TRITON_CACHE_DIR", None) if inductors else None
    try:
        yield
    finally:
        if redirection:
            os.environ["TRITON_CACHE_DIR"] = redirection


def _specialises_on_bare_int(call: KernelCall) -> bool:
    return any(
        type(argument) is int and (parameter.is_constexpr or not parameter.do_not_specialize)
        for argument, parameter in zip(call.arguments, call.kernel.params, strict=False)
    )


def _reader(call: KernelCall) -> Callable[[tuple[Any, ...]], Iterable[float]]:
    """Return a function that turns a launch's values into the addresses and numbers that `parameters_at` takes."""
    slotted = [argument for argument in leaves(call.arguments) if isinstance(argument, SlotArgument)]
    numbers = {argument.slot: argument.wrap for argument in slotted if isinstance(argument, Factor | Scalar)}
    if not numbers:
        return functools.partial(map, torch.Tensor.data_ptr)
    slots = range(1 + max(argument.slot for argument in slotted))
    return functools.partial(map, operator.call, [numbers.get(slot, torch.Tensor.data_ptr) for slot in slots])


@functools.cache
def _load(compiled: Any, types: tuple[str, ...], shared: int) -> Any:
    """Return a copy of a compiled kernel whose launcher takes the binary's flat parameters.

    Triton's launcher would unpack and encode them on every call. The copy is kept for good, as Triton keeps the
    original, since launches and CUDA graphs point into the module that it loads.
    """
    flat = copy.copy(compiled)
    flat.src = SimpleNamespace(signature=dict(enumerate(types)))
    flat.metadata = compiled.metadata._replace(tensordesc_meta=None, shared=max(shared, compiled.metadata.shared))
    return flat


def _bind_sequence(sequence: CallSequence, device: torch.device) -> Launch:
    empty, names = allocator(device), (*sequence.slots, *sequence.temporaries)
    temporaries = [((elements,), (1,), TORCH_DTYPES[dtype]) for elements, dtype in sequence.temporaries.values()]
    # Every kernel has an input and an output, so each getter returns a tuple.
    steps = [(bind(call, device), operator.itemgetter(*map(names.index, slots))) for call, slots in sequence.steps]

    def launch_all(*values: Any) -> None:
        values += tuple(itertools.starmap(empty, temporaries))
        for launch, pick in steps:
            launch(*pick(values))

    return launch_all
