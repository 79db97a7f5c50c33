"""How RDMA ports compare: which are the rails, which is nearest to a GPU, and which run at a low rate."""

from collections.abc import Iterator, Sequence

from pytest_gpucomm.machine.topology import Port, Topology

# Distances beyond any count of PCI hops, for devices that share no host bridge.
SAME_NUMA_NODE, ELSEWHERE = 100, 200


def rail_ports(machine: Topology) -> list[Port]:
    """Return the ports of the GPUs' network, active or not, in the order of their GPUs.

    A rail port is a port that is the nearest one to some GPU in the PCI tree. That leaves out the ports for storage and
    management, which are attached to a CPU. Ports that are down count too, since otherwise a storage port would take a
    dead rail's place.
    """
    if not (ports := main_fabric(machine)):
        return []
    lost = gpus_without_nic(machine)
    gpus = [gpu for gpu in machine.gpus if gpu.index not in lost]
    nearest = {port.name: port for gpu in gpus for port in _nearest(ports, gpu.nic_distances)}
    return list(nearest.values()) or ports


def gpus_without_nic(machine: Topology) -> list[int]:
    """Return the GPUs that seem to have lost their NIC: unlike most GPUs, they have no port in their PCI tree."""
    devices = [port.device for port in main_fabric(machine)]
    far = [
        gpu.index
        for gpu in machine.gpus
        if all(gpu.nic_distances.get(device, ELSEWHERE) >= SAME_NUMA_NODE for device in devices)
    ]
    return far if 3 * len(far) < len(machine.gpus) else []


def dead_rails(machine: Topology) -> list[Port]:
    """Return the nearest rail ports of each GPU whose nearest rail ports are all down."""
    rails = rail_ports(machine)
    of_gpus = (_nearest(rails, gpu.nic_distances) for gpu in machine.gpus if rails)
    return list({port.name: port for own in of_gpus if not any(p.active for p in own) for port in own}.values())


def ports_of_layer(machine: Topology, link_layer: str) -> list[Port]:
    """Return the ports that a condition such as `infiniband>=8` counts. Storage ports do not stand in for rails."""
    rails = [port for port in rail_ports(machine) if port.link_layer == link_layer]
    return rails or [port for port in machine.ports if port.link_layer == link_layer]


def main_fabric(machine: Topology) -> list[Port]:
    """Return the ports of the link layer that shares a PCI tree with the most GPUs.

    Between equals, the layer whose active ports have the highest total rate is chosen, and then InfiniBand.
    """

    def claim(layer: str) -> tuple[int, float, bool]:
        own = [port for port in machine.ports if port.link_layer == layer]
        beside = [
            gpu
            for gpu in machine.gpus
            for port in _nearest(machine.ports, gpu.nic_distances)
            if port in own and gpu.nic_distances.get(port.device, ELSEWHERE) < SAME_NUMA_NODE
        ]
        return (
            len({gpu.index for gpu in beside}),
            sum(port.rate or 1 for port in own if port.active),
            layer == "InfiniBand",
        )

    layers = dict.fromkeys(port.link_layer for port in machine.ports if port.active)
    chosen = max(layers or [port.link_layer for port in machine.ports], key=claim, default=None)
    return [port for port in machine.ports if port.link_layer == chosen]


def nearest_port(machine: Topology, gpu: int | None, turn: int = 0) -> str | None:
    """Return the active rail port nearest to a GPU, such as `mlx5_0:1`, or None if the machine has none.

    If several GPUs have the same nearest ports, the ports are assigned to those GPUs round-robin. A rank without a GPU
    takes the port of GPU number `turn`, so that the rank stays on its rail. For a rank that sees only one GPU, `turn`
    chooses among the ports of that GPU.
    """
    ports = [port for port in rail_ports(machine) if port.active and machine.verbs_devices is not False]
    if not ports:
        return None
    nearest = {each.index: _nearest(ports, each.nic_distances) for each in machine.gpus}
    if gpu is None and nearest:
        gpu = list(nearest)[turn % len(nearest)]
    if gpu is not None:
        ports = nearest[gpu]
        if len(nearest) > 1:
            turn = [index for index, theirs in nearest.items() if theirs == ports].index(gpu)
    return ports[turn % len(ports)].name


def gpu_count(machine: Topology) -> int:
    """Return the number of GPUs that a test can use."""
    return 0 if machine.problem else len(machine.gpus)


def gpu_rails(machines: Sequence[Topology]) -> list[list[int]]:
    """Return the rail of each GPU of each machine. A machine without GPUs is on the first rail.

    The rails are numbered like the GPUs of the largest machine. When a machine loses a GPU, its later GPUs get lower
    numbers but stay on their rails. So the GPUs of a smaller machine are matched by the names of their nearest ports.
    """
    most = max(map(gpu_count, machines))
    reference = _port_names(next(machine for machine in machines if gpu_count(machine) == most))

    def rails(machine: Topology) -> list[int]:
        count = gpu_count(machine)
        names = _port_names(machine) if 0 < count < most else []
        later = enumerate(reference)  # The iterator is shared, so the matched rails increase.
        matched = [next((rail for rail, each in later if each == own), -1) for own in names]
        return matched if matched and -1 not in matched else list(range(max(count, 1)))

    return list(map(rails, machines))


def _port_names(machine: Topology) -> list[list[str]]:
    """Return the names of each GPU's nearest rail ports, whether they are active or not."""
    ports = rail_ports(machine)
    return [[port.name for port in _nearest(ports, gpu.nic_distances)] for gpu in machine.gpus if ports]


def nearest_gpus(machine: Topology, port: Port) -> list[int]:
    """Return the GPUs in the order of their distance from a port."""
    return [gpu.index for gpu in sorted(machine.gpus, key=lambda gpu: gpu.nic_distances.get(port.device, ELSEWHERE))]


def slow_ports(machines: Sequence[Topology]) -> Iterator[str]:
    """Describe each active port that is slower than another of its adapter model and link layer."""
    ports = [(each.hostname, port) for each in machines for port in each.ports if port.active and port.model]
    fastest: dict[tuple[str | None, str], float] = {}
    for _, port in ports:
        fastest[port.model, port.link_layer] = max(port.rate or 0, fastest.get((port.model, port.link_layer), 0))
    for host, port in ports:
        if port.rate and port.rate < (best := fastest[port.model, port.link_layer]):
            where = f" on {host}" if len(machines) > 1 else ""
            yield f"{port.name}{where} runs at {port.rate:g} Gb/s where another of its model runs at {best:g}"


def _nearest(ports: list[Port], distances: dict[str, int]) -> list[Port]:
    least = min(distances.get(port.device, ELSEWHERE) for port in ports)
    return [port for port in ports if distances.get(port.device, ELSEWHERE) == least]
