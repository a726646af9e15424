"""LightGBM itself, and the names of its parameters."""

import ctypes
import difflib
import functools
import json
from collections.abc import Mapping
from typing import Any

_FROM_THE_TRAINER = (
    "num_machines",
    "machines",
    "machine_list_filename",
    "local_listen_port",
    "time_out",
    "pre_partition",
)
_FROM_THE_TABLE = ("num_class", "categorical_feature", "label_column", "weight_column", "ignore_column", "group_column")


def lightgbm() -> Any:
    try:
        import lightgbm
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("BoostedTrees needs LightGBM: pip install 'lightning-kan[boosting]'") from error
    return lightgbm


@functools.cache
def native() -> ctypes.CDLL:
    """Return the shared library that the Python package has loaded."""
    from lightning_kan import _private

    return _private.lightgbm_library(lightgbm())


@functools.cache
def _main_names() -> dict[str, str]:
    text, length = ctypes.create_string_buffer(1 << 20), ctypes.c_int64()
    native().LGBM_DumpParamAliases(ctypes.c_int64(len(text)), ctypes.byref(length), text)
    return {alias: name for name, aliases in json.loads(text.value).items() for alias in (name, *aliases)}


def by_main_names(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return parameters under their main names. Raises ValueError for one that LightGBM would ignore, or that is ours."""
    known, found = _main_names(), {}
    for given, value in parameters.items():
        if (name := known.get(given)) is None:
            close = difflib.get_close_matches(given, known, n=1)
            raise ValueError(
                f"LightGBM has no parameter {given!r}" + (f"; did you mean {close[0]!r}?" if close else "")
            )
        if name in found:
            raise ValueError(f"{given!r} and another parameter both stand for {name!r}: give one")
        if name in (*_FROM_THE_TRAINER, *_FROM_THE_TABLE):
            raise ValueError(
                f"{given!r} follows from the {'Trainer' if name in _FROM_THE_TRAINER else 'table'}: leave it out"
            )
        found[name] = value
    return found
