"""Libraries that get exactly one call wrong, after every slot of `test_sustained` has been used once."""

from types import SimpleNamespace

import numpy as np
import pytest
from collective.small_collectives import AllOnStream, Board, BoardSuite
from transport.small_transports import Handle, Window

from pytest_gpucomm import TransportSuite
from pytest_gpucomm.calls.checks import Checker
from pytest_gpucomm.suite.selection import only_tests

FAULTY_CALL = 9
pytestmark = [only_tests("test_sustained"), pytest.mark.gpu_ranks(2)]


def skip(dst, right, previous, monkeypatch):
    pass


def repeat(dst, right, previous, monkeypatch):
    dst[:] = previous


def flip(dst, right, previous, monkeypatch):
    dst[:] = right
    dst[1001] ^= 4


def overrun(dst, right, previous, monkeypatch):
    dst[:] = right
    np.lib.stride_tricks.as_strided(dst, (dst.size + 1,))[-1] ^= 0xFF


def late(dst, right, previous, monkeypatch):
    """The data arrives between the background check and the diagnosis."""
    check = Checker.check
    monkeypatch.setattr(Checker, "check", lambda *arguments: (np.copyto(dst, right), check(*arguments)))


@pytest.fixture(params=[skip, repeat, flip, overrun, late])
def deliver(request, gpu_group, monkeypatch):
    history = []

    def deliver(dst, right):
        history.append(right := right.copy())
        if len(history) == FAULTY_CALL and gpu_group.rank == 1:
            request.param(dst, right, history[-2], monkeypatch)
        else:
            dst[:] = right

    return deliver


class _Transport(TransportSuite):
    operations, max_size = ("get",), 4096


class TestGet(_Transport):
    @pytest.fixture
    def transport(self, gpu_group, deliver):
        window = Window(gpu_group)
        window.get = lambda local, remote, peer: deliver(local.array, window.far(local, remote, peer))
        return window


class TestSum(BoardSuite):
    operations, max_size, memory, on_stream = ("all_reduce",), 4096, "cuda", AllOnStream

    @pytest.fixture(autouse=True)
    def _faulty(self, deliver, monkeypatch):
        def all_reduce(board, dst, src, dtype, op):
            deliver(dst.array, board.reduced(src.array, dtype, op))

        monkeypatch.setattr(Board, "all_reduce", all_reduce)


class TestSumOnHost(TestSum):
    memory, on_stream = "host", None


class TestInFlight(_Transport):
    """A sound transport, whose gets move nothing until they are polled."""

    @pytest.fixture
    def transport(self, gpu_group):
        window, queue, depths = Window(gpu_group), [], []

        def get(*arguments):
            queue.append(work := lambda: Window.get(window, *arguments))
            depths.append(len(queue))
            return Handle(work, queue)

        window.get, window.progress = get, lambda: queue and queue.pop(0)()
        yield window
        assert max(depths) == 4


class _Sum(BoardSuite):
    operations, max_size = ("all_reduce", "all_gather"), 4096


class TestOnlyQueues(_Sum):
    """Sound collectives that queue their work on a stream which they do not declare, and return None."""

    memory = "cuda"

    @staticmethod
    def on_stream(board, gpu):
        del (collectives := AllOnStream(board, gpu)).stream
        return collectives


class TestClearsItsInput(_Sum):
    @staticmethod
    def on_stream(board, gpu):
        def clearing(method):
            return lambda dst, src, *more: (method(dst, src, *more), src.array[-4:].fill(0x7F))[0]

        return SimpleNamespace(all_reduce=clearing(board.all_reduce), all_gather=clearing(board.all_gather))
