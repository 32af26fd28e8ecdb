"""`autotune workload`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from autotune.cli import console
from autotune.cli.console import note


def workload(
    files: Annotated[list[Path], Argument(metavar="[FILE]...")],
    as_json: Annotated[bool, Option("--json", help="A list of objects, for programs.")] = False,
) -> None:
    """Show how a workload is read.

    Example: autotune workload shapes.csv
    """
    from autotune.workloads.files import read_workload
    from autotune.workloads.recording import call_of
    from autotune.workloads.task import summed

    tasks = summed(task for path in files for task in read_workload(path, note))
    if as_json:
        print(json.dumps([call_of(task) | {"bucket": task.problem.bucket} for task in tasks], indent=2))
    else:
        rows = ((task.op.name, str(task.problem), str(task.count)) for task in tasks)
        console.table("workload", ("op", "problem", ">calls"), rows)
