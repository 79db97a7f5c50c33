"""Detects that NCCL fell back to TCP or shared memory although RDMA or NVLink was available."""

from collections.abc import Collection
from typing import NamedTuple

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.machine.topology import Topology, nvlink_count
from pytest_gpucomm.system import native_variable
from pytest_gpucomm.system.rdma import active_ports
from pytest_gpucomm.transports.fallback import RdmaOffer, WrongRoute, judge_tcp, warn
from pytest_gpucomm.transports.nccl.log import NcclLog

# The values with which each setting keeps NCCL off RDMA. A port that NCCL_IB_HCA leaves out is not in NCCL's list.
_NO_RDMA = {"NCCL_NET": ("socket",), "NCCL_IB_DISABLE": ("1",), "FI_PROVIDER": ("tcp", "tcp;ofi_rxm", "sockets")}
_NO_P2P = {"NCCL_P2P_DISABLE": ("1",), "NCCL_P2P_LEVEL": ("loc", "0")}
_NO_MNNVL: dict[str, tuple[str, ...]] = {"NCCL_MNNVL_ENABLE": ("0",), "NCCL_CUMEM_ENABLE": ("0",)}


class End(NamedTuple):
    """One rank's end of a connection: the fast transports that its hardware and settings allow."""

    offer: RdmaOffer
    gpu: str | None  # its UUID
    no_p2p: str | None  # the setting that turns P2P off
    nvlink_domain: str | None  # None also where a setting keeps NCCL from using NVLink between hosts
    efa_ports: int  # the number of active EFA ports that NCCL may use


def judge_routes(
    log: NcclLog | None, peers: Peers, machine: Topology, gpu: int, *, large: bool, asked: Collection[str]
) -> None:
    """Raise `WrongRoute` for a fallback that no setting or missing hardware explains. Warn about other fallbacks.

    This function is collective. `large` says whether this rank moved a large buffer. `asked` names the settings that
    the test itself made.
    """
    __tracebackhide__ = True
    own = _own_end(log, peers.hosts[peers.rank], machine, gpu)
    # A large cluster has many connections, so only the doubtful ones are judged, and only one to each other host.
    doubtful: dict[tuple[str | int, str], int] = {}
    any_remote = next((rank for rank, host in enumerate(peers.hosts) if host != own.offer.host), None)
    for rank, transport in log.connections() if log and large else ():
        if rank is None or rank >= peers.size:  # A process uses the same network for all its peers.
            rank = any_remote if _is_tcp(transport) else None
        if rank is not None and peers.hosts[rank] == own.offer.host:
            doubtful |= {(rank, transport): rank} if transport == "SHM" else {}
        elif rank is not None and (_is_tcp(transport) or ("NET/" in transport and own.nvlink_domain)):
            doubtful[peers.hosts[rank], transport] = rank
    ends = peers.fetch(own, list(doubtful.values()))
    for (_, transport), rank in doubtful.items():
        if rank in ends and transport == "SHM":
            _judge_shared_memory(machine, gpu, own, ends[rank], asked)
        elif rank in ends:
            _judge_network(own, ends[rank], transport)


def _own_end(log: NcclLog | None, host: str, machine: Topology, gpu: int) -> End:
    info, no_p2p = machine.gpu(gpu), _excluding(_NO_P2P)
    domain = None if no_p2p or _excluding(_NO_MNNVL) else info.nvlink_domain
    may_use_efa = machine.verbs_devices and not _excluding(_NO_RDMA | {"NCCL_NET_PLUGIN": ("none",)})
    efa_ports = sum(port.active and port.is_efa for port in machine.ports) if may_use_efa else 0
    return End(_rdma_offer(log, host), info.uuid, no_p2p, domain, efa_ports)


def _is_tcp(transport: str) -> bool:
    return transport.startswith("NET/Socket") or transport.endswith("/tcp")


def _judge_network(own: End, peer: End, transport: str) -> None:
    __tracebackhide__ = True
    if own.nvlink_domain and own.nvlink_domain == peer.nvlink_domain:
        warn("NCCL used the network between GPUs that share an NVLink domain: check the IMEX service")
    if not _is_tcp(transport):
        return
    if own.efa_ports and peer.efa_ports:
        raise WrongRoute(
            f"NCCL sent large messages from {own.offer.host} to {peer.offer.host} by TCP, although both have active "
            "EFA ports: install aws-ofi-nccl, or set NCCL_NET=Socket if TCP is meant"
        )
    judge_tcp("NCCL", own.offer, peer.offer)


def is_p2p_disabled() -> bool:
    """Return whether this process's settings turn NCCL's P2P transport off."""
    return bool(_excluding(_NO_P2P))


def allows_port(setting: str, device: str, port: int) -> bool:
    """Return whether this value of NCCL_IB_HCA lets NCCL use the port."""
    listed = setting.removeprefix("^")
    entries = [[*entry.split(":"), ""] for entry in listed.removeprefix("=").split(",") if entry]
    named = any(
        (device == name if listed.startswith("=") else device.startswith(name)) and number in ("", str(port))
        for name, number, *_ in entries
    )
    return (named or not entries) != setting.startswith("^")


def _excluding(settings: dict[str, tuple[str, ...]]) -> str | None:
    for name, values in settings.items():
        if (value := native_variable(name) or "").strip().lower() in values:
            return f"{name}={value}"
    return None


def _rdma_offer(log: NcclLog | None, host: str) -> RdmaOffer:
    if setting := _excluding(_NO_RDMA):
        return RdmaOffer(host, {}, f"{setting} excludes RDMA")
    if log and (ports := log.ports()):
        return RdmaOffer(host, ports)
    if not active_ports():
        return RdmaOffer(host, {}, "a host has no active RDMA port")
    return RdmaOffer(
        host, {}, "NCCL lists none of a host's active RDMA ports; check NCCL_IB_HCA, libibverbs and /dev/infiniband"
    )


def _judge_shared_memory(machine: Topology, gpu: int, own: End, peer: End, asked: Collection[str]) -> None:
    __tracebackhide__ = True
    other = next((each.index for each in machine.gpus if peer.gpu and each.uuid == peer.gpu), gpu)
    if not nvlink_count(link := machine.link(gpu, other)):
        return
    if setting := own.no_p2p or peer.no_p2p:
        if setting.partition("=")[0] not in asked:
            warn(f"NCCL used shared memory between NVLink peers: {setting} excludes P2P")
    elif not machine.are_peers(gpu, other) or False in (machine.gpu(gpu).ipc, machine.gpu(other).ipc):
        warn("NCCL used shared memory between GPUs that NVLink joins: the driver offers them no peer access or IPC")
    else:
        raise WrongRoute(
            f"NCCL sent large messages from GPU {gpu} to GPU {other} on {own.offer.host} through shared memory, "
            f"although they are {link} peers: read its reason with NCCL_DEBUG=INFO, and check NCCL_TOPO_FILE"
        )
