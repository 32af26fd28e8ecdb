"""A tuning run's reads and writes of the database, in terms of configs and problems rather than rows."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from autotune.measure.ranking import RebenchmarkResult
from autotune.measure.trial_result import TrialResult
from autotune.search.surrogate import Observation
from autotune.winners import published
from autotune.winners.selection import select_winner
from autotune.winners.validity import TRITON, belongs_to, stale_reason
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import AnySearchable, Config, Problem
from tuning_db import Finalist, GpuRecord, Status, Store, Trial, Winner

MAX_HISTORY = 30_000
"""A search learns from at most this many of the newest trials."""
MAX_CALLS = 2**53


class TrialHistory:
    def __init__(self, store: Store, gpu: Gpu, triton: str = TRITON, *, below: Sequence[Store] = ()) -> None:
        """`triton` is the version on the machine that measures. `below` are further databases, which are only read."""
        self._store, self._below = store, below
        self._gpu, self._gpu_record, self._triton = gpu, GpuRecord(*astuple(gpu)), triton
        self._sweep_id: int | None = None
        self._first_sweep_id = 0

    def begin(self, request: str, sampler: str, retune: bool) -> None:
        """Start a sweep, or resume the same one if it was stopped. A retune ignores the results of earlier sweeps."""
        self._sweep_id = self._store.begin_sweep(self._gpu_record, request, sampler)
        self._first_sweep_id = self._sweep_id if retune else 0

    def finish(self) -> None:
        if self._sweep_id is not None:
            self._store.finish_sweep(self._sweep_id)

    def winner(self, op: AnySearchable, problem: Problem) -> Winner | None:
        """Return the winner that a call would use."""
        return select_winner(self._winners(op, problem), op, self._gpu, self._triton).winner

    def winner_to_keep(self, op: AnySearchable, problem: Problem) -> Winner | None:
        """Return the bucket's winner, unless this sweep is a retune that has yet to replace it."""
        winner = self.winner(op, problem)
        return winner if winner and (winner.sweep_id or 0) >= self._first_sweep_id else None

    def old_finalists(self, op: AnySearchable, problem: Problem) -> list[Config]:
        """Return the finalists of the newest stale winner that are still valid configs, fastest first."""
        stale = next((winner for winner in self._winners(op, problem) if self._is_stale(winner, op)), None)
        configs = []
        for entry in [vars(stale), *stale.finalists] if stale else []:
            with contextlib.suppress(KeyError, TypeError, ValueError):  # Another version's knobs.
                configs.append(op.config(entry["family"], entry["config"]))
        return list(dict.fromkeys(configs))

    def earlier_trials(self, op: AnySearchable, problem: Problem) -> dict[Config, TrialResult]:
        """Return the stored results for this exact problem that still hold, so that they need not be repeated."""
        results = {}
        for trial in self._store.trials_of(self._gpu.key, op.name, problem.bucket):
            if (
                trial.problem == problem.fields
                and (trial.sweep_id or 0) >= self._first_sweep_id
                and not self._is_stale(trial, op)
            ):
                with contextlib.suppress(ValueError):
                    config = op.config(trial.family, trial.config)
                    results[config] = TrialResult(trial.status, trial.time_us, trial.reason)
        return {config: result for config, result in results.items() if op.fits(problem, config, self._gpu)}

    def banned(self, op: AnySearchable) -> set[Config]:
        """Return the configs of a user's kernel that have crashed a process, in any bucket."""
        trials = self._store.failed_trials(self._gpu.key, op.name)
        crashes = (trial for trial in trials if trial.status is Status.CRASHED and not self._is_stale(trial, op))
        return {op.config(trial.family, trial.config) for trial in crashes}

    def observations(self, op: AnySearchable) -> Iterator[Observation]:
        """Yield timed trials from every GPU, oldest first. Stale ones still show which tiles suit which shapes."""
        trials = [trial for store in (self._store, *self._below) for trial in store.timed_trials(op.name, MAX_HISTORY)]
        trials += published.trials(op.name, self._gpu, MAX_HISTORY)
        for trial in reversed(trials[:MAX_HISTORY]):
            gpu = Gpu(*trial.gpu)
            known = belongs_to(trial, op) and trial.family in op.fingerprints  # Another version may have others.
            if known and trial.time_us and gpu.interpreted == self._gpu.interpreted:
                with contextlib.suppress(ValueError):
                    config = op.config(trial.family, trial.config)
                    yield Observation(gpu, op.problem(trial.problem), config, trial.time_us)

    def add_trial(self, op: AnySearchable, problem: Problem, config: Config, result: TrialResult) -> None:
        self._store.add_trials([make_trial(op, problem, config, result, self._gpu, self._triton, self._sweep_id)])

    def save_winner(
        self, op: AnySearchable, problem: Problem, result: RebenchmarkResult, torch: str, calls: int = 1
    ) -> Winner:
        ranking, baseline = result.final, result.final.torch
        winner = Winner(
            **_row_fields(op, problem, ranking.config, self._gpu, self._triton, self._sweep_id),
            time_us=ranking.best.time_us,
            spread=ranking.best.spread,
            host_us=result.host_us,
            torch_us=baseline.time_us if baseline else None,
            torch_spread=baseline.spread if baseline else None,
            torch_host_us=result.torch_host_us,
            torch=torch,
            noisy=ranking.noisy and not self._gpu.interpreted,
            serves=result.serves,
            finalists=[
                Finalist(family=config.family, config=config.knobs, time_us=timing.time_us)
                for config, timing in result.finalists.items()
                if timing.time_us < float("inf")
            ],
            calls=min(calls, MAX_CALLS),
        )
        self._store.save_winner(
            winner, replaced=[old for old in self._winners(op, problem) if not self._is_stale(old, op)]
        )
        return winner

    def update_call_counts(self, calls: Iterable[tuple[Winner, int]]) -> None:
        """Give the winners that a sweep keeps the call counts of its workload."""
        with self._store.writing():
            for winner, count in calls:
                if count != winner.calls:
                    self._store.recount(winner, min(count, MAX_CALLS))

    def has_ceilings(self) -> bool:
        return any(gpu.key == self._gpu.key for gpu in self._store.ceilings())

    def add_ceilings(self, rates: Mapping[str, float]) -> None:
        self._store.raise_ceilings(self._gpu_record, rates)

    def _is_stale(self, record: Trial | Winner, op: AnySearchable) -> bool:
        return stale_reason(record, op, self._triton) is not None

    def _winners(self, op: AnySearchable, problem: Problem) -> Iterable[Winner]:
        bucket = self._gpu.key, op.name, problem.bucket
        below = [replace(winner, sweep_id=None) for store in self._below for winner in store.winners_of(*bucket)]
        return [winner for winner in (*self._store.winners_of(*bucket), *below) if belongs_to(winner, op)]


def make_trial(
    op: AnySearchable,
    problem: Problem,
    config: Config,
    result: TrialResult,
    gpu: Gpu,
    triton: str = TRITON,
    sweep_id: int | None = None,
) -> Trial:
    fields = _row_fields(op, problem, config, gpu, triton, sweep_id)
    return Trial(**fields, status=result.status, time_us=result.time_us, reason=result.reason)


def _row_fields(
    op: AnySearchable, problem: Problem, config: Config, gpu: Gpu, triton: str, sweep_id: int | None
) -> dict[str, Any]:
    return {
        "gpu": GpuRecord(*astuple(gpu)),
        "op": op.name,
        "bucket": problem.bucket,
        "problem": problem.fields,
        "family": config.family,
        "config": config.knobs,
        "fingerprint": op.fingerprints[config.family],
        "triton": triton,
        "sweep_id": sweep_id,
    }
