"""The winners in `reports/`, and their copies in the package. After a change to a kernel, sweep and publish again."""

import warnings

import pytest

from autotune import dispatch
from autotune.base.settings import Settings, default_database
from autotune.base.task import sum_by_bucket
from autotune.search.history import TrialHistory
from autotune.search.options import Options, Sampler
from autotune.sweep.driver import State, sweep
from autotune.winners import layers, published
from autotune.winners.catalog import Catalog
from autotune.winners.validity import unusable_reason
from autotune.workloads import presets
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gpu import KNOWN_GPUS
from autotune_kernels.ops import OPS
from support import GPU, ROOT, problem, randn, runs, store_winners, winner
from support.scripted import Machine
from tuning_db import Export, Store

REPORTS = sorted(ROOT.glob("reports/*/winners.jsonl"))
SHIPPED = published.FOLDER


@pytest.fixture
def publish():
    return lambda *rows: store_winners(published.winners_file(rows[0].triton), *rows)


def test_the_package_has_the_reports_winners_and_all_are_current():
    reported, files = layers.read_winners(REPORTS), sorted(SHIPPED.glob("triton-*.db"))
    assert reported
    assert [row.bucket for row in reported if unusable_reason(row, OPS[row.op], triton=row.triton)] == []
    assert Export(layers.read_winners(files), {}).digest == Export(reported, {}).digest
    for path in files:
        assert {published.winners_file(row.triton).name for row in layers.read_winners([path])} == {path.name}


@pytest.mark.parametrize("gpu", ["h100", "h200"])
@pytest.mark.parametrize("triton", ["3.6", "3.9"])
def test_the_package_has_the_whole_default_workload(gpu, triton):
    rows = layers.read_winners([SHIPPED / published.winners_file(triton).name])
    shipped = {(row.op, row.bucket) for row in rows if row.gpu.name == KNOWN_GPUS[gpu].name}
    assert {(task.op.name, task.problem.bucket) for task in presets.default_workload()} - shipped == set()


def test_a_call_uses_a_published_winner_only_under_the_default_database(publish, db):
    publish(winner(problem(16)))
    a, b = randn(16, 64), randn(64, 64)
    dispatch.configure()
    with runs(tuned=1):
        dispatch.matmul(a, b)
    assert not default_database().exists()
    store_winners(db)
    dispatch.configure(db=db)
    with runs(torch=1):
        dispatch.matmul(a, b)


def test_the_users_winner_takes_precedence_unless_it_is_stale(publish):
    publish(winner(problem(16), time_us=3.0), winner(problem(32), time_us=3.0))
    store_winners(default_database(), winner(problem(16), time_us=4.0), winner(problem(32), time_us=4.0, triton="3.5"))
    catalog = Catalog(Settings.resolve({}))
    assert [catalog.find(GEMM, problem(m), GPU).time_us for m in (16, 32)] == [4.0, 3.0]


def test_winners_that_were_published_for_another_triton_give_no_warning(publish):
    publish(winner(problem(16), triton="3.5"))
    with warnings.catch_warnings(action="error"):
        assert "Triton" not in Catalog(Settings.resolve({})).find(GEMM, problem(16), GPU)


def test_only_the_commands_that_speak_for_calls_read_the_published_winners(publish, autotune):
    h100 = KNOWN_GPUS["h100"]
    publish(winner(problem(16), gpu=h100))
    store_winners(default_database(), winner(problem(32), gpu=h100))
    explained = autotune("explain", "16x64x64", "--dtype", "fp16", "--layout", "NN", "--gpu", "h100", add_db=False)
    assert "source  tuned" in explained.out
    assert "2 usable winners" in autotune("doctor", add_db=False).out
    shown = autotune("show", add_db=False).out
    assert ("25..32" in shown, "13..16" in shown) == (True, False)


def test_a_first_search_learns_from_the_published_trials_of_its_own_architecture(db, monkeypatch):
    monkeypatch.setattr(published, "FOLDER", SHIPPED)
    with Store(db, writable=True) as store:
        seen = {name: [*TrialHistory(store, KNOWN_GPUS[name]).observations(GEMM)] for name in ("h100", "a100")}
    assert seen["a100"] == []
    assert {trial.config.family for trial in seen["h100"]} == set(GEMM.families)
    assert all(GEMM.fits(trial.problem, trial.config, trial.gpu) for trial in seen["h100"])


@pytest.mark.parametrize("gpu", ["h100", "h200"])
def test_merged_winners_serve_their_triton_and_are_re_timed_under_another(autotune, db, gpu):
    assert autotune("merge", ROOT / "reports" / KNOWN_GPUS[gpu].name / "winners.jsonl").code == 0
    tuned = {(row.op, row.bucket) for row in layers.read_winners([db])}
    tasks = [task for task in sum_by_bucket(presets.default_workload()) if (task.op.name, task.problem.bucket) in tuned]
    options = Options(Sampler.RANDOM)
    assert len(tasks) > 300
    with Store(db, writable=True) as store:
        assert {result.state for result in sweep(tasks, Machine("3.6").targets(gpu), store, options)} == {State.KEPT}
        results = sweep(tasks[::100], Machine("3.99").targets(gpu), store, options)
        assert {result.state for result in results} == {State.RETIMED}
        examples = [row for row in store.winners() if row.bucket == "m=13..16 n=768 k=3072 bf16 NT"]
    assert {row.beats_torch_eagerly for row in examples} == {True}  # The README uses this bucket as its example.
