"""The built-in tests and the contract suite, run on simulated machines as a user would run them."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
SIMULATED = "test_p2p or test_ipc or test_nvshmem"
UNFINISHED = """
import pytest

@pytest.mark.parametrize("verb, via", [("get", "nbi"), ("put", "host")])
def test_it_lands_only_at_quiet(nvshmem_team, gpu_group, gpu_payloads, verb, via):
    team, other = nvshmem_team, 1 - nvshmem_team.rank
    mine, got, expected = team.alloc(64), team.alloc(64), gpu_payloads.get(sender=other)
    gpu_payloads.get(sender=team.rank).fill(mine)
    expected.poison(got)
    team.barrier()
    getattr(team, verb)(got, mine, other, via=via)
    gpu_group.barrier()
    expected.check_untouched(got)
    gpu_group.barrier()
    team.quiet()
    gpu_group.barrier()
    expected.check(got)
"""


def check(folder, machine, *options):
    options = f"--gpucomm-sim={machine}", "--gpucomm-level=quick", "--gpucomm-report=report.json", *options
    run = subprocess.run([BIN / "gpucomm", "check", *options], cwd=folder, capture_output=True, text=True)
    return run, json.loads((folder / "report.json").read_text())


def test_the_simulator_keeps_the_drivers_contract():
    command = [BIN / "pytest", "tests/contract", "--gpucomm-sim=pcie-2", "-p", "no:cacheprovider"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "skipped" not in run.stdout.splitlines()[-1]


def test_a_mixed_machine_passes_and_every_control_sees_stale_data(tmp_path):
    run, report = check(tmp_path, "mixed-4", "-k", SIMULATED)
    assert (run.returncode, report["verdict"], report["simulated"]) == (0, "pass", True), run.stdout
    assert "direct peer access verified on 4 of" in run.stdout
    passed = [result for result in report["results"] if result["outcome"] == "passed"]
    assert {result["family"] for result in passed} == {"p2p", "ipc", "nvshmem"}
    controls = [result["control"] for result in passed if result["family"] == "p2p" and result["control"]]
    assert controls
    assert all(control["stale"] == control["trials"] for control in controls)


def test_two_way_zeros_is_retold_and_replays(tmp_path):
    run, report = check(tmp_path, "pcie-2", "--gpucomm-inject=zeros:access=both", "-k", "test_p2p")
    assert (run.returncode, report["pattern"]) == (1, {"access": "both"}), run.stdout
    assert "Every failure has access=both" in run.stdout
    program, *arguments = shlex.split(re.search("again: (.*)", run.stdout)[1])
    again = subprocess.run([BIN / program, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed" in again.stdout
    assert re.search(r"GPU \d -> GPU \d \(PIX\).*wrong", run.stdout)[0] in again.stdout


def test_waits_that_do_not_wait_are_caught_in_every_family():
    options = "--faults=early", "--gpucomm-sim=pcie-2", "--gpucomm-level=quick"
    run = subprocess.run([sys.executable, ROOT / "benchmarks/detection.py", *options], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "| `early` | unwritten | stale | stale |" in run.stdout


def test_the_deeper_levels_pass(tmp_path):
    tests = "test_several_importers or test_no_leak or test_ring_put and 2ranks and host"
    run, report = check(tmp_path, "pcie-2", "--gpucomm-level=standard", "-k", tests)
    assert run.returncode == 0, run.stdout
    assert sum(result["outcome"] == "passed" for result in report["results"]) == 5


def test_a_missing_quiet_or_barrier_shows_on_the_simulator(tmp_path):
    (tmp_path / "test_unfinished.py").write_text(UNFINISHED)
    run = subprocess.run([BIN / "pytest", "--gpucomm-sim=pcie-2"], cwd=tmp_path, capture_output=True, text=True)
    assert "2 passed" in run.stdout, run.stdout


def test_nvshmem_collectives_pass_and_a_damaged_result_fails(tmp_path):
    names = ["all_reduce[2ranks-float32]", "reduce_scatter[2ranks-float32]", "all_gather[2ranks]", "all_to_all[2ranks]"]
    tests = [
        f"gpucomm/test_nvshmem_collectives.py::TestCollectives::test_{name}" for name in [*names, "broadcast[2ranks]"]
    ]
    run, report = check(tmp_path, "pcie-2", *tests, "--gpucomm-level=standard", "--gpucomm-inject=zeros:via=broadcast")
    outcomes = {result["id"]: result["outcome"] for result in report["results"]}
    assert [outcomes[test] for test in tests] == ["passed"] * 4 + ["failed"], run.stdout


def test_nvshmem_atomics_skip_on_pcie(tmp_path):
    _, report = check(tmp_path, "pcie-2", "gpucomm/test_nvshmem_ordering.py::test_atomics")
    (result,) = report["results"]
    assert result["outcome"] == "skipped" and "native atomics" in result["message"]


def test_a_fault_in_a_nonblocking_transfer_is_not_overwritten_by_it(tmp_path):
    _, report = check(tmp_path, "pcie-2", "--gpucomm-inject=bitflip", "-k", "test_nonblocking")
    assert [[each["kind"] for each in result["findings"]] for result in report["results"]] == [["bitflip"]] * 2


def test_a_second_fault_that_matches_nothing_is_named(tmp_path):
    faults = "--gpucomm-inject=tail", "--gpucomm-inject=zeros:src=7"
    _, report = check(tmp_path, "single", *faults, "-k", "test_stream_order")
    assert report["reasons"] == ["1 test failed", "the filter of --gpucomm-inject=zeros:src=7 matched no transfer"]
