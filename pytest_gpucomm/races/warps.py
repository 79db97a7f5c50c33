"""The search inside kernels.

A kernel's loads and stores to global memory are instrumented. A first rerun, the survey, lists the accesses that each
launch executes. Later reruns hold warps in front of those accesses, which means that the warps spin before they
continue. Holding every warp would not change the order of the warps, so each access is also tried with only some warps
or some blocks held.

Holds at two accesses can cancel out, for example when they delay both the producer and the consumer. So each access
gets its own reruns if time allows. Otherwise, neighbouring accesses share a rerun, and a bisection finds the access
that caused a failure.

The holds of one kernel share a fixed time, so a kernel with hundreds of accesses gets short holds. A short hold is
enough for another warp or another GPU to overtake. The host needs longer, but it can overtake only the accesses that
follow the kernel's last synchronisation. So the last accesses of such a kernel also get long holds.
"""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

from pytest_gpucomm.races.messages import Rerun, RerunTrace, SeenAccess, TracedStep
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

_ALL_WARPS = 0b1111
_SHORTEST_HOLD, _LONGEST_HOLD = 0.001, 0.05  # seconds
_LAST_ACCESSES = 32  # of a large kernel, which get long holds too
_SURVEYED_LAUNCHES = 16  # of each kernel in each process
_HELD_LAUNCHES = 3  # the most launches in which one access is held
_SECONDS_OF_DELAY = 2.0  # for each kernel; past this, fewer launches are held, and then the holds get shorter
_SECONDS_OF_RERUNS = 1.5  # for each kernel, not counting the delays; past this, accesses share reruns


class WarpSuspect(NamedTuple):
    rerun: Rerun  # It holds one access, in one or more launches.
    warps: str  # a description of the held warps, from WARP_GROUPS


class _Attempt(NamedTuple):
    group: int  # a key of WARP_GROUPS
    holds: list[SeenAccess]  # one instruction, in one or more launches


class _Batch(NamedTuple):
    """The attempts of one rerun."""

    attempts: list[_Attempt]
    delay: float  # of each hold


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
    """Yield the accesses whose hold made the test fail. Each kernel yields at most one access."""
    order = {step.site: index for index, step in enumerate(survey.steps)}
    accesses = sorted(survey.accesses, key=lambda access: order.get(access.launch, 0))
    for of_kernel in grouped_by(accesses, lambda access: access.launch.name):
        batches = _batches_of_kernel(_attempts(of_kernel), reruns.seconds)
        if suspect := next(filter(None, (_search_batch(batch, patched, reruns) for batch in batches)), None):
            yield suspect


def _may_communicate(step: TracedStep) -> bool:
    return step.is_kernel and not step.opaque


def _attempts(accesses: list[SeenAccess]) -> list[_Attempt]:
    """List the combinations of access and warp group to try in one kernel, starting with its last instructions."""
    attempts = []
    chosen = _of_distinct_processes(accesses)
    for launches in grouped_by(chosen, lambda access: (access.launch.issuer, access.offset, access.warps)):
        executing = launches[0].warps
        # Two groups need only one attempt if they differ only in warps that never execute this access.
        for warps, group in {group & executing: group for group in reversed(WARP_GROUPS)}.items():
            if warps:
                attempts.append(_Attempt(group, [access._replace(warps=warps) for access in ends_first(launches)]))
    affordable = max(1, min(int(_SECONDS_OF_DELAY / SHORTEST_DELAY / len(attempts)), _HELD_LAUNCHES))
    attempts.sort(key=lambda attempt: (-attempt.holds[0].offset, list(WARP_GROUPS).index(attempt.group)))
    return [_Attempt(group, holds[:affordable]) for group, holds in attempts]


def _of_distinct_processes(accesses: list[SeenAccess]) -> list[SeenAccess]:
    """Of the processes that execute the same instructions, keep only the first and the last."""
    processes = sorted(grouped_by(accesses, lambda access: access.launch.issuer), key=lambda own: own[0].launch)
    alike = grouped_by(processes, lambda own: frozenset(access.offset for access in own))
    return [access for same in alike for own in same[:: max(len(same) - 1, 1)] for access in own]


def _batches_of_kernel(attempts: list[_Attempt], test_seconds: float) -> list[_Batch]:
    """Choose the length of a kernel's holds, and the attempts that share a rerun."""
    affordable = _SECONDS_OF_DELAY / _count_holds(attempts)
    delay = max(min(affordable, SHORTEST_DELAY + test_seconds, _LONGEST_HOLD), _SHORTEST_HOLD)
    batches = _batches(attempts, delay, int(_SECONDS_OF_RERUNS / test_seconds))
    if delay < SHORTEST_DELAY:
        last = [attempt for attempt in attempts if attempt.group == _ALL_WARPS][:_LAST_ACCESSES]
        batches += _batches(last, SHORTEST_DELAY, affordable_reruns=1)
    return batches


def _batches(attempts: list[_Attempt], delay: float, affordable_reruns: int) -> list[_Batch]:
    """Divide the attempts into batches, one for each rerun.

    A batch holds one group of warps, in one process. It has either loads or stores, so that a rerun does not hold both
    the producer and the consumer.
    """
    alike = grouped_by(attempts, lambda each: (each.holds[0].launch.issuer, each.group, each.holds[0].kind == "load"))
    most_holds = max(len(attempt.holds) for attempt in attempts)
    size = min(ceil(len(attempts) / max(affordable_reruns, 1)), int(LONGEST_DELAY / delay / most_holds))
    batches = [_Batch(each[start : start + size], delay) for each in alike for start in range(0, len(each), size)]
    return sorted(batches, key=lambda batch: -batch.attempts[0].holds[0].offset)


def _search_batch(batch: _Batch, patched: frozenset[str], reruns: Reruns) -> WarpSuspect | None:
    def holding(attempts: list[_Attempt]) -> Rerun:
        # A warp's consecutive holds add up. So as the bisection removes holds, the remaining holds share their time.
        delay = round(batch.delay * _count_holds(batch.attempts) / _count_holds(attempts), 4)
        holds = tuple(access for attempt in attempts for access in attempt.holds)
        return Rerun(delay=delay, patched=patched, held_warps=holds)

    if not reruns.fails(holding(batch.attempts)):
        return None
    in_order = batch.attempts[::-1]
    guilty = in_order[reruns.last_failing(len(in_order), lambda start: holding(in_order[start:]))]
    return WarpSuspect(holding([guilty]), WARP_GROUPS[guilty.group])


def _count_holds(attempts: list[_Attempt]) -> int:
    return sum(len(attempt.holds) for attempt in attempts)
