"""Starts the processes that the first test will wait for, so that they load while pytest loads our engine."""

import os
from contextlib import ExitStack, suppress
from importlib import import_module
from typing import TYPE_CHECKING

import pytest

from pytest_gpucomm.plugin.recognition import DEFAULT_RANKS, our_fixtures
from pytest_gpucomm.plugin.settings import settings
from pytest_gpucomm.ranks.warden_process import WardenProcess

if TYPE_CHECKING:
    from pytest_gpucomm.probe.child import Child

_MPI: "pytest.StashKey[Child]" = pytest.StashKey()
_WARDENS = pytest.StashKey[list[WardenProcess]]()


def begin(config: pytest.Config, first: pytest.Item) -> None:
    fixtures = set(our_fixtures(first))
    if not first.get_closest_marker("gpu_ranks") and not any(DEFAULT_RANKS[name] for name in fixtures):
        return
    with suppress(OSError):  # the test will meet it again, and report it
        if "mpi_world" in fixtures and not settings(config).wants_verdict:  # a verdict needs the whole machine
            mpi_child(config)
        spare = config.stash[_WARDENS] = [WardenProcess(config.invocation_params.dir)]
        config.add_cleanup(lambda: spare.pop().discard() if spare else None)
    for module in "runner", "recorder":  # or pytest would first wait for the processes, and then load these
        import_module(f".{module}", __package__)


def mpi_child(config: pytest.Config) -> "Child":
    """The process that finds out which MPI there is."""
    if _MPI not in config.stash:
        from pytest_gpucomm.probe import mpi

        config.add_cleanup((stack := ExitStack()).close)
        config.stash[_MPI] = stack.enter_context(mpi.ask(os.environ))
    return config.stash[_MPI]


def warden(config: pytest.Config) -> WardenProcess:
    """One for a new pool, which then owns it."""
    if spare := config.stash.get(_WARDENS, None):
        if spare[0].is_current:
            return spare.pop()
        spare.pop().discard()
    return WardenProcess(config.invocation_params.dir)
