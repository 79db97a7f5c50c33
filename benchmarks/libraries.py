"""The rate of `test_sustained` through each library, beside a bare loop of the same calls, and beside nccl-tests.

Usage: python benchmarks/libraries.py [--nccl-tests=PROGRAM] [pytest's options, such as -k nccl]

PROGRAM is an `all_reduce_perf` that was built with MPI=1. The script runs this file under pytest, on two ranks. A rate
is the bytes that one rank receives in a second. The bare rate is the best of several sizes, and the verified rate
includes the time to allocate and fill the buffers. The script exits with 1 if a goal is missed.
"""

import json
import os
import re
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from pytest_gpucomm import CollectiveSuite, TransportSuite
from pytest_gpucomm.calls.adapter import wait_for
from pytest_gpucomm.calls.model import Batch
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.payload.sweep import Shape
from pytest_gpucomm.suite.builtin import test_nvshmem_transport
from pytest_gpucomm.suite.builtin.mpi_adapter import UsesMpi
from pytest_gpucomm.suite.builtin.nccl_adapter import NcclAdapter, NcclSuite
from pytest_gpucomm.suite.builtin.test_nccl_paths import SOCKETS
from pytest_gpucomm.suite.builtin.ucx_adapter import UcxAdapter
from pytest_gpucomm.suite.selection import only_tests
from pytest_gpucomm.units import MiB, rate, rounded_size

BARE_SECONDS, VERIFIED_SECONDS = 0.25, 2.0
BARE_SIZES = {"cuda": (64 * MiB, 256 * MiB), "host": (MiB, 8 * MiB)}
IN_FLIGHT = 4
LINK_GOAL, SHARED_GOAL = 0.9, 0.6  # where the link is the limit, and where the copy and the check share one memory
# The timed calls and the checked calls in one cycle of nccl-tests: its defaults, and the most checking that it allows.
NCCL_TESTS_SETTINGS = (20, 1), (1, 20)


def bare_rate(runner, size):
    """Repeat a call on one pair of buffers, with no checks, and return the bytes that arrive in a second."""
    engine, work = runner
    groups = [(0, 1), (1, 0)] if work.operation.is_transfer else [(0, 1)]
    batch = Batch(tuple(work.call(Shape(size), ranks=ranks) for ranks in groups))
    engine.allocate(size)
    calls, count, seconds = engine._lay_out(batch, 1), 1, 0
    for local in calls:
        local.prepare()
    with engine._registered(batch, calls):
        while seconds < BARE_SECONDS / 2:
            count = int(count * min(BARE_SECONDS / seconds, 16)) if seconds else count
            started, in_flight = time.perf_counter(), deque()
            for _ in range(count):
                if len(in_flight) == IN_FLIGHT:
                    wait_for(in_flight.popleft(), engine.progress)
                in_flight.append(engine._other_than_stream([engine.adapter.start(local) for local in calls]))
            engine._wait([handle for handles in in_flight for handle in handles])
            engine._wait(engine.adapter.flush([1 - engine.group.rank]))
            taken = max(engine.group.allgather(time.perf_counter() - started, engine.progress))
            seconds = taken if seconds else BARE_SECONDS / 4  # The library connects in the first call.
    return count * size / seconds


@only_tests("test_rate")
@pytest.mark.gpu_ranks(2)
class _Rates:
    goal = SHARED_GOAL
    bare_sizes = None

    def test_rate(self, suite_runner, memory, request):
        engine, work = suite_runner
        bare, size = max((bare_rate(suite_runner, size), size) for size in self.bare_sizes or BARE_SIZES[memory])
        engine.group._soak_seconds, started = lambda: VERIFIED_SECONDS, time.perf_counter()
        engine.sustain(work)
        verified = ledger.current.bytes_verified / (time.perf_counter() - started)
        largest = max(path.largest_passed for path in ledger.current.paths)
        name = f"{type(self).__name__.removeprefix('Test')} {request.node.callspec.id}"
        if engine.group.rank == 0:
            with open("rates.jsonl", "a") as file:
                print(json.dumps([name, verified, largest, bare, size, self.goal]), file=file)


class TestNccl(_Rates, NcclSuite):
    operations, dtypes = ("all_reduce",), ("float32",)


class TestNcclMessages(_Rates, TransportSuite):
    memory, operations, ordered = "cuda", ("send",), True

    @pytest.fixture
    def transport(self, nccl_comm):
        return NcclAdapter(nccl_comm)


@pytest.mark.gpu_ranks(2, env=SOCKETS)
class TestNcclSockets(TestNccl):
    goal, bare_sizes = LINK_GOAL, (16 * MiB,)


class TestNvshmem(_Rates, TransportSuite):
    memory, operations, sizes = "cuda", ("put", "get"), test_nvshmem_transport.TestOnStream.sizes

    @pytest.fixture
    def transport(self, nvshmem_team):
        return test_nvshmem_transport.NvshmemAdapter(nvshmem_team)


class _Ucx(_Rates, TransportSuite):
    operations, ordered = ("send",), True

    @pytest.fixture
    def transport(self, ucx_endpoint, gpu_group):
        return UcxAdapter(ucx_endpoint, gpu_group)


class TestUcxCuda(_Ucx):
    memory, operations = "cuda", ("send", "put", "get")


class TestUcxHost(_Ucx):
    memory = "host"


@pytest.mark.gpu_ranks(2, env={"UCX_TLS": "tcp,cuda_copy"})
class TestUcxCudaOverTcp(_Ucx):
    memory, goal, bare_sizes = "cuda", LINK_GOAL, (8 * MiB,)


class TestMpiHostMessages(_Rates, UsesMpi, TransportSuite):
    operations, ordered = ("send",), True


class TestMpiHost(_Rates, UsesMpi, CollectiveSuite):
    operations = ("all_reduce",)


def _for_each_operation(self, metafunc):
    metafunc.parametrize(("operation", "dtype"), [("all_reduce", "float32")], ids=["all_reduce"])


TestNccl.pytest_generate_tests = TestMpiHost.pytest_generate_tests = _for_each_operation


def show_nccl_tests(program, size):
    """Print what nccl-tests verifies. Its start-up and its first cycle are not timed."""
    # As for the tests above, both ranks use GPU 0 if there is no other.
    shared = {"NCCL_TESTS_DEVICE": "0", "NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_NVLS_ENABLE": "0"}
    is_shared = len(subprocess.check_output(["nvidia-smi", "-L"]).splitlines()) == 1
    for timed, checked in NCCL_TESTS_SETTINGS:
        options = f"-n {timed} -c {checked}"
        command = ["mpiexec", "-n", "2", program, *f"-b {size} -e {size} -N 3 {options}".split()]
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
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--gpucomm-level=full", *options]
        missed = subprocess.run(command, cwd=folder, stdout=sys.stderr, check=False).returncode
        rows = [json.loads(line) for line in Path(folder, "rates.jsonl").read_text().splitlines()]
    for name, verified, largest, bare, size, goal in rows:
        missed |= (is_short := verified < goal * bare)
        figure = f"{verified / bare:4.0%} of {rate(bare)} bare; calls of {rounded_size(largest)}, {rounded_size(size)}"
        print(f"{name:<30}{rate(verified):>12}  {figure}{'  MISSED' * is_short}", flush=True)
        if program and name == "Nccl all_reduce":
            show_nccl_tests(program, size)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
