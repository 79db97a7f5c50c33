"""The first pool's processes start while pytest still collects, and must be like any later ones."""

import sys

import pytest
from probe.fake_driver import build_driver
from transport.user_runs import ISOLATED

NO_CHILDREN = """
def pytest_collection_finish():
    if "GPUCOMM_RANK_PROCESS" not in os.environ:
        with pytest.raises(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
"""


@pytest.mark.parametrize(
    ("change", "check"),
    [
        ("os.environ['LATE'] = 'yes'", "os.environ['LATE'] == 'yes'"),
        ("setrlimit(RLIMIT_NOFILE, (777, 777))", "getrlimit(RLIMIT_NOFILE) == (777, 777)"),
        ("os.umask(0o057)", "os.umask(0) == 0o057"),
        ("os.nice(19)", "os.nice(0) == 19"),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", "len(os.sched_getaffinity(0)) == 1"),
    ],
    ids=["variable", "limit", "umask", "nice", "affinity"],
)
def test_ranks_inherit_what_changed_after_collection(project, change, check):
    hook = f"def pytest_collection_finish():\n    if 'GPUCOMM_RANK_PROCESS' not in os.environ: {change}"
    project.write(f"from resource import *\n{hook}", "conftest.py")
    run = project.write(f"from resource import *\ndef test_first(gpu_group): assert {check}").run()
    assert (run.outcomes, run.leftovers()) == ({"test_first": "passed"}, [])


def test_mpi_can_be_chosen_after_collection(project):
    library = f"{sys.prefix}/openmpi/lib/libmpi.so.40"
    project.write(f"def pytest_collection_finish(): os.environ['MPI4PY_LIBMPI'] = {library!r}", "conftest.py")
    project.write("""
        def test_first(mpi_world):
            assert mpi_world.allreduce(1) == 2 and "OMPI_COMM_WORLD_RANK" in os.environ
    """)
    assert project.run(prefix=ISOLATED).outcomes == {"test_first": "passed"}


def test_sigterm_before_the_first_test_still_writes_junit(project):
    project.write("def pytest_collection_finish(): signal.raise_signal(signal.SIGTERM)", "conftest.py")
    run = project.write("def test_first(gpu_group): pass").run()
    assert (run.status, run.outcomes, run.leftovers()) == (2, {}, [])


def test_a_skipped_first_test_leaves_the_next_no_child(project):
    project.write("""
        @pytest.mark.skip
        def test_first(mpi_world): pass

        def test_plain():
            with pytest.raises(ChildProcessError):
                os.waitpid(-1, os.WNOHANG)
    """)
    assert project.run(prefix=ISOLATED).outcomes == {"test_first": "skipped", "test_plain": "passed"}


def test_a_run_that_finds_no_mpi_says_so(project):
    run = project.write("def test_first(mpi_world): pass").run("-q", {"MPI4PY_LIBMPI": "/no/libmpi.so"})
    assert "Skipped 1: needs mpi, found no MPI" in run.output and "UNVERIFIED" in run.output


@pytest.mark.parametrize(("marker", "status"), [("skip", 0), ("gpu_ranks(0)", 4)])
def test_a_first_test_that_never_runs_leaves_nothing(project, marker, status):
    run = project.write(f"@pytest.mark.{marker}\ndef test_first(mpi_world): pass").run(prefix=ISOLATED)
    assert (run.status, run.leftovers()) == (status, [])


@pytest.mark.parametrize(("arguments", "first"), [("--collect-only", ""), ("", "def test_plain(): pass")])
def test_nothing_starts_early_unless_the_first_test_needs_it(project, arguments, first):
    project.write(NO_CHILDREN, "conftest.py")
    assert project.write(f"{first}\ndef test_ranks(gpu_group): pass").run(arguments).status == 0


@pytest.mark.parametrize(("prefix", "policy"), [([], "SCHED_OTHER"), (["chrt", "--idle", "0"], "SCHED_IDLE")])
def test_ranks_are_scheduled_as_pytest_is(project, prefix, policy):
    body = f"assert os.sched_getscheduler(0) == os.{policy}"
    project.write(f"def test_own(gpu_group): {body}\ndef test_launched(mpi_world): {body}")
    assert project.run(prefix=[*ISOLATED, *prefix]).outcomes == {"test_own": "passed", "test_launched": "passed"}


def test_the_driver_is_left_alone_until_a_test_needs_the_machine(project, tmp_path):
    project.write("""
        def test_mpi(mpi_world):
            assert mpi_world.allreduce(1) == 2
            assert not os.path.exists("asked")

        def test_machine(gpu_topology):
            assert len(gpu_topology.gpus) == 4 and "MPICH" in gpu_topology.libraries["mpi"]
            assert os.path.exists("asked")
    """)
    driver = {"LD_LIBRARY_PATH": str(build_driver(tmp_path)), "CUDA_VISIBLE_DEVICES": "0,1,2,3"}
    run = project.run(env=driver | {"FAKE_FAULT": "nvmlInit:9", "FAKE_PID_FILE": "asked"}, prefix=ISOLATED)
    assert run.outcomes == {"test_mpi": "passed", "test_machine": "passed"}
    assert dict(run.cases["test_mpi"].properties)["gpucomm.libraries"].startswith("mpi MPICH")
