"""The search inside kernels.

A kernel's loads and stores to global memory are instrumented. A first rerun, the survey, lists the accesses that each
launch executes. Later reruns hold warps in front of those accesses, which means that the warps spin before they
continue. Holding every warp would not change the order of the warps, so each access is also tried with only some warps
or some blocks held.

Holds at two accesses can cancel out, for example when they delay both the producer and the consumer. So each access
gets its own reruns if the kernel is small, or if time allows. Otherwise, neighbouring accesses share a rerun, and a
bisection finds the access that caused a failure.

A large kernel has hundreds of accesses, most of which come from unrolled loops. Long holds at all of them would take
minutes. A hold also delays the warp's later accesses, so one long hold can cover a run of data accesses. But a store to
a flag, or a poll, needs its own long hold. Different warps usually execute such an access, or execute it a different
number of times. So consecutive accesses form a sequence if the same warps execute them the same number of times. The
first load and the first store of each sequence always get a hold of at least `SHORTEST_DELAY`. The holds at the other
accesses get shorter as the kernel gets larger.

A test can launch a kernel from several lines of Python, which this module calls places. A race may exist in the
launches from just one place. So each access is held in at least one launch from each place, as far as time allows.
"""

from collections.abc import Hashable, Iterator
from itertools import groupby
from math import ceil
from typing import NamedTuple

from pytest_gpucomm.races.messages import Rerun, RerunTrace, SeenAccess, StepSite, TracedStep
from pytest_gpucomm.races.reruns import LONGEST_DELAY, MAX_HOLDS, SHORTEST_DELAY, Confirmation, Reruns
from pytest_gpucomm.races.streams import ends_first, grouped_by, in_turn

# Each warp is in one of four classes. From the lowest bit up, they are the first warp of the first block, the other
# warps of the first block, the first warps of the other blocks, and the rest. `cuda/patch.cu` has the same order.
WARP_GROUPS = {
    0b1111: "all warps",
    0b1010: "all warps but the first of each block",
    0b1100: "all blocks but the first",
    0b0011: "the first block",
    0b0101: "the first warp of each block",
    0b0010: "all warps of the first block but its first",
}

_SHORTEST_HOLD, _LONGEST_HOLD = 0.001, 0.05  # seconds
# The survey covers this many launches of a kernel in each process, or one launch from each place if that is more.
_SURVEYED_LAUNCHES = 16
_HELD_LAUNCHES = 3  # Each access is held in up to this many launches from each place.
_FEWEST_PLACES = 2  # However large a kernel is, its launches from this many places are held.
# The total delay to aim at for one kernel. The search first holds fewer launches from each place, then shortens the
# holds, and then leaves out places. The starts of sequences keep their long holds, so the total can be much larger.
_SECONDS_OF_DELAY = 2.0
# The time to aim at for one kernel's reruns, without their delays. If needed, several accesses share a rerun.
_SECONDS_OF_RERUNS = 1.5
# An attempt holds one access for one group of warps. If a kernel needs at most this many attempts, each attempt gets
# its own rerun, however slow the test is.
_FEW_ATTEMPTS = 32
_SHORT_HOLDS = (
    "Some loads and stores of a large kernel were delayed by under 5 ms, which may be too short to expose a race with "
    "the host."
)
_MIDDLE_PROCESSES = (
    "Several processes ran the same kernel code. The kernel was searched only in the first and the last process."
)
_MANY_PLACES = (
    "A kernel was launched from many lines of Python. Its launches from some of those lines were not searched."
)


class WarpRace(NamedTuple):
    access: SeenAccess  # the last access whose hold makes the test fail, in the last launch where it does
    warps: str  # a description of the held warps, from WARP_GROUPS
    confirmation: Confirmation


class _Attempt(NamedTuple):
    """One instruction to hold, for one group of warps."""

    group: int  # a key of WARP_GROUPS
    holds: list[SeenAccess]  # one instruction, in one or more launches

    @property
    def offset(self) -> int:
        return self.holds[0].offset


def launches_to_survey(trace: RerunTrace) -> list[TracedStep]:
    """Choose launches of each kernel that may communicate, including one from each place in the code."""
    launches = [step for step in trace.steps if _may_communicate(step) and not step.captured]
    chosen = []
    for of_kernel in grouped_by(launches, lambda step: (step.site.issuer, step.site.name)):
        places = grouped_by(of_kernel, lambda step: step.place)
        chosen += in_turn(places)[: max(_SURVEYED_LAUNCHES, len(places))]
    return chosen


def kernels_only_in_graphs(trace: RerunTrace, launches: list[TracedStep]) -> set[str]:
    """Return the kernels that may communicate, but cannot be searched because only graphs launch them."""
    return {step.site.name for step in trace.steps if _may_communicate(step)} - {step.site.name for step in launches}


def find_races(survey: RerunTrace, patched: frozenset[str], reruns: Reruns) -> Iterator[WarpRace]:
    """Yield, for each kernel, the last access whose hold makes the test fail, if the kernel has such an access."""
    order = {step.site: index for index, step in enumerate(survey.steps)}
    places: dict[StepSite, Hashable] = {step.site: step.place for step in survey.steps}
    accesses = sorted(survey.accesses, key=lambda access: order.get(access.launch, 0))
    for of_kernel in grouped_by(accesses, lambda access: access.launch.name):
        chosen = _of_distinct_processes(of_kernel)
        attempts = _with_delays(_attempts(chosen, places), _starts_of_sequences(chosen), reruns.seconds)
        if race := _search_attempts(attempts, order, patched, reruns):
            yield race
            continue
        holds = _holds(attempts)
        if len(chosen) < len(of_kernel):
            reruns.note_gap(_MIDDLE_PROCESSES)
        if _places_and_offsets(holds, places) != _places_and_offsets(chosen, places):
            reruns.note_gap(_MANY_PLACES)
        if any(access.delay < SHORTEST_DELAY / 2 for access in holds):
            reruns.note_gap(_SHORT_HOLDS)


def _may_communicate(step: TracedStep) -> bool:
    return step.is_kernel and not step.opaque


def _places_and_offsets(accesses: list[SeenAccess], places: dict[StepSite, Hashable]) -> set[Hashable]:
    return {(places.get(access.launch), access.offset) for access in accesses}


def _attempts(accesses: list[SeenAccess], places: dict[StepSite, Hashable]) -> list[_Attempt]:
    """List the combinations of access and warp group to try in one kernel, starting with its last instructions."""
    instructions = grouped_by(accesses, lambda access: (access.launch.issuer, access.offset, access.warps))
    seconds_per_attempt = _SECONDS_OF_DELAY / sum(len(_distinct_groups(first.warps)) for first, *_ in instructions)
    attempts = []
    for launches in instructions:
        held = _launches_to_hold(grouped_by(launches, lambda access: places.get(access.launch)), seconds_per_attempt)
        for warps, group in _distinct_groups(launches[0].warps).items():
            attempts.append(_Attempt(group, [access._replace(warps=warps) for access in held]))
    return sorted(attempts, key=lambda attempt: (-attempt.offset, list(WARP_GROUPS).index(attempt.group)))


def _distinct_groups(executing: int) -> dict[int, int]:
    """Return the keys of `WARP_GROUPS` to try at an access, each under the classes of warps that it would hold.

    Two groups need only one attempt if they differ only in warps that never execute the access.
    """
    return {group & executing: group for group in reversed(WARP_GROUPS) if group & executing}


def _launches_to_hold(by_place: list[list[SeenAccess]], seconds: float) -> list[SeenAccess]:
    """Choose the launches in which to hold one access, given `seconds` of delay for all of them together.

    One launch from each place is held even if the holds must be very short. A further launch from the same
    place is held only if every hold can still last `SHORTEST_DELAY`.
    """
    affordable_places = max(int(seconds / _SHORTEST_HOLD), _FEWEST_PLACES)
    count = max(int(seconds / SHORTEST_DELAY), min(len(by_place), affordable_places))
    return in_turn(ends_first(by_place), _HELD_LAUNCHES)[: min(count, MAX_HOLDS)]


def _of_distinct_processes(accesses: list[SeenAccess]) -> list[SeenAccess]:
    """Of the processes that execute the same instructions, keep only the first and the last."""

    def start_order(own: list[SeenAccess]) -> tuple[int, int, str]:
        rank, name = own[0].launch.issuer
        return rank, len(name), name  # The length puts "child 10" after "child 9".

    processes = sorted(grouped_by(accesses, lambda access: access.launch.issuer), key=start_order)
    kept = []
    for first, *others in grouped_by(processes, lambda own: frozenset(access.offset for access in own)):
        kept += first + (others[-1] if others else [])
    return kept


def _starts_of_sequences(accesses: list[SeenAccess]) -> set[tuple[StepSite, int]]:
    """Return the launch and the offset of the first load, and of the first store, in each sequence of accesses."""
    starts = set()
    for of_launch in grouped_by(accesses, lambda access: access.launch):
        in_order = sorted(of_launch, key=lambda access: access.offset)
        for _, sequence in groupby(in_order, lambda access: (access.warps, access.executions)):
            starts |= {(first.launch, first.offset) for first, *_ in grouped_by(sequence, _is_load)}
    return starts


def _with_delays(attempts: list[_Attempt], starts: set[tuple[StepSite, int]], test_seconds: float) -> list[_Attempt]:
    """Set the length of each hold. Ideally, a hold outlasts the rest of the test."""
    kernel_limit = _SECONDS_OF_DELAY / len(_holds(attempts))
    rerun_limit = LONGEST_DELAY / max(len(attempt.holds) for attempt in attempts)
    delay = min(SHORTEST_DELAY + test_seconds, _LONGEST_HOLD, kernel_limit, rerun_limit)

    def with_delay(access: SeenAccess) -> SeenAccess:
        shortest = SHORTEST_DELAY if (access.launch, access.offset) in starts else _SHORTEST_HOLD
        return access._replace(delay=max(delay, shortest))

    return [_Attempt(group, list(map(with_delay, holds))) for group, holds in attempts]


def _batches(attempts: list[_Attempt], affordable_reruns: int) -> list[list[_Attempt]]:
    """Divide the attempts into batches, one for each rerun.

    A batch must not hold both the producer and the consumer. So a batch is limited to one process, and to either loads
    or stores. A producer and a consumer are usually different warps, so all the attempts of a batch also use the
    same entry of `WARP_GROUPS`, and hold the same classes of warps.
    """

    def signature(attempt: _Attempt) -> Hashable:
        access = attempt.holds[0]
        return access.launch.issuer, _is_load(access), attempt.group, access.warps

    size = 1 if len(attempts) <= _FEW_ATTEMPTS else ceil(len(attempts) / max(affordable_reruns, 1))
    batches: list[list[_Attempt]] = []
    for alike in grouped_by(attempts, signature):
        total_delay = 0.0
        for index, attempt in enumerate(alike):
            total_delay += (delay := _total_delay(attempt.holds))
            if index == 0 or len(batches[-1]) == size or total_delay > LONGEST_DELAY:
                batches.append([])
                total_delay = delay
            batches[-1].append(attempt)
    return sorted(batches, key=lambda batch: -batch[0].offset)


def _search_attempts(
    attempts: list[_Attempt], launch_order: dict[StepSite, int], patched: frozenset[str], reruns: Reruns
) -> WarpRace | None:
    """Try all the attempts for one kernel. Once a race is confirmed, try only the accesses at higher offsets."""
    race: WarpRace | None = None
    for batch in _batches(attempts, int(_SECONDS_OF_RERUNS / reruns.seconds)):
        if later := [attempt for attempt in batch if not race or attempt.offset > race.access.offset]:
            holds = sorted(_holds(later), key=lambda access: (access.offset, launch_order.get(access.launch, 0)))
            race = _search_holds(holds, WARP_GROUPS[later[0].group], patched, reruns) or race
    return race


def _search_holds(holds: list[SeenAccess], warps: str, patched: frozenset[str], reruns: Reruns) -> WarpRace | None:
    """Rerun the test with all these holds. If the test fails, find the last hold that makes it fail, and confirm it."""

    def holding(start: int, end: int | None = None) -> Rerun:
        # The failure may need the total delay of all the holds. So when holds are removed, the others are lengthened.
        factor = _total_delay(holds) / _total_delay(holds[start:end])
        held = tuple(access._replace(delay=access.delay * factor) for access in holds[start:end])
        return Rerun(delay=round(max(access.delay for access in held), 3), patched=patched, held_warps=held)

    if not reruns.fails(holding(0)):
        return None
    index = reruns.last_failing(len(holds), holding)
    alone, with_later_holds = holding(index, index + 1), holding(index)
    confirmation = reruns.confirm([alone, with_later_holds])
    return WarpRace(holds[index], warps, confirmation) if confirmation else None


def _holds(attempts: list[_Attempt]) -> list[SeenAccess]:
    return [access for attempt in attempts for access in attempt.holds]


def _total_delay(holds: list[SeenAccess]) -> float:
    return sum(access.delay for access in holds)


def _is_load(access: SeenAccess) -> bool:
    return access.kind == "load"
