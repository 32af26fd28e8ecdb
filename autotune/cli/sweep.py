"""`autotune sweep`."""

import contextlib
import time
from typing import Annotated

from typer import Exit, Option

from autotune.base.errors import UsageError
from autotune.cli.arguments import (
    Database,
    Dtype,
    Files,
    GpuName,
    Imports,
    Invariant,
    Layout,
    Model,
    Shapes,
    TensorParallel,
    Tokens,
    Train,
)
from autotune.cli.console import note
from autotune.search.options import Options, Sampler

_STARTED = time.monotonic()
EXIT_SECONDS = 1.0
"""A budget sets this aside for starting Python before the clock above, and for shutting down after the deadline."""


def sweep(
    files: Files = None,
    model: Model = None,
    tp: TensorParallel = None,
    train: Train = False,
    tokens: Tokens = None,
    shape: Shapes = None,
    dtype: Dtype = None,
    layout: Layout = None,
    invariant: Invariant = False,
    imports: Imports = None,
    widen: Annotated[
        bool, Option("--widen", help="Search past the configs that a recorded Triton kernel's author has listed.")
    ] = False,
    gpu: GpuName = None,
    trials: Annotated[
        int | None,
        Option(
            min=1,
            help="Trials per bucket. Default: 12 to 48 on a GPU, by op; no limit with --budget.",
        ),
    ] = None,
    sampler: Annotated[Sampler, Option(help="How configs are proposed.")] = Sampler.GUIDED,
    budget: Annotated[str | None, Option(help="Spend this long, such as 10m, where calls x time is largest.")] = None,
    retune: Annotated[bool, Option("--retune", help="Search again in buckets that have a winner.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the buckets and their spaces. Needs no GPU.")] = False,
    compile_only: Annotated[bool, Option("--compile-only", help="Only fill Triton's cache. Needs no GPU.")] = False,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Use a Ray cluster's GPUs, as in ray://head:10001.")
    ] = None,
    db: Database = None,
) -> None:
    """Tune a workload and store the winners.

    With no files, model or shapes, tunes Llama-3.1-8B's and GPT-2's layers, some square matmuls, and common
    pointwise calls and reductions. Every GPU that matches is used. A sweep that was stopped resumes when you run it
    again.

    Example: autotune sweep --shape 16x4096x4096 --layout NT
    """
    from autotune.workloads.values import seconds

    if dry_run and compile_only:
        raise UsageError("--dry-run and --compile-only exclude each other; pass one")
    if ray is not None and compile_only:
        raise UsageError("--compile-only fills this machine's cache, so it takes no --ray")
    deadline = None if budget is None else _STARTED + seconds(budget) - EXIT_SECONDS
    options = Options(sampler, trials, deadline, retune, ceilings=True)
    try:
        from autotune.base.settings import databases
        from autotune.cli import sweep_output
        from autotune.replay.importing import KernelImporter
        from autotune.sweep.ray import hold_gpus
        from autotune.sweep.targets import find_targets
        from autotune.workloads.request import gather_tasks, model_request, to_invariant

        model_spec = model_request(model, tp, train, tokens)
        must_run = not (dry_run or compile_only)
        with (
            contextlib.nullcontext(find_targets(gpu, must_run=must_run)) if ray is None else hold_gpus(ray, gpu, note)
        ) as targets:
            sweep_output.print_targets(targets, gpu, on_ray=ray is not None, must_run=must_run)
            tasks = gather_tasks(files or [], shape or [], dtype, layout, targets[0].gpu.interpreted, note, model_spec)
            tasks = to_invariant(tasks) if invariant else tasks
            prepare = KernelImporter(tuple(imports or ()), widen, note)
            if dry_run:
                sweep_output.plan(tasks, prepare, targets, options, databases(db))
            elif compile_only:
                raise Exit(0 if sweep_output.compile_only(tasks, prepare, targets, options) else 1)
            else:
                raise Exit(0 if sweep_output.run(tasks, prepare, targets, options, databases(db)) else 1)
    except KeyboardInterrupt:
        note("interrupted; finished trials are stored, and the same command resumes")
        raise Exit(130) from None
