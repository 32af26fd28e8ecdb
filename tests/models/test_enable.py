"""Which calls `autotune.enable()` routes, and how they are counted."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import autotune
from autotune import dispatch
from autotune.runtime import router
from autotune.runtime.aten.operators import to_task
from autotune_kernels.gemm.problem import Epilogue
from support import DEVICE, assert_near, ones, problem, randn, runs, winner
from support.enabling import broadcast_mul_winner, configure_with, overridden_operators
from support.enabling import original_tables as original_tables


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (functional.linear, [(2, 8, 16), (24, 16), (24,)]),
        (lambda x, w: functional.linear(x[:, :3], w), [(2, 8, 16), (24, 16)]),
        (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=0.5), [(8, 24), (8, 16), (16, 24)]),
        (functional.linear, [(8, 16), (24, 16), (8, 24)]),
        (torch.mm, [(8, 16), (16, 24)]),
        (torch.bmm, [(2, 8, 16), (2, 16, 24)]),
        (torch.matmul, [(3, 1, 8, 16), (2, 16, 24)]),
        (lambda a, b: torch.einsum("bmk,bnk->bmn", a, b), [(2, 8, 16), (2, 24, 16)]),
    ],
)
def test_matmuls_are_routed_forward_and_backward_and_in_every_mode(call, shapes):
    dispatch.configure(use="kernels")
    inputs = [randn(*shape, dtype=torch.float32, requires_grad=True) for shape in shapes]
    expected = call(*inputs)
    grad = torch.randn_like(expected)
    expected_grads = torch.autograd.grad(expected, inputs, grad)
    with autotune.enable():
        for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            with mode(), runs(predicted=1):
                result = call(*inputs)
        before = dispatch.stats()["predicted"]
        grads = torch.autograd.grad(result, inputs, grad)
        assert dispatch.stats()["predicted"] >= before + 2
        with torch.autocast(DEVICE.type, torch.float16), runs(predicted=1):
            assert call(*inputs).dtype == torch.float16
    assert result.grad_fn.name() == expected.grad_fn.name()
    for actual, wanted in zip((result, *grads), (expected, *expected_grads), strict=True):
        assert_near(actual, wanted)


@pytest.mark.parametrize("use", ["kernels", "fastest"])
def test_pointwise_calls_give_the_same_results_on_either_kernel(db, use):
    def program(x, y):
        z = torch.where(x > 0, 2 * x, y / 3).clamp(-1, 1) - torch.sub(1, y, alpha=2)
        z += functional.gelu(x, approximate="tanh") * functional.silu(y)
        z.mul_(0.5).clamp_(max=y).relu_()
        return z, torch.autograd.grad(z.sum(), (x, y)), 7 / x.int().add(9), torch.add(2, 3), x.to(torch.complex64) * 2j

    x, y = (randn(*shape, dtype=torch.float32, requires_grad=True) for shape in ((4, 8), (8,)))
    expected = program(x, y)
    configure_with(db, broadcast_mul_winner())
    dispatch.configure(use=use)
    with autotune.enable():
        before = dispatch.stats()
        result = program(x, y)
        assert (
            dispatch.stats()["predicted" if use == "kernels" else "torch"]
            > before["predicted" if use == "kernels" else "torch"] + 3
        )
    torch.testing.assert_close(result, expected)


def test_reductions_over_one_dimension_are_routed():
    def routed(x):
        return x.mean(-1, keepdim=True), x.sum(0), x.amax(1, True), x.amin(-2), x.gt(0).sum(2, keepdim=True)

    def others(x):
        return x.mean((0, 1)), x.half().mean(0), x.sum(), x.sum(1, dtype=torch.float64), x.amax(), x[:0].mean(0)

    dispatch.configure(use="kernels")
    x = randn(3, 4, 8, dtype=torch.float32, requires_grad=True)
    with autotune.enable():
        with runs(predicted=5):
            results = routed(x)
        results += others(x)
    expected = routed(x) + others(x)
    torch.testing.assert_close(results, expected, check_stride=True, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(outputs[:4], x, outputs[:4]) for outputs in (results, expected)))


def test_out_forms_are_routed_and_versions_count_once():
    dispatch.configure(invariant=True)
    a, c = randn(8, 8), randn(8, 8)
    expected = c.double() + 2 * a.double() @ a.double()
    with autotune.enable(), runs(predicted=3):
        torch.addmm(c, a, a, out=c).add_(torch.mm(a, a, out=ones(0)))
    assert_near(c, expected)
    assert c._version == 2


def test_a_call_that_falls_back_keeps_its_precision():
    dispatch.configure(precision="tf32")
    a = randn(8, 8, dtype=torch.float32)
    with autotune.enable(), runs(torch=2):
        results = dispatch.matmul(a, a, precision="ieee"), dispatch.linear(a, a.T, precision="ieee")
    for result in results:
        assert_near(result, a.double() @ a.double())


def test_a_routed_call_runs_our_kernel_on_a_tie(db):
    configure_with(db, winner(), winner(problem(32), torch_us=10.0, host_us=50.0), winner(problem(16), torch_us=9.0))
    x = randn(64, 64)
    with autotune.enable(), runs(tuned=1, torch=1):
        x[:32] @ x, x[:16] @ x


def test_other_threads_modes_errors_and_strange_tensors():
    dispatch.configure(use="kernels")
    x = randn(8, 8, dtype=torch.float32)
    expected = x @ x.T
    with autotune.enable():
        with ThreadPoolExecutor(1) as pool, runs(predicted=1):
            pool.submit(torch.mm, x, x).result()
        with FlopCounterMode(display=False) as counter:
            functional.linear(x, x)
        assert counter.get_total_flops() == 1024
        results = [
            torch.vmap(functional.linear, (0, None))(x, x),
            torch.func.jvp(lambda primal: functional.linear(primal, x), (x,), (x,))[1],
            x.to_sparse() @ x.T,
            functional.linear(x.double(), x.double()),
        ]
        for call in (lambda: torch.mm(x[None], x), lambda: torch.bmm(x[None], x.expand(2, 8, 8)), lambda: x @ x.half()):
            with pytest.raises(RuntimeError):
                call()
    for result in results:
        assert_near(result.float(), expected)


@pytest.mark.parametrize("setting", [{"use": "kernels"}, {"invariant": True}], ids=str)
def test_torch_compile_still_works(setting):
    class Model(torch.nn.Linear):
        def forward(self, x):
            y = super().forward(x) * 2
            torch._dynamo.graph_break()
            return torch.compiler.disable(functional.linear, recursive=False)(y, self.weight) + 1

    torch.compiler.reset()
    dispatch.configure(**setting)
    model = Model(16, 16, device=DEVICE)
    inputs = [randn(rows, 16, dtype=torch.float32) for rows in (8, 17)]
    expected = [model(x) for x in inputs]
    with autotune.enable():
        results = list(map(torch.compile(model, dynamic=True, backend="aot_eager"), inputs))
        results[0].sum().backward()
    torch.testing.assert_close(results, expected)


def test_a_call_that_falls_back_is_counted_once_and_explain_agrees(db):
    configure_with(db, winner(problem(8, layout="NT")), winner(torch_us=10.0), broadcast_mul_winner())
    x = randn(64, 64)
    calls = [
        lambda: functional.linear(x, x),
        lambda: dispatch.linear(x, x),
        lambda: dispatch.linear(x, x, activation="relu"),
        lambda: dispatch.matmul(x, x),  # A tie, which `x @ x` would run on our kernel.
        lambda: dispatch.matmul(x.double(), x.double()),
        lambda: dispatch.mul(x, x),
    ]
    with autotune.enable():
        assert dispatch.explain(dispatch.matmul, x, x).source == "torch"
        for call in calls * 2:
            with runs(torch=1):
                call()


def test_a_call_that_is_split_is_counted_once():
    dispatch.configure(use="kernels")
    x = randn(8, 8, requires_grad=True)
    with autotune.enable(), runs(predicted=1):
        dispatch.linear(x, x, activation="relu")


def test_an_operator_whose_output_is_its_input_still_runs():
    dispatch.configure(use="kernels")
    x = randn(8, 8)
    expected = x.double() + x.double() @ x.double()
    with autotune.enable(), runs(predicted=1):
        x.addmm_(x, x)
    assert_near(x, expected)


def test_accumulating_and_batched_addends_are_routed(db, original_tables):
    accumulate, batched = Epilogue(residual=True, in_place=True), Epilogue(residual=True)
    configure_with(db, winner(problem(epilogue=accumulate)), winner(problem(batch=2, epilogue=batched)))
    x, batch, total = randn(64, 64), randn(2, 64, 64), ones(64, 64)
    with autotune.enable(), runs(tuned=2):
        assert overridden_operators(original_tables) == {"addmm_", "baddbmm"}
        total.addmm_(x, x, alpha=2)
        result = torch.baddbmm(batch, batch, batch, beta=0.5)
    assert_near(total, 1 + 2 * x.double() @ x.double())
    assert_near(result, 0.5 * batch.double() + batch.double() @ batch.double())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_export_sees_the_same_operators_with_and_without_enable(mode):
    def operators():
        with mode():
            exported = torch.export.export(layer, (x,))
            return [
                [node.target for node in program.graph.nodes] for program in (exported, exported.run_decompositions())
            ]

    dispatch.configure(use="kernels")
    layer, x = torch.nn.Linear(8, 8, device=DEVICE), randn(4, 8, dtype=torch.float32)
    expected = operators()
    with autotune.enable():
        assert operators() == expected
    assert torch.ops.aten.addmm.default in expected[1]


def test_a_plain_subclass_of_parameter_is_routed(db):
    class Weight(torch.nn.Parameter):
        pass

    class LoggedWeight(torch.nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs or {})

    configure_with(db, winner(problem(layout="NT")))
    x, seen = randn(64, 64), []
    weight, logged = Weight(x, requires_grad=False), LoggedWeight(x, requires_grad=False)
    with autotune.enable(), runs(tuned=4):
        results = [functional.linear(x, weight), functional.linear(x, logged), dispatch.linear(x, weight)]
        results.append(dispatch.matmul(Weight(x, requires_grad=False), x.T))
    with runs(torch=1):
        results.append(dispatch.linear(x, logged))
    assert seen.count(functional.linear) == 2
    for result in results:
        assert_near(result, x.double() @ x.double().T)


def test_misses_are_saved_as_a_workload(db, tmp_path, monkeypatch):
    monkeypatch.setattr("autotune.runtime.router.misses", {})
    configure_with(db, winner())
    x = randn(64, 64)
    with autotune.enable():
        x @ x, x[:15] @ x, x[:16] @ x
    dispatch.silu(x), dispatch.silu(randn(5000))
    dispatch.save_misses(tmp_path / "misses.json")
    calls = json.loads((tmp_path / "misses.json").read_text())["calls"]
    assert [(call["op"], call.get("m") or call["shape"], call["count"]) for call in calls] == [
        ("gemm", 15, 2),
        ("silu", [4096], 1),
        ("silu", [5000], 1),
    ]


def test_a_call_with_a_scalar_result_is_recorded_in_the_bucket_that_it_misses():
    x = randn(64, dtype=torch.float32)
    dispatch.configure(use="kernels")
    router.misses.clear()
    with autotune.enable():
        total = x.sum(0)
        total * 0.5
    calls = ("sum.dim_IntList", (x, [0])), ("mul.Tensor", (total, 0.5))
    tasks = [to_task(name, args, {}, router.current_router().numerics()) for name, args in calls]
    assert [task.problem.bucket for task in tasks] == [task.problem.bucket for task in router.misses.values()]
