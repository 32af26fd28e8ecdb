"""Tensor operations that run whichever is faster on this GPU: our tuned kernel, or PyTorch's."""

from collections.abc import Callable, Iterable
from typing import Any

from autotune import settings as _settings
from autotune.routing import matmul as _matmul
from autotune.routing import router as _router
from autotune.routing.matmul import matmul
from autotune.routing.policy import Explanation as _Explanation

__all__ = ["configure", "explain", "matmul", "stats"]

_EXPLAINERS: dict[Callable[..., Any], Callable[..., _Explanation]] = {matmul: _matmul.explain}
_UNCHANGED: Any = ...


def configure(
    *,
    db: _settings.PathLike | Iterable[_settings.PathLike] | None = _UNCHANGED,
    use: str | None = _UNCHANGED,
    on_miss: str | None = _UNCHANGED,
    precision: str | None = _UNCHANGED,
) -> None:
    """Change the settings that are passed, and drop all plans, so that the databases are read again.

    db: a path or several, the first taking precedence and any writes.
    use: 'fastest', 'kernels' (always ours, with a predicted config on a miss) or 'torch'.
    on_miss: 'fallback', 'tune' (now, and store the winner) or 'error' (raise LookupError).
    precision: 'ieee' or 'tf32', for fp32.

    None goes back to AUTOTUNE_DB, AUTOTUNE_USE, AUTOTUNE_ON_MISS or AUTOTUNE_PRECISION, or else to the default.
    """
    choices = {"use": use, "on_miss": on_miss, "precision": precision}
    changes: dict[str, Any] = {
        name: None if value is None else _settings.checked(name, value)
        for name, value in choices.items()
        if value is not _UNCHANGED
    }
    if db is not _UNCHANGED:
        changes["db"] = None if db is None else _settings.databases(db)
    _router.reconfigure(changes)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Explanation:
    """What `function(*args, **kwargs)` would run: `.source`, `.config` and `.reason`. Nothing is launched."""
    if function not in _EXPLAINERS:
        raise TypeError(f"explain takes an operation of autotune.dispatch, such as dispatch.matmul; got {function!r}")
    return _EXPLAINERS[function](*args, **kwargs)


def stats() -> dict[str, int]:
    """Calls so far under each source: 'tuned', 'predicted' and 'torch'. A graph's replays are not calls."""
    return dict(_router.calls)
