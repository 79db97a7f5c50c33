"""MPI through mpi4py, on host memory, and on CUDA memory where the library is CUDA-aware."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import pytest

from pytest_gpucomm import CollectiveSuite, Gpu, Group, Host, Payloads, Sweep, TransportSuite
from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.suite.builtin.levels import collective_levels, transport_levels
from pytest_gpucomm.suite.builtin.mpi_adapter import Datatypes, MpiAdapter, NonBlocking, Persistent, UsesMpi
from pytest_gpucomm.suite.collective import FOR_EACH_OPERATION
from pytest_gpucomm.suite.selection import at_levels, only_tests
from pytest_gpucomm.units import GiB, KiB, exact_size, rounded_size

if TYPE_CHECKING:
    from mpi4py.MPI import Intracomm

MEMORIES = ["host", "cuda"]

_NOT_AT_QUICK = ("test_all_gather", "test_all_to_all_v", "test_broadcast", "test_reduce_scatter", "test_sustained")
_MEMORY_FOR_HUGE = 18 * GiB  # Each rank has two buffers of 2 GiB, and MPI may allocate two more.


def place_of(memory: str, group: Group) -> Gpu | Host:
    return group.device if memory == "cuda" else Host()


def test_start(mpi_world: Intracomm, gpu_group: Group, gpu_payloads: Payloads) -> None:
    """MPI_Init succeeds, and a first broadcast reaches every rank."""
    data, buffer = gpu_payloads.get(), gpu_group.alloc_host(64)
    (data.poison if mpi_world.rank else data.fill)(buffer)
    mpi_world.Bcast(buffer.array)
    data.check(buffer)


@pytest.mark.parametrize("memory", MEMORIES)
@at_levels("standard", "full", tests=_NOT_AT_QUICK)
@collective_levels
class _Collectives(UsesMpi, CollectiveSuite):
    dtypes = ("int32", "float64")
    ops = ("sum", "max", "min")
    in_place = True

    def test_sendrecv(self, mpi_world: Intracomm, gpu_group: Group, gpu_sweep: Sweep, memory: str) -> None:
        """Each rank gets what its left neighbour sent, while it sends to its right."""
        left, right = ((mpi_world.rank + distance) % mpi_world.size for distance in (-1, 1))
        place = place_of(memory, gpu_group)
        source, target = gpu_sweep.alloc(place, place, vary=True)
        homes = gpu_group.allgather(place.number)
        for step in gpu_sweep:
            src, dst = step.src(source), step.dst(target)
            step.payload(mpi_world.rank).fill(src)
            step.payload(left).poison(dst)
            mpi_world.Sendrecv(src.array, right, recvbuf=dst.array, source=left)
            if gpu_group.hosts[left] == gpu_group.hosts[gpu_group.rank]:
                dst.label(homes[left], "sendrecv")
            step.check_received(step.payload(left), dst)


@pytest.mark.gpu_ranks(2)
class TestCollectives(_Collectives):
    """The collectives give correct results on two ranks."""


@at_levels("standard", "full")
@pytest.mark.gpu_ranks([3, "gpus"])
@at_levels("full", tests=(*_NOT_AT_QUICK, "test_lifetimes", "test_long_run", "test_races"))
class TestMoreRanks(_Collectives):
    """The collectives give correct results on three ranks, and on one rank for each GPU."""


@at_levels("standard", "full")
@pytest.mark.gpu_ranks(2)
@pytest.mark.parametrize("memory", ["host"])
@only_tests("test_values")
class TestValues(UsesMpi, CollectiveSuite):
    """The all-reduce is correct over the whole range of values, in the dtypes that the other classes do not test."""

    operations, ops = ("all_reduce",), ("sum", "max", "min")
    dtypes = ("int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64", "float32")


@at_levels("standard", "full")
@pytest.mark.gpu_ranks(3)
@pytest.mark.parametrize("memory", ["host"])  # Libraries that take CUDA memory often do so only in blocking calls.
@at_levels("full", tests=[test for test in FOR_EACH_OPERATION if test != "test_in_place"])
class _OtherForms(UsesMpi, CollectiveSuite):
    dtypes, in_place, max_size = ("int32",), True, "2MiB"


class TestNonBlocking(_OtherForms):
    """The non-blocking collectives give correct results."""

    adapter = NonBlocking


class TestPersistent(_OtherForms):
    """The persistent collectives give correct results, and read their input when they are started."""

    adapter = Persistent


@at_levels("full")
@pytest.mark.gpu_ranks(1)
@pytest.mark.parametrize("memory", MEMORIES)
@only_tests(*(f"test_{name}" for name in COLLECTIVES))
class TestOneRank(UsesMpi, CollectiveSuite):
    """The collectives give correct results on one rank, for which libraries have separate code."""

    dtypes = ("int32",)


@pytest.mark.gpu_ranks(2)
@pytest.mark.parametrize("memory", ["host"])
@only_tests("test_huge")
class TestHuge(CollectiveSuite):
    """A reduction of over 2 GiB is correct. Its count of elements still fits in the 31 bits that MPI 3 allows."""

    operations, dtypes, max_size = ("all_reduce", "reduce_scatter"), ("int64",), 2 * GiB + 4 * KiB

    @pytest.fixture(params=[MpiAdapter, NonBlocking], ids=["blocking", "nonblocking"])
    def collectives(self, request: pytest.FixtureRequest, mpi_world: Intracomm) -> Iterator[MpiAdapter]:
        if (free := min(mpi_world.allgather(Host().free_memory()))) < _MEMORY_FOR_HUGE:
            raise Unavailable(f"needs {exact_size(_MEMORY_FOR_HUGE)} of host memory, found {rounded_size(free)} free")
        with closing(request.param(mpi_world)) as adapter:
            yield adapter


@transport_levels
@pytest.mark.parametrize("memory", MEMORIES)
class TestMessages(UsesMpi, TransportSuite):
    """Messages with the same tag arrive in the order in which they were sent."""

    operations = ("send",)
    ordered = True


@at_levels("standard", "full")
@only_tests("test_sizes")
class TestDatatypes(TestMessages):
    """Messages arrive whole through a derived datatype that is not contiguous."""

    adapter = Datatypes
