from itertools import combinations
from types import SimpleNamespace

import pytest

from pytest_gpucomm import Corruption, Payloads, Sweep
from pytest_gpucomm.calls.rounds import Rounds, host_rounds, pairings
from pytest_gpucomm.channel.peers import local_ranks
from pytest_gpucomm.evidence import ledger


@pytest.mark.parametrize("hosts", [*range(3, 12), 127, 128])
def test_every_host_meets_two_others_in_three_rounds_and_all_at_full(hosts):
    few, every = (host_rounds(hosts, every_pair=flag) for flag in (False, True))
    assert len(few) == 3
    for pairs in every:
        assert len({host for pair in pairs for host in pair}) == hosts // 2 * 2 == 2 * len(pairs)
    met = {frozenset(pair) for pairs in few for pair in pairs}
    assert all(sum(host in pair for pair in met) >= 2 for host in range(hosts))
    assert sorted(tuple(sorted(pair)) for pairs in every for pair in pairs) == list(combinations(range(hosts), 2))


@pytest.mark.parametrize("hosts", ["ab", "aabbcc", "abcabc", "aaabbc", "aabbccccdddd", "abbccddee"])
def test_a_rank_meets_only_its_own_rail_and_is_left_out_only_if_it_is_alone_there(hosts):
    rails = local_ranks(hosts)
    rounds = pairings(hosts, rails, every_pair=False)
    for partners in rounds:
        assert all(partners[b] == a and rails[a] == rails[b] and hosts[a] != hosts[b] for a, b in partners.items())
    assert set().union(*rounds) == {rank for rank, rail in enumerate(rails) if rails.count(rail) > 1}


@pytest.mark.parametrize("hosts", [8, 9])
def test_every_extra_gpu_meets_a_peer_wherever_the_larger_hosts_are(hosts):
    for larger in (each for count in range(2, hosts) for each in combinations(range(hosts), count)):
        names = [*range(hosts), *larger]
        assert set().union(*pairings(names, local_ranks(names), every_pair=False)) == set(range(len(names)))


class Peers:
    """Plays ranks 1 and 2. What rank 1 sends goes wrong in the given way."""

    def __init__(self, payloads, fault):
        self.payloads, self.fault, self.given_up = payloads, fault, []

    def exchange(self, dst, src, peer):
        fault = self.fault if peer == 1 else None
        if fault == "broke":
            raise OSError("the link is down")
        round = next(round for round in range(10) if self.payloads.get(round, 0).matches(src))
        if fault != "damaged":
            self.payloads.get(round, peer).fill(dst)
        return SimpleNamespace(done=lambda: fault != "hung")

    def give_up(self, peer):
        self.given_up.append(peer)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("hung", AssertionError, r"between a and b \(rank 1\) hung: it was not done within 0.25 s"),
        ("broke", AssertionError, r"between a and b \(rank 1\) broke: the link is down"),
        ("damaged", Corruption, "(?s)the poison is still there.*from b to a"),
    ],
)
def test_a_bad_exchange_fails_the_test_after_the_other_hosts_have_had_their_turn(fault, error, message):
    group = SimpleNamespace(rank=0, size=3, hosts="abc", rails=[0, 0, 0], left_out=[], timeout=2)
    group.barrier, group.allgather = lambda progress: None, lambda own, progress: [own]
    sweep = Sweep(Payloads(1, "quick"))
    with pytest.raises(error, match=message):
        Rounds(group, sweep, "host").run(peers := Peers(sweep.payloads, fault))
    assert {each.src: each.failure for each in ledger.take().exchanges} == {1: fault, 2: ""}
    assert peers.given_up == [1] * (fault != "damaged")
