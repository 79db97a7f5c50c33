"""The sentence for each kind of problem. No other code words a problem, and no code parses these sentences."""

from collections.abc import Callable
from typing import Any

from pytest_gpucomm.families import LIBRARIES
from pytest_gpucomm.machine.rates import SLOW
from pytest_gpucomm.results.lines import some
from pytest_gpucomm.results.links import link_name
from pytest_gpucomm.results.record import Problem
from pytest_gpucomm.units import counted, rate, rounded_duration

# A template for `str.format_map`, or a function that returns one. Text from a user or a report must be passed as a
# value and never pasted into the template, because it may contain braces.
_Wording = str | Callable[[Problem], str]

_WHY_EXCUSED = {
    "unused": "no test used this GPU",
    "known_bad": "this GPU is known to be bad",
    "mig": "under MIG the error may lie in another instance",
}
_WHY_NOTHING = {
    "damage": "the tests saw damaged data, so their paths prove nothing",
    "no_gpu": "{text}",
    "host_memory": "only host memory was checked; name the library in --gpucomm-require if that is enough",
    "no_check": "no passing test checked any data",
    "all_skipped": "every test was skipped or known to be bad",
    "no_test": "no test ran",
}
_WHY_NOT_TESTED = {
    "enough_gpus": "passing tests used {gpu_count}",
    "direct_access": "direct peer access was not verified",
    "bytes_over_link": "no bytes were verified over such a link",
    "bytes_over_rdma": "no bytes were verified on a UCX or NCCL route that used GPUDirect RDMA",
    "passing_test": "no passing test used it",
}


def sentence(problem: Problem) -> str:
    """Return one line that describes a problem, with no full stop."""
    return _worded(problem, _SENTENCES)


def heading(problem: Problem) -> str:
    """Return the heading under which `fleet` groups the nodes that have this problem. The default is its sentence."""
    return _worded(problem, _HEADINGS if problem.kind in _HEADINGS else _SENTENCES)


def _worded(problem: Problem, wordings: dict[str, _Wording]) -> str:
    try:
        wording = wordings[problem.kind]
        template = wording if isinstance(wording, str) else wording(problem)
        return template.format_map(_terms(problem) | problem.facts)
    except (LookupError, TypeError, ValueError, OverflowError):  # from a later release or an edited report
        return f"{problem.kind} {problem.facts}"


def family_title(name: object) -> str:
    """Return a family's name as its library spells it, such as `NCCL`."""
    return library.title if (library := LIBRARIES.get(str(name))) else str(name).upper()


def _terms(problem: Problem) -> dict[str, Any]:
    """Return the phrases that a template may use besides the problem's facts.

    A report's text must reach a sentence through one of these fields. Inside a template, its braces would be expanded.
    """
    on_host = f"{problem.hosts[0]} " if len(problem.hosts) == 1 else ""
    terms = {
        "hosts": some(problem.hosts),
        "all_hosts": some(problem.hosts, 20),
        "on_host": on_host,
        "nic": problem.nic,
        "gpus": some(f"{on_host}GPU {gpu}" for gpu in problem.gpus),
        "gpu_count": counted(len(problem.gpus), "GPU"),
        "links": some(link_name(*ends) for ends in problem.links),
        "link_count": f"{len(problem.links):,}",
        "tests": some(problem.tests),
        "test_count": counted(len(problem.tests), "test"),
        "family_title": family_title(problem.facts.get("family")),
    }
    measured, reference = problem.facts.get("rate"), problem.facts.get("reference")
    if isinstance(measured, float | int):
        terms["measured"] = rate(measured)
        if isinstance(reference, float | int) and reference:
            terms["timing"] = (
                f"{rate(measured)} alone, {measured / reference:.0%} of the {rate(reference)} of similar links"
            )
    return terms


def _count(problem: Problem, noun: str) -> str:
    return counted(int(problem.facts["count"] or 0), noun)


def _error_on_card(problem: Problem) -> str:
    card = "PCI address " + ("{pci_bus_id}" if problem.facts["pci_bus_id"] else "unknown")
    card += ", serial number " + ("{serial}" if problem.facts["serial"] else "unknown")
    times = "" if problem.facts["count"] == 1 else " ({count:,} times)"
    return f"{{gpus}} ({card}): {{meaning}}{times}"


def _gpu_fault_excused(problem: Problem) -> str:
    return f"{_error_on_card(problem)}, but {_WHY_EXCUSED[str(problem.facts['excused'])]}"


def _error_reported(problem: Problem) -> str:
    place = "{gpus} " if problem.gpus else "{on_host}{nic} " if problem.nic else "{on_host}"
    return place + "{name} +{count:,}"


def _no_peer_access(problem: Problem) -> str:
    if len(problem.gpus) == 1:
        return "{gpus} has no peer access to its NVLink peers"
    return "GPUs that NVLink joins have no peer access: {on_host}{links}"


def _slow_gpu(problem: Problem) -> str:
    verb = "sends to" if problem.facts["direction"] == "out" else "receives from"
    return f"{{gpus}} {verb} all {{link_count}} others slowly: at best {{timing}}"


def _rate_below_required(problem: Problem) -> str:
    first = "{on_host}" + link_name(*problem.links[0])
    others = f", and {counted(len(problem.links) - 1, 'other pair')} fell short too" if problem.links[1:] else ""
    return f"{{condition}} is required, but {first} reached {{measured}}{others}"


def _rate_not_timed(problem: Problem) -> str:
    which = counted(len(problem.links), "tested pair") if problem.links else "any pair"
    return f"{{condition}} is required, but test_bandwidth_alone did not time {which}" + " on {hosts}" * bool(
        problem.hosts
    )


def _requirement_unmet(problem: Problem) -> str:
    if problem.facts["on_every_host"]:
        return "required, but {text}"
    return "required, but {hosts} {text}" if len(problem.hosts) == 1 else "required, but {hosts} each {text}"


def _requirement_not_tested(problem: Problem) -> str:
    if problem.facts["link_layer"]:
        gap = "no bytes were verified on a UCX or NCCL route through an {link_layer} RDMA port"
    else:
        gap = _WHY_NOT_TESTED[str(problem.facts["proof"])]
    return f"{{condition}} is required, but {gap}" + " on {hosts}" * bool(problem.hosts)


def _slow_nic(problem: Problem) -> str:
    measured, reference, alone = (float(problem.facts[name] or 0) for name in ("rate", "reference", "alone"))
    timing = f"{rate(measured)} under load, {measured / (reference or 1):.0%} of the {rate(reference)} of similar NICs"
    return f"{{on_host}}{{nic}}: {timing}" + (f", and {rate(alone)} when timed alone" if alone else "")


def _slow_rail(problem: Problem) -> str:
    reference = rate(float(problem.facts["reference"] or 0))
    return f"rail {{nic}} reached at most {{measured}} on its {{count:,}} hosts, and similar NICs reached {reference}"


def _rails_down(problem: Problem) -> str:
    down = " ({nic} down)" if problem.nic else ""
    return f"{{hosts}} has {{active}} of the {{usual}} active rail ports that similar hosts have{down}"


def _never_connected(problem: Problem) -> str:
    if not problem.facts["count"]:
        return "no host was checked, because {text}"
    if not problem.hosts:
        return "the ranks of {count:,} of {of:,} hosts never connected: find those hosts in the launcher's output"
    advice = "leave {all_hosts} out of the launcher, and lower --gpucomm-hosts"
    return f"the ranks of {{all_hosts}} never connected, or hung at start-up: {advice}"


def _soak_too_short(problem: Problem) -> str:
    if not problem.facts["soaked"]:
        return "a soak of {asked:,.0f} s was asked for, but no test ran on ranks, and a soak repeats only those tests"
    return "the soak lasted {soaked:,.0f} s of the {asked:,.0f} s that were asked for"


def _nothing_searched(problem: Problem) -> str:
    no_test = "each selected test was left out, could not be searched, or issued no GPU work"
    return "nothing was searched for races: " + ("{text}" if problem.facts["text"] else no_test)


def _duration(problem: Problem, name: str) -> str:
    return rounded_duration(float(problem.facts[name] or 0))


def _slower_than_peers(problem: Problem) -> str:
    usual = rate(float(problem.facts["reference"] or 0))
    return f"{{links}}, {{link}} timed alone: {{measured}}, against {usual}"


def _failure_topic(problem: Problem) -> str:
    return "{process_failure}" if problem.facts["process_failure"] else "{column}: {diagnosis}"


_SINCE_BASELINE = ("regression", "hardware_lost", "fall_not_judged", "baseline_warning")

_SENTENCES: dict[str, _Wording] = {
    # Hardware
    "gpu_fault": lambda problem: f"{_error_on_card(problem)}, so {{remedy}}",
    "gpu_fault_excused": _gpu_fault_excused,
    "error_reported": _error_reported,
    "nvlinks_down": "{gpus} has {active} of its {expected} NVLinks up",
    "nvlink_without_peer_access": _no_peer_access,
    "fabric_not_ready": "{gpus} has not joined its NVLink fabric, so NCCL would use no NVLink between hosts",
    "port_fault": "{on_host}{nic}: {meaning} (+{count:,}), so {remedy}",
    "doctor_finding": "{on_host}{summary} ({evidence})",
    "known_bad_release": "{on_host}{text}",
    # Rates
    "slow_gpu": _slow_gpu,
    "slow_port": "{text}",
    "slow_link": "{on_host}{links} ({link}): {timing}",
    "slow_nic": _slow_nic,
    "slow_rail": _slow_rail,
    "rate_below_required": _rate_below_required,
    "rate_not_timed": _rate_not_timed,
    # Tests
    "tests_failed": "{test_count} failed",
    "swallowed_damage": "a check found damaged data in {test_count} that did not fail",
    "expected_damage": "{test_count} found damage that was expected",
    "family_not_tested": "{family_title} was not tested",
    "fault_unmatched": "the filter of --gpucomm-inject={fault} matched no transfer",
    "fault_uncaught": "a fault was injected ({fault}) and NOT caught",
    # Requirements
    "nothing_verified": lambda problem: f"nothing was verified: {_WHY_NOTHING[str(problem.facts['cause'])]}",
    "requirement_unmet": _requirement_unmet,
    "requirement_not_tested": _requirement_not_tested,
    "route_not_tested": "{condition} is required, but no bytes were verified by such a route on {hosts}",
    "hosts_without_rank": "{count:,} of {of:,} hosts got no rank",
    "hosts_unverified": "no bytes were verified on {hosts}",
    "gpus_unverified": "no bytes were verified on {gpus}",
    # Clusters
    "ports_not_tested": "{condition} is required, but {on_host}{nic} carried no verified bytes",
    "odd_gpu_count": lambda problem: f"{_count(problem, 'GPU')} on {{hosts}}, where most hosts have {{usual}}",
    "rails_down": _rails_down,
    "port_down": "{hosts} has rail ports down that are active on other hosts: {nic}",
    "rail_down_everywhere": "every host has a rail port down, so that rail was not tested: {nic}",
    "hosts_never_connected": _never_connected,
    "host_not_checked": "{hosts} could not check itself: {text}",
    # The search for races
    "search_unavailable": "{text}",
    "marked_search_unavailable": "{text}",
    "not_searched": "{tests} could not be searched for races: {text}",
    "nothing_searched": _nothing_searched,
    # The session
    "interrupted": "the run was interrupted",
    "soak_too_short": _soak_too_short,
    "rank_failed": "{on_host}{text}",
    "worker_crashed": "the xdist worker {worker} crashed",
    "collection_failed": lambda problem: f"{_count(problem, 'file')} could not be collected",
    "internal_error": "pytest met an internal error",
    "worse_than_baseline": lambda problem: f"worse than the baseline in {_count(problem, 'way')}",
    "saved_verdict": "{text}",
    # A node of a fleet
    "report_unfinished": "{marker}",
    "report_missing": "no readable report",
    "report_unreadable": "{text}",
    "report_stale": lambda problem: f"its run ended {_duration(problem, 'age')} before that of {{newest}}",
    "report_superseded": "{path}",
    "report_repeated": "the host has several reports, and is good only if all of them are: {paths}",
    "report_postdated": lambda problem: f"its run is dated {_duration(problem, 'ahead')} in the future",
    "report_undated": "the report has no date, so its age was not judged",
    "simulated_among_real": "the report is SIMULATED, among real ones",
    "known_bad_parts": "known-bad parts were left unverified",
    "rates_not_judged": "another program was using {gpus}",
    "unlike_most": "{name}: {value}, where most have {usual}",
    "no_majority": "{value}",
    "slower_than_peers": _slower_than_peers,
    **dict.fromkeys(_SINCE_BASELINE, "{text}"),
    "baseline_unusable": "{text}",
    "baseline_absent": "there was no baseline to compare with",
    "baseline_not_older": "the baseline is not from an earlier run; were the folders swapped?",
    "no_link_compared": (
        "no link was compared with the baseline, because one of the two runs measured no link's bandwidth on idle GPUs"
    ),
    # A fleet as a whole
    "setting_split": "no majority in {name}: {tally}",
    "allowed_difference": "nodes that meet --require differ in {name}: {tally}",
    "all_reports_old": lambda problem: f"even the newest report is {_duration(problem, 'age')} old",
}

# `fleet` groups nodes under these headings. A kind needs one if its sentence names a GPU, a count or a measurement.
_HEADINGS: dict[str, _Wording] = {
    "gpu_fault": "{meaning}",
    "gpu_fault_excused": "a GPU reported an error that did not fail the run ({meaning})",
    "error_reported": "error counters rose",
    "nvlinks_down": "a GPU has NVLinks down",
    "nvlink_without_peer_access": "GPUs that NVLink joins have no peer access",
    "doctor_finding": "{summary}",
    "slow_gpu": "a link was slower than similar links",
    "slow_link": "a link was slower than similar links",
    "rate_below_required": "{condition} is required, but a link fell short",
    "rate_not_timed": "{condition} is required, but not every link was timed",
    "tests_failed": _failure_topic,
    "swallowed_damage": "a check found damaged data in a test that did not fail",
    "expected_damage": "a test saw damaged data that it expected",
    "soak_too_short": "the soak was shorter than was asked for",
    "worse_than_baseline": "the run was worse than its --gpucomm-baseline",
    "report_unfinished": "a run started, and has not written its report",
    "report_unreadable": "the report cannot be read",
    "report_stale": lambda problem: f"the report is more than {_duration(problem, 'limit')} older than the newest",
    "report_postdated": "the report is dated in the future, so the node's clock is wrong",
    "report_superseded": "a stale report was ignored in favour of a newer one",
    "rates_not_judged": "the links of a busy GPU were not compared with other nodes",
    "no_majority": "no majority in {name}: {tally}",
    "slower_than_peers": f"bandwidth under {SLOW:.0%} of the nodes' 75th percentile",
    **dict.fromkeys(_SINCE_BASELINE, "{topic}"),
    "baseline_unusable": "the baseline cannot be used",
}
