from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from lightning_kan import KANClassifier, TableDataModule
from lightning_kan._core import figures
from lightning_kan._core.explanations import Curve
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint, Plots, effects
from tests import toys

pytestmark = pytest.mark.timeout(120)


def test_the_curves_are_in_the_users_own_units_and_names(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"price in $_$": rng.uniform(1000, 2000, 4000), "noise": rng.normal(size=4000)})
    rows["town"] = rng.choice(["oslo", "rome", None], 4000)
    rows["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(700, size=4000), "D")
    odds = 2 - ((rows.iloc[:, 0] - 1400) / 150) ** 2 + 2 * (rows.town == "rome") + (rows.day.dt.year - 2020)
    rows["y"] = rng.logistic(size=4000) < odds
    rows.iloc[::20, 0] = np.nan
    scoring = BackgroundAUPR()
    trainer = toys.trainer(max_epochs=5, callbacks=[Plots(), scoring, BestCheckpoint(tmp_path)])
    trainer.fit(KANClassifier([8]), TableDataModule(rows, "y", batch_size=128))
    written = {path.stem for path in (tmp_path / "plots").iterdir() if path.read_bytes().startswith(b"\x89PNG")}
    assert written == {"precision_recall", "aupr", "importance", "curves"}
    found = effects.measure(scoring.snapshot_scorer, scoring.ranking_loader(trainer), probabilities=True)
    assert list(found.importance) == ["price in $_$", "town", "day", "noise"]
    price, town, day, _ = found.curves
    assert np.unique(price.values, return_counts=True)[1].max() < 3  # No gap is drawn as the mean.
    assert price.places[price.means.argmax()] == pytest.approx(1400, abs=80)
    assert (town.places[town.means.argmax()], set(town.places)) == ("rome", {"oslo", "rome", "(missing)"})
    assert {str(place)[:4] for place in day.places} == {"2020", "2021"}


def test_among_many_features_of_any_module_the_leading_ones_and_their_sizes_are_found():
    class Wide(toys.Logistic):
        def __init__(self):
            super().__init__(learning_rate=0)
            self.linear = nn.Linear(300, 1)
            self.linear.weight.data.fill_(0.01)[0, [250, 7]] = torch.tensor([-3.0, 1.0])

    batches, scoring = [toys.rows(1024, 300)], BackgroundAUPR([toys.rows(1024, 300)])
    toys.trainer(max_steps=1, callbacks=[scoring]).fit(Wide(), torch.utils.data.DataLoader(batches, batch_size=None))
    found = effects.measure(scoring.snapshot_scorer, batches, probabilities=True).importance
    assert list(found)[:2] == ["x250", "x7"]
    # Two standard normal numbers are 2 / sqrt(pi) apart on average.
    assert [found["x250"], found["x7"]] == pytest.approx([6 / np.pi**0.5, 2 / np.pi**0.5], rel=0.08)


@pytest.mark.parametrize(("centre", "spread"), [(8.5, 1), (-6, 2), (6, 3.5)])
def test_the_labels_of_a_skewed_axis_do_not_overlap(centre, spread, tmp_path):
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(centre, spread, 2000)
    rare = sizes * (rng.random(2000) < 0.1)
    columns = [rare, rare * rng.choice([-1, 1], 2000), sizes**2]
    found = [Curve("x", np.linspace(each.min(), each.max(), 30), np.ones((30, 1)), each) for each in columns]
    figures.save(figure := figures.curves(found, ["y"], "mean"), tmp_path / "curves.png")
    assert [axes.get_xscale() for axes in figure.axes] == ["symlog", "symlog", "log"]
    for axes in figure.axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert len(boxes) >= 2
        assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_it_needs_a_best_checkpoint():
    with pytest.raises(ValueError, match="add BestCheckpoint"):
        toys.trainer(callbacks=[BackgroundAUPR(), Plots()]).fit(toys.Logistic(), toys.loader(), toys.loader())
