"""Tune once per GPU, ship the database, run whichever is faster: our kernel or PyTorch's.

The public interface is `autotune.dispatch` and the `autotune` command. Every other module is internal.
"""

import importlib
from types import ModuleType

__all__ = ["dispatch"]


def __getattr__(name: str) -> ModuleType:
    # On demand, because it imports torch, which takes seconds that the command line's help should not.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
