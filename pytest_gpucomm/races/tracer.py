"""Traces one rerun in one process.

A step is a CUDA call that the search follows or, in some reruns, a line of the user's Python. The tracer gives each
step a name that is stable between reruns, so that the backend can recognise the steps that it should delay.
"""

import os
import site
import sys
import sysconfig
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NamedTuple, Protocol

from pytest_gpucomm.races.messages import MAX_STRETCH, Rerun, RerunTrace, SeenAccess, StepRole, StepSite, TracedStep
from pytest_gpucomm.races.symbols import only_computes

_MAX_STEPS = 200_000
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OWN_TESTS = tuple(_PACKAGE + folder + os.sep for folder in ("suite", "calls"))
_OWN_CHECKS = (_PACKAGE + "payload" + os.sep, _PACKAGE + os.path.join("device", "buffer.py"))
_LIBRARIES = ("<", _PACKAGE, sysconfig.get_path("stdlib") + os.sep, site.getusersitepackages())


class RaceBackend(Protocol):
    """Observes and delays the GPU work of this process."""

    def overwrite_free_memory(self) -> None:
        """Overwrite the free blocks that allocators cache, which may still hold the previous run's results."""

    def begin(self, tracer: "Tracer") -> None:
        """Start to report each operation to `tracer`, and to delay the operations that `tracer.rerun` lists."""

    def end(self) -> None:
        """Stop reporting, and wait for the GPUs."""

    def end_search(self) -> None:
        """Undo what the reruns of a search have left behind, before another test runs."""


class _Caller(NamedTuple):
    """Where a thread is in Python. `TracedStep` describes `line`, `called_from` and `library_line`."""

    line: str
    called_from: str
    library_line: str
    is_own_check: bool  # whether the user's line called one of our own data checks


class Tracer:
    def __init__(self, rerun: Rerun, rank: int, test_file: str) -> None:
        self.rerun = rerun
        self.rank = rank
        self.test_file = test_file
        self.trace = RerunTrace()
        self._occurrences = Counter[tuple[str, str]]()
        self._lock = threading.Lock()
        self._thread = threading.get_ident()
        self._earlier_line_tracer: Any = None
        self._last_line = "", 0

    @property
    def process(self) -> str:
        """The name of this process among the rank's children. It is empty in the rank itself."""
        return ""

    def step(
        self, name: str, role: StepRole, stream: str = "", *, is_kernel: bool = False, captured: bool = False
    ) -> StepSite:
        """Record a step that this thread is about to take, and return its site. The rerun may pause the thread here."""
        caller = self._caller(sys._getframe(1))
        line = caller.line
        with self._lock:
            site = StepSite(self.rank, self.process, name, line, self._occurrences[name, line])
            self._occurrences[name, line] += 1
        if site in self.rerun.paused:
            time.sleep((MAX_STRETCH + 1) * self.rerun.delay)
        shown = line or self._caller(sys._current_frames().get(self._thread)).line
        opaque = is_kernel and (caller.is_own_check or _only_computes(name))
        lines = caller.called_from, caller.library_line
        step = TracedStep(site, role, stream, time.time(), shown, is_kernel, opaque, captured, *lines)
        if len(self.trace.steps) < _MAX_STEPS:
            self._record(RerunTrace(steps=[step]))
        else:
            self.note_gap(f"Only the first {_MAX_STEPS:,} CUDA calls of each process were searched.")
        return site

    def note_survey(self, accesses: list[SeenAccess]) -> None:
        self._record(RerunTrace(accesses=accesses, has_survey=True))

    def note_gap(self, sentence: str) -> None:
        if sentence not in self.trace.gaps:
            self._record(RerunTrace(gaps=[sentence]))

    def note_problem(self, reason: str) -> None:
        if not self.trace.problem:
            self._record(RerunTrace(problem=reason))

    def _record(self, part: RerunTrace) -> None:
        self.trace.add(part)

    def start_lines(self) -> None:
        """Make each line of the user's Python a step in this thread, if the rerun asks for that."""
        if self.rerun.traces_lines:
            self._earlier_line_tracer = sys.gettrace()
            sys.settrace(self._on_call)

    def stop_lines(self) -> None:
        if self.rerun.traces_lines:
            sys.settrace(self._earlier_line_tracer)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        return self._on_line if self._is_users(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any]:
        # A loop on one line, such as a comprehension, is one step. Recording each iteration would slow the host.
        if event == "line" and (line := (frame.f_code.co_filename, frame.f_lineno)) != self._last_line:
            self._last_line = line
            self.step("", "line")
        return self._on_line

    def _caller(self, frame: FrameType | None) -> _Caller:
        """Walk the stack outwards: through libraries to the user's Python, and from there to the test."""
        library_line, is_own_check = "", False
        while frame and not self._is_users(file := frame.f_code.co_filename):
            if not library_line and _is_installed(file) and not file.startswith(_PACKAGE):
                library_line = _line_of(frame)
            is_own_check = is_own_check or file.startswith(_OWN_CHECKS)
            frame = frame.f_back
        if not frame:
            return _Caller("", "", "", is_own_check)
        line, called_from = _line_of(frame), ""
        while frame := frame.f_back:
            if frame.f_code.co_filename == self.test_file:
                called_from = _line_of(frame)
        return _Caller(line, "" if called_from == line else called_from, library_line, is_own_check)

    def _is_users(self, file: str) -> bool:
        return file == self.test_file or not _is_library(file)


def _line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


@cache
def _is_installed(file: str) -> bool:
    return any(f"{os.sep}{folder}{os.sep}" in file for folder in ("site-packages", "dist-packages"))


@cache
def _is_library(file: str) -> bool:
    is_cython = file.endswith((".pyx", ".pxd"))
    return (_is_installed(file) or is_cython or file.startswith(_LIBRARIES)) and not file.startswith(_OWN_TESTS)


_only_computes = cache(only_computes)
