"""The schedules of `CollectiveSuite`."""

from collections.abc import Iterator
from dataclasses import replace

from pytest_gpucomm.calls.delays import Delay, Held, Late
from pytest_gpucomm.calls.model import Batch
from pytest_gpucomm.calls.promises import CollectivePromises
from pytest_gpucomm.calls.schedules.common import FEW_SIZES, shape_to_hold
from pytest_gpucomm.calls.schedules.workload import SMALL, Workload
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.payload.sweep import Shape
from pytest_gpucomm.payload.values import MANTISSA_BITS
from pytest_gpucomm.units import KiB, parse_size

_BACK_TO_BACK = {"quick": 8, "standard": 16, "full": 64}
_REPLAYS = 3
_MIXES = 3  # Each operation comes this many times in a mixed batch.
_ROUNDED_VALUES = {"quick": 2**20, "standard": 2**22, "full": 2**23}  # elements
_EXACT_VALUES = 2**17
_MOST_VALUE_CALLS = 16  # for a library whose `max_size` holds only a part of those elements

CollectiveWork = Workload[CollectivePromises]


def each_size(work: CollectiveWork) -> Iterator[Batch]:
    """Make one call at a time, at each size. Small sizes, and all sizes at `full`, take each op, root and pattern."""
    for number, shape in enumerate(work.shapes(work.sizes, vary=True), 1):
        takes_all = shape.size <= SMALL or work.level == "full"
        for turn in range(number, number + work.variants) if takes_all else [0]:
            # The root moves on with each size, so that each op meets each root.
            yield Batch((replace(work.call(shape, turn), turn=turn + number * takes_all),))


def in_place(work: CollectiveWork) -> Iterator[Batch]:
    """Make the calls of `each_size` with buffers that overlap."""
    if not work.promises.in_place:
        raise Unavailable("the collectives do not promise to work in place; if they do, set in_place = True")
    for batch in each_size(work):
        yield replace(batch, calls=tuple(replace(call, in_place=True) for call in batch.calls))


def values(work: CollectiveWork) -> Iterator[Batch]:
    """Reduce terms from the whole range of the dtype, with each op.

    Some faults of a floating-point sum show in one pair of terms out of 100,000, so those sums get the most elements.
    Libraries choose their algorithm by size, so the suite's smaller sizes are tried too. Below level `full`, only
    an op that rounds its result gets all those sizes. Every other op gets a part of them.
    """
    is_float, itemsize = work.dtype in MANTISSA_BITS, work.payloads.reduction(work.dtype).itemsize
    for turn, op in enumerate(work.ops):
        is_rounded = is_float and op in ("sum", "avg")
        nbytes = itemsize * (_ROUNDED_VALUES[work.level] if is_rounded else _EXACT_VALUES)
        largest = work.call(Shape(work.allowed_size(nbytes)))
        repeats = min(-(-nbytes // largest.span), _MOST_VALUE_CALLS)
        sizes = [size for size in work.sizes if parse_size(size) < max(nbytes, 2 * SMALL)]
        sizes = sizes if is_rounded or work.level == "full" else sizes[turn :: len(work.ops)]
        shapes = [*work.shapes([200, 16 * KiB + 5, *sizes], vary=True), *[Shape(largest.size)] * repeats]
        calls = [work.call(shape, turn) for shape in shapes]
        if work.promises.in_place and work.operation.in_place:
            calls += [replace(work.call(shape, turn), in_place=True) for shape in work.shapes(FEW_SIZES)]
        compares_ranks = work.promises.same_bits and is_rounded and work.operation.name == "all_reduce"
        for call in calls:
            yield Batch(
                (replace(call, full_range=True, accumulate=work.promises.accumulate),), same_bits=compares_ranks
            )


def mixed(work: CollectiveWork) -> Iterator[Batch]:
    """Make calls of all the library's operations back to back, in an order from the seed, while one rank lags."""
    if len(work.offered) < 2:
        raise Unavailable("needs two operations or more to mix, found one")
    shuffler, widest = work.shuffler(), replace(work, operation=max(work.offered, key=lambda each: each.block_per_rank))
    for number, shape in enumerate(widest.shapes(FEW_SIZES), 1):
        operations = [each for _ in range(_MIXES) for each in shuffler.sample(work.offered, len(work.offered))]
        calls = tuple(
            replace(widest.call(shape, slot, slot=slot), operation=operation)
            for slot, operation in enumerate(operations)
        )
        late = number % work.ranks
        delays = tuple(Late(late, before) for before in range(1, len(calls), len(work.offered)))
        yield Batch(calls, delays, description=f"among other operations with rank {late} late")


def late_rank(work: CollectiveWork) -> Iterator[Batch]:
    """Make many calls back to back, while one rank sleeps before some of them."""
    count, shapes = _BACK_TO_BACK[work.level], work.shapes(FEW_SIZES)
    for number, shape in enumerate(shapes, 1):
        late = number % work.ranks
        # The late rank is the root of the first call, and of the second half of the calls. The other calls have a root
        # that is not late, and that can therefore run ahead of the late rank.
        # A tiny call between larger calls finds scratch space that is cleared only as far as the previous call used it.
        calls = tuple(
            work.call(
                shape, late + (0 < slot < count // 2), slot=slot, size=work.allowed_size(1) if slot % 4 == 2 else None
            )
            for slot in range(count)
        )
        delays: tuple[Delay, ...] = (Late(late, before=1), Late(late, before=count // 2 + 1))
        first = Held(late) if shape is shape_to_hold(shapes) else Late(late)
        yield Batch(
            calls, (first, *delays), overwrite=True, description=f"one of {count} back to back with rank {late} late"
        )


def graph(work: CollectiveWork) -> Iterator[Batch]:
    """Capture two calls into a CUDA graph, and replay it on new inputs.

    Before the last replay comes a larger call, for which a library may replace a workspace that the graph still uses.
    """
    if not work.promises.graphs:
        raise Unavailable("the collectives do not promise to work in a CUDA graph; if they do, set graphs = True")
    for number, shape in enumerate(work.shapes(FEW_SIZES), 1):
        calls = tuple(work.call(shape, number + slot, slot=slot) for slot in range(2))
        yield Batch(calls)  # Libraries connect and allocate at their first call, which a capture forbids.
        for replay in range(1, _REPLAYS + 1):
            if replay == _REPLAYS:
                yield Batch((work.call(Shape(work.allowed_size(4 * calls[0].span))),))
            yield Batch(
                calls, graph=True, bystanders=replay == _REPLAYS, description=f"in replay {replay} of its graph"
            )


def subgroups(work: CollectiveWork) -> Iterator[Batch]:
    """Let the even and the odd ranks make their calls at once, then the two halves, and then all ranks."""
    if work.ranks < 2:
        raise Unavailable("needs 2 ranks or more for a subgroup, found 1")
    ranks, half = list(range(work.ranks)), work.ranks // 2
    splits = [[ranks[::2], ranks[1::2]], [ranks[:half], ranks[half:]]]
    if work.ranks == 2:
        splits = [[ranks]]
    for number, shape in enumerate(work.shapes(FEW_SIZES), 1):
        for turn, split in enumerate(splits, number):
            calls = (work.call(shape, turn, ranks=members) for members in split if len(members) > 1)
            yield Batch(tuple(replace(call, subgroup=True) for call in calls))
        yield Batch((work.call(shape, number),))
