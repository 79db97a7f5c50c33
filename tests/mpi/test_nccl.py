"""What needs no NCCL to check: the refusal of bad calls before they reach it, and the reading of its log."""

import os
from types import SimpleNamespace

import pytest

from pytest_gpucomm import BadInput, Gpu, Host, NcclComm, Unavailable
from pytest_gpucomm.sim.driver import SimDriver
from pytest_gpucomm.sim.machines import simulated_machine
from pytest_gpucomm.suite.builtin import test_nccl_algorithms as algorithms
from pytest_gpucomm.suite.builtin.nccl_adapter import NcclAdapter
from pytest_gpucomm.transports.nccl import routes
from pytest_gpucomm.transports.nccl.comm import allow_shared_gpus
from pytest_gpucomm.transports.nccl.log import NcclLog


@pytest.fixture
def gpus():
    driver = SimDriver(simulated_machine("pcie-2"))
    yield (gpus := [Gpu(driver, index) for index in range(2)])
    for gpu in gpus:
        gpu.close()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda comm, own, other: comm.send(other, 1), "is on GPU 0, so it cannot take <Buffer of 64 B on GPU 1>"),
        (lambda comm, own, other: comm.recv(Host().alloc(8), 1), "cannot take <Buffer of 8 B on host>"),
        (lambda comm, own, other: comm.send(own.array[::2], 1), "not contiguous"),
        (lambda comm, own, other: comm.send(own, 2), "peer must be a rank from 0 to 1"),
        (lambda comm, own, other: comm.send(own, 0), "only within group"),
        (lambda comm, own, other: comm.all_gather(own, own), "must have 128 bytes, not 64"),
        (lambda comm, own, other: comm.all_to_all(own[:7], own[8:15]), "does not divide"),
        (lambda comm, own, other: comm.all_reduce(own, own), "give dtype="),
        (lambda comm, own, other: comm.all_reduce(own[:8], own, "int32"), "must have 64 bytes, not 8"),
        (lambda comm, own, other: comm.all_reduce(own[1:9], own[1:9], "int32"), "whole, aligned elements"),
        (lambda comm, own, other: comm.all_reduce(own, own, "int32", "prod"), "choose sum, max, min"),
        (lambda comm, own, other: comm.reduce_scatter(own, own, "int32"), "must have 128 bytes, not 64"),
        (lambda comm, own, other: comm.broadcast(own, 2), "root must be a rank from 0 to 1"),
        (lambda comm, own, other: comm.all_to_all_v(own, own, [64, 0], [8, 8]), "2 sizes that add up to its own"),
    ],
)
def test_a_bad_call_is_refused(gpus, call, cause):
    nothing_to_call = SimpleNamespace(send=None, recv=None)
    comm = NcclComm(SimpleNamespace(communicator=nothing_to_call, rank=0, size=2, log=None), gpus[0])
    with pytest.raises(BadInput, match=cause):
        call(comm, *(gpu.alloc(64) for gpu in gpus))


class Recorded(list):
    """Stands for CuPy's communicator."""

    def __getattr__(self, name):
        return lambda *arguments: self.append((name, *arguments))


def communicator(gpu, native, log=None):
    library = SimpleNamespace(groupStart=lambda: None, groupEnd=lambda: None)
    return NcclComm(SimpleNamespace(communicator=native, library=library, rank=0, size=2, log=log), gpu)


def test_the_suites_calls_reach_nccl_with_its_counts_and_codes(gpus):
    collectives = NcclAdapter(communicator(gpus[0], calls := Recorded()))
    dst, src, stream = gpus[0].alloc(64), gpus[0].alloc(64), collectives.stream.native
    collectives.all_reduce(dst, src, "bfloat16", "max")
    collectives.reduce_scatter(dst[:32], src, "float32", "min")
    collectives.broadcast(dst, 1)
    collectives.all_to_all_v(dst, src, [0, 64], [60, 4])
    assert calls == [
        ("allReduce", src.ptr, dst.ptr, 32, 9, 2, stream),
        ("reduceScatter", src.ptr, dst.ptr, 8, 7, 3, stream),
        ("broadcast", dst.ptr, dst.ptr, 64, 1, 1, stream),
        ("send", src.ptr, 60, 1, 0, stream),
        ("recv", dst.ptr, 0, 1, 0, stream),
        ("send", src.ptr + 60, 4, 1, 1, stream),
        ("recv", dst.ptr, 64, 1, 1, stream),
    ]


@pytest.mark.parametrize(
    ("status", "warning", "raised"),
    [
        (5, "Error : no algorithm/protocol available for function Broadcast with datatype ncclInt8.", Unavailable),
        (5, "No algorithm/protocol available for function Broadcast with datatype ncclInt8.", Unavailable),
        (5, "Either none or all communicators in a ncclGroup() can be CUDA graph captured.", RuntimeError),
        (1, "Cuda failure 'invalid argument'", RuntimeError),
    ],
)
def test_only_the_lack_of_an_algorithm_skips(gpus, tmp_path, monkeypatch, status, warning, raised):
    def broadcast(*arguments):
        (tmp_path / "log").write_text(f"gpu01:71:71 [0] enqueue.cc:1859 NCCL WARN {warning}\n")
        raise type("NcclError", (RuntimeError,), {"status": status})

    monkeypatch.setenv("NCCL_ALGO", "NVLS")
    monkeypatch.setattr(algorithms, "_refusals", refusals := {})
    comm = communicator(gpus[0], SimpleNamespace(broadcast=broadcast), NcclLog(tmp_path / "log"))
    with pytest.raises(raised, match="NCCL_ALGO=NVLS" if raised is Unavailable else None):
        algorithms.ForcedAdapter(comm).broadcast(gpus[0].alloc(8), 0)
    assert list(refusals) == [("broadcast", None)] * (raised is Unavailable)


def test_the_log_names_the_algorithms_that_ran(tmp_path):
    log = NcclLog(tmp_path / "log")
    choices = (
        "NVLS_TREE proto SIMPLE channel{Lo..Hi}={0..7}",
        "RING proto LL",
        "1 proto 0 time 6",
    )
    (tmp_path / "log").write_text("".join(f"NCCL INFO AllReduce: 64 Bytes -> Algo {each}\n" for each in choices))
    assert log.choices() == [("NVLS_TREE", "SIMPLE"), ("RING", "LL")]


def test_every_algorithm_is_forced_and_ll128_never_is():
    suites = [suite for name, suite in vars(algorithms).items() if name.startswith("Test") and hasattr(suite, "forced")]
    marks = [(suite.forced, mark.kwargs) for suite in suites for mark in suite.pytestmark]
    settings = [(forced, arguments["env"]) for forced, arguments in marks if "env" in arguments]
    assert len(settings) == len(suites)
    assert {env["NCCL_PROTO"] for _, env in settings if "NCCL_PROTO" in env} == {"LL", "Simple"}
    assert len({env["NCCL_ALGO"] for _, env in settings if "NCCL_ALGO" in env}) == 7
    for logged, env in settings:
        assert logged.replace("_", "") == (env.get("NCCL_ALGO") or env["NCCL_PROTO"]).upper()


def test_a_short_send_is_reported(gpus):
    accepting = SimpleNamespace(recv=lambda *arguments: None, check_async_error=lambda: None)
    comm = NcclComm(SimpleNamespace(communicator=accepting, rank=0, size=2, log=None), gpus[0])
    for size in 8, 4096:
        comm.recv(gpus[0].alloc(size), 1)
    comm.check_sizes(SimpleNamespace(fetch=lambda own, ranks: {each: {0: [8, 4096]} for each in ranks}))
    with pytest.raises(BadInput, match="rank 1 sent 1,024 bytes to a recv of 4,096"):
        comm.check_sizes(SimpleNamespace(fetch=lambda own, ranks: {each: {0: [8, 1024]} for each in ranks}))


@pytest.mark.parametrize(
    ("connection", "transports"),
    [
        ("00/0 : 0[0] -> 1[1] via P2P/CUMEM/read", ["P2P/CUMEM"]),
        ("01/1 : 0[3b000] -> 1[af000] via P2P/IPC", ["P2P/IPC"]),
        ("00 : 0[0] -> 1[1] via SHM/direct/direct", ["SHM"]),
        ("00/1 : 0[0] -> 1[0] [send] via NET/Socket/0/Shared", ["NET/Socket"]),
        ("03/0 : 0[0] -> 8[0] [send] via NET/IB/18(1)/GDRDMA", ["NET/IB/GDRDMA"]),
        ("00/0 : 1[0] -> 0[0] [receive] via NET/Socket/0", []),
        ("00/02 : 0 1", []),
    ],
)
def test_the_log_names_the_transport(tmp_path, connection, transports):
    log, line = NcclLog(tmp_path / "log"), f"gpu01:71:90 [0] NCCL INFO Channel {connection}\n"
    with open(tmp_path / "log", "a", buffering=1) as file:
        print(line[:-4], end="", file=file, flush=True)
        assert log.transports(0) == []
        file.write(line[-4:])
    assert log.transports(0) == transports


@pytest.mark.parametrize(("level", "shown"), [("", 1), ("WARN", 1), ("info", 2)])
def test_warnings_and_a_log_that_was_asked_for_are_passed_on(tmp_path, monkeypatch, capsys, level, shown):
    monkeypatch.setenv("NCCL_DEBUG", level)
    log, lines = NcclLog(tmp_path / "log"), ["init.cc:1 NCCL WARN it broke", "NCCL INFO it started"]
    (tmp_path / "log").write_text("\n".join([*lines, ""]))
    log.drain()
    assert capsys.readouterr().err.splitlines() == lines[:shown]


@pytest.mark.parametrize(
    ("version", "gpus", "users", "poses", "added"),
    [
        ((2, 30, 3), [0, 1], {}, False, set()),
        ((2, 29, 7), [0, 0], {}, True, {"SOCKET_IFNAME", "HOSTID", "NET"}),
        ((2, 30, 3), [0, 0], {"NCCL_MULTI_RANK_GPU_ENABLE": "0"}, True, {"SOCKET_IFNAME", "HOSTID", "NET"}),
        ((2, 30, 3), [0, 0], {"NCCL_P2P_DISABLE": "1"}, True, {"SOCKET_IFNAME", "HOSTID", "NET"}),
        ((2, 30, 3), [0, 0], {}, False, {"SOCKET_IFNAME", "MULTI_RANK_GPU_ENABLE", "NVLS_ENABLE"}),
        ((2, 30, 3), [0, 1, 0], {}, False, {"SOCKET_IFNAME", "MULTI_RANK_GPU_ENABLE", "NVLS_ENABLE", "MAX_CTAS"}),
    ],
)
def test_ranks_on_one_gpu_pose_as_hosts_only_where_they_must(monkeypatch, version, gpus, users, poses, added):
    monkeypatch.setattr(os, "environ", dict(users))
    monkeypatch.setattr(routes, "native_variable", users.get)
    places = [("node", gpu) for gpu in gpus]
    peers = SimpleNamespace(rank=0, size=len(gpus), hosts=["node"] * len(gpus), allgather=lambda own: places)
    assert allow_shared_gpus(SimpleNamespace(number=0), peers, version) == poses
    assert {name.removeprefix("NCCL_") for name in os.environ.keys() - users} == added


def test_the_log_counts_only_the_calls_that_used_a_registration(tmp_path):
    log = NcclLog(file := tmp_path / "nccl.log")
    file.write_text(
        "NCCL INFO register comm 0x1 buffer 0x2 size 4096\n"
        "NCCL INFO rank 0 - IPC registering buffer 0x2 size 64 to peer 1\n"
        "NCCL INFO rank 0 failed to IPC register userbuff 0x2 buffSize 64\n"
        "NCCL INFO AllReduce: 64 Bytes -> Algo RING proto LL\n"
    )
    assert (log.registration_uses("buffer"), log.registration_uses("window")) == (0, 0)
    with file.open("a") as more:
        more.write("NCCL INFO rank 0 - IPC reuse buffer 0x2 size 64\nNCCL INFO AllGather [Symmetric]: 64 Bytes\n")
    assert (log.registration_uses("buffer"), log.registration_uses("window")) == (1, 1)


@pytest.mark.parametrize("what", ["algorithm/protocol", "algorithm/protocol nor symKernelId"])
def test_a_refusal_is_read_in_the_words_of_each_release(tmp_path, what):
    log = NcclLog(file := tmp_path / "nccl.log")
    file.write_text(f"NCCL WARN No {what} available for function Broadcast\n")
    assert log.found_no_algorithm()
