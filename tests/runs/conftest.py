import sys

import numpy as np
import pandas as pd
import pytest
import torch

from lightning_kan.cli import main
from tests import toys


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = toys.rows(600)
    frame = pd.DataFrame({"a": x[:, 0] * 1000, "b": x[:, 1], "colour": np.where(x[:, 2] > 0, "red", "blue")})
    frame["label"] = np.where(y, "yes", "no")
    frame["split"] = np.resize(["train", "train", "train", "val", "test"], 600)
    frame.to_parquet("t.parquet")
    return frame


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["lightning-kan", *line.split()])
        threads = torch.get_num_threads()
        main()
        assert torch.get_num_threads() == threads
        return capsys.readouterr().out

    return run
