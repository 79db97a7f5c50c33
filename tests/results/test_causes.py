import random
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from results.synthetic import COPIES, SIZES, VIAS, machine, report, transfer, two_way_zeros

from pytest_gpucomm.evidence import Path
from pytest_gpucomm.results.causes import find_causes
from pytest_gpucomm.results.record import Result
from pytest_gpucomm.units import MiB


def sentences(run):
    return [cause.sentence for cause in run.causes]


def test_two_way_zeros_is_retold():
    run = report(machine(2), two_way_zeros)
    assert run.pattern == {"access": "both"}
    assert sentences(run) == ["Every failure has access=both; the 30 tests with one-way or no access pass."]


def test_two_way_zeros_beside_passing_ipc_and_nvshmem_tests():
    results = report(machine(2), two_way_zeros).results
    for family, via, src in product(("ipc", "nvshmem"), ("memcpy", "get"), (0, 1)):
        path = Path(src=src, dst=1 - src, via=via)
        results.append(transfer(f"gpucomm/test_{family}.py::test_read[{via}-{src}]", family, path, {"ranks": 2}))
    run = report(machine(2), results=results)
    assert run.pattern == {"access": "both"}
    assert sentences(run) == ["Every failure has access=both; the 30 tests with one-way or no access pass."]


def test_two_way_zeros_that_spare_a_pulling_kernel_are_one_cause():
    run = report(machine(2), lambda path: path.access == "both" and path.via != "pull")
    assert run.pattern == {"access": "both"}
    assert sentences(run)[0].endswith("though 2 tests of other mechanisms passed there too.")


@pytest.mark.parametrize(
    ("fault", "pattern", "words"),
    [
        (lambda p: 2 in (p.src, p.dst), {"gpu": 2}, "involves GPU 2"),
        (lambda p: {p.src, p.dst} == {1, 3}, {"link": "1-3"}, "is on link 1-3"),
        (lambda p: (p.src, p.dst) == (3, 1), {"src": 3, "dst": 1}, "goes from GPU 3 to GPU 1"),
        (lambda p: p.dst == 1, {"dst": 1}, "goes to GPU 1"),
        (lambda p: p.via == "push", {"via": "push"}, "has via=push"),
        (lambda p: p.src // 2 != p.dst // 2, {"link_kind": "SYS"}, "is on a SYS link"),
        (lambda p: p.via == "peer" and MiB, {"via": "peer", "min_size": MiB}, "is at sizes from 1 MiB up"),
        (lambda p: True, {"family": "p2p"}, "has family=p2p"),
    ],
)
def test_one_fault_is_named(fault, pattern, words):
    run = report(fault=fault)
    assert run.pattern == pattern
    assert len(run.causes) == 1
    assert words in run.causes[0].sentence


def test_a_size_alone():
    run = report(fault=lambda path: MiB)
    run.results.pop()
    [cause] = find_causes(run)
    assert cause.factors == {"min_size": MiB}
    assert cause.sentence == "Every failure is at sizes from 1 MiB up; smaller transfers pass."


@pytest.mark.parametrize(
    ("fault", "patterns"),
    [
        (lambda p: MiB, [{"min_size": MiB}]),
        (lambda p: (p.src, p.dst) == (0, 1), [{"src": 0, "dst": 1}]),
        (lambda p: (p.src, p.dst) == (0, 1) or p.via == "push", [{"via": "push"}, {"src": 0, "dst": 1}]),
    ],
)
def test_faults_that_spare_one_kernel_are_not_split_further(fault, patterns):
    results = report(fault=fault).results[:-1]
    results += [replace(each, id=each.id.replace("test_copy", name)) for name in ("a", "b") for each in results]
    path = Path(src=0, dst=1, via="ping_pong")
    results.append(transfer("gpucomm/test_p2p_kernels.py::test_ping_pong", "p2p", path, {}))
    assert [cause.factors for cause in report(results=results).causes] == patterns


def test_a_gpu_that_was_tried_on_one_link_is_not_blamed_for_it():
    results = report(fault=lambda path: {path.src, path.dst} == {0, 1}).results[:-1]
    few = [result for result in results if result.paths[0].src // 2 == result.paths[0].dst // 2]
    assert [cause.factors for cause in report(results=few).causes] == [{"link": "0-1"}]


def test_two_faults_are_both_given():
    run = report(fault=lambda path: path.via == "push" or {path.src, path.dst} == {0, 2})
    assert [cause.factors for cause in run.causes] == [{"link": "0-2"}, {"via": "push"}]


def test_a_lone_failure_beside_a_fault_is_its_own_cause():
    run = report(machine(2), two_way_zeros)
    run.results.append(Result(id="t.py::test_mine", family="user", outcome="failed"))
    assert [cause.sentence for cause in find_causes(run)] == [
        "Each of 14 failures has access=both.",
        "One failure has family=user.",
    ]


def test_no_failure_has_no_cause():
    run = report()
    assert (run.pattern, run.causes) == ({}, [])


def test_when_all_fails_nothing_is_blamed():
    run = report(results=[Result(id=f"t.py::test[{n}]", family="user", outcome="failed") for n in range(3)])
    assert run.pattern == {}
    assert sentences(run) == ["Every test that used gpucomm failed, so no factor sets them apart."]


def test_hangs_are_placed_by_their_parameters():
    run = report()
    for result in run.results:
        if result.factors.get("dst") == 3:
            result.outcome, result.paths, result.bytes_verified = "failed", [], 0
    assert [cause.factors for cause in find_causes(run)] == [{"dst": 3}]


def test_a_parameter_of_the_users_own_is_a_factor():
    results = [
        Result(id=f"t.py::test[{t}-{n}]", family="user", outcome=outcome, factors={"dtype": t, "n": n})
        for t, outcome in (("float16", "failed"), ("float32", "passed"))
        for n in range(3)
    ]
    assert report(results=results).pattern == {"dtype": "float16"}


@pytest.mark.parametrize("share", [0.05, 0.15, 0.5])
@pytest.mark.parametrize("seed", range(8))
def test_random_failures_have_no_clean_split(seed, share):
    chance = random.Random(seed)
    run = report(fault=lambda path: chance.random() < share)
    assert run.pattern == {}
    assert sentences(run)[0].startswith("No pattern")


def matches(factors, path):
    """The meaning of each factor, written apart from the search. Sizes are checked by the caller."""
    low, high = sorted((path.src, path.dst))
    values = {
        "family": ["ucx" if path.via == "put" else "p2p"],
        "gpu": [low, high],
        "link": [f"{low}-{high}"],
        "link_kind": ["loopback" if low == high else "NV4" if low // 2 == high // 2 else "SYS"],
        **{name: [getattr(path, name)] for name in ("src", "dst", "via", "access")},
    }
    return all(value in values[name] for name, value in factors.items() if name != "min_size")


GPUS = st.integers(1, 3)  # GPU 0 also runs the UCX test, which these faults spare
PLACES = st.one_of(
    st.just({}),
    *(st.fixed_dictionaries({name: GPUS}) for name in ("gpu", "src", "dst")),
    st.fixed_dictionaries({"link": st.sampled_from(["0-1", "0-3", "1-2"])}),
    st.sampled_from([{"src": 0, "dst": 1}, {"src": 3, "dst": 1}, {"link_kind": "NV4"}]),
)
MECHANISMS = st.fixed_dictionaries({}, optional={"access": st.sampled_from(list(VIAS)), "via": st.sampled_from(COPIES)})
FAULTS = st.builds(dict.__or__, PLACES, MECHANISMS).filter(bool)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(FAULTS, st.sampled_from(SIZES), st.randoms(use_true_random=True))
def test_any_planted_fault_is_found_exactly_in_any_order(planted, size, chance):
    run = report(fault=lambda path: matches(planted, path) and size)
    chance.shuffle(run.results)
    [cause] = find_causes(run)
    assert cause.factors == planted | ({"min_size": size} if size > 1 else {})


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(FAULTS, FAULTS)
def test_causes_of_two_faults_cover_the_failures_and_own_up_to_any_pass(one, other):
    run = report(fault=lambda path: matches(one, path) or matches(other, path))
    named = [cause for cause in run.causes if cause.factors]
    admitted = " ".join(sentences(run))
    for result in run.results:
        explained = any(matches(cause.factors, result.paths[0]) for cause in named)
        if result.outcome == "failed":
            assert explained or "No pattern" in admitted
        else:
            assert not explained or "passed there too" in admitted


def test_a_hang_beside_a_pass_is_not_said_to_have_checked_data():
    outcomes = {"hang": "failed", "crash": "failed", "fine": "passed"}
    results = [Result(id=f"test_it.py::test_{name}", family="user", outcome=end) for name, end in outcomes.items()]
    assert sentences(report(machine(2), results=results)) == [
        "The failures share no factor; 1 test of other mechanisms passed."
    ]
