"""The one loop that prepares buffers, makes calls, waits for them and checks them.

The engine runs a batch in one of two ways.

On an idle GPU, it fills and poisons all buffers and waits for that work. It then starts all calls, waits for their
handles, and checks the results at once.

In stream order, which applies when the adapter declares a `stream`, it uses the library as a model does. It queues
four steps on that stream: the kernels that fill the inputs and poison the outputs, the calls, copies of the results,
and kernels that overwrite the inputs. The host does not wait between those steps, so a library that does not
wait for the stream reads poison, and a library that the stream does not wait for leaves poison in the copy. The
copies are checked after the whole batch.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

from pytest_gpucomm.calls.adapter import Adapter, as_cuda_stream, wait_for
from pytest_gpucomm.calls.checks import Checker, damaged_bystanders, has_begun_to_arrive
from pytest_gpucomm.calls.delays import AFTER_LAST_CALL, Lagging, Late, StreamGate, delayed
from pytest_gpucomm.calls.memory import CallMemory, ResultCopies
from pytest_gpucomm.calls.model import Batch, Call, LocalCall, Site
from pytest_gpucomm.calls.peeking import Peek, peeking
from pytest_gpucomm.channel.peers import Progress
from pytest_gpucomm.device import Buffer, Gpu, Stream, as_buffer
from pytest_gpucomm.device.streams import Graph, stream_handle
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.payload import Corruption, Sweep
from pytest_gpucomm.payload.sweep import Allocator, allocate
from pytest_gpucomm.transports.group import Group

_USABLE_TIME = 0.75  # the share of a test's deadline after which no optional batch starts
_BYSTANDERS = 16
_DEFAULT_STREAM = 0


class CallEngine:
    """Runs batches of calls on one rank. Every rank must run the same batches.

    Args:
        adapter: The library's object.
        group: The test's ranks.
        sweep: The test's sweep, which has the payloads and holds failures until the last batch has run.
        src_memory: The kind of memory for sources, "host" or "cuda".
        dst_memory: The kind of memory for destinations.
        unit: The buffers start at a multiple of this number of bytes.
    """

    def __init__(
        self, adapter: Adapter, group: Group, sweep: Sweep, src_memory: str, dst_memory: str, unit: int = 1
    ) -> None:
        self.adapter, self.group, self.sweep = adapter, group, sweep
        self.progress = adapter.progress
        self._memories = [CallMemory(kind, group, adapter, unit) for kind in (src_memory, dst_memory)]
        self._places = [memory.place for memory in self._memories]
        self._checker = Checker(group, sweep)
        self._graphs: dict[tuple[Call, ...], Graph] = {}
        self._cleanup = ExitStack()
        self._round = 1
        self._stream: Stream | None = None
        self._copies: ResultCopies | None = None  # It is set only if calls are made in stream order, as is the gate.
        self._gate: StreamGate | None = None
        if adapter.stream is not None and "cuda" in (src_memory, dst_memory):
            self._stream = Stream(group.device, native=stream_handle(adapter.stream, group.device.index))
        self.in_stream_order = self._stream is not None and src_memory == dst_memory

    def run(self, schedule: Iterable[Batch]) -> None:
        """Run each batch that fits in memory, and then raise the largest `Corruption` that was found. Collective."""
        __tracebackhide__ = True
        last_moment = time.monotonic() + self.group.timeout * _USABLE_TIME
        batches = self._set_up(list(schedule))
        with self._cleanup:
            if self.adapter.arrays:
                self._cleanup.enter_context(self.adapter.arrays.on_stream(self._stream))
            for batch in batches:
                if batch.optional and any(self.group.allgather(time.monotonic() > last_moment, self.progress)):
                    ledger.current.note(f"to keep to its timeout, the test ended before the call {batch.description}")
                    break
                if batch.reallocate and not self.adapter.has("alloc"):  # The suite cannot free an adapter's memory.
                    self._reallocate()
                self.sweep.hold(*self.run_batch(batch, self._round))
                self._round += batch.rounds
        self.group.barrier(self.progress)  # Every rank has now checked its last call, and so reports what it found.
        self.sweep.finish()
        self._free_buffers()

    def allocate(self, nbytes: int) -> None:
        """Give the engine a new source buffer and a new destination buffer. The earlier buffers stay allocated."""
        self.src, self.dst = allocate(self._memories, nbytes)
        self._nbytes = nbytes

    def run_batch(self, batch: Batch, round: int) -> list[Corruption]:
        """Make this rank's calls with the data of the rounds from `round` on, and return the failed checks."""
        __tracebackhide__ = True
        calls = self._lay_out(batch, round)
        # If `copies` is None, the batch runs on an idle GPU and not in stream order.
        copies = None if batch.timed or batch.layout else self._copies
        if batch.graph:
            self._capture(batch, calls)
        for local in calls:
            if local.is_exposed or not (copies or self._prepares_late(batch)):
                local.prepare()
        with (
            peeking(batch, calls, self.group) as peek,
            self._registered(batch, calls),
            self._among_bystanders(calls[0]) if batch.bystanders else nullcontext(),
            delayed(batch.delays, self.group, self.progress, self._gate) as pause,
        ):
            started = time.perf_counter()
            if copies:
                self._call_in_stream_order(batch, calls, pause, copies)
            else:
                self._call_on_idle_gpu(batch, calls, pause)
            if batch.calls[0].operation.is_transfer:
                self._complete_transfers(batch, calls, started, peek)
            else:
                self._checker.check(batch, calls)
        if batch.same_bits:
            self._checker.compare_ranks(calls[0], self.progress)
        return self._checker.conclude(batch, calls, self.dst, in_stream_order=bool(copies))

    def _set_up(self, batches: list[Batch]) -> list[Batch]:
        """Create the subgroups and buffers that the batches need, and return the batches that fit in memory."""
        if any(batch.layout for batch in batches) and self.adapter.has("register"):
            raise Unavailable(f"needs contiguous arrays for {self.adapter.name}.register, found strided = True")
        for call in (call for batch in batches for call in batch.calls if call.subgroup):
            self.adapter.make_subgroup(call.ranks, call.operation, is_member=self.group.rank in call.ranks)
        allocators: list[Allocator] = [*self._memories]
        needs = [(batch.size, batch.extent) for batch in batches]
        if self.in_stream_order:
            allocators.append(self.group.device)
            needs = [(batch.size, max(batch.extent, ResultCopies.room_for(batch))) for batch in batches]
        room = self.sweep.measure_room(allocators, needs)
        batches = [batch for batch, (_, nbytes) in zip(batches, needs, strict=True) if nbytes <= room]
        self.allocate(max(batch.extent for batch in batches))
        self._checker.homes = self.group.allgather(self.src.home, self.progress)
        if self._stream and self.in_stream_order and self.src.home is not None:
            self._copies = ResultCopies(self.group.device, self._stream, batches)
            self._gate = StreamGate([self.group.device], [self._stream])
        elif any(batch.shares_buffers for batch in batches):  # The simulator lets `alloc` give host memory for "cuda".
            raise Unavailable(f"needs GPU memory for calls in stream order, found that alloc gave {self.src!r}")
        return batches

    def _free_buffers(self) -> None:
        """Free the buffers at the end of a test. An idle rank would otherwise keep them until its next test."""
        for memory in self._memories:
            memory.free_all()
        if self._copies:
            self._copies.free()

    def _reallocate(self) -> None:
        """Free the buffers once no rank uses them, and allocate them again. Collective."""
        self.group.barrier(self.progress)
        del self.src, self.dst
        for memory in self._memories:
            memory.free_all()
        self.allocate(self._nbytes)

    def _lay_out(self, batch: Batch, round: int) -> list[LocalCall]:
        """Return this rank's share of each call that it takes part in, and prepare the batch's pools if it has any."""

        def parts_of(whole: Buffer) -> Callable[[int, int], Buffer]:
            return cache(lambda offset, size: whole[offset:][:size] if batch.pool else whole.carve(size, offset))

        payloads, rank, src, dst = self.sweep.payloads, self.group.rank, parts_of(self.src), parts_of(self.dst)
        if batch.pool:
            data = payloads.get(round, batch.calls[0].ranks[0])
            data.fill(self.src[: batch.pool], offset=batch.pool)  # A read between the blocks then shows as misplaced.
            data.poison(self.dst[: batch.pool])
        own = (call for call in batch.calls if rank in call.ranks)
        return [call.operation.lay_out(call, Site(payloads, rank, round + call.round, src, dst)) for call in own]

    def _call_on_idle_gpu(self, batch: Batch, calls: list[LocalCall], pause: Callable[[int], None]) -> None:
        __tracebackhide__ = True
        arrays, waves = self.adapter.arrays, self._waves(batch, calls)
        for number, wave in enumerate(waves):
            for local in wave:
                if self._prepares_late(batch) and not local.is_exposed:
                    local.prepare()
            with arrays.laid_out(batch, wave) if arrays and batch.layout else nullcontext():
                handles = self._start(batch, wave, pause, first=number)
                if wave is waves[-1]:
                    pause(AFTER_LAST_CALL)
                self._wait(handles)
        if batch.overwrite:
            # A transfer that is reported done may still be running on the library's own stream. Waiting for the whole
            # GPU would hide that, so the overwrite only follows the work on the default stream.
            is_on_stream = batch.calls[0].operation.is_transfer and self.src.home is not None
            for local in calls:
                local.overwrite_inputs(_DEFAULT_STREAM if is_on_stream else None)

    def _call_in_stream_order(
        self, batch: Batch, calls: list[LocalCall], pause: Callable[[int], None], copies: ResultCopies
    ) -> None:
        __tracebackhide__ = True
        waves = self._waves(batch, calls)
        for number, wave in enumerate(waves):
            for local in wave:
                if not local.is_exposed:
                    local.prepare(self._stream)
            handles = self._start(batch, wave, pause, first=number)
            if wave is waves[-1]:
                pause(AFTER_LAST_CALL)
            wait_for(self._other_than_stream(handles), self.progress)
            for local in wave:
                if not local.is_passive:
                    copies.queue(local)
                if not batch.keeps_source:
                    local.overwrite_inputs(self._stream)
            if wave is waves[-1] or not batch.shares_buffers:
                self._wait([])
        copies.recycle()

    def _waves(self, batch: Batch, calls: list[LocalCall]) -> list[list[LocalCall]]:
        """Divide the calls into waves. This rank prepares and starts all calls of a wave before it waits for any."""
        is_one_by_one = batch.shares_buffers or Lagging(self.group.rank) in batch.delays
        return [[local] for local in calls] if is_one_by_one and calls else [calls]

    def _prepares_late(self, batch: Batch) -> bool:
        """Return whether this rank writes its inputs after its delay, so that a peer cannot read them sooner."""
        return not {Late(self.group.rank), Lagging(self.group.rank)}.isdisjoint(batch.delays)

    def _start(self, batch: Batch, calls: list[LocalCall], pause: Callable[[int], None], first: int = 0) -> list[Any]:
        """Start the calls, or their graph, and return the handles. `first` is the first call's position."""
        if batch.graph:
            self._graphs[batch.calls].launch()
            return []
        handles = []
        for position, local in enumerate(calls, first):
            pause(position)
            with self._temporary_inputs(local) if batch.drops_inputs else nullcontext():
                handles.append(self.adapter.start(local))
        return handles

    def _temporary_inputs(self, local: LocalCall) -> AbstractContextManager[None]:
        """Give the call temporary arrays as inputs, unless the library allocates or registers its own memory.

        On the simulator, arrays are in host memory, where no stream orders the reuse of memory.
        """
        arrays, has = self.adapter.arrays, self.adapter.has
        if not arrays or has("alloc") or has("register") or self.group.device.driver.simulated:
            return nullcontext()
        return arrays.temporary_inputs(local)

    def _wait(self, handles: Sequence[Any]) -> None:
        """Wait on the host for the handles, and for the adapter's stream."""
        __tracebackhide__ = True
        wait_for([*self._other_than_stream(handles), self._stream], self.progress, self._places)

    def _other_than_stream(self, handles: Sequence[Any]) -> list[Any]:
        return [each for each in handles if not self._stream or as_cuda_stream(each) != self._stream.native]

    @contextmanager
    def _registered(self, batch: Batch, calls: list[LocalCall]) -> Iterator[None]:
        """Register both ends of each transfer for a `with` block, and give each caller its peer's descriptors.

        The exchange of descriptors is also the barrier that tells a rank that its peers have prepared their buffers.
        """
        if not batch.calls[0].operation.is_transfer:
            yield
            return
        own = [[self.adapter.register(part.buffer) for part in local.parts] for local in calls]
        shown = {local.key: each for local, each in zip(calls, own, strict=True) if local.is_exposed}
        everyones = self.group.allgather(shown, self.progress)
        for local in calls:
            if local.call.operation.is_one_sided and not local.is_exposed:
                remotes = everyones[local.values["peer"]][local.key]
                pairs = [(part.buffer, remote) for part, remote in zip(local.parts, remotes, strict=True)]
                local.values |= {"remote": remotes[0], "pairs": pairs}
        yield
        # An error skips this line, since a peer may still be using the buffers.
        self.adapter.deregister(descriptor for each in own for descriptor in each)

    @contextmanager
    def _among_bystanders(self, local: LocalCall) -> Iterator[None]:
        """Allocate buffers as the library's caller would, and check that the `with` block leaves them alone."""
        arrays, data, like = self.adapter.arrays, self.sweep.payloads.get(), self.src[: local.call.span]
        bystanders = [
            as_buffer(arrays.empty_like(like)) if arrays else self.group.device.alloc(like.nbytes)
            for _ in range(_BYSTANDERS)
        ]
        for buffer in bystanders:
            data.poison(buffer)
        yield
        local.failures += damaged_bystanders(bystanders, data)

    def _complete_transfers(self, batch: Batch, calls: list[LocalCall], started: float, peek: Peek) -> None:
        """Check the transfers as early as the library says that they are complete, and then wait for all ranks."""
        __tracebackhide__ = True
        operation, progress = batch.calls[0].operation, self.progress
        sent, received = [local for local in calls if local.inputs], [local for local in calls if local.outputs]
        if operation.is_put and sent:
            self._wait(self.adapter.flush(local.values["peer"] for local in sent))
        finished = time.perf_counter()
        if operation.is_put and not operation.notifies:
            # A rank that only sends stops calling `progress()` here. Further progress could finish a put that the
            # library reported done too soon, and so hide the fault.
            progress = None if sent and not received else progress
            self._check_puts(batch, received, finished - started, peek(), progress)
        else:
            self._checker.check(batch, received, finished - started)
        starts = self.group.allgather(self.adapter.last_start, progress)
        if operation.notifies and received:
            self._checker.time_notification(received[0], starts[received[0].call.ranks[0]], finished)

    def _check_puts(
        self, batch: Batch, received: list[LocalCall], seconds: float, peeked: bytes | None, progress: Progress
    ) -> None:
        """Wait until every rank's puts are done, and check those that came to this rank. Collective.

        If the puts are ordered, the earlier puts are checked as soon as the last put begins to arrive. `seconds` is
        how long this rank's own puts took, and `peeked` is what it then saw in their target's buffer.
        """
        __tracebackhide__ = True
        unchecked = list(received)
        watches = batch.ordered and len(received) > 1 and len({local.call.ranks for local in received}) == 1

        def poll() -> None:
            if progress:
                progress()
            if watches and len(unchecked) > 1 and has_begun_to_arrive(unchecked[-1].outputs[0]):
                self._checker.check(batch, unchecked[:-1])
                del unchecked[:-1]

        reports = self.group.allgather((seconds, peeked), poll if watches else progress)
        poll()
        self._checker.check(batch, unchecked, *reports[batch.calls[0].ranks[0]])

    def _capture(self, batch: Batch, calls: list[LocalCall]) -> None:
        """Capture the batch's calls into a graph, unless an earlier batch has done so."""
        if not all(isinstance(place, Gpu) for place in self._places):
            raise Unavailable("needs memory = 'cuda' for a CUDA graph, found host memory")
        if not self._stream or not self._stream.native:
            raise BadInput(
                f"graphs = True needs {self.adapter.name}.stream: the stream on which its calls queue their work. "
                "CUDA cannot capture the default stream"
            )
        if batch.calls not in self._graphs:
            with self._stream.capture() as graph:
                for local in calls:
                    self.adapter.start(local)
            self._graphs[batch.calls] = graph
            # NCCL does not end a communicator while a graph refers to it.
            self._cleanup.callback(lambda: self._graphs.pop(batch.calls).close())
