"""What is known: GPUs, trials and winners, in one SQLite file. Internal to `autotune`; the schema is public."""

from tuning_db.connection import DatabaseError, MissingDatabaseError
from tuning_db.records import MIN_GAIN, Finalist, GpuRecord, Status, Trial, Winner
from tuning_db.store import Store

__all__ = [
    "MIN_GAIN",
    "DatabaseError",
    "Finalist",
    "GpuRecord",
    "MissingDatabaseError",
    "Status",
    "Store",
    "Trial",
    "Winner",
]
