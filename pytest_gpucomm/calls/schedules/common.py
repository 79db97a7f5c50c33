"""The schedules of both suites."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, product

from pytest_gpucomm.calls.delays import Gated, Lagging, Late, size_to_hold
from pytest_gpucomm.calls.memory import alignment_for
from pytest_gpucomm.calls.model import COLUMNS, ArrayLayout, Batch
from pytest_gpucomm.calls.promises import Promises
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.calls.transfers import PUT_NOTIFY
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.payload.sweep import Shape
from pytest_gpucomm.units import GiB, KiB, MiB

FEW_SIZES = (200, 48 * KiB + 5, MiB + 3)

# The offsets of `alignment`, in units. Every offset of the source meets every offset of the destination.
_SKEWS = {"quick": (0, 1, 2), "standard": (0, 1, 2, 4, 8, 15), "full": tuple(range(16))}
_LONG_RUN = {"quick": 320, "standard": 2112, "full": 66_048}
_LONG_RUN_BATCHES = (64, 63, 1)  # These numbers of calls add up to 128.
_CALLS_IN_A_ROW = 3
_HUGE_SIZES = (2 * GiB + 4099, 4 * GiB + 4099)
_LARGE_ON_STREAM = {"quick": (), "standard": (16 * MiB,), "full": (16 * MiB, 64 * MiB)}
_INPUT_DROPPED = "whose input array was dropped and its memory reused (another stream needs record_stream to read it)"


def alignment(work: Workload[Promises]) -> Iterator[Batch]:
    """Make small calls with each combination of misaligned source and destination."""
    skews = [skew * work.unit for skew in _SKEWS[work.level]]
    # A copy may use other code when its buffers are aligned to 8 bytes, so even `quick` tries such an offset.
    if work.level == "quick" and work.operation.is_transfer:
        skews[-1] = 8 * work.unit
    for shape in work.shapes([3, 61, 16 * KiB + 5]):
        for turn, offsets in enumerate(product(skews, skews)):
            yield Batch((work.call(Shape(shape.size, *offsets), turn),))


def stream_order(work: Workload[Promises]) -> Iterator[Batch]:
    """Queue several calls on the same buffers, while the first rank's or the last rank's stream is held up."""
    if not work.in_stream_order:
        raise Unavailable("needs memory = 'cuda' and an object with a `stream` on which its calls are ordered")
    for turn, shape in enumerate(work.shapes([*FEW_SIZES, *_LARGE_ON_STREAM[work.level]])):
        batch = _calls_in_a_row(work, shape, turn)
        for late in batch.calls[0].ranks[0], batch.calls[0].ranks[-1]:
            yield replace(batch, delays=(Gated(late),), description=f"with the stream of rank {late} held up")


def lifetimes(work: Workload[Promises]) -> Iterator[Batch]:
    """Repeat a call on the same buffers with new data, and then on buffers that were freed and allocated again.

    The sizes go up and then down, so a library that grows its workspace meets a smaller call afterwards. A library
    that takes arrays in stream order also gets a temporary input, as in `all_reduce(out, x * 2)`.
    """
    shapes = work.shapes(FEW_SIZES)
    for shape in *shapes, shapes[0]:
        calls = (work.call(shape),)
        yield from [Batch(calls, overwrite=True, description="repeated on the same buffers")] * 2
        yield Batch(
            calls, reallocate=True, keeps_source=True, description="after the buffers were freed and allocated again"
        )
        if work.in_stream_order and work.promises.arrays and not work.operation.is_one_sided:
            yield Batch(calls, (Gated(calls[0].ranks[-1]),), drops_inputs=True, description=_INPUT_DROPPED)


def long_run(work: Workload[Promises]) -> Iterator[Batch]:
    """Make so many small calls that a library's 8-bit counters wrap, and at `full` its 16-bit counters.

    A wrapped counter lets a rank go on without its peer. That does harm only if the peer is behind. The counter may
    start at any value, so one rank lags at every call. That rank also sleeps before every 128th call and before the
    call after it, where a counter that started at 0 wraps. Each of those calls starts a batch, because in the middle
    of a batch the other rank's GPU may be even further behind.

    The lagging rank is the sender or the root, except around calls 768, 1,792 and so on, where it is the last rank.
    """
    (shape,) = work.shapes([64])
    calls = tuple(work.call(shape, slot=slot) for slot in range(max(_LONG_RUN_BATCHES)))
    done = 0
    for count in cycle(_LONG_RUN_BATCHES):
        if done >= _LONG_RUN[work.level]:
            return
        rank = calls[0].ranks[-1 if round(done / 256) % 4 == 3 else 0]
        period = 128 if done < _LONG_RUN["standard"] else 4096  # By then, an 8-bit counter has wrapped many times.
        delays = (Lagging(rank), Late(rank)) if done % period in (period - 1, 0) else (Lagging(rank),)
        position = f"among calls {done + 1:,} to {done + count:,}" if count > 1 else f"as call {done + 1:,}"
        description = f"{position} of a long run, with rank {rank} lagging"
        yield Batch(calls[:count], delays, optional=done >= _LONG_RUN["quick"], description=description)
        done += count


def layouts(work: Workload[Promises]) -> Iterator[Batch]:
    """Make calls on arrays that take every other element of their memory, and on transposed matrices.

    Only the inputs, only the outputs, or both have the layout. If both are transposed, the two mistakes of a library
    that ignores the strides cancel out.
    """
    if not work.promises.strided:
        raise Unavailable("the object does not promise to take strided arrays; if it does, set strided = True")
    if work.operation.is_one_sided:
        raise Unavailable("needs a call that takes both ends as arrays, found a put or a get")
    for turn, shape in enumerate(work.shapes(FEW_SIZES)):
        call, alignment = work.call(shape, turn), alignment_for(work.unit)
        distance = (Batch((call,)).extent // alignment + 2) * alignment
        # A matrix needs whole rows, which the uneven parts of an all-to-all are not.
        size = shape.size - shape.size % (COLUMNS * work.unit)
        has_rows = size >= work.allowed_size(1) and "src_sizes" not in work.operation.parameters
        for arrays in "inputs and outputs", "inputs", "outputs":
            description = f"whose {arrays} are every other element of an array"
            yield Batch((call,), layout=ArrayLayout("strided", arrays, distance), description=description)
            if has_rows:
                layout = ArrayLayout("transposed", arrays, distance)
                yield Batch((replace(call, size=size),), layout=layout, description=f"whose {arrays} are transposed")


def huge(work: Workload[Promises]) -> Iterator[Batch]:
    """Make calls whose sizes need more than 31 and 32 bits, and a transfer at an offset that needs more than 32."""
    shapes = [shape for shape in work.shapes(_HUGE_SIZES) if work.call(shape).span >= 2 * GiB]
    if work.operation.is_transfer:
        far = -(-4 * GiB // work.unit) * work.unit
        shapes.append(Shape(work.allowed_size(MiB), far, far))
    if not shapes:
        raise Unavailable(f"needs buffers of over 2 GiB, found max_size = {work.promises.max_size!r}")
    yield from (Batch((work.call(shape),)) for shape in shapes)


def for_race_search(work: Workload[Promises]) -> Iterator[Batch]:
    """Make a few calls with no delay of their own. The search for races runs them many times, and adds the delays."""
    (shape,) = work.shapes([48 * KiB])
    yield _calls_in_a_row(work, shape)
    if work.operation.is_put and PUT_NOTIFY in work.offered:
        yield Batch((replace(work.call(shape), operation=PUT_NOTIFY),), overwrite=True)


def _calls_in_a_row(work: Workload[Promises], shape: Shape, turn: int = 0) -> Batch:
    """Return a few calls in a row, which use the same buffers if the stream orders all access to those buffers."""
    shares = work.in_stream_order and not work.operation.is_one_sided
    # All calls use one variant. Another variant of all_to_all_v has other sizes, so its guards would overwrite data.
    rounds = range(_CALLS_IN_A_ROW)
    calls = tuple(replace(work.call(shape, turn, slot=0 if shares else round), round=round) for round in rounds)
    return Batch(calls, shares_buffers=shares, overwrite=True)


def shape_to_hold(shapes: Sequence[Shape]) -> Shape:
    """Return the shape at which a rank is `Held`: the first of 4 MiB or more, or else the largest."""
    smallest = size_to_hold(shape.size for shape in shapes)
    return next(shape for shape in shapes if shape.size >= smallest)
