"""Whole runs of pytest with the search, on the simulator and with no GPU."""

import shutil
from pathlib import Path

import pytest
from transport.user_runs import shell

CASES = Path(__file__).with_name("simulated_cases.py")
REPORT = "--gpucomm-report=report.json"


def line_of(comment):
    return next(number for number, line in enumerate(CASES.read_text().splitlines(), 1) if line.endswith(comment))


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("races")
    shutil.copy(CASES, folder / "test_cases.py")
    return shell(folder, f"pytest --gpucomm-sim=single --gpucomm-races --junitxml=junit.xml {REPORT}")


def test_only_the_race_and_the_broken_tests_fail(searched):
    assert searched.status == 1
    assert {name for name, outcome in searched.outcomes.items() if outcome != "passed"} == {
        "test_racy",
        "test_fails_anyway",
        "test_damaged_in_a_rerun",
        "test_damaged_once_under_a_delay",
    }


def test_the_failure_names_both_sides_of_the_race(searched):
    message = searched.results["test_racy"]["message"].splitlines()
    assert message[0].startswith("Race: the test fails whenever this operation is delayed by")
    place = f"test_cases.py:{line_of('# delayed')} (called from test_cases.py:{line_of('# calls')})"
    assert message[1] == f"  delayed    rank 0, the default stream, {place}: kernel fill"
    assert message[2].startswith(f"  overtaken  by rank 1, the default stream, test_cases.py:{line_of('# overtakes')}")
    assert "gpu_races(False)" in message[-1]


def test_the_evidence_is_that_of_the_first_run(searched):
    for name in "test_racy", "test_fixed":
        result = searched.results[name]
        assert (result["bytes_verified"], result.get("damage", [])) == (4096, [])


def test_a_rerun_does_not_find_zeros_in_new_memory(searched):
    assert (searched.folder / "new-memory").read_text() == "ffff"


def test_damage_that_no_race_explains_is_the_tests_failure(searched):
    assert searched.kinds("test_damaged_once_under_a_delay") == {"zeros"}
    assert searched.kinds("test_damaged_in_a_rerun") == {"unwritten"}


def test_a_rerun_has_the_same_seed_and_new_data(searched):
    seeds, data = zip(*map(str.split, (searched.folder / "seeds").read_text().splitlines()), strict=True)
    assert len(set(seeds)) == 1 and len(set(data)) == len(data) > 2


def test_a_rerun_has_new_function_fixtures_and_the_same_module_fixtures(searched):
    assert (searched.folder / "plain-runs").read_text() == "12"


def test_a_bad_marker_is_a_usage_error(tmp_path):
    (tmp_path / "test_it.py").write_text("import pytest\n@pytest.mark.gpu_races('yes')\ndef test_it(): pass")
    run = shell(tmp_path, "pytest")
    assert run.status == 4 and "gpu_races: give True, False or no argument, not 'yes'" in run.output


def test_the_report_and_junit_say_what_was_searched(searched):
    searches = {name: result.get("races") for name, result in searched.results.items()}
    assert searches["test_racy"]["found"][0]["delayed"]["line"] == f"test_cases.py:{line_of('# delayed')}"
    assert searches["test_fixed"]["operations"] >= 2 and "found" not in searches["test_fixed"]
    assert "not repeatable" in searches["test_not_repeatable"]["reason"]
    assert searches["test_left_out"] is searches["test_fails_anyway"] is None
    assert searches["TestState::test_each_run_has_a_new_instance"]["status"] == "searched"
    assert searches["test_needs_new_processes"]["status"] == "searched"
    assert "caches the data of gpu_payloads" in searches["test_keeps_its_first_data"]["reason"]
    assert searches["test_skips_in_a_rerun"]["reason"] == "the test skipped itself in a rerun"
    assert 'name="gpucomm.races" value="1 race in' in (searched.folder / "junit.xml").read_text()


def test_the_summary_names_the_tests_that_were_not_searched_and_counts_those_with_no_gpu_work(searched):
    assert "test_cases.py::test_not_repeatable could not be searched for races" in searched.output
    assert "Searched 5 tests and found 1 race." in searched.output
    assert "2 tests issued no GPU work to search for races." in searched.output


def test_the_replay_command_finds_the_race_again(searched):
    again = shell(searched.folder, searched.results["test_racy"]["replay"])
    assert again.status == 1 and "Race: the test fails" in again.output


def test_without_a_gpu_the_tests_run_and_the_run_is_unverified(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    run = shell(tmp_path, f"pytest --gpucomm-races {REPORT}")
    assert (run.status, run.report()["verdict"], run.outcomes) == (1, "unverified", {"test_it": "passed"})
    assert "the search for races needs a GPU" in run.output


def test_a_strict_xfail_mark_accepts_a_race_and_rejects_its_fix(tmp_path):
    (tmp_path / "test_cases.py").write_text(f"{CASES.read_text()}\npytestmark = pytest.mark.xfail(strict=True)")
    run = shell(tmp_path, "pytest -k 'test_racy or test_fixed' --gpucomm-sim=single --gpucomm-races -rxf")
    assert "XFAIL test_cases.py::test_racy" in run.output and "FAILED test_cases.py::test_fixed" in run.output


INTERRUPTER = """
from pytest_gpucomm.plugin.controller.races import _PooledRanks

def interrupt(self, activity):
    if activity.startswith({activity!r}):
        raise KeyboardInterrupt

_PooledRanks._set_activity = interrupt
"""


def interrupted_at(folder, activity):
    shutil.copy(CASES, folder / "test_cases.py")
    (folder / "conftest.py").write_text(INTERRUPTER.format(activity=activity))
    run = shell(folder, f"pytest test_cases.py::test_racy --gpucomm-sim=single --gpucomm-races {REPORT}")
    assert run.status == 2
    return run.results["test_racy"]


def test_an_interrupted_search_keeps_the_race_that_it_has_confirmed(tmp_path):
    result = interrupted_at(tmp_path, "finding what overtakes")
    assert result["outcome"] == "failed" and result["message"].startswith("Race:")
    assert result["races"]["gaps"][-1].startswith("The search ended early: the run was interrupted")


def test_a_search_that_is_interrupted_earlier_is_neither_clean_nor_a_hardware_fault(tmp_path):
    result = interrupted_at(tmp_path, "confirming")
    assert (result["races"]["status"], result.get("damage", [])) == ("not_searched", [])
    assert result["races"]["reason"].startswith("the run was interrupted after a rerun had failed: rank 1")
