"""NCCL's collectives under each protocol and algorithm that it offers, and on either side of 4 GiB.

LL128 is never forced. That would skip NCCL's own check of the hardware, and can corrupt data on a healthy machine.
"""

import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, TypeVar

import pytest

from pytest_gpucomm import Group, NcclComm, Payloads, Stream, Topology, Unavailable
from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.suite.builtin.nccl_adapter import NcclAdapter, NcclSuite
from pytest_gpucomm.suite.selection import at_levels, only_tests
from pytest_gpucomm.units import GiB, KiB

_INVALID_USAGE = 5  # a ncclResult_t
_FIRST_TO_REFUSE = (2, 24)  # Older releases silently use the ring when a forced algorithm is unavailable.
_SETTINGS = ("NCCL_ALGO", "NCCL_PROTO")
_NO_TUNER = {"NCCL_TUNER_PLUGIN": "none"}  # A tuner may overrule the settings.

_Suite = TypeVar("_Suite", bound=type)

# The skip reason for each operation and dtype that NCCL has refused in this process, whose settings never change. A
# skip after a refused call forces a new communicator, which is slow. So later tests skip before they request one.
_refusals: dict[tuple[str, str | None], str] = {}


def under(**setting: str) -> Callable[[_Suite], _Suite]:
    """Run a class at `full`, on 2 ranks and on all, with these settings."""
    return lambda suite: at_levels("full")(pytest.mark.gpu_ranks([2, "all"], env=setting | _NO_TUNER)(suite))


class ForcedAdapter(NcclAdapter):
    """Skips the test if NCCL has no algorithm for a call under the forced settings.

    All ranks share NCCL's table of algorithms, so they all skip together.
    """

    def _queue(self, operation: str, *arguments: Any) -> Stream:
        try:
            return super()._queue(operation, *arguments)
        except RuntimeError as error:
            log = self.comm.log
            if getattr(error, "status", None) != _INVALID_USAGE or (log and not log.found_no_algorithm()):
                raise
        settings = " and ".join(f"{name}={os.environ[name]}" for name in _SETTINGS if name in os.environ)
        reason = f"needs NCCL to offer {settings} for this call on these ranks, found that it does not"
        _refusals[operation, arguments[2] if COLLECTIVES[operation].reduces else None] = reason
        raise Unavailable(reason)


class _Forced(NcclSuite):
    forced: ClassVar[str]  # as NCCL's log names it

    # NCCL's sends ignore both settings, and so does all-to-all, which is made of sends.
    operations: ClassVar[tuple[str, ...]] = ("all_gather", "broadcast", "all_reduce", "reduce_scatter")
    test_mixed = None  # type: ignore[assignment]  # A setting may apply to only some of the operations.

    @pytest.fixture(autouse=True)
    def _unless_refused(self, operation: str, dtype: str | None) -> None:
        if reason := _refusals.get((operation, dtype)):
            raise Unavailable(reason)

    @pytest.fixture
    def collectives(self, nccl_comm: NcclComm) -> Iterator[NcclAdapter]:
        if nccl_comm.version < _FIRST_TO_REFUSE and self.forced not in ("LL", "SIMPLE", "RING"):
            found = ".".join(map(str, nccl_comm.version))
            raise Unavailable(f"needs NCCL 2.24 or later, which refuses an algorithm that it lacks, found {found}")
        yield ForcedAdapter(nccl_comm)
        others = [choice for choice in nccl_comm.log.choices() if self.forced not in choice] if nccl_comm.log else []
        assert not others, f"NCCL chose {'/'.join(others[0])} although it was told to use {self.forced}"


@under(NCCL_PROTO="LL")
class TestLowLatency(_Forced):
    """The collectives are correct under the LL protocol, which sends a flag with every four bytes."""

    forced = "LL"
    max_size = "16MiB"  # LL is meant for small messages. Larger messages take minutes over sockets.

    @pytest.fixture(autouse=True)
    def _unless_on_efa(self, gpu_topology: Topology, gpu_group: Group) -> None:
        """Skip on EFA, which may deliver bytes out of order. EFA's plugin normally disables LL, but not if forced."""
        if len(set(gpu_group.hosts)) > 1 and any(gpu_group.allgather(any(port.is_efa for port in gpu_topology.ports))):
            raise Unavailable("needs a network that delivers bytes in order, found EFA")


@under(NCCL_PROTO="Simple")
class TestSimple(_Forced):
    """The collectives are correct under the Simple protocol, which fences each chunk."""

    forced = "SIMPLE"


@under(NCCL_ALGO="Ring")
class TestRing(_Forced):
    """The collectives are correct with the ring algorithm."""

    forced = "RING"


@under(NCCL_ALGO="Tree")
class TestTree(_Forced):
    """The all-reduce is correct with the tree algorithm."""

    forced = "TREE"
    operations = ("all_reduce",)


@under(NCCL_ALGO="PAT", NCCL_MULTI_RANK_GPU_ENABLE="0")  # Ranks that share a GPU then pose as separate hosts.
class TestPat(_Forced):
    """All-gather and reduce-scatter are correct with parallel aggregated trees, which need one rank on each host."""

    forced = "PAT"
    operations = ("all_gather", "reduce_scatter")


class _Offloaded(_Forced):
    operations: ClassVar[tuple[str, ...]] = ("all_gather", "all_reduce", "reduce_scatter")
    ops = ("sum",)  # NVSwitch has no max or min in float32.
    test_values = None  # type: ignore[assignment]  # A switch's rounding is not specified.


@under(NCCL_ALGO="NVLS")
class TestNvls(_Offloaded):
    """The collectives are correct with NVLS, in which NVSwitch performs the multicast and the reduction."""

    forced = "NVLS"


@at_levels("standard", "full")
@pytest.mark.gpu_requires("nvswitch")
@pytest.mark.gpu_ranks("gpus", env={"NCCL_ALGO": "NVLS"} | _NO_TUNER)
@only_tests("test_all_reduce")
class TestNvlsOnOneHost(_Offloaded):
    """The all-reduce is correct with NVLS over all of a host's GPUs, as most training jobs use it."""

    forced = "NVLS"


@under(NCCL_ALGO="NVLSTree")
class TestNvlsTree(_Offloaded):
    """The all-reduce is correct with NVLS within hosts and trees between hosts."""

    forced = "NVLS_TREE"
    operations = ("all_reduce",)


@under(NCCL_ALGO="CollNetDirect")
class TestCollNetDirect(_Offloaded):
    """The collectives are correct when the network does the reduction and a host's GPUs exchange data directly."""

    forced = "COLLNET_DIRECT"


@under(NCCL_ALGO="CollNetChain")
class TestCollNetChain(_Offloaded):
    """The all-reduce is correct when the network does the reduction and a host's GPUs form a chain."""

    forced = "COLLNET_CHAIN"
    operations = ("all_reduce",)


@at_levels("full")
@pytest.mark.gpu_ranks([2, "gpus"])
@only_tests("test_all_gather", "test_all_reduce")
class TestHuge(NcclSuite):
    """Counts and offsets do not wrap at 32 bits."""

    operations = ("all_gather", "all_reduce")
    dtypes = ("int8",)  # so that the count of elements crosses 2**32 too
    ops = ("sum",)

    def sizes(self, payloads: Payloads) -> list[int]:
        # Even when rounded up to whole blocks, one size is below 4 GiB and the other is above.
        return [4 * GiB - 4 * KiB - 1, 4 * GiB + 4 * KiB + 3]
