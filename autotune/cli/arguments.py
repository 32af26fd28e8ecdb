"""Options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Database = Annotated[
    list[Path] | None,
    Option(
        "--db",
        metavar="FILE",
        help="The database. Repeat it for layers: the first takes precedence, and any writes. Default: AUTOTUNE_DB, "
        "or your data folder.",
    ),
]
Dtype = Annotated[
    str | None,
    Option(
        "--dtype",
        help="fp16, bf16, fp32, tf32, tf32x3 or fp8e4m3. Default: a model's own, or bf16 (fp16 if interpreted).",
    ),
]
Layout = Annotated[
    str | None,
    Option("--layout", help="NN, NT, TN or TT; F.linear is NT. Default: NN for a shape; NT in a file, and for fp8."),
]
Invariant = Annotated[bool, Option("--invariant", help="The buckets for the setting of that name.")]
GpuName = Annotated[str | None, Option("--gpu", help="Only GPUs with these words in their name, such as a100.")]

Files = Annotated[
    list[Path] | None,
    Argument(metavar="[FILE]...", help="Recordings, torch.profiler traces, TunableOp files, or CSVs with m, n and k."),
]
Shapes = Annotated[list[str] | None, Option("--shape", metavar="MxNxK", help="One problem. May be repeated.")]
Model = Annotated[
    str | None,
    Option(
        "--model", metavar="NAME", help="A preset, such as llama-3.1-8b, or a Hugging Face config.json or its folder."
    ),
]
Ranks = Annotated[int | None, Option("--tp", metavar="N", min=1, help="Split the model over N tensor-parallel ranks.")]
Train = Annotated[bool, Option("--train", help="Add the model's backward products.")]
Tokens = Annotated[
    str | None,
    Option("--tokens", metavar="LIST", help="The model's token counts, such as 1..64,2048. Default: 1..4096."),
]
