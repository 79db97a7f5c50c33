"""A reduction whose terms cover the whole range of their dtype, and the diagnosis of a wrong result.

The diagnosis collects a sample of the wrong elements. It then tries known mistakes in turn, and names the first
mistake that would have given every element of the sample.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from msgspec.structs import replace

from pytest_gpucomm.device import Buffer
from pytest_gpucomm.device.kernel import THREADS
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import Finding, Kind
from pytest_gpucomm.payload.diagnosis import late
from pytest_gpucomm.payload.reduction import Reduction
from pytest_gpucomm.payload.scanner import Scanner, Tally
from pytest_gpucomm.payload.sequence import Identity, digest
from pytest_gpucomm.payload.values import (
    ALL_OPS,
    AVG,
    MANTISSA_BITS,
    MAX,
    MIN,
    Values,
    check_values,
    digest_values,
    fill_values,
)

_WINDOW = 4096  # The diagnosis reads this many elements at a time, starting at a wrong element.
_MOST_WINDOWS = 8
_SAMPLE = 64  # It reads no further window once it has this many wrong elements.
_SURE = 4  # A mistake is named only with this many wrong elements, since fewer could match it by chance.
_BLOCK_BYTES, _MOST_BLOCKS = THREADS * 8 * 4, 4096
_TERMS_SHOWN = 4


class FullRangeReduction(Reduction):
    """A sum, max, min or average of the terms that `values.py` describes. It is used as a `Reduction` is.

    Attributes:
        accumulate: A sum must be at least as precise as a sum in this dtype. None means the terms' own dtype.
    """

    OPS = ALL_OPS
    accumulate: str | None = None

    def digest(self, buffer: Buffer) -> int:
        """Return a checksum of a result, made on the buffer's device. 0.0 equals -0.0, and all NaNs are equal."""
        arguments = buffer.ptr, buffer.nbytes, *self._values(self.round).words()
        return int(buffer.place.run_for_output(digest_values, _blocks(buffer.nbytes), arguments, None)[:, 0].sum())

    def canonical_bits(self, buffer: Buffer) -> Any:
        """Copy a result's bits to the host, with one pattern for both zeros and one pattern for every NaN."""
        return self._values(self.round).canonical(np.frombuffer(buffer.read(), f"u{self.itemsize}"))

    def _values(self, round: int) -> Values:
        mul, add, *_ = Identity(digest(self._seed, self.ranks), 0, round).sequence()
        mantissa, is_signed = MANTISSA_BITS.get(self.dtype, 0), self.dtype.startswith("int")
        promised = MANTISSA_BITS[self.accumulate] if self.accumulate and self.op == "sum" else 0
        op = ALL_OPS.index(self.op)
        return Values(mul, add, self.itemsize, mantissa, int(is_signed), op, len(self.ranks), max(mantissa, promised))

    def _write_terms(self, scanner: Scanner, rank: int, offset: int) -> Hashable:
        if rank not in self.ranks:
            raise BadInput(f"rank {rank} has no terms, since the reduction is over the ranks {list(self.ranks)}")
        buffer, values, position = scanner.buffer, self._values(self.round), self.ranks.index(rank)
        arguments = buffer.ptr, buffer.nbytes, offset, position, *values.words()
        buffer.place.run(fill_values, _blocks(buffer.nbytes), arguments, scanner.stream)
        return values, position

    def _compare(self, scanner: Scanner, offset: int) -> tuple[Hashable, int, list[Finding]]:
        tally = self._tally(scanner, offset, 0, scanner.buffer.nbytes)
        return self._values(self.round), tally.wrong, [self._diagnose(scanner, offset, tally)] if tally.wrong else []

    def _tally(self, scanner: Scanner, offset: int, start: int, stop: int) -> Tally:
        arguments = scanner.buffer.ptr + start, stop - start, offset + start, *self._values(self.round).words()
        output = scanner.buffer.place.run_for_output(check_values, _blocks(stop - start), arguments, scanner.stream)
        return scanner.tally(output, start, stop)

    def _diagnose(self, scanner: Scanner, offset: int, tally: Tally) -> Finding:
        """Describe the first wrong element, and name the mistake that explains a sample of the wrong elements."""
        if not (sample := list(self._sample(scanner, offset, tally))):
            return late(tally.start, tally.stop)
        values, found = self._values(self.round), np.concatenate([bits for _, _, bits in sample])

        def terms_of(round: int) -> Any:
            terms = self._values(round).terms
            return np.hstack([terms(first, int(wrong[-1]) + 1)[:, wrong] for first, wrong, _ in sample])

        terms = terms_of(self.round)
        first, wrong, _ = sample[0]
        example = _example(values, first + int(wrong[0]) - offset // self.itemsize, terms[:, :1], found[:1])
        if (found.view(np.uint8) == self._poison).all():
            return Finding("unwritten", tally.start, tally.stop, "the poison is still there")
        earlier = terms_of(self.round - 1) if self.round else None
        for fits, guess in self._mistakes(values, terms, earlier, found) if found.size >= _SURE else ():
            if fits.all():
                return replace(guess, start=tally.start, stop=tally.stop, sentence=f"{guess.sentence}: {example}")
        return Finding("garbage", tally.start, tally.stop, example, explained=False)

    def _sample(self, scanner: Scanner, offset: int, tally: Tally) -> Iterator[tuple[int, Any, Any]]:
        """For a few windows, yield the number of the first element, and the positions and bits of wrong elements."""
        values, count = self._values(self.round), 0
        for _ in range(_MOST_WINDOWS):
            stop = min(tally.stop, tally.start + _WINDOW * self.itemsize)
            first, found = (offset + tally.start) // self.itemsize, scanner.read(tally.start, stop)
            found = found.view(f"u{self.itemsize}")
            if (wrong := np.flatnonzero(~values.accepts(values.terms(first, found.size), found))).size:
                yield first, wrong, found[wrong]
            count += wrong.size
            if count >= _SAMPLE or not (tally := self._tally(scanner, offset, stop, tally.stop)).wrong:
                return

    def _mistakes(self, values: Values, terms: Any, earlier: Any, found: Any) -> Iterator[tuple[Any, Finding]]:
        """Yield each known mistake as the elements that it would explain, and its finding.

        `earlier` has the terms of the round before, or is None in round 0.
        """
        yield from self._mistakes_of_format(values, terms, found)
        for op, name in enumerate(ALL_OPS if values.mantissa else ALL_OPS[:AVG]):
            yield values._replace(op=op).accepts(terms, found), _guess(f"the {name} in place of the {self.op}")
        round = self.round - 1
        if earlier is not None:
            yield values.accepts(earlier, found), _guess(f"the {self.op} of round {round}", "stale", round=round)
        for position, rank in enumerate(self.ranks if len(self.ranks) > 1 else ()):
            others = np.delete(terms, position, axis=0)
            yield values.accepts(others, found), _guess(f"rank {rank} was left out", sender=rank)
            twice = np.vstack([terms, terms[position]])
            yield values.accepts(twice, found), _guess(f"rank {rank} was counted twice", sender=rank)
            if earlier is not None:
                guess = _guess(f"the term of rank {rank} is from round {round}", "stale", round=round, sender=rank)
                yield values.accepts(np.vstack([others, earlier[position]]), found), guess
        yield (terms == found).any(axis=0), _guess("only one rank's term was kept")
        if values.mantissa:
            is_adjacent = values.accepts(terms, found + 1) | values.accepts(terms, found - 1)
            yield is_adjacent, _guess("not rounded to the nearest number, with ties to even")

    def _mistakes_of_format(self, values: Values, terms: Any, found: Any) -> Iterator[tuple[Any, Finding]]:
        """Yield the mistakes of a library that takes the elements for another dtype, or mishandles special values."""
        yield found == 0, _guess(f"zeros in place of the {self.op}", "zeros")
        if values.op in (MAX, MIN):
            for is_signed, name in enumerate(("unsigned", "signed")):
                as_integers = values._replace(mantissa=0, is_signed=is_signed)
                sentence = "compared as integers" if values.mantissa else f"compared as {name}"
                yield as_integers.accepts(terms, found), _guess(sentence)
        if not values.mantissa:
            yield from _mistakes_of_integer_sum(values, terms, found) if self.op == "sum" else ()
            return
        if self.op == "avg":
            for count in {len(self.ranks) - 1, len(self.ranks) + 1} - {0, 1}:
                yield values._replace(ranks=count).accepts(terms, found), _guess(f"divided by {count}")
        yield ~np.isfinite(values.decode(found)), _guess("NaN or infinity in place of the result")
        has_special = ~np.isfinite(values.decode(terms)).all(axis=0)
        is_largest = np.isinf(values.decode(found + 1))
        is_clamped = np.isfinite(values.decode(found)) & (has_special | is_largest)
        yield is_clamped, _guess("NaN or infinity became a finite number")
        yield values._replace(accumulator=values.mantissa).accepts(terms, found), _guess(f"summed in {self.dtype}")
        for name, mantissa in MANTISSA_BITS.items():
            if mantissa < values.mantissa and self.itemsize > 2:
                low_bits = found & found.dtype.type((1 << values.mantissa - mantissa) - 1)
                verb = "compared" if values.op in (MAX, MIN) else "summed"
                yield (low_bits == 0) | np.isnan(values.decode(found)), _guess(f"{verb} in {name}")


def _mistakes_of_integer_sum(values: Values, terms: Any, found: Any) -> Iterator[tuple[Any, Finding]]:
    right, numbers, bits = values.result(terms), values.decode(terms), 4 * values.itemsize
    error = found - right.view(found.dtype)
    yield error + found.dtype.type(1 << bits) == 0, _guess(f"the carry out of the lower {bits} bits was lost")
    yield error << bits == 0, _guess(f"only the lower {bits} bits are right")
    for name in "float64", "float32":
        with np.errstate(invalid="ignore"):  # The largest integers round to a float that is out of range.
            total = numbers.sum(axis=0, dtype=name).astype(right.dtype)
        yield total == values.decode(found), _guess(f"summed in {name}")


def _guess(sentence: str, kind: Kind = "garbage", **details: Any) -> Finding:
    return Finding(kind, 0, 0, sentence, explained=True, **details)


def _example(values: Values, element: int, terms: Any, found: Any) -> str:
    """Describe one wrong element. `terms` and `found` have one column."""
    shown = [*map(str, values.decode(terms)[:_TERMS_SHOWN, 0]), *["..."] * (len(terms) > _TERMS_SHOWN)]
    right = f"the {ALL_OPS[values.op]} of {', '.join(shown)} is {values.result(terms)[0]!s}"
    return f"element {element:,} is {values.decode(found)[0]!s}, but {right}"


def _blocks(nbytes: int) -> int:
    return min(nbytes // _BLOCK_BYTES + 1, _MOST_BLOCKS)
