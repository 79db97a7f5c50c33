"""The small transports, each with one bug of a kind that real ones have had."""

import asyncio
import threading
import time

from small_transports import Handle, Pages, Sockets, Window


class DropsTheTail(Window):
    def put(self, local, remote, peer):
        whole_words = local.nbytes // 4 * 4
        self.far(local, remote, peer)[:whole_words] = local.array[:whole_words]


class WritesPastTheEnd(Window):
    def put(self, local, remote, peer):
        super().put(local, remote, peer)
        self.far(local, remote, peer, extra=3)[-3:] = 0


class AlignsItsSource(Window):
    def get(self, local, remote, peer):
        number, start, nbytes = remote
        super().get(local, (number, start + -start % 16, nbytes), peer)


class TrustsItsCache(Window):
    """It takes a transfer between the same addresses as last time for the same data."""

    last = None

    def put(self, local, remote, peer):
        if self.last != remote:
            super().put(local, remote, peer)
        self.last = remote


class FinishesGetsLate(Window):
    late = ()

    def get(self, local, remote, peer):
        self.late = [(local, self.far(local, remote, peer))]

    def progress(self):
        while self.late:
            local, far = self.late.pop()
            local.array[:] = far


class FlushesNothing(Window):
    """Its puts leave only when it is polled."""

    late = ()

    def put(self, local, remote, peer):
        self.late = [*self.late, (self.far(local, remote, peer), local.array.copy())]

    def flush(self, peer):
        pass

    def progress(self):
        while self.late:
            far, data = self.late.pop()
            far[:] = data


class FlushesNewestFirst(Window):
    """Correct, unless it claims order."""

    def __init__(self, group):
        super().__init__(group)
        self.staged = []

    def put(self, local, remote, peer):
        self.staged.append((self.far(local, remote, peer), local.array.copy()))

    def flush(self, peer):
        while self.staged:
            far, data = self.staged.pop()
            far[:] = data
            time.sleep(self.pause)

    pause = 0


class FlushesSlowlyNewestFirst(FlushesNewestFirst):
    pause = 0.05


class ReversesAtOnce(FlushesNewestFirst):
    """It is too quick for the target to see its puts arrive in the wrong order."""


class ReleasesItsSourceEarly(FlushesNewestFirst):
    def put(self, local, remote, peer):
        self.staged.append((self.far(local, remote, peer), local.array))


class GetsThroughItsStaging(FlushesNewestFirst):
    """A get uses the staging area in which puts wait for their flush."""

    def get(self, local, remote, peer):
        self.staged.clear()
        super().get(local, remote, peer)


class ClearsItsSource(Window):
    def put(self, local, remote, peer):
        super().put(local, remote, peer)
        local.array[:] = 0


class MergesByLocal(Pages):
    def joins(self, local, remote):
        return local


class MergesByRemote(Pages):
    def joins(self, local, remote):
        return remote


class MergesEitherWay(Pages):
    """It takes the source's blocks for one run whether they ascend or descend."""

    def runs(self, pairs, peer):
        runs = []
        for near, far, nbytes in super().runs(pairs, peer):
            if runs and near + nbytes == runs[-1][0] and far == runs[-1][1] + runs[-1][2]:
                runs[-1] = [near, runs[-1][1], runs[-1][2] + nbytes]
            else:
                runs.append([near, far, nbytes])
        return runs


class AssumesOneSize(Pages):
    def runs(self, pairs, peer):
        return [(local.ptr, self.far(local, remote, peer).ctypes.data, pairs[0][0].nbytes) for local, remote in pairs]


class CutsLists(Pages):
    def runs(self, pairs, peer):
        return super().runs(pairs[:1024], peer)


class PadsBlocks(Pages):
    def runs(self, pairs, peer):
        return [(near, far, nbytes + 16) for near, far, nbytes in super().runs(pairs, peer)]


class CapsItsRuns(Pages):
    def runs(self, pairs, peer):
        return [(near, far, min(nbytes, 1 << 20)) for near, far, nbytes in super().runs(pairs, peer)]


class FinishesListsLate(Pages):
    """It does not wait for the last block."""

    late = None

    def get_many(self, pairs, peer):
        super().get_many(pairs[:-1], peer)
        self.late = threading.Timer(0.02, super().get_many, (pairs[-1:], peer))
        self.late.start()

    def deregister(self, descriptor):
        if self.late:
            self.late.join()
        super().deregister(descriptor)


class NotifiesFirst(Pages):
    def put_notify(self, local, remote, peer):
        self.sockets.peers[peer].sendall(b"!")
        self.put(local, remote, peer)


class NotifiesUnflushed(FlushesNewestFirst, Pages):
    """Its puts wait for a flush, and its notifications do not."""


class NotifiesFromReleasedSource(Pages):
    """It is done before it has read its source, although data and notification keep their order."""

    def put_notify(self, local, remote, peer):
        self.waiting = local, remote, peer

    def flush(self, peer):
        super().put_notify(*self.waiting)


class NotifiesTwice(Pages):
    def put_notify(self, local, remote, peer):
        super().put_notify(local, remote, peer)
        self.sockets.peers[peer].sendall(b"!")


class HasNoWaitNotify(Window):
    put_notify = Pages.put_notify


class HasOneStagingBuffer(Sockets):
    """Each call stages its data, and the queue moves only when it is polled."""

    def __init__(self, group):
        super().__init__(group)
        self.queue = []

    def send(self, buf, peer):
        self.staging = buf.read()
        self.queue.append(work := lambda: self.peers[peer].sendall(self.staging))
        return Handle(work, self.queue)

    def recv(self, buf, peer):
        self.staging = bytes(buf.nbytes)
        self.queue.append(work := lambda: Sockets.recv(self, buf, peer))
        return Handle(work, self.queue)

    def progress(self):
        if self.queue:
            self.queue.pop(0)()


class FailsInAFuture(Sockets):
    def send(self, buf, peer):
        super().send(buf, peer)
        future = asyncio.new_event_loop().create_future()
        future.set_exception(OSError("the link is down"))
        return future


class ReturnsACount(Sockets):
    def send(self, buf, peer):
        super().send(buf, peer)
        return buf.nbytes


class AllocatesTooLittle(Window):
    def alloc(self, nbytes):
        return super().alloc(nbytes // 2)


class Hangs(Sockets):
    def send(self, buf, peer):
        pass


class HasNothing:
    def __init__(self, group):
        pass

    def close(self):
        pass


class HasNoRecv(HasNothing):
    def send(self, buf, peer):
        pass
