"""Made-up runs on many hosts, for the tests and the benchmark."""

from results.synthetic import copies, machine, report

from pytest_gpucomm.calls.rounds import host_rounds
from pytest_gpucomm.evidence import Evidence, Exchange, Load
from pytest_gpucomm.plugin.controller.hosts import rank_records
from pytest_gpucomm.results.record import Result


def rank_evidence(hosts, gpus, is_bad, every_pair):
    """What each rank would send. `is_bad` gets both ends of an exchange, each a host's number and a GPU."""
    found = {rank: Evidence(nic=f"mlx5_{rank % gpus}:1") for rank in range(hosts * gpus)}
    for pairs in host_rounds(hosts, every_pair=every_pair):
        for src, dst in (way for pair in pairs for way in (pair, pair[::-1])):
            for gpu in range(gpus):
                bad, evidence = is_bad((src, gpu), (dst, gpu)), found[dst * gpus + gpu]
                size = 0 if bad else 1 << 24
                evidence.exchanges.append(Exchange(src * gpus + gpu, dst * gpus + gpu, size, "damaged" if bad else ""))
                evidence.bytes_verified += size
    return found


def paired(family, gpus, found):
    """Merge the ranks' evidence as pytest does."""
    whole = Evidence()
    for part in found.values():
        whole.add(part)
    failed = {each.dst for each in whole.exchanges if each.failure}
    return Result(
        id=f"gpucomm/test_{family}_hosts.py::TestHosts::test_pairs",
        family=family,
        outcome="failed" if failed else "passed",
        message="16 MiB wrong" if failed else "",
        bytes_verified=whole.bytes_verified,
        gpus=list(range(gpus)),
        checked_gpus=list(range(gpus)),
        ranks=rank_records(
            [f"gpu-{rank // gpus:03}" for rank in found],
            [rank % gpus for rank in found],
            [[rank % gpus] for rank in found],
            found,
            failed,
        ),
        exchanges=whole.exchanges,
    )


def run_of(results, known, gpus, **fields):
    first, *others = (machine(gpus, f"gpu-{number:03}") for number in range(known))
    return report(first, results=results, other_machines=others, **{"hosts": known} | fields)


def cluster(known, gpus=2, is_bad=lambda src, dst: False, every_pair=False, **fields):
    return run_of([paired("nccl", gpus, rank_evidence(known, gpus, is_bad, every_pair))], known, gpus, **fields)


def on_hosts(*numbers):
    return lambda src, dst: src[0] in numbers or dst[0] in numbers


def own_check(host, gpus=2, fault=lambda path: None):
    """The results of the check that a host makes of itself."""
    results = list(copies(machine(gpus, host), lambda path: int(fault(path) or 0) or None))
    for result in results:
        result.host = host
    return results


def loaded(hosts, gpus, rate_of=lambda end: 5e10, alone=()):
    """A test that kept all NICs full for 3 s with each peer. `alone` has the NICs that were then timed alone."""
    found = rank_evidence(hosts, gpus, on_hosts(), every_pair=False)
    for evidence in found.values():
        for each in evidence.exchanges:
            ends = divmod(each.src, gpus), divmod(each.dst, gpus)
            each.load = Load(round(3 * min(map(rate_of, ends))), 3.0)
            each.rate_alone = next((alone[end] for end in ends if end in alone), None)
    return paired("ucx", gpus, found)
