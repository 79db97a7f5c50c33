"""Cluster layouts on which a library would hang or fail although the hardware is sound, and the reverse."""

import ctypes
import re
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from pytest_gpucomm import Corruption, Gpu, Payloads, Sweep
from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.calls.promises import CollectivePromises
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.doctor.candidates import candidates_for
from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.machine.topology import GpuInfo, Port, Topology
from pytest_gpucomm.plugin.fixtures.nccl import _require_usable_gpus
from pytest_gpucomm.probe import nvml
from pytest_gpucomm.ranks.launchers import host_list
from pytest_gpucomm.sim.driver import SimDriver
from pytest_gpucomm.sim.machines import simulated_machine
from pytest_gpucomm.suite.builtin import test_nccl_algorithms as algorithms
from pytest_gpucomm.suite.builtin import test_nccl_nics as nccl_nics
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


@pytest.mark.parametrize(
    ("state", "cluster", "ready", "domain"),
    [(3, 7, True, "07" + "00" * 15 + ".5"), (3, 0, True, None), (2, 7, False, None)],
)
def test_a_gpus_nvlink_fabric_is_read_as_nccl_reads_it(monkeypatch, state, cluster, ready, domain):
    def fabric_info(handle, pointer):
        pointer._obj.state, pointer._obj.cliqueId = state, 5
        ctypes.memset(pointer, cluster, 1)  # The structure starts with the cluster's UUID.
        return 0

    monkeypatch.setattr(nvml.pynvml, "nvmlDeviceGetGpuFabricInfo", fabric_info)
    nvml._add_fabric(gpu := GpuInfo(index=0), None)
    assert (gpu.fabric_ready, gpu.nvlink_domain) == (ready, domain)


def test_the_ll_protocol_is_not_forced_on_efa():
    check = partial(algorithms.TestLowLatency._unless_on_efa.__wrapped__, None)
    group = SimpleNamespace(hosts="ab", allgather=lambda own: [own, own])
    check(host(), group)
    with pytest.raises(Unavailable, match="found EFA"):
        check(host("Unknown"), group)


@pytest.mark.parametrize(("rank", "calls"), [(0, ["send", "recv"]), (1, ["recv"])])
def test_both_gpus_check_what_they_receive_through_a_nic(rank, calls):
    made = []
    with closing(Gpu(SimDriver(simulated_machine("pcie-2")), rank)) as gpu:
        comm = SimpleNamespace(rank=rank, device=gpu)
        comm.send, comm.recv = lambda *_: made.append("send"), lambda *_: made.append("recv")  # Nothing arrives.
        with pytest.raises(Corruption, match="the poison is still there"):
            nccl_nics.test_through_nic(comm, None, None, Sweep(Payloads(1, "quick", rank, 2)), host().ports[0])
    assert list(dict.fromkeys(made)) == calls


def test_a_suite_skips_a_dtype_that_cannot_hold_the_sum_of_so_many_ranks():
    def unit(dtype, ranks):
        payloads = Payloads(1, "full", 0, ranks)
        return Workload(CollectivePromises(), COLLECTIVES["all_reduce"], ranks, payloads, [4096], dtype).unit

    assert (unit("bfloat16", 256), unit("float32", 1024)) == (2, 4)
    with pytest.raises(Unavailable, match="a sum over 264 ranks cannot be exact in bfloat16"):
        unit("bfloat16", 264)


def test_the_kubernetes_recipe_gives_nccl_shared_and_locked_memory():
    recipe = (Path(__file__).parents[2] / "docs/reference/clusters.md").read_text().partition("    Worker:")[2]
    volume = re.search(r"volumeMounts: \[\{name: (\w+), mountPath: /dev/shm\}\]", recipe)[1]
    assert f"volumes: [{{name: {volume}, emptyDir: {{medium: Memory}}}}]" in recipe and "add: [IPC_LOCK]" in recipe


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
