"""Real NCCL."""

import pytest

from pytest_gpucomm import BadInput
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.suite.builtin.test_nccl_paths import SOCKETS


def test_an_exchange_in_a_group_names_its_transport(nccl_comm, gpu_group, gpu_payloads):
    peer = 1 - nccl_comm.rank
    src, dst = nccl_comm.device.alloc("8MiB", 3), nccl_comm.device.alloc("8MiB", 5)
    gpu_payloads.get(sender=nccl_comm.rank).fill(src)
    gpu_payloads.get(sender=peer).poison(dst)
    with nccl_comm.group():
        nccl_comm.send(src, peer)
        nccl_comm.recv(dst, peer)
    gpu_payloads.get(sender=peer).check(dst)
    shares_a_gpu = len(set(gpu_group.allgather(nccl_comm.device.index))) == 1
    assert nccl_comm.poses_as_hosts == (shares_a_gpu and nccl_comm.version < (2, 30))
    if nccl_comm.poses_as_hosts:
        assert nccl_comm.transports == ["NET/Socket"]
        assert "posed as separate hosts" in ledger.current.notes[0]
    elif shares_a_gpu:
        assert nccl_comm.transports == ["P2P/CUMEM"]
    else:
        assert nccl_comm.transports


def test_a_sum_takes_its_dtype_from_a_cupy_array(nccl_comm, gpu_payloads):
    import cupy

    array, terms = cupy.empty(1001, cupy.float16), gpu_payloads.reduction(cupy.float16)
    terms.fill(array)
    nccl_comm.all_reduce(array, array)
    terms.check(array)
    with pytest.raises(BadInput, match="not contiguous"):
        nccl_comm.all_reduce(array[::2], array[::2])


@pytest.mark.gpu_ranks(2, env=SOCKETS)
def test_a_truncated_receive_raises_and_ends_its_kernel(nccl_comm):
    """Only the socket transport compares a message with the size that was posted for it (net_socket.cc).

    Before 2.29.2, NCCL posts the size of the receive. Since then it posts a whole slot of its own buffer (net.cc), into
    which the message fits. The InfiniBand transport cuts a message short, and P2P and shared memory send no size.
    """
    if nccl_comm.version >= (2, 29, 2):
        pytest.skip("this NCCL does not notice it")
    buffer = nccl_comm.device.alloc(4096)
    if nccl_comm.rank == 0:
        nccl_comm.native.send(buffer.ptr, 4096, 1, 1, 0)
    else:
        with pytest.raises(RuntimeError, match="INVALID_USAGE"):
            nccl_comm.recv(buffer[:1024], 0)
    nccl_comm.device.synchronize()


@pytest.mark.gpu_ranks(2, env=SOCKETS)
def test_a_closed_connection_raises_and_ends_the_kernel(nccl_comm, gpu_group):
    buffer = nccl_comm.device.alloc(4096)
    (nccl_comm.recv if nccl_comm.rank else nccl_comm.send)(buffer, 1 - nccl_comm.rank)  # The ranks connect.
    gpu_group.barrier()
    if nccl_comm.rank == 0:
        nccl_comm._nccl.abort()
    else:
        with pytest.raises(RuntimeError, match="REMOTE_ERROR"):
            nccl_comm.recv(buffer, 0)
    nccl_comm.device.synchronize()


@pytest.mark.gpu_ranks(2, env=SOCKETS)  # the same processes as the tests above
def test_the_next_test_gets_a_working_communicator(nccl_comm, gpu_payloads):
    buffer, terms = nccl_comm.device.alloc(4096), gpu_payloads.reduction("int32")
    terms.fill(buffer)
    nccl_comm.all_reduce(buffer, buffer, "int32")
    terms.check(buffer)


@pytest.mark.gpu_ranks(2, env={"NCCL_ALGO": "Tree", "NCCL_PROTO": "LL"})
def test_the_log_shows_a_refusal_and_then_the_forced_choice(nccl_comm, gpu_payloads):
    if nccl_comm.version < (2, 24):
        pytest.skip("this NCCL takes the ring where it has no tree")
    buffer, terms = nccl_comm.device.alloc(4096), gpu_payloads.reduction("int32")
    with pytest.raises(RuntimeError, match="INVALID_USAGE"):
        nccl_comm.broadcast(buffer)
    assert nccl_comm.log.found_no_algorithm()
    terms.fill(buffer)
    nccl_comm.all_reduce(buffer, buffer, "int32")
    terms.check(buffer)
    assert nccl_comm.log.choices() == ([("TREE", "LL")] if nccl_comm.rank == 0 else [])


@pytest.mark.parametrize("registration", ["buffer", "window"])
def test_a_sum_in_registered_memory(nccl_comm, gpu_payloads, registration):
    src, dst = (nccl_comm.alloc("8MiB", registration) for _ in range(2))
    terms = gpu_payloads.reduction("float32")
    terms.fill(src)
    terms.poison(dst)
    nccl_comm.all_reduce(dst, src, "float32")
    terms.check(dst)
