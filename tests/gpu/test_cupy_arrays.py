"""A suite with `arrays = "cupy"`, on real NCCL calls."""

import pytest

from pytest_gpucomm import CollectiveSuite


class OnCurrentStream:
    def __init__(self, comm):
        import cupy

        self.comm, self.cupy, self.stream = comm, cupy, cupy.cuda.Stream(non_blocking=True)

    def all_reduce(self, dst, src, dtype, op):
        assert isinstance(src, self.cupy.ndarray) and src.dtype == dtype
        assert self.cupy.cuda.get_current_stream().ptr == self.stream.ptr
        terms = self.cupy.ascontiguousarray(src)
        self.comm.all_reduce(terms, terms, dtype, op, stream=self.stream)
        self.cupy.copyto(dst, terms)


@pytest.mark.gpu_ranks(2)
class TestCupyArrays(CollectiveSuite):
    memory, operations, max_size = "cuda", ("all_reduce",), "4MiB"
    arrays, strided = "cupy", True
    test_long_run = test_races = None

    @pytest.fixture
    def collectives(self, nccl_comm):
        return OnCurrentStream(nccl_comm)
