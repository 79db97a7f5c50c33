"""Puts the right number of ranks on each host, although a launcher can only spread processes evenly.

Normally every process that the launcher starts becomes a rank. That is wrong if the hosts differ: a host may have fewer
GPUs than the others, or none, or it may never connect. pytest then asks the launcher for as many processes on every
host as the largest host needs, waits until they have connected, and chooses which of them become ranks. The surplus
processes stay idle.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.units import counted


class Process(NamedTuple):
    """A supervisor that a launcher has started, as it describes itself."""

    job_size: int  # the number of processes that the launcher says it has started
    hostname: str
    identity: str  # equal for the processes of one host, even where several hosts have the same name


class Distribution(NamedTuple):
    """How the ranks of a pool are chosen from the processes of a launcher.

    Attributes:
        processes: The number of processes to ask the launcher for.
        ranks_per_host: The number of ranks on each host. If it is empty, every process becomes a rank.
        working: The hosts whose processes are waited for. If it is empty, all processes are waited for.
        awaited: The number of processes to wait for before the ranks are chosen.
        by_host: Whether each host's ranks get consecutive numbers. Otherwise the launcher's order is kept.
        idle_command: What the surplus processes run, if anything.
    """

    processes: int
    ranks_per_host: Mapping[str, int] = {}
    working: Collection[str] = ()
    awaited: int = 0
    by_host: bool = False
    idle_command: Sequence[str] = ()

    def choose(self, arrived: Mapping[int, Process]) -> list[int] | None:
        """Return the launcher's number of each rank's process, or None if more processes must arrive first.

        Raises:
            Unavailable: The launcher has started too few processes on some host.
        """
        present = {n: each for n, each in arrived.items() if not self.working or each.hostname in self.working}
        if len(present) < self.awaited:
            return None
        chosen, missing = [], Counter(self.ranks_per_host)
        first_on_host: dict[str, int] = {}
        for number, process in sorted(present.items()):
            first_on_host.setdefault(process.identity, number)
            if not self.ranks_per_host or missing[process.hostname] > 0:
                missing[process.hostname] -= 1
                chosen.append(number)
        for host in +missing:
            needed = counted(self.ranks_per_host[host], "rank")
            raise Unavailable(f"needs {needed} on {host}, found a launcher that does not spread its processes evenly")
        return sorted(chosen, key=lambda n: first_on_host[present[n].identity]) if self.by_host else chosen
