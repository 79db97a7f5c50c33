"""Whole cluster checks on pretend hosts: each host's own check, rails under load, and hosts that do not start."""

from collections import Counter

from heavy.test_hosts import MPI_PAIRS, QUICK, UCX_PAIRS, saved
from ranks import conftest
from ranks.pretend_hosts import limit, run_on_hosts

from pytest_gpucomm.results.fleet import survey

project = conftest.project

UCX_LOAD = "gpucomm/test_ucx_hosts.py::TestHosts::test_load[host]"
UCX_ALL_GATHER = "gpucomm/test_ucx_hosts.py::TestHosts::test_all_gather[host]"
MPI_ALL_REDUCE = "gpucomm/test_mpi_hosts.py::TestHosts::test_bus_bandwidth[all_reduce-host]"
EVERY_GPU = "gpucomm/test_p2p_hosts.py::test_every_gpu"
LIMIT = 10e6  # bytes a second


def blamed(project):
    return survey([project.path / "report.json"]).bad


def test_hosts_may_differ_in_their_gpus_and_each_runs_its_own_pairs_and_ipc(project):
    tests = "-k 'test_copy and push or test_interior_slice or every_gpu'"
    odd = "[ $(uname -n) = h2 ] && export CUDA_VISIBLE_DEVICES=0"
    run = run_on_hosts(project, 3, f"{QUICK} --gpucomm-hosts=3 --gpucomm-sim=pcie-2 {tests}", wrapper=odd)
    assert (run.status, run.leftovers()) == (0, [])
    assert "5 of 5 GPUs carried verified bytes; direct peer access verified on 4 of 4 pairs" in run.output
    assert "1 GPU on h2, where most hosts have 2" in run.output
    ipc = [each for each in saved(project)["results"] if each["family"] == "ipc" and each["outcome"] == "passed"]
    assert {each["host"]: each["loopback"] for each in ipc} == {"h1": False, "h2": True, "h3": False}


def test_of_two_hosts_the_one_with_the_bad_gpu_is_named(project):
    options = "--gpucomm-hosts=2 --gpucomm-sim=pcie-2 --gpucomm-inject=bitflip:host=h2,dst=1"
    run = run_on_hosts(project, 2, f"{QUICK} {options} -k 'test_copy and push or every_gpu'")
    report = saved(project)
    assert (run.status, report["pattern"]["host"], blamed(project)) == (1, "h2", ["h2"])
    assert "transfers failed on 1 (h2 GPU 0 -> GPU 1)" in run.output and "Intermittent" not in run.output
    assert "on h2: " in next(case.text for case in run.cases.values() if case.outcome == "failure")


def test_limited_links_are_kept_full_and_the_one_at_a_quarter_is_named(project):
    cables = {f"rail{rail}-h{host}": LIMIT for rail in (0, 1) for host in (1, 2, 3)} | {"rail1-h2": LIMIT / 4}
    switches = "; ".join(limit(*each) for each in cables.items())
    options = f"--gpucomm-alone --gpucomm-hosts=3 --gpucomm-sim=pcie-2 {UCX_LOAD} gpucomm/test_p2p_hosts.py"
    run = run_on_hosts(project, 3, options, rails=2, switches=switches)
    report = saved(project)
    problems = [(each["severity"], each["hosts"], each["nic"]) for each in report["problems"] if "nic" in each]
    assert (run.status, problems, blamed(project)) == (1, [("fail", ["h2"], "rail1")], ["h2"])
    for nic in report["nics"]:
        # How close the rate comes to the limit is for benchmarks/network.py, since this machine may be busy.
        assert 0 < nic["rate"] < 1.05 * cables[f"{nic['nic']}-{nic['host']}"]
    load = next(each for each in report["results"] if each["id"] == UCX_LOAD)
    for rank in range(6):
        assert sum(each["load"]["seconds"] for each in load["exchanges"] if each["dst"] == rank) > 7


def test_a_dead_rail_is_named(project):
    options = f"--gpucomm-hosts=3 --gpucomm-sim=pcie-2 --gpucomm-timeout=24 {UCX_PAIRS}"
    run = run_on_hosts(project, 3, f"{QUICK} {options}", rails=2, switches="ip link set rail1 down")
    assert (run.status, saved(project)["pattern"]) == (1, {"rail": "rail1"})


def test_an_all_gather_alone_names_the_host_that_no_other_can_reach(project):
    cut = "[ $host = 10.9.0.3 ] && nsenter -t $(cat pid-of-$host) -n ip route replace blackhole 10.9.0.0/29"
    options = f"--gpucomm-hosts=4 --gpucomm-require=ucx --gpucomm-timeout=24 {UCX_ALL_GATHER}"
    run_on_hosts(project, 4, f"{QUICK} {options}", cut)
    assert blamed(project) == ["h3"]


def test_the_peer_of_a_rank_that_crashed_is_not_blamed(project):
    options = f"--gpucomm-hosts=3 --gpucomm-require=mpi --gpucomm-inject=crash:host=h2 {MPI_PAIRS}"
    run_on_hosts(project, 3, f"{QUICK} {options}")
    assert blamed(project) == ["h2"]


def test_a_host_that_never_connects_is_named_and_the_others_are_checked(project):
    options = "--gpucomm-hosts=3 --gpucomm-sim=pcie-2 --gpucomm-timeout=20"
    options += " -k 'test_copy and push or test_pairs'"
    run = run_on_hosts(project, 3, f"{QUICK} {options}", "[ $host = 10.9.0.2 ] && exec sleep 300")
    assert (run.status, blamed(project), run.leftovers()) == (1, ["10.9.0.2"], [])
    assert "leave 10.9.0.2 out of the launcher" in run.output and "verified on 4 of 4 pairs" in run.output
    between = {each["id"]: each for each in saved(project)["results"]}
    assert [rank["host"] for rank in between[UCX_PAIRS]["ranks"]] == ["h1", "h3"] * 2
    assert (between[UCX_PAIRS]["outcome"], between[MPI_PAIRS]["outcome"]) == ("passed", "skipped")


def test_own_tests_that_shrink_for_a_silent_host_fail_the_run(project):
    project.write("""
        @pytest.mark.gpu_ranks("all")
        def test_it(gpu_group):
            gpu_group.barrier()
    """)
    silent = "[ $host = 10.9.0.2 ] && exec sleep 300"
    run = run_on_hosts(project, 3, "--gpucomm-sim=pcie-2 --gpucomm-timeout=15", silent, SLURM_JOB_NUM_NODES="3")
    assert run.status == 1 and "10.9.0.2" in run.output


def test_a_host_that_hangs_as_the_ranks_of_a_test_start_is_named_alone_and_left_out(project):
    # The survey starts 3 processes, and each test starts 6.
    hang = "[ $(uname -n) = h3 ] && [ $PMI_SIZE = 6 ] && exec sleep 300"
    tests = UCX_PAIRS, UCX_ALL_GATHER, MPI_PAIRS
    options = f"--gpucomm-hosts=3 --gpucomm-sim=pcie-2 --gpucomm-timeout=30 {' '.join(tests)}"
    run = run_on_hosts(project, 3, f"{QUICK} {options}", wrapper=hang)
    assert (run.status, blamed(project)) == (1, ["h3"]) and "leave h3 out of the launcher" in run.output
    results = {each["id"]: each for each in saved(project)["results"]}
    assert [results[test]["outcome"] for test in tests] == ["failed", "passed", "skipped"]
    assert [rank["host"] for rank in results[UCX_ALL_GATHER]["ranks"]] == ["h1", "h2"] * 2


def test_a_healthy_cluster_with_isolated_rails_passes(project):
    tests = "-k 'ucx_hosts and not load or every_gpu'"
    run = run_on_hosts(project, 3, f"{QUICK} --gpucomm-hosts=3 --gpucomm-sim=pcie-2 {tests}", rails=2)
    assert (run.status, run.outcomes["test_all_gather[host]"]) == (0, "passed")


def test_each_host_gets_a_rank_for_each_gpu_that_it_has(project):
    visible = {"h1": "-1", "h2": "0,1", "h3": "0,1,2", "h4": "0,1"}
    hide = "; ".join(f"[ $(uname -n) = {host} ] && export CUDA_VISIBLE_DEVICES={own}" for host, own in visible.items())
    tests = [UCX_PAIRS, UCX_ALL_GATHER, UCX_LOAD, MPI_ALL_REDUCE, EVERY_GPU]
    options = f"{QUICK} --gpucomm-hosts=4 --gpucomm-sim=nvswitch-8 {' '.join(tests)}"
    run = run_on_hosts(project, 4, options, rails=3, wrapper=hide)
    results = {each["id"]: each for each in saved(project)["results"]}
    assert ([results[test]["outcome"] for test in tests], run.leftovers()) == (["passed"] * 5, [])
    gpus = sorted((rank["host"], *rank["verified_gpus"]) for rank in results[EVERY_GPU]["ranks"])
    assert gpus == [("h2", 0), ("h2", 1), ("h3", 0), ("h3", 1), ("h3", 2), ("h4", 0), ("h4", 1)]
    for test in tests[:-1]:
        assert Counter(rank["host"] for rank in results[test]["ranks"]) == {"h1": 1, "h2": 2, "h3": 3, "h4": 2}
    assert Counter(nic["nic"] for nic in saved(project)["nics"]) == {"rail0": 4, "rail1": 3}
    assert "some ranks of h3 met no peer" in run.output
    assert saved(project)["reasons"] == ["required, but h1 needs gpus>=1, found 0 GPUs"]


def test_own_tests_on_unequal_hosts_with_equal_names(project):
    project.write("""
        @pytest.mark.gpu_ranks(4)
        def test_mpi_follows_nvshmems_order(nvshmem_team, mpi_world, gpu_group):
            assert gpu_group.hosts == ["pod", "pod", "pod#3", "pod#3"]
            assert nvshmem_team.rank == mpi_world.rank == gpu_group.rank

        @pytest.mark.gpu_ranks("all")
        def test_nvshmem(nvshmem_team, gpu_group):
            assert gpu_group.hosts == ["pod", "pod", "pod#3", "pod#3"] and nvshmem_team.gpus == [0, 1, 0, 1]

        @pytest.mark.gpu_ranks("all")
        def test_every_gpu(gpu_device, gpu_group):
            assert gpu_group.allgather(gpu_device.number) == [0, 0, 1, 1, 2]

        @pytest.mark.gpu_requires("gpus>=3")
        @pytest.mark.gpu_ranks("all")
        def test_condition(gpu_group):
            assert gpu_group.hosts == ["pod#3"] * 3

        @pytest.mark.gpu_requires("gpus>=3")
        def test_condition_with_mpi(mpi_world): pass
    """)
    hide = "ip address show eth0 | grep -q 10.9.0.1/ && own=0,1 || own=0,1,2; export CUDA_VISIBLE_DEVICES=$own"
    run = run_on_hosts(
        project,
        2,
        "--gpucomm-hosts=2 --gpucomm-sim=nvswitch-8",
        wrapper=f"echo pod > /proc/sys/kernel/hostname; {hide}",
    )
    assert list(run.outcomes.values())[:5] == ["passed"] * 4 + ["skipped"]
    assert run.cases["test_condition_with_mpi"].message == "needs gpus>=3, found 2 GPUs on pod"


def test_a_known_bad_gpu_that_only_a_larger_host_has_is_not_used(project):
    hide = "[ $(uname -n) = h3 ] || export CUDA_VISIBLE_DEVICES=0"
    options = "--gpucomm-hosts=3 --gpucomm-sim=pcie-2 --gpucomm-known-bad='host=h3,gpu=1: x'"
    run_on_hosts(project, 3, f"{QUICK} {options} {EVERY_GPU}", wrapper=hide)
    (result,) = saved(project)["results"]
    assert [rank["host"] for rank in result["ranks"] if "bytes_verified" in rank] == ["h1", "h2"]


def test_the_host_over_which_the_launcher_gives_up_is_named(project):
    # mpiexec may end without passing on the message of an ssh that exits at once.
    message = "ssh: connect to host $host port 22: No route to host"
    refuse = f'[ $host = 10.9.0.2 ] && {{ echo "{message}" >&2; sleep 0.5; exit 255; }}'
    run = run_on_hosts(project, 3, f"{QUICK} --gpucomm-hosts=3 --gpucomm-sim=pcie-2 -k every_gpu", refuse)
    assert run.status == 1 and "leave 10.9.0.2 out of the launcher" in run.output
