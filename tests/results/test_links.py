"""Each link's totals and bound, and the links that are slow."""

import json
from math import exp

import pytest
from results.synthetic import machine

from pytest_gpucomm import BadInput
from pytest_gpucomm.evidence import Load, Path
from pytest_gpucomm.machine.conditions import parse_conditions
from pytest_gpucomm.results.compare import compare
from pytest_gpucomm.results.judge import judge
from pytest_gpucomm.results.links import bit_error_bound
from pytest_gpucomm.results.output import conclude
from pytest_gpucomm.results.record import Report, Result
from pytest_gpucomm.results.render.summary import summary_lines
from pytest_gpucomm.units import TiB

GB = 10**9


def run(paths, topology=None, outcome="passed", faults=(), **facts):
    result = Result(id="test", family="p2p", outcome=outcome, bytes_verified=1, paths=paths, faults=list(faults))
    report = Report(simulated=False, verdict="pass", machine=topology or machine(), results=[result], **facts)
    conclude(report)
    return report


def path(src, dst, via="memcpy_async", **facts):
    return Path(src=src, dst=dst, via=via, transfers=1, bytes_verified=1, **facts)


def timed(slowed=(), gpus=4, hostname="node-1", scale=1, twice=False, **facts):
    """NVLink is at 100 GB/s and the rest at 20. `slowed` gives some links a part of that."""
    topology = machine(gpus, hostname)
    links = topology.pairs() or [(0, 0)]
    usual = {ends: 100 * GB if topology.link(*ends) == "NV4" else 20 * GB for ends in links}
    usual |= {ends: 20 * GB for gpu in range(gpus) for ends in ((gpu, None), (None, gpu))}
    paths = [path(*ends, bandwidth_alone=scale * value * dict(slowed).get(ends, 1)) for ends, value in usual.items()]
    for each in paths:
        each.timed_twice = twice
    return run(paths, topology, **facts)


def text(report):
    return [" ".join(line.split()) for line, _ in summary_lines(report)]


def test_at_the_bound_a_clean_run_has_a_chance_of_five_percent():
    assert exp(-bit_error_bound(10**12) * 8e12) == pytest.approx(0.05)


def test_a_links_totals_add_up_and_only_a_clean_link_has_a_bound():
    paths = [
        path(0, 1, load=Load(TiB, 10.0)),
        path(0, 1, "push", load=Load(TiB, 30.0)),
        path(1, 0, load=Load(TiB, 10.0, errors=4, wrong_bytes=5), smallest_failed=1),
        path(2, 3, load=Load(TiB, 10.0)),
        path(2, 3, "peer", smallest_failed=1),
        path(3, 2),
    ]
    report = run(paths, outcome="failed")
    assert [link.bit_error_bound for link in report.links] == [bit_error_bound(2 * TiB), None, None]
    assert {
        "GPU 0 -> GPU 1 NV4 2.0 TiB 55 GB/s 0 below 1.8e-13",  # It is 1.703e-13, and a bound is rounded up.
        "GPU 1 -> GPU 0 NV4 1.0 TiB 110 GB/s 4 one error in 256.0 GiB, 5 wrong bytes in all",
        "GPU 2 -> GPU 3 NV4 1.0 TiB 110 GB/s 0 no bound: another test found damage",
    } <= set(text(report))


def test_a_library_has_totals_of_its_own():
    report = run([path(0, 1, load=Load(TiB, 10.0), bandwidth_alone=100 * GB)])
    sends = [path(*ends, "send", load=Load(TiB, 100.0)) for ends in ((0, 1), (1, 0))]
    report.results.append(Result(id="other", family="nccl", outcome="passed", bytes_verified=1, paths=sends))
    conclude(report)
    assert [(link.library, link.bytes_checked) for link in report.links] == [("", TiB)]
    assert [(link.library, link.bandwidth_alone) for link in report.library_links] == [("nccl", None)] * 2
    assert {
        "GPU 0 -> GPU 1 NV4 1.0 TiB 110 GB/s 0 below 3.5e-13",
        "each of 2 NV4 by nccl 1.0 TiB or more 11 to 11 GB/s 0 below 3.5e-13",
    } <= set(text(report))


def test_many_clean_links_share_a_row_with_the_weakest_bound():
    loads = dict.fromkeys(machine().pairs(), Load(2 * TiB, 10.0)) | {(0, 1): Load(TiB, 10.0)}
    loads[2, 0] = Load(TiB, 10.0, errors=1, wrong_bytes=1)
    lines = text(run([path(*ends, load=load) for ends, load in loads.items()]))
    assert lines[lines.index("under load link checked rate errors bit error rate (95%)") + 1 :][:3] == [
        "GPU 2 -> GPU 0 SYS 1.0 TiB 110 GB/s 1 one error in 1.0 TiB, 1 wrong byte in all",
        "each of 7 SYS 2.0 TiB or more 220 to 220 GB/s 0 below 1.8e-13",
        "each of 4 NV4 1.0 TiB or more 110 to 220 GB/s 0 below 3.5e-13",
    ]


@pytest.mark.parametrize(
    ("gpus", "slowed", "named"),
    [
        (4, {}, []),
        (4, {(0, 1): 0.71}, []),
        (4, {(0, 1): 0.69}, [(None, [(0, 1)])]),
        (2, {(1, 0): 0.5}, [(None, [(1, 0)])]),
        (4, {(None, 2): 0.5}, [(None, [(None, 2)])]),
        (4, dict.fromkeys([(3, 0), (3, 1), (3, 2)], 0.5), [(3, [(3, 0), (3, 1), (3, 2)])]),
        (1, {(0, 0): 0.1}, []),
    ],
)
def test_what_is_under_70_percent_of_its_like_is_named_and_only_warns(gpus, slowed, named):
    report = timed(slowed, gpus)
    assert ([(each.gpu, each.links) for each in report.slow], report.verdict) == (named, "pass")


@pytest.mark.parametrize(
    ("slowed", "twice", "busy", "verdict"),
    [
        ({(0, 1): 0.49}, True, False, "fail"),
        ({(0, 1): 0.49}, True, None, "fail"),
        ({(0, 1): 0.51}, True, False, "pass"),
        ({(0, 1): 0.25}, False, False, "pass"),
        ({(0, 1): 0.25}, True, True, "pass"),
        ({(0, 2): 0.25}, True, False, "pass"),
        ({(None, 2): 0.25}, True, False, "pass"),
    ],
)
def test_only_an_idle_nvlink_that_was_twice_under_half_fails(slowed, twice, busy, verdict):
    report = timed(slowed, twice=twice)
    report.machine.gpus[1].busy = busy
    conclude(report)
    assert (report.verdict, [each.links for each in report.slow]) == (verdict, [list(slowed)])


@pytest.mark.parametrize(
    ("new", "tolerance", "worse", "warnings"),
    [
        ({"slowed": {(0, 1): 0.25}}, None, "on 1 link timed alone, by up to 75% (100 GB/s -> 25 GB/s on GPU 0 ->", 0),
        ({"scale": 0.1}, None, "on 20 links timed alone, by up to 90%", 0),
        ({"scale": 0.6}, None, None, 1),
        ({"scale": 0.8}, None, None, 0),
        ({"scale": 0.8}, 10, "past the tolerance of 10%", 0),
        ({"scale": 0.4}, 70, None, 1),
    ],
)
def test_compare_judges_the_links_that_were_timed_alone(new, tolerance, worse, warnings):
    comparison = compare(timed(), timed(**new), tolerance=tolerance)
    assert ([worse in line for line in comparison.worse], len(comparison.warnings)) == ([True] * bool(worse), warnings)


@pytest.mark.parametrize("busy", [0, 1])
def test_a_fall_only_warns_if_either_run_had_a_busy_gpu(busy):
    runs = timed(), timed(scale=0.1)
    runs[busy].machine.gpus[3].busy = True
    comparison = compare(*runs)
    assert not comparison.worse and comparison.warnings[0].endswith("another program was using a GPU")


def test_a_slow_gpu_is_named_although_it_is_on_half_of_the_links():
    lines = text(timed({ends: 0.25 for ends in machine().pairs() if 2 in ends}))
    assert (
        "Slow: GPU 2 sends to all 3 others slowly: at best 5 GB/s alone, 25% of the 20 GB/s of similar links." in lines
    )
    assert (sum(line.startswith("Slow: ") for line in lines), lines[-1].endswith("; slow: GPU 2")) == (2, True)


def test_the_numa_node_does_not_excuse_a_direct_link():
    report = timed({(2, 3): 0.5})
    report.machine.gpus[2].numa_node = 1
    conclude(report)
    assert [each.links for each in report.slow] == [[(2, 3)]]


def test_another_model_a_narrower_slot_or_another_numa_node_is_not_alike():
    for fact, value in ("name", "Older GPU"), ("pcie_max_width", 8), ("numa_node", 1):
        report = timed({(None, 2): 0.5})
        setattr(report.machine.gpus[2], fact, value)
        conclude(report)
        assert report.slow == []


def test_a_required_bandwidth_fails_on_the_slowest_pairs_and_ignores_the_host():
    assert timed(gpus=2, require=["bandwidth>=100GB/s"]).verdict == "pass"
    report = timed({(1, 0): 0.99}, gpus=2, require=["bandwidth>=100GB/s"])
    conclude(report)
    assert report.verdict == "fail"
    assert report.reasons == ["bandwidth>=100GB/s is required, but GPU 1 -> GPU 0 reached 99 GB/s"]
    assert [timed(gpus=1, require=[f"bandwidth>={n}GB/s"]).verdict for n in (20, 21)] == ["pass", "fail"]


@pytest.mark.parametrize(("first", "which"), [(None, "any pair"), (9 * GB, "1 tested pair")])
def test_a_required_bandwidth_is_unverified_unless_every_tested_pair_was_timed(first, which):
    report = run([path(0, 1, bandwidth_alone=first), path(1, 0)], require=["bandwidth>=1GB/s"])
    assert (report.verdict, judge(report).exits_zero, report.reasons[0].endswith(which)) == ("unverified", False, True)


@pytest.mark.parametrize("rate", ["200", "200GB", "200Gb/s", "fast"])
def test_a_bandwidth_needs_its_unit(rate):
    with pytest.raises(BadInput, match="bytes a second"):
        parse_conditions(f"bandwidth>={rate}")


def test_the_fault_slow_is_caught_only_once_it_is_named():
    injected = {"inject": "slow", "faults": ["slow"]}
    assert timed({(0, 1): 0.25}, **injected).verdict == "pass"
    assert timed(scale=0.25, **injected).reasons == ["a fault was injected (slow) and NOT caught"]
    assert "NOT caught" not in text(timed(scale=0.25, require=["bandwidth>=20GB/s"], **injected))[-1]


def test_fleet_names_the_slow_pair(gpucomm, saved, tmp_path):
    for number in range(5):
        saved(timed({(2, 3): 0.5} if number == 1 else {}, hostname=f"n{number}"), f"n{number}.json")
    saved(timed({(3, 1): 0.9}, hostname="n5", scale=0.5), "n5.json")
    code, printed = gpucomm("fleet", tmp_path, "--json")
    found = json.loads(printed)
    assert (code, sorted(found["bad"])) == (1, ["n1", "n5"])
    assert [group["details"] for group in found["groups"]] == [
        {
            "n1": "GPU 2 -> GPU 3, NV4 timed alone: 50 GB/s, against 100 GB/s",
            "n5": "GPU 3 -> GPU 1, SYS timed alone: 9 GB/s, against 20 GB/s",
        },
    ]
