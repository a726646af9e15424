import pytest
import torch

from lightning_kan._core.buffers import RowBuffer


def test_rows_equal_the_concatenation_and_are_copies():
    parts = [torch.randn(count, 2, dtype=dtype) for count in (0, 3, 1, 40) for dtype in (torch.half, torch.double)]
    rows, expected = RowBuffer(), torch.cat(parts)
    for part in parts:
        rows.add(part)
        part.zero_()
    assert torch.equal(rows.all(), expected)
    with pytest.raises(ValueError, match=r"shaped \(2,\), and another \(1,\)"):
        rows.add(torch.ones(5, 1))
