"""Problems in how the tests and the session ended: failures, damage, injected faults and a run that was cut short."""

from collections import defaultdict
from collections.abc import Iterator

from pytest_gpucomm.families import USER
from pytest_gpucomm.results.causes.bad_hosts import suspects
from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.judge.proof import damaged_without_failing
from pytest_gpucomm.results.lines import grouped
from pytest_gpucomm.results.record import Action, Problem, Report, Result

# Tests must run for at least this share of the time that --gpucomm-soak asked for. The share is below 1 because
# starting and stopping ranks, and tests that skip, use up part of a short soak.
MIN_SOAK_SHARE = 0.5


def outcome_problems(report: Report) -> Iterator[Problem]:
    """Yield the failed tests, and the damage that checks found in other tests."""
    if failed := having(report, "failed"):
        hosts, rails = suspects(report) if report.other_machines else ([], [])
        action = _action(failed)
        if action == "drain" and report.other_machines and not hosts:  # Draining hosts would not mend a switch.
            action = "investigate"
        yield Problem("tests_failed", "fail", action, hosts=hosts, nic=", ".join(rails), tests=_ids(failed))
    by_excuse = grouped(damaged_without_failing(report), lambda each: each.damage_expected or each.outcome == "xfailed")
    if swallowed := by_excuse.get(False):
        places = {host for result in swallowed for host in (result.host, *(rank.host for rank in result.ranks))}
        hosts = sorted(places - {""}) if report.other_machines else []
        yield Problem("swallowed_damage", "fail", "drain", hosts=hosts, tests=_ids(swallowed))
    if expected := by_excuse.get(True):
        yield Problem("expected_damage", "warning", "investigate", tests=_ids(expected))


def _ids(results: list[Result]) -> list[str]:
    return [result.id for result in results]


def _action(failed: list[Result]) -> Action:
    """Return what the operator should do with a node on which these tests failed.

    Damaged data or a failed built-in test calls for draining the node. A user's assertion or a race calls for an
    investigation, because the fault may be in software. If only processes failed, the run should be repeated.
    """
    telling = [result for result in failed if result.has_race or not result.process_failure]
    if any(not result.has_race and (result.damage or result.family != USER) for result in telling):
        return "drain"
    return "investigate" if telling else "rerun"


def injection_problems(report: Report, of_rates: list[Problem]) -> Iterator[Problem]:
    """Yield each injected fault that matched no transfer or went undetected. `of_rates` are the rate problems."""
    struck = dict.fromkeys(fault for result in report.results for fault in result.faults)
    has_failures = bool(report.inject and having(report, "failed"))
    for fault in filter(None, (report.inject or "").split(";")):
        # A rank that hangs or crashes cannot say which fault struck it.
        if fault not in struck and not (has_failures and fault.strip().startswith(("hang", "crash"))):
            yield Problem("fault_unmatched", "unverified", "rerun", {"fault": fault})
    if not struck:
        return
    caught = {fault for each in report.results if each.outcome == "failed" or each.damage for fault in each.faults}
    found_slow_link = any(problem.kind != "rate_not_timed" for problem in of_rates)
    for fault in struck:
        if fault not in caught and not (found_slow_link and fault.strip().startswith("slow")):
            yield Problem("fault_uncaught", "unverified", "investigate", {"fault": fault})


def session_problems(report: Report) -> Iterator[Problem]:
    """Yield an interruption, a soak that did not happen, and the built-in families of which no test ran."""
    if report.interrupted:
        yield Problem("interrupted", "unverified", "rerun")
    elif report.soak_seconds and not having(report, "failed"):
        seconds: dict[str, float] = defaultdict(float)  # by host, since the hosts' self-checks ran in parallel
        for result in report.results:
            seconds[result.host] += result.duration if result.rounds and result.outcome != "skipped" else 0
        soaked = seconds.pop("", 0) + max(seconds.values(), default=0)
        if soaked < MIN_SOAK_SHARE * report.soak_seconds:
            yield Problem("soak_too_short", "unverified", "rerun", {"soaked": soaked, "asked": report.soak_seconds})
    ran = {result.family for result in report.results if result.outcome in ("passed", "failed")}
    for family in dict.fromkeys(result.family for result in report.results if result.family not in ran):
        if ran and family != USER:
            yield Problem("family_not_tested", "warning", "investigate", {"family": family})
