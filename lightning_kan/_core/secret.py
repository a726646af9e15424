"""The shared secret by which a job's machines know each other, and the signatures (HMAC-SHA256) that rest on it."""

import hmac
import os
from typing import Any

VARIABLE = "LIGHTNING_KAN_SECRET"
SIGNATURE_BYTES = 32


def key_for(*context: object) -> bytes | None:
    """Return a key that only holders of the secret can derive from `context`, or None if there is no secret."""
    secret = os.environ.get(VARIABLE)
    return signature(os.fsencode(secret), repr(context).encode()) if secret else None


def signature(key: bytes, *parts: Any) -> bytes:
    """Sign some contiguous buffers."""
    signing = hmac.new(key, digestmod="sha256")
    for part in parts:
        signing.update(memoryview(part).nbytes.to_bytes(8))
        signing.update(part)
    return signing.digest()


def is_signed(offered: bytes, key: bytes, *parts: Any) -> bool:
    return hmac.compare_digest(offered, signature(key, *parts))
