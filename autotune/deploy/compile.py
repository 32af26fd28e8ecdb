"""`autotune compile`: building the winners' binaries before they are needed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from autotune.base.errors import UsageError
from autotune.base.text import Note, pluralize
from autotune.replay.compiling import compile_kernels
from autotune.sweep.precompile import precompile
from autotune.winners import layers, published
from autotune.winners.binaries import launches
from autotune.winners.validity import is_stale, unusable_reason
from autotune_kernels.gpu import Gpu
from autotune_kernels.ops import OPS
from tuning_db import Winner

ProgressBar = Callable[[str, int], AbstractContextManager[Callable[[int], object]]]
"""A function that takes a label and a total, shows a bar, and yields the function that sets how much is done."""


def compile_winners(
    databases: Sequence[Path], query: str | None, packages: Sequence[str], progress: ProgressBar, note: Note
) -> bool:
    """Fill Triton's cache for the GPUs that match. Return False if a winner fails, or a GPU has only stale ones."""
    with layers.open_layers(databases) as stores, layers.open_layers(published.layers_below(databases)) as below:
        winners, gpus = layers.winners_in([*stores, *below]), layers.gpus_matching(stores, query)
    gpus = [gpu for gpu in gpus if not gpu.interpreted]
    if query is not None and not gpus:
        raise UsageError(f"--gpu {query} matches only the interpreter, which compiles nothing; name a GPU")
    if not gpus:
        note("nothing to compile: the database has no winners for a GPU")
    complete = True
    for gpu in gpus:
        gpu_winners = [winner for winner in winners if winner.gpu.key == gpu.key]
        built_in = [winner for winner in gpu_winners if is_stale(winner) is not None]
        users = [winner for winner in gpu_winners if is_stale(winner) is None]
        if built_in:
            with progress(f"compiling for {gpu.name}", len(built_in)) as update:
                complete &= _compile_built_ins(gpu, built_in, update, note)
        if users:
            with progress(f"compiling Triton kernels for {gpu.name}", len(users)) as update:
                complete &= compile_kernels(gpu, users, tuple(packages), update, note)
    return complete


def _compile_built_ins(gpu: Gpu, winners: Sequence[Winner], update: Callable[[int], object], note: Note) -> bool:
    current = [winner for winner in winners if is_stale(winner) is False]
    failures = {winner.key: reason for winner in current if (reason := unusable_reason(winner))}
    groups = {winner.key: launches(OPS[winner.op], winner, gpu) for winner in current if winner.key not in failures}
    for key, reasons in precompile(groups, gpu, update).items():
        if reason := next(filter(None, reasons), None):
            failures[key] = reason
    for winner in current:
        if winner.key in failures:
            note(f"failed {winner.op} {winner.bucket}: {failures[winner.key]}")
    note(f"{gpu.name}: compiled {pluralize(len(current) - len(failures), 'winner')} into Triton's cache")
    covered = {(winner.op, winner.bucket) for winner in current}
    if stale := {(winner.op, winner.bucket) for winner in winners if is_stale(winner)} - covered:
        note(f"warning: skipped {pluralize(len(stale), 'bucket')} with only stale winners, which a sweep re-times")
    return not failures and bool(current or not stale)
