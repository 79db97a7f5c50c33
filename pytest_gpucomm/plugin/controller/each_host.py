"""The first part of a cluster check: the single-host check, on every host at once.

Each host runs an ordinary `gpucomm check` with this run's options and test selection, so each host detects its own
topology and plans its own tests. The results come back marked with their host, and go into this run's report. pytest
logs each test once, with its worst outcome on any host.

The second part is pytest's own test loop. Of the built-in tests, it runs only those that can span hosts.
"""

import time
from collections.abc import Generator

import pytest
from msgspec.structs import replace

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.plugin.collect.builtin import BuiltinModule
from pytest_gpucomm.plugin.collect.needs import Needs
from pytest_gpucomm.plugin.collect.parameters import rank_count
from pytest_gpucomm.plugin.controller.hosts import HOST_PROBLEMS, HOST_REPORTS
from pytest_gpucomm.plugin.controller.progress import write_progress
from pytest_gpucomm.plugin.controller.replay import on_every_host, options_for_one_host
from pytest_gpucomm.plugin.controller.soak import SOAK_SHARE
from pytest_gpucomm.plugin.machine import host_agents, topology
from pytest_gpucomm.plugin.settings import IN_A_CLUSTER, TRIAL_REPORT, flag, run_folder, runs_tests, settings
from pytest_gpucomm.ranks.protocol import PHASES, CheckHost, HostChecked
from pytest_gpucomm.ranks.survey import Survey, saved_survey
from pytest_gpucomm.results.condensing import condensed
from pytest_gpucomm.results.lines import first_line, grouped, some
from pytest_gpucomm.results.record import Problem, Result, store
from pytest_gpucomm.suite.selection import Rules
from pytest_gpucomm.transports.trial_settings import on_trial

MOST_HOSTS_LISTED_IN_FULL = 8  # Thousands of results for each of a hundred hosts would make a report of a gigabyte.

_WORST_FIRST = ("failed", "xfailed", "passed", "skipped")
_SECONDS_BETWEEN_LINES = 30
_MAX_FAILURES_QUOTED = 4


class EachHost:
    """The plugin that runs the first part. It is registered in a run of built-in tests on several hosts."""

    def __init__(self, config: pytest.Config, arguments: list[str]) -> None:
        self._config, self._run = config, settings(config)
        self._arguments = arguments  # the built-in files and tests that were named
        self._reports = config.stash.setdefault(HOST_REPORTS, {})
        self._problems = config.stash.setdefault(HOST_PROBLEMS, [])
        self._by_test: dict[str, list[Result]] = {}
        self._spanning: set[str] = set()
        self._has_work = True  # xdist's controller collects no tests, so it must assume that the hosts have some.
        self._soak_share = 0.5
        self._started = self._shown = time.monotonic()

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        yield
        ours = {item for item in items if item.getparent(BuiltinModule)}
        self._has_work = any(not Rules.of(item).between_hosts for item in ours)
        if runs_tests(self._config.option) and self._has_work and self._survey().machines:
            items[:] = [item for item in items if item not in ours or self._spans_hosts(item)]
            self._spanning = {item.nodeid for item in items}
            self._soak_share = 0.5 if items else 1
            self._config.stash[SOAK_SHARE] = 1 - self._soak_share

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        is_due = runs_tests(self._config.option) and not hasattr(self._config, "workerinput")
        if is_due and self._has_work and not session.testsfailed and self._survey().machines:
            try:
                self._check_hosts()
            finally:
                self._log_tests(session)
            if session.shouldfail:  # --maxfail
                raise session.Failed(session.shouldfail)
            # Otherwise pytest's loop would mistake the failures that were just logged for collection errors.
            self._config.option.continue_on_collection_errors = True
        done = yield
        session.testscollected = max(session.testscollected, len(self._by_test))  # xdist has set its own count.
        return done

    def _survey(self) -> Survey:
        topology(self._config)
        return saved_survey(run_folder(self._config))

    def _spans_hosts(self, item: pytest.Item) -> bool:
        """Return whether a built-in test also runs across hosts, under the launcher.

        A library's test does so only with 2 ranks or with all ranks. With any other number, traffic would have to cross
        rails.
        """
        needs = Needs(item)
        if Rules.of(item).between_hosts:
            return True
        if not needs.libraries or "gpu_pair" in needs.fixtures or any(family.one_host for family in needs.families):
            return False
        return rank_count(self._config, needs.count) in (2, rank_count(self._config, "all"))

    def _check_hosts(self) -> None:
        # This run checks the requirements for the whole cluster. A host gets `none`, which only lets it test host
        # memory when it has no GPU.
        arguments = [*options_for_one_host(self._config), *self._arguments]
        arguments += [f"{flag('require')}=none"] if self._run.require else []
        arguments += [f"{flag('soak')}={self._run.soak * self._soak_share:f}s"] if self._run.soak else []
        options = [name.upper() for name in vars(self._config.option) if name.startswith("gpucomm_")]
        request = CheckHost(arguments, [*options, TRIAL_REPORT, "PYTEST_ADDOPTS"])
        self._started = self._shown = time.monotonic()
        write_progress(self._config, f"gpucomm: checking each of {len(self._survey().machines):,} hosts by itself")
        host_agents(self._config).check(request, {IN_A_CLUSTER: "1", **on_trial()}, self._add, self._show_progress)

    def _add(self, host: str, checked: HostChecked) -> None:
        try:
            report = store.decode(checked.report)
        except BadInput:
            why = first_line(checked.output.strip().rpartition("\n")[2])
            self._problems.append(Problem("host_not_checked", "fail", "investigate", {"text": why}, [host]))
            return
        for result in report.results:
            result.host, result.replay = host, result.replay and on_every_host(result.replay, self._config)
            # pytest needs only each test's worst outcome, and every failure.
            known = self._by_test.setdefault(result.id, [])
            if not known or result.outcome == "failed" or _severity(result) < _severity(known[0]):
                known[:] = [*(each for each in known if each.outcome == "failed"), result]
        is_large = self._run.hosts > MOST_HOSTS_LISTED_IN_FULL
        self._reports[host] = replace(report, results=condensed(report.results)) if is_large else report

    def _show_progress(self) -> None:
        if (now := time.monotonic()) > self._shown + _SECONDS_BETWEEN_LINES:
            self._shown = now
            done = len(self._reports) + len(self._problems)
            write_progress(self._config, f"gpucomm: {done:,} hosts have finished after {now - self._started:,.0f} s")

    def _log_tests(self, session: pytest.Session) -> None:
        session.testscollected += len(self._by_test)
        hook = self._config.hook
        for test, results in self._by_test.items():
            # The suffix keeps the id distinct, because a test that spans hosts is logged again in the second part.
            nodeid = f"{test}@each-host" if test in self._spanning else test
            file, _, name = nodeid.partition("::")
            location = file, 0, name
            hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
            for phase in PHASES:
                report = pytest.TestReport(nodeid, location, {}, "passed", None, phase)
                report.user_properties = [("gpucomm.family", results[0].family)]
                if phase == "call":
                    _set_outcome(report, results)
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)


def _severity(result: Result) -> int:
    return _WORST_FIRST.index(result.outcome)


def _set_outcome(report: pytest.TestReport, results: list[Result]) -> None:
    first = results[0]
    report.duration = max(result.duration for result in results)
    if first.outcome == "failed":
        alike = list(grouped(results, lambda result: result.message).values())[:_MAX_FAILURES_QUOTED]
        texts = (f"on {some(sorted(each.host for each in group), 8)}: {group[0].message}" for group in alike)
        report.outcome, report.longrepr = "failed", "\n\n".join(texts)
        report.sections += [(f"Captured output on {each.host}", each.output) for each, *_ in alike if each.output]
    elif first.outcome != "passed":
        report.outcome, report.longrepr = "skipped", (report.fspath, 1, f"Skipped: {first.message}")
        if first.outcome == "xfailed":
            report.wasxfail = first.message
