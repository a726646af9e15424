"""Loads LightGBM, and asks its C library for its parameters' names, its sample of rows and its running predictions."""

import ctypes
import difflib
import functools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_kan._core import internals

_NETWORK = ("num_machines", "machines", "machine_list_filename", "local_listen_port", "time_out", "pre_partition")
_COLUMNS = ("num_class", "categorical_feature", "label_column", "weight_column", "ignore_column", "group_column")
_DECIDED_BY = dict.fromkeys(_NETWORK, "Trainer") | dict.fromkeys(_COLUMNS, "table")


def lightgbm() -> Any:
    try:
        import lightgbm
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("BoostedTrees needs LightGBM: pip install 'lightning-kan[boosting]'") from error
    return lightgbm


@functools.cache
def native() -> ctypes.CDLL:
    """Return the shared library that the Python package has loaded."""
    return internals.lightgbm_library(lightgbm())


@functools.cache
def _main_names() -> dict[str, str]:
    text, length = ctypes.create_string_buffer(1 << 20), ctypes.c_int64()
    native().LGBM_DumpParamAliases(ctypes.c_int64(len(text)), ctypes.byref(length), text)
    return {alias: name for name, aliases in json.loads(text.value).items() for alias in (name, *aliases)}


def rows_for_bins(rows: int, parameters: Mapping[str, Any]) -> np.ndarray:
    """Return the rows from which LightGBM would choose its bins, if one process had them all."""
    names = ("seed", "data_random_seed", "bin_construct_sample_cnt")
    text = " ".join(f"{name}={parameters[name]}" for name in names if name in parameters).encode()
    total, count = ctypes.c_int32(min(rows, 2**31 - 1)), ctypes.c_int32()
    native().LGBM_GetSampleCount(total, text, ctypes.byref(count))
    chosen = np.empty(count.value, np.int32)
    native().LGBM_SampleIndices(total, text, ctypes.c_void_p(chosen.ctypes.data), ctypes.byref(count))
    return chosen[: count.value].astype(np.int64)


def held_out_predictions(booster: Any, outputs: int) -> np.ndarray:
    """Return what a booster keeps for its validation rows (n, outputs). From Python, that costs its own metric too."""
    handle, count = internals.lightgbm_handle(booster), ctypes.c_int64()
    failed = native().LGBM_BoosterGetNumPredict(handle, 1, ctypes.byref(count))
    found = np.empty(count.value)
    if failed or native().LGBM_BoosterGetPredict(handle, 1, ctypes.byref(count), ctypes.c_void_p(found.ctypes.data)):
        raise lightgbm().basic.LightGBMError(native().LGBM_GetLastError().decode())
    return found.reshape(outputs, count.value // outputs).T


def by_main_names(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return parameters under their main names. Raises ValueError for one that is unknown, or is ours to set."""
    known, found = _main_names(), {}
    for given, value in parameters.items():
        if given == "class_weight":
            raise ValueError("class_weight is scikit-learn's: give scale_pos_weight, or the table's sample_weight")
        if known.get(given) == "categorical_feature":
            raise ValueError(f"{given!r} follows from the table: text is categorical, and so are its text_columns")
        if (name := known.get(given)) is None:
            usable = [alias for alias, main in known.items() if main not in _DECIDED_BY]
            hint = "".join(f"; did you mean {close!r}?" for close in difflib.get_close_matches(given, usable, 1, 0.8))
            raise ValueError(f"LightGBM has no parameter {given!r}{hint}")
        if name in found:
            raise ValueError(f"{given!r} and another parameter both stand for {name!r}: give one")
        if name in _DECIDED_BY:
            raise ValueError(f"{given!r} follows from the {_DECIDED_BY[name]}: leave it out")
        found[name] = value
    return found
