import os
import selectors
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.channel.hub import Contribution, Hub
from pytest_gpucomm.channel.peers import named
from pytest_gpucomm.channel.wire import Wire
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.system import shareable_memory


def on_ranks(hosts, function):
    """What `function` returns on each rank."""
    hub, pairs = Hub(len(hosts)), [[Wire(end) for end in socket.socketpair()] for _ in hosts]
    with selectors.DefaultSelector() as selector, ThreadPoolExecutor(len(hosts)) as threads:
        ranks = [threads.submit(function, Peers(rank, hosts, theirs)) for rank, (_, theirs) in enumerate(pairs)]
        for rank, (ours, _) in enumerate(pairs):
            selector.register(ours.socket, selectors.EVENT_READ, rank)
        while not all(rank.done() for rank in ranks):
            for key, _ in selector.select(0.01):
                for rank, answer in hub.arrive(key.data, pairs[key.data][0].receive()).items():
                    pairs[rank][0].send(answer)
    return [rank.result() for rank in ranks]


def test_allgather_and_broadcast_carry_large_objects():
    def exchange(peers):
        return peers.allgather(bytes([peers.rank]) * 3_000_000), peers.broadcast(peers.rank, root=2)

    assert on_ranks("aaa", exchange) == [([bytes([rank]) * 3_000_000 for rank in range(3)], 2)] * 3


def test_a_rank_gets_only_the_objects_that_it_names():
    def exchange(peers):
        return peers.fetch(f"of {peers.rank}", range(peers.rank))

    assert on_ranks("aaa", exchange) == [{}, {0: "of 0"}, {0: "of 0", 1: "of 1"}]


def test_a_published_object_can_be_looked_up_while_a_barrier_completes():
    def exchange(peers):
        look_up, found = peers.publish(f"of {peers.rank}"), []

        def progress():
            started.set()
            time.sleep(0.1)  # The barrier's answer arrives before that of the look-up.
            found.append(look_up(1))

        if peers.rank:
            started.wait()
        peers.barrier(None if peers.rank else progress)
        return found[:1]

    started = threading.Event()
    assert on_ranks("aa", exchange) == [["of 1"], []]


def test_progress_runs_while_a_rank_waits():
    calls = []

    def wait(peers):
        while peers.rank and len(calls) < 3:
            os.sched_yield()
        peers.barrier(lambda: calls.append(peers.rank))

    on_ranks("aa", wait)
    assert calls[:3] == [0, 0, 0]


def test_every_rank_gets_every_descriptor():
    def share(peers):
        with open(shareable_memory(1), "wb", buffering=0) as own:
            own.write(bytes([peers.rank]))
            return [os.pread(fd, 1, 0)[0] for fd in peers.share_fd(own.fileno())]

    assert on_ranks("aaa", share) == [[0, 1, 2]] * 3
    with pytest.raises(Unavailable, match="found 2 hosts"):
        on_ranks("ab", share)


def test_torch_gets_one_port_and_the_places_on_each_host():
    envs = on_ranks("aba", Peers.torch_env)
    assert [env["LOCAL_RANK"] + env["LOCAL_WORLD_SIZE"] for env in envs] == ["02", "01", "12"]
    assert len({env["MASTER_PORT"] for env in envs}) == 1


def test_a_barrier_in_a_teardown_does_not_release_one_in_a_test():
    hub, barrier = Hub(2), Contribution(1, "barrier", b"")
    hub.advance(1, 2, dropping_out=True)
    assert hub.arrive(1, barrier) == {}
    assert {rank: answer.absent for rank, answer in hub.arrive(0, barrier).items()} == {0: [1]}


def test_a_rank_that_was_refused_is_not_blamed():
    hub, barrier = Hub(3), Contribution(1, "barrier", b"")
    hub.advance(1, 2, dropping_out=False)
    hub.arrive(2, barrier)
    hub.advance(2, 2, dropping_out=True)
    assert hub.arrive(0, barrier)[0].absent == [1]


def test_ranks_are_named_in_runs():
    assert [named([1]), named([3, 0, 2, 4, 7, 8])] == ["rank 1", "ranks 0, 2-4, 7, 8"]
