"""The block-scaled kernels as they are compiled for a named GPU. None of these tests needs one."""

import contextlib
import re

import pytest

from autotune.base.process import Process
from autotune_kernels.block_scaled import swapped
from autotune_kernels.block_scaled.op import BLOCK_SCALED
from autotune_kernels.block_scaled.problem import BlockScaledProblem
from autotune_kernels.dtypes import FP8
from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gpu import KNOWN_GPUS
from support import compiling

A100, H100 = KNOWN_GPUS["a100"], KNOWN_GPUS["h100"]


@pytest.fixture(scope="module")
def compiled():
    with contextlib.closing(Process({"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""})) as process:

        def call(problem, config, gpu):
            assert BLOCK_SCALED.fits(problem, config, gpu)
            process.send(compiling.compiled, problem, config, gpu, BLOCK_SCALED)
            kernel = process.receive()
            assert "STACK:0" in kernel.sass
            return kernel

        yield call


@pytest.mark.parametrize(
    ("gpu", "dtype", "tile", "instruction"),
    [
        (H100, FP8, (16, 64, 128), "QGMMA.64x16x32.F32.E4M3"),
        (H100, "bf16", (8, 16, 512), "F2FP.BF16.F32.PACK_AB"),
        (A100, "bf16", (16, 64, 128), "HMMA.16816.F32.BF16"),
    ],
    ids=["fp8 by wgmma", "converted on sm90", "converted on sm80"],
)
def test_swapped_pipelines_every_load_and_converts_in_registers(compiled, gpu, dtype, tile, instruction):
    problem, config = BlockScaledProblem(8, 4096, 4096, dtype, "bf16"), GemmConfig("swapped", *tile, 4, 3, group_m=16)
    kernel = compiled(problem, config, gpu)
    assert instruction in kernel.sass
    assert "LDGSTS.E.BYPASS.128" in kernel.sass
    assert not re.search(r"\b(LDG|F2F|LDS\.U8)\b", kernel.sass)
    assert kernel.shared <= swapped.shared_bytes(problem.dtype, config)


def test_the_widest_hopper_tile_spills_nothing_and_waits_once_for_each_piece(compiled):
    config = GemmConfig("block_hopper", 128, 256, 128, 8, 4, pitch=16)
    kernel = compiled(BlockScaledProblem(4096, 4096, 4096, FP8, "bf16"), config, H100)
    assert kernel.sass.count("QGMMA.64x128x32") == 4 * kernel.sass.count("WARPGROUP.DEPBAR") == 16
    assert kernel.ptx.index("griddepcontrol.wait") < kernel.ptx.index("ld.global")
