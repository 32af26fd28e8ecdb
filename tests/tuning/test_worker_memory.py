"""A worker does not hoard the GPU's memory from one problem to the next."""

from unittest import mock

import pytest
import torch

from autotune.measure import graph_bench
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gpu import KNOWN_GPUS
from support import problem

H100 = KNOWN_GPUS["h100"]


@pytest.mark.parametrize(("share", "releases"), [(0.2, 0), (0.3, 2)])
def test_a_large_cache_is_given_back_before_each_new_problem(monkeypatch, share, releases):
    monkeypatch.setattr(graph_bench, "_bench", None)
    monkeypatch.setattr(graph_bench, "bench_type_of", lambda _: lambda op, loaded, *_: mock.Mock(op=op, problem=loaded))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: share * H100.memory_bytes)
    monkeypatch.setattr(torch.cuda, "empty_cache", empty_cache := mock.Mock())
    for rows in (16, 16, 32):
        assert graph_bench.load(GEMM, problem(rows), H100, 0)
    assert empty_cache.call_count == releases
