"""The tests that saturate and time links, as a user runs them on a simulated machine."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from transport.user_runs import QUICK, shell

from pytest_gpucomm.evidence import Evidence
from pytest_gpucomm.plugin.controller import soak
from pytest_gpucomm.ranks.job import Job
from pytest_gpucomm.suite.builtin import test_p2p_traffic as builtin

# It takes the clock out of a soak.
THREE_PASSES = """
from msgspec.structs import replace
from pytest_gpucomm.plugin.controller.soak import Soak

Soak.jobs = lambda soak, item, job, *_, **__: [replace(job, seed=job.seed + n, soak_seconds=0) for n in range(3)]
"""


def test_a_slow_nvlink_fails_the_run_and_known_bad_parts_are_left_out(tmp_path):
    bad = "--gpucomm-known-bad='gpu=0: fan' --gpucomm-known-bad='link=1-3: cable'"
    options = f"{bad} --gpucomm-inject=slow:src=2,dst=3 -k test_p2p_traffic"
    run = shell(tmp_path, f"gpucomm check --gpucomm-sim=mixed-4 {QUICK} {options}")
    assert (run.status, set(run.outcomes.values())) == (1, {"passed"}), run.output
    assert "FAIL: GPU 2 -> GPU 3 (NV4): 20 GB/s alone, 25% of the 80 GB/s of similar links;" in run.output
    assert "SIMULATED load" in run.output
    assert len(run.report()["slow"]) == 1
    links = {(link["src"], link["dst"]) for link in run.report()["links"] if link["bit_error_bound"]}
    assert {ends for ends in links if None not in ends} == {(1, 2), (2, 1), (2, 3), (3, 2)}
    assert {gpu for result in run.results.values() for gpu in result["gpus"]} == {1, 2, 3}
    assert sum("saturate" in name for name in run.results) == builtin.SATURATING_TESTS


def test_a_soak_counts_a_rare_fault_through_all_its_passes(tmp_path):
    (tmp_path / "conftest.py").write_text(THREE_PASSES)
    options = "--gpucomm-soak=1h --gpucomm-seed=7 --gpucomm-inject=bitflip:every=1MiB -k test_saturate_hot"
    run = shell(tmp_path, f"pytest --gpucomm --gpucomm-sim=single {QUICK} {options}")
    (result,) = run.results.values()
    assert (run.status, [finding["kind"] for finding in result["findings"]]) == (1, ["bitflip"]), run.output
    assert sum(link["errors"] for link in run.report()["links"]) == result["injected"] >= 3
    assert {"--gpucomm-seed=7", "--gpucomm-soak=10s"} <= set(result["replay"].split())


def item_of(test, family="p2p"):
    return SimpleNamespace(
        iter_markers=lambda name: [m for m in getattr(test, "pytestmark", []) if m.name == name],
        getparent=lambda kind: SimpleNamespace(path=Path(f"test_{family}.py")),
    )


@pytest.mark.parametrize(
    "shares", [{"p2p": [5] * 6, "nccl": [1] * 15, "ucx": [15]}, {"nccl": [15] * 2, "mpi": [30]}, {"p2p": [20] * 3}]
)
def test_p2p_gets_half_of_a_soak_and_each_library_an_equal_part_of_the_rest(shares):
    items = [item_of(builtin.test_saturate_hot, family) for family, each in shares.items() for _ in each]
    schedule = soak.Soak(SimpleNamespace(stash={}), 60, items, workers=1)
    assert schedule.shares == pytest.approx({family: each[0] for family, each in shares.items()})


@pytest.mark.parametrize(
    ("others", "each", "saturating", "in_all"), [(10, 0.1, 54, 60), (10, 9, 54, 144), (0, 0, 60, 60)]
)
def test_the_saturating_tests_get_90_percent_of_a_soak(monkeypatch, others, each, saturating, in_all):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(soak, "time", clock)
    plain = [item_of(builtin.test_bandwidth_alone)] * (others // 2)
    items = [*plain, *[item_of(builtin.test_saturate_hot)] * 3, *plain]
    schedule, passes = soak.Soak(SimpleNamespace(stash={}), 60, items, workers=1), []
    first = Job("test", ("", ()), 1, 0, 120, "p2p", [], False, {}, False)
    for number, item in enumerate(items, 1):
        for job in schedule.jobs(item, first, Evidence(), last=number == len(items)):
            clock.now += job.soak_seconds or each
            passes += [job.soak_seconds] if job.soak_seconds else []
    assert (sum(passes), clock.now) == pytest.approx((saturating, in_all), abs=0.11)
    assert max(passes) == 10
