"""What `TransportSuite` and `CollectiveSuite` have in common."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import pytest

from pytest_gpucomm.calls.adapter import Adapter
from pytest_gpucomm.calls.model import Batch, Operation
from pytest_gpucomm.calls.promises import Promises, listed
from pytest_gpucomm.calls.schedules import common
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.calls.sustained import SustainedEngine
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.payload import Payloads, Sweep
from pytest_gpucomm.payload.reduction import dtype_name
from pytest_gpucomm.suite.selection import at_levels, only_needed, saturates, searches_for_races
from pytest_gpucomm.transports.group import Group


class SuiteRunner(NamedTuple):
    """Runs schedules on the object under test. A suite's tests get it from the `suite_runner` fixture."""

    engine: SustainedEngine
    work: Workload[Any]

    def run(self, schedule: Callable[..., Iterable[Batch]], *arguments: Any, form: Operation | None = None) -> None:
        """Run the schedule for the test's operation, or for an optional `form` of it. A missing form skips the test."""
        __tracebackhide__ = True
        if form and not self.engine.adapter.has(form.name):
            raise Unavailable(f"{self.engine.adapter.name} has no {form.name}, which is optional")
        self.engine.run(schedule(replace(self.work, operation=form or self.work.operation), *arguments))


class Suite(Promises):
    """The base of both suites: the fixtures that set up the call engine, and the tests that both suites have.

    Attributes:
        name: The heading of the suite's own column in the report.
    """

    name: ClassVar[str | None] = None

    _OPERATIONS: ClassVar[Mapping[str, Operation]]  # The operations that `operations` may name.
    _OTHER_FORMS: ClassVar[Iterable[Operation]] = ()  # The optional forms of those operations.

    def sizes(self, payloads: Payloads) -> Iterable[int | str]:
        """Return the sizes that `test_sizes`, or each collective's own test, goes through.

        Override this method to add the sizes at which the library changes its protocol or algorithm.

        Args:
            payloads: The test's `Payloads`, whose `sizes()` gives the level's sizes.

        Returns:
            Numbers of bytes, or text such as "8MiB". For a collective, each is the size of the call's larger buffer.
        """
        return payloads.sizes()

    @pytest.fixture(name="memory")
    def _memory(self) -> str:
        return self.memory

    @pytest.fixture
    def src_memory(self, memory: str) -> str:
        """Provide the kind of memory for sources, which is `memory` unless the class is parametrized by this name."""
        return memory

    @pytest.fixture
    def dst_memory(self, memory: str) -> str:
        """Provide the kind of memory for destinations, as `src_memory` does for sources."""
        return memory

    @pytest.fixture
    def suite_runner(
        self,
        request: pytest.FixtureRequest,
        _object_under_test: object,
        operation: str,
        src_memory: str,
        dst_memory: str,
        gpu_group: Group,
        gpu_sweep: Sweep,
    ) -> SuiteRunner:
        """Check the class's attributes and the object's methods, and provide the runner of schedules.

        Raises:
            BadInput: A class attribute is invalid, or the object lacks a promised method or has the wrong parameters.
            Unavailable: The object lacks an operation that was not promised, or a transfer has only one rank. The test
                then skips.
        """
        self._validate()
        if operation not in self._OPERATIONS:
            raise BadInput(f"{operation!r} is not an operation: choose {', '.join(self._OPERATIONS)}")
        adapter, chosen = Adapter(_object_under_test, self.arrays), self._OPERATIONS[operation]
        adapter.require(chosen, self._OPERATIONS, promised=bool(self.operations))
        for each in chosen, *self._OTHER_FORMS:
            adapter.check_methods(each)
        if gpu_group.size < 2 and chosen.is_transfer:
            raise Unavailable("needs 2 ranks or more, found 1")
        dtype = request.getfixturevalue("dtype") if not chosen.is_transfer else None
        dtype = _checked_dtype(dtype) if chosen.reduces or dtype else None
        candidates = [*map(self._OPERATIONS.get, self._chosen_operations()), *self._OTHER_FORMS]
        offered = [each for each in candidates if each and adapter.has(each.name)]
        payloads, sizes = gpu_sweep.payloads, list(self.sizes(gpu_sweep.payloads))
        work = Workload(self, chosen, gpu_group.size, payloads, sizes, dtype, offered=offered)
        engine = SustainedEngine(adapter, gpu_group, gpu_sweep, src_memory, dst_memory, work.unit)
        work = replace(work, in_stream_order=engine.in_stream_order)
        ledger.current.untested = work.untested(on_gpu=src_memory == dst_memory == "cuda")
        return SuiteRunner(engine, work)

    def test_alignment(self, suite_runner: SuiteRunner) -> None:
        """No buffer needs more alignment than is promised, and the bytes next to the result stay as they were."""
        suite_runner.run(common.alignment)

    def test_stream_order(self, suite_runner: SuiteRunner) -> None:
        """A call waits for the earlier work on the object's `stream`, and later work on the stream waits for it."""
        suite_runner.run(common.stream_order)

    def test_lifetimes(self, suite_runner: SuiteRunner) -> None:
        """A call moves the data that its buffers hold now, although their addresses were used before or were freed."""
        suite_runner.run(common.lifetimes)

    @pytest.mark.gpu_races(False)  # The search would take minutes, and `test_races` makes the same calls.
    def test_long_run(self, suite_runner: SuiteRunner) -> None:
        """Calls stay right after hundreds or thousands of calls, when a library's narrow counters wrap."""
        suite_runner.run(common.long_run)

    @saturates
    @pytest.mark.gpu_races(False)  # The test measures a rate.
    def test_sustained(self, suite_runner: SuiteRunner) -> None:
        """Every byte arrives while the calls follow each other at the library's full speed."""
        suite_runner.engine.sustain(suite_runner.work)

    @only_needed(lambda suite, test: suite.arrays)
    def test_layouts(self, suite_runner: SuiteRunner) -> None:
        """Strided and transposed arrays are read and written element by element, and not as contiguous memory."""
        suite_runner.run(common.layouts)

    @at_levels("full")
    def test_huge(self, suite_runner: SuiteRunner) -> None:
        """Sizes and offsets do not wrap at 32 bits."""
        suite_runner.run(common.huge)

    @at_levels("standard", "full")
    @searches_for_races
    @pytest.mark.gpu_races
    def test_races(self, suite_runner: SuiteRunner) -> None:
        """No delay of the library's own streams and kernels changes a result."""
        suite_runner.run(common.for_race_search)

    @classmethod
    def _chosen_operations(cls) -> tuple[str, ...]:
        return listed(cls.operations or tuple(cls._OPERATIONS))


def _checked_dtype(dtype: object) -> str:
    if not isinstance(dtype, str):
        raise BadInput(f"dtypes takes one or more names, such as 'bfloat16', not {dtype!r}")
    return dtype_name(dtype)
