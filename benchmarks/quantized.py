"""Quantised layers against what a user could run instead, in CUDA graphs. Sweeps first, and prints CSV.

    int4      `dispatch.linear` in groups of 128, against `F.linear` in bf16, PyTorch's int4 kernel and gemlite
    fp8       `dispatch.scaled_mm` with row or block scales, against `torch._scaled_mm` with the same
    moe       `dispatch.moe` with fp8 experts, against the same with bf16 ones
    decode    a compiled step of an 8-layer Llama-3.1-8B with int4 layers, against the same in bf16

A speedup is the baseline's device time over the runner's, and `ours` is our kernel whether or not it won. The limit is
the time for the weights' bytes at this GPU's copy rate, or for the arithmetic at its best dense matmul's rate,
whichever is longer. gemlite is left out unless it is installed.
"""

import argparse
import copy
import csv
import functools
import importlib.util
import itertools
import math
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from autotune import QuantizedWeight, dispatch
from autotune.measure import ceilings, timing
from autotune.measure.expectation import WrongResultError
from autotune.runtime.quantized.modules import QuantizedLinear
from autotune.workloads.files import read_workload
from autotune_kernels.block_scaled.reference import suits_scaled_mm
from autotune_kernels.devices import describe_gpu
from autotune_kernels.dtypes import FP8
from common import TIMER, device_times, run_sweep, start, summarize

LAYERS = {
    **{"8b-qkv": "6144,4096", "8b-o": "4096,4096", "8b-gate-up": "28672,4096", "8b-down": "4096,14336"},
    **{"70b-qkv": "10240,8192", "70b-o": "8192,8192", "70b-gate-up": "57344,8192", "70b-down": "8192,28672"},
}
"""N and K of the layers of Llama-3.1."""
EXPERTS = {"qwen3-30b-a3b": (2048, 768, 128, 8), "mixtral-8x7b": (4096, 14336, 8, 2)}
"""The hidden size, the width, the number of experts and top k."""
INT4_BANDS = {**dict.fromkeys((1, 4, 16), "1 to 16 tokens"), 64: "64 tokens", 2048: "2,048 tokens"}
FP8_BANDS = {**dict.fromkeys((1, 16, 64), "to 64 tokens"), **dict.fromkeys((256, 2048), "from 256 tokens")}
GROUP, DEVICE = 128, torch.device("cuda", 0)
MAX_ERROR = 0.1
"""A misread weight gives an error near 1. Rounding to bf16 moves the logits of eight layers by about 0.02."""
COLUMNS = "kind", "layer", "tokens", "baseline_us", "ours_us", "ours", "torch_int4", "gemlite", "share_of_limit"


@dataclass(frozen=True)
class Runner:
    function: Callable[..., Any]
    inputs: list[timing.Inputs]
    """The sets of inputs that it is called with in turn."""

    def __call__(self, turn: int) -> Any:
        return self.function(*self.inputs[turn % len(self.inputs)])


class Case(NamedTuple):
    kind: str
    layer: str
    tokens: int
    runners: dict[str, Runner]
    """All of them compute the same, and include `baseline` and `ours`."""
    limits: Mapping[str, float]
    """The bytes to read, and the operations of each kind of arithmetic, under the names that `ceilings` gives them."""


def copies(weights: tuple[Any, ...], size: int) -> list[tuple[Any, ...]]:
    """Return so many copies that each has left L2 before its next turn. The number is a power of two."""
    count = math.ceil(timing.L2_OVERFLOW * describe_gpu(0).l2_bytes / size)
    return [weights, *(copy.deepcopy(weights) for _ in range(2 ** max(1, (count - 1).bit_length()) - 1))]


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def random_int4(n: int, k: int) -> tuple[QuantizedWeight, Tensor, Tensor]:
    """Return a symmetric weight, and its values [N, K] and scales [N, groups] for the other libraries."""
    levels = torch.randint(1, 16, (n, k), dtype=torch.uint8, device=DEVICE)
    scales = randn(n, k // GROUP).uniform_(0.15, 0.3).mul_(k**-0.5)
    words = (levels[:, ::2] | levels[:, 1::2] << 4).view(torch.int32)
    tensors = {"weight_packed": words, "weight_scale": scales, "weight_shape": torch.tensor([n, k])}
    return QuantizedWeight.from_checkpoint(tensors, "compressed-tensors"), levels, scales


def random_fp8(*shape: int) -> QuantizedWeight:
    *experts, n, k = shape
    scales = torch.empty(*experts, -(-n // 128), -(-k // 128), device=DEVICE).uniform_(0.5, 1.5).mul_(k**-0.5)
    tensors = {"weight": randn(*shape).to(torch.float8_e4m3fn), "weight_scale_inv": scales}
    return QuantizedWeight.from_checkpoint(tensors, "fp8")


def gemlite_layer(levels: Tensor, scales: Tensor) -> Any:
    """gemlite ships configs for the H100, which serve other Hopper GPUs too. For other layers it tunes itself."""
    import gemlite.helper

    if describe_gpu(0).has_wgmma:
        gemlite.load_config(str(Path(gemlite.__file__).with_name("configs") / "h100.json"))
    return gemlite.helper.A16Wn().from_weights(levels, scales, torch.full_like(scales, 8), 4, GROUP)


def int4_cases(layers: Mapping[str, tuple[int, ...]], timed: bool) -> Iterator[Case]:
    for name, (n, k) in layers.items():
        weight, levels, scales = random_int4(n, k)
        ours, dense = copies((weight,), weight.nbytes), copies((weight.dequantize(torch.bfloat16),), 2 * n * k)
        libraries: dict[str, Any] = {"baseline": (functional.linear, dense), "ours": (dispatch.linear, ours)}
        if timed:
            packed = torch._convert_weight_to_int4pack(levels[:, ::2] << 4 | levels[:, 1::2], 8)
            arguments = packed, GROUP, torch.stack((scales.T, torch.zeros_like(scales.T)), 2).contiguous()
            libraries["torch_int4"] = torch._weight_int4pack_mm, copies(arguments, weight.nbytes)
        if timed and importlib.util.find_spec("gemlite"):
            libraries["gemlite"] = (lambda x, module: module(x)), [(gemlite_layer(levels, scales),) for _ in ours]
        for tokens, band in INT4_BANDS.items():
            x = randn(tokens, k)
            runners = {
                library: Runner(function, [(x, *weights) for weights in sets])
                for library, (function, sets) in libraries.items()
                if library != "torch_int4" or tokens <= 64  # Beyond that it takes many milliseconds.
            }
            yield Case(f"int4, {band}", name, tokens, runners, {"copy": weight.nbytes, "bf16": 2 * tokens * n * k})


def fp8_cases(layers: Mapping[str, tuple[int, ...]], timed: bool) -> Iterator[Case]:
    """With block scales PyTorch needs a multiple of 4 rows. It is given them ready, so no padding is timed."""
    torch_mm = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    for (name, (n, k)), by_block in itertools.product(layers.items(), (False, True)):
        weight = random_fp8(n, k)
        if not (suits_scaled_mm(weight.values, weight.values.T) if by_block else describe_gpu(0).has_fp8):
            print(f"{name}: PyTorch has no baseline here for fp8 by {'block' if by_block else 'row'}", file=sys.stderr)
            continue
        scale_b = weight.scales.T if by_block else torch.full((1, n), k**-0.5, device=DEVICE)
        weights = copies((weight.values.T, scale_b), n * k)
        for tokens, band in FP8_BANDS.items():
            rows = -(-tokens // 4) * 4 if by_block else tokens
            a = randn(rows, k).to(torch.float8_e4m3fn)
            scale_a = (torch.rand(k // 128, rows).T if by_block else torch.rand(rows, 1)).to(DEVICE)
            runners = {
                "baseline": Runner(torch_mm, [(a, b, scale_a, scales) for b, scales in weights]),
                "ours": Runner(
                    dispatch.scaled_mm, [(a[:tokens], b, scale_a[:tokens], scales) for b, scales in weights]
                ),
            }
            kind = f"fp8 by {'block' if by_block else 'row'}, {band}"
            yield Case(kind, name, tokens, runners, {"copy": n * k, FP8: 2 * tokens * n * k})


def moe_cases(layers: object, timed: bool) -> Iterator[Case]:
    for name, (hidden, width, experts, top_k) in EXPERTS.items():
        fp8 = random_fp8(experts, 2 * width, hidden), random_fp8(experts, hidden, width)
        dense = tuple(stack.dequantize(torch.bfloat16) for stack in fp8)
        stacks: dict[str, Any] = {"baseline": [dense, copy.deepcopy(dense)], "ours": [fp8, copy.deepcopy(fp8)]}
        for tokens in (1, 16, 128):
            x, routings = randn(tokens, hidden), [torch.rand(tokens, experts).to(DEVICE).topk(top_k) for _ in range(8)]
            runners = {
                kind: Runner(
                    dispatch.moe, [(x, *pair[turn % 2], ids, odds) for turn, (odds, ids) in enumerate(routings)]
                )
                for kind, pair in stacks.items()
            }
            chosen, size = statistics.fmean(len(ids.unique()) for _, ids in routings), 3 * hidden * width
            limits = {"copy": chosen * size, "bf16": 2 * tokens * top_k * size}
            yield Case("moe in fp8, to 128 tokens", name, tokens, runners, limits)


def decode_cases(layers: object, timed: bool) -> Iterator[Case]:
    """As in real checkpoints, the embedding and the output layer stay in bf16."""
    from scenarios import decode

    for batch in (1, 16):
        dense, step = decode(batch)
        quantized = copy.deepcopy(dense, {id(weight): weight for weight in dense.parameters()})
        for path, layer in dense.model.named_modules(prefix="model"):
            if isinstance(layer, torch.nn.Linear):
                weight = random_int4(layer.out_features, layer.in_features)[0]
                layer.weight.data = weight.dequantize(torch.bfloat16)
                quantized.set_submodule(path, QuantizedLinear(weight, None))
        torch.compiler.reset()
        models = {"baseline": dense, "ours": quantized}
        runners = {
            name: Runner(lambda run, step=step: step(run)[0], [(torch.compile(model) if timed else model,)])
            for name, model in models.items()
        }
        size = sum(tensor.nbytes for name, tensor in quantized.state_dict().items() if "embed" not in name)
        yield Case("int4 decode", "llama-8b, 8 layers", batch, runners, {"copy": size})


PARTS: dict[str, Callable[..., Iterator[Case]]] = {
    "int4": int4_cases,
    "fp8": fp8_cases,
    "moe": moe_cases,
    "decode": decode_cases,
}


def sweep(cases: Iterator[Case], database: Path) -> None:
    """Run each case once, and tune the buckets that it found no winner for."""
    dispatch.configure(db=database)
    for case in cases:
        for runner in case.runners.values():
            runner(0)
    torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as folder:
        dispatch.save_misses(path := Path(folder, "quantized.json"))
        if read_workload(path, print):
            run_sweep(path, database)


def measure(case: Case, rates: Mapping[str, float]) -> dict[str, Any]:
    expected = case.runners["baseline"](0)[: case.tokens].float()
    runners = {}
    for name, runner in case.runners.items():
        try:
            if not (error := float((runner(0)[: case.tokens] - expected).norm() / expected.norm())) < MAX_ERROR:
                raise WrongResultError(f"{case.layer}, {case.tokens} tokens: {name} has an error of {error:.1e}")
            runners[name] = runner
        except Exception as failure:
            if name in ("baseline", "ours"):
                raise
            print(f"left {name} out: {failure}", file=sys.stderr)
    turns = [(turn,) for turn in range(max(len(runner.inputs) for runner in runners.values()))]
    calls = TIMER.calls_for(case.runners["ours"], turns)
    us = dict(zip(runners, device_times(list(runners.values()), calls), strict=True))
    limit_us = 1e6 * max(amount / rates[kind] for kind, amount in case.limits.items())
    return {
        **{"kind": case.kind, "layer": case.layer, "tokens": case.tokens},
        **{"baseline_us": f"{us['baseline']:.1f}", "ours_us": f"{us['ours']:.1f}"},
        **{name: round(us["baseline"] / us[name], 3) for name in us if name != "baseline"},
        "share_of_limit": f"{limit_us / us['ours']:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--part", action="append", choices=PARTS, help="run only these")
    parser.add_argument("--layer", action="append", help=f"for int4 and fp8: N,K or one of {', '.join(LAYERS)}")
    args = parser.parse_args()
    layers = {name: tuple(map(int, LAYERS.get(name, name).split(","))) for name in args.layer or LAYERS}
    if any(len(sizes) != 2 or sizes[0] % 16 or sizes[1] % GROUP for sizes in layers.values()):
        parser.error(f"PyTorch's kernels need an N that is a multiple of 16 and a K of {GROUP}; got {args.layer}")
    print(start(), file=sys.stderr)

    def cases(timed: bool) -> Iterator[Case]:
        """Until they are to be timed, the cases have no peers and are not compiled."""
        return itertools.chain.from_iterable(PARTS[part](layers, timed) for part in args.part or PARTS)

    sweep(cases(timed=False), args.db)
    dispatch.configure(db=args.db, use="kernels")
    rates, speedups = ceilings.measure(describe_gpu(0)), defaultdict(list)
    table = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n")
    table.writeheader()
    for case in cases(timed=True):
        table.writerow(row := measure(case, rates))
        speedups[case.kind].append(row["ours"])
        if case.tokens == 1 and "torch_int4" in row:
            speedups["int4 over PyTorch's int4, 1 token"].append(row["ours"] / row["torch_int4"])
    for kind, values in speedups.items():
        print(f"{kind}: {summarize(values)}", file=sys.stderr)


if __name__ == "__main__":
    main()
