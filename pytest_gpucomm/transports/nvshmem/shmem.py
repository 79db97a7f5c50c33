"""The interface that real and simulated NVSHMEM both implement.

A PE (processing element) is one process of an NVSHMEM job. This interface numbers PEs as the world team does. Every
transfer, signal and wait is enqueued on a CUDA stream.
"""

from typing import Any, NamedTuple, Protocol

from pytest_gpucomm.device import Kernel

WORLD = 0


class ShmemVia(NamedTuple):
    """One way to perform a get or a put.

    `get` and `put` name functions of NVSHMEM's bindings. If `in_kernel` is set, they name kernels in `kernels.cu`
    instead. A transfer that is not `blocking` may use its buffers until the next quiet.
    """

    name: str
    get: str
    put: str
    in_kernel: bool = False
    blocking: bool = True


class SignalVia(NamedTuple):
    """One way to put data and then set a signal.

    `kernel` names a kernel in `kernels.cu` that does both. If `kernel` is None, NVSHMEM's put-with-signal is used. If
    `fences` is set, earlier puts to the same PE are also delivered before the signal.
    """

    name: str
    kernel: str | None = None
    fences: bool = False


_VIAS = (
    ShmemVia("host", "getmem_on_stream", "putmem_on_stream"),
    ShmemVia("nbi", "getmem_nbi_on_stream", "putmem_nbi_on_stream", blocking=False),
    ShmemVia("kernel", "get_kernel", "put_kernel", in_kernel=True),
    ShmemVia("scalar", "get_scalar", "put_scalar", in_kernel=True),
)
VIAS = {via.name: via for via in _VIAS}
SIGNAL_VIAS = {via.name: via for via in (SignalVia("signal"), SignalVia("fence", "put_fence_flag", fences=True))}


class CollectiveKind(NamedTuple):
    """Whether each buffer of a collective has a block for every PE, and whether the collective takes an op."""

    dst_has_blocks: bool = False
    src_has_blocks: bool = False
    reduces: bool = False


COLLECTIVES = {
    "reduce": CollectiveKind(reduces=True),
    "reducescatter": CollectiveKind(src_has_blocks=True, reduces=True),
    "fcollect": CollectiveKind(dst_has_blocks=True),
    "alltoall": CollectiveKind(dst_has_blocks=True, src_has_blocks=True),
    "broadcast": CollectiveKind(),
}


class Collective(NamedTuple):
    """The arguments of `Team.collective`, with addresses for the buffers. `nbytes` is the size of one block."""

    name: str
    dst: int
    src: int
    nbytes: int
    dtype: str
    op: str | None
    root: int | None


class Shmem(Protocol):
    """One small method for each NVSHMEM call. Pointers, streams and teams are passed as integers."""

    native: Any
    # Whether initialisation really worked. NVSHMEM can report success after a failed initialisation, and the first
    # allocation then terminates the process.
    started: bool
    # Whether PEs share a GPU without MPS. A collective, or a team's barrier, would then terminate the process.
    limited: bool

    def malloc(self, nbytes: int) -> int: ...
    def free(self, ptr: int) -> None: ...
    def get(self, dst: int, src: int, nbytes: int, pe: int, via: ShmemVia, stream: int) -> None: ...
    def put(self, dst: int, src: int, nbytes: int, pe: int, via: ShmemVia, stream: int) -> None: ...
    def put_signal(
        self, dst: int, src: int, nbytes: int, signal: int, value: int, pe: int, via: SignalVia, stream: int
    ) -> None: ...
    def signal(self, signal: int, value: int, pe: int, stream: int) -> None: ...
    def wait_signal(self, signal: int, value: int, stream: int) -> None: ...
    def fetch_add(self, tickets: int, count: int, counter: int, pe: int, stream: int) -> None: ...
    def quiet(self, stream: int) -> None: ...
    def barrier(self, team: int, stream: int) -> None: ...
    def collective(self, team: int, call: Collective, stream: int) -> None: ...
    def split(self, parent: int, start: int, stride: int, size: int) -> int | None: ...
    def destroy(self, team: int) -> None: ...
    def prepare(self, kernel: Kernel) -> None: ...
