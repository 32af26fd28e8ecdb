"""What `autotune sweep` prints in each of its three modes."""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autotune.cli import console
from autotune.cli.console import note
from autotune.errors import UsageError
from autotune.reporting import rows
from autotune.tuning.ledger import Ledger
from autotune.tuning.options import Options
from autotune.tuning.precompile import precompile
from autotune.tuning.sweep import Result, State, obstacle, refuse_slow_interpretation, sweep
from autotune.tuning.targets import Target, other_processes, why_no_gpu
from autotune.workloads.task import Task
from tuning_db import MissingDatabaseError, Store


def announce(targets: Sequence[Target], asked: bool) -> None:
    if targets[0].gpu.interpreted:
        why = "" if asked else f", because {why_no_gpu()}"
        note(f"using cpu-interpreter{why}. It checks the kernels, but its times say nothing about a GPU")


def run(tasks: Sequence[Task], targets: Sequence[Target], options: Options, database: Path) -> bool:
    """False if some bucket has no config that works."""
    refuse_slow_interpretation(tasks, targets[0].gpu)
    results: list[Result] = []
    with Store(database, writable=True) as store:
        for index, target in enumerate(targets):
            share = options
            if options.deadline is not None:  # Each kind of card gets an equal part of what is left.
                now = time.monotonic()
                share = replace(options, deadline=now + (options.deadline - now) / (len(targets) - index))
            results += _run_on(target, tasks, share, store)
    return all(result.state is not State.FAILED for result in results)


def plan(tasks: Sequence[Task], targets: Sequence[Target], options: Options, database: Path) -> None:
    with contextlib.ExitStack() as stack:
        store = None
        with contextlib.suppress(MissingDatabaseError):
            store = stack.enter_context(Store(database))
        for gpu, _ in targets:
            lines, trials = [], 0
            for task in tasks:
                configs = len(task.op.space(task.problem, gpu))
                tuned = store and not options.retune and Ledger(store, gpu).winner(task.op, task.problem)
                remark = obstacle(task, gpu) or (State.KEPT if tuned else "")
                allowance = 0 if remark else options.allowance(configs, gpu.interpreted, task.op.trials)
                lines.append(
                    (
                        task.op.name,
                        task.problem.bucket,
                        str(task.problem),
                        *map(str, (task.count, configs, allowance)),
                        remark,
                    )
                )
                trials += allowance
            console.table(gpu.name, ("op", "bucket", "tuned at", ">calls", ">configs", ">trials", ""), lines)
            note(f"{len(tasks)} buckets, up to {trials} trials; nothing was run or stored")


def compile_(tasks: Sequence[Task], targets: Sequence[Target], options: Options) -> bool:
    """False if some bucket has no config that compiles."""
    complete = True
    for gpu, _ in targets:
        if gpu.interpreted:
            raise UsageError("the interpreter compiles nothing; name a card, as in --gpu a100 --compile-only")
        fit = []
        for task in tasks:
            if reason := obstacle(task, gpu):
                note(f"skipped {task}: {reason}")
            else:
                fit.append(task)
        with console.progress(f"compiling for {gpu.name}", len(fit)) as update:
            failures = precompile(fit, gpu, options, update)
        lines = []
        for task, outcomes in failures.items():
            reasons = [outcome.reason or "" for outcome in outcomes if outcome]
            lines.append(
                (
                    task.op.name,
                    task.problem.bucket,
                    str(len(outcomes) - len(reasons)),
                    str(len(reasons)),
                    "".join(reasons[:1]),
                )
            )
            complete &= len(reasons) < len(outcomes)
        console.table(f"{gpu.name} (sm{gpu.capability})", ("op", "bucket", ">compiled", ">failed", ""), lines)
    note("the kernels are in Triton's cache; nothing was timed or stored")
    return complete


def _run_on(target: Target, tasks: Sequence[Task], options: Options, store: Store) -> list[Result]:
    gpu, started, shared = target.gpu, time.monotonic(), _warn_if_shared(target)
    total, unit = (
        (len(tasks), "buckets") if options.deadline is None else (max(1, options.deadline - started), "seconds")
    )
    with console.progress(f"{gpu.name}, {unit}", total) as update:
        results = sweep(tasks, target, store, options, lambda share: update(share * total))
    states = Counter(result.state for result in results)
    for result in results:
        if result.note:
            note(f"{result.state} {result.task}: {result.note}")
    if not states.keys() - {State.KEPT, State.SKIPPED}:
        kept = f"{states[State.KEPT]} of {len(tasks)} buckets are already tuned on {gpu.name}"
        note(f"nothing to do: {kept}" + ("; --retune searches again" if states[State.KEPT] else ""))
        return results
    if not shared:
        _warn_if_shared(target)
    _summarise(results, gpu.name)
    counts = ", ".join(f"{count} {state}" for state, count in states.items())
    trials = sum(result.trials for result in results)
    note(f"{counts}; {trials} trials in {time.monotonic() - started:.0f} s; stored in {store.path}")
    if states[State.UNREACHED]:
        advice = "the same command goes on with the rest" if trials else "starting up took all of it; allow more"
        note(f"the budget ran out: {advice}")
    return results


def _summarise(results: Sequence[Result], gpu: str) -> None:
    winners = [result.winner for result in results if result.winner]
    if winners:
        console.table(rows.heading(gpu), rows.COLUMNS, map(rows.cells, winners))
    if gains := [winner.gain for winner in winners if winner.gain]:
        won = sum(winner.beats_torch for winner in winners)
        print(f"geomean x{statistics.geometric_mean(gains):.2f}; ahead of PyTorch in {won} of {len(gains)} buckets")
    if noisy := sum(winner.noisy for winner in winners):
        note(f"warning: {noisy} play-offs stayed too noisy to decide; repeat them with --retune on a quiet GPU")


def _warn_if_shared(target: Target) -> bool:
    if others := other_processes(target):
        note(
            f"warning: {others} other process{'es are' if others > 1 else ' is'} using this GPU, which disturbs timing"
        )
    return bool(others)
