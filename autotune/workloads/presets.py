"""The workloads that a sweep takes when it is given none."""

from dataclasses import dataclass

from autotune.workloads import streaming
from autotune.workloads.task import Task
from autotune.workloads.values import Dtype
from autotune_kernels.dtypes import ARITHMETIC
from autotune_kernels.gemm.op import GEMM

TOKENS = [2**power for power in range(13)]
SQUARES = (256, 512, 1024, 2048, 4096)


@dataclass(frozen=True)
class Transformer:
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    layers: int
    gated: bool

    def linears(self) -> list[tuple[int, int, int]]:
        """Outputs, inputs and calls per forward pass, with q, k and v fused, and gate and up."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden, self.layers),
            (self.hidden, self.heads * self.head_dim, self.layers),
            (self.intermediate * (2 if self.gated else 1), self.hidden, self.layers),
            (self.hidden, self.intermediate, self.layers),
            (self.vocab, self.hidden, 1),
        ]


LLAMA_3_1_8B = Transformer(4096, 14336, heads=32, kv_heads=8, head_dim=128, vocab=128256, layers=32, gated=True)
GPT2 = Transformer(768, 3072, heads=12, kv_heads=12, head_dim=64, vocab=50257, layers=12, gated=False)


def default_workload(dtype: Dtype | None = None, layout: str | None = None) -> list[Task]:
    """Two models' linear layers, the square products that a newcomer tries first, and the ops that stream memory."""
    layers = [
        _task(tokens, n, k, dtype or Dtype("bf16"), layout or "NT", count)
        for model in (LLAMA_3_1_8B, GPT2)
        for n, k, count in model.linears()
        for tokens in TOKENS
    ]
    dtypes = [dtype] if dtype else [Dtype("bf16"), Dtype("fp16"), Dtype("fp32"), Dtype("fp32", "tf32")]
    squares = [_task(size, size, size, each, layout or "NN") for each in dtypes for size in SQUARES]
    element = dtype.name if dtype else "bf16"
    return layers + squares + (streaming.usual(element) if element in ARITHMETIC else [])


def tiny_workload(dtype: Dtype | None = None, layout: str | None = None) -> list[Task]:
    """For the interpreter."""
    problems = [(64, 64, 64, "fp16", "NN"), (64, 64, 64, "fp32", "NN"), (16, 64, 128, "fp16", "NT")]
    products = [_task(m, n, k, dtype or Dtype(name), layout or order) for m, n, k, name, order in problems]
    element = dtype.name if dtype else "fp32"
    return products + (streaming.tiny(element) if element in ARITHMETIC else [])


def _task(m: int, n: int, k: int, dtype: Dtype, layout: str, count: int = 1) -> Task:
    return Task(GEMM, dtype.problem(m, n, k, layout), count)
