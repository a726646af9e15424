import json
import subprocess
import sys

import pytest

from lightning_kan import KANClassifier
from tests import toys

pytestmark = pytest.mark.timeout(240)

PROGRAM = """
import json, sys
from pathlib import Path
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning_kan import KANClassifier
from lightning_kan.callbacks import BackgroundAUPR, BestCheckpoint
from tests import toys

torch.manual_seed(0)
folder, seven_rows = Path(sys.argv[1]), toys.loader(7, 2, seed=1)
callbacks = [BackgroundAUPR(), BestCheckpoint(folder), EarlyStopping("val/aupr", mode="max", patience=2)]
trainer = toys.trainer(strategy="ddp", devices=3, max_epochs=-1, callbacks=callbacks)
trainer.fit(model := KANClassifier([4], learning_rate=0), toys.loader(), seven_rows)
(blocking,) = trainer.validate(model, seven_rows, verbose=False)
scores = [callbacks[0].results[-1].metrics["val/aupr"], blocking["val/aupr"]]
(folder / f"{trainer.global_rank}.json").write_text(json.dumps(scores))
"""


def test_seven_rows_on_three_ranks_give_one_score_and_every_rank_stops_on_it(tmp_path, pytestconfig, monkeypatch):
    (tmp_path / "job.py").write_text(PROGRAM)
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    done = subprocess.run([sys.executable, tmp_path / "job.py", tmp_path], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    expected = toys.sklearn_aupr(KANClassifier.load_from_checkpoint(tmp_path / "best.ckpt"), *toys.rows(7, seed=1))
    assert 0 < expected < 1
    for rank in range(3):
        toys.wait_for((tmp_path / f"{rank}.json").exists, f"rank {rank}")
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == pytest.approx([expected] * 2)
