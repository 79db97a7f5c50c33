import shutil
from pathlib import Path

import pytest
from transport.user_runs import QUICK, shell

from pytest_gpucomm import Unavailable
from pytest_gpucomm.suite.builtin import test_ucx_routes

HERE = Path(__file__).parent
LOOPBACK = {"UCX_NET_DEVICES": "lo"}
BUILT_IN = "--gpucomm --gpucomm-require=ucx"


def run_cases(folder, name, options, before="", **variables):
    shutil.copy(HERE / name, folder / "test_cases.py")
    command = f"{before}pytest --gpucomm-report=report.json --gpucomm-timeout=30 {options}"
    return shell(folder, command, **LOOPBACK, **variables)


def test_a_users_tests_and_the_built_in_ones_pass_on_host_memory(tmp_path):
    options = f"{BUILT_IN} -p modest_sizes -k 'test_cases or test_ucx and host and not (cuda or long_run)'"
    run = run_cases(tmp_path, "endpoint_cases.py", options, UCX_RNDV_THRESH="16384")
    assert run.status == 0 and set(run.outcomes.values()) == {"passed"}
    built_in = [result for result in run.results.values() if result["family"] == "ucx"]
    assert len(built_in) == 41 and all(result["bytes_verified"] for result in built_in)
    assert len(run.results) - len(built_in) == 39
    assert run.results["test_the_kernel_agrees_with_the_route[fallback-tag]"]["routes"] == {"tag host": "tcp"}
    details = run.results["test_the_kernel_agrees_with_the_route[fallback-tag]"]["route_details"]
    assert details == [{"what": "tag host", "transport": "tcp", "devices": ["lo"]}]
    assert run.results["test_an_estimate_is_not_a_route"]["routes"] == {"tag host": "unknown"}
    assert run.results["test_connection[error_handling-host]"]["routes"] == {"tag host": "tcp", "am host": "tcp"}
    text = (tmp_path / "report.json").read_text()
    assert "UCX_MAX_RNDV_RAILS" in text and '"16384"' in text and '"8192"' not in text


def test_each_mistake_is_one_clear_failure(tmp_path):
    run = run_cases(tmp_path, "failing_cases.py", "--gpucomm-sim=single")
    assert "status 3" in run.results["test_dead_peer"]["message"]
    assert (
        "the send of 1 MiB to rank 1 was never completed; the receive of tag 2 from rank 1 failed: the message has "
        "5 B, and the buffer 8 B: the sizes must be equal; a message from rank 1 was never received"
    ) in run.output
    assert "could not connect, with UCX_TLS=sm and UCX_NET_DEVICES=lo" in run.results["test_no_transport"]["message"]
    assert run.outcomes["test_simulated_memory"] == "skipped"
    assert run.outcomes["test_afterwards"] == "passed"


def test_the_built_in_tests_see_damage_and_never_listen_where_others_could_connect(tmp_path):
    options = f"{BUILT_IN} --gpucomm-inject=bitflip -k 'test_cases or listener-host'"
    run = run_cases(tmp_path, "damaged_cases.py", options, before="ip link add side type veth && ")
    assert sorted(run.outcomes.values()) == ["passed"] * 4 + ["skipped"]
    assert "ucxx listens on every interface" in run.results["test_connection[listener-host]"]["message"]


@pytest.mark.parametrize("setting", ["sm,cuda_copy,cuda_ipc", "^tcp,ib"])
def test_settings_for_one_host_alone_skip_the_connection_test(monkeypatch, setting):
    monkeypatch.setenv("UCX_TLS", setting)
    with pytest.raises(Unavailable, match="needs TCP or RDMA"):
        test_ucx_routes.network.__wrapped__("error_handling")


def test_the_example_passes_and_tells_what_to_change(tmp_path):
    folder = shutil.copytree(HERE.parents[1] / "conftest_examples/ucx_routes", tmp_path / "example")
    good = shell(folder, f"pytest {QUICK} -k host", **LOOPBACK)
    assert good.status == 0 and list(good.outcomes.values()) == ["passed"] * 2
    bad = shell(folder, f"pytest {QUICK} -k 'host and frame'", UCX_TLS="tcp", **LOOPBACK)
    (result,) = bad.results.values()
    assert result["outcome"] == "failed" and "set UCX_TLS=tcp,sm" in result["message"]
