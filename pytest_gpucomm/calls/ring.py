"""Repeats one batch of calls on a ring of buffers, and verifies every byte without making the link wait.

The engine's two buffers are divided into slots. Each source slot is filled once, with data that differs from that of
every other slot. The calls cycle through the source slots, and through the destination slots, of which there is one
fewer. So the data of a call differs both from the data of the calls just before it and from the data that its
destination still holds. That older data serves as poison.

Several calls are in flight at once. When the oldest call is done, the host starts the next call, and then starts a
background check of the finished call. The host reads the result of that check only just before the destination slot is
used again. So the link does not wait for a check, and a damaged slot is diagnosed before it is overwritten.

A wrong result may also come from a source that has changed since it was filled. So the damage that a burst of calls
finds is held back, and the caller records the burst only once it trusts the sources.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pytest_gpucomm.calls.adapter import Adapter, as_cuda_stream, wait_for
from pytest_gpucomm.calls.background import GpuChecks, HostChecks, StartedCheck, polled
from pytest_gpucomm.calls.checks import Checker, holds_its_data
from pytest_gpucomm.calls.memory import alignment_for
from pytest_gpucomm.calls.model import Batch, LocalCall, Part, Site
from pytest_gpucomm.channel.peers import Progress
from pytest_gpucomm.device import Buffer, Gpu, Stream
from pytest_gpucomm.device.place import Place
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.evidence import MAX_DAMAGE_RECORDS, Arrival, Evidence, Load, ledger
from pytest_gpucomm.payload import Corruption, Sweep
from pytest_gpucomm.payload.damage import record_damage
from pytest_gpucomm.payload.diagnosis import guard_findings, late
from pytest_gpucomm.payload.scanner import Scanner, Tally
from pytest_gpucomm.transports.group import Group
from pytest_gpucomm.units import KiB

SLOT_GAP = 4 * KiB  # between two slots, for their guards

_SPARE_SLOTS = 2  # These destination slots are being checked, and so have no call in flight.


class Rig(NamedTuple):
    """The parts of a `CallEngine` that a ring works with. `homes` is as for `Checker`."""

    adapter: Adapter
    group: Group
    sweep: Sweep
    progress: Progress
    src: Buffer
    dst: Buffer
    places: Sequence[Place]
    stream: Stream | None
    homes: list[int | None]


@dataclass
class Burst:
    """What one rank received in a number of steps. `evidence` has the records of `damage`, the first failed checks."""

    loads: dict[Arrival | None, Load] = field(default_factory=lambda: defaultdict(Load))
    damage: list[Corruption] = field(default_factory=list)
    evidence: Evidence = field(default_factory=Evidence)
    seconds: float = 0.0

    @property
    def total(self) -> Load:
        return sum(self.loads.values(), Load(seconds=self.seconds))

    def record(self, *, is_timed: bool = True) -> None:
        """Add the damage and the errors to the test's evidence. If `is_timed`, add the bytes and the seconds too."""
        ledger.current.add(self.evidence)
        for arrival, load in self.loads.items():
            if arrival:
                path = ledger.current.path(arrival)
                timed = Load(load.bytes_checked, self.seconds) if is_timed else Load()
                path.load = (path.load or Load()) + timed + Load(errors=load.errors, wrong_bytes=load.wrong_bytes)
        if self.damage:
            ledger.announce()


def slot_stride(batch: Batch) -> int:
    """Return the distance between two slots for the batch's calls."""
    call = batch.calls[0]
    return call.span + SLOT_GAP + -(call.span + SLOT_GAP) % alignment_for(call.unit)


class Ring:
    """This rank's slots for repeating one batch. A step is one repetition, and steps are numbered from 0.

    In a step, a rank may send in one call and receive in one call.

    Args:
        sources: The number of source slots, 4 or more.
        round: The round of the data in the first source slot.
        is_ordered: Whether receives get their messages in the order of the sends.
        refills: Whether to fill a source again before each call, for a collective that overwrites its source.

    Attributes:
        seconds_to_fill: How long it took to prepare the slots.
    """

    def __init__(
        self, rig: Rig, batch: Batch, sources: int, round: int, *, is_ordered: bool = True, refills: bool = False
    ) -> None:
        started, slots = time.perf_counter(), sources - 1
        self.batch, self._rig, self._round, self._is_ordered, self._refills = batch, rig, round, is_ordered, refills
        self._sources, self._slots = sources, slots
        self._operation, self._steps_made = batch.calls[0].operation, 0
        # Only one step is in flight in three cases. A put needs a flush, which waits for every put in flight. A refill
        # waits for every call on the GPU. An unordered transport could mix up the messages of several steps.
        self._depth = 1 if self._operation.is_put or refills or not is_ordered else slots - _SPARE_SLOTS
        self._payloads = copy(rig.sweep.payloads)
        self._payloads.relay = None  # A fault is injected before the background check, and not again in the diagnosis.
        self._checker = Checker(rig.group, Sweep(self._payloads))
        self._checker.homes = rig.homes
        self._carved: dict[tuple[Buffer, int], Buffer] = {}
        self._cycle = [self._lay_out(step) for step in range(slots * sources)]
        # There is one more source than destinations, so the first destination is poisoned twice. Going backwards
        # leaves it with the poison for the first call that uses it.
        for calls in reversed(self._cycle[:sources]):
            for local in calls:
                local.prepare()
        outputs = [[part for local in calls for part in local.outputs] for calls in self._cycle[:sources]]
        self._checks: GpuChecks | HostChecks
        if outputs[0] and isinstance(gpu := rig.dst.place, Gpu):
            self._checks = GpuChecks(gpu, slots, [part.buffer.nbytes for part in outputs[0]])
        else:
            self._checks = HostChecks([part for parts in outputs for part in parts])
        self._events = [rig.group.device.event() for _ in range(slots)] if rig.stream else []
        self.seconds_to_fill = time.perf_counter() - started

    @contextmanager
    def registered(self) -> Iterator[None]:
        """Register the slots of a transfer for a `with` block, and give each one-sided call its remote end. Collective.

        The exchange of descriptors also tells each rank that its peers have filled their slots.
        """
        adapter = self._rig.adapter
        own = {buffer: adapter.register(buffer) for buffer in self._carved.values() if self._operation.is_transfer}
        calls = [local for calls in self._cycle for local in calls if self._operation.is_one_sided]
        exposed = [own[local.values["local"]] for local in calls if local.is_exposed]
        everyones = self._rig.group.allgather(exposed, self._rig.progress)
        for step, local in enumerate(local for local in calls if not local.is_exposed):
            local.values["remote"] = everyones[local.values["peer"]][step]
        yield
        adapter.deregister(own.values())  # An error skips this line, since a peer may still be using the slots.

    def run(self, count: int) -> Burst:
        """Make `count` more steps, and check them. Only the bytes of clean calls go into the test's evidence."""
        __tracebackhide__ = True
        group, progress, first, burst = self._rig.group, self._rig.progress, self._steps_made, Burst()
        self._steps_made += count
        in_flight, checks = deque[list[Any]](), deque[tuple[int, StartedCheck]]()
        started = time.perf_counter()
        for step in range(first, first + count + self._depth):
            done = step - self._depth
            if done >= first:
                self._wait(done, in_flight.popleft())
            if not self._is_ordered:
                group.barrier(progress)
            if step < first + count:
                in_flight.append(self._start(step))
            if checks and checks[0][0] + self._slots == step + 1:  # The next step needs that slot.
                self._judge(*checks.popleft(), burst)
            if self._operation.is_put:  # The targets learn that a put is done, and the senders that a slot is free.
                group.barrier(progress)
            if done >= first and (receiver := self._receiver(done)):
                checks.append((done, self._start_check(done, receiver)))
        for check in checks:
            self._judge(*check, burst)
        burst.seconds = time.perf_counter() - started
        self._check_guards(burst)
        return burst

    def changed_sources(self) -> list[Part]:
        """Return this rank's sources that no longer hold their data."""
        sources = (part for calls in self._cycle[: self._sources] for local in calls for part in local.inputs)
        return [part for part in sources if not holds_its_data(part)]

    def _lay_out(self, step: int) -> list[LocalCall]:
        source = step % self._sources

        def src(offset: int, size: int) -> Buffer:
            return self._slot(self._rig.src, source, size)

        def dst(offset: int, size: int) -> Buffer:
            return self._slot(self._rig.dst, step % self._slots, size)

        site, calls = Site(self._payloads, self._rig.group.rank, self._round + source, src, dst), []
        for call in (call for call in self.batch.calls if site.rank in call.ranks):
            local = call.operation.lay_out(call, site)
            if local.inputs == local.outputs:  # The root of a broadcast has one buffer, which must be a source slot.
                local = call.operation.lay_out(call, site._replace(dst=src))
                local.outputs = []
            calls.append(local)
        return calls

    def _slot(self, whole: Buffer, number: int, size: int) -> Buffer:
        if (whole, number) not in self._carved:
            self._carved[whole, number] = whole.carve(size, number * slot_stride(self.batch))
        return self._carved[whole, number]

    def _calls(self, step: int) -> list[LocalCall]:
        return self._cycle[step % len(self._cycle)]

    def _receiver(self, step: int) -> LocalCall | None:
        """Return the one call of a step in which this rank receives data, if it has such a call."""
        return next((local for local in self._calls(step) if local.outputs), None)

    def _start(self, step: int) -> list[Any]:
        """Start the calls of a step, and return their handles."""
        adapter, stream, calls = self._rig.adapter, self._rig.stream, self._calls(step)
        for buffer, data, offset, _ in calls[0].inputs if self._refills else ():
            data.fill(buffer, offset=offset)
        with adapter.target.together() if len(calls) > 1 and adapter.has("together") else nullcontext():
            handles = list(map(adapter.start, calls))
        if not stream:
            return handles
        # The stream is done only when all calls in flight are. An event tells when this step is done.
        self._events[step % self._slots].record(stream)
        return [handle for handle in handles if handle is not None and as_cuda_stream(handle) != stream.native]

    def _wait(self, step: int, handles: list[Any]) -> None:
        """Wait until the calls of a step are done, and its puts have arrived."""
        __tracebackhide__ = True
        adapter, progress, stream, places = self._rig.adapter, self._rig.progress, self._rig.stream, self._rig.places
        wait_for(handles, progress, () if stream else places)
        if stream:
            event = self._events[step % self._slots]
            # A handle may queue the call's last work on the stream while it is waited for, as PyTorch's does.
            wait_for([polled(event.record(stream) if handles else event)], progress)
        elif not self._operation.is_transfer and None in handles:  # A collective may only have queued its work.
            places[-1].synchronize()
        if self._operation.is_put:
            peers = (local.values["peer"] for local in self._calls(step) if local.inputs)
            wait_for(adapter.flush(peers), progress, places)
            wait_for([stream], progress)

    def _start_check(self, step: int, local: LocalCall) -> StartedCheck:
        if relay := self._rig.sweep.relay:
            for part in local.outputs:
                provenance.delivered(part.buffer, self._checker.credited_path(local, part))
                relay(part.data, part.buffer, part.offset)
        return self._checks.start(step % self._slots, local.outputs)

    def _judge(self, step: int, check: StartedCheck, burst: Burst) -> None:
        """Count the result of a step's background check."""
        __tracebackhide__ = True
        wait_for([check.handle], self._rig.progress)
        local, tallies = self._receiver(step), check.tallies()
        assert local
        is_clean = not any(tally.wrong for tally in tallies)
        for part, tally in zip(local.outputs, tallies, strict=True):
            arrival = self._checker.credited_path(local, part)
            burst.loads[arrival] += Load(part.buffer.nbytes, errors=int(tally.wrong > 0), wrong_bytes=tally.wrong)
            if is_clean:
                ledger.current.passed(part.buffer.nbytes, arrival)
        if is_clean and (home := self._rig.dst.home) is not None:
            ledger.current.checked_on(home)
        if not is_clean and len(burst.damage) < MAX_DAMAGE_RECORDS:
            with ledger.set_aside():
                burst.damage += self._diagnose(step, local, tallies)
                burst.evidence.add(ledger.current)

    def _diagnose(self, step: int, local: LocalCall, tallies: Sequence[Tally]) -> list[Corruption]:
        """Check a damaged call again in the usual way, which names the damage."""
        __tracebackhide__ = True
        local.failures = []
        for part in local.outputs:
            provenance.cleared(part.buffer)  # The background checks have not kept the record up to date.
        self._checker.check(self.batch, [local])
        if not local.failures:
            part, tally = next(each for each in zip(local.outputs, tallies, strict=True) if each[1].wrong)
            paths = list(filter(None, [self._checker.credited_path(local, part)]))
            findings = [late(tally.start, tally.stop)]
            local.failures.append(record_damage(part.buffer, tally.wrong, findings, part.data.round, paths))
        held = self._round + (step - self._slots) % self._sources
        failures = self._checker.conclude(self.batch, [local], self._rig.dst, in_stream_order=False)
        for failure in failures if step >= self._slots else ():
            if any(each.kind == "stale" and each.round == held for each in failure.findings):
                failure.add_note(f"the destination held round {held} before this call, so it may not have been written")
        return failures

    def _check_guards(self, burst: Burst) -> None:
        """Check the bytes around every slot, which keep any damage until the end of a burst."""
        for (whole, number), buffer in self._carved.items():
            if not (findings := list(guard_findings(Scanner(buffer, None)))):
                continue
            # A path is blamed only if it alone writes to the slot.
            local = self._receiver(number) if whole is self._rig.dst else None
            path = self._checker.credited_path(local, local.outputs[0]) if local and len(local.outputs) == 1 else None
            burst.loads[path].errors += 1
            with ledger.set_aside():
                burst.damage.append(record_damage(buffer, 0, findings, self._round + number, [path] if path else []))
                burst.evidence.add(ledger.current)
            buffer.guarded()
