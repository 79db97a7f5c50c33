"""The rounds in which hosts exchange checked messages, two hosts at a time.

A bad host shows only by failing with several partners. So an exchange that hangs or raises is given up after a
deadline, and the rounds go on. The adapter needs `exchange(dst, src, peer)`, whose handle has `done()`. It may also
have `give_up(peer)`, which keeps an unfinished exchange from holding up the exchanges with other ranks.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from math import inf

from pytest_gpucomm.calls.adapter import Adapter
from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.calls.engine import CallEngine
from pytest_gpucomm.calls.model import Batch, Call
from pytest_gpucomm.calls.promises import CollectivePromises
from pytest_gpucomm.calls.schedules.collectives import each_size
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.calls.sustained import SustainedEngine
from pytest_gpucomm.calls.transfers import EXCHANGE
from pytest_gpucomm.channel import PeerLeft
from pytest_gpucomm.evidence import Exchange, ledger
from pytest_gpucomm.payload import Corruption, Sweep
from pytest_gpucomm.transports.group import Group
from pytest_gpucomm.units import KiB, MiB

ROUNDS = 3  # With an odd number of hosts, each host sits one round out, and still meets two others.

_SIZES = {"quick": [7, 64 * KiB - 1, 4 * MiB + 13]}
_SIZES["standard"] = _SIZES["full"] = [*_SIZES["quick"], 16 * MiB]
# The exchanges of one round get this share of the test's timeout, and the wait for the other ranks gets as much again.
# Three rounds that hang therefore still end within the timeout.
_SHARE_OF_TIMEOUT = 1 / 8


class _Overdue(Exception):
    """A round's time is over."""


def host_rounds(hosts: int, *, every_pair: bool) -> list[list[tuple[int, int]]]:
    """Return the pairs of each round, as in a round-robin tournament."""
    circle = hosts if hosts % 2 else hosts - 1
    rounds = []
    for centre in range(circle if every_pair else min(circle, ROUNDS)):
        pairs = [((centre - step) % circle, (centre + step) % circle) for step in range(1, circle // 2 + 1)]
        rounds.append(pairs if hosts % 2 else [*pairs, (centre, circle)])
    return rounds


def pairings(
    hosts: Sequence[str], rails: Sequence[int], *, every_pair: bool, left_out: Collection[str] = ()
) -> list[dict[int, int]]:
    """Return each round as a map from a rank to its partner. `hosts` and `rails` have an entry for each rank.

    A rank only meets ranks on its own rail, because rails need not route to each other. All rails follow the same
    pairing of hosts, so that a failure on one rail can be compared with the other rails. If a host has no rank on a
    rail, its partner is left over. The ranks that are left over on a rail meet each other. If their number is odd,
    the rank with the most meetings so far sits out. If a rank has still met no peer at the end, one round is added.
    """
    numbers = {host: number for number, host in enumerate(dict.fromkeys(h for h in hosts if h not in left_out))}
    on_rails: dict[int, dict[int, int]] = defaultdict(dict)  # each rail's ranks, by the number of their host
    for rank, (host, rail) in enumerate(zip(hosts, rails, strict=True)):
        if host in numbers:
            on_rails[rail][numbers[host]] = rank
    meetings: Counter[int] = Counter()

    def pair_up(host_pairs: list[tuple[int, int]]) -> dict[int, int]:
        partners: dict[int, int] = {}
        for ranks in on_rails.values():
            pairs = [(ranks[a], ranks[b]) for a, b in host_pairs if a in ranks and b in ranks]
            left_over = sorted(set(ranks.values()).difference(*pairs), key=lambda rank: (meetings[rank], rank))
            for a, b in *pairs, *zip(left_over[::2], left_over[1::2], strict=False):
                partners[a], partners[b] = b, a
        meetings.update(partners.keys())
        return partners

    rounds = list(map(pair_up, host_rounds(len(numbers), every_pair=every_pair)))
    if any(not meetings[rank] for ranks in on_rails.values() if len(ranks) > 1 for rank in ranks.values()):
        rounds.append(pair_up([]))
    return rounds


def rail_of(rails: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return the ranks that are on the same rail as `rank`."""
    return tuple(each for each, rail in enumerate(rails) if rail == rails[rank])


class Rounds:
    """One rank's part in the rounds, on `memory`. With `every_pair`, every two hosts meet at level `full`.

    Attributes:
        rounds: The result of `pairings`.
        partners: This rank's partners in all rounds.
    """

    def __init__(self, group: Group, sweep: Sweep, memory: str, *, every_pair: bool = True) -> None:
        every_pair &= sweep.payloads.level == "full"
        self.rounds = pairings(group.hosts, group.rails, every_pair=every_pair, left_out=group.left_out)
        self.partners = [partners[group.rank] for partners in self.rounds if group.rank in partners]
        if not self.partners and (host := group.hosts[group.rank]) not in group.left_out:
            ledger.current.note(f"some ranks of {host} met no peer, because no other host has a GPU on their rails")
        self._group, self._sweep = group, sweep
        # A known-bad host uses host memory, because the host's GPU may be the broken part.
        self._memory = "host" if group.hosts[group.rank] in group.left_out else memory
        self._sizes = _SIZES[sweep.payloads.level]
        self._room = self._sizes[-1]  # the bytes in each of the two buffers
        self._patience = group.timeout * _SHARE_OF_TIMEOUT
        self._deadline = inf
        self._damage: list[Corruption] = []
        self._unfinished: list[str] = []

    def run(self, library: object) -> None:
        """Run every round through the library's adapter. Collective.

        Raises:
            AssertionError: An exchange hung or raised an error.
            Corruption: Every exchange finished, but one was damaged.
        """
        __tracebackhide__ = True
        self._engine = SustainedEngine(Adapter(library), self._group, self._sweep, self._memory, self._memory)
        self._engine.progress = self._progress
        self._engine.allocate(self._room)
        self._sweep.payloads.get().fill(self._engine.src)  # The kernels compile before any round's time runs.
        self._group.barrier(self._progress)
        stalls = 0
        for number, partners in enumerate(self.rounds):
            if stalls == ROUNDS:
                ledger.current.note(f"the hosts were paired no further after {ROUNDS} rounds in which a pair hung")
                break
            self._deadline = time.monotonic() + self._patience
            done = self._group.rank not in partners or self._meet(partners[self._group.rank], number)
            self._deadline += self._patience
            stalls += not self._all_ranks_finished(done)
        if not stalls:
            self._deadline = time.monotonic() + self._patience
            self._after_rounds()
        if self._unfinished:  # Any damage is already recorded in the ledger, so it need not be raised too.
            raise AssertionError("\n".join(self._unfinished))
        self._sweep.hold(*self._damage)
        self._sweep.finish()

    def _after_rounds(self) -> None:
        """Do what a subclass has left to do once every rank has finished every round."""

    def _progress(self) -> None:
        if time.monotonic() > self._deadline:
            raise _Overdue(f"it was not done within {self._patience:g} s")
        if self._engine.adapter.progress:
            self._engine.adapter.progress()

    def _all_ranks_finished(self, finished: bool) -> bool:
        """Return whether all ranks finished the round. A rank that is stuck in a library is not waited for."""
        try:
            return all(self._group.allgather(finished, self._progress))
        except (_Overdue, PeerLeft):  # A rank that left reports its own failure.
            return False

    def _meet(self, peer: int, number: int) -> bool:
        """Exchange messages with one rank in round `number`, and return whether all arrived, damaged or not."""
        rank, hosts = self._group.rank, self._group.hosts
        ledger.current.exchanges.append(record := Exchange(peer, rank))
        try:
            self._exchange(record, number)
        except Exception as error:  # Each library has errors of its own.
            record.failure = "hung" if isinstance(error, _Overdue) else "broke"
            ends = f"{hosts[rank]} and {hosts[peer]} (rank {peer})"
            self._unfinished.append(f"the exchange between {ends} {record.failure}: {error}")
            if self._engine.adapter.has("give_up"):
                self._engine.adapter.target.give_up(peer)
            self._engine.allocate(self._room)  # The library may still write to the old buffers.
            return False
        return True

    def _exchange(self, record: Exchange, number: int) -> None:
        """Exchange each size with the sender of `record`, and add to the record what arrived."""
        hosts, ranks = self._group.hosts, (record.dst, record.src)
        description = f"from {hosts[record.src]} to {hosts[record.dst]}"
        for round, size in enumerate(self._sizes, 1 + number * len(self._sizes)):
            damage = self._engine.run_batch(Batch((Call(EXCHANGE, ranks, size),), description=description), round)
            self._damage += damage
            record.failure = "damaged" if damage else record.failure
            record.bytes_verified += 0 if damage else size


def all_gather_everywhere(library: object, group: Group, sweep: Sweep, memory: str, *, by_rail: bool = False) -> None:
    """Check an all-gather of each of the level's sizes over all ranks, or `by_rail` over each rail. Collective.

    A collective that fails does not show which rank it could not reach. So where the library can make exchanges, the
    hosts first meet in pairs.
    """
    __tracebackhide__ = True
    if hasattr(library, "exchange"):
        Rounds(group, sweep, memory, every_pair=False).run(library)
    ranks = longest = tuple(range(group.size))
    if by_rail:
        rails = group.rails
        ranks, longest = rail_of(rails, group.rank), max((rail_of(rails, rails.index(n)) for n in set(rails)), key=len)
        if len(ranks) < 2:  # This rank has no peer on its rail, so it only keeps step with the longest rail.
            ranks = longest
    payloads = sweep.payloads
    work = Workload(CollectivePromises(), COLLECTIVES["all_gather"], len(longest), payloads, payloads.sizes())
    batches = (
        replace(each, calls=tuple(replace(call, ranks=ranks) for call in each.calls)) for each in each_size(work)
    )
    CallEngine(Adapter(library), group, sweep, memory, memory).run(batches)
