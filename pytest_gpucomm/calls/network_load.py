"""Keeps the network between the hosts full: every rail at once, in both directions, with every byte verified.

The hosts are paired as in `rounds.py`, and each rank keeps its link to its partner full for its share of the time. The
two ranks of a pair must stop after the same message. So they work in bursts, and after each burst they swap their
timings and both derive the next burst's message size and length from the slower timing. No other rank is involved.

Under load a NIC may be slow only because a switch above it is oversubscribed. So the slowest NICs are then timed again,
one at a time while the rest of the network is idle, each with two peers that were not slow themselves.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator

from pytest_gpucomm.calls.adapter import Adapter
from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.calls.model import Batch, Call
from pytest_gpucomm.calls.ring import SLOT_GAP
from pytest_gpucomm.calls.rounds import Rounds
from pytest_gpucomm.calls.sustained import SLOTS, SustainedEngine
from pytest_gpucomm.evidence import Exchange, Load, ledger
from pytest_gpucomm.machine.network_rates import PEERS_ALONE, Nic, nic_timings
from pytest_gpucomm.machine.rates import VERY_SLOW
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.payload import Sweep
from pytest_gpucomm.transports.group import Group
from pytest_gpucomm.units import KiB, MiB

# The seconds for which each NIC is kept full. If no error occurs in 8 s at 400 Gb/s, the bit error rate is below 1e-12
# with 95% confidence.
SECONDS = {"quick": 1.0, "standard": 8.0, "full": 30.0}
# At most this many slow NICs are timed again alone, so that the test's length does not grow with the cluster.
MOST_TIMED_ALONE = 4

_SMALLEST, _LARGEST = 64 * KiB, 64 * MiB  # messages
_FEWEST_MESSAGES = 4  # in a burst
_MESSAGE_SECONDS = 0.01  # A message lasts about this long, so that the time which Python adds to each does not count.
_SHORTEST_SECONDS = 0.3  # A shorter burst gives no reliable rate.
# Each meeting of two ranks gets this many payload rounds, so that a later meeting does not repeat the data.
_ROUNDS_OF_DATA = 2**24

_COLLECTIVE_SIZES = {"quick": 4 * MiB, "standard": 128 * MiB, "full": 512 * MiB}
_LARGEST_HOST_COLLECTIVE = 16 * MiB  # A CPU checks far more slowly than a GPU.
_TIMED_CALLS = 4
# nccl-tests multiplies the buffer's size by this factor and by (n - 1) / n, for the bytes that cross each rank's link.
_BUS_FACTORS = {"all_reduce": 2, "all_to_all": 1}


class NetworkLoad(Rounds):
    """One rank's part in loading the network. `machine` is its host, which has the models of its NICs."""

    def __init__(self, group: Group, sweep: Sweep, memory: str, machine: Topology) -> None:
        super().__init__(group, sweep, memory, every_pair=False)
        # A rank may sit out a round. The rounds last long enough for the rank that takes part least.
        busy_rounds = min(Counter(rank for partners in self.rounds for rank in partners).values(), default=1)
        asked = SECONDS[sweep.payloads.level] if group.soak_seconds is None else group.soak_seconds
        # All the rounds together, including those that a rank sits out, may take at most half of the timeout.
        seconds = min(min(asked, group.timeout / 4) / busy_rounds, group.timeout / 2 / max(len(self.rounds), 1))
        self._seconds = max(seconds, _SHORTEST_SECONDS)
        self._patience += self._seconds
        self._room = SLOTS * (_LARGEST + SLOT_GAP)
        self._models = {port.name: port.model for port in machine.ports}

    def _exchange(self, record: Exchange, number: int) -> None:
        if number < len(self.rounds):
            record.load = self._keep_full(record, number, self._seconds)
        else:
            alone = self._keep_full(record, number, max(self._seconds / 4, _SHORTEST_SECONDS))
            record.rate_alone = alone.bytes_checked / alone.seconds

    def _keep_full(self, record: Exchange, number: int, seconds: float) -> Load:
        """Exchange with the sender of `record` for at least `seconds`, and return what this rank received."""
        peer, round = record.src, (1 + number) * _ROUNDS_OF_DATA
        self._engine.larger_of(peer, 0)  # The library connects, which must not be timed.
        size, count, total = MiB, _FEWEST_MESSAGES, Load()
        elapsed = -1.0  # The first burst only measures the link.
        while elapsed < seconds:
            load, damage = self._engine.keep_exchanging(peer, size, count, round)
            self._damage += damage
            record.failure = "damaged" if damage else record.failure
            record.bytes_verified += load.bytes_checked - load.errors * size
            nanoseconds = self._engine.larger_of(peer, math.ceil(load.seconds * 1e9))
            total += load if elapsed >= 0 else Load(errors=load.errors, wrong_bytes=load.wrong_bytes)
            elapsed = elapsed + nanoseconds / 1e9 if elapsed >= 0 else 0
            rate, round = load.bytes_checked / nanoseconds * 1e9, round + count
            size = min(max(1 << int(rate * _MESSAGE_SECONDS).bit_length(), _SMALLEST), _LARGEST)
            # A switch's buffers make a short burst look fast, so a burst is at most 16 times as long as the last.
            wanted = min((seconds - elapsed) * rate, 16 * load.bytes_checked)
            count = max(math.ceil(wanted / size), _FEWEST_MESSAGES)
        return total

    def _after_rounds(self) -> None:
        """Time the slowest NICs alone. Collective."""
        group, own = self._group, ledger.current
        everyones = group.gather((own.nic, self._models.get(own.nic), own.exchanges), self._progress)
        nics = [Nic(group.hosts[rank], name or str(rank)) for rank, (name, _, _) in enumerate(everyones)]
        models = {nic: model for nic, (_, model, _) in zip(nics, everyones, strict=True)}
        exchanges = [each for _, _, received in everyones for each in received]
        plan = group.allgather(list(_pairs_to_time(exchanges, nics, models)), self._progress)[0]
        for number, pairs in enumerate(plan, len(self.rounds)):
            self._deadline = time.monotonic() + self._patience
            for peer in (a + b - group.rank for a, b in pairs if group.rank in (a, b)):
                self._meet(peer, number)
            self._deadline += self._patience
            if not self._all_ranks_finished(not self._unfinished):
                return


def _pairs_to_time(
    exchanges: list[Exchange], nics: list[Nic], models: dict[Nic, str | None]
) -> Iterator[list[tuple[int, int]]]:
    """Yield the pairs of ranks to time together, while the rest of the network is idle.

    Each list holds the pairs between one very slow NIC and one peer host, without the peer's slow NICs. Each very slow
    NIC gets a list for up to `PEERS_ALONE` peer hosts.
    """
    timings = nic_timings(exchanges, nics, models)
    slow = {each.nic for each in timings if each.is_slow}
    for suspect in [each.nic for each in timings if each.rate < VERY_SLOW * each.reference][:MOST_TIMED_ALONE]:
        by_peer = defaultdict(list)
        for each in exchanges:
            if nics[each.dst] == suspect and nics[each.src] not in slow:
                by_peer[nics[each.src].host].append((each.src, each.dst))
        yield from list(by_peer.values())[:PEERS_ALONE]


def measure_bus_bandwidth(library: object, name: str, group: Group, sweep: Sweep, memory: str) -> None:
    """Check the collective `name` on all ranks, and record its bus bandwidth as nccl-tests defines it. Collective."""
    __tracebackhide__ = True
    operation, ranks = COLLECTIVES[name], tuple(range(group.size))
    nbytes = _COLLECTIVE_SIZES[sweep.payloads.level]
    nbytes = min(nbytes, _LARGEST_HOST_COLLECTIVE) if memory == "host" else nbytes
    size = nbytes // group.size // 16 * 16 if operation.block_per_rank else nbytes
    dtype = "float32" if operation.reduces else None
    starts = [slot * (nbytes + SLOT_GAP) for slot in range(1 + _TIMED_CALLS)]
    batch = Batch(
        tuple(Call(operation, ranks, size, at, at, round=slot, dtype=dtype, op="sum") for slot, at in enumerate(starts))
    )
    engine = SustainedEngine(Adapter(library), group, sweep, memory, memory)
    seconds = engine.time_batch(batch) / _TIMED_CALLS
    ledger.current.bus_bandwidth = batch.calls[0].span / seconds * _BUS_FACTORS[name] * (group.size - 1) / group.size
    group.barrier(engine.progress)
    sweep.finish()
