"""Calls at a library's full speed, with every byte verified.

`CallEngine.run_batch` leaves the link idle while it fills, poisons and checks. The sustained schedule instead repeats
its calls on a `Ring`, which does none of this between two calls.

All ranks must stop after the same call. So they work in bursts, and after each burst they derive the length of the next
burst from the slowest rank's time. Large calls hide the time that Python, or a switch between processes on one GPU,
adds to each call. But the library's speed is unknown at first. So the first calls are small, and the size then grows as
far as the remaining time allows.

After a burst with damage, the ranks check their sources. If a source has changed, the links are not to blame, and the
burst is discarded. A collective may overwrite its `src`, so its sources are from then on filled before every call. For
any other operation, the changed source is the failure.
"""

import math
import time
from contextlib import nullcontext
from typing import Any

from pytest_gpucomm.calls.adapter import wait_for
from pytest_gpucomm.calls.checks import damaged_source
from pytest_gpucomm.calls.engine import CallEngine
from pytest_gpucomm.calls.model import Batch, Call
from pytest_gpucomm.calls.ring import Rig, Ring, slot_stride
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.calls.transfers import EXCHANGE
from pytest_gpucomm.device import Gpu
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.evidence import MAX_DAMAGE_RECORDS, Load, ledger
from pytest_gpucomm.payload import Corruption
from pytest_gpucomm.payload.corruption import stand_for
from pytest_gpucomm.payload.sweep import Shape
from pytest_gpucomm.units import GiB, KiB, MiB, parse_size

SECONDS = {"quick": 0.1, "standard": 0.3, "full": 0.5}  # for one test, outside a soak
# Data that is stale by exactly this many calls looks correct. Queues seldom have 7 entries, so 7 hides few faults.
SLOTS = 7
# A library's handshake for a message may queue behind the data of earlier messages. With only a few messages in flight,
# a link between hosts would then be idle between messages.
MOST_SLOTS = 17

_FIRST_ON_HOST, _LARGEST_ON_HOST = 256 * KiB, 8 * MiB  # NumPy takes too long to fill larger slots.
_FIRST_ON_GPU, _LARGEST_IN_SOAK = MiB, GiB
_GROWTH_SHARE = 0.25  # of the remaining time, which filling larger slots and their first burst may take
_BURST_SECONDS = 0.5


class SustainedEngine(CallEngine):
    """A call engine that can also keep a link full."""

    _refills = False  # whether to fill each source before every call, because the collective overwrites its source

    def sustain(self, work: Workload[Any]) -> None:
        """Repeat the workload's operation for the level's time, or for the test's share of a soak. Collective.

        For a transfer, every rank sends to the next rank. The report gets the load on each path.

        Raises:
            Corruption: A call was damaged. The first damage is raised once the time is over.
            Unavailable: The only op is an average, or the memory is too small.
        """
        __tracebackhide__ = True
        seconds = SECONDS[work.level] if self.group.soak_seconds is None else self.group.soak_seconds
        deadline = time.monotonic() + seconds
        batches = self._set_up_slots(work)
        is_ordered = work.operation.caller != "sender" or work.operation.is_put or work.promises.ordered
        if not is_ordered:
            ledger.current.note("the transport is not ordered, so its rate is that of one message at a time")
        damage: list[Corruption] = []
        with self.adapter.arrays.on_stream(self._stream) if self.adapter.arrays else nullcontext():
            while batches:
                ring = Ring(self._rig, batches[0], SLOTS, self._round, is_ordered=is_ordered, refills=self._refills)
                self._round += SLOTS
                with ring.registered():
                    batches = self._run_bursts(ring, batches, deadline, damage)
        self.group.barrier(self.progress)  # Every rank has now ended its registrations.
        self._free_buffers()
        if damage:
            stand_for(damage[0], damage)
            raise damage[0]

    @property
    def _rig(self) -> Rig:
        parts = self.src, self.dst, self._places, self._stream, self._checker.homes
        return Rig(self.adapter, self.group, self.sweep, self.progress, *parts)

    def _run_bursts(self, ring: Ring, batches: list[Batch], deadline: float, damage: list[Corruption]) -> list[Batch]:
        """Repeat `batches[0]` until the deadline, or until a new ring is needed, and add to `damage`. Collective.

        `batches` is sorted by size. Return the end of that list, starting with the batch that the next ring should
        repeat. At the deadline, return an empty list.
        """
        __tracebackhide__ = True
        count, is_first = SLOTS, True
        while True:
            burst = ring.run(count)
            own = burst.seconds / count, ring.seconds_to_fill, time.monotonic() - deadline, bool(burst.damage)
            everyones = self.group.allgather(own, self.progress)
            duration, seconds_to_fill, overdue, is_damaged = map(max, zip(*everyones, strict=True))
            time_left = -overdue
            # The first burst uses each source once, so the library cannot yet have overwritten what it sent.
            if is_damaged and not is_first and not self._refills and self._has_changed_sources(ring, damage):
                return batches if self._refills or time_left > 0 else []
            burst.record(is_timed=not is_first)  # In the first burst, the library may connect and register memory.
            damage += burst.damage
            if not is_first and time_left < SLOTS * duration:
                return []
            # At worst, the time to fill the slots and the time of a call both grow in proportion to the size.
            factor = _GROWTH_SHARE * time_left / (seconds_to_fill + SLOTS * duration)
            if (fitting := sum(batch.size <= factor * ring.batch.size for batch in batches)) > 1:
                return batches[fitting - 1 :]
            # The second burst is short too, so that little is discarded if the first has overwritten the sources.
            count = SLOTS if is_first else max(SLOTS, math.ceil(min(time_left, _BURST_SECONDS) / duration))
            is_first = False

    def _has_changed_sources(self, ring: Ring, damage: list[Corruption]) -> bool:
        """Return whether a source has changed on any rank. If so, start refilling or add to `damage`. Collective."""
        __tracebackhide__ = True
        changed, operation = ring.changed_sources(), ring.batch.calls[0].operation
        if not any(self.group.allgather(bool(changed), self.progress)):
            return False
        if "src" in operation.parameters:
            self._refills = True
            ledger.current.note(f"{operation.name} overwrites its src, so the link was idle while src was filled again")
        else:
            damage += [failure for part in changed for failure in damaged_source(part)]
        return True

    def _set_up_slots(self, work: Workload[Any]) -> list[Batch]:
        """Allocate the slots, and return the calls to repeat at each size that fits, smallest first. Collective.

        The seed chooses the op, the root or the pattern of the calls.
        """
        turns = [turn for turn in range(work.variants) if work.call(Shape(work.unit), turn).op != "avg"]
        if work.operation.reduces and not turns:
            raise Unavailable("needs sum, max or min in ops, since an average has no exact result, found only avg")
        turn = work.shuffler().choice(turns if work.operation.reduces else range(work.variants))
        neighbors = [(rank, (rank + 1) % work.ranks) for rank in range(work.ranks)]
        groups = neighbors if work.operation.is_transfer else [tuple(range(work.ranks))]
        batches = [
            Batch(tuple(work.call(Shape(size), turn, ranks=ranks) for ranks in groups), description="at full speed")
            for size in sorted(set(map(work.allowed_size, self._wanted_sizes(work))))
        ]
        room = self.sweep.measure_room(self._memories, [(batches[0].size, SLOTS * slot_stride(batches[0]))])
        # NVSHMEM's heap never shrinks, and UCX keeps a peer's freed memory mapped. So leave room for later tests.
        batches[1:] = [batch for batch in batches[1:] if SLOTS * slot_stride(batch) <= room / 2]
        self.allocate(SLOTS * slot_stride(batches[-1]))
        self._checker.homes = self.group.allgather(self.src.home, self.progress)
        return batches

    def _wanted_sizes(self, work: Workload[Any]) -> list[int]:
        """Return the sizes that the calls may grow through. Each is twice the size before it."""
        largest = of_suite = max(map(parse_size, work.sizes), default=1)
        if all(isinstance(place, Gpu) and not place.driver.simulated for place in self._places):
            first, largest = _FIRST_ON_GPU, largest if self.group.soak_seconds is None else _LARGEST_IN_SOAK
        else:
            first, largest = _FIRST_ON_HOST, min(largest, _LARGEST_ON_HOST)
        # Such an adapter may have a fixed pool, with room only for the suite's sizes.
        if self.adapter.has("alloc") and not self.adapter.has("free_memory"):
            largest = min(largest, max(of_suite // (SLOTS + 1), 1))
        return [min(first, largest) << shift for shift in range(max(largest // first, 1).bit_length())]

    def keep_exchanging(self, peer: int, size: int, count: int, round: int) -> tuple[Load, list[Corruption]]:
        """Make `count` exchanges of `size` bytes each way with one rank, which must make the same call.

        The data are those of the rounds from `round` on. Return what this rank received, and the first failed checks.
        """
        __tracebackhide__ = True
        call = Call(EXCHANGE, (self.group.rank, peer), size)
        batch = Batch((call,), description=f"from {self.group.hosts[peer]}, with the link kept full")
        slots = min(self.src.nbytes // slot_stride(batch), MOST_SLOTS, count + 1)
        burst = Ring(self._rig, batch, slots - 1 | 1, round).run(count)  # The number is odd, for the reason at `SLOTS`.
        burst.record()
        return burst.total, burst.damage[:MAX_DAMAGE_RECORDS]

    def larger_of(self, peer: int, own: int) -> int:
        """Swap a number with one rank through the library, and return the larger of the two numbers."""
        src, dst = self.src.carve(8), self.dst.carve(8)
        src.write(own.to_bytes(8, "little"))
        wait_for([self.adapter.target.exchange(dst, src, peer)], self.progress)
        return max(own, int.from_bytes(dst.read(), "little"))

    def time_batch(self, batch: Batch) -> float:
        """Make a batch's calls back to back on all ranks, and check them. Collective.

        Return the seconds that all calls but the first took. The sweep holds any failure.
        """
        __tracebackhide__ = True
        self._set_up([batch])
        calls = self._lay_out(batch, 1)
        for local in calls:
            local.prepare()
        self.group.barrier(self.progress)
        # The ranks leave that barrier at different times. The first call brings them together, and is not timed.
        self._wait([self.adapter.start(calls[0])])
        started = time.perf_counter()
        self._wait([self.adapter.start(local) for local in calls[1:]])
        seconds = time.perf_counter() - started
        self._checker.check(batch, calls)
        self.sweep.hold(*self._checker.conclude(batch, calls, self.dst, in_stream_order=False))
        return seconds
