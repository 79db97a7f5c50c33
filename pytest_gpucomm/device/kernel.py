"""A CUDA kernel, with the NumPy twin that stands in for it on the host and in the simulator."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import numpy as np
import numpy.typing as npt

Bytes = npt.NDArray[np.uint8]
Memory = Callable[[int, int], Bytes]  # takes an address and a size; raises if the kernel may not touch those bytes

# A twin takes a `Memory`, then the kernel's arguments. The twin of a kernel that spins is a generator, which yields
# while it waits.
Twin = Callable[..., Iterator[None] | None]

THREADS = 256


@dataclass(frozen=True, eq=False)
class Kernel:
    """A CUDA kernel for `Gpu.launch`. NVRTC compiles the kernel when it is first used.

    Attributes:
        source: CUDA C++ source code.
        name: The name of an `extern "C" __global__` function in `source`.
        twin: A Python function that does the kernel's work on the simulator. It gets a function that returns the bytes
            at an address, followed by the kernel's arguments. A kernel with no twin needs a real GPU.
        nvshmem: Whether to link the kernel with NVSHMEM's device library.
        cooperative: Whether all blocks must be resident at once, as in a cooperative launch.
    """

    source: str
    name: str
    twin: Twin | None = None
    nvshmem: bool = False
    cooperative: bool = False


def kernels_in(package: str, file: str = "kernels.cu") -> Callable[[Twin], Kernel]:
    """Return a decorator that joins a twin to the kernel of the same name in a package's file."""
    source = files(package).joinpath(file).read_text(encoding="utf-8")
    return lambda twin: Kernel(source, twin.__name__, twin)


def host_bytes(ptr: int, nbytes: int, owner: object = None) -> Bytes:
    """Return a view of host memory. The view keeps `owner` alive."""
    raw: Any = _ANY_LENGTH.from_address(ptr)
    raw.owner = owner
    if not nbytes:  # An empty array would get a stride of 0, and PyTorch could not view it as another dtype.
        return np.frombuffer(raw, np.uint8, 1)[:0]
    return np.frombuffer(raw, np.uint8, nbytes)


_ANY_LENGTH = ctypes.c_uint8 * 2**46  # One huge type serves all sizes, since ctypes never frees an array type.
