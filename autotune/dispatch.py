"""Tensor operations that run whichever is faster on this GPU: our tuned kernel, or PyTorch's."""

from collections.abc import Callable, Iterable
from typing import Any

from autotune import settings as _settings
from autotune.errors import UsageError as _UsageError
from autotune.routing import addmm as _addmm
from autotune.routing import linear as _linear
from autotune.routing import matmul as _matmul
from autotune.routing import router as _router
from autotune.routing import running as _running
from autotune.routing import scaled_mm as _scaled_mm
from autotune.routing.addmm import addmm
from autotune.routing.linear import gated_linear, linear
from autotune.routing.matmul import matmul
from autotune.routing.policy import Explanation as _Explanation
from autotune.routing.scaled_mm import scaled_mm

__all__ = ["addmm", "configure", "explain", "gated_linear", "linear", "matmul", "scaled_mm", "stats"]

_CALLS: dict[Callable[..., Any], Callable[..., Any]] = {
    matmul: _matmul.call_of,
    addmm: _addmm.call_of,
    linear: _linear.linear_call,
    gated_linear: _linear.gated_call,
    scaled_mm: _scaled_mm.call_of,
}
_UNCHANGED: Any = ...


def configure(
    *,
    db: _settings.PathLike | Iterable[_settings.PathLike] | None = _UNCHANGED,
    use: str | None = _UNCHANGED,
    on_miss: str | None = _UNCHANGED,
    precision: str | None = _UNCHANGED,
    invariant: bool | None = _UNCHANGED,
) -> None:
    """Change the settings that are passed, and drop all plans, so that the databases are read again.

    db: a path or several, the first taking precedence and any writes.
    use: 'fastest', 'kernels' (always ours, with a predicted config on a miss) or 'torch'.
    on_miss: 'fallback', 'tune' (now, and store the winner) or 'error' (raise LookupError).
    precision: 'ieee', 'tf32', 'tf32x3' or 'precise', for fp32.
    invariant: whether a row's bits must be the same however many rows are in the call.

    None goes back to the setting's variable, such as AUTOTUNE_ON_MISS, or else to the default.
    """
    choices = {"use": use, "on_miss": on_miss, "precision": precision}
    changes: dict[str, Any] = {
        name: None if value is None else _settings.checked(name, value)
        for name, value in choices.items()
        if value is not _UNCHANGED
    }
    if invariant is not _UNCHANGED:
        if invariant not in (None, False, True):
            raise _UsageError(f"invariant must be True or False; got {invariant!r}")
        changes["invariant"] = None if invariant is None else bool(invariant)
    if db is not _UNCHANGED:
        changes["db"] = None if db is None else _settings.databases(db)
    _router.reconfigure(changes)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> _Explanation:
    """What `function(*args, **kwargs)` would run: `.source`, `.config` and `.reason`. Nothing is launched."""
    if function not in _CALLS:
        raise TypeError(f"explain takes an operation of autotune.dispatch, such as dispatch.matmul; got {function!r}")
    return _running.explain(_CALLS[function](*args, **kwargs))


def stats() -> dict[str, int]:
    """Calls so far under each source: 'tuned', 'predicted' and 'torch'. A graph's replays are not calls."""
    return dict(_router.calls)
