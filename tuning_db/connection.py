"""Opening a file safely, and transactions.

The file uses SQLite's rollback journal, not WAL: at rest it is a single file, which can be copied, or read from a
read-only or network mount. The price is that readers wait while a writer commits, for some milliseconds.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from sqlite_utils import Database

from tuning_db import schema

MAX_VALUE_BYTES = 2**20


class DatabaseError(Exception):
    """The file cannot be used. The message names it, and the cause."""


class MissingDatabaseError(DatabaseError):
    """There is no such file."""


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, ValueError, OverflowError) as error:  # Or damaged values, or an impossible path.
        raise DatabaseError(f"cannot use the database {path}: {error}") from error


@contextlib.contextmanager
def transaction(db: Database) -> Iterator[None]:
    # A deferred transaction that reads first cannot wait for the write lock: it fails at once, whatever the timeout.
    db.execute("BEGIN IMMEDIATE")
    try:
        yield
        db.commit()
    except BaseException:
        db.rollback()
        raise


def open_for_reading(path: Path, timeout: float, *, verify: bool) -> Database:
    """Creates nothing and changes nothing. An older schema is migrated in memory."""
    db = _existing(path, timeout, verify)
    if schema.version(db) == len(schema.MIGRATIONS):
        return db
    with contextlib.closing(db):
        return open_in_memory(db)


def open_for_writing(path: Path, timeout: float) -> Database:
    if path.exists():
        _existing(path, timeout, verify=True).close()  # Even closing a writable connection can change a bad file.
    path.parent.mkdir(parents=True, exist_ok=True)
    return _migrated(_vetted(path, "rwc", timeout))


def open_in_memory(original: Database | None = None) -> Database:
    copy = Database(_connect(":memory:", timeout=0), execute_plugins=False)
    if original:
        original.conn.backup(copy.conn)
    return _migrated(copy)


def is_json_lines(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(256).lstrip().startswith("{")


def _migrated(db: Database) -> Database:
    with transaction(db):
        schema.migrate(db)
    return db


def _existing(path: Path, timeout: float, verify: bool) -> Database:
    """To `verify` is to read every page. Without that, damage shows only where a query meets it."""
    if not path.exists():
        raise MissingDatabaseError(f"there is no database at {path}; `autotune sweep` makes one")
    if not path.is_file():
        raise DatabaseError(f"{path} is not a file; name one, such as {path / 'tuning.db'}")
    try:
        db = _vetted(path, "ro", timeout)
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB and is_json_lines(path):
            raise DatabaseError(
                f"{path} is JSON and not a database; `autotune merge` reads an export into one"
            ) from None
        if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
            raise
        db = _vetted(path, "rw", timeout)  # A writer died in mid-commit, and SQLite must undo its half.
    if verify and (fault := db.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
        db.close()
        raise DatabaseError(f"{path} is damaged, and was left as it is: {fault.splitlines()[-1]}")
    return db


def _connect(uri: str, timeout: float) -> sqlite3.Connection:
    """A stranger's file is data: no view or trigger in it runs, and no value in it is huge."""
    connection = sqlite3.connect(uri, uri=True, timeout=timeout)
    connection.set_authorizer(lambda *request: sqlite3.SQLITE_DENY if request[-1] else sqlite3.SQLITE_OK)
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
    return connection


def _vetted(path: Path, mode: str, timeout: float) -> Database:
    """Connect, and refuse a file that is neither ours nor empty."""
    connection = _connect(f"{path.absolute().as_uri()}?mode={mode}", timeout)
    with contextlib.ExitStack() as on_error:
        on_error.callback(connection.close)
        # One statement, so that all three are from before another process's migration, or all from after it.
        application, version, objects = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != schema.APPLICATION_ID and (application or version or objects):
            raise DatabaseError(f"{path} belongs to another program, and was left as it is; name another file")
        if version < 0:
            raise DatabaseError(f"{path} is damaged, and was left as it is: its schema version is {version}")
        if version > len(schema.MIGRATIONS):
            raise DatabaseError(
                f"{path} has schema version {version}, newer than the {len(schema.MIGRATIONS)} that this autotune "
                "reads, and was left as it is; upgrade triton-autotune"
            )
        on_error.pop_all()
    return Database(connection, execute_plugins=False)
