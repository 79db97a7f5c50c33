"""The adapter through which the suites call NCCL."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import pytest

from pytest_gpucomm import Buffer, CollectiveSuite, NcclComm, Stream
from pytest_gpucomm.calls.collectives import COLLECTIVES


class NcclAdapter:
    """Queues every call on the same stream, and returns that stream as the call's handle."""

    def __init__(self, comm: NcclComm) -> None:
        self.comm, self.stream = comm, comm.device.stream()

    def send(self, buf: Buffer, peer: int) -> Stream:
        return self._queue("send", buf, peer)

    def recv(self, buf: Buffer, peer: int) -> Stream:
        return self._queue("recv", buf, peer)

    def all_gather(self, dst: Buffer, src: Buffer) -> Stream:
        return self._queue("all_gather", dst, src)

    def all_to_all(self, dst: Buffer, src: Buffer) -> Stream:
        return self._queue("all_to_all", dst, src)

    def all_to_all_v(self, dst: Buffer, src: Buffer, dst_sizes: Sequence[int], src_sizes: Sequence[int]) -> Stream:
        return self._queue("all_to_all_v", dst, src, dst_sizes, src_sizes)

    def broadcast(self, buf: Buffer, root: int) -> Stream:
        return self._queue("broadcast", buf, root)

    def all_reduce(self, dst: Buffer, src: Buffer, dtype: str, op: str) -> Stream:
        return self._queue("all_reduce", dst, src, dtype, op)

    def reduce_scatter(self, dst: Buffer, src: Buffer, dtype: str, op: str) -> Stream:
        return self._queue("reduce_scatter", dst, src, dtype, op)

    def reduce(self, dst: Buffer, src: Buffer, dtype: str, op: str, root: int) -> Stream:
        return self._queue("reduce", dst, src, dtype, op, root)

    def together(self) -> AbstractContextManager[None]:
        return self.comm.group(wait=False)

    def progress(self) -> None:
        self.comm.check_errors()

    def _queue(self, operation: str, *arguments: Any) -> Stream:
        getattr(self.comm, operation)(*arguments, stream=self.stream)
        return self.stream


class NcclSuite(CollectiveSuite):
    """The collective suite, configured with the dtypes, operations and guarantees of NCCL."""

    memory = "cuda"
    dtypes: ClassVar[tuple[str, ...]] = ("bfloat16", "float32")
    ops: ClassVar[tuple[str, ...]] = ("sum", "max", "min", "avg")
    operations: ClassVar[tuple[str, ...]] = tuple(name for name in COLLECTIVES if hasattr(NcclAdapter, name))
    in_place = graphs = True

    # NCCL's log does not say which communicator a connection belongs to, so a second communicator would confuse the
    # check of routes.
    test_subgroups = None  # type: ignore[assignment]
    test_huge = None  # `TestHuge` does this once, and not under every setting.

    @pytest.fixture
    def collectives(self, nccl_comm: NcclComm) -> NcclAdapter:
        return NcclAdapter(nccl_comm)
