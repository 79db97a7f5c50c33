"""When a slow route fails, and when it only warns. The logs are made up, in the formats of NCCL's source."""

import ctypes
import os
import warnings
from types import SimpleNamespace

import pytest

from pytest_gpucomm import WrongRoute
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.machine.topology import Port
from pytest_gpucomm.results.routes import media
from pytest_gpucomm.sim.machines import simulated_machine
from pytest_gpucomm.system import rdma
from pytest_gpucomm.transports.fallback import RdmaOffer, judge_tcp
from pytest_gpucomm.transports.nccl.log import NcclLog
from pytest_gpucomm.transports.nccl.routes import allows_port, judge_routes

LISTED = "NET/IB : Using [0]mlx5_0:1/IB [RO]; OOB eth0:192.0.2.1<0>"
SOCKET = "Channel 00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"
LIBFABRIC = "Channel 00/0 : 0[0] -> 1[0] [send] via NET/AWS Libfabric/0/GDRDMA"
SHM = "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"
START, COMPLETE = (
    f"ncclCommInitRank comm 0x5a rank 0 nranks 8 cudaDev 0 nvmlDev 0 busId 1b000 commId 0x7 - Init {stage}"
    for stage in ("START", "COMPLETE")
)
NVLS = "NVLS comm 0x5a headRank 0 nHeads 8 nvlsRanks 8 buffSize 1048576 nvlsPerRankSize 3 nvlsTotalSize 24"


@pytest.fixture
def logged(tmp_path, monkeypatch):
    monkeypatch.setattr(rdma, "DEVICES", tmp_path)

    def write(*lines):
        (tmp_path / "log").write_text("".join(f"gpu01:7:9 [0] NCCL INFO {line}\n" for line in lines))
        return NcclLog(tmp_path / "log")

    return write


def outcome(judge, *arguments, **options):
    """Return the failure or the warning, or an empty string. A warning must also be in the report."""
    ledger.take()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            judge(*arguments, **options)
        except WrongRoute as wrong:
            return f"fails: {wrong}"
    assert [str(each.message) for each in caught] == ledger.take().notes
    return "".join(f"warns: {each.message}" for each in caught)


def judged(log, hosts="ab", machine=None, large=True, asked=()):
    """Judge rank 0 on GPU 0, whose peer is like it, but on GPU 1."""
    machine = machine or simulated_machine("pcie-2")

    def fetch(own, ranks):
        return dict.fromkeys(ranks, own._replace(offer=own.offer._replace(host=hosts[1]), gpu=machine.gpu(1).uuid))

    peers = SimpleNamespace(rank=0, size=len(hosts), hosts=hosts, fetch=fetch)
    return outcome(judge_routes, log, peers, machine, 0, large=large, asked=asked)


def nvlinked():
    machine = simulated_machine("pcie-2")
    machine.links, machine.p2p = {"0-1": "NV4"}, {"0-1": "OK"}
    return machine


@pytest.mark.parametrize(
    ("peer", "expected"),
    [
        (RdmaOffer("b", {"mlx5_1:1": "InfiniBand"}), "fails: UCX sent large messages from a to b by TCP, although"),
        (RdmaOffer("b", {"mlx5_1:1": "Ethernet"}), "warns: UCX sent large messages between hosts by TCP: their RDMA"),
        (RdmaOffer("b", {}, "it has none"), "warns: UCX sent large messages between hosts by TCP: it has none"),
    ],
)
def test_tcp_fails_only_if_both_hosts_have_ports_of_one_kind(peer, expected):
    assert outcome(judge_tcp, "UCX", RdmaOffer("a", {"mlx5_0:1": "InfiniBand"}), peer).startswith(expected)


def test_nccl_on_sockets_fails_where_it_lists_rdma(logged):
    assert judged(logged(LISTED, SOCKET)).startswith("fails: NCCL sent large messages from a to b by TCP")
    assert judged(logged(LISTED, SOCKET), large=False) == ""
    assert judged(logged(LISTED, SOCKET.replace("Socket", "IB"))) == ""
    assert judged(None) == ""


def test_with_several_communicators_only_tcp_is_judged(logged):
    several = COMPLETE, COMPLETE.replace("0x5a", "0x6b"), LISTED
    assert judged(logged(*several, SOCKET.replace("0[0] -> 1", "1[0] -> 0"))).startswith("fails")
    assert judged(logged(*several, SHM), "aa", nvlinked()) == ""


def test_ranks_that_pose_as_hosts_on_one_gpu_raise_no_alarm(logged, monkeypatch):
    monkeypatch.setenv("NCCL_NET", "Socket")
    assert judged(logged(LISTED, SOCKET), hosts="aa") == ""


@pytest.mark.parametrize("setting", ["NCCL_NET=Socket", "NCCL_IB_DISABLE=1"])
def test_a_setting_from_nccls_own_file_makes_it_a_warning(logged, setting):
    name, value = (part.encode() for part in setting.split("="))
    libc = ctypes.CDLL(None)
    libc.setenv(name, value, 1)  # NCCL does this with each line of nccl.conf.
    try:
        assert judged(logged(LISTED, SOCKET)).endswith(f"between hosts by TCP: {setting} excludes RDMA")
    finally:
        libc.unsetenv(name)


def test_nccl_that_lists_no_rdma_warns_with_the_reason(logged, tmp_path):
    assert judged(logged(SOCKET)).endswith("a host has no active RDMA port")
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    (tmp_path / "mlx5_0/ports/1/state").write_text("4: ACTIVE\n")
    assert "warns: NCCL sent large messages between hosts by TCP: NCCL lists none" in judged(logged(SOCKET))


@pytest.mark.parametrize(
    ("provider", "medium", "result"),
    [("efa, fabric is efa (found 4 nics)", "gpudirect_rdma", ""), ("tcp;ofi_rxm", "tcp", "fails")],
)
def test_libfabric_is_what_its_provider_is(logged, provider, medium, result):
    log = logged(LISTED, f"NET/OFI Selected provider is {provider}", LIBFABRIC)
    assert (media(*log.transports(0)), judged(log)[:5]) == ({medium}, result)


@pytest.mark.parametrize(("via", "fetched"), [("NET/IB/0/GDRDMA", 0), ("NET/Socket/0", 127)])
def test_a_rank_of_a_large_cluster_fetches_at_most_one_end_from_each_host(logged, via, fetched):
    log = logged(*(f"Channel 00/0 : 0[0] -> {peer}[0] [send] via {via}" for peer in range(8, 1024)))
    asked = []
    peers = SimpleNamespace(rank=0, size=1024, hosts=[f"h{rank // 8}" for rank in range(1024)])
    peers.fetch = lambda own, ranks: asked.extend(ranks) or {}
    judge_routes(log, peers, simulated_machine("pcie-2"), 0, large=True, asked=())
    assert len(asked) == len({rank // 8 for rank in asked}) == fetched


def test_shared_memory_fails_only_between_nvlink_peers(logged):
    assert "from GPU 0 to GPU 1 on a through shared memory, although they are NV4" in judged(
        logged(SHM), "aa", nvlinked()
    )
    assert judged(logged(SHM), "aa") == ""
    refusing = nvlinked()
    refusing.p2p = {"0-1": "NS"}
    assert judged(logged(SHM), "aa", refusing).startswith("warns")


@pytest.mark.parametrize(("name", "value"), [("NCCL_P2P_DISABLE", "1"), ("NCCL_P2P_LEVEL", "LOC")])
def test_shared_memory_by_a_setting_warns_unless_the_test_made_it(logged, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    expected = f"warns: NCCL used shared memory between NVLink peers: {name}={value} excludes P2P"
    assert judged(logged(SHM), "aa", nvlinked()) == expected
    assert judged(logged(SHM), "aa", nvlinked(), asked={name: value}) == ""


@pytest.mark.parametrize(
    ("lines", "transports"),
    [((START, COMPLETE, NVLS), ["NVLS"]), ((START, NVLS, COMPLETE), []), ((COMPLETE, START, NVLS), [])],
)
def test_nvls_counts_once_a_collective_has_chosen_it(logged, lines, transports):
    assert logged(*lines).transports(0) == transports


def test_a_rail_and_a_plane_are_no_part_of_a_ports_name(logged):
    log = logged("NET/IB : Using [0]mlx5_0:1:3/IB [1]mlx5_1:1::2/RoCE ; OOB eth0:192.0.2.1<0>")
    assert log.ports() == {"mlx5_0:1": "InfiniBand", "mlx5_1:1": "Ethernet"}


@pytest.mark.parametrize(
    ("setting", "allowed"),
    [
        ("", [1, 10]),
        ("mlx5_1", [1, 10]),
        ("=mlx5_1:1", [1]),
        ("^=mlx5_1", [10]),
        ("mlx5:2", []),
        ("a,mlx5_10:1:0", [10]),
    ],
)
def test_the_ports_that_nccl_ib_hca_allows(setting, allowed):
    assert [number for number in (1, 10) if allows_port(setting, f"mlx5_{number}", 1)] == allowed


@pytest.mark.parametrize(("setting", "expected"), [("", "fails: "), ("Socket", "warns: ")])
def test_tcp_between_hosts_with_efa_fails_unless_it_is_meant(logged, monkeypatch, setting, expected):
    machine = simulated_machine("pcie-2")
    machine.ports, machine.verbs_devices = [Port("rdmap16s0", 1, "Unknown", True)], True
    monkeypatch.setenv("NCCL_NET", setting)
    assert judged(logged(SOCKET), machine=machine).startswith(expected)


@pytest.mark.parametrize("domain", [None, "ab.1"])
def test_the_network_within_an_nvlink_domain_warns(logged, domain):
    machine = simulated_machine("pcie-2")
    machine.gpus[0].nvlink_domain = domain
    assert ("share an NVLink domain" in judged(logged(LIBFABRIC), machine=machine)) == bool(domain)


@pytest.mark.parametrize(
    ("given", "used"), [("", "INIT,BOOTSTRAP,ENV,TUNING"), ("net", "NET,INIT,TUNING"), ("^TUNING,COLL", "^COLL")]
)
def test_a_verbose_log_still_shows_the_forced_algorithm(logged, monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", {"NCCL_DEBUG": "INFO", "NCCL_ALGO": "Tree", "NCCL_DEBUG_SUBSYS": given})
    monkeypatch.setattr(NcclLog, "_follow", lambda self: None)
    logged().start()
    assert os.environ["NCCL_DEBUG_SUBSYS"] == used
