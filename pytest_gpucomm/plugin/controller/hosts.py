"""What a run under a launcher records of its hosts: their ranks, their errors, and which of them never connected."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import pytest
from msgspec.structs import replace

from pytest_gpucomm.evidence import Evidence, Factor, RankRecord
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.plugin.settings import run_folder, settings
from pytest_gpucomm.probe.readings import HostErrors, Watch, highest
from pytest_gpucomm.ranks.survey import saved_survey
from pytest_gpucomm.results.hosts import machines
from pytest_gpucomm.results.record import Problem, Report
from pytest_gpucomm.results.routes import rdma_conditions, rdma_ports

HOST_REPORTS = pytest.StashKey[dict[str, Report]]()  # the report of each host's own check, by host name
HOST_PROBLEMS = pytest.StashKey[list[Problem]]()  # the problems of hosts whose checks gave no report


def rank_records(
    hosts: Sequence[str],
    rails: Sequence[int],
    given: Sequence[list[int]],
    evidence: Mapping[int, Evidence],
    failed: Collection[int | None],
) -> list[RankRecord]:
    """Return a record for each rank. `given` lists the GPUs that each rank was given."""
    records = []
    for rank, (host, own) in enumerate(zip(hosts, given, strict=True)):
        found = evidence.get(rank) or Evidence()
        ends = [(gpu, path) for path in found.paths for gpu in (path.src, path.dst) if gpu is not None]
        proved = {gpu for gpu, path in ends if path.bytes_verified} if found.paths else own
        records.append(
            RankRecord(
                host=host,
                rail=rails[rank],
                gpus=sorted({*own, *(gpu for gpu, _ in ends)}),
                nic=found.nic,
                bytes_verified=found.bytes_verified,
                verified_gpus=sorted(set(proved)) if found.bytes_verified else [],
                rdma=sorted(rdma_conditions(found.route_details)),
                ports=sorted(rdma_ports(found.route_details)),
                failed=rank in failed,
            )
        )
    return records


def add_errors(report: Report, errors: Mapping[str, HostErrors]) -> None:
    """Add the hardware errors that one process's pools saw on their hosts."""
    for machine in machines(report):
        if machine.hostname in errors:
            add_watch(report, machine, errors[machine.hostname].watch([gpu.index for gpu in machine.gpus]))


def add_watch(report: Report, machine: Topology, watch: Watch) -> None:
    """Add the errors that one watcher saw on a machine.

    xdist's workers all watch the same GPUs, so the report keeps the highest count instead of the sum.
    """
    host = "" if machine is report.machine else machine.hostname
    report.errors = highest([*report.errors, *(replace(error, host=host) for error in watch.errors)])
    if machine is report.machine:
        report.xids_unwatched = sorted({*report.xids_unwatched, *watch.unwatched})
    elif watch.unwatched and machine.hostname not in report.hosts_unwatched:
        report.hosts_unwatched.append(machine.hostname)


def add_host_reports(report: Report, of_hosts: Mapping[str, Report]) -> None:
    """Add what the hosts' own checks saw besides their results."""
    for machine in machines(report):
        if own := of_hosts.get(machine.hostname):
            add_watch(report, machine, Watch(own.errors, own.xids_unwatched))
            report.observed += [replace(problem, hosts=[machine.hostname]) for problem in own.observed]
            report.interrupted |= own.interrupted


def absent_hosts(config: pytest.Config) -> Iterator[Problem]:
    """Yield the problem of the hosts that never connected, if there were any."""
    survey, run = saved_survey(run_folder(config)), settings(config)
    # A failure that blames no host is reported here only for built-in tests. A user's tests retry the launcher, and
    # report the failure themselves.
    if survey.absent or (survey.failure and run.builtins):
        facts: dict[str, Factor] = {"count": len(survey.absent), "of": run.hosts}
        facts["text"] = ": ".join([line for line in survey.failure.splitlines() if line.strip()][:2])
        facts["output"] = survey.failure
        hosts = list(filter(None, survey.absent))
        yield Problem("hosts_never_connected", "fail", "drain" if hosts else "rerun", facts, hosts)
