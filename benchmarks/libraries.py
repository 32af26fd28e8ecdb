"""Libraries' Triton kernels with and without `record`, `sweep` and `run`, each from an empty Triton cache. Prints CSV.

The baseline is the library as installed, with TRITON_CACHE_AUTOTUNING=1. A step is a forward and a backward pass, and
its device time is the sum of its kernels' times. Only the Triton kernels of the recording are swept.

  first_step_s, sweep_s   the wall time of the baseline's first step, and of our sweep
  benchmarks              how many configs Triton benchmarks under `enable()`, at the recorded and the unseen lengths
  speedup, widened        the baseline's device time of a warm step over ours, without and with `sweep --widen`
  unseen                  the same at unseen lengths, against a baseline that is tuned anew for each
  host_share              our host time of a warm launch, as a share of Triton's
"""

import argparse
import contextlib
import csv
import functools
import gc
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch.nn import functional
from triton.runtime import Autotuner

import autotune
from autotune import dispatch
from autotune.measure import timing
from common import start

Step = Callable[[], object]

RECORDED_LENGTHS, HOST_LENGTH = (8192, 2048), 256
UNSEEN_LENGTHS = random.Random(0).sample(range(1024, 16384), 20)
ROUNDS, STEPS = 5, 5
RETUNING_MS = 20
"""At an unseen length, the baseline times each config for this long. Triton's default is 100."""
IMPORTS = "--import", "fla", "--import", "liger_kernel"


def _randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def _step(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Step:
    def step() -> object:
        output = forward(*(x.requires_grad_() for x in inputs))
        return torch.autograd.grad(output, inputs, output)

    return step


def _packed_sequences(length: int) -> torch.Tensor:
    return torch.tensor([0, *sorted(random.Random(length).sample(range(1, length), 5)), length], device="cuda")


def gated_delta_rule(length: int) -> Step:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    run = functools.partial(chunk_gated_delta_rule, cu_seqlens=_packed_sequences(length), use_qk_l2norm_in_kernel=True)
    gates, beta = functional.logsigmoid(_randn(1, length, 16).float()), _randn(1, length, 16).sigmoid()
    return _step(lambda *inputs: run(*inputs)[0], *(_randn(1, length, 16, 128) for _ in "qkv"), gates, beta)


def gla(length: int) -> Step:
    from fla.ops.gla import chunk_gla

    run = functools.partial(chunk_gla, cu_seqlens=_packed_sequences(length))
    gates = functional.logsigmoid(_randn(1, length, 16, 128)) / 16
    return _step(lambda *inputs: run(*inputs)[0], *(_randn(1, length, 16, 128) for _ in "qkv"), gates)


def liger_dyt(length: int) -> Step:
    from liger_kernel.ops.dyt import LigerDyTFunction

    return _step(LigerDyTFunction.apply, _randn(length, 4096), _randn(1), _randn(4096), _randn(4096))


def liger_moe(length: int) -> Step:
    """The sizes are those of Qwen3-30B-A3B."""
    from liger_kernel.ops.fused_moe import LigerFusedMoEFunction

    weights, ids = _randn(length, 128).softmax(-1).topk(8)
    experts = _randn(128, 2 * 768, 2048) / 45, _randn(128, 2048, 768) / 28

    def forward(x: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor, weights: torch.Tensor) -> Any:
        return LigerFusedMoEFunction.apply(x, gate_up, down, ids.int(), weights)

    return _step(forward, _randn(length, 2048), *experts, weights)


SCENARIOS = {function.__name__: function for function in (gated_delta_rule, gla, liger_dyt, liger_moe)}


@functools.cache
def _autotuners() -> list[Any]:
    return [value for value in gc.get_objects() if issubclass(type(value), Autotuner)]


@contextlib.contextmanager
def tuned_by(database: Path | None) -> Iterator[None]:
    """Use a database's winners or, without one, Triton's choices. Neither sees what the other has cached."""
    for tuner in _autotuners():
        tuner.cache.clear()
    dispatch.configure(db=database)
    with autotune.enable() if database else contextlib.nullcontext():
        yield


def device_us(step: Step) -> float:
    step()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    return float(sum(kernel.device_time_total for kernel in profile.key_averages())) / STEPS


def speedups(step: Step, databases: list[Path]) -> list[float]:
    samples: dict[Path | None, list[float]] = {database: [] for database in (None, *databases)}
    for _ in range(ROUNDS):
        for database, times in samples.items():
            with tuned_by(database):
                times.append(device_us(step))
    baseline, *others = map(statistics.median, samples.values())
    return [baseline / other for other in others]


def _retuning_bench(launch: Step, quantiles: Any) -> Any:
    return triton.testing.do_bench(launch, warmup=RETUNING_MS / 4, rep=RETUNING_MS, quantiles=quantiles)


def speedup_over_retuning(step: Step, database: Path) -> float:
    with tuned_by(None), contextlib.ExitStack() as stack:
        for tuner in _autotuners():
            stack.enter_context(mock.patch.object(tuner, "cache_results", False))
            stack.enter_context(mock.patch.object(tuner, "do_bench", _retuning_bench))
        baseline = device_us(step)
    with tuned_by(database):
        return baseline / device_us(step)


def host_share(step: Step, database: Path) -> float:
    with tuned_by(None), mock.patch.object(Autotuner, "run", autospec=True, side_effect=Autotuner.run) as spy:
        step()
    launches = [functools.partial(_launch, *call.args, **call.kwargs) for call in spy.call_args_list]
    totals = []
    for choice in (database, None):
        with tuned_by(choice):
            for launch in launches * 3:
                launch()
            totals.append(sum(map(statistics.median, timing.host_us(launches, (), calls=50, rounds=ROUNDS))))
    return totals[0] / totals[1]


def _launch(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return Autotuner.run(tuner, *args, **kwargs)


def record_and_sweep(name: str, folder: Path) -> float:
    """Fill `plain.db` and `widened.db`, and return the plain sweep's seconds. It starts from an empty Triton cache."""
    work, plain, widened = folder / "work.json", folder / "plain.db", folder / "widened.db"

    def command(*args: Any, cache: str) -> float:
        started, environment = time.perf_counter(), os.environ | {"TRITON_CACHE_DIR": str(folder / cache)}
        subprocess.run([sys.executable, "-m", "autotune", *args], env=environment, stdout=sys.stderr, check=True)
        return time.perf_counter() - started

    command("record", "-o", work, "--", sys.executable, __file__, "--play", name, cache="recording")
    recording = json.loads(work.read_text())
    work.write_text(json.dumps(recording | {"calls": [call for call in recording["calls"] if "kernel" in call]}))
    seconds = command("sweep", work, *IMPORTS, "--db", plain, cache="sweep")
    widened.write_bytes(plain.read_bytes())
    command("sweep", work, *IMPORTS, "--widen", "--db", widened, cache="sweep")
    return seconds


def first_step_seconds(name: str) -> float:
    step, started = SCENARIOS[name](RECORDED_LENGTHS[0]), time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def count_benchmarks(name: str, database: Path) -> int:
    with (
        tuned_by(database),
        mock.patch.object(Autotuner, "check_disk_cache", _benchmark),
        mock.patch.object(Autotuner, "_bench", autospec=True, side_effect=Autotuner._bench) as benchmarks,
    ):
        for length in (*RECORDED_LENGTHS, *UNSEEN_LENGTHS):
            SCENARIOS[name](length)()
    return benchmarks.call_count


def measure(name: str, folder: Path, retuned: int) -> dict[str, Any]:
    make_step, plain = SCENARIOS[name], folder / "plain.db"
    times = {"sweep_s": record_and_sweep(name, folder), "first_step_s": first_step_seconds(name)}
    benchmarks = count_benchmarks(name, plain)
    speedup, widened = speedups(make_step(RECORDED_LENGTHS[0]), [plain, folder / "widened.db"])
    unseen = [speedup_over_retuning(make_step(length), plain) for length in UNSEEN_LENGTHS[:retuned]]
    return {
        "scenario": name,
        **{column: f"{seconds:.1f}" for column, seconds in times.items()},
        "benchmarks": benchmarks,
        "speedup": f"{speedup:.3f}",
        "widened": f"{widened:.3f}",
        "unseen": unseen and f"{statistics.geometric_mean(unseen):.3f}",
        "host_share": f"{host_share(make_step(HOST_LENGTH), plain):.2f}",
    }


def _benchmark(_tuner: Any, _key: Any, _configs: Any, benchmark: Callable[[], None]) -> bool:
    """Stand in for Triton's disk cache, which would hide a launch that found no winner."""
    benchmark()
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="run only these")
    parser.add_argument("--retuned", type=int, default=2, help="at how many unseen lengths to tune the baseline anew")
    parser.add_argument("--play", choices=SCENARIOS, help="only run this scenario's steps, to be recorded")
    args = parser.parse_args()
    if args.play:
        for length in RECORDED_LENGTHS:
            SCENARIOS[args.play](length)()
        return
    print(start(), file=sys.stderr)
    table = csv.writer(sys.stdout, lineterminator="\n")
    for number, name in enumerate(args.scenario or SCENARIOS):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TRITON_CACHE_DIR=f"{folder}/baseline", TRITON_CACHE_AUTOTUNING="1")
            _autotuners.cache_clear()
            row = measure(name, Path(folder), args.retuned)
        table.writerows([row.values()] if number else [row.keys(), row.values()])
        sys.stdout.flush()


if __name__ == "__main__":
    main()
