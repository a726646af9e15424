"""Exports a trained model with its preprocessing, to ONNX or `torch.export`, for use without this package."""

import copy
import json
import warnings
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from lightning_kan._core.files import PathName, as_path, replacing
from lightning_kan._lightning.zero import refuse_split_weights
from lightning_kan.data.encoding.encoders import DAY, Numeric, Ordinal, Timestamp
from lightning_kan.data.encoding.scaling import CLIP
from lightning_kan.data.io.values import needs_float64
from lightning_kan.data.preprocessing import Preprocessing
from lightning_kan.models.module import KANModule

__all__ = ["Standalone", "export_model"]

_CATEGORY_FORM = "Unicode NFKC, without padding, in lower case (casefold); a whole number has no sign '+' and no '.0'"
_EXACT_FORM = "Exactly as written, with its case and padding"
_METADATA = ("inputs", "categories", "category_form", "spellings", "outputs")
# The constants that `_Encoder` holds for each column of x.
_OF_NUMBERS, _OF_DATES = ("mean", "factor", "single", "reach"), ("day", "second")
_OF_CATEGORIES = ("low", "high", "index", "if_inside", "if_outside")


class Standalone(nn.Module):
    """A trained model with its preprocessing, as one float32 module of stock operators.

    It maps raw rows (n, len(inputs)) to what `predict_proba` or `predict` returns.

    Args:
        model: A fitted `KANClassifier` or `KANRegressor`, which is copied.

    Attributes:
        inputs: The name of each column of the rows. A number is in its own units, a date in seconds since 1970 in UTC,
            and a category is its index in `categories`. NaN is a missing cell, and any other index an unseen category.
        categories: For each text column, its categories in the form that `category_form` describes.
        category_form: How to spell a cell before it is looked up among them.
        spellings: For each text column, the index of each cell that the training table wrote in another way.
        outputs: The targets or classes, if the model knows their names.
        dtype: The type in which to give the rows. It is float32 unless that would round a column noticeably.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning_kan import KANRegressor, TableDataModule
        >>> x, model = torch.arange(120.0).view(40, 3), KANRegressor(backend="plain")
        >>> Trainer(max_steps=1, accelerator="cpu", barebones=True).fit(model, TableDataModule(x, x.sum(1)))
        >>> Standalone(model)(x[:5]).shape
        torch.Size([5])
    """

    def __init__(self, model: KANModule) -> None:
        super().__init__()
        if model.network is None:
            raise ValueError(f"this {type(model).__name__} has no weights yet: fit it, or use load_from_checkpoint")
        refuse_split_weights(model)
        self._model = copy.deepcopy(model).to("cpu", torch.float32).requires_grad_(False)
        self._encoder = None if model.preprocessing is None else _Encoder(model.preprocessing)
        self.inputs = self._encoder.inputs if self._encoder else [f"x{i}" for i in range(model.network_plan.widths[0])]
        self.categories = self._encoder.categories if self._encoder else {}
        self.category_form = _EXACT_FORM if self._encoder and self._encoder.exact else _CATEGORY_FORM
        self.spellings = self._encoder.spellings if self._encoder else {}
        self.outputs = model.output_names
        self.dtype = torch.float64 if self._encoder and self._encoder.needs_float64 else torch.float32
        self.eval()

    def forward(self, rows: Tensor) -> Tensor:
        return self._model.inverse_link(self._model(rows if self._encoder is None else self._encoder(rows)))

    def program(self, dtype: torch.dtype | None = None) -> torch.export.ExportedProgram:
        """Return this module as a `torch.export` program, for any number of rows of type `dtype`."""
        example = torch.zeros(3, len(self.inputs), dtype=dtype or self.dtype)
        return torch.export.export(self, (example,), dynamic_shapes=({0: torch.export.Dim("rows")},))


def export_model(model: KANModule, path: PathName, dtype: torch.dtype | None = None) -> Standalone:
    """Write a model to a file as a `Standalone`, and return that.

    Its `inputs`, `categories`, `category_form`, `spellings` and `outputs` are stored as JSON: in ONNX as the metadata
    `lightning_kan`, and otherwise as the extra file of that name.

    Args:
        model: A fitted `KANClassifier` or `KANRegressor`.
        path: An `.onnx` file, or a `.pt2` file for `torch.export.load`. It may be an fsspec URL.
        dtype: The type of the rows (n, len(inputs)) that the file takes. By default, `Standalone.dtype`.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from lightning_kan import KANRegressor, TableDataModule
        >>> x, model = torch.arange(120.0).view(40, 3), KANRegressor(backend="plain")
        >>> Trainer(max_steps=1, accelerator="cpu", barebones=True).fit(model, TableDataModule(x, x.sum(1)))
        >>> export_model(model, "model.pt2").inputs
        ['x0', 'x1', 'x2']
    """
    path = as_path(path)
    if (suffix := path.suffix.lower()) not in (".onnx", ".pt2"):
        raise ValueError(f"'{path}' must end in .onnx, or in .pt2 for torch.export")
    if suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript"))):
        raise ModuleNotFoundError("writing ONNX needs onnx and onnxscript: pip install 'lightning-kan[onnx]'")
    alone = Standalone(model)
    program = alone.program(dtype)
    layout = json.dumps({name: getattr(alone, name) for name in _METADATA})
    with replacing(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec")
        if suffix == ".pt2":
            torch.export.save(program, file, extra_files={"lightning_kan": layout})
        else:
            converted = torch.onnx.export(program, input_names=["rows"], output_names=["scores"], verbose=False)
            assert converted is not None
            converted.model.metadata_props["lightning_kan"] = layout
            file.write(converted.model_proto.SerializeToString())
    return alone


class _Encoder(nn.Module):
    """`Preprocessing.transform` as arithmetic: each column of x is a function of one column of the raw rows."""

    def __init__(self, fitted: Preprocessing) -> None:
        super().__init__()
        self.inputs: list[str] = []
        self.categories: dict[str, list[str]] = {}
        self.spellings: dict[str, dict[str, int]] = {}
        self.needs_float64 = self.exact = False
        # For each column of x: its source; its value for a gap; and the constants of the terms in `forward`.
        columns: list[dict[str, float]] = []
        for feature in fitted.features:
            first = len(self.inputs)
            if isinstance(feature, Numeric):
                self.inputs += feature.names[: len(feature.mean)]
                for i, (mean, scale) in enumerate(zip(feature.mean, feature.scale, strict=True)):
                    columns.append({"source": first + i, "mean": mean, "factor": scale and 1 / scale})
                    columns[-1] |= {"single": feature.single, "reach": feature.reach if i in feature.tailed else CLIP}
                    self.needs_float64 |= bool(scale) and not feature.single and needs_float64(mean, scale)
                columns += [{"source": first + i, "if_missing": 1} for i in feature.gaps]
                continue
            self.inputs.append(feature.column)
            if isinstance(feature, Timestamp):
                day, second = divmod(feature.usual, DAY)
                columns.append({"source": first, "day": 1, "if_missing": day})
                columns.append({"source": first, "second": 1, "if_missing": second})
                columns += [{"source": first, "if_missing": 1}] * feature.gap
                self.needs_float64 = True
                continue
            self.categories[feature.column] = feature.categories
            self.exact = feature.exact
            if isinstance(feature, Ordinal):
                self.spellings[feature.column] = feature.spellings
                known = {
                    "low": 0,
                    "high": len(feature.categories) - 1,
                    "if_missing": float("" in feature.categories[:1]),
                }
                columns.append({"source": first, **known, "if_inside": 1, "index": 1})
                continue
            for i, category in enumerate(feature.categories):
                columns.append({"source": first, "low": i, "high": i, "if_inside": 1, "if_missing": not category})
            if feature.other:
                beyond = {"low": 0, "high": len(feature.categories) - 1, "if_outside": 1}
                columns.append({"source": first, **beyond, "if_missing": "" not in feature.categories})
        columns += [{}] * (fitted.width - len(columns))  # The fold of a row that is no training row is 0.
        self._has_tails = any(isinstance(feature, Numeric) and feature.tailed for feature in fitted.features)
        self._has_dates = any(isinstance(feature, Timestamp) for feature in fitted.features)
        for name in ("source", *_OF_NUMBERS, *_OF_DATES, *_OF_CATEGORIES, "if_missing"):
            values = torch.tensor([column.get(name, 0) for column in columns], dtype=torch.float64)
            self.register_buffer(
                name, values.long() if name == "source" else values.bool() if name == "single" else values
            )

    def forward(self, rows: Tensor) -> Tensor:
        of = dict(self.named_buffers())
        cells = rows.index_select(1, of["source"])
        cells = torch.where(of["single"], cells.float().double(), cells.double())
        scores = (cells - of["mean"]) * of["factor"]
        numbers = scores.minimum(of["reach"]).maximum(-of["reach"])
        if self._has_tails:  # `outliers.compress_tails`, without log1p, which ONNX lacks.
            excess = (scores - numbers).abs()
            numbers = (numbers + scores.sign() * ((excess + 1).log() + 1).log()).clamp(-CLIP, CLIP)
        if self._has_dates:
            days = (cells / DAY).floor()
            numbers = numbers + days * of["day"] + (cells - days * DAY) * of["second"]
        inside = (cells >= of["low"]) & (cells <= of["high"])
        marks = torch.where(inside, of["if_inside"] + cells * of["index"], of["if_outside"])
        return torch.where(cells.isnan(), of["if_missing"], numbers + marks).float()
