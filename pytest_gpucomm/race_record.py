"""What the search for races found in one test, and its wording. These types are part of the report format."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from pytest_gpucomm.units import counted

AccessKind = Literal["load", "store", "atomic"]

CANNOT_SEE = (
    "A delay cannot show a missing memory fence, a race in a block's shared memory, "
    "or a wrong result that the test does not check."
)


class GpuWork(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A piece of work in one process: an operation on a CUDA stream, or a line that the host ran."""

    rank: int
    process: str = ""  # which of the test's own child processes, such as "child 1"; empty for the rank itself
    stream: str = ""  # such as "stream 0x5a10" or "the default stream"; empty for the host's own work
    name: str = ""  # such as "copy to the host" or "kernel fill"; empty for the host's own work
    line: str = ""  # the line of the user's Python that issued it, such as "test_kv.py:41"
    called_from: str = ""  # the line of the test that led to `line`, if `line` is in a helper
    library_line: str = ""  # the line of an installed library's Python that issued it, if any


class KernelAccess(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A load or a store inside a kernel, and the warps that were held before it."""

    kind: AccessKind
    offset: int  # of the instruction, in bytes from the start of the kernel
    warps: str  # such as "all warps but the first of each block"
    line: str = ""  # of the kernel's source, if the binary has line information


class Race(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An operation whose delay makes the test fail."""

    delayed: GpuWork
    access: KernelAccess | None = None  # for a race inside the kernel that `delayed` launches
    overtaken_by: GpuWork | None = None  # the work that ran too early; None if the search could not identify it
    delay: float  # seconds
    failures: int  # how many of the `runs` with the delay failed
    runs: int
    clean_runs: int  # runs without the delay, all of which passed
    failure: str = ""  # the first line of the test's own failure under the delay


class RaceSearch(Struct, kw_only=True, omit_defaults=True):
    """The search of one test.

    `status` is "searched" if the search ran, whatever it found. It is "unavailable" if the search cannot run on this
    machine, which leaves the run unverified. It is "not_searched" if the test itself does not allow a search, for
    example because it is not repeatable, or if the run was interrupted. `reason` explains the last two.
    """

    status: Literal["searched", "not_searched", "unavailable"]
    reason: str = ""
    found: list[Race] = []
    streams: int = 0
    operations: int = 0  # the stream operations that the test issues, on all ranks
    # how many operations were delayed directly; later operations on the same stream wait behind them
    delay_points: int = 0
    kernels: int = 0  # the kernels that were searched for internal races
    accesses: int = 0  # the loads and stores of those kernels
    reruns: int = 0
    seconds: float = 0.0
    gaps: list[str] = []  # what a search that ran had to leave out, each as a sentence

    def end_early(self, reason: str) -> None:
        """Record that the search did not finish. If it has found no race yet, the test counts as not searched."""
        if self.found:
            self.gaps.append(f"The search ended early: {reason}")
        else:
            self.status, self.reason = "not_searched", reason


def describe_race(race: Race) -> str:
    """Return the message for a race, in several lines."""
    subject = "these warps are" if race.access else "this operation is"
    lines = [
        f"Race: the test fails {'whenever' if race.failures == race.runs else 'when'} {subject} delayed by "
        f"{race.delay * 1000:.0f} ms ({race.failures} of {race.runs} runs; 0 of {race.clean_runs} without the delay).",
        f"  delayed    {_describe_operation(race.delayed)}",
    ]
    if access := race.access:
        place = f"{access.line} (offset {access.offset:#x})" if access.line else f"offset {access.offset:#x}"
        lines.append(f"  held       {access.warps}, before the {access.kind} at {place}")
    if other := race.overtaken_by:
        lines.append(f"  overtaken  by {_describe_overtaker(other, race.delayed)}")
    if race.failure:
        lines.append(f"  failure    {race.failure}")
    lines.append(
        "The overtaking work does not wait for the delayed operation."
        if other
        else "Some later work does not wait for the delayed operation, unless the test asserts on elapsed time."
    )
    return "\n".join(lines)


def describe_search(search: RaceSearch) -> str:
    """Return one line that says how much a search covered, or why it did not run."""
    if search.status != "searched":
        return f"not searched: {search.reason}"
    if not search.operations:
        return "the test issued no GPU work"
    found = counted(len(search.found), "race") if search.found else "no race"
    return f"{found} in {describe_coverage([search])} ({counted(search.reruns, 'rerun')}, {search.seconds:.1f} s)"


def describe_coverage(searches: Sequence[RaceSearch]) -> str:
    """Return how much the searches covered together, as in "12 operations on 2 streams"."""
    operations, streams, points, kernels, accesses = (
        sum(getattr(search, name) for search in searches)
        for name in ("operations", "streams", "delay_points", "kernels", "accesses")
    )
    covered = f"{counted(operations, 'operation')} on {counted(streams, 'stream')}"
    if points < operations:
        covered += f", delayed at {counted(points, 'point')}"
    if kernels:
        instructions = "1 load or store" if accesses == 1 else f"{accesses:,} loads and stores"
        covered += f", and {instructions} in {counted(kernels, 'kernel')}"
    return covered


def _describe_process(operation: GpuWork) -> str:
    return ", ".join(filter(None, [f"rank {operation.rank}", operation.process]))


def _describe_operation(operation: GpuWork) -> str:
    place = ", ".join(filter(None, [_describe_process(operation), operation.stream, _describe_line(operation)]))
    return f"{place}: {operation.name}" + (f", issued by {operation.library_line}" if operation.library_line else "")


def _describe_line(work: GpuWork) -> str:
    return f"{work.line} (called from {work.called_from})" if work.called_from else work.line


def _describe_overtaker(other: GpuWork, delayed: GpuWork) -> str:
    if other.name:
        return _describe_operation(other)
    is_same_process = (other.rank, other.process) == (delayed.rank, delayed.process)
    return f"the host{'' if is_same_process else f' of {_describe_process(other)}'}, at {_describe_line(other)}"
