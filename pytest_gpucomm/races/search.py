"""Searches one test for races, after the test has passed.

The first rerun has no delay. It lists the test's stream operations, and shows that the test can be repeated. Each
stream is then delayed in turn. Only if that finds no race does the search continue inside the kernels, because holding
a kernel's warps would expose the same stream race again.
"""

import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from msgspec.structs import replace

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.race_record import GpuWork, KernelAccess, Race, RaceSearch
from pytest_gpucomm.races import streams, warps
from pytest_gpucomm.races.messages import Rerun, RerunTrace, SeenAccess, TracedStep
from pytest_gpucomm.races.overtakers import find_overtaker
from pytest_gpucomm.races.reruns import (
    LONGEST_DELAY,
    Confirmation,
    NotRepeatable,
    RerunRanks,
    Reruns,
    Unsearchable,
)
from pytest_gpucomm.races.symbols import readable_name
from pytest_gpucomm.units import counted

_QUICK_TRACE = 0.5  # Seconds. A test that is this quick is traced twice.
_WORKS_ON_NODES = "Operations inside graphs were not delayed, because the test reads or changes the nodes of a graph."
_VARYING_OPERATIONS = "Some operations were not delayed, because the test issues different operations in each run."
_LONG_PAUSE = f"A process paused for longer than the longest delay, {LONGEST_DELAY:.1f} s, which can hide a race."


def search_for_races(
    ranks: RerunRanks, first_run_seconds: float, progress: Callable[[str], None], record: RaceSearch
) -> None:
    """Search a test that has passed once on `ranks`. `progress` is told what the search is doing.

    The results go into `record` as the search proceeds, so an interrupt does not lose the races found until then.
    """
    started, reruns = time.monotonic(), Reruns(ranks, first_run_seconds)
    try:
        _Searcher(reruns, progress, record).run()
    except Unavailable as reason:
        record.status, record.reason = "unavailable", str(reason)
    except Unsearchable as reason:
        record.end_early(str(reason))
    finally:
        record.gaps = [*reruns.gaps, *record.gaps]
        record.reruns, record.seconds = reruns.count, time.monotonic() - started


class _Searcher:
    def __init__(self, reruns: Reruns, progress: Callable[[str], None], record: RaceSearch) -> None:
        self._record = record
        self._reruns = reruns
        self._progress = progress
        self._stream_races: dict[TracedStep, Race] = {}  # by the delayed operation

    def run(self) -> None:
        trace = self._trace()
        if trace.steps and self._reruns.seconds < _QUICK_TRACE:
            # PyTorch takes streams from a pool in rotation, so two stream objects are occasionally the same CUDA
            # stream. A race between them cannot show in such a run, so use the trace that has more streams.
            trace = max(self._trace(), trace, key=lambda each: len(streams.traced_streams(each)))
        self._search_streams(trace)
        if not self._record.found:
            self._search_kernels(trace)
        if (failures := self._reruns.failed_controls) and not self._record.found:
            raise NotRepeatable(failures[0])
        if failures:
            self._reruns.note_gap(f"The test also failed {counted(len(failures), 'run')} with no delay: {failures[0]}")
        if self._reruns.missed_holds and not self._record.found:
            self._reruns.note_gap(_VARYING_OPERATIONS)

    def _trace(self) -> RerunTrace:
        failure, trace, _ = self._reruns.undelayed(Rerun())
        if failure:
            raise NotRepeatable(failure)
        return trace

    def _search_streams(self, trace: RerunTrace) -> None:
        if any(step.role == "nodes" for step in trace.steps):
            trace = replace(trace, steps=[step for step in trace.steps if not step.captured])
            self._reruns.note_gap(_WORKS_ON_NODES)
        if streams.has_long_pause(trace):
            self._reruns.note_gap(_LONG_PAUSE)
        every_stream = streams.traced_streams(trace)
        chosen = streams.worth_searching(every_stream)
        self._record.streams = len(chosen)
        self._record.operations = sum(len(stream.operations) for stream in chosen)
        self._record.delay_points = sum(len(stream.points) for stream in chosen)
        if left_out := len(every_stream) - len(chosen):
            self._reruns.note_gap(
                f"The search left out {counted(left_out, 'stream')}, because other streams run the same lines of code."
            )
        for number, stream in enumerate(chosen, 1):
            self._progress(f"stream {number} of {len(chosen)}")
            for suspect in streams.find_suspects(stream, trace, self._reruns):
                is_known = any(suspect.step.place == step.place for step in self._stream_races)
                if is_known or self._confirm_operation(suspect):
                    break

    def _confirm_operation(self, suspect: streams.SuspectOperation) -> bool:
        """Record a race and return True, if delaying the suspected operation clearly makes the test fail."""
        self._progress(f"confirming a race at {suspect.step.line}")
        if not (confirmation := self._reruns.confirm(suspect.reruns)):
            return False
        overtaker = None
        try:
            if len(confirmation.rerun.held) == 1:
                self._progress(f"finding what overtakes {suspect.step.line}")
                overtaker = find_overtaker(suspect.step.site, confirmation.rerun, self._reruns)
        finally:  # The race is recorded even if the search ends while it looks for the overtaker.
            self._stream_races[suspect.step] = _race(suspect.step, confirmation, overtaker=overtaker)
            self._record.found = _one_for_each_race(self._stream_races)
        return True

    def _search_kernels(self, trace: RerunTrace) -> None:
        launches = warps.launches_to_survey(trace)
        if left_out := warps.kernels_only_in_graphs(trace, launches):
            kernels = counted(len(left_out), "kernel")
            self._reruns.note_gap(f"The search did not look inside {kernels} that only graphs launch.")
        if not launches:
            return
        self._progress("surveying the kernels")
        patched = frozenset(step.site.name for step in launches)
        result = self._reruns.undelayed(Rerun(patched=patched, surveyed=frozenset(step.site for step in launches)))
        if result.failure:
            self._reruns.recover()
            self._reruns.note_gap(f"Kernels were not searched, since instrumenting them fails: {result.failure}")
            return
        survey = result.trace
        # Time the test again, because the survey's duration included instrumenting the kernels.
        self._reruns.seconds = self._reruns.control(Rerun(patched=patched)).seconds
        self._record.kernels = len({access.launch.name for access in survey.accesses})
        self._record.accesses = len({(access.launch.name, access.offset) for access in survey.accesses})
        self._progress(f"inside {counted(self._record.kernels, 'kernel')}")
        for held, group, confirmation in warps.find_races(survey, patched, self._reruns):
            launch = next(step for step in survey.steps if step.site == held.launch)
            line = self._source_line(held, patched) if held.line is None else held.line
            access = KernelAccess(kind=held.kind, offset=held.offset, warps=group, line=line)
            self._record.found.append(_race(launch, confirmation, access=access))

    def _source_line(self, held: SeenAccess, patched: frozenset[str]) -> str:
        """Survey the kernel again in new processes, where the backend sees the kernel's binary being loaded."""
        with suppress(Unsearchable):
            self._reruns.recover()
            survey = self._reruns.undelayed(Rerun(patched=patched, surveyed=frozenset([held.launch]))).trace
            return next((each.line or "" for each in survey.accesses if each.offset == held.offset), "")
        return ""


def _one_for_each_race(found: dict[TracedStep, Race]) -> list[Race]:
    """Merge the findings that belong to the same race.

    If one line overtakes several delayed operations, only the last operation is kept. Delaying the earlier operations
    breaks the test only because that also delays the last operation. If the overtaker is unknown, findings are merged
    when their failure messages are the same.
    """
    in_order = [found[step] for step in sorted(found, key=lambda step: step.time)]
    merged: dict[Hashable, Race] = {}
    for race in in_order:
        merged[(other.line, other.called_from) if (other := race.overtaken_by) else race.failure] = race
    return list(merged.values())


def _race(
    delayed: TracedStep,
    confirmation: Confirmation,
    overtaker: TracedStep | None = None,
    access: KernelAccess | None = None,
) -> Race:
    return Race(
        delayed=_work(delayed),
        access=access,
        overtaken_by=_work(overtaker) if overtaker else None,
        delay=confirmation.rerun.delay,
        failures=confirmation.failures,
        runs=confirmation.runs,
        clean_runs=confirmation.clean_runs,
        failure=confirmation.failure,
    )


def _work(step: TracedStep) -> GpuWork:
    name = f"kernel {readable_name(step.site.name)}" if step.is_kernel else step.site.name
    name += ", captured in a graph" if step.captured else ""
    return GpuWork(
        rank=step.site.rank,
        process=step.site.process,
        stream=step.stream,
        name=name,
        line=step.line,
        called_from=step.called_from,
        library_line=step.library_line,
    )
