"""The outcome of running a test (`Execution`), and its conversion to the `Result` in the report."""

import os
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import pytest

from pytest_gpucomm.evidence import Evidence, RankRecord, summed_exchanges
from pytest_gpucomm.families import FAMILIES, USER
from pytest_gpucomm.machine.releases import DRIVER, Effect, releases_on
from pytest_gpucomm.machine.topology import Topology
from pytest_gpucomm.plugin.collect.builtin import suite_name
from pytest_gpucomm.plugin.collect.recognition import RESULT
from pytest_gpucomm.plugin.controller.crashes import leave_late_result
from pytest_gpucomm.plugin.controller.messages import pack
from pytest_gpucomm.plugin.controller.planning import Plan
from pytest_gpucomm.plugin.controller.replay import replay_command
from pytest_gpucomm.plugin.machine import topology_if_known
from pytest_gpucomm.plugin.settings import Settings, settings
from pytest_gpucomm.race_record import RaceSearch, describe_search
from pytest_gpucomm.results.record import Outcome, Result
from pytest_gpucomm.transports.trial_settings import overridden

MAX_TEXT = 8000

_OTHERS_TIMEOUT = re.compile(r"\bTimeout")  # as in the errors of pytest-timeout and of subprocess

# What PyTorch's CPU build says when it is asked for a GPU, and what its CUDA build says where it finds none.
_TORCH_LACKS_CUDA = re.compile(
    r"Torch not compiled with CUDA enabled|'torch\._C' has no attribute '_cuda_|torch\.cuda\.\w+ requires CUDA support"
    r"|instantiate dummy base class|not linked with support for cuda|Found no NVIDIA driver|No CUDA GPUs are available"
)


@dataclass
class Execution:
    """The outcome of one test.

    In a soak, `reports`, `output` and `ranks` come from the first failing pass, or else from the last
    pass. `evidence` is summed over all passes.
    """

    seed: int
    reports: list[pytest.TestReport] = field(default_factory=list)  # one for each phase, and not yet logged
    failed_subtests: list[pytest.TestReport] = field(default_factory=list)  # of an inline test; pytest logs them
    evidence: Evidence = field(default_factory=Evidence)
    output: str = ""  # the head and tail of the ranks' native output
    passes: int = 0  # how many times the test ran on ranks
    process_failure: str = ""  # as in `Result`
    timed_out: bool = False  # The ranks reached their deadline.
    crashed: bool = False  # A rank died.
    sticky: bool = False  # A rank met a CUDA error after which it could no longer use CUDA.
    races: RaceSearch | None = None
    ranks: list[RankRecord] = field(default_factory=list)  # under a launcher
    started: float = field(default_factory=time.monotonic)

    def add_pass(self, latest: "Execution") -> None:
        if not any(report.failed for report in self.reports):
            self.seed, self.reports, self.output = latest.seed, latest.reports, latest.output
            self.ranks, self.crashed = latest.ranks, latest.crashed
        self.failed_subtests += latest.failed_subtests
        self.process_failure, self.timed_out = latest.process_failure, latest.timed_out
        self.sticky = latest.sticky
        self.races = latest.races or self.races
        self.evidence.add(latest.evidence)
        self.evidence.exchanges = summed_exchanges(self.evidence.exchanges)
        self.passes += 1


def attach_result(plan: Plan, execution: Execution) -> None:
    """Put the result on the teardown report, which carries it to the recorder and to JUnit."""
    config, result, teardown = plan.item.config, _result(plan, execution), execution.reports[-1]
    if config.getoption("xmlpath", None):
        properties = _junit_properties(result, settings(config), topology_if_known(config))
        teardown.user_properties = [*teardown.user_properties, *properties]
    setattr(teardown, RESULT, packed := pack((result, plan.position)))
    if result.damage or settings(config).soak:
        leave_late_result(config, plan.position, packed)


def crash_result(plan: Plan) -> str:
    """Return the packed result to record if the xdist worker dies during this test."""
    seed = settings(plan.item.config).seed
    result = _result(plan, Execution(seed))
    result.outcome, result.message = "failed", "the xdist worker died in this test"
    result.process_failure, result.replay = "an xdist worker died", replay_command(plan.item, seed)
    return pack((result, plan.position))


def _result(plan: Plan, execution: Execution) -> Result:
    evidence, needs, job = execution.evidence, plan.needs, plan.job
    outcome, message = _outcome(execution.failed_subtests + execution.reports)
    if len(plan.hosts) > 1:
        evidence.note(f"the ranks ran on {len(plan.hosts)} hosts, and GPU numbers count within each")
    if job:
        overridden(job.env, evidence)
    touched = {gpu for path in evidence.paths for gpu in (path.src, path.dst) if gpu is not None}
    gpus = sorted(touched.union(plan.bound_to or (job.gpus if job else [])))
    has_two_ends = bool(job and (needs.pair or job.size > 1) and len(plan.hosts) <= 1)
    largest = max(evidence.damage, key=lambda damage: damage.size, default=None)
    asked = needs.libraries + [each.name for each in needs.conditions + needs.implied if not each.negated]
    result = Result(
        id=plan.item.nodeid,
        family=plan.family,
        suite=suite_name(plan.item),
        outcome=outcome,
        factors=plan.factors,
        bytes_verified=evidence.bytes_verified,
        bytes_unproved=evidence.bytes_unproved,
        transfers=evidence.transfers,
        bandwidth=max((path.bandwidth for path in evidence.paths if path.bandwidth), default=None),
        bus_bandwidth=evidence.bus_bandwidth,
        findings=largest.findings if largest else [],
        damage=evidence.damage,
        damage_expected=bool(evidence.damage) and not evidence.unexpected,
        paths=evidence.paths,
        gpus=gpus,
        checked_gpus=evidence.checked_gpus,
        uses=sorted(set(asked)),
        started=needs.libraries,
        loopback=has_two_ends and len(gpus) == 1 and outcome != "skipped",
        routes=evidence.routes,
        route_details=evidence.route_details,
        libraries=evidence.libraries,
        control=evidence.control,
        overlap=evidence.overlap,
        sizes_left_out=evidence.sizes_left_out,
        untested=evidence.untested if plan.family == USER else [],
        notes=evidence.notes,
        injected=evidence.injected,
        faults=evidence.faults,
        ranks=execution.ranks,
        exchanges=evidence.exchanges,
        duration=time.monotonic() - execution.started,
        rounds=execution.passes,
        began=bool(execution.passes) or any(report.when == "call" for report in execution.reports),
        races=execution.races,
        overridden=evidence.overridden,
        message=_head_and_tail(message),
    )
    if outcome == "failed":
        output = execution.output or execution.reports[-1].capstdout + execution.reports[-1].capstderr
        result.output = _head_and_tail(output)
        result.raised_at = _raised_at(execution.failed_subtests + execution.reports)
        result.process_failure = "" if evidence.damage else execution.process_failure
        if result.has_race:
            result.process_failure = "the test has a race"
        result.timed_out = execution.timed_out or bool(_OTHERS_TIMEOUT.search(message.partition("\n")[0]))
        result.variant = evidence.variant
        result.replay = replay_command(plan.item, execution.seed)
        result.suspects = list(_suspects(plan, result))
        machine = topology_if_known(plan.item.config)
        result.advice = _advice(result, f"{output}\n{message}", execution, machine, is_on_host=needs.host_memory)
        if settings(plan.item.config).sim and not evidence.damage and _TORCH_LACKS_CUDA.search(message):
            result.process_failure = 'the simulator cannot run PyTorch\'s device="cuda" code'
            result.advice = ['Use CPU tensors here, or mark the test gpu_requires("hardware") to skip it.']
    return result


def _advice(failure: Result, output: str, execution: Execution, machine: Topology, *, is_on_host: bool) -> list[str]:
    from pytest_gpucomm.doctor import advise  # Only a failure needs its rules.

    used = [*failure.suspects, *([DRIVER] if failure.gpus else [])]
    return advise(
        output,
        machine.system,
        releases=releases_on(machine, failure.libraries, only=used),
        effect=_effect(failure, execution),
        context=" ".join([failure.id, *(gpu.name or "" for gpu in machine.gpus)]),
        on_gpus=bool(machine.gpus) and not is_on_host,
    )


def _effect(failure: Result, execution: Execution) -> Effect | None:
    """Return how a test failed, or None if a bug of a library cannot be the cause."""
    if failure.injected or failure.process_failure:
        return None
    return "wrong data" if failure.damage else "crash" if execution.crashed else "hang" if failure.timed_out else None


def _suspects(plan: Plan, failure: Result) -> Iterator[str]:
    """Yield the libraries that a failed test asked for, or that its output names, as when PyTorch loads NCCL."""
    for family in FAMILIES:
        if family.library and (
            family.name in (*failure.uses, *(library.name for library in failure.libraries))
            or not plan.needs.fixtures.keys().isdisjoint(family.fixtures)
            or re.search(rf"\b{family.library.title}\b", f"{failure.message}\n{failure.output}")
        ):
            yield family.name


def _outcome(reports: list[pytest.TestReport]) -> tuple[Outcome, str]:
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            return "failed", crash.message if crash else report.longreprtext
    phases = [report for report in reports if not hasattr(report, "context")]  # a subtest may skip on its own
    for report in phases:
        if report.skipped and hasattr(report, "wasxfail"):
            return "xfailed", report.wasxfail.removeprefix("reason: ")
        if report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple | list) else report.longreprtext
            return "skipped", reason.removeprefix("Skipped: ")
    if any(report.when == "call" for report in phases):
        return "passed", ""
    return "skipped", "the test was set up, but not called"


def _raised_at(reports: list[pytest.TestReport]) -> str:
    crash = getattr(next(report for report in reports if report.failed).longrepr, "reprcrash", None)
    return f"{os.path.basename(crash.path)}:{crash.lineno}" if crash else ""


def _head_and_tail(text: str) -> str:
    if len(text) <= MAX_TEXT:
        return text
    return f"{text[: MAX_TEXT // 2]}\n[{len(text) - MAX_TEXT:,} characters left out]\n{text[-MAX_TEXT // 2 :]}"


def _junit_properties(result: Result, run: Settings, machine: Topology) -> Iterator[tuple[str, object]]:
    facts: dict[str, object] = {
        "simulated": run.sim and f"SIMULATED {run.sim}",
        "inject": run.inject,
        "family": result.family,
        "suite": result.suite,
        "level": run.level,
        "seed": run.seed,
        **{f"factor.{name}": value for name, value in result.factors.items()},
        "gpus": ",".join(map(str, result.gpus)),
        "loopback": result.loopback or None,
        "bytes_verified": result.bytes_verified,
        "transfers": result.transfers,
        "bandwidth": result.bandwidth and round(result.bandwidth),
        **{f"route.{what}": transport for what, transport in result.routes.items()},
        "loaded": "; ".join(f"{each.name} {each.version} {each.path}" for each in result.libraries),
        "control": result.control and f"{result.control.stale} of {result.control.trials} stale",
        "overlap": result.overlap and f"{result.overlap.overlapped} of {result.overlap.trials} overlapped",
        "sizes_left_out": ",".join(map(str, result.sizes_left_out)),
        "findings": "; ".join(f"{each.kind} {each.start}..{each.stop}" for each in result.findings),
        "races": result.races and describe_search(result.races),
        "notes": "; ".join(result.notes),
        "advice": "; ".join(result.advice),
        "replay": result.replay,
        **{name: getattr(machine, name) for name in ("hostname", "driver", "cuda", "kernel", "iommu", "acs")},
        "gpu_models": "; ".join(dict.fromkeys(gpu.name for gpu in machine.gpus if gpu.name)),
        "vbios": "; ".join(dict.fromkeys(gpu.vbios for gpu in machine.gpus if gpu.vbios)),
        "libraries": "; ".join(f"{name} {version}" for name, version in machine.libraries.items()),
        "settings": "; ".join(f"{name}={value}" for name, value in machine.settings.items()),
    }
    return ((f"gpucomm.{name}", value) for name, value in facts.items() if value not in (None, ""))
