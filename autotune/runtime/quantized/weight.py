"""`autotune.QuantizedWeight`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from autotune.base.settings import one_of
from autotune.runtime.quantized.formats import READERS, Fp8Tensors, Int4Tensors
from autotune.runtime.router import run_untuned
from autotune_kernels.block_scaled import reference
from autotune_kernels.int4 import packing


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A linear layer's quantised weight, which `dispatch.linear` takes in place of a tensor.

    Make one with `from_checkpoint`. Its fields are in the layout that the kernels read, which may change between
    releases, so keep the checkpoint and do not save them.
    """

    values: Tensor
    """In fp8, a contiguous e4m3 matrix [N, K], or a stack of experts [E, N, K]. For int4, see `int4/packing.py`."""
    scales: Tensor
    """In fp8, a contiguous fp32 factor for each 128 x 128 values: [ceil(N / 128), ceil(K / 128)], after any E."""
    order: Tensor | None = None
    """In int4 with activation order, the column of the input that each packed column is multiplied by."""
    unpacked_shape: tuple[int, int] | None = None
    """N and K, in int4."""

    @staticmethod
    def from_checkpoint(tensors: Mapping[str, Tensor], format: str) -> QuantizedWeight:
        """Read one layer's tensors, which have the names that the checkpoint gives them within the layer.

        `format` is 'gptq', 'gptq_v2', 'awq', 'compressed-tensors' or 'fp8'. A 'bias' among the tensors is left out.
        """
        return run_untuned(lambda: _pack(READERS[one_of(READERS, "format", format)](tensors)))

    @property
    def is_fp8(self) -> bool:
        return self.unpacked_shape is None

    @property
    def shape(self) -> torch.Size:
        return self.values.shape if self.unpacked_shape is None else torch.Size(self.unpacked_shape)

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.values, self.scales, self.order) if tensor is not None)

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        """Return the weight on another device."""
        device = torch.device(device)  # This refuses a dtype, to which the packed values must not be converted.
        order = None if self.order is None else self.order.to(device)
        return QuantizedWeight(self.values.to(device), self.scales.to(device), order, self.unpacked_shape)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return the weight as an ordinary tensor, [N, K]."""
        if self.unpacked_shape is not None:
            return packing.dequantize(self.values, self.scales, self.order, *self.unpacked_shape, dtype)
        if self.values.dim() == 2:
            return reference.dequantize(self.values, self.scales, dtype)
        return torch.vmap(reference.dequantize, (0, 0, None))(self.values, self.scales, dtype)

    def __repr__(self) -> str:
        return f"QuantizedWeight({'fp8' if self.is_fp8 else 'int4'}, shape={list(self.shape)}, device='{self.device}')"


def _pack(read: Int4Tensors | Fp8Tensors) -> QuantizedWeight:
    if isinstance(read, Fp8Tensors):
        return QuantizedWeight(*read).to(read.values.device)
    levels, scales, zeros, group, order = read
    n, k = levels.shape
    values = packing.pack_values(levels if order is None else levels[:, order.to(levels.device)])
    zeros = None if zeros is None else zeros.to(scales.device)
    return QuantizedWeight(values, packing.pack_scales(scales, zeros, k, group), order, (n, k)).to(values.device)
