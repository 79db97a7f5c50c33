"""The search, against a model of a test: a fixed trace, and a rule for the reruns that fail."""

import itertools
import random

import pytest

from pytest_gpucomm.race_record import RaceSearch, describe_race
from pytest_gpucomm.races.messages import RerunTrace, SeenAccess, StepSite, TracedStep
from pytest_gpucomm.races.reruns import MAX_HOLDS, RerunResult
from pytest_gpucomm.races.search import search_for_races

VARYING_OPERATIONS = "Some operations were not delayed, because the test issues different operations in each run."


class Model:
    def __init__(self, fails=lambda rerun: False, seconds=0.005):
        self.fails, self.seconds = fails, seconds
        self.steps, self.accesses, self.reruns, self.replaced = [], [], [], 0

    def add(self, line, stream="main", role="work", rank=0, name="add", opaque=True, after=1e-5):
        occurrence = sum(step.site[:4] == (rank, "", name, line) for step in self.steps)
        site = StepSite(rank, "", name, line, occurrence)
        is_kernel = role == "work"
        time = next((step.time for step in reversed(self.steps) if step.site.rank == rank), 1000) + after
        self.steps.append(TracedStep(site, role, stream, time, line, is_kernel, opaque and is_kernel))
        return site

    def run(self, rerun, timeout):
        self.reruns.append(rerun)
        steps = [step for step in self.steps if step.role != "line" or rerun.traces_lines]
        accesses = [access for access in self.accesses if access.launch in rerun.surveyed]
        failure = self.fails(rerun) or ""
        trace = RerunTrace(steps=steps, accesses=accesses, ended=steps[-1].time)
        return RerunResult("wrong" if failure is True else failure, trace, self.seconds)

    def replace(self):
        self.replaced += 1

    def search(self):
        search_for_races(self, self.seconds, lambda text: None, record := RaceSearch(status="searched"))
        return record

    def plant(self, delayed, overtaker):
        """Fail if `delayed` is behind a hold that no wait has outlasted, unless the host pauses in time."""
        sites = [step.site for step in self.steps]
        position, exposing = sites.index(delayed), set()
        for step in reversed(self.steps[: position + 1]):
            if step.stream == self.steps[position].stream and step.site.rank == delayed.rank:
                if step.role != "work":
                    break
                exposing.add(step.site)
        curing, earlier = sites[position + 1 : sites.index(overtaker) + 1], self.fails
        self.fails = lambda rerun: earlier(rerun) or bool(exposing & rerun.held and rerun.paused.isdisjoint(curing))


def training_step():
    """Two ranks, each with 1,000 launches, of which every 40th is an all-reduce on a second stream."""
    model, sites = Model(seconds=0.2), []
    for rank in 0, 1:
        for launch in range(1000):
            sites.append(model.add(f"model.py:{launch % 7}", rank=rank))
            if launch % 40 == 39:
                model.add("ddp.py:1", role="order", rank=rank, name="event record")
                model.add("ddp.py:1", "nccl", role="order", rank=rank, name="stream wait")
                model.add("ddp.py:1", "nccl", rank=rank, name="all_reduce")
    return model, sites


def test_a_correct_training_step_takes_one_rerun_for_each_stream():
    model, _ = training_step()
    search = model.search()
    assert (search.status, search.found, search.streams, search.operations) == ("searched", [], 4, 2050)
    assert search.reruns == 2 + 4  # The test is traced twice.
    assert all(len(rerun.held) * rerun.delay <= MAX_HOLDS * 0.0105 for rerun in model.reruns)


def test_the_last_operation_whose_delay_breaks_the_test_is_named():
    model, sites = training_step()
    model.plant(delayed=sites[1500], overtaker=sites[1530])
    (race,) = model.search().found
    assert (race.delayed.rank, race.delayed.line, race.overtaken_by.line) == (1, sites[1500].line, sites[1530].line)
    assert (race.failures, race.runs) == (5, 5)
    assert len(model.reruns) < 60


def test_a_long_loop_on_the_host_does_not_lengthen_the_search():
    def reruns(iterations):
        model = Model()
        delayed = model.add("t.py:1")
        for _ in range(iterations):
            model.add("t.py:2", "", "line", name="", after=0)
        model.plant(delayed, model.add("t.py:3", "", "line", name=""))
        search = model.search()
        assert search.found[0].overtaken_by.line == "t.py:3"
        return search.reruns

    assert reruns(500) == reruns(1)


def test_the_overtaker_is_named_although_tracing_its_lines_slows_the_host():
    class Slowed(Model):
        def run(self, rerun, timeout):
            result = super().run(rerun, timeout)
            if not rerun.traces_lines:
                return result
            return result._replace(seconds=0.1, failure=result.failure if rerun.delay > 0.1 else "")

    model = Slowed()
    model.plant(model.add("t.py:1"), model.add("t.py:2", "", "line", name=""))
    (race,) = model.search().found
    assert (race.overtaken_by.line, race.delay) == ("t.py:2", 0.01)


def test_a_reader_that_lags_behind_many_short_steps_is_outlasted():
    model = Model()
    model.add("t.py:1", role="wait", name="host wait")
    written = model.add("t.py:2")
    for _ in range(30):
        model.add("t.py:3", role="wait", name="host wait")
        model.add("t.py:3")
        model.add("t.py:3", rank=1, after=0.008)
    model.fails = lambda rerun: written in rerun.held and rerun.delay > 0.24
    assert [race.delayed.line for race in model.search().found] == ["t.py:2"]


def test_a_pause_that_no_delay_outlasts_is_reported():
    model = Model()
    model.add("t.py:1")
    model.add("t.py:2", after=0.75)
    model.add("t.py:3")
    assert model.search().gaps == ["A process paused for longer than the longest delay, 0.6 s, which can hide a race."]


def test_no_hold_is_captured_if_the_test_works_on_the_nodes_of_a_graph():
    model = Model()
    captured, launch = model.add("t.py:1"), model.add("t.py:3", name="graph launch")
    model.steps[0] = model.steps[0]._replace(captured=True)
    model.add("t.py:4", "", "nodes", name="cuGraphExecUpdate")
    model.fails = lambda rerun: captured in rerun.held
    search = model.search()
    assert not search.found and "nodes of a graph" in search.gaps[0] and launch in model.reruns[-1].held


def test_a_race_is_found_although_its_two_streams_are_one_in_the_first_trace():
    class Pooled(Model):
        def run(self, rerun, timeout):
            result = super().run(rerun, timeout)
            if len(self.reruns) == 1:
                result.trace.steps = [step._replace(stream="main") for step in result.trace.steps]
            return result

    model = Pooled()
    writer, reader = model.add("t.py:1", "side"), model.add("t.py:2")
    model.fails = lambda rerun: writer in rerun.held and reader not in rerun.held
    search = model.search()
    assert (search.streams, [race.delayed.line for race in search.found]) == (2, ["t.py:1"])


def test_a_race_is_found_although_its_first_delay_has_no_effect():
    model, tries = Model(), itertools.count()
    delayed = model.add("t.py:1")
    model.fails = lambda rerun: delayed in rerun.held and next(tries) > 0
    assert [race.delayed.line for race in model.search().found] == ["t.py:1"]


def test_two_races_are_two_findings_and_the_same_race_on_two_ranks_is_one():
    model = Model()
    for rank in 0, 1:
        for stream, line in ("main", 10), ("side", 20):
            delayed = model.add(f"t.py:{line}", stream, rank=rank)
            model.plant(delayed, model.add(f"t.py:{line + 1}", "", "line", rank, name=""))
    found = model.search().found
    assert [(race.delayed.line, race.overtaken_by.line) for race in found] == [
        ("t.py:10", "t.py:11"),
        ("t.py:20", "t.py:21"),
    ]
    assert "  overtaken  by the host, at t.py:11" in describe_race(found[0]).splitlines()


def test_a_delay_outlasts_long_work_of_the_host_in_a_test_with_many_operations():
    model = Model()
    for _ in range(100):
        model.add("t.py:1")
        model.add("t.py:1", "", "wait", name="host wait")
    delayed = model.add("t.py:2")
    model.add("t.py:3", "side", after=0.3)
    model.fails = lambda rerun: delayed in rerun.held and rerun.delay > 0.3
    (race,) = model.search().found
    assert (race.delayed.line, race.delay) == ("t.py:2", 0.31)


@pytest.mark.parametrize("sleep", [0.1, 0.5])
def test_a_delay_outlasts_the_sleep_of_a_peer_although_the_delayed_rank_moves_on(sleep):
    model = Model()
    model.add("fill.py:1")
    model.add("fill.py:1", after=sleep)
    sites = []
    for line in range(12):
        sites.append(model.add(f"read.py:{line}", rank=1, after=1e-4))
        model.add(f"read.py:{line}", "", "wait", rank=1, name="host wait")
    model.add("read.py:12", rank=1, after=sleep + 0.001)
    model.add("read.py:13", rank=1)
    model.add("read.py:14", "", "wait", rank=1, name="host wait", after=sleep + 0.05)  # The peer never resumes.
    model.fails = lambda rerun: sites[1] in rerun.held and rerun.delay > sleep
    (race,) = model.search().found
    assert race.delayed.line == "read.py:1"


def test_a_collective_that_every_rank_overtakes_is_one_finding():
    model = Model()
    for rank in 0, 1:
        model.add("t.py:1", rank=rank)
        model.add("t.py:2", "nccl", rank=rank)
        model.add("t.py:3", rank=rank)
        model.add("t.py:4", rank=rank)

    def fails(rerun):
        in_time = {site.rank for site in rerun.paused if site.line <= "t.py:3"}
        return any(site.line <= "t.py:2" for site in rerun.held) and len(in_time) < 2

    model.fails = fails
    (race,) = model.search().found
    assert (race.delayed.line, race.overtaken_by.line) == ("t.py:2", "t.py:3")


def small_test(fails):
    model = Model(fails)
    for line in range(6):
        model.add(f"t.py:{line}", stream=f"stream {line % 3}")
    return model


@pytest.mark.parametrize("rate", [0.02, 0.1, 0.3, 0.5, 0.8])
def test_a_test_that_fails_at_random_is_never_taken_for_a_race(rate):
    chance = random.Random(0)
    assert not any(small_test(lambda rerun: chance.random() < rate).search().found for _ in range(300))


@pytest.mark.parametrize("period", range(2, 8))
def test_a_test_that_fails_periodically_is_not_taken_for_a_race(period):
    for phase in range(period):
        model = small_test(None)
        model.fails = lambda rerun, model=model, phase=phase: len(model.reruns) % period == phase
        assert not model.search().found


def test_a_test_whose_operations_change_between_runs_has_a_gap():
    def drop_a_step(rerun):
        model.steps.pop(0)
        return False

    model = small_test(drop_a_step)
    model.steps += [step._replace(role="wait") for step in model.steps[-1:] * 9]
    assert model.search().gaps == [VARYING_OPERATIONS]


def test_two_races_with_no_known_overtaker_are_two_findings():
    model = small_test(lambda rerun: "".join({site.line for site in rerun.held} & {"t.py:3", "t.py:4"}))
    assert [race.delayed.line for race in model.search().found] == ["t.py:3", "t.py:4"]


def test_a_test_that_cannot_be_repeated_is_not_searched():
    search = small_test(lambda rerun: True).search()
    assert (search.status, search.reruns) == ("not_searched", 1) and "not repeatable" in search.reason


def test_a_race_that_a_delay_shows_only_mostly_is_still_confirmed():
    shows = itertools.cycle([True, True, True, False])
    model = small_test(lambda rerun: any(site.line == "t.py:4" for site in rerun.held) and next(shows))
    (race,) = model.search().found
    assert race.delayed.line == "t.py:4" and race.failures < race.runs


def test_ranks_that_a_failure_damages_are_replaced():
    model = small_test(None)

    def fails(rerun):
        if any(site.line == "t.py:4" for site in rerun.held):
            model.damaged = model.replaced
        return getattr(model, "damaged", None) == model.replaced

    model.fails = fails
    (race,) = model.search().found
    assert race.delayed.line == "t.py:4" and race.runs > 5


def kernel_test(fails, seconds):
    model = Model(fails, seconds)
    for _ in range(3):
        launch = model.add("t.py:1", name="_Z4sendPi", opaque=False)
        model.accesses += [SeenAccess(launch, 16 * n, "store", 0b1111, f"k.cu:{n}") for n in range(20)]
    return model


@pytest.mark.parametrize("seconds", [0.005, 2.0], ids=["one by one", "in batches"])
def test_the_access_and_the_warps_of_a_race_in_a_kernel_are_named(seconds):
    def fails(rerun):
        return any(access.offset in (48, 112) and access.warps == 0b1010 for access in rerun.held_warps)

    (race,) = kernel_test(fails, seconds).search().found
    assert describe_race(race).splitlines()[1:3] == [
        "  delayed    rank 0, main, t.py:1: kernel send",
        "  held       all warps but the first of each block, before the store at k.cu:7 (offset 0x70)",
    ]


def test_a_slow_test_still_has_every_access_held_for_every_group_of_warps():
    model = kernel_test(lambda rerun: False, 2.0)
    search = model.search()
    assert (search.kernels, search.accesses) == (1, 20) and search.reruns <= 10
    assert len({access[1:4] for rerun in model.reruns for access in rerun.held_warps}) == 20 * 6


def large_kernel(fails, size=500, ranks=2, seconds=0.02, kind=Model):
    """Each rank launches a kernel with many loads and stores, as NCCL's kernels have. Access 301 is a signal."""
    model = kind(fails, seconds)
    for rank, n in itertools.product(range(ranks), range(size)):
        launch = model.steps[-1].site if n else model.add("t.py:1", name="_Z4ringPi", opaque=False, rank=rank)
        executions = 8 if n == 301 else 256
        model.accesses.append(SeenAccess(launch, 16 * n, "store" if n % 2 else "load", 0b1111, f"k.cu:{n}", executions))
    return model


def delay_before(rerun, first, last):
    return sum(access.delay for access in rerun.held_warps if first <= access.offset // 16 <= last)


def test_a_large_kernel_is_held_at_every_access_but_for_long_only_where_a_sequence_starts():
    model = large_kernel(lambda rerun: False)
    (gap,) = model.search().gaps
    assert "delayed by under 5 ms" in gap
    held = [access for rerun in model.reruns for access in rerun.held_warps]
    assert len(held) == len(set(held)) == 2 * 500 * 6
    assert {access.offset // 16 for access in held if access.delay > 0.001} == {0, 1, 301, 302, 303}


def test_an_access_by_other_warps_starts_a_sequence():
    model = large_kernel(lambda rerun: any(each.line == "k.cu:99" and each.delay >= 0.01 for each in rerun.held_warps))
    model.accesses[99] = model.accesses[99]._replace(warps=0b0111)
    assert [race.access.line for race in model.search().found] == ["k.cu:99"]


def test_the_holds_of_one_rerun_stay_far_below_a_librarys_timeout():
    model = large_kernel(lambda rerun: False, size=1000, seconds=2.0)
    model.accesses = [each._replace(executions=each.offset // 80) for each in model.accesses]
    model.search()
    assert 0.5 < max(delay_before(rerun, 0, 1000) for rerun in model.reruns) < 0.65


def test_a_race_that_only_several_brief_holds_together_expose_is_confirmed():
    (race,) = large_kernel(lambda rerun: delay_before(rerun, 100, 140) > 0.015).search().found
    assert 100 <= race.access.offset // 16 <= 140 and race.delay > 0.015


def test_the_last_access_whose_hold_breaks_the_test_is_named_although_an_earlier_store_is_tried_first():
    model = kernel_test(lambda rerun: delay_before(rerun, 0, 10) > 0, 2.0)
    model.accesses = [each._replace(kind="load") if each.line == "k.cu:10" else each for each in model.accesses]
    assert [race.access.line for race in model.search().found] == ["k.cu:10"]


@pytest.mark.parametrize(
    ("producer", "consumer", "held_warps"),
    [
        pytest.param(0b1111, ("load", 0b1111), 0b1010, id="the consumer loads"),
        pytest.param(0b0011, ("store", 0b1111), 0b0010, id="only the first block produces"),
        pytest.param(0b1111, ("store", 0b1100), 0b1100, id="only the other blocks consume"),
    ],
)
def test_a_slow_test_does_not_hold_the_producer_and_the_consumer_together(producer, consumer, held_warps):
    def fails(rerun):  # A hold of the consumer's warps outside the first block cancels the producer's hold.
        is_cancelled = any(access.offset and access.warps & 0b1100 for access in rerun.held_warps)
        return not is_cancelled and any((access.offset, access.warps) == (0, held_warps) for access in rerun.held_warps)

    model, (kind, warps) = kernel_test(fails, 2.0), consumer
    model.accesses = [
        each._replace(kind=kind, warps=warps) if each.offset else each._replace(warps=producer)
        for each in model.accesses
    ]
    assert [race.access.line for race in model.search().found] == ["k.cu:0"]


def test_each_access_of_a_small_kernel_has_its_own_reruns_in_a_slow_test():
    model = large_kernel(lambda rerun: False, size=5, ranks=1, seconds=2.0)
    model.search()
    assert [len(rerun.held_warps) for rerun in model.reruns if rerun.held_warps] == [1] * 5 * 6


def test_a_kernel_of_medium_size_gets_holds_of_nearly_the_full_length():
    model = large_kernel(lambda rerun: False, size=20)
    assert not model.search().gaps
    assert min(access.delay for rerun in model.reruns for access in rerun.held_warps) > 0.008


def test_ranks_whose_warps_are_not_held_are_a_gap():
    (gap,) = large_kernel(lambda rerun: False, size=4, ranks=3).search().gaps
    assert "only in the first and the last" in gap


def test_a_launch_that_a_rerun_does_not_reach_is_a_gap():
    def drop_the_launches(rerun):
        if rerun.held_warps:
            del model.steps[1:]

    model = kernel_test(drop_the_launches, 0.005)
    assert model.search().gaps == [VARYING_OPERATIONS]


def test_no_deadline_ends_a_rerun_that_is_only_slow():
    class Timed(Model):
        def run(self, rerun, timeout):
            loading = 0 if self.reruns else 20  # seconds in which a child loads its kernels
            assert timeout > loading + 3 * delay_before(rerun, 0, 500)
            return super().run(rerun, timeout)

    assert large_kernel(lambda rerun: False, seconds=0.06, kind=Timed).search().status == "searched"


def test_kernels_that_fail_when_instrumented_are_a_gap_and_no_race():
    search = kernel_test(lambda rerun: bool(rerun.patched), 0.005).search()
    assert (search.status, search.found, search.kernels) == ("searched", [], 0)
    assert search.gaps == ["Kernels were not searched, since instrumenting them fails: wrong"]


def launched_from(places, size, racy=None, through_a_helper=False):
    """One kernel is launched from several lines. In the launch numbered `racy`, the second store has a race."""

    def fails(rerun):
        return any(access[:4] == (racy_launch, 16, "store", 0b1010) for access in rerun.held_warps)

    model = Model(fails)
    for line in range(places):
        launch = model.add("helper.py:1" if through_a_helper else f"t.py:{line}", name="send", opaque=False)
        if through_a_helper:
            model.steps[-1] = model.steps[-1]._replace(called_from=f"t.py:{line}")
        model.accesses += [SeenAccess(launch, 16 * n, "store", 0b1111, f"k.cu:{n}") for n in range(size)]
    racy_launch = None if racy is None else model.steps[racy].site
    return model


@pytest.mark.parametrize(("places", "size"), [(4, 2), (20, 2), (4, 50), (2, 500)])
@pytest.mark.parametrize("through_a_helper", [False, True])
def test_the_one_launch_that_has_a_race_is_held_and_named(places, size, through_a_helper):
    for racy in range(places):
        (race,) = launched_from(places, size, racy, through_a_helper).search().found
        assert (race.delayed.called_from or race.delayed.line, race.access.line) == (f"t.py:{racy}", "k.cu:1")


@pytest.mark.parametrize("racy", [1, 9, 10])
def test_the_ends_of_a_loop_are_held_although_other_lines_launch_the_kernel_too(racy):
    model = launched_from(12, size=2, racy=racy, through_a_helper=True)
    model.steps[1:11] = [step._replace(called_from="t.py:1") for step in model.steps[1:11]]
    assert [race.delayed.called_from for race in model.search().found] == ["t.py:1"]


@pytest.mark.parametrize("places", [13, 64, 200])
def test_the_holds_of_a_tiny_kernel_with_many_launches_fit_into_one_rerun(places):
    model = launched_from(places, size=1)
    model.seconds, model.accesses = 0.05, [access._replace(warps=0b0001) for access in model.accesses]
    assert model.search().status == "searched"
    assert 0.5 < max(rerun.total_delay for rerun in model.reruns if rerun.held_warps) < 0.65


def test_lines_whose_launches_are_not_held_are_a_gap():
    assert not launched_from(20, size=2).search().gaps
    assert "from some of those lines were not searched" in launched_from(3, size=500).search().gaps[0]


def failing_once_by_chance(model, may_fail):
    races, count = model.fails, itertools.count()
    model.fails = lambda rerun: races(rerun) or bool(may_fail(rerun) and next(count) == 0)
    return model


@pytest.mark.parametrize("is_delayed", [True, False])
def test_a_failure_by_chance_does_not_end_the_search_of_a_kernel(is_delayed):
    def may_fail(rerun):
        return rerun.patched and not rerun.surveyed and bool(rerun.held_warps) == is_delayed

    model = failing_once_by_chance(launched_from(1, size=5, racy=0), may_fail)
    assert [race.access.line for race in model.search().found] == ["k.cu:1"]


def test_a_failure_by_chance_does_not_end_the_search_of_a_stream():
    model = Model(lambda rerun: model.steps[0].site in rerun.held)
    for line in range(100):
        model.add(f"t.py:{line}")
        model.add(f"t.py:{line}", "", "wait", name="host wait")
    search = failing_once_by_chance(model, lambda rerun: rerun.held).search()
    assert [race.delayed.line for race in search.found] == ["t.py:0"]


def test_a_race_that_needs_two_accesses_to_be_held_is_confirmed():
    model = kernel_test(lambda rerun: {160, 240} <= {access.offset for access in rerun.held_warps}, 2.0)
    assert [race.access.line for race in model.search().found] == ["k.cu:10"]


def test_the_first_and_the_last_of_many_children_have_their_warps_held():
    model = large_kernel(lambda rerun: False, size=1, ranks=10)
    sites = [step.site._replace(rank=0, process=f"child {step.site.rank + 2}") for step in model.steps]
    model.steps = [step._replace(site=site) for step, site in zip(model.steps, sites, strict=True)]
    model.accesses = [access._replace(launch=site) for access, site in zip(model.accesses, sites, strict=True)]
    model.search()
    assert {access.launch.process for rerun in model.reruns for access in rerun.held_warps} == {"child 2", "child 11"}
