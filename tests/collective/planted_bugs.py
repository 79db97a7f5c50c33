"""Collectives with one bug each. `test_planted_bugs.py` says which test must find it, and what it must say."""

import time
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from collective.small_collectives import ROOM, Board, BoardSuite, OnStream

from pytest_gpucomm import CudaError, Kernel
from pytest_gpucomm.device import as_buffer
from pytest_gpucomm.device.kernel import host_bytes


class Abs(Board):
    def join(self, terms, op):
        return super().join([abs(term) for term in terms], op)


class NegativeZeroFlag(Board):
    """Negative zero means "not here yet", so the wait for such a term runs out."""

    def join(self, terms, op):
        absent = np.any([(term == 0) & np.signbit(term) for term in terms], axis=0)
        return np.where(absent, np.float32("nan"), super().join(terms, op))


class HalfPrecision(Board):
    def join(self, terms, op):
        return (super().join(terms, op).view(np.uint32) & 0xFFFFE000).view(np.float32)


class MaxForMin(Board):
    def join(self, terms, op):
        return super().join(terms, "max" if op == "min" else op)


class PowerOfTwo(Board):
    def join(self, terms, op):
        return super().join(terms[: 1 << len(terms).bit_length() - 1], op)


class LostTail(Board):
    def all_reduce(self, dst, src, dtype, op):
        whole = dst.nbytes // 16 * 16
        dst.array[:whole] = self.reduced(src.array, dtype, op)[:whole]


class AlignedStores(Board):
    """A destination that is one element off a vector is taken to start at that vector."""

    def all_reduce(self, dst, src, dtype, op):
        dst.place.write(dst.ptr - (4 if dst.ptr % 16 == 4 else 0), self.reduced(src.array, dtype, op))


class Overrun(Board):
    def all_to_all(self, dst, src):
        super().all_to_all(dst, src)
        dst.place.write(dst.ptr + dst.nbytes, np.zeros(1, np.uint8))


class PadsItsSource(Board):
    """It may use its source as scratch space, but not the bytes that follow it."""

    def all_reduce(self, dst, src, dtype, op):
        super().all_reduce(dst, src, dtype, op)
        src.place.write(src.ptr, np.zeros(src.nbytes + -src.nbytes % 16, np.uint8))


class ClearsFirst(Board):
    def all_reduce(self, dst, src, dtype, op):
        if self.own == 1:
            dst.array[:] = 0
        super().all_reduce(dst, src, dtype, op)


class FirstShard(Board):
    def reduce_scatter(self, dst, src, dtype, op):
        dst.array[:] = self.reduced(src.array, dtype, op)[: dst.nbytes]


class RootZero(Board):
    def broadcast(self, buf, root):
        super().broadcast(buf, 0)


class ArrivalOrder(Board):
    def all_gather(self, dst, src):
        dst.array[:] = np.concatenate(self.exchange(src.array)[::-1])


class EvenParts(Board):
    """It takes each part to start where its share of the buffer would, as far as the part then fits."""

    def starts(self, sizes):
        return np.minimum(np.arange(len(sizes)) * (sum(sizes) // len(sizes)), sum(sizes) - np.array(sizes))


class NothingToSend(Board):
    """A rank with nothing to send forgets that it has something to receive."""

    def all_to_all_v(self, dst, src, dst_sizes, src_sizes):
        before = dst.array.copy()
        super().all_to_all_v(dst, src, dst_sizes, src_sizes)
        if not src.nbytes:
            dst.array[:] = before


class ReusedScratch(Board):
    """It lacks the second barrier, so a rank posts its next terms while others still read these."""

    def exchange(self, data):
        self.post(data)
        return [self.posts[rank, : data.size].copy() for rank in self.ranks]


class RootRunsAhead(Board):
    """The root takes turns between two places, and never asks whether they have been read."""

    calls = 0

    def broadcast(self, buf, root):
        self.calls += 1
        place = self.posts[root, self.calls % 2 * ROOM // 2 :][: buf.nbytes]
        if self.rank == root:
            place[:], self.arrivals[root] = buf.array, self.calls
            time.sleep(0.001)  # Only a late rank then falls behind.
        while self.arrivals[root] < self.calls:
            time.sleep(0.0001)
        buf.array[:] = place


class Neighbours(Board):
    """It takes a subgroup to be ranks that are next to each other."""

    def subgroup(self, ranks):
        first = self.rank // len(ranks) * len(ranks)
        return Board(self.file, self.rank, self.size, range(first, first + len(ranks)), number=1)


class _OnTheHost(OnStream):
    def wait_unless_capturing(self):
        with suppress(CudaError):
            self.stream.synchronize()


class CapturedInputs(_OnTheHost):
    """It copies its input on the host when called, so a graph holds that copy."""

    def all_reduce(self, dst, src, dtype, op):
        self.wait_unless_capturing()
        staged = src.array.copy()
        return self.launch(dst, lambda: self.board.reduced(staged, dtype, op))


class NotOnTheStream(_OnTheHost):
    def all_reduce(self, dst, src, dtype, op):
        self.wait_unless_capturing()
        self.board.all_reduce(dst, src, dtype, op)


class SideStream(OnStream):
    """It runs on a second stream. With both waits it is correct."""

    waits_for_input = joins = True

    def launch(self, dst, result):
        side = self.gpu.stream()
        if self.waits_for_input:
            side.wait(self.stream.record())
        self.gpu.launch(Kernel("", "all_reduce", lambda memory: np.copyto(dst.array, result())), stream=side)
        if self.joins:
            self.stream.wait(side.record())
        return self.stream


class NeverJoins(SideStream):
    waits_for_input = joins = False


class ReadsEarly(OnStream):
    """It runs as soon as it is called, before the stream has written its input."""

    def launch(self, dst, result):
        early = result()
        return super().launch(dst, lambda: early)


class OneScratchBuffer(OnStream):
    """Each call stages its input in the same buffer, and is reduced only when its handle is polled."""

    def all_reduce(self, dst, src, dtype, op):
        self.stream.synchronize()
        self.scratch[: src.nbytes] = src.array

        def done():
            self.launch(dst, lambda: self.board.reduced(self.scratch[: src.nbytes], dtype, op)).synchronize()
            return True

        return SimpleNamespace(done=done)

    scratch = np.zeros(ROOM, np.uint8)


class WrongFromOneToThree(Board):
    """Only rank 3 gets a wrong term, and only from rank 1."""

    def read(self):
        terms = super().read()
        if self.rank == 3:
            self.damage(terms[1])
        return terms

    def damage(self, term):
        term[:] = 0


class FlipsFromOneToThree(WrongFromOneToThree):
    def damage(self, term):
        term[2] ^= 0x40


class AddsFromItself(Board):
    def join(self, terms, op):
        return super().join(terms[self.own :] + terms[: self.own], op)


class RootIsZero(Board):
    def scatter(self, dst, src, root):
        super().scatter(dst, src, 0)


class CachesItsInput(Board):
    """Like a persistent request that reads its input only once, it knows a call by its address and size."""

    def gather(self, dst, src, root):
        copies = vars(self).setdefault("copies", {})
        parts = self.exchange(copies.setdefault((src.ptr, src.nbytes), src.array.copy()))
        dst.array[:] = np.concatenate(parts)


class NarrowCounter(Board):
    """The count of barriers that a rank waits for has 8 bits."""

    def barrier(self):
        self.arrivals[self.rank] += 1
        while self.arrivals[self.ranks].min() < self.arrivals[self.rank] and self.arrivals[self.rank] % 256 != 255:
            time.sleep(0.0002)


class GatherSkipsItsLastBarrier(Board):
    """Its all-gather first waits for the others, and so is safe after itself, but not before an all-to-all."""

    def all_gather(self, dst, src):
        self.barrier()
        self.post(src.array)
        time.sleep(0.005 * self.own)
        dst.array[:] = np.concatenate([self.posts[rank, : src.nbytes] for rank in self.ranks])


class OnArrays(Board):
    def broadcast(self, buf, root):
        buf[...] = self.exchange(self.elements(buf))[root].reshape(buf.shape)

    def elements(self, array):
        return array.reshape(-1)


class TakesArraysForContiguous(OnArrays):
    def elements(self, array):
        return np.lib.stride_tricks.as_strided(array, (array.size,), (1,))


class FreesItsWorkspace(OnStream):
    """A larger call replaces the workspace, whose address a captured kernel still has."""

    workspace = np.empty(0, np.uint8)

    def all_reduce(self, dst, src, dtype, op):
        if self.workspace.size < src.nbytes:
            self.workspace = np.empty(src.nbytes, np.uint8)
        staged = host_bytes(self.workspace.ctypes.data, src.nbytes)

        def result():
            staged[:] = src.view(np.uint8)
            return self.board.reduced(staged, dtype, op)

        return self.launch(as_buffer(dst), result)


class IgnoresTransposition(Board):
    """It takes the elements of a matrix in the order in which they lie in memory."""

    def all_reduce(self, dst, src, dtype, op):
        terms, sums = (each.T.reshape(-1) if each.flags.f_contiguous else each for each in (src, dst))
        sums[...] = self.reduced(terms.flatten().view(np.uint8), dtype, op).view(dtype).reshape(sums.shape)


class OnItsOwnArrays(OnArrays):
    """It takes only arrays that lie in the memory which it has allocated."""

    def alloc(self, nbytes):
        vars(self).setdefault("pools", []).append(pool := np.zeros(nbytes, np.uint8))
        return pool

    def elements(self, array):
        assert any(np.may_share_memory(array, pool) for pool in self.pools)
        return super().elements(array)


class MaxIsSumAtRootZero(Board):
    def reduce(self, dst, src, dtype, op, root):
        super().reduce(dst, src, dtype, op if root else "sum", root)


class ClampsInOneRange(Board):
    """Its algorithm for middle sizes replaces NaN and infinity."""

    def join(self, terms, op):
        result = super().join(terms, op)
        return np.nan_to_num(result) if 20_000 < result.nbytes < 100_000 else result


def suite(base=BoardSuite, **attributes):
    return type("Test", (base,), attributes)


class _Gpu(BoardSuite):
    memory, graphs = "cuda", True


TestAbs = suite(board=Abs)
TestNegativeZeroFlag = suite(board=NegativeZeroFlag)
TestHalfPrecision = suite(board=HalfPrecision)
TestMaxForMin = suite(board=MaxForMin)
TestPowerOfTwo = suite(board=PowerOfTwo, ops=("sum",))
TestLostTail = suite(board=LostTail)
TestAlignedStores = suite(board=AlignedStores)
TestOverrun = suite(board=Overrun)
TestPadsItsSource = suite(board=PadsItsSource)
TestClearsFirst = suite(board=ClearsFirst, ops=("sum",))
TestFirstShard = suite(board=FirstShard)
TestRootZero = suite(board=RootZero)
TestArrivalOrder = suite(board=ArrivalOrder)
TestEvenParts = suite(board=EvenParts)
TestNothingToSend = suite(board=NothingToSend)
TestReusedScratch = suite(board=ReusedScratch, ops=("sum",))
TestRootRunsAhead = suite(board=RootRunsAhead, max_size=ROOM // 2)
TestNeighbours = pytest.mark.gpu_ranks(4)(suite(board=Neighbours, ops=("sum",)))
TestCapturedInputs = suite(_Gpu, on_stream=CapturedInputs)
TestNotOnTheStream = suite(_Gpu, on_stream=NotOnTheStream)
TestSideStream = suite(_Gpu, on_stream=SideStream)
TestNeverJoins = suite(_Gpu, on_stream=NeverJoins)
TestReadsEarly = suite(_Gpu, on_stream=ReadsEarly)
TestOneScratchBuffer = suite(_Gpu, on_stream=OneScratchBuffer)
# NumPy caches freed blocks of less than 1 KiB, as a GPU library's allocator does.
TestFreesItsWorkspace = suite(_Gpu, on_stream=FreesItsWorkspace, arrays="numpy", max_size=1000)
TestWrongFromOneToThree = pytest.mark.gpu_ranks(4)(suite(_Gpu, board=WrongFromOneToThree, ops=("sum",)))
TestFlipsFromOneToThree = pytest.mark.gpu_ranks(4)(suite(_Gpu, board=FlipsFromOneToThree, ops=("sum",)))
TestAddsFromItself = suite(board=AddsFromItself, ops=("sum",))
TestMayDiffer = suite(TestAddsFromItself, same_bits=False)
TestRootIsZero = suite(board=RootIsZero)
TestCachesItsInput = suite(board=CachesItsInput)
TestNarrowCounter = suite(board=NarrowCounter, ops=("sum",))
TestMixedUp = suite(board=GatherSkipsItsLastBarrier, operations=("all_gather", "all_to_all"))
TestOnArrays = suite(board=OnArrays, arrays="numpy", strided=True)
TestIgnoresTransposition = suite(TestOnArrays, board=IgnoresTransposition)
TestOnItsOwnArrays = suite(TestOnArrays, board=OnItsOwnArrays)
TestMaxIsSumAtRootZero = suite(board=MaxIsSumAtRootZero, ops=("sum", "max"))
TestClampsInOneRange = suite(board=ClampsInOneRange, ops=("sum",), sizes=lambda self, payloads: [50_000])
TestTakesArraysForContiguous = suite(TestOnArrays, board=TakesArraysForContiguous)


class NoOp:
    def all_reduce(self, dst, src, dtype):
        pass


class ReturnsResult(Board):
    def all_reduce(self, dst, src, dtype, op):
        return 42


class NoSubgroup(Board):
    def subgroup(self, ranks):
        pass


class _Given(BoardSuite):
    @pytest.fixture
    def collectives(self):
        return self.given


TestNoMethods = suite(_Given, given=None)
TestNoOp = suite(_Given, given=NoOp())
TestNamesWhatItLacks = suite(_Given, given=NoOp(), operations=("broadcast",))
TestMisspelt = suite(operations=("allreduce",))
TestReturnsResult = suite(board=ReturnsResult)
TestNoSubgroup = suite(board=NoSubgroup)
TestNoStream = suite(_Gpu)
TestProduct = suite(ops=("prod",))
TestComplex = suite(dtypes="complex64")
TestTiny = suite(max_size=4)
TestDeviceMemory = suite(memory="gpu")
