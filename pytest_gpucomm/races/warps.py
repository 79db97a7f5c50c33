"""The search inside kernels.

A kernel's loads and stores to global memory are instrumented. A first rerun, the survey, lists the accesses that each
launch executes. Later reruns hold warps in front of those accesses, which means that the warps spin before they
continue. Holding every warp would not change the order of the warps, so each access is also tried with only some warps
or some blocks held.

Holds at two accesses can cancel out, for example when they delay both the producer and the consumer. So each access
gets its own reruns if the kernel is small, or if time allows. Otherwise, neighbouring accesses share a rerun, and a
bisection finds the access that caused a failure.

A large kernel has hundreds of accesses, most of which come from unrolled loops. Long holds at all of them would take
minutes. But a hold also delays the accesses that follow it, until the warp next signals or waits. A signal or a poll
usually differs from nearby data accesses in which warps execute it, or in how often. So the accesses are divided into
sequences that the same warps execute equally often. The first load and the first store of each sequence always get a
long hold. The holds at the other accesses get shorter as the kernel gets larger.
"""

from collections.abc import Hashable, Iterator
from itertools import groupby
from math import ceil
from typing import NamedTuple

from pytest_gpucomm.races.messages import Rerun, RerunTrace, SeenAccess, StepSite, TracedStep
from pytest_gpucomm.races.reruns import LONGEST_DELAY, SHORTEST_DELAY, Reruns
from pytest_gpucomm.races.streams import ends_first, grouped_by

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
_SURVEYED_LAUNCHES = 16  # of each kernel in each process
_HELD_LAUNCHES = 3  # the most launches in which one access is held
_SECONDS_OF_DELAY = 2.0  # for each kernel; past this, fewer launches are held, and then holds get shorter
_SECONDS_OF_RERUNS = 1.5  # for each kernel, not counting the delays; past this, accesses share reruns
_FEW_ATTEMPTS = 32  # If a kernel has at most this many, each gets its own rerun, however slow the test is.
_SHORT_HOLDS = "A large kernel got holds of under 5 ms at some loads and stores, which can hide a race with the host."
_MIDDLE_PROCESSES = "Of the processes that ran the same kernel code, only the first and the last had their warps held."


class WarpSuspect(NamedTuple):
    rerun: Rerun  # It holds one access, in one or more launches.
    warps: str  # a description of the held warps, from WARP_GROUPS


class _Attempt(NamedTuple):
    """One instruction to hold, for one group of warps."""

    group: int  # a key of WARP_GROUPS
    holds: list[SeenAccess]  # one instruction, in one or more launches

    @property
    def offset(self) -> int:
        return self.holds[0].offset


def launches_to_survey(trace: RerunTrace) -> list[TracedStep]:
    """Choose launches of each kernel that may communicate, from as many lines of Python as possible."""
    launches = [step for step in trace.steps if _may_communicate(step) and not step.captured]
    chosen = []
    for of_kernel in grouped_by(launches, lambda step: (step.site.issuer, step.site.name)):
        lines = [ends_first(steps) for steps in grouped_by(of_kernel, lambda step: step.site.line)]
        in_turn = [steps[turn] for turn in range(_SURVEYED_LAUNCHES) for steps in lines if turn < len(steps)]
        chosen += in_turn[:_SURVEYED_LAUNCHES]
    return chosen


def kernels_only_in_graphs(trace: RerunTrace, launches: list[TracedStep]) -> set[str]:
    """Return the kernels that may communicate, but cannot be searched because only graphs launch them."""
    return {step.site.name for step in trace.steps if _may_communicate(step)} - {step.site.name for step in launches}


def find_suspects(survey: RerunTrace, patched: frozenset[str], reruns: Reruns) -> Iterator[WarpSuspect]:
    """Yield, for each kernel, the last access whose hold makes the test fail, if the kernel has such an access."""
    order = {step.site: index for index, step in enumerate(survey.steps)}
    accesses = sorted(survey.accesses, key=lambda access: order.get(access.launch, 0))
    for of_kernel in grouped_by(accesses, lambda access: access.launch.name):
        chosen = _of_distinct_processes(of_kernel)
        attempts = _with_delays(_attempts(chosen), _starts_of_sequences(chosen), reruns.seconds)
        guilty: _Attempt | None = None
        for batch in _batches(attempts, int(_SECONDS_OF_RERUNS / reruns.seconds)):
            if later := [attempt for attempt in batch if not guilty or attempt.offset > guilty.offset]:
                guilty = _search_batch(later, patched, reruns) or guilty
        if guilty:
            yield WarpSuspect(_rerun([guilty], patched), WARP_GROUPS[guilty.group])
            continue
        if len(chosen) < len(of_kernel):
            reruns.note_gap(_MIDDLE_PROCESSES)
        if any(access.delay < SHORTEST_DELAY / 2 for attempt in attempts for access in attempt.holds):
            reruns.note_gap(_SHORT_HOLDS)


def _may_communicate(step: TracedStep) -> bool:
    return step.is_kernel and not step.opaque


def _attempts(accesses: list[SeenAccess]) -> list[_Attempt]:
    """List the combinations of access and warp group to try in one kernel, starting with its last instructions."""
    attempts = []
    for launches in grouped_by(accesses, lambda access: (access.launch.issuer, access.offset, access.warps)):
        executing = launches[0].warps
        # Two groups need only one attempt if they differ only in warps that never execute this access.
        for warps, group in {group & executing: group for group in reversed(WARP_GROUPS)}.items():
            if warps:
                attempts.append(_Attempt(group, [access._replace(warps=warps) for access in ends_first(launches)]))
    affordable = max(1, min(int(_SECONDS_OF_DELAY / SHORTEST_DELAY / len(attempts)), _HELD_LAUNCHES))
    attempts.sort(key=lambda attempt: (-attempt.offset, list(WARP_GROUPS).index(attempt.group)))
    return [_Attempt(group, holds[:affordable]) for group, holds in attempts]


def _of_distinct_processes(accesses: list[SeenAccess]) -> list[SeenAccess]:
    """Of the processes that execute the same instructions, keep only the first and the last."""
    processes = sorted(grouped_by(accesses, lambda access: access.launch.issuer), key=lambda own: own[0].launch)
    alike = grouped_by(processes, lambda own: frozenset(access.offset for access in own))
    return [access for same in alike for own in same[:: max(len(same) - 1, 1)] for access in own]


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
    affordable = _SECONDS_OF_DELAY / sum(len(attempt.holds) for attempt in attempts)
    delay = min(affordable, SHORTEST_DELAY + test_seconds, _LONGEST_HOLD)

    def with_delay(access: SeenAccess) -> SeenAccess:
        shortest = SHORTEST_DELAY if (access.launch, access.offset) in starts else _SHORTEST_HOLD
        return access._replace(delay=max(delay, shortest))

    return [_Attempt(group, list(map(with_delay, holds))) for group, holds in attempts]


def _batches(attempts: list[_Attempt], affordable_reruns: int) -> list[list[_Attempt]]:
    """Divide the attempts into batches, one for each rerun.

    A batch must not hold both the producer and the consumer. So a batch is limited to one process, and to either loads
    or stores. A producer and a consumer are usually different warps, so the attempts of a batch must also agree in
    their warp group, and in the classes of warps that are held.
    """

    def signature(attempt: _Attempt) -> Hashable:
        access = attempt.holds[0]
        return access.launch.issuer, _is_load(access), attempt.group, access.warps

    size = 1 if len(attempts) <= _FEW_ATTEMPTS else ceil(len(attempts) / max(affordable_reruns, 1))
    batches: list[list[_Attempt]] = []
    for alike in grouped_by(attempts, signature):
        batches.append([])
        total_delay = 0.0
        for attempt in alike:
            total_delay += (delay := _total_delay([attempt]))
            if len(batches[-1]) == size or total_delay > LONGEST_DELAY:
                batches.append([])
                total_delay = delay
            batches[-1].append(attempt)
    return sorted(batches, key=lambda batch: -batch[0].offset)


def _search_batch(batch: list[_Attempt], patched: frozenset[str], reruns: Reruns) -> _Attempt | None:
    """If holding the batch makes the test fail, return the failing attempt that has the highest offset."""
    if not reruns.fails(_rerun(batch, patched)):
        return None
    # The failure may need the batch's total delay. So when the bisection removes holds, the other holds are lengthened.
    in_order, total_delay = batch[::-1], _total_delay(batch)
    index = reruns.last_failing(len(batch), lambda start: _rerun(_stretched(in_order[start:], total_delay), patched))
    return _stretched([in_order[index]], total_delay)[0]


def _stretched(attempts: list[_Attempt], total_delay: float) -> list[_Attempt]:
    factor = total_delay / _total_delay(attempts)
    return [_Attempt(group, [each._replace(delay=each.delay * factor) for each in holds]) for group, holds in attempts]


def _rerun(attempts: list[_Attempt], patched: frozenset[str]) -> Rerun:
    holds = tuple(access for attempt in attempts for access in attempt.holds)
    return Rerun(delay=round(max(access.delay for access in holds), 3), patched=patched, held_warps=holds)


def _total_delay(attempts: list[_Attempt]) -> float:
    return sum(access.delay for attempt in attempts for access in attempt.holds)


def _is_load(access: SeenAccess) -> bool:
    return access.kind == "load"
