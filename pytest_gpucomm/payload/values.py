"""Generates a reduction's inputs (its terms) from the whole range of a dtype, and says which results are acceptable.

The functions here are the NumPy versions of the kernels in `values.cu`.

The terms are made in words of 8 bytes. Each word takes random bits that all ranks share, and random bits for each rank.
In half the words, a rank's terms are just its random bits. In the other half the ranks share the upper bits of each
exponent, so that a sum must be rounded and may cancel. In one word of eight, each rank may instead have a special
pattern: a zero of either sign, an infinity, NaN, an extreme number, or a value that libraries use as a sentinel. The
last 4 of every 64 words repeat one such pattern, since some libraries look for a sentinel in a whole vector.

Overflow of integers is not tested. So the terms of an integer sum lose their upper bits, except in the words that may
be special, where one rank has its whole terms and the other ranks have zeros.

The results. Integers, a max and a min are exact. A floating-point sum of two terms is the exact sum, rounded to the
nearest number with ties to even. A sum of `n` terms takes `n - 1` roundings. In any order, the first `n - 2` roundings
add an error of at most `growth` times the sum of the terms' magnitudes, where `growth` is `(1 + u) ** (n - 2) - 1` and
`u` is the unit roundoff of the accumulator. The last rounding adds at most half a unit in the last place.

The check allows what libraries do not promise: subnormals may be flushed to zero, a max or min may give anything if a
term is NaN, and a sum may overflow if some order of addition would. Either zero equals the other, as do all NaNs.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from pytest_gpucomm.device.kernel import Memory, kernels_in
from pytest_gpucomm.payload.kernels import ALL_BITS
from pytest_gpucomm.payload.sequence import INDEX_BITS, ROUND_BITS, SENDER_BITS, ByteSequence

ALL_OPS = ("sum", "max", "min", "avg")
SUM, MAX, MIN, AVG = range(4)
MANTISSA_BITS = {"bfloat16": 7, "float16": 10, "float32": 23, "float64": 52}

_SHARED_INDEX = 1 << INDEX_BITS - 1  # The shared bits are the second half of rank 0's sequence.
_BLOCK, _RUN = 64, 4  # Each block of words ends in a run of one special pattern.
# A library that polls for its data may look at 32 or 64 bits, whatever the dtype.
_SENTINELS = (
    *(half << 32 | half for half in (0xFFFFFFFF, 0x80000000, 0x7FFFFFFF, 0x7FC00000, 0xDEADBEEF, 0xA5A5A5A5, 1)),
    1 << 63,
)
_SCALE = 2.0 ** -(SENDER_BITS + 1)  # With terms that are scaled by it, the check's own sums cannot overflow.
_PIECE = 131072  # The bytes that are worked on at a time, so that the arrays stay in the processor's cache.

_kernel = kernels_in("pytest_gpucomm.payload", "values.cu")


class Values(NamedTuple):
    """The terms of one reduction in one round. The methods take and return elements as unsigned integers."""

    mul: int
    add: int
    itemsize: int
    mantissa: int  # The bits after the point. It is 0 for an integer.
    is_signed: int
    op: int  # a position in ALL_OPS
    ranks: int
    accumulator: int  # The `mantissa` of the dtype that a sum must be as precise as.

    def words(self) -> tuple[int, ...]:
        """Return the kernels' last parameter."""
        return *self, int(np.float64(self._growth).view(np.uint64)), *self._masks, *self._specials

    @classmethod
    def from_words(cls, words: tuple[int, ...]) -> "Values":
        return cls(*words[: len(cls._fields)])

    def terms(self, first: int, count: int, ranks: Iterable[int] | None = None) -> Any:
        """Return `count` terms from element `first` on, in a row for each of `ranks`, by default all."""
        start, skipped = divmod(first * self.itemsize, 8)
        words = -(-(skipped + count * self.itemsize) // 8)
        near, kept, lowest, extension = map(np.uint64, self._masks)
        shared, specials = self._random(_SHARED_INDEX, start, words), np.array(self._specials, np.uint64)
        from_shared = (shared >> 3 & 1) * near
        mixed = np.flatnonzero(shared & 7 == 7)  # In these words, about half the ranks have a special pattern.
        in_runs = np.add.outer(np.arange(-start % _BLOCK, words + _BLOCK, _BLOCK), np.arange(-_RUN, 0)).ravel()
        in_runs = in_runs[(in_runs >= 0) & (in_runs < words)]
        blocks = (start + in_runs) // _BLOCK + (self.add >> 56)
        rows = []
        for rank in range(self.ranks) if ranks is None else ranks:
            own = self._random(rank << ROUND_BITS + INDEX_BITS, start, words)
            row = own ^ (own ^ shared) & from_shared
            special = mixed[own[mixed] & 1 == 1]
            row[special] = specials[own[special] >> 1 & 15]
            # Even and odd ranks step through the 16 patterns at different rates, so two neighbouring ranks meet every
            # pair of patterns.
            row[in_runs] = specials[blocks >> rank % 2 * 4 & 15]
            if not self.mantissa and self.op == SUM:
                whole, row = row, row & kept | (row >> 8 * self.itemsize - 1 & lowest) * extension
                for positions in mixed, in_runs:
                    row[positions] = whole[positions] * ((shared[positions] >> 32) * self.ranks >> 32 == rank)
            rows.append(row.view(self._bits)[skipped // self.itemsize :][:count])
        return np.array(rows)

    def decode(self, bits: Any) -> Any:
        """Return the numbers that these bits stand for. Floats of 16 bits become float32."""
        if not self.mantissa:
            return bits.view(f"{'i' if self.is_signed else 'u'}{self.itemsize}")
        if self.mantissa == MANTISSA_BITS["bfloat16"]:
            return (bits.astype(np.uint32) << 16).view(np.float32)
        return _every_float16().take(bits) if self.itemsize == 2 else bits.view(f"f{self.itemsize}")

    def canonical(self, bits: Any) -> Any:
        """Return the bits with one pattern for both zeros, and one pattern for every NaN."""
        if not self.mantissa:
            return bits
        size = bits & self._bits(self._sign - 1)
        return bits * (size != 0) | (size > self._infinity) * self._bits(2 * self._sign - 1)

    def result(self, terms: Any) -> Any:
        """Return the best result for the rows of `terms` as numbers, which are not rounded to the dtype."""
        numbers = self.decode(terms)
        with np.errstate(all="ignore"):
            if self.op in (MAX, MIN):
                return reduce(np.maximum if self.op == MAX else np.minimum, numbers)
            total = numbers.sum(axis=0, dtype=np.float64 if self.mantissa else numbers.dtype)
            return total / self.ranks if self.op == AVG else total

    def accepts(self, terms: Any, found: Any) -> Any:
        """Return, for each element, whether `found` is an allowed result for the rows of `terms`."""
        found = self.decode(found)
        if not self.mantissa:
            return found == self.result(terms)
        with np.errstate(all="ignore"):
            if self.op in (MAX, MIN):
                result = self.result(terms)
                return np.isnan(result) | (found == result) | (np.maximum(abs(found), abs(result)) < self._smallest)
            if self.op == SUM and len(terms) <= 2:
                return self._is_rounded_sum(self.decode(terms), found)
            return self._is_within_bound(self.decode(terms), found)

    def _is_rounded_sum(self, terms: Any, found: Any) -> Any:
        def matches(found: Any, total: Any) -> Any:
            total = self._rounded(total)
            is_flushed = (found == 0) & (abs(total) < self._smallest)
            return (found == total) | is_flushed | (np.isnan(found) & np.isnan(total))

        first, second = terms if len(terms) == 2 else (terms[0], np.zeros_like(found))
        is_right = matches(found, first + second)
        if (others := np.flatnonzero(~is_right)).size:
            for kept, flushed in (first[others], second[others]), (second[others], first[others]):
                is_subnormal, both = abs(flushed) < self._smallest, (abs(kept) < self._smallest) & (found[others] == 0)
                is_right[others] |= is_subnormal & (both | matches(found[others], kept))
        return is_right

    def _rounded(self, total: Any) -> Any:
        """Round a sum to the dtype. A sum of two 16-bit floats is not changed by its first rounding, to float32."""
        if self.mantissa == MANTISSA_BITS["bfloat16"]:
            bits = total.view(np.uint32)
            nearest = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1) & np.uint32(0xFFFF0000)).view(np.float32)
            return np.where(np.isnan(total), total, nearest)
        return self.decode(total.astype(np.float16).view(np.uint16)) if self.itemsize == 2 else total

    def _is_within_bound(self, terms: Any, found: Any) -> Any:
        def half_ulp(value: Any) -> Any:
            return (value.view(np.uint64) & np.uint64(0x7FF << 52)).view(np.float64) * 2.0 ** -(self.mantissa + 1)

        terms, found = (np.multiply(each, _SCALE, dtype=np.float64) for each in (terms, found))
        total, magnitude = terms.sum(axis=0), abs(terms).sum(axis=0)
        count = self.ranks if self.op == AVG else 1
        mean, error = total / count, magnitude * (self._growth / count)
        flushed = 2 * self.ranks * self._smallest * _SCALE
        is_right = np.isfinite(total) & (abs(found - mean) <= error + half_ulp(abs(mean) + error) + flushed)
        if (others := np.flatnonzero(~is_right)).size:
            terms, found, total = terms[:, others], found[others], total[others]
            sizes = np.where(np.isfinite(terms), abs(terms), 0).sum(axis=0)
            may_overflow = sizes * (1 + self._growth) >= math.ldexp((2 - 2.0**-self.mantissa) * _SCALE, self._bias)
            overflowed = may_overflow & (np.isnan(found) | (np.isinf(found) & np.isfinite(total)))
            is_right[others] = (found == total) | (np.isnan(found) & np.isnan(total)) | overflowed
        return is_right

    @property
    def _growth(self) -> float:
        roundings = max(self.ranks - 2, 0)
        roundings += self.accumulator > self.mantissa  # The last sum in a wider accumulator is rounded twice.
        roundings += 3 * (self.op == AVG)  # An average also rounds the last sum, the factor 1 / n and its products.
        own_error = (self.ranks + 1) * 2.0**-53  # The check's own sum, in float64, has an error too.
        return 1.001 * (math.expm1(roundings * math.log1p(2.0 ** -(self.accumulator + 1))) + own_error)

    @property
    def _bits(self) -> Any:
        return np.dtype(f"u{self.itemsize}").type

    @property
    def _sign(self) -> int:
        return 1 << 8 * self.itemsize - 1

    @property
    def _exponent_shift(self) -> int:
        """The position of the exponent's lowest bit. An integer's upper half stands for its exponent."""
        return self.mantissa or 4 * self.itemsize

    @property
    def _infinity(self) -> int:
        return self._sign - (1 << self._exponent_shift)

    @property
    def _bias(self) -> int:
        return self._sign - 1 >> self.mantissa + 1

    @property
    def _smallest(self) -> float:
        """The smallest normal number."""
        return math.ldexp(1, 1 - self._bias)

    @property
    def _masks(self) -> tuple[int, int, int, int]:
        """The four masks that turn a word of random bits into terms.

        - The upper bits of each element's exponent, which the ranks may share.
        - The bits of each element that a term of an integer sum keeps, so that the sum cannot overflow.
        - The lowest bit of each element.
        - The upper bits of one element, which sign-extend a negative term of an integer sum.
        """
        lowest, ones = ALL_BITS // (2 * self._sign - 1), 2 * self._sign - 1
        kept = ones >> (self.ranks - 1).bit_length() + self.is_signed
        near = self._infinity & ~(3 << self._exponent_shift)
        return near * lowest, kept * lowest, lowest, (ones ^ kept) * self.is_signed

    @property
    def _specials(self) -> tuple[int, ...]:
        """The 16 special words."""
        sign, infinity, unit = self._sign, self._infinity, 1 << self._exponent_shift
        elements = 0, sign, sign - 1, 1, unit, infinity - 1, infinity, sign | infinity
        return *(element * (ALL_BITS // (2 * sign - 1)) for element in elements), *_SENTINELS

    def _random(self, code: int, start: int, words: int) -> Any:
        sequence = ByteSequence(self.mul, self.add + code * self.mul & ALL_BITS)
        return sequence.bytes(8 * start, 8 * words).view(np.uint64)


@cache
def _every_float16() -> Any:
    """Return a table from bits to numbers, which is several times faster than NumPy's conversion."""
    with np.errstate(invalid="ignore"):  # Some of the NaNs are signalling.
        return np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)


@_kernel
def fill_values(memory: Memory, buffer: int, nbytes: int, offset: int, rank: int, *words: int) -> None:
    values = Values.from_words(words)
    for _, first, piece in _pieces(memory, buffer, nbytes, offset, values.itemsize):
        piece[:] = values.terms(first, piece.size, [rank])[0]


@_kernel
def check_values(memory: Memory, output: int, buffer: int, nbytes: int, offset: int, *words: int) -> None:
    values = Values.from_words(words)
    size = values.itemsize
    compared = wrong = start = stop = 0
    for at, first, found in _pieces(memory, buffer, nbytes, offset, size):
        compared += found.nbytes
        if (positions := np.flatnonzero(~values.accepts(values.terms(first, found.size), found))).size:
            wrong += positions.size * size
            start = start or ALL_BITS - at - int(positions[0]) * size
            stop = at + (int(positions[-1]) + 1) * size
    memory(output, 32).view(np.uint64)[:] = compared, wrong, start, stop


@_kernel
def digest_values(memory: Memory, output: int, buffer: int, nbytes: int, *words: int) -> None:
    values, total = Values.from_words(words), 0
    for at, _, found in _pieces(memory, buffer, nbytes, 0, values.itemsize):
        padded = np.pad(values.canonical(found).view(np.uint8), (0, -found.nbytes % 8)).view(np.uint64)
        weights = values._random(0, at // 8, padded.size) | 1  # An odd weight shows any change of one word.
        total += int(np.dot(padded ^ padded >> 32, weights))
    memory(output, 8).view(np.uint64)[:] = total & ALL_BITS


def _pieces(memory: Memory, buffer: int, nbytes: int, offset: int, size: int) -> Iterator[tuple[int, int, Any]]:
    """Yield each piece's offset in the buffer, the number of its first element, and its elements."""
    for at in range(0, nbytes, _PIECE):
        yield at, (offset + at) // size, memory(buffer + at, min(_PIECE, nbytes - at)).view(f"u{size}")
