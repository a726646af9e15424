"""A user's training script, which tests run, interrupt and kill: `python job.py FOLDER [TRAINER_OPTIONS_AS_JSON]`.

It has no `__main__` guard and defines its own module, as such scripts do.
"""

import json
import os
import signal
import sys
from pathlib import Path

import lightning as L
from torch.utils.data import DataLoader

from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from tests import toys

folder = Path(sys.argv[1])
# A shell starts a background command, and so perhaps these tests, with Ctrl-C ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


class Model(toys.Noting):
    def on_train_start(self):
        self.diary.write(self.global_rank, pid=os.getpid(), world=self.trainer.world_size)


options = {"devices": 2, "max_epochs": -1} | json.loads(sys.argv[2] if len(sys.argv) > 2 else "{}")
callbacks = [BackgroundAUPR(toys.loader()), BestCheckpoint(folder / "run")]
trainer = L.Trainer(strategy="kan_ps", accelerator="cpu", logger=False, callbacks=callbacks, **options)
trainer.fit(Model(folder), DataLoader(toys.numbered(400), 4, shuffle=True))
