"""The GPU and the host as tests use them: they allocate buffers, and the GPU copies and launches kernels."""

import struct
from functools import partial
from typing import Any

import numpy as np

from pytest_gpucomm.device import copies, kernels
from pytest_gpucomm.device.buffer import Buffer, alloc_guarded, padded_size
from pytest_gpucomm.device.foreign import as_buffer
from pytest_gpucomm.device.kernel import THREADS, Kernel, host_bytes
from pytest_gpucomm.device.place import RawHost
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.raw_gpu import RawGpu
from pytest_gpucomm.device.streams import Event, Stream, stream_handle
from pytest_gpucomm.errors import BadInput

MAX_DELAY = 60


class Host(RawHost):
    """The host's pageable memory. Use it wherever a test takes a `Gpu` to allocate from."""

    def alloc(self, size: int | str, offset: int = 0) -> Buffer:
        """Return a buffer of zeroed host memory, with guard bytes on both sides.

        Args:
            size: A number of bytes, or text such as "4MiB".
            offset: The buffer starts this many bytes past a multiple of 256.

        Raises:
            BadInput: `size` is not a valid size, or `offset` is negative.
        """
        return alloc_guarded(self, size, offset)


class Gpu(RawGpu):
    """One GPU, real or simulated. The `gpu_device` and `gpu_pair` fixtures provide it.

    Whatever a fixture's GPU allocates is freed after the test. Where a method takes a stream, the stream may be a
    `Stream` of this package, or a stream of CuPy, PyTorch or cuda.core. Any method raises `CudaError` if the driver
    fails.

    Attributes:
        index: The GPU's CUDA ordinal in this process.
        number: The number by which results and the host's other ranks know the GPU. It differs from `index` only if a
            launcher shows each rank a part of the host's GPUs.
    """

    def alloc(self, size: int | str, offset: int = 0) -> Buffer:
        """Return a buffer in this GPU's memory, with guard bytes on both sides. Its content is undefined.

        Args:
            size: A number of bytes, or text such as "4MiB".
            offset: The buffer starts this many bytes past a multiple of 256.

        Raises:
            BadInput: `size` is not a valid size, or `offset` is negative.
            CudaError: The GPU is out of memory.
        """
        return alloc_guarded(self, size, offset)

    def alloc_pinned(self, size: int | str, offset: int = 0) -> Buffer:
        """Return a guarded buffer of zeroed, pinned host memory, which the kernels of every GPU can reach.

        The arguments and the errors are those of `alloc`.
        """
        nbytes, padded = padded_size(size, offset)
        base = self.driver.alloc_pinned(self.index, padded)
        host_bytes(base, padded).fill(0)
        owner = self.track(partial(self.driver.free_pinned, self.index, base))
        provenance.cleared(buffer := Buffer(Host(), base + kernels.GUARD + offset, nbytes, owner))
        return buffer.guarded()

    def stream(self, blocking: bool = False) -> Stream:
        """Return a new stream on this GPU.

        Args:
            blocking: Whether the stream and the legacy default stream wait for each other.
        """
        return Stream(self, blocking)

    def event(self, interprocess: bool = False) -> Event:
        """Return a new event on this GPU.

        Args:
            interprocess: Whether the event can be given to `cuda_ipc.share_event`.
        """
        return Event(self, self.driver.create_event(self.index, interprocess), interprocess)

    def delay(self, seconds: float, stream: Any = None) -> None:
        """Run a kernel that only spins, so that later work on the stream is held up and a race has time to show.

        Args:
            seconds: How long the kernel spins.
            stream: The stream on which to queue the kernel. Without a stream, the call waits for the kernel.

        Raises:
            BadInput: `seconds` is negative or above 60.
        """
        if not 0 <= seconds <= MAX_DELAY:
            raise BadInput(f"a delay lasts 0 to {MAX_DELAY} seconds, not {seconds!r}")
        self.launch(kernels.delay, int(seconds * 1e9), threads=1, stream=stream)

    def copy(self, dst: Any, src: Any, via: str = "memcpy", stream: Any = None) -> None:
        """Copy `src` to `dst`. Each may be in this GPU's memory, in memory that it has imported, or in host memory.

        Args:
            dst: A buffer, or a contiguous CuPy, PyTorch or NumPy array.
            src: A buffer or array of the same size.
            via: memcpy, memcpy_async or batch for one of CUDA's copy calls; push, pull or tma for a kernel.
            stream: The stream on which to queue the copy. Without a stream, the call waits for the copy.

        Raises:
            BadInput: The sizes differ, or `via` is unknown.
            Unavailable: The GPU or the driver lacks that mechanism, so the test skips.
        """
        copies.copy(self, as_buffer(dst), as_buffer(src), _local_via(via), stream_handle(stream, self.index))

    def copy_many(self, dst: Buffer, src: Buffer, shapes: Any, via: str = "memcpy_async", threads: int = 1) -> None:
        """Start many copies from the buffer `src` to the buffer `dst`, in no set order, and wait for all of them.

        Args:
            shapes: A `(dst_offset, src_offset, size)` for each copy.
            via: The mechanism, as for `copy`.
            threads: The number of host threads, from 1 to 64, that issue the copies at the same time. Each thread has
                a stream of its own, unless `via` is a call that takes no stream, such as memcpy.

        Raises:
            BadInput: A shape is empty or is not inside both buffers, or `via` or `threads` is invalid.
            Unavailable: The GPU or the driver lacks that mechanism, so the test skips.
        """
        copies.copy_many(self, dst, src, shapes, _local_via(via), threads=threads)

    def load(self, *loaded: Kernel) -> None:
        """Compile and load kernels now.

        Otherwise a kernel is loaded at its first launch, and CUDA may then wait for kernels that are still running.

        Raises:
            BadInput: A kernel does not compile.
            Unavailable: The GPU is simulated and a kernel has no `twin`, so the test skips.
        """
        for kernel in loaded:
            self.driver.load(self.index, kernel)

    def launch(self, kernel: Kernel, *args: Any, blocks: int = 1, threads: int = THREADS, stream: Any = None) -> None:
        """Launch a kernel.

        Args:
            args: The kernel's arguments: buffers, arrays, integers, NumPy scalars, or floats, which become doubles.
            blocks: The number of blocks in the grid.
            threads: The number of threads in each block.
            stream: The stream on which to queue the kernel. Without a stream, the call waits for the kernel.

        Raises:
            BadInput: The kernel does not compile.
            Unavailable: The GPU is simulated and the kernel has no `twin`, so the test skips.
        """
        self.run(kernel, blocks, tuple(map(_word, args)), stream_handle(stream, self.index), threads)


def _local_via(name: str) -> copies.Via:
    local = tuple(each.name for each in copies.VIAS.values() if each.local)
    if name not in local:
        raise BadInput(f"{name!r} is not a way for one GPU to copy: choose {', '.join(local)}")
    return copies.VIAS[name]


def _word(argument: Any) -> int:
    if isinstance(argument, np.generic):
        return int.from_bytes(argument.tobytes(), "little")
    if isinstance(argument, float):
        return int.from_bytes(struct.pack("<d", argument), "little")
    return argument % 2**64 if isinstance(argument, int) else as_buffer(argument).ptr
