"""`lightning-kan export`."""

from typing import Literal

import torch

from lightning_kan.cli.choice import load_model
from lightning_kan.cli.parser import checked_output, parser_of
from lightning_kan.data.errors import quoted
from lightning_kan.export import export_model
from lightning_kan.models.module import KANModule


def run_export(arguments: list[str]) -> None:
    parser = parser_of("export")
    parser.add_argument("--ckpt_path", type=str, required=True, help="A checkpoint, such as run/best.ckpt.")
    parser.add_argument("--out", type=str, default="model.onnx", help="An .onnx file, or a .pt2 file for torch.export.")
    parser.add_argument(
        "--dtype",
        type=Literal["float32", "float64"] | None,
        default=None,
        help="The type of the rows. By default float32, unless that would round a column noticeably.",
    )
    options = parser.parse_args(arguments)
    out, model = (
        checked_output(options.out, options.ckpt_path),
        load_model(options.ckpt_path, KANModule, "one of our KANs"),
    )
    alone = export_model(model, out, options.dtype and getattr(torch, options.dtype))
    dtype = options.dtype or str(alone.dtype).removeprefix("torch.")
    print(f"Wrote {options.out}, which takes {dtype} rows of {quoted(alone.inputs)}")
