import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_kan import KANClassifier
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from tests import toys
from tests.toys import Noting, numbered

pytestmark = pytest.mark.timeout(240)


def fit(folder, *, resume=False, batch_size=4, loader_options=None, **options):
    model, best = Noting(folder), BestCheckpoint(folder / "run")
    trainer = toys.trainer(strategy="kan_ps", callbacks=[BackgroundAUPR(toys.loader()), best], **options)
    loader = DataLoader(numbered(32), batch_size, shuffle=True, **(loader_options or {}))
    trainer.fit(model, loader, ckpt_path=folder / "run/last.ckpt" if resume else None)
    return model, trainer, best


@pytest.mark.parametrize("stop", [3, 8, 11])
@pytest.mark.parametrize("own_generator", [False, True])
def test_one_worker_resumes_at_the_very_batch(tmp_path, stop, own_generator):
    def options():
        return {"generator": torch.Generator().manual_seed(1)} if own_generator else {}

    fit(tmp_path, max_steps=stop, loader_options=options())
    fit(tmp_path, resume=True, max_steps=stop + 2, loader_options=options())
    model, trainer, _ = fit(tmp_path, resume=True, max_epochs=3, loader_options=options())
    assert [model.rows_of_epoch(epoch) for epoch in range(3)] == [list(range(32))] * 3
    assert (trainer.global_step, trainer.current_epoch) == (24, 3)
    assert trainer.optimizers[0].state_dict()["state"][0]["step"] == 24


def test_the_worker_count_may_change_at_every_resume(tmp_path):
    _, _, first = fit(tmp_path, devices=1, max_steps=3)
    fit(tmp_path, resume=True, devices=3, max_steps=5)
    stored = torch.load(tmp_path / "run/last.ckpt", weights_only=True)
    model, trainer, best = fit(tmp_path, resume=True, devices=1, max_steps=5)
    assert (trainer.global_step, model.weights()) == (5, {k: v.tolist() for k, v in stored["state_dict"].items()})
    model, _, best = fit(tmp_path, resume=True, devices=2, max_epochs=3)
    assert toys.times_each_row_was_used(model, 32) == [3] * 32
    assert best.best_model_score >= first.best_model_score
    assert not (tmp_path / "run/earlier-1").exists()


def test_with_another_batch_size_the_epoch_starts_again_and_says_so(tmp_path):
    fit(tmp_path, max_steps=3)
    with pytest.warns(UserWarning, match="32 rows in 8 batches, but there are now 32 in 4. Epoch 0 starts from"):
        model, _, _ = fit(tmp_path, resume=True, batch_size=8, max_epochs=1)
    assert sorted(toys.times_each_row_was_used(model, 32)) == [1] * 20 + [2] * 12


def test_a_checkpoint_saved_after_the_fit_holds_the_position_too(tmp_path):
    _, trainer, _ = fit(tmp_path, max_steps=3)
    trainer.save_checkpoint(tmp_path / "run/last.ckpt")
    model, _, _ = fit(tmp_path, resume=True, max_epochs=1)
    assert model.rows_of_epoch(0) == list(range(32))


@pytest.mark.parametrize("resumed_before", [False, True])
def test_batches_whose_gradient_was_still_accumulating_are_not_counted_as_done(tmp_path, resumed_before):
    class Interrupting(L.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            trainer.should_stop = batch_idx == 2

    if resumed_before:
        fit(tmp_path, max_steps=1, accumulate_grad_batches=2)
    trainer = toys.trainer(strategy="kan_ps", accumulate_grad_batches=2, max_epochs=1, callbacks=[Interrupting()])
    start = tmp_path / "run/last.ckpt" if resumed_before else None
    trainer.fit(Noting(tmp_path), DataLoader(numbered(32), 4, shuffle=True), ckpt_path=start)
    trainer.save_checkpoint(tmp_path / "run/last.ckpt")
    model, trainer, _ = fit(tmp_path, resume=True, max_epochs=1, accumulate_grad_batches=2)
    assert sorted(toys.times_each_row_was_used(model, 32)) == [1] * 28 + [2] * 4
    assert trainer.global_step == 4


def test_a_schedule_and_the_default_rate_suit_a_resume_on_fewer_workers(tmp_path):
    class Stopping(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainer.should_stop = True

    def train(model, ckpt_path=None, **options):
        trainer = toys.trainer(strategy="kan_ps", max_epochs=9, **options)
        trainer.fit(model, toys.loader(), ckpt_path=ckpt_path)
        return trainer

    train(KANClassifier([2], weight_decay=0.5), devices=2, callbacks=[Stopping()]).save_checkpoint(tmp_path / "a.ckpt")
    for given, peak in ((None, train(KANClassifier([2])).optimizers[0].defaults["lr"]), (0.0003, 0.0003)):
        trainer = train(KANClassifier([2], learning_rate=given), tmp_path / "a.ckpt")
        (group,) = trainer.optimizers[0].param_groups
        assert (group["lr"], group["weight_decay"]) == pytest.approx((peak / 50, 0.5))
        # The steps that the first fit planned, beyond which a OneCycleLR would raise.
        assert trainer.lr_scheduler_configs[0].scheduler.last_epoch == 9 * 4
