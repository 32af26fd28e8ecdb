"""The child processes of one sweep. Each starts when it is first needed."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Sequence

from autotune.base.task import Task
from autotune.search.options import Options
from autotune.sweep.compilers import Compilers
from autotune.sweep.targets import Target, by_platform
from autotune.sweep.worker import Worker


class Children:
    def __init__(self, targets: Sequence[Target], tasks: Sequence[Task], options: Options) -> None:
        self._options, self._stack = options, contextlib.AsyncExitStack()
        self._preloads: list[asyncio.Task[None]] = []
        gpus = Counter(target.host for alike in by_platform(targets).values() for target in alike[: len(tasks)])
        imports_libraries = any(not task.op.built_in for task in tasks)
        self.compilers = {
            host: Compilers(host, options.compile_timeout, max(1, gpus[host]), imports_libraries=imports_libraries)
            for host in {target.host for target in targets}
        }
        for compilers in self.compilers.values():
            self._stack.push_async_callback(compilers.aclose)

    def worker(self, target: Target) -> Worker:
        return self._stack.enter_context(contextlib.closing(Worker(target, self._options.run_timeout)))

    def preload(self, worker: Worker, function: Callable[[], object]) -> None:
        """Have a worker and its share of the compilers start now, and call a function that makes later calls quicker.

        A failure is ignored, since the call that needs the child will meet it again and knows what to blame.
        """
        if worker.gpu.interpreted:  # Nothing is compiled, and the worker would only compete with the importer.
            return
        compilers = self.compilers[worker.target.host]
        pending = [worker.preload(function), *(compilers.preload(function) for _ in range(compilers.size_per_gpu))]
        self._preloads += map(asyncio.create_task, pending)

    async def aclose(self) -> None:
        for preload in self._preloads:
            preload.cancel()
        await asyncio.gather(*self._preloads, return_exceptions=True)
        await self._stack.aclose()
