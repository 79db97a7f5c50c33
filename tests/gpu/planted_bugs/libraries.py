"""A custom all-reduce and a KV-cache transfer over CUDA IPC. Each is correct unless `bug` names one of its bugs."""

import os
from pathlib import Path
from types import SimpleNamespace

import torch

from pytest_gpucomm import Kernel

SOURCE = Path(__file__).with_name("kernels.cu").read_text()
BARRIER, ADD, COPY_PAGES = (Kernel(SOURCE, name) for name in ("barrier", "add", "copy_pages"))
LARGEST_SUM = 4 * 2**20
BLOCKS = 512


class Library:
    """Works on a stream of its own, on pools of memory that every rank has mapped."""

    def __init__(self, ipc, bug):
        self.ipc, self.gpu, self.bug, self.pools = ipc, ipc.device, bug, []
        torch.cuda.set_device(self.gpu.index)
        self.gpu.load(BARRIER, ADD, COPY_PAGES)
        self.own_stream = torch.cuda.Stream()

    def new_pool(self, nbytes):
        own = torch.from_dlpack(buffer := self.ipc.alloc(nbytes)).zero_()
        addresses = [each.ptr for each in self.ipc.share(buffer)]
        pool = SimpleNamespace(own=own, addresses=addresses, table=torch.tensor(addresses, device="cuda"))
        self.pools.append(pool)
        return pool

    def locate(self, tensor):
        """Return the number of the pool that holds the tensor, and the tensor's offset in that pool."""
        offsets = enumerate(tensor.data_ptr() - pool.own.data_ptr() for pool in self.pools)
        return next((number, offset) for number, offset in offsets if 0 <= offset < self.pools[number].own.nbytes)


class AllReduce(Library):
    """Copies each rank's input to a pool. Between two barriers, each rank then adds all inputs into a workspace."""

    def __init__(self, ipc, bug):
        super().__init__(ipc, bug)
        self.stream = torch.cuda.Stream()
        self.start_flags, self.end_flags, self.staging = map(self.new_pool, (64, 64, LARGEST_SUM))
        self.workspaces = [torch.empty(0)]

    def all_reduce(self, dst, src, dtype, op):
        bug, ipc = self.bug, self.ipc
        sums = self.workspace(src.nbytes).view(src.dtype)
        stream = torch.cuda.default_stream() if bug == "default_stream" else self.own_stream
        if bug not in ("default_stream", "no_wait_for_caller"):
            stream.wait_stream(self.stream)
        if bug != "no_record_stream":
            src.record_stream(stream)
        with torch.cuda.stream(stream):
            pool, offset = self.expose(src)
            self.barrier(self.start_flags, {"8_bit_flag": 2**8 - 1, "16_bit_flag": 2**16 - 1}.get(bug, -1))
            first = ipc.rank if bug == "order_by_rank" else 0
            options = dtype == "bfloat16", bug == "bfloat16_accumulator", bug == "clamped"
            arguments = sums, pool.table, offset, src.numel(), ipc.size, first, *options
            self.gpu.launch(ADD, *arguments, blocks=BLOCKS, stream=stream)
            if bug != "no_end_barrier":
                self.barrier(self.end_flags, -1)
            dst.copy_(sums.view(dst.shape))
        if bug in ("default_stream", "caller_does_not_wait"):
            return None
        done = stream.record_event()
        # A graph must contain the wait. Otherwise the caller's stream waits when the caller calls `done.wait()`.
        return done.wait() if torch.cuda.is_current_stream_capturing() else SimpleNamespace(wait=done.wait)

    def expose(self, src):
        """Return the pool and the offset at which the other ranks can read the input."""
        if self.bug == "strided_as_contiguous":
            src = src.as_strided((src.numel(),), (1,))
        self.staging.own[: src.nbytes].view(src.dtype).view(src.shape).copy_(src)
        return self.staging, 0

    def workspace(self, nbytes):
        if self.workspaces[-1].nbytes < nbytes:
            self.workspaces.append(torch.empty(nbytes, dtype=torch.uint8, device="cuda"))
            self.workspaces[-1].record_stream(self.own_stream)
            if self.bug == "freed_workspace":  # A captured graph may still use the old workspace.
                del self.workspaces[0]
        return self.workspaces[-1][:nbytes]

    def barrier(self, flags, mask):
        stream = torch.cuda.current_stream()
        self.gpu.launch(BARRIER, flags.table, self.ipc.rank, mask, threads=self.ipc.size, stream=stream)


class ZeroCopyAllReduce(AllReduce):
    """The caller's own buffers are pools, so the other ranks read the input where it is."""

    def alloc(self, nbytes):
        return self.new_pool(nbytes).own

    def expose(self, src):
        number, offset = self.locate(src)
        return self.pools[number], offset


class KvTransfer(Library):
    """Writes pages into a peer's pool with one kernel, which reads a page table. A call's handle is polled."""

    def __init__(self, ipc, bug, notifications):
        """`notifications` has each rank's eventfd."""
        super().__init__(ipc, bug)
        self.notifications = notifications
        self.pinned = torch.empty(2**15, 3, dtype=torch.int64, pin_memory=True)

    def alloc(self, nbytes):
        return self.new_pool(nbytes).own

    def register(self, buf):
        return self.locate(buf)

    def put(self, local, remote, peer):
        return self.put_many([(local, remote)], peer)

    def put_many(self, pairs, peer):
        return self.handle(self.copy(pairs, peer)[self.bug != "done_before_copy"])

    def put_notify(self, local, remote, peer):
        _, after = self.copy([(local, remote)], peer)
        if self.bug != "notified_before_copy":
            after.synchronize()
        os.eventfd_write(self.notifications[peer], 1)
        return self.handle(after)

    def wait_notify(self, peer):
        os.eventfd_read(self.notifications[self.ipc.rank])

    def handle(self, event):
        return SimpleNamespace(done=event.query)

    def copy(self, pairs, peer):
        """Queue the copy of the pages, and return an event before the copy and an event after the copy."""
        offsets, sizes = (2**32 if self.bug == each else 2**64 for each in ("32_bit_offset", "32_bit_size"))
        rows = [
            (self.pools[number].addresses[peer] + offset % offsets, local.data_ptr(), local.nbytes % sizes)
            for local, (number, offset) in pairs
        ]
        pinned = torch.tensor(rows).pin_memory()
        if self.bug == "rewritten_page_table":  # The upload for an earlier call may not have run yet.
            pinned = self.pinned[: len(rows)].copy_(pinned)
        table = pinned.to("cuda", non_blocking=True)
        if self.bug != "table_without_record_stream":
            table.record_stream(self.own_stream)
        self.own_stream.wait_event(before := torch.cuda.current_stream().record_event())
        self.gpu.launch(COPY_PAGES, table, len(rows), blocks=BLOCKS, stream=self.own_stream)
        return before, self.own_stream.record_event()


class KvTransferOnStream(KvTransfer):
    """The calls are ordered on `stream`, and a handle's `wait()` makes that stream wait, as in PyTorch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stream = torch.cuda.Stream()

    def handle(self, event):
        return SimpleNamespace(wait=event.wait)
