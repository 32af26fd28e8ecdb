"""`autotune report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from autotune.cli.arguments import Database
from autotune.cli.console import note


def report(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="Gets a folder for each GPU.")] = Path(
        "reports"
    ),
    db: Database = None,
) -> None:
    """Plot the gain over PyTorch by bucket.

    Example: autotune report -o reports
    """
    from autotune.layers import read_winners
    from autotune.reporting.report import write_reports
    from autotune.settings import databases

    winners = read_winners(databases(db))
    for page in write_reports(winners, output):
        print(page)
    if not winners:
        note("there are no winners to report yet; `autotune sweep` finds some")
