"""The collectives that one rank uses to coordinate with the other ranks of a test."""

import os
import pickle
import socket
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count, groupby
from typing import TypeVar, cast

from pytest_gpucomm.channel.hub import LOOK_UP, PUBLISH, Answer, Contribution
from pytest_gpucomm.channel.wire import Wire
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.system import descriptor_mailbox, receive_descriptor, send_descriptor, yield_processor

T = TypeVar("T")
Progress = Callable[[], object] | None

LOOPBACK = "127.0.0.1"


class PeerLeft(Exception):
    """A collective cannot complete, because another rank has failed, skipped or moved to a later phase."""


def named(ranks: Iterable[int]) -> str:
    """Format rank numbers for a message, as in `rank 1` or `ranks 0, 2-5`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = (f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(spans)}"


def local_ranks(hosts: Iterable[str]) -> list[int]:
    """Return each rank's number among the ranks of its host. `hosts` has the host of each rank."""
    counters: dict[str, Iterator[int]] = defaultdict(count)
    return [next(counters[host]) for host in hosts]


def rank_rails(hosts: Sequence[str], by_host: Mapping[str, Sequence[int]]) -> list[int]:
    """Return each rank's rail. `by_host` has the rails of each host's ranks, or is empty if the hosts are alike."""
    positions = zip(hosts, local_ranks(hosts), strict=True)
    return [by_host[host][position] if by_host else position for host, position in positions]


class Peers:
    """One rank's view of the ranks in its pool. With no arguments, the group has a single rank.

    The collectives go through the `Hub` in the pytest process. Only one thread of a rank may be in a collective at a
    time. If a collective is given a `progress` function, it calls that function repeatedly while it waits.
    """

    def __init__(
        self, rank: int = 0, hosts: Sequence[str] = (), wire: Wire | None = None, root_address: str = LOOPBACK
    ) -> None:
        self.hosts = list(hosts) or [socket.gethostname()]
        self.rank = rank
        self.size = len(self.hosts)
        self.local_rank = local_ranks(self.hosts)[rank]
        self._wire = wire if self.size > 1 else None
        self._root_address = root_address
        self._serial = 0
        self._answers: dict[int, Answer] = {}  # by serial number

    def barrier(self, progress: Progress = None) -> None:
        self._exchange("barrier", b"", progress, ())

    def allgather(self, obj: T, progress: Progress = None) -> list[T]:
        """Return every rank's object in rank order, with None for a rank that has died."""
        parts = self._exchange("allgather", pickle.dumps(obj), progress)
        return [cast(T, part and pickle.loads(part)) for part in parts]

    def gather(self, obj: T, progress: Progress = None) -> list[T]:
        """On rank 0, return what `allgather` would. On the other ranks, return an empty list."""
        parts = self._exchange("gather", pickle.dumps(obj), progress, () if self.rank else None)
        return [cast(T, part and pickle.loads(part)) for part in parts]

    def fetch(self, obj: T, ranks: Sequence[int]) -> dict[int, T]:
        """Offer `obj` to all ranks, and return the objects of `ranks` only. Each rank may name different ranks.

        The traffic of an all-gather grows with the square of the number of ranks, which this collective avoids.
        """
        parts = self._exchange("fetch", pickle.dumps(obj), wanted=ranks)
        return {rank: pickle.loads(part) for rank, part in zip(ranks, parts, strict=True) if part}

    def publish(self, obj: T) -> Callable[[int], T]:
        """Leave `obj` with pytest. Return a function that gets the object of any one rank, and is not collective.

        The function works until the test ends, or until the ranks publish again.
        """
        self._exchange(PUBLISH, pickle.dumps(obj), wanted=())

        @cache
        def look_up(rank: int) -> T:
            if rank == self.rank:
                return obj
            if (part := self._exchange(LOOK_UP, b"", wanted=[rank])[0]) is None:
                raise PeerLeft(f"waiting for rank {rank}, which has ended")
            return cast(T, pickle.loads(part))

        return look_up

    def broadcast(self, obj: T, root: int = 0) -> T:
        if root not in range(self.size):
            raise ValueError(f"root must be a rank from 0 to {self.size - 1}, not {root!r}")
        own = pickle.dumps(obj) if self.rank == root else b""
        (part,) = self._exchange(f"broadcast from rank {root}", own, wanted=[root])
        if part is None:
            raise PeerLeft(f"waiting for a broadcast from rank {root}, which has ended")
        return cast(T, pickle.loads(part))

    def share_fd(self, fd: int) -> list[int]:
        """Exchange one file descriptor with every rank, and return the descriptors in rank order.

        Every returned descriptor is a new one, including this rank's own, and the caller must close them all.
        """
        if len(set(self.hosts)) > 1:
            raise Unavailable(f"needs all ranks on one host to share a descriptor, found {len(set(self.hosts))} hosts")
        shared = {}
        with descriptor_mailbox() as mailbox:
            # Any process on the host can write to a mailbox, but only the ranks know this label.
            label = os.urandom(16)
            mailboxes = self.allgather((label, mailbox.getsockname()))
            for distance in range(self.size):
                send_descriptor(mailbox, fd, *mailboxes[(self.rank + distance) % self.size])
                self.barrier()
                shared[(self.rank - distance) % self.size] = receive_descriptor(mailbox, label)
                self.barrier()
        return [shared[rank] for rank in range(self.size)]

    def torch_env(self) -> dict[str, str]:
        """Return the variables that initialise `torch.distributed`. This is collective, and picks a free port."""
        with socket.socket() as probe:
            probe.bind((self._root_address if self.rank == 0 else LOOPBACK, 0))
            port = probe.getsockname()[1]
        return {
            "MASTER_ADDR": self._root_address,
            "MASTER_PORT": str(self.broadcast(port)),
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.hosts.count(self.hosts[self.rank])),
        }

    def _exchange(
        self, operation: str, part: bytes, progress: Progress = None, wanted: Sequence[int] | None = None
    ) -> list[bytes | None]:
        __tracebackhide__ = True
        if not self._wire:
            return [part] * (1 if wanted is None else len(wanted))
        serial = self._serial = self._serial + 1
        self._wire.send(Contribution(serial, operation, part, wanted))
        while serial not in self._answers:  # A look-up inside `progress` may receive this call's answer.
            if progress and not self._wire.ready():
                progress()
                yield_processor()
            else:
                received: Answer = self._wire.receive()
                self._answers[received.serial] = received
        answer = self._answers.pop(serial)
        if answer.absent:
            raise PeerLeft(f"waiting for {named(answer.absent)} in {operation}")
        if answer.mismatch:
            raise RuntimeError(f"the ranks are in different collectives: {answer.mismatch}")
        return answer.parts
