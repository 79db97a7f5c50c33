"""The summary's lines on the search for races."""

from collections import Counter
from collections.abc import Iterator

from pytest_gpucomm.race_record import CANNOT_SEE, describe_coverage
from pytest_gpucomm.results.lines import Line, capped, first_line
from pytest_gpucomm.results.record import Report
from pytest_gpucomm.units import counted

_MAX_GAPS = 3


def race_lines(report: Report) -> Iterator[Line]:
    """Say how much the searches covered, and what they could not see."""
    searches = [result.races for result in report.results if result.races and result.races.status == "searched"]
    if with_work := [search for search in searches if search.operations]:
        found = sum(len(search.found) for search in with_work)
        tests, reruns = counted(len(with_work), "test"), counted(sum(search.reruns for search in with_work), "rerun")
        outcome = f"Searched {tests} and found {counted(found, 'race') if found else 'no race'}."
        yield f"{outcome} The search covered {describe_coverage(with_work)}, in {reruns}.", "bad" if found else "plain"
        yield f"  {CANNOT_SEE}", "plain"
    if idle := len(searches) - len(with_work):
        yield f"{counted(idle, 'test')} issued no GPU work to search for races.", "plain"
    gaps = Counter(first_line(gap) for search in searches for gap in search.gaps).most_common()
    yield from capped([(f"  In {counted(tests, 'test')}: {gap}", "warn") for gap, tests in gaps], _MAX_GAPS, "gaps")
