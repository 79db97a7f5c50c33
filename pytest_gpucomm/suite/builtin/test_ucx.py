"""UCX's tagged messages, active messages, puts and gets, between host and CUDA memory in every combination."""

from collections.abc import Iterable
from itertools import product

import pytest

from pytest_gpucomm import Group, Host, Payloads, Sweep, TransportSuite, UcxEndpoint
from pytest_gpucomm.suite.builtin.levels import transport_levels
from pytest_gpucomm.suite.builtin.ucx_adapter import ActiveMessages, UcxAdapter
from pytest_gpucomm.suite.selection import at_levels, only_tests
from pytest_gpucomm.units import KiB, MiB

MEMORIES = ["host", "cuda"]

# Sizes at which UCX changes its protocol: a shared-memory slot, a segment, and ucxx's rendezvous threshold.
_EDGES = {"quick": (8 * KiB,), "standard": (92, 100, 8 * KiB, 8256, 64 * KiB)}
_EDGES["full"] = (*_EDGES["standard"], 256 * KiB, 512 * KiB, 4 * MiB)
_NOT_AT_QUICK = ("test_alignment", "test_both_directions", "test_scattered_blocks", "test_buffer_reuse")


@pytest.mark.parametrize(("src_memory", "dst_memory"), list(product(MEMORIES, repeat=2)))
@transport_levels
@at_levels("full", tests=["test_long_run"], unless={"src_memory": "host", "dst_memory": "host"})
@at_levels("full", tests=["test_completion", "test_races"], unless={"src_memory": "cuda", "dst_memory": "cuda"})
class _UcxSuite(TransportSuite):
    adapter = UcxAdapter
    test_block_lists = test_notification = test_stream_order = test_huge = None  # type: ignore[assignment]

    def sizes(self, payloads: Payloads) -> Iterable[int]:
        return [*payloads.sizes(), *(edge + step for edge in _EDGES[payloads.level] for step in (-1, 0, 1))]

    @pytest.fixture
    def transport(self, ucx_endpoint: UcxEndpoint, gpu_group: Group) -> UcxAdapter:
        return self.adapter(ucx_endpoint, gpu_group)


@at_levels("full", tests=["test_sustained"], unless={"src_memory": "cuda", "dst_memory": "cuda"})
class TestTagged(_UcxSuite):
    operations = ("send",)
    ordered = True


@at_levels("standard", "full", tests=(*_NOT_AT_QUICK, "test_sustained"))
class _Unordered(_UcxSuite):
    """The operations for which UCX guarantees no order.

    At the quick level they run fewer tests, because `TestTagged` covers the rest.
    """

    test_order = None


@at_levels("full", tests=["test_sustained"])
class TestActive(_Unordered):
    adapter, operations = ActiveMessages, ("send",)


@at_levels("full", tests=["test_sustained"], unless={"src_memory": "cuda", "dst_memory": "cuda"})
class TestOneSided(_Unordered):
    operations = ("put", "get")


@pytest.mark.parametrize("memory", MEMORIES)
@only_tests("test_huge")
class TestHuge(TransportSuite):
    """Sizes and offsets do not wrap at 32 bits."""

    @pytest.fixture
    def transport(self, ucx_endpoint: UcxEndpoint, gpu_group: Group) -> UcxAdapter:
        return UcxAdapter(ucx_endpoint, gpu_group)


@at_levels("standard", "full")
@pytest.mark.gpu_ranks(3)
@pytest.mark.parametrize("memory", MEMORIES)
def test_every_peer(ucx_endpoint: UcxEndpoint, gpu_group: Group, gpu_sweep: Sweep, memory: str) -> None:
    """With messages from all peers in flight at once, each receive gets the message of the peer that it names."""
    peers = [ucx_endpoint.to(rank) for rank in range(gpu_group.size) if rank != gpu_group.rank]
    place = gpu_group.device if memory == "cuda" else Host()
    source, *targets = gpu_sweep.alloc(*[place] * gpu_group.size, sizes=[33, 64 * KiB - 1, 4 * MiB + 13], vary=True)
    for step in gpu_sweep:
        src, dsts = step.src(source), [step.dst(target) for target in targets]
        step.payload(gpu_group.rank).fill(src)
        requests = [peer.send(src, wait=False) for peer in peers]
        for peer, dst in zip(peers, dsts, strict=True):
            step.payload(peer.peer).poison(dst)
            requests.append(peer.recv(dst, wait=False))
        for request in requests:
            request.wait()
        for peer, dst in zip(peers, dsts, strict=True):
            step.check_received(step.payload(peer.peer), dst)
