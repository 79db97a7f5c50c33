"""A record of what each range of memory last held, and of the transfer that has written to it since.

A passing check proves that a transfer worked only if the destination did not hold the same data before the transfer. So
every fill, poison, copy and check updates this record, and a check credits its bytes to a path only if they are new.
The record also tells a failed check which path to name.

Ranges are identified by their addresses, because CUDA gives the host and all GPUs one address space. Every view of the
same bytes therefore shares one record.
"""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, Protocol

from pytest_gpucomm.device.resource import Resource
from pytest_gpucomm.evidence import Arrival, Damage, ledger

MAX_SPANS = 100_000  # Past this many, the table is compacted.
MAX_SPANS_OF_ONE = 1000  # Compacting merges an allocation into one span if it has more spans than this.

ALREADY_HELD = "a destination may have held the data before its transfer, which then proves nothing: poison it first"

Owner = Callable[[], object]  # a weak reference to the object that keeps an allocation alive

# The content of a range that may hold any data. A check of such a range proves nothing until the range is poisoned.
_ANY_DATA = object()
_START, _STOP = itemgetter(0), itemgetter(1)


class Extent(Protocol):
    """A range of memory, such as a `Buffer`."""

    nbytes: int
    owner: object

    @property
    def ptr(self) -> int: ...

    @property
    def home(self) -> int | None: ...


class _Span(NamedTuple):
    start: int
    stop: int
    owner: Owner
    content: object = None  # A key for the data and its position, or None for poison and for unknown bytes.
    arrival: Arrival | None = None
    labelled: bool = False  # The test set `arrival` with `Buffer.label`, perhaps before the transfer.
    carried: object = None  # If one of this package's copies made the transfer, a key for the data that it copied.


class Provenance:
    """A sorted table of spans of memory that do not overlap.

    Each span has a content, which identifies the data that it is known to hold, and an arrival, which is the path of a
    transfer that has not yet been checked. An arrival is forgotten when its allocation is freed. The content is kept,
    because an allocator may hand out the freed bytes again without changing them.

    In the methods, `data` is any key that identifies a stream of bytes, and `offset` is the position in that stream at
    which the extent starts.
    """

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._limit = MAX_SPANS
        self._captures: dict[int | None, list[Callable[[], None]]] = {}
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._spans)

    def allocated(self, extent: Extent) -> None:
        """Record a new allocation. The memory may still hold the data of an allocation that was freed there."""
        self.delivered(extent, None)

    def cleared(self, extent: Extent, stream: int | None = None) -> None:
        """Record that the range holds no data: it is poisoned, zeroed or newly mapped."""
        self._apply(stream, self._set, extent, None)

    def filled(self, extent: Extent, data: Hashable, offset: int, stream: int | None = None) -> None:
        """Record that this process wrote the data itself."""
        self._apply(stream, self._set, extent, (data, offset - extent.ptr))

    def delivered(
        self, extent: Extent, arrival: Arrival | None, stream: int | None = None, *, labelled: bool = False
    ) -> None:
        """Record a transfer into the range. An `arrival` of None stands for a path that the report cannot name."""
        self._apply(stream, self._deliver, extent, arrival, labelled)

    def copied(self, dst: Extent, src: Extent, arrival: Arrival, stream: int | None = None) -> None:
        """Record a copy.

        If another path has delivered the same data since the last check, the check cannot tell which of the two copies
        worked. It then credits neither path.
        """
        self._apply(stream, self._copy, dst, src.ptr, arrival)

    def compare(self, dst: Extent, src: Extent, is_equal: Callable[[], bool]) -> None:
        """Correct the record of `dst` before a copy, in case the test has written to `dst` through an array.

        `is_equal` returns whether `dst` now holds the bytes of `src`. It reads both buffers, so it is called only if
        the record may be wrong.
        """
        start, stop = dst.ptr, dst.ptr + dst.nbytes
        with self._lock:
            content, spans = self._content_from(src.ptr, start, stop), self._within(start, stop, _reference(dst.owner))
        # If an unchecked copy has already brought the same data, `copied` decides what the second copy proves.
        if not content or len(spans) != 1 or (span := spans[0]).carried == content:
            return
        is_held = span.content == content
        in_doubt = is_held or not isinstance(dst.owner, Resource) or dst.owner.exposed
        if in_doubt and is_equal() != is_held:
            self._set(start, stop, span.owner, None if is_held else content)

    def written(self, extent: Extent, is_changed: Callable[[], bool]) -> None:
        """Record that the test wrote its own bytes. `is_changed` is called only if the range held known data."""
        start, stop = extent.ptr, extent.ptr + extent.nbytes
        with self._lock:
            spans = self._within(start, stop, _reference(extent.owner))
            changed = any(span.content for span in spans) and is_changed()
            spans = [span if span.labelled else _Span(*span[:4]) for span in spans]
            self._replace(start, stop, [span._replace(content=None) for span in spans] if changed else spans)

    def arrivals(self, extent: Extent, start: int = 0, stop: int | None = None) -> list[Arrival]:
        """Return the paths by which bytes `start` to `stop` came since their last check."""
        with self._lock:
            spans = self._within(extent.ptr + start, extent.ptr + (extent.nbytes if stop is None else stop), _gone)
        return list(dict.fromkeys(span.arrival for span in spans if span.arrival))

    def unchecked(self) -> list[Arrival]:
        """Return the paths of all transfers that no check has followed yet."""
        with self._lock:
            return list(dict.fromkeys(span.arrival for span in self._spans if span.arrival and _is_alive(span.owner)))

    def passed(self, extent: Extent, data: Hashable, offset: int) -> None:
        """Credit the running test with what a passing check proves. The range now holds the data."""
        start, stop, owner = extent.ptr, extent.ptr + extent.nbytes, _reference(extent.owner)
        content = data, offset - start
        proved: dict[Arrival | None, int] = {}
        with self._lock:
            for span in self._within(start, stop, owner):
                if span.content != content and span.content is not _ANY_DATA:
                    proved[span.arrival] = proved.get(span.arrival, 0) + span.stop - span.start
                    continue
                ledger.current.bytes_unproved += span.stop - span.start
                if span.arrival or span.content is _ANY_DATA:
                    ledger.current.note(ALREADY_HELD)
            self._set(start, stop, owner, content)
        for arrival, nbytes in proved.items():
            ledger.current.passed(nbytes, arrival)
        if proved and extent.home is not None:
            ledger.current.checked_on(extent.home)

    def failed(self, extent: Extent, damage: Damage, arrivals: list[Arrival]) -> None:
        """Record a failed check in the running test's evidence, and blame these paths for it."""
        ledger.current.failed(damage, *arrivals)
        self.delivered(extent, None)

    @contextmanager
    def unchanged(self, extent: Extent) -> Iterator[None]:
        """Restore the range's record after a `with` block."""
        start, stop = extent.ptr, extent.ptr + extent.nbytes
        with self._lock:
            spans = self._within(start, stop, _reference(extent.owner))
        try:
            yield
        finally:
            with self._lock:
                self._replace(start, stop, spans)

    @contextmanager
    def capture(self, stream: int) -> Iterator[list[Callable[[], None]]]:
        """Defer the updates for a stream that is being captured. Yield their list, which each graph launch runs."""
        try:
            yield self._captures.setdefault(stream, [])
        finally:
            self._captures.pop(stream, None)

    def _apply(self, stream: int | None, change: Callable[..., None], extent: Extent, *values: object) -> None:
        start, owner = extent.ptr, _reference(extent.owner)
        if stream in self._captures:
            self._captures[stream].append(partial(change, start, start + extent.nbytes, owner, *values))
        else:
            change(start, start + extent.nbytes, owner, *values)

    def _set(self, start: int, stop: int, owner: Owner, content: object) -> None:
        with self._lock:
            first = bisect_right(self._spans, start, key=_STOP)
            if first < len(self._spans) and (span := self._spans[first]).start <= start:
                owner = _lasting(span.owner, owner)
                if span.start == start and span.stop == stop:
                    self._spans[first] = _Span(start, stop, owner, content)
                    return
            self._replace(start, stop, [_Span(start, stop, owner, content)])

    def _deliver(self, start: int, stop: int, owner: Owner, arrival: Arrival | None, labelled: bool) -> None:
        with self._lock:
            spans = self._within(start, stop, owner)
            self._replace(start, stop, [_Span(*span[:4], arrival, labelled) for span in spans])

    def _copy(self, start: int, stop: int, owner: Owner, source: int, arrival: Arrival) -> None:
        with self._lock:
            carried = self._content_from(source, start, stop) or (_ANY_DATA, source - start)
            spans = []
            for span in self._within(start, stop, owner):
                is_second = span.carried == carried and span.arrival and span.arrival[:4] != arrival[:4]
                spans.append(_Span(*span[:3], _ANY_DATA if is_second else span.content, arrival, carried=carried))
            self._replace(start, stop, spans)

    def _content_from(self, source: int, start: int, stop: int) -> object:
        """Return the content that a copy from `source` would give the range, or None if that is mixed or unknown."""
        spans = self._within(source, source + stop - start, _gone)
        contents = {None if span.arrival else span.content for span in spans}
        content = contents.pop() if len(contents) == 1 else None
        return (content[0], content[1] + source - start) if isinstance(content, tuple) else None

    def _within(self, start: int, stop: int, owner: Owner) -> list[_Span]:
        """Return spans that cover the range exactly. Unknown and freed parts get `owner` as their owner."""
        found: list[_Span] = []
        position = bisect_right(self._spans, start, key=_STOP)
        while start < stop:
            span = self._spans[position] if position < len(self._spans) else _Span(stop, stop, owner)
            if span.start == start and span.stop == stop and span.owner is owner and _is_alive(owner):
                return [*found, span]
            if span.start > start:
                end = min(span.start, stop)
                found.append(_Span(start, end, owner))
            else:
                end, position = min(span.stop, stop), position + 1
                known = span[3:] if _is_alive(span.owner) else (span.content, None, False)
                found.append(_Span(start, end, _lasting(span.owner, owner), *known))
            start = end
        return found

    def _replace(self, start: int, stop: int, new: list[_Span]) -> None:
        if start == stop:
            return
        spans = self._spans
        first, last = bisect_right(spans, start, key=_STOP), bisect_right(spans, stop - 1, key=_START)
        if first < last:
            if spans[first].start < start:
                new = [spans[first]._replace(stop=start), *new]
            if spans[last - 1].stop > stop:
                new = [*new, spans[last - 1]._replace(start=stop)]
        spans[first:last] = new
        if len(spans) > self._limit:
            self._compact()

    def _compact(self) -> None:
        """Shrink the table: forget freed memory, and merge the spans of any allocation that has very many.

        A check of a merged allocation proves nothing until the allocation is poisoned again.
        """
        kept = []
        for _, group in groupby((span for span in self._spans if _is_alive(span.owner)), lambda span: id(span.owner)):
            spans = list(group)
            whole = _Span(spans[0].start, spans[-1].stop, spans[0].owner, _ANY_DATA)
            kept += [whole] if len(spans) > MAX_SPANS_OF_ONE else spans
        self._spans, self._limit = kept, max(MAX_SPANS, 2 * len(kept))


def _gone() -> None:
    return None


def _reference(owner: object) -> Owner:
    """Return a weak reference to the array that owns a view's memory, or to `owner` itself."""
    if isinstance(owner, Resource):
        return weakref.ref(owner)
    reference: Owner = _gone
    with suppress(TypeError):  # The chain may end in an object that takes no weak reference, such as a bytearray.
        while owner is not None:
            reference = weakref.ref(owner)
            owner = getattr(owner, "_base" if hasattr(owner, "data_ptr") else "base", None)  # PyTorch has `_base`.
    return reference


def _is_alive(owner: Owner) -> bool:
    target = owner()
    return target.alive if isinstance(target, Resource) else target is not None


def _lasting(known: Owner, given: Owner) -> Owner:
    """Return the owner that lives as long as the allocation. A view, such as `Buffer.array`, may be freed sooner."""
    return known if known is given or (_is_alive(known) and not isinstance(given(), Resource)) else given


provenance = Provenance()
