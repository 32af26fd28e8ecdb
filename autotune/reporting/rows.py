"""A winner as a table row and as a record. The commands and the report all show these."""

import contextlib
import re
from pathlib import Path
from typing import Any

from autotune.settings import databases
from autotune.validity import is_stale
from autotune_kernels.gpu import INTERPRETER
from tuning_db import MissingDatabaseError, Store, Winner

COLUMNS = ("op", "bucket", "config", ">time us", ">spread", ">torch us", ">gain", "runs")


def read_winners(database: Path | None, *, missing_ok: bool = False) -> list[Winner]:
    """From the database given or else the configured ones, in an order that people can scan."""
    winners: dict[tuple[Any, ...], Winner] = {}
    for path in databases(database):
        with contextlib.suppress(*[MissingDatabaseError] * missing_ok), Store(path) as store:
            for each in store.winners():
                winners.setdefault((each.gpu[:3], each.op, each.bucket, each.triton, each.fingerprint), each)
    return sorted(winners.values(), key=_order)


def _order(winner: Winner) -> tuple[Any, ...]:
    """A layer's buckets together, by token count."""
    words = winner.bucket.split()
    padded = [re.sub(r"\d+", lambda digits: digits[0].zfill(12), word) for word in words]
    return winner.gpu[:3], winner.op, sorted(padded, key=lambda word: ("=" in word) + word.startswith(("m=", "rows=")))


def heading(gpu: str) -> str:
    return f"{gpu} (these times say nothing about a GPU)" if gpu == INTERPRETER.name else gpu


def route(winner: Winner) -> str:
    """What a call at the tuned size runs."""
    if is_stale(winner):
        return "stale"
    if not winner.beats_torch:
        return "torch"
    return "ours" if winner.beats_torch_eagerly else "ours in graphs"


def cells(winner: Winner) -> tuple[str, ...]:
    return (
        winner.op,
        winner.bucket,
        _spelled(winner),
        f"{winner.time_us:.1f}",
        f"{winner.spread:.1%}",
        "-" if winner.torch_us is None else f"{winner.torch_us:.1f}",
        "-" if winner.gain is None else f"x{winner.gain:.2f}",
        route(winner) + (" (noisy)" if winner.noisy else ""),
    )


def record(winner: Winner) -> dict[str, Any]:
    return {
        "gpu": winner.gpu.name,
        "op": winner.op,
        "bucket": winner.bucket,
        "config": {"family": winner.family, **winner.config},
        "time_us": winner.time_us,
        "spread": winner.spread,
        "torch_us": winner.torch_us,
        "noisy": winner.noisy,
        "stale": is_stale(winner),
        "triton": winner.triton,
        "torch": winner.torch,
    }


def _spelled(winner: Winner) -> str:
    """'tma 128x256x64 warps=8 stages=3 group_m=8': the blocks as one tile, and no knob that is 1."""
    if winner.family == "user":  # Its knobs may mean anything.
        return " ".join(f"{knob}={value}" for knob, value in winner.config.items())
    tile = "x".join(str(value) for knob, value in winner.config.items() if knob.startswith("block"))
    rest = [f"{knob}={value}" for knob, value in winner.config.items() if not knob.startswith("block") and value != 1]
    return " ".join(filter(None, (winner.family, tile, *rest)))
