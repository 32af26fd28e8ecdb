"""Layers of experts and grouped matmuls against PyTorch's, in CUDA graphs and in bf16. Sweeps first, and prints CSV.

The baseline of `moe` is the same layer on `torch._grouped_mm`, the faster of eager and compiled. That of `grouped_mm`
and of its gradients is `torch._grouped_mm`. A speedup is the baseline's device time over the runner's, and `ours` is
our kernel whether or not it won. The limit is the time for the chosen experts' bytes at this GPU's copy rate, or for
the arithmetic at its best dense matmul's rate, whichever is longer. Liger is spared its wait for the host.
"""

import argparse
import csv
import functools
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from autotune import dispatch
from autotune.base.task import Task
from autotune.measure import ceilings, timing
from autotune.workloads.recording import write_recording
from autotune_kernels.devices import describe_gpu
from autotune_kernels.grouped.op import GROUPED_MM
from autotune_kernels.grouped.problem import GroupedProblem
from autotune_kernels.grouped.reference import has_torch_kernel
from autotune_kernels.moe.op import MOE
from autotune_kernels.moe.problem import MoeProblem
from autotune_kernels.moe.reference import gated
from common import TIMER, device_times, run_sweep, start, summarize

LAYERS = {
    "qwen3-30b-a3b": "2048,768,128,8",
    "mixtral-8x7b": "4096,14336,8,2",
    "qwen3-next": "2048,512,512,10",
    "gpt-oss-120b": "2880,2880,128,4",
}
"""Each layer's hidden size, width, experts and top k. All are run with a plain SwiGLU."""
BANDS = {4096: "from 1,024", 1024: "from 1,024", 128: "16 and 128 tokens", 16: "16 and 128 tokens", 1: "1 token"}
"""The most tokens come first, since Liger tunes itself for a layer's first call and keeps those configs."""
GROUPED_TOKENS, TRAINING_TOKENS = (16, 4096), 4096
COLUMNS = "kind", "layer", "problem", "routing", "torch_us", "ours_us", "ours", "liger", "share_of_limit", "tflops"


def torch_layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Unlike ours, this need not allow for ids that name no expert."""
    sorted_ids, order = ids.flatten().sort()
    offs = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    sums = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs)
    results = torch._grouped_mm(gated(sums, "silu"), down.mT, offs)
    positions = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return (results[positions.view_as(ids)] * weights[..., None].to(x.dtype)).sum(1)


def liger_runner(sets: list[timing.Inputs]) -> timing.Runner:
    """Liger reads its number of tiles on the host, which a graph cannot capture. Here it is told that in advance."""
    from liger_kernel.ops.fused_moe import BLOCK_M_TOKEN, LigerFusedMoEFunction

    prepared = {}
    for x, _, _, ids, weights in sets:
        tiles = int(((ids.flatten().bincount() + BLOCK_M_TOKEN - 1) // BLOCK_M_TOKEN).sum())
        prepared[ids.data_ptr()] = tiles, ids.int(), weights.to(x.dtype)

    def layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Any:
        tiles, *routing = prepared[ids.data_ptr()]
        with mock.patch.object(Tensor, "item", return_value=tiles):
            return LigerFusedMoEFunction.apply(x, gate_up, down, *routing)

    return layer


def cases(layers: Mapping[str, str]) -> Iterator[tuple[str, str, Task]]:
    """Yield each row's kind, its layer's name, and its problem."""
    for name, sizes in layers.items():
        hidden, width, experts, top_k = map(int, sizes.split(","))
        for tokens, band in BANDS.items():
            layer = MoeProblem(tokens, hidden, width, experts, top_k, "bf16")
            yield f"moe, {band}", name, Task(MOE, layer)
            for matmul in (layer.up, layer.down) if tokens in GROUPED_TOKENS else ():
                yield "grouped_mm", name, Task(GROUPED_MM, matmul)
            for gradient in layer.up.gradients() if tokens == TRAINING_TOKENS else ():
                yield "gradients", name, Task(GROUPED_MM, gradient)


def sweep(tasks: list[Task], database: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_recording(path := Path(folder, "experts.json"), tasks)
        run_sweep(path, database)


def routings(task: Task) -> Iterator[tuple[str, list[timing.Inputs], Any]]:
    """Yield sets of inputs with uniform and with skewed routing, and the first set's right result."""
    harness = task.op.harness(task.problem, torch.device("cuda", 0))
    harness.inputs()  # The first set has ids that name no expert, which the other layers do not allow.
    sets = timing.input_sets(harness.inputs, 4 * describe_gpu(0).l2_bytes, task.op.bytes_read(task.problem))
    sets += [harness.inputs() for _ in range(4 - len(sets))]
    for name, chosen in ("uniform", sets[::2]), ("skewed", sets[1::2]):
        yield name, chosen, harness.reference(*chosen[0])


def least_bytes(problem: MoeProblem | GroupedProblem, inputs: timing.Inputs) -> int:
    if isinstance(problem, MoeProblem):
        return int(len(inputs[3].unique()) * problem.expert_bytes + 2 * inputs[0].nbytes)
    if problem.divides_k:
        return problem.traffic
    a, b, offs = inputs
    return int(
        offs.diff(prepend=offs.new_zeros(1)).count_nonzero() * b[0].nbytes + a.nbytes + 2 * problem.m * problem.n
    )


def measure(task: Task, rates: Mapping[str, float], peers: bool) -> Iterator[dict[str, Any]]:
    problem: Any = task.problem
    runners: dict[str, timing.Runner] = {"ours": dispatch.grouped_mm, "eager": torch._grouped_mm}
    if task.op is MOE:
        torch.compiler.reset()
        runners = {"ours": dispatch.moe, "eager": torch_layer, "compiled": torch.compile(torch_layer, dynamic=False)}
    for routing, sets, expected in routings(task):
        if peers and task.op is MOE:
            runners["liger"] = liger_runner(sets)
        for name, runner in runners.items():
            if not (error := float((runner(*sets[0]) - expected).norm() / expected.norm())) < 2e-2:
                sys.exit(f"{problem}: {name} has an error of {error:.1e}")
        TIMER.release_memory()
        calls = TIMER.calls_for(runners["ours"], sets)
        us = dict(zip(runners, device_times(list(runners.values()), calls), strict=True))
        torch_us = min(us["eager"], us.get("compiled", us["eager"]))
        traffic = statistics.fmean(map(functools.partial(least_bytes, problem), sets))
        limit_us = 1e6 * max(traffic / rates["copy"], problem.flops / rates["bf16"])
        yield {
            **{"problem": problem, "routing": routing, "torch_us": f"{torch_us:.1f}", "ours_us": f"{us['ours']:.1f}"},
            **{name: round(torch_us / us[name], 3) for name in ("ours", "liger") if name in us},
            **{"share_of_limit": f"{limit_us / us['ours']:.2f}", "tflops": f"{problem.flops / us['ours'] / 1e6:.0f}"},
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--layer", action="append", help=f"HIDDEN,WIDTH,EXPERTS,TOP_K or one of {', '.join(LAYERS)}")
    parser.add_argument("--no-peers", action="store_true", help="leave out Liger, which tunes itself first")
    args = parser.parse_args()
    rows = list(cases({name: LAYERS.get(name, name) for name in args.layer or LAYERS}))
    print(start(), file=sys.stderr)
    if not has_torch_kernel("bf16", describe_gpu(0)):
        sys.exit("this benchmark needs sm90 or sm100, since a graph cannot capture torch._grouped_mm on other GPUs")
    sweep([task for *_, task in rows], args.db)
    dispatch.configure(db=args.db, use="kernels")
    rates, speedups = ceilings.measure(describe_gpu(0)), defaultdict(list)
    table = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n")
    table.writeheader()
    for kind, layer, task in rows:
        for row in measure(task, rates, not args.no_peers):
            table.writerow({"kind": kind, "layer": layer, **row})
            speedups[kind].append(row["ours"])
    for kind, values in speedups.items():
        print(f"{kind}: {summarize(values)}", file=sys.stderr)


if __name__ == "__main__":
    main()
