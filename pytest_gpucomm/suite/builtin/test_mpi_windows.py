"""MPI's one-sided gets and puts. In the ordered tests, one rank is late in each round."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytest

from pytest_gpucomm import Buffer, Corruption, Group, Host, Sweep, TransportSuite, Unavailable
from pytest_gpucomm.calls.delays import DELAY, Holds
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.suite.builtin.mpi_adapter import Pending
from pytest_gpucomm.suite.builtin.test_mpi import MEMORIES, place_of
from pytest_gpucomm.suite.selection import at_levels, disclaimed

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm, Win

Location = tuple[int, int]  # a window's number, and a displacement in it


def one_sided_disclaimer(params: Mapping[str, Any], machine: Topology) -> str | None:
    applies = params["memory"] == "cuda" and machine.libraries.get("mpi", "").startswith("Open MPI")
    return "Open MPI does not support one-sided calls on CUDA memory" if applies else None


@contextmanager
def window_over(buffer: Buffer, world: Intracomm) -> Iterator[Win]:
    from mpi4py import MPI

    try:
        window = MPI.Win.Create(buffer.array, comm=world)
    except MPI.Exception as error:
        if buffer.home is None:
            raise
        raise Unavailable(f"needs MPI windows on CUDA memory, which are optional, found: {error}") from None
    try:
        yield window
    except Corruption:  # A sweep raises this after its last step, so the other ranks join the collective Free.
        window.Free()
        raise
    window.Free()


@disclaimed(one_sided_disclaimer)
@pytest.mark.parametrize("memory", MEMORIES)
def test_fenced_get(mpi_world: Intracomm, gpu_group: Group, gpu_sweep: Sweep, memory: str) -> None:
    """A get between two fences returns the data that the right neighbour wrote before the first fence."""
    rank, right = mpi_world.rank, (mpi_world.rank + 1) % mpi_world.size
    place = place_of(memory, gpu_group)
    # A fence that returns too early causes a failure only when a large get meets a paused process, and even then not
    # always. So the test adds several large steps and pauses.
    holds = Holds(gpu_group, gpu_sweep, mpi_world.Iprobe, count=5)
    source, target = gpu_sweep.alloc(place, place, sizes=[*gpu_sweep.payloads.sizes(), *["4MiB"] * 4], vary=True)
    with window_over(source, mpi_world) as window:
        for step in gpu_sweep:
            got = step.dst(target)
            step.payload(right).poison(got)
            if rank == step.round % mpi_world.size:
                time.sleep(DELAY)
            step.payload(rank).fill(step.src(source))
            window.Fence()
            with holds.round(step) as posted:
                window.Get(got.array, right, target=step.src_offset)
                posted()
                window.Fence()
            step.check_received(step.payload(right), got)


@disclaimed(one_sided_disclaimer)
@pytest.mark.parametrize("memory", MEMORIES)
def test_fenced_put(mpi_world: Intracomm, gpu_group: Group, gpu_sweep: Sweep, memory: str) -> None:
    """After the second fence, each rank has the data that its left neighbour put.

    The control checks the data before that fence, to show that the test can detect a missing fence.
    """
    rank, size = mpi_world.rank, mpi_world.size
    left, right = (rank - 1) % size, (rank + 1) % size
    place = place_of(memory, gpu_group)
    source, target = gpu_sweep.alloc(place, place, vary=True)
    holds = Holds(gpu_group, gpu_sweep, mpi_world.Iprobe)
    with window_over(target, mpi_world) as window:
        for step in gpu_sweep.with_control():
            mine, inbox, late = step.src(source), step.dst(target), step.round % size
            step.payload(rank).fill(mine)
            step.payload(left).poison(inbox)
            window.Fence()
            if rank == late:
                time.sleep(DELAY)
            with holds.round(step) as posted:
                window.Put(mine.array, right, target=step.dst_offset)
                posted()
                if not step.synchronized and left == late:
                    step.check(step.payload(left), inbox)
                window.Fence()
            if step.synchronized:
                step.check_received(step.payload(left), inbox)


def test_accumulates_keep_their_order(mpi_world: Intracomm, gpu_sweep: Sweep) -> None:
    """When one rank makes two MPI_REPLACE accumulates to the same location, the data of the second remains."""
    from mpi4py import MPI

    rank, size, host = mpi_world.rank, mpi_world.size, Host()
    left, right = (rank - 1) % size, (rank + 1) % size
    sizes = gpu_sweep.payloads.sizes(multiple_of=8, max="64KiB")
    older, newer, target = gpu_sweep.alloc(host, host, host, sizes=sizes, multiple_of=8, vary=True)
    with window_over(target, mpi_world) as window:
        for step in gpu_sweep:
            first, last, inbox = step.src(older), step.src(newer), step.dst(target)
            step.previous(rank).fill(first)
            step.payload(rank).fill(last)
            step.payload(left).poison(inbox)
            window.Fence()
            for source in first, last:
                window.Accumulate(source.array.view("int64"), right, target=step.dst_offset, op=MPI.REPLACE)
            window.Fence()
            step.check_received(step.payload(left), inbox)


class LockedWindows:
    """Passive-target access to windows from `MPI_Win_allocate`.

    MPI is required to support locks only on memory that it has allocated itself.
    """

    def __init__(self, world: Intracomm) -> None:
        self._world = world
        self._windows: list[Win] = []

    def alloc(self, nbytes: int) -> object:
        from mpi4py import MPI

        self._windows.append(window := MPI.Win.Allocate(nbytes, comm=self._world))
        if window.model != MPI.WIN_UNIFIED:
            raise Unavailable("needs MPI's unified memory model, found the separate one")
        window.Lock_all()
        return window.tomemory()

    def register(self, buf: Buffer) -> Location:
        self.progress()  # Make the latest local writes to the buffer visible in its window.
        memories = enumerate(window.tomemory() for window in self._windows)
        return next((i, buf.ptr - each.address) for i, each in memories if 0 <= buf.ptr - each.address < len(each))

    def put(self, local: Buffer, remote: Location, peer: int) -> Pending:
        return Pending(self._windows[remote[0]].Rput(local.array, peer, target=remote[1]))

    def get(self, local: Buffer, remote: Location, peer: int) -> Pending:
        return Pending(self._windows[remote[0]].Rget(local.array, peer, target=remote[1]))

    def flush(self, peer: int) -> None:
        for window in self._windows:
            window.Flush(peer)

    def progress(self) -> None:
        self._world.Iprobe()
        for window in self._windows:
            window.Sync()

    def close(self) -> None:
        for window in self._windows:
            window.Unlock_all()
            window.Free()


@at_levels("standard", "full")
@at_levels("full", tests=["test_sustained"])
class TestLockedWindows(TransportSuite):
    """A flush completes a put at its target. MPI guarantees no order between puts."""

    operations = ("put", "get")
    test_order = test_stream_order = test_huge = None  # type: ignore[assignment]

    @pytest.fixture
    def transport(self, mpi_world: Intracomm) -> Iterator[LockedWindows]:
        yield (windows := LockedWindows(mpi_world))
        windows.close()
