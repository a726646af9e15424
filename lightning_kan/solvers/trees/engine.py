"""LightGBM's own data-parallel learner (Ke and others, 2017), one round a step, with the rows split."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_kan._core.partition import even_part
from lightning_kan.data.batches import TableRows
from lightning_kan.data.encoding.sparse import EncodedSparse
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.matrix import Communicator
from lightning_kan.matrix.planner import Needs
from lightning_kan.solvers.engine import (
    Engine,
    Job,
    Options,
    Progress,
    Size,
    State,
    number,
    pack_json,
    relative_fall,
    unpack_json,
)
from lightning_kan.solvers.supervised import Examples, measure
from lightning_kan.solvers.trees import columns
from lightning_kan.solvers.trees.library import held_out_predictions, lightgbm, rows_for_bins
from lightning_kan.solvers.trees.network import Network

_NOT_LIGHTGBMS = ("tolerance", "memory", "memory_slack")
_FOR_SEVERAL_RANKS = ("num_machines", "tree_learner")
_SAMPLING = re.compile(r".*fraction.*|extra_trees|boosting|data_sample_strategy|use_quantized_grad")
# The training loss takes a tenth as long as a round, so after the first few it is worked out only now and then.
_ROUNDS_BETWEEN_LOSSES = 10


def parameters_in(options: Options) -> dict[str, Any]:
    """Return LightGBM's own among a solver's options."""
    return {name: value for name, value in options.items() if name not in _NOT_LIGHTGBMS and value is not None}


def as_outputs(predictions: np.ndarray, fitted: Preprocessing) -> Tensor:
    """Turn LightGBM's probabilities into logits. Its raw scores are not that under every objective and booster."""
    outputs = torch.from_numpy(predictions)
    if fitted.task == "regression":
        return outputs
    return outputs.clamp(min=1e-300).log_() if fitted.classes else outputs.clamp(1e-300, 1 - 2**-53).logit_()


class TreesEngine(Engine):
    """Trains one booster for each target. With fewer rows than ranks, every rank fits all of them alone."""

    calm_steps = 2

    @staticmethod
    def needs(size: Size, ranks: int, options: Options) -> Needs:
        given, own = parameters_in(options), -(-size.rows // ranks)
        bins, sampled = given.get("max_bin", 255), min(size.rows, given.get("bin_construct_sample_cnt", 200_000))
        in_a_row, all_bins = size.columns, size.columns * min(bins, size.rows)
        if size.entries is not None:  # With its index, an entry takes about as much as two dense values.
            in_a_row, all_bins = -(-2 * size.entries // size.rows), min(all_bins, size.entries + 2 * size.columns)
        held = {
            # LightGBM keeps them by column, and where that is faster by row as well.
            "the rows and their bins": own * in_a_row * (8 + size.targets * (2 if bins < 256 else 4)),
            "the gradients and scores": own * size.targets * 64,
            "the sample for the bins": sampled * in_a_row * 17,
            "the histograms": size.targets * given["num_leaves"] * all_bins * 16,
        }
        return Needs(held)

    def __init__(self, examples: Examples, job: Job) -> None:
        self._examples, self._job, self.rows = examples, job, len(examples.train)
        self._communicator = communicator = job.communicator if self.rows >= job.communicator.size else Communicator()
        fitted = examples.preprocessing
        job.make_plan(Size(self.rows, fitted.width, examples.entries, targets=len(fitted.targets)))
        self._samples = any(map(_SAMPLING.fullmatch, parameters_in(job.options)))
        self._parameters = self._parameters_for_lightgbm()
        self._network, self.signature = Network(communicator), examples.signature()
        self._validates_alone = len(examples.val) < communicator.size

    def start(self, state: State | None) -> None:
        self._models: list[str | None] = [None] * len(self._examples.preprocessing.targets)
        self._loss, self._loss_round = math.inf, 0
        self._grown: list[list[int]] = []
        """After each round, the rounds that have added trees to each booster."""
        if state is not None:
            self._models, self._grown = unpack_json(state["models"]), state["grown"].tolist()
            self._loss, self._loss_round = float(state["loss"]), int(state["loss_round"])
        self._boosters: list[Any] = []
        with self._job.communicator.together():
            self._sets, self._masses = self._datasets()

    def step(self) -> Progress:
        with _as_value_error(), self._network.connected():
            for booster in self._boosters:
                booster.update()
            if not self._boosters:
                self._first_round()
        self._grown.append([booster.current_iteration() for booster in self._boosters])
        # Where rows or features are drawn, a round with no split may be followed by one with some.
        stuck, loss, change = self._grown[-2:-1] == self._grown[-1:], None, math.nan
        if (rounds := len(self._grown)) <= _ROUNDS_BETWEEN_LOSSES or rounds % _ROUNDS_BETWEEN_LOSSES == 0:
            if (loss := self._training_loss()) != self._loss:
                # Some objectives, such as Poisson's, drop a constant, and can be negative.
                change = relative_fall(abs(self._loss), abs(loss)) / (rounds - self._loss_round)
            self._loss, self._loss_round = loss, rounds
        metrics, score = measure(self._examples, self._validation_outputs())
        return Progress(loss, 0.0 if stuck and not self._samples else change, metrics, score)

    def final_objective(self) -> float | None:
        return self._training_loss() if self._boosters else None

    def state(self) -> State:
        models = [booster.model_to_string(num_iteration=-1) for booster in self._boosters] or self._models
        losses = {"loss": number(self._loss), "loss_round": number(self._loss_round)}
        return {"models": pack_json(models), "grown": torch.from_numpy(np.array(self._grown, np.int64))} | losses

    def _features(self, rows: TableRows, which: slice | Tensor) -> Any:
        """Return some rows as LightGBM is given them: an array, or a CSR matrix if they are sparse."""
        if isinstance(rows.x, EncodedSparse) and not rows.x.background.any():
            from scipy.sparse import csr_matrix

            return csr_matrix(rows.x.entries[rows.rows[which].numpy()])
        return self._examples.features(rows, which).numpy()

    def _parameters_for_lightgbm(self) -> dict[str, Any]:
        job, classes, ranks = self._job, self._examples.classes, self._communicator.size
        is_regression = self._examples.preprocessing.task == "regression"
        usual = "regression" if is_regression else "multiclass" if classes else "binary"
        given = columns.for_columns_of_x(parameters_in(job.options), self._examples.preprocessing)
        for name in ("num_iterations", "early_stopping_round", "metric"):
            given.pop(name, None)
        parameters = {"objective": usual, "seed": job.seed, "num_threads": torch.get_num_threads(), "verbosity": -1}
        parameters |= given | ({"num_class": classes} if classes else {})
        if ranks > 1:
            if str(given.get("linear_tree")).lower() in ("true", "1"):
                raise ValueError("LightGBM grows linear trees on one process only: use devices=1")
            if "feature" in str(given.get("tree_learner")):
                raise ValueError("the ranks split the rows, not the features: make tree_learner 'data' or 'voting'")
            learner = "voting" if "voting" in str(given.get("tree_learner")) else "data"
            parameters |= {"num_machines": ranks, "pre_partition": True, "tree_learner": learner}
        if given.get("device_type") in ("cuda", "gpu"):
            parameters.setdefault("gpu_device_id", job.communicator.device.index or 0)
        return parameters

    def _datasets(self) -> tuple[list[tuple[Any, Any]], list[float]]:
        """Return for each target this rank's training and validation `Dataset`, and the first's total weight."""
        lgb, examples, ranks, rank = lightgbm(), self._examples, self._communicator.size, self._communicator.rank
        alone = {name: value for name, value in self._parameters.items() if name not in _FOR_SEVERAL_RANKS}
        fitted = examples.preprocessing
        about = {"feature_name": columns.feature_names(fitted), "categorical_feature": [*columns.categories(fitted)]}
        bins = self._common_bins(about, alone) if ranks > 1 else None
        part = even_part(len(examples.train), ranks, rank)
        held = slice(None) if self._validates_alone else even_part(len(examples.val), ranks, rank)
        x, x_held = self._features(examples.train, part), self._features(examples.val, held)
        labels = *examples.labels(examples.train, part), examples.labels(examples.val, held)[0]
        sets, masses = [], []
        for y, weights, y_held in zip(*(each.T.numpy() for each in labels), strict=True):
            weight = None if (weights == 1).all() else weights.copy()
            train = lgb.Dataset(x, y.copy(), reference=bins, weight=weight, params=alone, **about)
            sets.append((train, lgb.Dataset(x_held, y_held.copy(), reference=train, params=alone, **about)))
            masses.append(float(weights.sum()))
            if ranks > 1:  # An objective's complaint about one rank's labels must reach all.
                with _as_value_error():
                    lgb.Booster(alone, lgb.Dataset(np.zeros((len(y), 1), np.float32), y.copy(), params=alone))
        return sets, masses

    def _common_bins(self, about: dict[str, Any], parameters: dict[str, Any]) -> Any:
        """Return a `Dataset` with bins for all ranks. Were each to bin its own rows, the trees would depend on them."""
        rows = torch.from_numpy(rows_for_bins(self.rows, parameters))
        sample = self._features(self._examples.train, rows)
        return lightgbm().Dataset(sample, np.zeros(len(rows)), params=parameters, **about).construct()

    def _first_round(self) -> None:
        lgb = lightgbm()
        for (train, held), model in zip(self._sets, self._models, strict=True):
            earlier = None if model is None else lgb.Booster(model_str=model)
            booster = lgb.train(self._parameters, train, 1, [held], init_model=earlier, keep_training_booster=True)
            self._boosters.append(booster)

    def _training_loss(self) -> float:
        """Return the sum over the targets of LightGBM's own figure for its objective, which is a weighted mean."""
        pairs = zip(self._boosters, self._masses, strict=True)
        own = [booster.eval_train()[0][2] * mass if mass else 0.0 for booster, mass in pairs]
        sums, masses = np.reshape(self._communicator.reduce_numbers([*own, *self._masses]), (2, -1))
        return float((sums / masses).sum())

    def _validation_outputs(self) -> Tensor:
        found = [held_out_predictions(booster, self._examples.classes or 1) for booster in self._boosters]
        outputs = as_outputs(np.concatenate(found, 1), self._examples.preprocessing)
        return outputs if self._validates_alone else self._communicator.all_gather(outputs)


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except lightgbm().basic.LightGBMError as error:
        raise ValueError(f"LightGBM: {str(error).strip()}") from error
