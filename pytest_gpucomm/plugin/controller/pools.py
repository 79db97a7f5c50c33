"""Starts pools of rank processes, and chooses which pools stay alive ("warm") for later tests."""

import os
import sys
from itertools import count
from typing import NamedTuple

import pytest

from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.plugin import compat
from pytest_gpucomm.plugin.collect.addresses import argument
from pytest_gpucomm.plugin.collect.recognition import is_ours
from pytest_gpucomm.plugin.controller.messages import PoolSummary
from pytest_gpucomm.plugin.machine import mpi_topology, rank_env, topology
from pytest_gpucomm.plugin.settings import RANK_PLUGIN, run_folder, settings
from pytest_gpucomm.probe.readings import HostErrors
from pytest_gpucomm.ranks.carried import to_carry
from pytest_gpucomm.ranks.connections import Connections, Launcher
from pytest_gpucomm.ranks.distribution import Distribution
from pytest_gpucomm.ranks.job import Job
from pytest_gpucomm.ranks.launchers import inheritable, parse_launcher
from pytest_gpucomm.ranks.pool import START_TIMEOUT, CannotStart, Pool
from pytest_gpucomm.ranks.protocol import Collection
from pytest_gpucomm.ranks.supervisor_protocol import Command
from pytest_gpucomm.ranks.survey import Survey, saved_survey, visibility_env
from pytest_gpucomm.system import KERNEL_LOG
from pytest_gpucomm.transports import mpi
from pytest_gpucomm.transports.trial_settings import on_trial

WARM_POOLS = 4
WARM_RANKS = 16  # for the whole run; each may hold a CUDA context on the GPUs that it has used

_RANK = "import os, sys; sys.path[:] = sys.argv.pop(1).split(os.pathsep); import pytest; sys.exit(pytest.main())"
_FORWARDED = ("GPUCOMM_", "PYTEST_", "PYTHON")  # not every launcher passes the environment on


class PoolKey(NamedTuple):
    """Tests with equal keys can share their processes."""

    size: int
    env: tuple[tuple[str, str], ...]
    libraries: tuple[str, ...]
    gpus: tuple[int, ...]  # set only if the ranks cannot change GPUs between tests
    ranks_per_host: tuple[tuple[str, int], ...]  # set only if the launcher does not place the ranks


def start_timeout(job: Job) -> float:
    return max(job.timeout, START_TIMEOUT + job.size)


class Pools:
    def __init__(self, config: pytest.Config, summary: PoolSummary) -> None:
        self._summary = summary
        self._config = config
        self._warm: dict[PoolKey, Pool] = {}  # the least recently used first
        self._unstartable: dict[PoolKey, CannotStart | Unavailable] = {}
        self._on_gpus: set[PoolKey] = set()
        self._dying: list[Connections] = []
        self._numbers = count()
        self._tests: Collection | None = None
        self._workers: int = getattr(config, "workerinput", {}).get("workercount", 1)

    def key(self, item: pytest.Item, job: Job) -> PoolKey:
        # A wider-scoped fixture may hold on to `gpu_group.device`.
        keeps_device = "gpu_group" in getattr(item, "fixturenames", ()) and _has_wider_fixtures(item)
        # In exclusive-process mode, ranks cannot swap GPUs. A single rank can keep a context on every GPU.
        bound = keeps_device or (job.size > 1 and self._exclusive(job)) or job.collective
        env, libraries = tuple(sorted(job.env.items())), tuple(sorted(job.libraries))
        ranks_per_host = tuple((host, len(rails)) for host, rails in job.rails.items())
        return PoolKey(job.size, env, libraries, tuple(job.gpus if bound else ()), ranks_per_host)

    def acquire(self, key: PoolKey, item: pytest.Item, job: Job) -> Pool:
        if key in self._unstartable:
            raise self._unstartable[key].with_traceback(None)
        if key in self._warm and (death := self._warm[key].died_idle()):
            self._summary.failures.append(f"between tests, {death}")
            self.kill(key)
        self._make_room(key, job)
        if job.leases:
            self._on_gpus.add(key)
        if pool := self._warm.pop(key, None):
            self._warm[key] = pool
            return pool
        folder = run_folder(self._config)
        survey = saved_survey(folder)
        self._check_hosts(survey, job)
        try:
            pool = self._start(key, item, job, survey)
        except (CannotStart, Unavailable) as error:
            self._unstartable[key] = error
            if isinstance(error, CannotStart) and error.hosts and settings(self._config).hosts > 1:
                survey.add_failure(error)  # Later tests go on without those hosts.
                survey.save(folder)
            raise
        self._summary.machines |= {machine.hostname: machine for machine in pool.machines}
        return pool

    def _check_hosts(self, survey: Survey, job: Job) -> None:
        """Refuse a job that would wait for a host that is known not to connect."""
        run, absent = settings(self._config), ", ".join(filter(None, survey.absent)) or "some hosts"
        reason = Unavailable(f"needs every host, found that {absent} never connected")
        if survey.launcher_ended and run.hosts > 1 and run.builtins:
            raise reason
        # With `rails`, the launcher starts processes on all its hosts, but only the chosen hosts get ranks.
        launched_on = survey.order if job.rails else survey.order[: job.size]
        if set(survey.absent).isdisjoint(launched_on):
            return
        if survey.launcher_ended or "mpi" in job.libraries:  # MPI cannot start without all its processes.
            raise reason
        # This job was planned before its hosts were known to be absent.
        if not set(survey.absent).isdisjoint(job.rails or launched_on):
            raise CannotStart(survey.failure)

    def _start(self, key: PoolKey, item: pytest.Item, job: Job, survey: Survey, *, evenly: bool = True) -> Pool:
        launcher = self._launcher(job)
        if launcher and launcher.remote:
            distribution = _distribution(job, survey, settings(self._config).hosts, evenly=evenly)
            launcher = launcher._replace(hosts=survey.order, names=survey.names, distribution=distribution)
        connections = Connections(job.size, self._command(job), self._to_collect(item.session), self._echo)
        pool = self._warm[key] = Pool(connections)
        try:
            pool.start(launcher, run_folder(self._config), start_timeout(job), survey.machines | self._summary.machines)
        except (CannotStart, Unavailable) as error:
            self.kill(key)
            # A launcher with only one slot for each GPU refuses the surplus processes. Its slots already give each host
            # the right number of ranks, so ask for exactly the job's size.
            if isinstance(error, Unavailable) and connections.launched > job.size and not survey.absent:
                return self._start(key, item, job, survey, evenly=False)
            raise
        return pool

    def release(self, key: PoolKey, item: pytest.Item, job: Job, *, broken: bool, cut_short: bool) -> None:
        # In exclusive-process mode, no other process can use a GPU on which these ranks keep a context.
        exclusive = self._exclusive(job)
        # A test that was cut short may leave an unread message on a wider-scoped fixture's connection, where the next
        # test would receive it.
        if broken or (cut_short and job.size > 1 and _has_wider_fixtures(item)):
            self.kill(key)
        elif job.fresh or (self._workers > 1 and exclusive):
            self.retire(key)
        if exclusive:
            self.await_deaths()

    def retire(self, *keys: PoolKey) -> None:
        """Let the ranks tear down their fixtures and exit."""
        for key in keys:
            self._warm[key].request_exit()
        for key in keys:
            if failure := self._warm[key].await_exit(settings(self._config).timeout):
                self._summary.failures.append(f"at exit, {failure}")
            self.kill(key)

    def kill(self, *keys: PoolKey) -> None:
        pools = [self._warm[key] for key in keys if key in self._warm]
        for pool in pools:
            for rank, reading in pool.connections.readings:
                self._summary.errors.setdefault(pool.hosts[rank], HostErrors()).add(reading)
            pool.connections.disconnect()
        for pool in pools:
            if pool.connections.kill():
                pool.connections.await_death()
            else:
                self._dying.append(pool.connections)
        for key in keys:
            self._warm.pop(key, None)
            self._on_gpus.discard(key)

    def await_deaths(self) -> None:
        """Wait for the ranks that were slow to die, and report those that never did."""
        for connections in self._dying:
            self._summary.failures += [
                f"{process} could not be killed and was left behind: it is probably stuck in a driver, "
                f"so see {KERNEL_LOG}"
                for process in connections.await_death()
            ]
        self._dying.clear()

    def abandon(self) -> None:
        """Kill all ranks, without waiting to see whether they die."""
        self.kill(*self._warm)
        while self._dying:
            self._dying.pop().await_death(wait=False)

    @property
    def keys(self) -> list[PoolKey]:
        return list(self._warm)

    def _exclusive(self, job: Job) -> bool:
        gpus = topology(self._config).gpus if job.leases else []
        return any(gpu.compute_mode == "exclusive_process" for gpu in gpus if gpu.index in job.leases)

    def _make_room(self, key: PoolKey, job: Job) -> None:
        if job.fresh and key in self._warm:
            self.retire(key)
        if self._exclusive(job):
            self.retire(*self._on_gpus - {key})
        # A second srun would wait for the resources that the first one holds.
        pools = 1 if settings(self._config).launcher else WARM_POOLS
        others = [other for other in self._warm if other != key]
        while others and (
            len(others) >= pools or key.size + sum(other.size for other in others) > WARM_RANKS // self._workers
        ):
            self.retire(others.pop(0))

    def _launcher(self, job: Job) -> Launcher | None:
        if text := settings(self._config).launcher:
            try:
                return Launcher(parse_launcher(text), {}, remote=True)
            except BadInput as error:
                raise pytest.UsageError(f"--gpucomm-launcher: {error}") from None
        if "mpi" not in job.libraries:
            return None
        return Launcher(*mpi.launcher(mpi_topology(self._config)), remote=False)

    def _command(self, job: Job) -> Command:
        config = self._config
        env = {name: value for name, value in inheritable(os.environ).items() if name.startswith(_FORWARDED)}
        if not env.get("PYTHONHASHSEED", "").isdecimal():  # Parameters from a set need the same order in every rank.
            env["PYTHONHASHSEED"] = str(settings(config).seed)
        env |= {**job.env, **on_trial(), **rank_env(config), "GPUCOMM_RANK_PROCESS": "1"}
        if settings(config).launcher:
            env |= visibility_env()
        named = [each for each in config.invocation_params.plugins or () if isinstance(each, str)]
        plugins = [f"-p{name}" for name in (RANK_PLUGIN, *named)]
        # -u unbuffers C's stdout too, so what a library printed before a crash arrives.
        argv = [sys.executable, "-u", "-P", "-c", _RANK, os.pathsep.join(map(str, sys.path)), *plugins]
        argv += map(str, config.invocation_params.args)
        return Command(argv, env, str(config.invocation_params.dir), to_carry(os.environ))

    def _to_collect(self, session: pytest.Session) -> Collection:
        if self._tests is None:
            ours = [item for item in session.items if is_ours(item)]
            self._tests = Collection(
                list(dict.fromkeys(map(argument, ours))),
                {getattr(item, "originalname", item.name) for item in ours},
                # Asking for the folder creates it.
                compat.basetemp(self._config)
                if any("tmp_path_factory" in getattr(item, "fixturenames", ()) for item in ours)
                else None,
            )
        basetemp = self._tests.basetemp and os.path.join(self._tests.basetemp, f"pool{next(self._numbers)}")
        return self._tests._replace(basetemp=basetemp)

    def _echo(self, rank: int, is_stderr: bool, lines: bytes) -> None:
        if self._config.getoption("capture", "no") in ("no", "tee-sys"):
            text = "".join(f"[rank {rank}] {line}\n" for line in lines.decode(errors="replace").split("\n")[:-1])
            stream = sys.stderr if is_stderr else sys.stdout
            stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
            stream.flush()


def _distribution(job: Job, survey: Survey, hosts: int, *, evenly: bool) -> Distribution | None:
    """Return how to choose a job's ranks from the processes of a launcher, or None if no choice is needed."""
    by_host = "nvshmem" in job.libraries  # NVSHMEM assumes that each host's PEs have consecutive numbers.
    if not job.rails:
        return Distribution(job.size, by_host=True) if by_host else None
    on_each = max(map(len, job.rails.values()))
    return Distribution(
        processes=on_each * hosts if evenly else job.size,
        ranks_per_host={host: len(job.rails.get(host, ())) for host in survey.working},
        absent_processes=on_each * len(survey.absent),
        by_host=by_host,
        idle_command=[sys.executable, "-P", "-m", mpi.__name__] if "mpi" in job.libraries else (),
    )


def _has_wider_fixtures(item: pytest.Item) -> bool:
    """Whether the project gives the test a fixture that outlives it."""
    definitions = (each for overrides in compat.fixture_definitions(item).values() for each in overrides)
    return any(each.scope != "function" and not compat.is_ours_or_pytests(each) for each in definitions)
