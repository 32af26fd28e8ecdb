"""`on_miss="tune"`: a sweep of one bucket, in a process of its own.

The caller's tensors, generator, threads and event loop are thus out of its reach, and Optuna out of the caller's.
"""

import contextlib
from pathlib import Path

from autotune.tuning.process import Process, ProcessError
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, Problem


def tune_now(op: AnyOp, problem: Problem, gpu: Gpu, index: int | None, database: Path) -> str | None:
    """Returns what went wrong, if no winner was stored."""
    try:
        with contextlib.closing(Process({})) as process:
            process.send(_sweep, op, op.problem(problem.fields), gpu, index, database)
            failure: str | None = process.receive()
            return failure
    except (OSError, ProcessError) as error:
        return str(error)


def _sweep(op: AnyOp, problem: Problem, gpu: Gpu, index: int | None, database: Path) -> str | None:
    from autotune.tuning.obstacles import refuse_slow_interpretation
    from autotune.tuning.options import Options
    from autotune.tuning.sweep import sweep
    from autotune.tuning.targets import Target
    from autotune.workloads.task import Task
    from tuning_db import Store

    tasks = [Task(op, problem)]
    refuse_slow_interpretation(tasks, gpu)
    with Store(database, writable=True) as store:
        [result] = sweep(tasks, [Target(gpu, index)], store, Options())
    return result.note
