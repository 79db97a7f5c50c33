"""The record of a run: its verdict, its reports and its exit code."""

import platform
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pytest
from msgspec.structs import replace

from pytest_gpucomm import __version__
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import Evidence
from pytest_gpucomm.machine.known_bad import for_host
from pytest_gpucomm.plugin.controller import terminal
from pytest_gpucomm.plugin.controller.crashes import late_results
from pytest_gpucomm.plugin.controller.hosts import (
    HOST_PROBLEMS,
    HOST_REPORTS,
    absent_hosts,
    add_errors,
    add_host_reports,
    add_watch,
)
from pytest_gpucomm.plugin.controller.junit import add_verdict
from pytest_gpucomm.plugin.controller.messages import POOL_SUMMARIES, PoolSummary, unpack
from pytest_gpucomm.plugin.controller.signals import interrupt_on_signals
from pytest_gpucomm.plugin.controller.soak import PROGRESS, SoakProgress
from pytest_gpucomm.plugin.controller.watch import finish_watch, start_watch
from pytest_gpucomm.plugin.machine import topology, topology_if_known
from pytest_gpucomm.plugin.settings import flag, run_folder, runs_tests, settings
from pytest_gpucomm.ranks.survey import saved_survey
from pytest_gpucomm.results.compare import comparable, compare
from pytest_gpucomm.results.lines import Line, safe
from pytest_gpucomm.results.output import conclude, save
from pytest_gpucomm.results.record import Problem, Report, Result, store, unfinished
from pytest_gpucomm.results.render.comparison import comparison_lines
from pytest_gpucomm.results.render.summary import summary_lines

_SEVERITY = ("skipped", "passed", "xfailed", "failed")
_MARKED_EARLY = pytest.StashKey[list[Path]]()


def mark_early(config: pytest.Config, reports: list[str]) -> None:
    for name in reports:
        with suppress(BadInput):  # `Recorder.prepare` gets the same error, and refuses the run.
            unfinished.mark(path := store.check_writable(name))
            config.stash.setdefault(_MARKED_EARLY, []).append(path)


class Recorder:
    def __init__(self, config: pytest.Config) -> None:
        self.config, self.run = config, settings(config)
        self.runs_tests = runs_tests(config.option)
        self.started, self.clock = datetime.now(UTC), time.monotonic()
        self.results: dict[int, Result] = {}  # by position in the collection
        self.crashed_workers: list[str] = []
        self.collection_errors = 0
        self.exited = False  # by pytest.exit, which may give any status
        self.paths: list[Path] = []
        self.baseline: Report | None = None
        self.lines: list[Line] = []

    def prepare(self) -> None:
        """Check the report files, simulated machine and baseline now, so that a mistake does not waste a whole run."""
        option = "report"
        try:
            if self.runs_tests:
                self.paths = list(dict.fromkeys(map(store.check_writable, self.run.reports)))
            for path in self.paths:
                unfinished.mark(path)
            for path in set(self.config.stash.get(_MARKED_EARLY, [])).difference(self.paths):
                unfinished.unmark(path)  # A conftest.py has named other reports.
            option = "sim"
            if self.run.sim:
                topology(self.config)
            option = "baseline"
            if self.run.baseline:
                self.baseline = store.load(path := store.expand_host(self.run.baseline))
                self._keep_baseline(path)
                comparable(self.baseline.simulated, bool(self.run.sim))
        except BadInput as error:
            raise pytest.UsageError(f"{flag(option)}: {error}") from None

    def _keep_baseline(self, baseline: Path) -> None:
        if any(path.exists() and path.samefile(baseline) for path in self.paths):
            for path in self.paths:
                unfinished.unmark(path)
            raise BadInput(
                f"{baseline} is also this run's report. A regression would replace the baseline, and then pass "
                f"the next run: give {flag('report')} another file"
            )

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        interrupt_on_signals(self.config)  # A signal must leave a report even before any rank has started.

    def pytest_report_header(self) -> list[str]:
        return terminal.header(self.run, topology(self.config)) if self.runs_tests or self.run.sim else []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        if self.runs_tests:
            if not self.run.launcher or self.run.inline:
                topology(self.config)
                start_watch(self.config)
            if self.run.soak:
                self.config.stash[PROGRESS] = SoakProgress(self.config, self.run.soak)
        return (yield)

    def add(self, packed: str) -> None:
        result, position = unpack(packed, tuple[Result, int])
        # A test runs more than once under --dist=each. Its worst run counts.
        runs = result, self.results.get(position, result)
        self.results[position] = max(
            runs, key=lambda each: (each.outcome == "failed", bool(each.damage), _SEVERITY.index(each.outcome))
        )
        if progress := self.config.stash.get(PROGRESS, None):
            progress.transfers += result.transfers
            progress.bytes_verified += result.bytes_verified
            progress.failures += result.outcome == "failed"
            progress.show(Evidence())

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.exited = isinstance(excinfo.value, pytest.exit.Exception)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.collection_errors += report.failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if packed := getattr(node, "workeroutput", {}).pop("gpucomm", None):
            self.config.stash.setdefault(POOL_SUMMARIES, []).append(unpack(packed, PoolSummary))
        elif error and not hasattr(node, "workeroutput"):  # An interrupted worker has sent its output.
            self.crashed_workers.append(node.gateway.id)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        if not self.runs_tests or exitstatus == pytest.ExitCode.USAGE_ERROR:
            return
        if PROGRESS in self.config.stash:
            del self.config.stash[PROGRESS]
        for packed in late_results(self.config):
            self.add(packed)
        report = self._report(session, exitstatus)
        if self.baseline:
            comparison = compare(self.baseline, report, tolerance=self.run.tolerance)
            self.lines += comparison_lines(comparison)
            if comparison.worse:
                count = len(comparison.worse)
                report.observed.append(Problem("worse_than_baseline", "fail", "investigate", {"count": count}))
        judgement = conclude(report)
        if self.run.triage:
            from pytest_gpucomm.plugin.controller.triage import triage

            triage(self.config, report)
        good = self._save(report) and judgement.exits_zero
        self.lines += safe((line, "bad") for failure in self._exit_failures() for line in failure.splitlines())
        if self.run.wants_verdict or terminal.is_worth_a_summary(report, judgement):
            self.lines += summary_lines(report, verbose=self.config.getoption("verbose", 0) > 0)
        try:
            add_verdict(self.config, judgement, self.lines or summary_lines(report))
        except BadInput as error:
            self.lines += safe([(f"ERROR: {error}", "bad")])
        if not good and exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.INTERRUPTED if report.interrupted else pytest.ExitCode.TESTS_FAILED

    def _in_order(self) -> list[Result]:
        of_hosts = sorted(self.config.stash.get(HOST_REPORTS, {}).items())
        own = [result for _, result in sorted(self.results.items())]
        return [result for _, report in of_hosts for result in report.results] + own

    def _exit_failures(self) -> list[str]:
        summaries = self.config.stash.get(POOL_SUMMARIES, [])
        return list(dict.fromkeys(failure for summary in summaries for failure in summary.failures))

    def _report(self, session: pytest.Session, exitstatus: int) -> Report:
        results = self._in_order()
        summaries = self.config.stash.get(POOL_SUMMARIES, [])
        of_hosts = self.config.stash.get(HOST_REPORTS, {})
        machine = topology_if_known(self.config)
        others = {name: each for summary in summaries for name, each in summary.machines.items()}
        if HOST_REPORTS in self.config.stash:
            others = saved_survey(run_folder(self.config)).machines | others
        if others and not self.run.inline:  # pytest's own host is in the report only if it ran a rank.
            machine = others.get(platform.node()) or others.get(machine.hostname) or others[min(others)]
        others.pop(machine.hostname, None)
        added = {name: value for summary in summaries for name, value in summary.settings.items()}
        nodes = max((summary.hosts for summary in summaries), default=1)
        nodes = max(nodes, len(of_hosts))
        machine = replace(machine, nodes=nodes, settings=added | machine.settings)

        hit_maxfail = 0 < (self.config.getoption("maxfail") or 0) <= session.testsfailed
        if hit_maxfail:  # If an unrelated test reached --maxfail, our tests were cut short.
            interrupted = not any(result.outcome == "failed" for result in results)
        else:
            interrupted = self.exited or (exitstatus == pytest.ExitCode.INTERRUPTED and not self.collection_errors)

        passed = [result for result in results if result.outcome == "passed"]
        report = Report(
            version=__version__,
            started=self.started.isoformat(timespec="seconds"),
            duration=time.monotonic() - self.clock,
            simulated=bool(self.run.sim),
            verdict="pass",  # a placeholder, which the judge replaces
            observed=list(self._observed(exitstatus)),
            level=self.run.level,
            seed=self.run.seed,
            require=self.run.require or (["gpus>=1"] if self.run.builtins else []),
            inject=self.run.inject,
            known_bad=list(map(str, for_host(self.run.known_bad, machine.hostname, *others))),
            soak_seconds=self.run.soak or 0.0,
            soak_passes=min((max(result.rounds, 1) for result in passed), default=0) if self.run.soak else 0,
            search_races=self.run.races,
            interrupted=interrupted,
            machine=machine,
            other_machines=[others[name] for name in sorted(others)],
            # A user's own tests may be meant for a part of the allocation.
            hosts=self.run.hosts if self.run.builtins or self.run.hosts_given else 1,
            results=results,
        )
        own_watch = finish_watch(self.config, timeout=1 if interrupted else 20)
        for watch in filter(None, [own_watch, *(summary.watch for summary in summaries)]):
            add_watch(report, report.machine, watch)
        for summary in summaries:
            add_errors(report, summary.errors)
        add_host_reports(report, of_hosts)
        if self.run.builtins and not interrupted:
            from pytest_gpucomm.plugin.controller.examination import doctor_findings  # Its rules are slow to load.

            report.observed += doctor_findings(report, is_local=not self.run.launcher)
        return report

    def _observed(self, exitstatus: int) -> Iterator[Problem]:
        """Yield the failures that belong to no test."""
        yield from self.config.stash.get(HOST_PROBLEMS, [])
        if self.run.hosts > 1:
            yield from absent_hosts(self.config)
        for worker in self.crashed_workers:
            yield Problem("worker_crashed", "fail", "rerun", {"worker": worker})
        for failure in self._exit_failures():
            yield Problem("rank_failed", "fail", "investigate", {"text": failure})
        if self.collection_errors:
            yield Problem("collection_failed", "fail", "rerun", {"count": self.collection_errors})
        if exitstatus == pytest.ExitCode.INTERNAL_ERROR:
            yield Problem("internal_error", "fail", "rerun")

    def _save(self, report: Report) -> bool:
        saved = True
        for path in self.paths:
            try:
                save(report, path, self.baseline, self.run.tolerance)
                unfinished.unmark(path)
                self.lines += safe([(f"Report: {path}", "plain")])
            except BadInput as error:
                self.lines += safe([(f"ERROR: {error}", "bad")])
                saved = False
        return saved

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None]:
        with terminal.folded(terminalreporter, self._in_order()):
            yield
        terminal.write(terminalreporter, self.lines)
