"""The results that ship in the package. `benchmarks/publish.py` writes them."""

from collections.abc import Sequence
from pathlib import Path

from autotune.base.settings import default_database
from autotune.winners.validity import TRITON
from autotune_kernels.gpu import Gpu
from tuning_db import Store, Trial

FOLDER = Path(__file__).with_name("data")


def winners_file(triton: str) -> Path:
    """Each version of Triton has a file of its own, so that no one is warned of stale winners that are not theirs."""
    return FOLDER / f"triton-{triton}.db"


def trials_file(capability: int) -> Path:
    return FOLDER / f"trials-sm{capability}.db"


def trials(op: str, gpu: Gpu, limit: int) -> list[Trial]:
    """Return the trials that guide a search on this GPU from its start. They are of no use on other architectures."""
    if not (path := trials_file(gpu.capability)).exists():
        return []
    with Store(path) as store:
        return store.timed_trials(op, limit)


def layers_below(databases: Sequence[Path]) -> list[Path]:
    """Return the published winners if calls would use them, which is only under the default database."""
    path = winners_file(TRITON)
    return [path] if default_database() in databases and path.exists() else []
