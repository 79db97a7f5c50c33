"""Decides which nodes of a fleet can go back into service.

Each report is judged on its own and against its baseline (`nodes.py`), and is then compared with the other reports
(`peers.py`). An expected report that is missing or cannot be judged is a problem too (`files.py`). Every finding is a
`Problem`, and a node with any problem worse than a warning is bad. `policy.py` has the severity and the action of each
kind.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.results.fleet.baseline import Baselines
from pytest_gpucomm.results.fleet.files import FileNames, baseline_problems, file_problems
from pytest_gpucomm.results.fleet.hosts import slurm_names
from pytest_gpucomm.results.fleet.nodes import Node, NodeReader
from pytest_gpucomm.results.fleet.peers import compare_peers, mark_stale
from pytest_gpucomm.results.fleet.policy import problem_of
from pytest_gpucomm.results.fleet.workers import read_all
from pytest_gpucomm.results.lines import grouped, some
from pytest_gpucomm.results.record import Problem
from pytest_gpucomm.results.record.fleet import Fleet, LinkRates, VersionCounts
from pytest_gpucomm.results.record.unfinished import marker_of

DEFAULT_MAX_AGE = 24 * 3600  # seconds


def survey(
    paths: Iterable[str | Path],
    expected: Sequence[str] = (),
    *,
    baselines: Sequence[str] = (),
    require: Sequence[str] = (),
    max_age: float = DEFAULT_MAX_AGE,
    tolerance: float | None = None,
) -> Fleet:
    """Judge many nodes.

    Args:
        paths: The nodes' reports.
        expected: The hosts that must have a report. The hosts of the baselines must have one too.
        baselines: The paths of earlier reports, which are matched with the nodes by host name.
        require: Conditions that each report must meet, besides those that its run required.
        max_age: The seconds by which a report may be older than the newest.
        tolerance: The percentage by which a rate may fall since the baseline, as in `compare`.

    Raises:
        BadInput: No report can be read, or baselines are given and no node has one.
    """
    earlier = Baselines(baselines) if baselines else None
    nodes, unfinished, unreadable = _read(list(map(str, paths)), NodeReader(list(require), earlier, tolerance))
    wanted = [*expected, *(earlier.hosts if earlier else ())]
    file_names = FileNames(nodes, wanted)
    of_files = baseline_problems(nodes, earlier, file_names) if earlier else []
    # A host with a baseline is expected to have a report, even if that baseline is unreadable.
    wanted += (host for _, problem in of_files for host in problem.hosts)
    of_files += file_problems(nodes, unfinished, unreadable, wanted, file_names)
    notes = mark_stale(nodes, max_age) + compare_peers(nodes, list(require))

    counted_nodes = [node for node in nodes if not node.is_stale or _is_bad(node)]  # not the superseded reports
    for same_host in grouped(counted_nodes, lambda node: node.name).values():
        if len(same_host) > 1:
            paths_of_host = some(node.path for node in same_host)
            same_host[0].problems.append(problem_of("report_repeated", {"paths": paths_of_host}))

    findings = _Findings()
    # A host keeps the path of its last report in this order, which is the report that decides its verdict.
    for node in sorted(nodes, key=lambda node: (_is_bad(node), not node.is_stale)):
        findings.add_node(node)
    for path, problem in of_files:
        findings.add(problem, path, path)
    spellings = slurm_names(findings.hosts.values(), expected)
    current = [node for node in nodes if not node.is_stale]
    return Fleet(
        reports=len(counted_nodes),
        simulated=sum(node.simulated for node in counted_nodes),
        good=sorted({node.name for node in current if not _is_bad(node)}.difference(findings.problems)),
        problems=dict(sorted(findings.problems.items())),
        warnings=dict(sorted(findings.warnings.items())),
        notes=notes,
        slurm_names={name: spellings[host] for name, host in findings.hosts.items() if host in spellings},
        paths=findings.paths,
        link_rates=_link_rates(current),
        versions=_version_counts(current),
        require=list(require),
        has_baseline=earlier is not None,
        newest=max((node.now.ended for node in nodes if node.now.ended is not None), default=None),
    )


def _read(paths: list[str], reader: NodeReader) -> tuple[list[Node], list[str], dict[str, str]]:
    """Return the nodes, the paths of the unfinished reports, and why each unreadable report cannot be read."""
    # A report with an "unfinished" marker comes from an earlier run, so it is not read.
    unfinished = [path for path in paths if os.path.exists(marker_of(path))]
    nodes, unreadable = read_all(reader.read, sorted(set(paths).difference(unfinished)))
    if not nodes and not unfinished:
        raise BadInput(f"no report could be read: {some(unreadable.values())}")
    return list(nodes.values()), unfinished, unreadable


def _is_bad(node: Node) -> bool:
    return any(problem.severity != "warning" for problem in node.problems)


class _Findings:
    """Collects problems and warnings, grouped by the name of the node that they concern."""

    def __init__(self) -> None:
        self.problems: dict[str, list[Problem]] = defaultdict(list)
        self.warnings: dict[str, list[Problem]] = defaultdict(list)
        self.hosts: dict[str, str] = {}
        self.paths: dict[str, str] = {}

    def add_node(self, node: Node) -> None:
        self.hosts[node.name], self.paths[node.name] = node.hosts[0], node.path
        for problem in node.problems:
            # In a run on several hosts, a problem that names no host is filed under its rail or the report's path. The
            # report's first host may be healthy, or may be only the login node.
            whole = f"rail {problem.nic}" if problem.nic else node.path
            self.add(problem, whole if node.is_cluster else node.name, node.path)

    def add(self, problem: Problem, default_name: str, path: str) -> None:
        """File a problem under each of its hosts, or under `default_name` if it has none."""
        self.hosts.update((host, host) for host in problem.hosts)
        for name in problem.hosts or [default_name]:
            (self.warnings if problem.severity == "warning" else self.problems)[name].append(problem)
            self.paths.setdefault(name, path)


def _link_rates(nodes: list[Node]) -> list[LinkRates]:
    rates: dict[tuple[str, str], LinkRates] = {}
    for node in nodes:
        for snapshot in filter(None, (node.now, node.before)):
            for link, (rate, _) in snapshot.slowest_links.items():
                entry = rates.setdefault((snapshot.gpu_model, link), LinkRates(snapshot.gpu_model, link))
                (entry.after if snapshot is node.now else entry.before).append(rate)
    return [rates[key] for key in sorted(rates)]


def _version_counts(nodes: list[Node]) -> dict[str, VersionCounts]:
    counts: dict[str, VersionCounts] = defaultdict(VersionCounts)
    for node in nodes:
        for name, version in node.now.versions.items():
            counts[name].after[version] += 1
        for name, version in node.before.versions.items() if node.before else ():
            counts[name].before[version] += 1
    return dict(counts)
