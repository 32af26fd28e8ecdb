"""A kernel launch described without tensors, so that it can be compiled anywhere and bound ahead of time."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.tools.tensor_descriptor import TensorDescriptor

from autotune_kernels.dtypes import ITEMSIZE
from autotune_kernels.gpu import Gpu


@dataclass(frozen=True)
class Address:
    """All that Triton reads of a tensor."""

    dtype: Any
    address: int = 0

    def data_ptr(self) -> int:
        return self.address


@dataclass(frozen=True)
class Pointer:
    """A tensor that the kernel takes by its address."""

    dtype: str
    aligned: bool = True

    def wrap(self, tensor: Any) -> Any:
        return tensor

    def placeholder(self) -> Address:
        return Address(tl.dtype(self.dtype), 0 if self.aligned else ITEMSIZE[self.dtype])


@dataclass(frozen=True)
class Descriptor:
    """A tensor that the kernel takes as a TMA descriptor."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]

    def wrap(self, tensor: Any) -> Any:
        return TensorDescriptor(tensor, list(self.shape), list(self.strides), list(self.block))

    def placeholder(self) -> Any:
        return self.wrap(Address(tl.dtype(self.dtype)))


@dataclass(frozen=True)
class Scratch:
    """Working memory: fp32 values, and int32 counters that the kernel finds at zero and must leave at zero."""

    floats: int
    counters: int


@dataclass(frozen=True)
class KernelCall:
    """The kernel's parameters are the operands, the two scratch pointers if any, the scalars, then the constants."""

    kernel: Any
    programs: int
    operands: tuple[Pointer | Descriptor, ...]
    scalars: tuple[int | None, ...]
    constants: Mapping[str, Hashable]
    warps: int
    stages: int
    pdl: bool = False
    scratch: Scratch | None = None

    @property
    def variant(self) -> Hashable:
        """Equal for calls that share a binary, given that the kernel does not specialise on its scalars."""
        operands = tuple((each.dtype, each.block) if isinstance(each, Descriptor) else each for each in self.operands)
        return self.kernel.fn, operands, tuple(self.constants.items()), self.warps, self.stages, self.pdl

    def compile(self) -> Any:
        """Compile for the current device, or fetch from Triton's cache."""
        tensors = [operand.placeholder() for operand in self.operands]
        if self.scratch:
            tensors += [Address(tl.float32), Address(tl.int32)]
        return self.kernel.run(
            *tensors,
            *self.scalars,
            **self.constants,
            grid=(self.programs,),
            warmup=True,
            num_warps=self.warps,
            num_stages=self.stages,
            launch_pdl=self.pdl,
            enable_fp_fusion=True,  # Triton 3.9 turned the default off.
        )

    def compile_for(self, gpu: Gpu) -> Any:
        """Compile with no GPU, filling the cache entry that a launch will look for.

        This replaces Triton's driver for good: the process can launch nothing afterwards.
        """
        triton.runtime.driver.set_active(_StandInDriver(gpu.capability))
        compiled = self.compile()
        if compiled.metadata.shared > gpu.shared_bytes:  # Triton itself only notices when it loads the kernel.
            raise triton.OutOfResources(compiled.metadata.shared, gpu.shared_bytes, "shared memory")
        return compiled


@dataclass(frozen=True)
class _StandInDriver:
    capability: int

    def get_current_device(self) -> str:
        return f"sm{self.capability}"  # Triton keeps compiled kernels apart by this.

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.capability, 32)
