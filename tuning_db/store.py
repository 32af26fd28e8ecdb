"""The queries."""

import contextlib
import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import GenericAlias
from typing import Any, Self, TypeVar, get_origin, get_type_hints

from sqlite_utils import Database

from tuning_db.connection import DatabaseError, explained, open_for_reading, open_for_writing, transaction
from tuning_db.records import GpuRecord, Measurement, Status, Trial, Winner

M = TypeVar("M", bound=Measurement)

_JSON_COLUMNS = {"problem", "config", "serves", "finalists"}
_DECODERS: dict[str, Callable[[Any], Any]] = {"status": Status, "noisy": bool} | dict.fromkeys(
    _JSON_COLUMNS, json.loads
)
_FIELD_TYPES: dict[type, dict[str, Any]] = {
    kind: {
        name: get_origin(hint) if isinstance(hint, GenericAlias) else hint
        for name, hint in get_type_hints(kind).items()
    }
    for kind in (GpuRecord, Trial, Winner)
}
_ON_GPU = "name = ? AND capability = ? AND sms = ?"
_IN_BUCKET = f"{_ON_GPU} AND op = ? AND bucket = ?"


class Store:
    """One database file. Each write is one transaction, and each failure a `DatabaseError`."""

    def __init__(self, path: Path, *, writable: bool = False, timeout: float = 60) -> None:
        self.path = path
        with explained(path):
            self._db: Database = (open_for_writing if writable else open_for_reading)(path, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def winners(self) -> list[Winner]:
        """All of them, stale ones too, the newest first."""
        return self._select(Winner, "winners", "true")

    def winners_of(self, gpu: GpuRecord, op: str, bucket: str) -> list[Winner]:
        """One for each Triton version and fingerprint that the bucket was tuned with, the newest first."""
        return self._select(Winner, "winners", _IN_BUCKET, [*gpu[:3], op, bucket])

    def winners_on(self, gpu: GpuRecord, op: str) -> list[Winner]:
        return self._select(Winner, "winners", f"{_ON_GPU} AND op = ?", [*gpu[:3], op])

    def winners_like(self, op: str, stem: str) -> list[Winner]:
        """On any GPU, those whose bucket's name starts with `stem`."""
        where = "gpu_id IN (SELECT id FROM gpus) AND op = ? AND bucket BETWEEN ? AND ?"  # So that the index serves.
        return self._select(Winner, "winners", where, [op, stem, f"{stem}\x7f"])

    def trials_of(self, gpu: GpuRecord, op: str, bucket: str) -> list[Trial]:
        """In the order they were run."""
        return self._select(Trial, "trials", _IN_BUCKET, [*gpu[:3], op, bucket])[::-1]

    def timed_trials(self, op: str, limit: int) -> list[Trial]:
        """The newest trials that have a time, from every GPU."""
        return self._select(Trial, "trials", "op = ? AND status = 'ok'", [op], limit)

    def failed_trials(self, gpu: GpuRecord, op: str) -> list[Trial]:
        return self._select(Trial, "trials", f"{_ON_GPU} AND op = ? AND status != 'ok'", [*gpu[:3], op])

    @contextlib.contextmanager
    def provisional(self, trial: Trial) -> Iterator[None]:
        """Store a trial for the length of a block, and for good if the process ends within it."""
        with self._writing():
            row = self._insert("trials", trial)
        try:
            yield
        finally:
            with self._writing():
                self._db.execute("DELETE FROM trials WHERE id = ?", [row])

    def add_trials(self, trials: Iterable[Trial]) -> None:
        with self._writing():
            for trial in trials:
                self._insert("trials", trial)

    def crown(self, winner: Winner, deposed: Iterable[Winner] = ()) -> None:
        """Store a winner in place of those it has beaten. Rows of other versions stay."""
        with self._writing():
            for each in (*deposed, winner):
                self._db.execute(
                    "DELETE FROM winners WHERE gpu_id = ? AND op = ? AND bucket = ? AND triton = ? AND fingerprint = ?",
                    [self._gpu_id(each.gpu), each.op, each.bucket, each.triton, each.fingerprint],
                )
            self._insert("winners", winner)

    def begin_sweep(self, gpu: GpuRecord, request: str, sampler: str) -> int:
        """The id of the unfinished sweep with this request, or of a new one."""
        with self._writing():
            row = {"gpu_id": self._gpu_id(gpu), "request": request, "sampler": sampler}
            unfinished = self._db.execute(
                "SELECT max(id) FROM sweeps "
                "WHERE gpu_id = :gpu_id AND request = :request AND sampler = :sampler AND finished_at IS NULL",
                row,
            ).fetchone()[0]
            return int(unfinished or self._db.table("sweeps").insert(row).last_pk or 0)

    def finish_sweep(self, sweep_id: int) -> None:
        with self._writing():
            self._db.execute("UPDATE sweeps SET finished_at = CURRENT_TIMESTAMP WHERE id = ?", [sweep_id])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with explained(self.path), transaction(self._db):
            yield

    def _gpu_id(self, gpu: GpuRecord) -> int:
        known = self._db.execute(f"SELECT id FROM gpus WHERE {_ON_GPU}", gpu[:3]).fetchone()
        return int(known[0] if known else self._db.table("gpus").insert(gpu._asdict()).last_pk or 0)

    def _insert(self, table: str, record: Measurement) -> int | None:
        row = {name: json.dumps(value) if name in _JSON_COLUMNS else value for name, value in vars(record).items()}
        row["gpu_id"] = self._gpu_id(record.gpu)
        del row["gpu"]
        return self._db.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})", row).lastrowid

    def _select(self, kind: type[M], table: str, where: str, values: Sequence[Any] = (), limit: int = -1) -> list[M]:
        names = [field.name for field in dataclasses.fields(kind)][1:]
        query = (
            f"SELECT {', '.join([*GpuRecord._fields, *names])} FROM {table} JOIN gpus ON gpus.id = gpu_id "
            f"WHERE {where} ORDER BY {table}.id DESC LIMIT {limit}"
        )
        with explained(self.path):
            rows = self._db.execute(query, values).fetchall()
        split = len(GpuRecord._fields)
        try:
            return [_checked(kind(GpuRecord(*row[:split]), *map(_decoded, names, row[split:]))) for row in rows]
        except (TypeError, ValueError) as error:
            raise DatabaseError(f"the database {self.path} has a damaged row in {table}: {error}") from error


def _decoded(column: str, value: Any) -> Any:
    return _DECODERS[column](value) if column in _DECODERS else value


def _checked(record: M) -> M:
    """SQLite enforces types and constraints when it writes. A file that was damaged since can hold anything."""
    for owner in (record.gpu, record):
        for name, kind in _FIELD_TYPES[type(owner)].items():
            value = getattr(owner, name)
            if not isinstance(value, kind) or (name.endswith("_us") and value is not None and not 0 < value < math.inf):
                raise ValueError(f"{name} is {value!r:.40}")
    return record
