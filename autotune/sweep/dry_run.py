"""The two kinds of sweep that measure nothing: one lists the work, and one only fills Triton's cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from autotune.base.errors import UsageError
from autotune.base.task import Task
from autotune.search.options import Options
from autotune.sweep.precompile import precompile
from autotune.sweep.skipping import skip_reason
from autotune.sweep.targets import Platform
from autotune.winners import layers
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnyOp, Config, Problem
from tuning_db import Store


class PlannedBucket(NamedTuple):
    task: Task
    configs: int
    trials: int
    remark: str
    """The reason why the bucket gets no trials, or nothing."""


class CompiledBucket(NamedTuple):
    task: Task
    compiled: int
    failures: list[str]
    skip_reason: str | None = None

    @property
    def failed(self) -> bool:
        return not (self.compiled or self.skip_reason)


def plan(tasks: Sequence[Task], platform: Platform, options: Options, stores: Sequence[Store]) -> list[PlannedBucket]:
    """Return what a sweep would do with each task."""
    gpu, buckets = platform.gpu, []
    for task in tasks:
        configs = len(task.op.space(task.problem, gpu))
        winner = None if options.retune else layers.look_up(stores, task, gpu, platform.triton).winner
        remark = "already tuned" if winner and task.op.is_settled_by(winner.problem) else skip_reason(task, gpu) or ""
        trials = 0 if remark else _count_trials(task, configs, gpu, options)
        buckets.append(PlannedBucket(task, configs, trials, remark))
    return buckets


def compile_only(
    tasks: Sequence[Task], gpu: Gpu, options: Options, progress: Callable[[int], object]
) -> list[CompiledBucket]:
    """Compile the configs that a sweep is likely to try. `progress` is told how many tasks are done."""
    if gpu.interpreted:
        raise UsageError("the interpreter compiles nothing; name a GPU, as in --gpu a100 --compile-only")
    skipped = {task: skip_reason(task, gpu) for task in tasks}
    groups = {task: () if skipped[task] else _likely_configs(task, gpu, options) for task in tasks}
    return [
        CompiledBucket(task, reasons.count(None), [reason for reason in reasons if reason], skipped[task])
        for task, reasons in precompile(groups, gpu, progress).items()
    ]


def _likely_configs(task: Task, gpu: Gpu, options: Options) -> Iterator[tuple[AnyOp, Problem, Config]]:
    """Yield the configs that the cost model ranks best, as many as a sweep would try."""
    configs = task.op.ranked_by_cost(task.problem, gpu)
    for config in configs[: _count_trials(task, len(configs), gpu, options)]:
        yield task.op, task.problem, config


def _count_trials(task: Task, configs: int, gpu: Gpu, options: Options) -> int:
    default, listed = task.op.default_trials(task.problem, gpu), task.op.listed(task.problem)
    return options.max_trials(configs, gpu.interpreted, default, len(listed))
