"""The int4 families. Without a GPU, the two that are written in Gluon run in an emulation of it."""

import contextlib
import random
import re
from dataclasses import replace

import pytest
import torch

from autotune.base.process import Process
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gpu import KNOWN_GPUS, Gpu
from autotune_kernels.int4.mma import family as mma_family
from autotune_kernels.int4.op import INT4
from autotune_kernels.int4.problem import Int4Problem
from autotune_kernels.int4.wgmma import family as wgmma_family
from autotune_kernels.launch.binding import bind
from support import DEVICE, GPU, assert_near, compiling, needs_gpu
from support.gluon import emulate
from support.sass import early_reads


class SmallHopper(Gpu):
    has_pdl = False


H100 = KNOWN_GPUS["h100"]
EMULATED = SmallHopper(**vars(replace(H100, sms=4)))


def mma(*knobs, **more):
    return GemmConfig("int4_mma", *knobs, **more)


def wgmma(block_m, block_n, warps, stages=3, **more):
    return GemmConfig("int4_wgmma", block_m, block_n, 128, warps, stages, **more)


UNPACK = GemmConfig("unpack_pointer", 64, 64, 64, 4, 3)
PLAIN = Int4Problem(1, 64, 640, "fp16", 128)
RAGGED = Int4Problem(11, 67, 544, "fp16", 32, zeros=True, bias=True, activation="relu", residual=True)
GATED = Int4Problem(3, 40, 576, "fp16", 64, gated=True, activation="silu", scale_dtype="fp32")
BY_ROW = Int4Problem(5, 24, 328, "fp16", None, zeros=True, act_order=True)
CASES = [
    *[(problem, UNPACK) for problem in (PLAIN, RAGGED, GATED, BY_ROW)],
    (BY_ROW, GemmConfig("unpack_tma", 64, 64, 64, 4, 3)),
    (PLAIN, mma(8, 64, 128, 4, 3)),
    (RAGGED, mma(8, 64, 256, 4, 4)),
    (GATED, mma(8, 64, 128, 4, 3, split_k=2)),
    (BY_ROW, mma(16, 16, 512, 4, 3)),
    (PLAIN, wgmma(16, 64, 4, in_flight=2)),
    (replace(RAGGED, n=131), wgmma(16, 64, 4, split_k=2)),
    (GATED, wgmma(16, 64, 4, split_k=3, in_flight=2)),
    (BY_ROW, wgmma(16, 128, 8)),
]


def assert_solves(problem, config):
    emulated = GPU.interpreted and config.family in ("int4_mma", "int4_wgmma")
    gpu = EMULATED if emulated else GPU
    if config.family in ("int4_wgmma", "unpack_tma") and not gpu.has_tma:
        pytest.skip("needs a Hopper GPU")
    assert INT4.fits(problem, config, gpu)
    harness, call = INT4.harness(problem, DEVICE), INT4.call(problem, config, gpu)
    inputs, buffer = (
        harness.inputs(),
        torch.full((problem.m * problem.n + 128,), torch.nan, device=DEVICE).to(harness.dtype),
    )
    result = buffer[64:-64].view(problem.m, problem.n)
    if emulated:
        emulate(call, *inputs, result)
    else:
        bind(call, DEVICE)(*inputs, result)
    assert_near(result, harness.reference(*inputs))
    assert buffer.isnan().sum() == 128


@pytest.mark.parametrize(("problem", "config"), CASES, ids=lambda case: getattr(case, "family", str(case)))
def test_a_family_agrees_with_the_dequantised_weight(problem, config):
    assert_solves(problem, config)


@needs_gpu
@pytest.mark.parametrize(
    "problem",
    [
        Int4Problem(1, 4096, 4096, "bf16", 128, scale_dtype="bf16"),
        Int4Problem(13, 1001, 2880, "fp16", 64, zeros=True, bias=True, residual=True),
        Int4Problem(50, 3072, 1024, "bf16", 32, zeros=True, gated=True, activation="silu"),
        Int4Problem(700, 2056, 1032, "bf16", None, act_order=True, scale_dtype="fp32"),
    ],
    ids=str,
)
def test_a_sample_of_each_familys_space(problem):
    for family in INT4.families.values():
        space = family.space(problem, GPU)
        for config in random.Random(0).sample(space, min(len(space), 5 if family.name.startswith("int4") else 1)):
            assert_solves(problem, config)


@needs_gpu
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_every_family_unpacks_exactly(dtype):
    """The interpreter cannot run the assembly that does it. An identity matrix brings out the weights themselves."""
    problem = Int4Problem(128, 64, 128, dtype, 32, zeros=True, scale_dtype=dtype)
    harness = INT4.harness(problem, DEVICE)
    inputs = torch.eye(128, dtype=harness.dtype, device=DEVICE), *harness.inputs()[1:]
    for config in (UNPACK, mma(32, 64, 128, 4, 3), wgmma(64, 64, 4))[: 2 + GPU.has_wgmma]:
        bind(INT4.call(problem, config, GPU), DEVICE)(*inputs, result := harness.output())
        assert torch.equal(result.float(), harness.reference(*inputs))


@pytest.mark.parametrize("gpu", ["a100", "h100", "rtx5090"])
def test_every_size_has_configs_and_the_cost_model_unpacks_only_for_many_tokens(gpu):
    gpu, layer = KNOWN_GPUS[gpu], Int4Problem(1, 4096, 4096, "bf16", 128)
    for problem in (layer, replace(layer, m=16, gated=True, activation="silu"), replace(layer, m=200, n=1, k=8)):
        best = INT4.ranked_by_cost(problem, gpu)[0]
        assert problem.m > 16 or best.family.startswith("int4")
    assert any(config.family.startswith("unpack") for config in INT4.space(replace(layer, m=2048), gpu))
    invariant = [config for m in (1, 2048) for config in INT4.space(replace(layer, m=m, invariant=True), gpu)]
    assert len({(config.family, config.block_k, config.split_k) for config in invariant}) == 1


def test_the_compiled_loops_unpack_in_registers_and_keep_the_tensor_cores_busy():
    problem, a100 = Int4Problem(256, 4096, 4096, "bf16", 128, scale_dtype="bf16"), KNOWN_GPUS["a100"]
    few, many = mma(16, 64, 256, 4, 4), wgmma(128, 128, 8)
    with contextlib.closing(Process({"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""})) as process:
        process.send(compiling.compiled, problem, few, a100, INT4)
        ampere = process.receive()
        process.send(compiling.compiled, replace(problem, residual=True), many, H100, INT4)
        hopper = process.receive()
        process.send(compiling.compiled, PLAIN, wgmma(min(wgmma_family.CHOICES["block_m"]), 64, 4), H100, INT4)
        narrowest = process.receive()
    assert ampere.shared <= mma_family.shared_bytes(problem, few)
    assert hopper.shared <= wgmma_family.shared_bytes(problem, many) <= H100.shared_bytes
    for kernel, multiply in ((ampere, "HMMA"), (hopper, "HGMMA")):
        assert "STACK:0 " in kernel.sass
        assert not re.search(r" (STS|I2F)", kernel.sass[kernel.sass.index(multiply) : kernel.sass.rindex(multiply)])
    assert set(re.findall(r"LDG\S*", ampere.sass)) == {"LDGSTS.E.BYPASS.128", "LDGDEPBAR"}
    assert set(re.findall(r"(?:LDG|STG)\.E\S*", hopper.sass)) == {"LDG.E.128", "STG.E.128"}
    # A serialised loop would wait after each wgmma, and for all of them.
    assert (hopper.sass.count("HGMMA.64x128x16"), hopper.sass.count("DEPBAR.LE gsb0, 0x1")) == (8, 4)
    assert not early_reads(hopper.sass)
    assert not early_reads(narrowest.sass)
