"""The kinds of delay in a schedule. A correct library gives the same results under all of them."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from pytest_gpucomm.channel.peers import Progress
from pytest_gpucomm.device import Gpu, Stream
from pytest_gpucomm.device.kernels import delay, wait_at_gate
from pytest_gpucomm.payload import Step, Sweep
from pytest_gpucomm.system import confined, current_core, stopped, yield_processor
from pytest_gpucomm.transports.group import Group
from pytest_gpucomm.units import MiB

DELAY = 0.01  # The seconds for which a rank or a stream is delayed. That is several time slices of a shared GPU.
_HELD_SIZE = 4 * MiB  # A transfer of this size does not fit in the queues between two processes.
AFTER_LAST_CALL = -1

# The seconds from the start of a `Held` batch until the held rank is stopped, the other ranks start their calls, the
# held rank is resumed, and the ranks may use all their cores again.
_STOP, _OTHERS_START, _CONTINUE, _RELEASE_CORES = 0.001, 0.005, 0.008, 0.04


@dataclass(frozen=True)
class Late:
    """A delay in which `rank` sleeps before it starts the call at position `before` of the batch.

    A rank that is late for the first call also writes its inputs late. If `before` is
    `AFTER_LAST_CALL`, the rank sleeps after starting all its calls and before waiting for them.
    """

    rank: int
    before: int = 0


@dataclass(frozen=True)
class Held:
    """A delay that stops one rank with SIGSTOP while its calls are in flight.

    The held rank starts its calls first, and is then stopped, inside a call if the call blocks. Meanwhile the other
    ranks answer the held rank's requests, which fills their queues to that rank. The other ranks then start their own
    calls, and the held rank is resumed. All ranks of a host are confined to one core, so no two of them run at the same
    time.
    """

    rank: int


@dataclass(frozen=True)
class Gated:
    """The rank's stream stands still until `DELAY` after the rank has started its calls, so its inputs come late.

    This delay does nothing unless the calls are made in stream order.
    """

    rank: int


@dataclass(frozen=True)
class Lagging:
    """A delay in which `rank` makes its calls one at a time, while the other ranks run ahead.

    The rank writes each call's input only after its previous call is done, so the rank is a little late for every call.
    """

    rank: int


Delay = Late | Held | Gated | Lagging


class StreamGate:
    """Holds a stream of each of `gpus` with a kernel that waits for a flag from the host.

    A closed gate opens by itself after `timeout` seconds, since a call that waits for its own stream would otherwise
    never return to open it.
    """

    def __init__(self, gpus: Sequence[Gpu], streams: Sequence[Stream], timeout: float = 5 * DELAY) -> None:
        self.gpus, self.streams = gpus, streams
        self._timeout, self._flag = int(timeout * 1e9), gpus[0].alloc_pinned(8)
        for gpu in gpus:
            gpu.load(wait_at_gate, delay)

    def close(self) -> None:
        """Hold the work that is queued from now on. The streams must have passed the gate's previous use."""
        self._flag.array[:] = 0
        for gpu, stream in zip(self.gpus, self.streams, strict=True):
            gpu.launch(wait_at_gate, self._flag, self._timeout, threads=1, stream=stream)

    def open(self) -> None:
        self._flag.array[0] = 1


def size_to_hold(sizes: Iterable[int]) -> int:
    """Return the smallest size at which a rank is `Held`: 4 MiB, or else the largest of a test's sizes."""
    return min(_HELD_SIZE, max(sizes))


@contextmanager
def delayed(
    delays: Sequence[Delay], group: Group, progress: Progress, gate: StreamGate | None = None
) -> Iterator[Callable[[int], None]]:
    """Apply the delays to the calls in a `with` block. Collective, unless there are no delays.

    The block must call the yielded function with each call's position before it starts that call, and with
    `AFTER_LAST_CALL` before it waits for the calls.
    """
    after_last_call: list[Callable[[], object]] = []

    def pause(position: int) -> None:
        if position == AFTER_LAST_CALL:
            for action in after_last_call:
                action()
        if position and delays and Late(group.rank, position) in delays:
            time.sleep(DELAY)

    with ExitStack() as stack:
        cores = group.allgather(current_core(), progress) if delays else []  # The ranks also start together.
        if any(isinstance(each, Held) for each in delays):
            stack.enter_context(confined(cores[group.hosts.index(group.hosts[group.rank])], _RELEASE_CORES))
            if Held(group.rank) in delays:
                after_last_call.append(stack.enter_context(stopped(_STOP, _CONTINUE - _STOP)))
            else:
                _serve_peers(progress, _OTHERS_START)
        if gate and Gated(group.rank) in delays:
            gate.close()
            gate.gpus[0].delay(DELAY, gate.streams[0])
            after_last_call.append(gate.open)
        if Late(group.rank) in delays:
            time.sleep(DELAY)
        yield pause


def _serve_peers(progress: Progress, seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        yield_processor()
        if progress:
            progress()


class Holds:
    """Applies `Held` in a hand-written test, to its first `count` steps of 4 MiB or more, or of its largest size."""

    def __init__(self, group: Group, sweep: Sweep, progress: Progress = None, *, count: int = 1) -> None:
        self._group, self._sweep, self._progress = group, sweep, progress
        self._left = count if group.size > 1 else 0

    @contextmanager
    def round(self, step: Step, rank: int | None = None) -> Iterator[Callable[[], None]]:
        """Wrap a step's transfers, and hold `rank`, or by default each rank in turn. Collective.

        Call the yielded function after starting the transfers and before completing them.
        """
        delays = []
        if self._left and step.synchronized and step.size >= size_to_hold(self._sweep.sizes):
            self._left -= 1
            delays.append(Held(step.round % self._group.size if rank is None else rank))
        with delayed(delays, self._group, self._progress) as pause:
            yield lambda: pause(AFTER_LAST_CALL)
