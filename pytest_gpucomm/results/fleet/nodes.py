"""Judging each report on its own and against its baseline.

A report is then reduced to a small `Node`, so that a process holds only one report and its baseline at a time.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import Factor
from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.failures import dominant_kind, fold_key, headline
from pytest_gpucomm.results.fleet import facts
from pytest_gpucomm.results.fleet.baseline import Baselines, regressions
from pytest_gpucomm.results.fleet.policy import problem_of
from pytest_gpucomm.results.fleet.settings import shared_settings
from pytest_gpucomm.results.hosts import machines
from pytest_gpucomm.results.judge import Judgement, judge
from pytest_gpucomm.results.lines import grouped, masked
from pytest_gpucomm.results.record import Problem, Report
from pytest_gpucomm.results.record.store import load


@dataclass
class Snapshot:
    """A node's software and rates at the time of one run."""

    ended: float | None  # seconds since the epoch
    gpu_model: str
    versions: dict[str, str]
    slowest_links: dict[str, facts.SlowestLink]


@dataclass
class Node:
    """What a fleet needs to know of one report."""

    name: str
    path: str
    hosts: list[str]  # more than one for a run under a launcher
    is_cluster: bool  # The run was meant for several hosts, even if its launcher reached none.
    simulated: bool
    problems: list[Problem]  # warnings included
    facts: dict[str, str]
    settings: dict[str, str]
    run_facts: dict[str, str]  # empty unless the run passed
    now: Snapshot
    before: Snapshot | None = None
    has_baseline: bool = False
    is_stale: bool = False


@dataclass
class NodeReader:
    """Reads and judges reports. An instance is sent to each worker process."""

    require: list[str] = field(default_factory=list)
    baselines: Baselines | None = None
    tolerance: float | None = None

    def read(self, path: str) -> Node:
        report = load(path)
        judgement = judge(replace(report, require=[*report.require, *self.require]))
        node = Node(
            name=report.machine.hostname or path,
            path=path,
            hosts=[machine.hostname for machine in machines(report)],
            is_cluster=report.hosts > 1 or bool(report.other_machines),
            simulated=report.simulated,
            problems=list(_own_problems(report, judgement)),
            facts=facts.other_facts(report),
            settings=shared_settings(report.machine),
            run_facts=facts.run_facts(report) if judgement.verdict == "pass" else {},
            now=_snapshot(report),
        )
        if self.baselines and (baseline := self.baselines.path_for(report, path)):
            node.has_baseline = True
            try:
                self._compare(node, baseline, report, judgement)
            except BadInput as error:
                node.problems.append(problem_of("baseline_unusable", {"text": str(error)}))
        return node

    def _compare(self, node: Node, baseline: str, new: Report, judgement: Judgement) -> None:
        old = load(baseline)
        node.problems += regressions(old, new, judgement, self.tolerance)
        node.before = _snapshot(old)
        if not (node.before.slowest_links and node.now.slowest_links):
            node.problems.append(problem_of("no_link_compared"))
        is_not_older = node.before.ended and node.now.ended and node.before.ended >= node.now.ended
        if is_not_older or os.path.samefile(baseline, node.path):
            node.problems.append(problem_of("baseline_not_older"))
        for problem in node.problems:
            if problem.kind == "tests_failed":
                problem.facts["failed_before"] = len(having(old, "failed"))


def _own_problems(report: Report, judgement: Judgement) -> Iterator[Problem]:
    """Yield the judge's problems, with the facts that are needed to describe them once the report is gone."""
    for problem in judgement.problems:
        added = _failure_facts(report) if problem.kind == "tests_failed" else {}
        if report.inject and problem.severity != "warning":
            added["injected"] = report.inject
        yield replace(problem, facts=problem.facts | added)
    if report.known_bad:
        yield problem_of("known_bad_parts")
    if busy := [gpu.index for gpu in report.machine.gpus if gpu.busy]:
        yield replace(problem_of("rates_not_judged"), gpus=busy)


def _failure_facts(report: Report) -> dict[str, Factor]:
    """Describe the most common failure. Nodes with the same kind of damage get the same diagnosis, on any GPU."""
    if not (failed := having(report, "failed")):
        return {}
    typical = next(iter(grouped(failed, fold_key).values()))[0]
    return {
        "process_failure": typical.process_failure,
        "column": typical.column,
        "diagnosis": dominant_kind(typical) or masked(typical.message),
        "causes": " ".join(cause.sentence for cause in report.causes),
        "example": f"{typical.id}: {headline(typical)}",
        "replay": typical.replay,
    }


def _snapshot(report: Report) -> Snapshot:
    machine = report.machine
    return Snapshot(
        _ended(report), facts.gpu_fact(machine, "name"), facts.versions(machine), facts.slowest_links(report)
    )


def _ended(report: Report) -> float | None:
    try:
        started = datetime.fromisoformat(report.started)
        return (started.replace(tzinfo=started.tzinfo or UTC) + timedelta(seconds=report.duration)).timestamp()
    except (ValueError, OverflowError):  # The start is optional.
        return None
