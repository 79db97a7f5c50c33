"""Rails and storage NICs, from a made-up /sys of a DGX H100."""

import pytest

from pytest_gpucomm.doctor.machine import port_settings
from pytest_gpucomm.machine.conditions import parse_conditions, unmet
from pytest_gpucomm.machine.nics import gpu_rails, nearest_port, rail_ports
from pytest_gpucomm.machine.topology import GpuInfo, Topology
from pytest_gpucomm.machine.views import renumbered
from pytest_gpucomm.probe import sysfs
from pytest_gpucomm.results.judge.network import cluster_problems
from pytest_gpucomm.results.record import Report

RAILS = [f"mlx5_{number}:1" for number in (0, 3, 4, 5, 6, 9, 10, 11)]
OTHERS = {"mlx5_1": "InfiniBand", "mlx5_2": "Ethernet", "mlx5_7": "InfiniBand", "mlx5_8": "Ethernet"}


def dgx(root, layer="InfiniBand", down=()):
    """Each GPU shares a PCIe switch with its rail's NIC. Each CPU has a card for storage and management."""

    def device(path, link, node):
        (folder := root / "sys/devices" / path).mkdir(parents=True)
        (folder / "numa_node").write_text(f"{node}\n")
        (root / "sys" / link).parent.mkdir(parents=True, exist_ok=True)
        (root / "sys" / link).symlink_to(folder)

    def nic(name, path, node, layer):
        device(path, f"class/infiniband/{name}/device", node)
        (port := root / "sys/class/infiniband" / name / "ports/1").mkdir(parents=True)
        (port / "link_layer").write_text(f"{layer}\n")
        (port / "state").write_text("1: DOWN\n" if f"{name}:1" in down else "4: ACTIVE\n")

    machine = Topology()
    for index, rail in enumerate(RAILS):
        switch = f"pci0000:{index}0/0000:{index}0:01.0/0000:{index}1:00.0"
        machine.gpus.append(GpuInfo(index=index, pci_bus_id=(address := f"0000:{index}b:00.0")))
        device(f"{switch}/0000:{index}2:02.0/0000:{index}9:00.0/{address}", f"bus/pci/devices/{address}", index // 4)
        nic(rail[:-2], f"{switch}/0000:{index}2:00.0/0000:{index}8:00.0", index // 4, layer)
    for number, (name, own_layer) in enumerate(OTHERS.items()):
        nic(name, f"pci0000:a{number // 2}/0000:a{number // 2}:01.0/0000:b0:00.{number}", number // 2, own_layer)
    (root / "dev/infiniband/uverbs0").mkdir(parents=True)
    sysfs.add_host_facts(machine, root)
    sysfs.add_pci_facts(machine, root)
    return machine


@pytest.mark.parametrize("layer", ["InfiniBand", "Ethernet"])
def test_each_gpu_gets_its_own_rail_and_so_does_each_rank_on_host_memory(tmp_path, layer):
    machine = dgx(tmp_path, layer)
    assert [port.name for port in rail_ports(machine)] == RAILS
    assert [nearest_port(machine, gpu) for gpu in range(8)] == RAILS
    assert [nearest_port(machine, None, rank) for rank in range(8)] == RAILS
    assert port_settings(machine)["NVSHMEM_HCA_LIST"] == ",".join(RAILS)


def test_a_storage_port_never_stands_in_for_a_rail_that_is_down(tmp_path):
    machine = dgx(tmp_path, down=["mlx5_6:1"])
    taken = [nearest_port(machine, gpu) for gpu in range(8)]
    assert taken[:4] + taken[5:] == RAILS[:4] + RAILS[5:] and taken[4] in RAILS[5:]
    assert [port.name for port in rail_ports(machine) if not port.active] == ["mlx5_6:1"]


def test_the_gpus_after_a_lost_one_stay_on_their_rails(tmp_path):
    whole = dgx(tmp_path / "a", down=["mlx5_9:1"])
    without_gpu_2 = renumbered(dgx(tmp_path / "b"), {old: new for new, old in enumerate([0, 1, 3, 4, 5, 6, 7])})
    assert gpu_rails([without_gpu_2, whole, Topology()]) == [[0, 1, 3, 4, 5, 6, 7], list(range(8)), [0]]


def test_active_ports_can_be_counted(tmp_path):
    conditions = parse_conditions("infiniband>=8,roce>=2,infiniband,not roce>=3")
    assert unmet(conditions, dgx(tmp_path, down=RAILS[2:]), every_pair=True) == [
        "needs infiniband>=8, found 2 active InfiniBand RDMA ports"
    ]


def test_an_ethernet_port_counts_how_often_it_lost_its_carrier(tmp_path):
    dgx(tmp_path, "Ethernet")
    (interface := tmp_path / "sys/class/infiniband/mlx5_3/device/net/eth3").mkdir(parents=True)
    (interface / "carrier_down_count").write_text("4\n")
    (total,) = next(sysfs.port_counters(tmp_path)).totals
    assert (total.port, total.name, total.count) == ("mlx5_3:1", "link_downed", 4)


def judged(*machines):
    for number, machine in enumerate(machines):
        machine.hostname = f"h{number}"
    report = Report(
        simulated=False, verdict="pass", machine=machines[0], other_machines=list(machines[1:]), hosts=3, results=[]
    )
    return [(each.severity, each.hosts, each.nic) for each in cluster_problems(report)]


def test_a_nic_that_fell_off_the_bus_fails_its_host(tmp_path):
    machines = [dgx(tmp_path / name) for name in "abc"]
    machines[1].ports = [port for port in machines[1].ports if port.device != "mlx5_6"]
    assert judged(*machines) == [("fail", ["h1"], "")] and nearest_port(machines[1], 4) in RAILS


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [("ab", [("fail", ["h0"], "mlx5_6:1"), ("fail", ["h1"], "mlx5_6:1")]), ("abc", [("warning", [], "mlx5_6:1")])],
)
def test_a_rail_that_is_down_on_most_hosts_is_named(tmp_path, hosts, expected):
    assert judged(*(dgx(tmp_path / name, down=["mlx5_6:1"] * (name in hosts)) for name in "abc")) == expected


def test_a_port_that_is_active_on_another_host_must_not_be_down(tmp_path):
    machines = [dgx(tmp_path / name, down=[name]) for name in RAILS[:3]]
    assert judged(*machines) == [("fail", [f"h{number}"], RAILS[number]) for number in range(3)]


def test_a_host_that_lost_a_gpu_still_needs_its_rails(tmp_path):
    odd = renumbered(dgx(tmp_path / "a", down=RAILS[:2]), {gpu: gpu for gpu in range(7)})
    found = judged(odd, dgx(tmp_path / "b"), dgx(tmp_path / "c"))
    assert found == [("warning", ["h0"], ""), ("fail", ["h0"], "mlx5_0:1, mlx5_3:1")]


def test_a_nic_that_most_hosts_have_lost_fails_them(tmp_path):
    machines = [dgx(tmp_path / name) for name in "abc"]
    for machine in machines[:2]:
        machine.ports = [port for port in machine.ports if port.device != "mlx5_6"]
    assert judged(*machines) == [("fail", ["h0"], ""), ("fail", ["h1"], "")]
