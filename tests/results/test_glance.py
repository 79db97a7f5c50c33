"""What the summary says of healthy runs and of common faults."""

import os
import random
from itertools import count

import numpy as np
import pytest
from results.synthetic import machine, report, transfer, two_way_zeros, ucx

from pytest_gpucomm import Corruption, Host
from pytest_gpucomm.device.copies import VIAS
from pytest_gpucomm.evidence import Arrival, Damage, Evidence, Finding, Path, ledger
from pytest_gpucomm.payload.reduction import Reduction
from pytest_gpucomm.results.causes.advice import p2p_advice
from pytest_gpucomm.results.causes.observations import COPIED_BY
from pytest_gpucomm.results.record import LinkTotal, Result, SlowPart
from pytest_gpucomm.results.record.store import load
from pytest_gpucomm.results.render.summary import summary_lines
from pytest_gpucomm.units import GiB, MiB


def summary(run):
    return [text for text, _ in summary_lines(run)]


def test_a_mechanism_that_goes_one_way_to_the_host_is_plainly_ok():
    ways = [(0, None, "push"), (None, 0, "pull"), (0, None, "memcpy"), (None, 0, "memcpy"), (None, None, "memcpy")]
    results = [transfer("t", "p2p", Path(src=src, dst=dst, via=via), {}) for src, dst, via in ways]
    assert [line.split() for line in summary(report(machine(1), results=results))[1:4]] == [
        ["0->host", "host", "ok", "ok", "-"],
        ["host->0", "host", "ok", "-", "ok"],
        ["host->host", "host", "ok", "-", "-"],
    ]


def test_a_sample_of_the_pairs_is_not_shown_as_a_fraction():
    results = [each for each in report().results if each.factors.get("via") == "push" and each.factors["src"] == 0]
    assert summary(report(results=results))[1].split(maxsplit=3)[3] == "ok (2 tested)"


def test_a_slow_pair_has_a_row_of_its_own():
    run = report(machine(2))
    run.slow = [SlowPart(None, [(1, 0)], 1e9, 2e10, "slow")]
    assert [line.split()[:4] for line in summary(run)[1:3]] == [
        ["1->0", "NV4", "slow", "ok"],
        ["0->1", "NV4", "ok", "ok"],
    ]


def test_a_fault_of_kernels_leaves_the_column_of_copy_engines_ok():
    results = [
        transfer(via, "p2p", Path(src=0, dst=1, via=via), {}, None if via == "memcpy" else 1)
        for via in ("memcpy", "tma", "ping_pong")
    ]
    assert summary(report(machine(2), results=results))[:2] == [
        "pairs  link  p2p copy  push  tma",
        "0->1   NV4   ok        FAIL  FAIL",
    ]


@pytest.mark.parametrize("gpus", [4, 72])
def test_a_hang_on_many_gpus_is_laid_to_its_test_and_not_to_a_link_that_nothing_else_tried(gpus):
    ring = [transfer("ring", "p2p", Path(src=n, dst=(n + 1) % gpus, via="peer"), {}) for n in range(gpus)]
    hang = Result(id="all", family="p2p", outcome="failed", gpus=list(range(gpus)), message="Timeout")
    assert report(machine(gpus), results=[*ring, hang]).pattern == {"test": "all"}


def test_many_routes_get_a_line_for_each_transport():
    result = ucx()
    memories = ("cuda", "cuda to host", "host to cuda")
    result.routes = {f"{operation} {memory}": "cuda_ipc" for operation in ("am", "tag") for memory in memories}
    result.routes |= {"put cuda": "cuda_ipc", "tag host": "tcp"}
    assert [line for line in summary(report(results=[result])) if line.startswith("Route")] == [
        "Route cuda_ipc: am, tag (cuda, cuda to host, host to cuda); put (cuda).",
        "Route tcp: tag (host).",
    ]


def test_every_via_is_a_copy_engines_or_a_kernels():
    assert all(COPIED_BY[name] == ("kernel" if via.direct else "copy engine") for name, via in VIAS.items())


@pytest.mark.parametrize(
    ("fault", "pattern", "words"),
    [
        (lambda p: not p.direct and p.via != "put", {}, "kernels pass. To work around it, copy with a kernel"),
        (lambda p: not p.direct and p.via != "cupy", {}, "kernels pass (cupy passed too)"),
        (lambda p: not p.direct and p.dst == 1, {"dst": 1}, "kernels pass where a transfer goes to GPU 1"),
        (
            lambda p: p.direct,
            {"copied_by": "kernel"},
            "engines pass. To work around it, copy with cudaMemcpy (via=memcpy or",
        ),
    ],
)
def test_a_fault_of_copy_engines_or_of_kernels_is_one_cause(fault, pattern, words):
    [cause] = report(fault=fault).causes
    assert cause.factors == {"copied_by": "copy engine"} | pattern
    assert words in cause.sentence


def test_two_bad_vias_of_five_are_not_blamed_on_copy_engines():
    run = report(fault=lambda path: path.via in ("memcpy", "peer"))
    assert {cause.factors["via"] for cause in run.causes} == {"memcpy", "peer"}


def swept(fails):
    """Return a run in which each copy test checks 21 sizes, and `fails(path, size)` decides each check."""
    results = report().results[:-1]
    for result in results:
        [path], evidence = result.paths, Evidence()
        arrival = Arrival(path.src, path.dst, path.via, path.access, path.direct)
        for size in range(1, 22):
            if fails(path, size):
                evidence.failed(Damage(size=size, wrong_bytes=1, findings=[Finding("zeros", 0, 1, "")]), arrival)
            else:
                evidence.passed(size, arrival)
        merged = Evidence()
        merged.add(evidence)
        result.paths, result.damage = merged.paths, merged.damage
        result.outcome = "failed" if merged.damage else "passed"
    return report(results=results)


def test_one_copy_in_seven_is_intermittent():
    copies = count(1)
    [cause] = swept(lambda path, size: next(copies) % 7 == 0).causes
    assert cause.sentence.startswith("Intermittent: 1 check in 7 fails (792 of 5,544)")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("share", "pattern"), [(1 / 7, {}), (1 / 100, {}), (1 / 20, {"link": "1-2"})])
def test_tests_that_pass_by_chance_neither_place_an_intermittent_fault_nor_raise_its_rate(share, pattern, seed):
    chance = random.Random(seed)
    run = swept(lambda path, size: chance.random() < share and (not pattern or {path.src, path.dst} == {1, 2}))
    [cause] = run.causes
    assert cause.factors == pattern
    assert 1 / int(cause.sentence.split()[4]) == pytest.approx(share, rel=0.4)


@pytest.mark.parametrize("fails", [lambda size: size > 17, lambda size: size == 21, (4).__rmod__])
def test_a_fault_that_goes_by_size_is_not_intermittent(fails):
    assert "Intermittent" not in "".join(summary(swept(lambda path, size: fails(size))))


def test_failures_of_one_size_may_go_by_that_size():
    [cause] = swept(lambda path, size: size == 5).causes
    assert cause.sentence.startswith("Intermittent, or only at 5 B: 1 check in 21 fails")


def one_check_in_five_fails(via):
    evidence, arrival = Evidence(), Arrival(None, None, via)
    for size in range(1, 22):
        evidence.passed_many([size, size], arrival)
        if size > 10:
            evidence.failed(Damage(size=size, wrong_bytes=1, findings=[Finding("zeros", 0, 1, "")]), arrival)
    result = Result(id="t", family="user", outcome="failed", paths=evidence.paths, damage=evidence.damage)
    [cause] = report(results=[result]).causes
    return cause.sentence


@pytest.mark.parametrize(("via", "turns"), [("all_reduce", "ops"), ("broadcast", "roots")])
def test_a_collective_that_fails_one_call_in_several_may_go_by_its_op_or_root(via, turns):
    expected = f"Intermittent, or only for some {turns}: 1 check in 5 fails (11 of 53)"
    assert one_check_in_five_fails(via).startswith(expected)


def test_a_list_with_a_few_wrong_blocks_is_not_intermittent():
    assert one_check_in_five_fails("put_many") == "No other test ran to compare it with."


def wrong_sum(test, ranks):
    """Return the result of a test whose sum over three ranks has the terms of these."""
    reduction, buffer = Reduction(1, "int32", 0, 0, 3), Host().alloc(256)
    total = 0
    for rank in ranks:
        reduction.fill(buffer, rank=rank)
        total += buffer.array.view("int32").copy()
    buffer.array.view("int32")[:] = total
    return failed_sum(test, reduction, buffer)


def failed_sum(test, reduction, buffer):
    ledger.take()
    with pytest.raises(Corruption):
        reduction.check(buffer)
    [damage] = ledger.take().damage
    return Result(id=test, family="user", outcome="failed", damage=[damage], findings=damage.findings)


def test_only_wrong_sums_with_one_diagnosis_are_folded():
    sums = {"a": [0, 1], "b": [0, 1], "c": [0, 2], "d": [0, 1, 2, 2], "e": [0, 0, 0], "f": [1, 1, 1]}
    lines = summary(report(results=[wrong_sum(test, ranks) for test, ranks in sums.items()]))
    assert [line for line in lines if line.startswith("FAILED")] == [
        "FAILED a and 1 more like it",
        *(f"FAILED {test}" for test in "cdef"),
    ]
    assert [line.partition(":")[0] for line in lines[1:6:2]] == [
        "  rank 2 was left out",
        "  rank 1 was left out",
        "  rank 2 was counted twice",
    ]


def test_wrong_sums_that_blame_no_rank_are_named_and_folded_by_their_mistake():
    def result(test, mistake):
        reduction, buffer, rows = Reduction(1, "int32", 0, 0, 2, signed=True), Host().alloc(256), []
        for rank in range(2):
            reduction.fill(buffer, rank=rank)
            rows.append(buffer.array.view("int32").copy())
        buffer.array.view("int32")[:] = mistake(*rows)
        return failed_sum(test, reduction, buffer)

    mistakes = {"a": lambda x, y: abs(x) + abs(y), "b": lambda x, y: abs(x) + abs(y), "c": np.maximum, "d": np.minimum}
    lines = summary(report(results=[result(*each) for each in mistakes.items()]))
    assert [line.partition(":")[0] for line in lines[:6]] == [
        *("FAILED a and 1 more like it", "  the terms lost their signs"),
        *("FAILED c", "  the max in place of the sum", "FAILED d", "  the min in place of the sum"),
    ]


def test_assertions_with_different_numbers_are_not_folded():
    results = [Result(id=f"t{n}", family="user", outcome="failed", message=f"assert {n} == 6") for n in range(3)]
    assert sum(line.startswith("FAILED") for line in summary(report(results=results))) == 3


def advice(fault, iommu="off", acs=False, bar1=128 * GiB):
    topology = machine()
    topology.iommu, topology.acs = iommu, acs
    for gpu in topology.gpus:
        gpu.bar1 = bar1
    return p2p_advice(report(topology, fault))


def over_pcie(path):
    return two_way_zeros(path) and path.src // 2 != path.dst // 2


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"iommu": "translating"}, "The IOMMU is in translation mode"),
        ({"acs": True}, "ACS redirects"),
        ({"bar1": 256 * MiB}, "BAR1 (256.0 MiB) is smaller"),
        ({"acs": None, "bar1": None}, "Could not read ACS or BAR1, which"),
        ({}, "The IOMMU is off, ACS is off and BAR1 covers"),
    ],
)
def test_a_pcie_failure_gets_a_workaround_and_only_this_machines_suspects(settings, words):
    workaround, suspect = advice(over_pcie, **settings)
    assert "pass with peer access off" in workaround
    assert words in suspect


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda path: two_way_zeros(path) and not over_pcie(path), "over NVLink"),
        (lambda path: path.dst == 2, "no peer access fail too"),
    ],
)
def test_pcie_settings_are_not_blamed_for_what_they_cannot_explain(fault, words):
    lines = advice(fault, iommu="translating", acs=True, bar1=256 * MiB)
    assert words in lines[-1]
    assert not any("IOMMU" in line or "BAR1" in line for line in lines)


def test_peer_access_is_not_blamed_where_copies_from_the_host_fail_too():
    from_host = transfer("all", "p2p", Path(src=None, dst=0, via="pull"), {}, 1)
    from_host.gpus = [0, 1, 2, 3]
    [line] = p2p_advice(report(results=[*report(fault=lambda path: path.direct).results, from_host]))
    assert "no peer access fail too" in line


def test_a_simulated_run_does_not_ask_for_root():
    topology = machine()
    topology.simulated = "mixed-4"
    assert p2p_advice(report(topology, over_pcie))[-1].startswith("On a real machine, the IOMMU, ACS or BAR1 can")


def test_windows_gets_no_advice_for_linux():
    topology = machine()
    topology.system = "Windows"
    assert p2p_advice(report(topology, two_way_zeros)) == [
        "These pairs pass with peer access off, so leave it off for now.",
        "Try another driver, then the firmware's settings for the IOMMU, ACS and Resizable BAR.",
    ]


def test_a_healthy_run_gets_no_advice():
    assert advice(lambda path: None, iommu="translating") == []


def test_a_healthy_run_on_a_real_gpu_fits_on_one_screen_unless_it_is_verbose():
    run = load(os.path.join(os.path.dirname(__file__), "../promises/0b1f893/h100-standard.json"))
    run.library_links = [
        LinkTotal(src=end, dst=end, link="x", library=name, bytes_checked=GiB, rate=speed, bit_error_bound=1e-9)
        for name in ("nccl", "ucx")
        for end, speed in ((0, 2e11), (None, 2e9))
    ]
    whole, brief = [text for text, _ in summary_lines(run, verbose=True)], summary(run)
    assert len(brief) <= 24 < len(whole)
    assert brief[-1] == whole[-1] and brief[-1].startswith("PASS")
    skipped = sum(result.outcome == "skipped" for result in run.results)
    for words in (
        f"Skipped {skipped} tests",
        "cuda_ipc",
        "ucx 1.21",
        "Add -v for details",
        "separate hosts",
        "ucx 2 GB/s",
    ):
        assert any(words in line for line in brief), words
    assert any("libucp.so" in line for line in whole) and not any("libucp.so" in line for line in brief)

    run.results[0].outcome, run.verdict = "failed", "fail"
    assert summary_lines(run) == summary_lines(run, verbose=True)
