"""Importing the recorded kernels in a child process, to learn their present fingerprints and their configs."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from autotune.base.task import Task
from autotune.base.text import Note
from autotune.replay.inspecting import Inspection, import_kernels, inspect_launch
from autotune.replay.op import RecordedKernel, parts_of
from autotune.replay.problem import TUNE_IN_PROGRAM, RecordedProblem
from autotune.search.loop import first_to_try
from autotune.sweep.child import START_TIMEOUT, ChildError
from autotune.sweep.hosts import AnyChild
from autotune.sweep.targets import Target
from autotune.user_kernels.recorded.locating import may_import

MAX_LAUNCHES = 8
"""The author's configs are checked on at most this many of a bucket's launches. Widened ones are checked on all."""


def why_not_importable(task: Task, packages: Sequence[str]) -> str | None:
    """Return what the user must do before a recorded kernel's bucket can be swept, if anything."""
    op, problem = parts_of(task)
    if reason := problem.launches[0].entry.get("unreplayable"):
        return f"{reason}, so it cannot be replayed; {TUNE_IN_PROGRAM}"
    module = str(op.location).partition(":")[0]
    return None if may_import(module, packages) else f"add --import {module.partition('.')[0]}"


def packages_of(tasks: Sequence[Task]) -> list[str]:
    """Return the packages that a sweep of the tasks must be allowed to import."""
    locations = {task.op.location for task in tasks if isinstance(task.op, RecordedKernel)}
    return sorted({location.partition(":")[0].partition(".")[0] for location in locations if location})


def notes_on_unreplayable(tasks: Sequence[Task]) -> list[str]:
    packages, kernels = packages_of(tasks), (task for task in tasks if not task.op.built_in)
    reasons = {task.op.name: reason for task in kernels if (reason := why_not_importable(task, packages))}
    return [f"{name}: {reason}" for name, reason in reasons.items()]


@dataclass(frozen=True)
class KernelImporter:
    """Calling this prepares a workload for one target. The tasks of built-in ops stay as they are."""

    packages: tuple[str, ...]
    widens: bool
    note: Note

    def __call__(self, tasks: Sequence[Task], target: Target) -> list[Task]:
        return asyncio.run(self.prepare(tasks, target))

    def preloader(self, tasks: Sequence[Task]) -> Callable[[], object] | None:
        locations = {str(parts_of(task)[0].location) for task in tasks if not why_not_importable(task, self.packages)}
        return functools.partial(import_kernels, sorted(locations), self.packages) if locations else None

    async def prepare(self, tasks: Sequence[Task], target: Target) -> list[Task]:
        if all(task.op.built_in for task in tasks):
            return list(tasks)
        environment = {"TRITON_INTERPRET": str(int(target.gpu.interpreted))}
        with contextlib.closing(target.host.child(environment, int)) as child:
            inspector = _Inspector(child, target.device)
            prepared = [task if task.op.built_in else await self._prepare(task, inspector) for task in tasks]
        pairs = zip(tasks, prepared, strict=True)
        for name in dict.fromkeys(new.op.name for old, new in pairs if new.op.fingerprints != old.op.fingerprints):
            self.note(
                f"warning: {name} is not as it was recorded, and is taken as it is now. If the program itself changes "
                f"its configs, {TUNE_IN_PROGRAM}"
            )
        return _link_buckets(prepared) if self.widens else prepared

    async def _prepare(self, task: Task, inspector: "_Inspector") -> Task:
        op, problem = parts_of(task)
        op = replace(op, packages=self.packages, widens=self.widens)
        problem = problem if self.widens else replace(problem, launches=problem.launches[:MAX_LAUNCHES])
        found = why_not_importable(task, self.packages) or await inspector.inspect(op, problem)
        if isinstance(found, str):
            return Task(op, replace(problem, skip_reason=found), task.count)
        return Task(replace(op, fingerprint=found[0].fingerprint), _with_configs(problem, found), task.count)


class _Inspector:
    def __init__(self, child: AnyChild, index: int | None) -> None:
        self._child, self._index = child, index
        self._broken: dict[str | None, str] = {}
        """The locations whose import has ended the child, which is not tried twice."""

    async def inspect(self, op: RecordedKernel, problem: RecordedProblem) -> list[Inspection] | str:
        """Return an inspection of each of a bucket's launches, or why one failed."""
        found = list[Inspection]()
        if op.location in self._broken:
            return self._broken[op.location]
        for launch in problem.launches:
            widens = op.widens and not found  # Configs are searched only on the first launch.
            try:
                answer = await self._child.call(inspect_launch, op, launch, widens, self._index, timeout=START_TIMEOUT)
            except ChildError as error:
                answer = self._broken[op.location] = f"importing it failed: {error}"
            if isinstance(answer, str):
                return answer
            found.append(answer)
        return found


def _with_configs(problem: RecordedProblem, found: Sequence[Inspection]) -> RecordedProblem:
    pairs = zip(problem.launches, found, strict=True)
    launches = tuple(replace(launch, candidates=inspection.candidates) for launch, inspection in pairs)
    _, candidates, searches, widened = found[0]
    listed = first_to_try(candidates, search=searches)
    searched = *(config for config in candidates if searches and config not in listed), *widened
    reason = None
    if any(launch.indices is None for launch in launches):
        reason = "the values of its index tensors are missing; keep the recording's .indices.zip file beside it"
    return RecordedProblem(launches[:MAX_LAUNCHES], tuple(listed), searched, launches[MAX_LAUNCHES:], reason)


def _link_buckets(tasks: Sequence[Task]) -> list[Task]:
    """Tell each bucket of its kernel's other launches. A kernel is not widened unless all of them can be replayed."""
    buckets = defaultdict[tuple[str, str | None], list[RecordedProblem]](list)
    for op, problem in (parts_of(task) for task in tasks if not task.op.built_in):
        buckets[op.name, op.location].append(problem)

    def link(op: RecordedKernel, problem: RecordedProblem) -> RecordedProblem:
        others = [other for other in buckets[op.name, op.location] if other is not problem]
        if any(other.skip_reason for other in others):
            authors = set(problem.launches[0].candidates)
            return replace(problem, searched=tuple(config for config in problem.searched if config in authors))
        in_others = (launch for other in others for launch in (*other.launches, *other.elsewhere))
        return replace(problem, elsewhere=(*problem.elsewhere, *in_others))

    return [task if task.op.built_in else replace(task, problem=link(*parts_of(task))) for task in tasks]
