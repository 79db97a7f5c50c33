"""Which tests exist on a machine, which of them skip, and where the others run."""

import platform

from pytest_gpucomm.plugin.controller.planning import Planner


def test_skips_say_what_was_needed_and_found_and_start_no_rank(project):
    project.write(
        conftest="""
        import os, pathlib
        with pathlib.Path(__file__).with_name("processes").open("a") as file:
            print(os.getpid(), file=file)
        """,
        test_skips="""
        import pytest

        @pytest.mark.gpu_requires("gpus>=8")
        def test_count(gpu_device): pass

        @pytest.mark.gpu_requires("nvswitch")
        def test_link(gpu_pair): pass

        @pytest.mark.gpu_ranks(5, placement="distinct")
        def test_distinct(gpu_group): pass

        @pytest.mark.gpu_requires("not p2p")
        @pytest.mark.parametrize("access", ["both"])
        def test_access(gpu_pair, access): pass

        def test_nccl(nccl_comm): pass

        @pytest.mark.gpu_requires("nodes>=2")
        def test_nodes(gpu_group): pass

        @pytest.mark.skipif(True, reason="not today")
        def test_marked(gpu_group): pass
        """,
    )
    run = project.shell("pytest --gpucomm-sim=mixed-4 --gpucomm-report=report.json")
    run.assert_outcomes(skipped=14)
    reasons = {name: result["message"] for name, result in project.results().items()}
    assert reasons["test_count"] == "needs gpus>=8, found 4 GPUs"
    assert reasons["test_link[no-pair]"] == "needs nvswitch between two GPUs, found no NVSwitch"
    assert reasons["test_distinct"] == "needs 5 distinct GPUs, found 4 GPUs"
    assert reasons["test_access[gpu0-gpu2-both]"] == "needs peer access, found none on this pair's SYS link"
    assert reasons["test_nccl"] == "needs nccl, found a simulated machine, which has no NCCL"
    assert reasons["test_nodes"] == "needs nodes>=2, found 1 node"
    assert reasons["test_marked"] == "not today"
    assert len((project.path / "processes").read_text().split()) == 1
    assert (run.ret, project.report()["verdict"]) == (0, "unverified")


def test_quick_covers_every_gpu_and_link_kind_with_fewer_pairs(project):
    project.write(test_pairs="def test_it(gpu_pair): pass")
    every = project.collect("pytest --gpucomm-sim=mixed-4")
    quick = project.collect("pytest --gpucomm-sim=mixed-4 --gpucomm-level=quick")
    pairs = [(int(name[-7]), int(name[-2])) for name in quick]
    assert len(quick) < len(every) == 12
    assert {src for src, _ in pairs} == {dst for _, dst in pairs} == {0, 1, 2, 3}
    assert {src // 2 == dst // 2 for src, dst in pairs} == {True, False}


def test_one_gpu_gives_a_labelled_loopback_pair(copies):
    run = copies.shell("pytest --gpucomm-sim=single --gpucomm-report=report.json")
    run.assert_outcomes(passed=1, skipped=1)
    assert copies.results()["test_copy[gpu0-loopback-off]"]["loopback"]
    run.stdout.fnmatch_lines(["gpucomm: SIMULATED machine single*", "PASS: *loopback only*SIMULATED*"])


def test_known_bad_tests_xfail_and_others_avoid_the_link(copies):
    copies.write(test_ipc="def test_ipc(cuda_ipc, gpu_device):\n    assert gpu_device.index in (2, 3)")
    here = f"--gpucomm-known-bad='host={platform.node()},link=0-1: loose bridge'"
    elsewhere = "--gpucomm-known-bad='host=another,gpu=2: hot'"
    run = copies.shell(f"pytest --gpucomm-sim=mixed-4 {here} {elsewhere} -k 'off or ipc' --gpucomm-report=report.json")
    run.assert_outcomes(passed=11, xfailed=2)
    assert run.ret == 0
    xfailed = [name for name, result in copies.results().items() if result["outcome"] == "xfailed"]
    assert xfailed == ["test_copy[gpu0-gpu1-off]", "test_copy[gpu1-gpu0-off]"]
    run.stdout.fnmatch_lines(["Known bad: *link=0-1: loose bridge", "PASS: *known bad: *link=0-1*"])
    run.stdout.no_fnmatch_line("*hot*")


def test_runxfail_tries_what_is_known_to_be_bad(copies):
    run = copies.shell("pytest --gpucomm-sim=pcie-2 --gpucomm-known-bad='link=0-1: loose' --runxfail")
    run.assert_outcomes(passed=4)


def test_under_a_launcher_gpus_are_chosen_for_the_ranks_of_one_host(project):
    source = "import pytest\n@pytest.mark.gpu_ranks(4, placement='distinct')\ndef test_it(gpu_device): pass"
    module = project.pytester.getmodulecol(source, ["--gpucomm-sim=pcie-2", "--gpucomm-launcher=srun"])
    (item,) = module.collect()
    planner = Planner(item.config)
    spread, together = planner.plan(item, 0), planner.plan(item, 0)
    planner.place(spread, spread.job, {"a": 2, "b": 2})
    planner.place(together, together.job, {"a": 4})
    assert (spread.hosts, spread.job.size, spread.job.gpus) == (["a", "b"], 4, [0, 1])
    assert (together.job, together.skip) == (None, "needs 4 distinct GPUs, found 2 GPUs")


def test_a_test_on_every_pair_meets_every_bad_link(project):
    project.write(test_all="def test_all(gpu_pairs): pass")
    project.shell("pytest --gpucomm-sim=mixed-4 --gpucomm-known-bad='link=2-3: loose'").assert_outcomes(xfailed=1)


def test_a_subclass_overrides_the_ranks_of_its_base_class(project):
    project.write(
        test_inherited="""
        import pytest

        @pytest.mark.gpu_ranks([2, 3])
        class TestBase:
            def test_it(self): pass

        class TestInherits(TestBase): pass

        @pytest.mark.gpu_ranks([4, 5])
        class TestOverrides(TestBase):
            @pytest.mark.gpu_ranks([6, 7])
            def test_own(self): pass
        """
    )
    assert sorted(test.partition("::")[2] for test in project.collect("pytest")) == [
        *(f"{name}::test_it[{ranks}ranks]" for name in ("TestBase", "TestInherits") for ranks in (2, 3)),
        *(f"TestOverrides::test_it[{ranks}ranks]" for ranks in (4, 5)),
        *(f"TestOverrides::test_own[{ranks}ranks]" for ranks in (6, 7)),
    ]
