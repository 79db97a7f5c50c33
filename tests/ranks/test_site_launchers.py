"""Launchers as sites configure them: what reaches other hosts, and allocations that are too small."""

import json
import shutil
from pathlib import Path

import pytest
from ranks.test_launchers import OPEN_MPI, TWO_HOSTS
from transport.user_runs import ISOLATED

from pytest_gpucomm.ranks.carried import to_carry, with_carried
from pytest_gpucomm.ranks.launchers import lack_of_room

needs_open_mpi = pytest.mark.skipif(not shutil.which(OPEN_MPI), reason="needs Open MPI: run scripts/test")

# Like ssh, it starts the command with none of the caller's variables.
SSH = """#!/bin/sh
shift
exec nsenter -t $HOST_B -n -u env -i HOME="$HOME" PATH="$PATH" TMPDIR="$TMPDIR" RUN_MARK="$RUN_MARK" sh -c "$*"
"""
FOR_EVERY_HOST = {"NCCL_IB_HCA": "=mlx5_0:1,mlx5_1:1", "UCX_TLS": "^rc", "NVSHMEM_HCA_LIST": "mlx5_0:1"}
FOR_ONE_HOST = {
    "CUDA_VISIBLE_DEVICES": "",
    "NCCL_HOSTID": "a",
    "NCCL_DEBUG_FILE": "nccl.log",
    "UCX_LOG_FILE": "ucx.log",
    "NVSHMEM_DEBUG_FILE": "nvshmem.log",
}


@needs_open_mpi
def test_open_mpi_with_a_hostfile_of_two_slots(project):
    (project.path / "agent").write_text(SSH)
    (project.path / "agent").chmod(0o755)
    (project.path / "hosts").write_text("10.9.0.1 slots=1\n10.9.0.2 slots=1\n")
    launcher = f"{OPEN_MPI} --allow-run-as-root --prtemca plm_ssh_agent {project.path}/agent --hostfile hosts -n {{n}}"
    run = project.write("""
        import json, pathlib

        @pytest.mark.gpu_ranks(3)
        def test_too_many(): pass

        def test_environment(gpu_group):
            pathlib.Path(f"{gpu_group.hosts[gpu_group.rank] == 'b'}.json").write_text(json.dumps(dict(os.environ)))
    """).run(
        f"--gpucomm-launcher='{launcher}'",
        env=FOR_EVERY_HOST | FOR_ONE_HOST | {"LD_LIBRARY_PATH": "/opt/nccl/lib:/opt/ucx/lib"},
        prefix=["unshare", "-rn", "sh", "-c", TWO_HOSTS, "-"],
    )
    assert list(run.outcomes.values()) == ["skipped", "passed"]
    assert run.cases["test_too_many"].message.startswith("needs 3 ranks, found that the allocation allows fewer: ")
    here, there = (json.loads((project.path / f"{is_b}.json").read_text()) for is_b in (False, True))
    assert (FOR_EVERY_HOST | FOR_ONE_HOST).items() <= here.items()
    assert FOR_EVERY_HOST.items() <= there.items() and not FOR_ONE_HOST.keys() & there.keys()
    assert "/opt/nccl/lib:/opt/ucx/lib" in there["LD_LIBRARY_PATH"]
    assert (run.status, run.leftovers()) == (0, [])


@needs_open_mpi
@pytest.mark.parametrize("slots", [1, 2], ids=["one-slot-for-each-gpu", "an-idle-process"])
def test_open_mpi_with_a_host_that_has_fewer_gpus(project, slots):
    (project.path / "agent").write_text(SSH.replace("env -i", "env -i CUDA_VISIBLE_DEVICES=0"))
    (project.path / "agent").chmod(0o755)
    hosts = f"--host 10.9.0.1:2,10.9.0.2:{slots} --map-by node --bind-to none -x MPI4PY_LIBMPI"
    launcher = f"{OPEN_MPI} --allow-run-as-root --prtemca plm_ssh_agent {project.path}/agent {hosts} -n {{n}}"
    test = "gpucomm/test_mpi_hosts.py::TestHosts::test_all_gather[host]"
    run = project.run(
        f"--gpucomm-launcher='{launcher}' --gpucomm-hosts=2 --gpucomm-sim=pcie-2 --gpucomm-alone --gpucomm-level=quick "
        f"--gpucomm-report=report.json {test}",
        env={"MPI4PY_LIBMPI": str(Path(OPEN_MPI).parents[1] / "lib/libmpi.so.40"), "OMPI_MCA_pml": "ob1"},
        prefix=["unshare", "-rn", "sh", "-c", TWO_HOSTS, "-"],
    )
    (result,) = json.loads((project.path / "report.json").read_text())["results"]
    assert (result["outcome"], [rank["host"] == "b" for rank in result["ranks"]]) == ("passed", [False, True, False])
    assert "at exit" not in run.output and run.leftovers() == []


def test_files_that_are_read_are_carried_and_files_that_are_written_are_not():
    read = dict.fromkeys(["NCCL_TOPO_FILE", "NCCL_CONF_FILE", "NCCL_DEBUG", "UCX_LOG_LEVEL"], "x")
    written = dict.fromkeys(["NCCL_TOPO_DUMP_FILE", "UCX_PROFILE_FILE", "UCX_STATS_DEST"], "x")
    assert to_carry(read | written | {"HOME": "x"}) == read


def test_what_a_site_sets_for_one_rank_stays():
    given = {"UCX_NET_DEVICES": "mlx5_3:1", "LD_LIBRARY_PATH": "/mpi:/b"}
    carried = {"UCX_NET_DEVICES": "all", "UCX_TLS": "rc", "LD_LIBRARY_PATH": "/a:/b"}
    assert with_carried(given, carried) == given | {"UCX_TLS": "rc", "LD_LIBRARY_PATH": "/a:/mpi:/b"}


@pytest.mark.parametrize(
    ("printed", "lacks_room"),
    [
        ("srun: error: Unable to create step for job 3: More processors requested than permitted", True),
        ("srun: error: Unable to allocate resources: Requested node configuration is not available", True),
        ("srun: error: Only allocated 1 nodes asked for 2", True),
        ("Your job has requested more processes than the ppr for\nthis topology can support:", True),
        ("srun: error: Unable to allocate resources: Invalid partition name specified", False),
        ("ssh: connect to host gpu-02 port 22: No route to host", False),
    ],
)
def test_only_a_lack_of_room_is_taken_for_one(printed, lacks_room):
    assert bool(lack_of_room(printed)) == lacks_room


def test_a_launcher_with_no_room_for_one_rank_is_a_failure(project):
    (project.path / "srun").write_text("echo 'srun: error: More processors requested than permitted' >&2; exit 1")
    run = project.write("""
        @pytest.mark.gpu_ranks(1)
        def test_one(): pass

        def test_two(gpu_group): pass
    """).run("--gpucomm-launcher='sh srun -n {n}'", prefix=ISOLATED)
    assert list(run.outcomes.values()) == ["error", "skipped"]
    assert all("More processors requested" in case.message + case.text for case in run.cases.values())
