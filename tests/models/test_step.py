"""The KAN's training step, called with no Trainer."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import KANClassifier, KANRegressor
from lightning_kan.data import DataError
from lightning_kan.models.options import KANOptions
from lightning_kan.models.planning import draw_plan
from lightning_kan.models.step import TrainingStep, WeightAverage, make_optimizer, rate_factor
from tests import toys

STEPS = 8


@pytest.mark.parametrize(
    ("kind", "target", "options"),
    [
        (KANClassifier, lambda x: (x[:, 0] > 0.5).float(), {"dropout": 0.0}),
        (KANClassifier, lambda x: x[:, :3].argmax(1), {"recipe": "fastkan"}),
        (KANRegressor, lambda x: 100 + 7 * x[:, :2], {}),
    ],
)
def test_a_plain_loop_gives_the_weights_that_a_trainer_does(kind, target, options):
    x = toys.rows(32 * STEPS)[0]
    loader = DataLoader(TensorDataset(x, target(x)), batch_size=32)
    torch.manual_seed(1)
    toys.trainer(max_steps=STEPS).fit(model := kind(**options), loader)

    torch.manual_seed(1)
    draft = draw_plan(loader, kind.task, options := KANOptions(**options))
    step = TrainingStep(draft.build(options), draft.objective)
    step.average = WeightAverage(step.network, None) if options.recipe == "tabular" else None
    optimizer = make_optimizer(step.network.parameters(), options, draft.defaults)
    for number, batch in enumerate(loader):
        step(batch, optimizer, rate_factor(number, number / STEPS))
    if step.average is not None:
        step.average.show(True)
    torch.testing.assert_close(step.network.state_dict(), model.network.state_dict(), rtol=0, atol=0)


def test_the_options_have_the_defaults_of_the_models():
    assert vars(KANOptions()) == dict(KANClassifier().hparams)
    assert KANOptions.of(KANRegressor().hparams) == KANOptions()


def test_no_rows_are_refused():
    with pytest.raises(DataError, match="gave no rows"):
        draw_plan([], "classification", KANOptions())
