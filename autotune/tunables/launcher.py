"""Launching a user's kernel with one config, in less than half the host time that Triton takes.

Triton's own binder still says what the arguments specialise on, so that this picks the binary that Triton would. What
is saved is the layers of keyword arguments, the options, and the metadata for hooks that nobody has set.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
from triton.runtime.autotuner import Heuristics
from triton.runtime.jit import JITFunction

from autotune_kernels.devices import INTERPRETING
from autotune_kernels.interpreter import interpreting

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_runtime = triton.knobs.runtime


class Launcher:
    """For the device that is current when it is made, and whenever it is called."""

    def __init__(self, kernel: Any, config: Any, device: torch.device) -> None:
        self.config, self._kernel, self._knobs, self._device = config, kernel, config.all_kwargs(), device.index
        self._heuristics: list[tuple[str, Callable[[Keywords], Any]]] = []
        while type(kernel) is Heuristics:
            self._heuristics += kernel.values.items()
            kernel = kernel.fn
        self._jitted = kernel
        self._constants = {name: value for name, value in self._knobs.items() if name in kernel.arg_names}
        self._binder = kernel.device_caches[device.index][-1] if isinstance(kernel, JITFunction) else None
        self._binaries: dict[Hashable, tuple[Any, ...]] = {}

    def named(self, args: Arguments, kwargs: Keywords) -> Keywords:
        """As hooks and heuristics see the arguments."""
        return dict(zip(self._jitted.arg_names, args, strict=False), **kwargs, **self._knobs)

    def loads(self, args: Arguments, kwargs: Keywords) -> bool:
        try:
            compiled = self._kernel.run(*args, grid=None, warmup=True, **kwargs, **self._knobs)
            return compiled is None or bool(compiled.run)  # Reading that loads it. The interpreter compiles nothing.
        except triton.TritonError:
            return False

    def __call__(self, grid: Any, args: Arguments, kwargs: Keywords) -> Any:
        if self.config.pre_hook:
            self.config.pre_hook(self.named(args, kwargs))
        if self._binder is None or self._is_watched():
            with interpreting() if INTERPRETING else contextlib.nullcontext():
                return self._kernel.run(*args, grid=grid, warmup=False, **kwargs, **self._knobs)
        if self._heuristics:
            known, kwargs = self.named(args, kwargs), dict(kwargs)
            for name, heuristic in self._heuristics:
                known[name] = kwargs[name] = heuristic(known)

        bound, specialisation, options = self._binder(*args, **kwargs, **self._constants)
        key = (*specialisation, str(options) if options else None)
        if not (binary := self._binaries.get(key)):
            compiled = self._jitted.run(*args, grid=grid, warmup=False, **kwargs, **self._knobs)
            if compiled is not None:
                stream = triton.runtime.driver.active.get_current_stream
                self._binaries[key] = compiled, compiled.run, compiled.function, compiled.packed_metadata, stream
            return compiled
        compiled, run, function, metadata, stream = binary
        sizes = (*(grid(bound) if callable(grid) else grid), 1, 1)
        run(*sizes[:3], stream(self._device), function, metadata, None, None, None, *bound.values())
        return compiled

    def _is_watched(self) -> bool:
        """Whether Triton has more to do than launch: call a profiler's hooks, or raise that a global has changed."""
        for (name, _), (value, scope) in self._jitted.used_global_vals.items():
            if scope.get(name) is not value:
                return True
        on_enter, on_exit = _runtime.launch_enter_hook, _runtime.launch_exit_hook
        return bool(
            self._jitted.pre_run_hooks or getattr(on_enter, "calls", on_enter) or getattr(on_exit, "calls", on_exit)
        )
