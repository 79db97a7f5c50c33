"""Works out which ranges of a buffer are damaged, and what each range holds in place of the payload.

The diagnosis copies a few bytes from the start of each damaged range to the host, and guesses what they are, such as
poison or an earlier round's data. Kernels then find how far the buffer matches that guess, so the host's work does not
grow with the buffer.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from pytest_gpucomm.device.kernel import Bytes
from pytest_gpucomm.device.kernels import GUARD, guard_bytes
from pytest_gpucomm.evidence import Finding, Kind
from pytest_gpucomm.payload.scanner import Scanner, SequenceView, Tally
from pytest_gpucomm.payload.sequence import POISON, ZEROS, Identity
from pytest_gpucomm.units import counted

MAX_FINDINGS = 16

_SAMPLE = 96
_GAP = 8  # A damaged range ends where this many consecutive bytes are correct.
_SURE = 4  # A guess such as zeros or poison must match this many bytes, or all the bytes of a shorter range.
# Any 8 bytes decode to some position in some payload. A decoded origin is believed only if this many bytes match it.
_DECODED = 12
# Damage counts as bit flips if its wrong bytes average at most this many wrong bits. Random garbage averages four.
_MOST_FLIPS = 2


class _Guess(NamedTuple):
    kind: Kind
    view: SequenceView
    sentence: str
    details: dict[str, Any]


class Diagnosis:
    """Divides a buffer's damage into ranges, and names the cause of each.

    At the first wrong byte, the diagnosis reads a sample. It compares the sample with what known faults leave behind:
    poison, zeros, or the data of another offset, round or sender. A word of a payload can be decoded to its origin, so
    that data is recognised without a search. If a guess fits, a kernel finds where it stops fitting. If none fits, the
    range is called a bit flip or garbage, by how many bits differ. The diagnosis then goes on after that range.
    """

    def __init__(
        self,
        scanner: Scanner,
        identity: Identity,
        expected: SequenceView,
        held: SequenceView | None = None,
        previous: SequenceView | None = None,
    ) -> None:
        """Prepare to diagnose the scanner's buffer, which should hold `expected`.

        Only `Traffic` passes `held` and `previous`. It copies a different window of one payload in each transfer, and
        does not poison the destination in between. `held` is the window that this buffer held before the transfer.
        `previous` is the window of the link's previous transfer.
        """
        self._scanner = scanner
        self._identity = identity
        self._expected = expected
        self._size = scanner.buffer.nbytes
        self._known = [_Guess("zeros", SequenceView(ZEROS, 0), "neither the data nor the poison", {})]
        if not expected.sequence.flip:
            self._known.insert(0, _Guess("unwritten", expected.poison, "the poison is still there", {}))
        if held:
            self._known.append(_Guess("unwritten", held, "the bytes of an earlier transfer are still there", {}))
        if previous:
            self._known.append(
                _Guess("stale", previous, "the data of the previous transfer", {"round": identity.round})
            )

    def findings(self, tally: Tally) -> list[Finding]:
        inside = list(self._inside(tally))
        if tally.wrong and not inside:
            inside = [late(tally.start, tally.stop)]
        return sorted([*inside, *guard_findings(self._scanner)], key=lambda finding: finding.start)

    def _inside(self, tally: Tally) -> Iterator[Finding]:
        floor = 0
        for _ in range(MAX_FINDINGS):
            at = self._scanner.first_mismatch(self._expected, max(floor, tally.start), tally.stop)
            if at >= tally.stop:
                return
            finding = self._examine(at, floor, tally.stop)
            yield finding
            floor = finding.stop

    def _examine(self, at: int, floor: int, limit: int) -> Finding:
        sample = self._scanner.read(at, min(self._size, at + _SAMPLE))
        difference = sample ^ self._expected.bytes(at, at + sample.size)
        if not difference[0]:
            return self._right_on_the_host(at, limit)
        length = _damaged_length(difference)
        flips = np.unpackbits(difference[:length]).reshape(-1, 8).sum(axis=1, dtype=np.int64)
        if length > 1 or flips[0] > 1 or self._size == 1:  # A lone wrong bit is a flip, so skip the guesses.
            for guess in self._guesses(at, floor, sample, length):
                return self._extend(guess, at, floor)
        stop = at + length if length + _GAP <= sample.size else self._end_of_noise(at, limit)
        stop = max(at + 1, self._start_of_misplaced(at, stop))
        length, flips = min(length, stop - at), flips[: stop - at]
        if flips.sum() <= _MOST_FLIPS * np.count_nonzero(flips):
            positions = np.flatnonzero(np.unpackbits(difference[:length], bitorder="little"))
            bits = sorted({(8 * (self._expected.offset + at) + int(position)) % 64 for position in positions})
            sentence = f"{'bit' if len(bits) == 1 else 'bits'} {', '.join(map(str, bits))} of the 64-bit word flipped"
            return Finding("bitflip", at, stop, sentence, bits=tuple(bits))
        return Finding(
            "garbage",
            at,
            stop,
            f"the bytes match no payload of this test, and start with {sample[: min(length, 8)].tobytes().hex(' ')}",
        )

    def _guesses(self, at: int, floor: int, sample: Bytes, length: int) -> Iterator[_Guess]:
        for guess in self._known:
            if _run(sample == guess.view.bytes(at, at + sample.size)) >= min(length, _SURE):
                yield guess
        # The first misplaced bytes may be right by chance, so a whole word may start before `at`.
        back = min(at - floor, 3)
        wider = np.concatenate([self._expected.bytes(at - back, at), sample]) if back else sample
        for skip in range(min(back + 8, wider.size - 7)):
            for flip in (0, POISON):
                word = int.from_bytes(wider[skip : skip + 8].tobytes(), "little")
                identity, source = self._identity.decode(word ^ flip)
                sequence = identity.sequence()._replace(flip=flip, run_bits=self._expected.sequence.run_bits)
                view = SequenceView(sequence, source - (at - back + skip))
                if view.offset + at >= 0 and _run(sample == view.bytes(at, at + sample.size)) >= _DECODED:
                    yield self._misplaced(identity, view)

    def _misplaced(self, identity: Identity, view: SequenceView) -> _Guess:
        what = "poison" if view.sequence.flip else "data"
        distance = view.offset - self._expected.offset
        moved = f"{counted(abs(distance), 'byte')} {'later' if distance > 0 else 'earlier'}"
        origin = f"the {what} of sender {identity.sender}, round {identity.round}" + f", from {moved}" * bool(distance)
        if identity.sender != self._identity.sender:
            return _Guess("foreign", view, origin, {"sender": identity.sender, "round": identity.round})
        if identity.round != self._identity.round:
            return _Guess("stale", view, origin, {"round": identity.round})
        # The right data at the right offset is damage only in `check_untouched`, which expects the poison.
        if not distance:
            return _Guess("overrun", view, "the data was written where the poison should have stayed", {})
        return _Guess("shifted", view, f"the {what} that belongs {moved}", {})

    def _extend(self, guess: _Guess, at: int, floor: int) -> Finding:
        """Return the finding for the whole range that `guess` explains.

        A byte at an edge of the range may match both the guess and the expected data by chance, which makes the edge
        uncertain. The method then prefers an end of the buffer, or else the most aligned of the possible offsets.
        """
        stop = max(at + 1, self._scanner.first_mismatch(guess.view, at, self._size))

        def both(low: int, high: int) -> npt.NDArray[np.bool_]:
            same: npt.NDArray[np.bool_] = guess.view.bytes(low, high) == self._expected.bytes(low, high)
            return same[::-1]

        def roundness(edge: int) -> int:
            return self._size + 1 if edge in (0, self._size) else edge & -edge

        slack = _run(both(max(floor, at - _GAP, -guess.view.offset), at))
        start = max(range(at, at - slack - 1, -1), key=roundness)
        stop = max(range(stop - _run(both(max(at + 1, stop - _GAP), stop)), stop + 1), key=roundness)
        source = guess.view.offset + start if guess.kind == "shifted" else None
        return Finding(guess.kind, start, stop, guess.sentence, source=source, **guess.details)

    def _start_of_misplaced(self, at: int, stop: int) -> int:
        """Return where recognisable data starts within a range of garbage, or `stop` if there is none.

        For example, a transport may deliver its own header in front of the data, which is then shifted.
        """
        distance = _DECODED
        while at + distance + _SAMPLE <= stop:
            probe = at + distance
            for guess in self._guesses(probe, probe, self._scanner.read(probe, probe + _SAMPLE), _SAMPLE):
                return self._first_of([guess.view], max(at, -guess.view.offset), stop)
            distance *= 2
        return stop

    def _end_of_noise(self, at: int, limit: int) -> int:
        return self._first_of([self._expected, *(guess.view for guess in self._known)], at, limit)

    def _first_of(self, candidates: list[SequenceView], at: int, limit: int) -> int:
        stop, after = self._scanner.first_match(candidates, at, limit)
        if after:
            low = max(at, stop - 16)
            stop -= _run((self._scanner.read(low, stop) == after.bytes(low, stop))[::-1]) if low < stop else 0
        return stop

    def _right_on_the_host(self, at: int, limit: int) -> Finding:
        if self._scanner.compare(self._expected, at, at + 1).wrong:
            sentence = "a kernel reads wrong bytes here, but a copy to the host reads the right ones: a bad read"
            return Finding("garbage", at, max(at + 1, self._end_of_noise(at, limit)), sentence)
        return late(at, limit)


def guard_findings(scanner: Scanner) -> Iterator[Finding]:
    """Yield the damage to the guards of the scanner's buffer."""
    if not scanner.buffer.guards:
        return
    size, (before, after) = scanner.buffer.nbytes, scanner.buffer.guards
    under = np.flatnonzero(scanner.read(-GUARD, 0)[::-1] != guard_bytes(before)).tolist()
    over = np.flatnonzero(scanner.read(size, size + GUARD) != guard_bytes(after)).tolist()
    if under:
        yield Finding("underrun", -under[-1] - 1, -under[0], f"{_reach(under)} before the start")
    if over:
        yield Finding("overrun", size + over[0], size + over[-1] + 1, f"{_reach(over)} past the end")


def late(start: int, stop: int) -> Finding:
    return Finding("unwritten", start, stop, "wrong at the check and right a moment later: the data arrived late")


def _reach(wrong: list[int]) -> str:
    return f"written {'at least ' * (wrong[-1] == GUARD - 1)}{counted(wrong[-1] + 1, 'byte')}"


def _run(flags: npt.NDArray[np.bool_]) -> int:
    """Return the number of true flags before the first false one."""
    return flags.size if flags.all() else int(flags.argmin())


def _damaged_length(difference: Bytes) -> int:
    damaged, _, _ = difference.tobytes().partition(bytes(_GAP))
    return len(damaged.rstrip(b"\0"))
