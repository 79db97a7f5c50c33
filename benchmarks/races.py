"""The search for races on the corpus in tests/gpu/race_corpus, beside other ways to find the same races.

    python benchmarks/races.py [--runs=10] [--repeats=200] [--methods=search,repeats,...] [files and pytest's options]

It needs an idle GPU, PyTorch, compute-sanitizer and the races extra. To time the search on DDP and FSDP, give it
`--methods=search correct_libraries.py`.

It exits 1 unless every search found its race at the right line, and no search of a correct test found one. It also
exits 1 if another tool's count cannot be trusted: the tool must watch every test, must let the fixes run, and
must report the bug that `tool_controls.py` has for it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple
from xml.etree import ElementTree

sys.path.append(str(Path(__file__).parents[1] / "tests/gpu/race_corpus"))
from grading import CORPUS, grade

FILES = ["races_streams.py", "races_kernels.py", "races_ranks.py"]
COMPARED = "not nvshmem"  # NVSHMEM did not start in time under compute-sanitizer.
COMPUTE_SANITIZER = "compute-sanitizer --target-processes=all --report-api-errors=no --print-limit=0"


class Tool(NamedTuple):
    prefix: str  # of the pytest command
    under: str  # for the corpus's option `--under`
    report: str  # a pattern that matches the tool's report of a race


TOOLS = {
    "torch_sanitizer": Tool("env TORCH_CUDA_SANITIZER=1", "torch", "CSAN detected|CUDASanitizerErrors"),
    "racecheck": Tool(f"{COMPUTE_SANITIZER} --tool=racecheck", "compute-sanitizer", "Race reported"),
    "memcheck": Tool(f"{COMPUTE_SANITIZER} --track-stream-ordered-races=all", "compute-sanitizer", "Use-[ab]|Invalid "),
}


def pytest(log, options, prefix=""):
    """Run pytest in the corpus, and return its output. Its JUnit report goes beside the log."""
    command = [*prefix.split(), sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-v", "--tb=short"]
    command += [f"--junitxml={log.with_suffix('.xml')}", *options]
    with log.open("w") as output:
        environment = os.environ | {"PYTHONUNBUFFERED": "1"}
        subprocess.run(command, cwd=CORPUS, env=environment, stdout=output, stderr=subprocess.STDOUT)
    return log.read_text(errors="replace")


def without_repetition(name):
    return re.sub(r"-?run\d+-?", "", name.rpartition("::")[2].removeprefix("test_")).removesuffix("[]")


def search(log, options, runs):
    """Print a row for each test, and return whether every search was right."""
    report = log.with_suffix(".json")
    pytest(log, [*options, f"--repeat={runs}", "--gpucomm-races", f"--gpucomm-report={report}"])
    results = defaultdict(list)
    for result in json.loads(report.read_text())["results"]:
        results[without_repetition(result["id"])].append(result)
    print("| Test | Right | Operations | Reruns | Seconds | Otherwise |\n|---|---|---|---|---|---|")
    is_right = bool(results)
    for name, repeated in results.items():
        wrong = [each for each in map(grade, repeated) if each not in ("found", "clean")]
        searches = [each.get("races") or {} for each in repeated]
        figures = (median(each.get(key, 0) for each in searches) for key in ("operations", "reruns", "seconds"))
        row = name, f"{len(repeated) - len(wrong)} of {len(repeated)}", *(f"{round(each, 2):g}" for each in figures)
        print("|", " | ".join([*row, "; ".join(dict.fromkeys(wrong))]), "|")
        is_right &= not wrong
    return is_right


def read_cases(log):
    """Return the text of each test's failures, which is empty if it always passed, and the tests that did not run."""
    failures, not_run = defaultdict(str), set()
    for case in ElementTree.parse(log.with_suffix(".xml")).iter("testcase"):
        name = without_repetition(case.get("name"))
        failures[name] += "".join(failure.text for failure in case.iter("failure"))
        if case.find("skipped") is not None or case.find("error") is not None:
            not_run.add(name)
    return failures, sorted(not_run)


def repeat(log, options, count):
    """Run each racy test many times with no tool. Return whether all of them ran."""
    pytest(log, [*options, "-k", f"racy and {COMPARED}", f"--repeat={count}"])
    failures, not_run = read_cases(log)
    failed = [name for name, text in failures.items() if text]
    print(f"{count} repeats: {len(failed)} of {len(failures)} races {failed}; did not run: {not_run}")
    return bool(failures) and not not_run


def watch(log, options, name):
    """Run each test once under a tool. Return whether the tool watched all of them, and reported its control."""
    tool = TOOLS[name]
    # The control comes last, because memcheck destroys the CUDA context when it reports an error.
    options = ["-k", COMPARED, *options, f"tool_controls.py::test_{name}", f"--under={tool.under}"]
    output = pytest(log, options, tool.prefix)
    failures, not_run = read_cases(log)
    # compute-sanitizer prints its reports between the names of the tests. PyTorch's sanitizer raises an exception.
    parts = re.split(r"^\w+\.py::(\S+)", re.split(r"^=+ (?:FAILURES|ERRORS) =+$", output, flags=re.M)[0], flags=re.M)
    printed = dict(zip(map(without_repetition, parts[1::2]), parts[2::2], strict=True))
    reported = [test for test in failures if re.search(tool.report, failures[test] + printed.get(test, ""))]
    found = [test for test in reported if "racy" in test]
    print(f"{name}: {len(found)} of {sum('racy' in test for test in failures)} races {found}")
    print(f"  alarms on fixes: {[test for test in reported if 'fixed' in test]}")
    unexplained = [test for test in failures if failures[test] and test not in reported]
    print(f"  failed with no report: {unexplained}")
    print(f"  did not run: {not_run}; reported its control: {name in reported}")
    return name in reported and not not_run and not any("fixed" in test for test in unexplained)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=200)
    parser.add_argument("--methods", default=",".join(["search", "repeats", *TOOLS]))
    parser.add_argument("--logs", type=Path, help="a folder that keeps the output of each method")
    given, options = parser.parse_known_args()
    options = options if any(".py" in option for option in options) else [*FILES, *options]
    outcomes = []
    with tempfile.TemporaryDirectory() as temporary:
        (logs := Path(given.logs or temporary).absolute()).mkdir(exist_ok=True)
        for method in given.methods.split(","):
            log = logs / f"{method}.log"
            if method == "search":
                outcomes.append(search(log, options, given.runs))
            elif method == "repeats":
                outcomes.append(repeat(log, options, given.repeats))
            else:
                outcomes.append(watch(log, options, method))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
