"""The forms that compiled models use: siblings, kept sums and an activation's gradient."""

import json
import math
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

from autotune_kernels import activations
from autotune_kernels.gemm import fusion, reference
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.epilogue import activate, epilogue_args, times_slope
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.operands import to_problem
from autotune_kernels.gemm.problem import ACTIVATIONS, Epilogue
from autotune_kernels.gemm.unfused import unfused
from autotune_kernels.launch.binding import bind
from autotune_kernels.tensors import TORCH_DTYPES, NoKernelError
from support import DEVICE, GPU, SMALL, assert_near, hopper, needs_gpu, problem, randn, swapped

QKV = Epilogue(siblings=(40, 72), bias=True)
KEPT = Epilogue(bias=True, activation="gelu_tanh", keep_sums=True)
GRAD = Epilogue(activation="gelu_tanh", activation_grad=True)
KERNELS = {"pointer": SMALL, "split": replace(SMALL, split_k=3), "tma": GemmConfig("tma", 64, 32, 32, 4, 3)}


def launch(gemm, config, *inputs):
    """Run a config into poisoned buffers, whose margins must stay as they were, and return the outputs."""
    assert GEMM.fits(gemm, config, GPU)
    dtype = TORCH_DTYPES[gemm.dtype]
    buffers = [torch.full((gemm.m * n + 128,), torch.nan, dtype=dtype, device=DEVICE) for n in gemm.widths]
    outputs = [buffer[64:-64].view(gemm.m, -1) for buffer in buffers]
    bind(GEMM.call(gemm, config, GPU), DEVICE)(*inputs, *outputs)
    assert all(buffer[:64].isnan().all() and buffer[-64:].isnan().all() for buffer in buffers)
    return outputs


def assert_outputs(outputs, epilogue, inputs, kind=None):
    expected = reference.eager(epilogue, *(tensor.double() for tensor in inputs))
    if epilogue.keep_sums:  # The activation is applied to the rounded sums.
        expected = reference.ACTIVATE[epilogue.activation](outputs[1].double()), expected[1]
    for output, wanted in zip(outputs, expected, strict=True):
        assert_near(output, wanted, kind)


@pytest.mark.parametrize("config", KERNELS.values(), ids=KERNELS)
@pytest.mark.parametrize(
    ("epilogue", "layout"),
    [(QKV, "NT"), (Epilogue(siblings=(104,)), "NN"), (KEPT, "NN"), (GRAD, "NT")],
    ids=str,
)
def test_each_form_in_the_triton_families(config, epilogue, layout):
    if config.family == "tma" and not GPU.has_tma:
        pytest.skip("needs TMA")
    gemm = problem(72, 88, 104, layout=layout, epilogue=epilogue)
    inputs = GEMM.harness(gemm, DEVICE).inputs()
    assert_outputs(launch(gemm, config, *inputs), epilogue, inputs)


BIASED_QKV = Epilogue(siblings=(1000, 520), bias=True)
WIDE, PIECES = hopper(128, 256, 64, 8, 4, in_flight=1), hopper(128, 144, 64, 8, 4, split_k=3)
PAIRED, TMA = hopper(128, 128, 64, 4, 3, per_sm=2), GemmConfig("tma", 128, 64, 32, 8, 3)
COMPILED_KEPT, COMPILED_GRAD = replace(KEPT, compiled=True), replace(GRAD, compiled=True)
COMPILED_GATE = Epilogue(activation="silu", gated=True, compiled=True)
COMPILED_GELU = Epilogue(bias=True, activation="gelu", compiled=True)
ON_SM90 = {
    "siblings": (problem(2101, 2264, 600, "bf16", "NT", epilogue=BIASED_QKV), WIDE),
    "siblings in pieces and parts": (problem(2101, 2264, 600, "fp16", "NN", epilogue=BIASED_QKV), PIECES),
    "siblings in decode": (
        problem(3, 1024, 4096, "bf16", "NT", epilogue=Epilogue(siblings=(264,))),
        hopper(64, 48, 64, 4, 6, split_k=4),
    ),
    "odd siblings": (
        problem(2101, 1001, 600, "fp32", "NT", precision="tf32", epilogue=BIASED_QKV),
        hopper(192, 96, 32, 12, 4),
    ),
    "siblings by tma": (problem(2101, 2264, 200, "fp32", "NT", precision="tf32x3", epilogue=BIASED_QKV), TMA),
    "kept sums": (problem(4101, 2264, 200, "bf16", "NN", epilogue=KEPT), WIDE),
    "kept sums in pieces and parts": (problem(2101, 2264, 600, "fp16", "NT", epilogue=KEPT), PIECES),
    "kept sums in one strip": (
        problem(2101, 2264, 200, "fp16", "NT", epilogue=KEPT),
        hopper(64, 64, 64, 4, 4, per_sm=2),
    ),
    "odd kept sums": (problem(2101, 2263, 200, "fp16", "NT", epilogue=KEPT), PAIRED),
    "kept sums by tma": (problem(2101, 2264, 200, "fp16", "NT", epilogue=KEPT), TMA),
    "gradient": (problem(4101, 2264, 200, "bf16", "NT", epilogue=GRAD), WIDE),
    "odd gradient in parts": (
        problem(2101, 2263, 600, "fp16", "NT", epilogue=replace(GRAD, activation="gelu")),
        PIECES,
    ),
    "gradient by tma": (problem(2101, 2264, 200, "fp16", "NT", epilogue=GRAD), TMA),
    "gradient in pieces and parts": (problem(2101, 2264, 600, "fp16", "NT", epilogue=GRAD), PIECES),
    "gradient in more steps than stages": (
        problem(4101, 2264, 200, "bf16", "NN", epilogue=COMPILED_GRAD),
        hopper(192, 256, 64, 12, 3, in_flight=1),
    ),
    "gradient in fp32": (
        problem(2101, 2264, 200, "fp32", "NT", precision="tf32", epilogue=GRAD),
        hopper(128, 96, 32, 8, 4),
    ),
    "gradient of a transposed A": (problem(2104, 2264, 200, "bf16", "TN", epilogue=COMPILED_GRAD), PAIRED),
    "compiled gradient": (problem(4101, 2264, 200, "bf16", "NT", epilogue=COMPILED_GRAD), PAIRED),
    "compiled kept sums": (problem(4101, 2264, 200, "bf16", "NN", epilogue=COMPILED_KEPT), PAIRED),
    "compiled gelu by tma": (problem(2101, 2264, 200, "bf16", "NT", epilogue=COMPILED_GELU), TMA),
    "compiled gate": (
        problem(2101, 2264, 200, "bf16", "NT", epilogue=COMPILED_GATE),
        hopper(128, 128, 64, 8, 4, in_flight=1),
    ),
}
ON_SM90 |= {
    f"{epilogue}, swapped {name}": (problem(1101, 2264, 200, "bf16", layout, epilogue=epilogue), config)
    for epilogue, layout in [(BIASED_QKV, "NT"), (KEPT, "NN"), (COMPILED_GATE, "NT"), (COMPILED_GELU, "NN")]
    for name, config in {
        "in turns": swapped(128, 64, 64, 8, 4, turns=2),
        "in pairs": swapped(128, 128, 64, 8, 4, cluster_n=2),
        "in parts": swapped(64, 128, 64, 8, 4, split_k=2),
    }.items()
}


@needs_gpu
@pytest.mark.skipif(not GPU.has_wgmma, reason="needs sm90")
@pytest.mark.parametrize(("gemm", "config"), ON_SM90.values(), ids=ON_SM90)
def test_each_form_over_several_ragged_waves_with_the_same_bits_on_every_run(gemm, config):
    inputs = GEMM.harness(gemm, DEVICE).inputs()
    first = launch(gemm, config, *inputs)
    assert_outputs(first, gemm.epilogue, inputs, "tf32" if gemm.precision == "tf32" else None)
    for _ in range(10):
        assert all(map(torch.equal, launch(gemm, config, *inputs), first))


@pytest.mark.parametrize("transposed", [False, True])
def test_odd_siblings_of_a_weight_that_is_not_dense(transposed):
    def weight(k, n):
        return randn(n, k).T if transposed else randn(k, n)

    inputs = randn(5, 50), weight(61, 61)[:50, :37], weight(50, 1), weight(50, 33), randn(38)[1:], randn(1), randn(33)
    operands = fusion.with_siblings(to_problem(*inputs[:2]), (1, 33), (2, 3))
    for index in (4, 5, 6):
        assert [fusion.takes_bias(operands, inputs[other]) for other in (4, 5, 6)] == [index == i for i in (4, 5, 6)]
        operands = fusion.with_bias(operands, inputs[index], index)
    gemm = fusion.as_compiled(operands).problem
    assert gemm.slots == ("a", "b", "b1", "b2", "bias", "bias1", "bias2", "c", "c1", "c2")
    assert operands.arg_indices == tuple(range(7))
    assert_outputs(launch(gemm, SMALL, *inputs), gemm.epilogue, inputs)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gradients_are_as_exact_as_fp32_allows(activation):
    x = torch.cat([torch.linspace(-12, 12, 2040), torch.tensor([0, 1e-30, 88, -88, 200, -200, 1e9, math.nan])])
    x, one = x.to(DEVICE).view(-1, 1), torch.ones(1, 1, device=DEVICE)
    gemm = fusion.with_activation_grad(to_problem(torch.ones_like(x), one), activation, x, 2).problem
    [result] = launch(gemm, GemmConfig("pointer", 256, 16, 16, 4, 3), torch.ones_like(x), one, x)
    wide = x.double().requires_grad_()
    [expected] = torch.autograd.grad(reference.ACTIVATE[activation](wide).sum(), wide)
    torch.testing.assert_close(result.double(), expected, rtol=1e-6, atol=6e-7, equal_nan=True)


@triton.jit
def approximations(x_ptr, value_ptr, slope_ptr, ACTIVATION: tl.constexpr):
    offsets = tl.arange(0, 2048)
    x = tl.load(x_ptr + offsets)
    tl.store(value_ptr + offsets, activate(x, ACTIVATION, True))
    tl.store(slope_ptr + offsets, times_slope(tl.full(x.shape, 1, tl.float32), x, ACTIVATION, True))


@triton.jit
def interpreted_tanh(x):
    return 2 / (1 + tl.exp(tl.minimum(-2 * x, 80.0, tl.PropagateNan.ALL))) - 1


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu"])
def test_an_approximate_activation_errs_by_far_less_than_bf16_rounds(activation, monkeypatch):
    if GPU.interpreted:  # The interpreter runs no assembly.
        monkeypatch.setattr(activations, "approximate_tanh", interpreted_tanh)
    x = torch.cat([torch.linspace(-12, 12, 2040), torch.tensor([0, 88, -88, 200, -200, 1e9, -1e9, math.nan])])
    x = x.to(DEVICE)
    values, slopes, wide = torch.empty_like(x), torch.empty_like(x), x.double().requires_grad_()
    approximations[(1,)](x, values, slopes, activation)
    expected = reference.ACTIVATE[activation](wide)
    [expected_slopes] = torch.autograd.grad(expected.sum(), wide)
    torch.testing.assert_close(values.double(), expected.detach(), rtol=1e-5, atol=1e-4, equal_nan=True)
    torch.testing.assert_close(slopes.double(), expected_slopes, rtol=0, atol=3e-4, equal_nan=True)


def test_only_a_compiled_bf16_activation_is_approximated_and_never_under_invariant():
    def is_approximate(dtype, epilogue, **more):
        return epilogue_args(problem(dtype=dtype, epilogue=epilogue, **more)).arguments.APPROXIMATE.value

    assert is_approximate("bf16", COMPILED_KEPT)
    assert not is_approximate("bf16", COMPILED_KEPT, invariant=True)
    assert not is_approximate("bf16", KEPT)
    assert not is_approximate("fp16", COMPILED_KEPT)


@pytest.mark.parametrize(
    "epilogue",
    [QKV, KEPT, GRAD, Epilogue(activation="silu", gated=True), Epilogue(bias=True, activation="gelu", residual=True)],
    ids=str,
)
def test_the_compiled_baseline_takes_any_strides(epilogue):
    epilogue = replace(epilogue, compiled=True)
    harness = GEMM.harness(problem(33, 35, 24, "fp32", epilogue=epilogue), DEVICE)
    inputs = harness.inputs()
    strided = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in inputs]
    assert_outputs(unfused(epilogue, *strided), epilogue, inputs)
    baseline = harness.baseline(*inputs, out=harness.output())
    torch.testing.assert_close(baseline, harness.reference(*inputs), check_dtype=False)


@pytest.mark.parametrize(
    ("epilogue", "words"),
    [
        (QKV, "siblings=40,72 bias"),
        (KEPT, "bias gelu_tanh keep_sums"),
        (replace(GRAD, compiled=True), "gelu_tanh activation_grad compiled"),
    ],
    ids=str,
)
def test_a_form_is_named_in_its_bucket_and_survives_storage(epilogue, words):
    gemm = problem(epilogue=epilogue)
    assert gemm.bucket == f"{problem().bucket} {words}"
    assert GEMM.problem(json.loads(json.dumps(gemm.fields))) == gemm
    assert not {"siblings", "keep_sums", "activation_grad", "compiled"} & problem().fields.keys()
    assert {variant.epilogue for variant in GEMM.warmup_variants(GEMM.to_invariant(gemm))} == {epilogue}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"siblings": [8, 8, 8]}, "at most two widths"),
        ({"siblings": [0]}, "at most two widths"),
        ({"siblings": [12]}, "multiples of align_b"),
        ({"siblings": [8], "layout": "NS", "align_b": 1}, "N or T"),
        ({"siblings": [8], "activation": "relu"}, "combines only with"),
        ({"siblings": [8], "batch": 2}, "batch must be 1"),
        ({"keep_sums": True}, "needs an activation"),
        ({"activation_grad": True, "activation": "relu", "bias": True}, "combines only with"),
        ({"compiled": "yes"}, "true or false"),
    ],
    ids=str,
)
def test_a_form_that_the_kernels_lack_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        GEMM.problem(problem().fields | fields)


def test_a_batch_has_no_kernel_that_keeps_sums():
    operands = fusion.with_activation(to_problem(randn(2, 8, 8), randn(2, 8, 8)), "relu")
    with pytest.raises(NoKernelError, match="batch must be 1"):
        fusion.with_kept_sums(operands)


def test_siblings_count_as_one_wide_matmul_and_sums_as_a_residual():
    siblings, wide = problem(n=64, epilogue=Epilogue(siblings=(32, 96))), problem(n=192)
    assert (siblings.flops, siblings.traffic, siblings.footprint) == (wide.flops, wide.traffic, wide.footprint)
    assert GEMM.cost(siblings, SMALL, GPU) == GEMM.cost(wide, SMALL, GPU)
    assert len({problem(epilogue=epilogue).traffic for epilogue in (KEPT, GRAD, Epilogue(residual=True))}) == 1
