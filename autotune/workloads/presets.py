"""The default workloads, which a sweep tunes when it is given no other."""

from autotune.base.task import Task
from autotune.workloads import memory_bound
from autotune.workloads.layers import Projections, Run
from autotune.workloads.transformer import MODELS
from autotune.workloads.values import Dtype
from autotune_kernels.dtypes import ARITHMETIC
from autotune_kernels.gemm.op import GEMM

TOKENS = "1..4096"
SQUARES = (256, 512, 1024, 2048, 4096)
LINEARS = {"llama-3.1-8b": ("qkv", "o", "gate_up", "down", "head"), "gpt2": ("qkv", "o", "up", "down", "head")}


def default_workload(dtype: Dtype | None = None, layout: str | None = None) -> list[Task]:
    """Return two models' layers, the square matmuls that a new user tries first, and the memory-bound ops."""
    run = Run(dtype or Dtype("bf16"), layout, TOKENS, None)
    linears = [MODELS[name].linears()[role] for name, roles in LINEARS.items() for role in roles]
    layers = [
        _task(tokens, linear.outputs, linear.inputs, run.dtype, layout or "NT", linear.calls)
        for linear in linears
        for tokens in run.all_tokens()
    ]
    projections = (
        layer for name in LINEARS for layer in MODELS[name].by_role().values() if isinstance(layer, Projections)
    )
    fused = [task for layer in projections for task in layer.compiled_tasks(run)]
    dtypes = [dtype] if dtype else [Dtype("bf16"), Dtype("fp16"), Dtype("fp32"), Dtype("fp32", "tf32")]
    squares = [_task(size, size, size, square_dtype, layout or "NN") for square_dtype in dtypes for size in SQUARES]
    element = run.dtype.name
    return layers + fused + squares + (memory_bound.default_tasks(element) if element in ARITHMETIC else [])


def tiny_workload(dtype: Dtype | None = None, layout: str | None = None) -> list[Task]:
    """Return a workload that is small enough for the interpreter."""
    problems = [(64, 64, 64, "fp16", "NN"), (64, 64, 64, "fp32", "NN"), (16, 64, 128, "fp16", "NT")]
    matmuls = [_task(m, n, k, dtype or Dtype(name), layout or order) for m, n, k, name, order in problems]
    element = dtype.name if dtype else "fp32"
    return matmuls + (memory_bound.tiny_tasks(element) if element in ARITHMETIC else [])


def _task(m: int, n: int, k: int, dtype: Dtype, layout: str, count: int = 1) -> Task:
    return Task(GEMM, dtype.problem(m, n, k, layout), count)
