import json
import random

import pytest
from results.synthetic import machine, report, two_way_zeros

from pytest_gpucomm.machine.health import ErrorCount
from pytest_gpucomm.results.record import Problem


def node(number, gpus=2, **fields):
    return report(machine(gpus, f"gpu{number:03}"), **fields)


@pytest.fixture
def fleet(gpucomm, saved, tmp_path):
    """Runs the command on `size` healthy nodes, of which `others` replace some."""

    def run(others, *options, size=7):
        reports = {each.machine.hostname: each for each in (*map(node, range(size)), *others)}
        for hostname, each in reports.items():
            saved(each, f"{hostname}.json")
        return gpucomm("fleet", tmp_path, *options)

    return run


def test_three_bad_nodes_among_200_noisy_ones(fleet):
    chance = random.Random(1)
    nodes = [node(number) for number in range(200)]
    nodes[17] = node(17, fault=two_way_zeros)
    nodes[80].machine.driver = "550.54"
    for number, each in enumerate(nodes):
        for result in each.results[:2]:
            result.paths[0].bandwidth_alone = 9e10 * chance.uniform(0.85, 1.1) * (0.25 if number == 133 else 1)
    code, text = fleet(nodes, "--json", size=0)
    found = json.loads(text)
    assert (code, found["bad"], len(found["good"])) == (1, ["gpu017", "gpu080", "gpu133"], 197)
    assert [group["kind"] for group in found["groups"]] == ["failed", "unlike", "slow"]


def test_only_rates_that_were_timed_alone_on_idle_gpus_are_judged(fleet):
    nodes = [node(number) for number in range(3)]
    for each, rate in zip(nodes, [9e10, 9e10, 1e10], strict=True):
        each.results[-1].bandwidth = each.results[-1].paths[0].bandwidth = rate
    assert fleet(nodes, size=0) == (0, "GOOD: 3 nodes can go back into service\n")
    for each in nodes:
        each.results[0].paths[0].bandwidth_alone = each.results[-1].bandwidth
    assert fleet(nodes, size=0)[1].startswith("SLOW: ")
    nodes[2].machine.gpus[0].busy = True
    assert fleet(nodes, size=0)[0] == 0


def test_a_healthy_fleet(fleet):
    assert fleet([]) == (0, "GOOD: 7 nodes can go back into service\n")


def test_nodes_that_fail_alike_are_one_group(fleet):
    code, text = fleet([node(1, fault=two_way_zeros), node(4, fault=lambda path: path.src == 1)])
    assert code == 1
    assert text.splitlines() == [
        "FAILED: p2p: zeros",
        "  gpu001: 14 tests failed. Every failure has access=both; the 30 tests with one-way or no access pass.",
        "  gpu004: 22 tests failed. Every failure goes from GPU 1; the 23 other tests pass.",
        "drain: gpu[001,004]",
        "BAD: 2 of 7 nodes cannot go back into service: gpu001, gpu004",
    ]


@pytest.mark.parametrize(
    ("change", "line"),
    [
        (lambda r: r.machine.links.update({"0-1": "PIX"}), "links: 1 x PIX, where most have 1 x NV4"),
        (lambda r: r.machine.libraries.pop("ucx"), "ucx version: absent, where most have 1.19.1"),
        (lambda r: setattr(r.machine.gpus[1], "pcie_width", 4), "GPU pcie_width: 16, 4, where most have 16"),
        (
            lambda r: r.results[-1].routes.update({"put cuda": "tcp"}),
            "route of put cuda: tcp, where most have cuda_ipc",
        ),
        (lambda r: setattr(r.results[-1], "outcome", "xfailed"), "families verified: p2p, where most have p2p, ucx"),
        (lambda r: setattr(r.results[0], "outcome", "skipped"), "tests run: 44, where most have 45"),
    ],
)
def test_a_node_unlike_the_majority(fleet, change, line):
    odd = node(3)
    change(odd)
    code, text = fleet([odd])
    assert code == 1 and text.startswith(f"UNLIKE: {line}\n  gpu003\n")
    assert text.endswith("\ninvestigate: gpu003\nBAD: 1 of 7 nodes cannot go back into service: gpu003\n")

    half = [node(number) for number in range(4)]
    for each in half:
        change(each)
    code, text = fleet(half, size=8)
    assert code == 1 and text.startswith("UNLIKE: no majority in ") and "\ninvestigate: gpu[000-007]\n" in text
    assert "\n  gpu[000-003] (4 nodes): " in text and "\n  gpu[004-007] (4 nodes): " in text


def test_failed_nodes_do_not_outvote_the_healthy_ones_on_what_was_verified(fleet):
    broken = [node(number) for number in range(4)]
    for each in broken:
        each.results[-1].outcome, each.verdict = "failed", "fail"
    code, text = fleet(broken)
    assert code == 1 and "UNLIKE" not in text
    assert "\nBAD: 4 of 7 nodes cannot go back into service: " in text


def test_a_node_with_many_differences_is_listed_once(fleet):
    _, text = fleet([node(3, gpus=1)])
    assert "UNLIKE: GPUs: 1, where most have 2\n   and: " in text
    assert text.splitlines().count("  gpu003") == 1


def test_an_even_split_on_a_setting_blames_nobody(fleet):
    others = [node(0), node(1)]
    for each in others:
        each.machine.settings = {"UCX_TLS": "all"}
    code, text = fleet(others, size=4)
    assert code == 0
    assert "Note: no majority in UCX_TLS: all on 2 nodes; absent on 2 nodes" in text


def test_unverified_missing_and_unreadable_nodes_are_named(fleet, tmp_path):
    (tmp_path / "cut.json").write_text('{"format": 1, "verdict": "pa')
    (tmp_path / "hosts.txt").write_text("gpu[000-007]\n")
    code, text = fleet([node(2, interrupted=True)], "--expect=hosts.txt")
    assert code == 1
    assert "UNVERIFIED: the run was interrupted\n  gpu002\n" in text
    assert "MISSING: no readable report\n  gpu007\n" in text
    assert "cut.json is damaged or cut off" in text
    assert "BAD: 3 of 9 nodes cannot go back into service: " in text


def test_a_simulated_report_does_not_vouch_for_a_real_node(fleet):
    topology = machine(2, "gpu003")
    topology.simulated = "pcie-2"
    code, text = fleet([report(topology)])
    assert code == 1
    assert "UNVERIFIED: the report is SIMULATED, among real ones\n  gpu003\n" in text


def test_a_pass_despite_an_injected_fault_does_not_vouch_for_a_node(fleet):
    blind = node(5, inject="tail")
    blind.verdict = "pass"
    assert fleet([blind])[1].startswith("UNVERIFIED: the filter of --gpucomm-inject=tail matched no transfer")


def test_damage_that_a_test_caught_fails_a_node_whatever_its_saved_verdict(fleet):
    caught = node(5, fault=lambda path: path.via == "peer" and path.access == "off" and path.src == 0)
    for result in caught.results:
        result.outcome = "passed"
    caught.verdict, caught.reasons = "pass", []
    code, text = fleet([caught])
    assert code == 1 and text.startswith("FAILED: a check found damaged data in a test that did not fail\n  gpu005")


def test_rising_counters_are_a_note(fleet):
    code, text = fleet([node(5, errors=[ErrorCount("pcie_replays", 9, 0)])])
    assert (code, text.splitlines()[0]) == (0, "Note: gpu005: error counters rose")


def test_a_report_named_twice_counts_once(fleet, gpucomm, tmp_path):
    fleet([])
    assert gpucomm("fleet", tmp_path, "gpu001.json") == (0, "GOOD: 7 nodes can go back into service\n")


@pytest.mark.parametrize(("path", "cause"), [("absent.json", "cannot read absent.json"), (".", "holds .json reports")])
def test_nothing_readable_is_bad_input(gpucomm, path, cause):
    code, text = gpucomm("fleet", path)
    assert code == 4
    assert cause in text


def test_a_pass_without_a_passing_test_does_not_vouch_for_a_node(fleet):
    hollow = node(5)
    hollow.results.clear()
    assert "gpu005.json is damaged: its verdict is pass, but no test passed" in fleet([hollow])[1]


def test_a_node_that_failed_outside_any_test_is_bad(fleet):
    assert fleet([node(5, observed=[Problem("worker_crashed", "fail", "rerun", {"worker": "gw0"})])]) == (
        1,
        "FAILED: the xdist worker gw0 crashed\n  gpu005\nrerun: gpu005\n"
        "BAD: 1 of 7 nodes cannot go back into service: gpu005\n",
    )
