"""The pointwise ops: one for each function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from triton.runtime.interpreter import InterpretedFunction

from autotune_kernels.fingerprint import USERS, jitted_fingerprint
from autotune_kernels.gpu import Gpu
from autotune_kernels.interfaces import Harness, Op, PlotPoint, bucket_without
from autotune_kernels.launch import portable
from autotune_kernels.launch.call import KernelCall
from autotune_kernels.pointwise import functions
from autotune_kernels.pointwise.config import PointwiseConfig
from autotune_kernels.pointwise.flat import FLAT
from autotune_kernels.pointwise.problem import PointwiseProblem
from autotune_kernels.pointwise.tile import TILE
from autotune_kernels.source import source_of
from autotune_kernels.strides import unsupported_reason

if TYPE_CHECKING:
    import torch


class Pointwise(Op[PointwiseProblem, PointwiseConfig]):
    families = {family.name: family for family in (FLAT, TILE)}  # noqa: RUF012
    label = "pointwise ops"

    def __init__(self, function: Any, name: str, *, built_in: bool) -> None:
        self.function, self.name, self.built_in = function, name, built_in

    @functools.cached_property
    def fingerprints(self) -> Mapping[str, str]:
        if self.built_in:
            return functions.FINGERPRINTS[self.name]
        return {
            name: USERS + jitted_fingerprint(self.function, family.fingerprint)
            for name, family in self.families.items()
        }

    def problem(self, fields: Mapping[str, Any]) -> PointwiseProblem:
        problem = PointwiseProblem.of_fields(fields)
        if (count := len(problem.inputs)) != (wanted := len(self.function.arg_names)):
            raise ValueError(f"not a problem of {self.name}: inputs must have a length of {wanted}; got {count}")
        return problem

    def config(self, family: str, knobs: Mapping[str, Any]) -> PointwiseConfig:
        return PointwiseConfig.read(family, knobs)

    def harness(self, problem: PointwiseProblem, device: torch.device) -> Harness:
        from autotune_kernels.pointwise.harness import PointwiseHarness  # Imports torch.

        return PointwiseHarness(self, problem, device)

    def unsupported_reason(self, problem: PointwiseProblem, gpu: Gpu) -> str | None:
        dtypes = problem.common, *problem.results, *[operand.dtype for operand, _ in problem.tensors]
        return unsupported_reason(problem.elements, dtypes, gpu)

    def default_trials(self, problem: PointwiseProblem, gpu: Gpu) -> int:
        return 12

    def plot_point(self, problem: PointwiseProblem) -> PlotPoint:
        dense = all(strides in ((0,), (1,)) for _, strides in problem.tensors)
        access = "transposed" if problem.transposes else "dense" if dense else "broadcast or strided"
        series = f"{self.name} {bucket_without(problem.bucket, 'n')}"
        return PlotPoint(series, problem.size_range("n").high, problem.traffic, f"pointwise, {access}")

    def call(self, problem: PointwiseProblem, config: PointwiseConfig, gpu: Gpu) -> KernelCall:
        if isinstance(self.function, InterpretedFunction):
            self.function.rewrite()  # The interpreter needs the name `tl` in the function's module, and this adds it.
        if problem.conditions != self._conditions:
            problem = replace(problem, conditions=self._conditions)
        [call] = super().call(problem, config, gpu).kernel_calls
        call.constants = {**call.constants, "FUNCTION": self.function}
        return call

    @functools.cached_property
    def _conditions(self) -> frozenset[int]:
        """The indices of the parameters that the function uses as conditions, or in logical operations."""
        logical: list[ast.AST] = []
        for node in ast.walk(ast.parse(source_of(self.function))):
            match node:
                case ast.Call(ast.Attribute(attr="where") | ast.Name("where"), [condition, *_]):
                    logical.append(condition)
                case ast.UnaryOp(ast.Invert() | ast.Not()) | ast.BinOp(op=ast.BitAnd() | ast.BitOr() | ast.BitXor()):
                    logical += ast.iter_child_nodes(node)
        names = {node.id for node in logical if isinstance(node, ast.Name)}
        return frozenset(index for index, name in enumerate(self.function.arg_names) if name in names)

    def __reduce__(self) -> tuple[Callable[..., Pointwise], tuple[Any, ...]]:
        if self.built_in:
            return _built_in_op, (self.name,)
        return _load_user_op, (self._pickled, self.name, *self.fingerprints.items())

    @functools.cached_property
    def _pickled(self) -> bytes:
        return portable.dumps(self.function)


POINTWISE = {name: Pointwise(getattr(functions, name), name, built_in=True) for name in functions.FINGERPRINTS}


def _built_in_op(name: str) -> Pointwise:
    return POINTWISE[name]


@functools.cache
def _load_user_op(function: bytes, name: str, *fingerprints: tuple[str, str]) -> Pointwise:
    op = Pointwise(portable.loads(function), name, built_in=False)
    op.fingerprints = dict(fingerprints)
    return op
