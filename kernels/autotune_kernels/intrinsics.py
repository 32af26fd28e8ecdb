"""Device code that the families of every op share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(PDL: tl.constexpr):
    """Wait for the kernel before this one, then let the next one start up. Touch no memory before this."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def multiple_of(value, UNIT: tl.constexpr):
    """Tell the compiler what the host has checked. `tl.multiple_of` is lost on a kernel's own arguments."""
    return value // UNIT * UNIT


@triton.jit
def unravel(index, sizes):
    """An index's coordinates in a shape. The first is not wrapped, so that it shows an index that is past the end."""
    inner = ()
    for dim in tl.static_range(len(sizes) - 1, 0, -1):
        inner = (index % sizes[dim],) + inner
        index //= sizes[dim]
    return (index,) + inner
