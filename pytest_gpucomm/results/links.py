"""Totals what each link carried while it was saturated, and derives an upper bound on its bit error rate."""

from collections import defaultdict
from math import log

from pytest_gpucomm.evidence import Load
from pytest_gpucomm.machine.rates import Ends, link_kind, rates_alone
from pytest_gpucomm.results.coverage import all_paths
from pytest_gpucomm.results.hosts import by_host
from pytest_gpucomm.results.record import LinkTotal, Report

CONFIDENCE = 0.95
_OWN_VIAS = ("memcpy_async", "push", "pull")  # of `gpu_traffic`. A load by any other mechanism is a library's.


def link_totals(report: Report) -> list[LinkTotal]:
    """Return one record for each direction of each link that was saturated or timed alone.

    Each library gets records of its own, since it has its own rate and may send its bytes by another route.
    """
    return [total for host, own in by_host(report).items() for total in _totals_of_host(host, own)]


def _totals_of_host(host: str, report: Report) -> list[LinkTotal]:
    loads: dict[tuple[str, Ends], Load] = defaultdict(Load)
    for result in report.results:
        for path in result.paths:
            if path.load:
                loads["" if path.via in _OWN_VIAS else result.column, (path.src, path.dst)] += path.load
    paths = all_paths(report)
    damaged, alone = {(path.src, path.dst) for path in paths if path.is_damaged}, rates_alone(paths)
    totals = []
    for library, ends in sorted({*loads, *(("", ends) for ends in alone)}, key=_position):
        load = loads[library, ends]
        is_clean = load.bytes_checked and not load.errors and ends not in damaged
        totals.append(
            LinkTotal(
                host=host,
                src=ends[0],
                dst=ends[1],
                link=link_kind(report.machine, ends),
                library=library,
                bytes_checked=load.bytes_checked,
                rate=load.bytes_checked / load.seconds if load.seconds else None,
                errors=load.errors,
                wrong_bytes=load.wrong_bytes,
                bit_error_bound=bit_error_bound(load.bytes_checked) if is_clean else None,
                bandwidth_alone=None if library else alone.get(ends),
            )
        )
    return totals


def _position(key: tuple[str, Ends]) -> tuple[object, ...]:
    """Order the records by library, and put a library's links between GPUs before its links to the host."""
    library, ends = key
    return library, None in ends, [-1 if end is None else end for end in ends]


def bit_error_bound(clean_bytes: int) -> float:
    """Return the upper bound, at 95% confidence, on the bit error rate of a link that delivered these bytes intact.

    At that rate, only 5% of runs would see no error. Errors are modelled as a Poisson process over the delivered bits,
    so a burst counts as one error.
    """
    return -log(1 - CONFIDENCE) / (8 * clean_bytes)


def link_name(src: int | None, dst: int | None, host: str = "") -> str:
    return f"{host} " * bool(host) + " -> ".join("host" if end is None else f"GPU {end}" for end in (src, dst))
