"""Works out what a run's passed tests prove. A path proves nothing if a test saw damage on it and did not fail."""

from msgspec.structs import replace

from pytest_gpucomm.evidence import Path
from pytest_gpucomm.results.coverage import having
from pytest_gpucomm.results.record import Report, Result

_PathKey = tuple[str, int | None, int | None, str | None]


def damaged_without_failing(report: Report) -> list[Result]:
    """Return the tests in which a check found damage, but which did not fail."""
    return [result for result in report.results if result.damage and result.outcome != "failed"]


def proof(report: Report) -> list[Result]:
    """Return the passed tests, each reduced to what it proves.

    If a test saw damage on a path and did not fail, that path counts as proof in no test. A test that used such a path
    is credited only with its other paths.

    If no check of a test verified newly transferred data, its markers and fixtures satisfy no requirement.
    """
    passed = [
        replace(result, uses=[], started=[]) if result.bytes_unproved and not result.bytes_verified else result
        for result in having(report, "passed")
    ]
    if not (with_damage := damaged_without_failing(report)):
        return passed
    damaged = {_key(result, path) for result in with_damage for path in result.paths if path.is_damaged}
    kept = []
    for result in passed:
        paths = [path for path in result.paths if _key(result, path) not in damaged]
        if not result.damage and len(paths) == len(result.paths):
            kept.append(result)
        elif verified := sum(path.bytes_verified for path in paths):
            gpus = sorted({gpu for path in paths for gpu in (path.src, path.dst) if gpu is not None})
            rest = replace(result, paths=paths, bytes_verified=verified, gpus=gpus)
            kept.append(replace(rest, checked_gpus=[], uses=[], started=[], route_details=[]))
    return kept


def _key(result: Result, path: Path) -> _PathKey:
    """Identify a path. All direct kernel accesses from one GPU to another share a key, as all test peer access."""
    return result.host, path.src, path.dst, None if path.direct else path.via
