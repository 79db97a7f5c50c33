"""Each example project, copied out and run as its README says."""

import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from ranks.test_launchers import RSH, TWO_HOSTS
from transport.user_runs import QUICK, shell

EXAMPLES = Path(__file__).parents[2] / "conftest_examples"

# Takes `-n N` and the command, and has MPICH's mpiexec put the ranks on the two hosts in turn.
SRUN = """#!/bin/sh
while [ "$1" != -n ]; do shift; done
exec mpiexec -launcher rsh -launcher-exec ./rsh -iface to-b -hosts 10.9.0.1,10.9.0.2 "$@"
"""


@pytest.fixture
def example(tmp_path):
    return lambda name: shutil.copytree(EXAMPLES / name, tmp_path / name)


def test_an_example_finds_its_own_modules_inside_a_clone():
    command = [Path(sys.executable).with_name("pytest"), "--collect-only", "-q", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=EXAMPLES / "custom_transport", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_project_ci(example):
    folder = example("project_ci")
    cpu_job, gpu_job = (folder / ".github/workflows/test.yml").read_text().split("  gpu:")
    plain, simulated = re.findall(r"run: (pytest.*)", cpu_job)
    (require,) = re.findall(r'GPUCOMM_REQUIRE: "(.*)"', gpu_job)
    run = shell(folder, f"{plain} -n 0")
    assert run.status == 0 and "1 passed, 2 skipped" in run.output
    run = shell(folder, simulated)
    assert run.status == 0 and "5 passed" in run.output and "SIMULATED" in (folder / "gpucomm.html").read_text()
    run = shell(folder, "pytest -n 0", GPUCOMM_REQUIRE=require)
    assert run.status == 1 and "UNVERIFIED" in run.output


def test_custom_transport(example):
    folder = example("custom_transport")
    run = shell(folder, f"pytest {QUICK} -k sizes")
    (finding,) = run.results["TestMailbox::test_sizes[send]"]["findings"]
    assert (run.status, finding["kind"], finding["start"], finding["stop"]) == (1, "unwritten", 2**22, 2**22 + 13)
    source = folder / "mailbox_transport.py"
    source.write_text(re.sub(r"max\(1, .*# the bug.* as in ", "", source.read_text()))
    run = shell(folder, f"pytest {QUICK}")
    assert run.status == 0 and "11 passed, 1 skipped" in run.output


def test_nvshmem_team(example):
    run = shell(example("nvshmem_team"), f"pytest {QUICK} --gpucomm-sim=pcie-2")
    assert run.outcomes == {"test_with_the_barrier": "passed", "test_without_the_barrier": "failed"}
    assert run.results["test_without_the_barrier"]["message"].startswith("rank 0")
    assert run.kinds("test_without_the_barrier") == {"stale"}


def test_torch_all_reduce_says_what_it_needs(example):
    """tests/heavy runs it on PyTorch."""
    run = shell(example("torch_all_reduce"), f"pytest {QUICK} --gpucomm-sim=pcie-2")
    assert run.status == 0 and set(run.outcomes.values()) == {"skipped"}
    assert {result["message"] for result in run.results.values()} == {
        "needs torch, found no PyTorch: pip install torch"
    }


def test_new_driver(example):
    folder = example("new_driver")
    options = "--gpucomm-sim=pcie-2 --gpucomm-level=quick -k '1MiB or (test_p2p.py and both-peer_async)'"
    assert shell(folder, f"./check-driver before new {options}").status == 0
    assert shell(folder, f"./check-driver after new {options} --gpucomm-inject=zeros:access=both").status == 1
    run = shell(folder, "./check-driver judge new --require='gpus>=2'")
    assert run.status == 1 and "None failed in the baseline" in run.output
    assert f"\ndrain: {socket.gethostname().partition('.')[0]}\n" in run.output
    assert "1 of 1 node cannot go back into service" in (folder / "new/fleet.html").read_text()
    assert shell(folder, "./check-driver judge next").status == 4


def test_the_health_check_drains_a_node_only_for_a_verdict(example):
    folder = example("slurm_job")
    (folder / "scontrol").write_text('#!/bin/sh\necho "$@" >> drained\n')
    (folder / "scontrol").chmod(0o755)
    options = "--gpucomm-sim=pcie-2 -k 'test_p2p.py and both-peer_async'"

    def drained(path, more_options=""):
        (folder / "drained").write_text("")
        command = f'PATH="$PWD:{path}" ./health.sbatch {options} {more_options}'
        status = shell(folder, command, SLURMD_NODENAME="gpu01", SLURM_GPUS_ON_NODE="2").status
        return status, (folder / "drained").read_text()

    assert drained("$PATH") == (0, "")
    assert drained("$PATH", "--gpucomm-inject=zeros") == (
        1,
        "update NodeName=gpu01 State=DRAIN Reason=gpucomm: drain\n",
    )
    # The failed report of the last run is still there.
    assert drained("$PATH", "--no-such-option") == (4, "")
    assert drained("/usr/bin:/bin") == (127, "")


def test_slurm_job(example):
    folder = example("slurm_job")
    for name, script in ("srun", SRUN), ("rsh", RSH):
        (folder / name).write_text(script)
        (folder / name).chmod(0o755)
    run = shell(
        folder,
        'PATH="$PWD:$PATH" ./job.sbatch --gpucomm-level=quick',
        prefix=["unshare", "-rn", "sh", "-c", TWO_HOSTS, "-"],
        SLURM_JOB_ID="7",
    )
    report = run.report("report-7.json")
    assert (run.status, report["machine"]["nodes"]) == (0, 2)
    assert [result["outcome"] for result in report["results"]] == ["passed", "skipped"]


@pytest.mark.parametrize(("name", "library"), [("nixl_transport", "nixl"), ("holoscan", "Holoscan")])
def test_an_example_skips_without_its_library(example, name, library):
    """tests/heavy runs them with it."""
    run = shell(example(name), f"pytest {QUICK} -k 'host_frames or (TestHost and sizes)'")
    assert (run.status, set(run.outcomes.values())) == (0, {"skipped"})
    assert all(library in result["message"] for result in run.results.values())


def test_the_advice_for_a_route_on_host_memory_is_not_about_cuda(example):
    run = shell(example("ucx_routes"), f"pytest {QUICK} -k 'a_frame and host'", UCX_TLS="tcp,cuda_copy")
    (result,) = run.results.values()
    assert result["outcome"] == "failed" and "UCX_TLS" in result["message"]
    assert "libcuda" not in " ".join(result["advice"])
