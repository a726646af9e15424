import math
import resource

import numpy as np
import psutil
import pytest
import torch

from lightning_kan._core.sizes import parse_bytes
from lightning_kan.matrix import MemoryPlanError, RankLostError, memory
from lightning_kan.matrix.blocks import Blocks, is_out_of_memory
from lightning_kan.matrix.planner import Needs, Problem, find_budget, make_plan, plan_together
from tests.ranks import on_ranks, outcomes

pytestmark = pytest.mark.timeout(60)
CPU = torch.device("cpu")
PROBLEM = Problem("Toy", lambda ranks, width: Needs({"the table": 1000 * width // ranks}, 10, 50, 4, 100), "width", 8)


@pytest.mark.parametrize(
    ("text", "count"), [(12, 12), (1e9, 10**9), ("1.5GB", 15 * 10**8), ("2 KiB", 2048), ("3m", 3e6)]
)
def test_sizes_are_read_as_people_write_them(text, count):
    assert parse_bytes(text) == count


@pytest.mark.parametrize(("budget", "block", "cache"), [(8010, 1, 0), (8207, 20, 1), (8800, 50, 50), (10**9, 50, 100)])
def test_the_block_comes_before_the_cache(budget, block, cache):
    plan = make_plan(PROBLEM, 1, budget)
    assert (plan.block_rows, plan.cached_rows, plan.peak) == (block, cache, 8000 + 10 * block + 4 * cache)


def test_the_poorest_rank_refuses_for_all_and_names_what_fits():
    for error in outcomes(3, lambda ranks: plan_together(PROBLEM, ranks, [10**9, 2000, 10**6][ranks.rank])):
        assert isinstance(error, MemoryPlanError)
        assert "needs 2,676 bytes" in str(error)
        assert "width=5, or with 5 devices" in str(error)
    assert on_ranks(2, lambda ranks: plan_together(PROBLEM, ranks, 4100 + 200 * ranks.rank).block_rows) == [10, 30]


def test_ranks_on_one_host_share_what_is_free():
    free = memory.shared_bytes(CPU)
    assert 0 < free <= psutil.virtual_memory().total
    assert on_ranks(4, lambda ranks: find_budget(ranks, CPU, None, 0.5)) == pytest.approx([free / 8] * 4, rel=0.3)


def test_a_limit_on_the_address_space_counts():
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**9, before[1]))
    try:
        assert memory.own_share(CPU, 10**12) == pytest.approx(10**9, rel=0.1)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file")),
        ("4:cpu,memory:/job/step", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_limit_of_a_control_group_above_counts_and_its_file_cache_does_not(tmp_path, line, folder, names):
    (tmp_path / "own").write_text(line)
    for group, limit in (("job", 1000), ("job/step", "max")):
        (place := tmp_path / folder / group).mkdir(parents=True)
        for name, text in zip((*names[:2], "memory.stat"), (limit, 900, f"anon 600\n{names[2]} 300"), strict=True):
            (place / name).write_text(f"{text}\n")
    assert memory.container_room(tmp_path, tmp_path / "own") == [400]


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), lambda: np.empty(2**50)])
def test_real_failures_to_allocate_are_recognised(allocate):
    with pytest.raises((RuntimeError, MemoryError)) as failure:
        allocate()
    assert is_out_of_memory(failure.value)
    assert not is_out_of_memory(RuntimeError("shapes differ"))


@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_unequal_ranks_halve_their_blocks_and_stay_in_step(size):
    totals, limits = [37, 0, 100, 5][:size], [9, 1, math.inf, 2][:size]

    def work(ranks):
        def block(part):
            with ranks.together():
                if part.stop - part.start > limits[ranks.rank]:
                    raise torch.OutOfMemoryError
            return list(range(part.start, part.stop)), ranks.reduce_numbers([part.stop - part.start])[0]

        done = [*Blocks(64).map_together(ranks, totals[ranks.rank], block)]
        return [row for rows, _ in done for row in rows], sum(count for _, count in done)

    assert on_ranks(size, work) == [(list(range(total)), sum(totals)) for total in totals]


def test_a_cache_goes_before_the_block_shrinks_and_one_row_is_the_end():
    tried, caches, blocks = [], [1], Blocks(4)
    blocks.before_halving = lambda: bool(caches and caches.pop())

    def work(part):
        tried.append(part.stop)
        raise MemoryError

    with pytest.raises(MemoryPlanError, match="even for a block of one row"):
        blocks.run(10, work)
    assert tried == [4, 4, 2, 1]


def test_a_rank_that_leaves_fails_the_others_collective():
    results = outcomes(3, lambda ranks: ranks.rank == 1 or ranks.barrier())
    assert [type(result) for result in results] == [RankLostError, bool, RankLostError]
