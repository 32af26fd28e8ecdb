"""Element types, under the names that the database and the command line share."""

FP8 = "fp8e4m3"
ITEMSIZE = {"fp16": 2, "bf16": 2, "fp32": 4, FP8: 1}
TORCH_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", FP8: "float8_e4m3fn"}

VECTOR_BYTES = 16
"""The widest load a thread can issue, and the alignment that TMA asks of addresses and strides."""


def vector_width(dtype: str) -> int:
    """Elements in the widest load."""
    return VECTOR_BYTES // ITEMSIZE[dtype]
