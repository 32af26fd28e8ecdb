"""Tuning never updates the caller's memory twice, keeps none of it alive, and copes with having too little."""

import contextlib
import gc
import weakref

import pytest
import torch
import triton
import triton.language as tl

import autotune
from autotune import dispatch
from autotune.user_kernels.accesses import INDIRECT, find_accesses
from support import DEVICE, ROOT, python, runs
from support.tunables import (
    Clock,
    N,
    assert_doubles,
    blocks,
    double,
    grid,
    increment,
    randn,
    rejected,
    rows,
    stored_winners,
    total,
    zeros,
)  # fmt: skip


@triton.jit
def add_one(pointer, count):
    tl.store(pointer + tl.arange(0, 64), tl.load(pointer + tl.arange(0, 64)) + 1, tl.arange(0, 64) < count)


@triton.jit
def through_table(table, other, COUNT: tl.constexpr):
    table = tl.load(table).to(tl.pointer_type(tl.float32))
    add_one(table, COUNT)


@triton.jit
def through_integer(address, other, COUNT: tl.constexpr):
    add_one(tl.cast(address.to(tl.int64), other.dtype), COUNT)  # An address on the CPU may fit in 32 bits.


def table_of(tensor):
    return torch.tensor([tensor.data_ptr()], device=DEVICE)


def with_counts(kernel, hook=False):
    """Make a kernel tunable. Its last config updates only 16 of 64 elements."""
    options = Clock(lambda named: named["COUNT"]).options if hook else {}
    return autotune.tunable(space={"COUNT": [64, 65, 16]}, **options)(kernel)


@pytest.mark.parametrize(("kernel", "address"), [(through_table, table_of), (through_integer, torch.Tensor.data_ptr)])
def test_writes_through_an_address_get_no_trials(db, kernel, address):
    kernel, w = with_counts(kernel), zeros(64)
    with pytest.warns(RuntimeWarning, match="cannot be checked, so it is not tuned") as caught:
        kernel[(1,)](address(w), zeros()), kernel[(1,)](address(w), zeros())
    assert (w.tolist(), len(caught), stored_winners(db)) == ([2] * 64, 1, 0)


@pytest.mark.parametrize(("kernel", "address"), [(through_table, table_of), (through_integer, torch.Tensor.data_ptr)])
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_tensor_behind_an_address_is_checked_if_it_is_an_argument_or_there_are_hooks(
    db, kernel, address, is_argument
):
    w = randn(64)
    expected = w + 1
    with_counts(kernel, hook=not is_argument)[(1,)](address(w), w if is_argument else zeros())
    assert torch.equal(w, expected)
    assert rejected(db, "COUNT") == {16}


def test_a_table_that_is_only_read_through_does_not_prevent_tuning(db):
    @autotune.tunable(space={"COUNT": [64, 65, 16]})
    @triton.jit
    def gather(table, y_ptr, COUNT: tl.constexpr):
        x_ptr = tl.load(table).to(tl.pointer_type(tl.float32))
        tl.store(y_ptr + tl.arange(0, 64), tl.load(x_ptr + tl.arange(0, 64)), tl.arange(0, 64) < COUNT)

    x = randn(64)
    gather[(1,)](table_of(x), zeros(64))
    assert (stored_winners(db), rejected(db, "COUNT")) == (1, {16})


@pytest.mark.skipif(DEVICE.type != "cpu", reason="shares a CPU tensor")
def test_a_flag_that_other_processes_share_is_not_waited_on_in_a_copy(db):
    @autotune.tunable(blocks(32, 64))
    @triton.jit
    def barrier(arrived, ranks, BLOCK: tl.constexpr):
        tl.atomic_add(arrived, 1)
        while tl.atomic_add(arrived, 0) < ranks:
            pass

    arrived = torch.zeros(1, dtype=torch.int32).share_memory_()
    with pytest.warns(RuntimeWarning, match="waits on arrived, which other processes share"):
        barrier[(1,)](arrived, 1)
    assert arrived.item() == 1


def test_accesses_are_followed_through_variables_loops_and_calls():
    @triton.jit
    def kernel(x, y, z, w, unused, FINISH: tl.constexpr):
        pointer = x + tl.arange(0, 4)
        values = tl.load(pointer).to(y.dtype.element_ty)
        pointer = tl.make_block_ptr(y, (4,), (1,), (0,), (4,), (0,))
        for _ in range(2):
            tl.store(pointer, values)
            pointer = z
        add_one(count=4, pointer=w)

    accesses = find_accesses(kernel, ["x", "y", "z", "w", "unused"])
    assert (accesses.read, accesses.written) == ({"x", "w"}, {"y", "z", "w"})
    assert find_accesses(through_table, ["table", "other"]).written == {INDIRECT}


@contextlib.contextmanager
def without_gc():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize("fill", [0, 1], ids=["dummy inputs", "real inputs"])
@pytest.mark.parametrize("key", ["n", "x_ptr"])
def test_no_tensor_outlives_its_launch(key, fill):
    watched = []

    def watch(named, reset_only=False):
        watched.append(weakref.ref(named["x_ptr"]))

    configs = [triton.Config({"BLOCK": 16}, pre_hook=out_of_memory), *blocks(32, FAULT=2), *blocks(64, 128)]
    kernel = autotune.tunable(configs, [key], pre_hook=watch, restore_value=["y_ptr"])(double)

    def step():
        x, activations = randn() * fill, randn()
        watched.extend(map(weakref.ref, (x, activations)))
        assert_doubles(kernel, x=x)

    with without_gc():
        for _ in range(4):
            step()
        assert not [reference for reference in watched if reference() is not None]


def test_the_first_search_of_a_process_keeps_no_tensor_alive(db):
    program = f"""if True:
        import gc, sys, weakref
        sys.path.insert(0, {str(ROOT / "tests")!r})
        from autotune import tunable
        from support.tunables import double, assert_doubles, randn

        def step():
            x = randn(32)
            kernel = tunable(space={{"BLOCK": [32], "FAULT": range(3, 36)}}, do_bench=lambda *a, **k: 1.0)
            assert_doubles(kernel(double), 32, x=x)
            return weakref.ref(x)

        gc.disable()
        print(step()())
    """
    result = python("-c", program, AUTOTUNE_DB=str(db))
    assert result.stdout == "None\n", result.stderr


def test_a_config_that_runs_out_of_memory_loses(db):
    configs = [triton.Config({"BLOCK": 256}, pre_hook=out_of_memory), *blocks(32, 64)]
    with runs(tuned=1):
        assert_doubles(autotune.tunable(configs, **Clock().options)(double))
    assert rows(db, "SELECT config ->> 'BLOCK' FROM winners") == [(64,)]


def test_without_room_for_copies_tritons_tuner_picks_a_config(db, monkeypatch):
    configs = [triton.Config({"BLOCK": 256}, pre_hook=out_of_memory), *blocks(32, 128, 64)]
    kernel, x, y = autotune.tunable(configs, **Clock().options)(double), randn(), zeros()
    monkeypatch.setattr(torch, "empty_like", out_of_memory)
    with pytest.warns(RuntimeWarning, match="Triton's tuner picked a config"):
        assert_doubles(kernel, x=x, y=y)
    assert (kernel.best_config.kwargs, stored_winners(db)) == ({"BLOCK": 128}, 0)
    assert dispatch.explain(kernel, x, y, N).config["BLOCK"] == 128


def test_without_room_for_copies_no_update_is_applied_twice(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", out_of_memory)
    x, y = zeros() + 1, zeros(1)
    with pytest.warns(RuntimeWarning, match="if restore_value named x_ptr"):
        autotune.tunable(blocks(64, 128))(increment)[grid](x, N)
    with pytest.warns(RuntimeWarning, match="Triton's tuner picked"):
        autotune.tunable(blocks(64, 128), restore_value=["x_ptr"])(increment)[grid](x, N)
    with pytest.warns(RuntimeWarning, match="Triton's tuner picked"):
        autotune.tunable(blocks(64, 128), reset_to_zero=["y_ptr"])(total)[grid](x, y, N)
    assert (x.tolist(), y.item()) == ([3] * N, 3 * N)
