"""`test_sustained` finds one wrong call among many, counts it once, and reports the load."""

import re
from pathlib import Path

import pytest
from transport.user_runs import QUICK, shell

TESTS = str(Path(__file__).parents[1])
DIAGNOSES = {
    "skip": r"(?s)stale.*the destination held round \d before this call",
    "repeat": "stale",
    "flip": r"1 B wrong|1 bytes? differ",
    "overrun": "overrun +written 1 byte past the end",
    "late": "the data arrived late",
}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("rare")).joinpath("test_it.py").write_text("from suite.rare_faults import *")
    return shell(folder, f"pytest {QUICK} --gpucomm-sim=pcie-2 --gpucomm-seed=1", PYTHONPATH=TESTS).results


@pytest.mark.parametrize("suite", ["TestGet", "TestSum", "TestSumOnHost"])
@pytest.mark.parametrize("fault", DIAGNOSES)
def test_one_wrong_call_is_named_and_counted_once(planted, suite, fault):
    (result,) = (each for name, each in planted.items() if name.startswith(f"{suite}::") and fault in name)
    assert result["outcome"] == "failed"
    assert re.search(DIAGNOSES[fault], result["message"])
    assert ("the destination held" in result["message"]) == (fault == "skip")
    assert sum(path["load"]["errors"] for path in result["paths"]) == 1


def test_four_calls_are_in_flight_and_every_byte_counts(planted):
    result = planted["TestInFlight::test_sustained[get]"]
    (path,) = result["paths"]
    assert result["outcome"] == "passed"
    assert result["bytes_verified"] == path["bytes_verified"] == 4096 * path["transfers"]
    assert path["load"]["bytes_checked"] == path["bytes_verified"] - 2 * 7 * 4096  # The first calls are not timed.


@pytest.mark.parametrize("call", ["all_reduce-float32", "all_gather"])
def test_what_the_suites_allow_a_collective_does_not_fail(planted, call):
    for suite in "TestOnlyQueues", "TestOwnMemory", "TestQueuesLater", "TestClearsItsInput":
        assert planted[f"{suite}::test_sustained[{call}]"]["outcome"] == "passed"
    assert "overwrites its src" in planted[f"TestClearsItsInput::test_sustained[{call}]"]["notes"][0]
    wrong = planted[f"TestClearsAndIsWrong::test_sustained[{call}]"]
    assert wrong["outcome"] == "failed" and len(wrong["damage"]) == 2  # one on each rank


@pytest.mark.parametrize(("where", "words"), [("source", "the source of the transfer"), ("guard", "past the end")])
def test_a_stray_write_at_a_source_fails_and_is_not_blamed_on_the_link(planted, where, words):
    (result,) = (each for name, each in planted.items() if name.startswith("TestStrayWrite") and where in name)
    assert result["outcome"] == "failed" and words in result["message"]
    assert not any(path.get("load", {}).get("errors") or path.get("failed_checks") for path in result["paths"])


def test_the_built_in_tests_count_every_injected_fault(tmp_path):
    faults = "stale:family=nvshmem;bitflip:via=all_reduce,every=2MB"
    chosen = "test_sustained and (TestOnStream or host and (TestMessages or TestCollectives))"
    options = f"--gpucomm-alone --gpucomm-sim=pcie-2 --gpucomm-report=report.json --gpucomm-inject='{faults}'"
    done = shell(tmp_path, f"pytest {options} -k '{chosen} and not get'")
    outcomes = {name.partition("::")[0]: result for name, result in done.results.items()}
    assert [result["outcome"] for result in outcomes.values()] == ["failed", "failed", "passed"]
    # Each rank's first put has no earlier data to be replaced with.
    for result, harmless in (outcomes["TestOnStream"], 2), (outcomes["TestCollectives"], 0):
        assert 0 < sum(path["load"]["errors"] for path in result["paths"]) == result["injected"] - harmless
    assert "stale" in done.kinds("TestOnStream::test_sustained[put]")
    assert {link["library"] for link in done.report()["library_links"]} == {"nvshmem", "mpi"}
    assert re.search(r"GPU 0 -> GPU 1 +PIX by nvshmem .* one error in", done.output)
