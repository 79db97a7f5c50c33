"""Searches a test for races once it has passed, and turns each race into the test's failure."""

import os
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
from msgspec.structs import replace

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.machine.install import install_command
from pytest_gpucomm.machine.topology import WINDOWS
from pytest_gpucomm.plugin import compat
from pytest_gpucomm.plugin.collect.recognition import SEARCHED_RANK
from pytest_gpucomm.plugin.controller.execution import Execution
from pytest_gpucomm.plugin.controller.planning import Plan
from pytest_gpucomm.plugin.controller.progress import write_progress
from pytest_gpucomm.plugin.controller.runner import Runner
from pytest_gpucomm.plugin.machine import topology
from pytest_gpucomm.plugin.settings import settings
from pytest_gpucomm.probe import child
from pytest_gpucomm.race_record import Race, RaceSearch, describe_race
from pytest_gpucomm.races.cuda.library import sanitizer_library
from pytest_gpucomm.races.messages import Rerun
from pytest_gpucomm.races.reruns import RerunResult, Unsearchable
from pytest_gpucomm.races.search import search_for_races
from pytest_gpucomm.ranks.job import Job
from pytest_gpucomm.units import counted

_SECONDS_BETWEEN_LINES = 10
_SELF_CHECK_TIMEOUT = 60
_MAX_FAILURE = 200  # characters
_WITHOUT_SEARCH = pytest.StashKey[RaceSearch]()
_RERUN_FILES = pytest.StashKey[set[Path]]()  # the files in which a test has been searched
_NO_RACE = (
    "A test also fails under a delay, with no race, if it asserts on elapsed time or on the order of atomic operations."
    " Leave such a test out with @pytest.mark.gpu_races(False)."
)
_EARLIER_RERUNS = (
    "The search has run earlier tests of this file several times. If this test depends on the state that those tests"
    " leave behind, mark the whole file with pytestmark = pytest.mark.gpu_races(False)."
)


def prepare_search(plan: Plan) -> None:
    """Make the test's ranks load the backend of the search, or else note why the test will not be searched."""
    config, job = plan.item.config, plan.job
    if reason := _why_unavailable(config):
        if not plan.needs.rules.searches_for_races:
            plan.item.stash[_WITHOUT_SEARCH] = RaceSearch(status="unavailable", reason=reason)
        elif job:
            plan.job, plan.skip = None, reason
    elif job and job.may_die:
        plan.item.stash[_WITHOUT_SEARCH] = RaceSearch(status="not_searched", reason="the test allows a rank to die")
    elif job and settings(config).inline and job.size == 1:
        reason = "--gpucomm-inline ran the test in pytest's own process, and the search needs a rank"
        plan.item.stash[_WITHOUT_SEARCH] = RaceSearch(status="not_searched", reason=reason)
    elif job:
        job.env = {**job.env, SEARCHED_RANK: "simulated" if settings(config).sim else "cuda"}


def search_test(runner: Runner, plan: Plan, job: Job, execution: Execution) -> None:
    """Set `execution.races` for a test that has run once, and fail the test if it has a race."""
    if SEARCHED_RANK not in job.env:
        execution.races = plan.item.stash.get(_WITHOUT_SEARCH, None)
        return
    if not all(map(_has_passed, execution.reports)):  # Its failure or its skip is reported as usual.
        _mention_earlier_reruns(plan.item, execution)
        return
    ranks = _PooledRanks(runner, plan, job)
    search = execution.races = RaceSearch(status="searched")
    try:
        ranks.search(sum(report.duration for report in execution.reports), search)
    except (KeyboardInterrupt, pytest.exit.Exception):
        failure = next(iter(ranks.tracebacks), "")
        search.end_early("the run was interrupted" + (f" after a rerun had failed: {failure}" if failure else ""))
        raise
    finally:
        if found := search.found:
            _fail(plan.item, execution, found, ranks.tracebacks.get(found[0].failure, ""))
    if ranks.damaged and not search.found:  # No race explains this damage, so it may be a hardware fault.
        execution.reports, execution.races = ranks.damaged.reports, None
        execution.evidence.add(ranks.damaged.evidence)
        execution.evidence.note("the damage was found in a rerun of the search for races, but no delay reproduces it")
    runner.end_reruns(plan.item, job, any_failed=bool(ranks.tracebacks))
    plan.item.config.stash[_RERUN_FILES] = {*plan.item.config.stash.get(_RERUN_FILES, ()), plan.item.path}


class _PooledRanks:
    def __init__(self, runner: Runner, plan: Plan, job: Job) -> None:
        self.tracebacks: dict[str, str] = {}  # the tracebacks of the reruns that failed, keyed by their first line
        # The first rerun that failed, if one of our checks found damage in it. Damage in a later rerun does not count,
        # because the failed rerun may have caused it, for example by leaving a message unread.
        self.damaged: Execution | None = None
        self._runner, self._item, self._job = runner, plan.item, job
        self._count = 0
        self._activity = "tracing the test"
        self._started = self._shown = time.monotonic()

    def search(self, first_run_seconds: float, record: RaceSearch) -> None:
        if self._job.fresh:
            # The test asks for fresh processes, but reused ones are faster and have their kernels loaded already. So
            # reuse the processes if the test passes twice in them.
            self._job = replace(self._job, fresh=False)
            if not all(self._passes(repetition) for repetition in (1, 2)):
                self.replace()
                self._job = replace(self._job, fresh=True)
        search_for_races(self, first_run_seconds, self._set_activity, record)
        if self.damaged and record.status == "not_searched" and self._needs_the_first_data():
            self.damaged, record.reason = None, "the test caches the data of gpu_payloads, which changes in each rerun"

    def _needs_the_first_data(self) -> bool:
        """Return whether the test passes with the payloads of its first run, and fails with new payloads."""
        self.replace()
        return all(self._passes(0) and not self._passes(repetition) for repetition in (1, 2, 3))

    def _passes(self, repetition: int) -> bool:
        """Run the test with no delay, outside the search. Repetition 0 has the payloads' data of the first run."""
        self._count += 1
        job = replace(self._job, rerun=Rerun(), repetition=repetition)
        with suppress(Unavailable):
            return all(map(_has_passed, self._runner.rerun(self._item, job, job.timeout)[0].reports))
        return False

    def run(self, rerun: Rerun, timeout: float) -> RerunResult:
        self._count += 1
        self._show_progress()
        job = replace(self._job, rerun=rerun, repetition=self._count)
        execution, trace, seconds = self._runner.rerun(self._item, job, round(timeout, 1))
        if not (unpassed := next((report for report in execution.reports if not _has_passed(report)), None)):
            return RerunResult("", trace, seconds)
        if unpassed.skipped and not (hasattr(unpassed, "wasxfail") and self._item.get_closest_marker("xfail")):
            raise Unsearchable("the test skipped itself in a rerun")
        if execution.evidence.unexpected and not self.tracebacks:
            self.damaged = execution
        crash = getattr(unpassed.longrepr, "reprcrash", None)
        failure = ((crash.message if crash else unpassed.longreprtext).splitlines() or ["it failed"])[0][:_MAX_FAILURE]
        self.tracebacks[failure] = unpassed.longreprtext
        return RerunResult(failure, trace, seconds)

    def replace(self) -> None:
        self._runner.replace_ranks(self._item, self._job)

    def _set_activity(self, activity: str) -> None:
        self._activity = activity

    def _show_progress(self) -> None:
        if (now := time.monotonic()) - self._shown >= _SECONDS_BETWEEN_LINES:
            self._shown = now
            done = f"{counted(self._count, 'rerun')} in {now - self._started:,.0f} s"
            write_progress(self._item.config, f"races: {self._item.nodeid}: {self._activity}, after {done}")


def _has_passed(report: pytest.TestReport) -> bool:
    """Return whether a phase passed. A strict XPASS counts, because the search may still find the expected failure."""
    return report.passed or compat.STRICT_XPASS in report.longreprtext.partition("\n")[0]


def _why_unavailable(config: pytest.Config) -> str:
    if settings(config).sim:
        return ""
    machine = topology(config)
    if machine.system == WINDOWS:
        return "the search for races needs Linux, found Windows"
    if not machine.gpus:
        return "the search for races needs a GPU, found none"
    if not sanitizer_library():
        install = install_command('"pytest-gpucomm[races-cu{major}]"', machine)
        return f"the search for races needs the Compute Sanitizer API, found none: {install}"
    # Under a launcher, this host may have no GPU, so the backend cannot be checked here.
    problem = machine.problem or ("" if settings(config).launcher else _backend_problem())
    return problem and f"the search for races does not work on this machine: {problem}"


@cache
def _backend_problem() -> str:
    env = os.environ | {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # On a busy GPU, each hardware queue is slow to create.
    with child.start(".races.cuda.self_check:problems", timeout=_SELF_CHECK_TIMEOUT, env=env) as checker:
        checker.wait()
        return checker.answer(str, checker.last_output() or "its self-check crashed or hung")


def _mention_earlier_reruns(item: pytest.Item, execution: Execution) -> None:
    for report in execution.reports:
        if report.failed and item.path in item.config.stash.get(_RERUN_FILES, ()):
            report.sections.append(("The search for races", _EARLIER_RERUNS))


def _fail(item: pytest.Item, execution: Execution, races: list[Race], traceback: str) -> None:
    report = next(report for report in execution.reports if report.when == "call")
    report.outcome, report.longrepr = "failed", "\n\n".join([*map(describe_race, races), _NO_RACE])
    report.sections = [("The test's failure under the delay", traceback), *report.sections]
    if (reason := compat.expected_failure(item)) is not None:
        report.outcome, report.wasxfail = "skipped", reason
