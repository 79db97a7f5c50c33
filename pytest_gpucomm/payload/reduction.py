"""Inputs for a reduction whose result is exact, so that it can be checked to the bit.

Each rank's inputs are pseudo-random whole numbers, which `terms.py` derives from the seed, the round and the rank. They
are small enough that every partial sum is exact in the dtype, so the order of the additions does not matter. Any rank
can compute the inputs of all ranks, and so a check needs no communication and no stored copy of the result.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from pytest_gpucomm.device import Buffer, as_buffer
from pytest_gpucomm.device.foreign import writable
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.streams import stream_handle
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import Arrival, Finding
from pytest_gpucomm.payload.damage import record_damage
from pytest_gpucomm.payload.diagnosis import guard_findings
from pytest_gpucomm.payload.reduction_diagnosis import ReductionDiagnosis
from pytest_gpucomm.payload.scanner import Scanner, SequenceView
from pytest_gpucomm.payload.sequence import MAX_BYTES, SENDER_BITS, ByteSequence, Identity
from pytest_gpucomm.payload.terms import BFLOAT, FLOAT, INTEGER, OPS, Terms

# The largest result that is allowed in each dtype. Every whole number up to this limit is exact in the dtype, and
# differs from the poison in its most significant byte.
_EXACT = {"bfloat16": 256, "float16": 2048, "float32": 2**24, "int8": 127, "uint8": 254, "int16": 32511}
_EXACT |= {"uint16": 65279} | dict.fromkeys(("float64", "int32", "uint32", "int64", "uint64"), 2**30)
_LARGEST_TERM = 251
# The 256 values of a random byte map to 127 terms. So two byte values give a zero: one gives 0.0, and the other -0.0.
_LARGEST_SIGNED_TERM = 63


class Reduction:
    """The inputs and the exact result of a sum, max or min over several ranks. `Payloads.reduction` returns it.

    A term is one rank's input for one element. Terms are whole numbers, so the result is exact in any order of
    operations. A rank has the same terms in every subgroup.

    The methods share three arguments. `array` is a `Buffer`, or a contiguous array of this dtype or of uint8. `offset`
    is the position, in bytes, at which the array starts within the whole input or result. `stream` is as for `Payload`.

    Attributes:
        dtype: The name of the elements' type.
        itemsize: The number of bytes in an element.
        op: "sum", "max" or "min".
        round: The number that selects the terms. Each round has different terms, so a stale result is recognised.
        rank: This process's rank.
        size: The number of ranks in the test.
        ranks: The ranks that take part, in ascending order.
        signed: If False, the terms are small and positive. If True, the terms use most of the dtype's precision, up
            to 30 bits, and include negative numbers and negative zero where the dtype has them.

    Raises:
        BadInput: A method got an array of another dtype, or a size or offset that is not a whole number of elements.
    """

    OPS: ClassVar[tuple[str, ...]] = tuple(OPS)

    def __init__(
        self,
        seed: int,
        dtype: Any,
        round: int,
        rank: int,
        size: int,
        ranks: Iterable[int] | None = None,
        op: str = "sum",
        signed: bool = False,
        relay: "Callable[[Reduction, Buffer, int], None] | None" = None,
    ) -> None:
        self.dtype = dtype_name(dtype)
        self.itemsize = itemsize(self.dtype)
        self.rank, self.size, self.round, self.op, self.signed = rank, size, round, op, signed
        self.ranks = _subgroup(ranks, size)
        if not isinstance(op, str) or op not in self.OPS:
            raise BadInput(f"{op!r} is not an op for a reduction: choose {', '.join(self.OPS)}")
        if op == "sum" and len(self.ranks) > _EXACT[self.dtype]:
            raise BadInput(f"a sum over {len(self.ranks):,} ranks cannot be exact in {self.dtype}")
        self._seed, self._relay = seed, relay
        # Repeated, this byte is below every result in a signed integer, above every result in an unsigned integer, and
        # NaN in a float.
        self._poison = 0x80 if self.dtype.startswith("int") else 0xFF

    def in_round(self, round: int) -> Self:
        """Return the same reduction with the terms of another round."""
        other = copy(self)
        other.round = round
        return other

    def fill(self, array: Any, *, rank: int | None = None, offset: int = 0, stream: Any = None) -> None:
        """Write the terms of `rank` to `array`. By default, `rank` is this process's rank.

        Raises:
            BadInput: `rank` is not a rank of the test, or the array is read-only.
        """
        rank = self.rank if rank is None else rank
        if rank not in range(self.size):
            raise BadInput(f"rank must be 0 to {self.size - 1}, not {rank!r}")
        scanner = self._scanner(array, offset, stream)
        writable(scanner.buffer)
        provenance.filled(scanner.buffer, self._write_terms(scanner, int(rank), offset), offset, scanner.stream)

    def poison(self, array: Any, *, offset: int = 0, stream: Any = None) -> None:
        """Fill `array` with a value that no exact result has, so that `check` recognises a result that never arrived.

        Raises:
            BadInput: The array is read-only.
        """
        scanner = self._scanner(array, offset, stream)
        writable(scanner.buffer)
        scanner.fill(SequenceView(ByteSequence(0, 0, int.from_bytes(bytes([self._poison] * 8), "little")), 0))
        provenance.cleared(scanner.buffer, scanner.stream)

    def check(
        self, array: Any, *, offset: int = 0, stream: Any = None, arrivals: Mapping[int, Arrival] | None = None
    ) -> None:
        """Check that `array` holds the result, and that its guard bytes are unchanged. 0.0 and -0.0 count as equal.

        Under `--gpucomm-inject`, this method damages the array first.

        Args:
            arrivals: For each other rank, the path by which that rank's terms arrive. The suites pass this argument, so
                that a failure blames only the paths from the ranks that the diagnosis shows to be at fault.

        Raises:
            Corruption: An element or a guard byte is wrong.
        """
        __tracebackhide__ = True
        scanner = self._scanner(array, offset, stream)
        buffer = scanner.buffer
        if self._relay:
            buffer.place.synchronize()
            self._relay(self, buffer, offset)
        result, wrong_bytes, findings = self._compare(scanner, offset)
        if findings := sorted([*findings, *guard_findings(scanner)], key=lambda each: each.start):
            blamed = provenance.arrivals(buffer) if arrivals is None else self._blamed(findings, arrivals)
            raise record_damage(buffer, wrong_bytes, findings, self.round, blamed, f"{self.op} on {buffer.place}")
        provenance.passed(buffer, result, offset)

    def _write_terms(self, scanner: Scanner, rank: int, offset: int) -> Hashable:
        """Write a rank's terms, and return a key that stands for them."""
        scanner.fill_terms(terms := self._terms(self.round)._replace(ranks=(rank,)), offset)
        return terms

    def _compare(self, scanner: Scanner, offset: int) -> tuple[Hashable, int, list[Finding]]:
        """Compare a buffer with the result. Return a key for the result, the number of wrong bytes, and findings."""
        terms = self._terms(self.round)
        tally = scanner.compare_result(terms, offset, 0, scanner.buffer.nbytes)
        diagnosis = ReductionDiagnosis(scanner, offset, self._terms, self.round, self.size, self.dtype, self._poison)
        return terms, tally.wrong, diagnosis.findings(tally)

    def _blamed(self, findings: list[Finding], arrivals: Mapping[int, Arrival]) -> list[Arrival]:
        """Return the paths from the ranks whose terms are wrong. Between two ranks there is only one path to blame."""
        senders = self.ranks if len(self.ranks) == 2 else [finding.sender for finding in findings]
        return list(dict.fromkeys(path for rank, path in arrivals.items() if rank in senders))

    def _terms(self, round: int) -> Terms:
        # With fewer values than ranks, nearly every max or min would be the same number, whichever ranks took part.
        least = 1 if self.op == "sum" else min(self.size, _LARGEST_SIGNED_TERM)
        share = max(_EXACT[self.dtype] // self.size, least)
        largest = min(share, _LARGEST_SIGNED_TERM if self.signed else _LARGEST_TERM)
        # The scale is odd, so that the terms use the dtype's lowest bits as well as its highest.
        scale = share // largest - 1 | 1 if self.signed else 1
        negatives = int(bool(self.signed) and not self.dtype.startswith("uint"))
        encoding = INTEGER if "int" in self.dtype else BFLOAT if self.dtype == "bfloat16" else FLOAT
        mul, add, *_ = Identity(self._seed, 0, round).sequence()
        op = list(OPS).index(self.op)
        return Terms(mul, add, largest, negatives, scale, op, self.itemsize, encoding, self.ranks)

    def _scanner(self, array: Any, offset: int, stream: Any) -> Scanner:
        buffer = as_buffer(array)
        held = str(getattr(array, "dtype", "uint8")).rpartition(".")[2]
        if held not in (self.dtype, "uint8"):
            raise BadInput(f"this reduction is in {self.dtype}, but the array holds {held}")
        if buffer.nbytes % self.itemsize or offset % self.itemsize or not 0 <= offset <= MAX_BYTES:
            raise BadInput(f"{buffer!r} at offset {offset:,} does not hold whole elements of {self.dtype}")
        return Scanner(buffer, stream_handle(stream, buffer.place.index))


def itemsize(dtype: str) -> int:
    """Return the number of bytes in an element of the dtype with this name."""
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def result_terms(reduction: Reduction) -> Terms:
    """Return an exact reduction's result in the form that the kernels take."""
    return reduction._terms(reduction.round)


def dtype_name(dtype: Any) -> str:
    """Return the name of a dtype of NumPy, CuPy or PyTorch, which may already be a name."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).rpartition(".")[2]
    if name not in _EXACT:
        raise BadInput(f"{dtype!r} is not a dtype for a reduction: choose {', '.join(sorted(_EXACT))}")
    return name


def _subgroup(ranks: Iterable[int] | None, size: int) -> tuple[int, ...]:
    if size > 1 << SENDER_BITS:
        raise BadInput(f"a reduction takes up to {1 << SENDER_BITS:,} ranks, not {size:,}")
    if ranks is None:
        return tuple(range(size))
    listed = list(ranks) if isinstance(ranks, Iterable) else []
    known = {int(rank) for rank in listed if isinstance(rank, Integral) and 0 <= int(rank) < size}
    if not listed or len(known) < len(listed):
        raise BadInput(f"ranks takes a list of distinct ranks from 0 to {size - 1}, not {ranks!r}")
    return tuple(sorted(known))
