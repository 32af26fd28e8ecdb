"""Stopping, resuming, retuning and upgrading, with real worker processes."""

import os
import signal
import subprocess
import sys
import time
import uuid
from dataclasses import replace

import pytest

from autotune.base.task import Task
from autotune.search.options import Options, Sampler
from autotune.sweep.driver import State, sweep
from autotune_kernels.gemm.op import GEMM
from support import SMALL, TARGET, eventually, problem, processes_marked, sql, store_winners, winner
from tuning_db import Store


def tune(db, *tasks, **options):
    with Store(db, writable=True) as store:
        return sweep(tasks or [Task(GEMM, problem())], [TARGET], store, Options(**options))


def repeats(db):
    return sql(db, "SELECT * FROM trials GROUP BY bucket, family, config HAVING count(*) > 1")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_sweep_keeps_its_trials_leaves_no_orphan_and_resumes(autotune, db, stop):
    store_winners(db)
    shapes = [f"--shape={shape}" for shape in ("64x64x128", "64x128x64")]
    arguments, marker = ["-m", "autotune", "sweep", *shapes, "--trials=6", f"--db={db}"], uuid.uuid4().hex
    process = subprocess.Popen(
        [sys.executable, *arguments], env=os.environ | {"TEST_MARKER": marker}, stderr=subprocess.PIPE
    )
    kept = eventually(lambda: sql(db, "SELECT * FROM trials"))
    assert len(processes_marked(marker)) > 1
    process.send_signal(stop)
    _, errors = process.communicate(timeout=30)
    assert process.returncode == (-stop if stop is signal.SIGKILL else 130)
    assert b"Traceback" not in errors
    eventually(lambda: not processes_marked(marker), seconds=10)
    assert sql(db, "SELECT count(*) FROM winners") < [(2,)]

    assert autotune(*arguments[2:], add_db=False).code == 0
    assert sql(db, "SELECT * FROM trials")[: len(kept)] == kept
    assert sql(db, "SELECT count(*), (SELECT count(*) FROM winners), max(sweep_id) FROM trials") == [(12, 2, 1)]
    assert not repeats(db)


def test_killing_a_sweep_kills_a_hung_compiler_s_children():
    script = """
import os
from autotune.base.process import Process
process = Process({})
process.send(os.system, "sleep 600")
process.receive()
"""
    marker = uuid.uuid4().hex
    process = subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TEST_MARKER": marker})
    eventually(lambda: len(processes_marked(marker)) >= 3)
    process.kill()
    process.wait()
    eventually(lambda: not processes_marked(marker), seconds=10)


def test_a_finished_bucket_is_left_alone_until_retuned_and_then_its_winner_is_a_finalist(db):
    [first] = tune(db, trials=3, sampler=Sampler.RANDOM)
    before = db.read_bytes()
    [again] = tune(db, trials=3)
    assert (again.state, again.winner.config, db.read_bytes()) == (State.KEPT, first.winner.config, before)

    [retuned] = tune(db, trials=5, retune=True)
    assert retuned.trials == 6
    assert first.winner.config in [finalist["config"] for finalist in retuned.winner.finalists]
    assert sql(db, "SELECT sweep_id FROM winners") == [(2,)]


def test_a_stopped_retune_does_not_start_over(db):
    tasks = [Task(GEMM, problem(m)) for m in (16, 32)]
    store_winners(db, *(winner(task.problem) for task in tasks))
    tune(db, *tasks, trials=2, retune=True)
    sql(db, "UPDATE sweeps SET finished_at = NULL")
    sql(db, "UPDATE winners SET sweep_id = NULL WHERE bucket LIKE '%m=25..32%'")
    results = tune(db, *tasks, trials=2, retune=True)
    assert [result.state for result in results] == [State.KEPT, State.TUNED]
    assert not repeats(db)


@pytest.mark.parametrize("change", ["triton = '3.5'", "fingerprint = 'before'"])
def test_after_an_upgrade_only_the_old_finalists_are_timed(db, change):
    [fresh] = tune(db, trials=16)
    for table in ("winners", "trials"):
        sql(db, f"UPDATE {table} SET {change}")
    [renewed] = tune(db, trials=16)
    assert renewed.state is State.RETIMED
    assert 0 < renewed.trials < fresh.trials / 4
    old = [finalist["config"] for finalist in fresh.winner.finalists]
    assert all(finalist["config"] in old for finalist in renewed.winner.finalists)
    assert sql(db, "SELECT count(*) FROM winners") == [(2,)]


def test_old_finalists_that_are_no_longer_configs_mean_a_full_search(db):
    finalists = [{"family": "gone", "config": {}}, 7, {"family": {}, "config": SMALL.knobs}]
    store_winners(db, winner(triton="3.5", config=replace(SMALL, block_m=3), finalists=finalists))
    [result] = tune(db, trials=5)
    assert (result.state, result.trials) == (State.TUNED, 5)


def test_a_budget_that_has_run_out_lists_no_space_and_a_later_sweep_goes_on(db, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(type(GEMM), "space", None)
        [late] = tune(db, deadline=time.monotonic())
    assert (late.state, late.trials) == (State.UNREACHED, 0)
    [result] = tune(db, deadline=time.monotonic() + 200, trials=6)
    assert (result.state, result.trials) == (State.TUNED, 6)
