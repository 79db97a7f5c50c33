"""A pool of rank processes, which are reused from one test to the next."""

import re
import socket
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pytest_gpucomm.channel.peers import LOOPBACK, named
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.machine.views import HostViews
from pytest_gpucomm.ranks import stacks
from pytest_gpucomm.ranks.connections import Connections, Ended, Launcher, Miscounted
from pytest_gpucomm.ranks.launchers import lack_of_room
from pytest_gpucomm.ranks.monitor import Incident, Monitor, grouped
from pytest_gpucomm.ranks.output import clipped
from pytest_gpucomm.ranks.protocol import Hello, Placed, Stop, Welcome
from pytest_gpucomm.ranks.supervisor_protocol import LAUNCHER
from pytest_gpucomm.system import host_identity
from pytest_gpucomm.units import counted

START_TIMEOUT = 30.0  # seconds; callers add one more second for each rank

_LAST_OUTPUT = 2048
_DETECTION_TIMEOUT = 90.0  # long enough for detection to give up on a stuck driver and report that


class CannotStart(Exception):
    """The ranks could not start. The first line of the message summarises the cause.

    Attributes:
        hosts: The hosts that are to blame, if the ranks of other hosts could start. A name is empty if it is unknown.
        launcher_ended: Whether the launcher ended its whole job.
    """

    def __init__(self, message: str, hosts: Sequence[str] = (), *, launcher_ended: bool = False) -> None:
        super().__init__(message)
        self.hosts, self.launcher_ended = list(hosts), launcher_ended


class Pool:
    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.hosts: list[str] = []  # by rank; "" for a rank that the pool continues without
        self.limits: dict[int, dict[str, str]] = {}  # by rank
        self._known: Mapping[str, Topology] = {}
        self.names: dict[str, str] = {}  # the unique name of each host, by its identity
        self.machines: list[Topology] = []  # of each host, if a launcher may have put ranks elsewhere
        self.views: dict[str, HostViews] = {}  # of the hosts whose ranks the launcher binds to GPUs

    def start(
        self,
        launcher: Launcher | None,
        folder: Path,
        timeout: float,
        known: Mapping[str, Topology],
        awaited: Collection[int] | None = None,
    ) -> None:
        """Start the ranks. On the hosts in `known`, the GPUs keep the numbers that they have there.

        If `awaited` is given, the pool waits only for those ranks, and continues without any that are late or have
        died.
        """
        self._known = known
        try:
            self.connections.start(launcher, folder)
        except OSError as error:
            raise CannotStart(f"the ranks could not start: {error}") from None
        everyone, may_miss = range(self.connections.size), awaited is not None
        hellos: dict[int, Hello] = self._gather(everyone if awaited is None else awaited, timeout, may_miss)
        self.connections.stop_accepting()
        ranks = sorted(hellos)
        self.names = _host_names([hellos[rank] for rank in ranks], self.connections.launcher.names)
        self.hosts = [self.names[hellos[rank].identity] if rank in hellos else "" for rank in everyone]
        self.limits = {rank: _limit_settings(hellos[rank].limits) for rank in ranks}
        firsts: dict[tuple[str, str], int] = {}
        first_alike = {rank: firsts.setdefault((self.hosts[rank], hellos[rank].view), rank) for rank in ranks}
        detectors = list(firsts.values()) if launcher and launcher.remote else []
        root = self._root_address()
        self.connections.send({rank: Welcome(rank, self.hosts, root, rank in detectors) for rank in ranks})
        detected = self._gather(detectors, max(timeout, _DETECTION_TIMEOUT), may_miss)
        seen = {rank: detected[first] for rank, first in first_alike.items() if first in detected}
        watchers = self._describe_hosts(seen)
        self.connections.send({rank: Placed(self.views.get(self.hosts[rank]), rank in watchers) for rank in ranks})

    def gpus_taken(self, planned: list[int]) -> list[int]:
        """Return the number of each rank's GPU."""
        counts = Counter(self.hosts)
        whole = {each.hostname: HostViews.whole(each, counts[each.hostname]) for each in self.machines}
        by_host = {host: iter(views.taken(planned)) for host, views in (whole | self.views).items()}
        return [next(by_host[host]) for host in self.hosts]

    def limits_in_words(self) -> str:
        """Describe the ranks' limits, which a launcher's daemon often sets lower than the shell's."""
        words = {rank: ", ".join(map("=".join, limits.items())) for rank, limits in self.limits.items()}
        return grouped({rank: f"{text} on {self.hosts[rank]}" for rank, text in words.items()})

    def died_idle(self) -> str:
        """Describe the ranks that died between tests. The result is empty if no rank died."""
        self.connections.catch_up()
        return grouped({rank: self._describe_death(rank) for rank in self.connections.ended if rank != LAUNCHER})

    def request_exit(self) -> None:
        self.connections.broadcast(Stop())

    def await_exit(self, timeout: float) -> str:
        """Wait for the ranks to tear down their fixtures and exit. Return a description of any failures."""
        monitor = Monitor(self.connections)
        monitor.await_exit(timeout)
        failures: dict[int, str] = {}
        waiting: dict[int, str] = {}
        timeouts = []
        for end in monitor.ends:
            if isinstance(end, Incident) and end.rank is not None:
                printed = "".join(text for rank, _, _, text in monitor.output if rank == end.rank)
                failures.setdefault(end.rank, f"{end.text}\n{clipped(printed, _LAST_OUTPUT)}".rstrip())
            elif isinstance(end, Incident):
                timeouts.append(end.text)
            elif end.outcome == "left":
                waiting[end.rank] = end.waiting
            else:
                failures[end.rank] = f"failed in the teardown of a fixture\n{end.report['longrepr']}"
        return "\n".join(filter(None, [grouped(failures or waiting), *timeouts]))

    def _describe_hosts(self, seen: Mapping[int, Topology]) -> set[int]:
        """Build each host's topology from the GPUs that its ranks see. Return the first rank of each host."""
        by_host: dict[str, list[int]] = defaultdict(list)
        for rank in seen:
            by_host[self.hosts[rank]].append(rank)
        for host, ranks in by_host.items():
            first = seen[ranks[0]]
            views = HostViews.joined(self._known.get(host, first), [seen[rank] for rank in ranks])
            machine = replace(views.machine, hostname=host, settings=first.settings | self.limits[ranks[0]])
            self.machines.append(machine)
            if views.is_bound:
                self.views[host] = views._replace(machine=machine)
        return {ranks[0] for ranks in by_host.values()}

    def _gather(self, ranks: Collection[int], timeout: float, may_miss: bool) -> dict[int, Any]:
        """Wait for one message from each of `ranks`. With `may_miss`, it is enough that some of them send one."""
        deadline = time.monotonic() + timeout
        gathered: dict[int, Any] = {}
        awaited = set(ranks)
        while awaited:
            if not (heard := self.connections.receive(deadline)):
                if may_miss and gathered:
                    break
                raise self._timed_out(sorted(awaited), timeout)
            rank, message = heard
            if isinstance(message, Miscounted):
                raise CannotStart(
                    f"the test needs {counted(self.connections.size, 'rank')}, but the launcher started a job of "
                    f"{message.started}: write {{n}} for the count, as in --gpucomm-launcher='mpiexec -n {{n}}'"
                )
            if isinstance(message, Ended):
                if not may_miss or rank == LAUNCHER or (awaited == {rank} and not gathered):
                    raise self._ended_early(rank)
            elif rank in awaited:
                gathered[rank] = message
            awaited.discard(rank)
        return gathered

    def hosts_of_processes(self) -> list[str]:
        """Return the host of each process of a launcher that starts one process on each host.

        A host that never connected has the name that the launcher knows it by, or an empty name.
        """
        arrived, numbers = self.connections.processes, range(self.connections.launched)
        listed = self.connections.launcher.hosts[: len(numbers)]
        missing = [number for number in numbers if number not in arrived]
        connected = {process.hostname.partition(".")[0] for process in arrived.values()}
        unseen = [host for host in listed if host.partition(".")[0] not in connected]
        # Slurm and Open MPI may reorder the list of hosts, so a missing host is found by its name. If the listed names
        # are not the hostnames, the position in the list is used instead.
        names = dict(zip(missing, unseen, strict=True) if len(unseen) == len(missing) else enumerate(listed))
        return [arrived[number].hostname if number in arrived else names.get(number, "") for number in numbers]

    def absent_hosts(self, late: Collection[int]) -> list[str]:
        """Return the hosts that no process has connected from, and the hosts of the `late` ranks.

        Late ranks count only if the ranks of another host were on time. Otherwise the project itself may be slow.
        """
        arrived, started = self.connections.processes, self.connections.hostnames
        if len(listed := self.connections.launcher.hosts) >= self.connections.launched:
            silent = [host for number, host in enumerate(self.hosts_of_processes()) if number not in arrived]
        else:
            connected = {process.hostname for process in arrived.values()}
            silent = [host for host in listed if host not in connected]
        hung = {started[rank] for rank in late if rank in started}
        return [*silent, *sorted(hung if hung != set(started.values()) else ())]

    def _timed_out(self, late: list[int], timeout: float) -> CannotStart:
        self.connections.fetch_stacks(late)
        where = {rank: "\n" + stacks.stack(dump) for rank, dump in self.connections.stacks.items() if dump}
        hosts = self.absent_hosts(late) if self.connections.processes else []
        who = f"{named(late)} on {', '.join(hosts)}" if any(hosts) else named(late)
        return CannotStart(self._with_output(f"{who} did not start within {timeout:g} s", grouped(where)), hosts)

    def _ended_early(self, rank: int) -> CannotStart | Unavailable:
        death, size = self._describe_death(rank), self.connections.size
        if rank != LAUNCHER:
            return CannotStart(self._with_output(f"the ranks could not start: rank {rank} {death}"))
        # Skip only for several ranks. If not even one rank fits, the launcher's options are wrong.
        if size > 1 and (words := lack_of_room(death)):
            return Unavailable(f"needs {size} ranks, found that the allocation allows fewer: {words!r}")
        # A launcher that gives up on one host also ends the hosts that were merely slow. Its message names the host
        # that it gave up on. A message that names every host only repeats the command.
        silent, printed = self.absent_hosts([]), set(re.findall(r"[\w.-]*\w", death))
        hosts = silent if len(silent) == 1 else [host for host in silent if host in printed]
        if len(hosts) >= min(len(self.connections.launcher.hosts), self.connections.launched):
            hosts = []
        if any(silent) and self.connections.processes:
            death = death.replace("\n", f" before {', '.join(silent)} had connected\n", 1)
        return CannotStart(f"the ranks could not start: the launcher {death}", hosts, launcher_ended=True)

    def _describe_death(self, rank: int) -> str:
        parts = [stacks.ending(self.connections.ended[rank]), stacks.stack(self.connections.stacks[rank])]
        return "\n".join(filter(None, [*parts, *self.connections.take_output(rank).values()])).rstrip()

    def _with_output(self, *parts: str) -> str:
        return "\n".join(filter(None, [*parts, *self.connections.take_output(LAUNCHER).values()]))

    def _root_address(self) -> str:
        """Return rank 0's address, as the other ranks can reach it."""
        if len(set(self.hosts)) == 1:
            return LOOPBACK
        if 0 in self.connections.addresses:
            return self.connections.addresses[0][0]
        return next((ours for _, ours in self.connections.addresses.values()), LOOPBACK)


def _host_names(hellos: list[Hello], known: Mapping[str, str]) -> dict[str, str]:
    """Return a unique name for each host, by its identity. Containers on different hosts often have one hostname."""
    names = {host_identity(): socket.gethostname(), **known}
    for hello in hellos:
        if hello.identity not in names:
            taken = hello.hostname in names.values()
            names[hello.identity] = f"{hello.hostname}#{len(names) + 1}" if taken else hello.hostname
    return names


def _limit_settings(limits: dict[str, int | None]) -> dict[str, str]:
    return {f"RLIMIT_{name.upper()}": "unlimited" if limit is None else str(limit) for name, limit in limits.items()}
