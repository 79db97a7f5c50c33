"""CUDA IPC and NVSHMEM, as a user's test meets them."""

import pytest

from pytest_gpucomm import BadInput, Buffer, Host, Payload


def test_opens_are_counted(cuda_ipc):
    own, other = cuda_ipc.alloc("2MiB"), 1 - cuda_ipc.rank
    Payload(sender=cuda_ipc.rank).fill(own)
    first, second = cuda_ipc.share(own), cuda_ipc.share(own[16:])
    assert second[other].ptr == first[other].ptr + 16
    cuda_ipc.unshare(first)
    Payload(sender=other).check(second[other], offset=16)


def test_what_cannot_be_shared_is_refused(cuda_ipc, gpu_group):
    with pytest.raises(BadInput, match="can share its own memory"):
        cuda_ipc.share(gpu_group.alloc_host(16))
    with pytest.raises(BadInput, match="interprocess=True"):
        cuda_ipc.share_event(cuda_ipc.device.event())
    with pytest.raises(BadInput, match="one kind of memory"):
        cuda_ipc.share(cuda_ipc.alloc(16, kind=("legacy", "vmm")[cuda_ipc.rank]))


def test_a_buffer_is_freed_only_once_its_importers_have_closed_it(cuda_ipc):
    own = cuda_ipc.alloc("2MiB")
    shared = cuda_ipc.share(own[16:])
    with pytest.raises(BadInput, match="unshare first"):
        own.free()
    with pytest.raises(BadInput, match="the whole list"):
        cuda_ipc.unshare(own)
    cuda_ipc.unshare(shared)
    own.free()


def test_another_librarys_array_is_shared_twice_and_closed(cuda_ipc):
    own, other = cuda_ipc.alloc("2MiB"), 1 - cuda_ipc.rank
    Payload(sender=cuda_ipc.rank).fill(own)
    foreign = Buffer(own.place, own.ptr, own.nbytes, own.array)  # as `as_buffer` sees a CuPy array
    for shared in [cuda_ipc.share(foreign), cuda_ipc.share(foreign)]:
        Payload(sender=other).check(shared[other])
        cuda_ipc.unshare(shared)


def test_pes_that_allocate_unlike_sizes_are_told(nvshmem_team):
    with pytest.raises(BadInput, match="must allocate alike"):
        nvshmem_team.alloc(16 + nvshmem_team.rank)


def test_a_bad_transfer_is_refused_before_nvshmem_sees_it(nvshmem_team):
    team, symmetric = nvshmem_team, nvshmem_team.alloc(16)
    for arguments, message in [
        ((symmetric, team.device.alloc(16), 0), "must come from nvshmem_team.alloc"),
        ((symmetric, Host().alloc(16), 0), "must come from nvshmem_team.alloc"),
        ((symmetric[:8], symmetric, 0), "the source has 16 B, but the destination has 8 B"),
        ((symmetric, symmetric, 2), "PEs 0 to 1, not 2"),
    ]:
        with pytest.raises(BadInput, match=message):
            team.get(*arguments)


def test_a_bad_collective_is_refused_before_nvshmem_sees_it(nvshmem_team):
    team, symmetric = nvshmem_team, nvshmem_team.alloc(16)
    for arguments, message in [
        (("allgather", symmetric, symmetric), "'allgather' is not a collective: choose reduce"),
        (("alltoall", symmetric, team.device.alloc(16)), "must come from nvshmem_team.alloc"),
        (("fcollect", symmetric, symmetric), "do not suit a fcollect of uint8 on 2 PEs"),
        (("reduce", symmetric[:6], symmetric[:6], "float32", "sum"), "do not suit a reduce of float32"),
        (("reduce", symmetric, symmetric, "float32", "avg"), "cannot take op='avg'"),
        (("broadcast", symmetric, symmetric), "root=None"),
    ]:
        with pytest.raises(BadInput, match=message):
            team.collective(*arguments)


def test_a_signal_follows_a_put_and_a_quiet(nvshmem_team):
    team, other = nvshmem_team, 1 - nvshmem_team.rank
    mine, inbox, flag = team.alloc(4099), team.alloc(4099), team.alloc_signal()
    Payload(sender=team.rank).fill(mine)
    team.put(inbox, mine, other, via="nbi")
    team.quiet()
    team.signal(flag, 3, other)
    team.wait_signal(flag, 3)
    Payload(sender=other).check(inbox)


def test_the_group_alone_gives_each_rank_a_gpu(gpu_group):
    buffer = gpu_group.device.alloc(64)
    Payload().fill(buffer)
    Payload().check(buffer)
