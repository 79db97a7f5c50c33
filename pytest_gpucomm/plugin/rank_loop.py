"""A rank's life: it runs the tests that pytest names, and reports each phase as it ends."""

import os
import reprlib
import socket
import time
import warnings
from collections.abc import Generator
from typing import Any

import pytest

from pytest_gpucomm import posix
from pytest_gpucomm.channel import PeerLeft, Peers
from pytest_gpucomm.channel.hub import Answer
from pytest_gpucomm.channel.wire import Wire, pack
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.plugin import internals
from pytest_gpucomm.plugin.rank_collection import LazyCollection
from pytest_gpucomm.plugin.rank_reports import reported, without_addresses
from pytest_gpucomm.plugin.settings import SEAT
from pytest_gpucomm.ranks import messages
from pytest_gpucomm.ranks.job import Job, Seat
from pytest_gpucomm.ranks.messages import TEARDOWN, Order, Reported

_MAX_WARNINGS = 1000
_OUTPUT_PATIENCE = 1.0
_SCALARS = (int, float, bool, str, type(None))
_BRIEF = reprlib.Repr()
_BRIEF.maxtuple = _BRIEF.maxlist = _BRIEF.maxdict = _BRIEF.maxset = 50
_BRIEF.maxstring = _BRIEF.maxother = 1000  # an address that is cut in two would not be recognised


def take_seat(config: pytest.Config, peers: Peers, job: Job) -> Seat:
    seat = config.stash.setdefault(SEAT, Seat(peers, job))
    seat.job, seat.failed = job, False
    return seat


class RankLoop:
    def __init__(self, config: pytest.Config, wire: Wire, collection: LazyCollection) -> None:
        self._config = config
        self._wire = wire
        self._collection = collection
        self._pipes = [os.dup(1), os.dup(2)]  # tests may redirect the originals
        self._unsent = b""
        self._error: BaseException | None = None  # that of the latest report
        self._warnings: dict[messages.Warned, None] = {}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        peers = self._join()
        try:
            while isinstance(order := self._receive(), Order):
                self._obey(session, peers, order)
        except pytest.exit.Exception as stop:
            self._wire.send(messages.Exited(stop.msg, stop.returncode))
            raise
        if failure := internals.tear_down(session, None).excinfo:
            left = isinstance(failure.value, PeerLeft)
            report = {"longrepr": internals.traceback(failure)}
            self._wire.send(Reported(peers.rank, TEARDOWN, "left" if left else "failed", report, str(failure.value)))
        internals.save_coverage(self._config, last=True)
        session.testsfailed, session.testscollected = 0, 1  # so any other exit status than 0 is a fault at exit
        return True

    def _join(self) -> Peers:
        self._wire.send(messages.Hello(socket.gethostname(), posix.host_identity(), posix.limits()))
        welcome: messages.Welcome = self._receive()
        if welcome.survey:
            from pytest_gpucomm.plugin.machine import own_topology

            self._wire.send(own_topology(self._config))
        return Peers(welcome.rank, welcome.hosts, self._wire, welcome.root_address)

    def _receive(self) -> Any:
        while isinstance(message := self._wire.receive(), Answer):  # to a collective that an exception cut short
            pass
        return message

    def _report(self, message: object) -> None:
        """After all that the rank has printed so far, which pytest can then put with the right phase."""
        deadline = time.monotonic() + _OUTPUT_PATIENCE  # another thread may never stop printing
        while any(map(posix.unread, self._pipes)) and time.monotonic() < deadline:
            time.sleep(0.0001)
        self._wire.send_packed(self._unsent + pack(message))
        self._unsent = b""

    def _obey(self, session: pytest.Session, peers: Peers, order: Order) -> None:
        item = self._collection.find(session, (order.path, order.names))
        allowed = order.agreed or self._get_ready(session, item)
        take_seat(self._config, peers, order.job)
        ledger.take()
        next_parameters = None
        if allowed and not isinstance(item, str):
            item.location = order.location
            keep = item.listchain()[: -order.finished_scopes] or [session]
            self._config.hook.pytest_runtest_protocol(item=item, nextitem=keep[-1])
            internals.save_coverage(self._config)  # a later test may kill this process
            following = self._collection.find(session, (order.path, (*order.names[:-1], order.next_name)))
            if not isinstance(following, str) and all(map(_is_simple, _arguments(following).values())):
                next_parameters = _parameters(following)
        self._report(messages.Finished(ledger.take(), list(self._warnings), next_parameters))
        self._warnings.clear()

    def _get_ready(self, session: pytest.Session, item: pytest.Item | str) -> bool:
        """Whether all ranks can run the test."""
        if isinstance(item, str):
            self._wire.send(messages.Ready("", item, ""))
        else:
            leftover = internals.tear_down(session, item).excinfo
            self._wire.send(messages.Ready(_parameters(item), "", internals.traceback(leftover) if leftover else ""))
        proceed: messages.Proceed = self._receive()
        return proceed.allowed

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        seat, pid = self._config.stash[SEAT], os.getpid()
        for report in internals.run_phases(item, nextitem):
            if os.getpid() != pid:  # the test forked, and its child came back here
                os._exit(0)
            seat.failed |= not report.passed
            if report.when == "teardown" and report.passed:  # it goes with `Finished`, which saves a wake-up
                self._unsent = pack(reported(seat.peers.rank, report, None))
            else:
                self._report(reported(seat.peers.rank, report, self._error))
        return True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, object, object]:
        raised = call.excinfo
        try:
            return (yield)
        finally:  # for unittest, the error appears only now
            self._error = failure.value if (failure := raised or call.excinfo) else None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Only subtests are logged in a rank."""
        if report.failed:
            seat = self._config.stash[SEAT]
            seat.failed = True
            name = (report.head_line or "").removeprefix(report.location[2]).strip() or "(unnamed)"
            self._wire.send(reported(seat.peers.rank, report, self._error)._replace(subtest=name))

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest" and len(self._warnings) < _MAX_WARNINGS:  # pytest has its own from collection
            kind, text = warning_message.category, str(warning_message.message)
            where = warning_message.filename, warning_message.lineno
            self._warnings[messages.Warned(kind.__module__, kind.__name__, text, *where)] = None


def _arguments(item: pytest.Item) -> dict[str, object]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _is_simple(value: object) -> bool:
    """Whether its `repr` is quick, and so can run under the deadline of the test before."""
    if type(value) in (tuple, list) and isinstance(value, tuple | list):
        return all(type(each) in _SCALARS for each in value[: _BRIEF.maxtuple])
    return type(value) in _SCALARS


def _parameters(item: pytest.Item) -> str:
    return ", ".join(f"{name}={without_addresses(_BRIEF.repr(value))}" for name, value in _arguments(item).items())
