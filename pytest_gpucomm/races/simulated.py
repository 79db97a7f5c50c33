"""The backend for the simulator. It delays only stream operations, because a simulated kernel has no warps."""

import time
from collections.abc import Iterator

from pytest_gpucomm.races.messages import StepRole
from pytest_gpucomm.races.tracer import Tracer
from pytest_gpucomm.sim.queues import Work, observers

_ROLES: dict[str, StepRole] = {"event record": "order", "stream wait": "order", "host wait": "wait"}


class SimulatedBackend:
    def overwrite_free_memory(self) -> None:
        """Do nothing. While the simulator has an observer, it overwrites memory at each allocation."""

    def begin(self, tracer: Tracer) -> None:
        def observe(name: str, stream: str) -> Work | None:
            site = tracer.step(name, _ROLES.get(name, "work"), stream)
            return (lambda: _hold(tracer.rerun.delay)) if site in tracer.rerun.held else None

        observers.append(observe)

    def end(self) -> None:
        observers.clear()

    def end_search(self) -> None:
        pass


def _hold(seconds: float) -> Iterator[None]:
    release_time = time.monotonic() + seconds
    while time.monotonic() < release_time:
        yield
