"""A sweep: tune the buckets of a workload that a database has no winner for."""

import asyncio
import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from threadpoolctl import threadpool_limits

from autotune.errors import UsageError
from autotune.search.study import ROUND
from autotune.search.surrogate import Surrogate
from autotune.tuning import schedule
from autotune.tuning.compilers import Compilers
from autotune.tuning.job import Job, Rig
from autotune.tuning.ledger import Ledger
from autotune.tuning.options import Options, Sampler
from autotune.tuning.targets import Target
from autotune.tuning.worker import Worker
from autotune.workloads.task import Task
from autotune_kernels.gpu import Gpu
from tuning_db import Store, Winner

EXHAUSTIVE_ROUND = 64
INTERPRETER_LIMIT_US = 2e6
"""For one run. A bucket takes some forty."""


class State(StrEnum):
    TUNED = "tuned"
    RETIMED = "re-timed from old finalists"
    KEPT = "already tuned"
    SKIPPED = "skipped"
    FAILED = "failed"
    UNREACHED = "out of time"


@dataclass(frozen=True)
class Result:
    task: Task
    state: State
    winner: Winner | None = None
    trials: int = 0
    note: str | None = None


def sweep(
    tasks: Sequence[Task],
    target: Target,
    store: Store,
    options: Options,
    progress: Callable[[float], object] = lambda _: None,
) -> list[Result]:
    """A result for each task, in their order. `progress` is told the share of the work that is done."""
    results: dict[Task, Result] = {}

    ledger = Ledger(store, target.gpu)
    begin = functools.partial(ledger.begin, _request(tasks, options), options.sampler, options.retune)
    if options.retune:  # What is settled depends on when this retune began.
        begin()
    for task in tasks:
        if note := obstacle(task, target.gpu):
            results[task] = Result(task, State.SKIPPED, note=note)
        elif winner := ledger.settled(task.op, task.problem):
            results[task] = Result(task, State.KEPT, winner)
    if pending := [task for task in tasks if task not in results]:
        if not options.retune:  # Only now, so that a sweep with nothing to do writes nothing.
            begin()
        with threadpool_limits(1):  # The other cores are the compilers'.
            results |= asyncio.run(_tune(pending, target, ledger, options, progress))
    if all(result.state is not State.UNREACHED for result in results.values()):
        ledger.finish()
    return [results[task] for task in tasks]


def obstacle(task: Task, gpu: Gpu) -> str | None:
    """Why the task cannot be tuned on this GPU, where that shows without trying."""
    if reason := task.op.uncovered(task.problem, gpu):
        return reason
    if task.problem.footprint > gpu.memory_bytes:
        return f"it needs about {task.problem.footprint / 2**30:.0f} GiB, and {gpu.name} has {gpu.memory_bytes >> 30}"
    return None


def refuse_slow_interpretation(tasks: Iterable[Task], gpu: Gpu) -> None:
    for task in tasks if gpu.interpreted else ():
        if not task.op.uncovered(task.problem, gpu) and task.op.least_cost(task.problem, gpu) > INTERPRETER_LIMIT_US:
            raise UsageError(
                f"{task.problem} would take the CPU interpreter minutes. Sweep it on a GPU, try a shape such as "
                "64x64x64, or see the plan with --gpu h100 --dry-run"
            )


async def _tune(
    tasks: Sequence[Task], target: Target, ledger: Ledger, options: Options, progress: Callable[[float], object]
) -> dict[Task, Result]:
    gpu, ops = target.gpu, {task.op.name: task.op for task in tasks}

    @functools.cache
    def surrogate(name: str) -> Surrogate:
        return Surrogate(ops[name], ledger.history(ops[name]) if options.sampler is Sampler.GUIDED else ())

    results: dict[Task, Result] = {}

    def finished(job: Job) -> None:
        results[job.task] = _result(job)
        progress(len(results) / len(tasks))

    worker, compilers = Worker(gpu, target.device, options.run_timeout), Compilers(gpu, options.compile_timeout)
    rig = Rig(options, compilers, worker, ledger, surrogate)
    width = 1 if gpu.interpreted else max(2, 2 * compilers.size // ROUND)
    try:
        if options.deadline is None:
            # The weightiest first, in case the sweep is stopped.
            ordered = sorted(tasks, key=lambda task: task.count * task.op.least_cost(task.problem, gpu), reverse=True)
            size = EXHAUSTIVE_ROUND if options.sampler is Sampler.EXHAUSTIVE and not gpu.interpreted else ROUND
            await schedule.in_turn((Job(task, rig) for task in ordered), width, size, finished)
        else:
            jobs = [Job(task, rig) for task in tasks]
            await schedule.within_budget(jobs, width, options.deadline, progress)
            results = {job.task: _result(job) for job in jobs}
    finally:
        worker.close()
        await compilers.close()
    return results


def _result(job: Job) -> Result:
    if job.winner:
        return Result(job.task, State.RETIMED if job.retimes else State.TUNED, job.winner, job.new_trials)
    if job.obstacle:
        return Result(job.task, State.SKIPPED, None, job.new_trials, job.obstacle)
    if job.remaining or job.undecided:
        return Result(job.task, State.UNREACHED, None, job.new_trials)
    reason = next(reversed(job.outcomes.values())).reason
    return Result(job.task, State.FAILED, None, job.new_trials, f"none of {len(job.outcomes)} configs worked: {reason}")


def _request(tasks: Iterable[Task], options: Options) -> str:
    """Equal for two runs of the same command."""
    buckets = sorted((task.op.name, task.problem.bucket) for task in tasks)
    return hashlib.sha256(repr((buckets, options.trials, options.retune)).encode()).hexdigest()[:16]
