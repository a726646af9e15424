"""Tables that can be pasted into docs/sizing.md."""

from collections.abc import Iterable, Sequence


def show(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose first column is headed by `title`."""
    print(f"\n| {' | '.join([title, *columns])} |\n|---|{'--:|' * len(columns)}")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def duration(seconds: float) -> str:
    """Two or three digits, and a unit."""
    units = ("h", 3600, 7200), ("min", 60, 120), ("s", 1, 1)
    name, unit = next(((name, unit) for name, unit, least in units if seconds >= least), ("ms", 1e-3))
    value = seconds / unit
    return f"{value:,.{2 if value < 1 else 1 if value < 10 else 0}f} {name}"
