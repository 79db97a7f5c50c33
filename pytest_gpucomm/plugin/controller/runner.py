"""Runs a job on its ranks, and gives back the merged reports and evidence."""

import os
import time
from collections import Counter
from contextlib import AbstractContextManager, nullcontext, suppress

import pytest
from msgspec.structs import replace

from pytest_gpucomm.channel import Peers
from pytest_gpucomm.channel.peers import rank_rails
from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import Evidence, ledger
from pytest_gpucomm.machine.conditions import unmet
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.plugin import compat
from pytest_gpucomm.plugin.collect.needs import Needs
from pytest_gpucomm.plugin.collect.recognition import SEARCHED_RANK
from pytest_gpucomm.plugin.context import enter_job
from pytest_gpucomm.plugin.controller.binding import check_binding, check_gpus_exist
from pytest_gpucomm.plugin.controller.execution import Execution
from pytest_gpucomm.plugin.controller.hosts import rank_records
from pytest_gpucomm.plugin.controller.merging import Merger, add_section, new_report, warn_again
from pytest_gpucomm.plugin.controller.messages import POOL_SUMMARIES, PoolSummary, pack
from pytest_gpucomm.plugin.controller.planning import Plan
from pytest_gpucomm.plugin.controller.pools import PoolKey, Pools, start_timeout
from pytest_gpucomm.plugin.controller.signals import interrupt_on_signals
from pytest_gpucomm.plugin.controller.watch import finish_watch
from pytest_gpucomm.plugin.settings import run_folder, settings
from pytest_gpucomm.plugin.swallowed import fail_for_damage
from pytest_gpucomm.probe.settings import masked_settings
from pytest_gpucomm.races.messages import RerunTrace
from pytest_gpucomm.ranks.job import Job
from pytest_gpucomm.ranks.launchers import is_one_of_several_on_a_host
from pytest_gpucomm.ranks.leases import lease
from pytest_gpucomm.ranks.monitor import NOT_STARTED, Monitor, Timeouts, grouped
from pytest_gpucomm.ranks.output import clipped
from pytest_gpucomm.ranks.pool import CannotStart, Pool
from pytest_gpucomm.ranks.protocol import SETUP, TEARDOWN
from pytest_gpucomm.system import die_with_parent

_LAUNCHED_TWICE = (
    "pytest was started several times by mpiexec or srun, but these tests start their own ranks. Run it once, as in: "
    "pytest --gpucomm-launcher='mpiexec -n {n}' (or 'srun -n {n}'). On one host, plain pytest is enough."
)


class Runner:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._run = config, settings(config)
        self._summary = PoolSummary()
        self._pools = Pools(config, self._summary)
        self._ranks_per_host: dict[int, dict[str, int]] = {}  # by the number of ranks
        self._first_to_fail: dict[Exception, pytest.Item] = {}
        self._failed_subtests: list[pytest.TestReport] | None = None  # while a test runs inline
        self._running: Monitor | None = None  # It stays set if the test is interrupted.
        self._worker = hasattr(config, "workerinput")
        config.add_cleanup(self._pools.abandon)

    def ranks_per_host(self, item: pytest.Item, job: Job) -> dict[str, int]:
        """Return the number of ranks on each host.

        The only way to learn where a launcher puts ranks is to start them, so this method may start a pool.
        """
        if job.rails:
            return {host: len(rails) for host, rails in job.rails.items()}
        host_matters = job.size > 1 or (self._run.known_bad and not self._run.inline)
        if self._run.launcher and host_matters and job.size not in self._ranks_per_host:
            self._prepare_process()
            compat.take_over_timeout(item)
            self._ranks_per_host[job.size] = {}
            with suppress(CannotStart, BadInput, Unavailable):  # `run` gets the same error, and reports it.
                hosts = self._pools.acquire(self._pools.key(item, job), item, job).hosts
                self._ranks_per_host[job.size] = Counter(hosts)
        return self._ranks_per_host.get(job.size, {})

    def run(self, plan: Plan, job: Job, nextitem: pytest.Item | None) -> Execution:
        self._prepare_process()
        self._summary.hosts = max(self._summary.hosts, len(plan.hosts))
        item, inline = plan.item, self._run.inline and job.size == 1 and not job.env
        limits = {} if inline else compat.take_over_timeout(item)
        whole = min(job.timeout, limits.get(None, job.timeout))
        timeouts = Timeouts(start_timeout(job), whole, limits.get("call", float("inf")))
        if SEARCHED_RANK not in job.env:  # A searched test keeps its wider-scoped fixtures for the reruns.
            job = replace(job, finished_scopes=_finished_scopes(item, nextitem))
        with self._lease(job):
            execution = self._run_inline(item, job, nextitem) if inline else self._run_on_pool(plan, job, timeouts)
        if not inline and (own := compat.tear_down_in_parent(item, nextitem)):
            _add_teardown(execution.reports, own)
            execution.evidence.add(ledger.take())
        fail_for_damage([*execution.failed_subtests, *execution.reports], execution.evidence)
        self._summary.settings |= masked_settings(execution.evidence.settings)
        return execution

    def evidence_so_far(self) -> Evidence:
        """Return what the test that is running has found, in this process and on its ranks."""
        evidence = ledger.take()
        for part in self._running.evidence.values() if self._running else ():
            evidence.add(part)
        return evidence

    def rerun(self, item: pytest.Item, job: Job, timeout: float) -> tuple[Execution, RerunTrace, float]:
        """Run a job for the search for races. Return its outcome, its trace and its duration."""
        key = self._pools.key(item, job)
        if key not in self._pools.keys:  # New ranks start their libraries during the test.
            timeout += job.timeout
        with self._lease(job):
            try:
                pool = self._pools.acquire(key, item, job)
            except (CannotStart, BadInput) as error:
                raise Unavailable(f"the search needs new ranks, which could not start: {error}") from None
            monitor = self._monitor(item, key, pool, job, Timeouts(start_timeout(job), timeout))
        seconds = time.time() - monitor.started
        execution = Execution(job.seed, Merger(item, monitor, job.size).reports())
        for _, part in sorted(monitor.evidence.items()):
            execution.evidence.add(part)
        fail_for_damage(execution.reports, execution.evidence)
        return execution, monitor.trace, seconds

    def replace_ranks(self, item: pytest.Item, job: Job) -> None:
        self._pools.kill(self._pools.key(item, job))

    def end_reruns(self, item: pytest.Item, job: Job, *, any_failed: bool) -> None:
        """Release the pool after a search. It is kept or ended as after an ordinary test that passed or failed."""
        if (key := self._pools.key(item, job)) in self._pools.keys:
            self._pools.release(key, item, job, broken=any_failed and job.collective, cut_short=any_failed)

    def close(self) -> None:
        self._pools.retire(*self._pools.keys)
        self._pools.await_deaths()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and self._failed_subtests is not None:
            self._failed_subtests.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        self._pools.abandon()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        # Ignore an interrupt here: the run is ending anyway, and its reports must still be written.
        with suppress(KeyboardInterrupt):
            self.close()
        if hasattr(self._config, "workeroutput"):
            self._summary.watch = finish_watch(self._config)
            self._config.workeroutput["gpucomm"] = pack(self._summary)
        else:
            self._config.stash[POOL_SUMMARIES] = [self._summary]

    def _lease(self, job: Job) -> AbstractContextManager[object]:
        return lease(run_folder(self._config), job.leases) if self._worker and job.leases else nullcontext()

    def _prepare_process(self) -> None:
        """Prepare this process to own ranks. Calling this method again changes nothing."""
        if is_one_of_several_on_a_host(os.environ):
            raise pytest.UsageError(_LAUNCHED_TWICE)
        interrupt_on_signals(self._config)
        if self._worker:
            die_with_parent()  # Otherwise xdist lets an orphaned worker, and so its ranks, run on for seconds.

    def _run_inline(self, item: pytest.Item, job: Job, nextitem: pytest.Item | None) -> Execution:
        context, execution = enter_job(self._config, Peers(), job), Execution(job.seed)
        self._failed_subtests = execution.failed_subtests
        for report in compat.run_phases(item, nextitem):
            context.failed |= not report.passed
            execution.reports.append(report)
        self._failed_subtests = None
        execution.evidence, execution.output = ledger.take(), clipped(report.capstdout + report.capstderr)
        return execution

    def _run_on_pool(self, plan: Plan, job: Job, timeouts: Timeouts) -> Execution:
        item, key = plan.item, self._pools.key(plan.item, job)
        try:
            pool = self._pools.acquire(key, item, job)
            if self._run.launcher:
                _check_hosts(plan.needs, len(set(pool.hosts)))
                self._check_binding(plan, job, pool)
        except (CannotStart, BadInput) as error:
            first = self._first_to_fail.setdefault(error, item)
            cause = str(error) if first is item else f"{str(error).splitlines()[0]} (as for {first.nodeid})"
            reports = [new_report(item, SETUP, cause), new_report(item, TEARDOWN)]
            return Execution(job.seed, reports, output=cause, process_failure=NOT_STARTED)
        except Unavailable as error:
            skip = new_report(item, SETUP)
            skip.outcome, skip.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, f"Skipped: {error}")
            return Execution(job.seed, [skip, new_report(item, TEARDOWN)])
        monitor = self._monitor(item, key, pool, job, timeouts)
        warn_again(item, monitor.warnings)
        execution = Execution(
            job.seed, Merger(item, monitor, job.size).reports(), process_failure=monitor.process_failure
        )
        execution.timed_out, execution.crashed = monitor.timed_out, monitor.crashed
        execution.sticky = monitor.sticky
        execution.output = clipped("\n".join(text.rstrip("\n") for *_, text in monitor.output))
        for _, part in sorted(monitor.evidence.items()):
            execution.evidence.add(part)
        for rank in job.may_die:
            execution.evidence.note(
                f"rank {rank} {monitor.allowed_deaths.get(rank, 'was in may_die, but did not die')}"
            )
        if self._run.launcher:
            failed = {end.rank for end in monitor.ends if end.outcome == "failed"}
            has_one_each = job.gpus and (job.size > 1 or plan.bound_to)
            given = [[gpu] for gpu in pool.gpus_taken(job.gpus)] if has_one_each else [job.gpus] * job.size
            execution.ranks = rank_records(
                pool.hosts, rank_rails(pool.hosts, job.rails), given, monitor.evidence, failed
            )
            for rank, record in enumerate(execution.ranks):
                record.crashed, record.stalled = rank in monitor.died, rank in monitor.stalled
        for report in execution.reports:
            if report.failed and (self._run.launcher or job.collective):
                report.sections.append(("Limits in the ranks", pool.limits_in_words()))
        return execution

    def _check_binding(self, plan: Plan, job: Job, pool: Pool) -> None:
        if not job.gpus:
            return
        check_gpus_exist(plan.needs, job, pool.machines)
        if not pool.views:
            return
        known_bad = [] if self._config.getoption("runxfail", False) else self._run.known_bad
        for views in pool.views.values():
            check_binding(plan.needs, job, views, known_bad)
        if not (taken := set(pool.gpus_taken(job.gpus))) <= set(job.gpus) or len(taken) < min(job.size, len(job.gpus)):
            plan.bound_to = sorted(taken)

    def _monitor(self, item: pytest.Item, key: PoolKey, pool: Pool, job: Job, timeouts: Timeouts) -> Monitor:
        monitor = Monitor(pool.connections)
        self._running = None if job.rerun else monitor  # A rerun's damage is not the test's evidence.
        try:
            monitor.run(job, timeouts)
        except BaseException:
            self._pools.kill(*self._pools.keys)
            raise
        if leftovers := grouped(monitor.leftovers):
            self._summary.failures.append(f"in the teardown of an earlier test's fixture, {leftovers}")
        self._pools.release(key, item, job, broken=monitor.broken, cut_short=monitor.cut_short and not job.rerun)
        if monitor.exited:
            pytest.exit(*monitor.exited)
        self._running = None
        return monitor


def _check_hosts(needs: Needs, hosts: int) -> None:
    if hosts > 1 and any(family.one_host for family in needs.families):
        raise Unavailable(f"needs all ranks on one host, found {hosts} hosts")
    conditions = [condition for condition in needs.conditions if condition.name == "nodes"]
    if reasons := unmet(conditions, Topology(nodes=hosts), every_pair=False):
        raise Unavailable("; ".join(reasons))


def _finished_scopes(item: pytest.Item, nextitem: pytest.Item | None) -> int:
    """Count the collection nodes, from the test upwards, that the next test does not share.

    The fixtures of these nodes are torn down after the test. Session fixtures stay until the pool ends.
    """
    shared = nextitem.listchain()[:-1] if nextitem else [item.session]
    return sum(node not in shared for node in item.listchain())


def _add_teardown(reports: list[pytest.TestReport], own: pytest.TestReport) -> None:
    reports[-1].sections += own.sections
    if own.failed and (failed := next((report for report in reports if report.failed), None)):
        add_section(failed, "pytest's own process also failed, in teardown", own.longreprtext)
    elif own.failed:
        reports[-1].outcome, reports[-1].longrepr = own.outcome, own.longrepr
