"""The judge on made-up clusters: each host's own check, rails, NICs under load, and the ports' counters."""

import re

import pytest
from results.cluster import cluster, loaded, on_hosts, own_check, paired, rank_evidence, run_of
from results.test_bad_hosts import fleet_blames

from pytest_gpucomm.evidence import Load, RankRecord, RouteDetail
from pytest_gpucomm.machine.health import ErrorCount
from pytest_gpucomm.machine.topology import Port
from pytest_gpucomm.results.condensing import condensed
from pytest_gpucomm.results.hosts import machines
from pytest_gpucomm.results.output import conclude
from pytest_gpucomm.results.record import Problem, Result
from pytest_gpucomm.results.render.page import render
from pytest_gpucomm.results.render.summary import summary_lines

HOSTS = ["gpu-000", "gpu-001", "gpu-002"]


def checked(gpus=2, faults=None, others=(), **fields):
    own = [each for host in HOSTS for each in own_check(host, gpus, (faults or {}).get(host, lambda path: None))]
    return run_of([*own, *others], len(HOSTS), gpus, **fields)


def summary(report):
    return "\n".join(text for text, _ in summary_lines(report))


def with_ports(report, count=2):
    for machine in machines(report):
        machine.ports = [Port(f"mlx5_{number}", 1, "InfiniBand", True, 400) for number in range(count)]
    return report


def test_the_pairs_of_all_hosts_are_counted():
    report = checked(require=["p2p", "nvlink", "gpus>=2"])
    assert report.verdict == "pass"
    assert "3 of 3 hosts and 6 of 6 GPUs carried verified bytes; direct peer access verified on 6 of 6" in summary(
        report
    )


@pytest.mark.parametrize("host", HOSTS)
def test_one_host_does_not_prove_a_requirement_for_another(tmp_path, host):
    report = checked(require=["p2p"])
    report.results = [each for each in report.results if each.host != host or not each.paths[0].direct]
    conclude(report)
    assert report.reasons == [f"p2p is required, but direct peer access was not verified on {host}"]
    assert "on 4 of 6 pairs" in summary(report) and fleet_blames(report, tmp_path) == [host]


@pytest.mark.parametrize("host", HOSTS)
def test_a_bad_link_is_named_with_its_host(tmp_path, host):
    report = checked(4, {host: lambda path: {path.src, path.dst} == {1, 2}})
    assert report.pattern == {"host": host, "link": "1-2"} and len(report.causes) == 1
    assert f"34 of 36 pairs, transfers failed on 2 ({host} GPU 1 -> GPU 2," in summary(report)
    assert fleet_blames(report, tmp_path) == [host]


def test_of_two_hosts_the_one_whose_own_check_failed_is_blamed(tmp_path):
    between = paired("nccl", 2, rank_evidence(2, 2, lambda src, dst: dst == (1, 1), every_pair=False))
    report = run_of([*own_check(HOSTS[0]), *own_check(HOSTS[1], 2, lambda path: path.dst == 1), between], 2, 2)
    assert [cause.factors for cause in report.causes] == [{"host": HOSTS[1], "src": 0}]
    assert fleet_blames(report, tmp_path) == [HOSTS[1]]


def test_a_slow_link_is_not_hidden_by_the_same_link_of_another_host(tmp_path):
    report = checked(4, require=["bandwidth>=10GB/s"])
    for result in report.results:
        (path,) = result.paths
        is_slow = (result.host, path.src, path.dst) == (HOSTS[2], 2, 3)
        path.bandwidth_alone, path.timed_twice, path.load = 9e9 if is_slow else 9e10, is_slow, Load(10**9, 1.0)
        path.access = "both"
    conclude(report)
    assert [(each.kind, each.hosts, each.links) for each in report.problems] == [
        ("slow_link", [HOSTS[2]], [(2, 3)]),
        ("rate_below_required", [HOSTS[2]], [(2, 3)]),
    ]
    assert len(report.links) == 36 and render(report).count(", slow<td>") == 1


def test_an_xid_counts_on_a_host_that_only_checked_itself():
    report = checked(errors=[ErrorCount("xid_79", 1, 1, host=HOSTS[1])])
    assert [(each.kind, each.hosts) for each in report.problems] == [("gpu_fault", [HOSTS[1]])]


def test_a_host_with_fewer_gpus_passes_with_a_warning():
    report = checked()
    report.other_machines[0].gpus.pop()
    report.results = [each for each in report.results if each.host != HOSTS[1]] + own_check(HOSTS[1], 1)
    conclude(report)
    assert report.verdict == "pass" and "Warning: 1 GPU on gpu-001, where most hosts have 2." in summary(report)
    assert "5 of 5 GPUs carried verified bytes; direct peer access verified on 4 of 4 pairs" in summary(report)


def test_condensed_results_get_the_same_verdict():
    report = checked(4, require=["p2p"])
    whole = summary(report)
    report.results = [each for host in HOSTS for each in condensed(own_check(host, 4))]
    conclude(report)
    assert len(report.results) == 3 and summary(report) == whole
    failing = own_check(HOSTS[0], 2, lambda path: path.dst == 1)
    assert condensed(failing) == failing


@pytest.mark.parametrize("hosts", [3, 4, 9])
def test_a_dead_rail_is_named_and_no_host_is(tmp_path, hosts):
    report = cluster(hosts, 4, lambda src, dst: src[1] == 2)
    assert [cause.factors for cause in report.causes] == [{"rail": "mlx5_2:1"}]
    assert f"Rail mlx5_2:1 failed on all {hosts} hosts" in summary(report)
    assert [(each.action, each.hosts, each.nic) for each in report.problems] == [("investigate", [], "mlx5_2:1")]
    assert fleet_blames(report, tmp_path) == ["rail mlx5_2:1"]


@pytest.mark.parametrize("under_leaf", [(0, 1), (2, 3, 4, 5)])
def test_a_dead_leaf_switch_is_not_taken_for_one_nic(under_leaf):
    report = cluster(9, 4, lambda src, dst: src[1] == 1 and on_hosts(*under_leaf)(src, dst))
    assert [cause.factors for cause in report.causes] == [{"rail": "mlx5_1:1"}]
    assert {f"gpu-{host:03}" for host in under_leaf} <= set(report.problems[0].hosts)


def test_a_dead_rail_hides_no_bad_host():
    report = cluster(6, 4, lambda src, dst: src[1] == 0 or on_hosts(4)(src, dst))
    assert [cause.factors for cause in report.causes] == [{"rail": "mlx5_0:1"}, {"host": "gpu-004"}]


@pytest.mark.parametrize(
    ("by_nccl", "by_mpi", "factors"),
    [
        (lambda src, dst: (4, 2) in (src, dst), on_hosts(4), {"host": "gpu-004", "nic": "mlx5_2:1"}),
        (lambda src, dst: src[1] == 2, lambda src, dst: True, {"rail": "mlx5_2:1"}),
    ],
)
def test_a_library_that_does_not_tell_its_nic_blurs_nothing(by_nccl, by_mpi, factors):
    nccl, mpi = (paired(name, 4, rank_evidence(6, 4, bad, False)) for name, bad in [("nccl", by_nccl), ("mpi", by_mpi)])
    for rank in mpi.ranks:
        rank.nic = ""
    assert [cause.factors for cause in run_of([nccl, mpi], 6, 4).causes] == [factors]


@pytest.mark.parametrize("hosts", [2, 4])
@pytest.mark.parametrize("state", ["crashed", "stalled"])
def test_the_peer_that_saw_a_host_fail_is_not_blamed(tmp_path, hosts, state):
    ranks = [RankRecord(host=f"gpu-{number:03}", failed=True, **{state: number == 1}) for number in range(hosts)]
    report = run_of([Result(id="t", family="mpi", outcome="failed", ranks=ranks)], hosts, 1)
    assert report.pattern == {"host": "gpu-001"} and fleet_blames(report, tmp_path) == ["gpu-001"]


def test_the_login_node_is_not_blamed_for_a_launcher_that_reached_no_host(tmp_path):
    failure = Problem(
        "hosts_never_connected", "fail", "rerun", {"count": 0, "of": 3, "text": "srun: invalid partition"}
    )
    report = run_of([], 1, 2, hosts=3, observed=[failure])
    assert "no host was checked, because srun: invalid partition" in report.reasons
    assert fleet_blames(report, tmp_path) == [str(tmp_path / "run.json")]


def test_each_nic_gets_its_bytes_rate_and_bound():
    report = run_of([loaded(4, 2)], 4, 2)
    assert report.verdict == "pass" and not report.problems
    assert {(nic.bytes_sent, nic.bytes_received, nic.rate) for nic in report.nics} == {(450e9, 450e9, 5e10)}
    assert len(report.nics) == 8 and all(8e-13 < nic.bit_error_bound < 1e-12 for nic in report.nics)
    assert summary(report).count("below 8.4e-13") == render(report).count("below 8.4e-13") == 8


@pytest.mark.parametrize(
    ("hosts", "alone", "severity"),
    [(4, {}, "warning"), (4, {(1, 1): 4.9e10}, "warning"), (4, {(1, 1): 1.2e10}, "fail")],
    ids=["not-timed", "oversubscribed", "broken"],
)
def test_a_slow_nic_fails_only_if_it_is_slow_alone_with_two_peers(hosts, alone, severity):
    report = run_of([loaded(hosts, 2, lambda end: 1.2e10 if end == (1, 1) else 5e10, alone)], hosts, 2)
    assert [(each.severity, each.hosts) for each in report.problems] == [(severity, ["gpu-001"])]
    assert "gpu-001 mlx5_1:1: 12 GB/s under load, 24% of the 50 GB/s of similar NICs" in summary(report)


@pytest.mark.parametrize(("hosts", "slow_hosts"), [(4, range(4)), (2, [1])], ids=["whole-rail", "one-peer"])
def test_a_rail_that_is_slow_on_every_host_gets_one_warning(hosts, slow_hosts):
    slow = {(host, 1): 1e10 for host in slow_hosts}
    report = run_of([loaded(hosts, 2, lambda end: slow.get(end, 5e10), slow if hosts == 2 else ())], hosts, 2)
    assert [(each.severity, each.hosts, each.nic) for each in report.problems] == [("warning", [], "mlx5_1:1")]
    assert f"Slow: rail mlx5_1:1 reached at most 10 GB/s on its {hosts} hosts" in summary(report)


def test_a_host_with_a_bad_link_has_its_own_heat_maps():
    page = render(checked(4, {HOSTS[1]: lambda path: (path.src, path.dst) == (1, 2)}))
    figures = re.findall(r"<figcaption><b>p2p \w+ on (.*?)</b>(.*?)</figure>", page, re.DOTALL)
    assert {(where, 'class="failed"' in cells) for where, cells in figures} == {
        (HOSTS[1], True),
        ("the other hosts", False),
    }


def test_a_host_with_fewer_active_rails_fails(tmp_path):
    report = with_ports(cluster(3, 8), 8)
    for port in report.other_machines[1].ports[2:]:
        port.active = False
    conclude(report)
    assert report.verdict == "fail" and report.reasons[0].startswith("gpu-002 has 2 of the 8 active rail ports")
    assert fleet_blames(report, tmp_path) == ["gpu-002"]


@pytest.mark.parametrize("idle", [None, 3])
def test_each_required_port_must_carry_verified_bytes(idle):
    found = rank_evidence(3, 2, on_hosts(), every_pair=False)
    for rank, evidence in found.items():
        evidence.took(RouteDetail("tag", "rc_mlx5", ("mlx5_0:1" if rank == idle else evidence.nic,), ("InfiniBand",)))
    report = with_ports(run_of([paired("ucx", 2, found)], 3, 2))
    report.require, report.results[0].route_details = ["infiniband>=2"], found[0].route_details
    conclude(report)
    assert report.reasons == ["infiniband>=2 is required, but gpu-001 mlx5_1:1 carried no verified bytes"] * bool(idle)


@pytest.mark.parametrize(
    ("name", "count", "verdict"),
    [
        ("link_downed", 1, "fail"),
        ("symbol_error", 500, "fail"),
        ("symbol_error", 30, "pass"),
        ("packet_seq_err", 10**6, "pass"),
    ],
)
def test_a_bad_cable_fails_and_congestion_warns(name, count, verdict):
    report = with_ports(cluster(3, duration=100.0))
    report.errors = [ErrorCount(name, count, port="mlx5_1:1", host="gpu-002")]
    conclude(report)
    assert (report.verdict, [(each.hosts, each.nic) for each in report.problems]) == (
        verdict,
        [(["gpu-002"], "mlx5_1:1")],
    )


@pytest.mark.parametrize("domain", [None, "ab.1"])
def test_a_gpu_outside_its_multi_node_nvlink_fabric_fails(domain):
    report = cluster(3)
    report.machine.gpus[0].nvlink_domain, report.other_machines[0].gpus[1].fabric_ready = domain, False
    conclude(report)
    assert [(each.hosts, each.gpus) for each in report.problems] == [(["gpu-001"], [1])] * bool(domain)


def test_a_cut_between_two_switches_blames_no_host():
    report = cluster(8, 2, lambda src, dst: src[1] == 1 and (src[0] < 4) != (dst[0] < 4))
    assert (report.pattern, report.problems[0].hosts) == ({"rail": "mlx5_1:1"}, [])


@pytest.mark.parametrize("hosts", [3, 6])
def test_two_bad_nics_keep_their_names(hosts):
    report = cluster(hosts, 4, lambda src, dst: bool({(0, 1), (1, 2)} & {src, dst}))
    assert sorted(tuple(cause.factors.values()) for cause in report.causes) == [
        ("gpu-000", "mlx5_1:1"),
        ("gpu-001", "mlx5_2:1"),
    ]
