"""What checking costs on a GPU, beside its baselines: `python benchmarks/gpu.py [payloads|reductions|values]`.

Wall clock, the best of many.
"""

import resource
import sys
import time
import tracemalloc
from functools import partial
from itertools import product

import cupy
from cuda.bindings import driver as cu

from pytest_gpucomm import Corruption, Gpu, GpuPair, Payload, Payloads, Reduction, Topology
from pytest_gpucomm.device.cuda import cuda_driver
from pytest_gpucomm.payload.scanner import Scanner
from pytest_gpucomm.units import GiB, KiB, exact_size, rate

gpu = Gpu(cuda_driver(), 0)
pair = GpuPair(gpu, gpu, Topology())
data = Payload(seed=7)


def best(work, repeats=30):
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def show(size, name, figure):
    print(f"{exact_size(size):>6}  {name:<22}{figure}")


def blocking(call, *args):
    return lambda: (call(*args), cu.cuCtxSynchronize())


def verified_transfer(dst, src):
    data.fill(src)
    data.poison(dst)
    pair.copy(dst, src)
    data.check(dst)
    data.check(src)


def throughput(size):
    src, dst, unaligned = gpu.alloc(size), gpu.alloc(size), gpu.alloc(size, offset=3)
    rows = {
        "cuMemsetD8": blocking(cu.cuMemsetD8, dst.ptr, 1, size),
        "poison": lambda: data.poison(dst),
        "fill": lambda: data.fill(src),
        "fill, unaligned": lambda: data.fill(unaligned),
        "check": lambda: data.check(src),
        "check, unaligned": lambda: data.check(unaligned),
        "bare copy": blocking(cu.cuMemcpy, dst.ptr, src.ptr, size),
        "cupy.array_equal": lambda: bool(cupy.array_equal(src.array, dst.array)),
        "verified transfer": lambda: verified_transfer(dst, src),
    }
    seconds = {name: best(work) for name, work in rows.items()}
    for name, taken in seconds.items():
        show(size, name, rate(size / taken))
    show(size, "verified transfer", f"{seconds['verified transfer'] / seconds['bare copy']:.2f} bare copies")
    show(size, "peak host memory", f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // KiB} MiB")
    cupy.get_default_memory_pool().free_all_blocks()


def latency(size=4 * KiB):
    src, dst = gpu.alloc(size), gpu.alloc(size)
    bare = blocking(cu.cuMemcpy, dst.ptr, src.ptr, size)
    show(size, "verified transfer", f"{best(lambda: verified_transfer(dst, src), 2000) * 1e6:.0f} us")
    show(size, "five bare copies", f"{best(lambda: [bare() for _ in range(5)], 2000) * 1e6:.0f} us")


def launch_latency():
    """What any blocking call costs before its kernel has read a byte."""
    buffer = gpu.alloc(1)
    data.fill(buffer)
    show(1, "check", f"{best(lambda: data.check(buffer), 2000) * 1e6:.0f} us")


def diagnosis(size=8 * GiB):
    buffer = gpu.alloc(size)
    for writer in (data.poison, Payload(seed=7, round=1).fill, Payload(seed=8).fill):
        writer(buffer)
        tracemalloc.start()
        started = time.perf_counter()
        try:
            data.check(buffer)
        except Corruption as corruption:
            taken, peak = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
            kinds = ", ".join(finding.kind for finding in corruption.findings)
            show(size, f"diagnosis: {kinds}", f"{taken * 1e3:.0f} ms, {peak / 1e6:.2f} MB of host memory")
        tracemalloc.stop()


def payloads():
    throughput(GiB)
    throughput(8 * GiB)
    latency()
    launch_latency()
    diagnosis()


def reductions(size=GiB):
    """A check works out every rank's terms, so it slows as the ranks grow."""
    aligned, skewed = gpu.alloc(size), gpu.alloc(size, offset=8)
    cases = [(dtype, ranks, "sum", aligned) for dtype in ("int8", "bfloat16", "float32", "float64") for ranks in (2, 8)]
    cases += [("bfloat16", 8, "max", aligned), ("bfloat16", 72, "sum", aligned), ("bfloat16", 2, "sum", skewed)]
    for dtype, ranks, op, buffer in cases:
        terms = Reduction(7, dtype, 0, 0, ranks, op=op, signed=True)
        fill = best(partial(terms.fill, buffer), 10)
        Scanner(buffer, None).fill_terms(terms._terms(0), 0)  # The terms of all ranks together are the result.
        check = best(partial(terms.check, buffer), 10)
        case = f"{dtype} {op} of {ranks}{', unaligned' * (buffer is skewed)}"
        show(size, f"{case:<32}", f"fill {rate(size / fill)}, check {rate(size / check)}")


def values(size=GiB):
    """The same for terms from the whole range of a dtype. PyTorch adds them up, to give the check a right result."""
    import torch

    term, result = gpu.alloc(size), gpu.alloc(size)
    for dtype, ranks in product(("int8", "int32", "bfloat16", "float32", "float64"), (2, 8)):
        terms = Payloads(7, rank=0, size=ranks).full_range_reduction(dtype)
        fill = best(partial(terms.fill, result), 10)
        addend, total = (torch.from_dlpack(each).view(getattr(torch, dtype)) for each in (term, result))
        for rank in range(1, ranks):
            terms.fill(term, rank=rank)
            total += addend
        check, digest = best(partial(terms.check, result), 10), best(partial(terms.digest, result), 10)
        # A check that read every rank's input from memory, and the result, would need this bandwidth to keep up.
        checked = f"{rate(size / check)} ({rate((ranks + 1) * size / check)} with the inputs)"
        figures = f"fill {rate(size / fill)}, check {checked}, digest {rate(size / digest)}"
        show(size, f"{dtype} sum of {ranks}", figures)


if __name__ == "__main__":
    gpu.driver.make_current(0)
    print(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())
    parts = {"payloads": payloads, "reductions": reductions, "values": values}
    for name in sys.argv[1:] or parts:
        parts[name]()
