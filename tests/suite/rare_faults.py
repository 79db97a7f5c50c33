"""Libraries that get exactly one call wrong, after every slot of `test_sustained` has been used once."""

import itertools
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from collective.small_collectives import AllOnStream, Board, BoardSuite
from transport.small_transports import Handle, Window

from pytest_gpucomm import Buffer, TransportSuite
from pytest_gpucomm.calls.background import HostChecks
from pytest_gpucomm.calls.checks import Checker
from pytest_gpucomm.device.raw_gpu import RawGpu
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
    ops = ("sum",)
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

    @pytest.fixture(autouse=True)
    def _frees_its_slots(self, gpu_group):
        gpu_group.device.synchronize()
        before = gpu_group.device.free_memory()
        yield
        assert gpu_group.device.free_memory() == before


class TestOwnMemory(_Sum):
    """Sound collectives whose `alloc` gives GPU memory in the form that another library's array takes."""

    memory = "cuda"

    def on_stream(self, board, gpu):
        def alloc(nbytes):
            return Buffer(RawGpu(gpu.driver, gpu.index), (whole := gpu.alloc(nbytes)).ptr, nbytes, whole.owner)

        (collectives := AllOnStream(board, gpu)).alloc = alloc
        return collectives

    @pytest.fixture(autouse=True)
    def _host_cannot_read_it(self, monkeypatch):
        monkeypatch.delattr(HostChecks, "start")  # On the simulator it could.


class TestQueuesLater(_Sum):
    """Sound collectives whose handle is done once it has queued the work on the stream."""

    memory = "cuda"

    @staticmethod
    def on_stream(board, gpu):
        def later(method):
            return lambda *arguments: SimpleNamespace(done=lambda: method(*arguments) is None)

        inner = AllOnStream(board, gpu)
        return SimpleNamespace(stream=inner.stream, **{name: later(getattr(inner, name)) for name in _Sum.operations})


class TestClearsItsInput(_Sum):
    """Sound collectives that begin to overwrite their source after some calls. `wrong_call` also has a wrong result."""

    wrong_call = None

    def on_stream(self, board, gpu):
        numbers = itertools.count(1)

        def call(method, dst, src, *more):
            method(dst, src, *more)
            src.array[-4:] = 0x7F if (number := next(numbers)) > 2 else src.array[-4:]
            dst.array[3] ^= 0x40 * (number == self.wrong_call)

        return SimpleNamespace(**{name: partial(call, getattr(board, name)) for name in _Sum.operations})


class TestClearsAndIsWrong(TestClearsItsInput):
    wrong_call = 3


class TestStrayWrite(_Transport):
    """One put changes a byte of its source, or the byte after its source, once it has delivered the right data."""

    operations = ("put",)

    @pytest.fixture(params=[100, 4096], ids=["source", "guard"])
    def transport(self, gpu_group, request):
        window, numbers = Window(gpu_group), itertools.count(1)

        def put(local, remote, peer):
            Window.put(window, local, remote, peer)
            if next(numbers) == 2 and gpu_group.rank == 0:
                np.lib.stride_tricks.as_strided(local.array, (4097,))[request.param] ^= 1

        window.put = put
        return window
