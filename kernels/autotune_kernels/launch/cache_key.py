"""Giving a kernel the same key in Triton's cache in every process, so that one finds what another has compiled.

Triton 3.6 and 3.7 add a helper's global constants to its caller's key only if that helper was hashed earlier. So the
key would depend on which other kernels the process has met.
"""

import ast
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable

from autotune_kernels.source import parse_jitted, resolve, scope_of


def settle_cache_key(value: Any) -> None:
    """Hash a jitted function anew, after its helpers. Any other value is ignored."""
    jitted = value.value if isinstance(value, tl.constexpr) else value
    if not isinstance(jitted, JITCallable) or getattr(jitted, "settled_source", None) is jitted.src:
        return
    jitted.settled_source = jitted.src
    scope = scope_of(jitted.fn)
    for node in ast.walk(parse_jitted(jitted)):
        settle_cache_key(resolve(node, scope))
    with jitted._hash_lock:
        jitted.hash = None
        jitted.hash = jitted.cache_key
