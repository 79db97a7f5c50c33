"""Finds the overtaker: the work that should have waited for a delayed operation, but ran ahead of it.

The test is rerun with the delay, and the host also pauses before one later step until the delay is over. If the pause
comes before the overtaker, the overtaker runs late enough and the test passes: the pause "cures" the race. So the
overtaker is the last step at which a pause cures the race, and a bisection finds that step.

The search first pauses the delayed operation's own process, then each other process, and then all ranks at once.
"""

from collections.abc import Iterable
from contextlib import suppress
from itertools import groupby

from msgspec.structs import replace

from pytest_gpucomm.races.messages import Rerun, StepSite, TracedStep
from pytest_gpucomm.races.reruns import LONGEST_DELAY, NotRepeatable, Reruns, last_true
from pytest_gpucomm.races.streams import grouped_by

_MAX_PROCESSES = 4


def find_overtaker(delayed: StepSite, rerun: Rerun, reruns: Reruns) -> TracedStep | None:
    """Return the step that overtakes `delayed` in `rerun`, or None if no pause of a host clearly cures the race."""
    with suppress(NotRepeatable):
        return _search_processes(delayed, rerun, reruns)
    return None


def _search_processes(delayed: StepSite, rerun: Rerun, reruns: Reruns) -> TracedStep | None:
    # The steps come from a run that passes, since a rank that hangs or dies sends no trace.
    _, trace, seconds = reruns.control(Rerun(traces_lines=True))
    steps = [step for step in trace.steps if step.role in ("work", "line")]
    position = next((index for index, step in enumerate(steps) if step.site == delayed), None)
    if position is None:
        return None
    rerun = replace(rerun, traces_lines=True)
    if not reruns.fails(rerun):  # Tracing each line slows the host, so the delay may now end too early.
        rerun = replace(rerun, delay=min(rerun.delay + 2 * max(seconds - reruns.seconds, 0), LONGEST_DELAY))
        if not reruns.fails(rerun):
            return None
    own = [step for step in steps[position + 1 :] if step.site.issuer == delayed.issuer]
    others = [step for step in steps if step.site.issuer != delayed.issuer and step.time > steps[position].time]
    for candidates in [own, *grouped_by(others, lambda step: step.site.issuer)][:_MAX_PROCESSES]:
        if overtaker := _last_cure(candidates, rerun, reruns):
            return overtaker
    # If the ranks run the same code, each rank may overtake a delayed collective. Then all ranks must pause.
    ranks = {step.site.rank for step in steps}
    return _last_cure(own, rerun, reruns, ranks) if len(ranks) > 1 else None


def _last_cure(steps: list[TracedStep], rerun: Rerun, reruns: Reruns, also_on: Iterable[int] = ()) -> TracedStep | None:
    # A loop on one line may issue the same operation thousands of times. Only the first of those steps is tried.
    candidates = [next(repeated) for _, repeated in groupby(steps, lambda step: (step.site.code, step.stream))]

    def cures(index: int) -> bool:
        # A test that has failed without a delay may fail again by chance, which would mislead the bisection.
        if reruns.failed_controls:
            raise NotRepeatable(reruns.failed_controls[0])
        site = candidates[index].site
        paused = frozenset([site, *(site._replace(rank=rank) for rank in also_on)])
        return not reruns.fails(replace(rerun, paused=paused))

    index = last_true(-1, len(candidates), cures)
    return candidates[index] if index >= 0 and cures(index) else None
