"""One bug for each other tool that `benchmarks/races.py` runs, of the kind that the tool was made to find.

A tool that reports nothing in the corpus must still report its bug here. Otherwise the tool was not working.
"""

import cupy
import torch


def test_torch_sanitizer():
    x = torch.ones(1024, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        x *= 2


def test_racecheck(kernels):
    out = cupy.zeros(256, cupy.int32)
    kernels("shared_memory_race")((1,), (256,), (out,))
    out.get()


def test_memcheck(kernels):
    """One stream uses memory that another stream allocates, and does not wait for the allocation."""
    allocating, using = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    add_one = kernels("add_one")
    address = cupy.cuda.runtime.mallocAsync(1024, allocating.ptr)
    add_one((1,), (1,), (address, address), stream=using)
    cupy.cuda.runtime.deviceSynchronize()
