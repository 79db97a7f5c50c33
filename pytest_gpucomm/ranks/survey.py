"""Runs an agent process on each host of a launcher, since pytest's own host may be a login node with no GPU.

pytest starts the agents twice. The first time is the survey, which comes before collection: it detects the hardware of
each host, and finds the hosts that never connect. In a cluster check, the agents are started again to run the
single-host check on every host at once.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle, islice, zip_longest
from pathlib import Path

import msgspec

from pytest_gpucomm.channel.peers import named
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.machine.nics import gpu_count, gpu_rails
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.probe.detection import detect, with_real_libraries
from pytest_gpucomm.ranks import protocol, stacks
from pytest_gpucomm.ranks.carried import to_carry
from pytest_gpucomm.ranks.connections import Connections, Ended, Launcher
from pytest_gpucomm.ranks.launchers import parse_launcher, to_see_every_gpu
from pytest_gpucomm.ranks.pool import START_TIMEOUT, CannotStart, Pool
from pytest_gpucomm.ranks.protocol import CheckHost, HostChecked
from pytest_gpucomm.ranks.supervisor_protocol import LAUNCHER, Command
from pytest_gpucomm.sim.machines import as_shown, simulated_machine

_SURVEY_FILE = "survey.json"
_EXIT_TIMEOUT = 5.0
_INTERRUPTED_TIMEOUT = 10.0  # for the hosts to send what they have verified so far
_POLL = 1.0
_PYTESTS_VISIBLE = "GPUCOMM_PARENT_VISIBLE"


class Survey(msgspec.Struct):
    """What is known of the launcher's hosts. This is the run's one record of the hosts that never connect.

    Attributes:
        order: The host of each process, when the launcher is asked for one process on each host.
        machines: The topology of each host that answered, by name.
        names: If hosts have equal hostnames, the unique name of each host, by the host's identity.
        absent: The hosts that did not answer, or whose ranks later failed to start. A name is empty if it is unknown.
        failure: What went wrong when the first of those hosts was missed, or why no host answered.
        launcher_ended: Whether the launcher ended its whole job, so that no host can be tested.
    """

    order: list[str] = []
    machines: dict[str, Topology] = {}
    absent: list[str] = []
    failure: str = ""
    launcher_ended: bool = False
    names: dict[str, str] = {}

    @property
    def working(self) -> dict[str, Topology]:
        return {name: machine for name, machine in self.machines.items() if name not in self.absent}

    def add_failure(self, error: CannotStart) -> None:
        self.absent += [host for host in error.hosts if host not in self.absent]
        self.failure = self.failure or str(error).removeprefix("the ranks could not start: ")
        self.launcher_ended |= error.launcher_ended

    def save(self, folder: Path) -> None:
        draft = folder / f"{_SURVEY_FILE}.{os.getpid()}"
        draft.write_bytes(msgspec.json.encode(self))
        draft.replace(folder / _SURVEY_FILE)

    def place_ranks(
        self, size: int, suits: Callable[[Topology], bool], *, one_per_gpu: bool, equal: bool
    ) -> dict[str, list[int]]:
        """Choose the hosts of a test's ranks.

        Args:
            size: The number of ranks. With `one_per_gpu`, it is the number that the test has if all hosts are alike.
            suits: Says whether a host has what the test needs. The other hosts get no rank.
            one_per_gpu: Whether each host gets a rank for each of its GPUs, or one rank if it has no GPU.
            equal: Whether, with `one_per_gpu`, every host gets only as many ranks as the smallest host.

        Returns:
            The rail of each rank, by host. The result is empty if the launcher's own placement is right.
        """
        usable = {name: machine for name, machine in self.working.items() if suits(machine)}
        counts = [max(gpu_count(machine), 1) for machine in usable.values()]
        is_alike = not one_per_gpu or len(set(counts)) == 1
        if not usable or (is_alike and set(self.order[:size]) <= usable.keys()):
            return {}
        if one_per_gpu:
            rails = zip(usable, gpu_rails(list(usable.values())), strict=True)
            return {name: own[: min(counts)] if equal else own for name, own in rails}
        # Such a test's ranks take the first GPUs of their hosts, which are on the first rails.
        return {name: list(range(count)) for name, count in Counter(islice(cycle(usable), size)).items()}


def detect_here(sim: str | None) -> Topology:
    """Return this host's machine, or the simulated one of that name."""
    if not sim:
        return detect()
    machine, visible = simulated_machine(sim), os.environ.get("CUDA_VISIBLE_DEVICES")
    # The user's own CUDA_VISIBLE_DEVICES refers to real GPUs. So only a value that a launcher has set restricts the
    # simulated GPUs.
    is_bound = visible and visible != os.environ.get(_PYTESTS_VISIBLE, visible)
    return with_real_libraries(as_shown(machine, visible) if visible and is_bound else machine)


def visibility_env() -> dict[str, str]:
    """Return the variable from which a launcher's rank can tell whether the launcher has bound it to GPUs."""
    return {_PYTESTS_VISIBLE: os.environ.get("CUDA_VISIBLE_DEVICES", "")}


def saved_survey(folder: Path) -> Survey:
    """Return what `launched_machine` found for the run with this folder."""
    file = folder / _SURVEY_FILE
    return msgspec.json.decode(file.read_bytes(), type=Survey) if file.exists() else Survey()


class HostAgents:
    """Starts `host_agent.py` through a launcher that reaches `hosts` hosts. `timeout` is a test's deadline."""

    def __init__(self, launcher: str, hosts: int, sim: str | None, cwd: Path, folder: Path, timeout: float) -> None:
        self._launcher, self._hosts, self._sim, self._cwd, self._folder = launcher, hosts, sim, cwd, folder
        self._timeout = max(timeout, START_TIMEOUT + hosts)

    def launched_machine(self, listed: Sequence[str]) -> Topology:
        """Survey the hosts. Return the topology to collect tests for, from a host with the most common GPU count.

        `listed` has the hosts that the launcher's options name, if any.
        """
        if self._sim:
            simulated_machine(self._sim)  # Reject an unknown name before any agent starts.
        try:
            survey = self._survey(listed)
        except BadInput:  # The same error occurs when a test starts its ranks, and is reported there.
            return detect_here(self._sim)
        survey.save(self._folder)
        # If no host answered, the first test that starts ranks reports the cause in full.
        if not (machines := list(survey.machines.values())):
            here, cause = detect_here(self._sim), " ".join(survey.failure.split())
            if here.problem:
                here.problem = f"pytest's host has no usable GPU, and the launcher reached no other: {cause}"
            return here
        usable = [machine for machine in machines if not machine.problem] or machines
        counts = [len(machine.gpus) for machine in usable]
        return max(usable, key=lambda machine: (counts.count(len(machine.gpus)), len(machine.gpus)))

    def check(
        self,
        request: CheckHost,
        env: Mapping[str, str],
        on_end: Callable[[str, HostChecked], None],
        on_wait: Callable[[], None],
    ) -> None:
        """Run the check on every surveyed host at once. A host that does not start is recorded in the survey.

        Args:
            request: What each host is to run.
            env: Further variables for the check.
            on_end: Called for each host that started, with its name. A host that was lost has no report, and says why.
            on_wait: Called about once a second.
        """
        survey = saved_survey(self._folder)
        with self._pool(env) as (pool, launcher):
            present = [rank for rank, host in enumerate(survey.order) if host not in survey.absent]
            try:
                launcher = launcher._replace(hosts=survey.order, names=survey.names)
                pool.start(launcher, self._folder, self._timeout, survey.machines, awaited=present)
            except (CannotStart, Unavailable) as error:
                survey.add_failure(_as_fatal(error))
                survey.save(self._folder)
                return
            running = {pool.hosts.index(machine.hostname): machine.hostname for machine in pool.machines}
            if late := sorted(survey.machines.keys() - running.values()):
                survey.add_failure(CannotStart(f"{', '.join(late)} did not start within {self._timeout:g} s", late))
                survey.save(self._folder)
            pool.connections.send(dict.fromkeys(running, request))
            try:
                self._follow(pool.connections, running, on_end, on_wait, float("inf"))
            except KeyboardInterrupt:
                pool.request_exit()
                self._follow(pool.connections, running, on_end, on_wait, time.monotonic() + _INTERRUPTED_TIMEOUT)
                raise
            pool.request_exit()
            pool.await_exit(0 if survey.absent else _EXIT_TIMEOUT)

    def _follow(
        self,
        connections: Connections,
        running: dict[int, str],
        on_end: Callable[[str, HostChecked], None],
        on_wait: Callable[[], None],
        deadline: float,
    ) -> None:
        """Wait for the checks, and remove each host from `running` when its check ends.

        Each host's own pytest enforces the timeouts of its tests, so this loop times out only a host that is silent.
        """
        last_heard = dict.fromkeys(running, time.monotonic())
        while running and time.monotonic() < deadline:
            ended: dict[int, HostChecked] = {}
            if heard := connections.receive(time.monotonic() + _POLL):
                rank, message = heard
                last_heard[rank] = time.monotonic()
                if isinstance(message, HostChecked) and rank in running:
                    ended[rank] = message
                elif isinstance(message, Ended) and rank in running:
                    printed = [*connections.take_output(rank).values(), *connections.take_output(LAUNCHER).values()]
                    ended[rank] = HostChecked(b"", "\n".join([*printed, f"its process {stacks.ending(message)}"]))
            for rank in running.keys() - ended.keys():
                if time.monotonic() > last_heard[rank] + self._timeout:
                    ended[rank] = HostChecked(b"", f"it was silent for {self._timeout:g} s")
            for rank, outcome in ended.items():
                on_end(running.pop(rank), outcome)
            on_wait()

    def _survey(self, listed: Sequence[str]) -> Survey:
        with self._pool({}) as (pool, launcher):
            survey, ranks = Survey(), range(pool.connections.size)
            # Without a list of hosts, the hosts that never connect can still be counted.
            launcher = launcher._replace(hosts=listed if len(listed) >= self._hosts else [""] * self._hosts)
            try:
                pool.start(launcher, self._folder, self._timeout, {}, awaited=ranks)
            except (CannotStart, Unavailable) as error:
                survey.add_failure(_as_fatal(error))
            else:
                survey.machines = {machine.hostname: machine for machine in pool.machines}
                # Names are preferred if they are unique, because a container's identity may change with each pool.
                survey.names = pool.names if any("#" in name for name in survey.machines) else {}
                if late := [rank for rank in ranks if pool.hosts[rank] not in survey.machines]:
                    survey.add_failure(CannotStart(f"{named(late)} did not start", pool.absent_hosts(late)))
                pool.request_exit()
                pool.await_exit(0 if late else _EXIT_TIMEOUT)
            survey.order = [unique or own for unique, own in zip_longest(pool.hosts, pool.hosts_of_processes())]
            return survey

    @contextmanager
    def _pool(self, added: Mapping[str, str]) -> Iterator[tuple[Pool, Launcher]]:
        env = {name: value for name, value in os.environ.items() if name.startswith("PYTHON")} | visibility_env()
        program = [sys.executable, "-P", "-m", f"{__package__}.host_agent", self._sim or ""]
        command = Command(program, {**env, **added}, str(self._cwd), to_carry(os.environ))
        argv, ranks = to_see_every_gpu(parse_launcher(self._launcher), self._hosts, os.environ)
        pool = Pool(Connections(ranks, command, protocol.Collection([], set(), None)))
        try:
            yield pool, Launcher(argv, {}, remote=True)
        finally:
            pool.connections.kill()
            pool.connections.await_death()


def _as_fatal(error: CannotStart | Unavailable) -> CannotStart:
    """Mark an error as one that ends the launcher. Use this when no host's agent could start."""
    return CannotStart(str(error), error.hosts if isinstance(error, CannotStart) else (), launcher_ended=True)
