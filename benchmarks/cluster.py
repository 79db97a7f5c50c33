"""How pytest's own work grows with a cluster of hosts with 8 GPUs each, up to 1,024 ranks. The results are made up.

Usage: python benchmarks/cluster.py [FOLDER to keep the reports in]
"""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from results.cluster import loaded, paired, rank_evidence, run_of
from results.synthetic import machine, report

from pytest_gpucomm.calls.rounds import partners
from pytest_gpucomm.channel.hub import Contribution, Hub
from pytest_gpucomm.channel.wire import pack as on_the_wire
from pytest_gpucomm.plugin.controller.each_host import MOST_HOSTS_LISTED_IN_FULL
from pytest_gpucomm.plugin.controller.messages import pack, unpack
from pytest_gpucomm.results.condensing import condensed
from pytest_gpucomm.results.fleet import survey
from pytest_gpucomm.results.output import save
from pytest_gpucomm.results.record import Result, store
from pytest_gpucomm.results.render.summary import summary_lines
from pytest_gpucomm.transports.fallback import RdmaOffer
from pytest_gpucomm.transports.nccl.routes import End

GPUS = 8
FAMILIES = ("nccl", "ucx", "ucx", "mpi", "mpi")  # UCX and MPI run on two kinds of memory.
BAD = (1, 3)  # a host, and the GPU whose NIC is bad


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def plan(hosts: int) -> None:
    """pytest collects for one machine, whatever the number of hosts. `true` is a launcher that starts nothing."""
    options = "--gpucomm-sim=nvswitch-8", "--gpucomm-level=quick", "--gpucomm-launcher=true", f"--gpucomm-hosts={hosts}"
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", "pytest_gpucomm", "check", "--co", *options], capture_output=True, check=True)
    names = [f"gpu-{rank % hosts:03}" for rank in range(hosts * GPUS)]
    collecting, pairing = time.monotonic() - start, seconds(lambda: partners(names, 0, every_pair=False))
    print(f"  planning: {collecting:.1f} s to collect, and {pairing * 1e3:.1f} ms for a rank to find its partners")


def through_pytest(ranks: int, operation: str, part: object) -> float:
    """Return the megabytes that one collective of the control channel sends to and from pytest."""
    hub, contribution = Hub(ranks), pickle.dumps(part)
    calls = [Contribution(1, operation, bytes(bytearray(contribution))) for _ in range(ranks)]
    answers = [answer for rank, call in enumerate(calls) for answer in hub.arrive(rank, call).values()]
    return sum(len(on_the_wire(each)) for each in (*calls, *answers)) / 1e6


def traffic(hosts: int) -> None:
    ranks = hosts * GPUS
    end = End(
        RdmaOffer("gpu-000", {f"mlx5_{n}:1": "InfiniBand" for n in range(GPUS)}), "GPU-" + "0" * 36, None, None, 0
    )
    rates = "mlx5_0:1", "MT4129", loaded(4, 1).exchanges[:3]
    print(
        f"  traffic: {through_pytest(ranks, 'allgather', True):.2f} MB for each round's agreement, "
        f"{through_pytest(ranks, 'gather', rates):.2f} MB for the NICs' rates, "
        f"{through_pytest(ranks, 'allgather', end):.1f} MB for NCCL's routes, once for each pool"
    )


def reporting(hosts: int, level: str, folder: Path) -> None:
    own = store.as_json(report(machine(GPUS)))
    found = rank_evidence(hosts, GPUS, lambda src, dst: BAD in (src, dst), every_pair=level == "full")
    sent, results = [pickle.dumps(each) for each in found.values()], [loaded(hosts, GPUS)]

    def receive() -> None:
        for host in range(hosts):
            checked = store.decode(own).results
            for result in checked:
                result.host = f"gpu-{host:03}"
            results.extend(condensed(checked) if hosts > MOST_HOSTS_LISTED_IN_FULL else checked)
        merged = (paired(family, GPUS, dict(enumerate(map(pickle.loads, sent)))) for family in FAMILIES)
        results.extend(unpack(pack(result), Result) for result in merged)

    path, reports = folder / f"{level}-{hosts}.json", []
    times = {
        "receive": seconds(receive),
        "judge": seconds(lambda: reports.append(run_of(results, hosts, GPUS, level=level))),
        "summary": seconds(lambda: summary_lines(reports[0])),
        "JSON": seconds(lambda: save(reports[0], path)),
        "HTML": seconds(lambda: save(reports[0], path.with_suffix(".html"))),
    }
    assert reports[0].pattern == {"host": "gpu-001", "nic": "mlx5_3:1"} and survey([path]).bad == ["gpu-001"]
    parts = ", ".join(f"{name} {value:.2f}" for name, value in times.items())
    size = path.stat().st_size / 1e6
    print(f"  reporting at {level}: {sum(times.values()):.1f} s of CPU time ({parts}), {size:.1f} MB of JSON")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        reports_folder = Path(sys.argv[1] if sys.argv[1:] else temporary)
        for count in 3, 16, 64, 128:
            print(f"{count} hosts, {count * GPUS:,} ranks")
            plan(count)
            traffic(count)
            reporting(count, "standard", reports_folder)
        reporting(128, "full", reports_folder)
