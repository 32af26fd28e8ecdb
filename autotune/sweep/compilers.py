"""Compiling on the CPU cores, into Triton's cache on disk, where the worker then finds the kernels."""

import asyncio
import os
from collections.abc import Callable, Hashable

from triton.runtime.cache import triton_key

from autotune.measure.trial_result import TrialResult, compile_failure
from autotune.sweep.child import START_TIMEOUT, ChildError, retry_if_inconclusive
from autotune.sweep.hosts import AnyChild, Host
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, Config, Problem

MAX_PER_GPU = 32
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}


class Compilers:
    """This pool holds one machine's compiler processes, which all of its GPUs share."""

    def __init__(self, host: Host, timeout: float, gpus: int = 1, *, imports_libraries: bool = False) -> None:
        """The children see no GPU, unless they import libraries, which often choose their configs by it."""
        environment = _ENVIRONMENT if imports_libraries else _ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""}
        self._timeout = timeout
        size = max(1, min(host.cores - gpus, MAX_PER_GPU * max(1, gpus)))  # One core drives each GPU.
        self.size_per_gpu = size // max(1, gpus)
        self._children = [host.child(environment, _set_up) for _ in range(size)]
        self._idle: asyncio.LifoQueue[AnyChild] = asyncio.LifoQueue()  # With LIFO, a small sweep starts few.
        for child in self._children:
            self._idle.put_nowait(child)
        self._tasks: dict[Hashable, asyncio.Task[TrialResult | None]] = {}

    def compile(self, op: AnyOp, problem: Problem, config: Config, gpu: Gpu) -> asyncio.Task[TrialResult | None]:
        """Start a compile, whose result is its failure or None. Buckets that need the same binary share one task."""
        binary = op.binary_key(problem, config, gpu), gpu
        if binary not in self._tasks:
            self._tasks[binary] = asyncio.create_task(self._compile(op, problem, config, gpu))
        return self._tasks[binary]

    async def preload(self, function: Callable[[], object]) -> None:
        child = await self._idle.get()
        try:
            await child.call(function, timeout=START_TIMEOUT)
        finally:
            self._idle.put_nowait(child)

    async def aclose(self) -> None:
        for child in self._children:
            child.kill()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for child in self._children:
            child.close()

    async def _compile(self, op: AnyOp, problem: Problem, config: Config, gpu: Gpu) -> TrialResult | None:
        if gpu.interpreted:
            return None
        child = await self._idle.get()
        try:
            return await retry_if_inconclusive(
                lambda: child.call(_compile, op, problem, config, gpu, timeout=self._timeout)
            )
        except ChildError as error:
            return error.result._replace(reason=f"while compiling: {error}")
        finally:
            self._idle.put_nowait(child)


def _set_up() -> None:
    os.nice(10)  # The worker must not wait for a core while it times.
    triton_key()  # This hashes all of Triton, which should not count against the first config's time limit.


def _compile(op: AnyOp, problem: Problem, config: Config, gpu: Gpu) -> TrialResult | None:
    try:
        op.compile(problem, config, gpu)
    except Exception as error:
        return compile_failure(error)
    return None
