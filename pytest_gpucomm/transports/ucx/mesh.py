"""The endpoints between the ranks of a test."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.device import Gpu
from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.transports.fallback import RdmaOffer, judge_tcp, warn
from pytest_gpucomm.transports.ucx.endpoint import UcxEndpoint
from pytest_gpucomm.transports.ucx.native import UcxError, library
from pytest_gpucomm.transports.ucx.ports import rdma_offer
from pytest_gpucomm.transports.ucx.route import Route, UcxSetup
from pytest_gpucomm.transports.ucx.worker import Worker

_LOOPBACK = "127.0.0.1"

_unclosed: list["Mesh"] = []  # UCX may crash or wait for ever if it is taken apart in the middle of a transfer


class _Contact(NamedTuple):
    """What a rank tells the ranks that connect to it."""

    offer: RdmaOffer
    address: bytes


class Mesh:
    def __init__(self, peers: Peers, gpu: Gpu | None, settings: dict[str, str], port: str | None = None) -> None:
        """Keep UCX to `port`, unless a setting names its devices or it has no transport for that one."""
        if peers.size < 2:
            raise BadInput("ucx_endpoint connects 2 ranks or more, and this test has 1")
        ledger.current.settings |= library().added_settings
        ledger.current.loaded(library().loaded)
        if library().without_rdma:
            ledger.current.note(library().without_rdma)
        self._peers = peers
        self._settings = {**os.environ, **settings}
        with self._explained("start", *settings):
            index = gpu.index if gpu else None
            if (
                port
                and "UCX_NET_DEVICES" not in self._settings
                and f"/{port}\n" in library().context(settings, index).info
            ):
                settings = settings | {"UCX_NET_DEVICES": port}
                self._settings["UCX_NET_DEVICES"] = port
            # A single device is known to be the NIC even if no message ever arrives.
            if re.fullmatch(r"(?!all$)[\w.:-]+", device := self._settings.get("UCX_NET_DEVICES", "")):
                ledger.current.nic = device
            self._worker = Worker(library().context(settings, index), peers, gpu)
        self._listener = self._error_handling = False
        self._endpoints: dict[int, UcxEndpoint] = {}
        self._handed_out: dict[int, UcxEndpoint] = {}  # Those, and the one that may not be connected yet.
        _unclosed.append(self)

    def connect(self, how: str, *, error_handling: bool) -> UcxEndpoint:
        """Connect every two ranks, unless it is `on_demand`. Return the endpoint to the next rank. Collective."""
        peers, self._listener, self._error_handling = self._peers, how == "listener", error_handling
        with self._explained("connect"):
            offer = rdma_offer(self._worker.context, peers.hosts[peers.rank], self._listener)
            own = _Contact(offer, b"" if self._listener else bytes(self._worker.native.address))
            # On 1,024 ranks, sending every address to every rank would pass about a gigabyte through pytest.
            self._contact = peers.publish(own) if how == "on_demand" else peers.allgather(own).__getitem__
            if self._listener:
                self._through_listeners(error_handling)
        if how != "on_demand":
            for peer in range(peers.size):
                if peer != peers.rank:
                    self._to(peer)
            self._flush()  # until it is wired up, an endpoint uses provisional routes
        following = (peers.rank + 1) % peers.size
        # On demand, even that rank is connected only at its first use, since it may be on a rail that is out of reach.
        return self._endpoint(following)

    def close(self) -> None:
        """Record the routes and close the endpoints. Collective.

        Raise `UcxError` if a transfer is unfinished, and `WrongRoute` if one took TCP where there was RDMA.
        """
        __tracebackhide__ = True
        worker = self._worker
        self._peers.barrier(worker.progress)
        routes = {peer: endpoint.record_routes() for peer, endpoint in self._endpoints.items()}
        self._flush()
        left = worker.unfinished()
        if any(self._peers.allgather(left, worker.progress)):
            if left:
                raise UcxError(f"when the test ended, {'; '.join(left)}")
            return
        worker.stop()
        worker.registry.drop_keys()
        for endpoint in worker.endpoints.values():
            endpoint.close_blocking()
        self._peers.barrier(worker.native.progress)
        worker.registry.close()
        worker.release()
        _unclosed.remove(self)
        for peer, taken in routes.items():
            if not worker.is_local(peer):
                self._judge(peer, taken)

    def stop(self) -> None:
        """Stop the worker, so that nothing touches the test's buffers from here on."""
        self._worker.stop()

    def _judge(self, peer: int, routes: list[Route]) -> None:
        __tracebackhide__ = True
        by_tcp = [route for route in routes if "tcp" in route.transports]
        if any(route.is_by("tcp", "cuda") for route in by_tcp):
            judge_tcp("UCX", self._contact(self._peers.rank).offer, self._contact(peer).offer)
        elif by_tcp:
            warn(f"UCX sent part of a large message between hosts by TCP: {by_tcp[0].transport}")

    @contextmanager
    def _explained(self, action: str, *suspects: str) -> Iterator[None]:
        """Add the settings to UCX's errors. Its own words, such as "Invalid parameter", name none."""
        try:
            yield
        except (library().ucxx.UCXError, UcxError) as error:
            names = dict.fromkeys((*suspects, "UCX_TLS", "UCX_NET_DEVICES"))
            named = " and ".join(f"{name}={self._settings[name]}" for name in names if name in self._settings)
            cause = f"UCX could not {action}, with {named or 'its defaults'}: {error}"
            raise UcxError("; ".join(filter(None, (cause, library().without_rdma)))) from None

    def _flush(self) -> None:
        for request in [self._worker.flush(peer) for peer in self._endpoints]:
            request.wait()
        self._peers.barrier(self._worker.progress)

    def _to(self, peer: int) -> UcxEndpoint:
        """Return the endpoint to a rank. If there is none yet, start to connect by that rank's address."""
        ucxx, worker = library().ucxx, self._worker
        if peer not in self._endpoints:
            if not self._listener:
                address = self._contact(peer).address
                with self._explained("connect"), worker.lock:
                    worker.endpoints[peer] = ucxx.UCXEndpoint.create_from_worker_address(
                        worker.native, ucxx.UCXAddress.create_from_buffer(address), self._error_handling
                    )
            self._endpoints[peer] = self._endpoint(peer)
        return self._endpoints[peer]

    def _endpoint(self, peer: int) -> UcxEndpoint:
        setup = UcxSetup(self._settings, self._worker.is_local(peer), self._error_handling, self._listener)
        return self._handed_out.setdefault(peer, UcxEndpoint(self._worker, peer, self._to, setup))

    def _through_listeners(self, error_handling: bool) -> None:
        """Connect each rank to those before it, one caller at a time, so that a listener knows who is calling."""
        ucxx, worker, peers = library().ucxx, self._worker, self._peers
        accepted: list[Any] = []

        def accept(call: int) -> None:
            accepted.append(listeners[0].create_endpoint_from_conn_request(call, error_handling))

        with worker.lock:
            listeners = [ucxx.UCXListener.create(worker=worker.native, port=0, cb_func=accept)]
        ports = peers.allgather(listeners[0].port)
        for caller in range(1, peers.size):
            for peer in range(caller) if peers.rank == caller else ():
                host = _LOOPBACK if worker.is_local(peer) else peers.hosts[peer]
                with worker.lock:
                    worker.endpoints[peer] = ucxx.UCXEndpoint.create(worker.native, host, ports[peer], error_handling)
                worker.flush(peer).wait()  # until the listener has accepted, or has failed to
            peers.barrier(worker.progress)
            if peers.rank < caller:
                worker.endpoints[caller] = accepted.pop(0)
        with worker.lock:
            listeners.clear()
