"""The adapters through which the suites, and the tests between hosts, call UCX."""

from types import SimpleNamespace

from pytest_gpucomm import Buffer, Group, Remote, Request, UcxEndpoint
from pytest_gpucomm.calls.rounds import rail_of
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.units import MiB


class UcxAdapter:
    """UCX's tagged messages, puts and gets."""

    def __init__(self, endpoint: UcxEndpoint, group: Group) -> None:
        self._to, self._group, self.progress = endpoint.to, group, endpoint.progress
        self.register, self.deregister = endpoint.register, endpoint.deregister
        self._has_route = False

    def send(self, buf: Buffer, peer: int) -> Request:
        return self._to(peer).send(buf, wait=False)

    def recv(self, buf: Buffer, peer: int) -> Request:
        return self._to(peer).recv(buf, wait=False)

    def put(self, local: Buffer, remote: Remote, peer: int) -> Request:
        return self._to(peer).put(local, remote, wait=False)

    def get(self, local: Buffer, remote: Remote, peer: int) -> Request:
        return self._to(peer).get(local, remote, wait=False)

    def flush(self, peer: int) -> Request:
        return self._to(peer).flush(wait=False)

    def exchange(self, dst: Buffer, src: Buffer, peer: int) -> SimpleNamespace:
        """Send and receive at once, and record the NIC that the first large message took."""
        receive, send = self.recv(dst, peer), self.send(src, peer)

        def is_done() -> bool:
            done = receive.done() and send.done()
            # UCX reports the route only while the peer is still in the test.
            if done and src.nbytes >= MiB and not self._has_route:
                self._has_route = True
                ledger.current.nic = "+".join(send.route.devices) or ledger.current.nic
            return done

        return SimpleNamespace(done=is_done)

    def all_gather(self, dst: Buffer, src: Buffer) -> None:
        """Pass the blocks around a ring of the ranks on this rank's rail.

        In the last turn, each rank receives its own block back.
        """
        ring = rail_of(self._group.rails, self._group.rank)
        own = ring.index(self._group.rank)
        for turn in range(1, len(ring) + 1):
            block = dst[(own - turn) % len(ring) * src.nbytes :][: src.nbytes]
            for request in self.recv(block, ring[own - 1]), self.send(src, ring[(own + 1) % len(ring)]):
                request.wait()
            src = block


class ActiveMessages(UcxAdapter):
    """Sends active messages in place of tagged messages."""

    def send(self, buf: Buffer, peer: int) -> Request:
        return self._to(peer).am_send(buf, wait=False)

    def recv(self, buf: Buffer, peer: int) -> Request:
        return self._to(peer).am_recv(buf, wait=False)
