"""Data whose every byte can be checked where it lands."""

from operator import index
from typing import Any

from pytest_gpucomm.device import Buffer, as_buffer
from pytest_gpucomm.device.foreign import writable
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.streams import stream_handle
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.payload.corruption import Corruption
from pytest_gpucomm.payload.damage import record_damage
from pytest_gpucomm.payload.diagnosis import Diagnosis, guard_findings
from pytest_gpucomm.payload.scanner import Scanner, SequenceView, Tally
from pytest_gpucomm.payload.sequence import MAX_BYTES, SENDER_BITS, ByteSequence, Identity
from pytest_gpucomm.units import exact_size


class Payload:
    """A stream of test data that is determined by a seed, a sender and a round, so any rank can check any part of it.

    The methods share three arguments. `array` is one of our buffers, or a contiguous CuPy, PyTorch or NumPy array of
    any dtype. `offset` is the position in the payload, in bytes, at which the array starts. Without `stream`, a method
    waits for all work on the array's GPU, and then for its own. With `stream`, `fill` and `poison` only queue their
    work on that stream, and the checks wait for that stream alone.

    Args:
        seed: Any integer. Different seeds give unrelated data.
        sender: A number from 0 to 1,023, usually the rank that sends the data.
        round: A number from 0 up that tells one transfer from the next, so that stale data can be recognised.
        run_length: With 0, all bytes look random. With a power of two from 16 up, every second block of that many
            bytes is a fixed pattern, called a run: all zeros, all ones, alternating words or alternating bits.

    Raises:
        BadInput: An argument is out of range. The methods also raise it for an array that is not contiguous, for
            an `offset` outside the payload's 512 GiB, and for a `stream` with an array in host memory.
    """

    def __init__(self, seed: int = 1, sender: int = 0, round: int = 0, *, run_length: int = 0) -> None:
        self.run_length = index(run_length)
        self.seed, self.sender, self.round = self._identity = Identity(index(seed), index(sender), index(round))
        if not 0 <= sender < 1 << SENDER_BITS or round < 0:
            raise BadInput(f"a sender is 0 to {(1 << SENDER_BITS) - 1:,} and a round is 0 or more, but got {self!r}")
        if run_length and (not 16 <= run_length <= MAX_BYTES or self.run_length.bit_count() > 1):
            raise BadInput(f"run_length is 0, or a power of two from 16 up, not {run_length!r}")
        self._sequence = payload_sequence(self)

    def __repr__(self) -> str:
        runs = f", run_length={self.run_length}" if self.run_length else ""
        return f"Payload(seed={self.seed}, sender={self.sender}, round={self.round}{runs})"

    def fill(self, array: Any, *, offset: int = 0, stream: Any = None) -> None:
        """Write the payload's data to `array`, starting at byte `offset` of the payload.

        Raises:
            BadInput: The array is read-only.
        """
        scanner, data = self._prepare(array, offset, stream)
        writable(scanner.buffer)
        scanner.fill(data)
        provenance.filled(scanner.buffer, *data, scanner.stream)

    def poison(self, array: Any, *, offset: int = 0, stream: Any = None) -> None:
        """Fill a destination with bytes that all differ from the payload's data.

        Call this before a transfer. A check can then tell bytes that were never delivered from bytes that were damaged.

        Raises:
            BadInput: The array is read-only.
        """
        scanner, data = self._prepare(array, offset, stream)
        writable(scanner.buffer)
        scanner.fill(data.poison)
        provenance.cleared(scanner.buffer, scanner.stream)

    def check(self, array: Any, *, offset: int = 0, stream: Any = None) -> None:
        """Check that `array` holds the payload's data, and that its guard bytes, if it has any, are unchanged.

        The bytes count as verified in the report, unless the array held the data before its transfer.

        Raises:
            Corruption: A byte is wrong. The error says which bytes, and what they hold instead.
        """
        __tracebackhide__ = True
        scanner, data = self._prepare(array, offset, stream)
        self._require(scanner, data)
        provenance.passed(scanner.buffer, *data)

    def check_untouched(self, array: Any, *, offset: int = 0, stream: Any = None) -> None:
        """Check that `array` still holds what `poison` wrote. Use this method for memory that no transfer should write.

        Raises:
            Corruption: A byte has changed.
        """
        __tracebackhide__ = True
        scanner, data = self._prepare(array, offset, stream)
        self._require(scanner, data.poison)

    def matches(self, array: Any, *, offset: int = 0) -> bool:
        """Return whether the array holds the data. Unlike `check`, this ignores guards and records nothing."""
        scanner, data = self._prepare(array, offset, None)
        return not scanner.compare(data, 0, scanner.buffer.nbytes).wrong

    def to_bytes(self, nbytes: int, *, offset: int = 0) -> bytes:
        """Return `nbytes` of the data, starting at `offset`."""
        return self._sequence.bytes(offset, nbytes).tobytes()

    def _prepare(self, array: Any, offset: int, stream: Any) -> tuple[Scanner, SequenceView]:
        buffer = as_buffer(array)
        if not 0 <= offset <= MAX_BYTES - buffer.nbytes:
            raise BadInput(f"a payload has {exact_size(MAX_BYTES)}, so {buffer!r} cannot start at offset {offset:,}")
        return Scanner(buffer, stream_handle(stream, buffer.place.index)), SequenceView(self._sequence, index(offset))

    def _require(self, scanner: Scanner, expected: SequenceView) -> None:
        __tracebackhide__ = True
        buffer = scanner.buffer
        tally = scanner.compare(expected, 0, buffer.nbytes, buffer.guards)
        if tally.wrong or tally.wrong_guards:
            raise diagnose(scanner, self._identity, expected, tally)


def payload_sequence(payload: Payload) -> ByteSequence:
    """Return a payload's bytes in the form that the kernels take."""
    run_bits = (payload.run_length // 16).bit_length()
    return Identity(payload.seed, payload.sender, payload.round).sequence()._replace(run_bits=run_bits)


def diagnose(scanner: Scanner, identity: Identity, expected: SequenceView, tally: Tally) -> Corruption:
    """Diagnose the damage that a check counted, record it in the running test's evidence, and return the error."""
    buffer = scanner.buffer
    findings = Diagnosis(scanner, identity, expected).findings(tally)
    arrivals = provenance.arrivals(buffer, *((tally.start, tally.stop) if tally.wrong else ()))
    return record_damage(buffer, tally.wrong, findings, identity.round, arrivals)


def check_guards(buffer: Buffer, round: int) -> None:
    """Raise `Corruption` if a guard byte has changed. Use this for a buffer whose parts are checked one by one."""
    __tracebackhide__ = True
    if findings := list(guard_findings(Scanner(buffer, None))):
        raise record_damage(buffer, 0, findings, round)
