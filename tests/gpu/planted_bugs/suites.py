"""The suites for the two libraries, as their authors would write them. Each runs with no bug, and with each bug."""

import os

import pytest

from pytest_gpucomm import CollectiveSuite, TransportSuite


def with_bugs(*bugs):
    return pytest.mark.parametrize("bug", ["no_bug", *bugs])


@pytest.fixture
def libraries():
    import libraries

    return libraries


@pytest.fixture
def notifications(gpu_group):
    own = os.eventfd(0, os.EFD_SEMAPHORE)
    yield (descriptors := gpu_group._peers.share_fd(own))
    for descriptor in own, *descriptors:
        os.close(descriptor)


class _AllReduce(CollectiveSuite):
    memory, arrays, max_size = "cuda", "torch", "4MiB"
    operations, dtypes = ("all_reduce",), ("float32", "bfloat16")
    accumulate, graphs = "float32", True


@pytest.mark.gpu_ranks([2, 3])
@with_bugs(
    "default_stream",
    "no_wait_for_caller",
    "caller_does_not_wait",
    "no_record_stream",
    "freed_workspace",
    "bfloat16_accumulator",
    "order_by_rank",
    "clamped",
    "strided_as_contiguous",
    "8_bit_flag",
    "16_bit_flag",
)
class TestAllReduce(_AllReduce):
    strided = True

    @pytest.fixture
    def collectives(self, libraries, cuda_ipc, bug):
        return libraries.AllReduce(cuda_ipc, bug)


@pytest.mark.gpu_ranks(2)
@with_bugs("no_end_barrier", "8_bit_flag")
class TestZeroCopyAllReduce(_AllReduce):
    @pytest.fixture
    def collectives(self, libraries, cuda_ipc, bug):
        return libraries.ZeroCopyAllReduce(cuda_ipc, bug)


@with_bugs(
    "done_before_copy",
    "notified_before_copy",
    "table_without_record_stream",
    "rewritten_page_table",
    "32_bit_offset",
    "32_bit_size",
)
class _KvTransfer(TransportSuite):
    memory, arrays, operations = "cuda", "torch", ("put",)


class TestKvTransfer(_KvTransfer):
    @pytest.fixture
    def transport(self, libraries, cuda_ipc, bug, notifications):
        return libraries.KvTransfer(cuda_ipc, bug, notifications)


class TestKvTransferOnStream(_KvTransfer):
    @pytest.fixture
    def transport(self, libraries, cuda_ipc, bug, notifications):
        return libraries.KvTransferOnStream(cuda_ipc, bug, notifications)
