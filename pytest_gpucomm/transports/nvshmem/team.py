"""A team of NVSHMEM PEs, real or simulated."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

from pytest_gpucomm.channel import PeerLeft, Peers
from pytest_gpucomm.device import Buffer, Gpu, Kernel, as_buffer
from pytest_gpucomm.device.buffer import padded_size
from pytest_gpucomm.device.copies import require_equal_sizes
from pytest_gpucomm.device.kernels import GUARD
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.resource import Resource
from pytest_gpucomm.device.streams import stream_handle
from pytest_gpucomm.device.tap import Transfer
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import Arrival
from pytest_gpucomm.payload.reduction import dtype_name, itemsize
from pytest_gpucomm.payload.terms import OPS
from pytest_gpucomm.transports.nvshmem.layout import Layout
from pytest_gpucomm.transports.nvshmem.shmem import COLLECTIVES, SIGNAL_VIAS, VIAS, WORLD, Collective, Shmem, ShmemVia

_Record = TypeVar("_Record")


@dataclass
class _World:
    """The state that all teams of one test share."""

    shmem: Shmem
    device: Gpu
    peers: Peers
    layout: Layout
    heap: list[Resource] = field(default_factory=list)
    teams: list[int] = field(default_factory=list)


class Team:
    """A team of NVSHMEM PEs (processing elements, which are the ranks of the test).

    The `nvshmem_team` fixture provides the world team, and `split` creates other teams. Every `pe` argument is a PE's
    number within this team. A collective method must be called by every PE of the team.

    A method that is given a `stream` enqueues its work on that stream and returns at once. Without a `stream`, the
    method waits for the GPU's earlier work and then for its own, unless it is a get or put with `via="nbi"`.

    A symmetric buffer is a buffer from `alloc`, or a slice of one. The local buffer of a transfer may be any array on
    this PE's GPU, but it must also be symmetric if the other PE is reached over the network.

    Attributes:
        rank: This PE's number in the team.
        size: The number of PEs in the team.
        device: This PE's `Gpu`.
        gpus: The GPU number of each PE of the team.
        handle: NVSHMEM's handle of the team.
        native: nvshmem4py's bindings.
    """

    def __init__(self, world: _World, handle: int, members: range) -> None:
        self._world = world
        self._shmem = world.shmem
        self._members = members
        self.handle = handle
        self.native = world.shmem.native
        self.device = world.device
        self.rank = members.index(world.peers.rank)
        self.size = len(members)
        self.gpus = [world.layout.pes[member].gpu for member in members]

    @classmethod
    def world(cls, shmem: Shmem, device: Gpu, peers: Peers, layout: Layout) -> "Team":
        """Return the team of all PEs, for one test."""
        return cls(_World(shmem, device, peers, layout), WORLD, range(peers.size))

    def __repr__(self) -> str:
        return f"<PE {self.rank} of {self.size}>"

    def alloc(self, size: int | str, offset: int = 0) -> Buffer:
        """Allocate a buffer in the symmetric heap. This method is collective, and works only on the world team.

        Args:
            size: The size in bytes, or text such as "64MiB".
            offset: The number of bytes by which to misalign the start of the buffer.

        Returns:
            This PE's part of the symmetric buffer, with guard bytes on both sides. It is freed after the test.

        Raises:
            BadInput: This is not the world team, or the PEs passed different sizes or offsets.
            CudaError: The symmetric heap is full.
        """
        if self.handle != WORLD:
            raise BadInput("only the world team allocates; its buffers serve every team")
        nbytes, padded = padded_size(size, offset)
        if len(set(requested := self._world.peers.allgather((nbytes, offset)))) > 1:  # NVSHMEM does not check this.
            raise BadInput(f"all PEs must allocate alike, but their sizes and offsets are {requested}")
        base = self._shmem.malloc(padded)
        resource = Resource(lambda: None, [], base)  # Freeing is collective, so `close` does it.
        self._world.heap.append(resource)
        buffer = Buffer(self.device, base + GUARD + offset, nbytes, resource).guarded()
        self._world.peers.barrier()
        return buffer

    def alloc_signal(self) -> Buffer:
        """Allocate a signal or a counter. This method is collective, and works only on the world team.

        Returns:
            A symmetric buffer of one 64-bit word, which is 0 on every PE.

        Raises:
            BadInput: This is not the world team.
        """
        signal = self.alloc(8)
        signal.write(bytes(8))
        self._world.peers.barrier()
        return signal

    def free_memory(self) -> int:
        """Return the number of bytes that are free on this PE's GPU."""
        return self.device.free_memory()

    def get(self, dst: Any, src: Buffer, pe: int, *, via: str = "host", stream: Any = None) -> None:
        """Copy another PE's part of a symmetric buffer into a local buffer.

        Args:
            dst: The local buffer to write.
            src: The symmetric buffer to read on `pe`.
            pe: The PE to read from.
            via: "host" for NVSHMEM's on-stream call, "nbi" for its non-blocking form, which `quiet` completes, "kernel"
                for block transfers from a kernel, or "scalar" for single elements from a kernel.
            stream: The stream to enqueue the get on.

        Raises:
            BadInput: The sizes differ, a buffer is in the wrong memory, or `pe` or `via` is invalid.
        """
        dst, src, how = self._local_side(dst, pe), self._symmetric(src), _one_of(VIAS, via)
        with self._queue(stream, wait=how.blocking) as handle:
            started = time.perf_counter()
            self._transfer("get", dst, src, pe, how, handle)
        seconds = time.perf_counter() - started if stream is None and how.blocking else None
        arrival = Arrival(self.gpus[pe], dst.home, f"get_{via}", seconds=seconds)
        provenance.delivered(dst, arrival if self._shares_host(pe) else None, handle)

    def put(self, dst: Buffer, src: Any, pe: int, *, via: str = "host", stream: Any = None) -> None:
        """Copy a local buffer into another PE's part of a symmetric buffer.

        The data is guaranteed to have arrived only after `quiet` or `barrier`.

        Args:
            dst: The symmetric buffer to write on `pe`.
            src: The local buffer to read.
            pe: The PE to write to.
            via: "host", "nbi", "kernel" or "scalar", as for `get`.
            stream: The stream to enqueue the put on.

        Raises:
            BadInput: The sizes differ, a buffer is in the wrong memory, or `pe` or `via` is invalid.
        """
        dst, src, how = self._symmetric(dst), self._local_side(src, pe), _one_of(VIAS, via)
        with self._queue(stream, wait=how.blocking) as handle:
            self._transfer("put", dst, src, pe, how, handle)

    def label(self, buffer: Buffer, pe: int, via: str) -> None:
        """Record that the contents of a buffer came from another PE, as `Buffer.label` does for a GPU.

        If that PE is on another host, checking the buffer does not count as verifying any link of this host.

        Args:
            buffer: The local buffer that received the data.
            pe: The PE that the data came from.
            via: The name of the transfer method, for the report.

        Raises:
            BadInput: `pe` is not in the team.
        """
        buffer, is_near = as_buffer(buffer), self._shares_host(self._checked_pe(pe))
        buffer.label(self.gpus[pe] if is_near else None, via)
        if not is_near:
            provenance.delivered(buffer, None)

    def put_signal(
        self, dst: Buffer, src: Any, signal: Buffer, value: int, pe: int, *, via: str = "signal", stream: Any = None
    ) -> None:
        """Put data to another PE, and set a signal there after the data has arrived.

        Args:
            dst: The symmetric buffer to write on `pe`.
            src: The local buffer to read.
            signal: A word from `alloc_signal`.
            value: The value to store in the signal.
            pe: The PE to write to.
            via: "signal" for NVSHMEM's put-with-signal, or "fence" for a kernel that puts, fences and sets the signal.
            stream: The stream to enqueue the work on.

        Raises:
            BadInput: The sizes differ, a buffer is in the wrong memory, or `signal`, `pe` or `via` is invalid.
        """
        flag, target = self._signal_address(signal), self._members[self._checked_pe(pe)]
        dst, src, how = self._symmetric(dst), self._local_side(src, pe), _one_of(SIGNAL_VIAS, via)
        require_equal_sizes(dst, src)
        with self._queue(stream) as handle:
            if self.device.tap.passive:
                self._shmem.put_signal(dst.ptr, src.ptr, dst.nbytes, flag, value, target, how, handle)
            else:
                self._transfer("put", dst, src, pe, VIAS["host"]._replace(name=via), handle)
                self._shmem.quiet(handle)
                self._shmem.signal(flag, value, target, handle)

    def signal(self, signal: Buffer, value: int, pe: int, *, stream: Any = None) -> None:
        """Set a signal on a PE.

        Args:
            signal: A word from `alloc_signal`.
            value: The value to store.
            pe: The PE whose signal is set.
            stream: The stream to enqueue the work on.

        Raises:
            BadInput: `signal` is not one aligned symmetric 64-bit word, or `pe` is not in the team.
        """
        with self._queue(stream) as handle:
            self._shmem.signal(self._signal_address(signal), value, self._members[self._checked_pe(pe)], handle)

    def wait_signal(self, signal: Buffer, value: int, *, stream: Any = None) -> None:
        """Wait until this PE's signal is at least `value`.

        Args:
            signal: A word from `alloc_signal`.
            value: The value to wait for.
            stream: The stream that waits. Without a stream, the calling thread waits.

        Raises:
            BadInput: `signal` is not one aligned symmetric 64-bit word.
        """
        with self._queue(stream) as handle:
            self.device.tap.wait(partial(self._shmem.wait_signal, self._signal_address(signal), value, handle))

    def fetch_add(self, tickets: Any, counter: Buffer, pe: int, *, stream: Any = None) -> None:
        """Increment a counter on a PE atomically from a kernel, once for each 64-bit word of `tickets`.

        Args:
            tickets: A buffer on this PE's GPU. Each word receives the value that the counter had before one increment.
            counter: A word from `alloc_signal`.
            pe: The PE whose counter is incremented.
            stream: The stream to enqueue the kernel on.

        Raises:
            BadInput: `tickets` or `counter` is misaligned or in the wrong memory, or `pe` is not in the team.
            Unavailable: The connections between the PEs do not support atomics.
        """
        tickets, target = self._local(tickets), self._members[self._checked_pe(pe)]
        if tickets.ptr % 8:
            raise BadInput("tickets are aligned 64-bit words")
        self._world.layout.require_atomics()
        with self._queue(stream) as handle:
            self._shmem.fetch_add(tickets.ptr, tickets.nbytes // 8, self._signal_address(counter), target, handle)

    def quiet(self, *, stream: Any = None) -> None:
        """Complete this PE's earlier puts and non-blocking gets.

        Args:
            stream: The stream that waits. Without a stream, the calling thread waits.
        """
        with self._queue(stream) as handle:
            self.device.tap.wait(partial(self._shmem.quiet, handle))

    def barrier(self, *, stream: Any = None) -> None:
        """Complete this PE's earlier transfers, and wait until every PE of the team has reached the barrier.

        Args:
            stream: The stream that waits. Without a stream, the calling thread waits.
        """
        with self._queue(stream) as handle:
            self.device.tap.wait(partial(self._shmem.barrier, self.handle, handle))

    def collective(
        self,
        name: str,
        dst: Buffer,
        src: Buffer,
        dtype: str = "uint8",
        op: str | None = None,
        *,
        root: int | None = None,
        stream: Any = None,
    ) -> None:
        """Call one of NVSHMEM's collectives. Every PE's `dst` must be ready before any PE calls, as after a barrier.

        Args:
            name: NVSHMEM's name, which is "reduce", "reducescatter", "fcollect", "alltoall" or "broadcast".
            dst: The symmetric buffer for the result.
            src: The symmetric buffer with this PE's input.
            dtype: The name of the elements' type.
            op: For a reduce or a reducescatter, "sum", "max" or "min".
            root: For a broadcast, the PE that sends.
            stream: The stream to enqueue the collective on.

        Raises:
            BadInput: A buffer is not symmetric, or the sizes, `op` or `root` do not suit the collective.
            Unavailable: PEs share a GPU without MPS.
        """
        kind, dtype = _one_of(COLLECTIVES, name, "a collective"), dtype_name(dtype)
        dst, src = self._symmetric(dst), self._symmetric(src)
        dst_blocks, src_blocks = (self.size if each else 1 for each in (kind.dst_has_blocks, kind.src_has_blocks))
        count = dst.nbytes // dst_blocks // itemsize(dtype)
        nbytes = count * itemsize(dtype)
        if (dst.nbytes, src.nbytes) != (nbytes * dst_blocks, nbytes * src_blocks):
            raise BadInput(f"{dst!r} and {src!r} do not suit a {name} of {dtype} on {self.size} PEs")
        if op not in (OPS if kind.reduces else [None]) or (root is None) == (name == "broadcast"):
            raise BadInput(f"a {name} cannot take op={op!r} and root={root!r}")
        call = Collective(name, dst.ptr, src.ptr, nbytes, dtype, op, None if root is None else self._checked_pe(root))
        self._require_full_api("for a collective")
        with self._queue(stream) as handle:
            self._shmem.collective(self.handle, call, handle)

    def split(self, start: int, stride: int, size: int) -> "Team | None":
        """Create a team from evenly spaced PEs of this team. This method is collective.

        Args:
            start: The first PE of the new team.
            stride: The distance between consecutive PEs of the new team.
            size: The number of PEs in the new team.

        Returns:
            The new team, or None on a PE that is not a member.

        Raises:
            BadInput: The chosen PEs are not all in this team.
            Unavailable: PEs share a GPU without MPS.
        """
        if start < 0 or stride < 1 or size < 1 or start + (size - 1) * stride >= self.size:
            raise BadInput(f"{size} PEs from {start}, {stride} apart, do not fit in a team of {self.size}")
        self._require_full_api("to split a team")
        handle = self._shmem.split(self.handle, start, stride, size)
        if handle is None:
            return None
        self._world.teams.append(handle)
        return Team(self._world, handle, self._members[start::stride][:size])

    def kernel(self, source: str, name: str, *, collective: bool = False) -> Callable[..., None]:
        """Compile your own kernel and link it with NVSHMEM's device library.

        Args:
            source: The CUDA C++ source.
            name: The name of the kernel in `source`.
            collective: Whether to launch the kernel cooperatively, so that all its blocks are resident at once. A
                kernel that waits for other PEs needs this.

        Returns:
            A function that launches the kernel. It takes the arguments that follow the kernel in `Gpu.launch`.
        """
        kernel = Kernel(source, name, nvshmem=True, cooperative=collective)
        self._shmem.prepare(kernel)
        return partial(self.device.launch, kernel)

    def close(self) -> None:
        """Destroy the test's teams and free its symmetric buffers.

        The fixture calls this on every PE after the test.
        """
        self.device.synchronize()
        try:
            self._world.peers.barrier()
        except PeerLeft:
            return  # The rank that left reports its own failure. It would never join the collective calls below.
        while self._world.teams:
            self._shmem.destroy(self._world.teams.pop())
        while self._world.heap:
            resource = self._world.heap.pop()
            resource.release()
            self._shmem.free(resource.detail)

    def _require_full_api(self, purpose: str) -> None:
        if self._shmem.limited:
            raise Unavailable(f"needs a GPU for each PE, or MPS, {purpose}; found PEs that share a GPU without it")

    @contextmanager
    def _queue(self, stream: Any, wait: bool = True) -> Iterator[int]:
        """Yield the stream for a call. If `stream` is None and `wait` is set, synchronise before and after the call."""
        handle = stream_handle(stream, self.device.index)
        if handle is None and wait:
            self.device.synchronize()
        yield self.device.own_stream if handle is None else handle
        if handle is None and wait:
            self.device.driver.synchronize_stream(self.device.index, self.device.own_stream)

    def _transfer(self, verb: str, dst: Buffer, src: Buffer, pe: int, via: ShmemVia, stream: int) -> None:
        require_equal_sizes(dst, src)
        gets, here, there = verb == "get", self.device.number, self.gpus[pe]
        path = Arrival(there, here, f"get_{via.name}") if gets else Arrival(here, there, f"put_{via.name}")
        call = partial(self._shmem.get if gets else self._shmem.put, pe=self._members[pe], stream=stream)
        move = partial(call, via=via)
        in_order = None if via.blocking else partial(call, via=VIAS["host"])
        if dst.nbytes:
            transfer = Transfer(path, move, dst.ptr, src.ptr, dst.nbytes, self.device, stream, gets, in_order)
            self.device.tap.issue(transfer)

    def _shares_host(self, pe: int) -> bool:
        return self._world.layout.same_host(self._members[self.rank], self._members[pe])

    def _checked_pe(self, pe: int) -> int:
        if not isinstance(pe, Integral) or pe not in range(self.size):
            raise BadInput(f"this team has PEs 0 to {self.size - 1}, not {pe!r}")
        return pe

    def _local(self, array: Any) -> Buffer:
        buffer = as_buffer(array)
        if buffer.home != self.device.number:
            raise BadInput(f"PE {self.rank} uses {self.device}, so it cannot transfer {buffer!r}")
        return buffer

    def _local_side(self, array: Any, pe: int) -> Buffer:
        """Return the local buffer of a transfer. Over a network, it must be in the heap, which is registered memory."""
        buffer, other = self._local(array), self._members[self._checked_pe(pe)]
        if not self._in_heap(buffer) and not self._world.layout.is_mapped(self._members[self.rank], other):
            raise BadInput(f"PE {pe} is reached over the network, so both sides must come from nvshmem_team.alloc")
        return buffer

    def _in_heap(self, buffer: Buffer) -> bool:
        return isinstance(buffer.owner, Resource) and buffer.owner in self._world.heap

    def _symmetric(self, buffer: Buffer) -> Buffer:
        if not isinstance(buffer, Buffer) or not self._in_heap(buffer):
            raise BadInput("the remote side of a transfer must come from nvshmem_team.alloc")
        return buffer

    def _signal_address(self, signal: Buffer) -> int:
        if self._symmetric(signal).nbytes != 8 or signal.ptr % 8:
            raise BadInput("a signal or counter is one aligned 64-bit word: use nvshmem_team.alloc_signal()")
        return signal.ptr


def _one_of(choices: dict[str, _Record], name: str, what: str = "a way to make this transfer") -> _Record:
    if name not in tuple(choices):
        raise BadInput(f"{name!r} is not {what}: choose {', '.join(choices)}")
    return choices[name]
