"""Finds what a run was required to prove and did not. Each problem here has the severity `unverified`.

A condition of `--gpucomm-require` is judged in two steps. First, the condition must hold on each host (`_unmet`).
Second, a passing test must have exercised it (`_gaps`). For example, `nvlink` needs an NVLink, and it also needs
verified bytes that crossed an NVLink. `_PROOFS` has the rule for each kind of condition.

Whatever is required, `_gaps` also reports a run that verified nothing, and the hosts and GPUs of a cluster that carried
no verified bytes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from pytest_gpucomm.evidence import Factor
from pytest_gpucomm.families import FAMILIES, HOST_FAMILIES, LIBRARIES, USER
from pytest_gpucomm.machine.conditions import Condition, qualifying_pairs, required_conditions, unmet
from pytest_gpucomm.machine.nics import ports_of_layer
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.machine.vocabulary import LINK_LAYERS, Proof
from pytest_gpucomm.results.coverage import crossings, direct_pairs, having, verified_gpus, verified_paths
from pytest_gpucomm.results.hosts import by_host, expected_to_work, machines, participation
from pytest_gpucomm.results.judge.proof import damaged_without_failing
from pytest_gpucomm.results.record import Action, Problem, Report, Result
from pytest_gpucomm.results.routes import rdma_conditions, rdma_ports

_SOFTWARE = {"driver", "cuda", "cuda_mpi", *(name for name, library in LIBRARIES.items() if library.install)}
_COUNTED_HARDWARE = {"gpus", *LINK_LAYERS}


def requirement_problems(report: Report, proven: list[Result]) -> Iterator[Problem]:
    """Yield what the run left unproved, and the conditions that do not hold. `proven` comes from `proof`."""
    if not proven and any(problem.kind == "hosts_never_connected" for problem in report.observed):
        return  # The missing hosts explain why nothing was proved.
    required = required_conditions(report.require)
    # If any test failed, missing proof is a consequence of that failure, and is not reported separately.
    gaps = [] if having(report, "failed") else list(_gaps(report, proven, required))
    yield from gaps
    has_named_cause = any(gap.facts.get("cause") == "no_gpu" for gap in gaps)
    yield from _unmet(report, required, without_gpu_conditions=has_named_cause)


def _unmet(report: Report, required: list[Condition], *, without_gpu_conditions: bool) -> Iterator[Problem]:
    """Yield one problem for each way in which a condition is unmet, naming the hosts on which it is unmet."""
    hosts: dict[tuple[Condition, str], list[str]] = defaultdict(list)
    for machine in expected_to_work(report) or [report.machine]:
        in_cluster = replace(machine, nodes=report.machine.nodes)
        is_explained = without_gpu_conditions and machine.problem == report.machine.problem
        for condition in required:
            if not (is_explained and condition.term.needs_gpu):
                for shortfall in unmet([condition], in_cluster, every_pair=True):
                    hosts[condition, shortfall].append(machine.hostname)
    for (condition, shortfall), names in hosts.items():
        named = names if report.other_machines else []
        facts: dict[str, Factor] = {"condition": str(condition), "text": shortfall}
        facts["on_every_host"] = len(names) == len(machines(report))
        yield Problem("requirement_unmet", "unverified", _remedy(condition, report.machine), facts, named)


def _remedy(condition: Condition, machine: Topology) -> Action:
    if condition.negated or machine.problem:
        return "investigate"
    if condition.name in _SOFTWARE:
        return "upgrade"
    return "drain" if condition.is_link or condition.name in _COUNTED_HARDWARE else "investigate"


def _gaps(report: Report, proven: list[Result], required: list[Condition]) -> Iterator[Problem]:
    """Yield what a run without failures left unproved."""
    wanted = [condition for condition in required if not condition.negated]
    if not _verified_anything(report, proven, wanted):
        cause = _why_nothing(report, proven)
        action: Action = "investigate" if cause == "no_gpu" else "rerun"
        yield Problem("nothing_verified", "unverified", action, {"cause": cause, "text": report.machine.problem})
        return
    if report.hosts > 1:
        yield from _idle_parts(report, proven)
        yield from _hosts_without_rdma(report, proven, wanted)
    whole = replace(report, results=proven)
    yield from _idle_ports(whole, wanted)
    # Each host must prove each condition. A host that proved nothing at all has been named above.
    working = {machine.hostname for machine in expected_to_work(report)}
    of_hosts = {host: own for host, own in by_host(whole).items() if host in working and own.results}
    of_hosts = of_hosts if report.hosts > 1 and of_hosts else {"": whole}
    for condition in wanted:
        if not (needed := condition.term.proof):
            continue
        # RDMA routes are recorded for a whole test, so `_hosts_without_rdma` checks each host by its ranks.
        parts = {"": whole} if needed == "bytes_over_rdma" else of_hosts
        untested: dict[tuple[int, ...], list[str]] = defaultdict(list)
        for host, own in parts.items():
            holds = not unmet([condition], own.machine, every_pair=True)
            if holds and not _PROOFS[needed](condition, own.machine, own.results):
                untested[tuple(sorted(_tested_gpus(own.results))) if needed == "enough_gpus" else ()].append(host)
        for gpus, hosts in untested.items():
            facts = {"condition": str(condition), "proof": needed, "link_layer": LINK_LAYERS.get(condition.name)}
            named = hosts if len(hosts) < len(parts) else []
            yield Problem("requirement_not_tested", "unverified", "rerun", dict(facts), named, list(gpus))


def _verified_anything(report: Report, proven: list[Result], required: list[Condition]) -> bool:
    if proven and all(result.family == USER for result in report.results):
        # The users' own assertions count, unless there was no working GPU and no data was checked.
        return not report.machine.problem or any(result.bytes_verified for result in proven)
    libraries = {condition.name for condition in required}.intersection([*LIBRARIES, *HOST_FAMILIES])
    return any(
        verified_gpus(result) or (result.bytes_verified and libraries & {result.family, *result.uses})
        for result in proven
    )


def _why_nothing(report: Report, proven: list[Result]) -> str:
    if not proven and damaged_without_failing(report):
        return "damage"
    if report.machine.problem:
        return "no_gpu"
    if any(result.bytes_verified for result in proven):
        return "host_memory"
    if proven:
        return "no_check"
    return "all_skipped" if report.results else "no_test"


def _idle_parts(report: Report, proven: list[Result]) -> Iterator[Problem]:
    """Yield the hosts and GPUs of a cluster that carried no verified bytes."""
    if not (counts := participation(report, proven)):
        return
    if counts.unreached and not any(problem.kind == "hosts_never_connected" for problem in report.observed):
        yield Problem("hosts_without_rank", "unverified", "rerun", {"count": counts.unreached, "of": counts.hosts})
    if counts.idle_hosts:
        yield Problem("hosts_unverified", "unverified", "rerun", hosts=counts.idle_hosts)
    idle = defaultdict(list)
    for host, gpu in counts.idle_gpus:
        if host not in counts.idle_hosts:
            idle[host].append(gpu)
    for host, gpus in idle.items():
        yield Problem("gpus_unverified", "unverified", "rerun", hosts=[host], gpus=gpus)


def _hosts_without_rdma(report: Report, proven: list[Result], wanted: list[Condition]) -> Iterator[Problem]:
    """If only some hosts proved a required RDMA route, yield a problem that names the other hosts."""
    for condition in wanted:
        if condition.term.proof != "bytes_over_rdma":
            continue
        proved: set[str] = set()
        for result in _over_rdma(condition, proven):
            ran = {rank.host for rank in result.ranks}
            # Only a sender knows its route. In a test on two hosts, the other host received on the same route.
            proved |= ran if len(ran) == 2 else {rank.host for rank in result.ranks if condition.name in rank.rdma}
        if proved and (others := [each.hostname for each in expected_to_work(report) if each.hostname not in proved]):
            yield Problem("route_not_tested", "unverified", "investigate", {"condition": str(condition)}, others)


def _idle_ports(proven: Report, wanted: list[Condition]) -> Iterator[Problem]:
    """For a condition such as `infiniband>=8`, yield each host on which too few ports carried verified bytes."""
    counts = [each for each in wanted if each.name in LINK_LAYERS and each.comparison]
    working = {machine.hostname for machine in expected_to_work(proven)}
    for host, own in by_host(proven).items() if counts else ():
        used: set[str] = set()
        for result in own.results:
            used.update(*(rank.ports for rank in result.ranks if rank.bytes_verified))
            used.update(rdma_ports(result.route_details) if result.bytes_verified and not result.ranks else ())
        for condition in counts:
            ports = ports_of_layer(own.machine, LINK_LAYERS[condition.name])
            tested = replace(own.machine, ports=[port for port in ports if port.name in used])
            holds, is_proved = (not unmet([condition], each, every_pair=True) for each in (own.machine, tested))
            if holds and not is_proved and own.machine.hostname in working:
                facts: dict[str, Factor] = {"condition": str(condition), "count": len(tested.ports)}
                idle = ", ".join(port.name for port in ports if port.active and port.name not in used)
                yield Problem("ports_not_tested", "unverified", "investigate", facts, [host] if host else [], nic=idle)


def _tested_gpus(proven: list[Result]) -> set[int]:
    """Return the GPUs that the tests were given or checked. A test that checked host memory alone proves no GPU."""
    tested: set[int] = set()
    for result in proven:
        if tested.issuperset(gpus := result.gpus + result.checked_gpus):
            continue
        if verified_gpus(result) or not (result.bytes_verified or _used_gloo(result)):
            tested.update(gpus)
    return tested


def _used_gloo(result: Result) -> bool:
    """Return whether `torch_group` could not use the test's GPUs, as with a CPU build of PyTorch."""
    return "torch" in result.started and not any(library.name == "nccl" for library in result.libraries)


def _enough_gpus(condition: Condition, machine: Topology, proven: list[Result]) -> bool:
    tested = _tested_gpus(proven)
    return not unmet(
        [condition], replace(machine, gpus=[g for g in machine.gpus if g.index in tested]), every_pair=True
    )


def _direct_access(condition: Condition, machine: Topology, proven: list[Result]) -> bool:
    return bool(direct_pairs(proven))


def _bytes_over_link(condition: Condition, machine: Topology, proven: list[Result]) -> bool:
    """Return whether verified bytes crossed a link that satisfies the condition.

    A user's own transfer may have no recorded path. The test's marker then says which link the bytes crossed.
    """
    return not crossings(verified_paths(proven)).isdisjoint(qualifying_pairs([condition], machine)) or any(
        result.family == USER
        and condition.name in result.uses
        and result.checked_gpus
        and result.bytes_verified > sum(path.bytes_verified for path in result.paths)
        for result in proven
    )


def _bytes_over_rdma(condition: Condition, machine: Topology, proven: list[Result]) -> bool:
    return bool(_over_rdma(condition, proven))


def _over_rdma(condition: Condition, proven: list[Result]) -> list[Result]:
    return [
        result
        for result in proven
        if result.route_details
        and (result.bytes_verified if condition.name in LINK_LAYERS else verified_gpus(result))
        and condition.name in rdma_conditions(result.route_details)
    ]


def _passing_test(condition: Condition, machine: Topology, proven: list[Result]) -> bool:
    """Return whether a test started the library through a fixture, or verified bytes under the condition's marker.

    A marker alone proves nothing.
    """
    on_gpus = [family.name for family in FAMILIES if family.gpu_memory_needs == condition.name]

    def exercises(result: Result) -> bool:
        if result.family in on_gpus:
            return bool(verified_gpus(result))
        if condition.name in (result.family, *result.started):
            return True
        is_shown = verified_gpus(result) if condition.term.needs_gpu else result.bytes_verified
        return condition.name in result.uses and bool(is_shown)

    return any(map(exercises, proven))


# Each function says whether the passed tests exercised a condition that holds on the machine.
_PROOFS: dict[Proof, Callable[[Condition, Topology, list[Result]], bool]] = {
    "enough_gpus": _enough_gpus,
    "direct_access": _direct_access,
    "bytes_over_link": _bytes_over_link,
    "bytes_over_rdma": _bytes_over_rdma,
    "passing_test": _passing_test,
}
