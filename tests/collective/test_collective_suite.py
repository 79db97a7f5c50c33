"""CollectiveSuite as a user runs it: sound collectives pass, and each planted bug fails with its own diagnosis."""

import re
import shlex
from pathlib import Path

import pytest
from transport.user_runs import QUICK, shell

TESTS = str(Path(__file__).parents[1])
SUM, SUM_OF_3 = "test_all_reduce[2ranks-float32]", "test_all_reduce[3ranks-float32]"

# The test that must fail, and what it must say.
BUGS = {
    f"TestAbs::{SUM}": "garbage +the terms lost their signs",
    f"TestNegativeZeroFlag::{SUM}": "wrong only where a term is negative zero",
    f"TestHalfPrecision::{SUM}": r"element \d+ is -?\d+\.0, not -?\d+",
    f"TestMaxForMin::{SUM}": "the max in place of the min",
    f"TestLostTail::{SUM}": "unwritten +the poison is still there",
    "TestAlignedStores::test_alignment[2ranks-all_reduce-float32]": "underrun +written 4 bytes before the start",
    "TestOverrun::test_all_to_all[2ranks]": "overrun +written 1 byte past the end",
    f"TestPadsItsSource::{SUM}": r"overrun +written \d+ bytes past the end",
    "TestClearsFirst::test_in_place[2ranks-all_reduce-float32]": "rank 0 was the only term",
    "TestFirstShard::test_reduce_scatter[2ranks-float32]": "shifted +the shard that starts at 0,",
    "TestRootZero::test_broadcast[2ranks]": r"(?s)unwritten.*root=1\)",
    "TestArrivalOrder::test_all_gather[2ranks]": "foreign",
    "TestEvenParts::test_all_to_all_v[2ranks]": "shifted",
    "TestNothingToSend::test_all_to_all_v[2ranks]": r"(?s)unwritten.*src_sizes=\[0, 0\]",
    "TestReusedScratch::test_late_rank[2ranks-all_reduce-float32]": r"(?s)term of rank \d is from round.*back to back",
    "TestRootRunsAhead::test_late_rank[2ranks-broadcast]": r"(?s)the data of sender \d, round.*back to back",
    "TestCapturedInputs::test_graph[2ranks-all_reduce-float32]": r"(?s)stale +the \w+ of round.*replay 1 of its graph",
    "TestNotOnTheStream::test_graph[2ranks-all_reduce-float32]": r"(?s)unwritten.*replay 1 of its graph",
    f"TestNeverJoins::{SUM}": r"(?s)unwritten.*in stream order.*`stream` does not wait for the call",
    "TestOneScratchBuffer::test_late_rank[2ranks-all_reduce-float32]": "back to back with rank . late, in stream order",
    "TestReadsEarly::test_stream_order[2ranks-all_reduce-float32]": r"stream of rank \d held up, in stream order",
    "TestFreesItsWorkspace::test_graph[2ranks-all_reduce-float32]": "a workspace that the library freed",
    "TestIgnoresTransposition::test_layouts[2ranks-all_reduce-float32]": "whose (in|out)puts are transposed",
    "TestMaxIsSumAtRootZero::test_reduce[2ranks-float32]": r"op='max', root=0\)",
    "TestClampsInOneRange::test_values[2ranks-all_reduce-float32]": "NaN or infinity became a finite number",
    "TestRootIsZero::test_scatter[2ranks]": r"(?s)foreign.*root=1\)",
    "TestCachesItsInput::test_lifetimes[2ranks-gather]": r"(?s)stale.*same buffers",
    "TestNarrowCounter::test_long_run[2ranks-all_reduce-float32]": r"(?s)term of rank 0 is from round.*of a long run",
    "TestMixedUp::test_mixed[2ranks]": "among other operations",
    "TestTakesArraysForContiguous::test_layouts[2ranks-broadcast]": "every other element|are transposed",
    "TestAddsFromItself::test_values[3ranks-all_reduce-float32]": "rank [12] has other bits than rank 0",
    f"TestPowerOfTwo::{SUM_OF_3}": "rank 2 was left out",
    "TestNeighbours::test_subgroups[all_reduce-float32]": "the sum over ranks (0, 1|2, 3), not over ranks (0, 2|1, 3)",
}
# Each of these has a bug, but only another test meets the condition for it.
UNSEEN = [f"{name}::{SUM}" for name in ("TestPowerOfTwo", "TestClearsFirst", "TestCapturedInputs")]
# These keep their promises.
UNSEEN += [
    "TestSideStream::test_stream_order[2ranks-all_reduce-float32]",
    "TestFreesItsWorkspace::test_lifetimes[2ranks-all_reduce-float32]",
    "TestOnItsOwnArrays::test_layouts[2ranks-broadcast]",
    "TestOnArrays::test_layouts[2ranks-broadcast]",
    "TestMayDiffer::test_values[3ranks-all_reduce-float32]",
]
WRONG_ADAPTERS = {
    f"TestNoMethods::{SUM}": "gave a NoneType, which has none of all_gather",
    f"TestNoOp::{SUM}": "NoOp.all_reduce must take (dst, src, dtype, op), but takes (dst, src, dtype)",
    "TestNamesWhatItLacks::test_broadcast[2ranks]": "operations names broadcast, but NoOp has no such method",
    "TestMisspelt::test_alignment[2ranks-allreduce]": "'allreduce' is not an operation: choose all_gather",
    f"TestReturnsResult::{SUM}": "returns None, or a handle with done() or wait(), not 42",
    "TestNoSubgroup::test_subgroups[2ranks-broadcast]": "must give its members collectives, not None",
    "TestNoStream::test_graph[2ranks-broadcast]": "graphs = True needs Board.stream",
    f"TestProduct::{SUM}": "ops takes one or more of sum, max, min, avg, not ('prod',)",
    "TestComplex::test_all_reduce[2ranks-complex64]": "'complex64' is not a dtype for a reduction",
    "TestTiny::test_reduce_scatter[2ranks-float32]": "max_size is 4, but the smallest call takes 8 bytes",
    f"TestDeviceMemory::{SUM}": "memory is 'host' or 'cuda', not 'gpu'",
}


# The slower tests run for one operation only.
SOUND = "OnStream or Queued or 1ranks or 3ranks and (reduce_scatter or not (long_run or values))"


def run(folder, module, tests=(), options=""):
    (folder / "test_it.py").write_text(f"from collective.{module} import *")
    chosen = shlex.join(f"test_it.py::{test}" for test in tests)
    return shell(folder, f"pytest {QUICK} --gpucomm-sim=pcie-2 --gpucomm-seed=1 {options} {chosen}", PYTHONPATH=TESTS)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return run(tmp_path_factory.mktemp("planted"), "planted_bugs", [*UNSEEN, *WRONG_ADAPTERS, *BUGS]).results


@pytest.mark.parametrize("test", BUGS)
def test_a_planted_bug_fails_with_its_diagnosis(planted, test):
    assert planted[test]["outcome"] == "failed"
    # The message has the largest failure, which a race may have torn. The small ones are whole.
    sentences = [finding["sentence"] for damage in planted[test]["damage"] for finding in damage["findings"]]
    assert re.search(BUGS[test], "\n".join([*sentences, planted[test]["message"]]))


@pytest.mark.parametrize("test", UNSEEN)
def test_a_bug_is_not_blamed_on_a_test_that_does_not_meet_its_condition(planted, test):
    assert planted[test]["outcome"] == "passed"


@pytest.mark.parametrize("test", WRONG_ADAPTERS)
def test_a_wrong_adapter_is_told_what_to_change(planted, test):
    assert planted[test]["outcome"] in ("failed", "error")
    assert WRONG_ADAPTERS[test] in planted[test]["message"]


def test_a_wrong_reduction_blames_a_source_only_where_its_result_shows_that_source(tmp_path):
    tests = [f"Test{name}FromOneToThree::test_all_reduce[float32]" for name in ("Wrong", "Flips")]
    done = run(tmp_path, "planted_bugs", tests, "--gpucomm-sim=mixed-4")
    assert done.outcomes == dict.fromkeys(tests, "failed")
    failed = [[(p["src"], p["dst"]) for p in done.results[test]["paths"] if p.get("failed_checks")] for test in tests]
    assert failed == [[(1, 3)], []]
    assert "from GPU 2" not in done.output


def test_sound_collectives_pass(tmp_path):
    done = run(tmp_path, "small_collectives", options=f"-k '{SOUND}'")
    assert done.status == 0
    for name, result in done.results.items():
        lacks = re.search("OnStream::test_subgroups|Board::test_(graph|stream_order)", name)
        assert result["outcome"] == ("skipped" if lacks else "passed")
        assert lacks or result["bytes_verified"] or name == "TestBoard::test_broadcast[1ranks]"
    assert sum("TestBoard" in name for name in done.results) == 2 * 9 + 7 * 9 + 3 + 2 + 1
    untested = dict(re.findall(r"Not promised by (\w+), so not tested: (.*)\.", done.output))
    assert untested["TestBoard"] == "strided arrays, sizes over 2 GiB"
    assert untested["TestOnStream"] == "strided arrays, sizes over 2 GiB, accumulation in float32"
    assert untested["TestEveryOperationQueued"] == "strided arrays, sizes over 2 GiB, CUDA graphs"
    assert not any("OnStream" in name and "all_reduce" not in name for name in done.results)


@pytest.mark.parametrize(("marker", "ranks"), [("", ["1", "2", "3", "4"]), ("pytestmark = gpu_ranks([5])", ["5"])])
def test_it_runs_on_one_two_three_and_all_ranks_unless_a_marker_says_otherwise(tmp_path, marker, ranks):
    lines = "import pytest", "from collective.small_collectives import TestBoard", "gpu_ranks = pytest.mark.gpu_ranks"
    (tmp_path / "test_it.py").write_text("\n".join([*lines, marker]))
    listed = shell(tmp_path, "pytest --collect-only -q --gpucomm-sim=mixed-4", PYTHONPATH=TESTS).output
    assert re.findall(r"test_broadcast\[(\d)ranks\]", listed) == ranks


def test_injection_reaches_reductions_and_subgroups(tmp_path):
    tests = [f"TestBoard::{SUM}", "TestBoard::test_subgroups[2ranks-reduce_scatter-float32]"]
    done = run(tmp_path, "small_collectives", tests, "--gpucomm-inject=zeros")
    assert [done.kinds(test) for test in tests] == [{"zeros"}] * 2
