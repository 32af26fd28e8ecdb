"""A matrix product's sizes, types and placement in memory."""

import math
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple, Self

from autotune_kernels.dtypes import ITEMSIZE, vector_width
from autotune_kernels.ladder import rung_of

LAYOUTS = ("NN", "NT", "TN", "TT")
PRECISIONS = ("ieee", "tf32")


class Strides(NamedTuple):
    batch: int
    row: int
    col: int


class Placement(NamedTuple):
    """How a batch of matrices lies in memory."""

    layout: str
    """N: rows are contiguous. T: columns are. S: neither, or they overlap."""
    align: int
    """Elements that one load may take. It divides the address, the other strides and the contiguous extent."""
    strides: Strides

    @classmethod
    def of(cls, batch: int, rows: int, cols: int, strides: Strides, width: int) -> Self:
        """Classify a view, whose address allows loads of `width` elements. Strides of size-1 dimensions are moot."""
        between = strides.batch if batch > 1 else 0
        if (cols > 1 and strides.col == 1) or rows == cols == 1:
            leading = strides.row if rows > 1 else cols
            if leading >= cols:
                return cls("N", math.gcd(width, cols, leading, between), Strides(between, leading, 1))
        elif rows > 1 and strides.row == 1:
            leading = strides.col if cols > 1 else rows
            if leading >= rows:
                return cls("T", math.gcd(width, rows, leading, between), Strides(between, 1, leading))
        return cls("S", 1, strides._replace(batch=between))


def typical_strides(layout: str, rows: int, cols: int, align: int, width: int) -> Strides:
    """The most compact strides that have this layout and no more than this alignment."""
    if layout == "S":
        return Strides(2 * rows * cols, 2 * cols, 2)
    lines, extent = (rows, cols) if layout == "N" else (cols, rows)
    leading = extent if math.gcd(width, extent) == align else extent + align
    return Strides(lines * leading, leading, 1) if layout == "N" else Strides(lines * leading, 1, leading)


@dataclass(frozen=True)
class GemmProblem:
    m: int
    n: int
    k: int
    batch: int
    dtype: str
    layout: str
    """A's letter, then B's: see `Placement`."""
    precision: str | None
    """How fp32 is multiplied. None for the other types."""
    align_a: int
    align_b: int
    strides: tuple[Strides, Strides] | None = field(default=None, compare=False)
    """A's and B's, when the problem comes from real tensors."""

    @classmethod
    def placed(
        cls, m: int, n: int, k: int, batch: int, dtype: str, precision: str | None, a: Placement, b: Placement
    ) -> Self:
        precision = (precision or "ieee") if dtype == "fp32" else None
        return cls(m, n, k, batch, dtype, a.layout + b.layout, precision, a.align, b.align, (a.strides, b.strides))

    @classmethod
    def dense(
        cls, m: int, n: int, k: int, *, dtype: str, layout: str, batch: int = 1, precision: str | None = None
    ) -> Self:
        """The problem that freshly allocated tensors, transposed as `layout` says, would pose."""
        a, b = (
            Placement.of(batch, rows, cols, Strides(rows * cols, *steps), vector_width(dtype))
            for letter, rows, cols in ((layout[0], m, k), (layout[1], k, n))
            for steps in [(cols, 1) if letter == "N" else (1, rows)]
        )
        return cls.placed(m, n, k, batch, dtype, precision, a, b)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def strides_a(self) -> Strides:
        width = vector_width(self.dtype)
        return self.strides[0] if self.strides else typical_strides(self.layout[0], self.m, self.k, self.align_a, width)

    @property
    def strides_b(self) -> Strides:
        width = vector_width(self.dtype)
        return self.strides[1] if self.strides else typical_strides(self.layout[1], self.k, self.n, self.align_b, width)

    @property
    def align_c(self) -> int:
        return math.gcd(vector_width(self.dtype), self.n)

    @property
    def tokens(self) -> str:
        """The dimension that counts tokens. In a weight gradient, which is TN, they are summed over."""
        return "k" if self.layout == "TN" else "m"

    @property
    def ladder(self) -> dict[str, int]:
        return {self.tokens: getattr(self, self.tokens), "batch": self.batch}

    @property
    def bucket(self) -> str:
        batch = f"batch={rung_of(self.batch)} " if self.batch > 1 else ""
        return bucket_stem(self.m, self.n, self.k, self.tokens) + batch + self._kind

    @property
    def fields(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare}

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.n * self.k

    @property
    def traffic(self) -> int:
        """The fewest bytes that any kernel must move."""
        return self.batch * (self.m * self.k + self.k * self.n + self.m * self.n) * self.itemsize

    @property
    def footprint(self) -> int:
        # Two sets of inputs and an upcast copy; the output, and its reference, bound and error at twice the width.
        return self.batch * self.itemsize * (4 * (self.m + self.n) * self.k + 8 * self.m * self.n)

    def resized(self, dimension: str, size: int) -> Self:
        change: dict[str, Any] = {dimension: size, "strides": None}
        if dimension == "m" and self.layout[0] == "T":  # The one case where a ladder size is a contiguous extent.
            change["align_a"] = math.gcd(self.align_a, size)
        return replace(self, **change)

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} " + (f"batch={self.batch} " if self.batch > 1 else "") + self._kind

    @property
    def _kind(self) -> str:
        aligned = min(self.align_a, self.align_b) == vector_width(self.dtype)
        words = self.dtype, self.precision, self.layout, not aligned and f"align={self.align_a},{self.align_b}"
        return " ".join(word for word in words if word)


def bucket_stem(m: int, n: int, k: int, tokens: str) -> str:
    """How a bucket's name starts. Sizes come first, so that an index finds a shape's buckets of every kind."""
    return f"m={rung_of(m)} n={n} k={k} " if tokens == "m" else f"m={m} n={n} k={rung_of(k)} "
