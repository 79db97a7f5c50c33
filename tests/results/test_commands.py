"""What the report commands have in common: any file gets an answer, and its text stays text."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from results.hostile import CONTROLS, HOSTILE, MARKUP, hostile_report
from results.synthetic import machine, report, two_way_zeros

from pytest_gpucomm.results.record import Problem
from pytest_gpucomm.results.render.problems import sentence
from pytest_gpucomm.results.render.summary import summary_lines

FORMAT_1 = Path(__file__).with_name("format-1.json")
SEEDED = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


def test_the_command_writes_a_page_whatever_the_verdict(saved, tmp_path):
    old, new = saved(report(machine(2)), "old.json"), saved(report(machine(2), two_way_zeros), "new.json")
    page = tmp_path / "pages" / "new.html"
    command = [sys.executable, "-m", "pytest_gpucomm", "report", new, page, "--baseline", old]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "new failure: 14 tests" in page.read_text()


def test_swapped_arguments_overwrite_nothing(gpucomm, saved):
    run = report(machine(1))
    file, page = saved(run, "r.json"), saved(run, "r.html")
    before = file.read_bytes()
    code, text = gpucomm("report", page, file)
    assert (code, file.read_bytes()) == (4, before)
    assert "must end in .html" in text


def assert_inert(text):
    assert not set(CONTROLS) & set(text)
    assert not any(line.startswith("FORGED") for line in text.splitlines())
    assert MARKUP.rpartition("/")[2] in text


def test_hostile_text_stays_text_in_the_terminal(gpucomm, saved):
    old, new = saved(report(machine(2)), "old.json"), saved(hostile_report(), "new.json")
    assert_inert("\n".join(text for text, _ in summary_lines(hostile_report())))
    for command in (["compare", old, new], ["compare", new, old], ["fleet", old, new], ["fleet", "--json", new]):
        code, text = gpucomm(*command)
        assert code == 1
        assert_inert(text)


@pytest.mark.parametrize("content", [None, b"\xff", json.dumps({"format": 1, "verdict": HOSTILE}).encode()], ids=bool)
def test_a_hostile_file_name_stays_text_in_a_refusal(gpucomm, tmp_path, content):
    file = tmp_path / HOSTILE.replace("/", "")
    if content:
        file.write_bytes(content)
    for command in (["compare", file, file], ["fleet", file], ["report", file, "r.html"]):
        code, text = gpucomm(*command)
        assert code == 4
        assert_inert(text)


def places(value, place=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, child in children:
        yield (*place, key)
        yield from places(child, (*place, key))


GONE = object()
ODD_VALUES = [GONE, None, True, "", "x", HOSTILE, 0, -1, 7, 10**400, -(10**400), 1e308, 5e-324, [], {}]


@settings(SEEDED, max_examples=80)
@given(st.sampled_from(list(places(json.loads(FORMAT_1.read_bytes())))), st.sampled_from(ODD_VALUES))
def test_a_report_with_any_value_changed_is_read_or_refused_alike_by_every_command(gpucomm, tmp_path, place, value):
    content = parent = json.loads(FORMAT_1.read_bytes())
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    if value is GONE:
        del parent[place[-1]]
    (tmp_path / "odd.json").write_text(json.dumps(content))
    commands = [("compare", "odd.json", "odd.json"), ("fleet", "odd.json"), ("report", "odd.json", "odd.html")]
    assert [gpucomm(*command)[0] for command in commands] in ([0, 1, 0], [4, 4, 4])
    assert gpucomm("compare", FORMAT_1, "odd.json")[0] in (0, 1, 4)


@SEEDED
@given(st.integers(1, len(FORMAT_1.read_bytes().rstrip()) - 1))
def test_a_report_cut_anywhere_is_refused(gpucomm, tmp_path, length):
    (tmp_path / "cut.json").write_bytes(FORMAT_1.read_bytes()[:length])
    code, text = gpucomm("compare", FORMAT_1, "cut.json")
    assert code == 4
    assert "cut.json is damaged or cut off" in text


def test_a_report_that_lists_no_gpu_is_not_worse_than_itself(gpucomm, saved):
    run = report()
    run.machine.gpus = []
    assert gpucomm("compare", *[saved(run, "r.json")] * 2) == (0, "Nothing got worse\n")


@pytest.mark.parametrize("command", ["compare r.json r.json", "fleet r.json --json", "check --help"])
def test_output_to_a_full_disk_is_one_sentence(saved, tmp_path, command):
    saved(report(machine(1)), "r.json")
    with open("/dev/full", "w") as full:
        arguments = [sys.executable, "-m", "pytest_gpucomm", *command.split()]
        done = subprocess.run(arguments, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True)
    message = f"gpucomm {command.split()[0]}: cannot write the output: No space left on device\n"
    assert (done.returncode, done.stderr) == (4, message)


def test_the_bare_command_lists_the_commands():
    done = subprocess.run([sys.executable, "-m", "pytest_gpucomm"], capture_output=True, text=True)
    assert done.returncode == 4
    assert "compare  show what got worse" in done.stderr


def test_braces_in_a_test_id_or_a_reason_stay_text():
    problem = Problem("not_searched", "warning", "investigate", {"text": "got {0}"}, tests=["t.py::test[{text.b}]"])
    assert sentence(problem) == "t.py::test[{text.b}] could not be searched for races: got {0}"
