"""The report's plot."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from autotune.reporting import rows
from tuning_db import Winner

MAX_BARS = 200
COLOURS = {"our kernel runs": "#0072b2", "PyTorch runs": "#d55e00", "stale": "#999999"}
"""Told apart by colour-blind readers too (Okabe and Ito)."""


@dataclass(frozen=True)
class Bars:
    title: str
    axis: str
    origin: float
    labels: list[str]
    values: list[float]
    kinds: list[str]


def bars(winners: Sequence[Winner]) -> Bars:
    """Gain over PyTorch by bucket; or time, under the interpreter, where PyTorch does not compete."""
    title = rows.heading(winners[0].gpu.name)
    raced = [winner for winner in winners if winner.gain]
    shown = raced or list(winners)
    if len(shown) > MAX_BARS:
        title += f": the {MAX_BARS} of {len(shown)} buckets furthest from PyTorch"
        furthest = sorted(range(len(shown)), key=lambda index: -abs(math.log(shown[index].gain or 1)))
        shown = [shown[index] for index in sorted(furthest[:MAX_BARS])]
    kinds = [{"stale": "stale", "torch": "PyTorch runs"}.get(rows.route(each), "our kernel runs") for each in shown]
    labels = [f"{winner.op} {winner.bucket}".removeprefix("gemm ")[:80] for winner in shown]
    if raced:
        return Bars(
            title, "gain: PyTorch's time over our kernel's", 1, labels, [each.gain or 1 for each in shown], kinds
        )
    return Bars(title, "time a call (ms)", 0, labels, [each.time_us / 1e3 for each in shown], kinds)


def draw(data: Bars) -> bytes:
    """As a PNG."""
    figure = Figure(figsize=(9, 1.7 + 0.19 * len(data.values)), layout="constrained")
    axes = figure.subplots()
    places = range(len(data.values))
    lengths = [value - data.origin for value in data.values]
    drawn = axes.barh(places, lengths, left=data.origin, color=[COLOURS[kind] for kind in data.kinds])
    axes.bar_label(drawn, [f"{value:.2f}" for value in data.values], padding=3, fontsize=7)
    axes.set_yticks(places, data.labels, fontsize=8, parse_math=False)
    axes.set_ylim(len(places) - 0.4, -0.6)
    axes.set_xlabel(data.axis)
    axes.set_title(data.title, parse_math=False, fontsize=11)
    axes.axvline(data.origin, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    if data.origin:  # On a log scale a loss is as long as the equal win.
        low, high = min(*data.values, 1) / 1.12, max(*data.values, 1) * 1.12
        axes.set(xscale="log", xlim=(low, high))
        axes.xaxis.set_major_locator(LogLocator(2, (1, 1.1, 1.25, 1.5, 1.8) if high / low < 4 else (1, 1.5)))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"x{value:.3g}"))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.margins(x=0.1)
    handles = [Patch(color=colour, label=kind) for kind, colour in COLOURS.items() if kind in data.kinds]
    figure.legend(handles=handles, loc="outside upper right", ncols=3, frameon=False, fontsize=9)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=100)
    return image.getvalue()
