"""A loop over sizes and offsets, on buffers that are allocated once.

Each step of a sweep has a size, an offset in the source, an offset in the destination, and a new round of data. A
failed check does not end the sweep. The sweep keeps the failure and goes on, so that the report shows the smallest
size that fails as well as the largest. After the last step, the sweep raises the failure of the largest size.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import Any, NamedTuple, Protocol

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.device import Buffer, CudaError, Gpu
from pytest_gpucomm.device.driver import OUT_OF_MEMORY
from pytest_gpucomm.device.kernels import GUARD
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.payload.control import Control
from pytest_gpucomm.payload.corruption import Corruption, stand_for
from pytest_gpucomm.payload.payload import Payload
from pytest_gpucomm.payload.payloads import Payloads, Relay
from pytest_gpucomm.payload.reduction import Reduction
from pytest_gpucomm.payload.shapes import RandomShapes
from pytest_gpucomm.units import MiB, counted, exact_size, parse_size, rounded_size

# Pairs of a source offset and a destination offset: both aligned, both misaligned equally, or misaligned differently.
_OFFSETS = [(0, 0), (1, 1), (0, 3), (5, 0), (4, 8), (13, 7), (16, 32)]
_PASSES = {"quick": 1, "standard": 1, "full": 2}
_VARIED_STEPS = {"quick": 2, "standard": 4, "full": 12}
_LARGEST_VARIED = {"quick": MiB, "standard": 4 * MiB, "full": 256 * MiB}
_CONTROL_STEPS = 3
_USABLE_MEMORY = 0.8


class Allocator(Protocol):
    def alloc(self, size: int, /) -> Buffer: ...


class Shape(NamedTuple):
    """The size of a transfer, and the offsets at which it starts in the source buffer and in the destination buffer."""

    size: int
    src_offset: int = 0
    dst_offset: int = 0


@dataclass(frozen=True)
class Step:
    """One transfer of a sweep.

    Attributes:
        size: The number of bytes to transfer.
        src_offset: Where the transfer starts in the source buffer.
        dst_offset: Where the transfer starts in the destination buffer.
        round: The round of this step's payloads.
    """

    size: int
    src_offset: int
    dst_offset: int
    round: int
    _sweep: "Sweep"
    _control: Control | None = None
    _run_length: int = 0

    @property
    def synchronized(self) -> bool:
        """False in a control step, in which the test must leave out the synchronisation that it is testing."""
        return self._control is None

    def payload(self, sender: int = 0) -> Payload:
        """Return this step's payload for `sender`, a number from 0 to 1,023. Any other number raises `BadInput`."""
        return Payload(self._sweep.payloads.get().seed, sender, self.round, run_length=self._run_length)

    def previous(self, sender: int = 0) -> Payload:
        """Return the previous step's payload for `sender`. A read that comes too early finds this data.

        The payload never has runs, even if the previous step had a `run_length`.
        """
        return self._sweep.payloads.get(self.round - 1, sender)

    def src(self, buffer: Buffer) -> Buffer:
        """Return this step's part of a source buffer from `Sweep.alloc`, with new guard bytes on both sides.

        If `buffer` is a mapping of another rank's buffer, the part gets no guard bytes.

        Raises:
            BadInput: The part does not fit in `buffer`. For a mapping, the part is cut short instead.
        """
        return self._part(buffer, self.src_offset)

    def dst(self, buffer: Buffer) -> Buffer:
        """Return this step's part of `buffer`, a destination from `Sweep.alloc`, with guard bytes as for `src`."""
        return self._part(buffer, self.dst_offset)

    def check(self, payload: Payload | Reduction, *buffers: Any, offset: int = 0, stream: Any = None) -> None:
        """Check each of `buffers` as `payload.check` does, with the same `offset` and `stream`.

        This method does not raise `Corruption`. The sweep raises it after the last step. In a control step, wrong data
        is only counted.
        """
        for buffer in buffers:
            if self._control:
                self._control.check(payload, buffer, offset=offset, stream=stream)
                continue
            try:
                payload.check(buffer, offset=offset, stream=stream)
            except Corruption as corruption:
                self._sweep.hold(corruption)

    def check_received(self, payload: Payload | Reduction, buffer: Buffer, *, offset: int = 0) -> None:
        """Check that `buffer`, which your own transport has filled, holds `payload` from byte `offset` on.

        Use this method in place of `check` so that `--gpucomm-inject` can damage the buffer first. That shows whether
        the test would notice a fault. As with `check`, the sweep raises any `Corruption` after the last step.
        """
        if self._sweep.relay and isinstance(payload, Payload):  # `Reduction.check` calls the relay itself.
            self._sweep.relay(payload, buffer, offset)
        self.check(payload, buffer, offset=offset)

    def _part(self, buffer: Buffer, offset: int) -> Buffer:
        return buffer.carve(self.size, offset) if buffer.has_margins else buffer[offset : offset + self.size]


class Sweep:
    """A loop over sizes and offsets. The `gpu_sweep` fixture provides it.

    Call `alloc` once, and then iterate over the sweep to get each `Step`. In a test with several ranks, every rank must
    do both, and all ranks get the same steps. The loop raises `Corruption` after its last step if any check failed.

    Attributes:
        payloads: The test's `Payloads`.
        sizes: The sizes of the steps in bytes, smallest first. `alloc` removes the sizes that do not fit in memory.
    """

    def __init__(self, payloads: Payloads, peers: Peers | None = None, relay: Relay | None = None) -> None:
        self.payloads = payloads
        self.relay = relay
        self.sizes = payloads.sizes()
        self._multiple_of = 1
        self._passes = _PASSES[payloads.level]
        self._peers = peers or Peers()
        self._round = 0
        self._varied: list[Shape] = []
        self._failures: list[Corruption] = []

    def alloc(
        self, *allocators: Allocator, sizes: Iterable[int | str] | None = None, multiple_of: int = 1, vary: bool = False
    ) -> list[Buffer]:
        """Allocate buffers that are large enough for every step. This method is collective.

        Sizes that do not fit in free memory are left out, and the report lists them.

        Args:
            allocators: Objects with an `alloc` method, such as a `Gpu`, a `Host` or an NVSHMEM `Team`.
            sizes: The sizes of the steps, in place of the level's sizes.
            multiple_of: The offsets, and the level's sizes, become multiples of this number.
            vary: Whether to add a few steps whose sizes and offsets come from the seed. Those sizes lie between the
                smallest and the largest of the other sizes.

        Returns:
            One buffer from each allocator. Pass them to `Step.src` and `Step.dst`.

        Raises:
            BadInput: There is no allocator or no size.
            Unavailable: Not even the smallest size fits in memory. The test then skips.
        """
        if isinstance(sizes, str | int):
            raise BadInput(f"sizes takes a list, as in [{sizes!r}]")
        wanted = sorted(map(parse_size, self.payloads.sizes(multiple_of) if sizes is None else sizes))
        self._passes = _PASSES[self.payloads.level] if sizes is None else 1
        if not wanted or not allocators or not all(hasattr(each, "alloc") for each in allocators):
            raise BadInput("a sweep needs at least one size and one allocator, as in gpu_sweep.alloc(gpu_device)")
        room = self.measure_room(allocators, [(size, size) for size in wanted])
        self.sizes, self._multiple_of = [size for size in wanted if size <= room], multiple_of
        self._varied = varied_shapes(self.payloads, self.sizes, multiple_of, self._round) if vary else []
        return allocate(allocators, _extent(self.sizes, multiple_of))

    def measure_room(self, allocators: Sequence[Allocator], needs: Sequence[tuple[int, int]]) -> int:
        """Return how many bytes every rank can take from each of these allocators. Collective.

        `needs` has a pair for each transfer: its size, and the bytes that its buffers must have. The report lists the
        sizes whose buffers do not fit. If none fits, this method raises `Unavailable`.
        """
        free = min((each.free_memory() for each in allocators if hasattr(each, "free_memory")), default=2**63)
        frees, gpus = zip(*self._peers.allgather((free, {*map(_gpu_number, allocators)})), strict=True)
        room = int(min(frees) * _USABLE_MEMORY / len(allocators) / _most_sharing(self._peers.hosts, gpus))
        left_out = [size for size, nbytes in needs if nbytes > room]
        ledger.current.sizes_left_out = sorted({*ledger.current.sizes_left_out, *left_out})
        if len(left_out) == len(needs):
            smallest = exact_size(min(nbytes for _, nbytes in needs))
            raise Unavailable(f"needs memory for buffers of {smallest}, found {rounded_size(min(frees))} free")
        return room

    def __iter__(self) -> Iterator[Step]:
        return self._steps(0)

    def with_control(self) -> Iterator[Step]:
        """Yield the steps, and then a few control steps, whose `synchronized` is False.

        A control step shows that the test can detect a missing synchronisation. It never fails the test. The report
        says whether it read stale data.
        """
        return self._steps(_CONTROL_STEPS)

    @property
    def shapes(self) -> list[Shape]:
        """The size and the offsets of each step, in their order."""
        return [*fixed_shapes(self.sizes, self._multiple_of, self._passes), *self._varied]

    def next_step(self, shape: Shape, run_length: int = 0) -> Step:
        """Return a step with a new round of data, for a loop of your own. Call `finish` after that loop.

        Args:
            shape: The step's size and offsets, usually an item of `shapes`.
            run_length: The `run_length` of the step's payloads, as for `Payload`.
        """
        self._round += 1
        return Step(*shape, self._round, self, None, run_length)

    def _steps(self, control_steps: int) -> Iterator[Step]:
        __tracebackhide__ = True
        yield from map(self.next_step, self.shapes)
        control = Control()
        for _ in range(control_steps):
            self._round += 1
            yield Step(self.sizes[len(self.sizes) // 2], 0, 0, self._round, self, control)
        self._peers.barrier()  # every rank has checked its last step, so each reports what it found
        self.finish()

    def hold(self, *failures: Corruption) -> None:
        """Keep failures for `finish` to raise, so that the test goes on and finds the smallest size that fails."""
        self._failures += [failure.with_traceback(None) for failure in failures]

    def finish(self) -> None:
        """Raise the failure of the largest size. The loop calls this after its last step.

        Raises:
            Corruption: A check has failed since the previous call.
        """
        __tracebackhide__ = True
        failures, self._failures = self._failures, []
        if failures:
            largest = max(failures, key=lambda failure: failure.size)
            if len(failures) > 1:
                smallest = exact_size(min(failure.size for failure in failures))
                largest.add_note(f"{counted(len(failures), 'check')} failed; the smallest was of {smallest}")
            stand_for(largest, failures)
            raise largest


def fixed_shapes(sizes: Sequence[int], unit: int, passes: int = 1) -> list[Shape]:
    """Return a shape for each size in each pass. The offsets, in multiples of `unit`, change from shape to shape."""
    shapes = []
    for (repeat, size), (src_offset, dst_offset) in zip(product(range(passes), sizes), cycle(_OFFSETS)):
        is_timed = size == sizes[-1] and not repeat  # The bandwidth comes from this transfer, so it is aligned.
        shapes.append(Shape(size) if is_timed else Shape(size, src_offset * unit, dst_offset * unit))
    return shapes


def varied_shapes(payloads: Payloads, sizes: Sequence[int], unit: int, salt: int = 0) -> list[Shape]:
    """Return a few shapes that the seed chooses, with sizes between the first and the last of the sorted `sizes`."""
    smallest = max(sizes[0] + -sizes[0] % unit, unit)
    largest = min(sizes[-1], max(smallest, _LARGEST_VARIED[payloads.level]))
    if largest < smallest:
        return []
    random = RandomShapes(payloads.seed, salt)
    chosen = random.sizes(_VARIED_STEPS[payloads.level], smallest, largest)
    # Page boundaries are measured from the start of the allocation, which is GUARD bytes before the buffer.
    offsets = [random.offsets(chosen, GUARD, GUARD + _extent(sizes, unit)) - GUARD for _ in ("src", "dst")]
    return list(map(Shape, *((column // unit * unit).tolist() for column in (chosen, *offsets))))


def allocate(allocators: Iterable[Allocator], nbytes: int) -> list[Buffer]:
    """Return a buffer of at least `nbytes` from each allocator. Raise `Unavailable` if a GPU is out of memory."""
    try:
        return [allocator.alloc(nbytes + -nbytes % GUARD) for allocator in allocators]
    except CudaError as error:
        if error.code != OUT_OF_MEMORY:
            raise
        raise Unavailable(f"needs {rounded_size(nbytes)} of GPU memory, found it refused: {error}") from None


def _extent(sizes: Sequence[int], unit: int) -> int:
    """Return the bytes that a buffer needs for the largest size at the largest fixed offset."""
    return sizes[-1] + max(map(max, _OFFSETS)) * unit


def _gpu_number(allocator: Allocator) -> int | None:
    """Return the GPU whose memory the allocator takes, or None if it may take the host's, as the simulator does."""
    place = getattr(allocator, "place", allocator)
    return place.number if isinstance(place, Gpu) and not place.driver.simulated else None


def _most_sharing(hosts: Sequence[str], gpus: Sequence[set[int | None]]) -> int:
    """Return the largest number of ranks that allocate from the same GPU, or from the same host's memory."""
    if any(None in numbers for numbers in gpus):
        return max(Counter(hosts).values())
    return max(Counter((host, gpu) for host, numbers in zip(hosts, gpus, strict=True) for gpu in numbers).values())
