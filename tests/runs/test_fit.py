import json

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import KANClassifier, find_best_checkpoint, fit
from tests import toys

pytestmark = pytest.mark.timeout(180)


def test_one_call_returns_the_best_model(tmp_path):
    model = fit(toys.loader(), toys.loader(seed=1), hidden=[8], learning_rate=0.02, out=tmp_path)
    best = json.loads((tmp_path / "summary.json").read_text())["best_val_aupr"]
    assert not model.training
    assert toys.sklearn_aupr(model, *toys.rows(seed=1)) == pytest.approx(best)
    assert best > 0.7
    stored = KANClassifier.load_from_checkpoint(find_best_checkpoint(tmp_path))
    torch.testing.assert_close(stored.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:[Tt]here (is|are) no ")
def test_validation_rows_without_a_positive_are_an_error(tmp_path):
    negatives = DataLoader(TensorDataset(torch.ones(4, 4), torch.zeros(4)), 4)
    with pytest.raises(ValueError, match="no snapshot was kept"):
        fit(toys.loader(), negatives, model=toys.Logistic(), max_steps=1, out=tmp_path)


def test_a_wrong_option_is_named():
    with pytest.raises(TypeError, match="option 'hiden'"):
        fit(toys.loader(), toys.loader(), hiden=[8])
    with pytest.raises(TypeError, match="'learning_rate' is an option of the default model"):
        fit(toys.loader(), toys.loader(), model=toys.Logistic(), learning_rate=1)
