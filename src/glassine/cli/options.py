"""The arguments and options that commands share. Use each as an annotation: `threads: Threads = None`."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Option

Source = Annotated[str, Argument(metavar="MODEL", help="An ONNX or .pt2 file, or hf://owner/repo/file.onnx.")]
Inputs = Annotated[
    list[str] | None,
    Option("--input", "-i", metavar="FILE.npz|NAME=FILE.npy", help="Inputs; those not given are seeded. Repeatable."),
]
Shapes = Annotated[
    list[str] | None,
    Option("--shape", metavar="NAME=1,3,224,224", help="An input's shape, or a named size (batch=8). Repeatable."),
]
Seed = Annotated[int, Option("--seed", min=0, metavar="N", help="The seed of the inputs that are not given.")]
Threads = Annotated[
    int | None, Option("--threads", min=1, metavar="N", help="Default: the cores that this process may use.")
]
Precision = Annotated[str, Option("--precision", metavar="f32|bf16|int8", help="The arithmetic of matrix products.")]
KeepF32 = Annotated[
    list[str] | None,
    Option("--keep-f32", metavar="NODE", help="A node's name, or a glob, that stays in f32. Repeatable."),
]
Strict = Annotated[bool, Option("--strict", help="Plain arithmetic only: every node rounds as the model spells it.")]
Padding = Annotated[
    str, Option("--padding", metavar="keep|skip", help="With skip, padded positions of outputs are zeros, and free.")
]
Backend = Annotated[str, Option("--backend", metavar="auto|jit|onednn|reference", help="Whose kernels to use.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of tables.")]
