"""A range of bytes on a GPU or on the host."""

import hashlib
import itertools
import os
from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np

from pytest_gpucomm.device import kernels
from pytest_gpucomm.device.place import Place
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.resource import Resource
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import MAX_GPUS, Arrival, ledger
from pytest_gpucomm.units import exact_size, parse_size


class Guards:
    """An iterator of guard words, which are repeated to fill the 256 bytes on each side of a buffer.

    A copy that runs one byte too far overwrites a byte of the destination's guard with a byte of the source's guard.
    That is noticed only if the two bytes differ. So the byte next to the buffer differs among any 17 consecutive guards
    of one rank, and among any 15 consecutive ranks.
    """

    def __init__(self) -> None:
        self.rank = 0
        self._serials = itertools.count()

    def __next__(self) -> int:
        serial = next(self._serials)
        # The 255 values that are not zero are divided among 15 consecutive ranks, which get 17 values each.
        nearest = 1 + self.rank % 15 * 17 + serial % 17
        rest = hashlib.blake2b(f"{os.getpid()} {serial}".encode(), digest_size=7).digest()
        return int.from_bytes(bytes([nearest]) + rest, "little")


guard_words = Guards()


class Buffer:
    """A range of bytes on a GPU or on the host. Get a buffer from an `alloc` method.

    An allocated buffer has guard bytes on both sides, which each check verifies. A slice such as `buffer[16:32]` is a
    view of the same memory, and has no guards. CuPy, PyTorch and NumPy accept a buffer through DLPack.

    Attributes:
        nbytes: The size in bytes.
        home: The number of the GPU that holds the memory, or None for host memory.
    """

    def __init__(self, place: Place, ptr: int, nbytes: int, owner: object, home: int | None = None) -> None:
        self.place = place
        self.nbytes = nbytes
        self.owner = owner
        self.home = place.number if home is None else home  # For imported memory, `place` may be another GPU.
        self.guards: tuple[int, int] | None = None
        self.has_margins = False  # whether the allocation has room for guards on both sides
        self._ptr = ptr

    @property
    def ptr(self) -> int:
        """The address of the first byte. Reading it raises `BadInput` once the buffer has been freed."""
        if isinstance(self.owner, Resource) and not self.owner.alive:
            raise BadInput("this buffer has been freed")
        return self._ptr

    @property
    def array(self) -> Any:
        """The bytes as a CuPy array, or as a NumPy array on the host and in the simulator."""
        self._expose()
        return self.place.array(self.ptr, self.nbytes, self.owner)

    def __dlpack__(self, **options: Any) -> Any:
        if self.place.index is not None and (options.get("stream") or 0) > 0:
            from cupy.cuda import runtime

            if runtime.streamIsCapturing(options["stream"]):
                options["stream"] = -1  # CuPy would make this stream wait for CuPy's, which a capture forbids.
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __len__(self) -> int:
        return self.nbytes

    def __repr__(self) -> str:
        return f"<Buffer of {exact_size(self.nbytes)} on {self.place}>"

    def __getitem__(self, part: slice) -> "Buffer":
        if not isinstance(part, slice) or part.step not in (None, 1):
            raise BadInput(f"a buffer takes a contiguous slice, as in buffer[16:32], not {part!r}; see its .array")
        start, stop, _ = part.indices(self.nbytes)
        return Buffer(self.place, self.ptr + start, max(0, stop - start), self.owner, self.home)

    def carve(self, size: int | str, offset: int = 0) -> "Buffer":
        """Return a part of this buffer as a buffer with guards of its own.

        The new guards overwrite the bytes on both sides of the part. The guards of this buffer are no longer checked.

        Args:
            size: A number of bytes, or text such as "4MiB".
            offset: The position in this buffer at which the part starts.

        Raises:
            BadInput: The part does not fit, or this buffer has no room for guards because it is a slice or a mapping.
        """
        nbytes = parse_size(size)
        if not self.has_margins:
            raise BadInput("only a buffer from alloc has room for guards: take a slice instead")
        if offset < 0 or offset + nbytes > self.nbytes:
            raise BadInput(f"{exact_size(nbytes)} at offset {offset:,} do not fit in {self!r}")
        self.guards = None
        return self[offset : offset + nbytes].guarded()

    def guarded(self) -> "Buffer":
        """Write new guards on both sides of this buffer, and return this buffer.

        The 256 bytes on each side must belong to the same allocation as the buffer.
        """
        self.has_margins = True
        self.guards = next(guard_words), next(guard_words)
        self.place.run(kernels.write_guards, 1, (self.ptr, self.nbytes, *self.guards), None)
        return self

    def label(self, src: int | None, via: str, *, direct: bool = False) -> None:
        """Record how your own code delivered the bytes. The next check names that path in its message and its record.

        Args:
            src: The number of the GPU that sent the bytes, or None for the host.
            via: Your name for the mechanism, such as "push".
            direct: Whether a kernel's loads or stores moved the bytes between two GPUs.

        Raises:
            BadInput: This machine has no GPU `src`, or `via` is not text.
        """
        if not isinstance(via, str) or via.encode(errors="replace").decode() != via:
            raise BadInput(f"via names a mechanism in Unicode text, such as 'push', but got {via!r}")
        src = None if src is None else _existing_gpu(src, self.place)
        arrival = Arrival(src, self.home, str.__str__(via), direct=bool(direct) and src != self.home)
        provenance.delivered(self, arrival, labelled=True)

    def read(self) -> bytes:
        """Wait for the buffer's device, and return a copy of the bytes."""
        self.place.synchronize()
        return self.place.read(self.ptr, self.nbytes, 0).tobytes()

    def write(self, data: Any) -> None:
        """Wait for the buffer's device, and set every byte of the buffer.

        Args:
            data: Bytes, or a contiguous array in host memory.

        Raises:
            BadInput: `data` does not have exactly the size of the buffer.
        """
        raw = np.frombuffer(data, np.uint8)
        if raw.size != self.nbytes:
            raise BadInput(f"{exact_size(raw.size)} do not fill {self!r} exactly")
        self.place.synchronize()
        provenance.written(self, lambda: bool(np.mean(self.place.read(self.ptr, self.nbytes, 0) != raw) > 0.5))
        self._expose()
        self.place.write(self.ptr, raw)

    def free(self) -> None:
        """Free the whole allocation now. Otherwise it is freed once nothing refers to it, or after the test.

        Raises:
            BadInput: Another rank still has the buffer mapped.
        """
        if isinstance(self.owner, Resource):
            if self.owner.exports:  # In CUDA, freeing memory that a peer has mapped is undefined behaviour.
                raise BadInput("other ranks still have this buffer mapped: call cuda_ipc.unshare first")
            self.owner.release()

    def _expose(self) -> None:
        if isinstance(self.owner, Resource):
            self.owner.exposed = True


def _existing_gpu(number: object, place: Place) -> int:
    if not isinstance(number, Integral) or isinstance(number, bool):
        raise BadInput(f"src is the number of a GPU, or None for the host, not {number!r}")
    if topology := getattr(place, "topology", None):
        gpus: Collection[int] = [gpu.index for gpu in topology.gpus]
    else:
        gpus = ledger.gpus() if ledger.gpus else range(MAX_GPUS)
    if int(number) not in gpus:
        found = f"GPUs {min(gpus)} to {max(gpus)}" if gpus else "none"
        raise BadInput(f"there is no GPU {number}: found {found}; the host is None")
    return int(number)


def padded_size(size: int | str, offset: int) -> tuple[int, int]:
    """Return a buffer's size, and the size of an allocation with room for its offset and guards."""
    if not isinstance(offset, Integral) or offset < 0:
        raise BadInput(f"an offset is a whole number of bytes, 0 or more, not {offset!r}")
    nbytes = parse_size(size)
    return nbytes, offset + nbytes + 2 * kernels.GUARD


def alloc_guarded(place: Place, size: int | str, offset: int = 0) -> Buffer:
    """Wait for the work on `place`, and allocate a buffer there with guards on both sides."""
    nbytes, padded = padded_size(size, offset)
    place.synchronize()
    base, owner = place.alloc_raw(padded)
    buffer = Buffer(place, base + kernels.GUARD + offset, nbytes, owner)
    (provenance.cleared if place.index is None else provenance.allocated)(buffer)  # Only the host's memory is zeroed.
    return buffer.guarded()
