"""What must hold for every schedule. Schedules are plain data, so these tests start no ranks."""

import inspect
from functools import partial
from itertools import accumulate, combinations

import pytest

from pytest_gpucomm import Payloads
from pytest_gpucomm.calls.collectives import COLLECTIVES
from pytest_gpucomm.calls.delays import Lagging, Late
from pytest_gpucomm.calls.promises import CollectivePromises, TransportPromises
from pytest_gpucomm.calls.schedules import collectives, common, transfers
from pytest_gpucomm.calls.schedules.workload import Workload
from pytest_gpucomm.calls.transfers import TRANSFERS
from pytest_gpucomm.device.kernels import GUARD


class Generous(CollectivePromises, TransportPromises):
    granularity, max_size = 12, 300_000
    ops = ("sum", "max")
    ordered = in_place = graphs = strided = True


UNAVAILABLE = {
    ("huge", "all_gather"),
    ("huge", "all_reduce"),
    ("layouts", "put"),
    ("layouts", "get"),
    ("values", "all_gather"),
}


def schedules_of(module, *operations):
    for name, function in vars(module).items():
        if inspect.isgeneratorfunction(function) and function.__module__ == module.__name__:
            schedule = partial(function, adjacent="both") if name == "block_lists" else function
            fitting = (each for each in operations if (name, each.name) not in UNAVAILABLE)
            yield from (pytest.param(schedule, each, id=f"{name}-{each.name}") for each in fitting)


SOME_COLLECTIVES = COLLECTIVES["all_gather"], COLLECTIVES["all_reduce"]
EVERY_SCHEDULE = pytest.mark.parametrize(
    ("schedule", "operation"),
    [
        *schedules_of(common, *SOME_COLLECTIVES, *TRANSFERS.values()),
        *schedules_of(collectives, *SOME_COLLECTIVES),
        *schedules_of(transfers, TRANSFERS["put"]),
    ],
)


def batches(schedule, operation, seed=1):
    payloads, dtype = Payloads(seed, "quick", size=3), None if operation.caller else "float64"
    offered = list(TRANSFERS.values()) if operation.caller else SOME_COLLECTIVES
    return list(schedule(Workload(Generous(), operation, 3, payloads, payloads.sizes(), dtype, True, offered)))


@EVERY_SCHEDULE
def test_it_depends_only_on_the_seed_and_keeps_to_the_promises(schedule, operation):
    made = batches(schedule, operation)
    assert made and made == batches(schedule, operation)
    for call in (call for batch in made for call in batch.calls):
        unit = 12 if call.operation.caller else 24
        for size, *offsets in call.blocks or [(call.size, call.src_offset, call.dst_offset)]:
            assert size and not any(number % unit for number in (size, *offsets))
            assert (size if call.blocks else call.span) <= Generous.max_size


@EVERY_SCHEDULE
def test_calls_that_are_in_flight_together_have_separate_destinations(schedule, operation):
    for batch in (each for each in batches(schedule, operation) if not each.shares_buffers):
        for a, b in combinations(sorted(batch.calls, key=lambda call: call.dst_offset), 2):
            receivers = [set(call.ranks[-1:] if call.operation.caller else call.ranks) for call in (a, b)]
            if receivers[0] & receivers[1] and not a.superseded:
                assert a.dst_offset + a.span + (0 if batch.pool else 2 * GUARD) <= b.dst_offset


def test_another_seed_gives_other_sizes():
    sizes = [{batch.size for batch in batches(transfers.each_size, TRANSFERS["put"], seed)} for seed in (1, 2)]
    assert sizes[0] != sizes[1]


def test_each_end_lags_at_some_wrap_and_the_sender_sleeps_at_the_wraps_of_8_and_16_bits():
    payloads = Payloads(1, "full", size=2)
    made = list(common.long_run(Workload(Generous(), TRANSFERS["send"], 2, payloads, [64])))
    delays = dict(zip(accumulate((len(batch.calls) for batch in made), initial=1), made, strict=False))
    for first_call in 256, 257, 65_536, 65_537:
        assert delays[first_call].delays == (Lagging(0), Late(0))
    assert delays[768].delays == (Lagging(1), Late(1))
    assert sum(len(batch.calls) for batch in made) == 66_048
