"""Reads and writes sizes such as "4GB"."""

import re

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_bytes(size: int | float | str, option: str = "memory") -> int:
    """Read a number of bytes, or text such as "1.5GB" or "512 MiB"."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*([kmgt]i?)?b?\s*", str(size).lower())
    if found is None or (count := int(float(found[1]) * _UNITS[found[2] or ""])) < 1:
        raise ValueError(f"{option} is {size!r}; give a number of bytes, or a size such as '4GB' or '512MiB'")
    return count


def show_bytes(count: float) -> str:
    name, unit = next(((name, _UNITS[name.lower()]) for name in "TGMk" if count >= _UNITS[name.lower()]), ("", 1))
    return f"{count / unit:,.{1 if unit > 1 and count < 100 * unit else 0}f} {name}B"
