"""Lists what changed between two reports, and decides which of the changes are regressions."""

import re
from collections.abc import Hashable, Iterator
from functools import partial

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.results.compare.change import Change, worse_if
from pytest_gpucomm.results.compare.machines import machine_changes, match_gpus
from pytest_gpucomm.results.compare.matching import Matches, match_results
from pytest_gpucomm.results.compare.rates import SAME_SIZE, falls_of_links, falls_of_tests
from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.failures import fold_key, headline
from pytest_gpucomm.results.judge import VERDICTS, Judgement, judge
from pytest_gpucomm.results.judge.proof import damaged_without_failing
from pytest_gpucomm.results.lines import first_line, grouped, masked, some
from pytest_gpucomm.results.record import Problem, Report, Result
from pytest_gpucomm.results.render.comparison import Comparison
from pytest_gpucomm.results.render.problems import sentence
from pytest_gpucomm.results.routes import is_worse, staging
from pytest_gpucomm.units import exact_size

# The first two kinds are compared test by test instead. The third refers to a different baseline.
_NOT_COMPARED_WHOLE = ("tests_failed", "swallowed_damage", "worse_than_baseline")


def comparable(old_simulated: bool, new_simulated: bool) -> None:
    if old_simulated != new_simulated:
        which = "old" if old_simulated else "new"
        raise BadInput(f"a simulated run is not comparable with a real one, and only the {which} run is simulated")


def parse_tolerance(text: str) -> float:
    """Return the percentage in a text such as `"20"` or `"20%"`."""
    match = re.fullmatch(r"\s*([0-9]{1,3}(?:\.[0-9]+)?)\s*%?\s*", text)
    if not match or float(match[1]) > 100:
        raise BadInput(f"{text!r} is not a tolerance: write a percentage from 0 to 100, such as 20")
    return float(match[1])


def compare(old: Report, new: Report, *, tolerance: float | None = None) -> Comparison:
    """Compare two runs.

    Args:
        old: The baseline.
        new: The later run.
        tolerance: The percentage by which a rate may fall. By default, only a link that lost over half is worse.

    Raises:
        BadInput: Only one of the runs is simulated.
    """
    after = judge(new)
    comparison = Comparison(new.simulated, after.verdict)
    sections = {
        "changed": comparison.changes,
        "better": comparison.better,
        "warning": comparison.warnings,
        "worse": comparison.worse,
    }
    for change in find_changes(old, new, after, tolerance):
        sections[change.effect].append(change.text)
    return comparison


def find_changes(old: Report, new: Report, after: Judgement, tolerance: float | None) -> list[Change]:
    """Return the differences that `compare` lists. `after` is the judgement of the new run."""
    comparable(old.simulated, new.simulated)
    before = judge(old)
    gpus = match_gpus(old.machine, new.machine)
    matches = match_results(old, new, gpus)
    host = new.machine.hostname if new.other_machines else ""
    changes = [
        *_caveats(old, new, before, after),
        *(change._replace(host=host) for change in machine_changes(old.machine, new.machine, gpus)),
        *_other_hosts(old, new),
        *_route_changes(matches),
    ]
    # A report has no id. Two runs never share their start, seed and duration, so these identify a copy of one report.
    is_same_run = (old.started, old.seed, old.duration) == (new.started, new.seed, new.duration)
    new_problems = list(_new_failing_problems(before, after, gpus, is_same_run=is_same_run))
    changes += (Change(f"new problem: {sentence(each)}", "worse", repeats_the_judge=True) for each in new_problems)
    changes += _lost_tests(matches)
    if matches.silenced:
        topic = "failed before, and now missing, skipped or xfailed"
        changes.append(Change(f"{topic}: {_tests(matches.silenced)}", "warning", f"tests {topic}"))
    named = {ends for each in new_problems if each.kind in ("slow_gpu", "slow_link") for ends in each.links}
    changes += [*falls_of_links(old, new, gpus, tolerance, without=named), *falls_of_tests(matches, tolerance)]
    is_explained = any(change.effect == "worse" for change in changes)
    if VERDICTS.index(after.verdict) > VERDICTS.index(before.verdict) and not is_explained:
        text = f"verdict: {before.verdict} -> {after.verdict}: {some(map(sentence, after.reasons))}"
        changes.append(Change(text, "worse", repeats_the_judge=True))
    if fixed := [now for was, now in matches.pairs if now.outcome == "passed" != was.outcome and not now.damage]:
        changes.append(Change(f"now passing: {_tests(fixed)}", "better"))
    return changes


def _new_failing_problems(
    before: Judgement, after: Judgement, gpus: dict[int, int], *, is_same_run: bool
) -> Iterator[Problem]:
    """Yield the problems of severity `fail` that the old run did not have.

    A GPU fault is an event and not a lasting state. So it counts as new even if the old run had the same fault, unless
    both reports are of the same run.
    """

    def identity(problem: Problem, numbers: dict[int, int]) -> Hashable:
        places = [problem.gpus] if problem.gpus else problem.links
        renumbered = frozenset(tuple(end if end is None else numbers.get(end, end) for end in each) for each in places)
        return problem.kind, *problem.hosts, renumbered, problem.facts.get("name"), problem.facts.get("text")

    lasting = [problem for problem in before.problems if is_same_run or problem.kind != "gpu_fault"]
    known = {identity(problem, gpus) for problem in lasting if problem.severity == "fail"}
    for problem in after.problems:
        if (
            problem.severity == "fail"
            and problem.kind not in _NOT_COMPARED_WHOLE
            and identity(problem, {}) not in known
        ):
            yield problem


def _caveats(old: Report, new: Report, before: Judgement, after: Judgement) -> Iterator[Change]:
    """Yield the warnings about what limits the comparison."""
    if old.level != new.level:
        yield Change(f"the levels differ ({old.level} -> {new.level}), and so do the runs' tests and sizes", "warning")
    for name, report, judgement in ("old", old, before), ("new", new, after):
        warning = partial(Change, effect="warning", repeats_the_judge=name == "new")
        if report.inject:
            yield warning(f"a fault was injected into the {name} run ({report.inject})")
        if damaged := damaged_without_failing(report):
            topic = f"the {name} run saw damaged data"
            yield warning(f"{topic} in {_tests(damaged)}", topic=topic)
        if judgement.verdict == "unverified":
            topic = f"the {name} run is unverified"
            yield warning(f"{topic}: {sentence(judgement.reasons[0])}", topic=topic)
    if (failed_before := len(having(old, "failed"))) and (failed_after := len(having(new, "failed"))):
        topic = "both runs have failures"
        yield Change(f"{topic} ({failed_before:,} -> {failed_after:,})", "warning", topic)
    if excused := [entry for entry in new.known_bad if entry not in old.known_bad]:
        yield Change(f"newly known to be bad, so left unverified: {some(excused)}", "warning", repeats_the_judge=True)
    for problem in before.problems:
        if problem.severity == "fail" and problem.kind not in _NOT_COMPARED_WHOLE:
            yield Change(f"the old run failed: {sentence(problem)}", "warning", "the old run failed")
    for problem in after.of_kind("gpu_fault_excused"):
        yield Change(f"in the new run, {sentence(problem)}", "warning", repeats_the_judge=True)
    if errors := after.of_kind("error_reported"):
        text = f"error counters rose during the new run: {some(map(sentence, errors), 6)}"
        yield Change(text, "warning", repeats_the_judge=True)


def _other_hosts(old: Report, new: Report) -> Iterator[Change]:
    """Yield the changes in the other hosts that both runs used, matched by host name.

    The caller has already compared the first machines of the two runs. A lost host shows as a change in the fact
    `nodes`.
    """
    current = {machine.hostname: machine for machine in (new.machine, *new.other_machines)}
    for before in old.machine, *old.other_machines:
        if (after := current.get(before.hostname)) and not (before is old.machine and after is new.machine):
            for change in machine_changes(before, after, match_gpus(before, after)):
                text, topic = f"on {before.hostname}, {change.text}", change.topic or change.text
                yield change._replace(text=text, topic=topic, host=before.hostname)


def _tests(results: list[Result]) -> str:
    if len(results) == 1:
        return results[0].id
    return f"{len(results):,} tests in {some(grouped(results, lambda result: result.function), 2)}"


def _lost_tests(matches: Matches) -> Iterator[Change]:
    newly_failed = [after for before, after in matches.pairs if after.outcome == "failed" != before.outcome]
    newly_failed += (result for result in matches.added if result.outcome == "failed")
    for group in grouped(newly_failed, fold_key).values():
        yield Change(f"new failure: {_tests(group)}: {headline(group[0])}", "worse", repeats_the_judge=True)
    newly_damaged = [after for before, after in matches.pairs if after.damage and not before.damage]
    newly_damaged += (result for result in matches.added if result.damage)
    if caught := [after for after in newly_damaged if after.outcome in ("passed", "skipped")]:
        text = f"new damage, caught inside {_tests(caught)}: {headline(caught[0])}"
        yield Change(text, "worse", "a test caught new damage")
    no_longer_passing = [after for before, after in matches.pairs if before.outcome == "passed" != after.outcome]
    for outcome, verb in (("skipped", "skipped"), ("xfailed", "expected to fail")):
        lost = (result for result in no_longer_passing if result.outcome == outcome)
        for group in grouped(lost, lambda result: masked(result.message)).values():
            text = f"passed before, now {verb}: {_tests(group)}: {first_line(group[0].message)}".removesuffix(": ")
            yield Change(text, "worse", f"tests that passed before are now {verb}")
    still_passing = [(before, after) for before, after in matches.pairs if before.outcome == after.outcome == "passed"]
    if emptied := [after for before, after in still_passing if before.bytes_verified and not after.bytes_verified]:
        yield Change(f"checked data before, now none: {_tests(emptied)}", "worse", "tests no longer check any data")
    if shrunk := list(_lost_sizes(matches)):
        names = some(map(exact_size, sorted({size for _, sizes in shrunk for size in sizes}, reverse=True)))
        text = f"checked before, now left out: {names}: {_tests([after for after, _ in shrunk])}"
        yield Change(text, "worse", "tests leave out sizes that they checked before")
    if looped := [after for before, after in still_passing if after.loopback and not before.loopback]:
        yield Change(f"used two GPUs before, now one: {_tests(looped)}", "worse", "tests use one GPU in place of two")
    for group in grouped(matches.gone, lambda result: result.column).values():
        yield Change(f"passed before, now gone: {_tests(group)}", "worse", "tests that passed before are gone")


def _route_moves(before: Result, after: Result) -> Iterator[Change]:
    was_staged, now_staged = staging(before.route_details), staging(after.route_details)
    for what, was in before.routes.items():
        now = after.routes.get(what, "unknown")
        if was_staged.get(what) is False and now_staged.get(what):
            yield Change(f"route of {what}: {was} -> {now}, staged", "worse")
        elif now != was:
            yield Change(f"route of {what}: {was} -> {now}", worse_if(is_worse(was, now)))


def _route_changes(matches: Matches) -> Iterator[Change]:
    passing = [(before, after) for before, after in matches.pairs if before.routes and after.outcome == "passed"]
    moves = [(change, after) for before, after in passing for change in _route_moves(before, after)]
    for change, group in grouped(moves, lambda move: move[0]).items():
        yield Change(f"{change.text}: {_tests([result for _, result in group])}", change.effect, change.text)


def _lost_sizes(matches: Matches) -> Iterator[tuple[Result, set[int]]]:
    """Yield each test that still passes but no longer checks some sizes, with those sizes.

    A report does not list every size that was checked, so this uses the largest size and the sizes that were left out.
    A test may check one size in several parts. A size that is now left out therefore counts as lost unless it exceeds
    the old test's total of verified bytes, or the old test left it out too.
    """
    for (before, after), (old_size, new_size) in zip(matches.pairs, matches.largest_sizes, strict=True):
        has_shrunk = 0 < new_size < SAME_SIZE * old_size and not after.damage
        if (has_shrunk or after.sizes_left_out) and before.outcome == after.outcome == "passed":
            lost = {size for size in after.sizes_left_out if size <= before.bytes_verified} - set(before.sizes_left_out)
            if has_shrunk:
                lost.add(old_size)
            if lost:
                yield after, lost
