"""Checks that run in the background, while the calling thread starts further calls.

A background check only counts the wrong bytes of a call's outputs. It does not diagnose them, and records nothing. On a
GPU, the check is a kernel on a stream of its own. On the host, the check is a comparison in a worker thread.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pytest_gpucomm.calls.model import Part
from pytest_gpucomm.device import Event, Gpu
from pytest_gpucomm.device.kernel import host_bytes
from pytest_gpucomm.device.place import OUTPUT_WORDS
from pytest_gpucomm.payload import Payload, kernels
from pytest_gpucomm.payload.payload import payload_sequence
from pytest_gpucomm.payload.reduction import result_terms
from pytest_gpucomm.payload.scanner import Scanner, SequenceView, Tally
from pytest_gpucomm.payload.terms import INTEGER, check_result
from pytest_gpucomm.units import KiB

_BLOCK_SIZE = 256 * KiB  # Short blocks soon give way to the library's own kernels.
_workers = ThreadPoolExecutor(2, "gpucomm-check")  # One thread compares more slowly than a library copies.


class StartedCheck(NamedTuple):
    """A check that has been started. Once `handle` is done, `tallies` returns what it counted in each output."""

    handle: Any
    tallies: Callable[[], list[Tally]]


def polled(event: Event) -> SimpleNamespace:
    """Return a handle that is done once the event has completed."""
    return SimpleNamespace(done=partial(event.gpu.driver.event_is_done, event.gpu.index, event.native))


class GpuChecks:
    """Checks outputs of these `sizes` in GPU memory. Each of the `slots` can have one check under way."""

    def __init__(self, gpu: Gpu, slots: int, sizes: Sequence[int]) -> None:
        self._stream, self._events = gpu.stream(), [gpu.event() for _ in range(slots)]
        self._blocks = [size // _BLOCK_SIZE + 1 for size in sizes]
        shape = slots, len(sizes), max(self._blocks), OUTPUT_WORDS
        self._counts = gpu.alloc_pinned(8 * math.prod(shape)).array.view(np.uint64).reshape(shape)
        gpu.load(kernels.check, check_result)  # Loading a kernel would later wait for the library's kernels.

    def start(self, slot: int, outputs: Sequence[Part]) -> StartedCheck:
        scanners = [Scanner(part.buffer, self._stream.native) for part in outputs]
        rows = [counts[:blocks] for counts, blocks in zip(self._counts[slot], self._blocks, strict=True)]
        for scanner, (_, data, offset, _), counts in zip(scanners, outputs, rows, strict=True):
            if isinstance(data, Payload):
                scanner.queue_check(SequenceView(payload_sequence(data), offset), counts)
            else:
                scanner.queue_result_check(result_terms(data), offset, counts)
        return StartedCheck(
            polled(self._events[slot].record(self._stream)),
            lambda: [each.tally(counts, 0, each.buffer.nbytes) for each, counts in zip(scanners, rows, strict=True)],
        )


class HostChecks:
    """Checks outputs in host memory.

    NumPy generates data ten times more slowly than it compares data. So the expected bytes of all `outputs` are
    generated once, and kept.
    """

    def __init__(self, outputs: Sequence[Part]) -> None:
        self._expected = {_key(part): _generate(part) for part in outputs}

    def start(self, slot: int, outputs: Sequence[Part]) -> StartedCheck:
        future = _workers.submit(lambda: [_compare(part, self._expected[_key(part)]) for part in outputs])
        return StartedCheck(future, future.result)


def _key(part: Part) -> tuple[int, int | None]:
    return part.data.round, part.sender


def _generate(part: Part) -> Any:
    """Return the expected contents of an output, as an array of the elements that are to be compared."""
    size = part.buffer.nbytes
    if isinstance(part.data, Payload):
        return payload_sequence(part.data).bytes(part.offset, size).view(f"u{math.gcd(size, 8)}")
    terms = result_terms(part.data)
    bits = terms.encode(terms.result(part.offset // terms.itemsize, size // terms.itemsize))
    # Compared as floats, 0.0 equals -0.0. The bits of a bfloat16 are compared as a float16, which has the same zeros.
    return bits if terms.encoding == INTEGER else bits.view(f"f{terms.itemsize}")


def _compare(part: Part, expected: Any) -> Tally:
    found = host_bytes(part.buffer.ptr, expected.nbytes).view(expected.dtype)
    if not (differs := found != expected).any():
        return Tally(0, 0, 0, 0)
    positions, itemsize = np.flatnonzero(differs), expected.itemsize
    wrong = np.count_nonzero(found[positions].view(np.uint8) != expected[positions].view(np.uint8))
    # Late data may have corrected some elements since the first comparison. Each still counts as at least one byte.
    return Tally(max(int(wrong), positions.size), int(positions[0]) * itemsize, int(positions[-1] + 1) * itemsize, 0)
