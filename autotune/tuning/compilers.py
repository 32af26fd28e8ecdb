"""Compiling on the CPU cores, into Triton's cache on disk, where the worker then finds the kernels."""

import asyncio
import os
from collections.abc import Hashable

from triton.runtime.cache import triton_key

from autotune.tuning.child import Child, ChildError, Outcome
from autotune.tuning.process import describe
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, Config, Problem
from tuning_db import Status

MAX_PROCESSES = 32
_ENVIRONMENT = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


class Compilers:
    def __init__(self, gpu: Gpu, timeout: float) -> None:
        self._gpu, self._timeout = gpu, timeout
        self.size = max(1, min(len(os.sched_getaffinity(0)) - 1, MAX_PROCESSES))  # One core drives the GPU.
        self._children = [Child(_ENVIRONMENT, _set_up) for _ in range(self.size)]
        self._idle: asyncio.LifoQueue[Child] = asyncio.LifoQueue()  # So a small sweep starts few processes.
        for child in self._children:
            self._idle.put_nowait(child)
        self._tasks: dict[Hashable, asyncio.Task[Outcome | None]] = {}

    def compile(self, op: AnyOp, problem: Problem, config: Config) -> asyncio.Task[Outcome | None]:
        """The failure, if any. Buckets that need the same binary share one task."""
        variant = op.call(problem, config, self._gpu).variant
        if variant not in self._tasks:
            self._tasks[variant] = asyncio.create_task(self._compile(op, problem, config))
        return self._tasks[variant]

    async def close(self) -> None:
        for child in self._children:
            child.kill()
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)
        for child in self._children:
            child.close()

    async def _compile(self, op: AnyOp, problem: Problem, config: Config) -> Outcome | None:
        if self._gpu.interpreted:
            return None
        child = await self._idle.get()
        try:
            return await child.call(_compile, op, problem, config, self._gpu, timeout=self._timeout)
        except ChildError as error:
            return error.outcome._replace(reason=f"while compiling: {error}")
        finally:
            self._idle.put_nowait(child)


def _set_up() -> None:
    os.nice(10)  # The worker must not wait for a core while it times.
    triton_key()  # Hashes all of Triton, which should not count against the first config's time limit.


def _compile(op: AnyOp, problem: Problem, config: Config, gpu: Gpu) -> Outcome | None:
    try:
        op.call(problem, config, gpu).compile_for(gpu)
    except Exception as error:
        return Outcome(Status.COMPILE_ERROR, reason=describe(error))
    return None
