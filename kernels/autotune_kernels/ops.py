"""Every built-in op, by the name that the database files it under."""

from autotune_kernels.gemm.op import GEMM
from autotune_kernels.interfaces import AnyOp

OPS: dict[str, AnyOp] = {GEMM.name: GEMM}
