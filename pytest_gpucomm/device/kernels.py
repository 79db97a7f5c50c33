"""The NumPy versions ("twins") of the kernels in `kernels.cu` and `tma.cu`, for host memory and simulated GPUs."""

import time
from collections.abc import Iterator

import numpy as np

from pytest_gpucomm.device.kernel import THREADS, Bytes, Memory, kernels_in

GUARD = THREADS  # bytes on each side of a buffer
TMA_TILE = 16384  # bytes that a block moves at a time

_kernel = kernels_in("pytest_gpucomm.device")


def guard_bytes(word: int) -> Bytes:
    """Return a guard's bytes, starting with the one next to the buffer."""
    return np.frombuffer(word.to_bytes(8, "little") * (GUARD // 8), np.uint8)


@_kernel
def delay(memory: Memory, nanoseconds: int) -> None:
    time.sleep(nanoseconds / 1e9)


@_kernel
def wait_at_gate(memory: Memory, open: int, timeout: int) -> Iterator[None]:
    start = time.monotonic_ns()
    while not memory(open, 1)[0] and time.monotonic_ns() - start < timeout:
        yield


@_kernel
def write_guards(memory: Memory, buffer: int, nbytes: int, before: int, after: int) -> None:
    memory(buffer - GUARD, GUARD)[::-1] = guard_bytes(before)
    memory(buffer + nbytes, GUARD)[:] = guard_bytes(after)


@_kernel
def copy_bytes(memory: Memory, dst: int, src: int, nbytes: int) -> None:
    memory(dst, nbytes)[:] = memory(src, nbytes)


@kernels_in("pytest_gpucomm.device", "tma.cu")
def copy_by_tma(memory: Memory, dst: int, src: int, nbytes: int) -> None:
    memory(dst, nbytes)[:] = memory(src, nbytes)
