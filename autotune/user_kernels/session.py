"""One attempt to tune a bucket during a launch: deciding where trials can run safely, and storing what they show."""

import contextlib
import copy
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import triton

from autotune.measure.ranking import Ranking, RebenchmarkResult
from autotune.measure.timing import wall_us
from autotune.measure.trial_result import TrialResult
from autotune.search.history import TrialHistory, make_trial
from autotune.search.libraries import import_libraries
from autotune.search.loop import TuningLoop
from autotune.user_kernels import crash_log
from autotune.user_kernels.copies import Copies
from autotune.user_kernels.errors import InconclusiveError, NoRoomError, is_out_of_memory, needing_room, release_frames
from autotune.user_kernels.event_bench import EventBench, to_us
from autotune.user_kernels.footprint import Footprint
from autotune.user_kernels.isolation import isolate, take_turn
from autotune.user_kernels.kernel import TunedKernel
from autotune.user_kernels.launcher import Launch
from autotune.user_kernels.problem import UserConfig, UserKernel, UserProblem
from autotune.user_kernels.recorded.locating import UnreplayableError, locate
from autotune.user_kernels.recorded.signature import Signature
from autotune.user_kernels.storing import winner_problem, with_runners_up
from autotune.user_kernels.tuner import InProcessTuner
from autotune.winners.catalog import Catalog
from autotune_kernels.gpu import Gpu
from autotune_kernels.launch.interpreter import interpreting
from tuning_db import DatabaseError, Status, Store, Winner

T = TypeVar("T")


class Untuned(NamedTuple):
    """The outcome of an attempt that stored no winner."""

    reason: str
    config: UserConfig
    retry: bool
    """Whether a later launch may do better."""


@dataclass
class TuningSession:
    kernel: TunedKernel
    op: UserKernel
    problem: UserProblem
    launch: Launch
    gpu: Gpu
    device: torch.device
    database: Path
    catalog: Catalog
    in_lockstep: bool
    ran_on_live_data: bool = False

    def tune(self, candidates: Sequence[UserConfig], first: UserConfig) -> Winner | Untuned:
        """Tune among the candidates. `first` is the config to run if no trial can."""
        import_libraries()
        with isolate(self.device, restores_rng=self.kernel.calls_back):
            footprint = Footprint(self.op.jitted, self.launch.arguments, follow_addresses=self.kernel.has_hooks)
            if footprint.hidden_writes and (self.kernel.checks or not self.kernel.has_hooks):
                advice = "pass check=False" if self.kernel.has_hooks else "give it hooks that restore that memory"
                reason = f"{self.op.name} cannot be checked, so it is not tuned: {footprint.hidden_writes}"
                remedy = "Triton's autotuner runs" if self.kernel.is_library else f"To tune it, {advice}"
                self.catalog.warn_once((self.op, "hidden"), f"{reason}. {remedy}")
                return Untuned(reason, first, retry=False)
            self.ran_on_live_data = bool(footprint.hidden_writes)
            bucket = f"{self.gpu.key} {self.op.fingerprints} {self.problem}"
            with take_turn(self.database, bucket), crash_log.watch(self.database):
                winner = self._use_store(lambda store: self._find_winner(store, candidates))
                return winner or self._run_trials(footprint, candidates, first)

    def _run_trials(
        self, footprint: Footprint, candidates: Sequence[UserConfig], first: UserConfig
    ) -> Winner | Untuned:
        kernel, callers_error = self.kernel, sys.exception()
        loop = TuningLoop.for_user_kernel(self.op, self.problem, self.gpu, candidates, search=kernel.searches)
        if first not in loop.first_configs:  # It must be seen to work, since it runs if this launch is inconclusive.
            loop.first_configs[0] = first
        try:
            with needing_room():
                copies = Copies(footprint, self.launch.args, self.launch.kwargs)
                bench = EventBench(kernel, self.launch.grid, copies, self.gpu, self.device)
                tuner = InProcessTuner(loop, bench, in_lockstep=self.in_lockstep, watch=self._watch)
                ranking, checked = tuner.run(), tuner.checked
        except InconclusiveError as error:
            reason = f"a launch of {self.op.name} could not tell right configs from wrong ones: {error}"
            release_frames(error, callers_error)
            failed = loop.results.keys() - loop.times.keys()
            working = (config for config in (first, *loop.first_configs) if config not in failed)
            return Untuned(reason, next(working, first), retry=True)
        except NoRoomError as error:
            copies = bench = tuner = None  # type: ignore[assignment]  # Triton's tuner needs their memory.
            release_frames(error, callers_error)
        except Exception:
            self._use_store(lambda store: self._add_trials(store, loop.results))
            raise
        else:
            return self._save(loop, ranking, candidates, checked=checked)
        failed = {config for config, result in loop.results.items() if result.status is Status.WRONG}
        return self._tune_with_triton(
            footprint, [config for config in loop.first_configs if config not in failed], first
        )

    def _tune_with_triton(self, footprint: Footprint, candidates: Sequence[UserConfig], first: UserConfig) -> Untuned:
        """Let Triton's tuner time the configs on the caller's tensors, unless that would repeat an update."""
        kernel, callers_error = self.kernel, sys.exception()
        problem = f"there is no memory for copies of the arguments of {self.op.name}"
        if kernel.is_library:
            self.catalog.warn_once((self.op, "memory"), f"{problem}, so Triton's autotuner runs")
            return Untuned(problem, first, retry=False)
        restored = {*kernel.tuner.restore_value, *kernel.tuner.reset_to_zero}
        updated = [
            operand.name
            for operand in footprint.operands
            if operand.written and not footprint.is_write_only(operand) and operand.name not in restored
        ]
        if updated and not kernel.has_hooks:
            reason = f"{problem}, so it is not tuned. Triton's tuner could run if restore_value named {updated[0]}"
            self.catalog.warn_once((self.op, "memory"), reason)
            return Untuned(reason, first, retry=False)
        tuner, times = copy.copy(kernel.tuner), {}
        tuner.nargs = dict(zip(kernel.parameters, self.launch.args, strict=False))
        if self.gpu.interpreted:
            tuner.do_bench = functools.partial(_bench_interpreted, tuner._do_bench)
        self.ran_on_live_data = True
        for candidate in candidates:
            try:
                with self._watch(candidate):
                    keywords = self.launch.kwargs | {"grid": self.launch.grid, "warmup": False}
                    times[candidate] = to_us(tuner._bench(*self.launch.args, config=candidate.config, **keywords))
            except Exception as error:
                if not (is_out_of_memory(error) or isinstance(error, triton.TritonError)):
                    raise
                release_frames(error, callers_error)
        reason = f"{problem}, so Triton's tuner picked a config, which is neither checked nor stored"
        self.catalog.warn_once((self.op, "memory"), reason)
        return Untuned(reason, min(times, key=times.__getitem__, default=first), retry=False)

    def _save(
        self, loop: TuningLoop[UserConfig], ranking: Ranking, candidates: Sequence[UserConfig], *, checked: bool
    ) -> Winner:
        """Store the trials and the winner. If another rank has stored one meanwhile, adopt that, so that all agree."""
        kernel, launch = self.kernel, self.launch
        # A tunable kernel's winner has no size, so it serves its key at every size, and no other key.
        key = kernel.key_of(launch) if kernel.is_library else None
        signatures = list[Any]()
        with contextlib.suppress(UnreplayableError):
            signatures.append(Signature(launch, self.device).json)
        problem = winner_problem(
            self.problem.bucket, key, loop.results, locate(kernel.tuner), signatures, checked=checked
        )
        result = with_runners_up(RebenchmarkResult(ranking.timings, ranking, {}, None, None), loop.times)

        def save(store: Store) -> Winner:
            with store.writing():
                if winner := self._find_winner(store, candidates):
                    return winner
                self._add_trials(store, loop.results)
                return TrialHistory(store, self.gpu).save_winner(self.op, problem, result, str(torch.__version__))

        return self._use_store(save)

    def _find_winner(self, store: Store, candidates: Sequence[UserConfig]) -> Winner | None:
        winner = TrialHistory(store, self.gpu).winner(self.op, self.problem)
        return winner if winner and self.op.config(winner.family, winner.config) in candidates else None

    def _add_trials(self, store: Store, results: Mapping[UserConfig, TrialResult]) -> None:
        store.add_trials(make_trial(self.op, self.problem, *trial, self.gpu) for trial in results.items())

    def _use_store(self, action: Callable[[Store], T]) -> T:
        """Run an action on the database, or on an empty one in memory if the database cannot be written."""
        try:
            crash_log.store_crashes(self.database)
            with Store(self.database, writable=True) as store:
                return action(store)
        except DatabaseError as error:
            message = f"{error}. Kernels are still tuned, but their winners are not kept"
            self.catalog.warn_once(self.database, message)
        with Store.in_memory(self.database) as store:
            return action(store)

    def _watch(self, config: UserConfig) -> AbstractContextManager[None]:
        result = TrialResult(Status.CRASHED, reason="it killed the process with a fatal signal")
        return crash_log.running(make_trial(self.op, self.problem, config, result, self.gpu))


def _bench_interpreted(do_bench: Any, launch: Callable[[], Any], quantiles: Sequence[float]) -> Any:
    """Time a launch for Triton's tuner, whose own `do_bench` needs a GPU."""

    def run() -> None:
        with interpreting():
            launch()

    return do_bench(run, quantiles=quantiles) if do_bench else wall_us(run, ()) / 1e3
