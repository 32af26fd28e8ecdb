"""From a command line's files, shapes and defaults to one task for each bucket."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from autotune.errors import UsageError
from autotune.workloads import presets, values
from autotune.workloads.files import read_workload
from autotune.workloads.task import Task, bucketed
from autotune_kernels.dtypes import FP8
from autotune_kernels.gemm.op import GEMM


def gather(
    files: Sequence[Path],
    shapes: Sequence[str],
    dtype: str | None,
    layout: str | None,
    interpreted: bool,
    note: Callable[[str], object],
) -> list[Task]:
    """`note` hears of everything that was assumed or left out."""
    element = values.dtype(dtype if dtype is not None else "fp16" if interpreted else "bf16")
    order = None if layout is None else values.layout(layout)
    if not files and not shapes:
        if interpreted:
            note("tuning a tiny workload, since the default one would take the interpreter days")
        preset = presets.tiny_workload if interpreted else presets.default_workload
        return bucketed(preset(element if dtype else None, order))
    usual = "NT" if element.name == FP8 else "NN"  # PyTorch takes fp8 in no other.
    tasks = [Task(GEMM, values.shape(shape, element, order or usual)) for shape in shapes]
    assumed = [f"--dtype {element.name}"] * (dtype is None) + [f"--layout {usual}"] * (layout is None)
    if shapes and assumed:
        note(f"assumed {' '.join(assumed)}" + (" (F.linear is NT)" if layout is None and usual == "NN" else ""))
    for path in files:
        tasks += read_workload(path, note, element, order or "NT")
    if not tasks:
        raise UsageError("the workload has no row that can be tuned")
    return bucketed(tasks)


def made_invariant(tasks: Sequence[Task]) -> list[Task]:
    """Only the products have buckets of their own for it."""
    return bucketed(
        replace(task, problem=GEMM.problem(task.problem.fields | {"invariant": True})) if task.op is GEMM else task
        for task in tasks
    )
