"""A NCCL communicator whose calls take buffers, validate their arguments, and wait until they are done."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import accumulate
from pathlib import Path
from typing import Any, get_args

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.device import Buffer, Gpu, as_buffer
from pytest_gpucomm.device.streams import stream_handle
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import LoadedLibrary
from pytest_gpucomm.system import loaded_file, yield_processor
from pytest_gpucomm.transports.fallback import LARGE
from pytest_gpucomm.transports.nccl.log import NcclLog
from pytest_gpucomm.transports.nccl.registration import Registration, alloc_registered
from pytest_gpucomm.transports.nccl.routes import is_p2p_disabled

# Each ncclDataType_t, and the bytes in an element.
_TYPES = {"int8": (0, 1), "uint8": (1, 1), "int32": (2, 4), "uint32": (3, 4), "int64": (4, 8), "uint64": (5, 8)}
_TYPES |= {"float16": (6, 2), "float32": (7, 4), "float64": (8, 8), "bfloat16": (9, 2)}
_BYTE = 1
_OPS = {"sum": 0, "max": 2, "min": 3, "avg": 4}  # each ncclRedOp_t
_FIRST_TO_SHARE_A_GPU = (2, 30)
_BLOCKS_ON_A_GPU = 32

SHARED_GPU = "NCCL ranks shared a GPU, so they posed as separate hosts and used sockets"


def pose_as_hosts(gpu: Gpu, peers: Peers) -> bool:
    """Return whether any ranks share a GPU. If so, make NCCL treat each rank as a separate host. Collective.

    NCCL would otherwise refuse two ranks on one GPU. Ranks that pose as hosts communicate over sockets.
    """
    if not _prepare_sharing(gpu, peers):
        return False
    _pose(peers)
    return True


def _prepare_sharing(gpu: Gpu, peers: Peers) -> bool:
    """Return whether ranks share a GPU. If they do and are all on one host, keep NCCL on loopback. Collective."""
    is_shared = len(set(peers.allgather((peers.hosts[peers.rank], gpu.number)))) < peers.size
    if is_shared and len(set(peers.hosts)) == 1:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    return is_shared


def _pose(peers: Peers) -> None:
    os.environ["NCCL_HOSTID"] = f"{peers.hosts[peers.rank]}-rank{peers.rank}"
    os.environ["NCCL_NET"] = "Socket"


def allow_shared_gpus(gpu: Gpu, peers: Peers, version: tuple[int, int, int]) -> bool:
    """Configure NCCL for ranks that share a GPU. Return whether they must pose as separate hosts. Collective.

    From 2.30, NCCL can use its P2P transport between ranks on one GPU, unless NCCL_MULTI_RANK_GPU_ENABLE is 0. Between
    such ranks NCCL ignores NCCL_P2P_DISABLE, which applies only between two GPUs. So if P2P must be off, the ranks
    still pose as separate hosts.
    """
    if not _prepare_sharing(gpu, peers):
        return False
    may_use_p2p = version >= _FIRST_TO_SHARE_A_GPU and not is_p2p_disabled()
    if not may_use_p2p or os.environ.setdefault("NCCL_MULTI_RANK_GPU_ENABLE", "1") == "0":
        _pose(peers)
        return True
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # NVLS supports only one rank per GPU.
    if peers.size > 2:  # By default, a GPU has room for the blocks of only two ranks.
        os.environ.setdefault("NCCL_MAX_CTAS", str(max(1, _BLOCKS_ON_A_GPU // peers.size)))
    return False


class Nccl:
    """The NCCL library and communicator of one process. Tests share the communicator, because NCCL starts slowly."""

    def __init__(self, gpu: Gpu, peers: Peers, folder: Path) -> None:
        self.log = None if "NCCL_DEBUG_FILE" in os.environ else NcclLog(folder / "nccl.log")
        if self.log:
            self.log.start()

        from cuda import pathfinder

        pathfinder.load_nvidia_dynamic_lib("nccl")
        from cupy.cuda import nccl

        self.library = nccl
        number = nccl.get_version()
        self.version = number // 10000, number // 100 % 100, number % 100
        self.poses_as_hosts = allow_shared_gpus(gpu, peers, self.version)
        self.loaded = LoadedLibrary("nccl", ".".join(map(str, self.version)), str(loaded_file("libnccl") or ""))
        self.moved_large = False  # in the test that is running
        self.rank, self.size = peers.rank, peers.size
        self.communicator: Any = None

    def connect(self, peers: Peers) -> None:
        """Make a communicator, unless every rank still has its own. Collective."""
        if all(peers.allgather(self.communicator is not None)):
            return
        self.abort()
        try:
            unique_id = peers.broadcast(self.library.get_unique_id() if peers.rank == 0 else None)
            self.communicator = self.library.NcclCommunicator(peers.size, unique_id, peers.rank)
        finally:
            if self.log:
                self.log.drain()

    def abort(self) -> None:
        """Abort the communicator. That also ends its kernels, which would wait for their peers for ever."""
        if self.communicator is not None:
            self.communicator.abort()
            self.communicator = None

    def close(self) -> None:
        if self.communicator is not None:
            self.communicator.destroy()


class NcclComm:
    """A NCCL communicator over the test's ranks. The `nccl_comm` fixture provides it.

    The calls take buffers, or contiguous CuPy or PyTorch arrays, on this rank's GPU. A call that is given a `stream`
    only queues its work there. Without a stream, a call waits until it is done. A call raises `BadInput` for a buffer
    on another device or of the wrong size, and `RuntimeError` if NCCL fails.

    Attributes:
        rank: This rank's number.
        size: The number of ranks.
        device: This rank's `Gpu`.
        native: CuPy's `NcclCommunicator`, for calls that this class lacks.
    """

    def __init__(self, nccl: Nccl, device: Gpu) -> None:
        self.native = nccl.communicator  # a cupy.cuda.nccl.NcclCommunicator
        self.rank, self.size = nccl.rank, nccl.size
        self.device = device
        self.log = nccl.log
        self._nccl = nccl
        self._nccl.moved_large = False
        self._depth = 0
        self._registered: list[Buffer] = []
        self._sent: dict[int, list[int]] = {}  # the sizes, by peer
        self._received: dict[int, list[int]] = {}

    def __repr__(self) -> str:
        return f"<NCCL rank {self.rank} of {self.size}>"

    @property
    def version(self) -> tuple[int, int, int]:
        """The version of the library that is loaded, such as `(2, 28, 9)`."""
        return self._nccl.version

    @property
    def transports(self) -> list[str]:
        """The transports over which this rank has sent so far, such as `P2P/CUMEM`, `SHM` or `NET/Socket`."""
        return self._nccl.log.transports(self.rank) if self._nccl.log else []

    @property
    def poses_as_hosts(self) -> bool:
        """Whether the ranks share a GPU, and NCCL treats them as separate hosts that are connected by sockets."""
        return self._nccl.poses_as_hosts

    def alloc(self, size: int | str, registration: Registration = "buffer") -> Buffer:
        """Return a guarded buffer that is registered with the communicator until the test ends.

        Args:
            size: A number of bytes, or text such as "4MiB".
            registration: "buffer" for `ncclCommRegister`, or "window" for a symmetric window. Creating a window is
                collective. A call on windows must use the same offsets on every rank.

        Raises:
            BadInput: `registration` is neither "buffer" nor "window".
            Unavailable: NCCL does not offer this registration here, so the test skips.
        """
        if registration not in get_args(Registration):
            raise BadInput(f"{registration!r} is not a registration: choose {', '.join(get_args(Registration))}")
        nccl, native = self._nccl, self.native
        buffer = alloc_registered(self.device, native.comm, size, registration, lambda: nccl.communicator is native)
        self._registered.append(buffer)  # Keeps the registration alive even if the test drops the buffer.
        return buffer

    def send(self, buffer: Any, peer: int, *, stream: Any = None) -> None:
        """Send the buffer to rank `peer`, whose `recv` must be of the same size.

        Raises:
            BadInput: `peer` is not a rank, or is this rank and the call is outside `group`.
        """
        self._point_to_point(self.native.send, self._sent, buffer, peer, stream)

    def recv(self, buffer: Any, peer: int, *, stream: Any = None) -> None:
        """Fill the buffer from rank `peer`, whose `send` must be of the same size.

        Raises:
            BadInput: `peer` is not a rank, or is this rank and the call is outside `group`.
        """
        self._point_to_point(self.native.recv, self._received, buffer, peer, stream)

    def all_gather(self, dst: Any, src: Any, *, stream: Any = None) -> None:
        """Fill `dst` with every rank's `src`, in the order of the ranks."""
        dst, src = self._ends(dst, src, self.size)
        with self._on(stream) as handle:
            self.native.allGather(src.ptr, dst.ptr, src.nbytes, _BYTE, handle)

    def all_to_all(self, dst: Any, src: Any, *, stream: Any = None) -> None:
        """Send block `r` of `src` to rank `r`, and receive block `r` of `dst` from it, for every rank.

        Raises:
            BadInput: The buffers differ in size, or do not divide into one equal block for each rank.
        """
        dst, src = self._ends(dst, src)
        block, rest = divmod(src.nbytes, self.size)
        if rest:
            raise BadInput(f"{src!r} does not divide into a block for each of {self.size} ranks")
        self.all_to_all_v(dst, src, [block] * self.size, [block] * self.size, stream=stream)

    def all_to_all_v(
        self, dst: Any, src: Any, dst_sizes: Sequence[int], src_sizes: Sequence[int], *, stream: Any = None
    ) -> None:
        """Exchange blocks as `all_to_all` does, but with a separate size for each block.

        Args:
            dst_sizes: The bytes to receive from each rank. They must add up to the size of `dst`.
            src_sizes: The bytes to send to each rank. They must add up to the size of `src`.
        """
        received, sent = self._parts(dst, dst_sizes), self._parts(src, src_sizes)
        with self._on(stream) as handle, self._grouped():
            for peer in range(self.size):
                self.native.send(*sent[peer], _BYTE, peer, handle)
                self.native.recv(*received[peer], _BYTE, peer, handle)

    def broadcast(self, buffer: Any, root: int = 0, *, stream: Any = None) -> None:
        """Copy the buffer of rank `root` into the buffer of every other rank.

        Raises:
            BadInput: `root` is not a rank of the communicator.
        """
        buffer = self._own(buffer)
        self._check_root(root)
        with self._on(stream) as handle:
            self.native.broadcast(buffer.ptr, buffer.ptr, buffer.nbytes, _BYTE, root, handle)

    def all_reduce(self, dst: Any, src: Any, dtype: Any = None, op: str = "sum", *, stream: Any = None) -> None:
        """Combine the `src` of all ranks element by element, and write the result to every rank's `dst`.

        Args:
            dtype: The type of the elements. It is needed for a `Buffer`, while an array has its own dtype.
            op: sum, max, min or avg.

        Raises:
            BadInput: The buffers differ in size, or `dtype` or `op` is unknown.
        """
        arguments = _reduction(*self._ends(dst, src), getattr(src, "dtype", None) if dtype is None else dtype, op)
        with self._on(stream) as handle:
            self.native.allReduce(*arguments, handle)

    def reduce(
        self, dst: Any, src: Any, dtype: Any = None, op: str = "sum", root: int = 0, *, stream: Any = None
    ) -> None:
        """Reduce as `all_reduce` does, but write the result only to the `dst` of rank `root`.

        `src`, `dtype` and `op` are as for `all_reduce`.

        Raises:
            BadInput: `root` is not a rank of the communicator, or `all_reduce` would refuse the arguments.
        """
        arguments = _reduction(*self._ends(dst, src), getattr(src, "dtype", None) if dtype is None else dtype, op)
        self._check_root(root)
        with self._on(stream) as handle:
            self.native.reduce(*arguments, root, handle)

    def reduce_scatter(self, dst: Any, src: Any, dtype: Any = None, op: str = "sum", *, stream: Any = None) -> None:
        """Reduce as `all_reduce` does, split the result into equal blocks, and write block `r` to rank `r`'s `dst`.

        `dtype` and `op` are as for `all_reduce`.

        Raises:
            BadInput: `src` does not have one block of the size of `dst` for each rank, or `dtype` or `op` is unknown.
        """
        block, whole = self._own(dst), self._own(src)
        if whole.nbytes != block.nbytes * self.size:
            raise BadInput(
                f"the source of {block!r} must have {block.nbytes * self.size:,} bytes, not {whole.nbytes:,}"
            )
        arguments = _reduction(block, whole, getattr(src, "dtype", None) if dtype is None else dtype, op)
        with self._on(stream) as handle:
            self.native.reduceScatter(*arguments, handle)

    @contextmanager
    def group(self, *, wait: bool = True) -> Iterator[None]:
        """Collect the calls of a `with` block, and start them together at the end of the block.

        An exchange needs a group, since a send would otherwise wait for a receive that has not yet been called. At the
        end of the block, the host waits for the calls that were given no stream.

        Args:
            wait: With False, the host waits neither for the GPU's earlier work nor for the calls. Give each call a
                stream in that case.
        """
        with self._on(None) if wait else nullcontext(), self._grouped():
            yield

    def check_errors(self) -> None:
        """Raise any error that NCCL has met in the background, and abort the communicator if there is one.

        Call this method while you poll a stream, because the stream's work never finishes after such an error.
        """
        try:
            self.native.check_async_error()
        except RuntimeError:
            self._nccl.abort()
            raise

    def check_sizes(self, peers: Peers) -> None:
        """Raise `BadInput` if a send and its receive differed in size, which NCCL does not report. Collective."""
        for sender, theirs in peers.fetch(self._sent, list(self._received)).items():
            sent, received = theirs.get(self.rank, []), self._received.get(sender, [])
            # Compare only lists of equal length, since calls that were made on `native` are not recorded.
            if len(sent) == len(received) and sent != received:
                given, taken = next(pair for pair in zip(sent, received, strict=True) if pair[0] != pair[1])
                raise BadInput(f"rank {sender} sent {given:,} bytes to a recv of {taken:,}: NCCL needs equal sizes")

    def _point_to_point(
        self, call: Callable[..., None], sizes: dict[int, list[int]], array: Any, peer: int, stream: Any
    ) -> None:
        buffer = self._own(array)
        if peer not in range(self.size):
            raise BadInput(f"peer must be a rank from 0 to {self.size - 1}, not {peer!r}")
        if peer == self.rank and not self._depth:
            raise BadInput("a rank can send to itself only within group(), beside the matching recv")
        sizes.setdefault(peer, []).append(buffer.nbytes)
        with self._on(stream) as handle:
            call(buffer.ptr, buffer.nbytes, _BYTE, peer, handle)

    def _check_root(self, root: int) -> None:
        if root not in range(self.size):
            raise BadInput(f"root must be a rank from 0 to {self.size - 1}, not {root!r}")

    def _own(self, array: Any) -> Buffer:
        buffer = as_buffer(array)
        if buffer.nbytes and buffer.place.index != self.device.index:
            raise BadInput(f"this rank's communicator is on {self.device}, so it cannot take {buffer!r}")
        if buffer.nbytes >= LARGE:
            self._nccl.moved_large = True
        return buffer

    def _ends(self, dst: Any, src: Any, times: int = 1) -> tuple[Buffer, Buffer]:
        dst, src = self._own(dst), self._own(src)
        if dst.nbytes != src.nbytes * times:
            raise BadInput(f"the destination of {src!r} must have {src.nbytes * times:,} bytes, not {dst.nbytes:,}")
        return dst, src

    def _parts(self, array: Any, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """Return the address and size of each rank's part."""
        buffer = self._own(array)
        if len(sizes) != self.size or min(sizes) < 0 or sum(sizes) != buffer.nbytes:
            raise BadInput(f"{buffer!r} needs {self.size} sizes that add up to its own, not {sizes!r}")
        return [(buffer.ptr + stop - size, size) for size, stop in zip(sizes, accumulate(sizes), strict=True)]

    @contextmanager
    def _grouped(self) -> Iterator[None]:
        self._nccl.library.groupStart()
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            self._nccl.library.groupEnd()

    @contextmanager
    def _on(self, stream: Any) -> Iterator[int]:
        if (handle := stream_handle(stream, self.device.index)) is not None:
            yield handle
        elif self._depth:
            yield self.device.own_stream
        else:
            self.device.synchronize()
            yield self.device.own_stream
            while not self.device.driver.stream_is_done(self.device.index, self.device.own_stream):
                self.check_errors()
                yield_processor()
            self.check_errors()


def _reduction(dst: Buffer, src: Buffer, dtype: Any, op: str) -> tuple[int, ...]:
    """Return the arguments that NCCL's reductions share: source, destination, count, dtype and op."""
    name = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    if name not in _TYPES:
        raise BadInput(f"{dtype!r} is not a dtype of NCCL: give dtype= as one of {', '.join(_TYPES)}")
    if op not in _OPS:
        raise BadInput(f"{op!r} is not an op for a reduction: choose {', '.join(_OPS)}")
    code, itemsize = _TYPES[name]
    if dst.nbytes % itemsize or src.ptr % itemsize or dst.ptr % itemsize:
        raise BadInput(f"{src!r} and {dst!r} must hold whole, aligned elements of {name}")
    return src.ptr, dst.ptr, dst.nbytes // itemsize, code, _OPS[op]
