"""The terminal's tables of what the links and NICs carried under load. In a long table, clean ones share rows."""

from collections.abc import Collection
from decimal import ROUND_UP, Context

from pytest_gpucomm.results.lines import Line, Style, capped, grouped
from pytest_gpucomm.results.links import CONFIDENCE, link_name
from pytest_gpucomm.results.record import LinkTotal, NicTotal, Report
from pytest_gpucomm.results.render.matrix import aligned
from pytest_gpucomm.units import counted, rate, rounded_size

MAX_LINK_ROWS = 8


def link_lines(report: Report) -> list[Line]:
    own = [link for link in report.links if link.bytes_checked]
    groups = _groups(own, MAX_LINK_ROWS) + _groups([link for link in report.library_links if link.bytes_checked], 0)
    if not groups:
        return []
    groups.sort(key=lambda group: group[0].bit_error_bound is not None)
    heading = "SIMULATED load" if report.simulated else "under load"
    table = [[heading, "link", "checked", "rate", "errors", f"bit error rate ({CONFIDENCE:.0%})"], *map(_row, groups)]
    styles: list[Style] = ["plain", *("bad" if group[0].errors else "plain" for group in groups)]
    return capped(list(zip(aligned(table), styles, strict=True)), 2 * MAX_LINK_ROWS, "rows; the report has every link")


def _groups(links: list[LinkTotal], most_rows: int) -> list[list[LinkTotal]]:
    """Give each link a row. If that makes more than `most_rows`, clean links of one kind share a row."""
    shared = [link for link in links if link.bit_error_bound is not None and len(links) > most_rows]
    alone = [[link] for link in links if link.bit_error_bound is None or len(links) <= most_rows]
    return [*alone, *grouped(shared, lambda link: (link_label(link), link.src is None)).values()]


def link_label(link: LinkTotal) -> str:
    return f"{link.link} by {link.library}" if link.library else link.link


def _row(group: list[LinkTotal]) -> list[str]:
    """Return the row for a group of links. Its size and error rate are those of the link with the fewest bytes."""
    least = min(group, key=lambda link: link.bytes_checked)
    rates = [link.rate or 0 for link in group]
    name, size, speed = link_name(least.src, least.dst, least.host), rounded_size(least.bytes_checked), rate(max(rates))
    if len(group) > 1:
        name = f"each of {len(group):,}" + " from the host" * (least.src is None) + " to the host" * (least.dst is None)
        size, speed = f"{size} or more", f"{rate(min(rates)).removesuffix(' GB/s')} to {speed}"
    return [name, link_label(least), size, speed, f"{least.errors:,}", error_rate(least)]


def error_rate(link: LinkTotal) -> str:
    """Describe a clean link's bound on its bit error rate, rounded up, or how often a damaged link had an error."""
    if link.errors > 0:
        spacing = rounded_size(link.bytes_checked // link.errors)
        return f"one error in {spacing}, {counted(link.wrong_bytes, 'wrong byte')} in all"
    if link.bit_error_bound is None:
        return "no bound: another test found damage" if link.bytes_checked else ""
    return _below(link.bit_error_bound)


def _below(bound: float) -> str:
    return f"below {Context(prec=2, rounding=ROUND_UP).create_decimal(bound):.1e}"


def nic_error_rate(nic: NicTotal) -> str:
    return "no bound: damage was found" if nic.bit_error_bound is None else _below(nic.bit_error_bound)


def network_lines(report: Report, slow: Collection[tuple[str, str]]) -> list[Line]:
    """Return the table of the NICs, and the bus bandwidths. `slow` has the host and the name of each slow NIC."""
    odd = [nic for nic in report.nics if nic.bit_error_bound is None or (nic.host, nic.nic) in slow]
    sound = [nic for nic in report.nics if nic.bit_error_bound is not None and (nic.host, nic.nic) not in slow]
    groups = [[nic] for nic in sound] if len(report.nics) <= MAX_LINK_ROWS else [sound] * bool(sound)
    groups += [[nic] for nic in sorted(odd, key=lambda nic: (-nic.errors, nic.rate or 0))]
    table = [["NIC under load", "checked each way", "rate each way", "errors", f"bit error rate ({CONFIDENCE:.0%})"]]
    table += map(_nic_row, groups)
    styles: list[Style] = ["plain", *("warn" if group[0] in odd else "plain" for group in groups)]
    rows = capped(list(zip(aligned(table), styles, strict=True)), MAX_LINK_ROWS + 1, "rows; the report has every NIC")
    rates: list[Line] = [
        (f"Bus bandwidth on {counted(len(each.ranks), 'rank')}: {rate(each.bus_bandwidth)} in {each.id}", "plain")
        for each in report.results
        if each.bus_bandwidth
    ]
    return (rows if groups else []) + capped(rates, MAX_LINK_ROWS, "bus bandwidths")


def _nic_row(group: list[NicTotal]) -> list[str]:
    """Return the row for a group of NICs. Its size and error rate are those of the NIC with the fewest bytes."""
    least = min(group, key=lambda nic: min(nic.bytes_sent, nic.bytes_received))
    rates = [nic.rate or 0 for nic in group]
    name, size = f"{least.host} {least.nic}", rounded_size(min(least.bytes_sent, least.bytes_received))
    speed = rate(max(rates))
    if len(group) > 1:
        name, size, speed = f"each of {len(group):,}", f"{size} or more", f"{rate(min(rates))} to {speed}"
    return [name, size, speed, f"{least.errors:,}", nic_error_rate(least)]
