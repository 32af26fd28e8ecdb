"""Reading sizes, dtypes and layouts as people type them. Each error says what was expected."""

import re
from decimal import Decimal
from typing import NamedTuple

from autotune.errors import UsageError
from autotune_kernels.gemm.problem import LAYOUTS, GemmProblem

MAX_SIZE = 2**31
MAX_COUNT = 2**63 - 1


class Dtype(NamedTuple):
    name: str
    precision: str | None = None


_DTYPES = {
    **dict.fromkeys(("fp16", "f16", "float16", "half"), Dtype("fp16")),
    **dict.fromkeys(("bf16", "bfloat16"), Dtype("bf16")),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), Dtype("fp32")),
    "tf32": Dtype("fp32", "tf32"),
}
_PLAIN_NUMBER = re.compile(r"\+?(\d{1,20}|[1-9]\d{0,2}(?:[, _'\xa0\u202f]\d{3}){1,6})(?:[.,](?:0{1,2}|0{4,}))?")
_SCIENTIFIC_NUMBER = re.compile(r"\d(?:\.(?P<decimals>\d{1,20}))?[eE]\+?(?P<power>\d{1,2})")
_OTHER_DTYPES = re.compile(r"(fp|f|float)(4|8|64)\w*|double|u?int\d+|complex\d+")


class UntunableValueError(UsageError):
    """A valid value that there is no kernel for."""


def whole_number(text: str, what: str, *, least: int = 1, most: int = MAX_SIZE) -> int:
    """Takes 4096.0, 1,048,576 and 1e6, but not 4.096 or 4.000, which are thousands in half the world."""
    if plain := _PLAIN_NUMBER.fullmatch(text.strip()):
        value = int(re.sub(r"\D", "", plain[1]))
    elif scientific := _SCIENTIFIC_NUMBER.fullmatch(text.strip()):
        number = Decimal(scientific[0])
        if number != int(number) or 0 < len(scientific["decimals"] or "") < int(scientific["power"]):
            raise UsageError(f"{what} must be a whole number, and {text!r} may have been rounded; write it in full")
        value = int(number)
    else:
        raise UsageError(f"{what} must be a whole number, such as 4096; got {text[:40]!r}")
    if not least <= value <= most:
        raise UsageError(f"{what} must be from {least} to {most}; got {value}")
    return value


def dtype(text: str) -> Dtype:
    name = text.strip().lower().removeprefix("torch.")
    if name not in _DTYPES:
        kind = UntunableValueError if _OTHER_DTYPES.fullmatch(name) else UsageError
        raise kind(f"dtype must be fp16, bf16, fp32 or tf32; got {text[:40]!r}")
    return _DTYPES[name]


def layout(text: str) -> str:
    name = text.strip().upper()
    if name not in LAYOUTS:
        raise UsageError(f"layout must be one of {', '.join(LAYOUTS)}; got {text[:40]!r}")
    return name


def shape(text: str, element: Dtype, order: str) -> GemmProblem:
    sizes = re.split("[x\N{MULTIPLICATION SIGN}]", text.lower())
    if len(sizes) != 3:
        raise UsageError(f"a shape is MxNxK, such as 16x4096x4096; got {text[:40]!r}")
    m, n, k = (whole_number(size, f"{name} of the shape {text[:40]}") for name, size in zip("MNK", sizes, strict=True))
    return GemmProblem.dense(m, n, k, dtype=element.name, layout=order, precision=element.precision)


def seconds(text: str) -> float:
    """90, 90s, 10m, 1.5h or 1h30m."""
    number = r"(\d{1,9}(?:\.\d+)?)"
    match = re.fullmatch(f"(?:{number}h)?(?:{number}m(?:in)?)?(?:{number}s?)?", text.strip().lower())
    total = (
        sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True)) if match else 0
    )
    if total <= 0:
        raise UsageError(f"a budget is a duration, such as 90s, 10m or 1h30m; got {text[:40]!r}")
    return total
