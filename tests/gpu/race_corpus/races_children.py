"""Races in processes that are new in every run."""

import multiprocessing
import time

import pytest
from launching import run_kernel


def sum_on_a_side_stream(rank, fixed):
    import torch

    x, side = torch.zeros(1024, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    x += 3  # delayed
    if fixed:
        side.wait_stream(torch.cuda.current_stream())
    time.sleep(0.002)
    with torch.cuda.stream(side):
        x.neg_()  # This kernel's first launch would wait for the whole GPU, unless the kernel is loaded in advance.
    torch.cuda.synchronize()
    assert x.sum().item() == -3 * 1024


def test_spawned_process(fixed):
    import torch

    torch.multiprocessing.spawn(sum_on_a_side_stream, (fixed,))


def test_flag_before_all_warps(fixed):
    child = multiprocessing.get_context("spawn").Process(target=run_kernel, args=("flag_before_all_warps", 2, 1, fixed))
    child.start()
    child.join()
    assert child.exitcode == 0


runs_in_this_process = []


@pytest.mark.gpu_ranks(1, fresh=True)
def test_flag_before_all_blocks(fixed):
    runs_in_this_process.append(fixed)
    assert len(runs_in_this_process) == 1, "this test needs a new process for each run"
    run_kernel("flag_before_all_blocks", 5, 4, fixed)
