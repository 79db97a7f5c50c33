"""The rate of `test_sustained` through each library, beside a bare loop of the same calls, and beside nccl-tests.

Usage: python benchmarks/libraries.py [--nccl-tests=PROGRAM] [pytest's options, such as -k nccl]

PROGRAM is an `all_reduce_perf` that was built with MPI=1. The script runs this file under pytest, on two ranks. A rate
is the bytes that one rank receives in a second. The bare rate is the best of several sizes, and the verified rate
includes the time to allocate and fill the buffers. The script exits with 1 if a goal for GPU memory is missed.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections import deque
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from pytest_gpucomm import CollectiveSuite, TransportSuite
from pytest_gpucomm.calls.adapter import wait_for
from pytest_gpucomm.calls.model import Batch
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.payload.sweep import Shape
from pytest_gpucomm.suite.builtin.mpi_adapter import UsesMpi
from pytest_gpucomm.suite.builtin.nccl_adapter import NcclAdapter, NcclSuite
from pytest_gpucomm.suite.builtin.test_nccl_paths import SOCKETS
from pytest_gpucomm.suite.builtin.test_nvshmem_transport import NvshmemAdapter
from pytest_gpucomm.suite.builtin.ucx_adapter import UcxAdapter
from pytest_gpucomm.suite.selection import only_tests
from pytest_gpucomm.units import GiB, MiB, rate, rounded_size

BARE_SECONDS, VERIFIED_SECONDS = 0.2, 2.0
BARE_SIZES = {"cuda": (256 * MiB, GiB), "host": (MiB, 8 * MiB, 56 * MiB)}  # The slots on the host have 56 MiB in all.
IN_FLIGHT = 4
LINK_GOAL, SHARED_GOAL = 0.9, 0.6  # where the link is the limit, and where both ends share one GPU
# The timed calls and the checked calls in one cycle of nccl-tests: its defaults, and settings that check most calls.
NCCL_TESTS_SETTINGS = (20, 1), (1, 20)


def bare_rate(runner, size):
    """Repeat a call on one pair of buffers, with no checks, and return the bytes that arrive in a second."""
    engine, work = runner
    groups = [(0, 1), (1, 0)] if work.operation.is_transfer else [(0, 1)]
    batch = Batch(tuple(work.call(Shape(size), ranks=ranks) for ranks in groups))
    engine.allocate(size)
    calls, count, seconds = engine._lay_out(batch, 1), 1, 0
    together = getattr(engine.adapter.target, "together", nullcontext)
    for local in calls:
        local.prepare()
    with engine._registered(batch, calls):
        while seconds < BARE_SECONDS / 2:
            count = max(int(count * min(BARE_SECONDS / seconds, 16)), 4 * IN_FLIGHT) if seconds else count
            started, in_flight = time.perf_counter(), deque()
            for _ in range(count):
                if len(in_flight) == IN_FLIGHT:
                    wait_for(in_flight.popleft(), engine.progress)
                with together():
                    in_flight.append(engine._other_than_stream([engine.adapter.start(local) for local in calls]))
            engine._wait([handle for handles in in_flight for handle in handles])
            engine._wait(engine.adapter.flush([1 - engine.group.rank]))
            taken = max(engine.group.allgather(time.perf_counter() - started, engine.progress))
            seconds = taken if seconds else BARE_SECONDS / 4  # The library connects in the first call.
    return count * size / seconds


@only_tests("test_rate")
class _Rates:
    goal = SHARED_GOAL
    bare_sizes = None

    def test_rate(self, suite_runner, memory, request):
        engine, work = suite_runner
        bare = [(bare_rate(suite_runner, size), size) for size in self.bare_sizes or BARE_SIZES[memory]]
        engine.group._soak_seconds, started = lambda: VERIFIED_SECONDS, time.perf_counter()
        engine.sustain(work)
        verified = ledger.current.bytes_verified / (time.perf_counter() - started)
        largest = max(path.largest_passed for path in ledger.current.paths)
        name = f"{type(self).__name__.removeprefix('Test')} {request.node.callspec.id}"
        if engine.group.rank == 0:
            with open("rates.jsonl", "a") as file:
                print(json.dumps([name, verified, largest, bare, self.goal if memory == "cuda" else 0]), file=file)


class _AllReduce(_Rates):
    operations, dtypes = ("all_reduce",), ("float32",)

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize(("operation", "dtype"), [("all_reduce", "float32")], ids=["all_reduce"])


@pytest.mark.gpu_ranks(2)
class TestNccl(_AllReduce, NcclSuite):
    pass


class TestNcclMessages(_Rates, TransportSuite):
    memory, operations, ordered = "cuda", ("send",), True
    bare_sizes = (8 * MiB, 64 * MiB)

    @pytest.fixture
    def transport(self, nccl_comm):
        return NcclAdapter(nccl_comm)


@pytest.mark.gpu_ranks(2, env=SOCKETS)
class TestNcclSockets(_AllReduce, NcclSuite):
    goal, bare_sizes = LINK_GOAL, (8 * MiB, 32 * MiB)


class TestNvshmem(_Rates, TransportSuite):
    memory, operations = "cuda", ("put", "get")

    @pytest.fixture
    def transport(self, nvshmem_team):
        return NvshmemAdapter(nvshmem_team)


class _Ucx(_Rates, TransportSuite):
    operations, ordered = ("send",), True

    @pytest.fixture
    def transport(self, ucx_endpoint, gpu_group):
        return UcxAdapter(ucx_endpoint, gpu_group)


class TestUcxCuda(_Ucx):
    memory, operations = "cuda", ("send", "put")


class TestUcxCudaStaged(_Ucx):
    """UCX stages a get of CUDA memory through the host."""

    memory, operations, goal, bare_sizes = "cuda", ("get",), LINK_GOAL, (MiB, 4 * MiB)


class TestUcxHost(_Ucx):
    memory = "host"


@pytest.mark.gpu_ranks(2, env={"UCX_TLS": "tcp,cuda_copy"})
class TestUcxCudaOverTcp(_Ucx):
    memory, goal, bare_sizes = "cuda", LINK_GOAL, (MiB, 4 * MiB)


class TestMpiHostMessages(_Rates, UsesMpi, TransportSuite):
    operations, ordered = ("send",), True


@pytest.mark.gpu_ranks(2)
class TestMpiHost(_AllReduce, UsesMpi, CollectiveSuite):
    pass


def show_nccl_tests(program, size=256 * MiB):
    """Print what nccl-tests verifies. Its start-up and its first cycle are not timed."""
    # As for the tests above, both ranks use GPU 0 if there is no other.
    shared = {"NCCL_TESTS_DEVICE": "0", "NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    is_shared = len(subprocess.check_output(["nvidia-smi", "-L"]).splitlines()) == 1
    for timed, checked in NCCL_TESTS_SETTINGS:
        options = f"-n {timed} -c {checked}"
        command = ["mpiexec", "-n", "2", program, *f"-b {size} -e {size} -N 2 {options}".split()]
        variables = os.environ | (shared if is_shared else {})
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as run:
            lines = [(time.perf_counter(), line) for line in run.stdout]
        cycles = [(moment, line) for moment, line in lines if re.match(rf"\s*{size}\s", line)]
        if run.returncode:
            sys.exit("".join(line for _, line in lines))
        # A cycle runs out of place and in place. Each starts with one call that is neither timed nor checked.
        verified = 2 * checked * size * (len(cycles) - 1) / (cycles[-1][0] - cycles[0][0])
        share, own = checked / (1 + timed + checked), float(cycles[-1][1].split()[6]) * 1e9
        print(f"{'nccl-tests ' + options:<30}{rate(verified):>12}  {share:.1%} of the bytes; it reports {rate(own)}")


def main(arguments):
    program = next((each.partition("=")[2] for each in arguments if each.startswith("--nccl-tests=")), None)
    options = [each for each in arguments if not each.startswith("--nccl-tests=")]
    with TemporaryDirectory() as folder:
        Path(folder, "test_rates.py").write_text(Path(__file__).read_text())
        Path(folder, "rates.jsonl").touch()
        missed = False
        for library in "Nccl", "Nvshmem", "Ucx", "Mpi":  # Each gets new ranks, which hold no memory of another.
            tests = [f"test_rates.py::{name}" for name in globals() if name.startswith(f"Test{library}")]
            command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--gpucomm-level=full", *options, *tests]
            status = subprocess.run(command, cwd=folder, stdout=sys.stderr, check=False).returncode
            missed |= status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        rows = [json.loads(line) for line in Path(folder, "rates.jsonl").read_text().splitlines()]
    for name, verified, largest, bare_rates, goal in rows:
        bare, _ = max(bare_rates)
        missed |= (is_short := verified < goal * bare)
        figure = f"{verified / bare:4.0%} of bare, in calls of {rounded_size(largest)}{', MISSED' * is_short}"
        baselines = ", ".join(f"{rate(each)} at {rounded_size(at)}" for each, at in bare_rates)
        print(f"{name:<30}{rate(verified):>12}  {figure}; bare: {baselines}", flush=True)
        if program and name == "Nccl all_reduce":
            show_nccl_tests(program)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
