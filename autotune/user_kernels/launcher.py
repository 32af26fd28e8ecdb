"""Launching a user's kernel with one config, through Triton."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.autotuner import Heuristics

from autotune.user_kernels.errors import NeedsTensorsError
from autotune.user_kernels.footprint import flatten, tensor_of
from autotune_kernels.devices import INTERPRETING
from autotune_kernels.launch.cache_key import settle_cache_key
from autotune_kernels.launch.interpreter import interpreting

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Launch(NamedTuple):
    """One launch of a user's kernel, as the caller wrote it."""

    grid: Any
    args: Arguments
    kwargs: Keywords
    arguments: Keywords
    """The arguments by name, with defaults filled in."""


def bind_arguments(parameters: Mapping[str, Parameter], args: Arguments, kwargs: Keywords) -> Keywords:
    """Name the arguments in the parameters' order, with defaults. Missing ones are left out, and so are options."""
    given = dict(zip(parameters, args, strict=False)) | kwargs
    bound = {name: given.get(name, parameter.default) for name, parameter in parameters.items()}
    return {name: value for name, value in bound.items() if value is not Parameter.empty}


def split_heuristics(kernel: Any) -> tuple[Any, dict[str, Callable[[Keywords], Any]]]:
    """Return the kernel beneath any `@triton.heuristics`, and their functions in the order in which they run."""
    heuristics: dict[str, Callable[[Keywords], Any]] = {}
    while type(kernel) is Heuristics:
        heuristics, kernel = heuristics | kernel.values, kernel.fn
    return kernel, heuristics


class Launcher:
    def __init__(self, kernel: Any, config: Any) -> None:
        self.kernel, self.config, self.knobs = kernel, config, config.all_kwargs()
        settle_cache_key(split_heuristics(kernel)[0])

    def name_arguments(self, grid: Any, args: Arguments, kwargs: Keywords) -> Keywords:
        """Return the dict of arguments that Triton passes to hooks."""
        return dict(zip(self.kernel.arg_names, args, strict=False), **kwargs, grid=grid, warmup=False, **self.knobs)

    def compile(self, grid: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self.config.pre_hook and any(map(_is_descriptor, flatten((*args, *kwargs.values())))):
            args, kwargs = self._set_blocks(grid, args, kwargs)
        return self.kernel.run(*args, grid=grid, warmup=True, **kwargs, **self.knobs)

    def loads(self, grid: Any, args: Arguments, kwargs: Keywords) -> bool:
        """Return whether the config compiles and loads for these arguments, without launching it."""
        try:
            compiled = self.compile(grid, args, kwargs)
            return compiled is None or bool(compiled.run)  # Reading `run` loads it. The interpreter returns None.
        except triton.TritonError:
            return False
        except NeedsTensorsError:  # Only a launch can tell.
            return True

    def __call__(self, grid: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self.config.pre_hook:
            self.config.pre_hook(self.name_arguments(grid, args, kwargs))
        return self.run_without_hook(grid, args, kwargs)

    def run_without_hook(self, grid: Any, args: Arguments, kwargs: Keywords) -> Any:
        with interpreting() if INTERPRETING else contextlib.nullcontext():
            return self.kernel.run(*args, grid=grid, warmup=False, **kwargs, **self.knobs)

    def _set_blocks(self, grid: Any, args: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
        """Return the arguments with copies of their TMA descriptors, whose blocks the config's hook has set.

        The hook may also write to a tensor, so it is shown only tensors that have no memory.
        """
        given = *args, *kwargs.values()
        try:
            with torch._C._DisableTorchDispatch():
                shown = _without_memory(given)
                self.config.pre_hook(self.name_arguments(grid, *_split(shown, kwargs)))
        except Exception as error:
            raise NeedsTensorsError from error
        return _split(_with_memory(shown, given), kwargs)


def _is_descriptor(value: Any) -> bool:
    return hasattr(value, "block_shape") and tensor_of(value) is not None


def _split(values: Arguments, kwargs: Keywords) -> tuple[Arguments, Keywords]:
    """Return the values as positional and keyword arguments. The last ones get the names of `kwargs`."""
    positional = len(values) - len(kwargs)
    return values[:positional], dict(zip(kwargs, values[positional:], strict=True))


def _without_memory(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_without_memory, value))
    if _is_descriptor(value):
        descriptor = copy.copy(value)
        descriptor.base, descriptor.block_shape = _without_memory(value.base), [*value.block_shape]
        return descriptor
    return torch.empty_like(value, device="meta") if isinstance(value, torch.Tensor) else value


def _with_memory(shown: Any, given: Any) -> Any:
    if type(given) is tuple:
        return tuple(map(_with_memory, shown, given))
    if _is_descriptor(given):
        shown.base = given.base
        return shown
    return given
