"""Every call that only POSIX systems, or only Linux, have."""

import array
import ctypes
import errno
import faulthandler
import fcntl
import mmap
import os
import resource
import select
import signal
import socket
import struct
import sys
import termios
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

SHARED_MEMORY = "/dev/shm"

_INHERITED_STATUS = (b"Umask", b"Uid", b"Gid", b"Groups", b"Cap", b"Seccomp", b"Cpus_allowed", b"Mems_allowed")
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SIOCGIFADDR = 0x8915
_STACK_SIGNAL = signal.SIGURG  # ignored by default, so it is harmless before and after a rank listens for it
_libc = ctypes.CDLL(None, use_errno=True)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def leave_a_stand_in() -> None:
    """Goes on in a child with its own session, which gets SIGTERM when this process, or its group, is killed."""
    if child := os.fork():
        os._exit(min(abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])), 255))
    os.setsid()
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


def adopt_orphans() -> None:
    """Descendants that lose their parent become our children, even those in a session of their own."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def child_exit_alarm() -> int:
    """A descriptor that becomes readable when a child ends."""
    alarm, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
    return alarm


def reap() -> dict[int, int]:
    """The exit code of each child that has ended, negative for a signal."""
    codes = {}
    with suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def kill_descendants(patience: float) -> list[int]:
    """Returns the children that are still there after `patience` seconds. Needs `adopt_orphans`."""
    deadline = time.monotonic() + patience
    while True:
        reap()
        children = _children_by_parent()
        doomed = list(children[os.getpid()])
        for pid in doomed:  # a process that is slow to die keeps its own children until then
            doomed += children.pop(pid, [])
            with suppress(PermissionError, ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if not doomed or time.monotonic() >= deadline:
            return children[os.getpid()]
        time.sleep(0.005)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def _children_by_parent() -> dict[int, list[int]]:
    children = defaultdict(list)
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as stat:
            children[int(stat.read().rpartition(b")")[2].split()[1])].append(int(pid))
    return children


def mapped_shared_memory(pid: int) -> set[str]:
    """The names of the files in `SHARED_MEMORY` that a process maps."""
    with suppress(OSError), open(f"/proc/{pid}/maps", errors="replace") as maps:
        return {name for line in maps if (name := line.rstrip().partition(f" {SHARED_MEMORY}/")[2])}
    return set()


def write_stacks_to(fd: int) -> None:
    """On request, on a fatal signal and when C code calls `exit`. None of these needs the GIL."""
    faulthandler.register(_STACK_SIGNAL, fd)
    faulthandler.register(signal.SIGTERM, fd, chain=True)
    faulthandler.enable(fd)
    _libc["__cxa_atexit"](_libc["raise"], ctypes.c_void_p(_STACK_SIGNAL), None)


def request_stack(pid: int) -> None:
    os.kill(pid, _STACK_SIGNAL)


def unread(pipe: int) -> int:
    """The bytes in a pipe, given either end."""
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def readable(fds: Iterable[int], timeout: float | None) -> list[int]:
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(None if timeout is None else timeout * 1000)]


def allow_open_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count, hard), hard))


def limits() -> dict[str, int | None]:
    """The soft limits that transports run into. `None` is unlimited."""
    kinds = {"memlock": resource.RLIMIT_MEMLOCK, "nofile": resource.RLIMIT_NOFILE}
    soft = {name: resource.getrlimit(kind)[0] for name, kind in kinds.items()}
    return {name: None if limit == resource.RLIM_INFINITY else limit for name, limit in soft.items()}


def inheritance() -> list[object]:
    """What a child gets from this process, apart from the environment."""
    with open("/proc/self/status", "rb") as status:
        lines = [line for line in status if line.startswith(_INHERITED_STATUS)]
    rlimits = [resource.getrlimit(value) for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
    namespaces = [os.readlink(link.path) for link in os.scandir("/proc/self/ns") if "_for_" not in link.name]
    return [lines, rlimits, namespaces, os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)]


def host_identity() -> str:
    """Equal for processes that share a kernel and a network namespace."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}-{os.stat('/proc/self/ns/net').st_ino}"


def network_addresses() -> list[str]:
    """The IPv4 address of each interface but loopback."""
    addresses = []
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                addresses.append(socket.inet_ntoa(answer[20:24]))
    return [address for address in addresses if not address.startswith("127.")]


def unix_socket(path: str, *, listen: bool) -> socket.socket:
    """Listens at, or connects to, `path`, which may be longer than a socket address."""
    folder = os.open(os.path.dirname(path), os.O_PATH)
    short = f"/proc/self/fd/{folder}/{os.path.basename(path)}"
    try:
        with socket.socket(socket.AF_UNIX) as new:
            if listen:
                new.bind(short)
                new.listen(socket.SOMAXCONN)
            else:
                new.connect(short)
            return new.dup()
    finally:
        os.close(folder)


@contextmanager
def host_lock(name: str) -> Iterator[None]:
    """Held by one process of the host at a time, whoever its user is. It leaves no file and dies with its holder."""
    with socket.socket(socket.AF_UNIX) as lock:
        while True:
            try:
                lock.bind(f"\0gpucomm-lock-{name}")
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                time.sleep(0.02)
        yield


def lock_file(fd: int, *, shared: bool = False) -> None:
    """Waits for the lock, which lasts until `fd` is closed."""
    fcntl.flock(fd, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


@contextmanager
def locked(path: os.PathLike[str]) -> Iterator[None]:
    with open(path, "a") as file:
        lock_file(file.fileno())
        yield


def descriptor_mailbox() -> socket.socket:
    mailbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    mailbox.bind("")
    return mailbox


def send_descriptor(mailbox: socket.socket, fd: int, label: bytes, address: bytes) -> None:
    mailbox.sendmsg([label], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [fd]))], 0, address)


def receive_descriptor(mailbox: socket.socket, label: bytes) -> int:
    """The next descriptor that was sent with `label`."""
    while True:
        found, fds, _, _ = socket.recv_fds(mailbox, len(label), 1)
        if found == label:
            if not fds:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            os.set_inheritable(fds[0], False)
            return fds[0]
        for fd in fds:
            os.close(fd)


def yield_processor() -> None:
    os.sched_yield()


def give_way() -> bool:
    """From now on, waking up does not take a core from a running process. Whether that is a change."""
    with suppress(OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            return True
    return False


def stop_giving_way() -> None:
    os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def available_memory() -> int:
    """Bytes of host memory that can be taken without swapping."""
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("MemAvailable:"))


def shareable_memory(nbytes: int) -> int:
    """A descriptor of zeroed memory with no name, so that nothing is left behind."""
    # The Python of conda has no os.memfd_create.
    fd: int = _libc.memfd_create(b"gpucomm", _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(fd, nbytes)
    return fd


def mapped(fd: int, *, eagerly: bool) -> mmap.mmap:
    """All of a descriptor's memory. Taking its pages at once is several times faster than a fault for each."""
    return mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE * eagerly)


def open_descriptor_of(pid: int, fd: int) -> int:
    return os.open(f"/proc/{pid}/fd/{fd}", os.O_RDWR)
