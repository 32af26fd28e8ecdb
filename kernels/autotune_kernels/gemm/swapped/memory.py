"""The layout of the kernel's shared memory. Sizes and offsets are in bytes.

    Triton's own | barriers | each warp group's staging buffers | the ring's stages

A stage has a chunk for every 128 bytes of `block_k`. A chunk has the weight's blocks of 64 columns, and then the
tokens. All of it is in TMA's 128-byte swizzle, which repeats every 8 lines.
"""

from triton.experimental.gluon import language as gl

LINE = gl.constexpr(128)
BLOCK = gl.constexpr(64)
"""The columns of the output that one wgmma computes."""
BLOCK_BYTES = gl.constexpr(BLOCK.value * LINE.value)
STRIP = gl.constexpr(32)
"""The tokens that the epilogue handles at a time."""
STRIP_BYTES = gl.constexpr(STRIP.value * LINE.value)

MAX_STAGES = gl.constexpr(16)
FILLED = gl.constexpr(512)
"""A barrier for each stage, which completes when its loads have arrived."""
FREED = gl.constexpr(FILLED.value + 8 * MAX_STAGES.value)
"""A barrier for each stage, which completes when every warp has finished with it."""
TURNS = gl.constexpr(FREED.value + 8 * MAX_STAGES.value)
"""A barrier for each warp group that takes turns, which completes when the other has started its last step."""
STAGING = gl.constexpr(1024)
PADDING = gl.constexpr(4)
"""Partial sums are stored in rows that are longer by this many floats, so that a warp's stores reach every bank."""
