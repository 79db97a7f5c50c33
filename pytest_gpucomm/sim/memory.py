"""Simulated GPU memory. It is real shared memory, so that ranks really share it."""

import os
import struct
from dataclasses import dataclass, field

import numpy as np

from pytest_gpucomm.device.kernel import Bytes
from pytest_gpucomm.sim.queues import observers
from pytest_gpucomm.sim.refusals import refusal
from pytest_gpucomm.system import mapped, open_descriptor_of, shareable_memory
from pytest_gpucomm.units import MiB

_HANDLE = struct.Struct("qqqq")  # process, descriptor, inode, GPU
_SPARE_BLOCKS, _LARGEST_SPARE = 8, 8 * MiB


@dataclass(eq=False)
class MemoryBlock:
    """One allocation, backed by a file descriptor that another process can map."""

    fd: int
    device: int | None  # None for pinned host memory
    kind: str = "legacy"  # or imported, vmm or pool
    reach: set[int] = field(default_factory=set)  # GPUs that were granted access
    opens: int = 1
    exported: bool = False
    chunks: dict[int, int] = field(default_factory=dict)  # of a vmm block: the address and size of each mapped part

    def __post_init__(self) -> None:
        status = os.fstat(self.fd)
        self.inode = status.st_ino
        mapping = mapped(self.fd, eagerly=status.st_size <= _LARGEST_SPARE and self.kind not in ("imported", "vmm"))
        self.data: Bytes = np.frombuffer(mapping, np.uint8)  # unmapped once no array refers to it
        self.base = self.data.ctypes.data

    @classmethod
    def new(cls, nbytes: int, device: int | None, kind: str = "legacy") -> "MemoryBlock":
        return cls(shareable_memory(nbytes), device, kind)

    @classmethod
    def opened(cls, handle: bytes, call: str, kind: str) -> "MemoryBlock":
        pid, fd, inode, device = _HANDLE.unpack(handle)
        if pid == os.getpid():
            raise refusal(call, "INVALID_CONTEXT")
        try:
            own_fd = open_descriptor_of(pid, fd)
        except OSError:
            raise refusal(call, "INVALID_HANDLE") from None
        if os.fstat(own_fd).st_ino != inode:  # The exporter has freed the memory and reused the descriptor.
            os.close(own_fd)
            raise refusal(call, "INVALID_HANDLE")
        return cls(own_fd, device, kind)

    def handle(self, number: int = 0) -> bytes:
        """Return a handle that another process can give to `opened`. The opened block has `number` as its device."""
        self.exported = True
        return _HANDLE.pack(os.getpid(), self.fd, self.inode, number)

    def part(self, ptr: int, nbytes: int) -> Bytes | None:
        """Return `nbytes` from the address `ptr`, or None if they run past the end of the block."""
        start = ptr - self.base
        return self.data[start : start + nbytes] if start + nbytes <= self.data.size else None


class AddressSpace:
    """The blocks of one process, by their addresses."""

    def __init__(self) -> None:
        self.blocks: dict[int, MemoryBlock] = {}
        self._spare: list[MemoryBlock] = []

    def allocate(self, nbytes: int, device: int) -> int:
        """Return the address of a new block.

        As on a GPU, the block may be freed memory that has not been cleared. Reusing memory is also faster.
        """
        if block := next((spare for spare in reversed(self._spare) if spare.data.size == nbytes), None):
            self._spare.remove(block)
            block.device = device
        else:
            block = MemoryBlock.new(nbytes, device)
        if observers:  # A rerun of the search for races must not find the right answer here, even if that is zero.
            block.data.fill(0xFF)
        return self.add(block)

    def add(self, block: MemoryBlock) -> int:
        self.blocks[block.base] = block
        return block.base

    def find(self, ptr: int) -> MemoryBlock | None:
        return next((each for each in list(self.blocks.values()) if 0 <= ptr - each.base < each.data.size), None)

    def at(self, base: int, call: str, *kinds: str) -> MemoryBlock:
        if base not in self.blocks or self.blocks[base].kind not in kinds:
            raise refusal(call, "INVALID_VALUE")
        return self.blocks[base]

    def remove(self, block: MemoryBlock) -> None:
        del self.blocks[block.base]
        if block.kind != "legacy" or block.exported or block.data.size > _LARGEST_SPARE:
            os.close(block.fd)
            return
        self._spare.append(block)
        if len(self._spare) > _SPARE_BLOCKS:
            os.close(self._spare.pop(0).fd)

    def used(self, device: int) -> int:
        return sum(each.data.size for each in self.blocks.values() if each.device == device and each.kind != "imported")
