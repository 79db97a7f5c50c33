"""Tells which of a project's tests use this plugin. Every pytest run does this, so it must be cheap."""

from collections.abc import Iterator

import pytest

from pytest_gpucomm.families import FIXTURE_RECORDS
from pytest_gpucomm.plugin.settings import settings

BUILTIN_FOLDER = "gpucomm/"  # how the id of a built-in test starts
SUITE = "pytest_gpucomm.suite"
FIXTURES = "pytest_gpucomm.plugin.fixtures"
RULES = "gpucomm_rules"  # the internal marker of suite/selection.py
RESULT = "gpucomm_result"  # the attribute of a teardown report that carries the test's result, as JSON
SEARCHED_RANK = "GPUCOMM_SEARCHED_RANK"  # set for ranks whose tests are searched for races; it names the backend

MARKERS = {
    "gpu_requires": "gpu_requires(*conditions): skip unless all hold, as in gpu_requires('gpus>=2', 'nvlink')",
    "gpu_ranks": "gpu_ranks(n, placement='spread', env={}, timeout=None, fresh=False, may_die=[], torchrun=False): "
    "run the test on n processes",
    "gpu_races": "gpu_races(search=True): always search the test for races, or with False never",
    "ucx_options": "ucx_options(connect='address', error_handling=False, nearest_nic=False, settings={}): "
    "how ucx_endpoint connects",
    "gpucomm": "gpucomm: a built-in test of pytest-gpucomm",
    RULES: f"{RULES}: internal to pytest-gpucomm; it says when one of its own tests exists",
}


def is_ours(item: pytest.Item) -> bool:
    is_marked = any(mark.name in MARKERS and mark.name != "gpu_races" for mark in item.iter_markers())
    return any(our_fixtures(item)) or is_marked or is_searched(item)


def is_searched(item: pytest.Item) -> bool:
    """Return whether the test is to be searched for races. Its closest marker overrides the option."""
    if not isinstance(item, pytest.Function):
        return False
    if mark := closest_marker(item, "gpu_races"):
        return not any(value is False for value in (*mark.args, *mark.kwargs.values()))
    return settings(item.config).races


def closest_marker(item: pytest.Item, name: str) -> pytest.Mark | None:
    """Return the marker that is closest to the test. A subclass's marker overrides the marker of its base class.

    pytest's `get_closest_marker` would return the base class's marker, because a class lists inherited markers first.
    """
    node, mark = next(item.iter_markers_with_node(name), (None, None))
    return [each for each in node.own_markers if each.name == name][-1] if isinstance(node, pytest.Class) else mark


def our_fixtures(item: pytest.Item) -> Iterator[str]:
    """Yield the names of this plugin's fixtures that a test uses.

    If the project overrides a fixture such as `gpu_pair`, the name counts only if the override requests the original.
    """
    for name in filter(FIXTURE_RECORDS.__contains__, getattr(item, "fixturenames", ())):
        from pytest_gpucomm.plugin import compat

        for definition in reversed(compat.fixture_definitions(item).get(name, ())):
            if getattr(definition.func, "__module__", "").startswith(FIXTURES):
                yield name
            if name not in definition.argnames:
                break
