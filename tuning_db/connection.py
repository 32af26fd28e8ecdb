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


class DatabaseError(Exception):
    """The file cannot be used. The message names it, and the cause."""


class MissingDatabaseError(DatabaseError):
    """There is no such file."""


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, ValueError) as error:  # The last is damaged text, or an impossible path.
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


def open_for_reading(path: Path, timeout: float) -> Database:
    """Creates nothing and changes nothing. An older schema is migrated in memory."""
    if not path.exists():
        raise MissingDatabaseError(f"there is no database at {path}; `autotune sweep` makes one")
    if not path.is_file():
        raise DatabaseError(f"{path} is not a file; name one, such as {path / 'tuning.db'}")
    try:
        db = _vetted(path, "ro", timeout)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
            raise
        db = _vetted(path, "rw", timeout)  # A writer died in mid-commit, and SQLite must undo its half.
    if schema.version(db) == len(schema.MIGRATIONS):
        return db
    copy = Database(sqlite3.connect(":memory:"), execute_plugins=False)
    with contextlib.closing(db):
        db.conn.backup(copy.conn)
    with transaction(copy):
        schema.migrate(copy)
    return copy


def open_for_writing(path: Path, timeout: float) -> Database:
    if path.exists():
        open_for_reading(path, timeout).close()  # Even closing a writable connection can change a stranger's file.
    path.parent.mkdir(parents=True, exist_ok=True)
    db = _vetted(path, "rwc", timeout)
    with transaction(db):
        schema.migrate(db)
    return db


def _vetted(path: Path, mode: str, timeout: float) -> Database:
    """Connect, and refuse a file that is neither ours nor empty."""
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, timeout=timeout)
    with contextlib.ExitStack() as on_error:
        on_error.callback(connection.close)
        # One statement, so that all three are from before another process's migration, or all from after it.
        application, version, objects = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if application != schema.APPLICATION_ID and (application or version or objects):
            raise DatabaseError(f"{path} belongs to another program, and was left as it is; name another file")
        if version > len(schema.MIGRATIONS):
            raise DatabaseError(
                f"{path} has schema version {version}, newer than the {len(schema.MIGRATIONS)} that this autotune "
                "reads, and was left as it is; upgrade triton-autotune"
            )
        on_error.pop_all()
    return Database(connection, execute_plugins=False)
