"""Small modules, data and probes that tests share. Worker processes import this file by name."""

import json
import shlex
import sys
import time
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import average_precision_score
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan._core.checkpoint import read_checkpoint

PATIENCE = 120


def trainer(**options):
    quiet = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    if not any(isinstance(callback, L.pytorch.callbacks.Checkpoint) for callback in options.get("callbacks", ())):
        quiet["enable_checkpointing"] = False
    return L.Trainer(**quiet | options)


def program(line):
    """Run `lightning-kan` in this process."""
    from lightning_kan.cli import main

    earlier, sys.argv = sys.argv, ["lightning-kan", *shlex.split(line)]
    try:
        main()
    finally:
        sys.argv = earlier


def rows(n=256, features=4, seed=0):
    """Return x, and labels that follow its first two features noisily. About a fifth are positive."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, features, generator=generator)
    return x, (x[:, 0] - x[:, 1] + 0.5 * torch.randn(n, generator=generator) > 1.2).float()


def loader(n=256, batch_size=32, seed=0, **options):
    return DataLoader(TensorDataset(*rows(n, seed=seed)), batch_size=batch_size, **options)


def shop_table(n, seed=0):
    """Sales whose label depends on an id, a pair of categories, the hour, a ratio and a price against its product's."""
    random, fixed = np.random.default_rng(seed), np.random.default_rng(9)
    product, shop, channel, hours = random.integers([40, 12, 3, 400 * 24], size=(n, 4)).T
    dear, (paid, owed) = random.random(n) < 0.3, random.lognormal(3, 2, (2, n)).round(2) + 1
    price = fixed.lognormal(3, 2, 40)[product] * random.lognormal(0, 0.1, n) * np.where(dear, 2.5, 1)
    odds = fixed.normal(size=40)[product] + 2 * fixed.choice([-1, 1], (12, 3))[shop, channel]
    odds += 3 * dear + 3 * (abs(np.log(paid / owed)) < 1) + 2 * (hours % 24 < 6) - 3
    return pd.DataFrame(
        {
            "product": (product * 7).astype(str),
            "shop": np.char.add("S", shop.astype(str)),
            "channel": np.array(["WEB", "Phone", None])[channel],
            "when": pd.Timestamp("2023-01-01") + pd.to_timedelta(hours, "h"),
            "price": price.round(2),
            "paid": paid,
            "owed": np.where(np.arange(n) % 200, owed, 1e12),
            "y": odds + random.logistic(size=n) > 0,
        }
    )


class Logistic(L.LightningModule):
    def __init__(self, learning_rate=0.1):
        super().__init__()
        self.learning_rate = learning_rate
        self.linear = nn.Linear(4, 1)

    def forward(self, x):
        return self.linear(x).squeeze(-1)

    def training_step(self, batch, batch_idx):
        return binary_cross_entropy_with_logits(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate)


def sklearn_aupr(model, x, y):
    with torch.no_grad():
        return average_precision_score(y, model.eval()(x))


def loaded(model, path):
    model.load_state_dict(read_checkpoint(path)["state_dict"])
    return model


def wait_for(condition, what="a condition"):
    """Wait on an event that another process sets, such as a file's appearing."""
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)


class Diary:
    """Notes that each rank appends to a file of its own, for the test to read afterwards."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def write(self, rank, **note):
        with (self.folder / f"rank{rank}.jsonl").open("a") as file:
            file.write(json.dumps({"rank": rank, **note}) + "\n")

    def read(self, key, rank="*"):
        lines = [
            line for path in sorted(self.folder.glob(f"rank{rank}.jsonl")) for line in path.read_text().split("\n")[:-1]
        ]
        return [note for note in map(json.loads, lines) if key in note]

    def values(self, key, rank="*"):
        return [note[key] for note in self.read(key, rank)]


class Noting(Logistic):
    """Notes the rows that it trains on, which it finds as the third tensor of a batch, and its final weights."""

    def __init__(self, folder):
        super().__init__()
        self.diary = Diary(folder)
        self.linear = nn.Sequential(nn.BatchNorm1d(4), self.linear)

    def training_step(self, batch, batch_idx):
        self.diary.write(self.global_rank, rows=batch[2].tolist(), epoch=self.current_epoch)
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        self.diary.write(self.global_rank, final=self.weights())

    def weights(self):
        return {name: value.tolist() for name, value in self.state_dict().items()}

    def rows_of_epoch(self, epoch):
        return sorted(row for note in self.diary.read("rows") if note["epoch"] == epoch for row in note["rows"])


def numbered(n):
    return TensorDataset(*rows(n), torch.arange(n))


def times_each_row_was_used(model, n):
    return torch.tensor([row for rows in model.diary.values("rows") for row in rows]).bincount(minlength=n).tolist()
