"""Looking winners up. Whatever is wrong with a database costs speed and one warning, never a call."""

import contextlib
import warnings
from collections.abc import Callable, Collection, Hashable
from dataclasses import astuple

from autotune.settings import Settings, default_database
from autotune.validity import concerns, defect, staleness
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnySubject, Problem
from tuning_db import DatabaseError, GpuRecord, MissingDatabaseError, Store, Trial, Winner

LOCK_TIMEOUT = 2
"""Seconds to wait for a writer's commit."""


def _warn(message: str) -> None:
    warnings.warn(f"autotune: {message}", RuntimeWarning, stacklevel=1)


class Catalog:
    def __init__(self, settings: Settings, warn: Callable[[str], object] = _warn) -> None:
        self._settings, self._warn = settings, warn
        self._warned: set[Hashable] = set()
        self._found: dict[Hashable, Winner] = {}

    def find(self, op: AnySubject, problem: Problem, gpu: Gpu, *, creating: bool = False) -> Winner | str:
        """The bucket's winner, or why there is none. If the caller is `creating` the database, it may be missing."""
        creating |= self._settings.on_miss == "tune"
        key = op, problem.bucket, gpu
        if key in self._found:
            return self._found[key]
        reason = f"{gpu.name} has no winner for {problem.bucket}"
        unusable = None
        for index, path in enumerate(self._settings.db):
            try:
                # A connection for each look-up is cheap, and is never shared by threads or across a fork.
                with Store(path, timeout=LOCK_TIMEOUT) as store:
                    winners = store.winners_of(GpuRecord(*astuple(gpu)), op.name, problem.bucket)
            except DatabaseError as error:
                reason = str(error)
                expected = path == default_database() or (index == 0 and creating)
                if not (expected and isinstance(error, MissingDatabaseError)):
                    self.warn_once(path, f"{error}. Calls run without it")
                continue
            for winner in (each for each in winners if concerns(each, op)):
                if not (unusable := defect(winner, op, gpu)):
                    self._found[key] = winner
                    return winner
        if unusable:
            reason = f"the winner for {problem.bucket} is not used: {unusable}"
            remedy = "`autotune sweep` renews it and any others like it" if op.built_in else "on_miss=tune renews it"
            self.warn_once("unusable", f"{reason}. {remedy}")
        return reason

    def keep(self, op: AnySubject, problem: Problem, gpu: Gpu, winner: Winner) -> None:
        """One that was just tuned, and perhaps could not be stored."""
        self._found[op, problem.bucket, gpu] = winner

    def failures(self, op: AnySubject, gpu: Gpu) -> list[Trial]:
        """In any bucket, of the kernel as it is now."""
        trials = []
        for path in self._settings.db:
            with contextlib.suppress(DatabaseError), Store(path, timeout=LOCK_TIMEOUT) as store:
                trials += store.failed_trials(GpuRecord(*astuple(gpu)), op.name)
        return [each for each in trials if not staleness(each, op)]

    def has_lead(self, op: AnySubject, stems: Collection[str]) -> bool:
        """Whether any winner beats PyTorch in a bucket whose name starts so. `find` has warned of a bad database."""
        for path in self._settings.db:
            with contextlib.suppress(DatabaseError), Store(path, timeout=LOCK_TIMEOUT) as store:
                if any(winner.beats_torch for stem in stems for winner in store.winners_like(op.name, stem)):
                    return True
        return False

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(message)
