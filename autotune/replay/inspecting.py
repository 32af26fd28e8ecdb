"""Comparing a recorded launch with the kernel as it is now, and pruning its configs. This runs in a child process."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from autotune.base.process import describe
from autotune.replay.op import RecordedKernel
from autotune.replay.problem import TUNE_IN_PROGRAM, RecordedLaunch
from autotune.user_kernels.errors import NeedsTensorsError
from autotune.user_kernels.problem import UserConfig
from autotune.user_kernels.recorded import contents
from autotune.user_kernels.recorded.grids import Grid
from autotune.user_kernels.recorded.locating import KernelChangedError, UnreplayableError, find, importer_for
from autotune.user_kernels.recorded.replaying import META, Replay, on_meta_tensors
from autotune.user_kernels.widening import widen


class Inspection(NamedTuple):
    fingerprint: str
    candidates: tuple[UserConfig, ...]
    searches: bool
    widened: tuple[UserConfig, ...]


def import_kernels(locations: Sequence[str], packages: Sequence[str]) -> None:
    for location in locations:
        find(location, importer_for(packages))


def inspect_launch(op: RecordedKernel, launch: RecordedLaunch, widens: bool, index: int | None) -> Inspection | str:
    """Return what the kernel makes of the launch, or why that fails. `index` is the GPU that is being tuned for."""
    try:
        try:
            with on_meta_tensors():
                return _inspect(op, launch, widens, META)
        except NeedsTensorsError:
            return _inspect(op, launch, widens, torch.device("cpu" if index is None else f"cuda:{index}"))
    except ImportError as error:
        return f"it cannot be imported ({describe(error)}); set PYTHONPATH as the program does"
    except KernelChangedError as error:
        return f"it has changed since it was recorded ({error}); record the program again"
    except Exception as error:
        reason = str(error) if isinstance(error, UnreplayableError) else describe(error)
        return f"it cannot be replayed ({reason}); {TUNE_IN_PROGRAM}"


def _inspect(op: RecordedKernel, launch: RecordedLaunch, widens: bool, device: torch.device) -> Inspection:
    grid = Grid(launch.entry["grid"])
    replay = Replay.of(str(op.location), launch.entry["signature"], importer_for(op.packages), device, grid)
    if device != META and launch.indices is not None:
        contents.fill(replay.arguments, launch.entry["contents"], launch.indices)
    kernel, candidates = replay.kernel, replay.kernel.prune(replay.launch)
    passed = {*replay.launch.arguments, *kernel.heuristics, *candidates[0].knobs}
    if len(replay.launch.args) > len(kernel.parameters) or kernel.parameters.keys() - passed:
        raise KernelChangedError("it has other parameters")
    # A winner is stored under the recorded name and key, so with others no launch would find it. The dtypes may
    # differ, since a NumPy scalar has one and is replayed as a plain number.
    key = kernel.key_of(replay.launch)._replace(dtypes=launch.key.dtypes)
    if (kernel.name, key.bucket()) != (op.name, launch.key.bucket()):
        raise KernelChangedError("it has another key or name")
    if not all(grid.covers(kernel, candidate.config) for candidate in candidates):
        raise KernelChangedError("it has configs for which no grid was recorded")
    widened = kernel.prune_widened(replay.launch, widen(kernel.configs)) if widens and kernel.checks else []
    widened = [config for config in widened if grid.covers(kernel, config.config)]
    return Inspection(replay.fingerprint, _values_only(candidates), kernel.searches, _values_only(widened))


def _values_only(configs: Sequence[UserConfig]) -> tuple[UserConfig, ...]:
    """Hooks cannot leave the process that has imported them."""
    return tuple(UserConfig(config.items) for config in configs)
