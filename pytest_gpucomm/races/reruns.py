"""Reruns one test, and gathers the evidence that a failure is caused by a delay.

A flaky test would make correct operations look like races. So every failed rerun is followed by a control, which is a
rerun with no delay. If controls fail, the test is not repeatable and the search ends.

A suspected race is confirmed by alternating delayed runs and controls. The race is accepted once it is very unlikely
that all the failures fell on delayed runs by chance.
"""

from collections.abc import Callable, Iterable
from math import comb
from typing import NamedTuple, Protocol

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.races.messages import Rerun, RerunTrace

SHORTEST_DELAY = 0.01  # Seconds. This is long enough for a peer that shares the GPU to get its time slice.
MAX_HOLDS = 64  # per rerun; this keeps a rerun's total delay far below any library's timeout
LONGEST_DELAY = MAX_HOLDS * SHORTEST_DELAY  # of all the holds in one rerun together

# The significance level. It is the probability that five random failures in ten runs are exactly the five delayed runs.
_CHANCE = 1 / comb(10, 5)
_MAX_CONFIRMING_RUNS = 15
# A confirmation ends with this many controls in a row. Without them, a test that fails on every second run could fail
# only in the delayed runs, and so look like a race.
_FINAL_CONTROLS = 3
_EXCUSED_CONTROLS = 2  # how many failed controls are retried in new processes
_DOUBT = 100  # Each failed control divides the significance level by this factor.
# A rerun counts as hung after the test's usual duration times the factor, plus the slack in seconds.
_DEADLINE_FACTOR, _DEADLINE_SLACK = 4, 4.0
_PATCHING_SECONDS = 120.0  # extra time for instrumenting kernels, which takes seconds for each large module
# The first traced run gets a longer deadline, for two reasons.
_TRACING_FACTOR = 3  # Tracing slows a test that has many operations.
_LOADING_SECONDS = 30.0  # A traced child process loads all its kernels when it starts.


class RerunResult(NamedTuple):
    failure: str  # the first line of the test's failure; empty if it passed
    trace: RerunTrace
    seconds: float


class RerunRanks(Protocol):
    """The processes that run the test."""

    def run(self, rerun: Rerun, timeout: float) -> RerunResult:
        """Run the test once more, with new function-scoped fixtures. A hang or a crash is a failure.

        A run in new processes may take longer than `timeout`, since they have to load their libraries. Raises
        `Unsearchable` if the run ends in a way that says nothing about a race.
        """

    def replace(self) -> None:
        """Make the next run start new processes."""


class Unsearchable(Exception):
    """The search of this test cannot continue. The argument gives the reason."""


class NotRepeatable(Unsearchable):
    def __init__(self, failure: str) -> None:
        super().__init__(f"the test is not repeatable, since a rerun with no delay failed: {failure}")


class Confirmation(NamedTuple):
    rerun: Rerun
    failures: int
    runs: int
    clean_runs: int
    failure: str


class Reruns:
    def __init__(self, ranks: RerunRanks, first_run_seconds: float) -> None:
        self.count = 0
        self.gaps: dict[str, None] = {}  # what the search could not follow or had to leave out, in order
        self.failed_controls: list[str] = []  # failures of controls that were then retried in new processes
        self._last_failure = ""  # the failure message of the latest delayed run that failed
        self.missed_holds = False  # True if a passing run never reached an operation that it should have delayed.
        self.seconds = first_run_seconds  # how long the test usually takes
        self._ranks = ranks
        self._first_run_seconds = first_run_seconds

    def undelayed(self, rerun: Rerun) -> RerunResult:
        """Run the test with no delay. If it passes, record its duration as the test's usual duration."""
        result = self._run_undelayed(rerun)
        if not result.failure:
            self.seconds = result.seconds
        return result

    def delayed(self, rerun: Rerun) -> RerunResult:
        """Run the test with a delay, and follow a failure with a control."""
        held = rerun.held | {access.launch for access in rerun.held_warps}
        result = self._run(rerun, self.seconds, _DEADLINE_FACTOR * rerun.total_delay)
        if result.failure:
            self._last_failure = result.failure
            if len(self.failed_controls) == _EXCUSED_CONTROLS:
                self._ranks.replace()
            self.control(rerun)
        elif not held <= {step.site for step in result.trace.steps}:
            self.missed_holds = True
        return result

    def fails(self, rerun: Rerun) -> bool:
        return bool(self.delayed(rerun).failure)

    def note_gap(self, sentence: str) -> None:
        self.gaps[sentence] = None

    def recover(self) -> None:
        """Start new processes, and warm them up."""
        self._ranks.replace()
        if failure := self._run_undelayed(Rerun()).failure:
            raise NotRepeatable(failure)

    def last_failing(self, count: int, rerun_from: Callable[[int], Rerun]) -> int:
        """Bisect for the last index below `count` whose rerun fails, given that the rerun of index 0 fails."""
        # A delay sometimes fails to expose its race, so a rerun that passes is tried once more.
        return last_true(0, count, lambda index: self.fails(rerun_from(index)) or self.fails(rerun_from(index)))

    def confirm(self, candidates: Iterable[Rerun]) -> Confirmation | None:
        """Return the evidence for the first candidate whose delay clearly makes the test fail, if there is one."""
        for rerun in dict.fromkeys(candidates):
            if confirmation := self._confirm(rerun):
                return confirmation
        self.note_gap(f"Only a few delayed reruns failed. The test is flaky, or has a rare race: {self._last_failure}")
        return None

    def _confirm(self, rerun: Rerun) -> Confirmation | None:
        """Alternate delayed runs and controls. Return None unless the failures clearly follow the delay."""
        failures = 0
        for runs in range(1, _MAX_CONFIRMING_RUNS + 1):
            if self.fails(rerun):
                failures += 1
            else:
                self.control(rerun)
            if self._is_significant(failures, runs):
                for _ in range(_FINAL_CONTROLS):
                    self.control(rerun)
                if self._is_significant(failures, runs):
                    return Confirmation(rerun, failures, runs, runs + _FINAL_CONTROLS, self._last_failure)
            if runs - failures > failures + 2:
                break
        return None

    def _is_significant(self, failures: int, runs: int) -> bool:
        """Apply Fisher's exact test to `runs` delayed runs and the same number of passing controls.

        Each failed control makes the significance level stricter.
        """
        accepted: float = _CHANCE / _DOUBT ** len(self.failed_controls)
        return comb(runs, failures) / comb(2 * runs, failures) <= accepted

    def control(self, rerun: Rerun) -> RerunResult:
        """Check that the test still passes without the delay, but with the same instrumentation.

        A failed run may have damaged the processes, for example by leaving a message unread. So a control that
        fails gets a second chance in new processes. After two such controls, every failed run gets new processes.
        """
        control = Rerun(patched=rerun.patched, traces_lines=rerun.traces_lines)
        result = self._run_undelayed(control)
        if result.failure and len(self.failed_controls) < _EXCUSED_CONTROLS:
            self.failed_controls.append(result.failure)
            self._ranks.replace()
            result = self._run_undelayed(control)
        if result.failure:
            raise NotRepeatable(result.failure)
        return result

    def _run_undelayed(self, rerun: Rerun) -> RerunResult:
        if not self.count:
            return self._run(rerun, _TRACING_FACTOR * self._first_run_seconds, _LOADING_SECONDS)
        return self._run(rerun, max(self.seconds, self._first_run_seconds), _PATCHING_SECONDS if rerun.patched else 0)

    def _run(self, rerun: Rerun, usual_seconds: float, extra_seconds: float) -> RerunResult:
        self.count += 1
        result = self._ranks.run(rerun, _DEADLINE_FACTOR * usual_seconds + _DEADLINE_SLACK + extra_seconds)
        self.gaps |= dict.fromkeys(result.trace.gaps)
        if result.trace.problem:
            raise Unavailable(result.trace.problem)
        return result


def last_true(known: int, count: int, is_true: Callable[[int], bool]) -> int:
    """Bisect for the last index below `count` at which `is_true` holds, assuming that it holds up to index `known`."""
    while count - known > 1:
        middle = (known + count) // 2
        if is_true(middle):
            known = middle
        else:
            count = middle
    return known
