import runpy

import numba
import pytest

PROGRAM = """
from lightning_kan._core.jit import compiled

@compiled
def double(x):
    return 2 * x
"""


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_compiled_anew_and_then_serves_again(tmp_path, monkeypatch, pattern):
    def cache_hits():
        double = runpy.run_path(str(source), run_name=__name__)["double"]
        assert double(2) == 4
        return double.stats.cache_hits.total()

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    (source := tmp_path / "kernels.py").write_text(PROGRAM)
    cache_hits()
    (file,) = tmp_path.rglob(pattern)
    file.write_bytes(b"")
    assert [cache_hits(), cache_hits()] == [0, 1]
