"""What a test asks for, through its fixtures, markers and parameters."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from typing import Any, TypeVar, cast, get_args

import pytest

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.families import FAMILIES, FIXTURE_RECORDS, TORCHRUN, Fixture
from pytest_gpucomm.machine.conditions import Condition, parse_conditions
from pytest_gpucomm.plugin.collect.recognition import closest_marker, is_searched, our_fixtures
from pytest_gpucomm.plugin.settings import MAX_TIMEOUT
from pytest_gpucomm.ranks.job import MAX_RANKS
from pytest_gpucomm.ranks.placement import Placement
from pytest_gpucomm.suite.selection import Rules

RANKS_PARAMETER = "_gpucomm_ranks"

_MEMORY_PARAMETERS = ("memory", "src_memory", "dst_memory")
_SYMBOLIC = ("gpus", "all")
_CONNECT = ("address", "listener", "on_demand")

_Parsed = TypeVar("_Parsed")
_conditions = cache(parse_conditions)


@dataclass(frozen=True)
class Ranks:
    """The arguments of `gpu_ranks`."""

    n: int | str | list[int | str]
    placement: Placement = "spread"
    env: dict[str, str] = field(default_factory=dict)
    timeout: float | None = None
    fresh: bool = False
    may_die: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class UcxOptions:
    connect: str
    error_handling: bool
    settings: dict[str, str]
    nearest_nic: bool


class Needs:
    """What a test asks for.

    Attributes:
        fixtures: Those of our fixtures that the test uses, each with its record from `families.py`.
        families: The families whose libraries those fixtures start.
        rules: What the internal marks of a built-in test or a suite say.
    """

    def __init__(self, item: pytest.Item) -> None:
        self.fixtures = {name: FIXTURE_RECORDS[name] for name in our_fixtures(item)}
        self.rules = Rules.of(item)
        self.params: dict[str, Any] = item.callspec.params if hasattr(item, "callspec") else {}
        self.conditions = [each for mark in item.iter_markers("gpu_requires") for each in _call(_gpu_requires, mark)]
        marker = closest_marker(item, "gpu_ranks")
        default = max((fixture.ranks for fixture in self.fixtures.values()), default=0) or int(is_searched(item))
        self.ranks = _call(_gpu_ranks, marker) if marker else Ranks(list(self.rules.default_ranks) or default)
        self.ranks.env.update(variable for fixture in self.fixtures.values() for variable in fixture.env)
        starting = {name for name, fixture in self.fixtures.items() if fixture.ranks}
        starting |= {"torch_group"} if TORCHRUN in self.ranks.env else set()  # The test creates the group itself.
        self.families = [each for each in FAMILIES if not starting.isdisjoint(each.fixtures)]
        self.takes_pair = self.uses(lambda fixture: fixture.gpus == "pair")
        self.takes_all_gpus = self.uses(lambda fixture: fixture.gpus in ("all", "all_good"))
        memories = [getattr(getattr(item, "cls", None), "memory", None), *map(self.params.get, _MEMORY_PARAMETERS)]
        self.cuda_memory = any(isinstance(memory, str) and memory == "cuda" for memory in memories)
        self.host_memory = not self.cuda_memory and any(isinstance(each, str) and each == "host" for each in memories)

    def uses(self, matches: Callable[[Fixture], bool]) -> bool:
        """Return whether the record of any of the test's fixtures matches."""
        return any(map(matches, self.fixtures.values()))

    @property
    def count(self) -> int | str:
        """The number of ranks, "gpus" or "all". It is 0 for a test that pytest runs itself, without ranks."""
        count = self.params.get(RANKS_PARAMETER, self.ranks.n)
        if isinstance(count, list):
            raise BadInput("gpu_ranks takes a list only as a decorator or in pytestmark, where it can add tests")
        return cast("int | str", count)

    @property
    def pair(self) -> tuple[int, int] | None:
        return self.params.get("gpu_pair") if self.takes_pair else None

    @property
    def libraries(self) -> list[str]:
        return [family.name for family in self.families if family.library]

    @property
    def collective(self) -> bool:
        return any(family.collective for family in self.families)

    @property
    def links(self) -> list[Condition]:
        return [condition for condition in self.conditions if condition.is_link]

    @property
    def picks_its_gpus(self) -> bool:
        """Whether the test chooses its own GPUs: it has one rank, a condition on GPU count or links, and no pair."""
        asks = any(each.is_link or each.name == "gpus" for each in self.conditions)
        return asks and not self.takes_pair and self.count == 1

    @property
    def of_own_gpus(self) -> list[Condition]:
        """The conditions that apply only to the GPUs that the test is given, and not to the whole machine.

        The list is empty for a test that may use any GPU.
        """
        given = self.takes_pair or (self.gpu and self.count not in _SYMBOLIC and not self.picks_its_gpus)
        if not given or self.uses(lambda fixture: fixture.gpus == "all"):
            return []
        return [condition for condition in self.conditions + self.implied if condition.term.of_gpu]

    @property
    def gpu(self) -> bool:
        """Whether the test cannot run without a GPU."""
        asks = any(each.is_link or (each.name == "gpus" and ">" in each.comparison) for each in self.conditions)
        placed = self.count == "gpus" or self.ranks.placement != "spread"
        by_fixture = any(family.needs_gpu for family in self.families)
        return by_fixture or self.cuda_memory or placed or (asks and self.count != 0)

    @property
    def implied(self) -> list[Condition]:
        """The conditions that the test's fixtures imply, such as the presence of their libraries."""
        names = self.libraries
        if self.cuda_memory:
            names += [family.gpu_memory_needs for family in self.families if family.gpu_memory_needs]
        return _conditions(*names)


def check_markers(items: Iterable[pytest.Item]) -> None:
    for item in items:
        try:
            for mark in item.iter_markers():
                if mark.name in _PARSERS:
                    _call(_PARSERS[mark.name], mark)
                    if mark.name == "gpu_ranks":
                        _ = Needs(item).count
        except BadInput as error:
            raise pytest.UsageError(f"{item.nodeid}: {error}") from None


def _call(parser: Callable[..., _Parsed], mark: pytest.Mark) -> _Parsed:
    try:
        return parser(*mark.args, **mark.kwargs)
    except TypeError:
        raise BadInput(f"{mark.name} takes the arguments {', '.join(signature(parser).parameters)}") from None
    except BadInput as error:
        raise BadInput(f"{mark.name}: {error}") from None


def _gpu_requires(*conditions: str) -> list[Condition]:
    if not conditions or not all(isinstance(condition, str) for condition in conditions):
        raise BadInput("give one or more conditions, each as a string such as 'gpus>=2'")
    parsed = _conditions(*conditions)
    if measured := next((each for each in parsed if each.term.measured), None):
        raise BadInput(f"{measured} is known only once the tests have run: give it to --gpucomm-require")
    return parsed


def _gpu_ranks(
    n: Any,
    placement: Any = "spread",
    env: Any = None,
    timeout: Any = None,
    fresh: Any = False,
    may_die: Any = (),
    torchrun: Any = False,
) -> Ranks:
    counts = list(n[: MAX_RANKS + 1]) if isinstance(n, list | tuple | range) else [n]
    if not counts or not all(each in _SYMBOLIC or (type(each) is int and 0 < each <= MAX_RANKS) for each in counts):
        raise BadInput(f"{n!r} is not a count of ranks: give 1 to {MAX_RANKS:,}, 'gpus', 'all', or a list of these")
    if placement not in get_args(Placement):
        raise BadInput(f"{placement!r} is not a placement: choose {', '.join(get_args(Placement))}")
    env = {} if env is None else env
    if not isinstance(env, Mapping) or not all(map(_is_variable, env, env.values())):
        raise BadInput(f"env takes names and values as strings, as in {{'UCX_TLS': 'tcp'}}, not {env!r}")
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout <= MAX_TIMEOUT):
        raise BadInput(f"timeout takes a number of seconds above 0 and up to {MAX_TIMEOUT:,}, not {timeout!r}")
    for name, value in ("fresh", fresh), ("torchrun", torchrun):
        if not isinstance(value, bool):
            raise BadInput(f"{name} takes True or False, not {value!r}")
    env = {**env, TORCHRUN: "1"} if torchrun else dict(env)
    fewest = min((each for each in counts if isinstance(each, int)), default=MAX_RANKS)
    return Ranks(n if isinstance(n, int | str) else counts, placement, env, timeout, fresh, _may_die(may_die, fewest))


def _may_die(ranks: Any, size: int) -> list[int]:
    if not isinstance(ranks, list | tuple | set | range) or not all(
        type(each) is int and 0 <= each < size for each in ranks
    ):
        raise BadInput(f"may_die takes a list of ranks from 0 to {size - 1}, as in [{size - 1}], not {ranks!r}")
    if len(set(ranks)) == size:
        raise BadInput("may_die names every rank, which leaves none to decide the result")
    return sorted(set(ranks))


def _is_variable(name: object, value: object) -> bool:
    return (
        isinstance(name, str) and isinstance(value, str) and bool(name) and "=" not in name and "\0" not in name + value
    )


def _gpu_races(search: Any = True) -> None:
    if not isinstance(search, bool):
        raise BadInput(f"give True, False or no argument, not {search!r}")


def _ucx_options(
    connect: Any = "address", error_handling: Any = False, settings: Any = None, nearest_nic: Any = False
) -> UcxOptions:
    if connect not in _CONNECT:
        raise BadInput(f"{connect!r} is not a way to connect: choose {', '.join(_CONNECT)}")
    for name, value in ("error_handling", error_handling), ("nearest_nic", nearest_nic):
        if not isinstance(value, bool):
            raise BadInput(f"{name} takes True or False, not {value!r}")
    settings = {} if settings is None else settings
    if not isinstance(settings, Mapping) or not all(
        _is_variable(name, value) and name.startswith("UCX_") for name, value in settings.items()
    ):
        raise BadInput(f"settings takes UCX's variables as strings, as in {{'UCX_TLS': 'tcp'}}, not {settings!r}")
    return UcxOptions(connect, error_handling, dict(settings), nearest_nic)


def ucx_options(item: pytest.Item) -> UcxOptions:
    marker = closest_marker(item, "ucx_options")
    return _call(_ucx_options, marker) if marker else _ucx_options()


_PARSERS: dict[str, Callable[..., object]] = {
    "gpu_requires": _gpu_requires,
    "gpu_ranks": _gpu_ranks,
    "gpu_races": _gpu_races,
    "ucx_options": _ucx_options,
}
