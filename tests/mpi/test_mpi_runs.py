"""Real MPICH and Open MPI, from plain pytest."""

import sys
from pathlib import Path

import pytest
from transport.user_runs import QUICK, shell

from pytest_gpucomm import BadInput
from pytest_gpucomm.transports.mpi import find_mpiexec

OPEN_MPI = Path(sys.prefix, "openmpi")  # scripts/test puts it there. The PATH holds only MPICH's mpiexec.
LIBRARIES = {"MPICH": {}, "Open MPI": {"MPI4PY_LIBMPI": str(OPEN_MPI / "lib/libmpi.so.40")}}
CHECK = f"gpucomm check --gpucomm-require=mpi {QUICK}"

OWN_TESTS = """
import os, sys
import pytest
from pytest_gpucomm import UcxError
from pytest_gpucomm.suite.builtin import test_mpi, test_mpi_windows

@pytest.mark.gpu_ranks(2)
class TestSoundCollectives(test_mpi.CollectiveSuite):
    adapter = test_mpi.TestCollectives.adapter
    collectives, in_place, max_size = test_mpi.TestCollectives.collectives, True, "64KiB"
    test_alignment = test_late_rank = test_graph = test_stream_order = test_lifetimes = test_long_run = None

class TestLocked(test_mpi_windows.TransportSuite):
    transport, operations, max_size = test_mpi_windows.TestLockedWindows.transport, ("put", "get"), "100KiB"
    test_order = test_stream_order = test_lifetimes = test_long_run = test_completion = None

def test_sound_message_that_nobody_takes(mpi_world):
    if mpi_world.rank == 0:
        mpi_world.send("stray", 1)

def test_sound_next_test_does_not_get_it(mpi_world):
    assert mpi_world.sendrecv("fresh", 1 - mpi_world.rank) == "fresh"

def test_clash_with_the_librarys_own_ucx(mpi_world, request):
    with pytest.raises(UcxError, match="name ucx_endpoint before mpi_world"):
        request.getfixturevalue("ucx_endpoint")

def test_truncated(mpi_world):
    mpi_world.Recv(bytearray(4), 0) if mpi_world.rank else mpi_world.Send(bytes(8), 1)

def test_dead_peer(mpi_world):
    os._exit(7) if mpi_world.rank else mpi_world.recv(source=1)

@pytest.mark.gpu_ranks(3)
def test_more_ranks_than_cores(mpi_world, gpu_group):
    assert mpi_world.allgather(gpu_group.rank) == [0, 1, 2]

def test_sound_parent_loaded_no_mpi():
    assert "libmpi" not in open("/proc/self/maps").read()
"""

# Each failure is caught, since it would cost new ranks.
DAMAGED_TESTS = """
import pytest
from pytest_gpucomm import Corruption
from pytest_gpucomm.suite.builtin import test_mpi, test_mpi_windows

@pytest.mark.parametrize("built_in", [test_mpi.TestCollectives().test_sendrecv, test_mpi_windows.test_fenced_get])
def test_it(mpi_world, gpu_group, gpu_sweep, built_in):
    with pytest.raises(Corruption, match="zeros"):
        built_in(mpi_world, gpu_group, gpu_sweep, "host")
"""


@pytest.mark.parametrize("vendor", LIBRARIES)
def test_the_builtin_tests_pass_on_host_memory(tmp_path, vendor):
    run = shell(tmp_path, f"{CHECK} gpucomm/test_mpi.py gpucomm/test_mpi_windows.py", **LIBRARIES[vendor])
    assert run.status == 0
    assert run.report()["machine"]["libraries"]["mpi"].startswith(vendor)
    assert run.outcomes == {name: "skipped" if "cuda" in name else "passed" for name in run.outcomes}
    passed = [result for result in run.results.values() if result["outcome"] == "passed"]
    assert len(passed) == 16 and all(result["bytes_verified"] for result in passed)
    assert run.results["test_fenced_put[host]"]["control"]["trials"] > 0


@pytest.mark.parametrize(
    ("vendor", "also", "fault", "cause"),
    [("MPICH", "clash", "truncated", "truncated"), ("Open MPI", "more_ranks", "dead_peer", "rank 1")],
)
def test_a_users_tests_run_and_a_fault_is_contained(tmp_path, vendor, also, fault, cause):
    (tmp_path / "test_it.py").write_text(OWN_TESTS)
    run = shell(tmp_path, f"pytest {QUICK} -k 'sound or reuse or {also} or {fault}'", **LIBRARIES[vendor])
    assert "1 failed, 40 passed" in run.output
    assert run.outcomes[f"test_{fault}"] == "failed" and cause in run.results[f"test_{fault}"]["message"]


def test_a_failure_in_mpi_init_is_one_failure_with_its_log(tmp_path):
    run = shell(tmp_path, f"{CHECK} -k 'test_mpi and not cuda'", OMPI_MCA_pml="absent", **LIBRARIES["Open MPI"])
    start, *others = run.results.values()
    assert (run.status, start["id"], start["outcome"]) == (1, "gpucomm/test_mpi.py::test_start", "failed")
    assert "MPI_Init" in start["output"] and "absent" in start["output"]
    assert {each["message"] for each in others} == {f"needs MPI, which failed to start in {start['id']}"}


def test_an_injected_fault_is_found(tmp_path):
    (tmp_path / "test_it.py").write_text(DAMAGED_TESTS)
    run = shell(tmp_path, f"pytest {QUICK} --gpucomm-inject=zeros")
    assert list(run.outcomes.values()) == ["passed"] * 2


def test_another_librarys_launcher_is_named_as_the_cause(tmp_path):
    launcher = "mpiexec -n {n}"
    run = shell(tmp_path, f"{CHECK} -k 'test_mpi and start' --gpucomm-launcher='{launcher}'", **LIBRARIES["Open MPI"])
    assert "the launcher does not belong to the Open MPI" in run.results["test_start"]["message"]


def test_a_missing_mpi_skips_with_the_install_line(tmp_path):
    run = shell(tmp_path, f"{CHECK} -k 'test_mpi and start'", MPI4PY_LIBMPI="/absent/libmpi.so")
    assert (run.status, run.outcomes) == (1, {"test_start": "skipped"})
    assert "pip install mpi4py mpich" in run.results["test_start"]["message"]


@pytest.mark.parametrize(
    ("vendor", "library", "expected"),
    [
        ("Open MPI", "usr/lib/x86_64-linux-gnu/libmpi.so.40", "usr/bin/mpiexec.openmpi"),
        ("MPICH", "usr/lib/x86_64-linux-gnu/libmpich.so.12", "usr/bin/mpiexec.mpich"),
        ("Open MPI", "usr/lib64/openmpi/lib/libmpi.so.40", "usr/lib64/openmpi/bin/mpiexec"),
        ("Intel MPI", "opt/intel/mpi/lib/release/libmpi.so.12", "opt/intel/mpi/bin/mpiexec"),
    ],
)
def test_the_launcher_is_found_in_each_layout(tmp_path, vendor, library, expected):
    for program in "usr/bin/mpiexec", "usr/bin/mpiexec.openmpi", "usr/bin/mpiexec.mpich", expected:
        (tmp_path / program).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / program).touch(0o755)
    assert find_mpiexec(vendor, tmp_path / library) == str(tmp_path / expected)


def test_a_library_with_no_launcher_names_the_option(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match="--gpucomm-launcher"):
        find_mpiexec("Cray MPICH", tmp_path / "opt/cray/mpich/lib/libmpi.so")
