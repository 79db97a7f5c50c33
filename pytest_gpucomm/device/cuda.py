"""The real driver.

It calls `cuda.bindings` and not CuPy, because CuPy's copies enable peer access without being asked.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings import nvrtc

from pytest_gpucomm.device.compile import machine_code
from pytest_gpucomm.device.cuda_calls import checked
from pytest_gpucomm.device.cuda_sharing import CudaSharing
from pytest_gpucomm.device.driver import Attribute, Copy3d, CudaError
from pytest_gpucomm.device.kernel import Bytes, Kernel

_NOT_READY = 600
_FIRST_WITH_BATCHES = 12080  # CUDA 12.8
_ATTRIBUTES = {
    "multiprocessors": "MULTIPROCESSOR_COUNT",
    "vmm": "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED",
    "vmm_fd": "HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED",
    "vmm_fabric": "HANDLE_TYPE_FABRIC_SUPPORTED",
    "pool": "MEMORY_POOLS_SUPPORTED",
    "pool_fd": "MEMPOOL_SUPPORTED_HANDLE_TYPES",
    "integrated": "INTEGRATED",
}


@cache
def cuda_driver() -> "CudaDriver":
    return CudaDriver()


class CudaDriver(CudaSharing):
    simulated = False

    def __init__(self) -> None:
        super().__init__()
        self._libraries: dict[tuple[str, str], Any] = {}
        self._functions: dict[tuple[int, Kernel], Any] = {}

    def make_current(self, device: int) -> None:
        checked(cu.cuCtxSetCurrent, self.context(device))

    def attribute(self, device: int, name: Attribute) -> int:
        if name == "batch":
            # cuda-bindings calls the signature of its own major CUDA version, which an older driver lacks.
            needed = max(_FIRST_WITH_BATCHES, cu.CUDA_VERSION // 1000 * 1000)
            return hasattr(cu, "cuMemcpyBatchAsync") and int(checked(cu.cuDriverGetVersion)) >= needed
        if name == "tma":
            major = self._attribute(device, "COMPUTE_CAPABILITY_MAJOR")
            return major >= 9 and (major < 12 or nvrtc.nvrtcVersion()[1:] >= (12, 8))  # tma.cu gives the reason.
        value = self._attribute(device, _ATTRIBUTES[name])
        return value & 1 if name == "pool_fd" else value  # In this mask of handle types, bit 0 is file descriptors.

    def _attribute(self, device: int, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(cu.cuDeviceGetAttribute, attribute, device))

    def device_of(self, ptr: int) -> int:
        ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        return int(checked(cu.cuPointerGetAttribute, ordinal, ptr))

    def synchronize(self, device: int) -> None:
        self.call(device, cu.cuCtxSynchronize)

    def enable_peer_access(self, device: int, peer: int) -> None:
        self.call(device, cu.cuCtxEnablePeerAccess, self.context(peer), 0)

    def disable_peer_access(self, device: int, peer: int) -> None:
        self.call(device, cu.cuCtxDisablePeerAccess, self.context(peer))

    def free_memory(self, device: int) -> int:
        return int(self.call(device, cu.cuMemGetInfo))

    def alloc(self, device: int, nbytes: int) -> int:
        return int(self.call(device, cu.cuMemAlloc, nbytes))

    def free(self, device: int, ptr: int) -> None:
        self.call(device, cu.cuMemFree, ptr)

    def alloc_pinned(self, device: int, nbytes: int) -> int:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(self.call(device, cu.cuMemHostAlloc, nbytes, flags))

    def free_pinned(self, device: int, ptr: int) -> None:
        self.call(device, cu.cuMemFreeHost, ptr)

    def register_host(self, device: int, ptr: int, nbytes: int) -> None:
        self.call(device, cu.cuMemHostRegister, ptr, nbytes, cu.CU_MEMHOSTREGISTER_PORTABLE)

    def unregister_host(self, device: int, ptr: int) -> None:
        self.call(device, cu.cuMemHostUnregister, ptr)

    def array(self, device: int, ptr: int, nbytes: int, owner: object) -> Any:
        import cupy  # It takes seconds to load, and most tests do without it.

        memory = cupy.cuda.UnownedMemory(ptr, nbytes, owner, device)
        # By default an empty array has a stride of 0, and PyTorch then refuses to view it as another dtype.
        return cupy.ndarray(nbytes, np.uint8, cupy.cuda.MemoryPointer(memory, 0), strides=(1,))

    def read(self, device: int, ptr: int, nbytes: int, stream: int) -> Bytes:
        copy = np.empty(nbytes, np.uint8)
        self.call(device, cu.cuMemcpyDtoHAsync, copy.ctypes.data, ptr, nbytes, stream)
        self.synchronize_stream(device, stream)
        return copy

    def copy(self, device: int, dst: int, src: int, nbytes: int) -> None:
        self.call(device, cu.cuMemcpy, dst, src, nbytes)

    def copy_async(self, device: int, dst: int, src: int, nbytes: int, stream: int) -> None:
        self.call(device, cu.cuMemcpyAsync, dst, src, nbytes, stream)

    def copy_batch(self, device: int, dsts: list[int], srcs: list[int], sizes: list[int], stream: int) -> None:
        attributes = cu.CUmemcpyAttributes()
        attributes.srcAccessOrder = cu.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        targets, sources = list(map(cu.CUdeviceptr, dsts)), list(map(cu.CUdeviceptr, srcs))
        self.call(device, cu.cuMemcpyBatchAsync, targets, sources, sizes, len(sizes), [attributes], [0], 1, stream)

    def copy_peer(self, dst_device: int, dst: int, device: int, src: int, nbytes: int) -> None:
        self.call(device, cu.cuMemcpyPeer, dst, self.context(dst_device), src, self.context(device), nbytes)

    def copy_peer_async(self, dst_device: int, dst: int, device: int, src: int, nbytes: int, stream: int) -> None:
        target, source = self.context(dst_device), self.context(device)
        self.call(device, cu.cuMemcpyPeerAsync, dst, target, src, source, nbytes, stream)

    def copy_cupy(self, dst_device: int, dst: int, device: int, src: int, nbytes: int) -> None:
        target, source = self.array(dst_device, dst, nbytes, None), self.array(device, src, nbytes, None)
        with source.device:
            target.data.copy_from_device(source.data, nbytes)

    def copy_2d(
        self, device: int, dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, rows: int, stream: int
    ) -> None:
        copy = cu.CUDA_MEMCPY2D()
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.dstDevice, copy.dstPitch, copy.srcDevice, copy.srcPitch = dst, dst_pitch, src, src_pitch
        copy.WidthInBytes, copy.Height = width, rows
        self.call(device, cu.cuMemcpy2DAsync, copy, stream)

    def copy_3d(self, device: int, copy: Copy3d, stream: int) -> None:
        described = _described(cu.CUDA_MEMCPY3D(), copy, cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED)
        self.call(device, cu.cuMemcpy3DAsync, described, stream)

    def copy_3d_peer(self, dst_device: int, device: int, copy: Copy3d, stream: int) -> None:
        described = _described(cu.CUDA_MEMCPY3D_PEER(), copy, cu.CUmemorytype.CU_MEMORYTYPE_DEVICE)
        described.dstContext, described.srcContext = self.context(dst_device), self.context(device)
        self.call(device, cu.cuMemcpy3DPeerAsync, described, stream)

    def library(self, device: int, kernel: Kernel) -> Any:
        major, minor = (self._attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        key = kernel.source, f"sm_{major}{minor}"
        if key not in self._libraries:
            code = machine_code(*key, kernel.nvshmem)
            self._libraries[key] = self.call(device, cu.cuLibraryLoadData, code, [], [], 0, [], [], 0)
        return self._libraries[key]

    def load(self, device: int, kernel: Kernel) -> None:
        if (device, kernel) not in self._functions:
            found = checked(cu.cuLibraryGetKernel, self.library(device, kernel), kernel.name.encode())
            self._functions[device, kernel] = self.call(device, cu.cuKernelGetFunction, found)

    def launch(
        self, device: int, kernel: Kernel, blocks: int, threads: int, args: tuple[int, ...], stream: int
    ) -> None:
        self.load(device, kernel)
        # The driver wants a pointer to each argument, and reads only as many low bytes as the parameter has.
        # The arguments are contiguous, so the last parameter may be a struct that spans several of them.
        count = len(args)
        block = (ctypes.c_uint64 * (2 * count + 1))()
        address = ctypes.addressof(block)
        block[: 2 * count] = [*range(address + 8 * count, address + 16 * count, 8), *args]
        function = self._functions[device, kernel]
        launch: Callable[..., Any] = cu.cuLaunchCooperativeKernel if kernel.cooperative else cu.cuLaunchKernel
        extra = () if kernel.cooperative else (0,)
        self.call(device, launch, function, blocks, 1, 1, threads, 1, 1, 0, stream, address, *extra)

    def create_stream(self, device: int, blocking: bool) -> int:
        return int(self.call(device, cu.cuStreamCreate, 0 if blocking else cu.CUstream_flags.CU_STREAM_NON_BLOCKING))

    def destroy_stream(self, device: int, stream: int) -> None:
        self.call(device, cu.cuStreamDestroy, stream)

    def synchronize_stream(self, device: int, stream: int) -> None:
        self.call(device, cu.cuStreamSynchronize, stream)

    def stream_is_done(self, device: int, stream: int) -> bool:
        return self._is_done(device, cu.cuStreamQuery, stream)

    def _is_done(self, device: int, query: Callable[..., Any], handle: int) -> bool:
        try:
            self.call(device, query, handle)
        except CudaError as error:
            if error.code != _NOT_READY:
                raise
            return False
        return True

    def write_value(self, device: int, stream: int, ptr: int, value: int) -> None:
        self.call(device, cu.cuStreamWriteValue32, stream, ptr, value, 0)

    def create_event(self, device: int, interprocess: bool) -> int:
        flags = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING | cu.CUevent_flags.CU_EVENT_INTERPROCESS * interprocess
        return int(self.call(device, cu.cuEventCreate, flags))

    def destroy_event(self, device: int, event: int) -> None:
        self.call(device, cu.cuEventDestroy, event)

    def record_event(self, device: int, event: int, stream: int) -> None:
        self.call(device, cu.cuEventRecord, event, stream)

    def wait_event(self, device: int, stream: int, event: int) -> None:
        self.call(device, cu.cuStreamWaitEvent, stream, event, 0)

    def synchronize_event(self, device: int, event: int) -> None:
        self.call(device, cu.cuEventSynchronize, event)

    def event_is_done(self, device: int, event: int) -> bool:
        return self._is_done(device, cu.cuEventQuery, event)

    def create_timed_event(self, device: int) -> int:
        return int(self.call(device, cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT))

    def elapsed_seconds(self, device: int, start: int, end: int) -> float:
        return float(self.call(device, cu.cuEventElapsedTime, start, end)) / 1000

    def begin_capture(self, device: int, stream: int) -> None:
        self.call(device, cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)

    def end_capture(self, device: int, stream: int) -> int:
        graph = self.call(device, cu.cuStreamEndCapture, stream)
        executable = self.call(device, cu.cuGraphInstantiate, graph, 0)
        checked(cu.cuGraphDestroy, graph)
        return int(executable)

    def end_capture_as_update(self, device: int, stream: int, graph: int) -> None:
        captured = self.call(device, cu.cuStreamEndCapture, stream)
        try:
            self.call(device, cu.cuGraphExecUpdate, graph, captured)
        finally:
            checked(cu.cuGraphDestroy, captured)

    def launch_graph(self, device: int, graph: int, stream: int) -> None:
        self.call(device, cu.cuGraphLaunch, graph, stream)

    def destroy_graph(self, device: int, graph: int) -> None:
        self.call(device, cu.cuGraphExecDestroy, graph)


def _described(struct: Any, copy: Copy3d, memory_type: Any) -> Any:
    """Fill in the fields that CUDA's two structures for a 3D copy have in common."""
    struct.dstMemoryType = struct.srcMemoryType = memory_type
    struct.dstDevice, struct.srcDevice = copy.dst, copy.src
    struct.dstPitch, struct.dstHeight, (struct.dstXInBytes, struct.dstY, struct.dstZ) = copy.dst_volume
    struct.srcPitch, struct.srcHeight, (struct.srcXInBytes, struct.srcY, struct.srcZ) = copy.src_volume
    struct.WidthInBytes, struct.Height, struct.Depth = copy.extent
    return struct
