"""Which hosts get ranks, and which hosts are named as absent, on made-up clusters."""

from types import SimpleNamespace

import pytest
from results.synthetic import machine

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.ranks.connections import Launcher
from pytest_gpucomm.ranks.distribution import Distribution, Process
from pytest_gpucomm.ranks.pool import Pool
from pytest_gpucomm.ranks.survey import Survey


def processes(hosts):
    """A "-" stands for a process that has not connected."""
    return {number: Process(len(hosts), host, host) for number, host in enumerate(hosts) if host != "-"}


@pytest.mark.parametrize(
    ("gpus", "absent", "size", "options", "expected"),
    [
        ((2, 2, 2), "", 6, "one_per_gpu needs_gpu", {}),
        ((2, 1, 3), "", 6, "one_per_gpu needs_gpu", {"a": 2, "b": 1, "c": 3}),
        ((2, 0, 3), "", 6, "one_per_gpu", {"a": 2, "b": 1, "c": 3}),
        ((2, 0, 3), "", 6, "one_per_gpu needs_gpu equal", {"a": 2, "c": 2}),
        ((2, 2, 2), "a", 6, "one_per_gpu", {"b": 2, "c": 2}),
        ((0, 2, 2), "", 2, "needs_gpu", {"b": 1, "c": 1}),
        ((2, 2, 0), "", 2, "needs_gpu", {}),
        ((2, 2, 2), "b", 3, "", {"a": 2, "c": 1}),
        ((0, 0, 0), "", 3, "one_per_gpu needs_gpu", {}),
    ],
)
def test_ranks_go_where_there_are_gpus(gpus, absent, size, options, expected):
    machines = {name: machine(count, name) for name, count in zip("abc", gpus, strict=True)}
    flags = {name: name in options for name in ("one_per_gpu", "equal")}
    placed = Survey(list("abc"), machines, list(absent)).place_ranks(
        size, lambda host: host.gpus or "needs_gpu" not in options, **flags
    )
    assert placed == {host: list(range(count)) for host, count in expected.items()}


@pytest.mark.parametrize(
    ("arrived", "by_host", "chosen"),
    [("ab-ab-", False, [0, 1, 3]), ("ab-ab-", True, [0, 3, 1]), ("abca-c", False, None)],
)
def test_a_hosts_first_processes_become_its_ranks(arrived, by_host, chosen):
    assert Distribution(6, {"a": 2, "b": 1}, 2, by_host).choose(processes(arrived)) == chosen


def test_an_uneven_launcher_is_named_as_the_cause():
    with pytest.raises(Unavailable, match="spreads ranks evenly, found too few on b"):
        Distribution(4, {"a": 1, "b": 2}).choose(processes("aaab"))


@pytest.mark.parametrize(
    ("listed", "arrived", "absent"),
    [
        (["10.0.0.1", "10.0.0.2", "10.0.0.3"], "a-c", ["10.0.0.2"]),
        (["c.example.com", "a.example.com", "b.example.com"], "a-c", ["b.example.com"]),
        (["", "", ""], "a--", ["", ""]),
        (["a", "b", "c"], "aabb--", ["c"]),
    ],
    ids=["addresses", "reordered", "no-list", "in-blocks"],
)
def test_the_hosts_that_never_connected_are_named(listed, arrived, absent):
    assert pool_of(listed, arrived).absent_hosts([]) == absent


@pytest.mark.parametrize(("late", "absent"), [([1], ["c"]), ([0, 1], [])])
def test_a_host_is_late_only_if_another_hosts_ranks_were_on_time(late, absent):
    assert pool_of("abc", "abc", {0: "b", 1: "c"}).absent_hosts(late) == absent  # The process on host a is idle.


def pool_of(listed, arrived, started=None):
    launcher = Launcher([], {}, remote=True, hosts=listed)
    return Pool(
        SimpleNamespace(processes=processes(arrived), hostnames=started or {}, launched=len(arrived), launcher=launcher)
    )
