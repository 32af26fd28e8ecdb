"""`autotune report`: a folder for each GPU, with a page, a README, the plot and a CSV."""

import base64
import csv
import html
import itertools
import json
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from autotune.errors import UsageError
from autotune.reporting import plots, rows
from autotune_kernels.gpu import slug
from tuning_db import Winner

_STYLE = (
    "body{font:15px system-ui;margin:2em auto;max-width:72em;padding:0 1em}img{max-width:100%}"
    "table{border-collapse:collapse;font-size:13px}td,th{padding:2px 10px;text-align:left}"
    "tr:nth-child(even){background:#f3f3f3}.number{text-align:right;font-variant-numeric:tabular-nums}"
)


def write_reports(winners: Sequence[Winner], root: Path) -> list[Path]:
    """Takes winners sorted by GPU. Returns each GPU's page."""
    pages: list[Path] = []
    for (name, _, _), own in itertools.groupby(winners, key=lambda winner: winner.gpu[:3]):
        stem = slug(name)[:100] or "gpu"  # A name from a database must not steer the path.
        candidates = (root / (f"{stem}-{number}" if number > 1 else stem) for number in itertools.count(1))
        folder = next(each for each in candidates if each / "index.html" not in pages)
        try:
            _write(list(own), folder)
        except OSError as error:
            raise UsageError(f"cannot write the report to {folder}: {error.strerror}") from None
        pages.append(folder / "index.html")
    return pages


def summary(winners: Sequence[Winner]) -> str:
    current = [winner for winner in winners if rows.route(winner) != "stale"]
    text = f"{len(current)} tuned buckets"
    if stale := len(winners) - len(current):
        text += f", and {stale} stale winners that the next sweep re-times"
    raced = current or winners
    if gains := [winner.gain for winner in raced if winner.gain]:
        ahead = sum(winner.beats_torch for winner in raced if winner.gain)
        text += (
            f". Against PyTorch our kernels reach a geomean of x{statistics.geometric_mean(gains):.2f}, from "
            f"x{min(gains):.2f} to x{max(gains):.2f}. They lead beyond the noise in {ahead} buckets; "
            "PyTorch runs the rest"
        )
    versions = sorted({f"torch {winner.torch} with Triton {winner.triton}" for winner in raced})
    return f"{text}. Measured under {', '.join(versions)}."


def _write(winners: Sequence[Winner], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    title, lead = rows.heading(winners[0].gpu.name), summary(winners)
    table = [rows.cells(winner) for winner in winners]
    image = plots.draw(plots.bars(winners))
    (folder / "gain.png").write_bytes(image)
    (folder / "index.html").write_text(_page(title, lead, image, table), encoding="utf-8")
    (folder / "README.md").write_text(_markdown(title, lead, table), encoding="utf-8")
    records = [rows.record(winner) for winner in winners]
    with (folder / "winners.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(records[0])
        writer.writerows(map(_spreadsheet_cell, record.values()) for record in records)


def _spreadsheet_cell(value: object) -> object:
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, float):
        return round(value, 4)
    # A spreadsheet would run these as formulas.
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def _page(title: str, lead: str, image: bytes, table: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        kinds = [' class="number"' if column.startswith(">") else "" for column in rows.COLUMNS]
        return "<tr>" + "".join(
            f"<{tag}{kind}>{html.escape(cell)}</{tag}>" for kind, cell in zip(kinds, cells, strict=True)
        )

    return "\n".join([
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{html.escape(title)}</title>',
        f"<style>{_STYLE}</style><h1>{html.escape(title)}</h1><p>{html.escape(lead)}</p>",
        f'<img alt="A bar for each bucket" src="data:image/png;base64,{base64.b64encode(image).decode()}"><table>',
        line("th", [column.removeprefix(">") for column in rows.COLUMNS]),
        *(line("td", cells) for cells in table),
        "</table></html>\n",
    ])  # fmt: skip


def _markdown(title: str, lead: str, table: Sequence[Sequence[str]]) -> str:
    def text(raw: str) -> str:
        escaped = html.escape(" ".join(raw.split()), quote=False)
        return re.sub(r"[\\`*\[\]|#~$!]|(?<!\w)_|_(?!\w)|:(?=//)", r"\\\g<0>", escaped)

    header = [column.removeprefix(">") for column in rows.COLUMNS]
    rule = ["--:" if column.startswith(">") else "---" for column in rows.COLUMNS]
    lines = [f"| {' | '.join(map(text, cells))} |" for cells in (header, rule, *table)]
    return "\n".join([f"# {text(title)}", "", text(lead), "", "![A bar for each bucket](gain.png)", "", *lines, ""])
