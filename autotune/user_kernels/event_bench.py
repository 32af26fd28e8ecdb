"""Running and timing the configs of a user's kernel, on copies of one launch's arguments.

A CUDA graph would time them more precisely. But a kernel may need its arguments restored before every launch, its hooks
may synchronise, and other threads' calls spoil a capture. So each launch is timed alone, between two events.
"""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from autotune.measure.timing import elapsed_us, wall_us
from autotune.user_kernels.checker import OutputChecker, Reference
from autotune.user_kernels.copies import Copies
from autotune.user_kernels.kernel import TunedKernel
from autotune.user_kernels.launcher import Keywords, Launcher, bind_arguments
from autotune.user_kernels.problem import UserConfig
from autotune_kernels.gpu import Gpu

TRIAL_ROUNDS, FINAL_ROUNDS, SLOW_ROUNDS = 7, 25, 3
SLOW_US = 5000
L2_FLUSH = 4
"""This multiple of the L2's size is read before each launch."""
HEAD_START_CYCLES = 500_000
"""The GPU idles this long before a sample, or it would pass the first event before the host has launched."""


class EventBench:
    def __init__(self, kernel: TunedKernel, grid: Any, copies: Copies, gpu: Gpu, device: torch.device) -> None:
        self.kernel, self._tuner, self._grid, self.copies = kernel, kernel.tuner, grid, copies
        self.checker = OutputChecker(copies, kernel.tolerance, kernel.tuner.reset_to_zero)
        self._flush = None
        if not gpu.interpreted:
            self._flush = torch.zeros(L2_FLUSH * gpu.l2_bytes // 4, dtype=torch.float32, device=device)

    def run_reference(self, reference: Reference, *, require_writes: bool = False) -> None:
        arguments = bind_arguments(self.kernel.parameters, self.copies.args, self.copies.kwargs)
        for step in [self.checker.expect_reference] + [self.checker.require_writes] * require_writes:
            self.copies.restore()
            self._reset_to_zero(arguments)
            step(reference, arguments)

    @contextlib.contextmanager
    def run(self, candidate: UserConfig, *, poison: bool = False) -> Iterator[None]:
        """Launch a config. The copies hold its results within the block, after which `post_hook` may undo them."""
        with self._prepare(candidate, poison) as launch:
            try:
                compiled = launch()
            finally:
                self.copies.changed()  # This also waits for the kernel, and raises if it has crashed.
            if compiled is not None and ".tf32" in compiled.asm["ptx"]:
                self.checker.uses_tf32 = True
            yield

    def compile(self, candidate: UserConfig) -> None:
        """Fill Triton's cache. An error is left for the config's run to meet."""
        with contextlib.suppress(Exception):
            Launcher(self._tuner.fn, candidate.config).compile(self._grid, self.copies.args, self.copies.kwargs)

    def time_us(self, candidate: UserConfig) -> float:
        [samples] = self._sample_in_turn([candidate], 1)
        if not self._is_slow(samples[0]):
            samples += self._sample_in_turn([candidate], TRIAL_ROUNDS - 1)[0]
        return statistics.median(samples)

    def time_interleaved(self, candidates: Sequence[UserConfig], time_us: float) -> list[list[float]]:
        return self._sample_in_turn(candidates, SLOW_ROUNDS if self._is_slow(time_us) else FINAL_ROUNDS)

    def _is_slow(self, time_us: float) -> bool:
        """Return whether a sample is expensive, because it is interpreted, is a whole `do_bench` or takes long.

        A hook may meet other ranks, which must all launch equally often. So with hooks, the time has no say.
        """
        return self._flush is None or bool(self._tuner._do_bench) or (time_us >= SLOW_US and not self.kernel.has_hooks)

    def _sample_in_turn(self, candidates: Sequence[UserConfig], rounds: int) -> list[list[float]]:
        turns = [[self._sample(candidate) for candidate in candidates] for _ in range(rounds)]
        return [[read() for read in samples] for samples in zip(*turns, strict=True)]

    def _sample(self, candidate: UserConfig) -> Callable[[], float]:
        """Queue one launch, and return a function that waits for it and returns its microseconds."""
        if not self._tuner._do_bench:
            return self._queue_sample(candidate)
        time_us = self._call_do_bench(functools.partial(self._launch, candidate), candidate)
        return lambda: time_us

    def _call_do_bench(self, launch: Callable[[], None], candidate: UserConfig) -> float:
        return to_us(self._tuner._do_bench(launch, quantiles=(0.5, 0.2, 0.8)))

    def _queue_sample(self, candidate: UserConfig) -> Callable[[], float]:
        with self._prepare(candidate) as launch:
            if self._flush is None:
                time_us = wall_us(launch, ())
                return lambda: time_us
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            stream = torch.cuda.current_stream(self._flush.device)
            torch.cuda._sleep(HEAD_START_CYCLES)
            self._flush.amax()
            start.record(stream)
            launch()
            end.record(stream)
        return lambda: elapsed_us((start, end))

    def _launch(self, candidate: UserConfig) -> None:
        with self._prepare(candidate) as launch:
            launch()

    @contextlib.contextmanager
    def _prepare(self, candidate: UserConfig, poison: bool = False) -> Iterator[Callable[[], Any]]:
        """Restore the copies and run the user's hooks around a launch. The copies make `restore_value` needless."""
        kernel, arguments = self._tuner, (self.copies.args, self.copies.kwargs)
        launcher = Launcher(kernel.fn, candidate.config)
        named = launcher.name_arguments(self._grid, *arguments)
        post_hook = kernel.post_hook if kernel.user_defined_post_hook else lambda named, exception: None
        self.copies.restore()
        if poison:
            self.checker.poison()
        if kernel.user_defined_pre_hook:
            kernel.pre_hook(named)
        else:
            self._reset_to_zero(named)
        try:
            yield functools.partial(launcher, self._grid, *arguments)
        except Exception as error:
            post_hook(named, exception=error)
            raise
        post_hook(named, exception=None)

    def _reset_to_zero(self, arguments: Keywords) -> None:
        for name in self._tuner.reset_to_zero:
            if arguments.get(name) is not None:
                arguments[name].zero_()


def to_us(milliseconds: Any) -> float:
    """Convert what a `do_bench` returns, which is a time or a list that starts with the median."""
    return 1e3 * float(milliseconds[0] if isinstance(milliseconds, Sequence) else milliseconds)
