"""Compares the nodes of a fleet with each other: the age of their reports, their facts and their rates.

For each fact, the nodes vote on the usual value. A node has no vote, and is not compared, if its report is stale, if it
fails a requirement, or if it is simulated among real nodes. For example, if a new driver is required, the few nodes
that have it are not blamed for differing from the many that do not. Only the nodes whose run passed vote on what a
run verified, so that broken nodes cannot outvote the healthy ones.

If no value has a majority, there is no way to tell which is right, so every node is marked for investigation. A
library's settings are the exception: without a majority, they give only a note.
"""

import time
from collections import Counter
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from pytest_gpucomm.evidence import Factor
from pytest_gpucomm.machine.conditions import required_conditions
from pytest_gpucomm.machine.rates import Timing, usual_rate
from pytest_gpucomm.results.fleet.facts import VBIOS
from pytest_gpucomm.results.fleet.hosts import HostSet
from pytest_gpucomm.results.fleet.nodes import Node
from pytest_gpucomm.results.fleet.policy import problem_of
from pytest_gpucomm.results.lines import grouped, some
from pytest_gpucomm.results.record import Problem
from pytest_gpucomm.units import counted

CLOCK_SKEW = 3600  # The seconds by which a node's clock may be ahead of this machine's.

# If one of these conditions is required, nodes may differ in the listed versions, and no vote is held. A driver
# determines its CUDA version, but many drivers share one CUDA version.
_DECIDED_BY = {"driver": ("driver", "cuda"), "cuda": ("cuda",)}

_Votes = list[tuple[Node, str]]


def mark_stale(nodes: list[Node], max_age: float) -> list[Problem]:
    """Mark the reports that are more than `max_age` seconds older than the newest. Return the notes on the fleet.

    A stale report no longer describes its node, so it keeps only the reasons to drain the node. It keeps none if the
    same hosts also have a fresh report.
    """
    if not (dated := _credibly_dated(nodes)):
        return []
    latest, newest = max(dated, key=lambda each: each[0])
    fresh = HostSet(node.hosts[0] for ended, node in dated if latest - ended <= max_age and len(node.hosts) == 1)
    for node in nodes:
        if node.now.ended is None:
            node.problems.append(problem_of("report_undated"))
        elif (age := latest - node.now.ended) > max_age:
            node.is_stale = True
            if len(node.hosts) == 1 and node.hosts[0] and node.hosts[0] in fresh:
                node.problems = [problem_of("report_superseded", {"path": node.path})]
                continue
            node.problems = _reasons_to_drain(node)
            facts: dict[str, Factor] = {"age": age, "limit": max_age, "newest": newest.name}
            hosts = node.hosts if len(node.hosts) > 1 else []
            node.problems.append(problem_of("report_stale", facts, hosts))
    age = time.time() - latest
    return [problem_of("all_reports_old", {"age": age})] if age > max_age else []


def _credibly_dated(nodes: list[Node]) -> list[tuple[float, Node]]:
    """Return the end time and the node of each dated report. A node dated in the future gets a problem instead.

    If every run ended in the future, this machine's clock is more likely to be wrong, and no node is blamed.
    """
    dated = [(node.now.ended, node) for node in nodes if node.now.ended is not None]
    now = time.time()
    if not (credible := [(ended, node) for ended, node in dated if ended <= now + CLOCK_SKEW]):
        return dated
    for ended, node in dated:
        if ended > now + CLOCK_SKEW:
            _add(node, problem_of("report_postdated", {"ahead": ended - now}))
    return credible


def _reasons_to_drain(node: Node) -> list[Problem]:
    """Return the node's problems that call for draining it.

    If the baseline is not older than the report, hardware that only the baseline has was added later. That hardware was
    not lost, so it is no reason to drain the node.
    """
    is_reversed = any(problem.kind == "baseline_not_older" for problem in node.problems)
    reasons = [problem for problem in node.problems if problem.action == "drain"]
    return [problem for problem in reasons if not (is_reversed and problem.kind == "hardware_lost")]


def compare_peers(nodes: list[Node], require: list[str]) -> list[Problem]:
    """Give a problem to each node that is unlike most others, or slower. Return the notes on the fleet."""
    current = [node for node in nodes if not node.is_stale]
    if not all(node.simulated for node in nodes):
        for node in current:
            if node.simulated:
                node.problems.append(problem_of("simulated_among_real"))
        current = [node for node in current if not node.simulated]
    voters = [node for node in current if all(problem.kind != "requirement_unmet" for problem in node.problems)]
    for same_model in grouped(voters, lambda node: node.now.gpu_model).values():
        _mark_slow(same_model)
    return [*_compare_versions(voters, require), *_compare_other_facts(voters)]


def _compare_versions(voters: list[Node], require: list[str]) -> Iterator[Problem]:
    decided = {name for condition in required_conditions(require) for name in _DECIDED_BY.get(condition.name, ())}
    for name in _keys(node.now.versions for node in voters):
        # Each model of GPU has its own VBIOS.
        electorates = grouped(voters, lambda node: node.now.gpu_model).values() if name == VBIOS else [voters]
        for electorate in electorates:
            votes = [(node, node.now.versions.get(name, "absent")) for node in electorate]
            if name not in decided:
                _vote(name, votes)
            elif len({value for _, value in votes}) > 1:
                yield problem_of("allowed_difference", _split(name, votes))


def _compare_other_facts(voters: list[Node]) -> Iterator[Problem]:
    for name in _keys(node.facts for node in voters):
        _vote(name, [(node, node.facts[name]) for node in voters])
    for name in _keys(node.settings for node in voters):
        votes = [(node, node.settings.get(name, "absent")) for node in voters]
        if not _mark_minority(name, votes):
            yield problem_of("setting_split", _split(name, votes))
    for name in _keys(node.run_facts for node in voters):  # A node that never took a route has no vote on it.
        _vote(name, [(node, node.run_facts[name]) for node in voters if name in node.run_facts])


def _vote(name: str, votes: _Votes) -> None:
    """Give a problem to each node in the minority, or to every node if no value has a majority."""
    if not _mark_minority(name, votes):
        split = _split(name, votes)
        for node, value in votes:
            _add(node, problem_of("no_majority", split | {"value": value}))


def _keys(mappings: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _split(name: str, votes: _Votes) -> dict[str, Factor]:
    counts = Counter(value for _, value in votes).most_common()
    return {"name": name, "tally": some((f"{value} on {counted(count, 'node')}" for value, count in counts), 3, "; ")}


def _mark_minority(name: str, votes: _Votes) -> bool:
    """Give a problem to each node that differs from more than half of the nodes. Return whether a majority exists."""
    ((usual, count),) = Counter(value for _, value in votes).most_common(1)
    if 2 * count <= len(votes):
        return False
    for node, value in votes:
        if value != usual:
            facts: dict[str, Factor] = {"name": name, "value": value, "usual": usual}
            _add(node, problem_of("unlike_most", facts))
    return True


def _mark_slow(peers: list[Node]) -> None:
    """Compare each node's slowest link of each kind with the nodes' 75th percentile, and report the worst."""
    usual = {
        kind: usual_rate(node.now.slowest_links[kind].rate for node in peers if kind in node.now.slowest_links)
        for kind in _keys(node.now.slowest_links for node in peers)
    }
    for node in peers:
        timings = {kind: Timing(ends, rate, usual[kind]) for kind, (rate, ends) in node.now.slowest_links.items()}
        if slow := [(kind, timing) for kind, timing in timings.items() if timing.is_slow]:
            kind, worst = min(slow, key=lambda each: each[1].share)
            facts: dict[str, Factor] = {"link": kind, "rate": worst.rate, "reference": worst.reference}
            _add(node, replace(problem_of("slower_than_peers", facts), links=[worst.ends]))


def _add(node: Node, problem: Problem) -> None:
    """Add a problem to a node. In a run on several hosts it names the first host, since only that host is compared."""
    problem.hosts = node.hosts[:1] if len(node.hosts) > 1 else []
    node.problems.append(problem)
