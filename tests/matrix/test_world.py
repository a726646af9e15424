import re
import subprocess
import sys
from pathlib import Path

import pytest

CHECKS = """
from torch.distributed.device_mesh import init_device_mesh

whole, mesh = x.gather(), init_device_mesh("cpu", (2,))
assert x.counts == [5000, 5000]
torch.testing.assert_close(covariance, whole.T.cov(correction=0))
for uneven in (x.resplit("rows", [1, 9999]), x.resplit("columns", [50, 0])):
    assert torch.equal(uneven.to_dtensor(mesh).full_tensor(), whole)
    assert torch.equal(DistMatrix.from_dtensor(uneven.to_dtensor(mesh)).gather(), whole)
torch.distributed.destroy_process_group()
"""


@pytest.mark.timeout(180)
def test_the_manuals_program_runs_on_the_default_group_and_converts_to_a_dtensor(tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/matrix.md").read_text(), re.S)
    (tmp_path / "gram.py").write_text(program + CHECKS)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = subprocess.run(
        [sys.executable, *launcher, tmp_path / "gram.py"], capture_output=True, text=True, timeout=170
    )
    assert done.returncode == 0, done.stderr
