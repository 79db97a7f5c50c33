"""UCX between all hosts. A rank connects only to those that it exchanges messages with."""

import pytest

from pytest_gpucomm import Group, Sweep, Topology, UcxEndpoint
from pytest_gpucomm.calls.network_load import NetworkLoad
from pytest_gpucomm.calls.rounds import Rounds, all_gather_everywhere
from pytest_gpucomm.suite.builtin.nics import is_fastest_memory
from pytest_gpucomm.suite.builtin.ucx_adapter import UcxAdapter
from pytest_gpucomm.suite.selection import between_hosts, leaves_out_hosts, only_where, saturates


@between_hosts
@pytest.mark.gpu_ranks("all", env={"UCX_TCP_CONN_NB": "y"})  # Otherwise connecting to a silent host would block.
@pytest.mark.gpu_requires("nodes>=2")
@pytest.mark.ucx_options(connect="on_demand", nearest_nic=True)
@pytest.mark.parametrize("memory", ["host", "cuda"])
class TestHosts:
    @leaves_out_hosts
    def test_pairs(self, ucx_endpoint: UcxEndpoint, gpu_group: Group, gpu_sweep: Sweep, memory: str) -> None:
        """Each rank's messages reach its partners on other hosts."""
        Rounds(gpu_group, gpu_sweep, memory).run(UcxAdapter(ucx_endpoint, gpu_group))

    @saturates
    @leaves_out_hosts
    @only_where(is_fastest_memory)
    def test_load(
        self, ucx_endpoint: UcxEndpoint, gpu_group: Group, gpu_sweep: Sweep, gpu_topology: Topology, memory: str
    ) -> None:
        """Every NIC delivers the right bytes while all rails are kept full in both directions."""
        NetworkLoad(gpu_group, gpu_sweep, memory, gpu_topology).run(UcxAdapter(ucx_endpoint, gpu_group))

    def test_all_gather(self, ucx_endpoint: UcxEndpoint, gpu_group: Group, gpu_sweep: Sweep, memory: str) -> None:
        """Every rank gets the block of every rank on its rail, passed on around a ring."""
        all_gather_everywhere(UcxAdapter(ucx_endpoint, gpu_group), gpu_group, gpu_sweep, memory, by_rail=True)
