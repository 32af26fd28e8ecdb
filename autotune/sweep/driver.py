"""A sweep: on each platform, tune the buckets of a workload that have no winner there."""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, Protocol

from threadpoolctl import threadpool_limits

from autotune.base.errors import UsageError
from autotune.base.task import Task
from autotune.search.history import TrialHistory
from autotune.search.libraries import import_libraries
from autotune.search.options import Options, Sampler
from autotune.search.surrogate import Surrogate
from autotune.sweep import schedule
from autotune.sweep.children import Children
from autotune.sweep.job import Job, WorkerContext
from autotune.sweep.skipping import skip_reason
from autotune.sweep.targets import Platform, Target, by_platform
from autotune.sweep.worker import Worker
from autotune.sweep.worker_pool import WorkerPool
from autotune_kernels.interfaces import AnyOp
from tuning_db import Store, Winner


class State(StrEnum):
    TUNED = "tuned"
    RETIMED = "re-timed from old finalists"
    KEPT = "already tuned"
    SKIPPED = "skipped"
    FAILED = "failed"
    UNREACHED = "out of time"


@dataclass(frozen=True)
class BucketResult:
    platform: Platform
    task: Task
    state: State
    winner: Winner | None = None
    trials: int = 0
    note: str | None = None


class Importer(Protocol):
    """This stands between a sweep and the kernels of libraries, which only child processes import."""

    def preloader(self, tasks: Sequence[Task]) -> Callable[[], object] | None:
        """Return a function with which a child imports what the tasks will need, if they need anything."""

    async def prepare(self, tasks: Sequence[Task], target: Target) -> Sequence[Task]:
        """Return the tasks as they are on the target's platform."""


class _Assignment(NamedTuple):
    tasks: list[Task]
    workers: list[Worker]
    history: TrialHistory


def sweep(
    tasks: Sequence[Task],
    targets: Sequence[Target],
    store: Store,
    options: Options,
    *,
    below: Sequence[Store] = (),
    importer: Importer | None = None,
    progress: Callable[[float], object] = lambda _: None,
    note: Callable[[str], object] = lambda _: None,
) -> list[BucketResult]:
    """Tune the tasks, and return a result for each task on each platform.

    `below` are further databases, which are only read. `progress` is told the share of the work that is done, and
    `note` is told of workers that are lost.
    """
    results: dict[tuple[Platform, Task], BucketResult] = {}
    assignments: dict[Platform, _Assignment] = {}
    workloads: dict[Platform, Sequence[Task]] = {}

    async def run() -> None:
        async with contextlib.aclosing(Children(targets, tasks, options)) as children:
            for platform, platform_targets in by_platform(targets).items():
                history = TrialHistory(store, *platform, below=below)
                workers = [children.worker(target) for target in platform_targets]
                workloads[platform] = workload = await _prepare(tasks, importer, children, workers[0], history)
                for known in _begin(workload, platform, history, options):
                    results[platform, known.task] = known
                pending = [task for task in workload if (platform, task) not in results]
                assignments[platform] = _Assignment(pending, workers, history)
            if busy := {platform: assignment for platform, assignment in assignments.items() if assignment.tasks}:
                import_libraries()  # The limit below reaches only the thread pools that are loaded.
                with threadpool_limits(1):  # The compilers need the other cores.
                    tuned = await _tune(busy, children, options, progress, note)
                results.update(((result.platform, result.task), result) for result in tuned)

    asyncio.run(run())
    for platform, assignment in assignments.items():
        if all(results[platform, task].state is not State.UNREACHED for task in workloads[platform]):
            assignment.history.finish()
    return [results[platform, task] for platform, workload in workloads.items() for task in workload]


async def _prepare(
    tasks: Sequence[Task], importer: Importer | None, children: Children, worker: Worker, history: TrialHistory
) -> Sequence[Task]:
    """A library takes seconds to import, so the children that will need it do that while the importer does."""
    if importer is None:
        return tasks
    untuned = [task for task in tasks if not (task.op.built_in or history.winner(task.op, task.problem))]
    if preloader := importer.preloader(untuned):
        children.preload(worker, preloader)
    return await importer.prepare(tasks, worker.target)


def _begin(tasks: Sequence[Task], platform: Platform, history: TrialHistory, options: Options) -> list[BucketResult]:
    """Record the start of the sweep, and return the results of the tasks that need no tuning."""
    begin = functools.partial(history.begin, _request_id(tasks, platform, options), options.sampler, options.retune)
    if options.retune:  # Which winners are kept depends on when this retune began.
        begin()
    results = []
    for task in tasks:
        winner = history.winner_to_keep(task.op, task.problem)
        if winner and task.op.is_settled_by(winner.problem):
            results.append(BucketResult(platform, task, State.KEPT, winner))
        elif reason := skip_reason(task, platform.gpu):
            results.append(BucketResult(platform, task, State.SKIPPED, note=reason))
    history.update_call_counts([(result.winner, result.task.count) for result in results if result.winner])
    if len(results) < len(tasks) and not options.retune:  # A sweep with nothing to do leaves no record.
        begin()
    return results


async def _tune(
    assignments: Mapping[Platform, _Assignment],
    children: Children,
    options: Options,
    progress: Callable[[float], object],
    note: Callable[[str], object],
) -> list[BucketResult]:
    pools: dict[Platform, WorkerPool] = {}
    started, total = time.monotonic(), sum(len(assignment.tasks) for assignment in assignments.values())

    def report_progress() -> None:
        if options.deadline is None:
            progress(sum(len(pool.finished) for pool in pools.values()) / total)
        else:
            progress((time.monotonic() - started) / (options.deadline - started))

    for platform, (tasks, workers, history) in assignments.items():
        surrogate_for = _surrogate_cache(history, options)
        contexts = [
            WorkerContext(options, children.compilers[worker.target.host], worker, history, surrogate_for)
            for worker in workers
        ]
        pools[platform] = WorkerPool(tasks, contexts, report_progress, note)
    await schedule.run_all([pool.run() for pool in pools.values()])
    for platform, pool in pools.items():
        if pool.failure:
            raise UsageError(
                f"{pool.failure}, and {platform.gpu.name} has no other worker. Finished trials are stored, and the "
                "same command resumes"
            )
    return [_result(platform, job) for platform, pool in pools.items() for job in pool.finished.values()]


def _surrogate_cache(history: TrialHistory, options: Options) -> Callable[[AnyOp], Surrogate]:
    return functools.cache(
        lambda op: Surrogate(op, history.observations(op) if options.sampler is Sampler.GUIDED else ())
    )


def _result(platform: Platform, job: Job) -> BucketResult:
    result = functools.partial(BucketResult, platform, job.task, trials=job.new_trials)
    if job.winner:
        return result(State.RETIMED if job.loop.seeds_only else State.TUNED, job.winner)
    if job.skip_reason:
        return result(State.FAILED if job.inconclusive_trials else State.SKIPPED, note=job.skip_reason)
    if job.remaining or job.needs_rebenchmark:
        return result(State.UNREACHED)
    failure = job.loop.failure()
    assert failure
    return result(State.FAILED, note=f"none of {len(job.loop.results)} configs worked: {failure.reason}")


def _request_id(tasks: Iterable[Task], platform: Platform, options: Options) -> str:
    """Return an identifier that is equal for two runs of the same command."""
    buckets = sorted((task.op.name, task.problem.bucket) for task in tasks)
    return hashlib.sha256(repr((buckets, platform.triton, options.trials, options.retune)).encode()).hexdigest()[:16]
