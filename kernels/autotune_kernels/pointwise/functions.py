"""The built-in pointwise functions. Each has the name of its op, and of its counterpart in `eager.py`."""

import triton
import triton.language as tl

from autotune_kernels import activations


@triton.jit
def add(x, y, alpha):
    return x + alpha * y


@triton.jit
def sub(x, y, alpha):
    return x - alpha * y


@triton.jit
def mul(x, y):
    return x * y


@triton.jit
def div(x, y):
    if x.dtype.is_fp32():  # `/` may be two units in the last place off.
        return tl.div_rn(x, y)
    else:
        return x / y


@triton.jit
def clamp_min(x, low):
    return tl.maximum(x, low, tl.PropagateNan.ALL)


@triton.jit
def clamp_max(x, high):
    return tl.minimum(x, high, tl.PropagateNan.ALL)


@triton.jit
def clamp(x, low, high):
    return clamp_max(clamp_min(x, low), high)


@triton.jit
def where(condition, x, y):
    return tl.where(condition, x, y)


@triton.jit
def relu(x):
    return clamp_min(x, tl.zeros_like(x))


@triton.jit
def silu(x):
    return x / (1 + tl.exp(-x))


@triton.jit
def gelu(x):
    if x.dtype.is_fp64():
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    else:  # The approximation levels off just short of zero.
        return tl.where(x < -6, x * 0, activations.gelu(x))


@triton.jit
def gelu_tanh(x):
    """(1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return x / (1 + tl.exp(x * (-1.5957691216057308 - 0.07135481627260025 * (x * x))))


@triton.jit
def silu_mul(x, y):
    return silu(x) * y


@triton.jit
def gelu_mul(x, y):
    return gelu(x) * y


@triton.jit
def gelu_tanh_mul(x, y):
    return gelu_tanh(x) * y


@triton.jit
def zeros_like():
    return 0


@triton.jit
def full_like(value):
    return value


FUNCTIONS = (
    *(add, sub, mul, div, clamp_min, clamp_max, clamp, where),
    *(relu, silu, gelu, gelu_tanh, silu_mul, gelu_mul, gelu_tanh_mul, zeros_like, full_like),
)
