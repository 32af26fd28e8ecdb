"""Host time of a warm `dispatch.matmul` beside `torch.matmul`, output allocation included. Prints CSV, then a summary.

Each decode row is timed running our kernel (use=kernels) and handing the call to PyTorch (use=torch), in turn with
PyTorch itself. Nothing waits for the device.
"""

import argparse
import csv
import statistics
import sys
from pathlib import Path

import torch

from autotune import dispatch
from autotune.tuning import timing
from common import WORKLOAD, read_workload, start

CALLS, ROUNDS = 100, 21


def host_us(use: str, inputs: timing.Inputs) -> tuple[float, float]:
    """Ours, then PyTorch's."""
    dispatch.configure(use=use)
    runners: list[timing.Runner] = [dispatch.matmul, torch.matmul]
    for runner in runners:
        runner(*inputs)
    ours, theirs = timing.host_us(runners, inputs, CALLS, ROUNDS)
    return statistics.median(ours), statistics.median(theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, nargs="?", default=WORKLOAD, help="a CSV workload")
    parser.add_argument("--db", type=Path)
    parser.add_argument("--group", default="decode")
    args = parser.parse_args()
    machine = start()
    dispatch.configure(db=args.db)

    table = csv.writer(sys.stdout, lineterminator="\n")
    table.writerow(["problem", "family", "split_k", "kernel_us", "torch_us", "hand_over_us"])
    rows = []
    for group, task in read_workload(args.workload):
        if group == args.group:
            inputs = task.op.harness(task.problem, torch.device("cuda", 0)).inputs()
            ours, theirs = host_us("kernels", inputs)
            config = dispatch.explain(dispatch.matmul, *inputs).config or {}
            handed, direct = host_us("torch", inputs)
            rows.append((ours, theirs, handed - direct))
            table.writerow([task.problem, config["family"], config["split_k"], *(f"{each:.2f}" for each in rows[-1])])

    print(machine, file=sys.stderr)
    for label, values in zip(
        ("our kernel", "torch.matmul", "added by handing over"), zip(*rows, strict=True), strict=True
    ):
        print(
            f"{label}: median {statistics.median(values):.1f} us, {min(values):.1f} to {max(values):.1f}",
            file=sys.stderr,
        )
    print(f"worst row: {max(ours / theirs for ours, theirs, _ in rows):.2f} of torch.matmul's time", file=sys.stderr)


if __name__ == "__main__":
    main()
