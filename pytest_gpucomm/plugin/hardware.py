"""What the fixtures of one process share: its driver, its NVSHMEM, and the GPUs of the running test."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import pytest

from pytest_gpucomm import posix
from pytest_gpucomm.device import Gpu, GpuPair
from pytest_gpucomm.device.buffer import guard_words
from pytest_gpucomm.device.driver import Driver
from pytest_gpucomm.device.neighbor import Neighbor
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.inject import parse_faults
from pytest_gpucomm.inject.injector import Injector
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.payload import Payloads, Sweep
from pytest_gpucomm.payload.pattern import digest
from pytest_gpucomm.plugin.machine import own_topology
from pytest_gpucomm.plugin.settings import SEAT, seat_of, settings
from pytest_gpucomm.ranks.job import Seat
from pytest_gpucomm.transports.nvshmem import Team
from pytest_gpucomm.transports.nvshmem.layout import Layout
from pytest_gpucomm.transports.nvshmem.shmem import Shmem

if TYPE_CHECKING:
    from pytest_gpucomm.sim.driver import SimDriver


@dataclass
class _Test:
    seed: int
    injector: Injector | None
    gpus: dict[int, Gpu] = field(default_factory=dict)


_HARDWARE: "pytest.StashKey[Hardware]" = pytest.StashKey()
_TEST = pytest.StashKey[_Test]()


def hardware(config: pytest.Config) -> "Hardware":
    if _HARDWARE not in config.stash:
        config.stash[_HARDWARE] = Hardware(config)
    return config.stash[_HARDWARE]


class Hardware:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._settings = settings(config)
        self._lasting_gpus: dict[int, Gpu] = {}
        self._neighbors: dict[int, Neighbor] = {}
        if SEAT in config.stash:
            guard_words.rank = self.seat.peers.rank

    @property
    def seat(self) -> Seat:
        return seat_of(self._config)

    @cached_property
    def topology(self) -> Topology:
        return own_topology(self._config)

    @cached_property
    def driver(self) -> Driver:
        if self.topology.problem:
            raise Unavailable(self.topology.problem)
        if self.topology.simulated:
            from pytest_gpucomm.sim.driver import SimDriver

            simulator = SimDriver(self.topology)
            simulator.alone = self.seat.peers.size == 1
            return simulator
        from pytest_gpucomm.device.cuda import cuda_driver

        return cuda_driver()

    def payloads(self, item: pytest.Item) -> Payloads:
        seat = self._config.stash.get(SEAT, None)
        place = (seat.peers.rank, seat.peers.size) if seat else (0, 1)
        return Payloads(self._test(item).seed, self._settings.level, *place)

    def sweep(self, item: pytest.Item) -> Sweep:
        seat, injector = self._config.stash.get(SEAT, None), self._test(item).injector
        return Sweep(self.payloads(item), seat.peers if seat else None, injector.relay if injector else None)

    def gpu(self, item: pytest.Item, index: int) -> Gpu:
        test = self._test(item)
        if index not in test.gpus:
            test.gpus[index] = Gpu(self.driver, index, self.topology, test.injector)
        return test.gpus[index]

    def own_gpu(self, item: pytest.Item) -> Gpu:
        return self.gpu(item, self._current())

    def pair(self, item: pytest.Item, src: int, dst: int) -> GpuPair:
        self._current()
        return GpuPair(self.gpu(item, src), self.gpu(item, dst), self.topology)

    def lasting_gpu(self) -> Gpu:
        index = self._current()
        if index not in self._lasting_gpus:
            self._lasting_gpus[index] = Gpu(self.driver, index, self.topology)
        return self._lasting_gpus[index]

    def team(self, item: pytest.Item) -> Team:
        gpu = self.own_gpu(item)
        return Team.world(self._shmem, gpu, self.seat.peers, self._layout)

    @contextmanager
    def busy_neighbor(self) -> Iterator[None]:
        index, seat = self._current(), self.seat
        if self.topology.simulated:
            raise Unavailable("needs a real GPU to keep busy, found a simulated one")
        if self.topology.gpu(index).compute_mode == "exclusive_process":
            raise Unavailable(f"needs a second process on GPU {index}, found it in exclusive-process mode")
        with ExitStack() as stack:
            if index not in seat.job.gpus[: seat.peers.local_rank]:  # one for each GPU, however many ranks share it
                if index not in self._neighbors:
                    self._neighbors[index] = Neighbor(index)
                    self._config.add_cleanup(self._neighbors[index].close)
                stack.enter_context(self._neighbors[index].busy())
            yield

    @cached_property
    def _layout(self) -> Layout:
        return Layout.gather(self.seat.peers, self._current(), self.topology)

    @cached_property
    def _shmem(self) -> Shmem:
        device, peers, layout = self._current(), self.seat.peers, self._layout
        if self.topology.simulated:
            from pytest_gpucomm.sim.shmem import SimShmem

            return SimShmem(cast("SimDriver", self.driver), device, peers, limited=layout.share_gpus)
        from pytest_gpucomm.device.cuda import cuda_driver
        from pytest_gpucomm.transports.nvshmem.library import Nvshmem

        with ExitStack() as stack:
            if layout.share_gpus and peers.local_rank == 0:  # such PEs start through a fixed name in /dev/shm
                stack.enter_context(posix.host_lock("nvshmem-start"))
            shmem = Nvshmem(cuda_driver(), device, peers)
            peers.barrier()
        return shmem

    def _current(self) -> int:
        """This rank's GPU, made current."""
        driver, seat = self.driver, self.seat
        # `gpu_group.device` alone does not tell pytest that a test needs a GPU, so it was given none.
        gpus = seat.job.gpus or [gpu.index for gpu in self.topology.gpus]
        index = gpus[seat.peers.local_rank % len(gpus)]
        driver.make_current(index)
        return index

    def _test(self, item: pytest.Item) -> _Test:
        if _TEST not in item.stash:
            seat = self._config.stash.get(SEAT, None)
            seed = digest(seat.job.seed if seat else self._settings.seed, item.nodeid) % 2**63
            faults = self._settings.inject
            injector = Injector(parse_faults(faults), seat.job.family if seat else "user", seed) if faults else None
            item.stash[_TEST] = _Test(seed, injector)
            item.addfinalizer(partial(_end, item))  # it runs after those of the fixture that asked
        return item.stash[_TEST]


def _end(item: pytest.Item) -> None:
    test = item.stash[_TEST]
    del item.stash[_TEST]
    with ExitStack() as stack:
        for gpu in test.gpus.values():
            stack.callback(gpu.close)
        for gpu in test.gpus.values():  # one may still use the other's memory
            gpu.synchronize()
