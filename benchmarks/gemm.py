"""Compare the device time of `autotune.dispatch`, using a database's winners, with the best plain eager PyTorch.

This prints CSV, and then a summary. Each row is checked against a reference in a wider type, and its runners are timed
interleaved. These columns are speedups, which are PyTorch's time divided by the runner's:
  kernel      our kernel (use=kernels);
  dispatched  whichever dispatch chooses (use=fastest);
  spaced      on decode rows, our kernel and PyTorch's each followed by a torch op, so that no two launches overlap;
  invariant   with --invariant, our kernel under that setting.
`roofline_share` is the roofline's time divided by our kernel's. An error is relative to the reference's norm.
"""

import argparse
import csv
import functools
import operator
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from autotune import dispatch
from autotune.measure.timing import Runner
from autotune_kernels.devices import describe_gpu
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.gemm.roofline import limit_us
from autotune_kernels.sizes import size_range_of
from common import WORKLOAD, ConfiguredRunner, GemmBench, read_workload, start, summarize

SPEEDUPS = ("kernel", "dispatched", "spaced", "invariant")
DETAILS = ("torch_us", "kernel_us", "roofline_share", "source", "eager_route", "torch_error", "kernel_error")
SAMPLE_EVERY = 4
"""`invariant` is timed on every fourth row of the groups of plain linear layers."""


def sources_during(action: Callable[[], object]) -> str:
    before = dispatch.stats()
    action()
    return "+".join(source for source, calls in dispatch.stats().items() if calls > before[source])


def other_token_counts(problems: list[GemmProblem], count: int, seed: int) -> list[GemmProblem]:
    """Return problems in the same buckets, with random token counts other than the ones that were tuned."""
    generator = random.Random(seed)
    resizable = [problem for problem in problems if problem.dynamic_sizes[problem.tokens] > 4]
    others = []
    for problem in generator.choices(resizable, k=count):
        low, high = size_range_of(tuned := problem.dynamic_sizes[problem.tokens])
        size = generator.choice([size for size in range(low, high + 1) if size != tuned])
        others.append(problem.resized(problem.tokens, size))
    return others


def spaced(runner: Runner) -> Runner:
    return lambda *inputs: runner(*inputs).relu_()


def measure(group: str, problem: GemmProblem, invariant: bool) -> tuple[dict[str, str], dict[str, float]]:
    """Return a row's detail columns, and its speedups."""
    bench = GemmBench(problem)
    kernel = ConfiguredRunner(bench.dispatched, use="kernels", invariant=problem.invariant)
    runners: dict[str, Runner] = {
        "kernel": kernel,
        "dispatched": ConfiguredRunner(bench.dispatched, use="fastest", invariant=problem.invariant),
    }
    if invariant:
        runners["invariant"] = ConfiguredRunner(bench.dispatched, use="kernels", invariant=True)
    sources = {
        name: sources_during(functools.partial(bench.check, runner, every_element=name != "dispatched"))
        for name, runner in runners.items()
    }
    torch_us, *times_us = bench.time_interleaved([bench.baseline, *runners.values()])
    speedups = {name: torch_us / time_us for name, time_us in zip(runners, times_us, strict=True)}
    if group == "decode":
        spaced(kernel)(*bench.inputs)
        speedups["spaced"] = operator.truediv(*bench.time_interleaved([spaced(bench.baseline), spaced(kernel)]))
    details = {
        "torch_us": f"{torch_us:.2f}",
        "kernel_us": f"{times_us[0]:.2f}",
        "roofline_share": f"{limit_us(problem, describe_gpu(0)) / times_us[0]:.2f}",
        "source": sources["kernel"],
        "eager_route": sources["dispatched"],
        "torch_error": f"{bench.error(bench.baseline):.2e}",
        "kernel_error": f"{bench.error(kernel):.2e}",
    }
    return details, speedups


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workload", type=Path, nargs="?", default=WORKLOAD, help="a CSV workload")
    parser.add_argument("--db", type=Path)
    parser.add_argument("--group", action="append", help="only the rows of this group; may be repeated")
    parser.add_argument("--invariant", action="store_true")
    parser.add_argument(
        "--between", type=int, metavar="N", help="time N other token counts in the workload's buckets instead"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    machine = start()
    dispatch.configure(db=args.db)

    tasks = read_workload(args.workload)
    rows = [(group, task.problem) for group, task in tasks if isinstance(task.problem, GemmProblem)]
    if args.between:
        rows = [
            ("between", problem) for problem in other_token_counts([row[1] for row in rows], args.between, args.seed)
        ]
    linear_layers = [row for row in rows if row[0] in ("decode", "batches", "prefill")]
    sampled = linear_layers[::SAMPLE_EVERY] if args.invariant else []

    table = csv.DictWriter(sys.stdout, ("group", "problem", *DETAILS, *SPEEDUPS), lineterminator="\n")
    table.writeheader()
    results: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
    for group, problem in rows:
        if not args.group or group in args.group:
            details, speedups = measure(group, problem, (group, problem) in sampled)
            cells = {name: f"{speedup:.3f}" for name, speedup in speedups.items()}
            table.writerow({"group": group, "problem": problem, **details, **cells})
            results[group].append(speedups)
            if (group, problem) in sampled:
                results[f"{group} sample"].append(speedups)

    print(machine, file=sys.stderr)
    for group, group_rows in results.items():
        for name in SPEEDUPS:
            if all(name in speedups for speedups in group_rows):
                summary = summarize([speedups[name] for speedups in group_rows])
                print(f"{group}, {len(group_rows)} rows, {name}: {summary}", file=sys.stderr)


if __name__ == "__main__":
    main()
