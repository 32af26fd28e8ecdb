"""Whole `transformers` models with and without our kernels: compiled, or with --eager in eager mode. Prints CSV.

Every scenario is recorded with `autotune record`, and all are swept into one database. Then a process for each scenario
compiles its variants, each from an empty Inductor cache. The processes compile the same variant at the same time, and
take turns whenever Inductor benchmarks. When all are ready, one process at a time has the GPU, and its variants take
turns, each timed by the wall clock from an idle GPU to an idle GPU.

A speedup is the baseline's median time over the variant's. An error is the norm of the difference from the baseline's
result, over that result's norm. A compile time is that of the first step, less any wait for the GPU.
"""

import argparse
import contextlib
import csv
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._inductor.runtime.benchmarking import benchmarker
from torch._inductor.utils import fresh_cache

import autotune
from autotune import dispatch
from common import start
from scenarios import SCENARIOS, Scenario

TURNS, TURN_SECONDS, WARM_STEPS = 9, 0.1, 2
VARIANTS: dict[str, Any] = {"ours": {"backend": "autotune"}, "max_autotune": {"mode": "max-autotune-no-cudagraphs"}}
"""What each variant passes to `torch.compile`."""
AUTOTUNE = sys.executable, "-m", "autotune"
COLUMNS = (
    *("scenario", "cuda_graph", "variant", "baseline_ms", "speedup", "logits_error", "gradients_error"),
    *("baseline_compile_s", "compile_s", "memory_ratio"),
)

Setting = Callable[[], AbstractContextManager[Any]]


def record_and_sweep(names: Sequence[str], database: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.json" for name in names]
        # One at a time: Inductor times whether to pad a matmul, and a disturbed timing would record the wrong shape.
        for name, file in zip(names, files, strict=True):
            program = sys.executable, Path(__file__).with_name("scenarios.py"), name
            environment = os.environ | {"AUTOTUNE_PRECISION": SCENARIOS[name].precision or ""}
            subprocess.run([*AUTOTUNE, "record", "-o", file, "--", *program], env=environment, check=True)
        subprocess.run([*AUTOTUNE, "sweep", *files, "--db", database], stdout=sys.stderr, check=True)


class SharedGpu:
    """Keeps the scenarios' processes from disturbing each other's timings, including those that Inductor takes."""

    def __init__(self, manager: Any, processes: int) -> None:
        self.lock, self._barrier = manager.RLock(), manager.Barrier(processes)
        self.waited_seconds, self._stages = 0.0, 0

    def guard_inductor(self) -> None:
        benchmark = benchmarker.benchmark_gpu

        def benchmark_alone(run: Callable[[], object], *args: Any, **kwargs: Any) -> Any:
            run()  # A first run may compile, which the other processes need not wait for.
            asked = time.perf_counter()
            with self.lock:
                self.waited_seconds += time.perf_counter() - asked
                return benchmark(run, *args, **kwargs)

        benchmarker.benchmark_gpu = benchmark_alone  # type: ignore[method-assign]

    def wait_for_stage(self, stage: int) -> None:
        """Return once every process has built this many variants, or has failed."""
        while self._stages <= stage:
            self._barrier.wait()
            self._stages += 1


class Variant:
    """One way to run a scenario, warmed up and ready to be timed."""

    def __init__(self, step: Callable[[], list[Tensor]], setting: Setting, gpu: SharedGpu) -> None:
        self.step, self.setting, gpu.waited_seconds = step, setting, 0.0
        with setting(), fresh_cache(delete=False):
            del os.environ["TRITON_CACHE_DIR"]  # As by default, our kernels come from the cache that the sweep filled.
            self.first_seconds = seconds_per_step(step, 1) - gpu.waited_seconds
            with gpu.lock:
                seconds_per_step(step, WARM_STEPS)
                torch.cuda.reset_peak_memory_stats()
                torch.manual_seed(0)  # Every variant then drops out the same elements.
                self.results = [result.cpu() for result in step()]
                self.peak_bytes = torch.cuda.max_memory_allocated()

    def runner(self, graphed: bool) -> Callable[[], object]:
        if not graphed:
            return self.step
        with self.setting(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.step()
        return graph.replay


def seconds_per_step(step: Callable[[], object], steps: int) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) / steps


def build_variants(scenario: Scenario, wanted: Collection[str], gpu: SharedGpu) -> dict[str, Variant]:
    dispatch.configure(precision=scenario.precision)
    model, step = scenario.build()
    models: dict[str, tuple[Any, Setting]]
    if scenario.compiled:
        # The compiler's own start-up would otherwise count against whichever variant comes first.
        weight = torch.ones(8, 8, device="cuda", requires_grad=True)
        torch.compile(lambda x: (x @ x).sin().sum())(weight).backward()
        options = {"baseline": {}, **VARIANTS}
        models = {name: (torch.compile(model, **options[name]), contextlib.nullcontext) for name in options}
        models |= {"ours": (torch.compile(model), autotune.enable)} if scenario.enabled else {}
    else:
        models = {"baseline": (model, contextlib.nullcontext), "ours": (scenario.prepare(model), autotune.enable)}
    variants = {}
    for stage, name in enumerate(name for name in ("baseline", *wanted) if name in models):
        gpu.wait_for_stage(stage)
        runs, setting = models[name]
        variants[name] = Variant(functools.partial(step, runs), setting, gpu)
    return variants


def time_variants(variants: dict[str, Variant], graphed: bool, profiles: Path | None, label: str) -> dict[str, float]:
    runners = {name: variant.runner(graphed) for name, variant in variants.items()}
    samples: dict[str, list[float]] = {name: [] for name in variants}
    for _ in range(TURNS):
        for name, run in runners.items():
            with variants[name].setting():
                steps = max(1, round(TURN_SECONDS / seconds_per_step(run, WARM_STEPS)))
                samples[name].append(seconds_per_step(run, steps))
    for name, run in runners.items() if profiles else ():
        with (
            variants[name].setting(),
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
        ):
            seconds_per_step(run, 1)
        kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
        lines = (f"{kernel.device_time_total:10.1f} us {kernel.count:4} x {kernel.key[:100]}" for kernel in kernels)
        with profiles.open("a") as file:  # type: ignore[union-attr]
            print(f"\n{label}, {name}", *lines, sep="\n", file=file)
    return {name: statistics.median(times) for name, times in samples.items()}


def error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> str:
    if not actual:
        return ""
    first, second = (torch.cat([x.float().flatten() for x in results]) for results in (actual, expected))
    return f"{(first - second).norm() / second.norm():.1e}"


def measure(name: str, args: argparse.Namespace, gpu: SharedGpu) -> list[dict[str, Any]]:
    scenario = SCENARIOS[name]
    try:
        torch.cuda.set_stream(torch.cuda.Stream())
        dispatch.configure(db=args.db)
        gpu.guard_inductor()
        variants = build_variants(scenario, args.variant or VARIANTS, gpu)
    finally:
        gpu.wait_for_stage(1 + len(VARIANTS))
    with gpu.lock:
        times = [
            time_variants(variants, graphed, args.profiles, f"{name} graph={graphed}") for graphed in scenario.graphs
        ]
    baseline = variants.pop("baseline")
    return [
        {
            "scenario": name,
            "cuda_graph": graphed,
            "variant": label,
            "baseline_ms": f"{1e3 * seconds['baseline']:.3f}",
            "speedup": f"{seconds['baseline'] / seconds[label]:.3f}",
            "logits_error": error(variant.results[:1], baseline.results[:1]),
            "gradients_error": error(variant.results[1:], baseline.results[1:]),
            "baseline_compile_s": f"{baseline.first_seconds:.1f}" * scenario.compiled,
            "compile_s": f"{variant.first_seconds:.1f}" * scenario.compiled,
            "memory_ratio": f"{variant.peak_bytes / baseline.peak_bytes:.3f}",
        }
        for graphed, seconds in zip(scenario.graphs, times, strict=True)
        for label, variant in variants.items()
    ]


def measure_all(names: Sequence[str], args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(names), context) as pool:
        gpu = SharedGpu(manager, len(names))
        futures = [pool.submit(measure, name, args, gpu) for name in names]
        for name, future in zip(names, futures, strict=True):
            if failure := future.exception():
                print(f"{name} failed:", failure, failure.__cause__, file=sys.stderr)
            else:
                yield from future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", type=Path, required=True)
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="run only these")
    parser.add_argument("--eager", action="store_true", help="run the eager scenarios instead of the compiled ones")
    parser.add_argument("--swept", action="store_true", help="the database already has the winners")
    parser.add_argument("--variant", action="append", choices=VARIANTS, help="compare only these with the baseline")
    parser.add_argument("--profiles", type=Path, help="list each variant's kernels and their times in this file")
    args = parser.parse_args()
    names = args.scenario or [name for name, scenario in SCENARIOS.items() if scenario.compiled != args.eager]
    if not args.swept and "ours" in (args.variant or VARIANTS):
        record_and_sweep(names, args.db)
    print(f"{start()}, transformers {transformers.__version__}", file=sys.stderr)
    table = csv.DictWriter(sys.stdout, COLUMNS, lineterminator="\n")
    table.writeheader()
    table.writerows(measure_all(names, args))


if __name__ == "__main__":
    main()
