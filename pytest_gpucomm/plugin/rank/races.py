"""A rank's part in the search for races: it traces and delays the reruns that pytest asks for."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.races.children import tracer_with_children
from pytest_gpucomm.races.messages import Rerun, RerunTrace
from pytest_gpucomm.races.tracer import RaceBackend, Tracer


class SearchedRank:
    """Traces the tests of one rank. Create this object before the process's first CUDA call."""

    def __init__(self, *, simulated: bool) -> None:
        self._simulated = simulated
        self._backend: RaceBackend | None = None
        self._problem = ""
        self._is_searching = False
        try:
            self._backend = _new_backend(simulated=simulated)
        except (Unavailable, ImportError, OSError) as error:
            self._problem = str(error)

    @contextmanager
    def following(self, rerun: Rerun | None, rank: int, test_file: str) -> Iterator[RerunTrace | None]:
        """Wrap one run of a test. For a rerun, the trace is complete when the block has ended."""
        if not self._backend:
            yield RerunTrace(problem=self._problem) if rerun else None
        elif not rerun:
            self._end_search(self._backend)
            yield None
        else:
            self._free_garbage()
            with self._tracer(rerun, rank, test_file) as tracer, ExitStack() as stack:
                stack.callback(self._backend.end)
                try:
                    self._backend.overwrite_free_memory()
                    self._backend.begin(tracer)
                except (Unavailable, RuntimeError) as reason:
                    tracer.note_problem(str(reason))
                tracer.start_lines()
                stack.callback(tracer.stop_lines)
                yield tracer.trace
                tracer.trace.ended = time.time()

    @contextmanager
    def _tracer(self, rerun: Rerun, rank: int, test_file: str) -> Iterator[Tracer]:
        if self._simulated:  # The simulator exists only in the rank, so child processes are not traced.
            yield Tracer(rerun, rank, test_file)
        else:
            with tracer_with_children(rerun, rank, test_file) as tracer:
                yield tracer

    def _free_garbage(self) -> None:
        """Free the previous run's arrays before the rerun starts.

        If they were freed during the rerun, a new allocation could get their memory with the old data still in it.
        """
        for name in "last_exc", "last_type", "last_value", "last_traceback":  # pytest keeps the last exception here.
            vars(sys).pop(name, None)
        gc.collect()
        if not self._is_searching:
            self._is_searching = True
            gc.freeze()  # With PyTorch loaded, each full collection would take longer than a rerun.

    def _end_search(self, backend: RaceBackend) -> None:
        if self._is_searching:
            self._is_searching = False
            gc.unfreeze()
            backend.end_search()


def _new_backend(*, simulated: bool) -> RaceBackend:
    if simulated:
        from pytest_gpucomm.races.simulated import SimulatedBackend

        return SimulatedBackend()
    from pytest_gpucomm.races.cuda.backend import CudaBackend

    return CudaBackend()
