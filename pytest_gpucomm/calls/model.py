"""The data that schedules and operations are made of.

`Call` and `Batch` describe work for all ranks, in offsets and sizes. An operation turns a `Call` into a `LocalCall`,
which is one rank's share of that call, on real buffers.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_gpucomm.calls.delays import Delay
from pytest_gpucomm.device import Buffer
from pytest_gpucomm.payload import Corruption, Payload, Payloads, Reduction
from pytest_gpucomm.payload.sweep import Shape

COLUMNS = 4  # A transposed array has this many columns.


@dataclass(frozen=True, eq=False)
class Operation:
    """A kind of call, such as an all-reduce or a put.

    Attributes:
        name: The name of the adapter's method, and of the mechanism in the report.
        parameters: The names of that method's parameters. `LocalCall.values` has a value for each.
        lay_out: A function that returns one rank's share of a call.
        variants: Given the number of ranks, how many values of `Call.turn` give different calls, such as roots.
        block_per_rank: The larger buffer has one block of `Call.size` bytes for each rank.
        in_place: The operation has a form in which its two buffers overlap.
        reduces: The operation takes a dtype and an op.
        is_one_sided: The caller reads or writes its peer's memory, for which it needs the peer's descriptors.
        caller: For a transfer, the end that calls the method. It is None for a collective, which all ranks call.
        counterpart: For a transfer, the name and parameters of the method that the other end calls, if there is one.
    """

    name: str
    parameters: tuple[str, ...]
    lay_out: Callable[["Call", "Site"], "LocalCall"]
    variants: Callable[[int], int] = lambda ranks: 1
    block_per_rank: bool = False
    in_place: bool = False
    reduces: bool = False
    is_one_sided: bool = False
    caller: Literal["sender", "receiver"] | None = None
    counterpart: tuple[str, tuple[str, ...]] | None = None

    @property
    def is_transfer(self) -> bool:
        return self.caller is not None

    @property
    def is_put(self) -> bool:
        return self.is_one_sided and self.caller == "sender"

    @property
    def notifies(self) -> bool:
        """Whether the operation is a put whose target learns from the library that the data has arrived."""
        return self.is_put and self.counterpart is not None


@dataclass(frozen=True)
class Call:
    """One call, described in the same way on every rank.

    Attributes:
        ranks: The ranks that take part. For a transfer, they are the sender and then the receiver.
        size: The bytes in one rank's block, or in the whole buffer if the operation has no blocks.
        src_offset: Where the call's source starts in the engine's source buffer.
        dst_offset: Where the call's destination starts in the engine's destination buffer.
        unit: Every size and offset within the call is a multiple of this number of bytes.
        smallest: An operation that chooses the sizes of its parts makes no part smaller than this, unless it is empty.
        turn: A number that chooses the variant of the operation, such as its root.
        round: The round of the call's data, counted from the first round of its batch.
        full_range: A reduction's terms cover the whole range of the dtype. Otherwise they give an exact result.
        accumulate: The dtype that a sum is promised to be at least as precise as.
        superseded: A later put of the batch has the same destination, so only that put's data is checked.
        subgroup: The call is made on the adapter's subgroup for `ranks`.
        blocks: For a list, the blocks that the one call moves. `size` is then the size of the largest block.
    """

    operation: Operation
    ranks: tuple[int, ...]
    size: int
    src_offset: int = 0
    dst_offset: int = 0
    unit: int = 1
    turn: int = 0
    round: int = 0
    dtype: str | None = None
    op: str = "sum"
    in_place: bool = False
    full_range: bool = False
    accumulate: str | None = None
    superseded: bool = False
    subgroup: bool = False
    blocks: tuple[Shape, ...] = ()
    smallest: int = 1

    @property
    def span(self) -> int:
        """The bytes from the start to the end of the call's larger buffer, or of its list of blocks."""
        if self.blocks:
            return max(max(src_offset, dst_offset) + size for size, src_offset, dst_offset in self.blocks)
        return self.size * (len(self.ranks) if self.operation.block_per_rank else 1)


class ArrayLayout(NamedTuple):
    """Which of a call's arrays are not contiguous, and in which way.

    The arrays are copies of the call's buffers. Each copy starts `distance` bytes after its buffer, in the same memory.
    """

    kind: Literal["strided", "transposed"]
    arrays: Literal["inputs", "outputs", "inputs and outputs"]
    distance: int


@dataclass(frozen=True)
class Batch:
    """Calls that follow each other with no barrier between them, and that are then checked together.

    Every rank starts its calls in the order of the list, so calls that block until they are matched cannot deadlock.

    Attributes:
        delays: The delays that upset the timing of the calls.
        shares_buffers: The calls use the same buffers, so the stream must order each call after the call before it.
            Otherwise all calls are started before any is waited for.
        overwrite: A source is overwritten as soon as its call is done. In stream order, that always happens.
        keeps_source: A transfer's source is not overwritten, and is checked afterwards to be as it was.
        timed: The batch is one transfer that is alone on an idle GPU, so its rate goes in the report.
        ordered: The transfers must arrive in the order of the list.
        same_bits: Every rank must get the same bits from the batch's all-reduces.
        reallocate: The engine first frees its buffers and allocates them again, often at the same addresses.
        drops_inputs: The inputs are temporary arrays. Each is dropped as soon as its call has started, and its memory
            is given to a new array that the stream overwrites.
        bystanders: New buffers are allocated just before the batch, and the batch must leave them alone. They take the
            place of memory that the library has freed.
        optional: The batch, and all after it, are left out once the test has used most of its time.
        layout: The library gets arrays that are not contiguous, on an idle GPU.
        graph: The calls are replayed from a CUDA graph. The first batch with these calls captures the graph.
        pool: If not zero, the calls move blocks within pools of this many bytes. The blocks get no guards, and all
            other bytes of the destination's pool must stay as they were.
        description: Words that end the note on a failure, such as "with rank 1 late".
    """

    calls: tuple[Call, ...]
    delays: tuple[Delay, ...] = ()
    shares_buffers: bool = False
    overwrite: bool = False
    keeps_source: bool = False
    timed: bool = False
    ordered: bool = False
    same_bits: bool = False
    reallocate: bool = False
    drops_inputs: bool = False
    bystanders: bool = False
    optional: bool = False
    layout: ArrayLayout | None = None
    graph: bool = False
    pool: int = 0
    description: str = ""

    @property
    def extent(self) -> int:
        """The number of bytes that each of the engine's two buffers must have for this batch."""
        end = self.pool or max(max(call.src_offset, call.dst_offset) + call.span for call in self.calls)
        return self.layout.distance + 2 * end if self.layout else end

    @property
    def size(self) -> int:
        return max(call.size for call in self.calls)

    @property
    def rounds(self) -> int:
        """The number of rounds of data that the batch uses."""
        return 1 + max(call.round for call in self.calls)


class Site(NamedTuple):
    """What an operation needs to lay out a call on one rank.

    `src` and `dst` take an offset and a size, and return that part of the engine's source or destination buffer.
    """

    payloads: Payloads
    rank: int
    round: int
    src: Callable[[int, int], Buffer]
    dst: Callable[[int, int], Buffer]


class Part(NamedTuple):
    """A buffer that must hold `data`, starting at byte `offset` of the data. `sender` is None for a reduction."""

    buffer: Buffer
    data: Payload | Reduction
    offset: int = 0
    sender: int | None = None


@dataclass
class LocalCall:
    """One rank's share of a call.

    Attributes:
        values: The value of each parameter that the adapter's method may take.
        inputs: The parts that are filled before the call.
        outputs: The parts that are poisoned before the call, and checked after it.
        method: The name and the parameters of the method that this rank calls. A passive target has None.
        failures: What the checks of this call have found.
    """

    call: Call
    values: dict[str, Any]
    inputs: list[Part]
    outputs: list[Part]
    method: tuple[str, tuple[str, ...]] | None = field(init=False)
    failures: list[Corruption] = field(default_factory=list)

    def __post_init__(self) -> None:
        operation = self.call.operation
        end = "sender" if self.inputs else "receiver"
        is_caller = operation.caller in (None, end)
        self.method = (operation.name, operation.parameters) if is_caller else operation.counterpart

    @property
    def parts(self) -> list[Part]:
        return [*self.inputs, *self.outputs]

    @property
    def dtype(self) -> str:
        """The dtype of the call's arrays. Only a reduction's arrays hold anything but bytes."""
        return self.values.get("dtype") or "uint8"

    @property
    def key(self) -> tuple[object, ...]:
        """What tells a transfer from the others in its batch. Both ends have the same key."""
        return self.call.ranks, self.call.dst_offset

    @property
    def is_passive(self) -> bool:
        return not self.method

    @property
    def is_exposed(self) -> bool:
        """Whether a peer reads or writes this rank's buffers one-sidedly, which no stream of this rank can order."""
        operation = self.call.operation
        return operation.is_one_sided and operation.caller == ("receiver" if self.inputs else "sender")

    def prepare(self, stream: Any = None) -> None:
        """Poison the outputs and fill the inputs. The inputs come second, since in place they overlap the outputs."""
        for part in self.outputs:
            part.data.poison(part.buffer, offset=part.offset, stream=stream)
        for part in self.inputs:
            part.data.fill(part.buffer, offset=part.offset, stream=stream)

    def overwrite_inputs(self, stream: Any = None) -> None:
        """Overwrite the inputs that are the caller's to reuse once its call is done.

        A reduction gets the terms of the round before, so that a wrong result shows which rank's input was read late.
        """
        if self.call.in_place or self.is_exposed:
            return
        for buffer, data, offset, _ in self.inputs:
            if isinstance(data, Reduction):
                data.in_round(data.round - 1).fill(buffer, offset=offset, stream=stream)
            elif not any(buffer is output.buffer for output in self.outputs):
                data.poison(buffer, offset=offset, stream=stream)
