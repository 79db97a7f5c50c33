"""The memory that calls are made on."""

import math
from collections.abc import Iterable
from contextlib import suppress

from pytest_gpucomm.calls.adapter import Adapter
from pytest_gpucomm.calls.model import Batch, LocalCall
from pytest_gpucomm.device import Buffer, Gpu, Host, Stream, as_buffer
from pytest_gpucomm.device.kernels import GUARD
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.payload.sweep import allocate
from pytest_gpucomm.transports.group import Group
from pytest_gpucomm.units import exact_size


def alignment_for(unit: int) -> int:
    """Return the alignment of the engine's buffers: a multiple of `unit` that is at least as large as a guard."""
    return math.lcm(GUARD, unit)


class CallMemory:
    """Allocates guarded buffers of one kind, "host" or "cuda". It uses the adapter's `alloc` if there is one."""

    def __init__(self, kind: str, group: Group, adapter: Adapter, unit: int = 1) -> None:
        if kind not in ("host", "cuda"):
            raise BadInput(f"memory is 'host' or 'cuda', not {kind!r}")
        self.place: Gpu | Host = group.device if kind == "cuda" else Host()
        self._adapter, self._alignment = adapter, alignment_for(unit)
        self._kept: list[Buffer] = []  # The library or a peer may still use a buffer that the engine has replaced.

    def free_memory(self) -> int:
        limits = [self.place, self._adapter.target] if self._adapter.has("free_memory") else [self.place]
        return min(each.free_memory() for each in limits)

    def free_all(self) -> None:
        """Free the buffers that did not come from the adapter. Host memory goes once nothing else refers to it."""
        self.place.synchronize()
        while self._kept:
            with suppress(BadInput):  # The adapter has shared this buffer through `cuda_ipc`, which now keeps it.
                self._kept.pop().free()

    def alloc(self, size: int, /) -> Buffer:
        margin = self._alignment
        if not self._adapter.has("alloc"):
            self._kept.append(whole := self.place.alloc(size + margin))
            return whole.carve(size, -whole.ptr % margin)
        whole = as_buffer(self._adapter.target.alloc(size + 2 * margin))
        method = f"{self._adapter.name}.alloc"
        if whole.nbytes < size + 2 * margin:
            raise BadInput(f"{method} was asked for {exact_size(size + 2 * margin)}, and gave {whole!r}")
        if whole.place.index is not None and isinstance(self.place, Host):
            raise BadInput(f"{method} gave {whole!r}: set memory = 'cuda' on the class")
        if whole.place.index is None and isinstance(self.place, Gpu) and not self.place.driver.simulated:
            raise BadInput(f"{method} gave {whole!r}, but the class says memory = 'cuda'")
        if whole.place.index is not None and not isinstance(whole.place, Gpu):
            # Another library's array comes with a `RawGpu`, which cannot create the streams that some checks need.
            if whole.place.index != self.place.index:
                raise BadInput(f"{method} gave {whole!r}, but this rank uses {self.place}")
            whole = Buffer(self.place, whole.ptr, whole.nbytes, whole.owner)
        return whole[margin : margin + size].guarded()


class ResultCopies:
    """Copies the result of each call that is made in stream order, on the same stream and right after the call.

    The checks read the copy, so they see exactly what the next kernel on that stream would have seen.
    """

    def __init__(self, gpu: Gpu, stream: Stream, batches: Iterable[Batch]) -> None:
        (self._buffer,) = allocate([gpu], max(map(self.room_for, batches)))
        self._gpu, self._stream, self._used = gpu, stream, 0

    @staticmethod
    def room_for(batch: Batch) -> int:
        """Return the bytes that the copies of a batch need, with their guards and the padding that aligns them."""
        return sum(call.span + 3 * GUARD for call in batch.calls)

    def queue(self, local: LocalCall) -> None:
        """Queue a copy of the call's outputs and their guards, and make the call's checks look at that copy."""
        if not local.outputs:
            return
        start = min(part.buffer.ptr for part in local.outputs) - GUARD
        stop = max(part.buffer.ptr + part.buffer.nbytes for part in local.outputs) + GUARD
        position = self._used + (start - self._buffer.ptr - self._used) % GUARD
        copy, self._used = self._buffer[position:][: stop - start], position + stop - start
        self._gpu.driver.copy_async(self._gpu.index, copy.ptr, start, stop - start, self._stream.native)
        originals, local.outputs = local.outputs, []
        for part in originals:
            copied = copy[part.buffer.ptr - start :][: part.buffer.nbytes]
            copied.guards = part.buffer.guards
            local.outputs.append(part._replace(buffer=copied))

    def recycle(self) -> None:
        """Let the next batch's copies overwrite those of this batch."""
        self._used = 0

    def free(self) -> None:
        self._buffer.free()
