"""What the search asks of the ranks for one rerun, and what the ranks answer."""

from typing import Literal, NamedTuple

from msgspec import Struct

from pytest_gpucomm.race_record import AccessKind

# work: a kernel, copy, memset or graph launch. order: a stream records or waits for an event.
# wait: the host waits for the GPU. line: the host starts a line of the user's Python.
# nodes: the host reads or changes the nodes of a graph.
StepRole = Literal["work", "order", "wait", "line", "nodes"]

MAX_STRETCH = 3  # On a GPU that is shared with other processes, a hold may last up to this many times its delay.


class StepSite(NamedTuple):
    """Identifies a step in a way that is stable between runs of the test.

    It does not include the stream, because stream handles differ from run to run.
    """

    rank: int
    process: str  # which child process of the rank; empty for the rank itself
    name: str  # such as "memset", or the symbol of a kernel; empty for a line of Python
    line: str  # the line of the user's Python, if the calling thread is in one
    occurrence: int  # how many earlier steps of the process had the same name and line

    @property
    def issuer(self) -> tuple[int, str]:
        """The process that takes the step."""
        return self.rank, self.process

    @property
    def code(self) -> tuple[str, str]:
        """The operation's name and its line of Python. Both are the same in each loop iteration and on each rank."""
        return self.name, self.line


class TracedStep(NamedTuple):
    site: StepSite
    role: StepRole
    stream: str
    time: float  # by the wall clock, so that the steps of different processes can be compared
    # The same as `site.line`. For a step on a library's own thread, the line that the test's thread was running.
    line: str
    is_kernel: bool = False
    opaque: bool = False  # The kernel does not communicate, so its loads and stores are not searched.
    captured: bool = False  # The operation was captured into a CUDA graph.
    called_from: str = ""  # the line of the test that led to `line`, if `line` is in a helper
    library_line: str = ""  # the line of an installed library's Python that took the step, if any

    @property
    def place(self) -> tuple[str, str, str]:
        """Like `site.code`, but also tells apart the lines of the test that call the same helper."""
        return *self.site.code, self.called_from


class SeenAccess(NamedTuple):
    """A load or store instruction that one launch of a kernel executed."""

    launch: StepSite
    offset: int  # in bytes from the start of the kernel
    kind: AccessKind
    warps: int  # the classes of warps that executed it, as a mask of the bits in `warps.py`
    # The line in the kernel's source. It is empty if the binary has no line information, and None if the binary was
    # loaded before the search began.
    line: str | None
    executions: int = 0  # how often the first block executed it, summed over its threads
    delay: float = 0.0  # In a rerun that holds this access, the hold lasts this many seconds.


class Rerun(Struct, frozen=True, kw_only=True):
    """How to run the test again. With the defaults, the run is traced and nothing is delayed."""

    delay: float = 0.0  # the seconds that each hold on a stream lasts, or the longest hold inside a kernel
    held: frozenset[StepSite] = frozenset()  # the stream operations to delay
    held_warps: tuple[SeenAccess, ...] = ()  # the accesses to delay, each for the classes in its `warps`
    patched: frozenset[str] = frozenset()  # the kernels to instrument
    surveyed: frozenset[StepSite] = frozenset()  # the launches whose accesses to list
    traces_lines: bool = False  # whether each line of the user's Python is a step too
    paused: frozenset[StepSite] = frozenset()  # the steps before which the host sleeps until the hold is over

    @property
    def total_delay(self) -> float:
        return len(self.held) * self.delay + sum(access.delay for access in self.held_warps)


class RerunTrace(Struct, kw_only=True):
    """What the processes of a test did in one rerun."""

    steps: list[TracedStep] = []
    accesses: list[SeenAccess] = []
    has_survey: bool = False  # whether a process has reported its accesses, of which there may be none
    ended: float = 0.0  # when the rerun ended, by the wall clock
    gaps: list[str] = []  # what could not be followed, each as a sentence
    problem: str = ""  # why the backend does not work

    def add(self, other: "RerunTrace") -> None:
        """Merge another trace into this trace."""
        self.steps += other.steps
        self.accesses += other.accesses
        self.has_survey |= other.has_survey
        self.ended = max(self.ended, other.ended)
        self.gaps += [gap for gap in other.gaps if gap not in self.gaps]
        self.problem = self.problem or other.problem
