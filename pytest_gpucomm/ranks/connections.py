"""pytest's connections to the processes of one pool, through their supervisors. No call blocks past a deadline."""

import os
import selectors
import socket
import subprocess
import sys
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from pytest_gpucomm.channel.handshake import Acceptor
from pytest_gpucomm.channel.peers import LOOPBACK
from pytest_gpucomm.channel.wire import Wire, pack, unpack
from pytest_gpucomm.probe.readings import Reading
from pytest_gpucomm.ranks.distribution import Distribution, Process
from pytest_gpucomm.ranks.launchers import inheritable
from pytest_gpucomm.ranks.output import KEPT, Echo, HeadAndTail, Lines
from pytest_gpucomm.ranks.protocol import Collection as ToCollect
from pytest_gpucomm.ranks.supervisor_protocol import KEY, LAUNCHER, Command, Topic
from pytest_gpucomm.system import (
    Selector,
    allow_open_files,
    host_identity,
    network_addresses,
    start_supervisor,
    unix_socket,
)

STREAMS: tuple[Topic, ...] = ("stdout", "stderr")

_SUPERVISOR = [sys.executable, "-P", "-m", f"{__package__}.supervisor"]
_KILL_TIMEOUT = 1.0  # Ctrl-C waits this long at most
_DYING_TIMEOUT = 15.0  # a process with a CUDA context can take seconds to die on a busy GPU
_STACK_TIMEOUT = 0.4
_STACK_PAUSE = 0.05


class Launcher(NamedTuple):
    argv: list[str]  # `{n}` stands for the number of ranks
    env: dict[str, str]
    remote: bool  # it may start ranks on other hosts
    hosts: Sequence[str] = ()  # the hosts that it fills, in its order, as far as they are known
    names: Mapping[str, str] = {}  # the name of each host that is known already, by the host's identity
    distribution: Distribution | None = None  # If None, its processes become the ranks, with the same numbers.


class Ended(NamedTuple):
    code: int | None  # negative for a signal; `None` if the rank went together with its supervisor
    shared_memory_free: int | None = None  # the free bytes in /dev/shm, if a full /dev/shm explains a SIGBUS


class Miscounted(NamedTuple):
    started: int


class Connections:
    def __init__(self, size: int, command: Command, to_collect: ToCollect, echo: Echo | None = None) -> None:
        self.size = size
        self.ended: dict[int, Ended] = {}
        self.stacks: dict[int, bytes] = defaultdict(bytes)
        self.addresses: dict[int, tuple[str, str]] = {}  # both ends of each TCP connection: the rank's, then ours
        self.processes: dict[int, Process] = {}  # the supervisors that have connected, by the launcher's number
        self.hostnames: dict[int, str] = {}  # of the ranks whose supervisors a launcher has started
        self.readings: list[tuple[int, Reading]] = []  # of the hosts' GPUs, each with the rank that sent it
        self.launched = size  # the number of supervisors that a launcher is asked for
        self.launcher = Launcher([], {}, remote=False)
        self._arrived: dict[int, Wire] = {}  # by the launcher's number
        self._command = command
        self._to_collect = to_collect  # each rank's first message
        self._echo = echo
        self._selector = Selector()
        self._supervisors: dict[int, Wire] = {}
        self._open: set[Wire] = set()
        self._incoming: deque[tuple[int, Topic, Any]] = deque()
        self._messages: deque[tuple[int, Any]] = deque()
        self._partial: dict[int, bytearray] = defaultdict(bytearray)
        self._output: dict[tuple[int, Topic], HeadAndTail] = {}
        self._lines: dict[tuple[int, Topic], Lines] = {}
        self._dying: dict[Wire, list[str]] = {}
        self._killed = 0.0
        self._process: subprocess.Popen[bytes] | None = None
        self._acceptor: Acceptor | None = None
        self._path: Path | None = None

    def start(self, launcher: Launcher | None, folder: Path) -> None:
        """Start the first supervisor, and through it the ranks or the launcher. `folder` must be private."""
        self._process, ours = start_supervisor(_SUPERVISOR, inheritable(os.environ), self._command.cwd)
        wire = self._watch(Wire(ours))
        if launcher:
            self._supervisors[LAUNCHER] = wire
            self._tell("start", {LAUNCHER: self._listen(launcher, folder)})
        else:
            for rank in range(self.size):
                self._start_rank(rank, wire)

    def send(self, messages: Mapping[int, object]) -> None:
        """Send each rank its own message."""
        self._tell("control", {rank: pack(message) for rank, message in messages.items()})

    def broadcast(self, message: object) -> None:
        self._tell("control", dict.fromkeys(range(self.size), pack(message)))

    def receive(self, deadline: float) -> tuple[int, Any] | None:
        """Return the next message and its rank, or None at the deadline.

        Everything that the rank printed before the message is then available from `take_output`.
        """
        while not self._messages:
            if self._incoming:
                self._dispatch(*self._incoming.popleft())
            elif not self._wait(deadline):
                return None
        return self._messages.popleft()

    def catch_up(self) -> None:
        """Read the pending output and exit notices of idle ranks, without blocking."""
        for key, events in self._selector.select(0):
            key.data(events)
        while self.receive(0):
            pass

    def take_output(self, rank: int) -> dict[str, str]:
        taken: dict[str, str] = {}
        for topic in STREAMS:
            if clip := self._output.pop((rank, topic), None):
                taken[topic] = str(clip)
                if lines := self._lines.get((rank, topic)):
                    lines.flush()
        return taken

    def fetch_stacks(self, ranks: list[int]) -> None:
        for rank in ranks:
            self.stacks.pop(rank, None)
        self._tell("stack", dict.fromkeys(ranks))
        deadline = time.monotonic() + _STACK_TIMEOUT + 0.01 * len(ranks)
        while (now := time.monotonic()) < deadline:
            before = dict(self.stacks)
            while self.receive(min(deadline, now + _STACK_PAUSE)) and time.monotonic() < deadline:
                pass
            if before == self.stacks and before.keys() >= set(ranks):
                return

    def stop_accepting(self) -> None:
        if self._acceptor:
            self._acceptor.close()
        if self._path:
            self._path.unlink(missing_ok=True)

    def disconnect(self) -> None:
        """Make the supervisors kill everything, without waiting for it."""
        self.stop_accepting()
        for wire in self._open:
            wire.unsent.clear()
            with suppress(OSError):
                wire.socket.shutdown(socket.SHUT_WR)

    def kill(self) -> bool:
        """Kill all processes of the pool, and return whether they have already exited. Call `await_death` next."""
        self.disconnect()
        self._killed = time.monotonic()
        deadline = self._killed + _KILL_TIMEOUT + 0.01 * self.size
        while self._open - self._dying.keys() and self._wait(deadline):
            self._incoming.clear()
        return not self._open

    def await_death(self, *, wait: bool = True) -> list[str]:
        """Wait for the killed processes, and return the names of those that are still there."""
        deadline = max(self._killed + _DYING_TIMEOUT, time.monotonic() + _KILL_TIMEOUT)
        while wait and self._open and self._wait(deadline):
            self._incoming.clear()
        left = [name for wire in self._open for name in self._dying.get(wire, [])]
        timeout = 0 if self._open else _KILL_TIMEOUT
        for wire in list(self._open):
            self._forget(wire)
        self._selector.close()
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(timeout)
        return left

    def _listen(self, launcher: Launcher, folder: Path) -> Command:
        self.launcher = launcher
        self.launched = launcher.distribution.processes if launcher.distribution else self.size
        allow_open_files(2 * self.launched + 256)
        key = os.urandom(32)
        self._acceptor = Acceptor(self._selector, key, self.launched, self._admit)
        self._path = folder / f"socket-{os.urandom(4).hex()}"
        self._acceptor.listen(unix_socket(str(self._path), listen=True))
        addresses = [str(self._path)]
        if launcher.remote:
            listener = socket.create_server(("", 0), backlog=socket.SOMAXCONN)
            self._acceptor.listen(listener)
            addresses += [f"{host}:{listener.getsockname()[1]}" for host in [*network_addresses(), LOOPBACK]]
        argv = [word.replace("{n}", str(self.launched)) for word in launcher.argv]
        supervisor = [*_SUPERVISOR, host_identity(), *addresses]
        return Command([*argv, *supervisor], {**launcher.env, KEY: key.hex()}, self._command.cwd)

    def _admit(self, rank: int, wire: Wire) -> None:
        self._watch(wire)
        if rank < self.launched:
            self._arrived.setdefault(rank, wire)

    def _enrol(self, number: int, process: Process) -> None:
        """Note that a supervisor has connected, and start the ranks that this makes known.

        Raises:
            Unavailable: The launcher's processes cannot provide the ranks.
        """
        self.processes[number] = process._replace(hostname=self.launcher.names.get(process.identity, process.hostname))
        if not (distribution := self.launcher.distribution):
            self._start_launched(number, number)
        elif not self.hostnames and (chosen := distribution.choose(self.processes)):
            for rank, chosen_number in enumerate(chosen):
                self._start_launched(rank, chosen_number)
            surplus = self.processes.keys() - chosen if distribution.idle_command else ()
            for label, idle in enumerate(surplus, self.size):  # `_dispatch` ignores the messages with these labels.
                self._supervisors[label] = self._arrived[idle]
                self._tell("start", {label: self._command._replace(argv=list(distribution.idle_command))})

    def _start_launched(self, rank: int, number: int) -> None:
        if rank not in self._supervisors and (wire := self._arrived.get(number)):
            self.hostnames[rank] = self.processes[number].hostname
            self._start_rank(rank, wire)
            if wire.socket.family == socket.AF_INET:
                with suppress(OSError):
                    self.addresses[rank] = wire.socket.getpeername()[0], wire.socket.getsockname()[0]

    def _start_rank(self, rank: int, supervisor: Wire) -> None:
        self._supervisors[rank] = supervisor
        self._tell("start", {rank: self._command})
        self.send({rank: self._to_collect._replace(rank=rank)})

    def _watch(self, wire: Wire) -> Wire:
        wire.socket.setblocking(False)
        self._open.add(wire)
        self._selector.register(wire.socket, selectors.EVENT_READ, partial(self._serve, wire))
        return wire

    def _forget(self, wire: Wire) -> None:
        self._open.remove(wire)
        self._selector.unregister(wire.socket)
        wire.socket.close()
        self._incoming.extend(
            (rank, "ended", (None, None)) for rank, supervisor in self._supervisors.items() if supervisor is wire
        )

    def _tell(self, topic: Topic, values: Mapping[int, object]) -> None:
        for rank, value in values.items():
            if (wire := self._supervisors.get(rank)) and wire in self._open:
                with suppress(OSError):  # Reading from it will show that it has gone.
                    wire.send((rank, topic, value))
                    wire.flush_later(self._selector)

    def _wait(self, deadline: float) -> bool:
        """Serve the sockets once, and return whether there was time left."""
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            return False
        for key, events in self._selector.select(remaining):
            key.data(events)
        return True

    def _serve(self, wire: Wire, events: int) -> None:
        try:
            if events & selectors.EVENT_READ:
                wire.read()
                if wire.inbox and wire.inbox[-1][1] == "dying":  # After "dying", a supervisor sends no other topic.
                    self._dying[wire] = wire.inbox[-1][2]
                self._incoming.extend(wire.inbox)
                wire.inbox.clear()
            else:
                wire.flush()
                wire.flush_later(self._selector)
        except BlockingIOError:
            pass
        except OSError:
            self._forget(wire)

    def _dispatch(self, rank: int, topic: Topic, value: Any) -> None:
        if topic == "world":
            if (process := Process(*value)).job_size == self.launched:
                self._enrol(rank, process)
            else:
                self._messages.append((LAUNCHER, Miscounted(process.job_size)))
        elif rank >= self.size:
            return
        elif topic == "control":
            self._partial[rank] += value
            for message in unpack(self._partial[rank]):
                (self.readings if isinstance(message, Reading) else self._messages).append((rank, message))
        elif topic in STREAMS:
            self._output.setdefault((rank, topic), HeadAndTail()).add(value)
            if self._echo and rank != LAUNCHER:
                self._lines.setdefault((rank, topic), Lines(partial(self._echo, rank, topic == "stderr"))).add(value)
        elif topic == "stack":
            self.stacks[rank] = (self.stacks[rank] + value)[-8 * KEPT :]
        elif topic == "ended" and rank not in self.ended:
            self.ended[rank] = Ended(*value)
            self._messages.append((rank, self.ended[rank]))
