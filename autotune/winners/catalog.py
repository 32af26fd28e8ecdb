"""Looking winners up for calls. A problem with a database costs speed and one warning, but never fails a call."""

import bisect
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from autotune.base.settings import Settings, default_database
from autotune.winners import published
from autotune.winners.selection import select_winner
from autotune.winners.validity import stale_reason
from autotune_kernels.fingerprint import USERS
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnySearchable, Problem
from tuning_db import DatabaseError, LockedDatabaseError, MissingDatabaseError, Reader, Store, Trial, Winner

T = TypeVar("T")

LOCK_TIMEOUT = 2
"""Seconds to wait for a writer to commit. While a database stays locked after that, calls do not wait for it."""
MAX_INDEXED = 20_000
"""The most bucket names of one op and GPU to keep in memory. With more, each new bucket queries the databases."""
MAX_SAMPLED = 256
"""The most winners to read to learn whether any beats PyTorch. If there are more, one is assumed to."""
MAX_LISTED = 2048
"""The most winners of one op and GPU that `enable()` reads to learn which operators it should route."""


def _warn(message: str) -> None:
    warnings.warn(f"autotune: {message}", RuntimeWarning, stacklevel=1)


class _Rows(NamedTuple, Generic[T]):
    """What a query found in all layers."""

    rows: list[T]
    error: str | None
    """Why the last layer that could not be read could not."""
    final: bool
    """False if a layer was locked, so that the query must be repeated later."""


class Catalog:
    """A view of the databases that keeps every answer, so that calls agree with `explain` and with each other."""

    def __init__(self, settings: Settings, warn: Callable[[str], object] = _warn) -> None:
        self._settings, self._warn = settings, warn
        self._readers = [Reader(path) for path in (*settings.db, *published.layers_below(settings.db))]
        self._versions = [reader.file_version() for reader in self._readers]
        self._warned: set[Hashable] = set()
        self._locked: set[Path] = set()
        self._indexes: dict[Hashable, _Rows[str]] = {}
        self._found: dict[Hashable, Winner | str] = {}
        self._listed: dict[Hashable, list[Winner]] = {}
        self._beats_torch: dict[Hashable, bool] = {}
        self.lock_failures = 0
        """How many reads have found a database locked. What was decided during one should not be remembered."""

    def find(self, op: AnySearchable, problem: Problem, gpu: Gpu, *, creating: bool = False) -> Winner | str:
        """Return the bucket's winner, or why it has none. A caller `creating` the database expects it to be missing."""
        bucket = problem.bucket
        if found := self._found.get((op, bucket, gpu)):
            return found
        if op.built_in and not _may_have(index := self._index(op, gpu), bucket):
            return index.error or f"{gpu.name} has no winner for {bucket}"
        return self.reread(op, problem, gpu, creating=creating)

    def reread(self, op: AnySearchable, problem: Problem, gpu: Gpu, *, creating: bool = False) -> Winner | str:
        """Like `find`, but ask the databases even if an answer is known, since the bucket may have been tuned."""
        bucket = problem.bucket
        rows, error, final = self._read(lambda store: store.winners_of(gpu.key, op.name, bucket), creating)
        found = self._select(rows, op, gpu) or error or f"{gpu.name} has no winner for {bucket}"
        if final:
            self._found[op, bucket, gpu] = found
        return found

    def is_outdated(self) -> bool:
        """Return whether a database has been written to or replaced since this catalog was made."""
        return self._versions != [reader.file_version() for reader in self._readers]

    def keep(self, op: AnySearchable, problem: Problem, gpu: Gpu, winner: Winner) -> None:
        """Use a winner that was just tuned, even if it could not be stored."""
        self._found[op, problem.bucket, gpu] = winner
        if (listed := self._listed.get((op, gpu))) is not None:
            self._listed[op, gpu] = [winner, *(other for other in listed if other.bucket != winner.bucket)]

    def has_rows(self, op: AnySearchable, gpu: Gpu) -> bool:
        """Return whether any winner is stored under the op's name. This does not need the op's fingerprint."""
        return bool(self._index(op, gpu).rows)

    def kept_winners(self, op: AnySearchable, gpu: Gpu, *, creating: bool = False) -> list[Winner]:
        """Like `winners`, but ask the databases only once."""
        if (listed := self._listed.get((op, gpu))) is None:
            lock_failures, listed = self.lock_failures, self.winners(op, gpu, creating=creating)
            if self.lock_failures == lock_failures:
                self._listed[op, gpu] = listed
        return listed

    def user_winners(self, gpu: Gpu) -> list[Winner]:
        """Return the rows of all users' kernels. Whether one is current depends on the kernel's code."""
        return self._read(lambda store: store.winners_by_fingerprint(gpu.key, USERS)).rows

    def winners(self, op: AnySearchable, gpu: Gpu, *, creating: bool = False) -> list[Winner]:
        """Return every winner of the op that calls on this GPU would use."""
        buckets = defaultdict[str, list[Winner]](list)
        for row in self._read(lambda store: store.winners_on(gpu.key, op.name), creating).rows:
            buckets[row.bucket].append(row)
        return [found for rows in buckets.values() if isinstance(found := self._select(rows, op, gpu), Winner)]

    def has_too_many_to_list(self, op: AnySearchable, gpu: Gpu) -> bool:
        return len(self._index(op, gpu).rows) >= MAX_LISTED

    def failures(self, op: AnySearchable, gpu: Gpu) -> list[Trial]:
        """Return the failed trials of the op's current code, in any bucket."""
        trials = self._read(lambda store: store.failed_trials(gpu.key, op.name), creating=True).rows
        return [trial for trial in trials if not stale_reason(trial, op)]

    def any_beats_torch(self, op: AnySearchable, gpu: Gpu, bucket_prefixes: Collection[str]) -> bool:
        """Return whether a winner may beat PyTorch in a bucket whose name starts with one of the prefixes."""
        index = self._index(op, gpu)
        return any(_may_have(index, prefix) and self._sample(op, gpu, prefix) for prefix in bucket_prefixes)

    def warn_once(self, topic: Hashable, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._warn(message)

    def _sample(self, op: AnySearchable, gpu: Gpu, prefix: str) -> bool:
        if (key := (op, gpu, prefix)) not in self._beats_torch:
            rows, _, final = self._read(lambda store: store.winners_by_prefix(gpu.key, op.name, prefix, MAX_SAMPLED))
            if not final:
                return True
            current = (row for row in rows if not stale_reason(row, op))
            self._beats_torch[key] = len(rows) >= MAX_SAMPLED or any(row.beats_torch for row in current)
        return self._beats_torch[key]

    def _index(self, op: AnySearchable, gpu: Gpu) -> _Rows[str]:
        """Return the sorted names of the buckets that have a row."""
        if (index := self._indexes.get((op, gpu))) is None:
            index = self._read(lambda store: store.buckets(gpu.key, op.name, limit=MAX_INDEXED))
            index.rows.sort()
            if index.final:
                self._indexes[op, gpu] = index
        return index

    def _read(self, query: Callable[[Store], list[T]], creating: bool = False) -> _Rows[T]:
        rows, reason, final = list[T](), None, True
        for layer, reader in enumerate(self._readers):
            try:
                with reader.open(timeout=0 if reader.path in self._locked else LOCK_TIMEOUT) as store:
                    rows += query(store)
                self._locked.discard(reader.path)
            except DatabaseError as error:
                reason = str(error)
                if isinstance(error, LockedDatabaseError):
                    self._locked.add(reader.path)
                    self.lock_failures, final = self.lock_failures + 1, False
                will_be_created = layer == 0 and (creating or self._settings.on_miss == "tune")
                may_be_missing = will_be_created or reader.path == default_database()
                if not (may_be_missing and isinstance(error, MissingDatabaseError)):
                    self.warn_once(reader.path, f"{error}. Calls run without it")
        return _Rows(rows, reason, final)

    def _select(self, rows: Iterable[Winner], op: AnySearchable, gpu: Gpu) -> Winner | str | None:
        """Return a bucket's winner. If it has only unusable rows, warn and return why."""
        winner, passed_over = select_winner(rows, op, gpu)
        if winner or not passed_over:
            return winner
        row, cause = passed_over[0]
        reason = f"the winner for {row.bucket} is not used: {cause}"
        remedy = "`autotune sweep` renews it and any others like it" + ", as does on_miss=tune" * (not op.built_in)
        self.warn_once("unusable", f"{reason}. {remedy}")
        return reason


def _may_have(index: _Rows[str], prefix: str) -> bool:
    """Return False if no bucket's name starts with the prefix. Most misses end here, with no query."""
    names, _, final = index
    position = bisect.bisect_left(names, prefix)
    return not final or len(names) >= MAX_INDEXED or (position < len(names) and names[position].startswith(prefix))
