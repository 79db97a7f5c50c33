"""Tests NVSHMEM's puts and gets on a stream, with the parts of `TransportSuite` that no other NVSHMEM test covers."""

import pytest

from pytest_gpucomm import Buffer, Stream, Sweep, Team, TransportSuite
from pytest_gpucomm.suite.selection import at_levels, only_tests

HeapPosition = tuple[int, int]  # the number of a symmetric allocation, and an offset in it


class NvshmemAdapter:
    """Queues each call on one stream, which is also the call's handle."""

    def __init__(self, team: Team) -> None:
        self._team, self.stream = team, team.device.stream()
        self._allocations: list[Buffer] = []

    def alloc(self, nbytes: int) -> Buffer:
        self._allocations.append(buffer := self._team.alloc(nbytes))
        return buffer

    def free_memory(self) -> int:
        return self._team.free_memory()

    def register(self, buf: Buffer) -> HeapPosition:
        """Return the buffer's position in the symmetric heap.

        To address a peer's buffer, a PE passes its own buffer at the same position.
        """
        number = next(number for number, each in enumerate(self._allocations) if each.owner is buf.owner)
        return number, buf.ptr - self._allocations[number].ptr

    def put(self, local: Buffer, remote: HeapPosition, peer: int) -> Stream:
        self._team.put(self._symmetric(remote, local.nbytes), local, peer, stream=self.stream)
        return self.stream

    def get(self, local: Buffer, remote: HeapPosition, peer: int) -> Stream:
        self._team.get(local, self._symmetric(remote, local.nbytes), peer, stream=self.stream)
        return self.stream

    def flush(self, peer: int) -> Stream:
        self._team.quiet(stream=self.stream)
        return self.stream

    def _symmetric(self, position: HeapPosition, nbytes: int) -> Buffer:
        number, offset = position
        return self._allocations[number][offset:][:nbytes]


_NOT_AT_QUICK = ("test_stream_order", "test_many_in_flight", "test_lifetimes", "test_long_run", "test_races")


@only_tests(*_NOT_AT_QUICK, "test_sustained", "test_huge")
@at_levels("standard", "full", tests=_NOT_AT_QUICK)
@at_levels("standard", "full", tests=["test_sustained"], unless={"operation": "get"})
@at_levels("full", tests=["test_races"])
class TestOnStream(TransportSuite):
    """Puts and gets are ordered on their stream, do not modify their source, and stay correct over a long run."""

    memory, operations = "cuda", ("put", "get")

    @pytest.fixture
    def transport(self, nvshmem_team: Team, gpu_sweep: Sweep) -> NvshmemAdapter:
        gpu_sweep.relay = None  # The team's calls already inject faults, so the sweep must not inject them again.
        return NvshmemAdapter(nvshmem_team)
