"""A report as one HTML file, with no script and nothing to fetch."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from pytest_gpucomm.evidence import Damage, Kind
from pytest_gpucomm.machine.rates import Ends
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.race_record import describe_search
from pytest_gpucomm.results.causes.advice import p2p_advice
from pytest_gpucomm.results.causes.observations import COPIED_BY
from pytest_gpucomm.results.coverage import Cell, having, matrices
from pytest_gpucomm.results.failures import fold_key, headline
from pytest_gpucomm.results.hosts import by_host
from pytest_gpucomm.results.judge import judge
from pytest_gpucomm.results.lines import grouped, shown
from pytest_gpucomm.results.links import link_name
from pytest_gpucomm.results.record import Report, Result
from pytest_gpucomm.results.render.comparison import Comparison
from pytest_gpucomm.results.render.environment import html_environment
from pytest_gpucomm.results.render.hosts import host_maps
from pytest_gpucomm.results.render.links import error_rate, link_label, nic_error_rate
from pytest_gpucomm.results.render.matrix import pairs_label
from pytest_gpucomm.results.render.summary import fact_lines
from pytest_gpucomm.results.render.triage import triage_lines
from pytest_gpucomm.results.render.verdict import verdict_text

SHADES = 5
MAX_CELLS = 200_000  # in all heat maps together
MAX_HEAT_MAPS = 60
MAX_LABELLED = 17  # A table with more columns has no room for text in its cells.
GUARD = 3.0  # the width of each guard zone in a damage picture, in percent
THINNEST = 0.6  # the minimum width of a mark in percent, so that one wrong bit in a gigabyte is visible
FULL_DETAIL = 20  # how many failures in each group are shown with their output and every failed check


class HeatMap(NamedTuple):
    title: str
    copied_by: str | None
    sources: list[int | None]
    destinations: list[int | None]
    cells: dict[Ends, Cell]
    fastest: float
    failed: bool
    slow: frozenset[Ends]

    def shade(self, ends: Ends) -> str:
        """Return a cell's CSS class. The scale starts at zero, so that links with nearly equal rates look equal."""
        cell = self.cells[ends]
        if cell.state == "passed" and ends in self.slow:
            return "slow"
        if cell.state != "passed" or not cell.bandwidth:
            return cell.state
        return f"s{round((SHADES - 1) * cell.bandwidth / self.fastest)}"

    def pairs(self, shade: str) -> str:
        """Name the pairs of one shade, since a dense map's cells are too small to trace to their labels."""
        found = [ends for ends in self.cells if self.shade(ends) == shade]
        return pairs_label(found) if found else ""


class Mark(NamedTuple):
    """A finding's place in the picture of its buffer, in percent."""

    kind: Kind
    left: float
    width: float


def render(report: Report, comparison: Comparison | None = None) -> str:
    judgement = judge(report)
    environment = html_environment()
    environment.globals.update(headline=headline, checks=checks, marks=marks, shown=shown, full_detail=FULL_DETAIL)
    environment.globals.update(error_rate=error_rate, nic_error_rate=nic_error_rate)
    environment.globals.update(link_name=link_name, link_label=link_label)
    environment.globals.update(link_counts=link_counts, max_labelled=MAX_LABELLED)
    environment.globals.update(triage_lines=triage_lines, describe_search=describe_search)
    environment.tests["known_of"] = lambda fact, gpus: any(getattr(gpu, fact) is not None for gpu in gpus)
    slow_links = frozenset((part.host, *ends) for part in report.slow for ends in part.links)
    heat_maps = sorted(_heat_maps_by_host(report), key=lambda heat_map: (not heat_map.failed, not heat_map.slow))
    cells = accumulate(len(each.sources) * len(each.destinations) for each in heat_maps[:MAX_HEAT_MAPS])
    fitting = sum(total <= MAX_CELLS for total in cells)
    return environment.get_template("page.html").render(
        report=report,
        verdict=judgement.verdict,
        verdict_text=verdict_text(report, judgement),
        advice=p2p_advice(report),
        facts=list(fact_lines(report, judgement)),
        comparison=comparison,
        slow=slow_links,
        links=sorted(
            [*report.links, *report.library_links],
            key=lambda link: (not link.errors, (link.host, link.src, link.dst) not in slow_links),
        ),
        host_maps=list(host_maps(report)),
        heat_maps=heat_maps[:fitting],
        heat_maps_left_out=len(heat_maps) - fitting,
        failures=list(grouped(having(report, "failed"), fold_key).values()),
        outcomes=grouped(report.results, lambda result: result.outcome),
        families=grouped(report.results, lambda result: result.column),
    )


def _heat_maps_by_host(report: Report) -> Iterator[HeatMap]:
    """Yield separate maps for each host with a failure or a slow link, and common maps for all other hosts."""
    slow = grouped(report.slow, lambda part: part.host)
    faulty = {result.host for result in report.results if result.outcome in ("failed", "xfailed") or result.damage}
    apart = {host: own for host, own in by_host(report).items() if host and (host in faulty or host in slow)}
    for host, own in apart.items():
        yield from _heat_maps(replace(own, slow=slow.get(host, [])), f" on {host}")
    results = [result for result in report.results if result.host not in apart]
    rest = replace(report, results=results, slow=[part for part in report.slow if part.host not in apart])
    yield from _heat_maps(rest, " on the other hosts" if apart else " on all hosts" if report.other_machines else "")


def _heat_maps(report: Report, where: str) -> Iterator[HeatMap]:
    slow = frozenset(ends for part in report.slow for ends in part.links)
    gpus = {gpu.index for gpu in report.machine.gpus}

    def axis(ends: set[int | None]) -> list[int | None]:
        return [*(sorted(gpus | {end for end in ends if end is not None}) if ends != {None} else ()), *(ends & {None})]

    for (family, via), cells in matrices(report).items():
        fastest = max(cell.bandwidth for cell in cells.values())
        sources, destinations = axis({src for src, _ in cells}), axis({dst for _, dst in cells})
        failed = any(cell.state == "failed" for cell in cells.values())
        yield HeatMap(f"{family} {via}{where}", COPIED_BY.get(via), sources, destinations, cells, fastest, failed, slow)


def link_counts(machine: Topology) -> list[tuple[str, int]]:
    """Return each label of a link with its number of ordered pairs, the most common first."""
    return Counter(machine.link(*pair) for pair in machine.pairs()).most_common()


def checks(result: Result) -> list[Damage]:
    """Return a test's failed checks, the largest first."""
    return sorted(result.damage, key=lambda damage: -damage.size)


def marks(damage: Damage) -> Iterator[Mark]:
    scale = (100 - 2 * GUARD) / max(damage.size, 1)
    for finding in damage.findings:
        if finding.start < 0 or finding.start >= damage.size:
            yield Mark(finding.kind, 0 if finding.start < 0 else 100 - GUARD, GUARD)
        else:
            width = max((min(finding.stop, damage.size) - finding.start) * scale, THINNEST)
            left = min(GUARD + finding.start * scale, 100 - GUARD - width)
            yield Mark(finding.kind, round(left, 2), round(width, 2))
