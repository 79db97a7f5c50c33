"""Verified traffic at the speed of the link, beside bare copies on GPU 0: `python benchmarks/stress.py [PART...]`.

The default parts are rates, load, soak and rare, which take about two minutes. The part nvbandwidth needs that program
on PATH. The script exits 1 if a goal is missed.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path

from pytest_gpucomm import Gpu, Topology
from pytest_gpucomm.device.cuda import cuda_driver
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.machine.topology import GpuInfo
from pytest_gpucomm.traffic import Traffic
from pytest_gpucomm.traffic.traffic import FAST_SIZE, PCIE_SIZE
from pytest_gpucomm.units import MiB, rate

SECONDS = 1.0
SAMPLES = 100  # of nvbandwidth
P2P = "-k", "test_p2p"

# A plugin for the ranks, which watches the driver. A run of copies ends when the host waits, or when no copy is queued.
WATCHER = """
import json, time
from pytest_gpucomm.device.cuda import CudaDriver

run, longest = {}, {"bytes": 0, "seconds": 0}

def watch(name, before):
    real = getattr(CudaDriver, name)
    setattr(CudaDriver, name, lambda self, *args: (before(self, *args), real(self, *args))[1])

def copying(driver, device, dst, src, nbytes, stream):
    if run and all(driver.stream_is_done(*each) for each in run["streams"]):
        run.clear()
    if not run:
        run.update(bytes=0, started=time.perf_counter(), streams=set())
    run["bytes"] += nbytes
    run["streams"].add((device, stream))
    if run["bytes"] > longest["bytes"]:
        longest.update(bytes=run["bytes"], seconds=time.perf_counter() - run["started"])

watch("copy_async", copying)
for name in "synchronize", "synchronize_stream", "synchronize_event", "destroy_stream", "begin_capture":
    watch(name, lambda *args: run.clear())

def pytest_runtest_teardown():
    if longest["bytes"]:
        with open("longest.json", "w") as file:
            json.dump(longest, file)
"""

missed = []


def show(name, figure, met=True):
    print(f"{name:<44}{figure}{'' if met else '  MISSED'}", flush=True)
    missed.extend([] if met else [name])


def beside(name, figure, baseline, goal=0.0):
    show(name, f"{rate(figure)}, {figure / baseline:.1%} of {rate(baseline)} bare", figure >= goal * baseline)


def in_a_child(measure):
    """Give `measure` the GPU in a process of its own. A context here would look like another job to the tests."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(with_gpu, measure).result()


def with_gpu(measure):
    return measure(Gpu(cuda_driver(), 0))


def bare(gpu, *directions, size):
    """Return the rate of each direction's plain copies, which nothing checks. A direction is two allocators."""
    copies = [(dst(size), src(size), gpu.stream()) for src, dst in directions]
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < SECONDS:
        for _ in range(32):
            for dst, src, stream in copies:
                gpu.driver.copy_async(0, dst.ptr, src.ptr, size, stream.native)
        count += 32
        gpu.driver.synchronize(0)
    return count * size / (time.perf_counter() - started)


def bare_within(gpu):
    return bare(gpu, (gpu.alloc, gpu.alloc), size=FAST_SIZE)


def measure_rates(gpu):
    def verified(stops, via="memcpy_async", hot=False):
        Traffic([gpu], Topology(gpus=[GpuInfo(index=0)]), seed=7).saturate([[stops]], via, SECONDS, hot=hot)
        load = ledger.take().paths[0].load
        return load.bytes_checked / load.seconds

    within, inward, outward = bare_within(gpu), (gpu.alloc_pinned, gpu.alloc), (gpu.alloc, gpu.alloc_pinned)
    return [
        ("within the GPU", verified((0, 0)), within),
        ("within the GPU, by kernel", verified((0, 0), "push"), within),
        ("within the GPU, hot", verified((0, 0), hot=True), within),
        ("host to device", verified((None, 0)), bare(gpu, inward, size=PCIE_SIZE), 0.95),
        ("to the host and back, each way", verified((0, None, 0)), bare(gpu, inward, outward, size=PCIE_SIZE)),
    ]


def rates(folder):
    for row in in_a_child(measure_rates):
        beside(*row)


def nvbandwidth(folder):
    """Show how many bytes nvbandwidth verifies in a second. It checks its buffer once in each sample of 20 copies."""

    def seconds(case, size, samples):
        started = time.perf_counter()
        command = ["nvbandwidth", "--disableAffinity", "-t", case, "-b", str(size // MiB), "-i", str(samples)]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return time.perf_counter() - started

    for case, size in ("device_local_copy", FAST_SIZE), ("host_to_device_memcpy_ce", PCIE_SIZE):
        sampling = seconds(case, size, 1 + SAMPLES) - seconds(case, size, 1)  # The difference leaves out the start-up.
        show(f"nvbandwidth {case}", f"{rate(SAMPLES * size / sampling)} verified")


def resident(pid):
    """Return the bytes that a process and its descendants have in memory."""
    pages, parents = {}, {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):  # The process has ended.
            own, fields = int(file.parent.name), file.read_text().rpartition(")")[2].split()
            parents[own], pages[own] = int(fields[1]), int(fields[21])
    family = {pid}
    while more := {own for own, parent in parents.items() if parent in family} - family:
        family |= more
    return os.sysconf("SC_PAGE_SIZE") * sum(pages.get(own, 0) for own in family)


def check(folder, *options):
    """Run the built-in tests, and return the report, the seconds from start to exit, and samples of host memory."""
    command = [sys.executable, "-m", "pytest_gpucomm", "check", "-q", "--gpucomm-report=report.json", *options]
    started, samples = time.perf_counter(), []
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([folder, *filter(None, [os.environ.get("PYTHONPATH")])])}
    with (
        open(Path(folder, "output"), "w") as output,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=output) as run,
    ):
        while run.poll() is None:
            samples.append(resident(run.pid))
            time.sleep(0.25)
    seconds = time.perf_counter() - started
    print(*Path(folder, "output").read_text().splitlines()[-16:], sep="\n", file=sys.stderr)
    return json.loads(Path(folder, "report.json").read_text()), seconds, samples


def load(folder):
    Path(folder, "watcher.py").write_text(WATCHER)
    for name, selection in ("without", "test_p2p and not saturate"), ("with", "test_p2p"):
        report, _, _ = check(folder, "-p", "watcher", "-k", selection)
        longest = json.loads(Path(folder, "longest.json").read_text())
        figure = f"{longest['bytes'] / 1e9:,.1f} GB in {longest['seconds']:.3f} s"
        show(f"longest unbroken load, {name} saturation", figure, name == "without" or longest["seconds"] >= 0.5)
    taken = sum(result["duration"] for result in report["results"] if "saturate" in result["id"])
    show("the saturating tests at standard", f"{taken:.1f} s", report["verdict"] == "pass")


def soak(folder):
    baseline = in_a_child(bare_within)
    report, seconds, samples = check(folder, *P2P, "--gpucomm-soak=60s")
    results = report["results"]
    beside(f"a whole soak of {seconds:.0f} s", sum(each["bytes_verified"] for each in results) / seconds, baseline, 0.5)
    taken = sum(each["duration"] for each in results if "saturate" in each["id"])
    show("its saturating tests", f"{taken:.1f} s", report["verdict"] == "pass")
    for each in results:
        loads = [path["load"] for path in each["paths"] if "load" in path]
        if loads:
            show(
                f"  {each['id'].partition('::')[2]}",
                ", ".join(rate(load["bytes_checked"] / load["seconds"]) for load in loads),
            )
    quarter = len(samples) // 4
    peaks = [max(samples[part * quarter :][:quarter]) // MiB for part in range(4)]
    show("peak host memory in each quarter", f"{peaks} MiB", 0 < max(peaks[2:]) <= 1.05 * max(peaks[:2]))


def rare(folder):
    report, seconds, _ = check(folder, *P2P, "--gpucomm-soak=30s", "--gpucomm-inject=bitflip:every=2TB")
    results = report["results"]
    struck = sum(each["injected"] for each in results)
    counted = sum(path.get("load", {}).get("errors", 0) for each in results for path in each["paths"])
    kinds = {finding["kind"] for each in results for finding in each["findings"]}
    figure = f"{counted} of {struck} counted in {seconds:.0f} s, named {', '.join(kinds)}"
    show("one wrong byte in 2 TB", figure, counted > 0 and kinds == {"bitflip"})


if __name__ == "__main__":
    usual = {"rates": rates, "load": load, "soak": soak, "rare": rare}
    parts = usual | {"nvbandwidth": nvbandwidth}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"{', '.join(unknown)} is not a part: choose {', '.join(parts)}")
    for part in sys.argv[1:] or usual:
        with tempfile.TemporaryDirectory() as folder:
            parts[part](folder)
    sys.exit(bool(missed))
