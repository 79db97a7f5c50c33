"""Checks of a machine's GPUs, links and RDMA ports, whether detected or pasted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import combinations

from pytest_gpucomm.doctor.alerts import Alert, found
from pytest_gpucomm.machine.nics import main_fabric, rail_ports, slow_ports
from pytest_gpucomm.machine.nvlinks import SUPERCHIPS, is_named, missing_nvlinks, nvlinks_without_peer_access
from pytest_gpucomm.machine.topology import WINDOWS, GpuInfo, Port, Topology, nvlink_count
from pytest_gpucomm.results.remedies import assignments
from pytest_gpucomm.units import counted

_PORT_SETTINGS = {"NVSHMEM_HCA_LIST", "NCCL_IB_HCA", "UCX_NET_DEVICES"}
# Link counts are compared only if some pair has at least this many. Older boards connect their pairs unevenly by
# design, with one to three links.
_MIN_NVLINKS_TO_COMPARE = 4
_P2P_REFUSALS = {
    "CNS": "the chipset does not support it",
    "GNS": "the GPU does not support it",
    "TNS": "the topology does not support it",
    "DR": "a registry key disables it",
}


def check_machine(machine: Topology) -> Iterator[Alert]:
    """Yield an alert for each fault in the ports, the links and the GPUs' modes."""
    yield from _check_ports(machine)
    without_p2p = [(a, b) for a, b in machine.pairs() if machine.can_access(a, b) is False]
    on_nvlink = nvlinks_without_peer_access(machine)
    evidence = {
        "rdma-port-slow": list(slow_ports([machine])),
        "nvlink-down": list(down_nvlinks(machine.gpus)) or list(_uneven_nvlinks(machine)),
        "wddm": [
            f"GPU {gpu.index} is under WDDM"
            for gpu in machine.gpus
            if gpu.driver_model == "WDDM" and machine.system == WINDOWS  # WSL sees no GPU in TCC mode.
        ],
        "nvlink-without-p2p": _p2p(machine, on_nvlink),
        "no-p2p": _p2p(machine, [pair for pair in without_p2p if pair not in on_nvlink]),
        "pcie-narrow": [
            f"GPU {gpu.index} runs at x{gpu.pcie_width}, and could run at x{gpu.pcie_max_width}"
            for gpu in machine.gpus
            if 0 < (gpu.pcie_width or 0) < (gpu.pcie_max_width or 0) and not is_named(gpu, SUPERCHIPS)
        ],
        "compute-mode": [
            f"GPU {gpu.index} is in compute mode {gpu.compute_mode}"
            for gpu in machine.gpus
            if gpu.compute_mode not in (None, "default")
        ],
        "mig": [f"GPU {gpu.index} is a MIG instance" for gpu in machine.gpus if gpu.mig],
    }
    yield from (found(rule_id, lines) for rule_id, lines in evidence.items() if lines)


def down_nvlinks(gpus: list[GpuInfo]) -> Iterator[str]:
    """Describe each GPU with NVLinks down."""
    return (f"GPU {gpu} has {active} of its {expected} NVLinks up" for gpu, active, expected in missing_nvlinks(gpus))


def _uneven_nvlinks(machine: Topology) -> Iterator[str]:
    """Describe each GPU that has fewer NVLinks than the others. A pasted table shows a failed link only this way."""
    if any(gpu.nvlinks_total is not None for gpu in machine.gpus):
        return
    indices = [gpu.index for gpu in machine.gpus]
    best = {a: max(nvlink_count(machine.link(a, b)) for b in indices) for a in indices}
    most = max(best.values(), default=0)
    linked = [a for a in indices if best[a]]
    is_mesh = len(linked) > 2 and all(nvlink_count(machine.link(a, b)) for a, b in combinations(linked, 2))
    for index, count in best.items():
        if most >= _MIN_NVLINKS_TO_COMPARE and count < most and (count or is_mesh):
            yield f"GPU {index} has at most {counted(count, 'NVLink')} to another GPU, where others have {most}"


def _p2p(machine: Topology, directions: list[tuple[int, int]]) -> list[str]:
    """Describe why peer access is refused in these directions, with one line for each status."""
    by_status: dict[str, dict[str, None]] = defaultdict(dict)
    for a, b in directions:
        by_status[machine.p2p_status(a, b)][f"{min(a, b)}-{max(a, b)}"] = None
    return [
        f"{status} ({_P2P_REFUSALS.get(status, 'not supported')}) for {counted(len(pairs), 'pair')}: "
        + ", ".join(list(pairs)[:12])
        + (", ..." if len(pairs) > 12 else "")
        for status, pairs in by_status.items()
    ]


def _names(ports: Iterable[Port]) -> list[str]:
    return [port.name for port in ports]


def _check_ports(machine: Topology) -> Iterator[Alert]:
    def described(ports: list[Port], state: str) -> list[str]:
        layers = dict.fromkeys(port.link_layer for port in ports)
        return [f"{state} {layer}: {', '.join(_names(p for p in ports if p.link_layer == layer))}" for layer in layers]

    active = [port for port in machine.ports if port.active]
    inactive = [port for port in machine.ports if not port.active]
    if not active:
        if inactive:
            yield found("rdma-no-active-port", described(inactive, "inactive"))
        return
    link_layer, settings = _chosen_ports(machine)[0].link_layer, assignments(port_settings(machine))
    is_chosen = machine.settings.keys() >= _PORT_SETTINGS
    if any(port.link_layer != link_layer for port in active) and not is_chosen:
        yield found("rdma-mixed-ports", described(active, "active"), fabric=link_layer, settings=settings)
    if down := [port for port in inactive if port.link_layer == link_layer]:
        yield found("rdma-port-down", described(down, "inactive"), settings=settings)
    if spare := [port for port in inactive if port.link_layer != link_layer]:
        yield found("rdma-spare-port", described(spare, "inactive"))


def _chosen_ports(machine: Topology) -> list[Port]:
    """Return the active rail ports, or if there are none, the active ports of the main fabric."""
    return [port for port in rail_ports(machine) if port.active] or [p for p in main_fabric(machine) if p.active]


def port_settings(machine: Topology) -> dict[str, str]:
    """Return the variables that restrict each library to the active ports of the machine's main fabric.

    NVSHMEM deals the listed ports to its PEs in turn, so a storage port in the list would take a rail's place.
    """
    every, chosen = machine.ports, _chosen_ports(machine)
    names, devices = ",".join(_names(chosen)), tuple({port.device for port in chosen})
    # NCCL treats each name as a prefix, so mlx5_1 would also select mlx5_10. A leading "=" makes it match exactly.
    exact = "=" if any(port.device.startswith(devices) and port.device not in devices for port in every) else ""
    return {
        "NVSHMEM_ENABLE_NIC_PE_MAPPING": "1",
        "NVSHMEM_HCA_LIST": names,
        "NCCL_IB_HCA": exact + names,
        "UCX_NET_DEVICES": names,
    }
