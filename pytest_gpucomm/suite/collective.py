"""The tests that any collectives get by subclassing."""

import pytest

from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.calls.promises import CollectivePromises, listed
from pytest_gpucomm.calls.schedules import collectives
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.suite.base import Suite, SuiteRunner
from pytest_gpucomm.suite.selection import default_ranks, only_needed

# The dtype does not matter to these tests.
_FIRST_DTYPE_ONLY = ("test_lifetimes", "test_long_run", "test_huge", "test_races", "test_sustained")

_also_on_one_rank = default_ranks(1, 2, 3, "all")


@default_ranks(2, 3, "all")
@only_needed(lambda suite, test: not hasattr(CollectiveSuite, test) or bool(suite._operations_of(test)))
class CollectiveSuite(Suite, CollectivePromises):
    """The tests for your own collectives. Subclass it, and write a `collectives` fixture. See docs/reference/suites.md.

    The fixture's object has any of `all_reduce(dst, src, dtype, op)`, `reduce_scatter(dst, src, dtype, op)`,
    `reduce(dst, src, dtype, op, root)`, `broadcast(buf, root)`, `gather(dst, src, root)`, `scatter(dst, src, root)`,
    `all_gather(dst, src)`, `all_to_all(dst, src)` and `all_to_all_v(dst, src, dst_sizes, src_sizes)`. Each returns None
    once it is done, or a handle with `done()` or `wait()`. The object may also have `alloc(nbytes)`, `progress()`,
    `subgroup(ranks)` and `stream`.

    Class attributes say what the collectives promise. `Promises` and `CollectivePromises` describe them. The tests run
    on 2, 3 and all ranks, and each operation's own test also on one rank, unless a `gpu_ranks` marker says otherwise.
    """

    _OPERATIONS = COLLECTIVES

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Run each test once for each of its operations, and a reduction once for each of `dtypes`."""
        test, dtypes = metafunc.definition.name, listed(self.dtypes) or (None,)
        if test in FOR_EACH_OPERATION and (operations := self._operations_of(test)):
            dtypes = dtypes[:1] if test in _FIRST_DTYPE_ONLY else dtypes
            cases = [
                pytest.param(operation, dtype, id=f"{operation}-{dtype}" if dtype else operation)
                for operation in operations
                for dtype in (dtypes if _reduces(operation) else [None])
            ]
            metafunc.parametrize(("operation", "dtype"), cases)
        elif _reduces(test.removeprefix("test_")):
            metafunc.parametrize("dtype", dtypes)

    @pytest.fixture(name="operation")
    def _operation(self, request: pytest.FixtureRequest) -> str:
        if (name := str(request.node.originalname).removeprefix("test_")) != "mixed":
            return name
        chosen, adapter = self._chosen_operations(), request.getfixturevalue("collectives")
        return next((each for each in chosen if hasattr(adapter, each)), chosen[0])

    @pytest.fixture(name="dtype")
    def _dtype(self, request: pytest.FixtureRequest) -> str | None:
        return next(iter(listed(self.dtypes)), None) if request.node.originalname == "test_mixed" else None

    @pytest.fixture
    def _object_under_test(self, collectives: object, dtype: str | None) -> object:
        return collectives

    @_also_on_one_rank
    def test_all_gather(self, suite_runner: SuiteRunner) -> None:
        """Every rank gets every rank's block, in the order of the ranks."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_all_to_all(self, suite_runner: SuiteRunner) -> None:
        """Each rank gets its own block of every rank's buffer."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_all_to_all_v(self, suite_runner: SuiteRunner) -> None:
        """Parts of uneven sizes arrive, also where some are empty, or a rank sends or receives nothing."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_broadcast(self, suite_runner: SuiteRunner) -> None:
        """Every rank gets the root's buffer, whichever rank is the root."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_all_reduce(self, suite_runner: SuiteRunner) -> None:
        """Every rank gets the exact result of each op."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_reduce_scatter(self, suite_runner: SuiteRunner) -> None:
        """Each rank gets its own block of the exact result of each op."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_reduce(self, suite_runner: SuiteRunner) -> None:
        """The root gets the exact result of each op, whichever rank is the root."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_gather(self, suite_runner: SuiteRunner) -> None:
        """The root gets every rank's block, in the order of the ranks."""
        suite_runner.run(collectives.each_size)

    @_also_on_one_rank
    def test_scatter(self, suite_runner: SuiteRunner) -> None:
        """Each rank gets its own block of the root's buffer."""
        suite_runner.run(collectives.each_size)

    def test_values(self, suite_runner: SuiteRunner) -> None:
        """A reduction is right for terms from the whole range of the dtype, and is as precise as is promised."""
        suite_runner.run(collectives.values)

    def test_mixed(self, suite_runner: SuiteRunner) -> None:
        """Calls of different operations keep their data apart when they follow each other, although one rank lags."""
        suite_runner.run(collectives.mixed)

    def test_in_place(self, suite_runner: SuiteRunner) -> None:
        """A call works in place: the smaller buffer is this rank's block of the larger, or both buffers are one."""
        suite_runner.run(collectives.in_place)

    def test_late_rank(self, suite_runner: SuiteRunner) -> None:
        """Calls that follow each other with no barrier keep their data apart, although one rank lags."""
        suite_runner.run(collectives.late_rank)

    def test_graph(self, suite_runner: SuiteRunner) -> None:
        """A CUDA graph of two calls gives the results of new inputs each time that it is replayed."""
        suite_runner.run(collectives.graph)

    def test_subgroups(self, suite_runner: SuiteRunner) -> None:
        """A subgroup's calls involve only its own ranks, while other subgroups and all ranks make their calls."""
        suite_runner.run(collectives.subgroups)
        if suite_runner.work.ranks == 2:
            ledger.current.note("test_subgroups had only two ranks, so no subgroup could leave a rank out")

    @classmethod
    def _operations_of(cls, test: str) -> tuple[str, ...]:
        """Return the class's operations that one of the inherited tests runs."""
        chosen = cls._chosen_operations()
        if test == "test_in_place":
            return tuple(name for name in chosen if name in COLLECTIVES and COLLECTIVES[name].in_place)
        if test == "test_values":
            return tuple(filter(_reduces, chosen))
        if test == "test_mixed":
            return chosen if len(chosen) > 1 else ()
        return chosen if test in FOR_EACH_OPERATION else tuple(name for name in chosen if test == f"test_{name}")


def _reduces(name: str) -> bool:
    return name in COLLECTIVES and COLLECTIVES[name].reduces


# Every test runs once for each operation, unless it is named after one operation or mixes them.
FOR_EACH_OPERATION = tuple(
    name
    for name in dir(CollectiveSuite)
    if name.startswith("test_") and name.removeprefix("test_") not in (*COLLECTIVES, "mixed")
)
