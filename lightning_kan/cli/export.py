"""`lightning-kan export`."""

from typing import Literal

import torch

from lightning_kan.checkpoints import CheckpointError, our_entry, read_checkpoint
from lightning_kan.cli.choice import MODELS
from lightning_kan.cli.program import Parser
from lightning_kan.data.errors import quoted
from lightning_kan.export import export_model
from lightning_kan.models.base import KANModule
from lightning_kan.runs.warm_start import load_weights


def run_export(arguments: list[str]) -> None:
    parser = Parser(
        prog="lightning-kan export",
        description="Write a checkpoint, with its numeric preprocessing, as a model that runs without this package.",
    )
    parser.add_argument("--ckpt_path", type=str, required=True, help="A checkpoint, such as RUN/best.ckpt.")
    parser.add_argument("--out", type=str, default="model.onnx", help="An .onnx file, or a .pt2 file for torch.export.")
    parser.add_argument(
        "--dtype",
        type=Literal["float32", "float64"] | None,
        default=None,
        help="The type of the rows. By default float32, unless that would round a column noticeably.",
    )
    options = parser.parse_args(arguments)
    checkpoint = read_checkpoint(options.ckpt_path)
    if not issubclass(MODELS.get(stored := our_entry(checkpoint).get("class", ""), object), KANModule):
        raise CheckpointError(f"'{options.ckpt_path}' holds {stored or 'an unknown class'}, not one of our KANs")
    load_weights(model := MODELS[stored](), checkpoint)
    alone = export_model(model, options.out, options.dtype and getattr(torch, options.dtype))
    dtype = options.dtype or str(alone.dtype).removeprefix("torch.")
    print(f"Wrote {options.out}, which takes {dtype} rows of {quoted(alone.inputs)}")
