"""Seeded problems of any size. Only NumPy is needed, since the GPU benchmark uses them too."""

import numpy as np
import pyarrow as pa


def low_rank(rows: int, columns: int, rank: int) -> np.ndarray:
    """A float32 product of exponential factors, plus uniform noise."""
    random = np.random.default_rng(0)
    left, right = (random.exponential(size=shape).astype(np.float32) for shape in ((rows, rank), (rank, columns)))
    x = left @ right
    x += random.random(x.shape, np.float32) * (rank / 4)
    return x


def clusters(points: int, coordinates: int = 10) -> np.ndarray:
    random = np.random.default_rng(0)
    return 2 * random.normal(size=(12, coordinates))[random.integers(12, size=points)] + random.normal(
        size=(points, coordinates)
    )


def outcomes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Times and events that depend on 20 of the features. About 30% are censored."""
    random = np.random.default_rng(1)
    some = x[:, :: max(1, x.shape[1] // 20)][:, :20].astype(float)
    risk = (some - some.mean(0)) / some.std(0) @ random.choice([-0.3, 0.3], some.shape[1])
    time, censoring = random.exponential(np.exp(-risk)), random.exponential(3, len(x))
    return np.minimum(time, censoring), time <= censoring


def table(rows: int, columns: int = 28) -> tuple[np.ndarray, np.ndarray]:
    """Standard normal float32 features, and a smooth function of some with noise."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, columns), np.float32)
    return x, np.sin(x[:, :4].sum(1) / 2) + x[:, 4] * x[:, 5] / 2 + np.tanh(x[:, 6:].mean(1) * 3) + 0.3 * random.normal(
        size=rows
    )


def interactions(users: int, items: int, count: int) -> pa.Table:
    """Distinct pairs. Users have one of 50 tastes, and both they and the items differ widely in activity."""
    random = np.random.default_rng(0)
    who = np.concatenate([np.arange(users), (users * random.random(count * 13 // 10) ** 1.5).astype(np.int64)])
    what = (items * random.random(len(who)) ** 2).astype(np.int64)
    what = np.where(random.random(len(who)) < 0.5, what, (what // 50 * 50 + who % 50) % items)
    first = np.sort(np.unique(who * items + what, return_index=True)[1])[:count]
    return pa.table({"user": who[first], "item": what[first], "weight": random.integers(1, 6, len(first))})
