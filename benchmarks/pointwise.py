"""Compare the device time of pointwise ops and reductions with eager PyTorch and torch.compile.

This prints CSV, and then a summary. Rows that have no winner in the database are tuned first, as a default sweep would
tune them. The times are from interleaved graph replays on inputs that do not fit in L2. These columns are speedups,
which are eager PyTorch's time divided by the runner's:
  kernel      our winner (use=kernels);
  dispatched  what a call runs by default;
  compiled    torch.compile of the eager call, with static shapes.
`copy_rate_share` is the bytes that our kernel must move per second, divided by the rate of a large copy on this GPU.
"""

import argparse
import csv
import functools
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from autotune import dispatch
from autotune.base.settings import databases
from autotune.base.task import Task
from autotune.measure import timing
from autotune.measure.ceilings import copy_rate
from autotune.measure.expectation import Expectation
from autotune.search.options import Options
from autotune.sweep.driver import sweep
from autotune.sweep.targets import Target
from autotune.workloads.memory_bound import pointwise, reduction
from autotune_kernels.devices import describe_gpu
from autotune_kernels.reduce.problem import ReduceProblem
from common import TIMER, ConfiguredRunner, device_times, start, summarize
from tuning_db import Store

SIDES = {"64Mi": 8192, "1Mi": 1024}
CALLS: dict[str, list[tuple[str, ...]]] = {
    "dense": [
        ("clamp", "dense scalar scalar"),
        ("clamp_min", "dense dense"),
        ("add", "dense dense scalar"),
        ("add", "dense dense scalar", "fp32"),
        ("div", "dense dense"),
        ("where", "mask dense dense"),
        ("relu", "dense"),
        ("gelu", "dense"),
    ],
    "broadcast": [
        ("clamp_min", "dense row"),
        ("clamp_min", "dense column"),
        ("add", "dense row scalar"),
        ("mul", "dense column"),
    ],
    "sliced": [("clamp_min", "sliced dense"), ("add", "dense sliced scalar")],
    "transposed": [("clamp_min", "dense transposed"), ("add", "dense transposed scalar")],
    "silu_mul": [("silu_mul", "dense dense"), ("silu_mul", "sliced sliced")],
    "fp32 strided": [("add", f"dense {other} scalar", "fp32") for other in ("row", "transposed")],
}
REDUCTIONS: dict[str, list[tuple[str, int | None, str, int]]] = {
    "reduce last": [
        ("sum", 1, "bf16", 0),
        ("max", 1, "bf16", 0),
        ("sum", 1, "fp32", 0),
        ("xor", 1, "int32", 0),
        ("sum", 1, "bf16", 128),
        ("sum", 1, "bf16", 131072),
    ],
    "reduce other": [("sum", 0, "bf16", 0), ("sum", None, "bf16", 0)],
}
"""Each has the reduction, the dimension, the dtype and the length of a row. A length of 0 makes the tensor square."""


def workload() -> list[tuple[str, str, Task]]:
    rows = []
    for size, side in SIDES.items():
        for group, calls in CALLS.items():
            rows += [
                (size, group, pointwise(name, inputs, side, side, *rest or ["bf16"])) for name, inputs, *rest in calls
            ]
        for group, reductions in REDUCTIONS.items():
            for how, dim, dtype, length in reductions:
                rows.append((size, group, reduction(how, dim, side * side // (length or side), length or side, dtype)))
    return rows


def dispatch_call(task: Task) -> timing.Runner:
    """Return a function that runs the problem through `autotune.dispatch`, given the inputs of its harness."""
    if isinstance(task.problem, ReduceProblem):
        return functools.partial(dispatch.reduce, how=task.problem.how, dim=1)
    if task.op.name == "add":
        return lambda x, y, alpha: dispatch.add(x, y, alpha=alpha)
    return getattr(dispatch, task.op.name)  # type: ignore[no-any-return]


def measure(task: Task, peers: bool) -> dict[str, Any]:
    harness = task.op.harness(task.problem, torch.device("cuda", 0))
    sets = timing.input_sets(harness.inputs, describe_gpu(0).l2_bytes)
    runners: dict[str, timing.Runner] = {
        "kernel": ConfiguredRunner(dispatch_call(task), use="kernels"),
        "dispatched": ConfiguredRunner(dispatch_call(task), use="fastest"),
    }
    if peers and harness.has_torch_op:
        torch.compiler.reset()
        runners["compiled"] = torch.compile(lambda *inputs: harness.baseline(*inputs), dynamic=False)
    reference = harness.reference(*sets[0])
    expected = Expectation(reference[0] if isinstance(reference, tuple) else reference, harness.tolerance)
    for runner in runners.values():
        expected.check(runner(*sets[0]))
    calls = TIMER.calls_for(harness.baseline, sets)
    torch_us, *times_us = device_times([harness.baseline, *runners.values()], calls)
    speedups = (
        {name: torch_us / time_us for name, time_us in zip(runners, times_us, strict=True)}
        if harness.has_torch_op
        else {}
    )
    return {"torch_us": torch_us if harness.has_torch_op else None, "kernel_us": times_us[0], **speedups}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", type=Path)
    parser.add_argument("--group", action="append", help="only these groups of rows")
    parser.add_argument("--no-peers", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    machine = start()
    rows = [row for row in workload() if not args.group or row[1] in args.group]
    with Store(databases(args.db)[0], writable=True) as store:
        sweep([task for *_, task in rows], [Target(describe_gpu(0), 0)], store, Options())
    dispatch.configure(db=args.db)
    rate = copy_rate(TIMER) / 1e6

    figures = ["kernel", "dispatched", "compiled", "copy_rate_share"]
    table = csv.DictWriter(
        sys.stdout, ["size", "group", "problem", "torch_us", "kernel_us", *figures], lineterminator="\n"
    )
    table.writeheader()
    groups: defaultdict[tuple[str, str, str], list[float]] = defaultdict(list)
    for size, group, task in rows:
        row = measure(task, not args.no_peers)
        row["copy_rate_share"] = task.problem.traffic / row["kernel_us"] / rate  # type: ignore[attr-defined]
        for figure in row.keys() & figures:
            groups[size, group, figure].append(row[figure])
        numbers = {name: f"{value:.3f}" for name, value in row.items() if value}
        table.writerow({"size": size, "group": group, "problem": task, **numbers})
    print(f"{machine}; a copy moves {rate / 1e3:.0f} GB/s", file=sys.stderr)
    for (size, group, figure), values in sorted(groups.items()):
        print(f"{size} {group}, {figure}: {summarize(values)}", file=sys.stderr)


if __name__ == "__main__":
    main()
