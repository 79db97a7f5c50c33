"""The schedules of `TransportSuite`."""

import random
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, product

from pytest_gpucomm.calls.delays import AFTER_LAST_CALL, Gated, Held, Late
from pytest_gpucomm.calls.model import Batch
from pytest_gpucomm.calls.promises import TransportPromises
from pytest_gpucomm.calls.schedules.common import FEW_SIZES, shape_to_hold
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.calls.transfers import TRANSFERS
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.payload.sweep import Shape
from pytest_gpucomm.units import KiB, MiB

ROUTED_SIZE = 16 * MiB

_IN_FLIGHT = {"quick": 8, "standard": 32, "full": 64}
_REUSES = {"quick": 2, "standard": 4, "full": 8}
_COMPLETIONS = {"quick": 8, "standard": 16, "full": 32}
# The thread that receives a notification may first have to wait for a time slice. A put of this size lasts longer.
_SLOW_PUT = 64 * MiB

# The blocks in a list, by their size. The longest lists pass the limits that libraries tend to have, such as 1,024.
_LISTS = {"quick": {256: 2051, 16 * KiB: 259}, "standard": {256: 4099, 4 * KiB + 1: 259, 64 * KiB: 259}}
_LISTS["full"] = {**_LISTS["standard"], 256: 16_387, 32 * KiB: 2051}
_LARGEST_LIST = 128 * MiB
_LONGEST_RUN = 8  # The most blocks in a row that are adjacent in memory, except in one long run.
_DESCENDING_RUNS, _SHORT_BLOCKS = 1 / 8, 1 / 16  # The shares of runs that descend, and of blocks that are half full.

TransportWork = Workload[TransportPromises]


def each_size(work: TransportWork) -> Iterator[Batch]:
    """Time one transfer of each size, from each rank to the next."""
    for shape in work.shapes(work.sizes, vary=True):
        for sender in range(work.ranks):
            yield Batch((work.call(shape, ranks=(sender, (sender + 1) % work.ranks)),), timed=True)


def one_large_transfer(work: TransportWork) -> Iterator[Batch]:
    """Make one transfer that is large enough for a library to choose its fastest route."""
    yield Batch((work.call(Shape(work.allowed_size(ROUTED_SIZE))),), timed=True)


def both_directions(work: TransportWork) -> Iterator[Batch]:
    """Let every two ranks send to each other at once, at each size. In one batch, a rank is held."""
    ranks, shapes = range(work.ranks), work.shapes(work.sizes, vary=True)
    rounds = [pairs for total in ranks if (pairs := [(a, b) for a in ranks if (b := (total - a) % work.ranks) != a])]
    for number, shape in enumerate(shapes, 1):
        for pairs in rounds:
            is_held = shape is shape_to_hold(shapes) and pairs is rounds[0]
            delays = (Held(number % work.ranks),) if is_held else ()
            yield Batch(tuple(work.call(shape, ranks=pair) for pair in pairs), delays)


def many_in_flight(work: TransportWork) -> Iterator[Batch]:
    """Start many transfers of one size before waiting for any."""
    for shape in work.shapes([40, 4 * KiB + 1, 256 * KiB + 7]):
        calls = tuple(work.call(shape, slot=slot) for slot in range(_IN_FLIGHT[work.level]))
        yield Batch(calls, ordered=work.promises.ordered, keeps_source=True)


def mixed(work: TransportWork) -> Iterator[Batch]:
    """Make a put or a get, and then the transport's other operations in both directions, while one rank lags.

    The first call of a batch decides how the batch is completed, so puts appear only in a batch that starts with one.
    """
    operations = [
        each for each in work.offered if each in TRANSFERS.values() and (work.operation.is_put or not each.is_put)
    ]
    if len(operations) < 2:
        raise Unavailable("needs two operations or more to mix, found one")
    first, shuffler = (work.operation, (0, 1)), work.shuffler()
    others = [each for each in product(operations, [(0, 1), (1, 0)]) if each != first]
    for shape, late in product(work.shapes(FEW_SIZES), (0, 1)):
        calls = tuple(
            replace(work.call(shape, ranks=ranks, slot=slot), operation=operation)
            for slot, (operation, ranks) in enumerate([first, *shuffler.sample(others, len(others))])
        )
        yield Batch(calls, (Late(late, before=1),), description=f"among other operations with rank {late} late")


def scattered_blocks(work: TransportWork) -> Iterator[Batch]:
    """Move half the pages of rank 1's pool to random pages of rank 0's pool, with one call for each page."""
    count, shuffler = _IN_FLIGHT[work.level], work.shuffler()
    for size, *_ in work.shapes([512, 64 * KiB]):
        pages = range(0, 2 * count * size, size)
        offsets = zip(shuffler.sample(pages, count), shuffler.sample(pages, count), strict=True)
        calls = tuple(work.call(Shape(size, *ends), ranks=(1, 0)) for ends in offsets)
        yield Batch(calls, ordered=work.promises.ordered, pool=pages.stop)


def buffer_reuse(work: TransportWork) -> Iterator[Batch]:
    """Repeat a transfer on the same addresses, and overwrite its source as soon as the call is done.

    The other end is late, so a transport that reports completion too soon loses the race with the overwrite.
    """
    late = Late(0 if work.operation.caller == "receiver" else 1)
    for shape in work.shapes([64, MiB]):
        yield from [Batch((work.call(shape),), (late,), overwrite=True)] * _REUSES[work.level]


def order(work: TransportWork) -> Iterator[Batch]:
    """Follow each of two large transfers with a small transfer.

    The target of puts can see a wrong order only if it looks at the right moment. So two puts also go to one
    destination, where the data of the second must remain.
    """
    if not work.promises.ordered:
        raise Unavailable("the transport promises no order; if it does, set ordered = True on the class")
    for shape in work.shapes([KiB, 64 * KiB, 2 * MiB]):
        sizes = [shape.size, work.allowed_size(32)] * 2
        yield Batch(tuple(work.call(shape, slot=slot, size=size) for slot, size in enumerate(sizes)), ordered=True)
        if work.operation.is_one_sided:
            first = replace(work.call(shape, slot=1), dst_offset=shape.dst_offset, superseded=True)
            calls = first, replace(work.call(shape), round=1)
            yield Batch(calls, ordered=True, description="which followed a put to the same destination")


def completion(work: TransportWork) -> Iterator[Batch]:
    """Repeat transfers that take a while, with the end that does not make the call held in every other transfer.

    A library that reports a transfer done while that end still has work to do is then caught in the act.
    """
    held = Held(0 if work.operation.caller == "receiver" else 1)
    for shape in work.shapes([256 * KiB + 7, 4 * MiB + 13]):
        for number in range(_COMPLETIONS[work.level]):
            yield Batch((work.call(shape),), (held,) if number % 2 else (), overwrite=True)


def notification(work: TransportWork) -> Iterator[Batch]:
    """Put with a notification. The sender either starts once the target is waiting, or is stopped inside its call.

    After its call, the sender sleeps before it polls the library. If the data moves only while the sender polls, but
    the notification is sent at once, the notification arrives first. In stream order, the sender's stream is also
    delayed, so a notification that the host sends without waiting for the stream arrives first too.
    """
    shapes = work.shapes([64, 256 * KiB + 7, _SLOW_PUT])
    for shape in shapes:
        for number in range(2 * _REUSES[work.level]):
            first = Held(0) if number % 2 and shape is shape_to_hold(shapes) else Late(0)
            yield Batch((work.call(shape),), (first, Late(0, AFTER_LAST_CALL), Gated(0)), overwrite=True)


def block_lists(work: TransportWork, adjacent: str) -> Iterator[Batch]:
    """Move long lists of blocks, as the pages of a KV cache are moved.

    `adjacent` is "source", "destination" or "both". On that side the list has runs of blocks that are neighbours in
    memory, and on the other side no two blocks touch. With "both", half the list is one run, as in a new pool, so a
    merged block can outgrow a limit. In the list's second half some blocks are half full, as a sequence's last page is.
    """
    shuffler, counts = work.shuffler(), dict[int, int]()
    for wanted, count in _LISTS[work.level].items():
        size = work.allowed_size(wanted)
        counts.setdefault(size, min(count, max(2, _LARGEST_LIST // size)))
    for size, count in counts.items():
        runs = [count // 2] if adjacent == "both" else []
        while left := count - sum(runs):
            runs.append(min(left, shuffler.randint(2, _LONGEST_RUN)))
        src_pages, dst_pages = (
            _place_runs(runs if adjacent in (side, "both") else [1] * count, shuffler)
            for side in ("source", "destination")
        )
        half = work.allowed_size(max(1, size // 2))
        blocks = tuple(
            Shape(half if number > count // 2 and shuffler.random() < _SHORT_BLOCKS else size, src * size, dst * size)
            for number, (src, dst) in enumerate(zip(src_pages, dst_pages, strict=True))
        )
        # The pool has spare pages at its end, so that a run which is wrongly merged still ends within the pool.
        yield Batch((replace(work.call(Shape(size)), blocks=blocks),), pool=(2 * count + _LONGEST_RUN) * size)


def _place_runs(lengths: list[int], shuffler: random.Random) -> list[int]:
    """Return the page of each block. The runs lie in random order with a page between them, and some descend."""
    shuffled = shuffler.sample(range(len(lengths)), len(lengths))
    starts = dict(zip(shuffled, accumulate((lengths[run] + 1 for run in shuffled), initial=0), strict=False))
    pages: list[int] = []
    for run, length in enumerate(lengths):
        ascending = range(starts[run], starts[run] + length)
        pages += reversed(ascending) if length <= _LONGEST_RUN and shuffler.random() < _DESCENDING_RUNS else ascending
    return pages
