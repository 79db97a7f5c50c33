"""Performs a transfer incorrectly, in ways that are modelled on real faults of links and drivers."""

import os
import time
from collections.abc import Callable

from pytest_gpucomm.device import Buffer
from pytest_gpucomm.device.kernel import Memory, kernels_in
from pytest_gpucomm.device.kernels import copy_bytes
from pytest_gpucomm.device.place import Place
from pytest_gpucomm.device.raw_gpu import RawGpu
from pytest_gpucomm.device.tap import Transfer
from pytest_gpucomm.payload import Payload
from pytest_gpucomm.payload.scanner import Scanner, SequenceView
from pytest_gpucomm.payload.sequence import ZEROS
from pytest_gpucomm.units import KiB, MiB

SCRATCH = 4 * MiB
HISTORY = 4 * KiB  # The `stale` fault saves this many bytes from the start of each transfer.
SMALLEST = {"swap": 8 * KiB, "shift": 32, "wrap": 2**32}  # the smallest transfer that these faults can damage

_SHIFT = 8
_SLOWDOWN = 4
_FOREIGN_SENDER = 1023  # a sender that no built-in test has


@kernels_in("pytest_gpucomm.inject")
def flip_bits(memory: Memory, byte: int, mask: int) -> None:
    memory(byte, 1)[0] ^= mask


class FaultyTransfer:
    """One transfer, with a public method for each fault that performs the transfer with that fault.

    All GPU work is enqueued on the transfer's own stream.
    """

    def __init__(self, transfer: Transfer, scratch: Callable[[], Buffer], seed: int) -> None:
        self._transfer = transfer._replace(move=transfer.move_in_order or transfer.move)
        self._nbytes = transfer.nbytes
        self._scratch = scratch
        self._seed = seed

    def drop(self) -> None:
        """Transfer nothing."""

    transient = drop

    def zeros(self) -> None:
        """Deliver zeros in place of the data."""
        Scanner(self._scratch()[: self._nbytes], self._transfer.stream).fill(SequenceView(ZEROS, 0))
        for at in range(0, self._nbytes, SCRATCH):
            self._write_wrong(at, self._scratch()[: self._nbytes - at])

    def bitflip(self) -> None:
        """Flip one bit of the middle byte."""
        self._move(0, 0, self._nbytes)
        byte = self._scratch()[:1]
        self._save_correct(byte, self._nbytes // 2)
        self._transfer.place.run(flip_bits, 1, (byte.ptr, 1 << self._nbytes % 8), self._transfer.stream)
        self._write_wrong(self._nbytes // 2, byte)

    def tail(self) -> None:
        """Leave out the last byte."""
        self._move(0, 0, self._nbytes - 1)

    def overrun(self) -> None:
        """Write one byte past the end."""
        self._move(0, 0, self._nbytes + 1)

    def underrun(self) -> None:
        """Write one byte before the start."""
        self._move(-1, -1, self._nbytes + 1)

    def swap(self) -> None:
        """Exchange the first two pages. A page is 2 MiB in a transfer of 4 MiB or more, and otherwise 4 KiB."""
        page = 2 * MiB if self._nbytes >= 4 * MiB else 4 * KiB
        self._move(0, page, page)
        self._move(page, 0, page)
        self._move(2 * page, 2 * page, self._nbytes - 2 * page)

    def shift(self) -> None:
        """Deliver the data 8 bytes too low in the destination. The last 8 bytes are correct."""
        self._move(0, _SHIFT, self._nbytes - _SHIFT)
        self._move(self._nbytes - _SHIFT, self._nbytes - _SHIFT, _SHIFT)

    def foreign(self) -> None:
        """Overwrite up to the first 4 MiB with another sender's payload."""
        self._move(0, 0, self._nbytes)
        other = self._scratch()[: self._nbytes]
        Payload(self._seed, _FOREIGN_SENDER).fill(other, stream=self._transfer.stream)
        self._write_wrong(0, other)

    def stale(self, history: Buffer, held: int) -> None:
        """Replace the first bytes of this transfer with the first bytes of the previous transfer.

        `history` holds `held` bytes of the previous transfer. This method saves the start of this transfer there.
        """
        self._move(0, 0, self._nbytes)
        latest = self._scratch()[: min(self._nbytes, HISTORY)]
        self._save_correct(latest, 0)
        self._write_wrong(0, history[: min(held, self._nbytes)])
        self._copy(history.ptr, latest.ptr, latest.nbytes)

    def wrap(self) -> None:
        """Truncate the size to 32 bits, as an integer overflow would."""
        self._move(0, 0, self._nbytes % 2**32)

    def slow(self) -> None:
        """Send the correct bytes several times, as a link does when it has to retry."""
        for _ in range(_SLOWDOWN):
            self._move(0, 0, self._nbytes)

    def hang(self) -> None:
        while True:
            time.sleep(60)

    def crash(self) -> None:
        os.abort()

    def _move(self, dst: int, src: int, nbytes: int) -> None:
        if nbytes:
            self._transfer.move(self._transfer.dst + dst, self._transfer.src + src, nbytes)

    def _save_correct(self, into: Buffer, at: int) -> None:
        """Copy the correct bytes at offset `at` into a scratch buffer, from whichever end is local to this GPU."""
        transfer = self._transfer
        self._copy(into.ptr, (transfer.dst if transfer.remote_src else transfer.src) + at, into.nbytes)

    def _write_wrong(self, at: int, wrong: Buffer) -> None:
        if wrong.nbytes:
            write = self._copy if self._transfer.remote_src else self._transfer.move
            write(self._transfer.dst + at, wrong.ptr, wrong.nbytes)

    def _copy(self, dst: int, src: int, nbytes: int) -> None:
        copy_locally(self._transfer.place, self._transfer.stream, dst, src, nbytes)


def copy_locally(place: Place, stream: int | None, dst: int, src: int, nbytes: int) -> None:
    if isinstance(place, RawGpu):
        place.driver.copy_async(place.index, dst, src, nbytes, stream or 0)
    else:
        place.run(copy_bytes, 1, (dst, src, nbytes), None)
