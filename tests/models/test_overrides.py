"""When `autotune.enable()` puts our kernels into PyTorch's dispatcher, and when it takes them out."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

import autotune
from autotune import dispatch
from autotune.runtime import router
from autotune.runtime.aten import kernels, overrides, switch
from autotune.winners import catalog
from autotune_kernels.gemm.problem import Epilogue
from autotune_kernels.gpu import KNOWN_GPUS
from support import assert_near, needs_gpu, ones, problem, randn, runs, winner
from support.enabling import broadcast_mul_winner, configure_with, overridden_operators
from support.enabling import original_tables as original_tables


def test_only_operators_with_a_speedup_on_this_gpu_are_overridden(db, original_tables):
    autotune.enable()
    assert not overridden_operators(original_tables)
    configure_with(
        db,
        winner(problem(layout="NT")),
        broadcast_mul_winner(),
        winner(problem(batch=4), torch_us=5.0),
        winner(problem(epilogue=Epilogue(bias=True)), gpu=KNOWN_GPUS["a10"]),
    )
    assert overridden_operators(original_tables) == {"linear", "mm", "mul.Tensor", "mul_.Tensor"}
    x = randn(64, 64)
    with runs(tuned=2):
        functional.linear(x, x) * x[0]
    dispatch.configure(use="torch")
    assert not overridden_operators(original_tables)


def test_a_with_block_restores_the_previous_state(db, original_tables):
    configure_with(db, winner())
    with pytest.raises(RuntimeError), autotune.enable():
        ones(2, 3) @ ones(2, 3)
    assert not overridden_operators(original_tables)
    autotune.enable()
    with autotune.enable():
        pass
    assert overridden_operators(original_tables) == {"mm"}


def test_pointwise_kernels_leave_when_they_are_of_no_use_and_return_for_large_tensors(original_tables, monkeypatch):
    clock = SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(overrides, "time", clock)
    dispatch.configure(use="kernels")
    x, small, large = ones(2, dtype=torch.complex64), ones(1, 1).double(), ones(1, 1).double().expand(kernels.LARGE, 1)
    switch._kernels.route(["mul.Tensor", "mm"], withdraw_if_useless=True)
    with runs(torch=kernels.PATIENCE + 1):
        assert all((x * 2)[0] == 2 for _ in range(2 * kernels.PATIENCE))
    small @ small
    assert overridden_operators(original_tables) == {"mm"}
    large @ small
    assert overridden_operators(original_tables) == {"mm", "mul.Tensor"}
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.mul, x, x).result()
        with runs(torch=2 * kernels.PATIENCE):  # While two threads are calling, the table is left as it is.
            assert all((x * 2)[0] == 2 for _ in range(2 * kernels.PATIENCE))
        clock.now += 2 * overrides.QUIET_SECONDS
        assert all((x * 2)[0] == 2 for _ in range(kernels.PATIENCE))
        assert overridden_operators(original_tables) == {"mm"}


def test_the_table_is_not_rewritten_while_another_thread_calls_it(db, original_tables, monkeypatch):
    configure_with(db, winner())
    x, clock = randn(32, 32), SimpleNamespace(now=1.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(overrides, "time", clock)
    with ThreadPoolExecutor(1) as pool:
        autotune.enable()
        pool.submit(torch.mm, x, x).result()
        library = router.overridden["mm"]
        dispatch.configure(), autotune.disable(), autotune.enable(), dispatch.configure(use="torch")
        with runs():
            assert_near(x @ x, x.double() @ x.double())
        assert router.overridden == {"mm": library}
        clock.now += 2 * overrides.QUIET_SECONDS
        x @ x
        assert not overridden_operators(original_tables)


def test_settings_can_change_while_other_threads_run_the_model(db):
    configure_with(db, winner(problem(layout="NT")), broadcast_mul_winner())
    x, done = randn(8, 8), threading.Event()
    expected = functional.linear(x, x) * x[0]

    def serve():
        while not done.is_set():
            assert torch.equal(functional.linear(x, x) * x[0], expected)

    with ThreadPoolExecutor(2) as pool:
        servers = [pool.submit(serve) for _ in range(2)]
        try:
            for _ in range(40):
                autotune.enable(), dispatch.configure(), autotune.disable()
        finally:
            done.set()
    assert [server.result() for server in servers] == [None, None]


def test_many_winners_of_another_gpu_route_nothing(db, original_tables, monkeypatch):
    monkeypatch.setattr(catalog, "MAX_LISTED", 4)
    configure_with(db, *(winner(problem(n=n), gpu=KNOWN_GPUS["a10"]) for n in range(16, 160, 16)))
    autotune.enable()
    assert not overridden_operators(original_tables)


@needs_gpu
def test_a_capture_brings_the_pointwise_kernels_back_and_replays(db, original_tables):
    configure_with(db, winner(), broadcast_mul_winner(host_us=99.0))
    x, graph = randn(64, 64), torch.cuda.CUDAGraph()
    with autotune.enable():
        for _ in range(2 * kernels.PATIENCE):
            x @ x * x[0]
        assert overridden_operators(original_tables) == {"mm"}
        with runs(tuned=2), torch.cuda.graph(graph):
            result = x @ x * x[0]
    x.normal_()
    graph.replay()
    assert_near(result, x.double() @ x.double() * x[0])
