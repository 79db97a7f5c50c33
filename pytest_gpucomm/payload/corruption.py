"""The error of a failed check."""

from collections.abc import Iterable

from pytest_gpucomm.evidence import Damage, Finding
from pytest_gpucomm.payload.diagnosis import MAX_FINDINGS
from pytest_gpucomm.units import exact_size


class Corruption(AssertionError):
    """A check found wrong bytes in a buffer, or in the guard bytes around it.

    Catching this error does not make the test pass. To expect it, use `pytest.raises`.

    Attributes:
        findings: The first damaged ranges, each with the kind of damage.
        wrong_bytes: The number of wrong bytes in the whole buffer.
        size: The size of the buffer that was checked.
        where: The path by which the data came, such as "GPU 0 -> GPU 1". If the path is unknown, the buffer's device.
        round: The `round` number of the payload or reduction that was expected.
    """

    __module__ = "pytest_gpucomm"  # as users import it, and as pytest then prints it

    def __init__(self, damage: Damage, round: int) -> None:
        super().__init__(damage, round)
        self._damage = damage
        self._others: list[Damage] = []  # the damage of the other failed checks that this error reports
        self.size = damage.size
        self.wrong_bytes = damage.wrong_bytes
        self.findings: list[Finding] = damage.findings
        self.where = damage.where
        self.round = round

    def __str__(self) -> str:
        lines = [f"{exact_size(self.size)}, {self.where}, round {self.round}: {self._damage.extent}"]
        spans = [f"{_offset(finding.start)} .. {_offset(finding.stop)}" for finding in self.findings]
        width = max(map(len, spans), default=0)
        for span, finding in zip(spans, self.findings, strict=True):
            lines.append(f"  {span:<{width}}   {finding.kind:<9}  {finding.sentence}")
        if len(self.findings) >= MAX_FINDINGS:
            lines.append(f"  only the first {MAX_FINDINGS} ranges are examined")
        return "\n".join(lines)


def stand_for(raised: Corruption, failures: Iterable[Corruption]) -> None:
    """Record that one error reports all these failures, so that a test which expects the error expects them all."""
    raised._others = [damage for failure in failures for damage in reported_damage(failure)]


def reported_damage(error: Corruption) -> list[Damage]:
    """Return the failed checks that an error reports."""
    return [error._damage, *error._others]


def _offset(offset: int) -> str:
    return exact_size(offset).removesuffix(" B")
