"""Races between two ranks."""

import time

import pytest
from launching import THREADS
from numpy import int32

PULL = """
extern "C" __global__ void pull(char* dst, const char* src, size_t nbytes, int pe, int fixed) {
  if (fixed) nvshmem_barrier_all();
  nvshmem_getmem(dst, src, nbytes, pe);
}
"""


def settle():
    """Stands for the host's other work, during which the GPU and the peer usually finish."""
    time.sleep(0.004)


def test_ipc_is_announced_before_it_is_written(fixed, cuda_ipc, gpu_group, gpu_payloads):
    data, stream = gpu_payloads.get(), cuda_ipc.device.stream()
    shared = cuda_ipc.share(cuda_ipc.alloc("4KiB"))[0]
    if gpu_group.rank == 0:
        data.fill(shared, stream=stream)  # delayed
        if fixed:
            stream.synchronize()
    gpu_group.barrier()
    if gpu_group.rank == 1:
        settle()
        data.check(shared)


def test_ipc_is_released_before_it_is_read(fixed, cuda_ipc, gpu_group, gpu_payloads):
    data, stream, own = gpu_payloads.get(), cuda_ipc.device.stream(), cuda_ipc.alloc("4KiB")
    if gpu_group.rank == 0:
        data.fill(own)
    shared = cuda_ipc.share(own)[0]
    if gpu_group.rank == 1:
        cuda_ipc.device.copy(own, shared, via="memcpy_async", stream=stream)  # delayed
        if fixed:
            stream.synchronize()
    gpu_group.barrier()
    if gpu_group.rank == 0:
        settle()
        data.poison(own)
    else:
        data.check(own)


def test_nvshmem_get_without_a_barrier(fixed, nvshmem_team, gpu_payloads):
    team, data = nvshmem_team, gpu_payloads.get()
    source, target = team.alloc("4KiB"), team.alloc("4KiB")
    if team.rank == 0:
        data.fill(source)  # delayed
    if fixed:
        team.barrier()
    if team.rank == 1:
        settle()
        team.get(target, source, pe=0)
        data.check(target)


@pytest.mark.gpu_requires("hardware")
def test_nvshmem_kernel_without_a_barrier(fixed, nvshmem_team, gpu_payloads):
    team, other = nvshmem_team, 1 - nvshmem_team.rank
    pull = team.kernel(PULL, "pull", collective=True)
    mine, got = team.alloc("4KiB"), team.alloc("4KiB")
    gpu_payloads.get(sender=team.rank).fill(mine)  # delayed
    settle()
    pull(got, mine, got.nbytes, other, fixed, blocks=1, threads=1)
    gpu_payloads.get(sender=other).check(got)


@pytest.mark.gpu_requires("hardware")
def test_all_reduce_is_not_waited_for(fixed, torch_group):
    import torch

    x = torch.ones(1024, device="cuda")
    work = torch.distributed.all_reduce(x, async_op=True)  # delayed
    time.sleep(0.03)
    if fixed:
        work.wait()
    total = x.sum().item()
    work.wait()
    assert total == 2 * 1024


@pytest.fixture
def memories(cuda_ipc):
    """This rank's memory and its peer's, zeroed, as CuPy arrays with room for two flags at the end."""
    own = cuda_ipc.alloc(4 * (THREADS + 2))
    own.write(bytes(own.nbytes))
    shared = [buffer.array.view(int32) for buffer in cuda_ipc.share(own)]
    return shared[cuda_ipc.rank], shared[1 - cuda_ipc.rank]


@pytest.fixture
def all_reduce(request, fixed, memories, kernels):
    """Return a function that runs the kernel of the test's name, and then reuses the kernel's input."""

    def all_reduce():
        own, peer = memories
        own[:THREADS] = 3
        out = own[:THREADS].copy()
        kernels(request.node.originalname.removeprefix("test_"))((1,), (THREADS,), (own, peer, out, int32(fixed)))
        result = out.get()
        settle()
        own[:THREADS] = 0
        assert (result == 6).all()

    return all_reduce


@pytest.mark.gpu_requires("hardware")
def test_all_reduce_without_end_barrier(all_reduce):
    all_reduce()


@pytest.mark.gpu_requires("hardware")
def test_large_all_reduce_without_end_barrier(all_reduce):
    all_reduce()


@pytest.mark.gpu_requires("hardware")
def test_put_signals_too_soon(fixed, memories, kernels, gpu_group):
    own, peer = memories
    if gpu_group.rank == 0:
        kernels("put_signals_too_soon")((1,), (THREADS,), (peer, int32(fixed)))
    else:
        while not own.get()[THREADS]:
            pass
        assert (own.get()[:THREADS] == 7).all()
