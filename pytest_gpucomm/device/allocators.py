"""Allocates three kinds of memory that do not come from `cuMemAlloc`.

They are memory from a pool, chunks that are mapped with CUDA's virtual memory management, and host memory that is
pinned with `cuMemHostRegister`. The driver has a separate code path for each kind, so each can have its own faults.

`cuCtxEnablePeerAccess` has no effect on a pool or on mapped chunks. The functions here therefore give the peer GPUs
access when they allocate the memory.
"""

import mmap
from collections.abc import Sequence
from functools import partial

import numpy as np

from pytest_gpucomm.device.buffer import Buffer, padded_size
from pytest_gpucomm.device.driver import Driver, HandleType
from pytest_gpucomm.device.gpu import Gpu, Host
from pytest_gpucomm.device.kernels import GUARD
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.resource import Resource

MAX_CHUNKS = 8


class MappedRange:
    """One range of virtual addresses, with a chunk of physical memory mapped to each equal part of it.

    PyTorch's expandable segments are built in this way. The range owns the handles in `chunks`.

    Args:
        device: The ordinal of the GPU that maps the range.
        peers: The ordinals of the other GPUs that get access to the range.
    """

    def __init__(
        self,
        driver: Driver,
        device: int,
        chunks: Sequence[int],
        chunk_size: int,
        handle_type: HandleType,
        peers: Sequence[int] = (),
    ) -> None:
        self.handle_type = handle_type
        self.chunks, self.chunk_size, self.nbytes = list(chunks), chunk_size, len(chunks) * chunk_size
        self._driver, self._device, self._users = driver, device, [device, *peers]
        self.base = driver.vmm_reserve(device, self.nbytes)
        self._map()

    @classmethod
    def allocate(
        cls, gpu: Gpu, nbytes: int, handle_type: HandleType, max_chunks: int, peers: Sequence[int] = ()
    ) -> "MappedRange":
        """Return a range of at least `nbytes` of new memory, in as many chunks as `max_chunks` and the GPU allow."""
        driver, device = gpu.driver, gpu.index
        granule = driver.vmm_granularity(device, handle_type)
        chunk_size = -(-nbytes // (granule * max_chunks)) * granule
        chunks: list[int] = []
        try:
            chunks.extend(driver.vmm_create(device, chunk_size, handle_type) for _ in range(0, nbytes, chunk_size))
            return cls(driver, device, chunks, chunk_size, handle_type, peers)
        except BaseException:
            for chunk in chunks:
                driver.vmm_release(device, chunk)
            raise

    def tracked_by(self, gpu: Gpu) -> Resource:
        """Return the resource that frees the range. Its `detail` is the range."""
        resource = gpu.track(self._free)
        resource.detail = self
        return resource

    def rotate(self) -> None:
        """Move each chunk to the next part of the range, so that every address maps to different memory."""
        self._unmap()
        self.chunks.insert(0, self.chunks.pop())
        self._map()

    def _map(self) -> None:
        for position, chunk in enumerate(self.chunks):
            self._driver.vmm_map(self._device, self.base + position * self.chunk_size, self.chunk_size, chunk)
        for device in self._users:
            self._driver.vmm_set_access(device, self.base, self.nbytes)

    def _unmap(self) -> None:
        for device in self._users:  # Unlike `cuMemFree`, `cuMemUnmap` does not wait for the work that uses the memory.
            self._driver.synchronize(device)
        for start in range(self.base, self.base + self.nbytes, self.chunk_size):
            self._driver.vmm_unmap(self._device, start, self.chunk_size)

    def _free(self) -> None:
        self._unmap()
        self._driver.vmm_unreserve(self._device, self.base, self.nbytes)
        for chunk in self.chunks:
            self._driver.vmm_release(self._device, chunk)


def mapped_range(buffer: Buffer) -> MappedRange | None:
    """Return the range that a buffer is a part of, or None if the buffer is in another kind of memory."""
    detail = getattr(buffer.owner, "detail", None)
    return detail if isinstance(detail, MappedRange) else None


def alloc_mapped(gpu: Gpu, size: int, peers: Sequence[int] = ()) -> Buffer:
    """Return a guarded buffer in a range of several chunks, which the GPUs with the ordinals `peers` can reach."""
    mapped = MappedRange.allocate(gpu, padded_size(size, 0)[1], "none", MAX_CHUNKS, peers)
    return _new_buffer(gpu, mapped.base, size, mapped.tracked_by(gpu))


def remap(buffer: Buffer) -> None:
    """Put other physical memory behind every address of a buffer in a `MappedRange`. The buffer's content is lost."""
    mapped = mapped_range(buffer)
    assert mapped
    mapped.rotate()
    provenance.cleared(buffer)
    if buffer.guards:
        buffer.guarded()


def alloc_pooled(gpu: Gpu, size: int, peers: Sequence[int] = ()) -> Buffer:
    """Return a guarded buffer from a new memory pool, which the GPUs with the ordinals `peers` can reach."""
    driver, device = gpu.driver, gpu.index
    pool = driver.pool_create(device, "none")
    try:
        for peer in peers:
            driver.pool_set_access(peer, pool, True)
        base = driver.pool_alloc(device, pool, padded_size(size, 0)[1])
    except BaseException:
        destroy_pool(driver, device, pool, peers)
        raise

    def free() -> None:
        for user in device, *peers:  # For a pool's memory, `cuMemFree` does not wait for the work that uses it.
            driver.synchronize(user)
        driver.free(device, base)
        destroy_pool(driver, device, pool, peers)

    return _new_buffer(gpu, base, size, gpu.track(free))


def destroy_pool(driver: Driver, device: int, pool: int, peers: Sequence[int]) -> None:
    """Take the pool's access away from these GPUs, none of which may hold its memory, and destroy the pool.

    The driver reuses the handles of pools, and a new pool inherits the access that its handle's last pool had granted.
    """
    for peer in peers:
        driver.pool_set_access(peer, pool, False)
    driver.pool_destroy(device, pool)


def alloc_registered(gpu: Gpu, size: int) -> Buffer:
    """Return a guarded buffer of zeroed host memory that this process mapped and `cuMemHostRegister` then pinned."""
    _, padded = padded_size(size, 0)
    pages = np.frombuffer(mmap.mmap(-1, padded + -padded % mmap.PAGESIZE, access=mmap.ACCESS_COPY), np.uint8)
    gpu.driver.register_host(gpu.index, pages.ctypes.data, pages.size)
    resource = gpu.track(partial(_unregister, gpu.driver, gpu.index, pages))
    provenance.cleared(buffer := Buffer(Host(), pages.ctypes.data + GUARD, size, resource))
    return buffer.guarded()


def _unregister(driver: Driver, device: int, pages: np.ndarray) -> None:
    driver.unregister_host(device, pages.ctypes.data)


def _new_buffer(gpu: Gpu, base: int, size: int, resource: Resource) -> Buffer:
    provenance.allocated(buffer := Buffer(gpu, base + GUARD, size, resource))
    return buffer.guarded()
