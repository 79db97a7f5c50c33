"""Turns a failed check into a record in the report and a `Corruption` error. Every kind of check uses this module."""

from collections.abc import Sequence

from pytest_gpucomm.device import Buffer
from pytest_gpucomm.device.provenance import provenance
from pytest_gpucomm.evidence import Arrival, Damage, Finding, ledger
from pytest_gpucomm.payload.corruption import Corruption


def record_damage(
    buffer: Buffer,
    wrong_bytes: int,
    findings: list[Finding],
    round: int,
    arrivals: Sequence[Arrival] = (),
    where: str = "",
) -> Corruption:
    """Record a failed check of `buffer` in the running test's evidence, and return the error to raise.

    `arrivals` are the paths that the evidence blames, and may be empty. The message names the first of those paths,
    unless `where` gives another description.
    """
    where = where or _describe_path(buffer, arrivals[0] if arrivals else None)
    if variant := ledger.current.variant:
        where += " with " + " ".join(f"{name}={value}" for name, value in variant.items())
    damage = Damage(size=buffer.nbytes, wrong_bytes=wrong_bytes, findings=findings, where=where)
    provenance.failed(buffer, damage, list(arrivals))
    return Corruption(damage, round)


def _describe_path(buffer: Buffer, arrival: Arrival | None) -> str:
    """Return where a buffer's bytes came from, such as `GPU 0 -> GPU 1 (SYS)`, or else where the buffer is."""
    if arrival is None:
        return f"on {buffer.place}"
    ends = " -> ".join("host" if gpu is None else f"GPU {gpu}" for gpu in (arrival.src, arrival.dst))
    is_staged = arrival.access == "off" and arrival.src != arrival.dst
    link = "through the host" if is_staged else buffer.place.link_from(arrival.src)
    return f"{ends} ({link})" if link else ends
