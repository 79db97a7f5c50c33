"""Races inside a kernel. Each test runs the kernel of its own name, where `kernels.cu` marks the line."""

from ctypes import c_void_p
from functools import partial

import cupy
import pytest
from cuda.bindings import driver as cu
from cupy import int32
from launching import THREADS, run_kernel


@pytest.fixture
def run(request, fixed):
    return partial(run_kernel, request.node.originalname.removeprefix("test_"), fixed=fixed)


def test_flag_before_all_warps(run):
    run(blocks=2, results=1)


def test_flag_before_all_blocks(run):
    run(blocks=5, results=4)


def test_wait_on_the_wrong_flag(run):
    run(blocks=4, results=4)


def test_slot_reused_too_soon(run):
    run(blocks=2, results=1)


def test_last_block_counts_too_soon(run):
    run(blocks=4, results=4)


def test_flag_in_a_large_kernel(run):
    run(blocks=2, results=1)


@pytest.mark.gpu_requires("cc>=9")
def test_dependent_launch_is_released_early(kernels, fixed):
    data, out = cupy.zeros(THREADS, int32), cupy.zeros(THREADS, int32)
    producer, consumer = kernels("dependent_launch_is_released_early"), kernels("copy_later")
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX = config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX, config.attrs, config.numAttrs = THREADS, [attribute], 1
    producer((1,), (THREADS,), (data, int32(fixed)))
    arguments = (out.data.ptr, data.data.ptr), (c_void_p, c_void_p)
    assert cu.cuLaunchKernelEx(config, consumer.kernel.ptr, arguments, 0) == (0,)
    assert (out.get() == 7).all()
