"""Streams, events and graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from pytest_gpucomm.device.buffer import Buffer
from pytest_gpucomm.device.driver import CudaError
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.raw_gpu import RawGpu
from pytest_gpucomm.errors import BadInput


def stream_handle(stream: Any, device: int | None) -> int | None:
    """Return the handle of one of our streams, or of CuPy's, PyTorch's or cuda.core's."""
    if stream is None or isinstance(stream, int):
        return stream
    if isinstance(stream, Stream):
        if stream.gpu.index != device and device is not None:
            raise BadInput(f"this work runs on GPU {device}, but the stream belongs to {stream.gpu}")
        return stream.native
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    for name in ("cuda_stream", "ptr"):
        if hasattr(stream, name):
            return int(getattr(stream, name))
    raise BadInput(f"expected a CUDA stream, not {type(stream).__name__}")


class Event:
    """A CUDA event, from `Gpu.event` or `Stream.record`. `native` is its handle."""

    def __init__(self, gpu: RawGpu, native: int, interprocess: bool = False) -> None:
        self.gpu = gpu
        self.native = native
        self.interprocess = interprocess
        self.resource = gpu.track(partial(gpu.driver.destroy_event, gpu.index, native))

    def record(self, stream: Any) -> "Event":
        """Record the event on a stream, and return the event.

        The event completes when the work that is now queued on `stream` is done.

        Raises:
            BadInput: `stream` is not a stream, or is a `Stream` of another GPU.
        """
        self.gpu.driver.record_event(self.gpu.index, self.native, stream_handle(stream, self.gpu.index) or 0)
        return self

    def synchronize(self) -> None:
        """Wait on the host until the work before the latest `record` is done."""
        self.gpu.tap.wait(partial(self.gpu.driver.synchronize_event, self.gpu.index, self.native))


class Graph:
    """A CUDA graph of the work that `Stream.capture` captured."""

    native = 0

    def __init__(self, stream: "Stream") -> None:
        self._stream = stream
        self._records: list[Callable[[], None]] = []  # Each launch repeats these updates of `provenance`.

    def launch(self) -> None:
        """Queue the captured work on the stream from which it was captured."""
        gpu = self._stream.gpu
        gpu.driver.launch_graph(gpu.index, self.native, self._stream.native)
        for record in self._records:
            record()

    def close(self) -> None:
        """Destroy the graph now, not after the test."""
        self._resource.release()

    def _finish(self) -> None:
        gpu = self._stream.gpu
        if self.native:
            gpu.driver.end_capture_as_update(gpu.index, self._stream.native, self.native)
            return
        self.native = gpu.driver.end_capture(gpu.index, self._stream.native)
        self._resource = gpu.track(partial(gpu.driver.destroy_graph, gpu.index, self.native))


class Stream:
    """A CUDA stream, from `Gpu.stream`. `native` is its handle."""

    def __init__(self, gpu: RawGpu, blocking: bool = False, native: int | None = None) -> None:
        """Create a stream. With `native`, wrap the handle of a stream that another library owns."""
        self.gpu = gpu
        self.native = gpu.driver.create_stream(gpu.index, blocking) if native is None else native
        if native is None:
            self._resource = gpu.track(partial(gpu.driver.destroy_stream, gpu.index, self.native))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.native

    def synchronize(self) -> None:
        """Wait on the host for the work queued so far."""
        self.gpu.driver.synchronize_stream(self.gpu.index, self.native)

    def done(self) -> bool:
        """Return whether all the queued work is done, without waiting."""
        return self.gpu.driver.stream_is_done(self.gpu.index, self.native)

    def record(self) -> Event:
        """Return a new event, which completes when the work that is now queued on this stream is done."""
        return Event(self.gpu, self.gpu.driver.create_event(self.gpu.index, False)).record(self)

    def wait(self, event: Event) -> None:
        """Make the work that is queued on this stream from now on wait for `event`. The host does not wait.

        Raises:
            BadInput: `event` is not an `Event`.
        """
        if not isinstance(event, Event):  # The driver would mistake any other handle for that of an event.
            raise BadInput(f"a stream waits for an Event, such as other.record(), not for a {type(event).__name__}")
        self.gpu.tap.wait(partial(self.gpu.driver.wait_event, self.gpu.index, self.native, event.native))

    def write_value(self, flag: Buffer, value: int) -> None:
        """Queue a write of the 32-bit `value` to `flag`.

        CUDA makes the write only after the stream's earlier work is visible to all GPUs and to the host.

        Raises:
            BadInput: `flag` does not start with 4 aligned bytes.
        """
        if flag.nbytes < 4 or flag.ptr % 4:
            raise BadInput(f"a flag needs 4 aligned bytes, but got {flag!r}")
        self.gpu.driver.write_value(self.gpu.index, self.native, flag.ptr, value)

    @contextmanager
    def capture(self, update: Graph | None = None) -> Iterator[Graph]:
        """Put the work queued in a `with` block into a CUDA graph. The yielded graph's `launch()` runs it.

        Args:
            update: An earlier graph of this stream, whose work `cuGraphExecUpdate` replaces with the new work.

        Raises:
            CudaError: The driver refuses the update, with the code 910. The graph then keeps its earlier work.
        """
        graph = update or Graph(self)
        self.gpu.driver.begin_capture(self.gpu.index, self.native)
        try:
            with provenance.capture(self.native) as records:
                yield graph
        except BaseException:
            with suppress(CudaError):  # Ending the capture fails too, and that error would hide the first.
                graph._finish()
            raise
        graph._finish()
        graph._records = records
