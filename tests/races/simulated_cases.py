"""Tests as a user writes them, for `test_runs.py` to search on the simulator."""

import itertools
import os
import time

import pytest

runs = itertools.count()


@pytest.fixture
def exchange(cuda_ipc, gpu_group, gpu_payloads):
    """Rank 0 writes and announces, and rank 1 reads a little later."""

    def exchange(*, waits):
        data, shared = gpu_payloads.get(), cuda_ipc.share(cuda_ipc.alloc("4KiB"))[0]
        if gpu_group.rank == 0 and waits:
            data.fill(shared)
        gpu_group.barrier()
        if gpu_group.rank == 0 and not waits:
            data.fill(shared)  # delayed
        if gpu_group.rank == 1:
            time.sleep(0.1)
            data.check(shared)  # overtakes

    return exchange


def test_racy(exchange):
    exchange(waits=False)  # calls


def test_fixed(exchange):
    exchange(waits=True)


@pytest.mark.gpu_races(False)
def test_left_out(exchange):
    exchange(waits=False)


def test_not_repeatable(gpu_device):
    assert next(runs) == 0


@pytest.mark.gpu_ranks(1, fresh=True)
def test_needs_new_processes(gpu_device, gpu_payloads):
    gpu_payloads.get().poison(buffer := gpu_device.alloc(8))
    if next(runs) == 0:
        gpu_payloads.get().fill(buffer)
    gpu_payloads.get().check(buffer)


first_data = []


def test_keeps_its_first_data(gpu_device, gpu_payloads):
    gpu_payloads.get().fill(buffer := gpu_device.alloc(64))
    first_data.append(buffer.read())
    buffer.write(first_data[0])
    gpu_payloads.get().check(buffer)


def test_damaged_once_under_a_delay(gpu_device, gpu_payloads):
    gpu_payloads.get().fill(buffer := gpu_device.alloc(64))
    with open("count", "a") as file:
        if file.write(".") and file.tell() == 4:  # The first run and two traces come before the first delayed rerun.
            buffer.write(bytes(64))
    gpu_payloads.get().check(buffer)


def test_new_memory_is_overwritten(gpu_device):
    size = 1000 + next(runs)  # No freed block has this size.
    with open("new-memory", "w") as file:
        file.write(gpu_device.alloc(size).read()[:2].hex())


def test_skips_in_a_rerun(gpu_device):
    if os.path.exists("has-run"):
        pytest.skip("the GPU is busy")
    open("has-run", "w").close()


def test_damaged_in_a_rerun(gpu_device, gpu_payloads):
    buffer = gpu_device.alloc(64)
    gpu_payloads.get().poison(buffer)
    if not os.path.exists("has-filled"):
        gpu_payloads.get().fill(buffer)
    open("has-filled", "w").close()
    gpu_payloads.get().check(buffer)


def test_has_one_seed_and_new_data(gpu_device, gpu_payloads):
    gpu_payloads.get().fill(buffer := gpu_device.alloc(8))
    with open("seeds", "a") as file:
        print(gpu_payloads.seed, buffer.read().hex(), file=file)


def test_fails_anyway(gpu_device):
    raise RuntimeError("as it would without the search")


@pytest.fixture(scope="module")
def module_setups():
    return []


@pytest.fixture
def own_list():
    return []


def test_plain(own_list, module_setups, tmp_path):
    """It uses no fixture of ours, so only the search puts it in a rank."""
    assert os.environ["GPUCOMM_RANK_PROCESS"] and own_list == [] and not any(tmp_path.iterdir())
    own_list.append(1)
    (tmp_path / "file").touch()
    module_setups.append(1)
    with open("plain-runs", "a") as file:
        file.write(str(len(module_setups)))


class TestState:
    @pytest.fixture(autouse=True)
    def count_setups(self):
        self.setups = getattr(self, "setups", 0) + 1

    def test_each_run_has_a_new_instance(self):
        assert self.setups == 1


@pytest.mark.gpu_races(False)
def test_plain_and_left_out():
    assert "GPUCOMM_RANK_PROCESS" not in os.environ
