"""Names and other text as tensors, so that a solver's whole state is one dict of them."""

import json
from typing import Any

import torch
from torch import Tensor


def pack(value: Any) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def unpack(stored: Tensor) -> Any:
    return json.loads(stored.cpu().numpy().tobytes())
