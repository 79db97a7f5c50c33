"""How pytest's own work grows with a cluster of hosts with 8 GPUs each, up to 1,024 ranks. The results are made up.

Usage: python benchmarks/cluster.py [FOLDER to keep the reports in]
"""

import os
import pickle
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from results.cluster import loaded, paired, rank_evidence, run_of
from results.synthetic import machine, report

from pytest_gpucomm.calls.rounds import ROUNDS, pairings
from pytest_gpucomm.channel.hub import LOOK_UP, PUBLISH, Contribution, Hub
from pytest_gpucomm.channel.peers import local_ranks
from pytest_gpucomm.channel.wire import pack as on_the_wire
from pytest_gpucomm.channel.wire import unpack as from_the_wire
from pytest_gpucomm.plugin.controller.each_host import MOST_HOSTS_LISTED_IN_FULL
from pytest_gpucomm.plugin.controller.messages import pack, unpack
from pytest_gpucomm.plugin.controller.planning import Planner
from pytest_gpucomm.ranks.distribution import Distribution, Process
from pytest_gpucomm.ranks.protocol import Welcome
from pytest_gpucomm.ranks.survey import HostAgents, Survey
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


class Planning:
    """A plugin that plans every test of a cluster check for made-up hosts, and runs none.

    One host lacks a GPU, so that pytest must also choose the ranks of each host.
    """

    def __init__(self, hosts: int) -> None:
        self.started = time.process_time()
        machines = {name: machine(GPUS - (name == "gpu-001"), name) for name in host_names(hosts)}
        HostAgents._survey = lambda *_: Survey(list(machines), machines)
        HostAgents.check = lambda *_: None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> NoReturn:
        collecting, planner, sizes = time.process_time() - self.started, Planner(session.config), []

        def plan_all() -> None:
            for position, item in enumerate(session.items):
                if job := (plan := planner.plan(item, position)).job:
                    planner.place(plan, job, {host: len(rails) for host, rails in job.rails.items()})
                    sizes.append(job.size)

        planning = seconds(plan_all)
        print(
            f"  planning: {collecting:.1f} s to collect, and {planning:.2f} s to plan {len(sizes)} tests "
            f"between hosts, on up to {max(sizes):,} ranks"
        )
        sys.stdout.flush()
        os._exit(0)


def host_names(hosts: int) -> list[str]:
    return [f"gpu-{host:03}" for host in range(hosts)]


def plan(hosts: int) -> None:
    subprocess.run([sys.executable, __file__, "--plan", str(hosts)], check=True)
    names = host_names(hosts) * GPUS
    processes = {number: Process(len(names), name, name) for number, name in enumerate(names)}
    distribution = Distribution(len(names), Counter(names))
    arrivals = (dict(islice(processes.items(), count + 1)) for count in processes)
    choosing = seconds(lambda: [distribution.choose(arrived) for arrived in arrivals])
    pairing = seconds(lambda: pairings(names, local_ranks(names), every_pair=False))
    print(
        f"  starting: {choosing:.2f} s to choose the ranks, and {pairing * 1e3:.1f} ms for a rank to find its partners"
    )


def through_pytest(ranks: int, *collectives: tuple[str, object, Callable[[int], Sequence[int] | None]]) -> str:
    """Pass collectives through the hub. Return the size of their messages, and pytest's CPU time for them.

    Each collective is its name, a rank's object, and a function that gives the ranks whose objects a rank wants.
    """
    hub, size, spent = Hub(ranks), 0, 0.0
    for operation, part, wanted in collectives:
        sent = [on_the_wire(Contribution(1, operation, pickle.dumps(part), wanted(rank))) for rank in range(ranks)]
        start = time.process_time()
        for rank, message in enumerate(sent):
            (call,) = from_the_wire(bytearray(message))
            size += len(message) + sum(len(on_the_wire(answer)) for answer in hub.arrive(rank, call).values())
        spent += time.process_time() - start
    return f"{size / 1e6:.2f} MB and {spent:.2f} s"


def traffic(hosts: int) -> None:
    ranks, names = hosts * GPUS, host_names(hosts) * GPUS
    offer = RdmaOffer("gpu-000", {f"mlx5_{n}:1": "InfiniBand" for n in range(GPUS)})
    end, rates = End(offer, "GPU-" + "0" * 36, None, None, 0), ("mlx5_0:1", "MT4129", loaded(4, 1).exchanges[:3])
    welcome = sum(len(on_the_wire(Welcome(rank, names, "10.0.0.1", False))) for rank in range(ranks))
    look_ups = [(LOOK_UP, None, lambda rank: [rank ^ 1])] * ROUNDS
    figures = {
        "a barrier": [("barrier", None, lambda _: ())],
        "an agreement on one value": [("allgather", True, lambda _: None)],
        "the NICs' rates": [("gather", rates, lambda rank: () if rank else None)],
        "UCX's addresses of 1 KiB": [(PUBLISH, (offer, bytes(1024)), lambda _: ()), *look_ups],
        "NCCL's routes over RDMA": [("fetch", end, lambda _: ())],
        "NCCL's routes over TCP to every host": [("fetch", end, lambda _: list(range(hosts)))],
    }
    print(f"  traffic: {welcome / 1e6:.2f} MB to tell a pool's ranks their hosts")
    for name, collectives in figures.items():
        print(f"    {name}: {through_pytest(ranks, *collectives)}")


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


if __name__ == "__main__" and sys.argv[1:2] == ["--plan"]:
    options = ["--gpucomm-alone", "--gpucomm-launcher=true", f"--gpucomm-hosts={sys.argv[2]}"]
    pytest.main([*options, "-s", "-pno:terminal", "-pno:cacheprovider"], [Planning(int(sys.argv[2]))])
elif __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        reports_folder = Path(sys.argv[1] if sys.argv[1:] else temporary)
        for count in 3, 16, 64, 128:
            print(f"{count} hosts, {count * GPUS:,} ranks")
            plan(count)
            traffic(count)
            reporting(count, "standard", reports_folder)
        reporting(128, "full", reports_folder)
