"""NVSHMEM's collectives on a stream. PEs that share a GPU need MPS for these tests."""

from typing import Any, ClassVar

import pytest

from pytest_gpucomm import Buffer, CollectiveSuite, Stream, Team
from pytest_gpucomm.suite.builtin.levels import collective_levels
from pytest_gpucomm.suite.selection import at_levels, only_tests


class NvshmemCollectives:
    """Queues each call on one stream, which is also the call's handle."""

    def __init__(self, team: Team) -> None:
        self._team, self.stream, self.alloc = team, team.device.stream(), team.alloc

    def all_reduce(self, dst: Buffer, src: Buffer, dtype: str, op: str) -> Stream:
        return self._queue("reduce", dst, src, dtype, op)

    def reduce_scatter(self, dst: Buffer, src: Buffer, dtype: str, op: str) -> Stream:
        return self._queue("reducescatter", dst, src, dtype, op)

    def all_gather(self, dst: Buffer, src: Buffer) -> Stream:
        return self._queue("fcollect", dst, src)

    def all_to_all(self, dst: Buffer, src: Buffer) -> Stream:
        return self._queue("alltoall", dst, src)

    def broadcast(self, buf: Buffer, root: int) -> Stream:
        return self._queue("broadcast", buf, buf, root=root)

    def _queue(self, *arguments: Any, root: int | None = None) -> Stream:
        self._team.barrier(stream=self.stream)  # A collective may write to a PE that has not made its call yet.
        self._team.collective(*arguments, root=root, stream=self.stream)
        return self.stream


class _Collectives(CollectiveSuite):
    memory = "cuda"
    operations = ("all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast")
    ops = ("sum", "max", "min")
    same_bits = False  # Each PE may add the terms in its own order.
    max_size: ClassVar[str] = "16MiB"  # Without NCCL or NVLS, a few blocks of threads move all the data.
    test_in_place = test_graph = test_subgroups = test_huge = None  # type: ignore[assignment]

    @pytest.fixture
    def collectives(self, nvshmem_team: Team) -> NvshmemCollectives:
        return NvshmemCollectives(nvshmem_team)


@collective_levels
@at_levels("standard", "full")
@at_levels("full", tests=["test_races", "test_sustained"])
@pytest.mark.gpu_ranks([2, "gpus"])
class TestCollectives(_Collectives):
    """The collectives are correct, and are ordered on their stream."""


@at_levels("full")
@pytest.mark.gpu_ranks(3)
@only_tests(
    "test_all_reduce", "test_reduce_scatter", "test_all_gather", "test_all_to_all", "test_broadcast", "test_values"
)
class TestMoreRanks(_Collectives):
    """The collectives are correct in more dtypes, on a number of PEs that is not a power of two."""

    dtypes = ("bfloat16", "float16", "float32", "float64", "int32", "uint64")
