import math
import threading

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lightning_kan import find_best_checkpoint
from lightning_kan._core.criteria import BY_AUPR
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.callbacks.keeper import CheckpointKeeper
from tests import toys

pytestmark = [pytest.mark.timeout(180), pytest.mark.filterwarnings("ignore:there are no positive labels")]


class Counting(L.LightningModule):
    """Its weights and optimiser state all equal the step number. It scores every row alike."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1000))

    def forward(self, x):
        return torch.zeros(len(x))

    def training_step(self, batch, batch_idx):
        return -self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.parameters(), lr=0)

    def on_before_zero_grad(self, optimizer):
        self.weight.data += 1


class Scripted:
    """A validation loader on which constant scores earn each of `scores` in turn, once the gate is open."""

    def __init__(self, scores):
        self.scores = list(scores)
        self.gate = threading.Event()

    def __iter__(self):
        assert self.gate.wait(toys.PATIENCE)
        score = self.scores.pop(0)
        yield torch.zeros(10, 1), torch.arange(10) < (0 if math.isnan(score) else round(10 * score))


def run(best, scores, *, epochs=None, ckpt_path=None, **options):
    """Train one step an epoch, with every score arriving only after the last step."""
    scripted, epochs = Scripted(scores), epochs or len(scores)
    release = LambdaCallback(
        on_train_epoch_end=lambda trainer, _: trainer.global_step == epochs and scripted.gate.set()
    )
    trainer = toys.trainer(
        max_epochs=epochs, callbacks=[release, BackgroundAUPR(scripted, max_waiting=10), best], **options
    )
    trainer.fit(Counting(), toys.loader(n=32), ckpt_path=ckpt_path)
    return trainer


def contents(folder):
    found = {}
    for path in folder.glob("*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        step = checkpoint["global_step"]
        assert checkpoint["state_dict"]["weight"].unique().tolist() == [step]
        assert checkpoint["optimizer_states"][0]["state"][0]["sum"].unique().tolist() == [step]
        found[path.name] = (step, round(checkpoint["lightning_kan"]["val_aupr"], 6))
    return found


class RestoringLate(L.pytorch.strategies.SingleDeviceStrategy):
    restore_checkpoint_after_setup = True  # As Lightning's DeepSpeed strategies do.


@pytest.mark.parametrize("strategy", ["auto", RestoringLate()])
def test_the_first_of_the_best_scores_wins_and_survives_a_resume(tmp_path, strategy):
    run(BestCheckpoint(tmp_path), [math.nan, 0.3, math.nan, 0.6, 0.6])
    assert contents(tmp_path) == {"best.ckpt": (4, 0.6), "last.ckpt": (5, 0.6)}
    best = BestCheckpoint(tmp_path)
    run(best, [0.5], epochs=6, ckpt_path=tmp_path / "last.ckpt", strategy=strategy)
    assert contents(tmp_path) == {"best.ckpt": (4, 0.6), "last.ckpt": (6, 0.5)}
    assert (best.best_model_path, best.best_model_score) == (str(tmp_path / "best.ckpt"), pytest.approx(0.6))


def test_the_top_k_above_the_minimum_are_kept_and_each_resumes(tmp_path):
    run(BestCheckpoint(tmp_path, top_k=3, min_score=0.3, save_last=False), [0.2, 0.5, 0.3, 0.8, 0.1, 0.6])
    runners_up = {"aupr=0.6000-step=6.ckpt": (6, 0.6), "aupr=0.5000-step=2.ckpt": (2, 0.5)}
    assert contents(tmp_path) == {"best.ckpt": (4, 0.8), **runners_up}
    run(BestCheckpoint(tmp_path, top_k=3), [0.9], epochs=3, ckpt_path=tmp_path / "aupr=0.5000-step=2.ckpt")
    assert sorted(contents(tmp_path).values()) == [(3, 0.9), (3, 0.9), (4, 0.8), (6, 0.6)]


@pytest.mark.parametrize(
    ("score", "minimum", "why"), [(math.nan, None, "every score was NaN"), (0.2, 0.5, "min_score=0.5")]
)
def test_no_best_is_said_plainly(tmp_path, score, minimum, why):
    with pytest.warns(UserWarning, match=f"no best.ckpt.*{why}"):
        run(BestCheckpoint(tmp_path, min_score=minimum), [score])
    assert list(contents(tmp_path)) == ["last.ckpt"]


def test_a_second_run_sets_the_first_aside(tmp_path):
    best = BestCheckpoint(tmp_path)
    run(best, [0.9])
    first = (tmp_path / "best.ckpt").read_bytes()
    run(best, [0.1])
    run(BestCheckpoint(tmp_path), [0.2])
    assert contents(tmp_path)["best.ckpt"] == (1, 0.2)
    assert contents(tmp_path / "earlier-2")["best.ckpt"] == (1, 0.1)
    assert find_best_checkpoint(tmp_path).read_bytes() == first


def test_a_failed_write_ends_the_fit_and_spares_the_earlier_best(tmp_path):
    class Unwritable:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            raise OSError(28, "No space left on device")

    def spoil(trainer, module, checkpoint):
        checkpoint["extra"] = Unwritable() if trainer.global_step == 2 else None

    scripted = Scripted([0.3, 0.6])
    scripted.gate.set()
    callbacks = [BackgroundAUPR(scripted), BestCheckpoint(tmp_path), LambdaCallback(on_save_checkpoint=spoil)]
    with pytest.raises(OSError, match=r"best.ckpt: No space left on device"):
        toys.trainer(max_epochs=2, callbacks=callbacks).fit(Counting(), toys.loader(n=32))
    assert contents(tmp_path) == {"best.ckpt": (1, 0.3), "last.ckpt": (1, 0.3)}


def test_the_clock_writes_within_an_epoch_while_training_goes_on(tmp_path):
    gate, seen, last = threading.Event(), [], tmp_path / "last.ckpt"

    class SlowToWrite:
        def __deepcopy__(self, memo):
            return self

        def __reduce__(self):
            assert gate.wait(toys.PATIENCE)
            return set, ()

    def look(trainer, *_):
        if trainer.global_step == 5:
            gate.set()
            toys.wait_for(last.exists, "the first write")
            seen.append(contents(tmp_path)["last.ckpt"][0])

    slow = LambdaCallback(
        on_save_checkpoint=lambda *given: given[-1].update(x=SlowToWrite()), on_train_batch_start=look
    )
    callbacks = [BackgroundAUPR(toys.loader()), BestCheckpoint(tmp_path, every_n_seconds=0), slow]
    toys.trainer(max_epochs=1, callbacks=callbacks).fit(Counting(), toys.loader())
    assert seen == [1]
    assert contents(tmp_path)["last.ckpt"] == contents(tmp_path)["best.ckpt"]


def test_a_late_score_does_not_put_an_earlier_step_in_the_place_of_the_latest(tmp_path):
    keeper = CheckpointKeeper(tmp_path, "run", top_k=1, min_score=None, save_last=True)
    keeper.keep_unscored({"global_step": 9, "lightning_kan": {}}, BY_AUPR)
    keeper.keep({"global_step": 4, "lightning_kan": {}}, BY_AUPR, 0.5)
    assert [torch.load(tmp_path / name)["global_step"] for name in ("best.ckpt", "last.ckpt")] == [4, 9]


def test_the_best_file_reproduces_its_score_and_answers_to_the_name_best(tmp_path):
    class Forgetful(toys.Logistic):
        def on_train_epoch_start(self):
            if self.current_epoch == 3:
                self.linear.weight.data *= -10

        def test_step(self, batch, batch_idx):
            pass

    model, best = Forgetful(), BestCheckpoint(tmp_path)
    trainer = toys.trainer(max_epochs=4, callbacks=[BackgroundAUPR(), best])
    trainer.fit(model, toys.loader(), toys.loader(seed=1))
    assert toys.sklearn_aupr(model, *toys.rows(seed=1)) < 0.3 < best.best_model_score
    trainer.test(model, toys.loader(), ckpt_path="best", verbose=False)
    assert toys.sklearn_aupr(model, *toys.rows(seed=1)) == pytest.approx(best.best_model_score)


def test_under_weight_averaging_the_file_holds_the_weights_that_were_scored(tmp_path):
    best, average = BestCheckpoint(tmp_path), L.pytorch.callbacks.EMAWeightAveraging(decay=0.99)
    toys.trainer(max_epochs=3, callbacks=[BackgroundAUPR(toys.loader()), best, average]).fit(
        toys.Logistic(), toys.loader()
    )
    stored = toys.loaded(toys.Logistic(), best.best_model_path)
    assert toys.sklearn_aupr(stored, *toys.rows()) == pytest.approx(best.best_model_score)


def test_a_fit_in_a_child_process_passes_its_best_path_back(tmp_path):
    callbacks = [BackgroundAUPR(toys.loader(seed=1)), best := BestCheckpoint(tmp_path)]
    toys.trainer(strategy="ddp_spawn", devices=1, max_epochs=1, callbacks=callbacks).fit(toys.Logistic(), toys.loader())
    assert best.best_model_path == str(tmp_path / "best.ckpt")
