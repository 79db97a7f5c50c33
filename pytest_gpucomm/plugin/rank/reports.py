"""A rank's report as plain data, so that pytest imports none of the rank's libraries to read it."""

import re
from typing import Any

import pytest

from pytest_gpucomm.channel import PeerLeft
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.plugin.compat import STRICT_XPASS
from pytest_gpucomm.plugin.context import rank_context
from pytest_gpucomm.ranks.output import clipped
from pytest_gpucomm.ranks.protocol import PHASES, RankOutcome, RankReport

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}|id='\d+'")
_KNOWN_TO_PYTEST = ("nodeid", "location", "keywords")


def rank_report(config: pytest.Config, report: pytest.TestReport, error: BaseException | None) -> RankReport:
    outcome, sticky = _outcome(report, error), _is_sticky(error)
    if sticky:
        _record_suspects()
    data = config.hook.pytest_report_to_serializable(config=config, report=report)
    data["sections"] = [(title, clipped(text)) for title, text in report.sections]
    return RankReport(
        rank_context(config).peers.rank,
        PHASES.index(report.when or "call"),
        outcome,
        {name: plain(value) for name, value in data.items() if name not in _KNOWN_TO_PYTEST},
        waiting=str(error) if outcome == "left" else "",
        sticky=sticky,
        evidence=None if report.passed and not ledger.current.exchanges else ledger.current,
    )


def plain(value: Any) -> Any:
    """Return a copy made of built-in types alone."""
    if value is None or type(value) in (str, int, float, bool, bytes):
        return value
    if isinstance(value, dict):
        return {plain(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    return float(value) if isinstance(value, float) else str.__str__(str(value))


def without_addresses(text: str) -> str:
    """Mask memory addresses, so that equal objects have the same text in different processes."""
    return _ADDRESS.sub("...", text)


def _outcome(report: pytest.TestReport, error: BaseException | None) -> RankOutcome:
    if isinstance(error, PeerLeft):
        return "left"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    if report.failed and not error and report.longreprtext.startswith(STRICT_XPASS):
        return "xpassed"
    return "failed" if report.failed else "skipped" if report.skipped else "passed"


def _record_suspects() -> None:
    """Record the path of every transfer that is still unchecked, with no bytes verified.

    A sticky CUDA error does not say which transfer caused it, so each of these transfers is a suspect.
    """
    from pytest_gpucomm.device.provenance import provenance  # A rank that uses no GPU need not load NumPy.

    for arrival in provenance.unchecked():
        ledger.current.path(arrival)


def _is_sticky(error: BaseException | None) -> bool:
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return error is not None and (
        bool(getattr(error, "sticky", False)) or any(map(_is_sticky, (*members, error.__context__)))
    )
