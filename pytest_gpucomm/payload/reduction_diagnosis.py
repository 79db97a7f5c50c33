"""Explains what is wrong with the result of an exact reduction.

The diagnosis cuts the damaged span into at most 15 parts. A kernel finds the first wrong element of each part, and a
sample that starts there is copied to the host. The sample is compared with the result that each known mistake would
give, such as a rank that was left out or counted twice. Neighbouring parts with the same explanation are merged. The
host reads only samples, so its work does not grow with the buffer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from msgspec.structs import replace

from pytest_gpucomm.channel.peers import named
from pytest_gpucomm.device.kernel import Bytes
from pytest_gpucomm.evidence import Finding, Kind
from pytest_gpucomm.payload.diagnosis import MAX_FINDINGS, late
from pytest_gpucomm.payload.scanner import Scanner, Tally
from pytest_gpucomm.payload.terms import BFLOAT, OPS, Terms

_SAMPLE = 2048  # elements
_SURE = 4  # A sample needs this many elements, since a shorter one could match a known mistake by chance.
# Negative zeros are blamed only if the probability that the damage coincides with them by chance is below this limit.
_CHANCE = 1e-4
_OTHER_ROUNDS = (-1, 1, -2, 2, -3, -4)


@dataclass
class ReductionDiagnosis:
    scanner: Scanner
    offset: int
    terms_of: Callable[[int], Terms]  # returns the terms of a round
    round: int
    size: int  # the number of ranks in the test, including those outside the subgroup
    dtype: str
    poison: int

    def findings(self, tally: Tally) -> list[Finding]:
        if not tally.wrong:
            return []
        terms = self.terms_of(self.round)
        elements = (tally.stop - tally.start) // terms.itemsize
        parts = min(MAX_FINDINGS - 1, -(-elements // _SAMPLE))
        width = -(-elements // parts) * terms.itemsize
        findings: list[Finding] = []
        for start in range(tally.start, tally.stop, width):
            part = self.scanner.compare_result(terms, self.offset, start, min(start + width, tally.stop))
            if not part.wrong:
                continue
            last = findings[-1] if findings and findings[-1].stop > start - width else None
            # Trying every guess is slow with many ranks. So if no guess explained a long range in the previous part,
            # this part is taken to continue that damage, and no guess is tried.
            is_noise = last and _is_unexplained(last) and last.stop - last.start >= _SAMPLE * terms.itemsize // 2
            finding = self._explain(terms, part.start, part.stop, guess=not is_noise)
            if last and (last.sentence == finding.sentence or (_is_unexplained(last) and _is_unexplained(finding))):
                finding = replace(findings.pop(), stop=finding.stop)
            findings.append(finding)
        return findings or [late(tally.start, tally.stop)]

    def _explain(self, terms: Terms, start: int, stop: int, *, guess: bool) -> Finding:
        found = self.scanner.read(start, min(stop, start + _SAMPLE * terms.itemsize))
        first, count = (self.offset + start) // terms.itemsize, found.size // terms.itemsize
        right = terms.result(first, count)
        bits = terms.difference(found, right)
        if not bits.any():
            return late(start, stop)
        judged = found[bits.view(np.uint8) != 0] if count == 1 else found  # Part of an element may have arrived.
        if (judged == self.poison).all():
            return Finding("unwritten", start, stop, "the poison is still there")
        if not found.any():
            return Finding("zeros", start, stop, f"zeros in place of the {list(OPS)[terms.op]}")
        for values, fitting in self._guesses(terms, first, count) if guess and count >= _SURE else ():
            if not terms.difference(found, values).any():
                source = None if fitting.source is None else fitting.source + start
                return replace(fitting, start=start, stop=stop, source=source)
        if self._follows_negative_zeros(terms, first, bits != 0):
            return Finding("garbage", start, stop, "wrong only where a term is negative zero", explained=True)
        at = int(np.flatnonzero(bits)[0])
        sentence = f"element {start // terms.itemsize + at:,} is {self._decode(terms, found)[at]}, not {right[at]}"
        return Finding("garbage", start, stop, sentence, explained=False)

    def _guesses(self, terms: Terms, first: int, count: int) -> Iterator[tuple[Any, Finding]]:
        """Yield the values that each known mistake would give, and its finding."""
        name, join = list(OPS.items())[terms.op]
        rows = np.array([terms._replace(ranks=(rank,)).result(first, count) for rank in range(self.size)])
        own = rows[list(terms.ranks)]
        right = join.reduce(own)
        rounds = [self.round + distance for distance in _OTHER_ROUNDS if self.round + distance >= 0]
        for round, (op, other) in product(rounds, enumerate(OPS)):  # The suite changes the op from call to call.
            values = self.terms_of(round)._replace(op=op).result(first, count)
            yield values, _guess(f"the {other} of round {round}", "stale", round=round)
        for other, function in OPS.items():
            yield function.reduce(own), _guess(f"the {other} in place of the {name}")
        yield join.reduce(abs(own)), _guess("the terms lost their signs")
        for rank, term, others in zip(terms.ranks, own, _without_each(own, join), strict=False):
            yield others, _guess(f"rank {rank} was left out", sender=rank)
            yield join(right, term), _guess(f"rank {rank} was counted twice", sender=rank)
            yield term, _guess(f"rank {rank} was the only term")  # The other ranks' terms are what is missing.
            for round in rounds:
                mistimed = self.terms_of(round)._replace(ranks=(rank,)).result(first, count)
                guess = _guess(f"the term of rank {rank} is from round {round}", "stale", round=round, sender=rank)
                yield join(others, mistimed), guess
        for ranks in _usual_groups(self.size, len(terms.ranks)):
            sentence = f"the {name} over {named(ranks)}, not over {named(terms.ranks)}"
            yield join.reduce(rows[list(ranks)]), _guess(sentence, "foreign")
        for rank in sorted(set(range(self.size)).difference(terms.ranks)):
            yield join(right, rows[rank]), _guess(f"rank {rank} is outside the subgroup", "foreign", sender=rank)
        nbytes = self.scanner.buffer.nbytes
        for source in 0, self.offset - nbytes, self.offset + nbytes:  # The first shard, and the two beside this one.
            if source >= 0:
                guess = _guess(f"the shard that starts at {source:,}, not at {self.offset:,}", "shifted", source=source)
                yield terms.result(first + (source - self.offset) // terms.itemsize, count), guess

    def _follows_negative_zeros(self, terms: Terms, first: int, wrong: Any) -> bool:
        alone = (terms._replace(ranks=(rank,)) for rank in terms.ranks)
        zeros = np.any([each.negative_zeros(each.result(first, wrong.size), first) for each in alone], axis=0)
        return bool(zeros[wrong].all() and zeros.mean() ** np.count_nonzero(wrong) < _CHANCE)

    def _decode(self, terms: Terms, found: Bytes) -> Any:
        if terms.encoding == BFLOAT:
            return (found.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return found.view(self.dtype)


def _guess(sentence: str, kind: Kind = "garbage", **details: Any) -> Finding:
    return Finding(kind, 0, 0, sentence, explained=True if kind == "garbage" else None, **details)


def _usual_groups(size: int, members: int) -> list[range]:
    """Return the groups that a library might have reduced over by mistake.

    These are all `size` ranks, each block of `members` consecutive ranks, and each group of evenly spaced ranks. For
    groups of 2 among 4 ranks, they are 0-3, then (0, 1) and (2, 3), then (0, 2) and (1, 3).
    """
    neighbours = (range(first, first + members) for first in range(0, size - members + 1, members))
    return [range(size), *neighbours, *(range(first, size, size // members) for first in range(size // members))]


def _without_each(rows: Any, join: Any) -> list[Any]:
    """Return the reduction of `rows` with each row left out in turn. With only one row, the list is empty."""
    if len(rows) < 2:
        return []
    before, after = join.accumulate(rows), join.accumulate(rows[::-1])[::-1]
    return [after[1], *join(before[:-2], after[2:]), before[-2]]


def _is_unexplained(finding: Finding) -> bool:
    return finding.explained is False
