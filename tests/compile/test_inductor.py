"""The pass within the real Inductor: how it is switched on, its caches, and whole models."""

import re
import sys
from collections import Counter

import pytest
import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import run_and_get_code
from torch.nn import functional

import autotune
from autotune import dispatch
from autotune.runtime import router
from autotune_kernels.gemm.problem import Epilogue
from support import (
    GPU,
    ROOT,
    assert_near,
    compiled_models,
    needs_gpu,
    problem,
    python,
    randn,
    runs,
    store_winners,
    winner,
)
from support.graphs import Traced

GELU = problem(16, 48, 32, layout="NT", epilogue=Epilogue(bias=True, activation="gelu", compiled=True))
DOWN = problem(16, 32, 48, layout="NT")


def mlp(x, up, bias, down):
    return functional.linear(functional.gelu(functional.linear(x, up, bias)), down)


@pytest.fixture
def inputs():
    return [randn(*shape) / 4 for shape in ((2, 8, 32), (48, 32), (48,), (32, 48))]


class Mlp(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        self.up, self.bias, self.down = (torch.nn.Parameter(weight.float()) for weight in weights)

    def forward(self, x):
        return mlp(x, self.up, self.bias, self.down)


class CountingPass(CustomGraphPass):
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph):
        self.graphs += 1
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.permute.default):
            with graph.inserting_before(node):  # Like most passes, it leaves the new nodes' shapes to Inductor.
                node.replace_all_uses_with(graph.call_function(node.target, node.args))
            graph.erase_node(node)

    def uuid(self):
        return str(id(self))


def check(function, inputs, **expected_runs):
    with runs(**expected_runs):
        result = function(*inputs)
    assert_near(result, mlp(*(x.double() for x in inputs)), torch.bfloat16)
    torch.compiler.reset()


def test_a_padded_operand_is_written_in_place_by_the_kernel_that_computes_it():
    def gradients(logits, x, weight):
        grad = logits.float().sin().half().view(16, 45)
        return functional.pad(grad, [0, 3, 0, 0]) @ weight, functional.pad(grad.T, [0, 0, 0, 3]) @ x

    inputs = randn(2, 8, 45), randn(16, 32), randn(48, 32)
    dispatch.configure(use="kernels")
    with runs(predicted=2):
        results, [code] = run_and_get_code(torch.compile(gradients, backend="autotune"), *inputs)
    for result, expected in zip(results, gradients(*inputs), strict=True):
        assert_near(result, expected)
    assert re.findall(r"= empty_strided_\w+\((\(.*?\))", code) == ["(2, 8, 48)", "(16, 32)", "(48, 32)"]
    assert code.count("# alias") == 2  # The values and the zeros are each stored into a view of the padded tensor.


def test_a_sweep_after_a_first_compile_takes_effect_despite_the_cache(db, inputs):
    store_winners(db, winner(problem(8)))
    dispatch.configure(db=db)
    autotune.enable()
    for _ in range(2):  # The second time, the graph comes from the cache.
        router.misses.clear()
        check(torch.compile(mlp), inputs)
        assert [task.problem for task in router.misses.values()] == [GELU, DOWN]
    store_winners(db, winner(GELU), winner(DOWN))
    hits = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]
    for _ in range(2):
        check(torch.compile(mlp), inputs, tuned=2)
    assert torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"] > hits
    autotune.disable()
    check(torch.compile(mlp), inputs)


@pytest.mark.parametrize("backend", ["inductor", "autotune"])
def test_a_user_s_passes_keep_running(db, inputs, backend):
    store_winners(db, winner(GELU), winner(DOWN))
    dispatch.configure(db=db)
    before, after = CountingPass(), CountingPass()
    if backend == "inductor":
        autotune.enable()
    with torch._inductor.config.patch(post_grad_custom_pre_pass=before):
        check(torch.compile(mlp, backend=backend, options={"post_grad_custom_post_pass": after}), inputs, tuned=2)
    assert (before.graphs, after.graphs) == (1, 1)


def test_the_backend_changes_nothing_else(db, inputs):
    store_winners(db, winner(GELU), winner(DOWN))
    dispatch.configure(db=db)
    check(torch.compile(mlp, backend="autotune", mode="max-autotune-no-cudagraphs"), inputs, tuned=2)
    check(torch.compile(mlp), inputs)
    assert not router.overridden


def test_a_dynamic_size_with_no_winner_runs_what_inductor_would(db, inputs):
    store_winners(db, winner(GELU), winner(DOWN))
    dispatch.configure(db=db)
    weights = [torch.nn.Parameter(x, requires_grad=False) for x in inputs[1:]]
    compiled = torch.compile(lambda x: mlp(x, *weights), backend="autotune", dynamic=True, fullgraph=True)
    for shape, source in ((3, 7, 32), "torch"), ((2, 8, 32), "tuned"):
        x = randn(*shape)
        with runs(**{source: 2}):
            assert_near(compiled(x), mlp(x.double(), *(weight.double() for weight in weights)), torch.bfloat16)


def test_distributed_data_parallel(db, inputs, tmp_path):
    dispatch.configure(use="kernels")
    layers = Mlp(inputs[1:])
    x = inputs[0].float()
    expected = torch.autograd.grad(layers(x).square().sum(), [*layers.parameters()])
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(layers), backend="autotune")
        with runs(predicted=5):
            model(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    for parameter, grad in zip(layers.parameters(), expected, strict=True):
        assert_near(parameter.grad, grad)


@needs_gpu
def test_reduce_overhead_mode(db, inputs):
    dispatch.configure(use="kernels")
    compiled = torch.compile(mlp, backend="autotune", mode="reduce-overhead")
    for _ in range(4):
        inputs[0] = torch.randn_like(inputs[0])
        assert_near(compiled(*inputs), mlp(*(x.double() for x in inputs)), torch.bfloat16)
    with runs():  # By now the calls are replays of a CUDA graph.
        compiled(*inputs)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


LAUNCHES = {
    "llama": [["gated silu", "mm", "mm", "mm", "siblings"]],
    "bert": [["bias gelu", "bias siblings", "mm", "mm"]],
    "gpt2": [["bias gelu_tanh keep_sums", *["mm"] * 4], ["activation_grad gelu_tanh", *["mm"] * 9]],
}
"""`mm` stands for `addmm` too, since some versions of Inductor move a bias into the next pointwise kernel."""


def test_models_are_recorded_swept_and_compiled(db, tmp_path):
    workload, command = tmp_path / "work.json", ("-m", "autotune")
    script = f"import sys; sys.path.append('{ROOT}/tests'); from support.compiled_models import main; main()"
    recorded = python(*command, "record", "-o", workload, "--", sys.executable, "-c", script)
    assert recorded.returncode == 0, recorded.stderr
    swept = python(*command, "sweep", workload, "--trials", 1, "--db", db, TRITON_INTERPRET="0")  # As users run it.
    assert swept.returncode == 0, swept.stderr

    dispatch.configure(db=db, use="fastest" if GPU.interpreted else "kernels")  # On a GPU, PyTorch may be faster.
    for name, expected_launches in LAUNCHES.items():
        model, step = compiled_models.build(name)
        expected, traced = step(model), Traced(model)
        results = step(traced)
        with runs(tuned=sum(map(len, traced.launches))):
            step(traced)
        for launches, wanted in zip(traced.launches, expected_launches, strict=True):
            found = Counter(launch.replace("addmm", "mm") for launch in launches)
            # On a GPU, attention and the rotary angles can add plain matmuls.
            assert found == Counter(wanted) if GPU.interpreted else found >= Counter(wanted)
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-3)
    assert not router.misses
