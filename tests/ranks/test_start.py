"""The first pool's processes start while pytest still collects, and must be like any later ones."""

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
    ],
    ids=["variable", "limit"],
)
def test_ranks_inherit_what_changed_after_collection(project, change, check):
    hook = f"def pytest_collection_finish():\n    if 'GPUCOMM_RANK_PROCESS' not in os.environ: {change}"
    project.write(f"from resource import *\n{hook}", "conftest.py")
    run = project.write(f"from resource import *\ndef test_first(gpu_group): assert {check}").run()
    assert (run.outcomes, run.leftovers()) == ({"test_first": "passed"}, [])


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
