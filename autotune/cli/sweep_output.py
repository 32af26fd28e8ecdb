"""The three modes of `autotune sweep` and their output. This module is slow to import, so `--help` does not."""

import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from autotune.base.task import Task
from autotune.base.text import pluralize
from autotune.cli import console
from autotune.cli.console import note
from autotune.replay.importing import KernelImporter
from autotune.report import rows
from autotune.search.options import Options
from autotune.sweep import dry_run
from autotune.sweep.driver import BucketResult, State, sweep
from autotune.sweep.skipping import refuse_slow_interpretation
from autotune.sweep.targets import Platform, Target, by_platform, other_processes, why_no_gpu
from autotune.winners import layers
from autotune.winners.validity import TRITON
from tuning_db import Store


def print_targets(targets: Sequence[Target], query: str | None, *, on_ray: bool, must_run: bool) -> None:
    if targets[0].gpu.interpreted:
        why = "" if query else f", because {'the cluster has no GPU' if on_ray else why_no_gpu()}"
        note(f"using cpu-interpreter{why}. It checks the kernels, but its times say nothing about a GPU")
    if len(targets) > 1 and must_run:
        for platform, workers in by_platform(targets).items():
            note(f"{_platform_name(platform)}: {pluralize(len(workers), 'worker')}")


def plan(
    tasks: Sequence[Task],
    prepare: KernelImporter,
    targets: Sequence[Target],
    options: Options,
    databases: Sequence[Path],
) -> None:
    with layers.open_layers(databases, missing_ok=True) as stores:
        for platform, (target, *_) in by_platform(targets).items():
            buckets = dry_run.plan(prepare(tasks, target), platform, options, stores)
            lines = [
                (task.op.name, task.problem.bucket, *map(str, (task.problem, task.count, configs, trials)), remark)
                for task, configs, trials, remark in buckets
            ]
            console.table(platform.gpu.name, ("op", "bucket", "tuned at", ">calls", ">configs", ">trials", ""), lines)
            trials = sum(bucket.trials for bucket in buckets)
            note(f"{len(tasks)} buckets, up to {trials} trials; nothing was run or stored")


def compile_only(tasks: Sequence[Task], prepare: KernelImporter, targets: Sequence[Target], options: Options) -> bool:
    """Fill Triton's cache. Return False if some bucket has no config that compiles."""
    failed = False
    for (gpu, _), (target, *_) in by_platform(targets).items():
        with console.progress(f"compiling for {gpu.name}", len(tasks)) as update:
            buckets = dry_run.compile_only(prepare(tasks, target), gpu, options, update)
        lines = []
        for task, compiled, failures, skip_reason in buckets:
            if skip_reason:
                note(f"skipped {task}: {skip_reason}")
            else:
                counts = str(compiled), str(len(failures))
                lines.append((task.op.name, task.problem.bucket, *counts, "".join(failures[:1])))
        console.table(f"{gpu.name} (sm{gpu.capability})", ("op", "bucket", ">compiled", ">failed", ""), lines)
        failed |= any(bucket.failed for bucket in buckets)
    note("the kernels are in Triton's cache; nothing was timed or stored")
    return not failed


def run(
    tasks: Sequence[Task],
    prepare: KernelImporter,
    targets: Sequence[Target],
    options: Options,
    databases: Sequence[Path],
) -> bool:
    """Tune the tasks and print the winners. Return False if some bucket has no config that works."""
    refuse_slow_interpretation(tasks, targets[0].gpu)
    started, platforms = time.monotonic(), by_platform(targets)
    quiet = [target for target in targets if not _warn_if_shared(target)]
    total, unit = (
        (len(tasks) * len(platforms), "buckets")
        if options.deadline is None
        else (max(1, options.deadline - started), "seconds")
    )
    with (
        layers.open_lower_layers(databases) as below,
        Store(databases[0], writable=True) as store,
        console.progress(unit, total) as update,
    ):
        results = sweep(
            tasks,
            targets,
            store,
            options,
            below=below,
            importer=prepare,
            progress=lambda done: update(done * total),
            note=note,
        )
    tuned = [
        _print_winners(
            [result for result in results if result.platform == platform], platform, several=len(platforms) > 1
        )
        for platform in platforms
    ]
    if any(tuned):
        for target in quiet:
            _warn_if_shared(target)
        _print_totals(results, time.monotonic() - started, store.path)
    return all(result.state is not State.FAILED for result in results)


def _platform_name(platform: Platform) -> str:
    return f"{platform.gpu.name} with Triton {platform.triton}"


def _print_winners(results: Sequence[BucketResult], platform: Platform, several: bool) -> bool:
    """Print one platform's winners. Return False if there was nothing to do."""
    skipped_kernels = defaultdict[str, list[str]](list)  # A library may have hundreds of buckets, with one reason.
    for result in results:
        if result.note and result.state is State.SKIPPED and not result.task.op.built_in:
            skipped_kernels[result.note].append(result.task.op.name)
        elif result.note:
            note(f"{result.state} {result.task}: {result.note}")
    for reason, names in skipped_kernels.items():
        note(f"skipped {pluralize(len(names), 'bucket')} of {', '.join(dict.fromkeys(names))}: {reason}")
    states = Counter(result.state for result in results)
    if not states.keys() - {State.KEPT, State.SKIPPED}:
        kept = f"{states[State.KEPT]} of {len(results)} buckets are already tuned on {_platform_name(platform)}"
        note(f"nothing to do: {kept}" + ("; --retune searches again" if states[State.KEPT] else ""))
        return False
    winners = [result.winner for result in results if result.winner]
    if winners:
        title = rows.heading(platform.gpu.name) + f", Triton {platform.triton}" * several
        console.table(title, rows.COLUMNS, map(rows.cells, winners))
    if speedups := [winner.gain for winner in winners if winner.gain]:
        won = sum(winner.beats_torch for winner in winners if winner.gain)
        geomean = statistics.geometric_mean(speedups)
        print(f"geomean x{geomean:.2f}; faster than PyTorch in {won} of {len(speedups)} buckets")
    if noisy := sum(winner.noisy for winner in winners):
        note(f"warning: noisy timings in {pluralize(noisy, 'bucket')}; repeat them with --retune on a quiet GPU")
    if platform.triton != TRITON:
        note(f"these winners apply under Triton {platform.triton}, and are stale here, under Triton {TRITON}")
    return True


def _print_totals(results: Sequence[BucketResult], seconds: float, database: Path) -> None:
    states, trials = Counter(result.state for result in results), sum(result.trials for result in results)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    note(f"{counts}; {trials} trials in {seconds:.0f} s; stored in {database}")
    if states[State.UNREACHED]:
        advice = "the same command goes on with the rest" if trials else "starting up took all of it; allow more"
        note(f"the budget ran out: {advice}")


def _warn_if_shared(target: Target) -> bool:
    if others := other_processes(target):
        processes = f"{others} other process{'es are' if others > 1 else ' is'}"
        note(f"warning: {processes} using GPU {target.device}, which disturbs timing")
    return bool(others)
