"""The contract across processes, which the CPU tests and the device tests both hold."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.ranks import free_port
from tests.solvers import cases


def run_job(folder, processes, names, **options):
    """Start the processes as `num_nodes` machines or else as devices, and return the notes of all but the last."""
    for name in names:
        case = cases.CASES[name]
        cases.fit(case.solver(), case.data(), max_steps=3).trainer.save_checkpoint(folder / f"{name}-alone.ckpt")
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
    meeting |= {"LIGHTNING_KAN_SECRET": "made up"} if "num_nodes" in options else {}
    command = [sys.executable, "-m", "tests.solvers.job", str(folder), json.dumps(options | {"names": list(names)})]
    jobs = []
    try:
        for rank in map(str, range(processes)):
            place = (
                {"NODE_RANK": rank} if "num_nodes" in options else {"LOCAL_RANK": rank, "WORLD_SIZE": str(processes)}
            )
            variables = os.environ | meeting | place | {"TEST_PROCESS": rank}
            jobs.append(subprocess.Popen(command, env=variables, cwd=Path(__file__).parents[2]))
        assert [job.wait(280) for job in jobs[:-1]] == [0] * (processes - 1)
    finally:
        for job in jobs:
            job.kill()
            job.wait()
    return [json.loads((folder / f"notes-{rank}.json").read_text()) for rank in range(processes)]


def check(folder, notes, name):
    case = cases.CASES[name]

    def loaded(which):
        return type(case.solver()).load_from_checkpoint(folder / f"{name}-{which}.ckpt", map_location="cpu")

    for which, steps in (("stopped", 3), ("resumed", 6)):
        assert [own[f"{name}-{which}"] for own in notes] == [steps] * len(notes)
        cases.assert_same(case, loaded(which), cases.fit(case.solver(), case.data(), max_steps=steps))
    cases.assert_same(case, loaded("three"), loaded("stopped"))
    resumed = cases.fit(case.solver(), case.data(), max_steps=6, ckpt_path=folder / f"{name}-three.ckpt")
    cases.assert_same(case, resumed, loaded("resumed"))
    assert np.isfinite(loaded("tiny").objective)
    for own in notes:
        assert case.complaint in own[f"{name}-bad"]
        assert own[f"{name}-bad"].startswith("DataError")
        assert "ZeroDivisionError: a fault in a callback" in own[f"{name}-raised"]
