"""Any workload file, told by its content."""

import json
from pathlib import Path

from autotune.errors import UsageError
from autotune.workloads import recording, table
from autotune.workloads.tally import Note
from autotune.workloads.task import Task
from autotune.workloads.values import Dtype


def read_workload(path: Path, note: Note, dtype: Dtype = Dtype("bf16"), layout: str = "NT") -> list[Task]:  # noqa: B008
    """`dtype` and `layout` are for the entries that name none. `note` hears of what was assumed or left out."""
    text = table._text(path)
    if not text.lstrip().startswith(("{", "[")):
        return table.read_table(path, dtype, layout, note)
    match json.loads(text):
        case {"format": recording.FORMAT} as document:
            return recording.read_recording(path, document, note)
        case list(calls):
            return recording.read_calls(path, calls, note)
    raise UsageError(f"{path} is JSON, but not a workload")
