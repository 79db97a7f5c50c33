"""What a schedule is made from."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from pytest_gpucomm.calls.memory import alignment_for
from pytest_gpucomm.calls.model import Call, Operation
from pytest_gpucomm.calls.promises import CollectivePromises, Promises, TransportPromises, listed
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.payload import Payloads
from pytest_gpucomm.payload.sweep import Shape, fixed_shapes, varied_shapes
from pytest_gpucomm.payload.values import MANTISSA_BITS
from pytest_gpucomm.units import GiB, MiB, parse_size

SMALL = MiB  # A call of up to this size is cheap enough to make in every variant.

_Promises = TypeVar("_Promises", bound=Promises, covariant=True)


@dataclass(frozen=True)
class Workload(Generic[_Promises]):
    """One operation of a library, and the limits within which a test may call it. It is equal on all ranks.

    Attributes:
        promises: What the library promises.
        ranks: The number of ranks.
        payloads: The test's payloads, which have its seed and its level.
        sizes: The suite's sizes, of a call's larger buffer.
        dtype: The dtype, if the operation reduces.
        in_stream_order: The adapter has a `stream`, and the buffers are on the GPU.
        offered: All the suite's operations that the adapter has, including their optional forms.
    """

    promises: _Promises
    operation: Operation
    ranks: int
    payloads: Payloads
    sizes: Sequence[int | str]
    dtype: str | None = None
    in_stream_order: bool = False
    offered: Sequence[Operation] = ()

    @property
    def level(self) -> str:
        return self.payloads.level

    @cached_property
    def unit(self) -> int:
        """The number of bytes of which every size and offset is a multiple."""
        try:
            itemsize = self.payloads.reduction(self.dtype).itemsize if self.dtype else 1
        except BadInput as too_many_ranks:  # The suite has already checked the dtype.
            raise Unavailable(f"needs an exact result, found that {too_many_ranks}") from None
        return math.lcm(self.promises.granularity, itemsize)

    @cached_property
    def ops(self) -> tuple[str, ...]:
        """The promised ops that apply to the dtype. Libraries do not agree on an average of integers."""
        promised = listed(self.promises.ops) if isinstance(self.promises, CollectivePromises) else ("sum",)
        if ops := tuple(op for op in promised if op != "avg" or self.dtype in (None, *MANTISSA_BITS)):
            return ops
        raise Unavailable(f"needs a floating-point dtype for avg, found {self.dtype}")

    @property
    def variants(self) -> int:
        """The number of turns that give different calls, with another op, root or pattern."""
        return max(len(self.ops) if self.operation.reduces else 1, self.operation.variants(self.ranks))

    def untested(self, *, on_gpu: bool) -> list[str]:
        """Return the kinds of call that could apply to this operation, but that the library does not promise."""
        promises, operation = self.promises, self.operation
        is_missing = {
            "stream order": on_gpu and not self.in_stream_order,
            "strided arrays": not promises.strided and not operation.is_one_sided,
            "sizes over 2 GiB": promises.max_size is not None and parse_size(promises.max_size) <= 2 * GiB,
        }
        if isinstance(promises, TransportPromises):
            is_missing["the order of transfers"] = not promises.ordered and operation.caller == "sender"
        if isinstance(promises, CollectivePromises):
            is_missing |= {
                "in-place calls": operation.in_place and not promises.in_place,
                "CUDA graphs": on_gpu and not promises.graphs,
                "equal bits on all ranks": operation.name == "all_reduce" and not promises.same_bits,
                "accumulation in float32": self.dtype in ("float16", "bfloat16") and not promises.accumulate,
            }
        return [name for name, missing in is_missing.items() if missing]

    def shuffler(self) -> random.Random:
        return random.Random(self.payloads.seed)

    def allowed_size(self, size: int | str) -> int:
        """Return the size of one block of a buffer of `size` bytes, rounded up to `unit` and limited by `max_size`."""
        step = self._blocks * self.unit
        count = -(-parse_size(size) // step)
        if (max_size := self.promises.max_size) is None:
            return count * self.unit
        if parse_size(max_size) < step:
            raise BadInput(f"max_size is {max_size!r}, but the smallest call takes {step:,} bytes")
        return min(count, parse_size(max_size) // step) * self.unit

    def shapes(self, sizes: Iterable[int | str], *, vary: bool = False) -> list[Shape]:
        """Return a shape for each allowed size, smallest first. With `vary`, the seed adds a few more."""
        if not (allowed := sorted(set(map(self.allowed_size, sizes)))):
            raise BadInput("a suite's sizes() must return at least one size")
        varied = varied_shapes(self.payloads, allowed, self.unit) if vary and allowed[0] <= SMALL else []
        return fixed_shapes(allowed, self.unit) + varied

    def call(
        self,
        shape: Shape,
        turn: int = 0,
        *,
        ranks: Iterable[int] | None = None,
        slot: int = 0,
        size: int | None = None,
    ) -> Call:
        """Return a call of this shape.

        Args:
            turn: Chooses the op and the root.
            ranks: By default, all ranks take part in a collective, and a transfer goes from rank 0 to rank 1.
            slot: Calls of one shape in different slots have separate buffers. Collectives in different slots also use
                different rounds of data.
            size: A smaller size than the shape's, for a call that keeps its slot.
        """
        alignment, span = alignment_for(self.unit), shape.size * self._blocks
        start = slot * (span + -span % alignment + 2 * alignment)
        is_transfer = self.operation.is_transfer
        return Call(
            self.operation,
            tuple(range(2 if is_transfer else self.ranks) if ranks is None else ranks),
            size or shape.size,
            start + shape.src_offset,
            start + shape.dst_offset,
            self.unit,
            turn,
            round=0 if is_transfer else slot,
            dtype=self.dtype,
            op=self.ops[turn % len(self.ops)],
            smallest=min(self.allowed_size(1), size or shape.size),
        )

    @property
    def _blocks(self) -> int:
        return self.ranks if self.operation.block_per_rank else 1
