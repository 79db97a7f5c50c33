"""The resources that the search keeps in each CUDA context: the hold kernel, and a private stream."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.resources import files

from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from pytest_gpucomm.device.cuda_calls import checked
from pytest_gpucomm.errors import Unavailable

OVERWRITING_BYTE = 0xFF  # As a float of any width it is NaN, and as an integer it is -1.


class SearchedContext:
    """The search's resources in one CUDA context. That context must be current when this object is created."""

    def __init__(self, handle: int, captured_holds: int) -> None:
        self.handle = handle
        self._id = int(checked(cu.cuCtxGetId, handle))
        self.device = int(checked(cu.cuCtxGetDevice))
        self.arch = current_arch()
        module = checked(cu.cuModuleLoadData, compiled("hold.cu", self.arch))
        self._hold = checked(cu.cuModuleGetFunction, module, b"gpucomm_hold")
        self._stream = checked(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._uses_left = int(checked(cu.cuMemAlloc, 4))
        self.allow_captured_holds(captured_holds)

    @property
    def is_alive(self) -> bool:
        """Whether the context still exists and has not been reset.

        A reset context keeps its handle, but loses its modules and gets a new id.
        """
        status, context_id = cu.cuCtxGetId(self.handle)
        return not status and int(context_id) == self._id

    def hold(self, stream: int, seconds: float, *, captured: bool) -> None:
        """Queue a kernel that occupies the stream."""
        arguments = (int(seconds * 1e9), self._uses_left if captured else 0), (ctypes.c_uint64, ctypes.c_uint64)
        with current(self.handle):
            checked(cu.cuLaunchKernel, self._hold, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0)

    def allow_captured_holds(self, count: int) -> None:
        """Set how many more times the holds inside graphs will spin."""
        with current(self.handle):
            checked(cu.cuMemsetD32Async, self._uses_left, count, 1, self._stream)
            checked(cu.cuStreamSynchronize, self._stream)

    def ran_out_of_captured_holds(self) -> bool:
        """Return whether a graph reached a hold after the allowed number of holds was used up. The GPU must be idle."""
        with current(self.handle):
            checked(cu.cuMemcpyDtoH, ctypes.addressof(uses_left := ctypes.c_int()), self._uses_left, 4)
        return uses_left.value < 0

    def overwrite(self, address: int, nbytes: int) -> None:
        """Overwrite new memory, without waiting for any of the test's streams."""
        checked(cu.cuMemsetD8Async, address, OVERWRITING_BYTE, nbytes, self._stream)
        checked(cu.cuStreamSynchronize, self._stream)

    def write(self, address: int, host_address: int, nbytes: int) -> None:
        """Copy from the host to the GPU, without waiting for any of the test's streams."""
        checked(cu.cuMemcpyHtoDAsync, address, host_address, nbytes, self._stream)
        checked(cu.cuStreamSynchronize, self._stream)

    def synchronize(self) -> None:
        with current(self.handle):
            checked(cu.cuCtxSynchronize)


def current_arch() -> str:
    device, attributes = checked(cu.cuCtxGetDevice), cu.CUdevice_attribute
    major = checked(cu.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = checked(cu.cuDeviceGetAttribute, attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    return f"sm_{major}{minor}"


@contextmanager
def current(context: int) -> Iterator[None]:
    checked(cu.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        cu.cuCtxPopCurrent()


@cache
def compiled(file: str, arch: str, *options: str) -> bytes:
    """Compile one of this package's files. They include no headers, so NVRTC needs only milliseconds."""
    source = files(__package__).joinpath(file).read_bytes()
    program = nvrtc.nvrtcCreateProgram(source, file.encode(), 0, [], [])[1]
    arguments = [text.encode() for text in (f"-arch={arch}", *options)]
    if status := nvrtc.nvrtcCompileProgram(program, len(arguments), arguments)[0]:
        raise Unavailable(f"needs an NVRTC that compiles {file} for {arch}, found one that answers {status.name}")
    cubin: bytes = b" " * nvrtc.nvrtcGetCUBINSize(program)[1]
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return cubin
