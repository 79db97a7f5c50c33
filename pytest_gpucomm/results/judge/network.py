"""Problems of a cluster: hosts that lack GPUs or rails, and NICs that are slow under load.

A rail is the part of the network that joins the corresponding NIC of every host. A rail port is an RDMA port that is
the nearest port to one of its host's GPUs.
"""

from collections import Counter
from collections.abc import Iterable, Iterator

from pytest_gpucomm.evidence import Factor
from pytest_gpucomm.machine.nics import dead_rails, gpus_without_nic, rail_ports
from pytest_gpucomm.results.hosts import expected_to_work
from pytest_gpucomm.results.lines import grouped
from pytest_gpucomm.results.nics import timed_nics
from pytest_gpucomm.results.record import Problem, Report


def cluster_problems(report: Report) -> Iterator[Problem]:
    """Yield the hosts that have an unusual number of GPUs, or fewer active rails than similar hosts.

    This applies only to a run that is meant to check every host of a cluster.
    """
    hosts = expected_to_work(report)
    if report.hosts < 2 or len(hosts) < 2:
        return
    rails = {machine.hostname: rail_ports(machine) for machine in hosts}
    active = {host: sum(port.active for port in ports) for host, ports in rails.items()}
    dead = {machine.hostname: [port.name for port in dead_rails(machine)] for machine in hosts}
    cabled = {port.name for ports in rails.values() for port in ports if port.active}
    usual_gpus = _most_common(len(machine.gpus) for machine in hosts)
    for gpus, alike in grouped(hosts, lambda machine: len(machine.gpus)).items():
        names = [machine.hostname for machine in alike]
        if gpus != usual_gpus:
            yield Problem("odd_gpu_count", "warning", "investigate", {"count": gpus, "usual": usual_gpus}, names)
        usual, most = _most_common(active[host] for host in names), max(active[host] for host in names)
        for host, machine in zip(names, alike, strict=True):
            # Most hosts may have lost a rail, as when a switch dies. The other hosts then show what to expect.
            expected = most if dead[host] or gpus_without_nic(machine) else usual
            if active[host] < expected:
                facts: dict[str, Factor] = {"active": active[host], "usual": expected}
                down = ", ".join(port.name for port in rails[host] if not port.active)
                yield Problem("rails_down", "fail", "drain", facts, [host], nic=down)
            elif down := ", ".join(name for name in dead[host] if name in cabled):
                yield Problem("port_down", "fail", "drain", hosts=[host], nic=down)
    # A rail that is active nowhere may have a dead switch, or may never have been cabled.
    if all(dead.values()) and (nowhere := sorted(set().union(*dead.values()) - cabled)):
        yield Problem("rail_down_everywhere", "warning", "investigate", nic=", ".join(nowhere))


def _most_common(counts: Iterable[int]) -> int:
    """Return the most common count. A tie goes to the larger count, since a fault removes parts and never adds any."""
    tally = Counter(counts)
    return max(tally, key=lambda count: (tally[count], count))


def nic_rate_problems(report: Report) -> Iterator[Problem]:
    """Yield each slow NIC once.

    A NIC that is slow only under load gives a warning, because its switch may be oversubscribed. A NIC that is also
    very slow when timed alone fails the run. If the NIC of one name is slow on every host, the rail gets one warning.
    """
    timed = list(timed_nics(report))
    slow = grouped((each for each in timed if each.is_slow), lambda each: each.nic)
    for name, rail in grouped(dict.fromkeys(each.nic for each in timed), lambda nic: nic.name).items():
        if len(rail) > 1 and all(nic in slow and not any(each.is_broken for each in slow[nic]) for nic in rail):
            best = max((each for nic in rail for each in slow.pop(nic)), key=lambda each: each.rate / each.reference)
            rates = {"rate": best.rate, "reference": best.reference, "count": len(rail)}
            yield Problem("slow_rail", "warning", "investigate", dict(rates), nic=name)
    for nic, timings in slow.items():
        worst = min(timings, key=lambda each: (not each.is_broken, each.rate / each.reference))
        facts: dict[str, Factor] = {"rate": worst.rate, "reference": worst.reference}
        facts["alone"] = max(worst.alone, default=None)
        if worst.is_broken:
            yield Problem("slow_nic", "fail", "drain", facts, [nic.host], nic=nic.name)
        else:
            yield Problem("slow_nic", "warning", "investigate", facts, [nic.host], nic=nic.name)
