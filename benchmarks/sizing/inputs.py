"""What is not measured here: rates from docs/benchmarks.md, and assumptions. Each is a flag."""

import argparse
import math
from dataclasses import dataclass, field, fields
from typing import Any

from benchmarks.report import positive

_GPU, _SHARDS = "docs/benchmarks.md, On a GPU", "docs/benchmarks.md, Shards"


def _input(default: float, meaning: str, source: str = "assumed") -> Any:
    return field(default=default, metadata={"meaning": meaning, "source": source})


@dataclass(frozen=True)
class Inputs:
    gpu_rate_512: float = _input(98_509, "rows/s through Trainer at batch 512, with cuda_graph", _GPU)
    gpu_rate_8192: float = _input(475_199, "the same at batch 8,192", _GPU)
    gpu_bare_step_ms: float = _input(2.815, "the bare step of [768, 64, 1] at batch 65,536", _GPU)
    loader_rate: float = _input(982_539, "rows/s from shards on one core", _SHARDS)
    convert_seconds: float = _input(53.4, "seconds to convert 2,000,000 rows", _SHARDS)
    sync_every: int = _input(2, "steps between exchanges", "the running mode's default for over four workers")
    epochs: int = _input(3, "epochs of the KAN", "the default at this size")
    gpus: int = _input(10, "GPUs, with a worker each")
    disk_gb_per_second: float = _input(2, "what the disk reads or writes")
    ranks: int = _input(16, "a solver's CPU ranks, of one thread each")
    als_steps: int = _input(20, "steps of ALS")
    tall_pairs: int = _input(1_000_000_000, "interactions at 40 million x 10,000")
    square_pairs: int = _input(2_000_000_000, "interactions at 160 million x 151 million")


def _amount(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(parser: argparse.ArgumentParser) -> None:
    for each in fields(Inputs):
        text = f"{each.metadata['meaning']} (default: {each.default:,}; {each.metadata['source']})"
        kind = positive if each.type is int else _amount
        parser.add_argument(_flag(each.name), type=kind, default=each.default, metavar="N", help=text)


def from_flags(options: argparse.Namespace) -> Inputs:
    return Inputs(**{each.name: getattr(options, each.name) for each in fields(Inputs)})


def listed(inputs: Inputs) -> list[list[str]]:
    """Return each input's flag, value, meaning and source."""
    rows = []
    for each in fields(Inputs):
        value = getattr(inputs, each.name)
        source = each.metadata["source"] if value == each.default else "given"
        rows.append([f"`{_flag(each.name)}`", f"{value:,}", each.metadata["meaning"], source])
    return rows
