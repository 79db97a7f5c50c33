"""Finds links that are too slow, from the rates that were measured while all other links were idle.

Each link is compared with the similar links of its host. If every link from a GPU to its peers is slow, or every link
from its peers to that GPU, the GPU is named in place of the links. A slow link gives a warning. It fails the run only
if it is a very slow NVLink, and was timed twice between idle GPUs. Each link between GPUs is also compared with any
rate that `--gpucomm-require` names, and fails the run if it falls short.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_gpucomm.evidence import Factor, Path
from pytest_gpucomm.machine.conditions import required_conditions
from pytest_gpucomm.machine.facts import Fact
from pytest_gpucomm.machine.rates import (
    Ends,
    Timing,
    beside_similar_links,
    had_busy_gpu,
    link_kind,
    rates_alone,
    uses_nvlink,
)
from pytest_gpucomm.results.coverage import crossings, having, verified_paths
from pytest_gpucomm.results.hosts import by_host, expected_to_work
from pytest_gpucomm.results.record import Problem, Report


def rate_problems(report: Report) -> Iterator[Problem]:
    """Yield the problems of each host's links."""
    expected = {machine.hostname for machine in expected_to_work(report)}
    for host, own in by_host(report).items():
        timed = [path for result in own.results for path in result.paths if path.bandwidth_alone]
        required = _required_rates(own, timed) if host in ("", *expected) else ()
        yield from (replace(each, hosts=[host] if host else []) for each in (*_slow_parts(own, timed), *required))


def _slow_parts(report: Report, timed: list[Path]) -> Iterator[Problem]:
    """Name each GPU whose links to its peers are all slow in one direction, and then each other slow link."""
    timings = beside_similar_links(report.machine, timed)
    unexplained = dict.fromkeys(each for each in timings if each.is_slow)
    if not unexplained:
        return
    confirmed = _confirmed_nvlinks(report, timed)

    def problem(kind: str, slow: list[Timing], gpus: list[int], **facts: Factor) -> Problem:
        best = max(slow, key=lambda each: each.share)
        facts |= {"rate": best.rate, "reference": best.reference}
        links = [each.ends for each in slow]
        if any(each.is_very_slow and each.ends in confirmed for each in slow):
            return Problem(kind, "fail", "drain", facts, gpus=gpus, links=links)
        return Problem(kind, "warning", "investigate", facts, gpus=gpus, links=links)

    for side, direction in enumerate(("out", "in")):
        for gpu in sorted({end for each in timings if (end := each.ends[side]) is not None}):
            own = [each for each in timings if each.ends[side] == gpu and None not in each.ends]
            if len(own) > 1 and all(each.is_slow for each in own):
                yield problem("slow_gpu", own, [gpu], direction=direction)
                for each in own:
                    unexplained.pop(each, None)
    for each in unexplained:
        yield problem("slow_link", [each], [], link=link_kind(report.machine, each.ends))


def _confirmed_nvlinks(report: Report, timed: list[Path]) -> set[Ends]:
    """Return the NVLinks that were timed twice between idle GPUs. Only these links can fail a run by being slow.

    A slow PCIe link gives only a warning, because slots differ in speed.
    """
    return {
        (path.src, path.dst)
        for path in timed
        if path.timed_twice
        and uses_nvlink(report.machine, path)
        and not had_busy_gpu(report.machine, (path.src, path.dst))
    }


def _required_rates(report: Report, timed: list[Path]) -> Iterator[Problem]:
    """Judge the rates between GPUs. A copy within one GPU counts only where the machine has no second GPU."""
    is_lone = len(report.machine.gpus) == 1
    rates = {
        (src, dst): rate
        for (src, dst), rate in rates_alone(timed).items()
        if None not in (src, dst) and (is_lone or src != dst)
    }
    for condition in required_conditions(report.require):
        if not condition.term.measured:
            continue
        facts: dict[str, Factor] = {"condition": str(condition)}
        missed = [ends for ends, rate in rates.items() if not condition.holds_for(Fact((round(rate),), ""))]
        untimed = crossings(verified_paths(having(report, "passed"))) - rates.keys()
        if missed:
            missed.sort(key=rates.__getitem__)
            yield Problem("rate_below_required", "fail", "drain", facts | {"rate": rates[missed[0]]}, links=missed)
        elif (untimed or not rates) and not having(report, "failed"):
            yield Problem("rate_not_timed", "unverified", "rerun", facts, links=list(sorted(untimed) if rates else ()))
