import importlib.util
import sys
import threading

import numpy as np
import pytest
import torch

from lightning_kan._distributed.launch.payload import read_payload, write_payload
from lightning_kan._distributed.transport.local import open_memory_file


def test_large_data_is_written_once_and_a_workers_changes_stay_its_own():
    tensor, array = torch.rand(1000, 500).bfloat16().repeat(2, 1), np.random.default_rng(0).random((500, 500))
    value = {"views": [tensor, tensor[10:].T, tensor[::2, 3]], "array": array, "small": torch.arange(3)}
    with open_memory_file() as file:
        layout = write_payload(file, value)
        first, second = (read_payload(file.fileno(), layout) for _ in range(2))
    assert sorted(length for _, length in layout[1:]) == [tensor.nbytes, array.nbytes]
    torch.testing.assert_close(first, value, rtol=0, atol=0)
    first["views"][0].zero_()
    first["array"][:] = 0
    assert not first["views"][1].any()
    torch.testing.assert_close(second, value, rtol=0, atol=0)


def test_a_class_from_a_module_that_cannot_be_imported_by_name_travels_whole(tmp_path, monkeypatch):
    (tmp_path / "loose.py").write_text("class Loose:\n    def answer(self):\n        return 42\n")
    spec = importlib.util.spec_from_file_location("loose", tmp_path / "loose.py")
    monkeypatch.setitem(sys.modules, "loose", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    with open_memory_file() as file:
        layout = write_payload(file, module.Loose())
        monkeypatch.delitem(sys.modules, "loose")
        assert read_payload(file.fileno(), layout).answer() == 42


def test_what_cannot_be_pickled_is_named_with_the_way_out():
    with open_memory_file() as file, pytest.raises(TypeError, match=r"_thread.lock.*`setup` hook"):
        write_payload(file, threading.Lock())


@pytest.mark.parametrize("alias", [None, "view", "array", "source"])
def test_the_callers_tensor_moves_into_the_file_only_if_nothing_else_shares_its_memory(alias):
    source = np.ones(2**22, dtype=np.float32)
    tensor = torch.from_numpy(source) if alias == "source" else torch.ones(2**22)
    other = {None: lambda: tensor, "view": lambda: tensor[:9], "array": tensor.numpy, "source": lambda: source}[alias]()
    sent, address = [tensor, tensor[1:]], tensor.data_ptr()
    with open_memory_file() as file:
        write_payload(file, sent)
    assert (tensor.data_ptr() != address) == (alias is None)
    other[1] = 5
    assert (tensor[:3].tolist(), sent[1][:2].tolist()) == ([1, 5, 1], [5, 1])
