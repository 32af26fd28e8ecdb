"""Compiling for a GPU that need not be there. Nothing is timed, and nothing stored."""

import asyncio
from collections.abc import Callable, Sequence

from autotune.tuning.child import Outcome
from autotune.tuning.compilers import Compilers
from autotune.tuning.options import Options
from autotune.workloads.task import Task
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Config


def precompile(
    tasks: Sequence[Task], gpu: Gpu, options: Options, progress: Callable[[int], object]
) -> dict[Task, list[Outcome | None]]:
    """Compile the configs that the cost model likes best, as many as a sweep would try. Returns each one's failure."""

    async def run() -> dict[Task, list[Outcome | None]]:
        compilers = Compilers(gpu, options.compile_timeout)
        try:
            started = {
                task: [compilers.compile(task.op, task.problem, each) for each in _favourites(task, gpu, options)]
                for task in tasks
            }
            failures = {}
            for task, compiles in started.items():
                failures[task] = await asyncio.gather(*compiles)
                progress(len(failures))
            return failures
        finally:
            await compilers.close()

    return asyncio.run(run())


def _favourites(task: Task, gpu: Gpu, options: Options) -> list[Config]:
    configs = task.op.favourites(task.problem, gpu)
    return configs[: options.allowance(len(configs), gpu.interpreted, task.op.trials)]
