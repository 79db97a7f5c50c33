"""One test as its ranks are asked to run it."""

from msgspec import Struct

from pytest_gpucomm.races.messages import Rerun

MAX_RANKS = 1024

Address = tuple[str, tuple[str, ...]]  # a test's file, and the names from there down to the test


class Job(Struct):
    nodeid: str
    address: Address
    size: int
    seed: int  # the run's seed, or that of this pass of a soak
    timeout: float
    family: str
    libraries: list[str]  # the families whose libraries its fixtures start
    collective: bool  # one of those libraries is collective
    env: dict[str, str]
    fresh: bool
    may_die: list[int] = []
    rails: dict[str, list[int]] = {}  # by host, the rail of each rank there; empty if the launcher places the ranks
    gpus: list[int] = []  # local rank `r` uses `gpus[r % len(gpus)]`; empty if the test uses no GPU
    leases: list[int] = []  # every GPU that the test may touch
    left_out: list[str] = []  # the known-bad hosts, for a test that goes on without them
    soak_seconds: float | None = None  # how long this pass of a soak lasts, for a test that saturates links
    finished_scopes: int = 1  # how many nodes, from the test upwards, the next test does not share
    rerun: Rerun | None = None  # what to delay, if the test is being run again in a search for races
    repetition: int = 0  # Each rerun has its own number, which changes the data of the payloads but not their seed.
