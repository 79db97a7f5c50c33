import pytest
from transport.user_runs import QUICK, shell

HEADER = """
import pytest
from faulty_transports import *
from small_transports import *
from pytest_gpucomm import TransportSuite
"""
SUITE = """
class {name}(TransportSuite):
    {promises}

    @pytest.fixture
    def transport(self, gpu_group):
        yield (transport := {transport}(gpu_group))
        transport.close()
"""
TESTS = ["sizes", "alignment", "both_directions", "many_in_flight", "scattered_blocks", "buffer_reuse"]
TESTS += ["lifetimes", "sustained", "order"]
SLOW = "test_long_run", "test_completion"  # To save time, only the unordered transport runs these.


def suite(transport, promises="pass", name=None, mark=""):
    return f"\n{mark}" + SUITE.format(name=name or f"Test{transport}", transport=transport, promises=promises)


@pytest.fixture
def run(tmp_path):
    def run(suites, options):
        (tmp_path / "test_it.py").write_text(HEADER + "".join(suites))
        return shell(tmp_path, f"pytest {QUICK} {options}")

    return run


def test_correct_transports_pass_whatever_they_do_not_promise(run):
    on_gpus = "@pytest.mark.parametrize('src_memory, dst_memory', [('cuda', 'host')])"
    done = run(
        [
            suite("Sockets", "ordered = True; memory = 'cuda'", name="SocketChecks"),
            suite("Lifo", "operations = ('send',); max_size = '300KiB'", mark=on_gpus),
            suite("Lazy", "operations = ('get',); max_size = 5000"),
            suite("FlushesNewestFirst", "operations = ('put', 'get'); granularity = 12; max_size = 70_000"),
            suite("Window", "operations = ('put',); ordered = True; max_size = 5", mark="@pytest.mark.gpu_ranks(3)"),
        ],
        f"--gpucomm-sim=pcie-2 -k 'Lifo or not ({' or '.join(SLOW)})'",
    )
    passed = {name for name, outcome in done.outcomes.items() if outcome == "passed"}
    assert done.status == 0
    assert passed == {
        *(f"SocketChecks::test_{test}[send]" for test in TESTS),
        *(f"TestLifo::test_{test}[send-cuda-host]" for test in TESTS[:-1]),
        *(f"TestFlushesNewestFirst::test_{test}[{each}]" for test in TESTS[:-1] for each in ("put", "get")),
        "TestFlushesNewestFirst::test_mixed[put]",
        *(f"TestLifo::{test}[send-cuda-host]" for test in SLOW),
        *(f"TestLazy::test_{test}[get]" for test in TESTS[:-1]),
        *(f"TestWindow::test_{test}[put]" for test in TESTS),
    }
    assert all(done.results[name]["bytes_verified"] for name in passed)
    assert "operations = ('send',)" in done.results["SocketChecks::test_sizes[put]"]["message"]
    assert "promises no order" in done.results["TestLifo::test_order[send-cuda-host]"]["message"]

    def paths(name):
        return {(path["src"], path["dst"], path["via"], path["largest_passed"]) for path in done.results[name]["paths"]}

    assert paths("SocketChecks::test_sizes[send]") == {(0, 1, "send", 4194317), (1, 0, "send", 4194317)}
    assert paths("TestLifo::test_sizes[send-cuda-host]") == {(0, None, "send", 307200), (1, None, "send", 307200)}
    assert paths("TestFlushesNewestFirst::test_sizes[get]") == {(None, None, "get", 69996)}
    assert "Window has no put_many" in done.results["TestWindow::test_block_lists[put-both]"]["message"]
    assert done.results["SocketChecks::test_sizes[send]"]["bandwidth"] > 1e6
    assert done.results["TestWindow::test_both_directions[put]"]["transfers"] == 4 * 6  # 4 sizes, every pair


def test_each_bug_is_found_by_its_test_and_named(run):
    bugs = {
        "DropsTheTail::test_sizes[put]": "unwritten",
        "WritesPastTheEnd::test_sizes[put]": "overrun",
        "WritesPastTheEnd::test_scattered_blocks[put]": "zeros",
        "AlignsItsSource::test_alignment[get]": "shifted",
        "TrustsItsCache::test_buffer_reuse[put]": "unwritten",
        "FinishesGetsLate::test_sizes[get]": "unwritten",
        "FlushesNothing::test_buffer_reuse[put]": "unwritten",
        "ReleasesItsSourceEarly::test_buffer_reuse[put]": "unwritten",
        "HasOneStagingBuffer::test_both_directions[send]": "zeros",
        "HasOneStagingBuffer::test_many_in_flight[send]": "shifted",
        "Lifo::test_order[send]": "shifted",
        "FlushesSlowlyNewestFirst::test_order[put]": "unwritten",
        "ReversesAtOnce::test_order[put]": "stale",
        "GetsThroughItsStaging::test_mixed[put]": "unwritten",
        "ClearsItsSource::test_lifetimes[put]": "zeros",
    }
    transports = dict.fromkeys(name.partition("::")[0] for name in bugs)
    done = run(
        [
            suite(name, f"ordered = {name in ('Lifo', 'FlushesSlowlyNewestFirst', 'ReversesAtOnce')}")
            for name in transports
        ],
        " ".join(f"'test_it.py::Test{name}'" for name in bugs),
    )
    assert done.outcomes == {f"Test{name}": "failed" for name in bugs}
    assert {name: kind for name, kind in bugs.items() if kind not in done.kinds(f"Test{name}")} == {}


def test_lists_and_notifications(run):
    merged = "follow the one before them in the {} but not in the {}"
    bugs = {
        "MergesByLocal::test_block_lists[put-source]": merged.format("source", "destination"),
        "MergesByLocal::test_block_lists[get-destination]": merged.format("destination", "source"),
        "MergesByRemote::test_block_lists[put-destination]": merged.format("destination", "source"),
        "MergesByRemote::test_block_lists[get-source]": merged.format("source", "destination"),
        "MergesEitherWay::test_block_lists[put-both]": "blocks went wrong",
        "AssumesOneSize::test_block_lists[put-source]": "between the blocks that were moved",
        "NotifiesFromReleasedSource::test_notification[put]": "unwritten",
        "CutsLists::test_block_lists[get-both]": "cut short after 1,024 blocks",
        "PadsBlocks::test_block_lists[put-source]": "between the blocks that were moved",
        "CapsItsRuns::test_block_lists[put-both]": "65 of the list's 259 blocks went wrong",
        "FinishesListsLate::test_block_lists[get-source]": "a list is done only once all its blocks are",
        "NotifiesFirst::test_notification[put]": "the data came after its notification",
        "NotifiesUnflushed::test_notification[put]": "the data came after its notification",
        "NotifiesTwice::test_notification[put]": "each put must give one notification",
    }
    healthy = ["test_block_lists[put-both]", "test_block_lists[get-source]", "test_notification[put]"]
    healthy = [f"TestPages::{name}" for name in [*healthy, "test_sizes[put]", "test_sizes[get]"]]
    done = run(
        map(suite, dict.fromkeys(["Pages", *(name.partition("::")[0] for name in bugs)])),
        " ".join(f"'test_it.py::{name}'" for name in [*healthy, *(f"Test{name}" for name in bugs)]),
    )
    assert done.outcomes == dict.fromkeys(healthy, "passed") | {f"Test{name}": "failed" for name in bugs}
    assert [name for name, words in bugs.items() if words not in done.results[f"Test{name}"]["message"]] == []
    (path,) = done.results[healthy[0]]["paths"]
    assert (path["via"], path["transfers"]) == ("put_many", 2051 + 259)
    assert all(done.results[name]["bandwidth"] > 1e6 for name in healthy[-2:])


def test_mistakes_and_an_injected_fault_fail_with_their_cause(run):
    mistakes = [
        ("HasNothing", "pass", "send", "has none of send, put, get"),
        ("HasNoWaitNotify", "pass", "put", "only one of put_notify and wait_notify"),
        ("HasNoRecv", "pass", "send", "only one of send and recv"),
        ("Window", "operations = ('send',)", "send", "operations names send, but Window has no such method"),
        ("Window", "operations = 'write'", "write", "'write' is not an operation"),
        ("Window", "memory = 'gpu'", "put", "memory is 'host' or 'cuda', not 'gpu'"),
        ("Window", "granularity = 0", "put", "granularity is a number of bytes"),
        ("Window", "granularity = 64; max_size = 8", "put", "max_size is 8, but the smallest call takes 64 bytes"),
        ("AllocatesTooLittle", "pass", "put", "AllocatesTooLittle.alloc was asked for"),
        ("Window", "pass", "get", "overrun"),  # the injected fault reaches memory that the transport allocated
        ("ReturnsACount", "pass", "send", "a handle with done() or wait(), not 1"),
        ("FailsInAFuture", "pass", "send", "the link is down"),
        ("Hangs", "pytestmark = pytest.mark.gpu_ranks(2, timeout=1)", "send", "rank 1 did not arrive"),
    ]
    names = [f"Test{i}::test_sizes[{mistake[2]}]" for i, mistake in enumerate(mistakes)]
    suites = [suite(transport, promises, f"Test{i}") for i, (transport, promises, *_) in enumerate(mistakes)]
    done = run(
        [suite("Window"), *suites],
        " ".join(f"'test_it.py::{name}'" for name in ["TestWindow::test_sizes[put]", *names])
        + " --gpucomm-inject=overrun:via=get",
    )
    assert done.outcomes == dict.fromkeys(names, "failed") | {"TestWindow::test_sizes[put]": "passed"}
    for name, (*_, cause) in zip(names, mistakes, strict=True):
        assert cause in done.results[name]["message"]
