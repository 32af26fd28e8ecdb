"""Device time of `dispatch.matmul` beside `torch.matmul`, with the winners of a database. Prints CSV, then a summary.

Each row is checked against a wider reference, then raced three ways in one run: PyTorch, our kernel alone
(use=kernels), and as dispatched (use=fastest).
"""

import argparse
import csv
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch

from autotune import dispatch
from autotune.workloads.presets import default_workload
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.ladder import rung_of
from common import WORKLOAD, Track, read_workload, start


class Mode:
    """`dispatch.matmul` under one value of `use`, which it switches to when it is first called after another's."""

    current = ""

    def __init__(self, use: str) -> None:
        self.use = use

    def __call__(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        if Mode.current != self.use:
            Mode.current = self.use
            dispatch.configure(use=self.use)
        return dispatch.matmul(a, b)


def sources_during(action: Callable[[], object]) -> str:
    before = dispatch.stats()
    action()
    return "+".join(source for source, calls in dispatch.stats().items() if calls > before[source])


def between_rungs(problems: list[GemmProblem], count: int, seed: int) -> list[GemmProblem]:
    """Random token counts in the problems' buckets, other than the ones that were tuned."""
    generator = random.Random(seed)
    wide = [each for each in problems if each.ladder[each.tokens] > 4]
    others = []
    for problem in generator.choices(wide, k=count):
        low, high = rung_of(tuned := problem.ladder[problem.tokens])
        size = generator.choice([size for size in range(low, high + 1) if size != tuned])
        others.append(problem.resized(problem.tokens, size))
    return others


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, nargs="?", default=WORKLOAD, help="a CSV workload")
    parser.add_argument("--db", type=Path)
    parser.add_argument("--group", action="append", help="only the rows of this group; may be repeated")
    parser.add_argument(
        "--between", type=int, metavar="N", help="N random token counts in the default workload instead"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    machine = start()
    dispatch.configure(db=args.db)

    tasks = [("between", task) for task in default_workload()] if args.between else read_workload(args.workload)
    rows = [(group, task.problem) for group, task in tasks if isinstance(task.problem, GemmProblem)]
    if args.between:
        rows = [("between", each) for each in between_rungs([row[1] for row in rows], args.between, args.seed)]

    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(
        ["group", "problem", "torch_us", "kernel_us", "kernel", "kernel_gain", "eager_route", "dispatched_gain"]
    )
    gains: defaultdict[str, list[tuple[float, float]]] = defaultdict(list)
    kernels, fastest = Mode("kernels"), Mode("fastest")
    for group, problem in rows:
        if args.group and group not in args.group:
            continue
        track = Track(problem)
        source, route = (sources_during(lambda: track.check(mode)) for mode in (kernels, fastest))  # noqa: B023
        theirs, ours, dispatched = track.race([torch.matmul, kernels, fastest])
        gains[group].append((theirs / ours, theirs / dispatched))
        times, shares = (f"{theirs:.2f}", f"{ours:.2f}"), [f"{gain:.3f}" for gain in gains[group][-1]]
        table.writerow([group, problem, *times, source, shares[0], route, shares[1]])

    print(machine, file=sys.stderr)
    for group, pairs in gains.items():
        for label, values in zip(("our kernels alone", "as dispatched"), zip(*pairs, strict=True), strict=True):
            figures = (
                f"geomean x{statistics.geometric_mean(values):.3f}, worst x{min(values):.3f}, best x{max(values):.3f}"
            )
            print(f"{group}, {len(values)} rows, {label}: {figures}", file=sys.stderr)


if __name__ == "__main__":
    main()
