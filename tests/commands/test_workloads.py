import gzip
import json

import pytest

from autotune.base.errors import UsageError
from autotune.base.task import sum_by_bucket
from autotune.workloads import source, values
from autotune.workloads.files import read_workload
from autotune.workloads.presets import default_workload
from autotune.workloads.request import gather_tasks
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import Epilogue
from autotune_kernels.ops import OPS
from support import problem

CLEAN = "m,n,k,batch,dtype,count\n16,4096,1024,1,bf16,3\n128,64,64,2,fp16,1\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path, notes = tmp_path / "shapes.csv", []
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return [(task.problem, task.count) for task in gather_tasks([path], [], None, None, False, notes.append)], notes

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        pytest.param(gzip.compress(CLEAN.encode()), id="gzip"),
        "[draft] GemmTunableOp_shapes\n" + CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("4096", "4.096000e+03").replace(",1\n", ",1E+00\n") + "Total,4160,1088,3,,4\n#8,8,8\n",
        "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4096,0"),
        CLEAN.replace(",", "\t").upper(),
        CLEAN.replace(",", " , ").replace("batch", "B").replace("bf16", "torch.bfloat16"),
        "Shapes, from staging\n\n" + CLEAN.replace("\n1", "\n,,,,,\n# a comment\n1").replace("4096", "4096.0"),
        CLEAN.replace("\n", ",,\n").replace("4096", '"4,096"').rstrip(),
        "m,n,k,batch,dtype,count\n16,4096,1024,,,3\nm,n,k,batch,dtype,count\n128,64,64,2,half\n",
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(read, content):
    assert read(content)[0] == [(problem(16, 4096, 1024, "bf16", "NT"), 3), (problem(128, layout="NT", batch=2), 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header with the columns m, n and k"),
        ("m,n,k\n", "no rows"),
        ("m,n,k,M\n1,2,3,4\n", "line 1: there is more than one column m"),
        ("m,n,k\n1,2,3\n\n1,2\n", "line 4: k must be a whole number"),
        ("m,n,k\n1,4,096,3\n", "line 2: 4 cells under a header of 3"),
        ("m;n;k\n1;4.096;3\n", "line 2: n must be a whole number, such as 4096; got '4.096'"),
        ("m;n;k\n1;32.000;3\n", "got '32.000'"),
        ("m,n,k\n1,1.28E+05,3\n", "may have been rounded"),
        ("m,n,k\n1,2,3\n#DIV/0!,2,3\n", "line 3: m must be a whole number"),
        ("m,n,k\n-1,2,3\n", "m must be a whole number"),
        (f"m,n,k\n1,2,{2**31 + 1}\n", "k must be from 0 to 2147483648"),
        (f"m,n,k\n1,2,{'9' * 5000}\n", "k must be a whole number"),
        ("m,n,k,layout\n1,2,3,XT\n", "layout must be one of NN, NT, TN, TT; got 'XT'"),
        ("m,n,k,dtype\n1,2,3,bf61\n", "line 2: dtype must be"),
        ('m,n,k\n1,2,"3\n4,5,6\n', "unexpected end of data"),
        ("m,n,k\n1,2,3\n".encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "damaged gzip file"),
        ('{\n"calls": [,]}', "line 2: not valid JSON"),
        ('{"a":' * 100_000, "nested too deeply"),
        ('{"model_type": "llama"}', "pass it as --model"),
        ('{"shapes": []}', "is JSON, but not a recording"),
        ("m,n,k,dtype\n1,2,3,int8\n", "nothing that can be tuned"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_names_the_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_past_the_limit_is_refused(read, monkeypatch, pack):
    with pytest.raises(UsageError, match=r"larger than 16 MiB.*, the limit for CSV"):
        read(pack(b"m,n,k\n".ljust(source.MAX_BYTES + 1, b"\n")))
    monkeypatch.setattr(source, "MAX_JSON_BYTES", 2**20)
    with pytest.raises(UsageError, match=r"larger than 1 MiB.*, the limit for JSON"):
        read(pack(b"[]".ljust(2**20 + 1)))


def test_what_is_assumed_ignored_or_left_out_is_noted(read):
    rows = ["8,8,8,,False,,a", "8,8,8,int8,0,,b", "8,8,8,fp16,1,1,c", "0,8,8,fp32,0,,d", "8,8,8,tf32,0,,e"]
    tasks, notes = read("\n".join(["m,n,k,dtype,bias,gated,owner", *rows]))
    assert [str(gemm) for gemm, _ in tasks] == ["8x8x8 bf16 NT", "8x8x8 fp32 tf32 NT"]
    for note in ("ignored the columns owner", "assumed dtype bf16 for 1 row", "assumed layout NT for 2 rows"):
        assert any(note in line for line in notes)
    assert sum("left out 1 row" in line for line in notes) == 3


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ({"bias": "TRUE", "activation": "GELU", "residual": "1.0"}, "bf16 NT bias gelu residual"),
        ({"gated": "1", "activation": ""}, "bf16 NT silu gated"),
        ({"accumulate": "yes", "layout": "NN"}, "bf16 NN accumulate"),
        ({"dtype": "fp32", "precision": "tf32x3", "invariant": "1"}, "fp32 tf32x3 NT invariant"),
        ({"dtype": "torch.float8_e4m3fn"}, "fp8e4m3 NT scales=tensor out=bf16"),
        (
            {"dtype": "fp8e4m3", "scales": "row", "out_dtype": "half", "bias": "1"},
            "fp8e4m3 NT scales=row out=fp16 bias",
        ),
    ],
)
def test_epilogues_and_numerics_are_part_of_the_bucket_and_survive_storage(read, cells, kind):
    [(gemm, _)], _ = read(f"m,n,k,{','.join(cells)}\n1,16,16,{','.join(cells.values())}")
    assert gemm.bucket.endswith(kind)
    assert GEMM.problem(json.loads(json.dumps(gemm.fields))) == gemm


@pytest.mark.parametrize(("column", "cell"), [("bias", "2"), ("activation", "swish"), ("precision", "high")])
def test_an_epilogue_cell_that_means_nothing_is_named(read, column, cell):
    with pytest.raises(UsageError, match=f"line 2: {column} must be .*; got '{cell}'"):
        read(f"m,n,k,{column}\n8,8,8,{cell}")


def test_a_bucket_is_tuned_at_its_most_called_size_and_has_all_of_its_calls(read):
    tasks, _ = read("m,n,k,count\n64,8,8,4\n50,8,8,3\n50,8,8,2\n65,8,8,1\n")
    assert [(gemm.m, count) for gemm, count in tasks] == [(50, 9), (65, 1)]


def test_the_default_workload_has_every_size_range_and_the_fused_and_square_matmuls():
    buckets = {task.problem.bucket for task in sum_by_bucket(default_workload()) if task.op.name == "gemm"}
    assert len(buckets) == 332
    expected = [problem(1, 128256, 4096, "bf16", "NT"), problem(3000, 50257, 768, "bf16", "NT")]
    expected += [
        problem(40, 14336, 4096, "bf16", "NT", epilogue=Epilogue(activation="silu", gated=True, compiled=True))
    ]
    assert {
        gemm.bucket for gemm in expected + [problem(1024, 1024, 1024, dtype) for dtype in ("fp16", "bf16", "fp32")]
    } < buckets


def test_a_budget_is_parsed_as_a_duration():
    assert [values.seconds(text) for text in ("90", "45s", "10m", "1.5h", "1h30m")] == [90, 45, 600, 5400, 5400]
    for text in ("", "0", "-1m", "soon", "10ms"):
        with pytest.raises(UsageError, match="a budget is a duration"):
            values.seconds(text)


def test_the_default_workload_has_every_op_of_dense_models():
    for_other_models = {"grouped_mm", "moe", "int4", "block_scaled"}
    assert {task.op.name for task in default_workload()} == OPS.keys() - for_other_models


def test_a_csv_lists_the_forms_of_compiled_models(tmp_path):
    rows = [
        "m,n,k,siblings,bias,activation,keep_sums,activation_grad,compiled",
        *("8,64,64,16 + 16,1", "8,64,64,,1,gelu,1", "8,64,64,,,relu,,1", "8,64,64,,,silu,,,1", "8,64,64,,1,,,,1"),
        *("8,64,64,,,,1", "8,64,64,8+8+8"),
    ]
    (path := tmp_path / "fused.csv").write_text("\n".join(rows))
    notes = []
    assert [str(task.problem.epilogue) for task in read_workload(path, notes.append)] == [
        *("siblings=16,16 bias compiled", "bias gelu keep_sums compiled", "relu activation_grad compiled"),
        *("silu compiled", "bias"),
    ]
    assert "keep_sums needs an activation" in notes[-2]
    assert "at most two siblings" in notes[-1]
    path.write_text("m,n,k,siblings\n8,64,64,k and v")
    with pytest.raises(UsageError, match="line 2: each width in siblings"):
        read_workload(path, notes.append)


def test_a_traced_matmul_that_is_too_large_is_left_out(tmp_path):
    def bmm(start, size):  # All matrices share one B, so their rows are folded into one matmul.
        inputs = {"Input Dims": [[size, size, 8], [size, 8, 8]], "Input Strides": [[8 * size, 8, 1], [0, 8, 1]]}
        return {
            "ph": "X",
            "name": "aten::bmm",
            "ts": start,
            "dur": 1,
            "args": inputs | {"Input type": ["c10::Half"] * 2},
        }

    events = [bmm(0, 2**16), bmm(5, 2)]
    (path := tmp_path / "trace.json").write_text(json.dumps(events))
    notes = []
    assert [task.problem.m for task in read_workload(path, notes.append)] == [4]
    assert "left out 1 call: not a GEMM problem: m must be" in notes[-1]
