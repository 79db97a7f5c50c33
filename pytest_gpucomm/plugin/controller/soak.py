"""Divides the time of `--gpucomm-soak` among the tests.

Each test gets one continuous share of the time, and repeats with new seeds until the share is used. A test therefore
still has one result, and keeps its rank processes between passes.

The tests that saturate links split a reserved part of the soak. The P2P tests get half of that part, since only they
load all links at once. The other families, such as NCCL, get equal parts of the rest, however many tests they have.
Each test that does not saturate links gets an equal share of the unreserved time that remains when it starts.
"""

import time
from collections import Counter
from collections.abc import Iterator

import pytest
from msgspec.structs import replace

from pytest_gpucomm.evidence import Evidence
from pytest_gpucomm.plugin.collect.builtin import family
from pytest_gpucomm.plugin.controller.progress import write_progress
from pytest_gpucomm.plugin.settings import SEEDS
from pytest_gpucomm.ranks.job import Job
from pytest_gpucomm.suite.selection import Rules
from pytest_gpucomm.units import counted, rounded_size

# The fraction of the soak that this process uses. In a cluster check, the hosts' own checks use the rest.
SOAK_SHARE = pytest.StashKey[float]()

_MOST_SECONDS_BETWEEN_LINES = 30
_SATURATING_PART = 0.9  # of the soak, for the tests that saturate links
_NEGLIGIBLE_PART = 0.05
LONGEST_PASS = 10  # seconds; an interrupted run loses what its last pass verified
_SHORTEST_PASS = 0.2  # seconds; a shorter pass would be all setup


def saturates_links(item: pytest.Item) -> bool:
    return Rules.of(item).saturates


class Soak:
    def __init__(self, config: pytest.Config, seconds: float, tests: list[pytest.Item], workers: int) -> None:
        self.config = config
        seconds *= config.stash.get(SOAK_SHARE, 1)
        self.seconds = seconds
        self.end = time.monotonic() + seconds
        saturating = Counter(map(family, filter(saturates_links, tests)))
        others = len(tests) - saturating.total()
        # The saturating tests get their time even if the others overrun. They hold every GPU, so they run in turn.
        self.reserved = seconds * (_SATURATING_PART if others else 1) if saturating else 0
        weights = {name: max(len(saturating) - 1, 1) if name == "p2p" else 1 for name in saturating}
        unit = self.reserved / max(sum(weights.values()), 1)
        self.shares = {name: unit * weights[name] / count for name, count in saturating.items()}  # of one test
        self.tests_left = others / workers

    def rest(self, tests: list[pytest.Item]) -> "Soak | None":
        """Return a soak of `tests` for the time that is left, or None if that time is negligible."""
        left = self.end - time.monotonic()
        return Soak(self.config, left, tests, workers=1) if left > _NEGLIGIBLE_PART * self.seconds else None

    def jobs(self, item: pytest.Item, job: Job, evidence: Evidence, *, last: bool) -> Iterator[Job]:
        """Yield `job` at least once, then with new seeds until its share is used."""
        now = time.monotonic()
        if saturating := saturates_links(item):
            self.reserved -= (share := self.shares[family(item)])
            stop = now + share
        else:
            stop = now + (self.end - now - self.reserved) / max(self.tests_left, 1)
            self.tests_left -= 1
        stop = max(stop, self.end) if last else stop
        while True:
            if saturating:
                job = replace(job, soak_seconds=max(0, min(stop - time.monotonic(), LONGEST_PASS, job.timeout / 4)))
            yield job
            if time.monotonic() >= stop - _SHORTEST_PASS * saturating:
                return
            if progress := self.config.stash.get(PROGRESS, None):
                progress.show(evidence)
            job = replace(job, seed=(job.seed + 1) % SEEDS)


class SoakProgress:
    def __init__(self, config: pytest.Config, seconds: float) -> None:
        self.config, self.seconds = config, seconds
        self.started = self.shown = time.monotonic()
        self.transfers = self.bytes_verified = self.failures = 0

    def show(self, running: Evidence) -> None:
        now = time.monotonic()
        if now - self.shown >= min(self.seconds / 10, _MOST_SECONDS_BETWEEN_LINES):
            self.shown = now
            write_progress(
                self.config,
                f"soak: {now - self.started:,.0f} s of {self.seconds:,.0f} s, "
                f"{rounded_size(self.bytes_verified + running.bytes_verified)} verified in "
                f"{counted(self.transfers + running.transfers, 'transfer')}, {counted(self.failures, 'failure')}",
            )


PROGRESS = pytest.StashKey[SoakProgress]()
