"""Where a job's PEs are, and what NVSHMEM offers there. Outside these limits it hangs or ends the process."""

import os
from collections import Counter
from itertools import permutations
from typing import NamedTuple

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.machine.reach import are_mig_siblings, nvshmem_has_rdma
from pytest_gpucomm.machine.topology import Topology

_GDRCOPY = "/dev/gdrdrv"
_OLDEST = 7.0  # compute capability


class Pe(NamedTuple):
    host: str
    gpu: int
    native_atomics: frozenset[int]  # the GPUs of its host on which its own can do atomics
    mapped: frozenset[int]  # those whose memory it reaches without a network
    network: bool  # it may have a way to other hosts
    gdrcopy: bool
    too_old: bool
    ipc: bool  # it may share its memory with other processes
    verbs: bool  # its GPU has GPUDirect RDMA, and its host an active port for NVSHMEM's default transport

    @classmethod
    def here(cls, host: str, gpu: int, machine: Topology) -> "Pe":
        mapped = {each.index for each in machine.gpus if each.index == gpu or machine.are_peers(gpu, each.index)}
        mapped -= {other for other in mapped if are_mig_siblings(machine, gpu, other)}
        atomics = {other for other in mapped if other == gpu or machine.has_atomics(gpu, other)}
        ports = nvshmem_has_rdma(machine, os.environ)
        chosen = os.environ.get("NVSHMEM_REMOTE_TRANSPORT", "none") != "none"  # some networks show no ports
        network = bool(ports or chosen or machine.gpu(gpu).nvswitch or machine.simulated)
        gdrcopy = ports and not machine.simulated and os.path.exists(_GDRCOPY)
        too_old = float(machine.gpu(gpu).compute_capability or _OLDEST) < _OLDEST
        ipc = machine.gpu(gpu).ipc is not False
        verbs = nvshmem_has_rdma(machine, {}) and ports and bool(machine.gpu(gpu).gpudirect_rdma)
        return cls(host, gpu, frozenset(atomics), frozenset(mapped), network, gdrcopy, too_old, ipc, verbs)


class Layout:
    """The hosts and GPUs of a job's PEs. It is equal on all PEs, so that they all skip or all go on."""

    def __init__(self, pes: list[Pe]) -> None:
        self.pes = pes
        if any(pe.too_old for pe in pes):
            raise Unavailable(f"needs compute capability {_OLDEST} for NVSHMEM, found an older GPU")
        on_hosts = Counter(pe.host for pe in pes)
        on_gpus = Counter((pe.host, pe.gpu) for pe in pes)
        if len(set(on_hosts.values())) > 1:
            raise Unavailable(f"needs equally many PEs on each host for NVSHMEM, found {_counts(on_hosts)}")
        self.share_gpus = len(on_gpus) < len(pes)
        if self.share_gpus and len(on_gpus) > len(on_hosts):
            raise Unavailable(f"needs a GPU for each PE or one for all, found GPUs with {_counts(on_gpus)} PEs")
        if self.share_gpus and not all(pe.ipc for pe in pes):
            raise Unavailable("needs CUDA IPC for PEs that share a GPU, found none")
        if len(on_hosts) > 1 and not all(pe.network for pe in pes):
            raise Unavailable("needs RDMA or NVLink between the hosts for NVSHMEM, found neither")

    @classmethod
    def gather(cls, peers: Peers, gpu: int, machine: Topology) -> "Layout":
        return cls(peers.allgather(Pe.here(peers.hosts[peers.rank], gpu, machine)))

    def same_host(self, a: int, b: int) -> bool:
        return self.pes[a].host == self.pes[b].host

    def is_mapped(self, a: int, b: int) -> bool:
        return self.same_host(a, b) and self.pes[b].gpu in self.pes[a].mapped

    def require_started(self, started: list[bool]) -> None:
        """Skip if NVSHMEM did not start on every PE and may have lacked a network. Otherwise that is a failure."""
        if all(started):
            return
        pe, hint = started.index(False), "NVSHMEM_DEBUG=INFO shows why"
        if all(self.is_mapped(a, b) for a, b in permutations(range(len(self.pes)), 2)):
            raise RuntimeError(f"NVSHMEM did not start on PE {pe}, although it needs no network here: {hint}")
        if len({each.host for each in self.pes}) > 1 and all(each.verbs for each in self.pes):
            raise RuntimeError(f"NVSHMEM did not start on PE {pe}, although every host has an active RDMA port: {hint}")
        raise Unavailable(
            f"needs a network for NVSHMEM between PEs without peer access, found that it did not start on PE {pe}: "
            f"check NVSHMEM_REMOTE_TRANSPORT; {hint}"
        )

    def require_atomics(self) -> None:
        """Skip unless atomics work. One pair without native ones sends those of the whole job through the network."""
        native = all(a.host == b.host and b.gpu in a.native_atomics for a, b in permutations(self.pes, 2))
        if not native and not all(pe.gdrcopy for pe in self.pes):
            raise Unavailable("needs native atomics between all PEs, or RDMA with GDRCopy, found neither")


def _counts(counter: Counter[str] | Counter[tuple[str, int]]) -> str:
    return " and ".join(map(str, counter.values()))
