"""The hook at which `--gpucomm-inject` damages transfers and skips waits.

This package's copies and NVSHMEM's gets and puts go through the hook. So do the waits for CUDA events, and NVSHMEM's
`wait_signal`, `quiet` and `barrier`. Transfers by UCX, MPI, NCCL, a test's own kernel or a user's transport bypass the
hook. `Step.check_received` damages the data of those transfers after it has arrived.
"""

from collections.abc import Callable
from typing import NamedTuple

from pytest_gpucomm.device.place import Place
from pytest_gpucomm.evidence import Arrival

Move = Callable[[int, int, int], None]  # dst, src, nbytes


class Transfer(NamedTuple):
    path: Arrival
    move: Move
    dst: int
    src: int
    nbytes: int
    place: Place  # The transfer is issued here.
    stream: int | None
    remote_src: bool = False  # An NVSHMEM get: `src` is on another PE, so `move` cannot copy from a local buffer.
    # A blocking replacement for a non-blocking `move`. A fault takes several steps, which must run in order.
    move_in_order: Move | None = None


class Tap:
    """The default hook, which issues each transfer and wait unchanged."""

    passive = True  # The hook changes nothing, so callers may bypass it with one call, such as a put with a signal.

    def issue(self, transfer: Transfer) -> None:
        transfer.move(transfer.dst, transfer.src, transfer.nbytes)

    def wait(self, wait: Callable[[], None]) -> None:
        wait()
