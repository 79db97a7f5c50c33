"""The terminal summary of a run."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from pytest_gpucomm.families import USER
from pytest_gpucomm.race_record import describe_race
from pytest_gpucomm.results.causes.advice import p2p_advice
from pytest_gpucomm.results.coverage import count_tests, having
from pytest_gpucomm.results.failures import fold_key, headline
from pytest_gpucomm.results.judge import Judgement, judge
from pytest_gpucomm.results.judge.proof import damaged_without_failing
from pytest_gpucomm.results.lines import WIDTH, Line, capped, first_line, grouped, masked, safe, some
from pytest_gpucomm.results.record import Report
from pytest_gpucomm.results.render.links import link_lines, network_lines
from pytest_gpucomm.results.render.matrix import matrix_lines
from pytest_gpucomm.results.render.problems import sentence
from pytest_gpucomm.results.render.races import race_lines
from pytest_gpucomm.results.render.routes import route_lines
from pytest_gpucomm.results.render.triage import triage_hint, triage_lines
from pytest_gpucomm.results.render.verdict import MAX_REASONS, SLOW_PARTS, VERDICT_STYLES, verdict_text
from pytest_gpucomm.units import counted, exact_size, rate, rounded_size

SCREEN_LINES = 24
MAX_FAILURE_GROUPS = 5
MAX_SKIP_REASONS = 5
MAX_NOTES = 3
MAX_PROBLEMS = 8
# These kinds have lines of their own.
_SHOWN_APART = ("error_reported", "slow_port", "expected_damage", "family_not_tested")


def summary_lines(report: Report, *, verbose: bool = False) -> list[Line]:
    """Return the summary, whose last line is the verdict.

    If the run passed and its summary would not fit on one screen, the lists of routes, libraries, skips and
    the libraries' links are shortened. `verbose` keeps those lists whole.
    """
    judgement = judge(report)
    lines = _summary(report, judgement, brief=False)
    is_too_long = judgement.verdict == "pass" and len(lines) > SCREEN_LINES and not verbose
    return _summary(report, judgement, brief=True) if is_too_long else lines


def _summary(report: Report, judgement: Judgement, *, brief: bool) -> list[Line]:
    causes: list[Line] = [(cause.sentence, "bad") for cause in report.causes]
    causes += [(f"Advice: {advice}", "warn") for advice in p2p_advice(report)]
    verdict = f"{judgement.verdict.upper()}: {verdict_text(report, judgement)}", VERDICT_STYLES[judgement.verdict]
    return safe(
        [
            *matrix_lines(report),
            *(_brief_load(report) if brief else link_lines(report)),
            *network_lines(report, {(each.hosts[0], each.nic) for each in judgement.of_kind("slow_nic") if each.hosts}),
            *fact_lines(report, judgement, brief=brief),
            *_failures(report),
            *causes,
            *triage_hint(report),
            verdict,
        ]
    )


def fact_lines(report: Report, judgement: Judgement, *, brief: bool = False) -> Iterator[Line]:
    """Say what was verified, and list the warnings, skips and other limits of that result."""
    results = report.results
    if transfers := sum(result.transfers for result in results):
        size = rounded_size(sum(result.bytes_verified for result in results))
        yield f"Verified {size} in {counted(transfers, 'transfer')} at level {report.level}.", "plain"
    yield from _soak(report)
    yield from race_lines(report)
    yield from _routes_and_libraries(report, brief=brief)
    yield from _damage_without_failure(report)
    yield from _controls(report)
    yield from _untested(report)
    if left_out := sorted({size for result in results for size in result.sizes_left_out}):
        yield f"Sizes left out: {some(map(exact_size, left_out), 6)}.", "warn"
    notes = Counter(first_line(note) for result in results for note in result.notes).most_common()
    yield from capped([(f"Note ({counted(n, 'test')}): {note}", "plain") for note, n in notes], MAX_NOTES, "notes")
    if report.xids_unwatched:
        yield f"Xids could not be watched on {some((f'GPU {gpu}' for gpu in report.xids_unwatched), 8)}.", "plain"
    if report.other_machines and report.hosts == 1 and any(result.family != USER for result in results):
        yield "The tests between hosts did not run: give --gpucomm-hosts, the number that the launcher reaches.", "warn"
    if report.hosts_unwatched:
        yield f"Xids could not be watched throughout on {some(report.hosts_unwatched, 8)}.", "plain"
    yield from _problems(report, judgement)
    yield from _skips(report, brief=brief)
    for entry in report.known_bad:
        yield f"Known bad: {entry}", "warn"
    if xfailed := having(report, "xfailed"):
        yield f"Expected to fail, so not verified: {counted(count_tests(xfailed), 'test')}.", "warn"


def _brief_load(report: Report) -> Iterator[Line]:
    """Give the table of the plugin's own traffic, and one line for the traffic through the libraries."""
    if any(link.bit_error_bound is None for link in report.library_links):
        yield from link_lines(report)
        return
    yield from link_lines(replace(report, library_links=[]))
    libraries = grouped(report.library_links, lambda link: link.library)
    rates = [f"{name} {rate(min(link.rate or 0 for link in links))}" for name, links in libraries.items()]
    if rates:
        yield f"Libraries under load, with no error, on their slowest link: {some(rates, 6)}.", "plain"


def _routes_and_libraries(report: Report, *, brief: bool) -> Iterator[Line]:
    loaded = sorted({library for result in report.results for library in result.libraries})
    if not brief:
        yield from route_lines(report)
        yield from capped(
            [(f"Loaded: {each.name} {each.version} from {each.path}", "plain") for each in loaded], 6, "libraries"
        )
        return
    names = {
        "Routes": sorted({route for result in report.results for route in result.routes.values()}),
        "Loaded": [f"{each.name} {each.version}" for each in loaded],
    }
    if parts := [f"{label}: {some(listed, 8)}." for label, listed in names.items() if listed]:
        yield " ".join([*parts, "Add -v for details."]), "plain"


def _skips(report: Report, *, brief: bool) -> list[Line]:
    skipped = having(report, "skipped")
    groups = grouped(skipped, lambda result: masked(result.message)).values()
    if brief and len(groups) > 1:
        return [(f"Skipped {count_tests(skipped):,} tests, for {len(groups):,} reasons. Add -v for details.", "plain")]
    lines: list[Line] = [(f"Skipped {count_tests(each):,}: {first_line(each[0].message)}", "plain") for each in groups]
    return capped(lines, MAX_SKIP_REASONS, "reasons for skips")


def _untested(report: Report) -> list[Line]:
    """For each of the user's suites, list the kinds of call that its promises leave untested."""
    suites = grouped((each for each in report.results if each.untested), lambda each: each.function.rpartition("::")[0])
    lines: list[Line] = []
    for suite, results in suites.items():
        names = dict.fromkeys(name for result in results for name in result.untested)
        lines.append((f"Not promised by {suite.rpartition('::')[2]}, so not tested: {', '.join(names)}.", "plain"))
    return capped(lines, MAX_PROBLEMS, "suites, whose lists are in the field `untested` of the JSON report")


def _soak(report: Report) -> Iterator[Line]:
    """Count the rounds of the tests that ran. A test that runs without ranks is never repeated."""
    ran = [result for result in report.results if result.outcome in ("passed", "failed")]
    if report.soak_seconds and ran:
        rounds = [max(result.rounds, 1) for result in ran]
        span = "" if min(rounds) == max(rounds) else f"{min(rounds):,} to "
        once = f"; {counted(rounds.count(1), 'test')} ran only once" if min(rounds) == 1 < max(rounds) else ""
        yield f"Soak: {span}{counted(max(rounds), 'round')} of each test{once}.", "plain"
    elif report.soak_passes:  # Format 1 has only this figure.
        yield f"Soak: at least {counted(report.soak_passes, 'round')} of each test that passed on ranks.", "plain"


def _problems(report: Report, judgement: Judgement) -> Iterator[Line]:
    """List the warnings, and those reasons for the verdict that do not fit in the verdict's line."""
    if errors := judgement.of_kind("error_reported"):
        yield f"Error counters rose: {some(map(sentence, errors), 6)}.", "warn"
    if ports := judgement.of_kind("slow_port"):
        yield f"Slow RDMA ports: {some(map(sentence, ports), 4)}.", "warn"
    warnings: list[Line] = []
    for problem in judgement.warnings:
        if problem.kind in SLOW_PARTS:
            warnings.append((f"Slow: {sentence(problem)}.", "warn"))
        elif problem.kind not in _SHOWN_APART:
            warnings.append((f"Warning: {first_line(sentence(problem)).rstrip('.')}.", "warn"))
    yield from capped(warnings, MAX_PROBLEMS, "warnings")
    if judgement.of_kind("doctor_finding"):
        yield "`gpucomm doctor` gives the likely causes of such warnings, and their fixes.", "plain"
    reasons = list(map(sentence, judgement.reasons))
    further: list[Line] = [(f"Also: {first_line(each).rstrip('.')}.", "bad") for each in reasons[MAX_REASONS:]]
    yield from capped(further, MAX_PROBLEMS, "reasons")
    if not report.problems:  # Format 1 saved reasons only as sentences, and some of them cannot be derived again.
        yield from ((f"Saved as a reason: {each}", "plain") for each in report.reasons if each not in reasons)


def _damage_without_failure(report: Report) -> Iterator[Line]:
    groups = list(grouped(damaged_without_failing(report), lambda result: result.function).values())
    for first, *others in groups[:MAX_FAILURE_GROUPS]:
        subject = "Damage in the xfailed" if first.outcome == "xfailed" else "Damage caught inside"
        tests = f"{subject} {first.id}{f' and {len(others):,} more' if others else ''}:"
        damage = f"{headline(first)}; that path proves nothing."
        parts = [f"{tests} {damage}"] if len(tests + damage) < WIDTH else [tests, f"  {damage}"]
        yield from ((part, "bad") for part in parts)
    if rest := groups[MAX_FAILURE_GROUPS:]:
        yield f"and {counted(sum(map(len, rest)), 'more test')} that saw damage", "bad"


def _controls(report: Report) -> Iterator[Line]:
    controls = [(each.id, each.control.stale) for each in report.results if each.control and each.control.trials]
    yield from _meaningful(
        controls,
        "ordering test",
        "can detect a race: the data was stale once the synchronisation was removed on purpose",
        "the data was right even without the synchronisation",
    )
    overlaps = [(each.id, each.overlap.overlapped) for each in report.results if each.overlap]
    yield from _meaningful(
        overlaps, "concurrency test", "really ran the work at the same time", "the work never overlapped"
    )


def _meaningful(counts: list[tuple[str, int]], noun: str, condition: str, otherwise: str) -> Iterator[Line]:
    """Say how many of the tests could have detected their fault.

    `counts` gives, for each test, how often the necessary `condition` occurred, such as two transfers really
    overlapping. `otherwise` describes a test in which the condition never occurred.
    """
    blind = [name.rpartition("::")[2] for name, count in counts if not count]
    if blind:
        yield f"{len(counts) - len(blind):,} of {counted(len(counts), noun)} {condition}.", "plain"
        yield f"  In {some(blind, 1)}, {otherwise}, so a pass shows little.", "warn"
    elif counts:
        tests = {1: f"The {noun}", 2: f"Both {noun}s"}.get(len(counts), f"All {counted(len(counts), noun)}")
        yield f"{tests} {condition}.", "plain"


def _failures(report: Report) -> Iterator[Line]:
    groups = list(grouped(having(report, "failed"), fold_key).values())
    shown = len(groups) if any(group[0].triage for group in groups) else MAX_FAILURE_GROUPS
    for first, *others in groups[:shown]:
        hosts = sorted({each.host for each in (first, *others)} - {""})
        where = f" on {some(hosts)}" if hosts else ""
        yield f"FAILED {first.id}{where}{f' and {len(others):,} more like it' if others else ''}", "bad"
        for race in first.races.found[:MAX_NOTES] if first.races else ():
            yield from ((f"  {line}", "plain") for line in describe_race(race).splitlines())
        if not first.has_race:
            yield f"  {headline(first)}", "plain"
        for advice in first.advice[:MAX_NOTES]:
            yield f"  advice: {first_line(advice)}", "plain"
        if first.replay:
            yield f"  again: {first.replay}", "plain"
        yield from ((f"  {text}", style) for text, style in triage_lines(first))
    if rest := groups[shown:]:
        yield f"and {counted(sum(map(len, rest)), 'more failure')} of {counted(len(rest), 'other kind')}", "bad"
