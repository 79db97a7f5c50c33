"""Problems in the search for races. A race already fails its test, so this reports only searches that did not run."""

from collections.abc import Iterator

from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.lines import grouped
from pytest_gpucomm.results.record import Problem, Report


def search_problems(report: Report) -> Iterator[Problem]:
    searches = [(result.races, result.id) for result in report.results if result.races]
    left_out = grouped(
        (each for each in searches if each[0].status != "searched"), lambda e: (e[0].status, e[0].reason)
    )
    for (status, reason), group in left_out.items():
        tests = [test for _, test in group]
        if status == "unavailable":
            # If only a marker asked for the search, a machine that cannot search may still exit with status 0.
            kind = "search_unavailable" if report.search_races else "marked_search_unavailable"
            yield Problem(kind, "unverified", "investigate", {"text": reason}, tests=tests)
        else:
            yield Problem("not_searched", "warning", "investigate", {"text": reason}, tests=tests)
    is_explained = having(report, "failed") or any(status == "unavailable" for status, _ in left_out)
    searched_anything = any(search.status == "searched" and search.operations for search, _ in searches)
    if report.search_races and not searched_anything and not is_explained:
        yield Problem("nothing_searched", "unverified", "investigate", {"text": report.machine.problem})
