"""The user's object, through which the engine calls a library."""

import inspect
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pytest_gpucomm.calls.arrays import Arrays
from pytest_gpucomm.calls.model import LocalCall, Operation
from pytest_gpucomm.channel.peers import Progress
from pytest_gpucomm.device import Buffer
from pytest_gpucomm.device.place import Place
from pytest_gpucomm.device.streams import stream_handle
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.system import yield_processor


class Adapter:
    """Wraps a transport or collectives, `target`, and supplies the optional methods that the target lacks.

    With `arrays`, the name of an array library, the target gets that library's arrays in place of buffers.
    """

    def __init__(self, target: Any, arrays: str | None = None) -> None:
        self.target = target
        self.arrays = Arrays(arrays) if arrays else None
        self.name = type(target).__name__
        self.progress: Progress = getattr(target, "progress", None)
        stream = getattr(target, "stream", None)
        # An attribute named `stream` may be something other than a CUDA stream, such as a socket.
        self.stream = None if as_cuda_stream(stream) is None else stream
        self.last_start = 0.0  # the moment at which this rank made its latest call
        self._subgroups: dict[tuple[int, ...], Any] = {}

    def has(self, method: str) -> bool:
        return _has_method(self.target, method)

    def require(self, operation: Operation, alternatives: Mapping[str, Operation], *, promised: bool) -> None:
        """Raise unless the target has the operation, which is one of a suite's `alternatives`.

        Raises:
            Unavailable: The target lacks the operation, and its suite has not `promised` it.
            BadInput: The target lacks a promised operation, or has none of the alternatives.
        """
        if not (offered := tuple(filter(self.has, alternatives))):
            raise BadInput(f"the suite's fixture gave a {self.name}, which has none of {', '.join(alternatives)}")
        if operation.name not in offered and promised:
            raise BadInput(f"operations names {operation.name}, but {self.name} has no such method")
        if operation.name not in offered:
            raise Unavailable(
                f"{self.name} has no {operation.name}; operations = {offered!r} on the class leaves these out"
            )

    def check_methods(self, operation: Operation) -> None:
        """Raise `BadInput` unless the target has all methods of the operation or none, with the right parameters."""
        methods = dict(filter(None, [(operation.name, operation.parameters), operation.counterpart]))
        if 0 < sum(map(self.has, methods)) < len(methods):
            raise BadInput(f"{self.name} has only one of {' and '.join(methods)}, and needs both or neither")
        for name in filter(self.has, methods):
            try:
                signature = inspect.signature(getattr(self.target, name))
                signature.bind(*methods[name])
            except ValueError:  # A compiled function may not show its parameters.
                continue
            except TypeError:
                wanted = ", ".join(methods[name])
                raise BadInput(f"{self.name}.{name} must take ({wanted}), but takes {signature}") from None

    def make_subgroup(self, ranks: tuple[int, ...], operation: Operation, *, is_member: bool) -> None:
        """Create the subgroup of these ranks, unless it exists. Collective over all ranks, not only the members."""
        if not self.has("subgroup"):
            raise Unavailable(f"{self.name} has no subgroup(ranks)")
        if ranks not in self._subgroups:
            self._subgroups[ranks] = made = self.target.subgroup(list(ranks))
            if is_member and not _has_method(made, operation.name):
                raise BadInput(f"{self.name}.subgroup({list(ranks)}) must give its members collectives, not {made!r}")

    def start(self, local: LocalCall) -> Any:
        """Make this rank's share of a call, and return the call's handle or None."""
        if not local.method:
            return None
        name, parameters = local.method
        target = self._subgroups[local.call.ranks] if local.call.subgroup else self.target
        self.last_start = time.perf_counter()
        return getattr(target, name)(*(self._argument(local.values[each], local.dtype) for each in parameters))

    def register(self, buffer: Buffer) -> Any:
        """Return the descriptor by which a peer reaches the buffer. By default it is the buffer's address."""
        return self.target.register(self._argument(buffer)) if self.has("register") else buffer.ptr

    def deregister(self, descriptors: Iterable[Any]) -> None:
        if self.has("deregister"):
            for descriptor in descriptors:
                self.target.deregister(descriptor)

    def flush(self, peers: Iterable[int]) -> list[Any]:
        """Start to complete this rank's puts at each of these peers, and return the handles."""
        return [self.target.flush(peer) for peer in dict.fromkeys(peers)] if self.has("flush") else []

    def _argument(self, value: Any, dtype: str = "uint8") -> Any:
        return self.arrays.convert(value, dtype) if self.arrays else value


def as_cuda_stream(value: object) -> int | None:
    """Return the native handle of one of our streams or of another library's, or None for any other value."""
    with suppress(BadInput, TypeError, ValueError):
        return stream_handle(value, None)
    return None


def wait_for(handles: Iterable[Any], progress: Progress, places: Sequence[Place] = ()) -> None:
    """Wait for what calls have returned: None, a handle whose `done()` is polled, or else a handle with `wait()`.

    On a GPU, PyTorch's `wait()` only makes a stream wait. So after any `wait()`, each of `places` is synchronised.
    """
    __tracebackhide__ = True
    handles = [handle for handle in handles if handle is not None]
    polled = [handle for handle in handles if _has_method(handle, "done")]
    blocking = [handle for handle in handles if not _has_method(handle, "done")]
    for handle in blocking:
        if not _has_method(handle, "wait"):
            raise BadInput(f"each call returns None, or a handle with done() or wait(), not {handle!r}")
        handle.wait()
    if blocking:
        for place in places:
            place.synchronize()
    while polled := [handle for handle in polled if not _is_done(handle)]:
        if progress:
            progress()
        yield_processor()


def _has_method(target: object, name: str) -> bool:
    return callable(getattr(target, name, None))


def _is_done(handle: Any) -> bool:
    if not handle.done():
        return False
    if _has_method(handle, "result"):
        handle.result()  # A future is also done when it has failed.
    return True
