"""The command line as a whole: its messages, exit codes, help and manual."""

import json
import os
import re
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import typer

from autotune import cli, dispatch
from autotune.base.task import Task
from autotune.cli import sweep_output
from autotune.sweep import targets
from autotune.sweep.driver import BucketResult, State
from autotune_kernels import devices
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gpu import KNOWN_GPUS
from support import GPU, ROOT, assert_matmul, needs_no_gpu, problem, python, randn, store_winners, winner

H100 = KNOWN_GPUS["h100"]


def test_a_sweep_s_summary_counts_only_the_buckets_that_pytorch_could_run(capsys):
    platform, task = targets.Platform(H100, "3.6"), Task(GEMM, problem())
    results = [BucketResult(platform, task, State.TUNED, winner(torch_us=us)) for us in (20.0, 5.0, None)]
    sweep_output._print_winners(results, platform, several=False)
    assert "geomean x1.00; faster than PyTorch in 1 of 2 buckets" in capsys.readouterr().out


def test_sweep_show_explain_dispatch(autotune, db):
    swept = autotune("sweep", "--shape", "32x64x64", "--dtype", "fp16", "--trials", "3")
    assert swept.code == 0
    assert "assumed --layout NN" in swept.err
    assert "m=25..32 n=64 k=64 fp16 NN" in swept.out
    assert ("say nothing about a GPU" in swept.out) == GPU.interpreted
    assert ("geomean x" in swept.out) != GPU.interpreted
    assert "nothing to do" in autotune("sweep", "--shape", "32x64x64", "--dtype", "fp16").err

    [row] = json.loads(autotune("show", "--json").out)
    assert (row["gpu"], row["op"], row["stale"], row["torch_us"] is None) == (GPU.name, "gemm", False, GPU.interpreted)
    assert f"took {row['time_us']:.1f} us" in autotune("explain", "30x64x64", "--dtype", "fp16").out

    dispatch.configure(db=db, use="kernels", on_miss="error")
    a, b = randn(30, 64), randn(64, 64)
    assert_matmul(dispatch.matmul(a, b), a, b)
    assert dispatch.explain(dispatch.matmul, a, b).config == row["config"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["sweep", "--shape", "64x64"], "a shape is MxNxK"),
        (["sweep", "--shape", "0x64x64"], "M of the shape 0x64x64 must be from 1"),
        (["sweep", "--dtype", "int8"], "dtype must be fp16, bf16, fp32, tf32"),
        (["sweep", "--budget", "soon"], "a budget is a duration"),
        (["sweep", "missing.csv"], "cannot read missing.csv"),
        (["sweep", "--gpu", "tpu", "--dry-run"], "one of a10, a100"),
        (["sweep", "--dry-run", "--compile-only"], "exclude each other"),
        (["sweep", "--model", "llama-9"], "a config.json, its folder, or one of llama-3.1-8b, "),
        (["sweep", "--train"], "name it with --model"),
        (["workload", "--model", "gpt2", "--tp", "5"], "--tp 5 does not divide a layer's 12 heads"),
        (["workload", "--model", "gpt2", "--tokens", "1,024"], "--tokens takes counts and ascending ranges"),
        (["workload", "--model", "gpt2", "--tokens", "64..8"], "--tokens takes counts and ascending ranges"),
        (["workload", "--model", "gpt2", "--layout", "TN"], "layout must be NT or NN"),
        (["workload", "--model", "gpt2", "--dtype", "fp8", "--train"], "--train cannot be used with fp8"),
        (["workload", "--model", ROOT / "docs"], "cannot read .*config.json"),
        (["show"], "there is no database at"),
        (["report"], "there is no database at"),
        (["explain", "8x8x8"], "there is no database at"),
        pytest.param(["sweep", "--gpu", "a100"], "no attached GPU matches --gpu a100: .*--dry-run", marks=needs_no_gpu),
        pytest.param(
            ["sweep", "--shape", "4096x4096x4096"], "would take the CPU interpreter minutes", marks=needs_no_gpu
        ),
        pytest.param(["sweep", "--compile-only"], "name a GPU", marks=needs_no_gpu),
    ],
)
def test_bad_input_exits_2_with_one_message_and_makes_no_file(autotune, db, args, message):
    result = autotune(*args)
    assert (result.code, result.out) == (2, "")
    assert re.search(f"^error: .*{message}", result.err.splitlines()[-1])
    assert not db.exists()


def test_workload_lists_each_problem_and_its_json_is_a_workload(autotune, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,count\n17,64,32,2\n20,64,32,1\n17,64,32,3\n")
    shown = autotune("workload", tmp_path / "shapes.csv")
    assert shown.out.startswith("2 problems in 1 bucket\n")
    assert re.search(r"gemm +17x64x32 bf16 NT +5 +m=17\.\.24 n=64 k=32 bf16 NT\n", shown.out)
    assert "assumed layout NT for 3 rows" in shown.err

    first = json.loads(autotune("workload", tmp_path / "shapes.csv", "--json").out)[0]
    expected = {"op": "gemm", "dtype": "bf16", "count": 5, "m": 17, "n": 64, "k": 32, "batch": 1, "layout": "NT"}
    assert expected.items() <= first.items()
    default = autotune("workload", "--json").out
    (tmp_path / "listed").write_text(default)
    assert autotune("workload", tmp_path / "listed", "--json").out == default


def test_a_workload_with_nothing_to_tune_can_be_shown_but_not_swept(autotune, tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,dtype\n8,8,8,int8\n")
    shown = autotune("workload", tmp_path / "shapes.csv", "--json")
    assert (shown.code, shown.out) == (0, "[]\n")
    assert "left out 1 row" in shown.err
    assert autotune("sweep", tmp_path / "shapes.csv").code == 2


def test_a_sweep_takes_a_model(autotune):
    result = autotune("sweep", "--model", "Llama-3.1-8B", "--tp", "2", "--tokens", "16", "--gpu", "h100", "--dry-run")
    assert re.search(r"16x3072x4096 bf16 NT +32 ", result.out)
    assert "10 buckets" in result.err


@needs_no_gpu
def test_the_interpreter_skips_bf16_with_a_note(autotune):
    result = autotune("sweep", "--shape", "16x16x16", "--dtype", "bf16")
    assert result.code == 0
    assert "skipped gemm 16x16x16 bf16 NN: Triton's interpreter computes bf16 wrongly" in result.err


@pytest.mark.parametrize("name", KNOWN_GPUS)
def test_a_dry_run_plans_for_any_known_gpu_and_stores_nothing(autotune, db, name):
    result = autotune("sweep", "--gpu", name, "--dry-run", "--shape", "16x4096x4096", "--trials", "5")
    assert result.code == 0
    assert re.search(r"m=13\.\.16 n=4096 k=4096 bf16 NN +16x4096x4096 bf16 NN +1 +\d+ +5$", result.out, re.MULTILINE)
    assert not db.exists()


def test_compile_only_fills_triton_s_cache_and_stores_nothing(autotune, db, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    assert autotune("sweep", "--gpu", "a100", "--compile-only", "--shape", "1024x1024x1024", "--trials", "1").code == 0
    [ptx] = (tmp_path / "cache").glob("*/pointer_gemm.ptx")
    assert ".target sm_80" in ptx.read_text()
    assert not db.exists()


def test_gpu_picks_among_the_attached_gpus(monkeypatch):
    old = replace(H100, name="tesla-t4", capability=75)
    monkeypatch.setattr(devices, "INTERPRETING", False)
    monkeypatch.setattr(devices, "visible_gpus", lambda: [old, H100, KNOWN_GPUS["a100"], replace(H100, clock_mhz=1)])
    assert targets.find_targets("A100") == [targets.Target(KNOWN_GPUS["a100"], 2)]
    platforms = targets.by_platform(targets.find_targets(None))
    assert [[target.device for target in group] for group in platforms.values()] == [[1, 3], [2]]
    with pytest.raises(ValueError, match="found h100-80gb-hbm3, a100-sxm4-80gb"):
        targets.find_targets("l4")


@pytest.mark.parametrize(("others", "warned"), [([], False), ([1, 2], True)])
def test_a_gpu_that_another_process_is_using_draws_a_warning(monkeypatch, capsys, others, warned):
    listed = "".join(f"{pid}\n" for pid in [os.getpid(), *others])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="0"))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout=listed))
    sweep_output._warn_if_shared(targets.Target(H100, 0))
    assert ("2 other processes are using GPU 0" in capsys.readouterr().err) == warned


def test_show_marks_what_is_stale_noisy_or_torch_s(autotune, db):
    rows = [{}, {"triton": "3.5"}, {"torch_us": 5.0, "noisy": True}, {"op": "user_kernel"}]
    store_winners(db, *(winner(problem(m), gpu=H100, **row) for m, row in enumerate(rows, 1)))
    assert [row["stale"] for row in json.loads(autotune("show", "--json").out)] == [False, True, False, None]
    assert re.findall(r"x\d\.\d\d +(.*)", autotune("show").out) == ["ours", "stale", "torch (noisy)", "ours"]


def test_explain_answers_for_a_gpu_that_is_only_in_the_database(autotune, db):
    store_winners(db, winner(gpu=replace(H100, name="h100-pcie", sms=114)))
    answer = autotune("explain", "64x64x64", "--dtype", "fp16", "--gpu", "h100").out
    assert re.search(r"h100-pcie\n.*\nsource +tuned\nconfig +family=pointer block_m=32.*\n.*x2\.00", answer)


def test_names_from_a_database_are_shown_as_text(autotune, db):
    name = "<script>[bold] \x1b[31m"
    store_winners(db, winner(gpu=replace(H100, name=name), bucket=name))
    assert "<script>[bold]" in autotune("show").out
    assert "\x1b" not in autotune("show").out


@pytest.mark.parametrize("command", ["--help", "sweep --help", "workload --model gpt2", "show", "report"])
def test_help_and_the_reading_commands_import_no_torch(db, tmp_path, command):
    store_winners(db, winner())
    extra = ["-o", tmp_path] * (command == "report")
    result = python("-X", "importtime", "-m", "autotune", *command.split(), *extra, AUTOTUNE_DB=str(db))
    assert result.returncode == 0
    assert not re.search(r"\| +(torch|optuna|sklearn)$", result.stderr, re.MULTILINE)


def test_every_command_and_option_is_documented():
    manual = (ROOT / "docs/commands.md").read_text()
    for name, command in typer.main.get_command(cli.app).commands.items():
        assert f"## `autotune {name}`" in manual
        assert "Example: autotune" in command.help
        assert [
            option
            for parameter in command.params
            for option in parameter.opts
            if option.startswith("--") and option not in manual
        ] == []
