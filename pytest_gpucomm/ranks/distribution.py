"""Puts the right number of ranks on each host, although a launcher can only spread processes evenly.

Normally every process that the launcher starts becomes a rank. That is wrong if the hosts differ: a host may have fewer
GPUs than the others, or none, or it may never connect. pytest then asks the launcher for as many processes on every
host as the largest host needs, waits until they have connected, and chooses which of them become ranks. The surplus
processes stay idle.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pytest_gpucomm.channel.peers import local_ranks
from pytest_gpucomm.errors import Unavailable


class Process(NamedTuple):
    """A supervisor that a launcher has started, as it describes itself."""

    job_size: int  # the number of processes that the launcher says it has started
    hostname: str
    identity: str  # equal for the processes of one host, even where several hosts have the same name


class Distribution(NamedTuple):
    """How the ranks of a pool are chosen from the processes of a launcher.

    Attributes:
        processes: The number of processes to ask the launcher for.
        ranks_per_host: The number of ranks on each host that is known to connect, which may be 0. If this is None,
            every process becomes a rank.
        absent_processes: The number of processes that are not waited for, because their hosts never connect.
        by_host: Whether each host's ranks get consecutive numbers. Otherwise the launcher's order is kept.
        idle_command: What the surplus processes run, if anything.
    """

    processes: int
    ranks_per_host: Mapping[str, int] | None = None
    absent_processes: int = 0
    by_host: bool = False
    idle_command: Sequence[str] = ()

    def choose(self, arrived: Mapping[int, Process]) -> list[int] | None:
        """Return the launcher's number of each rank's process, or None if more processes must arrive first.

        Raises:
            Unavailable: The launcher has started too few processes on some host.
        """
        wanted = self.ranks_per_host
        numbers = sorted(number for number, each in arrived.items() if wanted is None or each.hostname in wanted)
        if len(numbers) < self.processes - self.absent_processes:
            return None
        if wanted is not None:
            hosts = [arrived[number].hostname for number in numbers]
            if short := Counter(wanted) - Counter(hosts):
                raise Unavailable(f"needs a launcher that spreads ranks evenly, found too few on {min(short)}")
            positions = zip(numbers, hosts, local_ranks(hosts), strict=True)
            numbers = [number for number, host, position in positions if position < wanted[host]]
        if self.by_host:
            first_on_host = {arrived[number].identity: number for number in reversed(numbers)}
            numbers.sort(key=lambda number: first_on_host[arrived[number].identity])
        return numbers
