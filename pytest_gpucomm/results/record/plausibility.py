"""Finds reports that contradict themselves. Individual numbers are already bounded by the types in `evidence.py`."""

from collections.abc import Iterator

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import MAX_GPUS
from pytest_gpucomm.machine.conditions import required_conditions
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.results.record import Report

MAX_COUNT = 1 << 63
MAX_LABEL = 16  # characters in the label of a link


def flaws(report: Report) -> Iterator[str]:
    """Yield a phrase for each flaw, such as "is damaged: ...". The caller puts the file's name before it."""
    for machine in (report.machine, *report.other_machines):
        yield from _machine_flaws(machine)
    if report.machine.simulated and not report.simulated:
        yield "is damaged: it describes a simulated machine but is not marked as simulated"
    if report.verdict == "pass" and not any(result.outcome == "passed" for result in report.results):
        yield "is damaged: its verdict is pass, but no test passed"
    if any(len(link.link) > MAX_LABEL for link in [*report.links, *report.library_links]):
        yield "is damaged: a link has an impossible label"
    if not all(0 <= error.count < MAX_COUNT for error in report.errors):
        yield "is damaged: an error has an impossible count"
    try:
        required_conditions(report.require)
    except BadInput as error:
        yield f"has a requirement that this release does not know: {error}"
    for result in report.results:
        if result.outcome == "failed" and report.verdict != "fail":
            yield f"is damaged: its verdict is {report.verdict}, but {result.id} failed"
        if result.exchanges and max(max(each.src, each.dst) for each in result.exchanges) >= len(result.ranks):
            yield f"is damaged: {result.id} has an exchange with a rank that it does not list"


def _machine_flaws(machine: Topology) -> Iterator[str]:
    if len(machine.gpus) > MAX_GPUS:
        yield f"lists {len(machine.gpus):,} GPUs on one host, past the limit of {MAX_GPUS}"
    if len({gpu.index for gpu in machine.gpus}) < len(machine.gpus):
        yield "is damaged: two GPUs have one index"
    if not all(0 <= size < MAX_COUNT for gpu in machine.gpus for size in (gpu.memory, gpu.bar1) if size):
        yield "is damaged: a GPU has an impossible memory size"
    if any(len(label) > MAX_LABEL for label in machine.links.values()):
        yield "is damaged: a link has an impossible label"
