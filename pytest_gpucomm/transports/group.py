"""A test's ranks, with collectives that are independent of the libraries under test."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.channel.peers import Progress, rank_rails

if TYPE_CHECKING:  # ranks that use no buffer start faster without NumPy
    from pytest_gpucomm.device import Buffer, Gpu

T = TypeVar("T")


class Group:
    """The ranks of a test. The `gpu_group` fixture provides it.

    Its collectives pass through pytest's own process, so they do not depend on any library under test. Every rank must
    call them in the same order. Their `progress` argument is a function that is called repeatedly while the rank waits,
    for transports that need polling. If a rank has failed or skipped, a collective raises an error on the other ranks.

    Attributes:
        rank: This process's number.
        size: The number of ranks.
        local_rank: This process's number among the ranks on its host.
        hosts: The name of each rank's host.
    """

    def __init__(
        self,
        peers: Peers,
        device: Callable[[], "Gpu"],
        timeout: Callable[[], float],
        left_out: Callable[[], list[str]],
        soak_seconds: Callable[[], float | None] = lambda: None,
        rails: Callable[[], dict[str, list[int]]] = dict,
    ) -> None:
        self._peers = peers
        self._device = device
        self._timeout = timeout
        self._left_out = left_out
        self._soak_seconds = soak_seconds
        self._rails = rails
        self.rank = peers.rank
        self.size = peers.size
        self.local_rank = peers.local_rank
        self.hosts = peers.hosts

    def __repr__(self) -> str:
        return f"<rank {self.rank} of {self.size}>"

    @property
    def device(self) -> "Gpu":
        """This rank's GPU, which is made the current device. Its buffers are freed once nothing refers to them."""
        return self._device()

    @property
    def timeout(self) -> float:
        """The time limit of the whole running test, in seconds."""
        return self._timeout()

    @property
    def left_out(self) -> list[str]:
        """The known-bad hosts whose ranks stay idle in the running built-in test."""
        return self._left_out()

    @property
    def rails(self) -> list[int]:
        """The rail of each rank, normally its local rank. If a host has lost GPU 2, its local rank 2 is on rail 3."""
        return rank_rails(self.hosts, self._rails())

    @property
    def soak_seconds(self) -> float | None:
        """In a soak, the seconds for which a built-in test should saturate the links in this pass. Otherwise None."""
        return self._soak_seconds()

    def barrier(self, progress: Progress = None) -> None:
        """Wait until every rank has called this method.

        The barrier does not wait for a rank that has exited with the permission of `may_die`.
        """
        __tracebackhide__ = True
        self._peers.barrier(progress)

    def allgather(self, obj: T, progress: Progress = None) -> list[T]:
        """Send a picklable object to all ranks.

        Returns:
            Every rank's `obj`, in the order of the ranks. The entry is None for a rank that has exited with the
                permission of `may_die`.
        """
        __tracebackhide__ = True
        return self._peers.allgather(obj, progress)

    def gather(self, obj: T, progress: Progress = None) -> list[T]:
        """Send a picklable object to rank 0. Every rank must call this method.

        Returns:
            On rank 0, the list that `allgather` would return. On the other ranks, an empty list.
        """
        __tracebackhide__ = True
        return self._peers.gather(obj, progress)

    def fetch(self, obj: T, ranks: Sequence[int]) -> dict[int, T]:
        """Work like `allgather`, but receive only some ranks' objects. Every rank must call this method.

        Args:
            obj: This rank's object.
            ranks: The ranks whose objects this rank needs. Each rank may name different ranks.

        Returns:
            The `obj` of each of `ranks`, by rank. A rank that has exited with the permission of `may_die` is left out.
        """
        __tracebackhide__ = True
        return self._peers.fetch(obj, ranks)

    def broadcast(self, obj: T, root: int = 0) -> T:
        """Send the picklable object of rank `root` to all ranks. The other ranks' `obj` is ignored.

        Returns:
            The root's `obj`.

        Raises:
            ValueError: `root` is not a rank.
        """
        __tracebackhide__ = True
        return self._peers.broadcast(obj, root)

    def alloc_host(self, size: int | str, offset: int = 0) -> "Buffer":
        """Allocate host memory with guard bytes around it. This method needs no GPU.

        The arguments and the result are those of `Host.alloc`.
        """
        from pytest_gpucomm.device import Host
        from pytest_gpucomm.device.buffer import guard_words

        guard_words.rank = self.rank
        return Host().alloc(size, offset)

    def torch_env(self) -> dict[str, str]:
        """Return the environment variables that initialise `torch.distributed`. Every rank must call this method."""
        return self._peers.torch_env()
