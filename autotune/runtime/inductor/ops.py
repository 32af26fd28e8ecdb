"""The operators that rewritten nodes call. Each call finds its own plan, so one graph serves every token count."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from autotune.runtime import recording
from autotune.runtime.grouped.grouped_mm import grouped_result
from autotune.runtime.inductor.forms import Form
from autotune.runtime.modes import torch_precision
from autotune.runtime.operation import Call, Lowered
from autotune.runtime.policy import TORCH
from autotune.runtime.router import bypass, calls, current_router, overridden, plans, run_untuned
from autotune.runtime.running import execute, first_plan
from autotune_kernels.tensors import NoKernelError

Runner = Callable[[tuple[Tensor, ...], Tensor | None], Any]


def run_form(*inputs: Tensor, form: str, out: Tensor | None = None) -> Any:
    """Inductor's code calls this in place of cuBLAS, so it may cost the host no more than that.

    The form names the dtype and the device, and autograd, autocast and modes do not apply to a compiled graph.
    """
    key = [form, torch_precision()]
    for x in inputs:
        key += x.shape, x.stride(), x.data_ptr() & 15  # type: ignore[arg-type]
    return (plans.get(frozen := tuple(key)) or _first_runner(frozen, Form.parse(form), inputs))(inputs, out)


def _first_runner(key: tuple[Any, ...], form: Form, inputs: tuple[Tensor, ...]) -> Runner:
    router, call = current_router(), form.call_of(*inputs)
    if recording.is_recording():
        router.remember(key, runner := _recording_runner(form, call))
        return runner
    plan_key = call.operation.key(call)
    with _disable_current_modes():  # PyTorch watches a graph's first run, but no mode sees Inductor's own kernels.
        plan = plans.get(plan_key) or first_plan(plan_key, None, call)
    compute, source, numbers = plan.compute, plan.choice.source, call.values[len(inputs) :]

    def run_kernel(inputs: tuple[Tensor, ...], out: Tensor | None) -> Any:
        calls[source] += 1
        return compute(inputs + numbers) if out is None else compute(inputs + numbers, out)  # type: ignore[misc]

    def run_in_torch(inputs: tuple[Tensor, ...], out: Tensor | None) -> Any:
        calls[TORCH] += 1
        return bypass.run(form.run_in_torch, inputs, out) if overridden else form.run_in_torch(inputs, out)

    def run_plan(inputs: tuple[Tensor, ...], out: Tensor | None) -> Any:
        result = execute(plan, form.call_of(*inputs))
        if result is NotImplemented:
            return bypass.run(form.run_in_torch, inputs, out)
        return result if out is None else out.copy_(result)

    falls_back = compute is None and not (plan.splitter or plan.eager_substitute)
    runner = run_kernel if plan.direct else run_in_torch if falls_back else run_plan
    if plans.get(plan_key) is plan:  # Otherwise the plan is provisional.
        router.remember(key, runner)
    return runner


def _recording_runner(form: Form, call: Call) -> Runner:
    """Log the problem, and run PyTorch's kernels so that recording compiles none of ours."""

    def run(inputs: tuple[Tensor, ...], out: Tensor | None) -> Any:
        return run_untuned(form.run_in_torch, inputs, out)

    try:
        lowered = call.operation.to_problem(call, current_router().numerics())
    except NoKernelError:
        return run
    assert isinstance(lowered, Lowered)
    return recording.count_launches(run, call.operation.op, lowered.problem) if lowered.problem else run


def _run_fused(inputs: Sequence[Tensor], form: str) -> list[Tensor]:
    result = run_form(*inputs, form=form)
    return [result] if isinstance(result, Tensor) else list(result)


def _fused_results(inputs: Sequence[Tensor], form: str) -> list[Tensor]:
    (a, b, *others), parsed = inputs, Form.parse(form)
    if parsed.operator == "_grouped_mm":
        return [grouped_result(a, b, *others)]
    epilogue = parsed.epilogue
    widths = b.shape[1], *epilogue.siblings, *[b.shape[1]] * epilogue.keep_sums
    return [a.new_empty((a.shape[0], width)) for width in widths]


def _plain_result(inputs: Sequence[Tensor], form: str) -> Tensor:
    (a, b, *_), dtype = inputs, Form.parse(form).options.get("out_dtype")
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=dtype and getattr(torch, dtype))


# `torch.library.custom_op` would add 12 us to each call, for checks and an autograd layer that these do not need.
_library = torch.library.Library("autotune", "FRAGMENT")
_library.define("compiled_mm(Tensor[] inputs, str form) -> Tensor", tags=[torch.Tag.needs_exact_strides])
_library.define("compiled_fused_mm(Tensor[] inputs, str form) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
_library.impl("compiled_mm", lambda inputs, form: run_form(*inputs, form=form), "CompositeExplicitAutograd")
_library.impl("compiled_fused_mm", _run_fused, "CompositeExplicitAutograd")
torch.library.register_fake("autotune::compiled_mm", _plain_result, lib=_library)
torch.library.register_fake("autotune::compiled_fused_mm", _fused_results, lib=_library)

PLAIN_MM, FUSED_MM = torch.ops.autotune.compiled_mm.default, torch.ops.autotune.compiled_fused_mm.default
