"""Launches on which a wrong config gives the right result must not store it."""

import pytest
import torch
import triton
import triton.language as tl

import autotune
from autotune import dispatch
from autotune.user_kernels.launch_path import LaunchPath
from support import DEVICE, needs_gpu, runs
from support.tunables import Clock, N, assert_doubles, blocks, double, grid, randn, rejected, stored_winners, zeros

RIGHT_FIRST = blocks(64, 128) + blocks(256, FAULT=1)
with_and_without_reference = pytest.mark.parametrize(
    "reference", [None, lambda x_ptr: {"y_ptr": 2 * x_ptr}], ids=["vote", "reference"]
)


@triton.jit
def row_sums(x_ptr, bias_ptr, y_ptr, COLS: tl.constexpr):
    """Rows are 64 wide, so fewer COLS drop the tail."""
    row = tl.program_id(0)
    total = tl.sum(tl.load(x_ptr + row * 64 + tl.arange(0, COLS), tl.arange(0, COLS) < 64, 0.0))
    tl.store(y_ptr + row, total + tl.load(bias_ptr + row))


@triton.jit
def gather(table_ptr, index_ptr, y_ptr, count_ptr, ROWS: tl.constexpr):
    """With ROWS=1 it reads the first index for all 8 rows."""
    row, col = tl.arange(0, 8)[:, None], tl.arange(0, 16)[None, :]
    index = tl.load(index_ptr + row % ROWS)
    tl.store(y_ptr + row * 16 + col, tl.load(table_ptr + index * 16 + col), row < tl.load(count_ptr))


@with_and_without_reference
@pytest.mark.parametrize("fill", [0, torch.nan, torch.inf])
def test_dummy_inputs_run_the_first_config_and_real_ones_tune(db, reference, fill):
    clock = Clock()
    kernel = autotune.tunable(blocks(32, FAULT=2) + RIGHT_FIRST, reference=reference, **clock.options)(double)
    with runs(predicted=3):
        for _ in range(3):
            kernel[grid](zeros() + fill, zeros(), N)
    assert (kernel.best_config.kwargs, stored_winners(db), clock.timed) == ({"BLOCK": 64}, 0, [])
    answer = dispatch.explain(kernel, zeros(), zeros(), N)
    assert (answer.config["BLOCK"], "could not tell" in answer.reason) == (64, True)
    with runs(tuned=1):
        assert_doubles(kernel)
    assert kernel.best_config.kwargs == {"BLOCK": 128}


@with_and_without_reference
def test_a_launch_with_no_work_stores_nothing(db, reference):
    kernel = autotune.tunable(RIGHT_FIRST, reference=reference, **Clock().options)(double)
    kernel[(1,)](zeros(0), zeros(0), 0)
    assert not stored_winners(db)
    assert_doubles(kernel)
    assert rejected(db) == {256}


@pytest.mark.parametrize(("index", "count"), [(range(8), 0), ([0] * 8, 8)], ids=["all masked", "indices of zero"])
def test_dummy_integers_beside_real_floats_store_nothing(db, index, count):
    kernel = autotune.tunable(space={"ROWS": [8, 16, 1]}, **Clock(lambda named: named["ROWS"]).options)(gather)
    table, y = randn(128), zeros(128)
    kernel[(1,)](table, torch.tensor(index, device=DEVICE), y, torch.tensor([count], device=DEVICE))
    assert not stored_winners(db)
    kernel[(1,)](table, torch.arange(8, device=DEVICE), y, torch.tensor([8], device=DEVICE))
    assert torch.equal(y, table)
    assert rejected(db, "ROWS") == {1}


@pytest.mark.parametrize("voting", [True, False])
@pytest.mark.parametrize("real_cols", [0, 32], ids=["zeros beside a real bias", "padded with zeros"])
def test_zeros_in_part_of_the_inputs_hide_no_dropped_tail(db, voting, real_cols):
    reference = None if voting else lambda x_ptr, bias_ptr: {"y_ptr": x_ptr.sum(1) + bias_ptr}
    clock = Clock(lambda named: named["COLS"])
    kernel = autotune.tunable(space={"COLS": [64, 128, 32]}, reference=reference, **clock.options)(row_sums)
    x = randn(4 * 64).view(4, 64)
    x[:, real_cols:] = 0
    kernel[(4,)](x, randn(4), zeros(4))
    assert (kernel.best_config.kwargs, rejected(db, "COLS")) == ({"COLS": 64}, {32})


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32])
def test_constant_inputs_hide_no_wrong_index(db, dtype):
    @autotune.tunable(space={"PERIOD": [256, 512, 16]}, **Clock(lambda named: named["PERIOD"]).options)
    @triton.jit
    def copy(x_ptr, y_ptr, PERIOD: tl.constexpr):
        tl.store(y_ptr + tl.arange(0, 256), tl.load(x_ptr + tl.arange(0, 256) % PERIOD))

    x = torch.ones(N, dtype=dtype, device=DEVICE)
    copy[(1,)](x, y := torch.zeros_like(x))
    assert (rejected(db, "PERIOD"), x.eq(1).all(), y.eq(1).all()) == ({16}, True, True)


def test_integers_that_hold_the_answer_hide_no_config_from_the_vote(db):
    x = torch.arange(N, device=DEVICE)
    assert_doubles(autotune.tunable(RIGHT_FIRST, **Clock().options)(double), x=x, y=2 * x)
    assert rejected(db) == {256}


def test_configs_may_skip_different_parts_of_an_output_that_was_zeroed_for_them(db):
    @autotune.tunable(blocks(4, 8, 16), reference=lambda x_ptr: {"y_ptr": x_ptr.tril()})
    @triton.jit
    def lower(x_ptr, y_ptr, BLOCK: tl.constexpr):
        row, col = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
        values = tl.where(col <= row, tl.load(x_ptr + row * 32 + col), 0.0)
        tl.store(y_ptr + row * 32 + col, values, col // BLOCK <= row // BLOCK)

    lower[(1,)](randn(1024).view(32, 32), zeros(1024).view(32, 32))
    assert (stored_winners(db), rejected(db)) == (1, set())


@pytest.mark.parametrize(
    ("fill", "most_trials"), [(0.0, 1), (1.0, 40)], ids=["zeros", "an update that changes nothing"]
)
def test_launches_that_show_nothing_seldom_run_trials(db, fill, most_trials):
    trials = []

    @autotune.tunable(blocks(256, 512), post_hook=lambda named, exception: trials.append(1))
    @triton.jit
    def scale(x_ptr, factor_ptr, BLOCK: tl.constexpr):
        offsets = tl.arange(0, 256)
        tl.store(x_ptr + offsets, tl.load(x_ptr + offsets) * tl.load(factor_ptr + offsets))

    x, factor = zeros() + fill, zeros() + fill
    for _ in range(100):
        scale[(1,)](x, factor)
    assert len(trials) <= most_trials
    assert not stored_winners(db)
    for _ in range(100):
        scale[(1,)](randn(), randn())
    assert stored_winners(db) == 1


@needs_gpu
def test_an_untuned_key_takes_the_warm_path_between_looks(monkeypatch):
    kernel, slow = autotune.tunable(blocks(64, 128))(double), []
    launch_slowly = LaunchPath._launch_slowly
    monkeypatch.setattr(LaunchPath, "_launch_slowly", lambda *args: slow.append(1) or launch_slowly(*args))
    x, y = zeros(), zeros()
    with runs(predicted=2000):
        for _ in range(2000):
            kernel[grid](x, y, N)
    assert len(slow) < 100
    for _ in range(400):
        assert_doubles(kernel)
    with runs(tuned=1):
        assert_doubles(kernel)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_an_output_that_holds_the_answer_hides_nothing_even_if_every_config_is_wrong(dtype):
    x = torch.arange(N, dtype=dtype, device=DEVICE)
    kernel = autotune.tunable(blocks(64, 128, FAULT=1), reference=lambda x_ptr: {"y_ptr": 2 * x_ptr})(double)
    with pytest.raises(RuntimeError, match="128 of 256 elements are wrong: they are left unwritten"):
        kernel[grid](x, 2 * x, N)


def test_a_reference_may_leave_part_of_an_output_as_it_was(db):
    def reference(x_ptr, y_ptr, n):
        return {"y_ptr": torch.cat([2 * x_ptr[:n], y_ptr[n:]])}

    autotune.tunable(RIGHT_FIRST, reference=reference)(double)[grid](randn(), randn(), 100)
    assert (stored_winners(db), rejected(db)) == (1, {256})


def test_zeros_in_an_accumulator_or_a_weight_do_not_delay_tuning(db):
    @triton.jit
    def count(index_ptr, counts_ptr):
        tl.atomic_add(counts_ptr + tl.load(index_ptr + tl.arange(0, 32)), 1.0)

    @triton.jit
    def gate(x_ptr, weight_ptr):
        offsets = tl.arange(0, 256)
        tl.store(x_ptr + offsets, tl.load(x_ptr + offsets) * tl.sigmoid(tl.load(weight_ptr + offsets)))

    tunable = autotune.tunable(space={"num_warps": [1, 2]})
    tunable(count)[(1,)](torch.randint(8, (32,), device=DEVICE), zeros(8))
    tunable(gate)[(1,)](randn(), zeros())
    assert stored_winners(db) == 2
