"""Matches the ranks' calls of a collective, inside the pytest process.

Each rank sends a `Contribution` and waits for an `Answer`. When every living rank has contributed, each rank is
answered with the data of all ranks. If the ranks called different collectives, the answer describes the mismatch
instead. The hub never unpickles the data, so pytest does not have to import the modules that the data needs.

The hub also tracks each rank's phase, such as the setup, the body or the teardown of a test. Calls match only within
one phase, so a barrier in a teardown never releases a barrier in a test's body. Once a rank has moved to a later phase,
a collective of an earlier phase can never complete. The hub refuses such a call, and its answer names the absent ranks.
"""

from collections.abc import Sequence
from typing import NamedTuple

# The hub keeps the data of the latest `PUBLISH`. `LOOK_UP` asks for some of that data, and is not collective.
PUBLISH, LOOK_UP = "publish", "look-up"


class Contribution(NamedTuple):
    """One rank's call of a collective, with that rank's data in `part`."""

    serial: int  # The answer repeats this number, so that a rank can ignore the answer to a call that it abandoned.
    operation: str
    part: bytes
    wanted: Sequence[int] | None = None  # the ranks whose data this rank needs; None means all


class Answer(NamedTuple):
    serial: int
    parts: list[bytes | None]  # The data of each wanted rank, or None for a rank that has died.
    absent: list[int]  # ranks that will never arrive
    mismatch: str = ""


class Hub:
    """The state of the collectives of one group of ranks. Each public method returns the answers to send, by rank."""

    def __init__(self, size: int) -> None:
        self.phases = [0] * size
        self.waiting: dict[int, Contribution] = {}
        self.dropouts: list[int] = []  # ranks that failed, skipped or died
        self.dead: set[int] = set()  # The other ranks continue without these ranks.
        self._latest_phase = 0
        self._published: list[bytes | None] = [None] * size
        # Ranks whose call was refused. Such a rank leaves its phase because another rank did, so it is blamed last.
        self._refused: set[int] = set()

    def arrive(self, rank: int, contribution: Contribution) -> dict[int, Answer]:
        """Record a rank's call of a collective."""
        if contribution.operation == LOOK_UP:
            return {
                rank: Answer(contribution.serial, [self._published[each] for each in contribution.wanted or ()], [])
            }
        self.waiting[rank] = contribution
        if self.phases[rank] < self._latest_phase:
            return self._refuse([rank])
        return self._meet()

    def remove(self, rank: int, phase: int) -> dict[int, Answer]:
        """Record that a rank has died, and move it to `phase`, the final phase. No later collective waits for it."""
        self.dead.add(rank)
        self.waiting.pop(rank, None)
        self.phases[rank] = phase
        self._latest_phase = max(phase for other, phase in enumerate(self.phases) if other not in self.dead)
        return self._meet()

    def _meet(self) -> dict[int, Answer]:
        if len(self.waiting) + len(self.dead) < len(self.phases):
            return {}
        met, self.waiting = sorted(self.waiting.items()), {}
        callers = {call.operation: caller for caller, call in reversed(met)}  # the first caller of each
        if len(callers) == 1:
            given = {caller: call.part for caller, call in met}
            parts = list(map(given.get, range(len(self.phases))))
            self._published = parts if PUBLISH in callers else self._published
            return {
                caller: Answer(call.serial, parts if call.wanted is None else [parts[rank] for rank in call.wanted], [])
                for caller, call in met
            }
        mismatch = ", ".join(f"rank {callers[name]} called {name}" for name in sorted(callers, key=callers.__getitem__))
        return {caller: Answer(call.serial, [], self.dropouts, mismatch) for caller, call in met}

    def advance(self, rank: int, phase: int, *, dropping_out: bool) -> dict[int, Answer]:
        """Move a rank to `phase`, and refuse the calls that are still waiting in an earlier phase."""
        self.waiting.pop(rank, None)
        self.phases[rank] = phase
        self._latest_phase = max(phase, self._latest_phase)
        if dropping_out and rank not in self.dropouts:
            self.dropouts.append(rank)
        return self._refuse([waiter for waiter in self.waiting if self.phases[waiter] < phase])

    def _refuse(self, waiters: list[int]) -> dict[int, Answer]:
        """Answer each waiting rank with the ranks to blame, chosen from the living ranks in a later phase.

        Ranks that were not themselves refused are preferred. Among those, ranks that failed or skipped are preferred.
        """
        answers = {}
        for waiter in waiters:
            ahead = [rank for rank, phase in enumerate(self.phases) if phase > self.phases[waiter]]
            ahead = [rank for rank in ahead if rank not in self.dead]
            first = [rank for rank in ahead if rank not in self._refused] or ahead
            absent = [rank for rank in first if rank in self.dropouts] or first
            self._refused.add(waiter)
            answers[waiter] = Answer(self.waiting.pop(waiter).serial, [], absent)
        return answers
