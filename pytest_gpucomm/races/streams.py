"""The search among stream operations.

One rerun delays one stream of one process, by putting holds in front of some of the stream's operations. A hold is a
kernel that only spins. It also delays every operation that is queued after it, so not every operation needs its own
hold. The stream gets another hold only where other work may have caught up with the delayed stream: after an event, a
copy or a kernel that may communicate, after the host has waited for the GPU, and after some time has passed on the
host.

If the rerun fails, a bisection removes holds from the start of the stream. This finds the last operation whose delay
still makes the test fail.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple, TypeVar

from pytest_gpucomm.races.messages import Rerun, RerunTrace, TracedStep
from pytest_gpucomm.races.reruns import LONGEST_DELAY, MAX_HOLDS, SHORTEST_DELAY, Reruns

_Item = TypeVar("_Item")

_HOLDS_FOR_A_TEST = 256  # A test's streams share this number of holds, but each stream may use at least MAX_HOLDS.
_IDLE_PERIODS_OF_PEERS = 2  # for each stream
_HOLDS_WHILE_A_PEER_IDLES = 4  # in each of those periods
_QUICK_RERUN = 0.2  # seconds
_FEW_OPERATIONS = 16  # On a stream with at most this many operations, every operation gets a hold.
# The number of streams to search among those that run the same code in one process. A loop that creates a stream in
# each iteration produces many such streams.
_MAX_ALIKE_STREAMS = 8


class TracedStream(NamedTuple):
    operations: list[TracedStep]
    points: list[int]  # the indices of the operations that get a hold, in order


class SuspectOperation(NamedTuple):
    """An operation that may be part of a race, and the reruns that may confirm the race, in the order to try them."""

    step: TracedStep
    reruns: list[Rerun]


def traced_streams(trace: RerunTrace) -> list[TracedStream]:
    """Return each stream that had work, with the points at which to delay it."""
    operations: dict[Hashable, list[TracedStep]] = defaultdict(list)
    points: dict[Hashable, list[int]] = defaultdict(list)
    behind_a_hold: dict[Hashable, dict[str, float]] = defaultdict(dict)  # by process and stream: the time of the hold
    for step in trace.steps:
        process = step.site.issuer
        holds = behind_a_hold[process]
        if step.role == "work":
            stream = process, step.stream
            if step.time - holds.get(step.stream, 0) > SHORTEST_DELAY / 2:
                points[stream].append(len(operations[stream]))
                holds[step.stream] = step.time
            operations[stream].append(step)
        if step.role == "wait":
            holds.clear()
        elif not step.opaque:
            holds.pop(step.stream, None)
    share = max(_HOLDS_FOR_A_TEST // max(len(operations), 1), MAX_HOLDS)
    return [TracedStream(steps, _affordable(steps, points[stream], share)) for stream, steps in operations.items()]


def worth_searching(streams: list[TracedStream]) -> list[TracedStream]:
    """Return the streams to search. Of the streams of one process that run the same code, keep only a few."""

    def signature(stream: TracedStream) -> Hashable:
        return stream.operations[0].site.issuer, frozenset(step.site.code for step in stream.operations)

    return [each for alike in grouped_by(streams, signature) for each in ends_first(alike)[:_MAX_ALIKE_STREAMS]]


def find_suspects(stream: TracedStream, trace: RerunTrace, reruns: Reruns) -> Iterator[SuspectOperation]:
    """Delay the stream in several ways. Whenever the test fails, yield the last operation whose delay makes it fail."""
    for points, delay in _passes(stream, trace):
        if suspect := _search_points(stream.operations, points, delay, reruns):
            yield suspect


def grouped_by(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def ends_first(items: Sequence[_Item]) -> list[_Item]:
    """Sort the iterations of a loop, starting with those whose delay is most likely to expose a race.

    The second-to-last iteration comes first, because the last iteration can overtake it, and because a test may check
    only its final results. The last and the first iterations come next. The others follow with a stride that is halved
    repeatedly, so that any prefix of the result is spread over the whole loop.
    """
    count = len(items)
    spread = (index for bits in reversed(range(count.bit_length())) for index in range(0, count, 1 << bits))
    return [items[index] for index in dict.fromkeys([max(count - 2, 0), count - 1, *spread])]


def in_turn(loops: Iterable[Sequence[_Item]], most_of_each: int | None = None) -> list[_Item]:
    """Take one iteration from each loop, then a second from each loop, and so on, in the order of `ends_first`."""
    turns = zip_longest(*(ends_first(loop)[:most_of_each] for loop in loops))
    return [item for turn in turns for item in turn if item is not None]


def _affordable(operations: list[TracedStep], points: list[int], share: int) -> list[int]:
    """Choose `share` of the delay points, or more if that is needed to give each place in the code one point."""
    if len(operations) <= _FEW_OPERATIONS:
        return list(range(len(operations)))
    places = grouped_by(points, lambda index: operations[index].site.code)
    return sorted(in_turn(places)[: max(share, len(places))])


def _passes(stream: TracedStream, trace: RerunTrace) -> Iterator[tuple[list[int], float]]:
    """Yield the delay points and the delay for each rerun of a stream, starting with the stream's last points."""
    # Ideally, each hold lasts longer than the rest of the test. The limit on a rerun's total delay may shorten it.
    affordable = max(LONGEST_DELAY / 2 / len(stream.points), SHORTEST_DELAY)
    delay = round(min(SHORTEST_DELAY + trace.ended - stream.operations[0].time, affordable), 3)
    for end in range(len(stream.points), 0, -MAX_HOLDS):
        yield stream.points[max(0, end - MAX_HOLDS) : end], delay
    if needed := _delays_across_idle_times(stream.operations, trace, delay):
        longest_first = sorted(needed, key=lambda index: -needed[index])
        longest = needed[longest_first[0]]
        yield sorted(longest_first[: int(LONGEST_DELAY / longest)]), round(longest, 3)
    # The remaining passes add several reruns for each stream, which only a small test can afford.
    if sum(step.role == "work" for step in trace.steps) <= _HOLDS_FOR_A_TEST:
        yield from _passes_while_a_peer_idles(stream.operations, trace, delay)
        yield from _pass_with_few_long_holds(stream.operations, trace, delay)


def _pass_with_few_long_holds(
    operations: list[TracedStep], trace: RerunTrace, delay: float
) -> Iterator[tuple[list[int], float]]:
    """If the stream's many holds were short, spend the rerun's whole delay on a few holds.

    A hold delays all the operations that follow it until the host next waits for the GPU. So the holds go in front of
    the first operations after such waits, one for each place in the code. If the rerun's total delay does not allow
    that many holds, only the last holds are kept.
    """
    issuer, times = operations[0].site.issuer, [step.time for step in operations]
    waits = (step.time for step in trace.steps if step.role == "wait" and step.site.issuer == issuer)
    starts = sorted({0, *(bisect_left(times, wait) for wait in waits)} - {len(times)})
    starts = sorted(ends_first(each)[0] for each in grouped_by(starts, lambda index: operations[index].site.code))
    seconds = min(SHORTEST_DELAY + trace.ended - times[0], LONGEST_DELAY / 2)
    if seconds > 2 * delay:
        yield starts[-int(LONGEST_DELAY / seconds) :], round(seconds, 3)


def has_long_pause(trace: RerunTrace) -> bool:
    """Return whether a process resumed after a pause that no hold can outlast."""
    return any(end < trace.ended for _, end in _idle_periods(trace, LONGEST_DELAY))


def _idle_periods(trace: RerunTrace, delay: float) -> Iterator[tuple[float, float]]:
    """Yield the start and end of each period in which a process makes no CUDA call for about `delay` or longer."""
    for steps in grouped_by(trace.steps, lambda step: step.site.issuer):
        for start, end in pairwise([*(step.time for step in steps), trace.ended]):
            if end - start > max(delay - SHORTEST_DELAY, SHORTEST_DELAY):
                yield start, end


def _passes_while_a_peer_idles(
    operations: list[TracedStep], trace: RerunTrace, delay: float
) -> Iterator[tuple[list[int], float]]:
    """Delay the first operations that the stream issues while another process idles, until that process resumes.

    For example, rank 1 sleeps while rank 0 issues A, waits for A, and issues B. Delaying B cannot expose a race between
    A and rank 1, so A needs a long hold too. Only the longest idle periods are searched.
    """
    times = [step.time for step in operations]
    periods = []
    for start, end in _idle_periods(trace, delay):
        points = range(bisect_right(times, start), bisect_left(times, end) - 1)[:_HOLDS_WHILE_A_PEER_IDLES]
        resumes = end < trace.ended
        if resumes and points and delay < (needed := end - times[points[0]] + SHORTEST_DELAY) <= LONGEST_DELAY:
            periods.append((needed, list(points)))
    for needed, indices in sorted(periods, reverse=True)[:_IDLE_PERIODS_OF_PEERS]:
        seconds = min(1.5 * needed, LONGEST_DELAY)  # The peer may resume later in the next run.
        count = int(LONGEST_DELAY / seconds)
        for first in range(0, len(indices), count):
            yield indices[first : first + count], round(seconds, 3)


def _delays_across_idle_times(operations: list[TracedStep], trace: RerunTrace, delay: float) -> dict[int, float]:
    """Find the idle periods of processes, such as a sleep, that are so long that a hold of `delay` may end too early.

    For each such period, the result maps the index of the stream's last operation before the end of the period to a
    delay that outlasts the period.
    """
    needed: dict[int, float] = {}
    for _, end in _idle_periods(trace, delay):
        index = bisect_left(operations, end, key=lambda step: step.time) - 1
        seconds = end - operations[index].time + SHORTEST_DELAY
        if index >= 0 and delay < seconds <= LONGEST_DELAY:
            needed[index] = max(seconds, needed.get(index, 0))
    return needed


def _search_points(
    operations: list[TracedStep], points: list[int], delay: float, reruns: Reruns
) -> SuspectOperation | None:
    def holding(*indices: int) -> Rerun:
        return Rerun(delay=delay, held=frozenset(operations[index].site for index in indices))

    def holding_from(offset: int) -> Rerun:
        start = points[0] + offset
        return holding(start, *(index for index in points if index > start))

    # A delay sometimes fails to expose its race, for example when two streams share a hardware queue. So a quick test
    # gets two tries.
    first = reruns.delayed(holding_from(0))
    if not (first.failure or (first.seconds < _QUICK_RERUN and reruns.fails(holding_from(0)))):
        return None
    offset = reruns.last_failing(len(operations) - points[0], holding_from)
    alone, with_later_holds = holding(points[0] + offset), holding_from(offset)
    return SuspectOperation(operations[points[0] + offset], [alone, with_later_holds])
