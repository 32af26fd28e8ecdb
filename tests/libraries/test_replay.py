"""The steps between a launch and its replay, without the processes that `record` and `sweep` start."""

import asyncio
import json
import sys
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl

from autotune.base.task import sum_by_bucket
from autotune.measure import graph_bench
from autotune.replay.importing import KernelImporter
from autotune.replay.inspecting import import_kernels, inspect_launch
from autotune.runtime import recording
from autotune.search.options import Options
from autotune.sweep.child import ChildError
from autotune.sweep.driver import sweep
from autotune.sweep.targets import Target
from autotune.user_kernels.errors import NeedsTensorsError
from autotune.user_kernels.kernel import TunedKernel
from autotune.user_kernels.problem import UserConfig
from autotune.user_kernels.recorded import recorder
from autotune.user_kernels.recorded.locating import KernelChangedError
from autotune.workloads import kernel_calls
from autotune_kernels.devices import current_device, gpu_of
from support import DEVICE
from support.scripted import Machine
from support.tunables import N, blocks, double, grid, randn, zeros
from tuning_db import Status, Store

HERE, MODULE = current_device(), sys.modules[__name__]


def no_larger_than_the_input(configs, named, **_):
    return [config for config in configs if config.kwargs["BLOCK"] <= int(named["x_ptr"].max())]


def with_ten_seconds_added(call, quantiles):
    return [1e4 + time for time in triton.testing.do_bench(call, quantiles=quantiles)]


@triton.jit
def swapped(y_ptr, x_ptr, n, BLOCK: tl.constexpr):
    pass


# Each puts an autotuner on a function of another package.
plain = triton.autotune(blocks(16, 32), ["n"])(double)
twin = triton.autotune([*blocks(16), *blocks(32, FAULT=2)], ["n"])(double)
wrapping = triton.autotune(blocks(16, 32), ["n"], do_bench=with_ten_seconds_added)(double)
peeking = triton.autotune(blocks(16, 32, 64), ["n"], {"early_config_prune": no_larger_than_the_input})(double)
heuristic = triton.autotune(blocks(16, 32), [])(triton.heuristics({"FAULT": lambda named: named["n"] // 300})(double))


@pytest.fixture
def record(monkeypatch, tmp_path):
    """Return a function that records launches as one process would. It returns their tasks, and what was left out."""

    def record_launches(tuner, *launches):
        logged, kernel = [], TunedKernel(tuner)
        log = SimpleNamespace(count=logged.append, folder=tmp_path, thread=SimpleNamespace(paused=False))
        with monkeypatch.context() as patch:
            patch.setattr(recording, "_call_log", lambda: log)
            launch_recorder = recorder.Recorder(kernel)
            for args in launches:
                launch_recorder.record(kernel.bind(grid, args, {}), HERE)
        tasks = [
            kernel_calls.read_call(call[1], json.loads(call[3]), count, lambda name: (tmp_path / name).read_bytes())
            for call, count in Counter(logged).items()
            if call[0] == "kernel"
        ]
        left_out = [call[1] for call in logged if call[0] == "unrecorded"]
        return [replace(task, op=replace(task.op, packages=(__name__,))) for task in tasks], left_out

    return record_launches


def inspect(task):
    return inspect_launch(task.op, task.problem.launches[0], False, HERE.index)


def test_a_worker_tells_two_kernels_of_one_name_apart(record, monkeypatch):
    monkeypatch.setattr(graph_bench, "_bench", None)
    [task], _ = record(plain, (randn(), zeros(), N))
    statuses = []
    for op in (task.op, replace(task.op, location=f"{__name__}:twin")):
        graph_bench.load(op, task.problem, gpu_of(HERE), HERE.index)
        statuses.append(graph_bench.run(op.bench_type.trial, UserConfig.of(plain.configs[1])).status)
    assert statuses == ["ok", "compile_error"]  # The second kernel has no such config.


def test_pruning_that_reads_a_tensor_is_given_one(record):
    [task], _ = record(peeking, (torch.arange(40, device=DEVICE), torch.arange(40, device=DEVICE), 40))
    assert [config.knobs["BLOCK"] for config in inspect(task).candidates] == [16, 32]
    with pytest.raises(NeedsTensorsError):
        task.op.compile(task.problem, UserConfig.of(peeking.configs[0]), gpu_of(HERE))


@pytest.mark.parametrize(
    ("edited", "cause"),
    [
        (triton.autotune(blocks(16, 64), [])(double), "another key"),
        (triton.autotune(blocks(16, 32), ["n"])(swapped), "x_ptr has moved"),
        (None, "no kernel called plain"),
    ],
)
def test_an_edit_that_outdates_the_recording_is_named(record, monkeypatch, edited, cause):
    [task], _ = record(plain, (randn(), zeros(), N))
    assert inspect(task).fingerprint == task.op.fingerprint
    monkeypatch.setattr(MODULE, "plain", edited)
    assert cause in inspect(task)
    assert "record the program again" in inspect(task)
    with pytest.raises(KernelChangedError):  # `compile` takes this for a stale winner, and not for a failure.
        task.op.compile(task.problem, UserConfig(()), gpu_of(HERE))


def test_launches_whose_heuristics_differ_do_not_share_a_binary(record):
    tasks, _ = record(heuristic, *((randn(n), zeros(n), n) for n in (256, 272, 320)))
    first, second, third = (task.problem.launches[0].entry["variant"] for task in tasks)
    assert first == second != third


def test_launches_with_no_work_do_not_stand_for_those_with_some(record):
    tasks, _ = record(heuristic, *((randn(), zeros(), n) for n in (0, 0, N)))
    [bucket] = sum_by_bucket(tasks)
    assert [launch.entry["signature"]["args"][2] for launch in bucket.problem.launches] == [N]


def test_many_ranks_do_not_crowd_out_a_rare_shape(record):
    ranks = [task for _ in range(9) for task in record(heuristic, *[(randn(), zeros(), N)] * 2)[0]]
    [bucket] = sum_by_bucket(ranks + record(heuristic, (randn(300), zeros(300), 300))[0])
    assert [launch.entry["signature"]["args"][2] for launch in bucket.problem.launches[:2]] == [N, 300]


def test_a_widened_config_must_pass_on_more_launches_than_the_author_s(record):
    tasks = [task for n in (N,) * 10 + (16,) for task in record(plain, (randn(n), zeros(n), n))[0]]

    async def call(function, *args, timeout):
        return function(*args)

    host = SimpleNamespace(child=lambda *_: SimpleNamespace(call=call, close=lambda: None))
    prepare = KernelImporter((__name__,), widens=True, note=pytest.fail)
    prepared = prepare(sum_by_bucket(tasks), Target(gpu_of(HERE), HERE.index, host))
    assert [(len(task.problem.launches), len(task.problem.elsewhere)) for task in prepared] == [(8, 3), (1, 10)]


def test_children_import_a_library_ahead_only_if_it_has_something_to_tune(record, db):
    tasks, _ = record(plain, (randn(), zeros(), N))
    preloads = []

    def before_call(function, *_):
        if getattr(function, "func", None) is import_kernels:
            preloads.append(function.args[0])
            raise ChildError(Status.CRASHED, "a failure here must not end the sweep")

    class Importer(KernelImporter):
        async def prepare(self, tasks, target):
            await asyncio.sleep(0.01)
            return [replace(task, problem=replace(task.problem, skip_reason="not today")) for task in tasks]

    for packages, expected in ((), 0), ((__name__,), 4):
        with Store(db, writable=True) as store:
            importer, targets = Importer(packages, False, pytest.fail), Machine(before_call=before_call).targets("h100")
            [result] = sweep(tasks, targets, store, Options(), importer=importer)
        assert (result.note, preloads) == ("not today", [[tasks[0].op.location]] * expected)


def test_no_launch_is_left_out_in_silence(record, monkeypatch):
    monkeypatch.setattr(recorder, "describe_contents", None)
    [task], _ = record(plain, (randn(), zeros(), N))
    assert "TypeError" in task.problem.launches[0].entry["unreplayable"]
    monkeypatch.setattr(recorder, "capturing", lambda device: True)
    tasks, [left_out] = record(plain, (randn(), zeros(), N))
    assert (tasks, "capture" in left_out) == ([], True)


def test_a_worker_runs_an_author_s_do_bench_but_not_triton_s_slow_one_beneath_it(record, monkeypatch):
    monkeypatch.setattr(graph_bench, "_bench", None)
    monkeypatch.setattr(triton.testing, "do_bench", lambda *_, **__: [1e6])
    [task], _ = record(wrapping, (randn(), zeros(), N))
    graph_bench.load(task.op, task.problem, gpu_of(HERE), HERE.index)
    result = graph_bench.run(task.op.bench_type.trial, UserConfig.of(wrapping.configs[0]))
    assert 1e7 < result.time_us < 1e9
    assert triton.testing.do_bench(None) == [1e6]
