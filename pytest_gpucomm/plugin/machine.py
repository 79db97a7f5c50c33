"""The topology of the machine that a run tests.

The first process that needs the topology detects it, and saves it in the run's folder. The other processes of the run
read that file.
"""

import base64
import os
import platform
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import pytest

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.plugin.settings import PARENT_FOLDER, run_folder, settings
from pytest_gpucomm.probe.detection import detect_mpi
from pytest_gpucomm.probe.visibility import view_key
from pytest_gpucomm.system.locks import locked

if TYPE_CHECKING:
    from pytest_gpucomm.ranks.survey import HostAgents

_PARENT_TOPOLOGY = "GPUCOMM_PARENT_TOPOLOGY"


@dataclass
class _Known:
    file: Path
    parents: Topology | None = None
    own: Topology | None = None
    mpi: Topology | None = None
    rank_env: dict[str, str] | None = None

    @property
    def is_detected(self) -> bool:
        return self.own is not None or self.file.exists()


_KNOWN = pytest.StashKey[_Known]()


def topology(config: pytest.Config) -> Topology:
    """Return the topology that the tests were collected for. In a rank, this is the pytest process's topology."""
    return _known(config).parents or own_topology(config)


def own_topology(config: pytest.Config) -> Topology:
    """Return the topology of this process's host.

    If this is the pytest process and a launcher starts the ranks, return the topology of the launcher's hosts.
    """
    known = _known(config)
    if known.own is None:
        if not settings(config).rank:
            known.file.parent.mkdir(mode=0o700, exist_ok=True)
        known.own = _shared(config, known.file) if known.file.parent.exists() else _detect(config)
    return known.own


def mpi_topology(config: pytest.Config) -> Topology:
    """Return a topology with at least the MPI library, so that a stuck NVIDIA driver does not hold up MPI tests."""
    known = _known(config)
    if known.mpi is None and not known.is_detected and not _asks_the_launcher(config):
        with suppress(OSError):  # The full detection, below, explains this error to the user.
            known.mpi = detect_mpi()
    return known.mpi or topology(config)


def topology_if_known(config: pytest.Config) -> Topology:
    """Return what the run has detected so far, which may be nothing."""
    known = _known(config)
    return (
        topology(config)
        if known.is_detected
        else known.mpi or Topology(hostname=platform.node(), system=platform.system())
    )


def rank_env(config: pytest.Config) -> dict[str, str]:
    """Return the environment variables that make a rank collect the same tests as the pytest process.

    The values are fixed at the first call.
    """
    known = _known(config)
    if known.rank_env is None:
        known.rank_env = {"GPUCOMM_SEED": str(settings(config).seed), PARENT_FOLDER: str(known.file.parent)}
        known.rank_env["GPUCOMM_HOSTS"] = str(settings(config).hosts)
        if known.own:  # A rank on another host cannot read the topology file.
            known.rank_env[_PARENT_TOPOLOGY] = base64.b64encode(zlib.compress(msgspec.json.encode(known.own))).decode()
    return dict(known.rank_env)


def _known(config: pytest.Config) -> _Known:
    if _KNOWN not in config.stash:
        view = zlib.crc32(ascii((platform.node(), view_key())).encode())
        name = "launched" if _asks_the_launcher(config) else f"{view:08x}"
        known = config.stash[_KNOWN] = _Known(run_folder(config) / f"machine-{name}.json")
        if packed := settings(config).rank and os.environ.get(_PARENT_TOPOLOGY):
            known.parents = msgspec.json.decode(zlib.decompress(base64.b64decode(packed)), type=Topology)
    return config.stash[_KNOWN]


def _shared(config: pytest.Config, file: Path) -> Topology:
    if not file.exists():
        with locked(file.with_suffix(".lock")):
            if not file.exists():
                draft = file.with_suffix(".tmp")
                draft.write_bytes(msgspec.json.encode(_detect(config)))
                draft.replace(file)
    return msgspec.json.decode(file.read_bytes(), type=Topology)


def _asks_the_launcher(config: pytest.Config) -> bool:
    run = settings(config)
    return bool(run.launcher) and not run.rank and not run.inline


def host_agents(config: pytest.Config) -> "HostAgents":
    """Return the `HostAgents`, which start one process on each host that the run's launcher reaches."""
    from pytest_gpucomm.ranks.survey import HostAgents

    run, cwd = settings(config), config.invocation_params.dir
    return HostAgents(run.launcher or "", run.hosts, run.sim, cwd, run_folder(config), run.timeout)


def _detect(config: pytest.Config) -> Topology:
    from pytest_gpucomm.ranks.survey import detect_here

    if not _asks_the_launcher(config):
        return detect_here(settings(config).sim)
    from pytest_gpucomm.ranks.launchers import host_list, parse_launcher
    from pytest_gpucomm.results.fleet.hosts import read_hosts

    listed: list[str] = []
    with suppress(BadInput):  # Ignore a host list that cannot be parsed: the launcher validates its own options.
        listed = read_hosts(host_list(parse_launcher(settings(config).launcher or ""), os.environ))
    return host_agents(config).launched_machine(listed)
