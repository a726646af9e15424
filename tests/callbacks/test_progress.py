import io
from contextlib import redirect_stdout

from lightning_kan.callbacks import progress
from tests import toys


class Terminal(io.StringIO):
    def isatty(self):
        return True


def printed(stream, **limits):
    with redirect_stdout(stream):
        trainer = toys.trainer(callbacks=[progress.Progress()], enable_progress_bar=True, **limits)
        trainer.fit(toys.Logistic(), loader := toys.loader())
    return stream.getvalue(), len(loader)


def test_a_terminal_gets_one_bar_for_the_whole_fit():
    text, batches = printed(Terminal(), max_epochs=3)
    assert text.count("\n") == 1
    assert "Epoch 2: 100%" in (last := text.rpartition("\r")[2])
    assert f" {3 * batches}/{3 * batches} " in last


def test_a_log_gets_plain_lines_and_only_when_one_is_due(monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 1e9)
    assert printed(io.StringIO(), max_steps=3)[0] == ""
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    assert printed(io.StringIO(), max_steps=3)[0] == "Training: 2 of 3\nTraining: 3 of 3\n"
