"""A digest of the code that a measurement depends on.

`JITFunction.cache_key` will not do: it changes when a line is added above the function. Nor will a dump of the syntax
tree or of the tokens, which differ between Pythons. So this hashes the text, less what cannot change the kernel.
"""

import ast
import hashlib
import inspect
import io
import textwrap
import tokenize
from collections.abc import Callable
from typing import Any

from triton.runtime.jit import JITCallable, KernelInterface

_JITTED = JITCallable, KernelInterface


def fingerprint(function: Callable[..., Any]) -> str:
    """Digest a function and all it names, directly or not: jitted functions, and plain ones of its own package."""
    sources: dict[Callable[..., Any], str] = {}
    pending = [_unwrapped(function)]
    while pending:
        current = pending.pop()
        if current not in sources:
            sources[current] = _bare_source(current)
            pending += _dependencies(current)
    return hashlib.sha256("\n".join(sorted(sources.values())).encode()).hexdigest()[:12]


def _unwrapped(function: Any) -> Any:
    return function.fn if isinstance(function, _JITTED) else function


def _dependencies(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    named = [function.__globals__.get(node.id) for node in ast.walk(tree) if isinstance(node, ast.Name)]
    return [
        _unwrapped(value)
        for value in named
        if isinstance(value, _JITTED) or (inspect.isfunction(value) and _package(value) == _package(function))
    ]


def _package(function: Callable[..., Any]) -> str:
    return function.__module__.partition(".")[0]


def _bare_source(function: Callable[..., Any]) -> str:
    """The source without comments, docstring and blank lines."""
    source = textwrap.dedent(inspect.getsource(function))
    lines = source.splitlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT:
            row, column = token.start
            lines[row - 1] = lines[row - 1][:column]
    definition = ast.parse(source).body[0]
    if isinstance(definition, ast.FunctionDef) and ast.get_docstring(definition):
        docstring = definition.body[0]
        del lines[docstring.lineno - 1 : docstring.end_lineno]
    return "\n".join(line.rstrip() for line in lines if line.strip())
