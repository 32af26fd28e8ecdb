"""The swapped kernel. It is mostly PTX, so without an sm90 GPU only its tiling is checked here."""

import inspect
import itertools
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import Epilogue
from autotune_kernels.gemm.swapped import tiling
from autotune_kernels.gemm.swapped.family import SWAPPED
from autotune_kernels.gemm.swapped.loop import heights_for
from autotune_kernels.gemm.swapped.resources import grid, strips
from autotune_kernels.gpu import KNOWN_GPUS
from autotune_kernels.launch.binding import bind
from autotune_kernels.sizes import cdiv
from support import DEVICE, GPU, assert_matmul, assert_near, assert_solves, problem, randn, run, swapped

H100 = KNOWN_GPUS["h100"]
needs_sm90 = pytest.mark.skipif(not GPU.has_wgmma, reason="needs sm90")
CONFIGS = {
    "few tokens": swapped(16, 64, 128, 4, 4, per_sm=2),
    "two blocks a group": swapped(192, 256, 64, 8, 3),
    "three groups": swapped(128, 192, 64, 12, 4),
    "turns": swapped(192, 128, 64, 8, 4, turns=2),
    "turns, sharing weights": swapped(192, 128, 64, 8, 4, turns=2, cluster_m=2),
    "sharing tokens": swapped(200, 128, 64, 8, 4, cluster_n=2),
    "three parts": swapped(64, 64, 64, 4, 4, split_k=3),
    "parts of two groups": swapped(200, 128, 64, 8, 4, split_k=2),
}
every_config = pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)


@every_config
@pytest.mark.parametrize(
    "gemm",
    [problem(1, 8, 200, layout="NT"), problem(61, 20001, 328, "bf16", "NT"), problem(2101, 2264, 600, "bf16", "NN")],
    ids=str,
)
def test_ragged_tiles_over_several_waves(gemm, config):
    assert_solves(gemm, config)


@pytest.mark.parametrize("config", [swapped(256, 128, 32, 8, 4), swapped(64, 256, 32, 8, 4, split_k=2)], ids=str)
@pytest.mark.parametrize("layout", ["NN", "NT"])
def test_tf32(config, layout):
    assert_solves(problem(700, 1004, 332, "fp32", layout, precision="tf32"), config)


@needs_sm90
@pytest.mark.parametrize("block_m", [64, 128, 192, 256])
def test_every_height_has_its_own_loop(block_m):
    for tokens in range(block_m - 63, block_m + 1, 3):
        assert_solves(problem(tokens, 64 * GPU.sms, 72, layout="NT"), swapped(block_m, 64, 64, 4, 3))


@every_config
def test_nan_beside_a_view_or_in_another_row_stays_out(config):
    a, b = (torch.full((48, 264), torch.nan, dtype=torch.float16, device=DEVICE)[:40, :200].normal_() for _ in "ab")
    a[3, 5] = torch.nan
    gemm = problem(40, 40, 200, layout="NT")
    strides = gemm.call_strides
    gemm = replace(gemm, actual=replace(strides, a=strides.a._replace(row=264), b=strides.b._replace(col=264)))
    result, others = run(gemm, config, a, b.T), torch.arange(40) != 3
    assert result[3].isnan().all()
    assert_matmul(result[others], a[others], b.T)


@needs_sm90
@every_config
def test_a_chain_of_launches_waits_for_its_inputs_and_repeats_its_bits(config):
    """Each launch accumulates into the matrix that the one before it multiplied, and overlaps with that one's end."""
    gemm = problem(300, 2048, 2048, layout="NT", epilogue=Epilogue(residual=True, in_place=True))
    launch, weight, start = bind(GEMM.call(gemm, config, GPU), DEVICE), randn(2048, 2048).T / 200, randn(2, 300, 2048)

    def chain(step, x, y):
        for _ in range(6):
            step(x, y)
            x, y = y, x
        return x

    state = start.clone()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(lambda x, y: launch(x, weight, y, y), *state.copy_(start))
    graph.replay()
    first = result.clone()
    assert_near(first, chain(lambda x, y: y.addmm_(x, weight.double()), *start.double()), torch.bfloat16)
    for _ in range(50):
        graph.replay()
        assert torch.equal(result, first)


@needs_sm90
@pytest.mark.parametrize("seed", range(8))
def test_random_members_of_the_space(seed):
    generator = random.Random(seed)
    gemm = problem(round(4000 ** generator.random()), *(8 * generator.randint(1, 800) for _ in "nk"), layout="NT")
    for config in generator.choices(SWAPPED.space(gemm, GPU), k=3):
        assert_solves(gemm, config)


def test_an_offset_past_32_bits():
    gemm, a, b = problem(2**16 + 8, 2**15, 32), randn(2**16 + 8, 32), randn(32, 2**15)
    assert_matmul(run(gemm, CONFIGS["turns"], a, b)[-100:], a[-100:], b)


@given(*[st.integers(1, 2**tiling.DIVISION_BITS.value - 1)] * 2)
def test_a_prepared_division_is_exact(dividend, divisor):
    for number in (dividend, dividend // divisor * divisor, max(0, dividend // divisor * divisor - 1)):
        product = number * tiling.divisor(divisor).reciprocal.value
        assert product < 2**63
        assert product >> 2 * tiling.DIVISION_BITS.value == number // divisor


@given(
    st.integers(1, 3000),
    st.lists(st.integers(1, 300).map(lambda vectors: 8 * vectors), min_size=1, max_size=3),
    st.sampled_from([config for config in CONFIGS.values() if config.split_k == 1]),
    st.sampled_from([1, 4, 8]),
)
def test_the_tiles_cover_each_output_once(tokens, widths, config, group):
    gemm = problem(tokens, widths[0], 64, layout="NT", epilogue=Epilogue(siblings=tuple(widths[1:])))
    call = SWAPPED.call(gemm, config := replace(config, group_m=group), H100)
    named = dict(zip(inspect.signature(call.kernel.fn).parameters, call.arguments, strict=True))
    given_tiling = tiling.Tiling(*map(as_numbers, named["tiling"]))
    constants = SimpleNamespace(BLOCK_N=config.block_n, CLUSTER_M=config.cluster_m, CLUSTER_N=config.cluster_n)
    in_python = {
        "gl": SimpleNamespace(minimum=min, cdiv=cdiv, static_range=range),
        "divide": lambda dividend, by: divmod(dividend, by.value),
        "pick": lambda values, index: values[index],
    }
    places = itertools.product(range(given_tiling.items), range(config.cluster_m * config.cluster_n))
    with mock.patch.multiple(tiling, **in_python):
        tiles = [tiling.locate.fn(given_tiling, item, rank, constants) for item, rank in places]
    covered = Counter(
        (tile.sibling, row, tile.n0) for tile in tiles if tile.n0 < tile.N for row in range(tile.m0, tile.m_end, 8)
    )
    assert covered == Counter(
        (sibling, row, n0)
        for sibling, width in enumerate(widths)
        for row, n0 in itertools.product(range(0, tokens, 8), range(0, width, config.block_n))
    )
    assert given_tiling.height <= config.block_m <= heights_for(strips(gemm, config))[-1]


def as_numbers(argument):
    if isinstance(argument, tiling.Divisor):
        return tiling.Divisor(*map(as_numbers, argument))
    return tuple(map(as_numbers, argument)) if type(argument) is tuple else argument.value


@pytest.mark.parametrize(("tokens", "rows", "height"), [(20, 1, 24), (200, 1, 200), (300, 2, 152)])
def test_the_tokens_are_spread_evenly_and_padded_only_to_8(tokens, rows, height):
    tiles = grid(problem(tokens, 128 * H100.sms, 4096, layout="NT"), swapped(256, 128, 64, 8, 4), H100)
    assert (tiles.rows, tiles.height) == (rows, height)


@pytest.mark.parametrize("name", ["a100", "l4", "b200"])
def test_other_gpus_have_no_wgmma(name):
    assert SWAPPED.space(problem(1024, 1024, 1024), KNOWN_GPUS[name]) == []
    assert not GEMM.fits(problem(1024, 1024, 1024), CONFIGS["turns"], KNOWN_GPUS[name])
