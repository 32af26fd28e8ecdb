"""`@autotune.tunable`. A `do_bench` that reads the config stands in for the clock where a test needs a known winner."""

import asyncio
import contextlib
import json
import sqlite3
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import autotune
from autotune import dispatch
from support import DEVICE, GPU, needs_gpu, python, runs

N = 256


@triton.jit
def double(x_ptr, y_ptr, n, BLOCK: tl.constexpr, FAULT: tl.constexpr = 0):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = offsets < (n // 2 if FAULT == 1 else n)
    tl.static_assert(FAULT != 2)
    tl.store(y_ptr + offsets, 2 * tl.load(x_ptr + offsets, inside), inside)


@triton.jit
def increment(x_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x_ptr + offsets, tl.load(x_ptr + offsets, offsets < n) + 1, offsets < n)


@triton.jit
def total(x_ptr, y_ptr, n, BLOCK: tl.constexpr, PARTIAL: tl.constexpr = False):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(y_ptr + tl.program_id(0) * PARTIAL, tl.sum(tl.load(x_ptr + offsets, offsets < n, 0)))


def grid(meta):
    return (triton.cdiv(meta["n"], meta["BLOCK"]),)


def blocks(*sizes, **more):
    return [triton.Config({"BLOCK": size, **more}) for size in sizes]


def randn(n=N, dtype=torch.float32):
    return torch.randn(n, dtype=dtype, device=DEVICE)


def zeros(n=N):
    return torch.zeros(n, device=DEVICE)


def doubled(kernel, n=N, dtype=torch.float32, y=None, x=None):
    x = randn(n, dtype) if x is None else x
    y = torch.zeros_like(x) if y is None else y
    kernel[grid](x, y, n)
    assert torch.equal(y, 2 * x)


class Clock:
    """Options for `tunable` under which a config takes the time that `cost` says."""

    def __init__(self, cost=lambda named: 1000 / named["BLOCK"]):
        self.timed, self._cost = [], cost
        self.options = {"pre_hook": self._hook, "do_bench": self._bench}

    def _hook(self, named, reset_only=False):
        self._named = named

    def _bench(self, call, quantiles):
        call()
        self.timed.append(self._named)
        return [self._cost(self._named)] * len(quantiles)


def rows(db, query):
    with contextlib.closing(sqlite3.connect(db)) as connection:
        return connection.execute(query).fetchall()


@pytest.fixture(autouse=True)
def database(isolated, db):
    dispatch.configure(db=db)


def test_the_fastest_wins_and_is_found_again_without_timing(db):
    clock = Clock()
    with runs(tuned=4):
        for _ in range(2):
            clock.timed.clear()
            kernel = autotune.tunable(blocks(32, 128, 64), ["n"], **clock.options)(double)
            doubled(kernel)
            doubled(kernel)
            assert kernel.best_config.kwargs == {"BLOCK": 128}
            dispatch.configure()
    assert not clock.timed
    assert rows(db, "SELECT op, bucket, time_us FROM winners") == [("double", "n=256 fp32,fp32", 1e6 / 128)]
    assert rows(db, "SELECT status, count(*) FROM trials GROUP BY 1") == [("ok", 3)]
    answer = dispatch.explain(kernel, randn(), zeros(), N)
    assert (answer.source, answer.config["BLOCK"]) == ("tuned", 128)


def test_keys_dtypes_and_buckets_tell_winners_apart(db):
    kernel = autotune.tunable(blocks(64, 128), bucket={"n": triton.next_power_of_2}, name="twice")(double)
    for n, dtype in ((200, torch.float32), (129, torch.float32), (257, torch.float32), (256, torch.float16)):
        doubled(kernel, n, dtype)
    kernel[grid](n=130, y_ptr=zeros(), x_ptr=randn())
    assert rows(db, "SELECT bucket FROM winners WHERE op = 'twice' ORDER BY id") == [
        ("n=256 fp32,fp32",),
        ("n=512 fp32,fp32",),
        ("n=256 fp16,fp16",),
    ]


def test_a_warm_launch_picks_the_binary_that_suits_its_arguments():
    kernel, memory = autotune.tunable(blocks(64, 128))(double), randn(1000)
    for _ in range(4):
        for x in (memory[:256], memory[:1], memory[:17], memory[1:257]):
            doubled(kernel, len(x), x=x)


def test_a_space_is_searched_and_not_exhausted(db):
    @triton.jit
    def idle(x_ptr, A: tl.constexpr, B: tl.constexpr, MODE: tl.constexpr):
        tl.store(x_ptr, 1)

    clock = Clock(lambda named: (1 + abs(named["A"].bit_length() - 5)) * named["B"] * (1 + (named["MODE"] != "b")))
    space = {"A": [2**power for power in range(8)], "B": [1, 2, 4, 8], "MODE": [None, "a", "b"], "num_warps": [4]}
    kernel = autotune.tunable(space=space, **clock.options)(idle)
    kernel[(1,)](zeros())
    assert kernel.best_config.kwargs == {"A": 16, "B": 1, "MODE": "b"}
    assert rows(db, "SELECT count(DISTINCT config), count(*) FROM trials") == [(32, 32)]


def test_trials_leave_the_callers_data_and_generator_alone():
    def reference(x_ptr):
        torch.rand(1, device=DEVICE)
        return {"x_ptr": x_ptr.add_(1)}

    for options in ({}, {"restore_value": ["x_ptr"]}, {"reference": reference}):
        kernel, x = autotune.tunable(blocks(64, 128), name=str(options.keys()), **options)(increment), zeros()
        torch.manual_seed(1)
        for expected in (1, 2):
            kernel[grid](x, N)
            assert x.eq(expected).all()
        drawn = randn()
        torch.manual_seed(1)
        assert torch.equal(drawn, randn())


def test_the_copies_have_the_callers_strides_offsets_and_aliasing():
    memory, clock = randn(1000), Clock()
    x, y = memory[3 : 3 + N].view(16, 16).T, memory[500 : 500 + N]
    autotune.tunable(blocks(64, 128), **clock.options)(double)[grid](x, y, N)
    seen = clock.timed[0]
    assert seen["x_ptr"].data_ptr() != x.data_ptr()
    assert (seen["x_ptr"].stride(), seen["x_ptr"].data_ptr() % 16) == ((1, 16), 12)
    assert seen["y_ptr"].data_ptr() - seen["x_ptr"].data_ptr() == 4 * 497
    assert torch.equal(seen["x_ptr"], x)


@pytest.mark.parametrize("stale", [N, 0, 1], ids=["zeros", "holding the answer", "holding nearly all of it"])
@pytest.mark.parametrize(
    "reference", [None, lambda x_ptr, **_: {"y_ptr": 2 * x_ptr.double()}], ids=["vote", "reference"]
)
def test_a_fast_config_that_writes_half_its_output_is_rejected(db, reference, stale):
    configs = blocks(256, FAULT=1) + blocks(32, 64) + blocks(128, FAULT=2)
    kernel, x = autotune.tunable(configs, reference=reference, **Clock().options)(double), randn()
    doubled(kernel, x=x, y=2 * x * (torch.arange(N, device=DEVICE) >= stale))
    assert kernel.best_config.kwargs == {"BLOCK": 64}
    failed = dict(rows(db, "SELECT status, reason FROM trials WHERE status != 'ok'"))
    assert failed.keys() == {"wrong", "compile_error"}
    assert "in y_ptr, 128 of 256 elements are wrong" in failed["wrong"]


def test_garbage_beside_an_output_does_not_hide_a_wrong_one():
    memory = torch.full((1000,), 3e37, device=DEVICE)
    memory[:N], memory[-1] = 0, torch.nan
    kernel = autotune.tunable(blocks(256, FAULT=1) + blocks(32, 64), **Clock().options)(double)
    doubled(kernel, y=memory[:N])


def test_integers_that_hold_the_references_answer_do_not_hide_a_wrong_config():
    configs, x = blocks(256, FAULT=1) + blocks(32), torch.arange(N, device=DEVICE)
    kernel = autotune.tunable(configs, reference=lambda x_ptr: {"y_ptr": 2 * x_ptr}, **Clock().options)(double)
    doubled(kernel, x=x, y=2 * x)
    assert kernel.best_config.kwargs == {"BLOCK": 32}


@pytest.mark.parametrize("mask", [-1e9, -1e38, -torch.inf])
def test_a_mask_in_an_output_does_not_hide_a_wrong_config(mask):
    x = randn()
    x[: N // 2] = mask
    doubled(autotune.tunable(blocks(256, FAULT=1) + blocks(32, 64), **Clock().options)(double), x=x)


def test_a_sum_that_cancels_is_no_disagreement():
    x, y = randn(4096), zeros(1)
    autotune.tunable(blocks(64, 256, 1024))(total)[grid](x - x.mean(), y, 4096)
    assert y.abs() < 1e-2


def test_arguments_of_two_dtypes_may_share_a_storage():
    @autotune.tunable(blocks(64, 128, 256))
    @triton.jit
    def kernel(flag_ptr, y_ptr, BLOCK: tl.constexpr):
        tl.store(flag_ptr, 1)
        tl.store(y_ptr, 1 + BLOCK * 1e-8)

    workspace = torch.zeros(8, dtype=torch.int32, device=DEVICE)
    kernel[(1,)](workspace[:4], workspace[4:].view(torch.float32))
    assert workspace[0] == 1


def test_restore_value_guards_a_tensor_that_is_reached_through_a_table():
    @autotune.tunable(blocks(64, 128), restore_value=["x_ptr"])
    @triton.jit
    def kernel(x_ptr, table_ptr, BLOCK: tl.constexpr):
        reached = tl.load(table_ptr).to(tl.pointer_type(tl.float32))
        tl.store(reached, tl.load(reached) + 1)

    x = zeros(1)
    kernel[(1,)](x, torch.tensor([x.data_ptr()], device=DEVICE))
    assert x.item() == 1


def test_a_reference_may_use_autograd_whatever_the_callers_mode():
    def gradient(x_ptr):
        return {"y_ptr": torch.autograd.grad(x_ptr.requires_grad_().square().sum(), x_ptr)[0]}

    with torch.inference_mode():
        doubled(autotune.tunable(blocks(32, 64), reference=gradient)(double))


def test_a_reference_outranks_the_majority():
    configs = blocks(128, 256, FAULT=1) + blocks(32)
    kernel = autotune.tunable(configs, reference=lambda x_ptr: {"y_ptr": 2 * x_ptr}, **Clock().options)(double)
    doubled(kernel)
    with pytest.raises(RuntimeError, match="none of 1 configs of double is right: in y_ptr"):
        doubled(autotune.tunable(blocks(32), reference=lambda x_ptr: {"y_ptr": 2.001 * x_ptr})(double))
    doubled(autotune.tunable(blocks(32), reference=lambda x_ptr: {"y_ptr": 2.001 * x_ptr}, check=0.01)(double))


def test_results_that_depend_on_the_config_need_check_false():
    configs, x, y = blocks(32, 64, 128, PARTIAL=True), randn(), zeros(8)
    with pytest.raises(RuntimeError, match=r"shared by most of 3 configs.*check=False"):
        autotune.tunable(configs)(total)[grid](x, y, N)
    assert not y.any()
    autotune.tunable(configs, check=False)(total)[grid](x, y, N)
    torch.testing.assert_close(y.sum(), x.sum())


def test_reset_to_zero_resets_at_a_keys_first_launch_as_in_triton():
    x, y = torch.ones(N, device=DEVICE), zeros(1) + 7
    for reference in (None, None, lambda x_ptr, y_ptr: {"y_ptr": y_ptr + x_ptr.sum()}):
        kernel = autotune.tunable(blocks(64, 128), ["n"], reset_to_zero=["y_ptr"], reference=reference)(total)
        for expected in (N, 2 * N):
            kernel[grid](x, y, N)
            assert y.item() == expected
            dispatch.configure()


def test_hooks_surround_every_trial_and_a_configs_hook_every_launch():
    events = []
    configs = [triton.Config({"BLOCK": each}, pre_hook=lambda named: events.append("config")) for each in (64, 128)]
    kernel = autotune.tunable(
        configs + blocks(32, FAULT=2),
        pre_hook=lambda named, reset_only=False: events.append("reset" if reset_only else "pre"),
        post_hook=lambda named, exception: events.append("failed" if exception else "post"),
    )(double)
    doubled(kernel)
    doubled(kernel)
    assert events[:3] == ["pre", "config", "post"]
    assert events[-3:] == ["reset", "config", "config"]
    assert (events.count("failed"), events.count("pre")) == (1, events.count("post") + 1)


@pytest.mark.skipif(not GPU.has_tma, reason="needs TMA")
def test_descriptors_are_copied_and_a_configs_hook_sets_their_blocks(db):
    def set_block(named):
        named["x"].block_shape = [named["BLOCK"]]

    @autotune.tunable([triton.Config({"BLOCK": each}, pre_hook=set_block) for each in (64, 128)])
    @triton.jit
    def kernel(x, n, BLOCK: tl.constexpr):
        x.store([tl.program_id(0) * BLOCK], x.load([tl.program_id(0) * BLOCK]) + 1)

    x = zeros()
    for expected in range(1, 7):
        if expected == 2:
            dispatch.configure()
        kernel[grid](TensorDescriptor.from_tensor(x, [1]), N)
        assert x.eq(expected).all()
    assert rows(db, "SELECT count(*) FROM winners") == [(1,)]


def test_pruning_and_a_winner_that_another_member_of_the_bucket_cannot_use():
    def long_enough(configs, named, grid, warmup):
        return [each for each in configs if each.kwargs["BLOCK"] >= named["n"]]

    clock = Clock(lambda named: named["BLOCK"])
    pruning = {"early_config_prune": long_enough, "perf_model": lambda BLOCK, **_: BLOCK, "top_k": 2}
    kernel = autotune.tunable(blocks(32, 64, 128, 256), prune_configs_by=pruning, **clock.options)(double)
    for n, block in ((20, 32), (100, 128)):
        x, y = randn(n), zeros(n)
        dispatch.configure()
        kernel[(1,)](x, y, n)
        assert torch.equal(y, 2 * x)
        assert {each["BLOCK"] for each in clock.timed if each["n"] == n} == {block, 2 * block}


@pytest.mark.parametrize("outside", [False, True])
def test_it_stacks_with_heuristics(outside):
    @triton.jit
    def kernel(x_ptr, n, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(x_ptr, 1 + EVEN)

    tunable = autotune.tunable(blocks(64, 128))
    heuristics = triton.heuristics({"EVEN": lambda named: named["n"] % (128 if outside else named["BLOCK"]) == 0})
    kernel, x = heuristics(tunable(kernel)) if outside else tunable(heuristics(kernel)), zeros(1)
    for n, expected in ((256, 2), (48, 1), (512, 2), (80, 1)) * 3:
        kernel[grid](x, n)
        assert x.item() == expected


def test_other_configs_or_another_body_are_tuned_afresh(db):
    for kernel, configs in ((double, blocks(32, 64)), (double, blocks(32, 64, 128)), (total, blocks(32, 64))):
        autotune.tunable(configs, name="gemm")(kernel)[grid](randn(), zeros(), N)
    shown = json.loads(python("-m", "autotune", "show", "--json", "--db", db).stdout)
    assert [(each["op"], each["stale"]) for each in shown] == [("gemm", None)] * 3


def test_on_miss(db):
    clock = Clock()
    kernel = autotune.tunable(blocks(128, FAULT=2) + blocks(32, 64), ["n"], **clock.options)(double)
    assert "would first tune it" in dispatch.explain(kernel, randn(), zeros(), N).reason
    doubled(kernel)
    dispatch.configure(on_miss="error")
    doubled(kernel)
    with pytest.raises(LookupError, match="double has no usable winner for n=100"):
        doubled(kernel, 100)
    dispatch.configure(on_miss="fallback")
    with runs(predicted=2):
        doubled(kernel, 100)
        doubled(autotune.tunable(kernel.configs, ["n"], **clock.options)(double), 100)
    assert {each["n"] for each in clock.timed} == {N}


@pytest.mark.parametrize("damage", [b"not a database" * 100, None], ids=["damaged", "unwritable"])
def test_a_bad_database_costs_one_warning(db, damage):
    db.write_bytes(damage or b"")
    dispatch.configure(db=db if damage else db / "below-a-file.db")
    kernel = autotune.tunable(blocks(32, 64), ["n"], **Clock().options)(double)
    with pytest.warns(RuntimeWarning) as caught, runs(tuned=2):
        doubled(kernel), doubled(kernel, 100)
    assert (len(caught), db.read_bytes()) == (1, damage or b"")


def test_threads_that_miss_together_tune_once_and_an_event_loop_is_no_obstacle(db):
    kernel = autotune.tunable(blocks(64, 128), ["n"])(double)

    async def launch():
        doubled(kernel)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: asyncio.run(launch()), range(8)))
    assert rows(db, "SELECT count(*) FROM trials") == [(2,)]


def test_an_interruption_blames_no_config(db):
    def interrupt(named, reset_only=False):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        doubled(autotune.tunable(blocks(32, 64), pre_hook=interrupt)(double))
    assert not rows(db, "SELECT * FROM trials")


def test_mistakes_are_named():
    for options, message in [
        ({"configs": blocks(32), "bucket": {"m": abs}}, "'m', which is not a parameter"),
        ({"space": {"BLOK": [32]}}, "'BLOK', which is neither"),
        ({"space": {"BLOCK": 32}}, "must be a list"),
        ({"space": {"BLOCK": range(300), "FAULT": range(300)}}, "65536 configs at most"),
        ({"space": {"BLOCK": [32]}, "configs": blocks(32)}, "not both"),
        ({"configs": blocks(32), "bucket": {"n": 8}}, "names to functions"),
        ({"configs": blocks(32), "check": "yes"}, "check must be"),
        ({"configs": blocks(32), "reference": lambda x_ptr: 2 * x_ptr}, "must return a dict"),
        ({"configs": blocks(32), "reference": lambda x_ptr: {"out": x_ptr}}, "'out', which is not a tensor argument"),
        ({"configs": blocks(32), "reference": lambda x_ptr: {"y_ptr": x_ptr[1:]}}, r"of shape \[256\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            doubled(autotune.tunable(**options)(double))
    kernel = autotune.tunable(blocks(32, 64))(double)
    with pytest.raises(ValueError, match="BLOCK is set by the configs"):
        kernel[grid](randn(), zeros(), N, BLOCK=32)
    with pytest.raises(TypeError, match="missing 1 required"):
        kernel[(1,)](randn(), zeros())


SCRIPT = """
    import os, sys, torch, triton, triton.language as tl, autotune

    def hook(named, reset_only=False):
        if not reset_only:
            print("tried", named["BLOCK"], flush=True)
        if named["BLOCK"] == 64 and sys.argv[2] == "abort":
            os.abort()

    @autotune.tunable([triton.Config({"BLOCK": each}) for each in (32, 64, 128)], ["n"], pre_hook=hook)
    @triton.jit
    def fill(x_ptr, n, far, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x_ptr + offsets + far.to(tl.int64) * (BLOCK == 64), 1.0)

    x = torch.zeros(int(sys.argv[3]), device=sys.argv[1])
    fill[lambda meta: (len(x) // meta["BLOCK"],)](x, len(x), 2**58 if sys.argv[2] == "address" else 0)
    print("sum", x.sum().item(), "optuna" in sys.modules)
"""


@pytest.mark.parametrize("death", ["abort", "address"])
def test_a_config_that_killed_the_process_is_skipped_from_then_on(db, tmp_path, death):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(SCRIPT))
    assert python(script, DEVICE, death, 256, AUTOTUNE_DB=str(db)).returncode
    script.write_text("# Moved down.\n" + textwrap.dedent(SCRIPT).replace("1.0)", "1.0)  # Commented."))
    second = python(script, DEVICE, death, 512, AUTOTUNE_DB=str(db))
    assert set(second.stdout.splitlines()) == {"tried 32", "tried 128", "sum 512.0 True"}, second.stderr
    assert "BLOCK=64 num_warps=4 num_ctas=1 num_stages=3, so that is skipped" in second.stderr
    assert rows(db, "SELECT config ->> 'BLOCK' FROM trials WHERE status = 'crashed'") == [(64,)]
    if death == "abort":
        assert python(script, DEVICE, death, 512, AUTOTUNE_DB=str(db)).stdout == "sum 512.0 False\n"


def test_processes_that_miss_together_tune_once(db, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(textwrap.dedent(SCRIPT))
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: python(script, DEVICE, "none", 256, AUTOTUNE_DB=str(db)), range(3)))
    assert [(each.returncode, each.stderr) for each in results] == [(0, "")] * 3
    assert rows(db, "SELECT status, count(*) FROM trials GROUP BY 1") == [("ok", 3)]


@needs_gpu
def test_nothing_is_tuned_during_a_capture_and_the_miss_is_met_afterwards():
    clock = Clock()
    kernel = autotune.tunable(blocks(128, FAULT=2) + blocks(32, 64), **clock.options)(double)
    x, y, graph = randn(), zeros(), torch.cuda.CUDAGraph()
    with runs(predicted=1), torch.cuda.graph(graph):
        kernel[grid](x, y, N)
    assert not clock.timed
    x.normal_()
    graph.replay()
    assert torch.equal(y, 2 * x)
    with runs(tuned=1):
        doubled(kernel)


@needs_gpu
def test_a_real_clock_finds_the_faster_config_and_allows_for_tf32():
    @autotune.tunable(space={"REPEATS": [2000, 1, 500]}, reference=lambda a, b: {"c": a.double() @ b.double()})
    @triton.jit
    def product(a, b, c, REPEATS: tl.constexpr):
        square = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        for _ in range(REPEATS):
            tl.store(c + square, tl.dot(tl.load(a + square, volatile=True), tl.load(b + square)))

    product[(1,)](*(randn(64 * 64).view(64, 64) for _ in range(3)))
    assert product.best_config.kwargs == {"REPEATS": 1}


@needs_gpu
def test_a_profilers_hook_and_torch_compile_see_the_launch():
    kernel, seen = autotune.tunable(blocks(64, 128))(double), []
    for _ in range(4):
        doubled(kernel)
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        doubled(kernel)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert len(seen) == 1

    @torch.compile(fullgraph=True)
    def compiled(x):
        y = torch.empty_like(x)
        kernel[grid](x, y, N, FAULT=0)
        return y + 1

    assert compiled(zeros() + 2).eq(5).all()
