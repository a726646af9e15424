"""Trains under each strategy in turn on two CPU processes, which is far cheaper than a launch for each.

Both ranks are started with a folder. Rank 0 leaves each fit's checkpoints in a folder of its own there.
"""

import sys
from pathlib import Path

import torch
from lightning.pytorch.strategies import DeepSpeedStrategy
from torch.utils.data import DataLoader, TensorDataset

from lightning_kan import FastKAN, KANClassifier
from lightning_kan._lightning import zero
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.kan.cpu import launch
from lightning_kan.strategies import KANDeepSpeedStrategy
from tests import toys

FOLDER = Path(sys.argv[1])


class LightningsOwn(DeepSpeedStrategy):
    """Lightning's strategy, with nothing changed but its refusal of a CPU."""

    root_device = property(lambda self: torch.device("cpu", self.local_rank))

    def setup_environment(self):
        super(DeepSpeedStrategy, self).setup_environment()

    def setup_distributed(self):
        zero.start_on_cpus(self)


class BuiltInPieces(toys.Logistic):
    def configure_model(self):
        self.linear = FastKAN([4, 5, 1])


class Interrupt(toys.L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = trainer.current_epoch == 1


def fit(name, strategy, *, model=None, resume=None, more=(), **options):
    torch.manual_seed(0)
    # Odd sizes, so that the ranks' pieces are uneven. DeepSpeed must fall back on AdamW by itself.
    model = model or KANClassifier([5], members=3, dropout=0.0, optimizer="adamw" if strategy == "ddp" else None)
    callbacks = [BackgroundAUPR(), BestCheckpoint(FOLDER / name), *more]
    trainer = toys.trainer(strategy=strategy, devices=2, max_epochs=4, callbacks=callbacks, **options)
    calls, forward = [], launch.forward
    launch.forward = lambda *given: (calls.append(1), forward(*given))
    train = DataLoader(TensorDataset(*toys.rows(256)), batch_size=16)
    trainer.fit(model, train, toys.loader(seed=1), ckpt_path=resume and FOLDER / resume / "last.ckpt")
    launch.forward = forward
    if not trainer.is_global_zero:  # It scores nothing, so its calls are training's.
        (FOLDER / f"{name}.calls").write_text(str(len(calls)))
    trainer.strategy.barrier()


buckets = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000}
for stage in (1, 2, 3):
    fit(f"stage {stage}", KANDeepSpeedStrategy(stage))
fit("ddp", "ddp")
fit("offload 2", KANDeepSpeedStrategy(2, offload_optimizer=True))
fit("offload 3", KANDeepSpeedStrategy(3, offload_optimizer=True, offload_parameters=True))
fit("lightnings 2", LightningsOwn(stage=2, offload_optimizer=True, **buckets))
fit("lightnings 3", LightningsOwn(stage=3, **buckets))
fit("foreign", LightningsOwn(stage=2, **buckets), model=toys.Logistic())
fit("half of 2", "kan_deepspeed", more=[Interrupt()])
fit("half of 3", KANDeepSpeedStrategy(3), more=[Interrupt()])
fit("2 then 3", KANDeepSpeedStrategy(3), resume="half of 2")
fit("3 then 2", KANDeepSpeedStrategy(2), resume="half of 3")
fit("3 then ddp", "ddp", resume="half of 3")
fit("bf16", KANDeepSpeedStrategy(3), precision="bf16-mixed")
fit("in pieces", KANDeepSpeedStrategy(3), model=BuiltInPieces(learning_rate=0.02))
