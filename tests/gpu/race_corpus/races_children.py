"""A race in a process that the test starts itself."""

import time

import torch


def download(rank, fixed):
    x = torch.full((1024,), 3.0, device="cuda")
    host = x.to("cpu", non_blocking=True)  # delayed
    time.sleep(0.05)
    if fixed:
        torch.cuda.synchronize()
    assert host.sum().item() == 3 * 1024


def test_spawned_process(fixed):
    torch.multiprocessing.spawn(download, (fixed,))
