import numpy as np
import pandas as pd
import pytest

from lightning_kan.data.io import table, text
from lightning_kan.data.shards import writing


@pytest.fixture
def small_pieces(monkeypatch):
    """Make a few hundred rows fill several chunks and shards."""
    monkeypatch.setattr(table, "CHUNK_VALUES", 16 * 37)
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 3000)
    monkeypatch.setattr(writing, "SHARD_BYTES", 5000)


@pytest.fixture
def awkward():
    """Columns of every kind and scale, with gaps, and one that is empty for a long way down."""
    random, n = np.random.default_rng(0), 400
    normal = random.normal(size=(6, n))
    return pd.DataFrame(
        {
            "id": [f"{row:05d}" for row in range(n)],
            "plain": normal[0].astype(np.float32),
            "offset": 1e9 + normal[1],
            "huge": normal[2] * 1e200,
            "tiny": normal[3] * 1e-200,
            "gaps": np.where(normal[4] > 1, np.nan, normal[4]),
            "late": np.where(np.arange(n) < 150, np.nan, normal[5]),
            "constant": 0.1,
            "count": random.integers(10**12, size=n),
            "city": random.choice(["Oslo", "oslo ", "Lima,\nPeru", None, "Zürich"], n),
            "flag": normal[5] > 0,
            "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(10**8, size=n), "s"),
            "label": np.where(normal[0] + normal[1] > 1, "yes", "no"),
            "split": np.resize(["train", "train", "train", "val", "test"], n),
        }
    )
