"""The kernels of `grouped_mm` and `moe`, on routings that a tuned config has never seen."""

import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from autotune.measure.expectation import Expectation
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gpu import KNOWN_GPUS
from autotune_kernels.grouped.op import GROUPED_MM
from autotune_kernels.grouped.problem import GroupedProblem
from autotune_kernels.launch import binding
from autotune_kernels.launch.call import CallSequence
from autotune_kernels.moe import routing
from autotune_kernels.moe.config import MoeConfig
from autotune_kernels.moe.op import MOE
from support import DEVICE, GPU, assert_near
from support.experts import assert_layer, expected_layer, grouped_config, layer, layer_inputs, moe_config

MARGIN = 512


class Fenced:
    """Allocates tensors between margins of NaN or of a huge index, which show a stray read or write."""

    def __init__(self):
        self.buffers = []

    def empty(self, shape, strides, dtype):
        fill = math.nan if dtype.is_floating_point else 2**30
        buffer = torch.full((math.prod(shape) + 2 * MARGIN,), fill, dtype=dtype, device=DEVICE)
        self.buffers.append((buffer, buffer[:MARGIN].clone()))
        return buffer[MARGIN:-MARGIN].as_strided(shape, strides)

    def copy(self, tensor):
        return tensor if tensor.itemsize == 1 else self.empty(tensor.shape, tensor.stride(), tensor.dtype).copy_(tensor)


def launch(op, problem, config, *inputs):
    if config.family == "tma" and not GPU.has_tma:
        pytest.skip("needs sm90")
    assert op.fits(problem, config, GPU)
    memory, like = Fenced(), op.harness(problem, DEVICE).output()
    out = memory.empty(like.shape, like.stride(), like.dtype)
    with mock.patch.object(binding, "allocator", return_value=memory.empty):
        binding.bind(op.call(problem, config, GPU), DEVICE)(*map(memory.copy, inputs), out)
    for buffer, margin in memory.buffers:
        torch.testing.assert_close((buffer[:MARGIN], buffer[-MARGIN:]), (margin, margin), equal_nan=True)
    return out


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def grouped(layout, groups):
    return GroupedProblem(*((40, 72, 90) if layout == "TN" else (90, 72, 40)), groups, "fp16", layout)


@pytest.mark.parametrize("family", GROUPED_MM.families)
@pytest.mark.parametrize("layout", ["NN", "NT", "TN"])
def test_groups_that_are_empty_ragged_or_longer_than_a_tile(family, layout):
    problem, offs = grouped(layout, 5), offsets(0, 1, 1, 70, 87)
    a, b, _ = GROUPED_MM.harness(problem, DEVICE).inputs()
    (a.T if layout == "TN" else a)[87:] = math.nan  # These rows are in no group.
    result = launch(GROUPED_MM, problem, grouped_config(family), a, b, offs)
    bounds = list(enumerate(itertools.pairwise([0, *offs.tolist()])))
    if layout == "TN":
        assert_near(result, torch.stack([a[:, i:j].double() @ b[i:j].double() for _, (i, j) in bounds]))
    else:
        assert_near(result[:87], torch.cat([a[i:j].double() @ b[group].double() for group, (i, j) in bounds]))
        assert result[87:].isnan().all()


@pytest.mark.parametrize("family", GROUPED_MM.families)
@pytest.mark.parametrize("layout", ["NT", "TN"])
def test_no_offset_reads_or_writes_out_of_bounds(family, layout):
    problem = grouped(layout, 4)
    a, b, _ = GROUPED_MM.harness(problem, DEVICE).inputs()
    result = launch(GROUPED_MM, problem, grouped_config(family), a, b, offsets(2**31 - 1, -(2**31), 95, 3))
    assert result.isfinite().all()  # Every row is in the first group, and the margins would have given NaNs.


ROUTINGS = {
    "one expert for all": lambda ids: torch.full_like(ids, 2),
    "foreign ids": lambda ids: torch.where(ids == 1, torch.tensor([4, -1, 2**32], device=DEVICE), ids),
    "no expert at all": lambda ids: ids + 4,
}


@pytest.mark.parametrize("family", MOE.families)
@pytest.mark.parametrize("change", ROUTINGS)
def test_any_routing(family, change):
    problem = layer(tokens=11, hidden=40, width=24, top_k=3)
    x, gate_up, down, ids, weights = layer_inputs(problem)
    ids = ROUTINGS[change](ids)
    weights[(ids < 0) | (ids > 3)] = math.nan
    result = launch(MOE, problem, moe_config(family), x, gate_up, down, ids, weights)
    assert_layer(result, expected_layer(x, gate_up, down, ids, weights))


def test_with_fewer_pairs_than_experts_each_chosen_expert_runs_once_and_spoils_no_other_token():
    problem = layer(tokens=3, experts=9, activation="gelu", id_dtype="int32", routing_dtype="fp16")
    x, gate_up, down, _, weights = layer_inputs(problem)
    ids, down[5] = offsets([8, 8], [9, 8], [0, 5]), math.nan
    inputs = x, gate_up, down, ids, weights.half()
    result = launch(MOE, problem, moe_config("direct"), *inputs)
    assert_layer(result[:2], expected_layer(*inputs, "gelu")[:2])
    assert result[2].isnan().all()


@pytest.mark.parametrize(
    "tiling",
    [GemmConfig("direct", 8, 16, 256, 2, 3), GemmConfig("pointer", 16, 64, 256, 4, 3)],
    ids=["a block for each warp", "two blocks a step"],
)
def test_fp8_experts_whose_sizes_end_within_a_block_of_scales(tiling):
    problem = layer(tokens=2, hidden=264, width=72, experts=2, top_k=1, fp8=True)
    config = MoeConfig.of(tiling.family, tiling, tiling)
    harness = MOE.harness(problem, DEVICE)
    inputs = harness.inputs()
    Expectation(harness.reference(*inputs), harness.tolerance).check(launch(MOE, problem, config, *inputs))


def test_the_sort_is_stable_across_chunks_and_their_blocks(monkeypatch):
    monkeypatch.setattr(routing, "MAX_CHUNKS", 2)
    problem = layer(tokens=150, experts=40, top_k=3)
    ids = torch.randint(-1, 42, (150, 3), device=DEVICE)
    steps, temporaries = routing.steps(problem, 16, GPU)
    filled = {name: torch.zeros(size, dtype=torch.int32, device=DEVICE) for name, (size, _) in temporaries.items()}
    binding.bind(CallSequence(("ids", *filled), {}, steps), DEVICE)(ids, *filled.values())
    valid = ((ids >= 0) & (ids < 40)).flatten()
    order = torch.where(valid, ids.flatten(), 40).argsort(stable=True)
    assert filled["positions"].tolist() == torch.where(valid, order.argsort(), -1).tolist()
    assert filled["sources"][: valid.sum()].tolist() == (order // 3)[: valid.sum()].tolist()


@pytest.mark.parametrize("op", [GROUPED_MM, MOE], ids=lambda op: op.name)
def test_the_sweep_s_baseline_computes_the_same_thing_on_skewed_and_uniform_routing(op):
    harness = op.harness(layer(tokens=12) if op is MOE else grouped("TN", 3), DEVICE)
    for inputs in harness.inputs(), harness.inputs():
        Expectation(harness.reference(*inputs), harness.tolerance).check(harness.baseline(*inputs))


@pytest.mark.parametrize(("name", "families"), [("a100", {"direct", "pointer"}), ("h100", set(MOE.families))])
def test_the_families_that_a_gpu_searches(name, families):
    layers = [layer(tokens, 2880, 2880, 32, 4, "bf16") for tokens in (1, 4096)]
    assert {config.family for problem in layers for config in MOE.space(problem, KNOWN_GPUS[name])} == families


def test_warp_groups_that_share_rows_do_not_split_a_tile_into_halves():
    experts, tiling = layer(1024, 2048, 512, 512, 10, "bf16"), GemmConfig("tma", 64, 256, 64, 4, 5)
    shared_rows = replace(tiling, warps=8)  # Triton would need 248 KiB of shared memory for either matmul.
    pairs = (tiling, tiling), (shared_rows, tiling), (tiling, shared_rows)
    assert [MOE.fits(experts, MoeConfig.of("tma", *pair), KNOWN_GPUS["h100"]) for pair in pairs] == [True, False, False]


def test_a_sweep_keeps_one_copy_of_large_experts():
    deepseek = layer(4096, 7168, 2048, 256, 8, "bf16")
    assert 21 < deepseek.footprint / 2**30 < 30
    assert 14 < deepseek.up.footprint / 2**30 < 21
