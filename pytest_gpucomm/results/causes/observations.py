"""Splits results into observations: the passes and failures that the search for causes has to tell apart.

Each path of a test becomes one observation, which fails if a check found damage on that path. So a failed test can
yield passes too. A failure with no damaged path, such as a hang, becomes a single observation of the whole test. An
observation is described by its traits. A trait is a factor with a value, such as ("gpu", 3) or ("via", "push").
"""

from collections.abc import Iterable, Iterator
from itertools import combinations
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from pytest_gpucomm.evidence import Evidence, Factor, Path
from pytest_gpucomm.families import USER
from pytest_gpucomm.machine.rates import link_kind
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.results.coverage import named_pair
from pytest_gpucomm.results.record import Report, Result

Trait = tuple[str, Factor]

COPIED_BY = {
    **dict.fromkeys(("memcpy", "memcpy_async", "memcpy_2d", "peer", "peer_async", "batch", "cupy"), "copy engine"),
    **dict.fromkeys(("push", "pull", "tma"), "kernel"),
}

_PAIR_FACTORS = ("src", "dst", "link")
# If two factors explain the failures equally well, the earlier in `_PREFERENCE` is named. The entry "" stands for a
# test's own parameters.
_PLACES = ("gpu", "link", "src", "dst", "link_kind")
_PREFERENCE = ("suite", "family", "access", "via", "copied_by", *_PLACES, "", "ranks", "test")


class Observation(NamedTuple):
    """One path of a test, or a whole test whose outcome cannot be attributed to any one path."""

    result: Result
    traits: frozenset[Trait]
    # For a failure, the smallest size that failed, or 0 if unknown. For a pass, an upper bound on the sizes that
    # passed.
    size: float
    passed_below: int = 0  # for a failed path, the largest size that passed, which may exceed the failing size
    path: Path | None = None


def preference(trait: Trait) -> int:
    """Return the rank of a trait's factor. Of two equally good factors, a cause names the one with the lower rank."""
    return _PREFERENCE.index(trait[0] if trait[0] in _PREFERENCE else "")


def vias(observations: Iterable[Observation]) -> set[str]:
    return {str(value) for each in observations for name, value in each.traits if name == "via"}


def copied_by(observation: Observation) -> str | None:
    """Return `copy engine` or `kernel` if only that kind of mechanism moved the bytes, or else None."""
    movers = {COPIED_BY.get(via) for via in vias([observation])}
    return movers.pop() if len(movers) == 1 else None


def observe(report: Report, *, by_variant: bool = False) -> tuple[list[Observation], list[Observation]]:
    """Return the failures and the passes, each in order of size.

    With `by_variant`, each variant of a path is an observation, whose traits include the variant's factors. Otherwise
    the variants of a path are added up.
    """
    failures, passes = [], []
    failing_functions = {result.function for result in report.results if result.outcome == "failed"}
    for result in report.results:
        blames_a_path = any(path.is_damaged for path in result.paths)
        if result.outcome == "failed" and not blames_a_path:
            size = min((damage.size for damage in result.damage), default=0)
            traits = _test_traits(report.machine, result).union(result.variant.items() if by_variant else ())
            failures.append(Observation(result, traits, size))
            if by_variant and result.variant:  # The variants that the test completed before it ended have passed.
                done = [path for path in result.paths if path.transfers and path.variant != result.variant]
                passes += [_passed(report.machine, result, path) for path in done]
        elif result.outcome == "failed" or (result.outcome == "passed" and result.paths):
            for path in result.paths if by_variant else _without_variants(result.paths):
                if path.smallest_failed is None:
                    if path.transfers:  # A failure may have ended the test before this path's first check.
                        passes.append(_passed(report.machine, result, path))
                elif result.outcome == "failed":
                    traits = _variant_traits(report.machine, result, path)
                    failures.append(Observation(result, traits, path.smallest_failed, path.largest_passed or 0, path))
        elif result.outcome == "passed":
            # A built-in test that moved no data says nothing about the faults of other tests.
            relevant = result.bytes_verified or result.family == USER or result.function in failing_functions
            if relevant:
                passes.append(Observation(result, _test_traits(report.machine, result), result.bytes_verified or inf))
    return sorted(failures, key=lambda each: each.size), sorted(passes, key=lambda each: each.size)


def _passed(machine: Topology, result: Result, path: Path) -> Observation:
    return Observation(result, _variant_traits(machine, result, path), path.largest_passed or 0, path=path)


def _variant_traits(machine: Topology, result: Result, path: Path) -> frozenset[Trait]:
    return frozenset([*_path_traits(machine, result, path), *path.variant.items()])


def _without_variants(paths: list[Path]) -> list[Path]:
    if not any(path.variant for path in paths):
        return paths
    total = Evidence()
    total.add(Evidence(paths=[replace(path, variant={}) for path in paths]))
    return total.paths


def _own_traits(result: Result) -> dict[str, Factor]:
    hidden = _PAIR_FACTORS if named_pair(result) else ()
    factors = {name: value for name, value in result.factors.items() if name not in hidden}
    if result.suite:
        factors["suite"] = result.suite
    return factors | {"family": result.family, "test": result.function}


def _place_traits(machine: Topology, src: int | None, dst: int | None) -> Iterator[Trait]:
    yield "link_kind", link_kind(machine, (src, dst))
    for name, gpu in (("src", src), ("dst", dst)):
        if gpu is not None:
            yield from ((name, gpu), ("gpu", gpu))
    if src is not None and dst is not None and src != dst:
        yield "link", f"{min(src, dst)}-{max(src, dst)}"


def _path_traits(machine: Topology, result: Result, path: Path) -> Iterator[Trait]:
    traits = _own_traits(result) | {"via": path.via}
    if path.access is not None:
        traits["access"] = path.access
    elif named_pair(result) not in (None, (path.src, path.dst)):
        traits.pop("access", None)  # The test's access state describes another pair or direction.
    yield from traits.items()
    yield from _place_traits(machine, path.src, path.dst)


def _test_traits(machine: Topology, result: Result) -> frozenset[Trait]:
    """Return the traits of all the test's GPUs, links and paths, since any may be at fault."""
    traits = set(_own_traits(result).items())
    if pair := named_pair(result):
        traits.update(_place_traits(machine, *pair))
    elif result.family == "p2p":  # Such a test copies between all its GPUs.
        traits.update((end, gpu) for end in ("src", "dst") for gpu in result.gpus)
    traits.update(("gpu", gpu) for gpu in result.gpus)
    traits.update(("link", f"{a}-{b}") for a, b in combinations(sorted(set(result.gpus)), 2))
    for path in result.paths:
        of_path = _path_traits(machine, result, path)
        # Damage that belongs to no path, such as a wrong sum, is no evidence against any direction.
        traits.update(trait for trait in of_path if not (result.damage and trait[0] in ("src", "dst")))
    return frozenset(traits)
