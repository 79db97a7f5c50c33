"""Typed arrays of PyTorch, CuPy or NumPy, for a suite that asks for them in place of buffers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib import import_module
from typing import Any

from pytest_gpucomm.calls.model import COLUMNS, Batch, LocalCall
from pytest_gpucomm.device import Buffer, Stream
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.evidence import Finding
from pytest_gpucomm.payload.damage import record_damage

_GAP_VALUE = 77  # The gaps of a strided array hold this number, which fits in every dtype.


class Arrays:
    """Makes the arrays of one library, named "torch", "cupy" or "numpy"."""

    def __init__(self, name: str) -> None:
        try:
            self._library = import_module(name)
        except ImportError as error:
            raise Unavailable(f"needs {name} for arrays = {name!r}, found that it fails to import: {error}") from None
        self._name = name
        self._staged: dict[Buffer, Any] = {}

    def convert(self, value: Any, dtype: str) -> Any:
        """Return an argument with each buffer in it replaced by an array of `dtype`."""
        if isinstance(value, list | tuple) and type(value) in (list, tuple):
            return type(value)(self.convert(each, dtype) for each in value)
        if not isinstance(value, Buffer):
            return value
        return self._staged[value] if value in self._staged else self._view(value, dtype)

    def on_stream(self, stream: Stream | None) -> AbstractContextManager[Any]:
        """Make the stream the library's current stream for a `with` block, as a model would."""
        if not stream or not stream.native or stream.gpu.driver.simulated or self._name == "numpy":
            return nullcontext()
        cuda = self._library.cuda
        if self._name == "torch":
            return cuda.stream(cuda.ExternalStream(stream.native))  # type: ignore[no-any-return]
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14 has deprecated `ExternalStream`.
            return cuda.Stream.from_external(stream)  # type: ignore[no-any-return]
        return cuda.ExternalStream(stream.native)  # type: ignore[no-any-return]

    @contextmanager
    def laid_out(self, batch: Batch, calls: Sequence[LocalCall]) -> Iterator[None]:
        """Let `convert` return copies of the calls' buffers in the batch's layout in a `with` block, then copy back."""
        layout = batch.layout
        assert layout
        owners = {each: local for local in calls for each in local.values.values() if isinstance(each, Buffer)}
        plain = {buffer: self._view(buffer, local.dtype) for buffer, local in owners.items()}
        gaps = {}
        for buffer, local in owners.items():
            room = Buffer(buffer.place, buffer.ptr + layout.distance, 2 * buffer.nbytes, buffer.owner)
            wide, count = self._view(room, local.dtype), len(plain[buffer])
            is_chosen = (
                "inputs" if any(part.buffer is buffer for part in local.inputs) else "outputs"
            ) in layout.arrays
            if layout.kind == "transposed":
                rows = count // COLUMNS
                staged = wide[:count].reshape(COLUMNS, rows).T if is_chosen else wide[:count].reshape(rows, COLUMNS)
            elif is_chosen:
                staged, gaps[buffer] = wide[::2], wide[1::2]
                gaps[buffer][...] = _GAP_VALUE
            else:
                staged = wide[:count]
            staged[...] = plain[buffer].reshape(staged.shape)
            self._staged[buffer] = staged
            buffer.place.synchronize()
        yield
        for buffer, local in owners.items():
            buffer.place.synchronize()
            plain[buffer][...] = self._staged.pop(buffer).reshape(len(plain[buffer]))
            if buffer in gaps and (count := int((gaps[buffer] != _GAP_VALUE).sum())):
                sentence = f"{count:,} elements in the gaps of a strided array were overwritten, as if it had none"
                finding = Finding("overrun", 0, buffer.nbytes, sentence)
                local.failures.append(record_damage(buffer, 0, [finding], local.parts[0].data.round))
            buffer.place.synchronize()

    @contextmanager
    def temporary_inputs(self, local: LocalCall) -> Iterator[None]:
        """Let `convert` return copies of the call's inputs for a `with` block. Then drop them, and reuse their memory.

        A caching allocator gives a dropped array's memory to the next array of that size on the same stream. A library
        that reads the input on another stream must prevent that, with a reference or with `record_stream`.
        """
        inputs = [part for part in local.inputs if part not in local.outputs]
        for part in inputs:
            view = self._view(part.buffer, local.dtype)
            self._staged[part.buffer] = view.clone() if self._name == "torch" else view.copy()
        yield
        for part in inputs:
            del self._staged[part.buffer]
            self.empty_like(part.buffer)[...] = _GAP_VALUE

    def empty_like(self, buffer: Buffer) -> Any:
        """Return a new array of bytes from the library's own allocator, with the size and the device of the buffer."""
        return self._library.empty_like(self._view(buffer, "uint8"))

    def _view(self, buffer: Buffer, dtype: str) -> Any:
        if self._name == "torch":
            return self._library.from_dlpack(buffer).view(getattr(self._library, dtype))
        if not isinstance(array := buffer.array, self._library.ndarray):
            raise Unavailable(f"needs memory that {self._name} can reach, found {buffer!r}")
        try:
            return array.view(dtype)
        except TypeError:
            raise Unavailable(f"needs {self._name} to have the dtype {dtype}, found that it does not") from None
