"""Checks that a test can run on the GPUs that a launcher has actually given to its ranks."""

from collections.abc import Sequence

from msgspec.structs import replace

from pytest_gpucomm.errors import Unavailable
from pytest_gpucomm.machine.known_bad import KnownBad, for_host, names_any
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.machine.views import HostViews
from pytest_gpucomm.plugin.collect.needs import Needs
from pytest_gpucomm.ranks.job import Job
from pytest_gpucomm.ranks.placement import place
from pytest_gpucomm.units import counted

_UNBIND = "let every rank see all GPUs of its host, as with --gpus-per-node in place of --gpus-per-task"


def check_gpus_exist(needs: Needs, job: Job, machines: Sequence[Topology]) -> None:
    """Raise `Unavailable` if a host lacks the test's GPUs. Tests are planned for the most common kind of host."""
    for machine in machines:
        if machine.problem:
            raise Unavailable(f"needs a GPU on {machine.hostname}: {machine.problem}")
        by_number = needs.pair or needs.picks_its_gpus or needs.takes_all_gpus
        cannot_share = needs.ranks.placement == "distinct" or any(family.even for family in needs.families)
        cannot_share &= not (job.rails and needs.count == "all")  # Then no host has more ranks than GPUs.
        if (by_number or cannot_share) and max(job.leases) >= len(machine.gpus):
            found = counted(len(machine.gpus), "GPU")
            raise Unavailable(f"needs {_gpus(job.leases)} on each host, found {found} on {machine.hostname}")


def check_binding(needs: Needs, job: Job, views: HostViews, known_bad: Sequence[KnownBad]) -> None:
    """Raise `Unavailable` unless the GPUs that one host's ranks can see meet the needs of the test."""
    machine, taken = views.machine, views.taken(job.gpus)
    if not all(views.seen):
        raise Unavailable(f"needs a GPU for each rank, found that a rank on {machine.hostname} sees none")
    if needs.pair or needs.picks_its_gpus or needs.takes_all_gpus:
        # These tests use a GPU's host-wide number as its CUDA ordinal, so the two must be equal in every rank.
        for own in views.seen:
            if any(own[gpu : gpu + 1] != [gpu] for gpu in job.leases):
                raise _unseen(f"{_gpus(job.leases)} in the host's order", own)
        return
    if needs.uses(lambda fixture: fixture.maps_peers):
        for own in views.seen:
            if not set(taken) <= set(own):
                raise _unseen(f"{_gpus(sorted(set(taken)))} for CUDA IPC", own)
    if set(taken) <= set(job.gpus) and len(set(taken)) == min(len(taken), len(set(job.gpus))):
        return
    bound = f"that the launcher bound the ranks to {_gpus(taken)}"
    if names_any(for_host(known_bad, machine.hostname), taken):
        raise Unavailable(f"needs GPUs that are not known to be bad, found {bound}")
    if needs.ranks.placement == "same" and len(set(taken)) > 1:
        raise Unavailable(f"needs all ranks on one GPU, found {bound}")
    own_gpus = replace(machine, gpus=[gpu for gpu in machine.gpus if gpu.index in taken])
    try:
        chosen = place(
            own_gpus,
            len(taken),
            needs.ranks.placement,
            links=needs.links,
            of_gpus=needs.of_own_gpus,
            families=needs.families,
        )
    except Unavailable as reason:
        raise Unavailable(f"{reason}, given {bound}") from None
    if set(chosen) != set(taken):
        raise Unavailable(f"needs GPUs that meet its conditions and reach each other, found {bound}")


def _unseen(wanted: str, own: Sequence[int]) -> Unavailable:
    return Unavailable(f"needs each rank to see {wanted}, found one that sees {_gpus(own)}: {_UNBIND}")


def _gpus(numbers: Sequence[int]) -> str:
    return f"{'GPU' if len(numbers) == 1 else 'GPUs'} {', '.join(map(str, numbers))}"
