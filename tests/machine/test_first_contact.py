"""Cluster layouts on which a library would hang or fail although the hardware is sound, and the reverse."""

from types import SimpleNamespace

import pytest

from pytest_gpucomm.doctor.candidates import candidates_for
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.machine.topology import GpuInfo, Port, Topology
from pytest_gpucomm.plugin.fixtures.nccl import _require_usable_gpus
from pytest_gpucomm.ranks.launchers import host_list
from pytest_gpucomm.transports.nvshmem.layout import Layout, Pe


def host(layer="InfiniBand", **facts):
    gpus = [GpuInfo(index=index, uuid=f"GPU-{index}", gpudirect_rdma=True, **facts) for index in (0, 1)]
    return Topology(gpus=gpus, ports=[Port("nic", 1, layer, True)], nodes=2)


def test_nvshmem_fails_if_it_does_not_start_between_hosts_with_infiniband():
    with pytest.raises(RuntimeError, match="although every host has an active RDMA port"):
        Layout([Pe.here(name, 0, host()) for name in "ab"]).require_started([True, False])


@pytest.mark.parametrize(
    ("second", "skips"), [(("0", "GPU-0"), False), (("1", "GPU-1"), False), (("0", "GPU-1"), True)]
)
def test_nccl_skips_only_where_cgroups_hide_the_other_ranks_gpus(monkeypatch, second, skips):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    peers = SimpleNamespace(hosts="aab", allgather=lambda own: [own, (None, *second), (None, "0", "GPU-9")])
    if skips:
        with pytest.raises(Unavailable, match="cgroups hide them on a"):
            _require_usable_gpus(peers, host(), 0)
    else:
        _require_usable_gpus(peers, host(), 0)


def test_triage_has_the_cures_between_hosts():
    def names(library, machine):
        return {name for each in candidates_for([library], machine) for name in each.settings}

    cures = {"NCCL_SOCKET_IFNAME", "NCCL_IB_GID_INDEX", "NCCL_CROSS_NIC", "NCCL_MNNVL_ENABLE", "NCCL_NET_PLUGIN"}
    assert cures <= names("nccl", host("Ethernet", nvlink_domain="ab.1"))
    assert cures.isdisjoint(names("nccl", Topology(gpus=host().gpus)))
    assert "NVSHMEM_LIBFABRIC_PROVIDER" in names("nvshmem", host("Unknown")) - names("nvshmem", host())


@pytest.mark.parametrize(
    ("launcher", "listed"),
    [
        ("mpiexec -hosts a,b -n {n}", "a,b"),
        ("mpiexec --host a:8,b:8 --map-by node", "a:8,b:8"),
        ("mpiexec --hostfile /etc/mpi/hostfile", "/etc/mpi/hostfile"),
        ("srun --nodelist=gpu[1-2]", "gpu[1-2]"),
        ("srun -n {n}", "gpu[01-04]"),
    ],
)
def test_the_launchers_hosts_are_found(launcher, listed):
    assert host_list(launcher.split(), {"SLURM_JOB_NODELIST": "gpu[01-04]"}) == listed
