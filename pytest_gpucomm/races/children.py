"""Traces the Python processes that a test starts itself, for example with `mp.spawn` or `torchrun`.

The rank saves the `Rerun` in a temporary folder, and an environment variable gives that folder to the children. Each
child appends every step to its own file immediately, because the child may be killed. The survey of a child's
kernels is written when the child exits. Children are numbered in the order of their process ids, which is the order in
which they were started.
"""

import atexit
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from pytest_gpucomm.races.messages import Rerun, RerunTrace
from pytest_gpucomm.races.tracer import Tracer
from pytest_gpucomm.races.untraced_children import FOLDER_VARIABLE, STARTUP_FOLDER, why_untraced
from pytest_gpucomm.system import call_in_forked_children

_NO_SURVEY = "The kernels of a child process were not searched, because it was killed or called os._exit."


class ChildTracer(Tracer):
    """The tracer of a rank and of its children. In a child, the trace is also written to a file."""

    def __init__(self, rerun: Rerun, rank: int, test_file: str, folder: Path, rank_pid: int) -> None:
        super().__init__(rerun, rank, test_file)
        self._folder, self._rank_pid = folder, rank_pid
        self._names = {rank_pid: ""}
        self._files: dict[int, BinaryIO] = {}

    @property
    def process(self) -> str:
        if (pid := os.getpid()) not in self._names:
            self._names[pid] = f"child {1 + sum(int(file.stem) < pid for file in self._folder.glob('*.steps'))}"
        return self._names[pid]

    def enrol(self) -> None:
        """Prepare a new child, before its first CUDA call."""
        # Create this child's file now. Each child finds its number by counting the files of earlier children.
        self._write(RerunTrace())
        # By default, CUDA loads a kernel at its first launch, and waits for the whole GPU when it does. That wait would
        # hide races between streams. An existing value is overridden, since a container or PyTorch may have set LAZY.
        # Eager loading takes seconds, so reruns that instrument kernels skip it.
        if not self.rerun.patched:
            os.environ["CUDA_MODULE_LOADING"] = "EAGER"

    def _record(self, part: RerunTrace) -> None:
        super()._record(part)
        if os.getpid() != self._rank_pid:
            self._write(part)

    def _write(self, part: RerunTrace) -> None:
        with suppress(OSError):  # A child may outlive the rerun and its folder.
            if (pid := os.getpid()) not in self._files:
                self._files[pid] = open(self._folder / f"{pid}.steps", "ab", buffering=0)  # noqa: SIM115
            self._files[pid].write(pickle.dumps(part))


_running: list[ChildTracer] = []  # the tracer that a forked child inherits


@contextmanager
def tracer_with_children(rerun: Rerun, rank: int, test_file: str) -> Iterator[Tracer]:
    """Give a rank its tracer for one rerun. Afterwards, the trace includes the steps of the rank's children."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpucomm-", ignore_cleanup_errors=True)))
        arguments = rerun, rank, test_file, folder, os.getpid()
        (folder / "rerun").write_bytes(pickle.dumps(arguments))
        path = os.pathsep.join(filter(None, [STARTUP_FOLDER, os.environ.get("PYTHONPATH")]))
        stack.enter_context(_variable(FOLDER_VARIABLE, str(folder)))
        stack.enter_context(_variable("PYTHONPATH", path))
        _running.append(tracer := ChildTracer(*arguments))
        stack.callback(_running.clear)
        yield tracer
        if (folder / "foreign").exists():  # from `startup/sitecustomize.py`
            tracer.note_gap("A child process was not searched, because its Python cannot import pytest_gpucomm.")
        for file in sorted(folder.glob("*.steps"), key=lambda file: int(file.stem)):
            child = _read_trace(file)
            tracer.trace.add(replace(child, problem=""))  # A problem in a child does not end the search of the rank.
            if child.problem:
                tracer.note_gap(f"A child process was not searched: {child.problem}")
            if not child.has_survey and any(step.site in rerun.surveyed for step in child.steps):
                tracer.note_gap(_NO_SURVEY)


def _read_trace(file: Path) -> RerunTrace:
    trace = RerunTrace()
    with file.open("rb") as parts, suppress(EOFError, pickle.UnpicklingError):
        while True:
            trace.add(pickle.load(parts))
    return trace


def follow_this_child() -> None:
    """Start to trace a new Python process, for the rest of its life."""
    try:
        tracer = ChildTracer(*pickle.loads(Path(os.environ[FOLDER_VARIABLE], "rerun").read_bytes()))
    except (KeyError, OSError):  # The rerun is over.
        return
    _running.append(tracer)
    tracer.enrol()
    try:
        from pytest_gpucomm.races.cuda.backend import CudaBackend

        backend = CudaBackend()
        backend.begin(tracer)
        atexit.register(backend.end)
    except Exception as error:
        tracer.note_problem(str(error))
    tracer.start_lines()


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    earlier, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if earlier is not None:
            os.environ[name] = earlier


def _enrol_forked_child() -> None:
    for tracer in _running:
        tracer.enrol()


def _note_untraced_child(event: str, arguments: tuple[Any, ...]) -> None:
    if _running:
        with suppress(Exception):  # An exception would reach the test, which may have mocked what this code calls.
            if reason := why_untraced(event, arguments):
                _running[0].note_gap(f"A child process was not searched, because {reason}.")


sys.addaudithook(_note_untraced_child)
call_in_forked_children(_enrol_forked_child)
