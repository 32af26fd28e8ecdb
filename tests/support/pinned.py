"""The kernel calls whose PTX is pinned. This runs in a child process, since one that interprets cannot compile."""

import hashlib
import re
import runpy
from dataclasses import replace
from unittest import mock

from triton.backends.nvidia.compiler import CUDABackend

from autotune_kernels.block_scaled.op import BLOCK_SCALED
from autotune_kernels.block_scaled.problem import BlockScaledProblem
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import Epilogue, GemmProblem
from autotune_kernels.gpu import KNOWN_GPUS
from autotune_kernels.grouped.op import GROUPED_MM
from autotune_kernels.grouped.problem import GroupedProblem
from autotune_kernels.int4.op import INT4
from autotune_kernels.int4.problem import Int4Problem
from autotune_kernels.moe.config import MoeConfig
from autotune_kernels.moe.op import MOE
from autotune_kernels.moe.problem import MoeProblem
from autotune_kernels.pointwise.op import POINTWISE
from autotune_kernels.pointwise.problem import Operand, PointwiseProblem
from autotune_kernels.reduce.op import REDUCE
from autotune_kernels.reduce.problem import ReduceProblem

A100, H100 = KNOWN_GPUS["a100"], KNOWN_GPUS["h100"]


def gemm(config, sizes, dtype="bf16", layout="NT", precision=None, weighted=False, gpu=H100, **epilogue):
    problem = GemmProblem.dense(*sizes, dtype=dtype, layout=layout, precision=precision, epilogue=Epilogue(**epilogue))
    return GEMM, replace(problem, actual=replace(problem.call_strides, weighted=weighted)), config, gpu


def block_scaled(family, config, sizes, dtype="bf16", gpu=H100, **knobs):
    return (
        BLOCK_SCALED,
        BlockScaledProblem(*sizes, dtype, "bf16", bias=True),
        replace(config, family=family, **knobs),
        gpu,
    )


def int4(family, config, dtype="bf16", gpu=H100, knobs=(), **layer):
    problem = Int4Problem(16, 256, 512, dtype, **{"group": 128} | layer)
    return INT4, problem, replace(config, family=family, **dict(knobs)), gpu


def pointwise(name, family, inputs, dtype="bf16", shape=(512, 512), **knobs):
    op, output = POINTWISE[name], Operand(dtype, (shape[1], 1))
    problem = PointwiseProblem.of(shape, inputs, [output], dtype, [dtype])
    return op, problem, op.config(family, {"block_rows": 1, "block_cols": 256, "warps": 2} | knobs), H100


def reduction(family, how, dtype, dim, **knobs):
    problem = ReduceProblem.of(how, dtype, (512, 512), (512, 1), dim)
    return REDUCE, problem, REDUCE.config(family, {"block_rows": 8, "block_cols": 32, "warps": 1} | knobs), H100


def grouped(config, layout):
    return GROUPED_MM, GroupedProblem(200, 200, 200, 5, "bf16", layout), config, H100


def experts(family, config, **fields):
    return MOE, MoeProblem(9, 256, 96, 40, 3, "bf16", **fields), MoeConfig.of(family, config, config), H100


POINTER, TMA = GemmConfig("pointer", 16, 16, 32, 4, 3), GemmConfig("tma", 64, 32, 32, 4, 3)
HOPPER = GemmConfig("hopper", 64, 16, 32, 4, 3, in_flight=1, pitch=16)
SWAPPED = GemmConfig("swapped", 32, 64, 64, 4, 3)
EVEN, ODD, SCALED = (256, 256, 512), (99, 101, 103), {"scales": "row", "out_dtype": "bf16"}
SIBLINGS = {"siblings": (64, 128), "bias": True}
INT4_TILE = GemmConfig("int4_mma", 8, 64, 128, 4, 3)
DENSE, ROW, TRANSPOSED = (Operand("bf16", strides) for strides in [(512, 1), (0, 1), (1, 512)])

FAMILY_CALLS = {
    "split-K, gated": gemm(replace(POINTER, split_k=2), EVEN, activation="silu", gated=True),
    "sm80, odd sizes": gemm(POINTER, ODD, "fp16", "TN", gpu=A100, bias=True, activation="gelu_tanh"),
    "precise, weighted": gemm(replace(POINTER, block_k=16), EVEN, "fp32", "NN", "precise", True, residual=True),
    "fp8 by pointers": gemm(POINTER, EVEN, "fp8e4m3", **SCALED),
    "bias and gelu": gemm(TMA, EVEN, bias=True, activation="gelu"),
    "tf32, transposed": gemm(TMA, EVEN, "fp32", "TN", "tf32", activation="relu", residual=True),
    "two pieces, split-K": gemm(replace(HOPPER, block_n=48, split_k=2, in_flight=2), EVEN, bias=True),
    "repacked, gated": gemm(HOPPER, ODD, "fp16", "TN", activation="gelu", gated=True),
    "A in registers": gemm(GemmConfig("hopper", 128, 144, 64, 8, 3, in_flight=2, pitch=16), EVEN),
    "fp8 by wgmma": gemm(HOPPER, EVEN, "fp8e4m3", **SCALED),
    "siblings by pointers": gemm(replace(POINTER, split_k=2), EVEN, layout="NN", **SIBLINGS),
    "kept sums by pointers": gemm(POINTER, EVEN, activation="relu", keep_sums=True),
    "gradient by pointers": gemm(POINTER, EVEN, activation="silu", activation_grad=True),
    "siblings by TMA": gemm(TMA, EVEN, **SIBLINGS),
    "kept sums by TMA": gemm(TMA, EVEN, activation="relu", keep_sums=True),
    "gradient by TMA": gemm(TMA, EVEN, activation="gelu", activation_grad=True),
    "siblings in two pieces": gemm(replace(HOPPER, block_n=48), EVEN, **SIBLINGS),
    "kept sums in two pieces": gemm(replace(HOPPER, block_n=48), EVEN, activation="relu", keep_sums=True),
    "gradient by the ring": gemm(HOPPER, EVEN, activation="gelu_tanh", activation_grad=True, compiled=True),
    "gradient by plain loads": gemm(HOPPER, ODD, activation="silu", activation_grad=True, compiled=True),
    "approximate gelu": gemm(HOPPER, EVEN, activation="gelu", keep_sums=True, compiled=True),
    "approximate gate": gemm(POINTER, EVEN, activation="silu", gated=True, compiled=True),
    "turns, multicast": gemm(replace(SWAPPED, warps=8, turns=2, cluster_m=2), EVEN, layout="NN", **SIBLINGS),
    "parts of a gated tile": gemm(replace(SWAPPED, split_k=2), EVEN, activation="silu", gated=True),
    "tf32 in registers": gemm(
        replace(SWAPPED, block_k=32), EVEN, "fp32", "NN", "tf32", activation="relu", keep_sums=True
    ),
    "fp32 by FMA": gemm(GemmConfig("fma", 32, 64, 16, 4, 3), EVEN, "fp32", "NN", "ieee", gpu=A100, bias=True),
    "fp8 inputs": block_scaled("swapped", POINTER, EVEN, "fp8e4m3", block_n=64, block_k=128, group_m=16, split_k=2),
    "bytes on sm80": block_scaled(
        "swapped", POINTER, (9, 99, 144), gpu=A100, block_n=32, block_k=256, group_m=16, warps=2
    ),
    "scales in two pieces": block_scaled("block_hopper", HOPPER, EVEN, "fp8e4m3", block_n=48, block_k=128),
    "a copy, then pointers": block_scaled("dequantized_pointer", POINTER, EVEN, gpu=A100),
    "a copy, then wgmma": block_scaled("dequantized_hopper", HOPPER, EVEN),
    "groups of rows by pointers": grouped(POINTER, "NN"),
    "groups along K by pointers": grouped(POINTER, "TN"),
    "groups of rows by TMA": grouped(TMA, "NN"),
    "groups along K by TMA": grouped(TMA, "TN"),
    "fp8 experts, unsorted": experts("direct", replace(POINTER, block_k=128), fp8=True),
    "experts by pointers": experts("pointer", POINTER),
    "experts by TMA": experts("tma", TMA),
    "warps along K": int4("int4_mma", INT4_TILE, gpu=A100, knobs={"block_n": 32, "block_k": 256, "split_k": 2}),
    "weights in registers": int4(
        "int4_wgmma", INT4_TILE, "fp16", knobs={"block_m": 16, "split_k": 2}, group=64, zeros=True
    ),
    "gathered and unpacked": int4("unpack_pointer", POINTER, gpu=A100, zeros=True, act_order=True),
    "unpacked for TMA": int4("unpack_tma", TMA),
    "unpacked for wgmma": int4("unpack_hopper", HOPPER),
    "unpacked and swapped": int4("unpack_swapped", SWAPPED),
    "dense and scalar": pointwise("mul", "flat", [DENSE, Operand("fp64")]),
    "pipelined, broadcast": pointwise("mul", "flat", [DENSE, ROW], turns=4, stages=3),
    "broadcast": pointwise("mul", "tile", [DENSE, ROW], block_rows=4),
    "transposed": pointwise("mul", "tile", [DENSE, TRANSPOSED], block_rows=32, block_cols=32),
    "split sum": reduction("rows", "sum", "bf16", 1, split=2),
    "max of columns": reduction("rows", "max", "fp32", 0),
    "xor": reduction("rows", "xor", "int32", None),
    "split min": reduction("layout", "min", "fp32", 1, split=2, lanes=8, vector=4),
    "sum of columns": reduction("layout", "sum", "bf16", 0, lanes=32, vector=8),
}


def function_calls(op):
    """A function's code is the same in both families, so one will do. `div` and `gelu` have a branch for fp64."""
    for dtype in ("bf16", "fp64") if op.name in ("div", "gelu") else ("bf16",):
        inputs = [Operand("bool" if name == "condition" else dtype, (512, 1)) for name in op.function.arg_names]
        yield pointwise(op.name, "flat", inputs, dtype, block_cols=128)


def current_pins():
    """Return the declared fingerprint and the digest of each pinned call, by the call's name."""
    pins, by_family = {}, {}
    for name, (op, problem, config, gpu) in FAMILY_CALLS.items():
        digest = call_digest(op, problem, config, gpu)
        pins[f"family {config.family}: {name}"] = [op.families[config.family].fingerprint, digest]
        by_family.setdefault(config.family, []).append(digest)
    for op in POINTWISE.values():
        digests = [call_digest(*call) for call in function_calls(op)]
        for family, fingerprint in op.fingerprints.items():
            pins[f"function {op.name} in {family}"] = [fingerprint, _digest(digests, by_family[family])]
    return pins


def call_digest(op, problem, config, gpu):
    assert op.fits(problem, config, gpu), (problem, config)
    return _launch_digest(op.call(problem, config, gpu), gpu)


def edited_pointer_digest(path):
    """Return the digest of the first pinned call, with this file in place of `gemm/pointer.py`."""
    _, problem, config, gpu = next(iter(FAMILY_CALLS.values()))
    return _launch_digest(runpy.run_path(str(path))["POINTER"].call(problem, config, gpu), gpu)


def _launch_digest(call, gpu):
    *earlier, call = call.kernel_calls
    with mock.patch.object(CUDABackend, "make_cubin", return_value=b""):  # ptxas would take most of the time.
        compiled = call.compile_for(gpu)
    launch = sorted(call.options.items()), call.programs, call.cluster, compiled.metadata.shared
    code = _without_spelling(compiled.asm["ptx"], compiled.name)
    return _digest(code, launch, [_launch_digest(step, gpu) for step in earlier])


def _without_spelling(ptx, kernel_name):
    """Drop comments and the kernel's name, and number registers and labels in the order in which they appear."""
    code, numbers = re.sub(r"//.*|\.version.*", "", ptx).replace(kernel_name, "kernel"), {}
    code = re.sub(
        r"(%[a-z]+|\$L__BB\d+_)\d+", lambda name: f"{name[1]}{numbers.setdefault(name[0], len(numbers))}", code
    )
    return code.split()


def _digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
