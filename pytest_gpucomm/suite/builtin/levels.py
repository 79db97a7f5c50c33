"""Limits the slower tests of the built-in suites to the higher levels. A user's suite runs them at every level."""

from typing import TypeVar

from pytest_gpucomm.suite.collective import FOR_EACH_OPERATION
from pytest_gpucomm.suite.selection import at_levels

_Suite = TypeVar("_Suite", bound=type)

# Some tests are repeated for each collective. The `standard` level runs only these, and only for the all-reduce. The
# `full` level runs all of those tests for every collective.
_STANDARD_FOR_ALL_REDUCE = ("test_stream_order", "test_values", "test_lifetimes", "test_long_run", "test_races")
_COLLECTIVES_NOT_AT_QUICK = ("test_reduce", "test_gather", "test_scatter", "test_mixed", *_STANDARD_FOR_ALL_REDUCE)
_TRANSFERS_NOT_AT_QUICK = ("test_completion", "test_mixed", "test_lifetimes", "test_long_run")


def collective_levels(suite: _Suite) -> _Suite:
    """Mark a `CollectiveSuite` with the levels of the built-in tests."""
    only_for_all_reduce = (*_STANDARD_FOR_ALL_REDUCE, "test_sustained")
    only_at_full = [test for test in FOR_EACH_OPERATION if test not in only_for_all_reduce]
    at_levels("standard", "full", tests=_COLLECTIVES_NOT_AT_QUICK)(suite)
    at_levels("full", tests=only_for_all_reduce, unless={"operation": "all_reduce"})(suite)
    return at_levels("full", tests=only_at_full)(suite)


transport_levels = at_levels("standard", "full", tests=_TRANSFERS_NOT_AT_QUICK)
