"""Whole `transformers` models, with and without `autotune.enable()`, and under torch.compile. Prints CSV.

Every scenario is recorded with `autotune record`, and all are swept into one database. Then the variants take turns,
each timed by the wall clock from an idle device to an idle device. A gain is eager PyTorch's median time over the
other's. An error is the norm of the difference from eager PyTorch's result, over that result's norm.
"""

import argparse
import contextlib
import csv
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import autotune
from autotune import dispatch
from common import start
from scenarios import SCENARIOS, Scenario

TURNS, TURN_SECONDS, WARM_STEPS = 11, 0.15, 3
AUTOTUNE = sys.executable, "-m", "autotune"


def record_and_sweep(names: Sequence[str], database: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.json" for name in names]
        programs = [
            subprocess.Popen(
                [*AUTOTUNE, "record", "-o", file, "--", sys.executable, Path(__file__).with_name("scenarios.py"), name],
                # They share the card, so what a tunable kernel measures meanwhile must not be kept.
                env=os.environ | {"AUTOTUNE_PRECISION": SCENARIOS[name].precision or "", "AUTOTUNE_DB": f"{file}.db"},
            )
            for name, file in zip(names, files, strict=True)
        ]
        if any([each.wait() for each in programs]):  # noqa: C419
            sys.exit("a scenario could not be recorded")
        subprocess.run([*AUTOTUNE, "sweep", *files, "--db", database], stdout=sys.stderr, check=True)


class Variant:
    def __init__(
        self, step: Callable[[], list[Tensor]], setting: Callable[[], AbstractContextManager[Any]], graphed: bool
    ):
        self._step: Callable[[], object] = step
        self._setting, self.samples = setting, list[float]()
        with setting():
            for _ in range(WARM_STEPS):
                torch.manual_seed(0)  # For dropout.
                results = step()
            if graphed:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    results = step()
                graph.replay()
                self._step = graph.replay
        self.results = [each.clone() for each in results]

    def take_turn(self) -> None:
        with self._setting():
            self._seconds(WARM_STEPS)
            self.samples.append(self._seconds(max(1, round(TURN_SECONDS / self._seconds(1)))))

    def _seconds(self, steps: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            self._step()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) / steps


def error(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> str:
    if not ours:
        return ""
    own, other = (torch.cat([each.float().flatten() for each in results]) for results in (ours, theirs))
    return f"{(own - other).norm() / other.norm():.1e}"


def measure(scenario: Scenario, peers: bool) -> dict[str, str]:
    dispatch.configure(precision=scenario.precision)
    model, step = scenario.build()
    runs = {"torch": model, "enabled": scenario.ours(model)} | ({"compiled": torch.compile(model)} if peers else {})
    variants = {
        name: Variant(
            functools.partial(step, run),
            autotune.enable if name == "enabled" else contextlib.nullcontext,
            scenario.graphed,
        )
        for name, run in runs.items()
    }
    for _ in range(TURNS):
        for variant in variants.values():
            variant.take_turn()
    seconds = {name: statistics.median(each.samples) for name, each in variants.items()}
    ours, theirs = variants["enabled"].results, variants["torch"].results
    torch.compiler.reset()
    return {
        "torch_ms": f"{1e3 * seconds['torch']:.3f}",
        **{name: f"{seconds['torch'] / seconds[name]:.3f}" for name in runs if name != "torch"},
        "logits_error": error(ours[:1], theirs[:1]),
        "gradients_error": error(ours[1:], theirs[1:]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="only these")
    parser.add_argument("--swept", action="store_true", help="the database has their winners already")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    names = args.scenario or list(SCENARIOS)
    if not args.swept:
        record_and_sweep(names, args.db)
    print(f"{start()}, transformers {transformers.__version__}", file=sys.stderr)
    dispatch.configure(db=args.db)
    columns = ["scenario", "torch_ms", "enabled", "compiled", "logits_error", "gradients_error"]
    table = csv.DictWriter(sys.stdout, columns, lineterminator="\n")
    table.writeheader()
    for name in names:
        table.writerow({"scenario": name, **measure(SCENARIOS[name], not args.no_peers)})


if __name__ == "__main__":
    main()
