"""What is compiled into the swapped kernel."""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Listing:
    """A long piece of PTX. Triton spells constants out in its cache keys and function names, so it shows a digest."""

    text: str

    def __repr__(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:16]


class KernelConstants(NamedTuple):
    """The kernel's compile-time constants, which its functions take as `D`."""

    DTYPE: str
    """The operands' type, as PTX names it."""
    LAYOUT_B: str
    BLOCK_N: int
    CHUNKS: int
    CHUNK_K: int
    GATED: bool
    KEEP_SUMS: bool
    GROUPS: int
    """The number of warp groups that multiply."""
    TURNS: int
    """With 1, the groups divide a tile's columns. With 2, they take turns at whole tiles."""
    BLOCKS: int
    """The blocks of 64 columns that a group computes."""
    ACCUMULATORS: int
    """The same, or twice as many if the problem is gated."""
    STRIPS: int
    """The strips of 32 tokens that an accumulator has registers for."""
    WEIGHT_BYTES: int
    """The weights' share of a chunk."""
    WEIGHT_IN_REGISTERS: bool
    BUFFERS: int
    """The staging buffers of a group. With none, the outputs are pointers, and otherwise tensor maps."""
    PARTS: int
    CLUSTER_M: int
    CLUSTER_N: int
    REGISTERS: int
    LOOP: Listing | None = None
    """The loop over K, which is written from the other constants."""
