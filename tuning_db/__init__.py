"""What is known: GPUs, trials and winners, in one SQLite file. Internal to `autotune`; the file formats are public."""

from tuning_db.connection import DatabaseError, MissingDatabaseError, is_json_lines
from tuning_db.exports import Export, is_export, open_any
from tuning_db.merging import absorb
from tuning_db.records import MIN_GAIN, Ceilings, Finalist, GpuRecord, Status, Trial, Winner
from tuning_db.store import Store

__all__ = [
    "MIN_GAIN",
    "Ceilings",
    "DatabaseError",
    "Export",
    "Finalist",
    "GpuRecord",
    "MissingDatabaseError",
    "Status",
    "Store",
    "Trial",
    "Winner",
    "absorb",
    "is_export",
    "is_json_lines",
    "open_any",
]
