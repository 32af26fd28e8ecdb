"""A model's layers, however they were found, and the problems that each of them runs."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from autotune.base.errors import UsageError
from autotune.base.task import Task
from autotune.workloads import values
from autotune.workloads.values import Dtype
from autotune_kernels.block_scaled.op import BLOCK_SCALED
from autotune_kernels.block_scaled.problem import BlockScaledProblem
from autotune_kernels.dtypes import FP8
from autotune_kernels.gemm.op import GEMM
from autotune_kernels.gemm.problem import Epilogue, GemmProblem
from autotune_kernels.grouped.op import GROUPED_MM
from autotune_kernels.grouped.problem import GroupedProblem
from autotune_kernels.int4.op import INT4
from autotune_kernels.int4.problem import K_MULTIPLE, Int4Problem
from autotune_kernels.moe.op import MOE
from autotune_kernels.moe.problem import MoeProblem
from autotune_kernels.sizes import cdiv

HALF_TYPES = "bf16", "fp16"
"""Experts and int4 layers take only these."""

Split = Literal["outputs", "gathered", "inputs"]
"""What tensor-parallel ranks divide among them. Outputs that are gathered afterwards need not divide evenly."""


class Run(NamedTuple):
    """How a model is run. The token counts are spelled as in `--tokens`."""

    dtype: Dtype
    layout: str | None
    """This replaces the layout of the layers in the model's blocks."""
    serving: str
    training: str | None

    def tokens(self, *, training: bool, rows_per_token: int = 1) -> list[int]:
        """Return the token counts of serving or of training. A range gives one for each bucket that its rows span."""
        if (counts := self.training if training else self.serving) is None:
            return []
        rows = re.sub(r"\d+", lambda count: str(int(count[0]) * rows_per_token), counts)
        return sorted({count // rows_per_token for count in values.token_counts(rows)})

    def all_tokens(self, rows_per_token: int = 1) -> list[int]:
        serving, training = (self.tokens(training=each, rows_per_token=rows_per_token) for each in (False, True))
        return sorted({*serving, *training})


@dataclass(frozen=True)
class Int4:
    group: int | None
    """How many of a row's values share a scale. It is None if all of them do."""
    zeros: bool = False
    act_order: bool = False

    def task(self, layer: "Linear", tokens: int, dtype: str, gate: str | None = None) -> Task | None:
        """Return the layer's forward call, or None if no kernel takes it. `gate` is a `gated_linear`'s activation."""
        if dtype not in HALF_TYPES or layer.inputs % K_MULTIPLE:
            return None
        sizes, epilogue = (tokens, layer.outputs, layer.inputs), (layer.bias, gate, gate is not None)
        return Task(INT4, Int4Problem(*sizes, dtype, self.group, self.zeros, self.act_order, *epilogue), layer.calls)


@dataclass(frozen=True)
class BlockFp8:
    """The weight is fp8, with a scale for each block of 128 x 128."""

    def task(self, layer: "Linear", tokens: int, dtype: str) -> Task | None:
        if dtype not in (*HALF_TYPES, FP8):
            return None
        out_dtype = "bf16" if dtype == FP8 else dtype
        problem = BlockScaledProblem(tokens, layer.outputs, layer.inputs, dtype, out_dtype, layer.bias)
        return Task(BLOCK_SCALED, problem, layer.calls)


WeightFormat = Int4 | BlockFp8


@dataclass(frozen=True)
class Linear:
    outputs: int
    inputs: int
    calls: int = 1
    """The number of calls in one forward pass."""
    bias: bool = False
    layout: str = "NT"
    """GPT-2 stores its weights transposed, which is NN."""
    split: Split | None = None
    head_dim: int = 1
    """The size of the pieces that are never split between ranks."""
    in_block: bool = True
    """Whether it is in one of the model's repeated blocks, as a head or a projector is not."""
    batch: int = 1
    """The number of weights in one `bmm`, as Llama 4 runs its experts."""
    fp32: bool = False
    """Whether it multiplies in fp32 whatever the model's dtype, as some routers do."""
    quantized: WeightFormat | None = None

    def repeated(self, times: int) -> Self:
        return replace(self, calls=self.calls * times)

    def on_rank(self, tp: int) -> Self:
        """Return the share of the first of `tp` ranks. Ranks that outnumber the key-value heads hold copies."""
        if tp == 1 or self.split is None:
            return self
        if self.split == "gathered":
            return replace(self, outputs=cdiv(self.outputs, tp))
        size = self.inputs if self.split == "inputs" else self.outputs
        if self.split == "outputs" and self.head_dim > 1 and tp * self.head_dim % size == 0:
            return replace(self, outputs=self.head_dim)
        share = _divide(size, tp, self.head_dim)
        if self.split == "outputs":
            return replace(self, outputs=share)
        return replace(self, inputs=share, bias=False)  # Ranks add up their partial results first, and then the bias.

    def tasks(self, run: Run) -> Iterator[Task]:
        if max(self.outputs, self.inputs) > values.MAX_SIZE:
            raise UsageError(f"a layer of {self.outputs} x {self.inputs} has a size of more than {values.MAX_SIZE}")
        dtype, layout = Dtype("fp32", run.dtype.precision) if self.fp32 else run.dtype, self.layout_in(run)

        def matmul(m: int, n: int, k: int, layout: str, bias: bool = False) -> Task:
            problem = dtype.problem(m, n, k, layout, batch=self.batch)
            return Task(GEMM, replace(problem, epilogue=replace(problem.epilogue, bias=bias)), self.calls)

        for tokens in run.all_tokens():
            task = self.quantized and self.quantized.task(self, tokens, dtype.name)
            yield task or matmul(tokens, self.outputs, self.inputs, layout, self.bias)
        # The input's gradient uses the weight transposed, and the weight's gradient is laid out as the weight is.
        rows, cols = (self.outputs, self.inputs) if layout == "NT" else (self.inputs, self.outputs)
        for tokens in run.tokens(training=True):
            yield matmul(tokens, self.inputs, self.outputs, _transposed(layout))
            if not self.quantized:
                yield matmul(rows, cols, tokens, "TN")

    def layout_in(self, run: Run) -> str:
        if self.quantized:
            return "NT"
        return run.layout if run.layout and self.in_block else self.layout


@dataclass(frozen=True)
class Projections:
    """Layers that multiply the same input: q, k and v, or an MLP's up projection after its gate, if it has one."""

    parts: tuple[Linear, ...]
    packed: bool = False
    """Whether the model's code stores them as one weight."""
    activation: str | None = None
    """The MLP's activation, if an epilogue computes it."""

    @property
    def quantized(self) -> WeightFormat | None:
        return self.parts[0].quantized

    @property
    def joined(self) -> Linear:
        return replace(self.parts[0], outputs=sum(part.outputs for part in self.parts))

    def repeated(self, times: int) -> Self:
        return replace(self, parts=tuple(part.repeated(times) for part in self.parts))

    def on_rank(self, tp: int) -> Self:
        return replace(self, parts=tuple(part.on_rank(tp) for part in self.parts))

    def tasks(self, run: Run) -> Iterator[Task]:
        """Yield the layers both joined and separate, and what replaces them under `torch.compile`."""
        for linear in [self.joined] * (len(self.parts) > 1) + [*self.parts]:
            yield from linear.tasks(run)
        if isinstance(self.quantized, Int4):
            yield from self._gated_int4(self.quantized, run)
        yield from self.compiled_tasks(run)

    def _gated_int4(self, int4: Int4, run: Run) -> Iterator[Task]:
        """The compile pass fuses no quantised layers, but `dispatch.gated_linear` does."""
        gate = self.parts[0]
        if self.activation and len(self.parts) == 2 and not (gate.bias or int4.act_order):
            for tokens in run.tokens(training=False):
                if task := int4.task(gate, tokens, run.dtype.name, self.activation):
                    yield task

    def compiled_tasks(self, run: Run) -> list[Task]:
        """Return the fused matmuls that replace the layers under `torch.compile`."""
        if run.dtype.name == FP8 or self.quantized:
            return []
        problems = dict.fromkeys(
            self._problem(outputs, epilogue, tokens, run)
            for training in (False, True)
            for outputs, epilogue in self._fusions(training)
            for tokens in run.tokens(training=training)
        )
        return [Task(GEMM, problem, self.parts[0].calls) for problem in problems if _has_kernel(problem)]

    def _fusions(self, training: bool) -> Iterator[tuple[int, Epilogue]]:
        first, activation = self.parts[0], self.activation
        if activation and len(self.parts) == 1:
            yield first.outputs, Epilogue(first.bias, activation, keep_sums=training)
            if training:
                yield first.outputs, Epilogue(activation=activation, activation_grad=True)
        elif activation and not (training or first.bias):
            yield first.outputs, Epilogue(activation=activation, gated=True)
        elif not self.packed:
            for bias in (True, False):  # Siblings either all have a bias or all lack one.
                widths = [part.outputs for part in self.parts if part.bias == bias]
                if len(widths) > 1:
                    yield widths[0], Epilogue(bias, siblings=tuple(widths[1:]))

    def _problem(self, outputs: int, epilogue: Epilogue, tokens: int, run: Run) -> GemmProblem:
        layout = self.parts[0].layout_in(run)
        if epilogue.activation_grad:  # This is the down projection's input gradient.
            layout = _transposed(layout)
        epilogue = replace(epilogue, compiled=True)
        return run.dtype.problem(tokens, outputs, self.parts[0].inputs, layout, epilogue=epilogue)


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    hidden: int
    width: int
    calls: int = 1
    activation: str | None = "silu"
    """This is None if `moe` cannot run the layer, which then runs as two grouped matmuls."""
    gated: bool = True
    layout: str = "NT"
    quantized: BlockFp8 | None = None

    def repeated(self, times: int) -> Self:
        return replace(self, calls=self.calls * times)

    def on_rank(self, tp: int) -> Self:
        return replace(self, width=_divide(self.width, tp))

    def tasks(self, run: Run) -> Iterator[Task]:
        dtype = run.dtype.name
        if self.activation:
            for tokens in run.tokens(training=False):
                sizes = tokens, self.hidden, self.width, self.count, self.top_k
                yield Task(MOE, MoeProblem(*sizes, dtype, self.activation, bool(self.quantized)), self.calls)
        training = run.tokens(training=True, rows_per_token=self.top_k)
        for n, k in ((1 + self.gated) * self.width, self.hidden), (self.hidden, self.width):
            for tokens in training if self.activation else run.all_tokens(self.top_k):
                forward = GroupedProblem(tokens * self.top_k, n, k, self.count, dtype, self.layout)
                gradients = forward.gradients()[: 1 if self.quantized else 2] if tokens in training else ()
                yield from (Task(GROUPED_MM, each, self.calls) for each in (forward, *gradients))


Layer = Linear | Projections | Experts
LINEARS, EXPERTS = "linear layers", "experts"


class Model(NamedTuple):
    layers: list[Layer]
    dtype: Dtype | None = None
    weights: Counter[str] | None = None
    """If the model was built, this counts its weights in LINEARS, in EXPERTS and in each other kind of module."""


def _divide(size: int, tp: int, head_dim: int = 1) -> int:
    if size % (tp * head_dim):
        what = f"a layer's {size // head_dim} heads" if head_dim > 1 else f"a layer of width {size}"
        raise UsageError(f"--tp {tp} does not divide {what}")
    return size // tp


def _transposed(layout: str) -> str:
    return "NN" if layout == "NT" else "NT"


def _has_kernel(problem: GemmProblem) -> bool:
    try:
        problem.check_epilogue()
    except ValueError:  # In layout NN, siblings must be as well aligned as the first weight.
        return False
    return True
