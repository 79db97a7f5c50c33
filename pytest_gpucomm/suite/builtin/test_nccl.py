"""NCCL's sends and collectives, on the transports that NCCL chooses, and with its P2P transport off."""

from collections.abc import Iterator
from typing import ClassVar

import pytest

from pytest_gpucomm import NcclComm, TransportSuite
from pytest_gpucomm.suite.builtin.levels import collective_levels, transport_levels
from pytest_gpucomm.suite.builtin.nccl_adapter import NcclAdapter, NcclSuite
from pytest_gpucomm.suite.selection import at_levels, only_tests, without_peer_access

# Between two CPU sockets, NCCL would prefer a NIC to shared memory without NCCL_NET_DISABLE_INTRA.
NO_P2P = {"NCCL_P2P_DISABLE": "1", "NCCL_NET_DISABLE_INTRA": "1"}

_NOT_AT_QUICK = ("test_all_to_all_v", "test_broadcast", "test_reduce_scatter")
_SLOW = ("test_values", "test_lifetimes", "test_long_run", "test_races", "test_sustained")


@pytest.fixture
def comm(nccl_comm: NcclComm, p2p: str) -> Iterator[NcclComm]:
    yield nccl_comm
    direct = [transport for transport in nccl_comm.transports if transport.startswith("P2P")]
    assert p2p != "off" or not direct, f"NCCL used {direct[0]} although NCCL_P2P_DISABLE=1"


@collective_levels
class _Collectives(NcclSuite):
    @pytest.fixture
    def collectives(self, comm: NcclComm) -> NcclAdapter:
        return NcclAdapter(comm)


@pytest.mark.gpu_ranks([2, "gpus"])
@pytest.mark.parametrize("p2p", ["default"])
@at_levels("standard", "full", tests=_NOT_AT_QUICK)
class TestCollectives(_Collectives):
    """The collectives are correct on the transports that NCCL chooses."""


@without_peer_access
@at_levels("standard", "full")
@pytest.mark.gpu_ranks([2, "gpus"], env=NO_P2P)
@pytest.mark.parametrize("p2p", ["off"])
@at_levels("full", tests=(*_NOT_AT_QUICK, *_SLOW))
class TestCollectivesWithoutP2p(_Collectives):
    """The collectives are correct with NCCL's P2P transport off."""


@at_levels("full")
@pytest.mark.gpu_ranks(3)
class TestThreeRanks(NcclSuite):
    """The collectives are correct on a number of ranks that is not a power of two."""


@at_levels("standard", "full")
@pytest.mark.gpu_ranks(1)
@only_tests("test_all_reduce", "test_reduce_scatter", "test_reduce", "test_all_gather")
class TestOneRank(NcclSuite):
    """The collectives are correct on one rank, for which NCCL has separate code."""

    ops: ClassVar[tuple[str, ...]] = ("sum", "max", "min")


# NCCL before 2.29.7 fails this test. That library bug is no reason to drain a machine, so only `full` runs the test.
@at_levels("full")
class TestOneRankAverage(TestOneRank):
    """An average over one rank writes every element, including the last ones."""

    operations, ops = ("all_reduce", "reduce_scatter"), ("avg",)


@at_levels("standard", "full")
@pytest.mark.gpu_ranks(2)
@only_tests("test_values")
class TestValues(NcclSuite):
    """The all-reduce is correct over the whole range of values, in the dtypes that the other classes do not test."""

    operations = ("all_reduce",)
    dtypes = ("int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float64")


@transport_levels
class _SendRecv(TransportSuite):
    memory = "cuda"
    operations = ("send",)
    ordered = True

    @pytest.fixture
    def transport(self, comm: NcclComm) -> NcclAdapter:
        return NcclAdapter(comm)


@pytest.mark.parametrize("p2p", ["default"])
@at_levels("standard", "full", tests=["test_sustained"])
class TestSendRecv(_SendRecv):
    """Sends arrive in order on the transports that NCCL chooses."""


@without_peer_access
@at_levels("standard", "full")
@pytest.mark.gpu_ranks(2, env=NO_P2P)
@pytest.mark.parametrize("p2p", ["off"])
@at_levels("full", tests=_SLOW)
class TestSendRecvWithoutP2p(_SendRecv):
    """Sends arrive in order with NCCL's P2P transport off."""

    test_huge = None
