"""What a report says about its node, in a form that can be compared with other nodes."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from pytest_gpucomm.machine.rates import Ends, had_busy_gpu, link_kind, rates_alone
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.results.coverage import all_paths, count_tests, having
from pytest_gpucomm.results.lines import grouped, shown
from pytest_gpucomm.results.record import Report
from pytest_gpucomm.results.routes import staging

VBIOS = "GPU vbios"

_GPU_FACTS = ("name", "mig", "nvswitch", "nvlinks_active", "pcie_width")


class SlowestLink(NamedTuple):
    rate: float
    ends: Ends


def versions(machine: Topology) -> dict[str, str]:
    return (
        {name: shown(name, getattr(machine, name)) for name in ("driver", "cuda", "kernel")}
        | {VBIOS: gpu_fact(machine, "vbios")}
        | {f"{name} version": version for name, version in machine.libraries.items()}
    )


def gpu_fact(machine: Topology, name: str) -> str:
    """Return the distinct values of a fact among a machine's GPUs."""
    return ", ".join(sorted({shown(name, getattr(gpu, name)) for gpu in machine.gpus})) or "none"


def other_facts(report: Report) -> dict[str, str]:
    """Return a node's hardware and the level of its run. The GPUs' order affects no fact."""
    machine, pairs = report.machine, report.machine.pairs()
    return {
        **{name: shown(name, getattr(machine, name)) for name in ("iommu", "acs")},
        **{f"GPU {name}": gpu_fact(machine, name) for name in _GPU_FACTS},
        "GPUs": str(len(machine.gpus)),
        "links": _tally(machine.link(a, b) for a, b in pairs if a < b),
        "pairs with peer access": str(sum(bool(machine.can_access(a, b)) for a, b in pairs)),
        "active ports": _tally(port.link_layer for port in machine.ports if port.active),
        "level": report.level,
    }


def _tally(values: Iterable[str]) -> str:
    return ", ".join(f"{count:,} x {value}" for value, count in sorted(Counter(values).items())) or "none"


def run_facts(report: Report) -> dict[str, str]:
    """Return what the run verified, the routes of its passed tests, and whether each was staged through host memory."""
    passed = having(report, "passed")
    routes = grouped(sorted({route for result in passed for route in result.routes.items()}), lambda route: route[0])
    staged = staging([detail for result in passed for detail in result.route_details])
    return {
        "families verified": ", ".join(sorted({result.column for result in passed})) or "none",
        "tests run": f"{count_tests(report.results) - count_tests(having(report, 'skipped')):,}",
        **{f"route of {what}": " and ".join(route for _, route in group) for what, group in routes.items()},
        **{f"staging of {what}": shown("staged", value) for what, value in staged.items()},
    }


def slowest_links(report: Report) -> dict[str, SlowestLink]:
    """Return the slowest link of each kind. Only rates that were timed alone on idle GPUs count."""
    fastest_first = sorted(rates_alone(all_paths(report)).items(), key=lambda each: -each[1])
    return {
        _kind(report.machine, ends): SlowestLink(rate, ends)
        for ends, rate in fastest_first
        if not had_busy_gpu(report.machine, ends)
    }


def _kind(machine: Topology, ends: Ends) -> str:
    src, dst = ends
    return "from the host" if src is None else "to the host" if dst is None else link_kind(machine, ends)
