"""Records as columns, and back.

SQLite enforces types and constraints when it writes. A file that was damaged since, or that a stranger made, can hold
anything, so every record that is read is checked here.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from types import GenericAlias
from typing import Any, TypeVar, get_origin, get_type_hints

from tuning_db.records import GpuRecord, Measurement, Status, Trial, Winner

M = TypeVar("M", bound=Measurement)
T = TypeVar("T")

MALFORMED = TypeError, ValueError, RecursionError
"""What reading a bad record raises."""
COLUMNS: dict[type, list[str]] = {
    kind: [each.name for each in dataclasses.fields(kind) if each.name != "gpu"] for kind in (Trial, Winner)
}

_JSON = {"problem", "config", "serves", "finalists"}
_DECODERS: dict[str, Callable[[Any], Any]] = {"status": Status, "noisy": bool} | dict.fromkeys(_JSON, json.loads)
_TYPES: dict[type, dict[str, Any]] = {
    kind: {
        name: get_origin(hint) if isinstance(hint, GenericAlias) else hint
        for name, hint in get_type_hints(kind).items()
    }
    for kind in (GpuRecord, Trial, Winner)
}
_DATE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?", re.ASCII)
_MOST = 2**62
_LEAST = {"capability": 0, "spread": 0, "torch_spread": 0}
_LEAST_OTHERWISE = 1e-6


def encoded(record: Measurement) -> dict[str, Any]:
    return {
        name: json.dumps(value) if name in _JSON else value for name, value in vars(record).items() if name != "gpu"
    }


def decoded(kind: type[M], gpu: GpuRecord, columns: Mapping[str, Any]) -> M:
    values = {name: _DECODERS[name](value) if name in _DECODERS else value for name, value in columns.items()}
    return checked(kind, {"gpu": gpu, **values})


@functools.lru_cache(maxsize=256, typed=True)
def gpu_record(*columns: Any) -> GpuRecord:
    return checked(GpuRecord, dict(zip(GpuRecord._fields, columns, strict=True)))


def checked(kind: type[T], values: Mapping[str, Any]) -> T:
    types = _TYPES[kind]
    for name, value in values.items():
        if not isinstance(value, types.get(name, object)) or (
            type(value) in (int, float) and not _LEAST.get(name, _LEAST_OTHERWISE) <= value < _MOST
        ):
            raise ValueError(f"{name} is {value!r:.40}")
    if "measured_at" in values and not _DATE.fullmatch(values["measured_at"]):  # It settles conflicts, as text.
        raise ValueError(f"measured_at is {values['measured_at']!r:.40}")
    return kind(**values)


def rates(stored: Mapping[str, Any]) -> dict[str, float]:
    """A card's ceilings."""
    for kind, rate in stored.items():
        if not (isinstance(kind, str) and isinstance(rate, int | float) and 1 <= rate < _MOST):
            raise ValueError(f"the ceiling {kind!r:.40} is {rate!r:.40}")
    return {kind: float(stored[kind]) for kind in sorted(stored)}
