"""Chooses which transfers and waits of a test get a fault.

This package's own copies and waits pass through a hook, the `Tap`. The `Injector` replaces that tap, and so can perform
a transfer incorrectly or skip a wait. Transfers by other libraries, such as UCX and MPI, do not pass through the tap.
`Injector.relay` damages their data after it has arrived, just before the data is checked.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.device import Buffer
from pytest_gpucomm.device.buffer import alloc_guarded
from pytest_gpucomm.device.place import Place
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.device.tap import Tap, Transfer
from pytest_gpucomm.evidence import Arrival, ledger
from pytest_gpucomm.inject.damage import HISTORY, SCRATCH, SMALLEST, FaultyTransfer, copy_locally
from pytest_gpucomm.inject.faults import Fault
from pytest_gpucomm.payload import Payload, Reduction

_TRANSIENT_PERIOD = 7
# These faults affect a process, not its data. With a `host` filter, they apply only to the ranks on that host, and not
# to the ranks that receive from it.
_PROCESS_FAULTS = ("hang", "crash")


class Injector(Tap):
    """The tap that injects faults during one test. Each transfer gets at most one fault, the first that matches."""

    passive = False

    def __init__(
        self,
        faults: list[Fault],
        family: str,
        seed: int,
        carried: Counter[str] | None = None,
        peers: Peers | None = None,
    ) -> None:
        """`carried` counts the bytes that matched each fault. Tests share it, so that `every` counts across tests."""
        self._carried = Counter[str]() if carried is None else carried
        self._faults = faults
        self._peers = peers or Peers()
        self._family = family
        self._seed = seed
        self._matched = 0
        self._scratches: dict[object, Buffer] = {}
        self._histories: dict[object, tuple[Buffer, int]] = {}

    def issue(self, transfer: Transfer) -> None:
        if fault := self._fault_for(transfer.path, transfer.nbytes):
            self._damage(fault, transfer)
        else:
            super().issue(transfer)

    def wait(self, wait: Callable[[], None]) -> None:
        for fault in self._faults:
            if fault.name == "early" and fault.matches({"family": self._family}, 0):
                ledger.current.damaged_by(fault.text)
                return
        wait()

    def relay(self, payload: Payload | Reduction, buffer: Buffer, offset: int) -> None:
        """Damage data that did not pass through the tap: poison the buffer, and copy the data in again with a fault."""
        path = next(iter(provenance.arrivals(buffer)), Arrival(None, buffer.home, "transport"))
        sender = payload.sender if isinstance(payload, Payload) else None
        if not (fault := self._fault_for(path, buffer.nbytes, sender)):
            return
        # Without guard bytes, writing outside the buffer would corrupt an unrelated allocation.
        if fault.name in ("overrun", "underrun") and not buffer.guards:
            return
        place, delivered = buffer.place, alloc_guarded(buffer.place, buffer.nbytes)
        move = partial(copy_locally, place, None)
        move(delivered.ptr, buffer.ptr, buffer.nbytes)
        payload.poison(buffer, offset=offset)
        self._damage(fault, Transfer(path, move, buffer.ptr, delivered.ptr, buffer.nbytes, place, None))
        place.synchronize()
        provenance.delivered(buffer, path)

    def _fault_for(self, path: Arrival, nbytes: int, sender: int | None = None) -> Fault | None:
        hosts = self._peers.hosts
        here, there = hosts[self._peers.rank], [] if sender is None else hosts[sender : sender + 1]
        factors = path._asdict() | ledger.current.variant | {"family": self._family}
        for fault in self._faults:
            if fault.name == "early" or nbytes < SMALLEST.get(fault.name, 1) or not fault.matches(factors, nbytes):
                continue
            if not fault.is_for(here, *([] if fault.name in _PROCESS_FAULTS else there)):
                continue
            before = self._carried[fault.text]
            self._carried[fault.text] += nbytes
            if before % fault.every + nbytes < fault.every:
                continue
            if fault.name == "transient":
                self._matched += 1
                if self._matched % _TRANSIENT_PERIOD:
                    continue
            return fault
        return None

    def _damage(self, fault: Fault, transfer: Transfer) -> None:
        ledger.current.damaged_by(fault.text)
        damaged = FaultyTransfer(transfer, partial(self._scratch, transfer), self._seed)
        if fault.name == "stale":
            key = transfer.place.index, *transfer.path[:3]
            history, held = self._histories.get(key) or (_alloc(transfer.place, HISTORY), 0)
            damaged.stale(history, held)
            self._histories[key] = history, min(transfer.nbytes, HISTORY)
        else:
            getattr(damaged, fault.name)()

    def _scratch(self, transfer: Transfer) -> Buffer:
        key = transfer.place.index, transfer.stream
        if key not in self._scratches:
            self._scratches[key] = _alloc(transfer.place, SCRATCH)
        return self._scratches[key]


def _alloc(place: Place, nbytes: int) -> Buffer:
    """Allocate without waiting for the GPU. A wait would hide a race, and is refused while a graph is captured."""
    ptr, owner = place.alloc_raw(nbytes)
    return Buffer(place, ptr, nbytes, owner)
