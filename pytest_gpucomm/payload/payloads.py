"""The payloads and sizes of one test."""

from collections.abc import Callable, Iterable
from typing import Any

from pytest_gpucomm.device import Buffer
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.payload.full_range import FullRangeReduction
from pytest_gpucomm.payload.payload import Payload
from pytest_gpucomm.payload.reduction import Reduction
from pytest_gpucomm.payload.values import MANTISSA_BITS
from pytest_gpucomm.units import GiB, KiB, MiB, parse_size

_QUICK = [1, 7, 33, 255, 4 * KiB, 8 * KiB + 3, 64 * KiB - 1, 4 * MiB + 13]  # The last crosses 2 MiB pages.
_STANDARD = [*_QUICK, 2, 16, 4 * KiB - 1, 4 * KiB + 1, 64 * KiB, MiB + 1, 2 * MiB, 16 * MiB - 5, 64 * MiB]
_FULL = [*_STANDARD, 3, 8, 15, 17, 127, 512, 32 * KiB + 1, 2 * MiB - 1, 2 * MiB + 1, 256 * MiB + 3]
_SIZES = {"quick": _QUICK, "standard": _STANDARD, "full": _FULL}

HUGE_SIZES = (2 * GiB - 1, 2 * GiB + 1, 4 * GiB - 1, 4 * GiB + 4099)  # on both sides of 2**31 and 2**32

# Under --gpucomm-inject, a relay damages a buffer just before its check. It takes the data, the buffer and the offset.
Relay = Callable[[Payload | Reduction, Buffer, int], None]


class Payloads:
    """The test data and the sizes of one test. The `gpu_payloads` fixture provides it.

    It keeps no state, so equal arguments give equal data on every rank.

    Attributes:
        seed: The test's seed, which is derived from the run's seed and the test's id.
        level: "quick", "standard" or "full".
    """

    def __init__(
        self,
        seed: int,
        level: str = "standard",
        rank: int = 0,
        size: int = 1,
        relay: Relay | None = None,
        repetition: int = 0,
    ) -> None:
        self.seed = seed
        self._data_seed = seed ^ repetition  # A search for races changes the data of each rerun, and nothing else.
        self.level = level
        self._rank, self._size = rank, size
        self.relay = relay

    def get(self, round: int = 0, sender: int = 0) -> Payload:
        """Return the `Payload` of one round and sender. Every combination of the two has different bytes.

        Args:
            round: A number that tells one transfer from the next, so that a check recognises stale data.
            sender: A number that tells one origin from another, usually the rank that sends the data.

        Raises:
            BadInput: `round` is negative, or `sender` is not from 0 to 1,023.
        """
        return Payload(self._data_seed, sender, round)

    def reduction(
        self, dtype: Any, round: int = 0, ranks: Iterable[int] | None = None, op: str = "sum", signed: bool = False
    ) -> Reduction:
        """Return a `Reduction`, whose inputs ("terms") are whole numbers that give an exact result in any order.

        Args:
            dtype: A dtype of NumPy, CuPy or PyTorch, or its name.
            round: A number that tells one reduction from the next.
            ranks: The ranks that take part. By default, all ranks of the test do.
            op: "sum", "max" or "min".
            signed: Whether the terms include negative numbers and negative zero. Signed terms also use most of the
                dtype's precision, up to 30 bits.

        Raises:
            BadInput: An argument is invalid, or the dtype cannot hold an exact sum over so many ranks.
        """
        return Reduction(self._data_seed, dtype, round, self._rank, self._size, ranks, op, signed, self.relay)

    def full_range_reduction(
        self,
        dtype: Any,
        round: int = 0,
        ranks: Iterable[int] | None = None,
        op: str = "sum",
        accumulate: str | None = None,
    ) -> FullRangeReduction:
        """Return a reduction whose terms cover the whole range of `dtype`. Its check allows any order of summation.

        `dtype`, `round` and `ranks` are as for `reduction`.

        Args:
            op: "sum", "max" or "min", or for a floating-point dtype also "avg".
            accumulate: The name of a floating-point dtype, such as "float32". A sum must then be at least as precise as
                a sum in that dtype. By default, a sum need only be as precise as a sum in `dtype`.

        Raises:
            BadInput: An argument is invalid.
        """
        terms = FullRangeReduction(self._data_seed, dtype, round, self._rank, self._size, ranks, op, relay=self.relay)
        if op == "avg" and terms.dtype not in MANTISSA_BITS:
            raise BadInput(f"an average needs a floating-point dtype, not {terms.dtype}")
        if accumulate not in (None, *MANTISSA_BITS):
            raise BadInput(f"accumulate is the name of a floating-point dtype, such as 'float32', not {accumulate!r}")
        terms.accumulate = accumulate
        return terms

    def sizes(self, multiple_of: int = 1, max: int | str | None = None) -> list[int]:
        """Return the level's sizes in bytes, smallest first.

        Args:
            multiple_of: Each size is rounded up to a multiple of this number.
            max: A limit, such as "1MiB". Larger sizes are replaced by the largest multiple within the limit.

        Raises:
            BadInput: `multiple_of` is less than 1, or is larger than `max`.
        """
        if multiple_of < 1:
            raise BadInput(f"multiple_of must be 1 or more, not {multiple_of!r}")
        sizes = {size + -size % multiple_of for size in _SIZES[self.level]}
        if max is not None:
            largest = parse_size(max) // multiple_of * multiple_of
            if not largest:
                raise BadInput(f"no size up to {max} is a multiple of {multiple_of:,}")
            sizes = {min(size, largest) for size in sizes}
        return sorted(sizes)
