"""One GPU, seen through raw pointers and handles. Streams, copies and foreign arrays are built on it."""

import threading
import weakref
from functools import cache, cached_property, partial
from typing import Any, ClassVar

import numpy as np

from pytest_gpucomm.device.driver import Driver
from pytest_gpucomm.device.kernel import THREADS, Bytes, Kernel, host_bytes
from pytest_gpucomm.device.place import OUTPUT_WORDS, KernelOutput, Place
from pytest_gpucomm.device.resource import Release, Resource
from pytest_gpucomm.device.tap import Tap
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.units import MiB

_RESIDENT_BLOCKS = 3  # A check reads fastest with this many blocks on each multiprocessor.
_IPC_BLOCK = 2 * MiB  # CUDA packs smaller allocations into one block, and an IPC handle exposes the whole block.

_output_lock = threading.Lock()


@cache
def _output_rows(driver: Driver, device: int) -> tuple[int, KernelOutput]:
    """Allocate the rows to which kernels write their results. The rows are pinned, so the host needs no copy."""
    nbytes = _RESIDENT_BLOCKS * driver.attribute(device, "multiprocessors") * OUTPUT_WORDS * 8
    ptr = driver.alloc_pinned(device, nbytes)
    return ptr, host_bytes(ptr, nbytes).view(np.uint64).reshape(-1, OUTPUT_WORDS)


class RawGpu(Place):
    """A driver, a GPU's ordinal, and the resources that were taken from that GPU."""

    index: int
    number: int
    # If a launcher hides some GPUs from this process, this maps each CUDA ordinal to the GPU's number on the host.
    host_numbers: ClassVar[dict[int, int]] = {}

    def __init__(self, driver: Driver, index: int, topology: Topology | None = None, tap: Tap | None = None) -> None:
        self.driver = driver
        self.index = index
        self.number = self.host_numbers.get(index, index)
        self.topology = topology
        self.tap = tap or Tap()
        self._resources: weakref.WeakKeyDictionary[Resource, None] = weakref.WeakKeyDictionary()
        self._dropped: list[Release] = []

    def __str__(self) -> str:
        return f"GPU {self.number}"

    def __repr__(self) -> str:
        return f"<{'simulated ' * self.driver.simulated}{self}>"

    def alloc_raw(self, nbytes: int) -> tuple[int, object]:
        """Allocate `nbytes` with no guards. Return the address, and the resource that owns the memory."""
        ptr = self.driver.alloc(self.index, nbytes + -nbytes % _IPC_BLOCK if nbytes > MiB else nbytes)
        return ptr, self.track(partial(self.driver.free, self.index, ptr))

    def free_memory(self) -> int:
        """Return the number of bytes that are free on this GPU."""
        return self.driver.free_memory(self.index)

    def synchronize(self) -> None:
        """Wait for all work on this GPU, then free the memory and handles that nothing refers to any more."""
        # Without a context there is no work, and in exclusive-process mode another rank may hold the only one.
        if self.driver.has_context(self.index):
            self.driver.synchronize(self.index)
        while self._dropped:
            self._dropped.pop(0)()

    def run(
        self, kernel: Kernel, blocks: int, args: tuple[int, ...], stream: int | None, threads: int = THREADS
    ) -> None:
        """Queue a kernel on a stream. With no stream, run it after all earlier work and wait for it.

        The grid has `blocks` blocks of `threads` threads. `args` are the kernel's arguments, as integers.
        """
        if stream is None:
            self.driver.synchronize(self.index)
        self.driver.launch(self.index, kernel, blocks, threads, args, stream or 0)
        if stream is None:
            self.driver.synchronize(self.index)

    def run_for_output(self, kernel: Kernel, blocks: int, args: tuple[int, ...], stream: int | None) -> KernelOutput:
        """Run `kernel` as `run` does on up to `blocks` blocks, wait, and return the row that each block wrote.

        The rows start as zeros. The kernel gets their address as its first argument, before `args`.
        """
        ptr, rows = _output_rows(self.driver, self.index)
        with _output_lock:
            output = rows[:blocks]
            output.fill(0)
            self.run(kernel, len(output), (ptr, *args), stream)
            if stream is not None:
                self.driver.synchronize_stream(self.index, stream)
            return output.copy()

    def array(self, ptr: int, nbytes: int, owner: object) -> Any:
        """Return a uint8 array over the `nbytes` of GPU memory at `ptr`. The array keeps `owner` alive."""
        return self.driver.array(self.index, ptr, nbytes, owner)

    def read(self, ptr: int, nbytes: int, stream: int) -> Bytes:
        """Copy the `nbytes` at `ptr` to the host after the work on `stream`, and return the copy."""
        return self.driver.read(self.index, ptr, nbytes, stream)

    def write(self, ptr: int, data: Bytes) -> None:
        """Copy `data` from the host to the GPU address `ptr`, and wait for the copy."""
        self.driver.copy(self.index, ptr, data.ctypes.data, data.size)
        self.driver.synchronize_stream(self.index, 0)

    def link_from(self, src: int | None) -> str | None:
        """Return the link from GPU `src` to this GPU, such as `NV4`. Return None without a `src` or a topology."""
        return self.topology.link(src, self.number) if self.topology and src is not None else None

    @cached_property
    def own_stream(self) -> int:
        """The handle of the stream that is used when a call needs a stream and the caller gave none."""
        handle = self.driver.create_stream(self.index, False)
        self._own_stream_resource = self.track(partial(self.driver.destroy_stream, self.index, handle))
        return handle

    def track(self, release: Release) -> Resource:
        """Return a `Resource` for something that this GPU must release.

        `release` is called once nothing refers to the resource, or at the latest in `close`.
        """
        resource = Resource(release, self._dropped)
        self._resources[resource] = None
        return resource

    def close(self) -> None:
        """Wait for the GPU, and then release all remaining resources, newest first.

        The wait makes an error of the test's last work fail this test, and not the next test.
        """
        self.synchronize()
        for resource in reversed(list(self._resources)):
            resource.release()
        self.synchronize()
