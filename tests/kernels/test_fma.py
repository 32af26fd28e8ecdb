"""The Gluon kernel for IEEE fp32. Its work is all in its layouts, which the interpreter does not have."""

import pytest

from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.problem import LAYOUTS, Epilogue
from support import assert_solves, needs_gpu, problem

SMALL = GemmConfig("fma", 32, 64, 32, 4, 3)


@needs_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("config", [SMALL, GemmConfig("fma", 128, 256, 16, 8, 3)], ids=["small", "large"])
def test_ragged_tiles_in_every_layout(config, layout):
    assert_solves(problem(1004, 1100, 204, "fp32", layout, batch=2), config)


@needs_gpu
def test_an_odd_number_of_rows_and_columns_with_an_epilogue():
    epilogue = Epilogue(bias=True, activation="gelu", residual=True)
    assert_solves(problem(33, 67, 4, "fp32", "NT", epilogue=epilogue), SMALL)


@needs_gpu
def test_the_gradient_of_an_activation():
    assert_solves(problem(132, 200, 68, "fp32", epilogue=Epilogue(activation="gelu", activation_grad=True)), SMALL)
