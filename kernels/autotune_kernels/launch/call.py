"""A kernel launch described without tensors, so that it can be compiled anywhere and bound ahead of time."""

import contextlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from triton.backends.compiler import GPUTarget

from autotune_kernels.gpu import Gpu
from autotune_kernels.launch.arguments import Pointer, fill_slots, flatten_into
from autotune_kernels.launch.cache_key import settle_cache_key


@dataclass(frozen=True)
class Scratch:
    """The size of a workspace.

    It has fp32 values, and int32 counters that a kernel finds at zero and leaves at zero.
    """

    floats: int
    counters: int


SCRATCH = Pointer(-2, "fp32"), Pointer(-1, "int32")
"""The kernel arguments for a workspace. A launch appends these to the values that it is given."""


@dataclass(slots=True)
class KernelCall:
    """A kernel with its grid, arguments and options. It takes the arguments first, and then the constants."""

    kernel: Any
    programs: int
    arguments: tuple[Any, ...]
    """Each is an instance of a class in `launch.arguments`, an int, None, a constexpr, or a tuple of these."""
    constants: Mapping[str, Hashable]
    warps: int
    stages: int
    pdl: bool = False
    registers: int | None = None
    """The most registers that a thread may start with."""
    cluster: int = 1
    """How many neighbouring programs run on neighbouring SMs. This affects the launch, but not the binary."""
    scratch: Scratch | None = None
    own_shared: range = range(0)
    """The bytes of shared memory that the kernel lays out itself. What Triton allocates must end before them."""

    @property
    def kernel_calls(self) -> "tuple[KernelCall, ...]":
        return (self,)

    @property
    def variant(self) -> Hashable:
        """A key that is equal for calls that share their binaries, if the kernel specialises on no bare int."""
        return self.flatten()[0]

    def flatten(self) -> tuple[Hashable, list[Any]]:
        """Separate what Triton compiles in from what it passes to the binary.

        The first is a key. The second has an entry for each argument, with tuples unpacked, and a descriptor's shape
        and strides after its entry. Only the entries of numbers that are known before the launch mean anything, and a
        descriptor's entry is its `rows`.
        """
        constants = self.constants.values()
        numbers: list[Any] = []
        key = [self.kernel.fn, self.warps, self.stages, self.pdl, self.registers]
        key += *self.constants, *constants, *map(type, constants)  # To Python, 1, 1.0 and True are equal.
        flatten_into(key, numbers, self.arguments, in_tuple=False)
        return tuple(key), numbers

    @property
    def options(self) -> dict[str, Any]:
        return {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "launch_pdl": self.pdl,
            "maxnreg": self.registers,
            "enable_fp_fusion": True,  # Triton 3.9 turned the default off.
        }

    def compile(self) -> Any:
        """Compile for the current device, or fetch from Triton's cache."""
        arguments = fill_slots(self.arguments)
        for value in (self.kernel, *self.constants.values()):
            settle_cache_key(value)
        compiled = self.kernel.run(*arguments, **self.constants, **self.options, grid=(self.programs,), warmup=True)
        if self.own_shared and compiled.metadata.shared > self.own_shared.start:
            raise triton.OutOfResources(compiled.metadata.shared, self.own_shared.start, "shared memory")
        return compiled

    def compile_for(self, gpu: Gpu) -> Any:
        """Compile with no GPU, filling the cache entry that a launch will look for."""
        with compiling_for(gpu):
            return require_fit(self.compile(), gpu)


class Temporary(NamedTuple):
    """An uninitialised vector that lasts for one launch of a `CallSequence`."""

    elements: int
    dtype: str


class Step(NamedTuple):
    call: KernelCall
    slots: tuple[str, ...]
    """The name of the value or temporary that fills each of the call's slots."""


@dataclass(slots=True)
class CallSequence:
    """Kernels that run in turn, and pass their results on in temporaries. It is launched just as one kernel is."""

    slots: tuple[str, ...]
    """The names of the values that a launch is given, in order."""
    temporaries: Mapping[str, Temporary]
    steps: tuple[Step, ...]

    @property
    def kernel_calls(self) -> tuple[KernelCall, ...]:
        return tuple(step.call for step in self.steps)

    @property
    def variant(self) -> Hashable:
        return tuple(call.variant for call in self.kernel_calls)

    def compile_for(self, gpu: Gpu) -> Any:
        """Compile every kernel with no GPU, and return the last."""
        return [call.compile_for(gpu) for call in self.kernel_calls][-1]


AnyCall = KernelCall | CallSequence


@contextlib.contextmanager
def compiling_for(gpu: Gpu) -> Iterator[None]:
    """Have Triton compile for a GPU that need not be attached. No thread can launch anything meanwhile."""
    drivers = triton.runtime.driver
    before = drivers._active  # Reading `active` would look for a GPU.
    drivers.set_active(_StandInDriver(gpu.capability))
    try:
        yield
    finally:
        drivers.set_active(before)


def require_fit(compiled: Any, gpu: Gpu) -> Any:
    """Raise if a binary needs more shared memory than the GPU has. Triton only notices when it loads the binary."""
    if compiled.metadata.shared > gpu.shared_bytes:
        raise triton.OutOfResources(compiled.metadata.shared, gpu.shared_bytes, "shared memory")
    return compiled


@dataclass(frozen=True)
class _StandInDriver:
    capability: int

    def get_current_device(self) -> str:
        return f"sm{self.capability}"  # Triton keys its compiled kernels on this.

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)
