"""Plans each test: how many ranks and which GPUs it gets, or why it does not run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.evidence import Factor
from pytest_gpucomm.families import FAMILY_NAMES, HOST_FAMILIES, USER
from pytest_gpucomm.machine.access import ACCESS, offers
from pytest_gpucomm.machine.conditions import Condition, qualifying_gpus, unmet
from pytest_gpucomm.machine.known_bad import KnownBad, for_host
from pytest_gpucomm.machine.nics import gpu_count
from pytest_gpucomm.machine.reach import split_by_mig
from pytest_gpucomm.machine.topology import WINDOWS, Topology
from pytest_gpucomm.plugin.collect.addresses import address
from pytest_gpucomm.plugin.collect.builtin import family, gpu_group_number
from pytest_gpucomm.plugin.collect.needs import RANKS_PARAMETER, Needs
from pytest_gpucomm.plugin.collect.parameters import rank_count
from pytest_gpucomm.plugin.machine import mpi_topology, topology
from pytest_gpucomm.plugin.settings import run_folder, settings
from pytest_gpucomm.ranks.job import MAX_RANKS, Job
from pytest_gpucomm.ranks.placement import check_compute_mode, place
from pytest_gpucomm.ranks.survey import saved_survey
from pytest_gpucomm.units import counted

_MAX_FACTOR = 200
_HOST_ALONE = "needs a GPU, found none; to test host memory alone, add " + " or ".join(
    f"--gpucomm-require={name}" for name in HOST_FAMILIES if name in FAMILY_NAMES
)


@dataclass
class Plan:
    item: pytest.Item
    position: int  # in the collection, so that the report's order does not depend on which worker was faster
    needs: Needs
    family: str
    factors: dict[str, Factor]
    job: Job | None = None  # None for a test that runs in place, or not at all
    hosts: Sequence[str] = ()  # the hosts of the test's ranks, known once a launcher has started them
    bound_to: list[int] | None = None  # the GPUs that a launcher bound the ranks to, if they differ from the job's
    skip: str | None = None
    known_bad: KnownBad | None = None


class Planner:
    """Decides from the topology and the options alone. It starts no rank."""

    def __init__(self, config: pytest.Config) -> None:
        self.config, self.run = config, settings(config)
        self._unmet: dict[tuple[Condition, ...], list[str]] = {}

    def plan(self, item: pytest.Item, position: int) -> Plan:
        """Decide whether a test runs, and on how many ranks. A plan with a job must then be given to `place`."""
        needs = Needs(item)
        plan = Plan(item, position, needs, family(item), _parameters(needs))
        if _is_marked_to_skip(item) or self.config.getoption("setupplan", False):
            return plan
        try:
            plan.job = self._job(plan)
        except Unavailable as reason:
            plan.skip = str(reason)
        if not plan.job and not plan.skip:
            plan.known_bad = self._known_bad_for(plan, [])
        return plan

    def place(self, plan: Plan, job: Job, ranks_per_host: Mapping[str, int]) -> None:
        """Choose the job's GPUs. If the test must skip or is known to be bad, remove the job from the plan."""
        needs, plan.hosts = plan.needs, list(ranks_per_host)
        if needs.gpu or self._gets_spare_gpus(needs):
            machine, most = topology(self.config), max(ranks_per_host.values(), default=job.size)
            # Tests are planned for the most common kind of host. A larger host also gets ranks on its further GPUs.
            further = list(range(len(machine.gpus), most)) if job.rails and needs.count == "all" else []
            try:
                job.gpus = self._choose_gpus(plan, most - len(further))
            except Unavailable as reason:
                if needs.gpu:
                    plan.job, plan.skip = None, str(reason)
                    return
            takes_own_gpu = not (needs.takes_pair or needs.takes_all_gpus or needs.ranks.placement == "same")
            if takes_own_gpu and len(job.gpus) == len(machine.gpus):
                job.gpus += further
            job.leases = [gpu.index for gpu in machine.gpus] if needs.picks_its_gpus else sorted(set(job.gpus))
        if needs.rules.leaves_out_hosts:
            job.left_out = [host for host in plan.hosts if self._known_bad_for(plan, job.leases, host)]
            if len(plan.hosts) - len(job.left_out) >= 2:
                return
        if known_bad := self._known_bad_for(plan, job.leases):
            plan.job, plan.known_bad = None, known_bad  # A broken link may hang the GPU for the tests that follow.

    def _gets_spare_gpus(self, needs: Needs) -> bool:
        """Return whether to offer GPUs to a test that does not need them. Its ranks decide whether to use them."""
        if needs.host_memory or not any(family.likes_gpu for family in needs.families):
            return False
        machine = topology(self.config)
        return bool(machine.gpus) and not machine.problem and not machine.simulated

    def _known_bad(self, hosts: Sequence[str]) -> list[KnownBad]:
        return for_host(self.run.known_bad, *hosts or [topology(self.config).hostname]) if self.run.known_bad else []

    def _known_bad_for(self, plan: Plan, gpus: list[int], *hosts: str) -> KnownBad | None:
        """Return a known-bad entry that matches the test on `hosts`, which default to the test's own hosts."""
        entries = [] if self.config.getoption("runxfail", False) else self._known_bad(hosts or plan.hosts)
        # Ignore bad links for two kinds of test. An "all_good" test avoids the bad link itself, and tests the others. A
        # test with `leaves_out_hosts` uses no link within a host.
        if plan.needs.uses(lambda fixture: fixture.gpus == "all_good") or plan.needs.rules.leaves_out_hosts:
            entries = [entry for entry in entries if len(entry.gpus) < 2]
        return next((entry for entry in entries if entry.matches(gpus, plan.factors | {"family": plan.family})), None)

    def _job(self, plan: Plan) -> Job | None:
        needs = plan.needs
        if needs.pair:
            src, dst = needs.pair
            plan.factors |= {"src": src, "dst": dst, "link": topology(self.config).link(src, dst)}
        if needs.gpu:
            _check_gpus(topology(self.config))
        elif self.run.builtins and not self.run.require and plan.family != USER and topology(self.config).problem:
            machine = topology(self.config)  # Windows runs none of the libraries that test host memory.
            raise Unavailable(machine.problem if machine.system == WINDOWS else _HOST_ALONE)
        self._check_conditions(needs)
        if not needs.count:
            return None
        size = rank_count(self.config, needs.count)
        rails = self._place_on_hosts(plan, size)
        size = plan.factors["ranks"] = sum(map(len, rails.values())) or size
        if size > MAX_RANKS:
            raise Unavailable(f"needs {size:,} ranks, found a limit of {MAX_RANKS:,}: test the hosts in groups")
        if needs.ranks.may_die:
            self._check_survivors(needs, size)
        return Job(
            nodeid=plan.item.nodeid,
            address=address(plan.item),
            size=size,
            seed=self.run.seed,
            timeout=needs.ranks.timeout or self.run.timeout,
            family=plan.family,
            libraries=needs.libraries,
            collective=needs.collective,
            env=needs.ranks.env,
            # If a rank may die, use fresh ranks, so that earlier tests' fixtures are torn down cleanly first.
            fresh=needs.ranks.fresh or bool(needs.ranks.may_die),
            may_die=needs.ranks.may_die,
            rails=rails,
        )

    def _place_on_hosts(self, plan: Plan, size: int) -> dict[str, list[int]]:
        """Return the rail of each rank on each host, or an empty dict if the launcher places the ranks itself."""
        needs = plan.needs
        if not self.run.launcher or self.run.hosts == 1:
            return {}
        survey, needs_gpu = saved_survey(run_folder(self.config)), needs.gpu or self._gets_spare_gpus(needs)
        conditions = [each for each in needs.conditions if each.name != "nodes" and each not in needs.of_own_gpus]

        def shortfall(machine: Topology) -> str:
            if needs_gpu and not gpu_count(machine):
                return "needs a GPU, found none"
            return "; ".join(unmet(conditions, machine, every_pair=False))

        # A user's test may use MPI_COMM_WORLD, so it needs a rank in every process of the launcher.
        if plan.family == USER and "mpi" in needs.libraries:
            for host in survey.order[:size]:
                if host in survey.machines and (reason := shortfall(survey.machines[host])):
                    raise Unavailable(f"{reason} on {host}")
            return {}
        is_even = any(family.even for family in needs.families)
        return survey.place_ranks(
            size, lambda host: not shortfall(host), one_per_gpu=needs.count == "all", equal=is_even
        )

    def _check_survivors(self, needs: Needs, size: int) -> None:
        if self.run.launcher or "mpi" in needs.libraries:
            who = "a launcher" if self.run.launcher else "MPI"
            raise Unavailable(f"needs ranks that outlive a peer, found {who}, which ends them all when one dies")
        if (fewest := max(needs.ranks.may_die[-1], len(needs.ranks.may_die)) + 1) > size:
            raise Unavailable(f"needs {fewest} ranks or more for may_die={needs.ranks.may_die}, found {size}")

    def _check_conditions(self, needs: Needs) -> None:
        conditions = tuple(dict.fromkeys(needs.conditions + needs.implied))
        # The number of hosts is known only once the launcher has started the ranks.
        if self.run.launcher and needs.count:
            conditions = tuple(each for each in conditions if each.name != "nodes")
        # The test will be placed on GPUs that meet these conditions.
        if (own := needs.of_own_gpus) and qualifying_gpus(own, topology(self.config)):
            conditions = tuple(each for each in conditions if each not in own)
        if conditions and conditions not in self._unmet:
            detect = mpi_topology if all(each.name == "mpi" for each in conditions) else topology
            self._unmet[conditions] = unmet(conditions, detect(self.config), every_pair=False)
        if reasons := self._unmet.get(conditions):
            raise Unavailable("; ".join(reasons))

    def _choose_gpus(self, plan: Plan, size: int) -> list[int]:
        needs, machine = plan.needs, topology(self.config)
        if needs.takes_all_gpus:
            every = [gpu.index for gpu in machine.gpus]
            if not needs.uses(lambda fixture: fixture.gpus == "all"):
                every = [gpu for gpu in every if not self._known_bad_for(plan, [gpu])] or every
            check_compute_mode(machine, every, size)
            return every
        if not needs.takes_pair:
            wish, known_bad = needs.ranks.placement, self._known_bad(plan.hosts)
            return place(
                machine,
                size,
                wish,
                links=needs.links,
                of_gpus=needs.of_own_gpus,
                families=needs.families,
                known_bad=known_bad,
                group=gpu_group_number(plan.item, needs),
            )
        if not needs.pair:
            raise Unavailable(
                f"needs a pair of GPUs with {' and '.join(map(str, needs.links))} and peer access, found none"
            )
        src, dst = needs.pair
        if not {src, dst} <= {gpu.index for gpu in machine.gpus}:
            raise Unavailable(f"needs GPU {src} and GPU {dst}, found {counted(len(machine.gpus), 'GPU')}")
        if src == dst and needs.ranks.placement == "distinct":
            raise Unavailable("needs 2 distinct GPUs, found a loopback pair")
        pair = replace(machine, gpus=[machine.gpu(src), machine.gpu(dst)])
        if reasons := unmet(needs.of_own_gpus, pair, every_pair=False):
            raise Unavailable("; ".join(reasons))
        if split_by_mig(machine, needs.families, src, dst):
            raise Unavailable(f"needs CUDA IPC between GPU {src} and GPU {dst}, found MIG instances of one GPU")
        _check_access(machine, src, dst, needs.params.get("access"))
        check_compute_mode(machine, [src, dst], size)
        return [src, dst]


def _check_gpus(machine: Topology) -> None:
    if machine.problem or not machine.gpus:
        raise Unavailable(machine.problem or "needs a GPU, found none")


def _check_access(machine: Topology, src: int, dst: int, access: object) -> None:
    if isinstance(access, str) and access in ACCESS and not offers(machine, src, dst, access):
        if src == dst:
            raise Unavailable("needs peer access between two GPUs, found a loopback pair")
        raise Unavailable(f"needs peer access, found none on this pair's {machine.link(src, dst)} link")


def _is_marked_to_skip(item: pytest.Item) -> bool:
    """Return whether pytest is certain to skip the test. The ranks evaluate any condition that is a string."""
    conditions = (each for mark in item.iter_markers("skipif") for each in (*mark.args, mark.kwargs.get("condition")))
    return bool(item.get_closest_marker("skip")) or any(each is True for each in conditions)


def _parameters(needs: Needs) -> dict[str, Factor]:
    hidden = {RANKS_PARAMETER, *needs.fixtures.keys() & {"gpu_pair"}}
    return {name: _factor(value) for name, value in needs.params.items() if name not in hidden}


def _factor(value: object) -> Factor:
    """Return a value that JSON can hold, and that is the same in every run."""
    if value is None or isinstance(value, bool):
        return value
    if type(value) in (int, float) and isinstance(value, int | float) and abs(value) < 2**63:
        return value
    text = str(getattr(value, "__name__", value))
    return type(value).__name__ if " at 0x" in text else text[:_MAX_FACTOR]
