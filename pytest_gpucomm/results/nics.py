"""Totals what each NIC carried while the tests between hosts saturated the network."""

from collections import defaultdict
from collections.abc import Iterator

from pytest_gpucomm.evidence import Load
from pytest_gpucomm.machine.network_rates import Nic, NicTiming, nic_timings
from pytest_gpucomm.results.hosts import machines
from pytest_gpucomm.results.links import bit_error_bound
from pytest_gpucomm.results.record import NicTotal, Report, Result


def _nics(result: Result) -> list[Nic]:
    """Return the NIC of each rank. If the library did not report a rank's NIC, the NIC is named after the rank."""
    return [Nic(rank.host, rank.nic or f"the NIC of rank {number}") for number, rank in enumerate(result.ranks)]


def timed_nics(report: Report) -> Iterator[NicTiming]:
    """Yield the NICs' timings. NICs are compared only within a test, since libraries and memory differ in speed."""
    models = {Nic(each.hostname, port.name): port.model for each in machines(report) for port in each.ports}
    for result in report.results:
        if result.exchanges and any(each.load for each in result.exchanges):
            yield from nic_timings(result.exchanges, _nics(result), models)


def nic_totals(report: Report) -> list[NicTotal]:
    """Return one record for each NIC that was kept full."""
    sent: dict[Nic, Load] = defaultdict(Load)
    received: dict[Nic, Load] = defaultdict(Load)
    failed: set[Nic] = set()
    for result in report.results:
        nics = _nics(result) if result.exchanges else []
        for each in result.exchanges:
            if each.load:
                sent[nics[each.src]] += each.load
                received[nics[each.dst]] += each.load
            if each.failure == "damaged":
                failed |= {nics[each.src], nics[each.dst]}
    rates = {each.nic: each.rate for each in sorted(timed_nics(report), key=lambda each: each.rate)}
    totals = []
    for nic in sorted({*sent, *received}):
        both = sent[nic] + received[nic]
        least = min(sent[nic].bytes_checked, received[nic].bytes_checked)  # Each direction has its own lanes.
        totals.append(
            NicTotal(
                host=nic.host,
                nic=nic.name,
                bytes_sent=sent[nic].bytes_checked,
                bytes_received=received[nic].bytes_checked,
                rate=rates.get(nic),
                errors=both.errors,
                bit_error_bound=bit_error_bound(least) if least and not both.errors and nic not in failed else None,
            )
        )
    return totals
