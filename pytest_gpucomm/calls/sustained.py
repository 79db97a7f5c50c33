"""Calls at a library's full speed, with every byte verified.

`CallEngine.run_batch` leaves the link idle while it fills, poisons and checks. The sustained schedule does none of this
between two calls. It divides the engine's buffers into slots. Each source slot is filled once, with a round of its own.
The calls cycle through the source slots, and through the destination slots, of which there is one fewer. So the data of
a call differs both from the data of the calls just before it and from the data that its destination still holds. That
older data serves as poison.

Several calls are in flight at once. When the oldest call is done, the host starts the next call, and then starts a
background check of the finished call. The host reads the result of that check only just before the destination slot is
used again. So the link does not wait for a check, and a damaged slot is diagnosed before it is overwritten.

All ranks must stop after the same call. So they work in bursts, and after each burst they derive the length of the next
burst from the slowest rank's time. Large calls hide the time that Python, or a switch between processes on one GPU,
adds to each call. But the library's speed is unknown at first. So the first calls are small, and the size then grows as
far as the remaining time allows.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from functools import cache
from typing import Any

from pytest_gpucomm.calls.adapter import wait_for
from pytest_gpucomm.calls.background import GpuChecks, HostChecks, StartedCheck, polled
from pytest_gpucomm.calls.checks import Checker
from pytest_gpucomm.calls.engine import CallEngine
from pytest_gpucomm.calls.memory import alignment_for
from pytest_gpucomm.calls.model import Batch, Call, LocalCall, Part, Site
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.calls.transfers import EXCHANGE
from pytest_gpucomm.device import Buffer, Gpu
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.evidence import MAX_DAMAGE_RECORDS, Arrival, Load, ledger
from pytest_gpucomm.payload import Corruption, Payload, Sweep
from pytest_gpucomm.payload.corruption import stand_for
from pytest_gpucomm.payload.damage import record_damage
from pytest_gpucomm.payload.diagnosis import guard_findings, late
from pytest_gpucomm.payload.reduction import result_terms
from pytest_gpucomm.payload.scanner import Scanner, Tally
from pytest_gpucomm.payload.sweep import Shape
from pytest_gpucomm.units import GiB, KiB, MiB, parse_size

SECONDS = {"quick": 0.1, "standard": 0.3, "full": 0.5}  # for one test, outside a soak
SLOTS = 7  # A library that lags by this many calls goes unnoticed, so it is not a likely length of a queue.
# A library's handshake for a message may queue behind the data of earlier messages. With only a few messages in flight,
# a link between hosts would then be idle between messages.
MOST_SLOTS = 17
SLOT_GAP = 4 * KiB  # between two slots, for their guards

_SPARE_SLOTS = 2  # These destination slots are being checked, and so have no call in flight.
_FIRST_ON_HOST, _LARGEST_ON_HOST = 256 * KiB, 8 * MiB  # NumPy takes too long to fill larger slots.
_FIRST_ON_GPU, _LARGEST_IN_SOAK = 4 * MiB, GiB
_GROWTH_SHARE = 0.25  # of the remaining time, which filling larger slots and their first burst may take
_BURST_SECONDS = 0.5


class SustainedEngine(CallEngine):
    """A call engine that can also keep a link full."""

    def sustain(self, work: Workload[Any]) -> None:
        """Repeat the workload's operation for the level's time, or for the test's share of a soak. Collective.

        For a transfer, every rank sends to the next rank. The report gets the load on each path.

        Raises:
            Corruption: A call was damaged. The first damage is raised once the time is over.
            Unavailable: The only op is an average, a collective overwrites its input, or the memory is too small.
        """
        __tracebackhide__ = True
        seconds = SECONDS[work.level] if self.group.soak_seconds is None else self.group.soak_seconds
        deadline = time.monotonic() + seconds
        batches = self._set_up_slots(work)
        is_ordered = work.operation.caller != "sender" or work.operation.is_put or work.promises.ordered
        damage: list[Corruption] = []
        with self.adapter.arrays.on_stream(self._stream) if self.adapter.arrays else nullcontext():
            while batches:
                ring = _Ring(self, batches[0], SLOTS, self._round, is_ordered)
                self._round += SLOTS
                with ring.registered():
                    batches = self._run_bursts(ring, batches, deadline)
                damage += ring.damage
        self.group.barrier(self.progress)  # Every rank has now ended its registrations.
        if damage:
            stand_for(damage[0], damage)
            raise damage[0]

    def _run_bursts(self, ring: "_Ring", batches: list[Batch], deadline: float) -> list[Batch]:
        """Repeat the first of the batches until the deadline, or until a larger batch is better. Collective.

        Return the batches from that larger batch on, or no batch at the deadline.
        """
        __tracebackhide__ = True
        count, is_timed = SLOTS, False  # In the first burst, the library may connect and register memory.
        while True:
            duration = ring.run(count, is_timed=is_timed).seconds / count
            own = duration, ring.seconds_to_fill, time.monotonic() - deadline, not (is_timed or ring.has_kept_inputs())
            everyones = self.group.allgather(own, self.progress)
            duration, seconds_to_fill, overdue, has_lost_inputs = map(max, zip(*everyones, strict=True))
            if has_lost_inputs:
                raise Unavailable("needs a collective that leaves its input unchanged, found that the input changed")
            time_left = -overdue
            if is_timed and time_left < SLOTS * duration:
                return []
            # At worst, the time to fill the slots and the time of a call both grow in proportion to the size.
            factor = _GROWTH_SHARE * time_left / (seconds_to_fill + SLOTS * duration)
            if (fitting := sum(batch.size <= factor * ring.batch.size for batch in batches)) > 1:
                return batches[fitting - 1 :]
            count, is_timed = max(SLOTS, math.ceil(min(time_left, _BURST_SECONDS) / duration)), True

    def _set_up_slots(self, work: Workload[Any]) -> list[Batch]:
        """Allocate the slots, and return the calls to repeat at each size that fits, smallest first. Collective."""
        if not (exact := [turn for turn, op in enumerate(work.ops) if op != "avg" or not work.operation.reduces]):
            raise Unavailable("needs an op whose result is exact, found only avg")
        ring = [(rank, (rank + 1) % work.ranks) for rank in range(work.ranks)]
        groups = ring if work.operation.is_transfer else [tuple(range(work.ranks))]
        batches = [
            Batch(tuple(work.call(Shape(size), exact[0], ranks=ranks) for ranks in groups), description="at full speed")
            for size in sorted(set(map(work.allowed_size, self._wanted_sizes(work))))
        ]
        room = self.sweep.measure_room(self._memories, [(batches[0].size, SLOTS * _stride(batches[0]))])
        batches = [batch for batch in batches if SLOTS * _stride(batch) <= room]
        self.allocate(SLOTS * _stride(batches[-1]))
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
        ring = _Ring(self, batch, min(self.src.nbytes // _stride(batch), MOST_SLOTS, count + 1), round)
        return ring.run(count), ring.damage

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


def _stride(batch: Batch) -> int:
    """Return the distance between two slots for the batch's calls."""
    call = batch.calls[0]
    return call.span + SLOT_GAP + -(call.span + SLOT_GAP) % alignment_for(call.unit)


def _holds_its_input(part: Part) -> bool:
    buffer, data, offset, _ = part
    if isinstance(data, Payload):
        return data.matches(buffer, offset=offset)
    own_terms = result_terms(data)._replace(ranks=(data.rank,))
    return not Scanner(buffer, None).compare_result(own_terms, offset, 0, buffer.nbytes).wrong


class _Ring:
    """This rank's slots for repeating one batch. A step is one repetition, and steps are numbered from 0.

    Args:
        sources: The number of source slots, 4 or more.
        round: The round of the data in the first source slot.
        is_ordered: Whether receives get their messages in the order of the sends.

    Attributes:
        damage: The first failed checks.
        seconds_to_fill: How long it took to prepare the slots.
    """

    def __init__(
        self, engine: SustainedEngine, batch: Batch, sources: int, round: int, is_ordered: bool = True
    ) -> None:
        started, slots = time.perf_counter(), sources - 1
        self.batch, self.damage = batch, list[Corruption]()
        self._engine, self._round, self._is_ordered = engine, round, is_ordered
        self._sources, self._slots = sources, slots
        self._operation, self._steps_made = batch.calls[0].operation, 0
        # A flush waits for every put in flight, and the messages of an unordered transport could be mixed up.
        self._depth = 1 if self._operation.is_put or not is_ordered else slots - _SPARE_SLOTS
        self._payloads = copy(engine.sweep.payloads)
        self._payloads.relay = None  # A fault is injected before the background check, and not again in the diagnosis.
        self._checker = Checker(engine.group, Sweep(self._payloads))
        self._checker.homes = engine._checker.homes
        self._carve = cache(Buffer.carve)
        self._cycle = [self._lay_out(step) for step in range(slots * sources)]
        for calls in reversed(self._cycle[:sources]):  # Each destination ends with the poison of its first call.
            for local in calls:
                local.prepare()
        outputs = [[part for local in calls for part in local.outputs] for calls in self._cycle[:sources]]
        self._checks: GpuChecks | HostChecks
        if outputs[0] and isinstance(gpu := engine.dst.place, Gpu):
            self._checks = GpuChecks(gpu, slots, [part.buffer.nbytes for part in outputs[0]])
        else:
            self._checks = HostChecks([part for parts in outputs for part in parts])
        self._events = [engine.group.device.event() for _ in range(slots)] if engine._stream else []
        self.seconds_to_fill = time.perf_counter() - started

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Register the slots of a transfer for a `with` block, and give each one-sided call its remote end. Collective.

        The exchange of descriptors also tells each rank that its peers have filled their slots.
        """
        adapter, group = self._engine.adapter, self._engine.group
        calls = [local for calls in self._cycle for local in calls if self._operation.is_transfer]
        own = {buffer: adapter.register(buffer) for buffer in dict.fromkeys(local.values["buf"] for local in calls)}
        exposed = [own[local.values["buf"]] for local in calls if local.is_exposed]
        everyones = group.allgather(exposed, self._engine.progress)
        callers = [local for local in calls if self._operation.is_one_sided and not local.is_exposed]
        for step, local in enumerate(callers):
            local.values["remote"] = everyones[local.values["peer"]][step]
        yield
        adapter.deregister(own.values())  # An error skips this line, since a peer may still be using the slots.

    def run(self, count: int, *, is_timed: bool = True) -> Load:
        """Make `count` more steps, and return what this rank received. If `is_timed`, the report gets the load too."""
        __tracebackhide__ = True
        engine, first = self._engine, self._steps_made
        self._steps_made += count
        loads: dict[Arrival | None, Load] = defaultdict(Load)
        in_flight, checks = deque[list[Any]](), deque[tuple[int, StartedCheck]]()
        started = time.perf_counter()
        for step in range(first, first + count + self._depth):
            done = step - self._depth
            if done >= first:
                self._wait(done, in_flight.popleft())
            if not self._is_ordered:
                engine.group.barrier(engine.progress)
            if step < first + count:
                in_flight.append(self._start(step))
            if checks and checks[0][0] + self._slots == step + 1:  # The next step needs that slot.
                self._judge(*checks.popleft(), loads)
            if self._operation.is_put:  # The targets learn that a put is done, and the senders that a slot is free.
                engine.group.barrier(engine.progress)
            if done >= first and (receiver := self._receiver(done)):
                checks.append((done, self._start_check(done, receiver)))
        for check in checks:
            self._judge(*check, loads)
        seconds = time.perf_counter() - started
        self._check_guards(loads)
        for arrival, load in loads.items():
            if arrival:
                path = ledger.current.path(arrival)
                timed = Load(load.bytes_checked, seconds) if is_timed else Load()
                path.load = (path.load or Load()) + timed + Load(errors=load.errors, wrong_bytes=load.wrong_bytes)
        return sum(loads.values(), Load(seconds=seconds))

    def has_kept_inputs(self) -> bool:
        """Return False if a collective has used its source as scratch space, which the suites allow elsewhere."""
        return self._operation.is_transfer or all(map(_holds_its_input, self._calls(0)[0].inputs))

    def _lay_out(self, step: int) -> list[LocalCall]:
        engine, source = self._engine, step % self._sources

        def src(offset: int, size: int) -> Buffer:
            return self._carve(engine.src, size, source * _stride(self.batch))

        def dst(offset: int, size: int) -> Buffer:
            return self._carve(engine.dst, size, step % self._slots * _stride(self.batch))

        site, calls = Site(self._payloads, engine.group.rank, self._round + source, src, dst), []
        for call in (call for call in self.batch.calls if site.rank in call.ranks):
            local = call.operation.lay_out(call, site)
            if local.inputs == local.outputs:  # The root of a broadcast has one buffer, which must be a source slot.
                local = call.operation.lay_out(call, site._replace(dst=src))
                local.outputs = []
            calls.append(local)
        return calls

    def _calls(self, step: int) -> list[LocalCall]:
        return self._cycle[step % len(self._cycle)]

    def _receiver(self, step: int) -> LocalCall | None:
        """Return the one call of a step in which this rank receives data, if it has such a call."""
        return next((local for local in self._calls(step) if local.outputs), None)

    def _start(self, step: int) -> list[Any]:
        """Start the calls of a step, and return the handles to wait for."""
        engine = self._engine
        handles = engine._other_than_stream([engine.adapter.start(local) for local in self._calls(step)])
        if not engine._stream:
            return handles
        # The stream is done only when all calls in flight are. An event tells when this step is done. PyTorch's
        # `wait()` only makes the stream wait, and so must come before the event.
        wait_for([handle for handle in handles if not hasattr(handle, "done")], engine.progress)
        event = self._events[step % self._slots].record(engine._stream)
        return [*(handle for handle in handles if hasattr(handle, "done")), polled(event)]

    def _wait(self, step: int, handles: list[Any]) -> None:
        __tracebackhide__ = True
        engine = self._engine
        wait_for(handles, engine.progress, engine._places)
        if not self._operation.is_transfer and None in handles:  # A collective may only have queued its work.
            engine.dst.place.synchronize()
        if self._operation.is_put:
            engine._wait(engine.adapter.flush(local.values["peer"] for local in self._calls(step) if local.inputs))

    def _start_check(self, step: int, local: LocalCall) -> StartedCheck:
        if relay := self._engine.sweep.relay:
            for part in local.outputs:
                provenance.delivered(part.buffer, self._checker.credited_path(local, part))
                relay(part.data, part.buffer, part.offset)
        return self._checks.start(step % self._slots, local.outputs)

    def _judge(self, step: int, check: StartedCheck, loads: dict[Arrival | None, Load]) -> None:
        """Record the result of a step's background check."""
        __tracebackhide__ = True
        wait_for([check.handle], self._engine.progress)
        local, tallies = self._receiver(step), check.tallies()
        assert local
        is_clean = not any(tally.wrong for tally in tallies)
        for part, tally in zip(local.outputs, tallies, strict=True):
            load = loads[arrival := self._checker.credited_path(local, part)]
            load.bytes_checked += part.buffer.nbytes
            load.errors += bool(tally.wrong)
            load.wrong_bytes += tally.wrong
            if is_clean:
                ledger.current.passed(part.buffer.nbytes, arrival)
        if is_clean and (home := self._engine.dst.home) is not None:
            ledger.current.checked_on(home)
        if not is_clean and len(self.damage) < MAX_DAMAGE_RECORDS:
            self._diagnose(step, local, tallies)

    def _diagnose(self, step: int, local: LocalCall, tallies: Sequence[Tally]) -> None:
        """Check a damaged call again in the usual way, which names the damage."""
        __tracebackhide__ = True
        for part in local.outputs:
            provenance.cleared(part.buffer)  # The background checks have not kept the record up to date.
        self._checker.check(self.batch, [local])
        if not local.failures:
            part, tally = next(each for each in zip(local.outputs, tallies, strict=True) if each[1].wrong)
            paths = list(filter(None, [self._checker.credited_path(local, part)]))
            findings = [late(tally.start, tally.stop)]
            local.failures.append(record_damage(part.buffer, tally.wrong, findings, part.data.round, paths))
        held = self._round + (step - self._slots) % self._sources
        for failure in self._checker.conclude(self.batch, [local], self._engine.dst, in_stream_order=False):
            if step >= self._slots and any(each.kind == "stale" and each.round == held for each in failure.findings):
                failure.add_note(f"the destination held round {held} before this call, so it may not have been written")
            self.damage.append(failure)
        local.failures = []

    def _check_guards(self, loads: dict[Arrival | None, Load]) -> None:
        """Check the bytes around each destination slot, which keep any damage until the end of a burst."""
        for local in filter(None, map(self._receiver, range(self._slots))):
            buffer = local.values.get("dst", local.outputs[0].buffer)
            if findings := list(guard_findings(Scanner(buffer, None))):
                path = self._checker.credited_path(local, local.outputs[0]) if len(local.outputs) == 1 else None
                loads[path].errors += 1
                if len(self.damage) < MAX_DAMAGE_RECORDS:
                    round = local.outputs[0].data.round
                    self.damage.append(record_damage(buffer, 0, findings, round, [path] if path else []))
                buffer.guarded()
