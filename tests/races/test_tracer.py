"""The tracer, which names the steps of one process."""

from pytest_gpucomm.races.messages import Rerun
from pytest_gpucomm.races.tracer import Tracer


def loops():
    total = sum(number * 2 for number in range(100))
    for number in range(2):
        total += number


def test_a_loop_on_one_line_is_one_step():
    tracer = Tracer(Rerun(traces_lines=True), 0, __file__)
    tracer.start_lines()
    loops()
    tracer.stop_lines()
    first = loops.__code__.co_firstlineno
    assert [step.line for step in tracer.trace.steps] == [f"test_tracer.py:{first + n}" for n in (1, 2, 3, 2, 3, 2)]
