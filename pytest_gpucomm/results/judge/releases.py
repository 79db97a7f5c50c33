"""The warning about installed or loaded releases that have known bugs."""

from collections.abc import Iterator

from pytest_gpucomm.families import USER
from pytest_gpucomm.machine.releases import DRIVER, brief_mention, releases_on
from pytest_gpucomm.results.hosts import machines
from pytest_gpucomm.results.record import Problem, Report


def release_problems(report: Report) -> Iterator[Problem]:
    """Yield one warning that covers the buggy releases on all machines. A known bug never fails a run."""
    loaded = sorted({library for result in report.results for library in result.libraries})
    only = None
    # The built-in tests check a whole machine. A project's own tests are concerned only with what they use.
    if report.results and all(result.family == USER for result in report.results):
        only = {DRIVER, *(each.name for each in loaded)}
        only.update(name for result in report.results for name in (*result.uses, *result.suspects))
    if line := brief_mention(each for machine in machines(report) for each in releases_on(machine, loaded, only)):
        yield Problem("known_bad_release", "warning", "upgrade", {"text": line})
