"""`autotune sweep`."""

import time
from typing import Annotated

from typer import Exit, Option

from autotune.cli.arguments import Database, Dtype, Files, GpuName, Layout, Model, Ranks, Shapes, Tokens, Train
from autotune.cli.console import note
from autotune.errors import UsageError
from autotune.tuning.options import DEFAULT_TRIALS, Options, Sampler

_STARTED = time.monotonic()
EXIT_SECONDS = 1.0
"""What a budget keeps for starting Python before this clock, and for closing down after the deadline."""


def sweep(
    files: Files = None,
    model: Model = None,
    tp: Ranks = None,
    train: Train = False,
    tokens: Tokens = None,
    shape: Shapes = None,
    dtype: Dtype = None,
    layout: Layout = None,
    invariant: Annotated[bool, Option("--invariant", help="Tune for the setting of that name.")] = False,
    gpu: GpuName = None,
    trials: Annotated[int | None, Option(min=1, help=f"For each bucket. Default: {DEFAULT_TRIALS}.")] = None,
    sampler: Annotated[Sampler, Option(help="How configs are proposed.")] = Sampler.GUIDED,
    budget: Annotated[str | None, Option(help="Spend this long, such as 10m, where calls x time is largest.")] = None,
    retune: Annotated[bool, Option("--retune", help="Search again in buckets that have a winner.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the buckets and their spaces. Needs no GPU.")] = False,
    compile_only: Annotated[bool, Option("--compile-only", help="Only fill Triton's cache. Needs no GPU.")] = False,
    db: Database = None,
) -> None:
    """Tune a workload and store the winners.

    With no files, model or shapes, tunes Llama-3.1-8B's and GPT-2's layers, some square products, and common
    pointwise calls and reductions. A sweep that was stopped resumes when you run it again.

    Example: autotune sweep --shape 16x4096x4096 --layout NT
    """
    from autotune.workloads.values import seconds

    if dry_run and compile_only:
        raise UsageError("--dry-run and --compile-only exclude each other; pass one")
    deadline = None if budget is None else _STARTED + seconds(budget) - EXIT_SECONDS
    options = Options(sampler, trials, deadline, retune)
    try:
        from autotune.cli import sweeping
        from autotune.settings import databases
        from autotune.tuning.targets import find_targets
        from autotune.workloads.request import gather, made_invariant, model_request

        named = model_request(model, tp, train, tokens)
        targets = find_targets(gpu, must_run=not (dry_run or compile_only))
        sweeping.announce(targets, asked=gpu is not None)
        tasks = gather(files or [], shape or [], dtype, layout, targets[0].gpu.interpreted, note, named)
        tasks = made_invariant(tasks) if invariant else tasks
        if dry_run:
            sweeping.plan(tasks, targets, options, databases(db)[0])
        elif compile_only:
            raise Exit(0 if sweeping.compile_(tasks, targets, options) else 1)
        else:
            raise Exit(0 if sweeping.run(tasks, targets, options, databases(db)[0]) else 1)
    except KeyboardInterrupt:
        note("interrupted; finished trials are stored, and the same command resumes")
        raise Exit(130) from None
