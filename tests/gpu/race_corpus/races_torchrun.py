"""A race in one of the workers that torchrun starts. This file is also the workers' script."""

import os
import subprocess
import sys
import time


def download(is_waited_for):
    import cupy
    import numpy

    host = numpy.frombuffer(cupy.cuda.alloc_pinned_memory(8 * 1024), numpy.float64, 1024)
    x = cupy.full(1024, 3.0)
    x.get(out=host, blocking=is_waited_for)  # delayed
    time.sleep(0.05)
    assert host.sum() == 3 * 1024


def test_torchrun_worker(fixed):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *options, __file__, str(fixed)], check=True)


if __name__ == "__main__":
    download(is_waited_for=sys.argv[1] == "True" or os.environ["LOCAL_RANK"] == "0")
