"""Brings a report of an earlier format up to today's.

Most keys are the same in every format, so an old report is first decoded as a new one. The keys that have since been
replaced are then decoded on their own, and their values are moved to the new fields.
"""

import re

import msgspec
from msgspec import Struct

from pytest_gpucomm.evidence import Count
from pytest_gpucomm.families import LIBRARIES
from pytest_gpucomm.machine.health import ErrorCount
from pytest_gpucomm.results.record import FORMAT, Report

# Matches keys such as "GPU 0 xid_79" or "mlx5_0:1 link_downed". For any host but the first, the key starts with the
# host's name.
_COUNTER_KEY = re.compile(r"(?:(?P<host>\S+) )??(?:GPU (?P<gpu>[0-9]{1,4})|(?P<port>\S+:[0-9]+)) (?P<name>\S+)")


class _ResultOfFormat1(Struct):
    unlisted_family: str = ""


class _ReportOfFormat1(Struct):
    results: list[_ResultOfFormat1]
    counters: dict[str, Count] = {}


def migrate(report: Report, text: bytes) -> None:
    """Complete a report that was decoded from `text`, if that text is of an earlier format."""
    if report.format == 1:
        _from_format_1(report, msgspec.json.decode(text, type=_ReportOfFormat1))
    report.format = FORMAT


def _from_format_1(report: Report, old: _ReportOfFormat1) -> None:
    report.errors = [_error(key, count) for key, count in old.counters.items()]
    for result, old_result in zip(report.results, old.results, strict=True):
        result.family = old_result.unlisted_family or result.family
        # Format 1 did not record `started` or `checked_gpus`. The releases that wrote it assumed these values.
        result.started = [name for name in result.uses if name in LIBRARIES]
        if result.bytes_verified and not result.paths:
            result.checked_gpus = result.gpus


def _error(key: str, count: int) -> ErrorCount:
    if not (match := _COUNTER_KEY.fullmatch(key)):
        return ErrorCount(key, count)
    gpu = int(match["gpu"]) if match["gpu"] else None
    return ErrorCount(match["name"], count, gpu, match["port"] or "", match["host"] or "")
