"""What a launch caches must not depend on which problem came first."""

from dataclasses import replace
from unittest import mock

import pytest

from autotune_kernels.gemm.config import GemmConfig
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import Epilogue, GemmProblem
from autotune_kernels.gpu import KNOWN_GPUS
from autotune_kernels.launch.arguments import Reused
from support import SMALL, hopper, problem, swapped

H100 = KNOWN_GPUS["h100"]
EPILOGUES = [Epilogue(), Epilogue(bias=True), Epilogue(residual=True), Epilogue(siblings=(64, 72))]
EPILOGUES += [Epilogue(activation="silu", activation_grad=True)]
PROBLEMS = [
    replace(gemm, actual=replace(gemm.call_strides, aligned=aligned, weighted=weighted))
    for epilogue in EPILOGUES
    for layout in ("NN", "NT", "TN")
    for sizes in [(64, 64, 64), (1, 64, 64), (4096, 4104, 520), (99, 101, 64), (2**30, 2**30, 64)]
    for batch in ((1,) if epilogue.siblings or epilogue.activation_grad else (1, 3))
    for gemm in [problem(*sizes, layout=layout, batch=batch, epilogue=epilogue)]
    for aligned, weighted in [(True, False), (False, False), (True, True)]
]


@pytest.mark.parametrize(
    "config",
    [
        replace(SMALL, split_k=2),
        GemmConfig("tma", 64, 32, 32, 4, 3),
        hopper(128, 144, 64, 8, 4, split_k=2, pitch=128),
        swapped(128, 128, 64, 8, 4),
    ],
    ids=lambda config: config.family,
)
def test_a_launch_is_the_same_with_and_without_the_cache(config, monkeypatch):
    def launches():
        return [GEMM.fits(gemm, config, H100) and GEMM.call(gemm, config, H100) for gemm in PROBLEMS]

    monkeypatch.setattr(Reused, "__eq__", lambda first, second: vars(first) == vars(second))
    cached = launches()
    assert any(cached)
    assert not all(cached)
    with mock.patch.object(GemmProblem, "form", property(lambda _: object())):
        assert launches() == cached
