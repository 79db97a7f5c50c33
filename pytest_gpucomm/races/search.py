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
_LONG_PAUSE = f"A process paused for longer than the longest delay, {LONGEST_DELAY:.1f} s, which can hide a race."


def search_for_races(ranks: RerunRanks, first_run_seconds: float, progress: Callable[[str], None]) -> RaceSearch:
    """Search a test that has passed once on `ranks`. `progress` is told what the search is doing."""
    started, reruns = time.monotonic(), Reruns(ranks, first_run_seconds)
    searcher = _Searcher(reruns, progress)
    record = searcher.record
    try:
        searcher.run()
    except Unavailable as reason:
        record.status, record.reason = "unavailable", str(reason)
    except Unsearchable as reason:
        if record.found:
            record.gaps.append(f"The search ended early: {reason}")
        else:
            record.status, record.reason = "not_searched", str(reason)
    record.gaps = list(dict.fromkeys([*record.gaps, *reruns.gaps]))
    record.reruns, record.seconds = reruns.count, time.monotonic() - started
    return record


class _Searcher:
    def __init__(self, reruns: Reruns, progress: Callable[[str], None]) -> None:
        self.record = RaceSearch(status="searched")
        self._reruns = reruns
        self._progress = progress
        self._patched: frozenset[str] = frozenset()

    def run(self) -> None:
        trace = self._trace()
        if trace.steps and self._reruns.seconds < _QUICK_TRACE:
            # PyTorch hands out the streams of a pool in turn. So in one run of many, two of a test's streams are the
            # same stream, and a race between them cannot show.
            trace = max(self._trace(), trace, key=lambda each: len(streams.traced_streams(each)))
        self._search_streams(trace)
        if not self.record.found:
            self._search_kernels(trace)
        if (failures := self._reruns.failed_controls) and not self.record.found:
            raise NotRepeatable(failures[0])
        if failures:
            self.record.gaps.append(f"{counted(len(failures), 'further run')} with no delay failed too: {failures[0]}")
        if self._reruns.missed_holds and not self.record.found:
            self.record.gaps.append("Some delays were not placed, because the test's operations differ between runs.")

    def _trace(self) -> RerunTrace:
        failure, trace, _ = self._reruns.undelayed(Rerun())
        if failure:
            raise NotRepeatable(failure)
        return trace

    def _search_streams(self, trace: RerunTrace) -> None:
        if any(step.role == "nodes" for step in trace.steps):
            trace = replace(trace, steps=[step for step in trace.steps if not step.captured])
            self.record.gaps.append(_WORKS_ON_NODES)
        if streams.has_long_pause(trace):
            self.record.gaps.append(_LONG_PAUSE)
        every_stream = streams.traced_streams(trace)
        chosen = streams.worth_searching(every_stream)
        self.record.streams = len(chosen)
        self.record.operations = sum(len(stream.operations) for stream in chosen)
        self.record.delay_points = sum(len(stream.points) for stream in chosen)
        if left_out := len(every_stream) - len(chosen):
            self.record.gaps.append(
                f"The search left out {counted(left_out, 'stream')} whose code other streams run too."
            )
        found: list[tuple[TracedStep, Race]] = []
        for number, stream in enumerate(chosen, 1):
            self._progress(f"stream {number} of {len(chosen)}")
            suspect = streams.find_suspect(stream, trace, self._reruns)
            if not suspect or any(_place(suspect.step) == _place(step) for step, _ in found):
                continue
            if race := self._confirm_operation(suspect):
                found.append((suspect.step, race))
                self.record.found = _one_for_each_race(found)

    def _confirm_operation(self, suspect: streams.SuspectOperation) -> Race | None:
        self._progress(f"confirming a race at {suspect.step.line}")
        for rerun in suspect.reruns:
            if confirmation := self._reruns.confirm(rerun):
                overtaker = find_overtaker(suspect.step.site, rerun, self._reruns) if len(rerun.held) == 1 else None
                return _race(suspect.step, rerun, confirmation, overtaker=overtaker)
        self._note_unconfirmed()
        return None

    def _search_kernels(self, trace: RerunTrace) -> None:
        launches = warps.launches_to_survey(trace)
        if left_out := warps.kernels_only_in_graphs(trace, launches):
            kernels = counted(len(left_out), "kernel")
            self.record.gaps.append(f"The search did not look inside {kernels} that only graphs launch.")
        if not launches:
            return
        self._progress("surveying the kernels")
        patched = self._patched = frozenset(step.site.name for step in launches)
        result = self._reruns.undelayed(Rerun(patched=patched, surveyed=frozenset(step.site for step in launches)))
        survey = result.trace
        if result.failure:
            self._reruns.recover()
            self.record.gaps.append(f"Kernels were not searched, since instrumenting them fails: {result.failure}")
            return
        self.record.kernels = len({access.launch.name for access in survey.accesses})
        self.record.accesses = len({(access.launch.name, access.offset) for access in survey.accesses})
        self._reruns.seconds = self._reruns.control(Rerun(patched=patched)).seconds  # The survey included the patching.
        self._progress(f"inside {counted(self.record.kernels, 'kernel')}")
        for rerun, group in warps.find_suspects(survey, patched, self._reruns):
            if not (confirmation := self._reruns.confirm(rerun)):
                self._note_unconfirmed()
                continue
            held = rerun.held_warps[0]
            launch = next(step for step in survey.steps if step.site == held.launch)
            line = self._source_line(held) if held.line is None else held.line
            access = KernelAccess(kind=held.kind, offset=held.offset, warps=group, line=line)
            self.record.found.append(_race(launch, rerun, confirmation, access=access))

    def _source_line(self, held: SeenAccess) -> str:
        """Survey the kernel again in new processes, where the backend sees the kernel's binary being loaded."""
        with suppress(Unsearchable):
            self._reruns.recover()
            survey = self._reruns.undelayed(Rerun(patched=self._patched, surveyed=frozenset([held.launch]))).trace
            return next((each.line or "" for each in survey.accesses if each.offset == held.offset), "")
        return ""

    def _note_unconfirmed(self) -> None:
        failure = self._reruns.last_failure
        self.record.gaps.append(f"Only a few delayed reruns failed. The test is flaky, or has a rare race: {failure}")


def _place(step: TracedStep) -> Hashable:
    return step.site.code, step.called_from


def _one_for_each_race(found: list[tuple[TracedStep, Race]]) -> list[Race]:
    """Merge the findings that belong to the same race.

    If one line overtakes several delayed operations, only the last operation is kept. Delaying the earlier operations
    breaks the test only because that also delays the last operation. If the overtaker is unknown, findings are merged
    when their failure messages are the same.
    """
    in_order = [race for _, race in sorted(found, key=lambda pair: pair[0].time)]
    merged: dict[Hashable, Race] = {}
    for race in in_order:
        merged[(other.line, other.called_from) if (other := race.overtaken_by) else race.failure] = race
    return list(merged.values())


def _race(
    delayed: TracedStep,
    rerun: Rerun,
    confirmation: Confirmation,
    overtaker: TracedStep | None = None,
    access: KernelAccess | None = None,
) -> Race:
    return Race(
        delayed=_work(delayed),
        access=access,
        overtaken_by=_work(overtaker) if overtaker else None,
        delay=rerun.delay,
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
