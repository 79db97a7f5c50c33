"""Pairs of GPUs on the simulator, and what it refuses."""

import pytest

from pytest_gpucomm import BadInput, CudaError, Gpu, GpuPair, Payload, Unavailable
from pytest_gpucomm.device.kernels import copy_bytes
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.machine.topology import GpuInfo, Topology
from pytest_gpucomm.sim.driver import SimDriver
from pytest_gpucomm.sim.machines import simulated_machine

DATA = Payload()


def pair_on(machine, src=0, dst=1, driver=None):
    topology = simulated_machine(machine) if isinstance(machine, str) else machine
    driver = driver or SimDriver(topology)
    return GpuPair(Gpu(driver, src, topology), Gpu(driver, dst, topology), topology)


@pytest.fixture
def pair():
    return pair_on("pcie-2")


def test_peer_access_sets_both_directions_and_restores_them(pair):
    enabled = pair.src.driver.peer_access
    enabled.add((1, 0))  # as CuPy would, behind the pair's back
    for state, expected in {"off": set(), "src_to_dst": {(0, 1)}, "both": {(0, 1), (1, 0)}}.items():
        with pair.peer_access(state):
            assert enabled == expected
        assert enabled == {(1, 0)}


@pytest.mark.parametrize(
    ("via", "state", "needed"),
    [("push", "dst_to_src", "src_to_dst"), ("cupy", "off", "src_to_dst"), ("pull", "src_to_dst", "dst_to_src")],
)
def test_a_copy_without_its_access_launches_nothing(pair, via, state, needed):
    src, dst = pair.src.alloc(64), pair.dst.alloc(64)
    DATA.poison(dst)
    with pytest.raises(BadInput, match=needed):
        pair.copy(dst, src, via=via)
    with pair.peer_access(state), pytest.raises(BadInput, match=needed):
        pair.copy(dst, src, via=via)
    DATA.check_untouched(dst)
    assert not pair.src.driver.peer_access


def test_queued_kernels_keep_the_access_that_they_were_launched_in(pair, monkeypatch):
    src, dst, stream = pair.src.alloc(64), pair.dst.alloc(64), pair.src.stream()
    DATA.fill(src)
    pair.src.driver.enable_peer_access(0, 1)
    with monkeypatch.context() as patch:
        patch.delattr(SimDriver, "disable_peer_access")
        pair.copy(dst, src, via="push", stream=stream)
    with pair.peer_access("off"):
        pair.synchronize()
        DATA.check(dst)


def test_a_copy_back_sees_the_access_from_its_own_source(pair):
    src, dst = pair.dst.alloc(64), pair.src.alloc(64)
    with pair.peer_access("dst_to_src"):
        pair.copy(dst, src, via="push")
    assert provenance.arrivals(dst)[0][:5] == (1, 0, "push", "src_to_dst", True)


def test_bad_copies_are_refused(pair):
    src, dst = pair.src.alloc(64), pair.dst.alloc(64)
    for arguments, options, message in [
        ((dst[:8], src), {}, "the source has 64 B, but the destination has 8 B"),
        ((src, src), {}, "copies between its two GPUs"),
        ((dst, src), {"via": "dma"}, "choose memcpy, memcpy_async"),
        ((dst, src), {"stream": pair.dst.stream()}, "the stream belongs to GPU 1"),
    ]:
        with pytest.raises(BadInput, match=message):
            pair.copy(*arguments, **options)


def test_a_state_that_is_not_offered_skips():
    with (
        pytest.raises(Unavailable, match=r"none between GPU 0 and GPU 2 \(SYS\)"),
        pair_on("mixed-4", 0, 2).peer_access("both"),
    ):
        pass


def test_advertised_access_that_cannot_be_enabled_fails():
    pair = pair_on("nvswitch-8", 0, 2, driver=SimDriver(simulated_machine("mixed-4")))
    with pytest.raises(CudaError, match="PEER_ACCESS_UNSUPPORTED") as caught, pair.peer_access("both"):
        pass
    assert "advertises peer access" in caught.value.__notes__[0]


def test_the_drivers_limit_of_peers_skips():
    crowded = Topology(gpus=[GpuInfo(index=index) for index in range(10)], p2p={f"0-{i}": "OK" for i in range(1, 10)})
    pair = pair_on(crowded, 0, 9)
    for peer in range(1, 9):
        pair.src.driver.enable_peer_access(0, peer)
    with pytest.raises(Unavailable, match="most peers allowed"), pair.peer_access("src_to_dst"):
        pass


def test_a_kernel_on_memory_out_of_reach_is_a_sticky_error(pair):
    src, dst = pair.src.alloc(64), pair.dst.alloc(64)
    with pytest.raises(CudaError, match="ILLEGAL_ADDRESS"):
        pair.src.launch(copy_bytes, dst, src, 64)
    with pytest.raises(CudaError) as again:
        pair.src.close()
    assert again.value.sticky
    with pytest.raises(CudaError):
        pair.dst.close()


def test_an_event_cannot_be_recorded_on_another_gpus_stream(pair):
    event, stream = pair.src.event(), pair.dst.stream()
    with pytest.raises(CudaError, match="INVALID_HANDLE"):
        event.record(stream.native)


def test_freed_memory_is_used_again_unless_another_process_may_have_it(pair):
    driver, first = pair.src.driver, pair.src.alloc(64)
    DATA.fill(first)
    first.free()
    second = pair.dst.alloc(64)
    DATA.check(second)
    assert (driver.space.used(0), driver.space.used(1)) == (0, 64 + 512)
    driver.export_memory(1, driver.allocation_base(1, second.ptr))
    second.free()
    assert pair.dst.alloc(64).read() == bytes(64)


def test_buffers_are_freed_when_dropped_and_at_the_end(pair):
    driver = pair.src.driver
    kept = pair.src.alloc("2MiB")
    for _ in range(3):
        pair.src.alloc("8MiB")
    pair.src.synchronize()
    assert kept.nbytes <= driver.space.used(0) <= 2 * kept.nbytes
    pair.src.close()
    assert driver.space.used(0) == 0
