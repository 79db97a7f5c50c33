"""Parametrises tests over pairs of GPUs, NIC ports and numbers of ranks."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import pytest

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.machine.conditions import Condition, parse_conditions, qualifying_gpus, qualifying_pairs
from pytest_gpucomm.machine.known_bad import for_host, names_any
from pytest_gpucomm.machine.nics import gpu_count, nearest_gpus
from pytest_gpucomm.machine.reach import can_join
from pytest_gpucomm.machine.selection import Pair, covering_pairs
from pytest_gpucomm.machine.topology import Port
from pytest_gpucomm.machine.vocabulary import LINK_LAYERS
from pytest_gpucomm.plugin.collect.builtin import BuiltinModule
from pytest_gpucomm.plugin.collect.needs import RANKS_PARAMETER, Needs
from pytest_gpucomm.plugin.machine import topology
from pytest_gpucomm.plugin.settings import settings
from pytest_gpucomm.suite.selection import Rules

MOST_GPUS_FOR_EVERY_PAIR = 16  # The 5,112 pairs of 72 GPUs would make over 300,000 built-in tests.


class _Wanted(NamedTuple):
    """A cache key: tests with equal keys get the same pairs."""

    conditions: tuple[Condition, ...]
    families: tuple[str, ...]
    few: bool


_PAIRS = pytest.StashKey[dict[_Wanted, list[Pair]]]()


def parametrize(metafunc: pytest.Metafunc) -> None:
    try:
        needs = Needs(metafunc.definition)
    except BadInput:
        return  # Raising here would cause a collection error. `check_markers` reports a usage error instead.
    config = metafunc.config
    if needs.rules.ports:
        _parametrize_ports(metafunc, *needs.rules.ports, paired=needs.takes_pair)
    elif needs.takes_pair and not _chooses_its_pairs(metafunc):
        few = _takes_few_pairs(metafunc, needs)
        key = _Wanted((*needs.links, *needs.of_own_gpus), tuple(needs.libraries), few)
        known = config.stash.setdefault(_PAIRS, {})
        if key not in known:
            known[key] = _pairs(config, needs, few)
        pairs: list[Pair | None] = [*known[key]] or [None]
        metafunc.parametrize("gpu_pair", pairs, indirect=True, ids=list(map(_pair_id, pairs)))
    if isinstance(needs.ranks.n, list):
        counts = _counts(config, needs.ranks.n)
        metafunc.fixturenames.append(RANKS_PARAMETER)
        metafunc.parametrize(RANKS_PARAMETER, counts.values(), ids=[f"{size}ranks" for size in counts])


def is_selected(item: pytest.Function) -> bool:
    """Return whether a test that has `Rules` exists in this run."""
    rules, run = Rules.of(item), settings(item.config)
    if run.level not in rules.levels and not (run.soak and "soak" in rules.levels):
        return False
    if (rules.between_hosts and run.hosts == 1) or (rules.idles and run.soak):
        return False
    if rules.searches_for_races and not _is_on_gpu_memory(item):
        return False
    return not rules.is_legal or _is_legal(item, rules.is_legal)


def _is_on_gpu_memory(item: pytest.Function) -> bool:
    with suppress(BadInput):  # `check_markers` reports it.
        return Needs(item).cuda_memory
    return True


def _is_legal(item: pytest.Function, legal: Callable[[Mapping[str, Any]], bool]) -> bool:
    """Apply the predicate of `only_where` to a test's parameters.

    If the test takes a pair or the run has several hosts, the predicate also gets the key `gpu_topology`.
    """
    params = item.callspec.params
    if "gpu_pair" not in params:
        is_detected = settings(item.config).hosts > 1
        return legal(params | {"gpu_topology": topology(item.config)} if is_detected else params)
    # If there is no pair, keep the test, so that it skips with a reason.
    return (not params["gpu_pair"] and "port" not in params) or legal(params | {"gpu_topology": topology(item.config)})


def _parametrize_ports(metafunc: pytest.Metafunc, mark: Callable[[Port], Any], gpus: int, *, paired: bool) -> None:
    cases = []
    for port in _required_ports(metafunc.config):
        nearest = nearest_gpus(topology(metafunc.config), port)[:gpus]
        pair = (nearest[0], nearest[-1]) if nearest else None
        cases.append(pytest.param(port, *[pair] * paired, marks=mark(port), id=port.name))
    pairs = ["gpu_pair"] * paired
    metafunc.parametrize(["port", *pairs], cases or [pytest.param(None, *[None] * paired)], indirect=pairs)


def _required_ports(config: pytest.Config) -> list[Port]:
    """Return the ports whose use the run must prove. On several hosts, only traffic between them may prove it."""
    run = settings(config)
    conditions = parse_conditions(*(text for text in run.require if text != "none"))
    names = {each.name for each in conditions if not each.negated and each.term.proof == "bytes_over_rdma"}
    if not names or run.hosts > 1 or run.sim:
        return []
    layers = {LINK_LAYERS[name] for name in names if name in LINK_LAYERS}
    ports = [port for port in topology(config).ports if port.link_layer in layers or (not layers and port.active)]
    # libfabric chooses among EFA's ports by itself, so a test for each port would repeat the same transfer.
    return [port for port in ports if not port.is_efa] + [port for port in ports if port.is_efa][:1]


def _takes_few_pairs(metafunc: pytest.Metafunc, needs: Needs) -> bool:
    level = settings(metafunc.config).level
    if level == "standard" and metafunc.definition.getparent(BuiltinModule):
        # With a collective library, each pair would need ranks of its own.
        return needs.collective or len(topology(metafunc.config).gpus) > MOST_GPUS_FOR_EVERY_PAIR
    return level == "quick"


def _chooses_its_pairs(metafunc: pytest.Metafunc) -> bool:
    for mark in metafunc.definition.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs.get("argnames", ())
        if "gpu_pair" in (names.replace(",", " ").split() if isinstance(names, str) else names):
            return True
    return False


def _pairs(config: pytest.Config, needs: Needs, few: bool) -> list[Pair]:
    machine, run = topology(config), settings(config)
    if machine.problem:
        return []
    # If no GPU qualifies, keep the tests, so that they skip with a reason.
    gpus = qualifying_gpus(needs.of_own_gpus, machine) or {gpu.index for gpu in machine.gpus}
    linked = qualifying_pairs(needs.links, machine)
    pairs = [pair for pair in linked if gpus.issuperset(pair) and can_join(machine, needs.families, *pair)]
    paired = {gpu for pair in pairs for gpu in pair}
    loopbacks = [] if needs.links else [(gpu, gpu) for gpu in sorted(gpus - paired)]
    if few:
        # A known-bad pair is kept so that it xfails, but it does not count towards the covering set.
        entries = for_host(run.known_bad, machine.hostname)
        bad = {pair for pair in pairs if names_any(entries, pair)}
        pairs = sorted([*covering_pairs(machine, (pair for pair in pairs if pair not in bad)), *bad])
    return pairs + loopbacks


def _pair_id(pair: Pair | None) -> str:
    if pair is None:
        return "no-pair"
    src, dst = pair
    return f"gpu{src}-loopback" if src == dst else f"gpu{src}-gpu{dst}"


def rank_count(config: pytest.Config, count: int | str) -> int:
    """Return the number of ranks that an argument of `gpu_ranks` stands for, if all hosts are alike."""
    if isinstance(count, int):
        return count
    machine = topology(config)
    if count == "gpus":
        return len(machine.gpus)
    return settings(config).hosts * max(gpu_count(machine), 1)


def _counts(config: pytest.Config, wanted: list[int | str]) -> dict[int | str, int | str]:
    """Return the distinct counts, by the number of ranks that each stands for."""
    counts: dict[int | str, int | str] = {count: count for count in wanted if isinstance(count, int)}
    if "gpus" in wanted and ((gpus := len(topology(config).gpus)) > 1 or not counts):
        counts.setdefault(gpus, "gpus")
    if "all" in wanted and ((everyone := rank_count(config, "all")) > 1 or not counts):
        counts.setdefault(everyone, "all")
    return counts
