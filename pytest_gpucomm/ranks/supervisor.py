"""The supervisor, which is the parent process of ranks.

The supervisor relays the ranks' messages and output to pytest, reports how each rank ends, and kills the ranks when
pytest disconnects. It runs no test and loads no GPU library, so it still answers when a rank is stuck.

Without a launcher, one supervisor is the parent of all the ranks of a pool. With a launcher, one supervisor starts the
launcher, and the launcher starts another supervisor for each rank.
"""

import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial

from pytest_gpucomm.channel.handshake import connect
from pytest_gpucomm.channel.wire import Wire
from pytest_gpucomm.ranks.carried import with_carried
from pytest_gpucomm.ranks.launchers import launched_as
from pytest_gpucomm.ranks.supervisor_protocol import KEY, LAUNCHER, SCRATCH, Command, Topic
from pytest_gpucomm.system import (
    Pipe,
    Segments,
    Selector,
    adopt_orphans,
    allow_open_files,
    child_exits,
    continue_in_child,
    host_identity,
    kill_descendants,
    parent_socket,
    reap,
    request_stack,
    start_child,
)

_PIPES: tuple[Topic, ...] = ("stdout", "stderr", "stack")
_PIPE_SIZE = 1 << 20  # no pipe holds more, so one read empties it
_KILL_TIMEOUT = 0.3
_LAUNCHER_TIMEOUT = 0.5
_STACK_TIMEOUT = 0.1
_CANNOT_EXECUTE = 127


class Supervisor:
    def __init__(self, wire: Wire) -> None:
        self._pytest = wire
        self._scratch = ""
        self._selector = Selector()
        self._children: dict[int, subprocess.Popen[bytes]] = {}
        self._controls: dict[int, Wire] = {}
        self._pipes: dict[int, dict[Topic, Pipe]] = {}
        self._buffer = memoryview(bytearray(_PIPE_SIZE))
        self._segments = Segments()
        self._told_to_end = False

    def serve(self) -> None:
        """Serve until a signal comes, or an `OSError` says that pytest has disconnected."""
        for ending in signal.SIGINT, signal.SIGTERM:
            signal.signal(ending, self._note_signal)
        adopt_orphans()
        exits = child_exits()
        self._selector.register(exits, selectors.EVENT_READ, partial(self._reap, exits))
        self._selector.register(self._pytest.socket, selectors.EVENT_READ, self._handle)
        while not self._told_to_end:
            for key, _ in self._selector.select():
                key.data()
        self._pass_final_output()

    def _note_signal(self, *_: object) -> None:
        self._told_to_end = True

    def _pass_final_output(self) -> None:
        """Pass on the ranks' stacks and output, since a launcher ends them all when one calls MPI_Abort."""
        for rank in self._children.keys() - {LAUNCHER}:
            request_stack(self._children[rank].pid)
        time.sleep(_STACK_TIMEOUT)
        for rank in self._children:
            self._pass_control(rank)
            self._pass_output(rank, *_PIPES)

    def end_all(self) -> None:
        if launcher := self._children.get(LAUNCHER):
            # The launcher's ranks are exiting too. Give the launcher time to notice that, and to remove its own files.
            for prompt in (launcher.poll, launcher.terminate):
                prompt()
                deadline = time.monotonic() + _LAUNCHER_TIMEOUT
                while launcher.poll() is None and time.monotonic() < deadline:
                    time.sleep(0.001)
        ranks = {child.pid: rank for rank, child in self._children.items()}
        self._segments.watch(ranks, last=True)
        dying = kill_descendants(_KILL_TIMEOUT)
        self._segments.remove()
        shutil.rmtree(self._scratch, ignore_errors=True)
        with suppress(OSError):  # pytest has stopped listening
            while dying:
                self._pytest.send((LAUNCHER, "dying", [_name(pid, ranks.get(pid, LAUNCHER)) for pid in dying]))
                time.sleep(_KILL_TIMEOUT)
                dying = kill_descendants(0)

    def _handle(self) -> None:
        self._pytest.read()
        while self._pytest.inbox:
            rank, topic, value = self._pytest.inbox.popleft()
            if topic == "start":
                self._start(rank, value)
            elif topic == "stack" and rank in self._children:
                request_stack(self._children[rank].pid)
            elif topic == "control" and rank in self._controls:
                with suppress(OSError):  # the rank has died, which `_reap` reports
                    self._controls[rank].send_packed(value)
                    self._controls[rank].flush_later(self._selector)

    def _start(self, rank: int, command: Command) -> None:
        allow_open_files(64 + 4 * len(self._children))
        try:
            self._spawn(rank, command)
        except OSError as error:
            self._pytest.send((rank, "stderr", f"{error}\n".encode()))
            self._pytest.send((rank, "ended", (_CANNOT_EXECUTE, None)))

    def _spawn(self, rank: int, command: Command) -> None:
        self._scratch = self._scratch or tempfile.mkdtemp(prefix="gpucomm-ranks-")
        env = with_carried(os.environ, command.carried) | command.env | {SCRATCH: self._scratch}
        self._children[rank], ours, pipes = start_child(command.argv, env, command.cwd, is_rank=rank != LAUNCHER)
        ours.setblocking(False)
        self._controls[rank] = Wire(ours)
        self._selector.register(ours, selectors.EVENT_READ, partial(self._pass_control, rank))
        self._pipes[rank] = dict(zip(_PIPES, pipes, strict=True))
        for topic, pipe in self._pipes[rank].items():
            self._selector.register(pipe, selectors.EVENT_READ, partial(self._pass_in_order, rank, topic))

    def _pass_in_order(self, rank: int, topic: Topic) -> None:
        """Relay any pending message before the output.

        A rank sends a report only while its pipes are empty, so any output in the pipes is newer than the report.
        """
        self._pass_control(rank)
        self._pass_output(rank, topic)

    def _pass_output(self, rank: int, *topics: Topic) -> None:
        pipes = self._pipes[rank]
        for topic in pipes.keys() & topics:
            if count := pipes[topic].readinto(self._buffer):
                self._pytest.send((rank, topic, bytes(self._buffer[:count])))
            elif count == 0:
                self._selector.unregister(pipes[topic])
                pipes.pop(topic).close()

    def _pass_control(self, rank: int) -> None:
        if not (control := self._controls.get(rank)):
            return
        try:
            if control.unsent:
                with suppress(OSError):  # a rank that has died may still have left something to read
                    control.flush()
                control.flush_later(self._selector)
            count = control.socket.recv_into(self._buffer)
        except BlockingIOError:
            return
        except ConnectionError:
            count = 0
        if count:
            self._segments.watch(child.pid for child in self._children.values())
            self._pytest.send((rank, "control", bytes(self._buffer[:count])))
        else:
            self._selector.unregister(self._controls.pop(rank).socket)
            control.socket.close()

    def _reap(self, exits: Pipe) -> None:
        exits.readinto(self._buffer)
        codes = reap()
        for rank in [rank for rank, child in self._children.items() if child.pid in codes]:
            child = self._children.pop(rank)
            child.returncode = codes[child.pid]
            self._pass_control(rank)
            self._pass_output(rank, *_PIPES)
            self._pytest.send((rank, "ended", (child.returncode, self._segments.note_exit(child.returncode))))


def _name(pid: int, rank: int) -> str:
    process = f"process {pid} on {socket.gethostname()}"
    return process if rank == LAUNCHER else f"rank {rank} ({process})"


def _connect_to_pytest(host: str, path: str, *addresses: str) -> Wire:
    if KEY not in os.environ:
        sys.exit(f"The launcher did not pass on the variable {KEY}: let it export the environment.")
    continue_in_child()  # launchers end a job with SIGKILL, which would leave no time to report and clean up
    key = bytes.fromhex(os.environ.pop(KEY))
    rank, size = launched_as()
    refusals = []
    for address in [path] if host == host_identity() and os.path.exists(path) else addresses:
        try:
            wire = connect(address, key, rank)
        except OSError as error:
            refusals.append(f"{address}: {error}")
        else:
            wire.send((rank, "world", (size, socket.gethostname(), host_identity())))
            return wire
    sys.exit(f"{socket.gethostname()} cannot reach pytest ({'; '.join(refusals) or 'its host has no IPv4 address'}).")


def main(arguments: list[str]) -> None:
    """Run a supervisor. Under a launcher, `arguments` are the identity of pytest's host and pytest's addresses."""
    wire = _connect_to_pytest(*arguments) if arguments else Wire(parent_socket())
    supervisor = Supervisor(wire)
    try:
        with suppress(ConnectionError, TimeoutError):
            supervisor.serve()
    finally:
        supervisor.end_all()


if __name__ == "__main__":
    main(sys.argv[1:])
