"""Finds faults that damage only some transfers of a path, so that whether a test passes is a matter of chance.

The search for causes assumes that a fault always shows, and so it would explain a rare fault by accidental factors. A
fault counts as intermittent if only a small share of the checks failed, and if at least half of the failed paths also
passed at the failing size or a larger one.

To locate the fault, take the traits that all its failures share. A trait is named only if so many transfers without the
trait passed that, at the observed failure rate, at least `MIN_EXPECTED` of them should have failed.
"""

from typing import NamedTuple

from pytest_gpucomm.results.causes.observations import Observation, Trait, copied_by, preference

MIN_FAILED_CHECKS = 3
# If a larger share of the checks failed, the fault may be deterministic, such as one that depends on alignment.
MAX_SHARE = 1 / 3
MIN_EXPECTED = 5  # If this many failures are expected, the chance of seeing none is below 1%.
# These mechanisms transfer a list of blocks, and each block is checked separately. A fault that always hits the same
# position in the list fails only a few checks, and so would look intermittent.
_LISTS = ("put_many", "get_many")


class Intermittent(NamedTuple):
    traits: list[Trait]  # Transfers without these traits passed too often for it to be chance.
    failures: list[Observation]
    failed_checks: int
    checks: int  # of all transfers with those traits
    only_size: int | None  # set if every failed check had this size, since the fault may depend on the size


def find_intermittent(failures: list[Observation], passes: list[Observation]) -> Intermittent | None:
    """Return the intermittent fault among the failures, or None if there is no such fault."""
    steady = {id(each.result) for each in failures if not _failed(each) or _is_steady(each)}
    struck = [each for each in failures if id(each.result) not in steady]
    failed = sum(map(_failed, struck))
    if failed < MIN_FAILED_CHECKS or failed > MAX_SHARE * _checks(struck):
        return None
    recovered = sum(each.passed_below >= each.size for each in struck)
    sizes = {damage.size for each in struck for damage in each.result.damage}
    if 2 * recovered < len(struck):
        return None
    is_one_size = len(sizes) == 1 and all(each.passed_below != each.size for each in struck)

    common = frozenset.intersection(*map(_traits, struck))
    share = failed / _checks(struck + [each for each in passes if common <= _traits(each)])
    traits: list[Trait] = []
    while common:
        spared = {trait: _checks([each for each in passes if trait not in _traits(each)]) for trait in common}
        best = min(common, key=lambda trait: (-spared[trait], preference(trait), repr(trait)))
        if spared[best] * share < MIN_EXPECTED:
            break
        traits.append(best)
        passes = [each for each in passes if best in _traits(each)]
    return Intermittent(traits, struck, failed, _checks(struck + passes), sizes.pop() if is_one_size else None)


def _is_steady(failure: Observation) -> bool:
    """Return whether a failure looks deterministic: it is in a block list, or repeats and no larger size passed."""
    if failure.path and failure.path.via in _LISTS:
        return True
    return _failed(failure) >= MIN_FAILED_CHECKS and failure.passed_below < failure.size


def _traits(observation: Observation) -> frozenset[Trait]:
    mover = copied_by(observation)
    return observation.traits | {("copied_by", mover)} if mover else observation.traits


def _failed(observation: Observation) -> int:
    path = observation.path
    return max(path.failed_checks, path.load.errors if path.load else 0) if path else 0


def _checks(observations: list[Observation]) -> int:
    return sum(each.path.transfers + _failed(each) for each in observations if each.path)
