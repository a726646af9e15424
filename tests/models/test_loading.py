import collections

import pytest
import torch

from lightning_kan import KANClassifier
from lightning_kan.data import DataError
from tests import toys

X = toys.rows(5)[0]


class PassingOn(KANClassifier):
    def __init__(self, gamma=2.0, **options):
        super().__init__(**options)


def saved(model, path):
    (trainer := toys.trainer(max_steps=2)).fit(model, toys.loader(), toys.loader())
    trainer.save_checkpoint(path)
    return model


def test_a_subclass_that_passes_its_keywords_on_loads(tmp_path):
    model = saved(PassingOn(gamma=3.0, members=2), tmp_path / "a.ckpt")
    loaded = PassingOn.load_from_checkpoint(tmp_path / "a.ckpt")
    assert loaded.hparams["gamma"] == 3.0
    assert torch.equal(loaded.predict_proba(X), model.predict_proba(X))


def test_a_trusted_file_may_hold_any_object(tmp_path):
    model = saved(KANClassifier([2]), path := tmp_path / "a.ckpt")
    torch.save(torch.load(path) | {"notes": collections.defaultdict(list, a=[1])}, path, pickle_protocol=4)
    loaded = KANClassifier.load_from_checkpoint(path, weights_only=False)
    assert torch.equal(loaded.predict_proba(X), model.predict_proba(X))


def test_misuse_is_named(tmp_path):
    model = saved(KANClassifier([2]), tmp_path / "a.ckpt")
    with pytest.raises(TypeError, match="cannot be called on an instance"):
        model.load_from_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(DataError, match=r"loader's own tensors, so it cannot read 'new\.csv'"):
        model.predict_proba("new.csv")
    with pytest.raises(RuntimeError, match="no weights yet"):
        KANClassifier().predict_proba("new.csv")
