"""Helpers that the tests share."""

import contextlib
import math
import os
import sqlite3
import subprocess
import sys
import time
from dataclasses import astuple, fields
from pathlib import Path

import pytest
import torch

from autotune import dispatch
from autotune.sweep.targets import Target
from autotune.winners.validity import TRITON
from autotune_kernels.devices import INTERPRETING, gpu_of
from autotune_kernels.dtypes import TORCH_NAMES
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import GemmProblem
from autotune_kernels.launch.binding import bind
from tuning_db import GpuRecord, Status, Store, Trial, Winner
from tuning_db.records import Measurement

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() and not INTERPRETING else "cpu")
GPU = gpu_of(DEVICE)
TARGET = Target(GPU, DEVICE.index)
ROOT = Path(__file__).parents[2]
SMALL = GemmConfig("pointer", 32, 32, 32, 4, 3)

needs_gpu = pytest.mark.skipif(INTERPRETING, reason="needs a GPU")
needs_no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="tests a machine without a GPU")

# An element may be off by this share of its magnitude plus the result's RMS. It is a little over the dtype's rounding.
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1e-2, torch.float32: 2e-5, "tf32": 1e-2, "fp8e4m3": 5e-3}


def randn(*shape, dtype=torch.float16, **options):
    return torch.randn(shape, dtype=dtype, device=DEVICE, **options)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def assert_near(result, expected, kind=None):
    tolerance, expected = TOLERANCE[kind or result.dtype], expected.detach().double()
    floor = tolerance * float(expected.square().mean().sqrt()) if expected.numel() else 0
    torch.testing.assert_close(result.double(), expected, rtol=tolerance, atol=floor)


def assert_matmul(result, a, b, kind=None):
    assert result.dtype == a.dtype
    assert_near(result, a.double() @ b.double(), kind)


@contextlib.contextmanager
def runs(**expected):
    """Assert how many calls in the block each source runs, as in `runs(tuned=1, torch=2)`."""
    before = dispatch.stats()
    yield
    assert {name: now - before[name] for name, now in dispatch.stats().items() if now > before[name]} == expected


def hopper(*tile, in_flight=2, pitch=16, **knobs):
    return GemmConfig("hopper", *tile, in_flight=in_flight, pitch=pitch, **knobs)


def swapped(*tile, **knobs):
    return GemmConfig("swapped", *tile, **knobs)


def problem(m=64, n=64, k=64, dtype="fp16", layout="NN", **more):
    return GemmProblem.dense(m, n, k, dtype=dtype, layout=layout, **more)


def run(gemm, config, *inputs):
    """Launch a GEMM config into the middle of a buffer of NaNs, and check that it writes nothing outside."""
    has_family = {"pointer": True, "fma": not GPU.interpreted, "tma": GPU.has_tma}.get(config.family, GPU.has_wgmma)
    if reason := GEMM.unsupported_reason(gemm, GPU) or (not has_family and f"needs a GPU for {config.family}"):
        pytest.skip(reason)
    assert GEMM.fits(gemm, config, GPU)
    shape = (gemm.batch, gemm.m, gemm.n)[gemm.batch == 1 :]
    dtype = getattr(torch, TORCH_NAMES[gemm.out_dtype])
    buffer = torch.full((math.prod(shape) + 128,), torch.nan, dtype=dtype, device=DEVICE)
    result = buffer[64:-64].view(shape)
    bind(GEMM.call(gemm, config, GPU), DEVICE)(*inputs, result)
    assert buffer[:64].isnan().all()
    assert buffer[-64:].isnan().all()
    return result


def assert_solves(gemm, config):
    harness = GEMM.harness(gemm, DEVICE)
    inputs = harness.inputs()
    kind = next((kind for kind in (gemm.precision, gemm.dtype) if kind in TOLERANCE), None)
    assert_near(run(gemm, config, *inputs), harness.reference(*inputs), kind)


def winner(gemm=None, config=SMALL, gpu=GPU, tuned=GEMM, **changes):
    """Return a synthetic row which says that the config is twice as fast as PyTorch throughout its bucket."""
    gemm = gemm or problem()
    row = {
        "gpu": GpuRecord(*astuple(gpu)),
        "op": tuned.name,
        "bucket": gemm.bucket,
        "problem": gemm.fields,
        "family": config.family,
        "config": config.knobs,
        "fingerprint": tuned.fingerprints[config.family],
        "triton": TRITON,
        "sweep_id": None,
        "time_us": 10.0,
        "spread": 0.005,
        "host_us": 8.0,
        "torch_us": 20.0,
        "torch_spread": 0.005,
        "torch_host_us": 12.0,
        "torch": "2.11.0",
        "noisy": False,
        "serves": {name: list(gemm.size_range(name)) for name in gemm.dynamic_sizes},
        "finalists": [],
    }
    return Winner(**row | changes)


def trial(time_us=5.0, status=Status.OK, **changes):
    row = vars(winner(**changes))
    return Trial(
        **{field.name: row[field.name] for field in fields(Measurement)}, status=status, time_us=time_us, reason=None
    )


def sql(db, statement):
    with contextlib.closing(sqlite3.connect(db, timeout=30)) as connection, connection:
        return connection.execute(statement).fetchall()


def store_winners(path, *winners):
    with Store(path, writable=True) as store:
        for row in winners:
            store.save_winner(row)


def python(*args, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def processes_marked(marker):
    """Return the live processes that have this text in their environment, which all descendants inherit."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [int(path.parent.name)] * (marker.encode() in path.read_bytes())
        except OSError:
            continue
    return [pid for pid in found if pid != os.getpid()]
