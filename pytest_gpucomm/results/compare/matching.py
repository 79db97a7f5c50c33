"""Matches the tests of a new run with those of an old run.

Test ids contain GPU numbers, which can change between runs. So each old id is renumbered before it is looked up. After
a renumbering, a test that has no exact match is not reported as gone if the same test passed on another link of the
same type.
"""

import re
from collections import Counter
from typing import NamedTuple

from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.record import Report, Result

_GPU = re.compile(r"(?<=[\[-])gpu([0-9]{1,4})(?=[\]-])")


class Matches(NamedTuple):
    pairs: list[tuple[Result, Result]]  # old, new
    largest_sizes: list[tuple[int, int]]  # for each of `pairs`, the largest size that the old and the new test verified
    gone: list[Result]  # old tests that passed and have no counterpart in the new run
    added: list[Result]
    silenced: list[Result]  # old failures whose tests are now missing, skipped or xfailed


def match_results(old: Report, new: Report, gpus: dict[int, int]) -> Matches:
    numbers: dict[int, int | str] = {gpu.index: gpus.get(gpu.index, "?") for gpu in old.machine.gpus}  # ? is a lost GPU
    is_renumbered = any(was != now for was, now in numbers.items())

    def renumbered(test: str) -> str:
        if not is_renumbered:
            return test
        return _GPU.sub(lambda name: f"gpu{numbers.get(int(name[1]), name[1])}", test)

    def shape(test: str) -> tuple[str, str]:
        """Return a test's id without its GPU numbers, and the type of the link between those GPUs in the new run."""
        ends = [int(number) for number in _GPU.findall(test)]
        return _GPU.sub("gpu", test), new.machine.link(ends[0], ends[-1]) if ends else ""

    unmatched = _by_id(new)
    pairs, gone, silenced = [], [], []
    for before in _by_id(old).values():
        if after := unmatched.pop(renumbered(before.id), None):
            pairs.append((before, after))
        elif before.outcome == "passed":
            gone.append(before)
        if before.outcome == "failed" and (not after or after.outcome in ("skipped", "xfailed")):
            silenced.append(before)

    if any(was != now for was, now in gpus.items()):
        # A test that samples the pairs, or runs each pair in one direction, picks other pairs after a renumbering.
        sampled = new.level == "quick"
        candidates = having(new, "passed") if sampled else unmatched.values()
        stand_ins = Counter(shape(result.id) for result in candidates if result.outcome == "passed")
        missing, gone = gone, []
        for before in missing:
            if not stand_ins[key := shape(renumbered(before.id))]:
                gone.append(before)
            elif not sampled:
                stand_ins[key] -= 1
    sizes = [(_largest_size(before), _largest_size(after)) for before, after in pairs]
    return Matches(pairs, sizes, gone, list(unmatched.values()), silenced)


def _largest_size(result: Result) -> int:
    largest = 0
    for path in result.paths:  # `fleet` calls this millions of times, and `max` over a generator is four times slower.
        if path.largest_passed and path.largest_passed > largest:
            largest = path.largest_passed
    return largest


def _by_id(report: Report) -> dict[str, Result]:
    """Return the results by test id. If a test ran more than once, a failed result takes precedence."""
    return {result.id: result for result in (*report.results, *having(report, "failed"))}
