"""Our binaries come from the cache that a sweep fills, whatever the process has done before."""

import os
from types import SimpleNamespace

import pytest
import triton
import triton.language as tl
from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

from autotune.user_kernels.launcher import Launcher
from autotune_kernels.launch import binding
from autotune_kernels.launch.call import KernelCall

WIDTH = tl.constexpr(8)


class LookedUpError(Exception):
    pass


class Call:
    def compile(self):
        raise LookedUpError(triton.knobs.cache.dir)


@pytest.mark.parametrize("set_by", ["Inductor", "the user"])
def test_only_inductor_s_redirection_is_undone(monkeypatch, tmp_path, set_by):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    usual = triton.knobs.cache.dir
    monkeypatch.setenv(
        "TRITON_CACHE_DIR", named := triton_cache_dir(0) if set_by == "Inductor" else f"{tmp_path}/triton"
    )
    with pytest.raises(LookedUpError) as raised:
        binding._load_binary(Call(), key=None)
    assert raised.value.args == (usual if set_by == "Inductor" else named,)
    assert os.environ["TRITON_CACHE_DIR"] == named


def fresh_kernels():
    @triton.JITFunction
    def helper(x_ptr):
        tl.store(x_ptr, WIDTH)

    @triton.JITFunction
    def middle(x_ptr):
        helper(x_ptr)

    @triton.JITFunction
    def kernel(x_ptr):
        middle(x_ptr)

    kernel.run = lambda *_, **__: kernel.cache_key
    return SimpleNamespace(helper=helper, middle=middle, kernel=kernel)


@pytest.mark.parametrize(
    "key_of",
    [
        lambda kernel: KernelCall(kernel, 1, (), {}, 4, 1).compile(),
        lambda kernel: Launcher(kernel, triton.Config({})).compile((1,), (), {}),
    ],
    ids=["built-in", "a user's"],
)
def test_a_kernel_s_key_does_not_depend_on_what_was_hashed_before_it(key_of):
    keys = set()
    for first in ("kernel", "middle", "helper"):
        functions = fresh_kernels()
        hash(getattr(functions, first))
        keys.add(key_of(functions.kernel))
    assert len(keys) == 1
