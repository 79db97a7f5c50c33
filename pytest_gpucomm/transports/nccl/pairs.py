"""NCCL exchanges between pairs of ranks, arranged so that one hung exchange does not block the others.

The calls on one communicator wait for each other, so each pair of ranks gets its own communicator.
"""

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from types import SimpleNamespace
from typing import Any

from pytest_gpucomm.device import Buffer, Stream
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.transports.group import Group
from pytest_gpucomm.transports.nccl.comm import NcclComm


class NcclPairs:
    """The adapter for the rounds between hosts. Its constructor is collective. NCCL gives each GPU its nearest NIC."""

    def __init__(self, comm: NcclComm, group: Group, partners: Sequence[int]) -> None:
        from cupy.cuda import nccl

        self._comm, self._library = comm, nccl
        own = {peer: self._library.get_unique_id() for peer in partners if peer > comm.rank}
        self._ids = own | {peer: ids[comm.rank] for peer, ids in group.fetch(own, partners).items() if peer < comm.rank}
        self._communicators: dict[int, Any] = {}
        self._queued: dict[int, Future[None]] = {}
        self._streams: dict[tuple[int, int], Stream] = {}  # by peer and buffer, so that each exchange ends by itself
        self._connected: set[int] = set()

    def exchange(self, dst: Buffer, src: Buffer, peer: int) -> SimpleNamespace:
        for earlier in set(self._communicators) - {peer}:  # Each communicator holds GPU memory.
            self.give_up(earlier)
        gpu, other = self._comm.device, int(peer > self._comm.rank)
        if (peer, dst.ptr) not in self._streams:
            self._streams[peer, dst.ptr] = gpu.stream()
        stream, queued = self._streams[peer, dst.ptr], Future[None]()
        self._queued[peer] = queued

        def queue() -> None:
            try:
                gpu.driver.make_current(gpu.index)
                if peer not in self._communicators:
                    self._communicators[peer] = self._library.NcclCommunicator(2, self._ids[peer], 1 - other)
                self._library.groupStart()
                self._communicators[peer].send(src.ptr, src.nbytes, self._library.NCCL_UINT8, other, stream.native)
                self._communicators[peer].recv(dst.ptr, dst.nbytes, self._library.NCCL_UINT8, other, stream.native)
                self._library.groupEnd()
                queued.set_result(None)
            except Exception as error:
                queued.set_exception(error)

        def is_done() -> bool:
            if not queued.done():
                return False
            queued.result()
            self._communicators[peer].check_async_error()
            if (done := stream.done()) and peer not in self._connected:
                self._connected.add(peer)
                self._record_routes()
            return done

        if peer in self._connected:
            queue()
        else:  # Connecting blocks for as long as the peer is silent.
            threading.Thread(target=queue, daemon=True).start()
        return SimpleNamespace(done=is_done)

    def give_up(self, peer: int) -> None:
        """Abort the pair's communicator, which ends its kernel. That is not safe while a call on it blocks."""
        if self._queued[peer].done() and peer in self._communicators:
            self._connected.discard(peer)
            self._communicators.pop(peer).abort()

    def close(self) -> None:
        """End the communicators."""
        for peer in list(self._communicators):
            self.give_up(peer)
        self._record_routes()

    def _record_routes(self) -> None:
        """Record the routes so far. In each pair's communicator, this process is logged as rank 0 or rank 1."""
        if log := self._comm.log:
            details = [*log.details(0), *log.details(1)]
            for detail in details:
                ledger.current.route(detail.what, detail.transport)
            ledger.current.took(*details)
            ledger.current.nic = "+".join(sorted({device for detail in details for device in detail.devices}))
