"""The pass itself. Inductor runs it on each forward and each backward graph, after its own patterns."""

import functools
import os
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from torch._inductor import config
from torch._inductor.custom_graph_pass import get_hash_for_files
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph, Node

from autotune.runtime import recording
from autotune.runtime.inductor import lowering, rewriting  # noqa: F401  Importing `lowering` registers it.
from autotune.runtime.inductor.choosing import Decision, decide, digest_choices
from autotune.runtime.inductor.misses import collect_after_compile, note_miss
from autotune.runtime.inductor.nodes import value
from autotune.runtime.inductor.padding import pad_without_copies
from autotune.runtime.inductor.patterns import GEMMS, Match, Matcher
from autotune.runtime.router import Router, run_untuned, up_to_date_router

T = TypeVar("T")


def rewrite_graph(graph: Graph) -> None:
    if config.cpp_wrapper or config.fx_wrapper:  # Only Python can call our kernels, and AOTInductor generates C++.
        return
    collect_after_compile()
    router, matcher = up_to_date_router(), Matcher(graph)
    noted = set[Node]()  # A miss is noted for the most fused pattern of a matmul, which is the one that is recorded.
    for gemm in (gemm for gemm in _unobserved(matcher.gradients_first) if not gemm._erased):
        match, decisions = _unobserved(_choose_match, router, matcher.matches(gemm), noted)
        _log(gemm, match, decisions)
        if match:
            rewriting.rewrite(match)
    pad_without_copies(graph)


def cache_key() -> str:
    """Return what Inductor's caches must know of the pass. They do not run it again for a graph with the same key."""
    collect_after_compile()
    router = up_to_date_router()
    lock_failures = router.catalog.lock_failures
    key = f"{_source_digest()} {recording.is_recording()} {digest_choices(router)}"
    if router.catalog.lock_failures != lock_failures:
        digest_choices.cache_clear()
    elif not _is_logging():
        return key
    return uuid.uuid4().hex


def _unobserved(function: Callable[..., T], *args: Any) -> T:
    """Matching runs operators on small real tensors, which are neither the program's calls nor to be traced."""
    with unset_fake_temporarily():
        return run_untuned(function, *args)


def _choose_match(router: Router, matches: Iterator[Match], noted: set[Node]) -> tuple[Match | None, list[Decision]]:
    """Return the most fused match that is worth rewriting, and the decision on each match up to that one."""
    decisions: list[Decision] = []
    for match in matches:
        reason = rewriting.skip_reason(match)
        decision = Decision(False, reason) if reason else decide(router, match)
        if decision.problem and noted.isdisjoint(match.gemms):
            noted.update(match.gemms)
            if decision.missing_from:
                note_miss(decision.missing_from, decision.problem, value(match.gemms[0]).device)
        decisions.append(decision)
        if decision.rewrite:
            return match, decisions
    return None, decisions


@functools.cache
def _source_digest() -> str:
    return get_hash_for_files(tuple(map(str, sorted(Path(__file__).parent.glob("*.py"))))).hex()


def _is_logging() -> bool:
    return os.environ.get("AUTOTUNE_LOG", "0") not in ("", "0")


def _describe(gemm: Node) -> str:
    shapes = (list(value(source).shape) for source in gemm.all_input_nodes)
    return f"{gemm.name} = {GEMMS[gemm.target]}({', '.join(map(str, shapes))})"


def _log(gemm: Node, match: Match | None, decisions: list[Decision]) -> None:
    if not _is_logging():
        return
    merged = f", with {' and '.join(other.name for other in match.gemms[1:])}," if match and match.gemms[1:] else ""
    lines = [
        f"autotune: {_describe(gemm)}{merged} "
        + (f"runs as {decisions[-1].problem}" if match else "is left to Inductor")
    ]
    lines += [f"    {decision.problem or 'not fused'}: {decision.reason}" for decision in decisions]
    print(*lines, *["    our kernels do not take its arguments"] * (not decisions), sep="\n", file=sys.stderr)
