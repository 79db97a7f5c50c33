"""The last steps of a run: filling in the derived fields of its report, and saving the report as JSON or as a page."""

from pathlib import Path

from pytest_gpucomm.results.causes import find_causes
from pytest_gpucomm.results.compare import compare
from pytest_gpucomm.results.judge import Judgement, judge
from pytest_gpucomm.results.links import link_totals
from pytest_gpucomm.results.nics import nic_totals
from pytest_gpucomm.results.record import Problem, Report, SlowPart
from pytest_gpucomm.results.record.store import as_json, write_atomically
from pytest_gpucomm.results.render.problems import sentence


def conclude(report: Report) -> Judgement:
    """Judge a new report, and write the verdict and the other derived fields into it."""
    report.verdict = "pass"  # An earlier conclusion must not bind the judge, as a saved verdict does.
    judgement = judge(report)
    report.verdict, report.problems = judgement.verdict, judgement.problems
    report.reasons = list(map(sentence, judgement.reasons))
    totals = link_totals(report)
    report.links = [total for total in totals if not total.library]
    report.library_links = [total for total in totals if total.library]
    report.nics = nic_totals(report)
    report.slow = list(map(_slow_part, judgement.of_kind("slow_gpu", "slow_link")))
    report.causes = find_causes(report)
    report.pattern = dict(report.causes[0].factors) if report.causes else {}
    return judgement


def _slow_part(problem: Problem) -> SlowPart:
    rate, reference = (float(problem.facts[name] or 0) for name in ("rate", "reference"))
    return SlowPart(next(iter(problem.gpus), None), problem.links, rate, reference, sentence(problem), *problem.hosts)


def save(report: Report, path: Path, baseline: Report | None = None, tolerance: float | None = None) -> None:
    """Write JSON or a page, by the suffix of `path`. A page also shows what changed since `baseline`."""
    if path.suffix.lower() != ".html":
        write_atomically(path, as_json(report))
        return
    from pytest_gpucomm.results.render.page import render  # Jinja2 is slow to import.

    comparison = compare(baseline, report, tolerance=tolerance) if baseline else None
    write_atomically(path, render(report, comparison).encode(errors="replace"))
