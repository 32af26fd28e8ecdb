"""Checks of the code compiled for a named GPU, which show what the interpreter hides. None of them needs a GPU."""

import contextlib
import re
import subprocess
from dataclasses import replace

import pytest

from autotune.base.process import Process, ProcessError
from autotune.workloads.memory_bound import pointwise, reduction
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import Epilogue
from autotune_kernels.gpu import KNOWN_GPUS
from autotune_kernels.moe.config import MoeConfig
from autotune_kernels.moe.op import MOE
from support import ROOT, compiling, hopper, problem, python, swapped
from support.experts import layer, moe_config

A100, H100, L4 = KNOWN_GPUS["a100"], KNOWN_GPUS["h100"], KNOWN_GPUS["l4"]
POINTER, TMA = GemmConfig("pointer", 64, 64, 64, 4, 3), GemmConfig("tma", 128, 128, 64, 4, 4)
HOPPER = hopper(128, 160, 64, 8, 4, split_k=2)
NO_GPU = {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}


def caller(process, function):
    def call(*args):
        process.send(function, *args)
        return process.receive()

    return call


@pytest.fixture(scope="module")
def compiled():
    with contextlib.closing(Process(NO_GPU)) as process:
        yield caller(process, compiling.compiled)


@pytest.fixture(scope="module")
def with_fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    source = ROOT / "tests/support/fake_libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", source], check=True)
    paths = dict.fromkeys(("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"), str(folder))
    with contextlib.closing(Process(NO_GPU | paths)) as process:
        yield process


@pytest.mark.parametrize("gpu", [A100, H100], ids=lambda gpu: gpu.name)
@pytest.mark.one_triton
def test_fp32_uses_tensor_cores_only_when_tf32_is_allowed(compiled, gpu):
    config = replace(POINTER, block_k=32)
    assert "mma" not in compiled(problem(dtype="fp32", precision="ieee"), config, gpu).ptx.split(".section")[0]
    assert re.search(r"mma\S*\.tf32", compiled(problem(dtype="fp32", precision="tf32"), config, gpu).ptx)


def test_sm80_code_is_pipelined_and_has_nothing_of_hopper(compiled):
    kernel = compiled(problem(512, 512, 512, "bf16"), replace(POINTER, split_k=2), A100)
    assert ".target sm_80" in kernel.ptx
    assert re.search(r"mma\.sync\S*\.f32\.bf16\.bf16\.f32", kernel.ptx)
    assert re.search(r"LDGSTS\S*\.128", kernel.sass)
    assert "griddepcontrol" not in kernel.ptx


@pytest.mark.parametrize("layout", ["NN", "NT", "TN", "TT"])
@pytest.mark.one_triton
def test_sizes_that_are_multiples_of_8_but_not_16_get_full_width_accesses(compiled, layout):
    sass = compiled(problem(200, 200, 200, layout=layout), POINTER, H100).sass
    assert set(re.findall(r"\b(?:LDG|LDGSTS|STG)\.[\w.]+", sass)) == {"LDGSTS.E.BYPASS.128", "STG.E.128"}


def test_odd_sizes_promise_no_alignment(compiled):
    sass = compiled(problem(129, 65, 63, layout="TN"), POINTER, H100).sass
    assert set(re.findall(r"\b(?:LDG|LDGSTS|STG)\.[\w.]+", sass)) == {"LDG.E.U16", "STG.E.U16"}


@pytest.mark.parametrize("config", [POINTER, TMA], ids=lambda config: config.family)
def test_hopper_waits_for_its_inputs_first_and_keeps_wgmma_in_flight(compiled, config):
    kernel = compiled(problem(1024, 1024, 1024, "bf16", "NT"), config, H100)
    assert kernel.ptx.index("griddepcontrol.wait") < re.search(r"cp\.async|ld\.global", kernel.ptx).start()
    assert kernel.sass.count("WARPGROUP.DEPBAR") < kernel.sass.count("HGMMA")
    assert "DEPBAR.LE gsb0, 0x1" in kernel.sass
    assert "STACK:0" in kernel.sass
    assert ("UTMALDG" in kernel.sass) == (config is TMA)


GLUON = {
    "in parts": (problem(1024, 1280, 8192, "bf16", "NT"), HOPPER),
    "A in registers": (problem(4096, 1280, 1024, layout="TN"), hopper(128, 320, 64, 8, 3, in_flight=1)),
    "three groups, odd sizes": (problem(999, 1001, 1003), hopper(192, 128, 64, 12, 4)),
    "gated": (problem(512, 512, 512, epilogue=Epilogue(activation="gelu", gated=True)), hopper(64, 32, 128, 4, 4)),
    "swapped, in turns": (problem(999, 1024, 1024, "bf16", "NT"), swapped(192, 128, 64, 8, 5, turns=2, cluster_m=2)),
}


@pytest.mark.parametrize(("gemm", "config"), GLUON.values(), ids=GLUON)
def test_gluon_s_wgmmas_are_not_serialised_and_nothing_spills(compiled, gemm, config):
    assert GEMM.fits(gemm, config, H100)
    kernel = compiled(gemm, config, H100)
    assert kernel.sass.count("WARPGROUP.DEPBAR") <= kernel.sass.count("HGMMA") / 2
    assert "STACK:0" in kernel.sass
    assert "UTMALDG" in kernel.sass


@pytest.mark.parametrize(
    "config", [POINTER, TMA, hopper(128, 256, 128, 8, 4, in_flight=1)], ids=lambda config: config.family
)
def test_fp8_sums_are_moved_to_fp32(compiled, config):
    sass = compiled(
        problem(512, 512, 512, "fp8e4m3", "NT", epilogue=Epilogue(scales="row", out_dtype="bf16")), config, H100
    ).sass
    assert "QGMMA" in sass
    assert sass.count("FADD") >= config.block_m * config.block_n / (32 * config.warps)


def test_relu_keeps_nan_and_precise_stays_off_the_tensor_cores(compiled):
    gemm = problem(dtype="fp32", precision="precise", epilogue=Epilogue(activation="relu"))
    ptx = compiled(gemm, replace(POINTER, block_k=16), A100).ptx.split(".section")[0]
    assert "max.NaN.f32" in ptx
    assert "mma" not in ptx


@pytest.mark.parametrize(("layout", "tokens"), [("NT", "m"), ("TN", "k")])
@pytest.mark.one_triton
def test_a_new_token_count_compiles_nothing(compiled, layout, tokens):
    problems = [problem(layout=layout).resized(tokens, size) for size in (49, 64)]
    for config in (POINTER, hopper(64, 64, 64, 4, 3), *[swapped(64, 64, 64, 4, 3)] * (layout == "NT")):
        assert len({compiled(variant, config, H100).hash for variant in problems}) == 1


def test_a_config_that_overflows_shared_memory_is_never_tried(compiled):
    large, config = problem(4096, 4096, 4096), GemmConfig("pointer", 128, 256, 64, 8, 4)
    assert config in GEMM.space(large, H100)
    assert config not in GEMM.space(large, L4)
    assert not GEMM.fits(large, config, L4)
    with pytest.raises(ProcessError, match="shared memory"):
        compiled(large, config, L4)


WITH_RESIDUAL = problem(4096, 4096, 4096, "bf16", "NT", epilogue=Epilogue(residual=True))
WITH_BIAS = problem(4096, 4096, 4096, "bf16", "NT", epilogue=Epilogue(bias=True))
THREE_PASSES = problem(4096, 4096, 4096, "fp32", precision="tf32x3")


@pytest.mark.parametrize(
    ("name", "large"),
    [("a100", WITH_BIAS), ("l4", THREE_PASSES), ("h100", WITH_RESIDUAL), ("h100", THREE_PASSES), ("b200", WITH_BIAS)],
    ids=str,
)
@pytest.mark.one_triton
def test_each_family_s_best_estimate_compiles_within_the_gpu_s_limits(compiled, name, large):
    gpu = KNOWN_GPUS[name]
    for family in GEMM.families.values():
        if configs := family.space(large, gpu):
            best = min(configs, key=lambda config: GEMM.cost(large, config, gpu))
            assert 0 < compiled(large, best, gpu).shared <= gpu.shared_bytes


@pytest.mark.parametrize(
    "config", [POINTER, replace(POINTER, split_k=3), TMA, HOPPER], ids=["pointer", "split", "tma", "hopper"]
)
def test_a_bound_launch_sends_the_driver_what_triton_would(with_fake_driver, config):
    gemm = problem(200, 136, 512, layout="NT", batch=2, epilogue=Epilogue(bias=True, residual=True))
    gemm = replace(gemm, actual=replace(gemm.call_strides, weighted=config.split_k > 1))
    first, second, again = caller(with_fake_driver, compiling.launches)(gemm, config, H100)
    assert first[0] != second[0]
    assert first == again
    for from_triton, from_autotune in (first, second):
        assert from_autotune == from_triton


def test_every_launch_of_a_layer_of_experts_sends_the_driver_what_triton_would(with_fake_driver):
    launches = caller(with_fake_driver, compiling.sequence_launches)(MOE, layer(), moe_config("tma"), H100)
    assert looked_up(launches) == [True] * 5


@pytest.mark.parametrize("step", [2, 3], ids=["gathered and gated", "stored in halves"])
def test_the_largest_tiles_of_a_layer_of_experts_fit_and_keep_wgmma_in_flight(compiled, step):
    tiling = GemmConfig("tma", 128, 256, 64, 8, 4)
    experts, config = layer(4096, 2880, 2880, 32, 4, "bf16"), MoeConfig.of("tma", tiling, tiling)
    assert MOE.fits(experts, config, H100)
    sass = compiled(experts, config, H100, MOE, step).sass
    assert "DEPBAR.LE gsb0, 0x1" in sass
    assert "STACK:0" in sass


def test_a_bound_launch_sends_the_descriptor_of_a_gradients_sums(with_fake_driver):
    gemm = problem(200, 136, 512, layout="NT", epilogue=Epilogue(activation="silu", activation_grad=True))
    for from_triton, from_autotune in caller(with_fake_driver, compiling.launches)(gemm, HOPPER, H100):
        assert from_autotune == from_triton


def test_the_swapped_kernel_finds_its_tensor_maps_among_its_parameters(compiled):
    ptx = compiled(*GLUON["swapped, in turns"], H100).ptx
    assert re.findall(r"mov.u64 parameter, (\w+);", ptx) == re.findall(r"\.b8 (\w+)\[128\]", ptx) != []


def test_the_swapped_kernel_s_launch_sets_the_rows_that_tma_copies(with_fake_driver):
    gemm, config = GLUON["swapped, in turns"]
    assert caller(with_fake_driver, compiling.box_rows)([gemm.resized("m", m) for m in (5, 300)], config, H100) == [
        5,
        152,
    ]


def looked_up(launches):
    """Check that the bound launches equal Triton's, and return whether each needed Triton to find its binary."""
    from_triton, from_autotune, flags = zip(*launches, strict=True)
    assert all(from_triton)
    assert from_autotune == from_triton
    return list(flags)


@pytest.mark.parametrize(
    "config", [POINTER, replace(POINTER, split_k=3), TMA, HOPPER], ids=["pointer", "split", "tma", "hopper"]
)
def test_a_new_token_count_reuses_the_binary_with_its_own_sizes(with_fake_driver, config):
    gemm = problem(200, 136, 512, layout="NT", batch=2, epilogue=Epilogue(bias=True, residual=True))
    gemms = [gemm.resized("m", m) for m in (200, 256, 2, 72)]
    gemms = [replace(gemm, actual=replace(gemm.call_strides, weighted=config.split_k > 1)) for gemm in gemms]
    launches = caller(with_fake_driver, compiling.problem_launches)(GEMM, gemms, config, H100)
    assert looked_up(launches) == [True, False, False, False]
    assert len(set(launches)) == 4


@pytest.mark.parametrize(
    "task_of",
    [
        lambda rows, cols: pointwise("mul", "dense row", rows, cols, "bf16"),
        lambda rows, cols: pointwise("mul", "sliced scalar", rows, cols, "bf16"),
        lambda rows, cols: reduction("sum", 1, rows, cols, "bf16"),
    ],
    ids=["broadcast", "scalar", "sum"],
)
def test_a_memory_bound_binary_is_reused_until_alignment_or_index_width_changes(with_fake_driver, task_of):
    tasks = [task_of(*shape) for shape in ((100, 512), (256, 1024), (100, 513), (2**22, 1024), (7, 512))]
    config = min(best_of_each_family(tasks[0], H100), key=lambda config: config.family == "layout")
    problems = [task.problem for task in tasks]
    launches = caller(with_fake_driver, compiling.problem_launches)(tasks[0].op, problems, config, H100)
    assert looked_up(launches) == [True, False, True, True, False]


def test_a_binary_is_reused_only_where_triton_would_use_the_same_one(with_fake_driver):
    same = [{"size": 1}, {"size": 16}, {"size": 2**31 - 1}, {"size": -(2**31)}, {"step": 0x7FFFFFFF}]
    different = [
        *({"size": size} for size in (2**31, 2**63)),
        *({"step": step} for step in (1, 16, 2**31 + 1, 2**31)),
        *({name: value} for name in ("inner", "outer") for value in (3, 2.0)),
        {"dtype": "fp16"},
        {"aligned": False},
        {"warps": 2},
    ]
    changes = [{}, *same, *different, *different]
    launches = caller(with_fake_driver, compiling.fill_launches)(changes, H100)
    assert looked_up(launches) == [True] + [False] * len(same) + [True] * len(different) + [False] * len(different)


def test_triton_finds_every_binary_of_a_kernel_that_specialises_on_a_bare_int(with_fake_driver):
    changes = [{"specialised": True, "size": size} for size in (3, 1, 16)]
    assert looked_up(caller(with_fake_driver, compiling.fill_launches)(changes, H100)) == [True] * 3


def test_binaries_are_kept_for_each_device_and_only_so_many(with_fake_driver):
    look_ups = caller(with_fake_driver, compiling.look_ups_on_devices)([0, 1, 0, 1, 2, 0], 2, H100)
    assert look_ups == [True, True, False, False, True, True]


@pytest.mark.parametrize("heuristics", ["nothing", "a constant", "an argument and an option"])
def test_a_tunables_warm_launch_sends_the_driver_what_triton_would(with_fake_driver, heuristics):
    from_triton, from_autotune = zip(
        *caller(with_fake_driver, compiling.tunable_launches)(H100, heuristics), strict=True
    )
    assert len(set(from_triton)) == 6
    assert from_autotune == from_triton


def test_a_library_s_warm_launches_follow_their_size_and_use_the_precompiled_binary(with_fake_driver, db):
    seen, is_same_binary = caller(with_fake_driver, compiling.library_launches)(H100, db)
    assert seen == [(4,), 32, (64,), 128, (4,), 32]
    assert is_same_binary


def test_a_library_s_winner_with_a_descriptor_gives_way_where_it_does_not_compile(with_fake_driver, db):
    from_triton, warm, is_same_binary, hook_runs = caller(with_fake_driver, compiling.descriptor_launches)(H100, db)
    assert warm == from_triton != b""
    assert is_same_binary
    assert hook_runs == 5  # It has run once for each launch.


def best_of_each_family(task, gpu):
    """Return the config with the lowest estimated cost of each family that has any."""
    return {config.family: config for config in reversed(task.op.ranked_by_cost(task.problem, gpu))}.values()


@pytest.mark.parametrize(
    "task",
    [
        *(pointwise("mul", f"dense {y}", 1001, 4104, "bf16") for y in ("row", "sliced", "scalar")),
        pointwise("mul", "dense transposed", 1000, 4104, "bf16"),
        *(reduction("sum", dim, 1000, 4104, "bf16") for dim in (0, 1, None)),
    ],
    ids=str,
)
@pytest.mark.one_triton
def test_memory_bound_kernels_load_whole_vectors_and_do_not_spill(compiled, task):
    for config in best_of_each_family(task, H100):
        sass = compiled(task.problem, config, H100, task.op).sass
        assert "LDG.E.128" in sass
        assert "STACK:0" in sass
        if not (config.family == "flat" and task.problem.transposes):
            assert sass.count("LDG.E.U16") <= 1, config  # One handles the elements after the last vector.


@pytest.mark.parametrize("name", ["a100", "h100", "b200"])
@pytest.mark.one_triton
def test_clamp_and_max_keep_nan(compiled, name):
    for task in (pointwise("clamp", "dense row scalar", 512, 512, "fp32"), reduction("max", 1, 512, 512, "fp32")):
        for config in best_of_each_family(task, KNOWN_GPUS[name]):
            ptx = compiled(task.problem, config, KNOWN_GPUS[name], task.op).ptx
            assert "max.NaN.f32" in ptx
            assert not re.search(r"(max|min)\.f32", ptx)


@pytest.mark.one_triton
def test_the_plain_triton_families_compile_for_amd():
    multiply, total = pointwise("mul", "dense row", 64, 4096, "bf16"), reduction("sum", 1, 64, 4096, "bf16")
    with contextlib.closing(Process(NO_GPU)) as process:
        assembly = caller(process, compiling.for_amd)
        assert "v_mfma" in assembly(GEMM, problem(512, 512, 512, "bf16"), replace(POINTER, split_k=2), A100)
        for task, family in [(multiply, "flat"), (multiply, "tile"), (total, "rows")]:
            config = task.op.families[family].space(task.problem, A100)[0]
            assert "gfx942" in assembly(task.op, task.problem, config, A100)


def test_a_process_that_compiled_gluon_exits_quietly(tmp_path):
    program = """
from autotune_kernels.gemm.op import GEMM, GemmConfig, GemmProblem
from autotune_kernels.gpu import KNOWN_GPUS
config, gpu = GemmConfig("hopper", 64, 16, 32, 4, 3, pitch=16), KNOWN_GPUS["h100"]
GEMM.call(GemmProblem.dense(64, 64, 64, dtype="fp16", layout="NT"), config, gpu).compile_for(gpu)
"""
    result = python("-c", program, **NO_GPU, TRITON_CACHE_DIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
