"""Finds the hosts, NICs and rails to blame for the failures of tests between hosts.

The best evidence is the exchanges between two ranks, because a part is shown to be bad only if its peers work with
other parts. Each rank's record says which rail the rank is on. The rules apply in this order:

1. A rail is blamed if pairs of hosts fail on it and pass on another rail, unless one host explains all those pairs.

2. A host is blamed if it fails with two peers, and one of those peers works with another host. Failures that this
leaves unexplained are examined in the same way on each rail alone.

3. A test without a failed exchange blames the hosts whose ranks never connected, stalled or crashed, provided that the
ranks of other hosts did not.

Any other test that failed on a blamed host is attributed to that host. A failed test is also attributed to any of its
hosts whose self-check failed.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from pytest_gpucomm.evidence import Factor, RankRecord
from pytest_gpucomm.families import USER
from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.lines import grouped, some
from pytest_gpucomm.results.record import Cause, Report, Result
from pytest_gpucomm.units import counted

HostPair = tuple[str, str]  # in order of name


class BadHosts(NamedTuple):
    causes: list[Cause]
    hosts: list[str]  # those that the causes name
    explained: list[Result]

    def joined(self, other: "BadHosts") -> "BadHosts":
        explained = {id(result): result for result in (*self.explained, *other.explained)}
        return BadHosts(self.causes + other.causes, self.hosts + other.hosts, list(explained.values()))


class _Meeting(NamedTuple):
    """One direction of an exchange that passed or failed."""

    test: int  # the test's position among the tests with a failed exchange
    pair: HostPair
    ranks: tuple[RankRecord, RankRecord]
    rail: int
    failure: str


def find_bad_hosts(report: Report) -> BadHosts:
    """Explain the failed tests that ran under the launcher. Failures in self-checks are explained separately."""
    failed = [result for result in having(report, "failed") if not result.host]
    self_failed = {result.host for result in having(report, "failed") if result.host}
    found = _from_exchanges(failed, self_failed).joined(_from_absent_hosts(report, failed))
    explained = set(map(id, found.explained))
    return found.joined(_from_single_tests([result for result in failed if id(result) not in explained]))


def suspects(report: Report) -> tuple[list[str], list[str]]:
    """Return the hosts and the rails that a run's failed tests are attributed to. Either list may be empty."""
    found = find_bad_hosts(report)
    hosts = dict.fromkeys([*(result.host for result in having(report, "failed") if result.host), *found.hosts])
    explained = set(map(id, found.explained))
    for result in having(report, "failed"):
        if id(result) not in explained and not (result.process_failure and len(_hosts(result)) > 1):
            # Damage shows at the receiver, so of two hosts either may be at fault.
            failing = [rank.host for rank in result.ranks if rank.failed] if len(_hosts(result)) > 2 else []
            hosts |= dict.fromkeys(failing or _hosts(result))
    return list(hosts), [str(cause.factors["rail"]) for cause in found.causes if "rail" in cause.factors]


def _from_exchanges(failed: list[Result], self_failed: set[str]) -> BadHosts:
    """Blame rails and hosts for failed exchanges (rules 1 and 2)."""
    paired = [result for result in failed if any(each.failure for each in result.exchanges)]
    meetings = [each for number, result in enumerate(paired) for each in _meetings(number, result)]
    causes, on_rails, meetings = _bad_rails(meetings, self_failed)
    behind_a_bad_rail = [result for result in failed if len(_hosts(result)) > 1] if causes else []

    named, rest = _blamed_hosts(meetings)
    for on_rail in grouped(meetings, lambda each: each.rail).values() if rest else ():
        named = _blamed_hosts(on_rail)[0] | named
    for host, partners in named.items():
        factors, words = _narrowed(host, [each for each in meetings if named.keys() & each.pair == {host}])
        sentence = f"{words} failed in its exchanges with {some(sorted(partners))}."
        causes.append(Cause(factors, len(_ran_on(failed, [host])), sentence))
    rest = [pair for pair in rest if self_failed.union(named).isdisjoint(pair)]
    unclear = sorted({host for pair in rest for host in pair})
    if rest:
        pairs = some((f"{a} with {b}" for a, b in rest), 6)
        sentence = f"{counted(len(rest), 'pair')} of hosts failed, and no one host is to blame: {pairs}."
        causes.append(Cause({}, len(_ran_on(paired, unclear)), sentence))
    explained = [*paired, *_ran_on(failed, [*named, *self_failed]), *behind_a_bad_rail]
    return BadHosts(causes, [*on_rails, *named, *unclear], explained)


def _from_absent_hosts(report: Report, failed: list[Result]) -> BadHosts:
    """Blame the hosts whose ranks never connected (rule 3)."""
    absent = [host for each in report.observed if each.kind == "hosts_never_connected" for host in each.hosts]
    never_ran = [result for result in failed if result.process_failure and not result.ranks]
    if not (absent and never_ran):
        return BadHosts([], [], [])
    sentence = f"{counted(len(never_ran), 'test')} failed because ranks on {some(absent, 6)} did not start."
    cause = Cause({"host": absent[0]} if len(absent) == 1 else {}, len(never_ran), sentence)
    return BadHosts([cause], absent, never_ran)


def _from_single_tests(failed: list[Result]) -> BadHosts:
    """Blame the hosts whose ranks stalled, crashed or failed while the other hosts did not (rule 3)."""
    found = BadHosts([], [], [])
    for culprits, results in grouped(failed, _culprits).items():
        if culprits:
            found = found.joined(BadHosts([culprits.cause(len(results))], list(culprits.hosts), results))
    return found


def _hosts(result: Result) -> list[str]:
    return list(dict.fromkeys(rank.host for rank in result.ranks))


def _ran_on(results: list[Result], hosts: Collection[str]) -> list[Result]:
    return [result for result in results if not set(hosts).isdisjoint(_hosts(result))]


def _meetings(number: int, result: Result) -> Iterator[_Meeting]:
    for each in result.exchanges:
        if each.failure or each.bytes_verified:
            src, dst = result.ranks[each.src], result.ranks[each.dst]
            pair = min(src.host, dst.host), max(src.host, dst.host)
            yield _Meeting(number, pair, (src, dst), dst.rail, each.failure)


def _blamed_hosts(meetings: list[_Meeting]) -> tuple[dict[str, set[str]], list[HostPair]]:
    """Apply rule 2. Return each blamed host with the peers that it failed with, and the unexplained failed pairs."""
    bad = {each.pair for each in meetings if each.failure}
    sound = {host for each in meetings if each.pair not in bad for host in each.pair}
    partners = defaultdict(set)
    for a, b in bad:
        partners[a].add(b)
        partners[b].add(a)
    named: dict[str, set[str]] = {}
    for host in sorted(partners, key=lambda host: (-len(partners[host]), host)):
        others = partners[host].difference(named)
        if len(others) >= 2 and others & sound:
            named[host] = partners[host]
    return named, sorted(pair for pair in bad if not named.keys() & pair)


def _bad_rails(meetings: list[_Meeting], self_failed: set[str]) -> tuple[list[Cause], list[str], list[_Meeting]]:
    """Apply rule 1. Return its causes, the hosts that it suspects, and the meetings that it leaves unexplained."""
    # If a host's self-check failed, its GPU may have caused the damage, which is then no evidence against the rail.
    telling = [each for each in meetings if each.failure != "damaged" or self_failed.isdisjoint(each.pair)]
    failing = {(each.test, each.pair, each.rail) for each in telling if each.failure}
    works = {
        (each.test, each.pair)
        for each in meetings
        if (each.test, each.pair, each.rail) not in failing and not each.failure
    }
    # A pair that fails on every rail says nothing about any one of them.
    on_rails = grouped((each for each in telling if (each.test, each.pair) in works), lambda each: each.rail)
    everyone = {host for each in meetings for host in each.pair}
    causes, suspected = [], []
    explained: set[tuple[int, HostPair]] = set()
    for rail, own in sorted(on_rails.items()):
        named, rest = _blamed_hosts(own)
        if len(named) < 2 and not rest:
            continue
        bad = [each for each in own if each.failure]
        pairs = {each.pair for each in bad}
        involved = {host for pair in pairs for host in pair}
        cut_off = involved - {host for each in own if each.pair not in pairs for host in each.pair}
        is_whole = cut_off == everyone and len(everyone) > 2
        # A cut between two switches involves many hosts, and none of them is to blame.
        covers_all = all(cut_off.intersection(pair) for pair in pairs)
        hosts = sorted(cut_off if covers_all else involved)
        nics = Counter(rank.nic for each in bad for rank in each.ranks if rank.nic)
        name = nics.most_common(1)[0][0] if nics else f"of local rank {rail}"
        where = f"all {len(hosts):,} hosts" if is_whole else some(hosts, 6)
        sentence = f"Rail {name} failed on {where}, while another rail passed: check its switches, then its cables."
        causes.append(Cause({"rail": name if nics else rail}, len({each.test for each in bad}), sentence))
        suspected += hosts if not is_whole and (covers_all or len(pairs) == 1) else []
        explained |= {(rail, pair) for pair in pairs}
    # If a library does not report its NIC, any of its ranks may have used the bad rail.
    cut_pairs = {pair for _, pair in explained}
    left = [
        each
        for each in meetings
        if (each.rail, each.pair) not in explained and not (each.failure and each.pair in cut_pairs and not _nics(each))
    ]
    return causes, suspected, left


def _nics(meeting: _Meeting) -> list[str]:
    return [rank.nic for rank in meeting.ranks if rank.nic]


def _narrowed(host: str, meetings: list[_Meeting]) -> tuple[dict[str, Factor], str]:
    """Return the factors and the phrase that name a blamed host.

    If only one of the host's NICs or GPUs failed while another passed, that NIC or GPU is named too.
    """
    ends = [(each.failure, rank) for each in meetings for rank in each.ranks if rank.host == host]
    if any(failure and rank.nic for failure, rank in ends):  # Ignore ranks whose NIC is unknown.
        ends = [(failure, rank) for failure, rank in ends if rank.nic]
    failing = {(rank.nic, rank.gpus[0] if rank.gpus else None) for failure, rank in ends if failure}
    passing = {(rank.nic, rank.gpus[0] if rank.gpus else None) for failure, rank in ends if not failure}
    factors: dict[str, Factor] = {"host": host}
    nics, gpus = {nic for nic, _ in failing}, {gpu for _, gpu in failing} - {None}
    nic, gpu = next(iter(nics), ""), next(iter(gpus), None)
    one_gpu = len(gpus) == 1 and any(other not in (gpu, None) for _, other in passing)
    nic_works = any(each == nic and other not in (*gpus, None) for each, other in passing)
    if len(nics) == 1 and nic and not nic_works and any(other not in (nic, "") for other, _ in passing):
        return factors | {"nic": nic}, f"NIC {nic} of host {host}" + (f", or GPU {gpu} behind it," if one_gpu else "")
    if one_gpu:
        return factors | {"gpu": gpu}, f"GPU {gpu} of host {host}"
    return factors, f"Host {host}"


class _Culprits(NamedTuple):
    """The hosts that one failed test singles out by rule 3."""

    hosts: tuple[str, ...]
    verb: str
    gpu: int | None = None
    advice: str = ""

    def cause(self, tests: int) -> Cause:
        factors: dict[str, Factor] = {"host": self.hosts[0]} if len(self.hosts) == 1 else {}
        who = f"ranks of {'host' if factors else 'hosts'} {some(self.hosts, 6)}"
        if self.gpu is not None:
            factors["gpu"], who = self.gpu, f"GPU {self.gpu} of host {self.hosts[0]}"
        sentence = f"In {counted(tests, 'test')} on several hosts, only {who} {self.verb}{self.advice}."
        return Cause(factors, tests, sentence)


def _culprits(result: Result) -> _Culprits | None:
    hosts = _hosts(result)
    if result.family == USER:  # A user's test may assert, exit or sleep on one rank.
        return None
    crashed, stalled = ([rank for rank in result.ranks if getattr(rank, state)] for state in ("crashed", "stalled"))
    failed = [rank for rank in result.ranks if rank.failed]
    # The ranks of a P2P test check only their own GPUs. In other tests, a failure may show up on a healthy peer.
    is_own = result.family == "p2p"
    is_lone_error = len(hosts) > 2 and not (result.damage or result.process_failure)
    if crashed or stalled:
        ranks, verb = (crashed, "crashed") if crashed else (stalled, "hung at start-up")
    elif is_own or (is_lone_error and len({rank.host for rank in failed}) == 1):
        ranks, verb = failed, "failed"
    else:
        return None
    named = tuple(sorted({rank.host for rank in ranks}))
    gpu = ranks[0].gpus[0] if is_own and len(ranks) == 1 and ranks[0].gpus else None
    advice = ": leave that host out of the launcher" if stalled and not crashed else ""
    return _Culprits(named, verb, gpu, advice) if 0 < len(named) < len(hosts) else None
