"""Whole runs on pretend hosts, with real mpiexec, MPI and UCX. pytest runs on a login node that gets no rank."""

import json

from probe.fake_driver import build_driver
from ranks import conftest
from ranks.pretend_hosts import run_on_hosts

project = conftest.project

QUICK = "--gpucomm-alone --gpucomm-level=quick"
UCX_PAIRS = "gpucomm/test_ucx_hosts.py::TestHosts::test_pairs[host]"
MPI_PAIRS = "gpucomm/test_mpi_hosts.py::TestHosts::test_pairs[host]"


def saved(project):
    return json.loads((project.path / "report.json").read_text())


def by_hosts(result):
    """Each direction between two hosts, and how it failed or else whether it verified bytes."""
    return {
        tuple(result["ranks"][each[end]]["host"] for end in ("src", "dst")): each.get("failure")
        or bool(each.get("bytes_verified"))
        for each in result["exchanges"]
    }


def test_every_simulated_gpu_of_every_host_takes_part(project):
    run = run_on_hosts(project, 3, f"{QUICK} --gpucomm-hosts=3 --gpucomm-sim=pcie-2 -k '_hosts.py'")
    passed = [result for result in saved(project)["results"] if result["outcome"] == "passed"]
    assert (run.status, [len(result["ranks"]) for result in passed]) == (0, [6] * 8)
    assert "3 of 3 hosts and 6 of 6 GPUs carried verified bytes" in run.output


def test_hosts_that_the_launcher_does_not_reach_are_a_gap(project):
    run = run_on_hosts(project, 2, f"{QUICK} --gpucomm-hosts=3 --gpucomm-require=mpi {MPI_PAIRS}")
    assert run.status == 1 and "UNVERIFIED: 1 of 3 hosts got no rank; 2 of 3 hosts carried" in run.output


def test_a_host_that_hangs_is_named_and_hides_no_other_pair(project):
    options = "--gpucomm-hosts=5 --gpucomm-require=mpi --gpucomm-timeout=40 --gpucomm-inject=hang:host=h3"
    run = run_on_hosts(project, 5, f"{QUICK} {options} {UCX_PAIRS} {MPI_PAIRS}")
    report = saved(project)
    assert (run.status, report["pattern"], run.leftovers()) == (1, {"host": "h3"}, [])
    for result in report["results"]:
        found = by_hosts(result)
        assert {ends for ends, state in found.items() if state == "hung"} == {("h3", "h1"), ("h3", "h4")}
        assert [state for ends, state in found.items() if "h3" not in ends] == [True] * 8


def test_gpus_and_xids_are_those_of_the_hosts_that_ran_ranks(project, tmp_path):
    project.write("""
        from pytest_gpucomm.evidence import Arrival, ledger

        @pytest.mark.gpu_ranks("all")
        def test_it(gpu_group):
            gpu = gpu_group.local_rank
            ledger.current.passed(8, Arrival(gpu, gpu, "memcpy"))  # The stand-in driver cannot copy.
            if gpu_group.hosts[gpu_group.rank] == "h2":
                with open(os.environ["FAKE_ERRORS"], "w") as errors:
                    print("xid 3 79 ecc 2 0", file=errors)
    """)
    driver = f"export LD_LIBRARY_PATH={build_driver(tmp_path)} FAKE_ERRORS={tmp_path}/errors-$host"
    run = run_on_hosts(project, 2, "--gpucomm-hosts=2", driver, CUDA_VISIBLE_DEVICES="2,3", MPI4PY_LIBMPI="/absent")
    report = saved(project)
    assert (run.status, run.outcomes) == (1, {"test_it": "passed", "verdict": "failure"})
    assert [(error["host"], error["gpu"], error["name"], error["count"]) for error in report["errors"]] == [
        ("h2", 0, "ecc_corrected", 1),
        ("h2", 1, "xid_79", 1),
    ]
    assert "FAIL: h2 GPU 1 (PCI" in run.output and "2 of 2 hosts and 4 of 4 GPUs" in run.output
    assert "login" not in json.dumps(report)


def test_a_known_bad_host_is_left_out(project):
    options = "--gpucomm-hosts=3 --gpucomm-sim=pcie-2 --gpucomm-inject=bitflip:host=h1 --gpucomm-known-bad='host=h1: x'"
    run = run_on_hosts(project, 3, f"{QUICK} {options} -k 'ucx_hosts or every_gpu'")
    ran = {each["id"].split("::")[-1]: each for each in saved(project)["results"] if each["outcome"] != "skipped"}
    outcomes = {name: each["outcome"] for name, each in ran.items()}
    assert outcomes == {
        "test_every_gpu": "passed",
        "test_pairs[host]": "passed",
        "test_load[host]": "passed",
        "test_all_gather[host]": "xfailed",
    }
    assert by_hosts(ran["test_pairs[host]"]) == {("h2", "h3"): True, ("h3", "h2"): True}
    assert saved(project)["reasons"] == ["the filter of --gpucomm-inject=bitflip:host=h1 matched no transfer"]
    assert "2 of 3 hosts and 4 of 6 GPUs" in run.output


def test_own_tests_may_use_a_part_of_a_slurm_allocation(project):
    project.write("""
        @pytest.mark.gpu_ranks(2)
        def test_it(gpu_group):
            assert gpu_group.hosts == ["h1", "h2"]
    """)
    run = run_on_hosts(project, 2, "--gpucomm-require='nodes>=2' --gpucomm-sim=pcie-2", SLURM_JOB_NUM_NODES="2")
    assert (run.status, saved(project)["verdict"]) == (0, "pass")


def test_a_host_with_no_route_to_the_others_is_named_and_hides_no_other_pair(project):
    cut = "[ $host = 10.9.0.3 ] && nsenter -t $(cat pid-of-$host) -n ip route replace blackhole 10.9.0.0/29"
    run_on_hosts(project, 4, f"{QUICK} --gpucomm-hosts=4 --gpucomm-require=ucx --gpucomm-timeout=40 {UCX_PAIRS}", cut)
    report = saved(project)
    assert report["pattern"] == {"host": "h3"}
    assert [state for ends, state in by_hosts(report["results"][0]).items() if "h3" not in ends] == [True] * 6


def test_mpi_makes_progress_while_a_rank_waits_for_the_others(project):
    # Over TCP, a large message moves only while its sender calls MPI.
    project.write("""
        def start_sending():
            from mpi4py.MPI import COMM_WORLD
            buffer = bytearray(2**24)
            return COMM_WORLD.Recv(buffer, 0) if COMM_WORLD.rank else COMM_WORLD.Isend(buffer, 1)

        @pytest.fixture
        def requests():
            yield (requests := [start_sending()])
            assert all(request is None or request.Wait() for request in requests)

        @pytest.mark.gpu_ranks(2, timeout=30)
        def test_it(requests, mpi_world):
            requests.append(start_sending())
    """)
    assert run_on_hosts(project, 2, "").outcomes["test_it"] == "passed"
