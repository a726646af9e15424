import warnings

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.trainer.connectors import data_connector

from lightning_kan import KANClassifier, TableDataModule, solvers
from lightning_kan._core import quiet
from lightning_kan.callbacks import BackgroundAUPR
from tests import toys
from tests.solvers import cases

pytestmark = pytest.mark.timeout(120)


@pytest.fixture
def remarks(monkeypatch):
    """The warnings that a user with many cores would see."""
    monkeypatch.setattr(data_connector, "suggested_max_num_workers", lambda devices: 15)
    with warnings.catch_warnings(record=True) as caught:
        warnings.resetwarnings()
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "The `srun` command is available")
        quiet.hide_banners()
        yield lambda: [str(each.message) for each in caught]


@pytest.mark.parametrize("name", ["KAN", "NMF", "another module"])
def test_a_sound_fit_gets_no_remark_and_leaves_no_filter(name, remarks, tmp_path):
    table, options = TableDataModule(*toys.rows(), batch_size=4), {"callbacks": [BackgroundAUPR()], "max_epochs": 1}
    model, data, options = {
        "KAN": (KANClassifier([2]), TableDataModule(*toys.rows()), options),
        "NMF": (solvers.NMF(3), cases.low_rank(), {"max_epochs": 900}),
        "another module": (toys.Logistic(), table, options | {"strategy": "kan_ps"}),
    }[name]
    toys.trainer(logger=True, default_root_dir=tmp_path, devices=1, **options).fit(model, data)
    assert not remarks(), remarks()
    toys.trainer(logger=True, default_root_dir=tmp_path, max_epochs=1).fit(
        toys.Logistic(), toys.loader(), toys.loader()
    )
    for advice in ("many workers", "logging interval", "no `validation_step`"):
        assert any(advice in remark for remark in remarks())


def test_what_others_filter_meanwhile_stays(remarks):
    with quiet.ignoring("ours"):
        warnings.filterwarnings("ignore", "theirs")
        warnings.warn("ours, hidden", stacklevel=1)
    for text in ("theirs", "ours"):
        warnings.warn(text, stacklevel=1)
    assert remarks() == ["ours"]


def test_a_failed_fit_leaves_no_filter(remarks):
    before, model, table = list(warnings.filters), KANClassifier([2]), TableDataModule(*toys.rows())
    with pytest.raises(ZeroDivisionError):
        toys.trainer(callbacks=[LambdaCallback(on_train_batch_end=lambda *_: 1 / 0)]).fit(model, table)
    assert [entry for entry in warnings.filters if entry not in before and entry[2] is Warning] == []
