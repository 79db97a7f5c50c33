"""Each bug of `planted_bugs/libraries.py` fails its suite, and the libraries pass without their bugs."""

import re
import shutil
from pathlib import Path

import pytest
from transport.user_runs import shell

pytestmark = pytest.mark.gpu_requires("hardware", "torch", "ipc")

# For each level, the tests that must fail, and words that each failure must contain.
CAUGHT = {
    "quick": {
        "TestAllReduce::test_stream_order[2ranks-all_reduce-float32-default_stream]": "in stream order",
        "TestAllReduce::test_stream_order[2ranks-all_reduce-float32-no_wait_for_caller]": "held up",
        "TestAllReduce::test_stream_order[2ranks-all_reduce-float32-caller_does_not_wait]": "in stream order",
        "TestZeroCopyAllReduce::test_stream_order[all_reduce-float32-no_end_barrier]": "in stream order",
        "TestAllReduce::test_lifetimes[2ranks-all_reduce-float32-no_record_stream]": "record_stream",
        "TestAllReduce::test_graph[2ranks-all_reduce-float32-freed_workspace]": "a workspace that the library freed",
        "TestAllReduce::test_values[3ranks-all_reduce-bfloat16-bfloat16_accumulator]": "summed in bfloat16",
        "TestAllReduce::test_values[3ranks-all_reduce-float32-order_by_rank]": "other bits than rank 0",
        "TestAllReduce::test_values[2ranks-all_reduce-float32-clamped]": "NaN or infinity became a finite number",
        "TestAllReduce::test_layouts[2ranks-all_reduce-float32-strided_as_contiguous]": "element|transposed",
        "TestAllReduce::test_long_run[2ranks-all_reduce-float32-8_bit_flag]": "of a long run",
        "TestZeroCopyAllReduce::test_long_run[all_reduce-float32-8_bit_flag]": "of a long run",
        "TestKvTransferOnStream::test_notification[put-notified_before_copy]": "in a put_notify",
        "TestKvTransferOnStream::test_stream_order[put-table_without_record_stream]": "in stream order",
        "TestKvTransferOnStream::test_stream_order[put-rewritten_page_table]": "in stream order",
    },
    "standard": {
        "TestKvTransfer::test_races[put-done_before_copy]": "copy_pages",
        "TestKvTransfer::test_races[put-table_without_record_stream]": "copy_pages",
        "TestKvTransfer::test_races[put-rewritten_page_table]": "unwritten",
    },
    "full": {
        "TestKvTransfer::test_huge[put-32_bit_offset]": "unwritten",
        "TestKvTransfer::test_huge[put-32_bit_size]": "unwritten",
        "TestAllReduce::test_long_run[2ranks-all_reduce-float32-16_bit_flag]": "of a long run",
    },
}


@pytest.fixture
def run_suites(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("planted_bugs"), tmp_path / "planted_bugs")
    command = "pytest --gpucomm-report=report.json --gpucomm-level={} {}"
    return lambda level, selection: shell(folder, command.format(level, selection), prefix=(), gpus=True, timeout=1800)


@pytest.mark.parametrize(
    ("level", "test", "words"), [(level, *case) for level, cases in CAUGHT.items() for case in cases.items()]
)
def test_a_planted_bug_fails_its_suite(run_suites, level, test, words):
    run = run_suites(level, f"'suites.py::{test}'")
    assert run.outcomes == {test: "failed"}
    assert "Corruption" in run.output and re.search(words, run.output)


@pytest.mark.parametrize(("level", "tests"), [("standard", "no_bug"), ("full", "no_bug and huge")])
def test_the_libraries_pass_without_their_bugs(run_suites, level, tests):
    run = run_suites(level, f"-k '{tests}'")
    assert run.status == 0 and "passed" in run.outcomes.values()
