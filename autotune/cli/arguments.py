"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

Database = Annotated[
    Path | None, Option("--db", metavar="FILE", help="The database. Default: AUTOTUNE_DB, or your data folder.")
]
Dtype = Annotated[
    str | None,
    Option("--dtype", help="fp16, bf16, fp32, tf32, tf32x3 or fp8e4m3. Default: bf16, or fp16 under the interpreter."),
]
Layout = Annotated[
    str | None,
    Option("--layout", help="NN, NT, TN or TT; F.linear is NT. Default: NN for a shape; NT in a file, and for fp8."),
]
GpuName = Annotated[str | None, Option("--gpu", help="Only GPUs with these words in their name, such as a100.")]
