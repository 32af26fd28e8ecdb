"""Measuring device time from CUDA-graph replays, and host time."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Inputs = tuple[Any, ...]
"""The inputs of one call: tensors, and perhaps numbers."""
Runner = Callable[..., Any]
"""A function that is called with one set of inputs."""

L2_OVERFLOW = 2.5
MAX_CALLS = 256
"""A graph holds at most this many calls, and so at most this many sets of inputs."""
GRAPH_US = 500
"""A graph runs at least this long, so that the gap between two replays is negligible."""


def input_sets(make: Callable[[], Inputs], l2_bytes: int, bytes_read: int | None = None) -> list[Inputs]:
    """Make enough sets of inputs that each has left L2 before it is used again, as a model's weights have."""
    first = make()
    tensors = [x for x in first if isinstance(x, torch.Tensor)]
    size = bytes_read or sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
    count = min(MAX_CALLS, max(2, math.ceil(L2_OVERFLOW * l2_bytes / size))) if size else 2
    return [first, *(make() for _ in range(count - 1))]


class GraphTimer:
    """The timer runs on the current stream, which must not be the default one."""

    def __init__(self) -> None:
        # The graphs share a memory pool, or each would cost a cudaMalloc. A pool lives as long as one of its graphs.
        self._first: torch.cuda.CUDAGraph | None = None

    def release_memory(self) -> None:
        """Give the pool and torch's cache back to the driver, which a capture cannot do when it runs out of memory."""
        self._first = None
        torch.cuda.empty_cache()

    def calls_for(self, runner: Runner, sets: Sequence[Inputs]) -> list[Inputs]:
        """Return the sets of inputs, repeated until they make a graph that is long enough."""
        runner(*sets[0])
        [[call_us]] = self.time_interleaved([runner], sets, rounds=1)
        return list(sets) * max(1, min(MAX_CALLS // len(sets), math.ceil(GRAPH_US / (call_us * len(sets)))))

    def time_interleaved(self, runners: Sequence[Runner], calls: Sequence[Inputs], rounds: int) -> list[list[float]]:
        """Sample the microseconds per call of each runner in turn, so that clocks and heat affect all alike.

        Each runner must have run once already: nothing may be set up during capture.
        """
        return self.replay([self.capture(runner, calls) for runner in runners], len(calls), rounds)

    def replay(self, graphs: Sequence[torch.cuda.CUDAGraph], calls: int, rounds: int) -> list[list[float]]:
        """Sample the microseconds per call of captured graphs in turn. Every graph holds `calls` calls."""
        events: list[list[Any]] = [[] for _ in graphs]
        for round_, offset in itertools.product(range(rounds), range(len(graphs))):
            # The order is reversed in odd rounds: a kernel that draws more power slows the one that follows it.
            index = (round_ + (-offset if round_ % 2 else offset)) % len(graphs)
            events[index].append(_sample(graphs[index]))
        return [[elapsed_us(pair) / calls for pair in pairs] for pairs in events]

    def capture(self, runner: Runner, calls: Sequence[Inputs]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._first.pool() if self._first else None)  # torch.cuda.graph() empties the cache.
        for inputs in calls:
            runner(*inputs)
        graph.capture_end()
        self._first = self._first or graph
        return graph


def _sample(graph: torch.cuda.CUDAGraph) -> tuple[Any, Any]:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # Keeps the device busy while the host queues the timed replay.
    start.record()
    graph.replay()
    end.record()
    return start, end


def elapsed_us(events: tuple[Any, Any]) -> float:
    start, end = events
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


def wall_us(runner: Runner, inputs: Inputs, calls: int = 1) -> float:
    """Return the host time per call, without waiting for the device."""
    start = time.perf_counter()
    for _ in range(calls):
        runner(*inputs)
    return (time.perf_counter() - start) / calls * 1e6


def host_us(runners: Sequence[Runner], inputs: Inputs, calls: int, rounds: int) -> list[list[float]]:
    """Sample each runner's host time per call in turn. `calls` launches must not fill the device's queue."""
    samples: list[list[float]] = [[] for _ in runners]
    for _ in range(rounds):
        for runner, runner_samples in zip(runners, samples, strict=True):
            torch.cuda.synchronize()
            runner_samples.append(wall_us(runner, inputs, calls))
    return samples
