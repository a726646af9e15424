import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lightning_kan._distributed.transport import Link

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def links():
    pair = [Link(end) for end in socket.socketpair()]
    yield pair
    for link in pair:
        link.close()


def test_large_and_empty_blocks_arrive_whole(links):
    large = np.random.default_rng(0).random(3_000_000)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(links[0].send, {"a": [1, "é"]}, [large, np.empty(0)])
        header, blocks = links[1].receive()
    assert header == {"a": [1, "é"]}
    assert [block.tobytes() for block in blocks] == [large.tobytes(), b""]


@pytest.mark.parametrize("closed", [0, 1])
def test_closing_either_end_wakes_a_waiting_thread(links, closed):
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(links[0].receive)
        links[closed].close()
        with pytest.raises(ConnectionError):
            waiting.result()
