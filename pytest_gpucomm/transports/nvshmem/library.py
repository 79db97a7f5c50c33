"""The `Shmem` interface on the real NVSHMEM library.

This module calls nvshmem4py's low-level bindings, because nvshmem4py's high-level module takes seconds to load CuPy and
PyTorch.
"""

import ctypes
from functools import cache
from importlib.resources import files

import numpy as np
from cuda import pathfinder
from nvshmem import bindings

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.device import CudaError, Kernel
from pytest_gpucomm.device.cuda import CudaDriver
from pytest_gpucomm.device.driver import OUT_OF_MEMORY
from pytest_gpucomm.device.kernel import THREADS
from pytest_gpucomm.evidence import LoadedLibrary
from pytest_gpucomm.payload.reduction import itemsize
from pytest_gpucomm.system import loaded_file
from pytest_gpucomm.transports.nvshmem.shmem import WORLD, Collective, ShmemVia, SignalVia

_BLOCKS = 256
_C_TYPES = {"float16": "half", "float32": "float", "float64": "double"}  # NVSHMEM's names, where they differ from ours
_SIGNAL_TIMEOUT = 120 * 10**9  # Our own kernel waits this many nanoseconds for a signal.


@cache
def kernel_named(name: str) -> Kernel:
    return Kernel(files(__package__).joinpath("kernels.cu").read_text(encoding="utf-8"), name, nvshmem=True)


@cache
def loaded_library() -> LoadedLibrary:
    numbers = [ctypes.c_int() for _ in range(3)]
    bindings.vendor_get_version_info(*map(ctypes.addressof, numbers))
    version = ".".join(str(number.value) for number in numbers)
    return LoadedLibrary("nvshmem", version, str(loaded_file("libnvshmem_host") or ""))


class Nvshmem:
    """NVSHMEM, initialised from a unique id that rank 0 broadcasts. All ranks must create this object together."""

    native = bindings

    def __init__(self, driver: CudaDriver, device: int, peers: Peers) -> None:
        self._driver = driver
        self._device = device
        self._prepared: set[str] = set()
        driver.make_current(device)
        pathfinder.load_nvidia_dynamic_lib("nvshmem_host")
        unique_id, attributes = bindings.uniqueid(), bindings.InitAttr()
        if peers.rank == 0:
            bindings.get_uniqueid(unique_id.ptr)
        shared = peers.broadcast(ctypes.string_at(unique_id.ptr, bindings.uniqueid_dtype.itemsize))
        ctypes.memmove(unique_id.ptr, shared, len(shared))
        bindings.set_attr_uniqueid_args(peers.rank, peers.size, unique_id.ptr, attributes.ptr)
        bindings.hostlib_init_attr(bindings.Flags.INIT_WITH_UNIQUEID, attributes.ptr)
        status = bindings.init_status()
        self.started = bool(status >= bindings.Init_status.STATUS_IS_INITIALIZED)
        self.limited = bool(status == bindings.Init_status.STATUS_LIMITED_MPG)

    def malloc(self, nbytes: int) -> int:
        if not (ptr := bindings.malloc(nbytes)):
            raise CudaError("nvshmem_malloc", "the symmetric heap is full", OUT_OF_MEMORY)
        return int(ptr)

    def free(self, ptr: int) -> None:
        bindings.free(ptr)

    def get(self, dst: int, src: int, nbytes: int, pe: int, via: ShmemVia, stream: int) -> None:
        self._transfer(via.get, via.in_kernel, (dst, src, nbytes, pe), stream)

    def put(self, dst: int, src: int, nbytes: int, pe: int, via: ShmemVia, stream: int) -> None:
        self._transfer(via.put, via.in_kernel, (dst, src, nbytes, pe), stream)

    def put_signal(
        self, dst: int, src: int, nbytes: int, signal: int, value: int, pe: int, via: SignalVia, stream: int
    ) -> None:
        if via.kernel:
            self._launch(via.kernel, 1, (dst, src, nbytes, signal, value, pe), stream)
        else:
            bindings.putmem_signal_on_stream(dst, src, nbytes, signal, value, bindings.Signal_op.SIGNAL_SET, pe, stream)

    def signal(self, signal: int, value: int, pe: int, stream: int) -> None:
        bindings.signal_op_on_stream(signal, value, bindings.Signal_op.SIGNAL_SET, pe, stream)

    def wait_signal(self, signal: int, value: int, stream: int) -> None:
        if self.limited:  # In this mode, NVSHMEM's on-stream wait would terminate the process.
            self._launch("wait_signal", 1, (signal, value, _SIGNAL_TIMEOUT), stream)
        else:
            bindings.signal_wait_until_on_stream(signal, bindings.Cmp_type.CMP_GE, value, stream)

    def fetch_add(self, tickets: int, count: int, counter: int, pe: int, stream: int) -> None:
        self._launch("fetch_add", _BLOCKS, (tickets, count, counter, pe), stream)

    def quiet(self, stream: int) -> None:
        bindings.quiet_on_stream(stream)

    def barrier(self, team: int, stream: int) -> None:
        if team == WORLD:
            bindings.barrier_all_on_stream(stream)
        else:
            bindings.barrier_on_stream(team, stream)

    def collective(self, team: int, call: Collective, stream: int) -> None:
        name = "_".join(filter(None, [_C_TYPES.get(call.dtype, call.dtype), call.op, call.name, "on_stream"]))
        root = [] if call.root is None else [call.root]
        getattr(bindings, name)(team, call.dst, call.src, call.nbytes // itemsize(call.dtype), *root, stream)

    def split(self, parent: int, start: int, stride: int, size: int) -> int | None:
        team = np.zeros(1, np.int32)
        bindings.team_split_strided(parent, start, stride, size, 0, 0, team.ctypes.data)
        return None if team[0] == bindings.Team_id.TEAM_INVALID else int(team[0])

    def destroy(self, team: int) -> None:
        bindings.team_destroy(team)

    def prepare(self, kernel: Kernel) -> None:
        self._driver.load(self._device, kernel)
        if kernel.source not in self._prepared:
            bindings.check_status(bindings.culibrary_init(int(self._driver.library(self._device, kernel))) or 0)
            self._prepared.add(kernel.source)

    def _transfer(self, name: str, in_kernel: bool, args: tuple[int, ...], stream: int) -> None:
        if in_kernel:
            self._launch(name, _BLOCKS, args, stream)
        else:
            getattr(bindings, name)(*args, stream)

    def _launch(self, name: str, blocks: int, args: tuple[int, ...], stream: int) -> None:
        self.prepare(kernel_named(name))
        self._driver.launch(self._device, kernel_named(name), blocks, THREADS, args, stream)
