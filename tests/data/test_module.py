import pickle
import random
import sys

import lightning as L
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_kan.data import DataError, TableDataModule
from lightning_kan.data.preprocessing import Preprocessing

N = 400
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*LeafSpec")


@pytest.fixture
def frame():
    return pd.DataFrame(
        {"row": np.arange(N), "noise": np.random.default_rng(0).normal(size=N), "label": np.arange(N) % 10 // 9}
    )


def rows_of(loader, data):
    """The row numbers that a loader yields, decoded from the first feature."""
    zero, one = data.preprocessing.transform(pd.DataFrame({"row": [0, 1], "noise": 0}))[:, 0]
    x = torch.cat([batch if isinstance(batch, torch.Tensor) else batch[0] for batch in loader])
    return ((x[:, 0] - zero) / (one - zero)).round().long().tolist()


def restored(data, source, **options):
    other = TableDataModule(source, **options)
    other.load_state_dict(data.state_dict())
    return other


class Recorder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(2, 1)
        self.validated = []

    def forward(self, x):
        return self.linear(x)

    def training_step(self, batch):
        return (self(batch[0])[:, 0] - batch[1]).square().mean()

    def validation_step(self, batch):
        self.validated.append(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_hold_out_is_stratified_and_seeded(frame):
    data = TableDataModule(frame, "label", val_fraction=0.25)
    train, val = rows_of(data.train_dataloader(), data), rows_of(data.val_dataloader(), data)
    assert sorted(train + val) == list(range(N))
    assert train != sorted(train)
    assert (len(val), frame.label[val].sum()) == (100, 10)
    assert not data.has_test_split
    assert rows_of(data.test_dataloader(), data) == list(range(N))
    for seed in (0, 1):
        other = TableDataModule(frame, "label", val_fraction=0.25, seed=seed)
        assert (rows_of(other.val_dataloader(), other) == val) == (seed == 0)


def test_held_out_rows_do_not_shape_the_preprocessing(frame):
    x = torch.cat([x for x, _ in TableDataModule(frame, "label").train_dataloader()])
    torch.testing.assert_close(x.mean(dim=0), torch.zeros(2))
    torch.testing.assert_close(x.std(dim=0, correction=0), torch.ones(2))


def test_global_random_state_is_left_alone(frame):
    def states():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    data = TableDataModule(frame, "label")
    data.train_dataloader(), data.val_dataloader()
    assert states() == before


@pytest.mark.parametrize("seed", range(5))
def test_rare_labels_get_positives_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    y = np.zeros((N, 6))
    y[rng.random(y.shape) < 0.2] = np.nan
    for label, count in enumerate([2, 2, 3, 5, 40, 150]):
        y[rng.choice(N, count, replace=False), label] = 1
    data = TableDataModule(rng.normal(size=(N, 2)), y, seed=seed)
    train, val = (next(iter(loader))[1] for loader in (data.train_dataloader(), data.val_dataloader()))
    assert (train == 1).any(dim=0).all()
    assert (val == 1).any(dim=0).all()
    assert 50 <= len(val) <= 70
    assert train.isnan().sum() + val.isnan().sum() == np.isnan(y).sum()


def test_split_column(frame):
    data = TableDataModule(frame.assign(part=np.repeat(["Train", "training ", "VALID", "test"], 100)), "label", "part")
    assert data.has_test_split
    assert data.state_dict() == {}
    assert sorted(rows_of(data.train_dataloader(), data)) == list(range(200))
    assert rows_of(data.val_dataloader(), data) == list(range(200, 300))
    assert rows_of(data.test_dataloader(), data) == list(range(300, 400))
    assert rows_of(data.predict_dataloader(), data) == list(range(400))


def test_split_column_without_validation_rows(frame):
    data = TableDataModule(frame.assign(part=np.repeat(["train", "test"], 200)), "label", "part")
    val = rows_of(data.val_dataloader(), data)
    assert len(val) == 30
    assert sorted(rows_of(data.train_dataloader(), data) + val) == list(range(200))


def test_a_fitted_preprocessing_supplies_target_and_split(frame):
    marked = frame.assign(part=np.repeat(["train", "train", "val", "test"], 100))
    data = TableDataModule(marked, "label", "part")
    data.train_dataloader()
    assert rows_of(restored(data, marked).test_dataloader(), data) == list(range(300, 400))
    assert rows_of(restored(data, frame).val_dataloader(), data) == list(range(N))
    unlabelled = restored(data, frame.drop(columns="label"))
    assert rows_of(unlabelled.predict_dataloader(), data) == list(range(N))
    with pytest.raises(DataError, match="lacks the target column 'label'"):
        unlabelled.test_dataloader()


def test_validate_from_a_checkpoint_finds_the_rows_of_the_fit(frame, tmp_path):
    frame.to_csv(tmp_path / "t.csv", index=False)
    trained, trainer = Recorder(), L.Trainer(max_epochs=1, num_sanity_val_steps=0, **QUIET)
    trainer.fit(trained, TableDataModule(tmp_path / "t.csv", "label", seed=7, val_fraction=0.3))
    trainer.save_checkpoint(tmp_path / "t.ckpt")

    def validated(source):
        model = Recorder()
        L.Trainer(**QUIET).validate(model, TableDataModule(source), ckpt_path=tmp_path / "t.ckpt", weights_only=True)
        return torch.cat(model.validated)

    assert torch.equal(validated(tmp_path / "t.csv"), torch.cat(trained.validated))
    assert len(validated(frame.assign(noise=-frame.noise))) == N


def test_training_on_another_table_holds_out_and_records_its_rows(frame):
    data = TableDataModule(frame, "label")
    data.train_dataloader()
    later = restored(data, frame[:200], seed=3)
    later.setup("fit")
    val = rows_of(later.val_dataloader(), data)
    assert sorted(rows_of(later.train_dataloader(), data) + val) == list(range(200))
    assert rows_of(restored(later, frame[:200]).val_dataloader(), data) == val


def test_setup_reads_nothing(tmp_path):
    data = TableDataModule(tmp_path / "absent.csv", "label")
    data.setup("fit")
    with pytest.raises(DataError, match="not found"):
        data.train_dataloader()


def test_setting_a_preprocessing_encodes_again_only_if_it_differs(frame):
    data = TableDataModule(frame, "label")
    x = data.train_dataloader().dataset.x
    data.preprocessing = Preprocessing.from_state_dict(data.preprocessing.state_dict())
    assert data.val_dataloader().dataset.x is x
    data.preprocessing = other = TableDataModule(frame[:100], "label").preprocessing
    assert torch.equal(data.test_dataloader().dataset.x, other.transform(frame))


def test_a_pickle_carries_the_encoded_rows_once_and_no_raw_data():
    x = np.random.default_rng(0).normal(size=(2000, 50))
    data = TableDataModule(x, x[:, 0] > 1)
    expected = next(iter(data.val_dataloader()))
    pickled = pickle.dumps(data)
    assert len(pickled) < 1.2 * x.size * 4
    copy = pickle.loads(pickled)
    copy.setup("fit")
    copy.load_state_dict(data.state_dict())
    torch.testing.assert_close(next(iter(copy.val_dataloader())), expected)
    assert len(copy.train_dataloader().dataset) + len(expected[0]) == len(copy.test_dataloader().dataset) == 2000


def test_a_pickle_does_not_read_the_file_again(frame, tmp_path):
    frame.to_parquet(tmp_path / "t.parquet")
    data = TableDataModule(tmp_path / "t.parquet", "label")
    pickle.dumps(data)
    expected = rows_of(data.val_dataloader(), data)
    (tmp_path / "t.parquet").unlink()
    copy = pickle.loads(pickle.dumps(data))
    assert rows_of(copy.val_dataloader(), data) == expected
    assert not copy.has_test_split


def test_loaders_can_be_rebuilt_with_another_sampler(frame):
    data = TableDataModule(frame, "label", batch_size=64)
    loader = data.train_dataloader()
    assert [len(y) for _, y in loader] == [64] * 5 + [20]
    shares = []
    for rank in range(2):
        batches = BatchSampler(DistributedSampler(loader.dataset, 2, rank), 32, drop_last=False)
        shares += rows_of(DataLoader(loader.dataset, batch_sampler=batches, collate_fn=loader.collate_fn), data)
    assert sorted(shares) == sorted(rows_of(loader, data))
    torch.testing.assert_close(loader.dataset[5], tuple(part[0] for part in loader.dataset.__getitems__([5])))


SOURCES = {
    "Arrow": lambda frame: (pa.Table.from_pandas(frame), "label"),
    "position": lambda frame: (frame.to_numpy(), np.int64(2)),
    "arrays": lambda frame: (frame.to_numpy()[:, :2], frame.label.to_numpy()),
    "column of labels": lambda frame: (frame.to_numpy()[:, :2], frame[["label"]].to_numpy()),
    "tensors": lambda frame: (torch.tensor(frame.to_numpy()[:, :2], requires_grad=True), torch.tensor(frame.label)),
    "lists": lambda frame: (frame.to_numpy()[:, :2].tolist(), frame.label.tolist()),
    "series left in its frame": lambda frame: (frame, frame.label),
    "frames with default names": lambda frame: (
        pd.DataFrame(frame.to_numpy()[:, :2]),
        pd.DataFrame(frame.label.values),
    ),
    "nullable types": lambda frame: (frame.convert_dtypes(), "label"),
}


@pytest.mark.parametrize("form", SOURCES)
def test_sources_in_memory_agree(frame, form):
    x, y = next(iter(TableDataModule(*SOURCES[form](frame)).test_dataloader()))
    assert (x.dtype, x.shape) == (torch.float32, (N, 2))
    assert torch.equal(y, torch.tensor(frame.label, dtype=torch.float32))
    assert torch.equal(x, TableDataModule(frame, "label").preprocessing.transform(frame))


def test_glob_targets_keep_their_training_order(frame):
    table = frame.drop(columns="label").assign(**{"NR-a": frame.label, "NR-b": frame.row % 2, "NR-c": 0})
    data = TableDataModule(table, "NR-*", ignore_columns="NR-c")
    assert data.preprocessing.target_names == ["NR-a", "NR-b"]
    reordered = restored(data, table.drop(columns="NR-c").iloc[:, ::-1], target="NR-*")
    np.testing.assert_array_equal(reordered.test_dataloader().dataset.y, table[["NR-a", "NR-b"]])


@pytest.mark.parametrize(
    ("argument", "names"),
    [
        ("1", ["1"]),
        ("yes", ["yes"]),
        ("a: b", ["a: b"]),
        ("[yes,label]", ["yes", "label"]),
        ("['1',-1]", ["1", "a: b"]),
    ],
)
def test_command_line(frame, tmp_path, monkeypatch, argument, names):
    monkeypatch.setattr(sys, "argv", ["program"])
    frame.assign(**dict.fromkeys(["1", "yes", "a: b"], frame.label)).to_csv(tmp_path / "t.csv", index=False, sep=":")
    arguments = [f"--data.path={tmp_path / 't.csv'}", f"--data.target={argument}", "--data.csv.delimiter=:"]
    cli = LightningCLI(Recorder, TableDataModule, run=False, args=arguments, seed_everything_default=False)
    assert cli.datamodule.preprocessing.target_names == names
    saved = cli.parser.parse_string(cli.parser.dump(cli.config))
    assert saved.data.target == cli.config.data.target


def marked(frame, parts):
    return TableDataModule(frame.assign(part=parts), "label", "part")


MISTAKES = {
    "no target is given": lambda frame: TableDataModule(frame),
    "position 3.*3 columns": lambda frame: TableDataModule(frame, 3),
    "could be a name or a position": lambda frame: TableDataModule(frame.rename(columns={"label": 1}), 1),
    "400 rows but target has 399": lambda frame: TableDataModule(frame.to_numpy(), frame.label[1:]),
    r"shaped \(400,\)": lambda frame: TableDataModule(frame.row.to_numpy(), frame.label),
    "no feature columns": lambda frame: TableDataModule(frame, "label", ignore_columns=["row", "noise"]),
    "ignore_columns column 'nose'.*'noise'": lambda frame: TableDataModule(frame, "label", ignore_columns="nose"),
    "more than one column named 'row'": lambda frame: TableDataModule(frame[["row", "row", "label"]], "label"),
    "'part' has 'tset' in data row 400": lambda frame: marked(frame, ["train"] * 399 + ["tset"]),
    "'part' is empty in data row 400": lambda frame: marked(frame, ["train"] * 399 + [None]),
    "no row as train": lambda frame: marked(frame, "test"),
    "only one class, '0'": lambda frame: marked(frame, np.where(frame.label, "val", "train")),
    "no positives among the 5 validation": lambda frame: marked(frame, ["val"] * 5 + ["train"] * 395),
    "val_fraction is 15": lambda frame: TableDataModule(frame, "label", val_fraction=15),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(frame, message):
    with pytest.raises(DataError, match=message):
        MISTAKES[message](frame).train_dataloader()
