"""NCCL between pretend hosts: network namespaces that share one GPU, and that exchange data over sockets."""

import json
import os
import shutil

import pytest
from ranks import conftest
from ranks.pretend_hosts import limit, run_on_hosts

project = conftest.project

LOAD = "gpucomm/test_nccl_hosts.py::TestHosts::test_load"
LIMIT = 50e6  # bytes a second


@pytest.mark.gpu_requires("nccl", "mpi")
@pytest.mark.skipif(not shutil.which("tc"), reason="needs iproute2")
def test_nccl_loads_the_links_of_the_hosts_that_have_a_gpu(project):
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    run = run_on_hosts(
        project,
        3,
        f"--gpucomm-alone --gpucomm-hosts=3 {LOAD}",
        switches="; ".join(limit(f"to-h{host}", LIMIT) for host in (1, 2, 3)),
        wrapper="[ $(uname -n) = h2 ] && export CUDA_VISIBLE_DEVICES=-1",
        CUDA_VISIBLE_DEVICES=gpu,
        NCCL_SOCKET_IFNAME="eth0",
        NCCL_IB_DISABLE="1",
    )
    nics = json.loads((project.path / "report.json").read_text())["nics"]
    assert (run.outcomes["test_load"], [nic["host"] for nic in nics]) == ("passed", ["h1", "h3"])
    assert all(0 < nic["rate"] < 1.05 * LIMIT and nic["bit_error_bound"] for nic in nics)
