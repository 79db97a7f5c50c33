"""An ordered pair of GPUs, and peer access between them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from pytest_gpucomm.device import copies
from pytest_gpucomm.device.buffer import Buffer
from pytest_gpucomm.device.driver import ALREADY_ENABLED, NOT_ENABLED, TOO_MANY_PEERS, Copy3d, CudaError, Volume
from pytest_gpucomm.device.foreign import as_buffer
from pytest_gpucomm.device.gpu import Gpu
from pytest_gpucomm.device.provenance import MAX_SPANS_OF_ONE, provenance
from pytest_gpucomm.device.streams import stream_handle
from pytest_gpucomm.device.tap import Transfer
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import Arrival
from pytest_gpucomm.machine.access import ACCESS, fullest_access, offers
from pytest_gpucomm.machine.topology import Topology

_NAMES = {state: name for name, state in ACCESS.items()}


class GpuPair:
    """An ordered pair of GPUs. The `gpu_pair` fixture provides it.

    The state of peer access is named from the source's point of view. In the state src_to_dst, the source GPU can reach
    the memory of the destination GPU. The other states are dst_to_src, both and off.

    Attributes:
        src: The source GPU.
        dst: The destination GPU.
        link: The link between the two GPUs as `nvidia-smi topo -m` names it, such as `NV4`.
        loopback: Whether `src` and `dst` are the same GPU.
    """

    def __init__(self, src: Gpu, dst: Gpu, topology: Topology) -> None:
        self.src = src
        self.dst = dst
        self.link = topology.link(src.index, dst.index)
        self.loopback = src.index == dst.index
        self._topology = topology
        self._access: tuple[bool, bool] | None = None  # known only inside `peer_access`

    def __repr__(self) -> str:
        return f"<{self.src} -> {self.dst} ({self.link})>"

    def offers(self, state: str) -> bool:
        """Return whether the hardware allows this state of peer access.

        Raises:
            BadInput: `state` is not off, src_to_dst, dst_to_src or both.
        """
        if state not in ACCESS:
            raise BadInput(f"{state!r} is not a state of peer access: choose {', '.join(ACCESS)}")
        return offers(self._topology, self.src.index, self.dst.index, state)

    @property
    def fullest_access(self) -> str:
        """The state with the most peer access that the pair offers."""
        return fullest_access(self._topology, self.src.index, self.dst.index)

    @contextmanager
    def peer_access(self, state: str) -> Iterator[None]:
        """Set the state of peer access for a `with` block, and restore the earlier state afterwards.

        Both GPUs are synchronised at the start and at the end of the block.

        Args:
            state: off, src_to_dst, dst_to_src or both.

        Raises:
            BadInput: `state` is none of those four.
            Unavailable: The pair does not offer the state, or a GPU is at its limit of peers, so the test skips.
            CudaError: The driver advertises peer access, but fails to enable it.
        """
        if not self.offers(state):
            found = "one GPU" if self.loopback else f"none between {self.src} and {self.dst} ({self.link})"
            raise Unavailable(f"needs peer access, found {found}")
        self.synchronize()  # Queued kernels may need the peer access that they were launched with.
        with ExitStack() as restore:
            restore.callback(setattr, self, "_access", self._access)
            for (gpu, peer), on in zip(self._directions, ACCESS[state], strict=True):
                restore.callback(self._set, gpu, peer, self._set(gpu, peer, on))
            restore.callback(self.synchronize)
            self._access = ACCESS[state]
            yield

    def synchronize(self) -> None:
        """Wait for all work on both GPUs."""
        self.src.synchronize()
        self.dst.synchronize()

    def copy(self, dst: Any, src: Any, via: str = "memcpy", stream: Any = None) -> None:
        """Copy a buffer on either GPU of the pair to a buffer on the other GPU.

        Args:
            dst: A buffer, or a contiguous CuPy or PyTorch array.
            src: A buffer or array of the same size.
            via: The mechanism: memcpy, memcpy_async, peer, peer_async, batch, cupy, push, pull or tma.
            stream: The stream on which to queue the copy. It must belong to the GPU that holds `src`, or for pull to
                the GPU that holds `dst`. Without a stream, the call waits for the copy.

        Raises:
            BadInput: The buffers differ in size or are not on the pair's GPUs, or `via` needs peer access that is off.
            Unavailable: The GPU or the driver lacks that mechanism, so the test skips.
        """
        dst, src = as_buffer(dst), as_buffer(src)
        gpu, access = self._issuer(dst, src, via)
        copies.copy(gpu, dst, src, copies.VIAS[via], stream_handle(stream, gpu.index), access)

    def copy_together(self, *transfers: tuple[Buffer, Buffer], via: str = "memcpy") -> None:
        """Start several copies so that they can overlap, and then wait for all of them.

        Each transfer is a `(dst, src)` in either direction. `via` and the errors are those of `copy`.
        """
        planned = [(dst, src, *self._issuer(dst, src, via)) for dst, src in transfers]
        self.synchronize()
        for dst, src, gpu, access in planned:
            copies.start(gpu, dst, src, copies.VIAS[via], None, access)
        self.synchronize()

    def copy_many(self, dst: Buffer, src: Buffer, shapes: Any, via: str = "memcpy_async", threads: int = 1) -> None:
        """Start many copies between a buffer on each GPU, in no set order, and wait for all of them.

        The arguments are those of `Gpu.copy_many`, except that `via` may be any mechanism of `copy`.
        """
        gpu, access = self._issuer(dst, src, via)
        copies.copy_many(gpu, dst, src, shapes, copies.VIAS[via], access, threads)

    def copy_2d(self, dst: Buffer, src: Buffer, *, width: int, rows: int, dst_pitch: int, src_pitch: int) -> None:
        """Copy a rectangle of bytes with `cuMemcpy2DAsync`, and wait for the copy.

        Args:
            dst: A buffer on one GPU of the pair. The first row starts at its first byte.
            src: A buffer on the other GPU. The first row starts at its first byte.
            width: The number of bytes in each row.
            rows: The number of rows.
            dst_pitch: The number of bytes from the start of one row in `dst` to the start of the next row.
            src_pitch: The same distance in `src`.

        Raises:
            BadInput: The rows do not fit in one of the buffers, or the buffers are not on the pair's two GPUs.
        """
        for buffer, pitch in ((dst, dst_pitch), (src, src_pitch)):
            if min(width, rows) < 1 or width > pitch or (rows - 1) * pitch + width > buffer.nbytes:
                raise BadInput(f"{rows:,} rows of {width:,} bytes at a pitch of {pitch:,} do not fit in {buffer!r}")
        gpu, access = self._issuer(dst, src, "memcpy")

        def copy_rows(target: int, source: int, nbytes: int, count: int = 1) -> None:
            pitches = max(dst_pitch, nbytes), max(src_pitch, nbytes)
            gpu.driver.copy_2d(gpu.index, target, pitches[0], source, pitches[1], nbytes, count, 0)

        self.synchronize()
        arrival = Arrival(src.home, dst.home, "memcpy_2d", access)
        _deliver_rows(dst, range(0, rows * dst_pitch, dst_pitch), width, arrival)
        if rows > 1:
            copy_rows(dst.ptr + dst_pitch, src.ptr + src_pitch, width, rows - 1)
        gpu.tap.issue(Transfer(arrival, copy_rows, dst.ptr, src.ptr, width, gpu, 0))  # Faults hit only the first row.
        self.synchronize()

    def copy_3d(
        self,
        dst: Buffer,
        src: Buffer,
        *,
        extent: tuple[int, int, int],
        dst_volume: Volume,
        src_volume: Volume,
        via: str = "peer_3d",
    ) -> None:
        """Copy a 3D box of bytes from `src`, on one GPU of the pair, to `dst` on the other GPU, and wait for the copy.

        Args:
            extent: The box's width in bytes, its number of rows and its number of planes.
            dst_volume: The layout of `dst`, and the position of the box in it.
            src_volume: The layout of `src`, and the position of the box in it.
            via: peer_3d for `cuMemcpy3DPeerAsync`, or memcpy_3d for `cuMemcpy3DAsync`.

        Raises:
            BadInput: The box does not fit in a buffer, the buffers are not on the pair's two GPUs, or `via` is unknown.
        """
        if via not in ("peer_3d", "memcpy_3d"):
            raise BadInput(f"{via!r} is not a way to copy a box: choose peer_3d or memcpy_3d")
        width, rows, planes = extent
        for buffer, volume in (dst, dst_volume), (src, src_volume):
            x, y, z = volume.start
            fits = min(extent) > 0 <= min(x, y, z) and x + width <= volume.pitch and y + rows <= volume.height
            if not fits or (z + planes) * volume.height * volume.pitch > buffer.nbytes:
                raise BadInput(f"a box of extent {extent} does not fit in {buffer!r} with {volume}")
        gpu, access = self._issuer(dst, src, "memcpy")
        arrival, target = Arrival(src.home, dst.home, via, access), self.dst if gpu is self.src else self.src

        def issue(copy: Copy3d) -> None:
            if via == "peer_3d":
                gpu.driver.copy_3d_peer(target.index, gpu.index, copy, 0)
            else:
                gpu.driver.copy_3d(gpu.index, copy, 0)

        def issue_row(dst: int, src: int, nbytes: int) -> None:
            issue(Copy3d(dst, Volume(nbytes, 1), src, Volume(nbytes, 1), (nbytes, 1, 1)))

        self.synchronize()
        _deliver_rows(dst, dst_volume.row_offsets(rows, planes), width, arrival)
        whole = Copy3d(dst.ptr, dst_volume, src.ptr, src_volume, extent)
        if gpu.tap.passive:
            issue(whole)
        else:  # An injected fault applies to a 1D copy, so each row becomes a copy of its own.
            for row in whole.rows():
                gpu.tap.issue(Transfer(arrival, issue_row, *row, width, gpu, 0))
        self.synchronize()

    @property
    def _directions(self) -> tuple[tuple[Gpu, Gpu], tuple[Gpu, Gpu]]:
        return (self.src, self.dst), (self.dst, self.src)

    def _issuer(self, dst: Buffer, src: Buffer, via: str) -> tuple[Gpu, str | None]:
        """Return the GPU that issues this copy, and the state of peer access from the view of the copy's source."""
        if via not in tuple(copies.VIAS):
            raise BadInput(f"{via!r} is not a way to copy: choose {', '.join(copies.VIAS)}")
        gpus = {self.src.index: self.src, self.dst.index: self.dst}
        if src.home not in gpus or dst.home not in gpus or (src.home == dst.home) != self.loopback:
            raise BadInput(f"{self!r} copies between its two GPUs, not from {src!r} to {dst!r}")
        source, target = gpus[src.home], gpus[dst.home]
        issuer, other = (target, source) if copies.VIAS[via].issuer == "dst" else (source, target)
        staged = copies.VIAS[via].falls_back and self._topology.can_access(issuer.index, other.index) is False
        if copies.VIAS[via].needs_access and not (self.loopback or staged or self._is_on(issuer, other)):
            state = "src_to_dst" if issuer is self.src else "dst_to_src"
            raise BadInput(f"via={via!r} needs peer access: copy inside `with gpu_pair.peer_access({state!r})`")
        if not self._access:
            return issuer, None
        forward, backward = self._access
        return issuer, _NAMES[(forward, backward) if source is self.src else (backward, forward)]

    def _is_on(self, gpu: Gpu, peer: Gpu) -> bool:
        if self._access:
            return self._access[0 if gpu is self.src else 1]
        # CUDA cannot be asked whether peer access is on, but enabling it fails if it is. Disabling it as a probe could
        # make a running kernel fault.
        was_on = self._set(gpu, peer, True)
        if not was_on:
            self._set(gpu, peer, False)
        return was_on

    def _set(self, gpu: Gpu, peer: Gpu, on: bool) -> bool:
        """Turn peer access from `gpu` to `peer` on or off, and return whether it was on before."""
        if self.loopback or not self._topology.can_access(gpu.index, peer.index):
            return False
        try:
            (gpu.driver.enable_peer_access if on else gpu.driver.disable_peer_access)(gpu.index, peer.index)
        except CudaError as error:
            if error.code == TOO_MANY_PEERS:
                raise Unavailable(f"needs peer access from {gpu}, found that it has the most peers allowed") from None
            if error.code not in (ALREADY_ENABLED, NOT_ENABLED):
                error.add_note(f"{gpu} advertises peer access to {peer} ({self.link})")
                raise
            return on
        return not on


def _deliver_rows(dst: Buffer, starts: Sequence[int], width: int, arrival: Arrival) -> None:
    """Record the path of each row. Very many rows are recorded as one range, with their gaps."""
    if len(starts) > MAX_SPANS_OF_ONE:
        provenance.delivered(dst[starts[0] : starts[-1] + width], arrival)
        return
    for start in starts:
        provenance.delivered(dst[start : start + width], arrival)
