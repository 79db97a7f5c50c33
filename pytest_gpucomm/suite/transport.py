"""The tests that any transport gets by subclassing."""

from typing import Any

import pytest

from pytest_gpucomm.calls.promises import TransportPromises, listed
from pytest_gpucomm.calls.schedules import transfers
from pytest_gpucomm.calls.transfers import LISTS, PUT_NOTIFY, TRANSFERS
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.suite.base import Suite, SuiteRunner
from pytest_gpucomm.suite.route import require_route
from pytest_gpucomm.suite.selection import only_needed, only_where
from pytest_gpucomm.transports.ucx import UcxTrace


class TransportSuite(Suite, TransportPromises):
    """The tests for your own transport. Subclass it, and write a `transport` fixture. See docs/reference/suites.md.

    The fixture's object has any of `send(buf, peer)` with `recv(buf, peer)`, `put(local, remote, peer)` and
    `get(local, remote, peer)`. Each returns None once it is done, or a handle with `done()` or `wait()`. The object
    may also have `alloc(nbytes)`, `register(buf)`, `deregister(descriptor)`, `flush(peer)`, `progress()`, `stream`,
    `put_many(pairs, peer)`, `get_many(pairs, peer)`, and `put_notify(local, remote, peer)` with `wait_notify(peer)`.

    Class attributes say what the transport promises. `Promises` and `TransportPromises` describe them. To run on
    several kinds of memory, parametrize the class by `memory`, or by `src_memory` and `dst_memory`.
    """

    _OPERATIONS = TRANSFERS
    _OTHER_FORMS = (*LISTS.values(), PUT_NOTIFY)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        """Run each test once for each of the class's `operations`."""
        operations = self._chosen_operations()
        if metafunc.function is TransportSuite.test_mixed and "send" not in operations:
            operations = ("put",)  # The test of puts also makes the gets.
        if "operation" in metafunc.fixturenames:
            metafunc.parametrize("operation", operations)
        if metafunc.function is TransportSuite.test_route:
            names = listed(self.route)
            metafunc.parametrize("route", [self.route and names], ids=["+".join(map(str, names))])

    @pytest.fixture
    def _object_under_test(self, transport: object) -> object:
        return transport

    def test_sizes(self, suite_runner: SuiteRunner) -> None:
        """Every size arrives whole, from each rank to the next, one transfer at a time."""
        suite_runner.run(transfers.each_size)

    def test_both_directions(self, suite_runner: SuiteRunner) -> None:
        """Data arrives whole when the two ranks of each pair send to each other at once, or in turn if calls block."""
        suite_runner.run(transfers.both_directions)

    def test_many_in_flight(self, suite_runner: SuiteRunner) -> None:
        """Messages that are all started before any is waited for each arrive once."""
        suite_runner.run(transfers.many_in_flight)

    @only_needed(lambda suite, test: len(suite._chosen_operations()) > 1)
    @only_where(lambda params: params["operation"] != "send")
    def test_mixed(self, suite_runner: SuiteRunner) -> None:
        """Sends, puts and gets keep their data apart when they follow each other, although one rank lags."""
        suite_runner.run(transfers.mixed)

    def test_scattered_blocks(self, suite_runner: SuiteRunner) -> None:
        """Half the pages of a pool go to other pages of the peer's pool, whose remaining pages are left alone."""
        suite_runner.run(transfers.scattered_blocks)

    def test_buffer_reuse(self, suite_runner: SuiteRunner) -> None:
        """A source may be overwritten as soon as its transfer is done, and the same addresses transfer new data."""
        suite_runner.run(transfers.buffer_reuse)

    def test_completion(self, suite_runner: SuiteRunner) -> None:
        """A transfer is complete when it is reported done, although the other end is slow."""
        suite_runner.run(transfers.completion)

    @only_where(lambda params: params["operation"] != "get")
    def test_order(self, suite_runner: SuiteRunner) -> None:
        """A small message does not overtake the large message before it."""
        suite_runner.run(transfers.order)

    @only_where(lambda params: params["operation"] in LISTS)
    @pytest.mark.parametrize("adjacent", ["source", "destination", "both"])
    def test_block_lists(self, suite_runner: SuiteRunner, operation: str, adjacent: str) -> None:
        """Each block of a long list lands in its own place, also where it has neighbours on only one side."""
        suite_runner.run(transfers.block_lists, adjacent, form=LISTS[operation])

    @only_where(lambda params: params["operation"] == "put")
    def test_notification(self, suite_runner: SuiteRunner) -> None:
        """All the data of a put is at its target at the moment that its notification is."""
        suite_runner.run(transfers.notification, form=PUT_NOTIFY)

    @only_where(lambda params: bool(params.get("route")))
    def test_route(
        self, ucx_trace: UcxTrace, suite_runner: SuiteRunner, request: pytest.FixtureRequest, route: Any
    ) -> None:
        """A large transfer takes the class's `route`, according to the log of the UCX inside the ranks."""
        src_memory, dst_memory = map(request.getfixturevalue, ("src_memory", "dst_memory"))
        if src_memory != dst_memory:
            raise Unavailable(f"needs one kind of memory at both ends, found {src_memory} and {dst_memory}")
        endpoint = request.getfixturevalue("ucx_endpoint") if "ucx_endpoint" in request.fixturenames else None
        require_route(suite_runner, ucx_trace, endpoint, src_memory, route)
