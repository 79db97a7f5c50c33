"""NCCL between all hosts."""

from contextlib import closing

import pytest

from pytest_gpucomm import Group, NcclComm, Sweep, Topology
from pytest_gpucomm.calls.network_load import NetworkLoad, measure_bus_bandwidth
from pytest_gpucomm.calls.rounds import Rounds, all_gather_everywhere
from pytest_gpucomm.suite.builtin.nccl_adapter import NcclAdapter
from pytest_gpucomm.suite.selection import between_hosts, leaves_out_hosts, saturates
from pytest_gpucomm.transports.nccl.pairs import NcclPairs


def _run_in_pairs(rounds: Rounds, comm: NcclComm, group: Group) -> None:
    with closing(NcclPairs(comm, group, rounds.partners)) as pairs:
        rounds.run(pairs)


@between_hosts
@pytest.mark.gpu_ranks("all")
@pytest.mark.gpu_requires("nodes>=2")
class TestHosts:
    @leaves_out_hosts
    # The ranks are fresh because, in a shared NCCL log, other tests would report these connections as their own.
    @pytest.mark.gpu_ranks("all", fresh=True)
    def test_pairs(self, nccl_comm: NcclComm, gpu_group: Group, gpu_sweep: Sweep) -> None:
        """Each rank's messages reach its partners on other hosts."""
        _run_in_pairs(Rounds(gpu_group, gpu_sweep, "cuda"), nccl_comm, gpu_group)

    @saturates
    @leaves_out_hosts
    # NVLink between hosts is turned off, because the load would otherwise bypass the NICs.
    @pytest.mark.gpu_ranks("all", fresh=True, env={"NCCL_MNNVL_ENABLE": "0"})
    def test_load(self, nccl_comm: NcclComm, gpu_group: Group, gpu_sweep: Sweep, gpu_topology: Topology) -> None:
        """Every NIC delivers the right bytes while all rails are kept full in both directions."""
        _run_in_pairs(NetworkLoad(gpu_group, gpu_sweep, "cuda", gpu_topology), nccl_comm, gpu_group)

    def test_all_gather(self, nccl_comm: NcclComm, gpu_group: Group, gpu_sweep: Sweep) -> None:
        """Every rank of every host gets every rank's block."""
        all_gather_everywhere(NcclAdapter(nccl_comm), gpu_group, gpu_sweep, "cuda")

    @pytest.mark.parametrize("operation", ["all_reduce", "all_to_all"])
    def test_bus_bandwidth(self, nccl_comm: NcclComm, gpu_group: Group, gpu_sweep: Sweep, operation: str) -> None:
        """Large back-to-back collectives give correct results on all ranks. The test also measures their bandwidth."""
        measure_bus_bandwidth(NcclAdapter(nccl_comm), operation, gpu_group, gpu_sweep, "cuda")
