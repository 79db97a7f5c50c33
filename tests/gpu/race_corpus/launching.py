"""Loads and launches the kernels of `kernels.cu`, in a test or in a child process."""

from pathlib import Path

THREADS = 256


def load_kernels():
    """Return a function that gets a kernel by its name."""
    import cupy

    source = Path(__file__).with_name("kernels.cu").read_text()
    return cupy.RawModule(code=f'#line 1 "kernels.cu"\n{source}', options=("-lineinfo",)).get_function


def run_kernel(name, blocks, results, fixed):
    """Launch a kernel whose blocks exchange data, and check that `results` blocks' worth of data has arrived."""
    import cupy

    data, flags, out = (cupy.zeros(size, cupy.int32) for size in (blocks * THREADS, blocks, results * THREADS))
    load_kernels()(name)((blocks,), (THREADS,), (data, flags, out, cupy.int32(fixed)))
    assert (out.get() == 7).all()
