"""Buckets, spaces and GPUs' names."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune.workloads.presets import default_workload
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.operands import to_problem
from autotune_kernels.gemm.problem import LAYOUTS
from autotune_kernels.gpu import KNOWN_GPUS, slug
from autotune_kernels.sizes import size_range_of
from support import problem


def empty(*shape):
    return torch.empty(shape, dtype=torch.float16)


def test_there_are_two_size_ranges_for_each_doubling_and_no_gaps():
    ranges = sorted({size_range_of(size) for size in range(1, 129)})
    assert [size_range.high for size_range in ranges] == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128]
    assert all(upper.low == lower.high + 1 for lower, upper in itertools.pairwise(ranges))


@pytest.mark.parametrize(
    ("gemm", "bucket"),
    [
        (problem(15, 4096, 1024, "bf16", "NT"), "m=13..16 n=4096 k=1024 bf16 NT"),
        (problem(768, 3072, 1000, "bf16", "TN"), "m=768 n=3072 k=769..1024 bf16 TN"),
        (problem(1, 64, 64, "fp32", batch=5), "m=1 n=64 k=64 batch=5..6 fp32 ieee NN"),
        (problem(2, 64, 64, "fp32", precision="tf32"), "m=2 n=64 k=64 fp32 tf32 NN"),
        (problem(2, 30522, 63), "m=2 n=30522 k=63 fp16 NN align=1,2"),
    ],
)
def test_the_spelling_of_buckets_which_users_have_stored(gemm, bucket):
    assert gemm.bucket == bucket


@given(st.tuples(*[st.sampled_from([1, 2, 7, 12, 64])] * 3), st.sampled_from(LAYOUTS), st.sampled_from([1, 3]))
def test_a_swept_shape_and_a_call_of_that_shape_meet_in_one_bucket(sizes, layout, batch):
    m, n, k = sizes
    a = empty(batch, m, k) if layout[0] == "N" else empty(batch, k, m).mT
    b = empty(batch, k, n) if layout[1] == "N" else empty(batch, n, k).mT
    swept = problem(m, n, k, layout=layout, batch=batch)
    assert to_problem(a, b, None).problem == swept
    assert to_problem(*GEMM.harness(swept, torch.device("cpu")).inputs(), None).problem == swept


def test_views_that_allow_narrower_loads_have_buckets_of_their_own():
    views = [empty(64, 64), empty(4097)[1:].view(64, 64), empty(64, 68)[:, :64], empty(64, 128)[:, ::2]]
    problems = [to_problem(view, empty(64, 64), None).problem for view in views]
    assert [(gemm.layout, gemm.align_a) for gemm in problems] == [("NN", 8), ("NN", 1), ("NN", 4), ("SN", 1)]
    for gemm in problems:  # Tuning also builds tensors of the same kind.
        assert to_problem(*GEMM.harness(GEMM.problem(gemm.fields), torch.device("cpu")).inputs(), None).problem == gemm


def test_a_linear_layer_s_batch_counts_as_tokens():
    weight = empty(32, 64).T
    assert to_problem(empty(4, 5, 64), weight, None).problem == problem(20, 32, 64, layout="NT")
    assert to_problem(empty(4, 5, 64)[:, -1:], weight, None).problem == problem(4, 32, 64, layout="NT")
    assert to_problem(empty(4, 5, 64)[:, :2], weight, None).problem == problem(2, 32, 64, layout="NT", batch=4)


@pytest.mark.parametrize("name", KNOWN_GPUS)
@pytest.mark.one_triton
def test_every_gpu_has_configs_for_every_kind_of_problem(name):
    gpu = KNOWN_GPUS[name]
    awkward = [problem(*sizes, dtype) for sizes in itertools.product((1, 9000), repeat=3) for dtype in ("fp16", "fp32")]
    for gemm in awkward + [task.problem for task in default_workload()[::12] if task.op is GEMM]:
        configs = GEMM.space(gemm, gpu)
        assert len(set(configs)) == len(configs) > 0
        assert gpu.capability >= 90 or {config.family for config in configs} - {"fma"} == {"pointer"}


@pytest.mark.parametrize(
    ("device_name", "query", "matches"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx4090", True),
        ("NVIDIA A100-SXM4-80GB", "A100 sxm4", True),
        ("NVIDIA H100 80GB HBM3", "NVIDIA H100 80GB HBM3", True),
        ("NVIDIA RTX A1000", "a100", False),
        ("NVIDIA A100-SXM4-80GB", "a10", False),
        ("NVIDIA A100-SXM4-80GB", "a100 80gb", False),
        ("NVIDIA L40S", "l4", False),
        ("NVIDIA L4", "", False),
    ],
)
def test_gpu_names_match_by_whole_words(device_name, query, matches):
    assert replace(KNOWN_GPUS["l4"], name=slug(device_name)).matches(query) is matches
