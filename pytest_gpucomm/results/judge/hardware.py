"""Problems in the hardware: errors that the GPUs reported, and NVLinks that are down or unusable."""

from collections.abc import Iterator

from pytest_gpucomm.evidence import Factor
from pytest_gpucomm.families import USER
from pytest_gpucomm.machine.health import ErrorCount, assess, port_fault
from pytest_gpucomm.machine.nics import rail_ports, slow_ports
from pytest_gpucomm.machine.nvlinks import missing_nvlinks, nvlinks_without_peer_access
from pytest_gpucomm.machine.topology import Port, Topology
from pytest_gpucomm.machine.vocabulary import TERMS
from pytest_gpucomm.results.coverage import named_pair
from pytest_gpucomm.results.hosts import host_label, known_bad_parts, machines
from pytest_gpucomm.results.record import Problem, ProblemSeverity, Report, Result
from pytest_gpucomm.results.routes import rdma_ports

# These kinds of problem are found by detection alone, whatever the tests do.
OF_THE_TOPOLOGY = ("nvlinks_down", "nvlink_without_peer_access", "fabric_not_ready", "rails_down")


def hardware_problems(report: Report) -> Iterator[Problem]:
    """Yield the problems of every machine. A problem on a part that is declared known bad is only a warning."""
    for machine in machines(report):
        excused = known_bad_parts(report, machine)
        own_name = "" if machine is report.machine else machine.hostname
        if errors := [error for error in report.errors if error.host == own_name]:
            in_use = _gpus_in_use(report, machine)
            yield from (_reported_error(report, machine, error, in_use, excused) for error in errors)
        yield from _nvlink_problems(report, machine, excused)
    for description in slow_ports(machines(report)):
        yield Problem("slow_port", "warning", "investigate", {"text": description})


def _severity(excused: list[frozenset[int]], *gpus: int) -> ProblemSeverity:
    return "warning" if any(part.issubset(gpus) for part in excused) else "fail"


def _reported_error(
    report: Report, machine: Topology, error: ErrorCount, in_use: set[int], excused: list[frozenset[int]]
) -> Problem:
    """Return the problem for one error counter or Xid of a GPU or an RDMA port.

    A GPU's serious error fails the run, unless no test used the GPU, the GPU is known to be bad, or the error may
    belong to another MIG instance. A port's serious error fails the run only if the run depends on that port.
    """
    assessment = assess(error, report.duration)
    facts: dict[str, Factor] = {"name": error.name, "count": error.count, "meaning": assessment.meaning}
    hosts, gpus = host_label(report, machine), [] if error.gpu is None else [error.gpu]
    port = next((each for each in machine.ports if each.name == error.port), None)
    if port and _is_port_in_use(report, machine, port) and (fault := port_fault(error, port.rate, report.duration)):
        facts |= {"meaning": fault.meaning, "remedy": fault.remedy}
        return Problem("port_fault", _severity(excused), "drain", facts, hosts, nic=port.name)
    gpu = next((each for each in machine.gpus if each.index == error.gpu), None)
    if not (assessment.fails and gpu):
        return Problem("error_reported", "warning", "investigate", facts, hosts, gpus, nic=error.port)
    facts |= {"remedy": assessment.remedy, "pci_bus_id": gpu.pci_bus_id, "serial": gpu.serial}
    excuses = {
        "known_bad": _severity(excused, gpu.index) == "warning",
        "unused": gpu.index not in in_use,
        "mig": not assess(error, report.duration, mig=bool(gpu.mig)).fails,
    }
    if excuse := next((name for name, holds in excuses.items() if holds), None):
        return Problem("gpu_fault_excused", "warning", "drain", facts | {"excused": excuse}, hosts, gpus)
    return Problem("gpu_fault", "fail", "drain", facts, hosts, gpus)


def _is_port_in_use(report: Report, machine: Topology, port: Port) -> bool:
    """Return whether the run depends on a port: a route used it, or it is a rail port in a cluster check."""
    if report.hosts > 1 and port in rail_ports(machine):
        return True
    return any(port.name in rdma_ports(result.route_details) for result in report.results)


def _gpus_in_use(report: Report, machine: Topology) -> set[int]:
    used: set[int] = set()
    for result in report.results:
        ranks = [rank for rank in result.ranks if rank.host == machine.hostname]
        is_here = ranks if result.ranks else machine.hostname == (result.host or report.machine.hostname)
        if (result.outcome == "skipped" and not result.began) or not is_here:
            continue
        if _may_use_any_gpu(result):
            return {gpu.index for gpu in machine.gpus}
        used.update(*[rank.gpus for rank in ranks] or [result.gpus, result.checked_gpus])
    return used


def _may_use_any_gpu(result: Result) -> bool:
    """Return whether a user's test asked for GPUs by a marker, and then chose them in its own code."""
    if result.family != USER or named_pair(result):
        return False
    asked = {name: TERMS[name] for name in result.uses if name in TERMS}
    if not result.gpus:
        return any(term.needs_gpu for term in asked.values())
    return any(name == "gpus" or term.of_link for name, term in asked.items())


def _nvlink_problems(report: Report, machine: Topology, excused: list[frozenset[int]]) -> Iterator[Problem]:
    if "not nvlink" in report.require:  # The operator has turned the NVLinks off on purpose.
        return
    hosts = host_label(report, machine)
    for gpu, active, expected in missing_nvlinks(machine.gpus):
        facts: dict[str, Factor] = {"active": active, "expected": expected}
        yield Problem("nvlinks_down", _severity(excused, gpu), "drain", facts, hosts, [gpu])
    unready = [gpu.index for gpu in machine.gpus if gpu.fabric_ready is False]
    if unready and any(gpu.nvlink_domain for each in machines(report) for gpu in each.gpus):
        for gpu in unready:
            yield Problem("fabric_not_ready", _severity(excused, gpu), "drain", hosts=hosts, gpus=[gpu])
    refused = nvlinks_without_peer_access(machine)
    for severity in dict.fromkeys(_severity(excused, *pair) for pair in refused):
        pairs = [pair for pair in refused if _severity(excused, *pair) == severity]
        shared = sorted(set.intersection(*map(set, pairs)))
        yield Problem("nvlink_without_peer_access", severity, "drain", hosts=hosts, gpus=shared, links=list(pairs))
