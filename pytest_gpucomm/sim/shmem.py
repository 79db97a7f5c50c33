"""Simulated NVSHMEM. Each PE maps the symmetric heap of every other PE, as real NVSHMEM does within a host.

A put or a non-blocking get completes only at the next quiet, fence or barrier, as it may over a network.
"""

import itertools
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import numpy as np

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.device import Kernel
from pytest_gpucomm.device.kernel import Bytes
from pytest_gpucomm.sim.driver import SimDriver
from pytest_gpucomm.sim.queues import Work
from pytest_gpucomm.sim.refusals import refusal
from pytest_gpucomm.system.locks import host_lock
from pytest_gpucomm.transports.nvshmem.shmem import COLLECTIVES, WORLD, Collective, ShmemVia, SignalVia


class SimShmem:
    native = None

    def __init__(self, driver: SimDriver, device: int, peers: Peers, *, limited: bool) -> None:
        self._driver = driver
        self._device = device
        self._peers = peers
        self.limited = limited
        self._in_flight: list[Callable[[], None]] = []
        self._heap: dict[int, list[int]] = {}  # an allocation here -> where each PE's copy is mapped
        self._teams = {WORLD: range(peers.size)}
        self._handles = itertools.count(WORLD + 1)
        # The simulator has no network. Like real NVSHMEM, it raises no error here if a PE cannot be reached.
        numbers = driver.numbers
        near = {number for at, number in enumerate(numbers) if at == device or driver.topology.are_peers(device, at)}
        self.started = all(peers.allgather(near.issuperset(peers.allgather(numbers[device]))))
        if self.started:
            self._barrier_counts = self.malloc(8 * peers.size)  # for each PE, the barriers that it has entered
        self._barriers = [0] * peers.size

    def malloc(self, nbytes: int) -> int:
        if not self.started:
            print("simulated NVSHMEM did not start, so its first allocation ends the process", file=sys.stderr)
            os._exit(255)
        base = self._driver.alloc(self._device, nbytes)
        handles = self._peers.allgather(self._driver.export_memory(self._device, base))
        self._heap[base] = [
            base if pe == self._peers.rank else self._driver.open_memory(self._device, handle)
            for pe, handle in enumerate(handles)
        ]
        self._peers.barrier()
        return base

    def free(self, ptr: int) -> None:
        self._driver.synchronize(self._device)
        self._complete()
        for mapped in self._heap.pop(ptr):
            if mapped != ptr:
                self._driver.close_memory(self._device, mapped)
        self._peers.barrier()
        self._driver.free(self._device, ptr)

    def get(self, dst: int, src: int, nbytes: int, pe: int, via: ShmemVia, stream: int) -> None:
        def read() -> None:
            np.copyto(self._local(dst, nbytes), self._remote(src, nbytes, pe))

        self._queue(stream, read if via.blocking else partial(self._in_flight.append, read))

    def put(self, dst: int, src: int, nbytes: int, pe: int, via: ShmemVia, stream: int) -> None:
        def send() -> None:
            source = self._local(src, nbytes)  # The caller may reuse it as soon as a blocking put returns.
            data = source.copy() if via.blocking else source
            self._in_flight.append(partial(np.copyto, self._remote(dst, nbytes, pe), data))

        self._queue(stream, send)

    def put_signal(
        self, dst: int, src: int, nbytes: int, signal: int, value: int, pe: int, via: SignalVia, stream: int
    ) -> None:
        if via.fences:
            self.quiet(stream)
        self._queue(stream, lambda: np.copyto(self._remote(dst, nbytes, pe), self._local(src, nbytes)))
        self.signal(signal, value, pe, stream)

    def signal(self, signal: int, value: int, pe: int, stream: int) -> None:
        self._queue(stream, lambda: self._word(signal, pe).fill(value))

    def wait_signal(self, signal: int, value: int, stream: int) -> None:
        def wait() -> Iterator[None]:
            while self._word(signal, self._peers.rank)[0] < value:
                yield

        self._queue(stream, wait)

    def fetch_add(self, tickets: int, count: int, counter: int, pe: int, stream: int) -> None:
        def add() -> None:
            with host_lock("simulated-atomics"):
                total = self._word(counter, pe)
                self._local(tickets, 8 * count).view(np.uint64)[:] = total[0] + np.arange(count, dtype=np.uint64)
                total += count

        self._queue(stream, add)

    def quiet(self, stream: int) -> None:
        self._queue(stream, self._complete)

    def barrier(self, team: int, stream: int) -> None:
        if team != WORLD and self.limited:
            raise RuntimeError("NVSHMEM ends the process at a team's barrier where PEs share a GPU without MPS")
        me = self._peers.rank

        def arrive() -> Iterator[None]:
            for pe in self._teams[team]:
                self._barriers[pe] += 1
                self._word(self._barrier_counts + 8 * me, pe)[0] = self._barriers[pe]
            for pe in self._teams[team]:
                while self._word(self._barrier_counts + 8 * pe, me)[0] < self._barriers[pe]:
                    yield

        self.quiet(stream)
        self._queue(stream, arrive)

    def collective(self, team: int, call: Collective, stream: int) -> None:
        """Write this PE's result from every PE's source, between two barriers."""
        if self.limited:
            raise RuntimeError("NVSHMEM ends the process at a collective where PEs share a GPU without MPS")
        pes = self._teams[team]
        own_block = call.nbytes * pes.index(self._peers.rank) if COLLECTIVES[call.name].src_has_blocks else 0

        def receive() -> None:
            senders = pes if call.root is None else [pes[call.root]]
            blocks = [self._remote(call.src + own_block, call.nbytes, pe) for pe in senders]
            result = _reduced(blocks, call.dtype, call.op) if call.op else np.concatenate(blocks)
            np.copyto(self._local(call.dst, result.size), result)

        self.barrier(team, stream)
        self._queue(stream, receive)
        self.barrier(team, stream)

    def split(self, parent: int, start: int, stride: int, size: int) -> int | None:
        members = self._teams[parent][start::stride][:size]
        if self._peers.rank not in members:
            return None
        self._teams[team := next(self._handles)] = members
        return team

    def destroy(self, team: int) -> None:
        del self._teams[team]

    def prepare(self, kernel: Kernel) -> None:
        self._driver.load(self._device, kernel)

    def _complete(self) -> None:
        while self._in_flight:
            self._in_flight.pop(0)()

    def _queue(self, stream: int, work: Work) -> None:
        self._driver.announce(self._device, stream, "NVSHMEM operation")
        self._driver.submit(self._device, stream, work)

    def _local(self, ptr: int, nbytes: int) -> Bytes:
        return self._driver.reachable(self._device, ptr, nbytes)

    def _remote(self, ptr: int, nbytes: int, pe: int) -> Bytes:
        block = self._driver.space.find(ptr)
        if not block or block.base not in self._heap:
            raise refusal("NVSHMEM transfer", "ILLEGAL_ADDRESS")
        return self._local(self._heap[block.base][pe] + ptr - block.base, nbytes)

    def _word(self, ptr: int, pe: int) -> Any:
        return self._remote(ptr, 8, pe).view(np.uint64)


def _reduced(blocks: list[Any], dtype: str, op: str) -> Any:
    if dtype == "bfloat16":  # NumPy lacks this dtype, which is the upper half of a float32.
        widened = [block.view(np.uint16).astype(np.uint32) << 16 for block in blocks]
        bits = _reduced(widened, "float32", op).view(np.uint32)
        nearest = bits + np.uint32(0x7FFF) + (bits >> 16 & 1) >> 16
        return nearest.astype(np.uint16).view(np.uint8)
    combine = {"sum": np.add, "max": np.maximum, "min": np.minimum}[op]
    with np.errstate(all="ignore"):
        return reduce(combine, (block.view(dtype) for block in blocks)).view(np.uint8)
