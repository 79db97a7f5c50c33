"""Collectives through shared memory, as small as they can be and still right. `planted_bugs.py` breaks them."""

import time
from functools import partial

import numpy as np
import pytest

from pytest_gpucomm import CollectiveSuite, Kernel
from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.suite.selection import only_tests

JOIN = {"sum": np.add, "max": np.maximum, "min": np.minimum}
ROOM = 2**17  # for each rank's part of a call
GROUPS = 8


class Board:
    """Each rank posts its bytes, waits for the others, reads theirs, and waits until its own have been read."""

    def __init__(self, file, rank, size, ranks=None, number=0):
        self.file, self.rank, self.size, self.ranks = file, rank, size, list(ranks or range(size))
        self.own = self.ranks.index(rank) if rank in self.ranks else None
        rows = np.memmap(file, np.uint8, shape=(GROUPS, size, 16 + ROOM)).view(np.ndarray)[number]
        self.arrivals, self.lengths = rows[:, :16].view(np.int64).T
        self.posts = rows[:, 16:]
        self.subgroups = 0

    def barrier(self):
        self.arrivals[self.rank] += 1
        while self.arrivals[self.ranks].min() < self.arrivals[self.rank]:
            time.sleep(0.0002)

    def post(self, data):
        self.posts[self.rank, : data.size], self.lengths[self.rank] = data, data.size
        self.barrier()

    def read(self):
        return [self.posts[rank, : self.lengths[rank]].copy() for rank in self.ranks]

    def exchange(self, data):
        self.post(data)
        parts = self.read()
        self.barrier()
        return parts

    def join(self, terms, op):
        with np.errstate(all="ignore"):
            return self.join(terms, "sum") / len(terms) if op == "avg" else JOIN[op].reduce(terms, dtype=terms[0].dtype)

    def reduced(self, data, dtype, op):
        return self.join([part.view(dtype) for part in self.exchange(data)], op).view(np.uint8)

    def all_reduce(self, dst, src, dtype, op):
        dst.array[:] = self.reduced(src.array, dtype, op)

    def reduce_scatter(self, dst, src, dtype, op):
        dst.array[:] = np.split(self.reduced(src.array, dtype, op), len(self.ranks))[self.own]

    def broadcast(self, buf, root):
        buf.array[:] = self.exchange(buf.array)[root]

    def all_gather(self, dst, src):
        dst.array[:] = np.concatenate(self.exchange(src.array))

    def reduce(self, dst, src, dtype, op, root):
        result = self.reduced(src.array, dtype, op)
        if self.own == root:
            dst.array[:] = result

    def gather(self, dst, src, root):
        parts = self.exchange(src.array)
        if self.own == root:
            dst.array[:] = np.concatenate(parts)

    def scatter(self, dst, src, root):
        dst.array[:] = np.split(self.exchange(src.array)[root], len(self.ranks))[self.own]

    def all_to_all(self, dst, src):
        dst.array[:] = np.concatenate([np.split(part, len(self.ranks))[self.own] for part in self.exchange(src.array)])

    def all_to_all_v(self, dst, src, dst_sizes, src_sizes):
        starts = [part.view(np.int64)[self.own] for part in self.exchange(self.starts(src_sizes).view(np.uint8))]
        parts = zip(self.exchange(src.array), starts, dst_sizes, strict=True)
        dst.array[:] = np.concatenate([part[start : start + size] for part, start, size in parts])

    def starts(self, sizes):
        return np.cumsum([0, *sizes[:-1]], dtype=np.int64)

    def subgroup(self, ranks):
        self.subgroups += 1
        return type(self)(self.file, self.rank, self.size, ranks, self.subgroups)


class OnStream:
    """An all-reduce as one kernel on the simulator, which a graph can capture."""

    def __init__(self, board, gpu):
        self.board, self.gpu, self.stream = board, gpu, gpu.stream()

    def all_reduce(self, dst, src, dtype, op):
        return self.launch(dst, lambda: self.board.reduced(src.array, dtype, op))

    def launch(self, dst, result):
        self.gpu.launch(Kernel("", "all_reduce", lambda memory: np.copyto(dst.array, result())), stream=self.stream)
        return self.stream


class AllOnStream:
    """Every collective as one kernel on the simulator."""

    def __init__(self, board, gpu):
        self.stream = stream = gpu.stream()
        for name in COLLECTIVES:
            setattr(self, name, partial(self.launch, gpu, stream, getattr(board, name)))

    def launch(self, gpu, stream, method, *arguments):
        gpu.launch(Kernel("", "collective", lambda memory: method(*arguments)), stream=stream)


class BoardSuite(CollectiveSuite):
    max_size = ROOM
    ops = ("sum", "max", "min")
    in_place = True
    board = Board
    on_stream = None

    @pytest.fixture
    def collectives(self, gpu_group, tmp_path):
        file = gpu_group.broadcast(tmp_path / "board")
        if gpu_group.rank == 0:
            np.memmap(file, np.uint8, "w+", shape=GROUPS * gpu_group.size * (16 + ROOM))
        gpu_group.barrier()
        board = self.board(file, gpu_group.rank, gpu_group.size)
        return self.on_stream(board, gpu_group.device) if self.on_stream else board


class TestBoard(BoardSuite):
    ops = (*BoardSuite.ops, "avg")


@pytest.mark.gpu_ranks(2)
class TestOnStream(BoardSuite):
    memory = "cuda"
    operations = ("all_reduce",)
    dtypes = ("float16", "int8")
    granularity = 16
    graphs = True
    on_stream = OnStream

    def test_all_reduce(self, suite_runner, gpu_group):
        """The suite frees its buffers at the end, so that an idle rank holds no GPU memory."""
        used = partial(gpu_group.device.driver.space.used, gpu_group.device.index)
        before = used()
        super().test_all_reduce(suite_runner)
        assert used() <= before


@pytest.mark.gpu_ranks(2)
@only_tests("test_stream_order", "test_mixed")
class TestEveryOperationQueued(BoardSuite):
    memory, on_stream = "cuda", AllOnStream
