"""The mechanisms that copy one buffer to another."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from pytest_gpucomm.device import kernels
from pytest_gpucomm.device.buffer import Buffer
from pytest_gpucomm.device.driver import Attribute
from pytest_gpucomm.device.kernel import THREADS
from pytest_gpucomm.device.place import Place
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.raw_gpu import RawGpu
from pytest_gpucomm.device.streams import Stream
from pytest_gpucomm.device.tap import Move, Transfer
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import Arrival
from pytest_gpucomm.units import exact_size

_MAX_COPY_BLOCKS = 65536
_MAX_THREADS = 64
_SAMPLE = 64  # bytes


class Via(NamedTuple):
    """One mechanism of copying. `Gpu.copy`, `GpuPair.copy` and the built-in tests all read these records.

    name: The value of `via=`, which is also the mechanism's name in reports.
    issue: Starts the copy. It takes the issuing GPU, the destination's GPU number, a stream, dst, src and nbytes.
    blocking: The call has no stream parameter, so it runs on the legacy default stream.
    on_stream: The mechanism to use instead if the test passes a stream other than the default stream.
    stream_error: The message for a test that names a stream, if the mechanism has no form on a stream.
    issuer: Whether the source GPU or the destination GPU issues a copy between two GPUs.
    needs_access: The issuing GPU must have peer access to the other one.
    falls_back: If the pair cannot have that peer access, the copy goes through host memory instead of failing.
    local: `Gpu.copy` offers the mechanism, because its call does not name a second GPU.
    direct: Between two GPUs, it moves the bytes by a kernel's loads or stores.
    needs: The attribute that the issuing GPU must have, and the reason to give for the skip if the GPU lacks it.
    issue_many: Starts many copies in one call. It takes the issuing GPU, a stream, and lists of dst, src and nbytes.
    """

    name: str
    issue: Callable[[RawGpu, int, int, int, int, int], None]
    blocking: bool = False
    on_stream: str | None = None
    stream_error: str | None = None
    issuer: Literal["src", "dst"] = "src"
    needs_access: bool = False
    falls_back: bool = False
    local: bool = False
    direct: bool = False
    needs: tuple[Attribute, str] | None = None
    issue_many: Callable[[RawGpu, int, list[int], list[int], list[int]], None] | None = None


def _memcpy(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    gpu.driver.copy(gpu.index, dst, src, nbytes)


def _memcpy_async(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    gpu.driver.copy_async(gpu.index, dst, src, nbytes, stream)


def _peer(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    gpu.driver.copy_peer(target, dst, gpu.index, src, nbytes)


def _peer_async(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    gpu.driver.copy_peer_async(target, dst, gpu.index, src, nbytes, stream)


def _kernel(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    gpu.run(kernels.copy_bytes, min(nbytes // (16 * THREADS) + 1, _MAX_COPY_BLOCKS), (dst, src, nbytes), stream)


def _tma(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    gpu.run(kernels.copy_by_tma, min(nbytes // kernels.TMA_TILE + 1, _MAX_COPY_BLOCKS), (dst, src, nbytes), stream)


def _batch(gpu: RawGpu, stream: int, dsts: list[int], srcs: list[int], sizes: list[int]) -> None:
    if not stream:
        raise BadInput("a batch of copies cannot go on the default stream")
    gpu.driver.copy_batch(gpu.index, dsts, srcs, sizes, stream)


def _batch_of_one(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    _batch(gpu, stream, [dst], [src], [nbytes])


def _cupy(gpu: RawGpu, target: int, stream: int, dst: int, src: int, nbytes: int) -> None:
    gpu.driver.copy_cupy(target, dst, gpu.index, src, nbytes)


_NO_BATCH = "needs cuMemcpyBatchAsync, found a driver or cuda-bindings without it; it came with CUDA 12.8"
_NO_TMA = "needs TMA, found a GPU below compute capability 9.0, or one of 12.0 with an NVRTC before 12.8"

_VIAS = (
    Via("memcpy", _memcpy, blocking=True, on_stream="memcpy_async", local=True),
    Via("memcpy_async", _memcpy_async, local=True),
    Via("peer", _peer, blocking=True, on_stream="peer_async"),
    Via("peer_async", _peer_async),
    Via("push", _kernel, needs_access=True, local=True, direct=True),
    Via("pull", _kernel, issuer="dst", needs_access=True, local=True, direct=True),
    # Where peer access is offered but off, CuPy would turn it on by itself.
    Via("cupy", _cupy, blocking=True, stream_error="CuPy's copy takes no stream", needs_access=True, falls_back=True),
    Via("batch", _batch_of_one, local=True, needs=("batch", _NO_BATCH), issue_many=_batch),
    Via("tma", _tma, needs_access=True, local=True, direct=True, needs=("tma", _NO_TMA)),
)
VIAS = {via.name: via for via in _VIAS}


def require_equal_sizes(dst: Buffer, src: Buffer) -> None:
    """Raise `BadInput` unless the two buffers have the same size."""
    if dst.nbytes != src.nbytes:
        raise BadInput(f"the source has {exact_size(src.nbytes)}, but the destination has {exact_size(dst.nbytes)}")


def copy(gpu: RawGpu, dst: Buffer, src: Buffer, via: Via, stream: int | None, access: str | None = None) -> None:
    """Issue a copy from `gpu`. Without a stream, wait for both ends before the copy and after the copy."""
    if stream is not None:
        if via.stream_error:
            raise BadInput(via.stream_error)
        start(gpu, dst, src, VIAS[via.on_stream] if stream and via.on_stream else via, stream, access)
        return
    _synchronize(src.place, dst.place, gpu)
    require_equal_sizes(dst, src)
    provenance.compare(dst, src, partial(_starts_alike, dst, src))
    started = time.perf_counter()
    arrival = _issue(gpu, dst, src, via, None, access)
    try:
        _synchronize(src.place, dst.place, gpu)
    finally:  # The copy is also recorded if the wait fails, so that the report can name it as a suspect.
        provenance.copied(dst, src, arrival._replace(seconds=time.perf_counter() - started))


def _starts_alike(dst: Buffer, src: Buffer) -> bool:
    """Return whether most of the first bytes of both buffers are equal. The test may have changed a few of them."""
    ours, theirs = (each.place.read(each.ptr, min(each.nbytes, _SAMPLE), 0) for each in (dst, src))
    return bool(np.mean(ours == theirs) > 0.5)


def start(gpu: RawGpu, dst: Buffer, src: Buffer, via: Via, stream: int | None, access: str | None) -> None:
    """Issue a copy from `gpu` without waiting for it, and record its path for the check of `dst`."""
    provenance.copied(dst, src, _issue(gpu, dst, src, via, stream, access), stream)


def _issue(gpu: RawGpu, dst: Buffer, src: Buffer, via: Via, stream: int | None, access: str | None) -> Arrival:
    require_equal_sizes(dst, src)
    arrival, move, stream = _prepare(gpu, dst, src, via, stream, access)
    if dst.nbytes:
        gpu.tap.issue(Transfer(arrival, move, dst.ptr, src.ptr, dst.nbytes, gpu, stream))
    return arrival


def copy_many(
    gpu: RawGpu, dst: Buffer, src: Buffer, shapes: npt.ArrayLike, via: Via, access: str | None = None, threads: int = 1
) -> None:
    """Issue a copy from `gpu` for each destination offset, source offset and size in `shapes`, and wait once.

    Several `threads` share the copies between them. They start together. Each thread has a stream of its own,
    unless the mechanism takes no stream.
    """
    if not isinstance(threads, int) or not 0 < threads <= _MAX_THREADS:
        raise BadInput(f"threads takes a whole number from 1 to {_MAX_THREADS}, not {threads!r}")
    table = np.asarray(shapes)
    if table.shape[1:] != (3,) or table.dtype.kind not in "iu":
        raise BadInput("shapes takes one or more (dst_offset, src_offset, size), in whole numbers")
    dst_at, src_at, sizes = table.astype(np.int64).T
    fits = (
        (sizes > 0)
        & (np.minimum(dst_at, src_at) >= 0)
        & (sizes <= dst.nbytes - dst_at)
        & (sizes <= src.nbytes - src_at)
    )
    if not fits.all():
        raise BadInput(f"the shape {table[fits.argmin()].tolist()} is empty, or is not inside {dst!r} and {src!r}")
    columns = (dst_at + dst.ptr).tolist(), (src_at + src.ptr).tolist(), sizes.tolist()
    streams = [Stream(gpu) for _ in range(min(threads, len(sizes)))] if threads > 1 and not via.blocking else []
    handles: list[int | None] = [stream.native for stream in streams] or [None] * min(threads, len(sizes))
    shares = [_prepare(gpu, dst, src, via, handle, access) for handle in handles]
    arrival = shares[0][0]

    def issue_share(number: int) -> None:
        _, move, stream = shares[number]
        own = [column[number :: len(shares)] for column in columns]
        if not gpu.tap.passive:
            for target, source, nbytes in zip(*own, strict=True):
                gpu.tap.issue(Transfer(arrival, move, target, source, nbytes, gpu, stream))
        elif via.issue_many:
            via.issue_many(gpu, stream, *own)
        else:
            for piece in zip(*own, strict=True):
                move(*piece)

    _synchronize(src.place, dst.place, gpu)
    _call_together(issue_share, len(shares))
    # The pieces are recorded as one range, which includes the gaps between them.
    provenance.delivered(dst[dst_at.min() : (dst_at + sizes).max()], arrival)
    _synchronize(src.place, dst.place, gpu)


def _call_together(function: Callable[[int], None], count: int) -> None:
    """Call the function with each number below `count`. Several calls start at once, each in a thread of its own."""
    if count == 1:
        function(0)
        return
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda _: function(barrier.wait()), range(count)))


def _prepare(
    gpu: RawGpu, dst: Buffer, src: Buffer, via: Via, stream: int | None, access: str | None
) -> tuple[Arrival, Move, int]:
    """Return a copy's path, the function that issues it, and its stream. Skip if the GPU lacks the mechanism."""
    if via.needs and not gpu.driver.attribute(gpu.index, via.needs[0]):
        raise Unavailable(via.needs[1])
    if stream is None:
        stream = 0 if via.blocking else gpu.own_stream
    crosses = src.home != dst.home and None not in (src.home, dst.home)
    arrival = Arrival(src.home, dst.home, via.name, access, direct=crosses and via.direct)
    return arrival, partial(via.issue, gpu, gpu.index if dst.home is None else dst.home, stream), stream


def _synchronize(*places: Place) -> None:
    for place in {place.index: place for place in places}.values():
        place.synchronize()
