"""The dispatcher's settings. What `configure` has not set comes from the environment, or is the default."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import platformdirs

from autotune.errors import UsageError
from autotune_kernels.gemm.problem import PRECISIONS

PathLike = str | os.PathLike[str]

CHOICES = {
    "use": ("fastest", "kernels", "torch"),
    "on_miss": ("fallback", "tune", "error"),
    "precision": PRECISIONS,
}


@dataclass(frozen=True)
class Settings:
    db: tuple[Path, ...]
    use: str = "fastest"
    on_miss: str = "fallback"
    precision: str | None = None

    @classmethod
    def resolve(cls, configured: Mapping[str, Any]) -> Self:
        values = {name: configured.get(name) or _from_environment(name) for name in CHOICES}
        return cls(databases(configured.get("db")), **{name: value for name, value in values.items() if value})


def checked(name: str, value: str, source: str | None = None) -> str:
    if value not in CHOICES[name]:
        raise UsageError(f"{source or name} must be one of {', '.join(CHOICES[name])}; got {value!r}")
    return value


def default_database() -> Path:
    return platformdirs.user_data_path("triton-autotune") / "tuning.db"


def databases(given: PathLike | Iterable[PathLike] | None) -> tuple[Path, ...]:
    """The given paths, else those in AUTOTUNE_DB, else the default. The first takes precedence, and any writes."""
    if isinstance(given, str | os.PathLike):
        given = [given]
    names = [name for name in given or os.environ.get("AUTOTUNE_DB", "").split(os.pathsep) if name != ""]
    # As in a shell, an unknown ~user is just a name. Path.expanduser would raise.
    return tuple(Path(os.path.expanduser(name)).absolute() for name in names) or (default_database(),)  # noqa: PTH111


def _from_environment(name: str) -> str | None:
    variable = f"AUTOTUNE_{name.upper()}"
    value = os.environ.get(variable, "").strip().lower()
    return checked(name, value, variable) if value else None
