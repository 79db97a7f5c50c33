"""The report format.

Saved reports must open in every later release. An optional field may be added at any time. Any other change needs a new
format number, and a step in `migration.py`.
"""

from typing import Literal

from msgspec import Struct

from pytest_gpucomm.evidence import (
    Amount,
    ControlCounts,
    Count,
    Damage,
    Exchange,
    Factor,
    Finding,
    GpuNumber,
    LoadedLibrary,
    OverlapCounts,
    Path,
    RankRecord,
    RouteDetail,
    Variant,
)
from pytest_gpucomm.families import FAMILY_NAMES
from pytest_gpucomm.machine.health import ErrorCount
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.race_record import RaceSearch

FORMAT = 2
# the columns of the summary's matrix; users' suites come after these
COLUMNS = ("p2p copy", "push", "pull", "tma", *FAMILY_NAMES)

Outcome = Literal["passed", "failed", "skipped", "xfailed"]
Verdict = Literal["pass", "fail", "unverified"]
ProblemSeverity = Literal["fail", "unverified", "warning"]  # the worst first
Action = Literal["drain", "upgrade", "rerun", "investigate"]  # the most urgent first


class Problem(Struct, omit_defaults=True):
    """One thing that is wrong with a run, as data. `render/problems.py` has a sentence for each kind.

    A problem of severity `fail` or `unverified` gives the run that verdict. A `warning` leaves the verdict alone.
    """

    kind: str
    severity: ProblemSeverity
    action: Action  # what an operator should do with the node
    facts: dict[str, Factor] = {}  # the figures and names that this kind of problem needs
    hosts: list[str] = []  # only in a run on several hosts
    gpus: list[int] = []
    links: list[tuple[int | None, int | None]] = []  # each a source and a destination, where None is the host
    nic: str = ""
    tests: list[str] = []


class Remedy(Struct):
    """Settings under which a failed test passed in enough reruns to rule out chance."""

    settings: dict[str, str]
    passed: int
    tried: int
    changes: list[str] = []  # how the routes and the rate differ under these settings
    overridden: list[str] = []  # the variables in `settings` that the test also sets itself


class Attempt(Struct):
    """Other settings that triage tried."""

    settings: dict[str, str]
    passed: int
    tried: int
    outcome: str  # of the last run: passed, failed, failed in another way, skipped, timed out or verified less


class Triage(Struct):
    """How often a failed test failed again in fresh processes, and which other settings were tried."""

    failed: int
    tried: int
    attempts: list[Attempt] = []
    ended: str = ""  # why the search was cut short
    other_failures: list[str] = []  # one line for each repeat that failed with a different diagnosis


class Result(Struct, kw_only=True):
    """The outcome of one test, and the evidence that the test gathered."""

    id: str
    family: str  # the name of a built-in family, or "user"
    outcome: Outcome
    factors: dict[str, Factor] = {}  # the test's parameters, `ranks`, and for a pair `src`, `dst` and `link`
    bytes_verified: Count = 0
    bytes_unproved: Count = 0  # These bytes passed a check, but may have been there before any transfer.
    transfers: Count = 0
    bandwidth: Amount | None = None  # bytes a second: the best of `paths`
    bus_bandwidth: Amount | None = None  # bytes a second, as nccl-tests defines it for the test's collective
    findings: list[Finding] = []  # the findings of the largest failed check in `damage`
    damage: list[Damage] = []
    damage_expected: bool = False  # true if `pytest.raises` expected all the damage
    paths: list[Path] = []
    gpus: list[int] = []  # the GPUs that the test was given
    checked_gpus: list[int] = []  # the GPUs in whose memory the test verified bytes
    started: list[str] = []  # the libraries that its fixtures started, such as "ucx"
    uses: list[str] = []  # the conditions that its fixtures and `gpu_requires` markers imply, such as "ucx"
    loopback: bool = False  # both ends were on one GPU
    routes: dict[str, str] = {}
    route_details: list[RouteDetail] = []
    libraries: list[LoadedLibrary] = []  # Two entries with the same name mean that ranks loaded different copies.
    control: ControlCounts | None = None
    overlap: OverlapCounts | None = None
    sizes_left_out: list[Count] = []
    untested: list[str] = []  # what the promises of a user's suite leave out, such as "stream order"
    notes: list[str] = []
    injected: int = 0
    faults: list[str] = []  # the faults in the report's `inject` that damaged a transfer of this test
    duration: Amount = 0.0
    began: bool = False  # The test started, on ranks or in pytest, although it may then have skipped.
    rounds: Count = 0  # the number of times that the test ran on ranks, which exceeds 1 in a soak
    message: str = ""  # why it failed, skipped or xfailed
    raised_at: str = ""  # the file and line of a failure's exception
    output: str = ""  # the head and tail of a failed test's output
    advice: list[str] = []  # the doctor's diagnosis of that output
    process_failure: str = ""  # why the failure says nothing about a GPU or a link
    timed_out: bool = False
    variant: Variant = {}  # the variant of the transfers that an error, a crash or a hang interrupted
    replay: str = ""  # the command that repeats a failure
    ranks: list[RankRecord] = []  # by rank, under a launcher
    exchanges: list[Exchange] = []  # what each rank sent to other hosts, in a test between pairs of hosts
    suspects: list[str] = []  # the libraries that a failed test used, such as "ucx"
    races: RaceSearch | None = None
    triage: Triage | None = None
    remedies: list[Remedy] = []
    overridden: list[str] = []  # in a trial of triage, the test's own variables that the trial replaced
    host: str = ""  # where the test ran, if it is part of one host's self-check in a cluster
    # In a large cluster, the similar tests of a host with no failure are merged into one result. This is their number.
    tests: Count = 1
    suite: str = ""  # the `name` of a user's TransportSuite or CollectiveSuite

    @property
    def function(self) -> str:
        """The test's id without its parameters."""
        return self.id.partition("[")[0]

    @property
    def has_race(self) -> bool:
        return bool(self.races and self.races.found)

    @property
    def column(self) -> str:
        """The name under which the result is shown and grouped: the name of its suite, or else of its family."""
        return f"user's {self.suite}" if self.suite in COLUMNS else self.suite or self.family


class Cause(Struct):
    """Factor values that set a group of failures apart from every pass."""

    factors: dict[str, Factor]
    failures: int
    sentence: str


class LinkTotal(Struct, kw_only=True):
    """One direction of one link. An end that is `None` is the host.

    The record has the results of the tests that saturated the link, and its rate while all other links were idle.
    """

    host: str = ""  # only in a run on several hosts
    src: GpuNumber | None
    dst: GpuNumber | None
    link: str
    library: str = ""  # only in `library_links`: the column of the tests, such as "nccl"
    bytes_checked: Count = 0
    rate: Amount | None = None  # bytes a second under that load
    errors: Count = 0  # damaged transfers
    wrong_bytes: Count = 0
    bit_error_bound: Amount | None = None  # at 95% confidence; only for a link on which no test found damage
    bandwidth_alone: Amount | None = None


class NicTotal(Struct, kw_only=True):
    """One NIC's results in the tests that saturated the network."""

    host: str
    nic: str
    bytes_sent: Count = 0
    bytes_received: Count = 0
    rate: Amount | None = None  # bytes a second in each direction, with its fastest peer
    errors: Count = 0  # damaged messages that it sent or received
    bit_error_bound: Amount | None = None  # at 95% confidence, for the direction that carried less


class SlowPart(Struct):
    """A link that is much slower than similar links, measured while all other links are idle.

    If every link from a GPU or every link to a GPU is that slow, the record names the GPU.
    """

    gpu: int | None
    links: list[tuple[int | None, int | None]]
    bandwidth: float
    usual: float
    sentence: str
    host: str = ""  # only in a run on several hosts


class Report(Struct, kw_only=True):
    """The record of one run.

    `verdict`, `reasons`, `problems`, `pattern`, `causes`, `links`, `library_links`, `nics` and `slow` are derived from
    the other fields, for programs that read the JSON. Our commands judge the evidence again, so they agree about a
    report of any release.
    """

    format: int = FORMAT
    version: str = ""  # of pytest-gpucomm
    started: str = ""  # ISO 8601, UTC
    duration: Amount = 0.0
    simulated: bool
    verdict: Verdict
    reasons: list[str] = []  # why the verdict is not a pass
    problems: list[Problem] = []
    observed: list[Problem] = []  # problems that cannot be derived from the other fields, such as a crashed worker
    level: str = "standard"
    seed: int = 0
    require: list[str] = []  # the conditions in force; ["none"] lets an unverified run exit 0
    inject: str | None = None
    known_bad: list[str] = []
    soak_seconds: Amount = 0.0  # the time that --gpucomm-soak asked for
    soak_passes: Count = 0  # the smallest number of repetitions of any test that passed
    search_races: bool = False  # whether --gpucomm-races was given
    interrupted: bool = False
    machine: Topology
    other_machines: list[Topology] = []  # further hosts, under a launcher
    hosts: Count = 1  # how many hosts the launcher should reach
    errors: list[ErrorCount] = []  # what the GPUs and the RDMA ports reported during the run
    xids_unwatched: list[int] = []  # the GPUs whose Xids, if there were any, may be missing from `errors`
    hosts_unwatched: list[str] = []  # the hosts in `other_machines` that have such a GPU
    pattern: dict[str, Factor] = {}  # the factors of the first of `causes`
    causes: list[Cause] = []
    links: list[LinkTotal] = []
    library_links: list[LinkTotal] = []  # what each library carried in `test_sustained`
    nics: list[NicTotal] = []
    slow: list[SlowPart] = []
    results: list[Result]
