"""Copies of a launch's arguments, for trials to do what they like with."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotune.tunables.launcher import Arguments, Keywords


@dataclass(eq=False)
class Memory:
    """One storage, whole: a kernel may be given a view and reach beyond it."""

    name: str
    """Of the first argument that lies in it."""
    dtype: torch.dtype
    start: Tensor
    """The bytes that each run starts from. They are the caller's own, and only read."""
    now: Tensor

    def typed(self, data: Tensor) -> Tensor:
        return data[: len(data) // self.dtype.itemsize * self.dtype.itemsize].view(self.dtype)

    def changes(self) -> Tensor:
        """Which elements differ from the start, by their bits."""
        differs = self.now != self.start
        return differs[: len(differs) // self.dtype.itemsize * self.dtype.itemsize].view(-1, self.dtype.itemsize).any(1)


class Copies:
    """With the same strides, offsets and aliasing as the originals."""

    def __init__(self, names: list[str], args: Arguments, kwargs: Keywords) -> None:
        self.memories: dict[int, Memory] = {}
        self._originals: dict[tuple[torch.device, int], Memory] = {}
        self._dirty: set[Memory] = set()
        self.args = tuple(map(self._copied, names, args))
        self.kwargs = {name: self._copied(name, value) for name, value in kwargs.items()}

    def memory_of(self, tensor: Tensor) -> Memory:
        """For one of the copies."""
        return self.memories[tensor.untyped_storage().data_ptr()]

    def changed(self) -> list[Memory]:
        """Since the last `restore`, which from now on restores these too."""
        changed = [each for each in self.memories.values() if not torch.equal(each.now, each.start)]
        self._dirty.update(changed)
        return changed

    def restore(self) -> None:
        for each in self._dirty:
            each.now.copy_(each.start)

    def disturb(self, memories: list[Memory]) -> None:
        """Start from other floats. Each memory is scaled by a factor of its own, which keeps signs, order and zeros."""
        for index, each in enumerate(memories):
            if each.dtype.is_floating_point and each.dtype.itemsize > 1:
                each.start = each.start.clone()
                each.typed(each.start).mul_(0.8 ** (1 + index))
                self._dirty.add(each)
        self.restore()

    def _copied(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(type(value), "_make", tuple)(self._copied(name, each) for each in value)
        if isinstance(value, Tensor):
            storage = self._memory(name, value).now.untyped_storage()
            empty = torch.empty(0, dtype=value.dtype, device=value.device)
            return empty.set_(storage, value.storage_offset(), value.shape, value.stride())
        if isinstance(getattr(value, "base", None), Tensor):  # A TMA descriptor, or `triton.reinterpret`'s wrapper.
            value = copy.copy(value)
            value.base = self._copied(name, value.base)
        return value

    def _memory(self, name: str, tensor: Tensor) -> Memory:
        storage = tensor.untyped_storage()
        key = tensor.device, storage.data_ptr()
        if key not in self._originals:
            start = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            now = torch.empty_like(start, pin_memory=tensor.is_cpu and tensor.is_pinned()).copy_(start)
            self._originals[key] = self.memories[now.data_ptr()] = Memory(name, tensor.dtype, start, now)
        return self._originals[key]
