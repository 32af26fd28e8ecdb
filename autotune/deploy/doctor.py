"""`autotune doctor`: describing the machine and its databases, with a remedy for each problem."""

import importlib.metadata
import os
import platform
import shutil
import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from autotune.base.settings import Settings
from autotune.base.text import pluralize
from autotune.sweep.skipping import skip_reason
from autotune.sweep.targets import attached_targets, by_platform, other_processes, why_no_gpu
from autotune.winners import layers, published
from autotune.winners.validity import TRITON, unusable_reason
from autotune.workloads.request import gather_tasks
from autotune_kernels.gpu import Gpu
from tuning_db import (
    DatabaseError,
    Export,
    MissingDatabaseError,
    Store,
    Winner,
    is_export,
    open_any,
    require_locks,
    require_recent_sqlite,
)

LOCK_TIMEOUT = 5
"""Seconds to wait for a writer before a database is reported as locked."""


class Finding(NamedTuple):
    topic: str
    fact: str
    remedy: str | None = None
    """What to do, if the fact is a problem."""


def diagnose(settings: Settings) -> Iterator[Finding]:
    """Yield every finding. If a database cannot be used, raise its `DatabaseError` after the last one."""
    yield from _diagnose_machine(settings)
    readable, errors = [], []
    for index, path in enumerate(settings.db):
        try:
            yield diagnose_database(path)
            readable.append(path)
        except MissingDatabaseError:
            yield Finding("database", f"{path} does not exist", "run `autotune sweep`, or `autotune merge` an export")
        except DatabaseError as error:
            yield Finding("database", error.cause, error.remedy)
            errors.append(error)
            continue
        if index == 0:
            yield from _diagnose_writes(path)
    if errors:
        raise errors[0]
    yield from map(diagnose_database, shipped := published.layers_below(settings.db))
    with layers.open_layers(readable) as stores, layers.open_layers(shipped) as below:
        yield from _diagnose_coverage(layers.gpus_in(stores), [*stores, *below])


def diagnose_database(path: Path) -> Finding:
    """Read every row of a database or an export, and summarize it."""
    with open_any(path, timeout=LOCK_TIMEOUT) as store:
        winners, trials = layers.winners_in([store]), sum(1 for _ in store.trials())
        digest = Export(winners, store.ceilings()).digest
    return Finding("database", f"{path}: {pluralize(len(winners), 'winner')}, {pluralize(trials, 'trial')}, {digest}")


def _diagnose_machine(settings: Settings) -> Iterator[Finding]:
    versions = {
        "autotune": importlib.metadata.version("triton-autotune"),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "Triton": triton.__version__,
        "CUDA": torch.version.cuda,
        "SQLite": sqlite3.sqlite_version,
    }
    yield Finding("versions", ", ".join(f"{name} {version}" for name, version in versions.items() if version))
    try:
        require_recent_sqlite()
    except DatabaseError as error:
        yield Finding("versions", error.cause, error.remedy)
    values = " ".join(f"{name}={getattr(settings, name)}" for name in ("use", "on_miss", "precision", "invariant"))
    yield Finding(
        "settings", values, "unset AUTOTUNE_USE to let tuned kernels run" if settings.use == "torch" else None
    )
    targets = attached_targets()
    for (gpu, _), alike in by_platform(targets).items():
        details = f"sm{gpu.capability}, {gpu.sms} SMs, {gpu.memory_bytes / 2**30:.0f} GiB"
        yield Finding("gpu", f"{len(alike)} x {gpu.name} ({details})")
    for target in filter(other_processes, targets):
        fact = f"other processes are using GPU {target.device}"
        yield Finding("gpu", fact, "before a sweep, wait for them or hide that GPU with CUDA_VISIBLE_DEVICES")
    if not targets:
        remedy = "sweep where there is an NVIDIA GPU, or with --ray; here only cpu-interpreter can run the kernels"
        yield Finding("gpu", f"none: {why_no_gpu()}", remedy)
    elif not any(map(shutil.which, [os.environ.get("CC", "gcc"), "clang"])):
        yield Finding("compiler", "there is no C compiler, which Triton needs to launch", "install gcc, or set CC")
    cache = Path(triton.knobs.cache.dir)
    if _is_writable(cache):
        yield Finding("cache", str(cache))
    else:
        yield Finding("cache", f"{cache} is read-only, so nothing new can be compiled", "set TRITON_CACHE_DIR")


def _diagnose_writes(path: Path) -> Iterator[Finding]:
    """Check that new winners can be stored in the first database, which is either sound or missing."""
    remedy = "to tune more, put a writable database before it in AUTOTUNE_DB"
    if path.exists() and is_export(path):
        yield Finding("database", f"{path} is JSON Lines, which dispatch reads but nothing writes to", remedy)
    elif not (_is_writable(path) and _is_writable(path.parent)):
        yield Finding("database", f"{path} {'is read-only' if path.exists() else 'cannot be created'}", remedy)
    else:
        try:
            require_locks(path)
        except DatabaseError as error:
            yield Finding("database", error.cause, error.remedy)


def _diagnose_coverage(tuned: Sequence[Gpu], stores: Sequence[Store]) -> Iterator[Finding]:
    winners, attached = layers.winners_in(stores), [gpu for gpu, _ in by_platform(attached_targets())]
    for gpu in {gpu.key: gpu for gpu in (*tuned, *attached)}.values():
        if gpu_winners := [winner for winner in winners if winner.gpu.key == gpu.key]:
            yield from _diagnose_winners(gpu, gpu_winners, stores)
        else:
            yield Finding(gpu.name, "no winners, so PyTorch runs everything", "run `autotune sweep`")


def _diagnose_winners(gpu: Gpu, winners: Sequence[Winner], stores: Sequence[Store]) -> Iterator[Finding]:
    usable = [winner for winner in winners if not unusable_reason(winner)]
    default_tasks = gather_tasks([], [], None, None, gpu.interpreted, lambda _: None)
    tasks = [task for task in default_tasks if not skip_reason(task, gpu)]
    tuned = sum(layers.look_up(stores, task, gpu).winner is not None for task in tasks)
    faster = sum(bool(winner.gain and winner.beats_torch) for winner in usable)
    summary = pluralize(len(usable), "usable winner") + ("" if gpu.interpreted else f", {faster} faster than PyTorch")
    yield Finding(gpu.name, f"{summary}; {tuned} of the default workload's {len(tasks)} buckets")

    covered = {(winner.op, winner.bucket) for winner in usable}
    if stale := {(winner.op, winner.bucket) for winner in winners} - covered:
        fact = f"{pluralize(len(stale), 'bucket')} with only stale or unusable winners under Triton {TRITON}"
        yield Finding(gpu.name, fact, "sweep the same workload again, which re-times their finalists")
    if noisy := sum(winner.noisy for winner in usable):
        fact = f"{pluralize(noisy, 'winner')} picked from timings that were too noisy to decide"
        yield Finding(gpu.name, fact, "run `autotune sweep --retune` on an idle GPU")
    if future := sum(not winner.credible_date for winner in winners):
        fact = f"{pluralize(future, 'winner')} dated in the future, which any other measurement replaces in a merge"
        yield Finding(gpu.name, fact, "check the clock of this machine, and of the one that tuned them")
    for version, count in Counter(winner.torch for winner in usable if winner.torch_us).items():
        if _minor_version(version) != _minor_version(torch.__version__):
            fact = f"{pluralize(count, 'winner')} timed against torch {version}, whose kernels may differ from these"
            yield Finding(gpu.name, fact, "run `autotune sweep --retune` to time them against this torch")


def _minor_version(version: str) -> list[str]:
    return version.split(".")[:2]


def _is_writable(path: Path) -> bool:
    """Return whether the path can be written to, or created if it is missing."""
    nearest = next(part for part in (path, *path.absolute().parents) if os.access(part, os.F_OK))
    return os.access(nearest, os.W_OK) and (nearest == path or nearest.is_dir())
