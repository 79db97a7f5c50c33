"""The one line that gives a run's verdict, the reasons for the verdict, and how much the run covered."""

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_gpucomm.machine.rates import Ends
from pytest_gpucomm.results.coverage import (
    count_tests,
    crossings,
    direct_pairs,
    having,
    matrices,
    verified_gpus,
    verified_paths,
)
from pytest_gpucomm.results.hosts import Participation, by_host, machines, participation
from pytest_gpucomm.results.judge import Judgement
from pytest_gpucomm.results.judge.proof import damaged_without_failing
from pytest_gpucomm.results.lines import Style, first_line, some
from pytest_gpucomm.results.links import link_name
from pytest_gpucomm.results.record import Problem, Report, Result
from pytest_gpucomm.results.render.problems import family_title, sentence
from pytest_gpucomm.units import counted, rounded_size

MAX_REASONS = 3
SLOW_PARTS = ("slow_gpu", "slow_link", "slow_nic", "slow_rail")
VERDICT_STYLES: dict[str, Style] = {"pass": "good", "fail": "bad", "unverified": "warn"}


def verdict_text(report: Report, judgement: Judgement) -> str:
    """Return what follows `PASS:`, `FAIL:` or `UNVERIFIED:`."""
    reasons = judgement.reasons
    parts = [first_line(sentence(problem)).rstrip(".") for problem in reasons[:MAX_REASONS]]
    if len(reasons) > MAX_REASONS:
        parts.append(counted(len(reasons) - MAX_REASONS, "more reason"))
    if not reasons:
        checked = sum(result.bytes_verified for result in judgement.proof)
        verified = f"{rounded_size(checked)} verified" if checked else "verified by their own assertions"
        parts.append(f"{counted(count_tests(having(report, 'passed')), 'test')} passed, {verified}")
    parts += map(sentence, judgement.of_kind("expected_damage"))
    if counts := participation(report, judgement.proof + having(report, "failed")):
        parts.append(_hosts_reached(counts))
    parts += _pairs_reached(report, judgement.proof)
    return "; ".join([*parts, *_qualifications(report, judgement)])


def _qualifications(report: Report, judgement: Judgement) -> Iterator[str]:
    if untested := judgement.of_kind("family_not_tested"):
        yield f"not tested: {', '.join(family_title(problem.facts.get('family')) for problem in untested)}"
    if slow := [problem for problem in judgement.of_kind(*SLOW_PARTS) if problem.severity == "warning"]:
        yield f"slow: {some(dict.fromkeys(map(_slow_name, slow)))}"
    if report.known_bad:
        yield f"known bad: {some(entry.partition(': ')[0] for entry in report.known_bad)}"
    has_struck = judgement.verdict == "fail" or any(result.injected for result in report.results)
    uncaught = [problem.facts.get("fault") for problem in judgement.of_kind("fault_uncaught")]
    if report.inject and has_struck and uncaught != [report.inject]:  # Otherwise a reason already names it.
        faults = report.inject.split(";")
        yield f"a fault was injected ({report.inject if len(faults) < 3 else some(faults, 1)})"
    if report.simulated:
        yield "SIMULATED, no GPU was tested"


def _hosts_reached(counts: Participation) -> str:
    gpus = f" and {counts.verified_gpus:,} of {counted(counts.gpus, 'GPU')}" if counts.gpus else ""
    return f"{counts.verified_hosts:,} of {counted(counts.hosts, 'host')}{gpus} carried verified bytes"


def _pairs_reached(report: Report, proven: list[Result]) -> list[str]:
    """Say whether GPU memory was tested, and between how many pairs of GPUs."""
    ran = proven + having(report, "failed") + damaged_without_failing(report)
    on_gpus = [result for result in ran if verified_gpus(result) or result.loopback]
    if not on_gpus and any(result.bytes_verified for result in proven):
        return ["host memory only"]
    if any(result.races for result in ran) and not any(result.transfers or result.damage for result in ran):
        return []  # The run was about races, and made no claim about a link.
    crossed = crossings(verified_paths(ran)) or any(len(set(result.gpus)) > 1 for result in ran)
    crossed = crossed or any(result.exchanges for result in on_gpus)
    if on_gpus and not crossed and (len(report.machine.gpus) == 1 or any(result.loopback for result in ran)):
        return ["loopback only: no transfer between two GPUs was tested"]
    return [_pair_counts(report, proven)] if ran and any(each.pairs() for each in machines(report)) else []


def _pair_counts(report: Report, proven: list[Result]) -> str:
    """Count the good and the bad pairs of all hosts."""
    proven_parts = by_host(replace(report, results=proven))
    total, good, failed = 0, 0, []
    copied = sum(len(crossings(verified_paths(own.results))) for own in proven_parts.values())
    for host, own in by_host(report).items():
        pairs, bad = own.machine.pairs(), _failed_pairs(own)
        total += len(pairs)
        # A test of many links can fail on one link and still verify the others.
        good += len(direct_pairs(proven_parts[host].results + having(own, "failed")) - bad)
        failed += [link_name(*pair, host) for pair in pairs if pair in bad]
    text = f"direct peer access verified on {good:,} of {counted(total, 'pair')}"
    if not failed:
        if good or not copied:
            return text
        # The driver may stage a copy through the host, so a copy says nothing about direct access.
        return f"copies verified on {copied:,} of {counted(total, 'pair')}; {text} (only kernels prove it)"
    names = f" ({some(failed)})" if len(failed) <= 2 < total else ""
    untested = total - good - len(failed)
    return f"{text}, transfers failed on {len(failed):,}{names}" + (f", {untested:,} not tested" if untested else "")


def _failed_pairs(report: Report) -> set[Ends]:
    if not any(result.outcome == "failed" or result.damage for result in report.results):
        return set()
    shown = {ends for cells in matrices(report).values() for ends, cell in cells.items() if cell.state == "failed"}
    caught = (path for result in damaged_without_failing(report) for path in result.paths)
    return shown | {(path.src, path.dst) for path in caught if path.is_damaged}


def _slow_name(problem: Problem) -> str:
    part = problem.nic or (f"GPU {problem.gpus[0]}" if problem.gpus else some(link_name(*e) for e in problem.links))
    return " ".join([*problem.hosts, part])
