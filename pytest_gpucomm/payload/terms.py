"""The terms of an exact reduction, and the NumPy twins of the kernels in `terms.cu`.

A term is one rank's input for one element. The term for element `i` is derived from byte `i` of that rank's payload, so
any rank can compute any part of the result. The byte is mapped to a whole number from 1 to `largest`, or from
`-largest` to `largest` for signed terms. That number is multiplied by `scale`. If a floating-point term is zero, the
byte's lowest bit chooses between 0.0 and -0.0.
"""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from pytest_gpucomm.device.kernel import Bytes, Memory, kernels_in
from pytest_gpucomm.payload.kernels import ALL_BITS
from pytest_gpucomm.payload.sequence import INDEX_BITS, ROUND_BITS, SENDER_BITS, ByteSequence

OPS: dict[str, Any] = {"sum": np.add, "max": np.maximum, "min": np.minimum}
INTEGER, FLOAT, BFLOAT = range(3)

_MEMBER_WORDS = (1 << SENDER_BITS) // 64
_PIECE = 65536  # elements at a time, so that the working arrays stay in the processor's cache

_kernel = kernels_in("pytest_gpucomm.payload", "terms.cu")


class Terms(NamedTuple):
    """The terms of some ranks in one round, and the operation that joins them."""

    mul: int
    add: int  # the addend of rank 0's sequence, from which the other ranks' addends follow
    largest: int
    signed: int
    scale: int
    op: int  # a position in OPS
    itemsize: int
    encoding: int
    ranks: tuple[int, ...]

    def words(self) -> tuple[int, ...]:
        """Return the fields of the `Terms` struct in `terms.cu` as 64-bit words. `ranks` becomes a bit mask."""
        members = sum(1 << rank for rank in self.ranks)
        return *self[:-1], *(members >> 64 * word & ALL_BITS for word in range(_MEMBER_WORDS))

    @classmethod
    def from_words(cls, words: Iterable[int]) -> "Terms":
        fields: list[Any] = list(words)
        members = np.unpackbits(np.array(fields[-_MEMBER_WORDS:], "<u8").view(np.uint8), bitorder="little")
        return cls._make([*fields[:-_MEMBER_WORDS], tuple(np.flatnonzero(members).tolist())])

    def result(self, first: int, count: int) -> Any:
        """Return `count` elements of the result, starting at element `first`.

        If `ranks` has a single rank, the result is that rank's terms.
        """
        span, lowest = (2 * self.largest + 1, -self.largest) if self.signed else (self.largest, 1)
        levels = (self._random(rank, first, count) * np.array([span], np.uint16) >> 8 for rank in self.ranks)
        values = reduce(list(OPS.values())[self.op], levels, next(levels).astype(np.int32))
        return (values + lowest * (1 if self.op else len(self.ranks))) * self.scale

    def negative_zeros(self, values: Any, first: int) -> Any:
        """Return where `values`, the terms of one rank from element `first` on, are negative zero."""
        if self.encoding == INTEGER or not self.signed or len(self.ranks) > 1:
            return np.zeros(values.size, bool)
        return (values == 0) & (self._random(self.ranks[0], first, values.size) & 1).view(bool)

    def encode(self, values: Any) -> Any:
        """Return the bits of each value, as an unsigned integer."""
        if self.encoding == BFLOAT:  # the upper half of a float32
            return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
        return values.astype(f"{'f' if self.encoding == FLOAT else 'i'}{self.itemsize}").view(f"u{self.itemsize}")

    def difference(self, found: Bytes, values: Any) -> Any:
        """Return the bits of each element of `found` that differ from `values`. 0.0 and -0.0 count as equal."""
        bits = found.view(f"u{self.itemsize}") ^ self.encode(values)
        if self.encoding != INTEGER and self.signed:
            bits[values == 0] &= ~self.sign
        return bits

    @property
    def sign(self) -> Any:
        return np.dtype(f"u{self.itemsize}").type(1 << 8 * self.itemsize - 1)

    def _random(self, rank: int, first: int, count: int) -> Bytes:
        add = self.add + (rank << ROUND_BITS + INDEX_BITS) * self.mul & ALL_BITS
        return ByteSequence(self.mul, add).bytes(first, count)


@_kernel
def fill_terms(memory: Memory, buffer: int, nbytes: int, offset: int, *words: int) -> None:
    terms = Terms.from_words(words)
    for at, first, values in _pieces(terms, nbytes, offset):
        bits = terms.encode(values)
        bits[terms.negative_zeros(values, first)] = terms.sign
        memory(buffer + at, bits.nbytes)[:] = bits.view(np.uint8)


@_kernel
def check_result(memory: Memory, output: int, buffer: int, nbytes: int, offset: int, *words: int) -> None:
    terms = Terms.from_words(words)
    compared = wrong = first = stop = 0
    for at, _, values in _pieces(terms, nbytes, offset):
        bits = terms.difference(memory(buffer + at, values.size * terms.itemsize), values)
        compared += bits.nbytes
        if count := int(np.count_nonzero(bits.view(np.uint8))):
            low, high = np.flatnonzero(bits)[[0, -1]].tolist()
            wrong += count
            first = first or ALL_BITS - at - low * terms.itemsize
            stop = at + (high + 1) * terms.itemsize
    memory(output, 32).view(np.uint64)[:] = compared, wrong, first, stop


def _pieces(terms: Terms, nbytes: int, offset: int) -> Iterator[tuple[int, int, Any]]:
    """Yield each piece's offset in the buffer, the number of its first element, and its values."""
    for at in range(0, nbytes, _PIECE * terms.itemsize):
        first = (offset + at) // terms.itemsize
        yield at, first, terms.result(first, min(_PIECE, (nbytes - at) // terms.itemsize))
