"""One process of a job whose processes are started apart. All solvers share its launch."""

import faulthandler
import json
import os
import signal
import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_kan import solvers
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from lightning_kan.strategies import ParameterServerStrategy
from tests.solvers import cases


class Ending(Callback):
    """The last rank raises, or sends itself a signal, at the third step."""

    def __init__(self, how):
        self.how = how

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        if trainer.global_step == 2 and trainer.global_rank == trainer.world_size - 1:
            if self.how == "raise":
                raise ZeroDivisionError("a fault in a callback")
            os.kill(os.getpid(), getattr(signal, self.how))


def main(folder, options):
    notes, names = {}, options.pop("names", cases.CASES)

    def fit(name, solver, data, timeout=60, **more):
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            cases.fit(solver, data, strategy=ParameterServerStrategy(timeout=timeout), **options, **more)
        except Exception as error:
            notes[name] = f"{type(error).__name__}: {error}"
        else:
            notes[name] = solver.step_record.steps if solver.trainer.is_global_zero else solver.trainer.global_step
            if solver.trainer.is_global_zero:
                solver.trainer.save_checkpoint(folder / f"{name}.ckpt")
        (folder / f"notes-{os.environ['TEST_PROCESS']}.json").write_text(json.dumps(notes))

    last = options.pop("last")
    for name in names:
        case, keeper = cases.CASES[name], ModelCheckpoint(folder, f"{name}-three")
        fit(f"{name}-stopped", case.solver(), case.data(), max_steps=3, callbacks=[keeper], enable_checkpointing=True)
        fit(f"{name}-resumed", case.solver(), case.data(), max_steps=6, ckpt_path=folder / f"{name}-alone.ckpt")
        fit(f"{name}-tiny", case.solver(), case.tiny(), max_steps=2)
        fit(f"{name}-bad", case.solver(), case.bad())
        fit(f"{name}-raised", case.solver(), case.data(), callbacks=[Ending("raise")])
    if "BoostedTrees" in names:
        callbacks = [BackgroundAUPR(), BestCheckpoint(folder / "early"), EarlyStopping("val/aupr", 0, 3, mode="max")]
        trees = solvers.BoostedTrees(num_leaves=4, learning_rate=1.0)
        fit("early", trees, cases.CASES["BoostedTrees"].data(), callbacks=callbacks, enable_checkpointing=True)
    fit("last", cases.CASES["NMF"].solver(), cases.CASES["NMF"].data(), timeout=3, callbacks=[Ending(last)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
