"""What one test proved, gathered in the process that runs it. These types are part of the report format."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct, field
from msgspec.structs import astuple

from pytest_gpucomm.units import MiB, exact_size

Factor = str | int | float | bool | None
Variant = dict[str, str | int]  # how a transfer differed from its test's usual ones, such as {"gpu_memory": "pool"}
Kind = Literal["unwritten", "zeros", "stale", "foreign", "shifted", "bitflip", "garbage", "overrun", "underrun"]

# The variants that the built-in tests give their transfers, with the values of each factor.
VARIANT_FACTORS = {
    "gpu_memory": ["pool", "vmm"],
    "mapping": ["remapped"],
    "data": ["runs"],
    "caller": ["threads", "after_idle"],
    "graph": ["updated"],
}

MAX_DAMAGE_RECORDS = 8
MAX_GPUS = 256  # on one host
BANDWIDTH_MIN_SIZE = 4 * MiB  # smaller transfers measure latency

# A saved report whose numbers lie outside these bounds is refused as it is decoded.
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Offset = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Amount = Annotated[float, Meta(ge=0, le=1e24)]  # a rate or a duration
GpuNumber = Annotated[int, Meta(ge=0, lt=MAX_GPUS)]


class Finding(Struct, frozen=True, omit_defaults=True):
    """Bytes `start` to `stop` of a buffer are damaged. Guard damage lies before 0 or past the end."""

    kind: Kind
    start: Offset
    stop: Offset
    sentence: str
    round: int | None = None  # stale: the round that the bytes belong to
    sender: int | None = None  # foreign: the sender that they belong to
    source: int | None = None  # shifted: the payload offset that the byte at `start` belongs at
    bits: tuple[int, ...] = ()  # bitflip: positions within the payload's 64-bit words
    # garbage in a reduction's result: whether a known mistake, such as a rank that was left out, gives these values
    explained: bool | None = None


class Damage(Struct, kw_only=True, omit_defaults=True):
    """One failed check."""

    size: Count
    wrong_bytes: Count  # the count for the whole buffer, even if `findings` lists only the first ranges
    findings: list[Finding]
    where: str = ""  # such as "GPU 0 -> GPU 1 (SYS)"

    @property
    def extent(self) -> str:
        """How much is wrong, in words."""
        damaged = sum(each.stop - each.start for each in self.findings if 0 <= each.start < self.size)
        if damaged > self.wrong_bytes:  # one byte in 256 of a damaged range is right by chance
            return f"{exact_size(damaged)} wrong ({self.wrong_bytes:,} bytes differ)"
        return f"{exact_size(self.wrong_bytes)} wrong" if self.wrong_bytes else "written outside the buffer"


class Load(Struct):
    """What a path carried while a test saturated it with transfers."""

    bytes_checked: Count = 0  # in clean and damaged transfers
    seconds: Amount = 0.0
    errors: Count = 0  # damaged transfers
    wrong_bytes: Count = 0

    def __add__(self, other: "Load") -> "Load":
        return Load(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))


class Path(Struct, kw_only=True, omit_defaults=True):
    """A test's checked transfers from one GPU to another by one mechanism. `None` is host memory."""

    src: GpuNumber | None
    dst: GpuNumber | None
    via: str
    access: str | None = None  # the peer access state, seen from this path's `src`
    direct: bool = False  # kernel loads or stores crossed between two GPUs
    variant: Variant = {}  # A test has a separate path for each variant of its transfers.
    transfers: Count = 0
    bytes_verified: Count = 0
    largest_passed: Count | None = None
    smallest_failed: Count | None = None
    failed_checks: Count = 0  # For a test under load, `load.errors` has the full count.
    bandwidth: Amount | None = None  # bytes per second: the fastest blocking transfer of 4 MiB or more
    # bytes per second: the fastest copy with all other links idle, timed by CUDA events
    bandwidth_alone: Amount | None = None
    timed_twice: bool = False  # The link was slow, so it was timed again while no other program used its GPUs.
    load: Load | None = None

    @property
    def is_damaged(self) -> bool:
        return self.smallest_failed is not None


class Arrival(NamedTuple):
    """The path of a transfer into a buffer. `device/provenance.py` keeps it until the next check of those bytes."""

    src: int | None
    dst: int | None
    via: str
    access: str | None = None
    direct: bool = False
    seconds: float | None = None


class RouteDetail(Struct, frozen=True, omit_defaults=True):
    """The transport and the devices that carried one kind of operation, as the sending rank saw them."""

    what: str  # the operation, which is the route's key in `routes`
    transport: str
    devices: tuple[str, ...] = ()  # such as "mlx5_0:1"
    link_layers: tuple[str, ...] = ()  # of the RDMA ports among `devices`: InfiniBand or Ethernet
    staged: bool | None = None  # whether GPU data passed through host memory; None for host data, or if unknown
    traced: bool = False  # The route comes from another program's log, which does not prove that any bytes took it.


class LoadedLibrary(Struct, frozen=True, order=True):
    """A library that a rank loaded. It may be another copy than the one that was detected on the machine."""

    name: str  # ucx, nccl, nvshmem or torch
    version: str
    path: str


class ControlCounts(Struct):
    """How often an ordering test read stale data when its synchronisation was removed on purpose.

    If `stale` is 0, the test may be unable to detect a race.
    """

    trials: int = 0
    stale: int = 0


class OverlapCounts(Struct):
    """How often work that a test started together on several streams really overlapped.

    If `overlapped` is 0, concurrency was not tested.
    """

    trials: int = 0
    overlapped: int = 0


class RankRecord(Struct, kw_only=True, omit_defaults=True):
    """The host and GPUs of one rank under a launcher, and what the rank verified. GPU numbers are the host's own."""

    host: str
    rail: int = 0  # Ranks of different hosts exchange messages in pairs only if they are on the same rail.
    gpus: list[int] = []
    nic: str = ""  # the NIC that carried the rank's messages to other hosts, such as "mlx5_0:1"
    bytes_verified: int = 0
    verified_gpus: list[int] = []
    rdma: list[str] = []  # the conditions that the rank's sends satisfy: infiniband, roce or gpudirect_rdma
    ports: list[str] = []  # the RDMA ports that the rank's sends used
    failed: bool = False  # The rank failed by itself, and not because another rank left.
    crashed: bool = False  # It died by itself, and not because the launcher ended the job.
    stalled: bool = False  # At the deadline, the rank was still starting and was not waiting for another rank.


class Exchange(Struct, omit_defaults=True):
    """What one rank sent to a rank of another host. `src` and `dst` are positions in the result's `ranks`."""

    src: Count
    dst: Count
    bytes_verified: Count = 0
    failure: str = ""  # "damaged", "hung" or "broke"
    load: Load | None = None  # what was sent while the NICs of all hosts were saturated at once
    rate_alone: Amount | None = None  # bytes a second while only this pair of hosts used the rail


def summed_exchanges(exchanges: list[Exchange]) -> list[Exchange]:
    """Return one record for each direction between two ranks, with the sums of its records and its best rate."""
    sums: dict[tuple[int, int], Exchange] = {}
    for each in exchanges:
        whole = sums.setdefault((each.src, each.dst), Exchange(each.src, each.dst))
        whole.bytes_verified += each.bytes_verified
        whole.failure = whole.failure or each.failure
        whole.load = whole.load + each.load if whole.load and each.load else whole.load or each.load
        whole.rate_alone = max(filter(None, (whole.rate_alone, each.rate_alone)), default=None)
    return list(sums.values())


class Evidence(Struct):
    """What the checks of one test have found so far. Most fields are copied into the test's `Result`."""

    bytes_verified: int = 0
    bytes_unproved: int = 0  # These bytes passed a check, but may have been there before any transfer.
    transfers: int = 0
    paths: list[Path] = []
    checked_gpus: list[int] = []  # the GPUs in whose memory a check verified bytes
    damage: list[Damage] = []
    unexpected: list[Damage] = []  # the failed checks that no `pytest.raises` has expected
    control: ControlCounts | None = None
    overlap: OverlapCounts | None = None
    routes: dict[str, str] = {}  # what was sent ("put cuda") -> the transport that carried it ("cuda_ipc")
    route_details: list[RouteDetail] = []
    libraries: list[LoadedLibrary] = []
    sizes_left_out: list[int] = []
    untested: list[str] = []  # what a suite's promises leave out, such as "stream order"
    notes: list[str] = []  # labels that qualify the result
    settings: dict[str, str] = {}  # variables that a library added to the rank's environment
    overridden: list[str] = []  # the test's own variables that a trial of --gpucomm-triage replaced
    injected: int = 0  # transfers that --gpucomm-inject damaged
    faults: list[str] = []  # the injected faults that damaged those transfers
    nic: str = ""  # the NIC of this rank, as in `RankRecord`; `add` does not merge it
    exchanges: list[Exchange] = []
    bus_bandwidth: float | None = None  # of a collective under load, as measured by the slowest rank
    variant: Variant = {}  # the variant of the transfers that are now running; see `Ledger.variant`

    def path(self, arrival: Arrival, variant: Variant | None = None) -> Path:
        """Return the record of an arrival's path, creating it if needed. `variant` defaults to the current one."""
        variant = self.variant if variant is None else variant
        for path in self.paths:
            if (path.src, path.dst, path.via, path.access) == arrival[:4] and path.variant == variant:
                return path
        src, dst, via, access, direct, _ = arrival
        self.paths.append(Path(src=src, dst=dst, via=via, access=access, direct=direct, variant=variant))
        return self.paths[-1]

    def passed(self, size: int, arrival: Arrival | None) -> None:
        self.bytes_verified += size
        self.transfers += 1
        if arrival:
            path = self.path(arrival)
            path.transfers += 1
            path.bytes_verified += size
            path.largest_passed = max(size, path.largest_passed or 0)
            if arrival.seconds and size >= BANDWIDTH_MIN_SIZE:
                path.bandwidth = max(size / arrival.seconds, path.bandwidth or 0)

    def passed_many(self, sizes: list[int], arrival: Arrival | None) -> None:
        """Record one or more clean transfers on one path, without looking the path up for each of them."""
        largest, others = max(sizes), len(sizes) - 1
        self.passed(largest, arrival)
        for counts in (self, self.path(arrival)) if arrival else (self,):
            counts.transfers += others
            counts.bytes_verified += sum(sizes) - largest

    def count_overlap(self, overlapped: int, trials: int = 1) -> None:
        earlier = self.overlap or OverlapCounts()
        self.overlap = OverlapCounts(earlier.trials + trials, earlier.overlapped + overlapped)

    def failed(self, damage: Damage, *arrivals: Arrival) -> None:
        # Keep the first few records, which show the smallest failing size, and the record of the largest size.
        if len(self.damage) < MAX_DAMAGE_RECORDS or damage.size >= self.damage[-1].size:
            self.damage[MAX_DAMAGE_RECORDS - 1 :] = [damage]
        for arrival in arrivals:
            path = self.path(arrival)
            path.smallest_failed = min(damage.size, path.smallest_failed or damage.size)
            path.failed_checks += 1
        self.unexpected.append(damage)
        if self is ledger.current and len(self.unexpected) <= MAX_DAMAGE_RECORDS:
            ledger.announce()

    def checked_on(self, *gpus: int) -> None:
        if any(gpu not in self.checked_gpus for gpu in gpus):
            self.checked_gpus = sorted({*self.checked_gpus, *gpus})

    def damaged_by(self, fault: str) -> None:
        self.injected += 1
        self.faults = sorted({*self.faults, fault})

    def route(self, what: str, transport: str) -> None:
        """Record what carried an operation. Every distinct transport is kept, so that one rank on TCP shows."""
        if (known := self.routes.get(what, transport)) != transport:
            transport = " and ".join(sorted({*known.split(" and "), *transport.split(" and ")}))
        self.routes[what] = transport

    def took(self, *details: RouteDetail) -> None:
        self.route_details = list(dict.fromkeys([*self.route_details, *details]))

    def loaded(self, *libraries: LoadedLibrary) -> None:
        self.libraries = sorted({*self.libraries, *libraries})

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def add(self, other: "Evidence") -> None:
        """Merge in the evidence of another rank, or of another repetition of the test."""
        self.bytes_verified += other.bytes_verified
        self.bytes_unproved += other.bytes_unproved
        self.transfers += other.transfers
        self.injected += other.injected
        self.exchanges += other.exchanges
        self.bus_bandwidth = min(filter(None, (self.bus_bandwidth, other.bus_bandwidth)), default=None)
        self.variant = self.variant or other.variant
        self.faults = sorted({*self.faults, *other.faults})
        self.damage = (self.damage + other.damage)[:MAX_DAMAGE_RECORDS]
        self.unexpected = (self.unexpected + other.unexpected)[:MAX_DAMAGE_RECORDS]
        self.overridden = sorted({*self.overridden, *other.overridden})
        self.checked_on(*other.checked_gpus)
        for what, transport in other.routes.items():
            self.route(what, transport)
        self.took(*other.route_details)
        self.loaded(*other.libraries)
        self.settings |= other.settings
        self.sizes_left_out = sorted({*self.sizes_left_out, *other.sizes_left_out})
        self.untested = self.untested or other.untested
        self.notes = list(dict.fromkeys(self.notes + other.notes))
        if other.control:
            mine = self.control or ControlCounts()
            self.control = ControlCounts(mine.trials + other.control.trials, mine.stale + other.control.stale)
        if other.overlap:
            self.count_overlap(other.overlap.overlapped, other.overlap.trials)
        for theirs in other.paths:
            path = self.path(Arrival(theirs.src, theirs.dst, theirs.via, theirs.access, theirs.direct), theirs.variant)
            path.transfers += theirs.transfers
            path.failed_checks += theirs.failed_checks
            path.bytes_verified += theirs.bytes_verified
            path.largest_passed = max(filter(None, (path.largest_passed, theirs.largest_passed)), default=None)
            path.smallest_failed = min(filter(None, (path.smallest_failed, theirs.smallest_failed)), default=None)
            path.bandwidth = max(filter(None, (path.bandwidth, theirs.bandwidth)), default=None)
            path.bandwidth_alone = max(filter(None, (path.bandwidth_alone, theirs.bandwidth_alone)), default=None)
            path.timed_twice |= theirs.timed_twice
            if theirs.load:
                path.load = (path.load or Load()) + theirs.load


class Ledger(Struct):
    """Holds the evidence of the test that is running in this process."""

    current: Evidence = field(default_factory=Evidence)
    gpus: Callable[[], Collection[int]] | None = None  # Under pytest, returns the GPUs that a path may name.
    # Lets a rank report damage to pytest at once, in case the rank then crashes.
    on_damage: Callable[[Evidence], None] | None = None
    on_slow_step: Callable[[float], None] | None = None  # A rank asks pytest to move the deadline by these seconds.

    def take(self) -> Evidence:
        """Return the current evidence, and start an empty record."""
        taken, self.current = self.current, Evidence()
        return taken

    def announce(self) -> None:
        """Tell the listener, if there is one, that the test's unexpected damage or its variant has changed."""
        if self.on_damage:
            self.on_damage(self.current)

    @contextmanager
    def variant(self, **factors: str | int) -> Iterator[None]:
        """Record the checks of a `with` block under these additional factors.

        The factors are sent to the pytest process at once, and an exception leaves them in place. So an error, a crash
        or a hang in the block is attributed to the factors, just as damage is.
        """
        outer, self.current.variant = self.current.variant, self.current.variant | factors
        self.announce()
        yield
        self.current.variant = outer
        self.announce()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Discard the evidence of a `with` block, whose checks are meant to fail and say nothing about the test."""
        kept, listener, self.on_damage = self.take(), self.on_damage, None
        try:
            yield
        finally:
            self.current, self.on_damage = kept, listener


ledger = Ledger()
