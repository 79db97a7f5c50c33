import pytest
from results.synthetic import machine, report, transfer, two_way_zeros, ucx

from pytest_gpucomm.evidence import ControlCounts, Path
from pytest_gpucomm.machine.health import ErrorCount
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.results.judge import judge
from pytest_gpucomm.results.output import conclude
from pytest_gpucomm.results.record import Problem, Result
from pytest_gpucomm.results.render.summary import summary_lines

NO_GPU = Topology(problem="No NVIDIA driver was found.")


def summary(run):
    return [text for text, _ in summary_lines(run)]


def own(outcome="passed", **fields):
    return Result(id="test_mine.py::test_it", family="user", outcome=outcome, **fields)


def test_a_healthy_run():
    run = report(require=["gpus>=4", "p2p", "ucx"])
    assert judge(run).exits_zero
    assert summary(run) == [
        "pairs        link      p2p copy  push  pull  ucx",
        "8 pairs      SYS       ok        ok    ok    -",
        "0<->1 2<->3  NV4       ok        ok    ok    -",
        "0->0         loopback  -         -     -     ok",
        "Verified 16.8 GiB in 1,060 transfers at level standard.",
        "Routes: cuda_ipc for put cuda.",
        "PASS: 265 tests passed, 16.8 GiB verified; direct peer access verified on 12 of 12 pairs",
    ]


def test_failures_with_one_cause_read_as_one():
    run = report(machine(8), two_way_zeros)
    lines = summary(run)
    assert not judge(run).exits_zero
    assert [line for line in lines if line.startswith("FAILED")] == [
        "FAILED gpucomm/test_p2p.py::test_copy[gpu0-gpu1-both-memcpy] and 391 more like it"
    ]
    assert "  again: gpucomm check -k 'test_copy[gpu0-gpu1-both-memcpy]'" in lines
    assert lines[-1].startswith("FAIL: 392 tests failed")
    assert len(lines) < 15


def test_the_matrix_singles_out_a_bad_link():
    rows = [line.split() for line in summary(report(fault=lambda path: {path.src, path.dst} == {1, 2}))]
    assert rows[1] == ["1<->2", "SYS", "FAIL", "FAIL", "FAIL", "-"]


def test_a_memcpy_does_not_prove_direct_access():
    copies = [result for result in report().results if result.factors.get("via") == "memcpy"]
    assert summary(report(results=copies))[-1].endswith(
        "copies verified on 12 of 12 pairs; direct peer access verified on 0 of 12 pairs (only kernels prove it)"
    )
    assert report(results=copies, require=["p2p"]).reasons == [
        "p2p is required, but direct peer access was not verified"
    ]


def test_a_pair_on_which_a_kernel_went_wrong_is_not_verified():
    run = report(fault=lambda path: (path.src, path.dst, path.access, path.via) == (1, 2, "both", "push"))
    assert summary(run)[-1] == (
        "FAIL: 1 test failed; direct peer access verified on 11 of 12 pairs, transfers failed on 1 (GPU 1 -> GPU 2)"
    )


def test_a_test_of_every_link_that_fails_on_one_still_verifies_the_others():
    parts = [
        transfer("t", "p2p", Path(src=a, dst=b, via="push", direct=True), {}, 1 if (a, b) == (2, 5) else None)
        for a, b in machine(8).pairs()
    ]
    whole = next(part for part in parts if part.damage)
    whole.paths = [part.paths[0] for part in parts]
    assert (
        "verified on 55 of 56 pairs, transfers failed on 1 (GPU 2 -> GPU 5)"
        in summary(report(machine(8), results=[whole]))[-1]
    )


def test_the_verdict_names_the_families_that_were_not_tested():
    skipped = [Result(id=name, family=name, outcome="skipped") for name in ("p2p", "ucx", "mpi", "nccl")]
    run = report(results=report().results[:-1] + skipped)
    assert run.verdict == "pass" and summary(run)[-1].endswith("; not tested: UCX, MPI, NCCL")


@pytest.mark.parametrize(
    ("results", "line", "verdict"),
    [
        (
            [own(rounds=2091, duration=9.0), own()],
            "Soak: 1 to 2,091 rounds of each test; 1 test ran only once.",
            "PASS",
        ),
        ([own(rounds=7, duration=10.0)], "Soak: 7 rounds of each test.", "PASS"),
        ([own(duration=10.0)], "Soak: 1 round of each test.", "UNVERIFIED: a soak of 10 s was asked for, but no test"),
        ([own(rounds=3, duration=2.0)], "Soak: 3 rounds of each test.", "UNVERIFIED: the soak lasted 2 s of the 10 s"),
    ],
)
def test_a_soak_gives_true_figures_and_must_happen(results, line, verdict):
    run = report(results=results, soak_seconds=10.0)
    assert line in summary(run) and summary(run)[-1].startswith(verdict)
    assert judge(run).exits_zero == (verdict == "PASS")


def test_loopback_and_simulation_are_said_plainly():
    topology = machine(1)
    topology.simulated = "single"
    verdict = summary(report(topology))[-1]
    assert verdict.endswith("loopback only: no transfer between two GPUs was tested; SIMULATED, no GPU was tested")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"results": []}, "no test ran"),
        ({"results": [own("skipped")]}, "every test was skipped"),
        ({"results": [own("xfailed")]}, "known to be bad"),
        ({"results": [Result(id="t", family="p2p", outcome="passed", gpus=[0])]}, "no passing test checked any data"),
        ({"results": [ucx("tcp", "host")]}, "only host memory was checked"),
        ({"results": [own()], "topology": NO_GPU, "require": ["not infiniband"]}, "No NVIDIA driver"),
        ({"require": ["gpus>=8"]}, "needs gpus>=8, found 4 GPUs"),
        ({"results": [ucx()], "require": ["gpus>=4"]}, "passing tests used 1 GPU"),
        ({"results": report().results[:-1], "require": ["ucx"]}, "ucx is required, but no passing test used it"),
        ({"topology": machine(2), "results": [ucx()], "require": ["nvlink"]}, "no bytes were verified over such"),
        ({"interrupted": True, "require": ["none"]}, "interrupted"),
        ({"inject": "zeros:src=9", "require": ["none"]}, "matched no transfer"),
    ],
)
def test_what_was_not_verified_is_no_pass(fields, reason):
    run = report(**{"require": ["gpus>=1"]} | fields)
    assert (run.verdict, judge(run).exits_zero) == ("unverified", False)
    assert reason in summary(run)[-1]


def test_requiring_none_lets_an_unverified_run_exit_zero():
    run = report(NO_GPU, results=[], require=["none"])
    assert (run.verdict, judge(run).exits_zero) == ("unverified", True)


def test_host_memory_is_enough_where_the_library_is_what_was_required():
    run = report(results=[ucx("tcp", "host")], require=["ucx"])
    assert summary(run)[-1] == "PASS: 1 test passed, 65.0 MiB verified; host memory only"


def test_a_reason_from_outside_fails_the_run_and_concluding_twice_changes_nothing():
    run = report(observed=[Problem("internal_error", "fail", "rerun")], interrupted=True)
    conclude(run)
    assert (run.verdict, run.reasons) == ("fail", ["pytest met an internal error", "the run was interrupted"])


def test_all_that_qualifies_a_pass_is_listed():
    results = [
        own(control=ControlCounts(trials=5, stale=0), sizes_left_out=[1 << 32], injected=1, faults=["tail"]),
        own("skipped", message="needs gpus>=8, found 4 GPUs"),
        own("skipped", message="needs gpus>=8, found 4 GPUs"),
    ]
    text = "\n".join(
        summary(report(results=results, errors=[ErrorCount("ecc", 3, 0)], known_bad=["link=2-3: cable"], inject="tail"))
    )
    for words in (
        "0 of 1 ordering test can detect a race",
        "In test_it, the data was right even without the synchronisation, so a pass shows little",
        "Sizes left out: 4 GiB",
        "Skipped 2: needs gpus>=8, found 4 GPUs",
        "GPU 0 ecc +3",
        "known bad: link=2-3",
        "a fault was injected (tail) and NOT caught",
    ):
        assert words in text


def test_a_tests_text_cannot_act_on_the_terminal_or_forge_a_line():
    result = own("failed", message="\x1b[2Jboom\x07")
    result.id = "t.py::test[\x1b]0;title\x07x\nPASS: all good]"
    assert summary(report(results=[result]))[:2] == ["FAILED t.py::test[x PASS: all good]", "  boom"]


def test_damage_that_names_no_path_marks_no_pair_as_failed():
    wrong_sum = transfer("t.py::test_sum", "nccl", Path(src=2, dst=3, via="all_reduce"), {}, fails_from=4096)
    wrong_sum.paths[0].smallest_failed, wrong_sum.gpus = None, [0, 1, 2, 3]
    text = "\n".join(summary(report(results=[*report().results, wrong_sum])))
    assert "FAIL " not in text and "transfers failed" not in text and "from GPU 2" not in text
