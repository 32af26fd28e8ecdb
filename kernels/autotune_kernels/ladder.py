"""The ladder that sizes such as a token count are bucketed on: 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, ..."""

from typing import NamedTuple


class Rung(NamedTuple):
    low: int
    high: int

    def __str__(self) -> str:
        return str(self.high) if self.low == self.high else f"{self.low}..{self.high}"


def rung_of(size: int) -> Rung:
    """The sizes that share a winner with this one. A rung ends on a whole number of tiles, never just past one."""
    width = max(1, (1 << (size - 1).bit_length()) // 4)
    high = -(-size // width) * width
    return Rung(high - width + 1, high)
