"""The checks of a call's results, and the notes that explain a failure."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from pytest_gpucomm.calls.delays import Gated
from pytest_gpucomm.calls.model import Batch, LocalCall, Part
from pytest_gpucomm.channel.peers import Progress, named
from pytest_gpucomm.device import Buffer
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.evidence import Arrival, Finding
from pytest_gpucomm.payload import Corruption, Payload, Sweep
from pytest_gpucomm.payload.damage import record_damage
from pytest_gpucomm.payload.full_range import FullRangeReduction
from pytest_gpucomm.payload.payload import check_guards
from pytest_gpucomm.payload.reduction import result_terms
from pytest_gpucomm.payload.scanner import Scanner
from pytest_gpucomm.transports.group import Group
from pytest_gpucomm.units import exact_size

_HEAD = 32  # The first bytes of a message, which tell it from the other messages.
TAIL = 64  # The last bytes of a transfer, which are read the moment that it is done.
# The diagnosis blames the merging of adjacent blocks only if more than this share of those blocks is wrong.
_SHARE_OF_MERGED_BLOCKS = 0.9

_TOO_SOON = "the data was right a moment later: the call was reported done before its data had arrived"
_LIST_TOO_SOON = "every block was right a moment later: a list is done only once all its blocks are"
_NOTIFIED_TOO_SOON = "the data came after its notification: notify only once the write is complete at the target"
_SURPLUS = "wait_notify returned before put_notify was called: each put must give one notification, to be taken once"
_NOT_ORDERED = (
    "either the call does not wait for earlier work on the object's `stream`, or `stream` does not wait for the call; "
    "if the calls are not meant to be ordered on that stream, give the attribute another name"
)
_BYSTANDER = (
    "this buffer was given to no call, and was allocated after the graph was captured: "
    "the graph may still use a workspace that the library freed during a larger call"
)
_OTHER_BITS = (
    "each rank's result is within the error bound, so the ranks probably add in different orders; "
    "to allow that, set same_bits = False"
)


class Checker:
    """Checks this rank's calls, and adds what it finds to each call's `failures`.

    `homes` has the GPU that holds each rank's sources, or None for host memory.
    """

    def __init__(self, group: Group, sweep: Sweep) -> None:
        self._group, self._relay = group, sweep.relay
        self.homes: list[int | None] = []
        self._was_notified_early = False

    def check(
        self, batch: Batch, calls: Sequence[LocalCall], seconds: float | None = None, peeked: bytes | None = None
    ) -> None:
        """Check the outputs of calls that are done. `seconds` is how long the calls took.

        A library may report a call as done while it is still writing. A check that ran from the first output to the
        last could stay just behind those writes, and find nothing wrong. So this method first reads the last bytes of
        each transfer, without waiting for the GPU. It then checks the outputs from the last to the first.

        For a single put, `peeked` may hold the destination's last bytes, which the sender read at the moment of
        completion. They then replace this method's own, later read.
        """
        __tracebackhide__ = True
        calls, operation = calls[::-1], batch.calls[0].operation
        tails = [
            peeked or _read(local.outputs[-1].buffer[-TAIL:]) if local.call.operation.is_transfer else None
            for local in calls
        ]
        if len(calls) > 1 and operation.is_transfer and not operation.is_one_sided and not batch.ordered:
            _match_receives(calls)
        for local, tail in zip(calls, tails, strict=True):
            for part in reversed(local.outputs):
                try:
                    self._check_part(local, part, seconds if batch.timed else None)
                    if tail is not None and part is local.outputs[-1]:
                        self._check_tail(local, part, tail)
                except Corruption as corruption:
                    if part.sender is not None:
                        corruption.add_note(f"rank {part.sender} sent this data to rank {self._group.rank}")
                    local.failures.append(corruption)
                    if local.call.blocks:  # A list has thousands of blocks, and one diagnosis is enough.
                        break

    def compare_ranks(self, local: LocalCall, progress: Progress) -> None:
        """Check that this rank's result of an all-reduce has the same bits as rank 0's. Collective."""
        (part,), rank = local.outputs, self._group.rank
        assert isinstance(part.data, FullRangeReduction)
        checksums = self._group.allgather(None if local.failures else part.data.digest(part.buffer), progress)
        if None in checksums or len(set(checksums)) == 1:  # A wrong result has a better diagnosis already.
            return
        bits = part.data.canonical_bits(part.buffer)
        if (positions := np.flatnonzero(bits != self._group.allgather(None if rank else bits, progress)[0])).size:
            start, stop = int(positions[0]) * bits.itemsize, int(positions[-1] + 1) * bits.itemsize
            finding = Finding("garbage", start, stop, f"rank {rank} has other bits than rank 0", explained=True)
            failure = record_damage(part.buffer, positions.size * bits.itemsize, [finding], part.data.round)
            failure.add_note(_OTHER_BITS)
            local.failures.append(failure)

    def time_notification(self, local: LocalCall, sent: float, received: float) -> None:
        """Record whether a notification was received before its put was started.

        The two times are comparable only if both ranks are on the same host.
        """
        self._was_notified_early |= received < sent and self._is_on_this_host(local.call.ranks[0])

    def conclude(
        self, batch: Batch, calls: Sequence[LocalCall], dst: Buffer, *, in_stream_order: bool
    ) -> list[Corruption]:
        """Check the bytes around the outputs once the batch is over, and return all its failures with their notes."""
        __tracebackhide__ = True
        for local in calls:
            if local.failures and local.call.operation.is_transfer and (explanation := self._explain_transfer(local)):
                local.failures[0].add_note(explanation)
            if not local.call.operation.is_transfer:
                local.failures += _damaged_guards(local)
            elif batch.keeps_source and local.inputs:
                local.failures += damaged_source(local.inputs[0]) or _damaged_guards(local)
        if batch.pool and not any(local.failures for local in calls):
            _check_gaps(dst[: batch.pool], calls)
        context = list(filter(None, [batch.description, "in stream order" if in_stream_order else ""]))
        for local in calls:
            for failure in local.failures:
                failure.add_note(", ".join([f"in {_describe(local)}", *context]))
                if in_stream_order and _suggests_missing_wait(batch, failure):
                    failure.add_note(_NOT_ORDERED)
        return [failure for local in calls for failure in local.failures]

    def credited_path(self, local: LocalCall, part: Part, seconds: float | None = None) -> Arrival | None:
        """Return the path to which the report credits the bytes of an output, or None if it has no such path."""
        ranks = local.call.ranks
        # A reduction's result has no single sender. The report credits its bytes to the path from the previous rank.
        sender = ranks[ranks.index(self._group.rank) - 1] if part.sender is None else part.sender
        return self._arrival(local, part, sender, seconds)

    def _check_part(self, local: LocalCall, part: Part, seconds: float | None) -> None:
        __tracebackhide__ = True
        if arrival := self.credited_path(local, part, seconds):
            provenance.delivered(part.buffer, arrival, labelled=True)
        if isinstance(part.data, Payload):
            if self._relay:
                self._relay(part.data, part.buffer, part.offset)
            part.data.check(part.buffer, offset=part.offset)
        else:
            arrivals = {each: arrival for each in local.call.ranks if (arrival := self._arrival(local, part, each))}
            part.data.check(part.buffer, offset=part.offset, arrivals=arrivals)

    def _check_tail(self, local: LocalCall, part: Part, tail: bytes) -> None:
        """Raise if the end of a transfer that has just passed its check was still wrong when the call was done."""
        __tracebackhide__ = True
        size = part.buffer.nbytes
        expected = _expected(part, size - len(tail), len(tail))
        if wrong := sum(found != wanted for found, wanted in zip(tail, expected, strict=True)):
            late = Finding("unwritten", size - len(tail), size, "wrong at completion, and right a moment later")
            arrival = self._arrival(local, part, local.call.ranks[0])
            raise record_damage(part.buffer, wrong, [late], part.data.round, [arrival] if arrival else [])

    def _arrival(self, local: LocalCall, part: Part, sender: int, seconds: float | None = None) -> Arrival | None:
        """Return the path from `sender` to this rank, or None if the sender is this rank or is on another host.

        A path cannot cross hosts, because its GPU numbers are meaningful only within one host.
        """
        if sender == self._group.rank or not self._is_on_this_host(sender):
            return None
        return Arrival(self.homes[sender], part.buffer.home, local.call.operation.name, seconds=seconds)

    def _is_on_this_host(self, rank: int) -> bool:
        return self._group.hosts[rank] == self._group.hosts[self._group.rank]

    def _explain_transfer(self, local: LocalCall) -> str | None:
        """Look at a failed transfer again, now that every rank is done with it, and return what that shows."""
        if wrong := [number for number, part in enumerate(local.outputs) if not holds_its_data(part)]:
            return _pattern_of_blocks(local, wrong) if local.call.blocks else None
        if local.call.operation.notifies:
            return _SURPLUS if self._was_notified_early else _NOTIFIED_TOO_SOON
        return _LIST_TOO_SOON if local.call.blocks else _TOO_SOON


def has_begun_to_arrive(part: Part) -> bool:
    return _read(head := part.buffer[:_HEAD]) == _expected(part, 0, head.nbytes)


def damaged_bystanders(buffers: Sequence[Buffer], data: Payload) -> list[Corruption]:
    """Check that buffers which were given to no call still hold the poison of `data`."""
    try:
        for buffer in buffers:
            data.check_untouched(buffer)
    except Corruption as corruption:
        corruption.add_note(_BYSTANDER)
        return [corruption]
    return []


def _read(buffer: Buffer) -> bytes:
    """Copy the bytes to the host. This waits only for the default stream, and not for a library's own streams."""
    return buffer.place.read(buffer.ptr, buffer.nbytes, 0).tobytes()


def _expected(part: Part, start: int, nbytes: int) -> bytes:
    assert isinstance(part.data, Payload)
    return part.data.to_bytes(nbytes, offset=part.offset + start)


def holds_its_data(part: Part) -> bool:
    """Return whether a buffer holds its payload, or this rank's input to a reduction. Nothing goes into the report."""
    buffer, data, offset, _ = part
    if isinstance(data, Payload):
        return data.matches(buffer, offset=offset)
    own_terms = result_terms(data)._replace(ranks=(data.rank,))
    return not Scanner(buffer, None).compare_result(own_terms, offset, 0, buffer.nbytes).wrong


def _match_receives(calls: Sequence[LocalCall]) -> None:
    """Make each receive expect the message that it got, since an unordered transport may fill them in any order."""
    messages = [local.outputs[0] for local in calls]
    heads = [(part.sender, _expected(part, 0, min(_HEAD, part.buffer.nbytes))) for part in messages]
    unmatched = []
    for local in calls:
        (own,) = local.outputs
        if (head := (own.sender, _read(own.buffer[:_HEAD]))) in heads:
            local.outputs = [messages.pop(heads.index(head))._replace(buffer=own.buffer)]
            heads.remove(head)
        else:
            unmatched.append(local)
    for local, message in zip(unmatched, messages, strict=True):
        local.outputs = [message._replace(buffer=local.outputs[0].buffer)]


def _damaged_guards(local: LocalCall) -> list[Corruption]:
    """Check the guards of the call's buffers that were not checked whole as an output."""
    failures = []
    buffers = dict.fromkeys(value for value in local.values.values() if isinstance(value, Buffer) and value.guards)
    for buffer in buffers.keys() - {part.buffer for part in local.outputs}:
        try:
            check_guards(buffer, local.parts[0].data.round)
        except Corruption as corruption:
            corruption.add_note(f"the buffer is the one at {buffer.ptr:#x}")
            failures.append(corruption)
    return failures


def damaged_source(part: Part) -> list[Corruption]:
    """Check that a transfer left its source alone."""
    try:
        if not holds_its_data(part):  # A passing `check` would count these bytes in the report.
            part.data.check(part.buffer, offset=part.offset)
    except Corruption as corruption:
        corruption.add_note("this buffer is the source of the transfer, which must stay as it was")
        return [corruption]
    return []


def _check_gaps(pool: Buffer, calls: Sequence[LocalCall]) -> None:
    """Check that the destination's pool still holds its poison between the blocks that were moved."""
    if not (blocks := [part for local in calls for part in local.outputs]):
        return
    spans = sorted((part.offset, part.offset + part.buffer.nbytes) for part in blocks)
    data = blocks[0].data
    assert isinstance(data, Payload)
    try:
        for (_, start), (stop, _) in pairwise([(0, 0), *spans, (pool.nbytes, pool.nbytes)]):
            if start < stop:
                data.check_untouched(pool[start:stop], offset=start)
    except Corruption as corruption:
        corruption.add_note("these bytes lie between the blocks that were moved, where nothing was to be written")
        calls[0].failures.append(corruption)


def _suggests_missing_wait(batch: Batch, failure: Corruption) -> bool:
    """Return whether more than half of the buffer is out of date.

    A missing wait on a stream affects most of a buffer. A transfer that only loses its last bytes does not. While a
    stream is held up, a library may also read an input that has never been written, which can hold anything.
    """
    is_gated = any(isinstance(each, Gated) for each in batch.delays) and not batch.drops_inputs
    outdated = (each for each in failure.findings if each.kind in ("unwritten", "stale"))
    wrong = failure.wrong_bytes if is_gated else sum(each.stop - each.start for each in outdated)
    return 2 * wrong > failure.size


def _describe(local: LocalCall) -> str:
    call, operation = local.call, local.call.operation
    if operation.is_transfer:
        return f"a {operation.name} from rank {call.ranks[0]} to rank {call.ranks[1]}"
    arguments = []
    for name in operation.parameters:
        value = local.values[name]
        shown = f"<{exact_size(value.nbytes)} at {value.ptr:#x}>" if isinstance(value, Buffer) else repr(value)
        arguments.append(f"{name}={shown}")
    return f"{operation.name}({', '.join(arguments)})" + (f" within {named(call.ranks)}" if call.subgroup else "")


def _pattern_of_blocks(local: LocalCall, wrong: list[int]) -> str:
    """Return what the wrong blocks of a list have in common. `wrong` has their positions in the list."""
    blocks = local.call.blocks
    count = f"{len(wrong):,} of the list's {len(blocks):,} blocks went wrong, first the one at index {wrong[0]:,}"
    if 0 < wrong[0] == len(blocks) - len(wrong) and len(wrong) > 1:
        return f"{count}, and all after it: the list may have been cut short after {wrong[0]:,} blocks"
    neighbours = list(enumerate(pairwise(blocks), 1))
    follows = {  # On each side, the blocks that start where the block before them ends.
        "source": {i for i, (a, b) in neighbours if a.src_offset + a.size == b.src_offset},
        "destination": {i for i, (a, b) in neighbours if a.dst_offset + a.size == b.dst_offset},
    }

    def share_wrong(positions: set[int]) -> float:
        return len(positions.intersection(wrong)) / max(1, len(positions))

    for side, other in ("source", "destination"), ("destination", "source"):
        one_sided = follows[side] - follows[other]
        # Compare shares, and do not expect an exact match: wrongly merged blocks also overwrite other blocks, and a few
        # of the merged blocks land in the right place by chance.
        if share_wrong(one_sided) > max(_SHARE_OF_MERGED_BLOCKS, share_wrong(set(range(len(blocks))) - one_sided)):
            return (
                f"{count}. Most follow the one before them in the {side} but not in the {other}: "
                "blocks may be merged only if they are adjacent on both sides"
            )
    return count
