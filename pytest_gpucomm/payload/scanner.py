"""Runs the kernels that fill, compare and search a buffer, on the device that holds the buffer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pytest_gpucomm.device import Buffer
from pytest_gpucomm.device.kernel import THREADS, Bytes, Kernel
from pytest_gpucomm.device.place import KernelOutput
from pytest_gpucomm.payload import kernels
from pytest_gpucomm.payload.kernels import ALL_BITS
from pytest_gpucomm.payload.sequence import ByteSequence
from pytest_gpucomm.payload.terms import Terms, check_result, fill_terms

_FILL_BYTES, _CHECK_BYTES = THREADS * 16 * 4, THREADS * 16 * 8  # what a block covers in one pass
_FILL_BLOCKS = 2**20
_FIRST_WINDOW = 16384
_TERMS_BLOCKS = 4096  # Each block first builds a list of the ranks, so a few long-running blocks are cheaper.


class Tally(NamedTuple):
    """What a check counted."""

    wrong: int
    start: int  # `start` and `stop` bound the range that holds every wrong byte.
    stop: int
    wrong_guards: int


class SequenceView(NamedTuple):
    """A sequence as a buffer holds it: the buffer's byte 0 is the sequence's byte `offset`."""

    sequence: ByteSequence
    offset: int

    def bytes(self, start: int, stop: int) -> Bytes:
        return self.sequence.bytes(self.offset + start, stop - start)

    @property
    def poison(self) -> "SequenceView":
        return SequenceView(self.sequence.poison, self.offset)


class Scanner(NamedTuple):
    """Runs the payload kernels on one buffer. With `stream` None, each kernel waits for all work on the GPU."""

    buffer: Buffer
    stream: int | None

    def fill(self, view: SequenceView) -> None:
        nbytes = self.buffer.nbytes
        blocks = min(nbytes // _FILL_BYTES + 1, _FILL_BLOCKS)
        self.buffer.place.run(kernels.fill, blocks, self._arguments(view, 0, nbytes), self.stream)

    def compare(self, view: SequenceView, start: int, stop: int, guards: tuple[int, int] | None = None) -> Tally:
        return self.tally(self._scan(kernels.check, view, start, stop, *(guards or (0, 0))), start, stop)

    def fill_terms(self, terms: Terms, offset: int) -> None:
        blocks = min(self.buffer.nbytes // _FILL_BYTES + 1, _TERMS_BLOCKS)
        arguments = self.buffer.ptr, self.buffer.nbytes, offset, *terms.words()
        self.buffer.place.run(fill_terms, blocks, arguments, self.stream)

    def compare_result(self, terms: Terms, offset: int, start: int, stop: int) -> Tally:
        """Compare whole elements with a reduction's result. The buffer's byte 0 is the result's byte `offset`."""
        arguments = self.buffer.ptr + start, stop - start, offset + start, *terms.words()
        blocks = (stop - start) // _FILL_BYTES + 1
        return self.tally(self.buffer.place.run_for_output(check_result, blocks, arguments, self.stream), start, stop)

    def queue_check(self, view: SequenceView, output: KernelOutput) -> None:
        """Queue a check of the buffer and its guards. `output` must be pinned. Pass it to `tally` after the check."""
        output.fill(0)
        arguments = *self._arguments(view, 0, self.buffer.nbytes), *(self.buffer.guards or (0, 0))
        self.buffer.place.run(kernels.check, len(output), (output.ctypes.data, *arguments), self.stream)

    def queue_result_check(self, terms: Terms, offset: int, output: KernelOutput) -> None:
        """Queue a comparison with a reduction's result, as `queue_check` does. The guards are not checked."""
        output.fill(0)
        arguments = output.ctypes.data, self.buffer.ptr, self.buffer.nbytes, offset, *terms.words()
        self.buffer.place.run(check_result, len(output), arguments, self.stream)

    def tally(self, output: KernelOutput, start: int, stop: int) -> Tally:
        """Add up what the blocks of a check found. Raise unless they compared every byte."""
        totals = output[0] if len(output) == 1 else np.einsum("ij->j", output)  # `sum` is slow on short rows
        compared, wrong, _, _, wrong_guards, _ = totals.tolist()
        if compared != stop - start:
            raise RuntimeError(f"the check on {self.buffer.place} compared {compared:,} of {stop - start:,} bytes")
        if not wrong:
            return Tally(0, stop, stop, wrong_guards)
        first, last = output[:, 2:4].max(axis=0).tolist()
        return Tally(wrong, start + ALL_BITS - first, start + last, wrong_guards)

    def first_mismatch(self, view: SequenceView, start: int, stop: int) -> int:
        """Return the offset of the first byte that differs, or `stop`."""
        for window in _windows(start, stop):
            if (tally := self.compare(view, *window)).wrong:
                return tally.start
        return stop

    def first_match(self, candidates: list[SequenceView], start: int, stop: int) -> tuple[int, SequenceView | None]:
        """Return the offset of the first aligned 16 bytes that match a candidate, and that candidate.

        If nothing matches, return `stop` and None.
        """
        for low, high in _windows(start, stop):
            high = min(stop, high + 15)
            found = []
            for view in candidates:
                output = self._scan(kernels.find_match, view, low, high)
                if word := int(output[:, 0].max()):
                    found.append((low + ALL_BITS - word, view))
            if found:
                return min(found)
        return stop, None

    def read(self, start: int, stop: int) -> Bytes:
        """Copy a range to the host. The copy does not use a kernel's loads, so it is a second opinion on the bytes."""
        return self.buffer.place.read(self.buffer.ptr + start, stop - start, self.stream or 0)

    def _scan(self, kernel: Kernel, view: SequenceView, start: int, stop: int, *more: int) -> KernelOutput:
        arguments = *self._arguments(view, start, stop), *more
        return self.buffer.place.run_for_output(kernel, (stop - start) // _CHECK_BYTES + 1, arguments, self.stream)

    def _arguments(self, view: SequenceView, start: int, stop: int) -> tuple[int, ...]:
        return self.buffer.ptr + start, stop - start, *view.sequence, view.offset + start


def _windows(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield growing windows, so that a search costs about as much as the distance to what it finds."""
    width = _FIRST_WINDOW
    while start < stop:
        yield start, min(stop, start + width)
        start, width = start + width, width * 4
