"""Reading many reports in several processes."""

import gc
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import TypeVar

from pytest_gpucomm.errors import BadInput

REPORTS_PER_WORKER = 100  # Starting a process is not worth it for fewer reports.
CHUNKS_PER_WORKER = 25
MAX_WORKERS = 8
# Reports have many objects and no reference cycles. By default, the garbage collector takes a third of the time.
GC_THRESHOLD = 1_000_000

_Read = TypeVar("_Read")


def read_all(read: Callable[[str], _Read], paths: Sequence[str]) -> tuple[dict[str, _Read], dict[str, str]]:
    """Call `read` on each path. Return two dicts by path: the results, and the messages of any `BadInput` errors."""
    attempt = partial(_attempt, read)
    workers = min(os.cpu_count() or 1, MAX_WORKERS, len(paths) // REPORTS_PER_WORKER)
    if workers < 2:
        outcomes = list(map(attempt, paths))
    else:
        with ProcessPoolExecutor(workers, get_context("spawn"), gc.set_threshold, (GC_THRESHOLD,)) as pool:
            outcomes = list(pool.map(attempt, paths, chunksize=1 + len(paths) // (workers * CHUNKS_PER_WORKER)))
    by_path = dict(zip(paths, outcomes, strict=True))
    refusals = {path: str(outcome) for path, outcome in by_path.items() if isinstance(outcome, BadInput)}
    return {path: outcome for path, outcome in by_path.items() if not isinstance(outcome, BadInput)}, refusals


def _attempt(read: Callable[[str], _Read], path: str) -> _Read | BadInput:
    try:
        return read(path)
    except BadInput as error:
        return BadInput(str(error))  # The original's traceback would keep the whole file in memory.
