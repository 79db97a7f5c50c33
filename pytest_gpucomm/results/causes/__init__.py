"""Finds the fewest factors that distinguish a run's failures from its passes.

The results are first split into observations, usually one for each path of each test. An observation has a size and a
set of traits. A trait is a factor with a value, such as ("gpu", 3) or ("via", "push"). A split is a set of traits,
perhaps with a minimum size, that matches some failures and no pass. `_Search` looks for a few splits that together
match most failures, and each split becomes one cause.

Some failures are explained before that search: those on a bad host, those of a failed process, intermittent faults, and
faults that affect only copy engines or only kernels.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from pytest_gpucomm.evidence import Factor
from pytest_gpucomm.results.causes.bad_hosts import find_bad_hosts
from pytest_gpucomm.results.causes.intermittent import find_intermittent
from pytest_gpucomm.results.causes.observations import (
    COPIED_BY,
    Observation,
    Trait,
    copied_by,
    observe,
    preference,
    vias,
)
from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.hosts import by_host
from pytest_gpucomm.results.lines import grouped, some
from pytest_gpucomm.results.record import Cause, Report
from pytest_gpucomm.units import counted, exact_size

MAX_FACTORS = 4
MAX_CAUSES = 4
MIN_EXPLAINED = 0.8  # Causes that together explain a smaller share of the failures are treated as chance.
SEEDS = 8  # how many failures supply the candidate traits for each cause
MAX_SEED_TRAITS = 24

_PLACES = {"gpu", "link", "src", "dst"}
_PHRASES = {
    "suite": "is in the suite {}",
    "gpu": "involves GPU {}",
    "link": "is on link {}",
    "src": "goes from GPU {}",
    "dst": "goes to GPU {}",
    "link_kind": "is on a {} link",
    "test": "is in {}",
    "copied_by": "is a {}'s copy",
    "memory_offset": "is at certain addresses, which begin {} into an allocation of most of the GPU's memory",
}
# The tests of these collectives cycle through ops or roots, and the report does not record which op or root failed.
# A fault of only one op or root therefore looks intermittent.
_TAKE_TURNS = {"all_reduce": "ops", "reduce_scatter": "ops", "broadcast": "roots"}
_MOVERS = {
    "copy engine": ("Copy engines fail and kernels pass", "a kernel", "cudaMemcpy"),
    "kernel": ("Kernels fail and copy engines pass", "cudaMemcpy", "a kernel"),
}


class Split(NamedTuple):
    """Factor values that match some failures and no pass, and the failures that they match."""

    factors: dict[str, Factor]
    failures: list[Observation]

    @property
    def traits(self) -> set[Trait]:
        """The factors as traits. `min_size` is left out, because it is a threshold and not a trait."""
        return {trait for trait in self.factors.items() if trait[0] != "min_size"}


def find_causes(report: Report) -> list[Cause]:
    """Return the causes of a run's failures.

    In a cluster, each host first runs a self-check, which tests that host alone. Causes found in the self-checks come
    first, then bad hosts, and then the other causes, starting with the cause that explains the most failures.
    Failures that no factors explain are returned as causes with no factors.
    """
    bad_hosts = find_bad_hosts(report)
    explained = set(map(id, bad_hosts.explained))
    rest = [result for result in report.results if id(result) not in explained and not result.host]
    own = list(_of_own_checks(report))
    return [*own, *bad_hosts.causes, *_within(replace(report, results=rest), are_all=not own and not explained)]


def _of_own_checks(report: Report) -> Iterator[Cause]:
    """Yield the causes of failures in the hosts' self-checks. A cause found on several hosts is yielded once."""
    failed = {result.host for result in having(report, "failed") if result.host}
    own_checks = by_host(replace(report, results=[each for each in report.results if each.host in failed]))
    found = [(host, cause) for host, own in own_checks.items() for cause in _within(own, are_all=True)]
    for sentence, alike in grouped(found, lambda each: each[1].sentence).items():
        hosts = [host or report.machine.hostname for host, _ in alike]
        place: dict[str, Factor] = {"host": hosts[0]} if len(hosts) == 1 else {}
        failures = sum(cause.failures for _, cause in alike)
        yield Cause(place | alike[0][1].factors, failures, f"On {some(hosts, 6)}: {sentence}")


def _within(report: Report, *, are_all: bool) -> list[Cause]:
    """Return the causes of failures that are on one host, or that cannot be attributed to any host.

    `are_all` is true if `report` holds all the failures, so that a sentence may begin with "Every failure".
    """
    rest = report.results
    of_processes = Counter(each.process_failure for each in rest if each.outcome == "failed" and each.process_failure)
    others = replace(report, results=[result for result in rest if not result.process_failure])
    return _by_factors(others, are_all=are_all and not of_processes) + [
        Cause({}, count, f"No GPU or link is blamed for {counted(count, 'failure')}: {why}.")
        for why, count in of_processes.most_common()
    ]


def _by_factors(report: Report, *, are_all: bool) -> list[Cause]:
    total = len(having(report, "failed"))
    if not total:
        return []
    by_variant = _goes_by_variant(report)
    failures, passes = observe(report, by_variant=by_variant)
    if not by_variant and (found := _intermittent(failures, passes) or _of_one_mover(failures, passes)):
        cause, explained = found
        tests = {id(each.result) for each in explained}
        rest_of_run = replace(report, results=[result for result in report.results if id(result) not in tests])
        return sorted([cause, *_by_factors(rest_of_run, are_all=False)], key=lambda c: (not c.factors, -c.failures))
    splits = _Search(failures, passes).cover()
    spared: list[Observation] = []
    if len(splits) != 1 or len(splits[0].failures) < len(failures):
        splits, spared = _simplified(splits, failures, passes)
    if len(report.machine.gpus) > 2:
        splits = list(map(_narrowed, splits))

    if are_all and len(splits) == 1 and len(splits[0].failures) == len(failures):
        return [Cause(splits[0].factors, total, _only_sentence(report, splits[0].factors, spared))]
    causes = []
    for split in splits:
        count = _tests(split.failures)
        subject = "One failure" if count == 1 else f"Each of {count:,} failures"
        though = _though([each for each in spared if split.traits <= each.traits])
        causes.append(
            Cause(
                split.factors,
                count,
                f"{subject} {_describe(split.factors) or 'has no passing test to compare with'}{though}.",
            )
        )
    if rest := total - _tests([each for split in splits for each in split.failures]):
        which = counted(rest, "other failure" if splits else "failure").removeprefix("1 ")
        causes.append(
            Cause({}, rest, f"No pattern: no GPU, link or other factor separates the {which} from the passes.")
        )
    return causes


def _goes_by_variant(report: Report) -> bool:
    """Return whether a variant of the tests' transfers, such as pool memory, is needed to explain their failures.

    A test makes only a few transfers in each variant, so a rare fault hits some variants and misses others by chance.
    An explanation that names a variant therefore counts only if it covers at least one failed check for each of its
    factors.
    """
    names: set[str] = set()
    for result in having(report, "failed"):
        variants = [path.variant for path in result.paths if path.smallest_failed is not None] or [result.variant]
        if all(variants):  # A test whose usual transfers fail too is no evidence against a variant.
            names.update(*variants)
    if not names:
        return False
    failures, passes = observe(report, by_variant=True)
    for split in _Search(failures, passes).cover():
        checks = sum(each.path.failed_checks if each.path else 1 for each in split.failures)
        if names & split.factors.keys() and checks >= len(split.factors):
            return True
    return False


def _intermittent(failures: list[Observation], passes: list[Observation]) -> tuple[Cause, list[Observation]] | None:
    if not (found := find_intermittent(failures, passes)):
        return None
    factors = dict(sorted(found.traits, key=preference))
    rate = (
        f"1 check in {round(found.checks / found.failed_checks):,} fails ({found.failed_checks:,} of {found.checks:,})"
    )
    where = f" where a transfer {_describe(factors)}" if factors else ", and a short test can pass by chance"
    or_else = f", or only at {exact_size(found.only_size)}" if found.only_size else ""
    if (movers := vias(found.failures)) <= _TAKE_TURNS.keys():
        or_else += "".join(sorted({f", or only for some {_TAKE_TURNS[via]}" for via in movers}))
    return Cause(factors, _tests(found.failures), f"Intermittent{or_else}: {rate}{where}."), found.failures


def _of_one_mover(failures: list[Observation], passes: list[Observation]) -> tuple[Cause, list[Observation]] | None:
    """Return a cause and its failures if most copy engine mechanisms fail where kernels pass, or the reverse."""
    copies = [each for each in failures if copied_by(each)]
    movers, failing = set(map(copied_by, copies)), vias(copies)
    if len(movers) != 1 or len(failing) < 2:
        return None
    splits = _Search(copies, [each for each in passes if vias([each]) & failing]).cover()
    if len(splits) != 1 or not _explain_all(splits, copies):
        return None
    mover, split = movers.pop(), splits[0]
    places = {trait for each in copies for trait in each.traits if trait[0] in ("link", "link_kind")}
    there = [each for each in passes if split.traits <= each.traits and each.size >= copies[0].size]
    spared = vias(each for each in there if copied_by(each) == mover) - failing
    working = vias(each for each in there if copied_by(each) not in (mover, None) and places & each.traits)
    if not working or len(spared) >= len(failing):
        return None
    contrast, good, bad = _MOVERS[str(mover)]
    where = f" where a transfer {_describe(split.factors)}" if split.factors else ""
    though = f" ({', '.join(sorted(spared))} passed too)" if spared else ""
    plainest = " or ".join([via for via in COPIED_BY if via in working][:2])
    workaround = f"To work around it, copy with {good} (via={plainest}), not with {bad}."
    sentence = f"{contrast}{where}{though}. {workaround}"
    return Cause({"copied_by": mover, **split.factors}, _tests(copies), sentence), copies


def _simplified(
    splits: list[Split], failures: list[Observation], passes: list[Observation]
) -> tuple[list[Split], list[Observation]]:
    """Search again, ignoring the passes of every mechanism that never failed.

    A mechanism here is a test function together with its `via`. One fault that spares some mechanisms would otherwise
    be reported as a separate cause for each mechanism that it affects.

    If the new explanation is simpler, return its splits and the ignored passes that match them. Otherwise return the
    original `splits` and no passes.
    """
    affected = {_mechanism(each) for each in failures}
    relaxed = _Search(failures, [each for each in passes if _mechanism(each) in affected]).cover()
    if not _explain_all(relaxed, failures):
        return splits, []
    causes = [split.traits for split in relaxed]
    spared = [
        each for each in passes if _mechanism(each) not in affected and any(traits <= each.traits for traits in causes)
    ]
    shorter = len(relaxed) + len(set(map(_mechanism, spared))) <= len(splits)
    refines = not _explain_all(splits, failures) or all(causes[0] <= split.factors.items() for split in splits)
    return (relaxed, spared) if shorter or (len(causes) == 1 and causes[0] and refines) else (splits, [])


def _explain_all(splits: list[Split], failures: list[Observation]) -> bool:
    return len({id(each) for split in splits for each in split.failures}) == len(failures)


def _narrowed(split: Split) -> Split:
    """Blame a link instead of a GPU if all the failures are on that link, since its other end may be at fault."""
    common = frozenset.intersection(*(each.traits for each in split.failures))
    for names in (("src", "dst"), ("link",)):
        place = {name: value for name, value in sorted(common, key=repr) if name in names}
        unique = sum(name in names for name, _ in common) == len(place) == len(names)
        if unique and split.factors.keys() & _PLACES and len(set(place.values())) == len(names):
            rest = {name: value for name, value in split.factors.items() if name not in _PLACES}
            return Split(place | rest, split.failures)
    return split


def _mechanism(observation: Observation) -> frozenset[Trait]:
    return frozenset(trait for trait in observation.traits if trait[0] in ("test", "via"))


def _tests(observations: list[Observation]) -> int:
    return len({id(each.result) for each in observations})


def _masks(observations: list[Observation]) -> dict[Trait, int]:
    """Return a bit mask for each trait. Bit n is set if observation n has the trait."""
    masks: dict[Trait, int] = defaultdict(int)
    for position, observation in enumerate(observations):
        bit = 1 << position
        for trait in observation.traits:
            masks[trait] |= bit
    return masks


def _members(mask: int) -> list[int]:
    return [position for position, bit in enumerate(reversed(f"{mask:b}")) if bit == "1"]


class _Search:
    """A greedy search for splits that together cover the failures.

    Each step takes up to `SEEDS` of the unexplained failures as seeds. For each seed, it tries combinations of up to
    `MAX_FACTORS` of the seed's traits, and keeps the combinations that match no pass. A combination that does match
    passes is kept only for failures that are larger than all of those passes. The step chooses the combination that
    explains the most unexplained failures. A tie goes to fewer factors, and then to `preference`.

    Sets of observations are bit masks, so trying a combination costs only a few ANDs. Both lists of observations must
    be sorted by size, so that a mask's highest bit is its largest observation.
    """

    def __init__(self, failures: list[Observation], passes: list[Observation]) -> None:
        self.failures, self.passes = failures, passes
        self.failing, self.passing = _masks(failures), _masks(passes)
        self.sizes = [each.size for each in failures]
        self.all_failures, self.all_passes = (1 << len(failures)) - 1, (1 << len(passes)) - 1

    def cover(self) -> list[Split]:
        """Choose splits, the best first. Return an empty list if they explain less than `MIN_EXPLAINED` of failures."""
        splits: list[Split] = []
        left = self.all_failures
        while left and len(splits) < MAX_CAUSES and (best := self._best(left)):
            split, covered = best
            fresh = _tests([self.failures[position] for position in _members(covered & left)])
            if covered != self.all_failures and fresh < len(split.factors):
                break  # With more factors than failed tests, a split could match by chance.
            splits.append(split)
            left &= ~covered
        return splits if left.bit_count() <= (1 - MIN_EXPLAINED) * len(self.failures) else []

    def _best(self, left: int) -> tuple[Split, int] | None:
        """Return the best split for the failures in the mask `left`, and the mask of all failures that it matches."""

        def cost(candidate: tuple[tuple[Trait, ...], int, bool]) -> tuple[int, int, int]:
            traits, covered, by_size = candidate
            return -(covered & left).bit_count(), len(traits) + by_size, sum(map(preference, traits))

        positions = _members(left)
        seeds = positions[:: -(-len(positions) // SEEDS)]
        candidates = (
            candidate
            for seed in seeds
            for candidate in self._clean((), self._traits(seed, left), self.all_failures, self.all_passes)
            if candidate[1] & left
        )
        if (best := min(candidates, key=cost, default=None)) is None:
            return None
        traits, covered, by_size = best
        failures = [self.failures[position] for position in _members(covered)]
        factors = dict(sorted(traits, key=preference))
        if by_size or 0 < max(each.passed_below for each in failures) < failures[0].size:
            factors["min_size"] = int(failures[0].size)
        return Split(factors, failures), covered

    def _traits(self, seed: int, left: int) -> list[Trait]:
        """Return the seed's traits, starting with those that the most unexplained failures share.

        A test that hangs on many GPUs has a trait for every link between them, and those traits could fill the list. So
        links that occur in exactly the same observations are left out. Among equally common traits, GPUs and links come
        last.
        """
        own = self.failures[seed].traits
        links = grouped((each for each in own if each[0] == "link"), lambda t: (self.failing[t], self.passing[t]))
        traits = own.difference(*(alike for alike in links.values() if len(alike) > 1))

        def order(trait: Trait) -> tuple[int, bool, str]:
            return -(self.failing[trait] & left).bit_count(), trait[0] in _PLACES, repr(trait)

        return sorted(traits, key=order)[:MAX_SEED_TRAITS]

    def _clean(
        self, chosen: tuple[Trait, ...], others: list[Trait], failing: int, passing: int
    ) -> Iterator[tuple[tuple[Trait, ...], int, bool]]:
        """Yield `chosen` and its extensions by traits from `others`, each restricted so that it matches no pass.

        `failing` and `passing` are the masks of the observations that match `chosen`. Each item holds the traits, the
        mask of the failures that they explain, and whether a minimum size is needed to exclude the passes.
        """
        if not passing:
            yield chosen, failing, False
            return
        too_small = bisect_right(self.sizes, self.passes[passing.bit_length() - 1].size)
        yield chosen, failing >> too_small << too_small, True
        if len(chosen) == MAX_FACTORS:
            return
        for position, trait in enumerate(others):
            narrowed = passing & self.passing[trait]
            if narrowed != passing and all(_compatible(trait[0], name) for name, _ in chosen):
                yield from self._clean(
                    (*chosen, trait), others[position + 1 :], failing & self.failing[trait], narrowed
                )


def _compatible(one: str, other: str) -> bool:
    """Return whether one cause may name both factors. It may name a GPU, a link or a direction, but not a mixture."""
    return one != other and ({one, other} == {"src", "dst"} or not {one, other} <= _PLACES)


def _describe(factors: dict[str, Factor]) -> str:
    phrases = [_PHRASES[name].format(value) for name, value in factors.items() if name in _PHRASES]
    if "src" in factors and "dst" in factors:
        phrases.remove(_PHRASES["dst"].format(factors["dst"]))
        phrases[phrases.index(_PHRASES["src"].format(factors["src"]))] += f" to GPU {factors['dst']}"
    if values := [f"{name}={value}" for name, value in factors.items() if name not in (*_PHRASES, "min_size")]:
        phrases.append("has " + ", ".join(values))
    if isinstance(size := factors.get("min_size"), int):
        phrases.append(f"is at sizes from {exact_size(size)} up")
    return " and ".join(phrases)


def _only_sentence(report: Report, factors: dict[str, Factor], spared: list[Observation]) -> str:
    """Return the sentence for a cause that explains every failure."""
    passed = having(report, "passed")
    if not factors and spared:
        return f"The failures share no factor; {counted(_tests(spared), 'test')} of other mechanisms passed."
    if not factors and not passed and len(having(report, "failed")) == 1:
        return "No other test ran to compare it with."
    if not factors:
        return f"Every test that {'checked data' if passed else 'used gpucomm'} failed, so no factor sets them apart."
    contrast = [result for result in passed if result.factors.get("access", "both") != "both"]
    if factors == {"access": "both"} and contrast:
        rest = f"the {counted(len(contrast), 'test')} with one-way or no access {_pass(len(contrast))}"
    elif list(factors) == ["min_size"]:
        rest = "smaller transfers pass"
    elif passed:
        rest = f"the {counted(len(passed), 'other test')} {_pass(len(passed))}"
    else:
        rest = "the other transfers pass"
    return f"Every failure {_describe(factors)}; {rest}{_though(spared)}."


def _though(spared: list[Observation]) -> str:
    return f", though {counted(_tests(spared), 'test')} of other mechanisms passed there too" if spared else ""


def _pass(count: int) -> str:
    return "passes" if count == 1 else "pass"
