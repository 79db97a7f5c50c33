"""How long the report commands take on reports of 8-GPU nodes. Exits 1 if the fleet misses its goal.

Usage: python benchmarks/reports.py (needs the test dependencies, `chromium` on PATH, and 14 GB of temporary space)
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from msgspec.structs import replace
from playwright.sync_api import sync_playwright
from results.synthetic import machine, report, two_way_zeros

from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.output import save
from pytest_gpucomm.results.record import Report
from pytest_gpucomm.results.record.store import as_json, load

NODES = 1000
GOAL_SECONDS = 60
ACTIONS = {"node0017": "drain", "node0400": "upgrade", "node0801": "investigate"}


def timed(*arguments: str | Path) -> tuple[float, str]:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", "pytest_gpucomm", *arguments], capture_output=True, text=True)
    if done.returncode not in (0, 1) or done.stderr:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def node_reports(folder: Path) -> tuple[Report, Report]:
    """Return the report of a `quick` run on the simulated nvswitch-8, and one as large as that of a `standard` run.

    A `standard` run is slow on the simulator. So each of its tests gets the result that the same test function got in
    the `quick` run.
    """
    timed("check", "--gpucomm-sim=nvswitch-8", "--gpucomm-level=quick", f"--gpucomm-report={folder / 'quick.json'}")
    _, listing = timed("check", "--gpucomm-sim=nvswitch-8", "--collect-only", "-q")
    run = load(folder / "quick.json")
    examples = {result.function: result for result in (*run.results, *having(run, "passed"))}
    tests = [line for line in listing.splitlines() if "::" in line]
    run.results = [replace(examples.get(test.partition("[")[0], run.results[0]), id=test) for test in tests]
    return load(folder / "quick.json"), run


def write_fleet(run: Report, before: Path, after: Path) -> None:
    """Write each node's report twice. After the upgrade, three nodes need one of the `ACTIONS`."""
    timed_alone = [path for result in run.results for path in result.paths if path.bandwidth_alone]

    def text(driver: str = "580.65", rate: float = 3e11) -> bytes:
        run.machine.hostname, run.machine.driver = "HOSTNAME", driver
        for path in timed_alone:
            path.bandwidth_alone = rate
        return as_json(run)

    old, healthy = text(driver="570.86"), text()
    bad = {"upgrade": old, "investigate": text(rate=3e10)}
    run.results[0].outcome, run.verdict = "failed", "fail"
    bad["drain"] = text()
    for name in (f"node{number:04}" for number in range(NODES)):
        for folder, content in (before, old), (after, bad[ACTIONS[name]] if name in ACTIONS else healthy):
            (folder / f"{name}.json").write_bytes(content.replace(b"HOSTNAME", name.encode()))
    print(f"fleet: {NODES:,} nodes, each with two reports of {len(run.results):,} results and {len(old) / 1e6:.1f} MB")


def fleet(folder: Path, run: Report) -> float:
    for each in (before := folder / "before"), (after := folder / "after"):
        each.mkdir(exist_ok=True)
    write_fleet(run, before, after)
    os.sync()  # Otherwise the kernel would still be writing the reports while they are judged.
    start = os.times()
    options = f"--baseline={before}", "--require=driver>=580", f"--html={folder / 'fleet.html'}", "--json"
    seconds, printed = timed("fleet", after, *options)
    cpu = os.times().children_user + os.times().children_system - start.children_user - start.children_system
    assert json.loads(printed)["actions"] == ACTIONS
    print(f"fleet: judged in {seconds:.1f} s, and {cpu:.1f} s of CPU time (goal: {GOAL_SECONDS} s)")
    return seconds


def large_run(folder: Path) -> None:
    old, new, page = folder / "old.json", folder / "new.json", folder / "new.html"
    broken = report(machine(22), two_way_zeros)
    save(report(machine(22)), old)
    save(broken, new)
    results = f"{len(broken.results):,} results"
    print(f"compare: {results} in {timed('compare', old, new)[0]:.1f} s")
    print(f"report: {results} in {timed('report', new, page)[0]:.1f} s, a page of {page.stat().st_size / 1e6:.1f} MB")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline).new_page(offline=True)
        start = time.perf_counter()
        tab.goto(page.as_uri())
        tab.evaluate("new Promise(painted => requestAnimationFrame(() => setTimeout(painted)))")
        print(f"page: {results} open in Chromium in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    with TemporaryDirectory() as one, TemporaryDirectory() as other:
        large_run(Path(one))
        sys.exit(max(fleet(Path(other), run) for run in node_reports(Path(other))) > GOAL_SECONDS)
