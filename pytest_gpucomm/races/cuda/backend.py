"""Traces and delays the CUDA work of any library in this process, through the Compute Sanitizer API's callbacks.

All callbacks are disabled outside a search, including during the test's first run. A callback needs the GIL, and
waiting for the GIL could deadlock the threads of a native library.
"""

import atexit
import ctypes
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from pathlib import Path

from cuda.bindings import driver as cu

from pytest_gpucomm.device.cuda_calls import checked
from pytest_gpucomm.device.driver import CudaError
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.races.cuda import sanitizer as api
from pytest_gpucomm.races.cuda.allocators import overwrite_cached_memory
from pytest_gpucomm.races.cuda.contexts import OVERWRITING_BYTE, SearchedContext, current
from pytest_gpucomm.races.cuda.driver_calls import (
    ALLOCATIONS,
    DRIVER_CALLS,
    GRAPH_UPDATES,
    KERNEL,
    LEGACY_STREAM,
    PER_THREAD_STREAM,
    AllocationCall,
    DriverCall,
    word_at,
)
from pytest_gpucomm.races.cuda.library import sanitizer_library
from pytest_gpucomm.races.cuda.patches import KernelPatches
from pytest_gpucomm.races.messages import StepSite
from pytest_gpucomm.races.reruns import LONGEST_DELAY
from pytest_gpucomm.races.tracer import Tracer


class _ThreadState(threading.local):
    in_own_call = False  # The search's own CUDA calls trigger callbacks too, which must be ignored.
    launching: StepSite | None = None


class CudaBackend:
    """The race backend for real GPUs, which must be created before the process's first CUDA call.

    The constructor raises `Unavailable` if the Compute Sanitizer API is not installed.
    """

    def __init__(self) -> None:
        if not (library := sanitizer_library()):
            raise Unavailable("needs the Compute Sanitizer API, found none")
        # Streams that share one of the GPU's hardware queues wait for each other, which would hide their races. The
        # clients of an MPS server share about 120 queues, so a fourth client that asked for 32 could not start.
        is_under_mps = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control").exists()
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8" if is_under_mps else "32")
        self._pid = os.getpid()
        self._tracer: Tracer | None = None
        self._thread = _ThreadState()
        self._contexts: dict[int, SearchedContext] = {}
        self._captured_holds = 0  # how many times the holds inside graphs may spin in this rerun, in each context
        self._sanitizer = api.Sanitizer(library, self._on_callback)
        self._patches = KernelPatches(self._sanitizer)
        # CUDA unloads its modules after Python has shut down, when a callback can no longer run.
        atexit.register(self._sanitizer.unsubscribe)

    def begin(self, tracer: Tracer) -> None:
        self._follow_modules(True)
        rerun = tracer.rerun
        self._captured_holds = max(len(rerun.held), int(LONGEST_DELAY / rerun.delay)) if rerun.held else 0
        with self._own_calls():
            self._patches.begin(rerun, tracer.rank, self._live_contexts())
            for context in self._live_contexts():
                context.allow_captured_holds(self._captured_holds)
        self._tracer = tracer
        self._enable_callbacks(True)

    def overwrite_free_memory(self) -> None:
        overwrite_cached_memory()

    def end(self) -> None:
        tracer, self._tracer = self._tracer, None
        self._enable_callbacks(False)
        # After a race has made a kernel fault, every call fails. The test has then failed too.
        with self._own_calls(), suppress(CudaError):
            for context in self._live_contexts():
                context.synchronize()
                if tracer and tracer.rerun.held and context.ran_out_of_captured_holds():
                    tracer.note_gap(
                        "A graph was launched many times. Its nodes were delayed only in the first launches."
                    )
                context.allow_captured_holds(0)
            if tracer:
                tracer.note_survey(self._patches.surveyed_accesses(tracer.rerun, tracer.process))
                for gap in self._patches.gaps:
                    tracer.note_gap(gap)

    def end_search(self) -> None:
        with self._own_calls():
            self._patches.end_search()
        self._follow_modules(False)

    def _live_contexts(self) -> list[SearchedContext]:
        self._contexts = {handle: context for handle, context in self._contexts.items() if context.is_alive}
        return list(self._contexts.values())

    def _follow_modules(self, enabled: bool) -> None:
        for callback_id in api.MODULE_LOADED, api.MODULE_UNLOAD_STARTING:
            self._sanitizer.enable(api.RESOURCE, callback_id, enabled)

    def _enable_callbacks(self, enabled: bool) -> None:
        self._sanitizer.enable(api.LAUNCH, api.LAUNCH_BEGIN, enabled)
        for callback_id in *DRIVER_CALLS, *ALLOCATIONS, *GRAPH_UPDATES:
            with suppress(Unavailable):  # The library of CUDA 12 does not know the calls of CUDA 13.
                self._sanitizer.enable(api.DRIVER_API, callback_id, enabled)

    @contextmanager
    def _own_calls(self) -> Iterator[None]:
        self._thread.in_own_call = True
        try:
            yield
        finally:
            self._thread.in_own_call = False

    def _on_callback(self, domain: int, callback_id: int, data: int) -> None:
        """Dispatch a callback by its domain and id. The API also delivers some callbacks that were not enabled."""
        if self._thread.in_own_call:
            return
        tracer = self._tracer
        self._thread.in_own_call = True
        try:
            if domain == api.DRIVER_API and tracer:
                self._on_driver_call(tracer, callback_id, api.CallbackData.from_address(data))
            elif (domain, callback_id) == (api.LAUNCH, api.LAUNCH_BEGIN) and tracer:
                site, self._thread.launching = self._thread.launching, None
                self._patches.on_launch(api.LaunchData.from_address(data), site)
            elif (domain, callback_id) == (api.RESOURCE, api.MODULE_LOADED):
                self._patches.on_module_loaded(api.ResourceModuleData.from_address(data))
            elif (domain, callback_id) == (api.RESOURCE, api.MODULE_UNLOAD_STARTING):
                self._patches.on_module_unloading(api.ResourceModuleData.from_address(data).module)
        except CudaError as error:
            if tracer and not error.sticky:  # After a sticky error, the test's own call fails and reports that error.
                tracer.note_gap(f"An operation could not be delayed: {error}")
        except Exception as error:  # An exception cannot pass through CUDA to the caller.
            if tracer:
                tracer.note_problem(str(error) if isinstance(error, Unavailable) else repr(error))
        finally:
            self._thread.in_own_call = False

    def _on_driver_call(self, tracer: Tracer, callback_id: int, call: api.CallbackData) -> None:
        if call.callbackSite:
            self._thread.launching = None
            if callback_id in ALLOCATIONS and not call.functionReturnValue[0]:
                self._overwrite(ALLOCATIONS[callback_id], call)
        elif callback_id in DRIVER_CALLS:
            self._before_call(tracer, DRIVER_CALLS[callback_id], call)
        elif callback_id in GRAPH_UPDATES:
            tracer.step(GRAPH_UPDATES[callback_id], "nodes")

    def _before_call(self, tracer: Tracer, known: DriverCall, call: api.CallbackData) -> None:
        if known.role == "wait":
            tracer.step(known.name, known.role)
            return
        stream = known.stream(call.functionParams)
        status, handle = cu.cuStreamGetCtx(stream)
        if status:  # The call is about to fail, or the CUDA runtime is about to create the context and retry.
            return
        captured = _is_capturing(stream)
        context = self._context(int(handle))
        is_kernel = known.name == KERNEL
        name = _kernel_symbol(known.kernel(call.functionParams)) if is_kernel else known.name
        site = tracer.step(name, known.role, _stream_name(stream, context), is_kernel=is_kernel, captured=captured)
        if site in tracer.rerun.held:
            if is_kernel:
                _load_kernel(known.kernel(call.functionParams))
            context.hold(stream, tracer.rerun.delay, captured=captured)
        self._thread.launching = site if is_kernel else None

    def _overwrite(self, allocation: AllocationCall, call: api.CallbackData) -> None:
        address, nbytes = word_at(word_at(call.functionParams)), word_at(call.functionParams + 8)
        if not nbytes:
            return
        if allocation.memory == "host":
            ctypes.memset(address, OVERWRITING_BYTE, nbytes)
        elif allocation.stream_offset is None:
            self._context(int(checked(cu.cuCtxGetCurrent))).overwrite(address, nbytes)
        elif not _is_capturing(
            stream := word_at(call.functionParams + allocation.stream_offset) or allocation.default_stream
        ):
            checked(cu.cuMemsetD8Async, address, OVERWRITING_BYTE, nbytes, stream)

    def _context(self, handle: int) -> SearchedContext:
        if handle not in self._contexts or not self._contexts[handle].is_alive:
            # Another stream may be capturing a graph. In the default capture mode, that forbids allocations in every
            # thread.
            mode = checked(cu.cuThreadExchangeStreamCaptureMode, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
            try:
                with current(handle):
                    self._contexts[handle] = SearchedContext(handle, self._captured_holds)
                self._patches.prepare(self._contexts[handle])
            finally:
                cu.cuThreadExchangeStreamCaptureMode(mode)
            # A child that multiprocessing has forked ends with `os._exit`. Before that, the child must report its
            # survey and wait for its delayed work. Under MPS, unfinished work would fault and end the other clients.
            if os.getpid() != self._pid:
                Finalize(None, self.end, exitpriority=0)
        return self._contexts[handle]


def _kernel_symbol(kernel: int) -> str:
    """Return a kernel's symbol from the driver. The callback's own `symbolName` is not valid for every launch."""
    status, symbol = cu.cuFuncGetName(kernel)
    if status:
        symbol = checked(cu.cuKernelGetName, kernel)
    return str(symbol.decode())


def _load_kernel(kernel: int) -> None:
    """Load a kernel before its hold is queued.

    Lazy loading at the launch would make the host wait until the hold is over, which would cancel the delay.
    """
    if cu.cuFuncGetName(kernel)[0]:
        cu.cuKernelGetFunction(kernel)


def _is_capturing(stream: int) -> bool:
    status, capture = cu.cuStreamIsCapturing(stream)
    return not status and capture != cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


def _stream_name(stream: int, context: SearchedContext) -> str:
    gpu = f" of GPU {context.device}" if context.device else ""
    if stream == LEGACY_STREAM:
        return f"the default stream{gpu}"
    if stream == PER_THREAD_STREAM:
        return f"the default stream of {threading.current_thread().name}{gpu}"
    return f"stream {stream:#x}{gpu}"
