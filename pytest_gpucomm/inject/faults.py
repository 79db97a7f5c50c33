"""Parses the value of `--gpucomm-inject`."""

from collections.abc import Mapping
from typing import NamedTuple

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.evidence import VARIANT_FACTORS
from pytest_gpucomm.families import FAMILY_NAMES
from pytest_gpucomm.machine.access import ACCESS
from pytest_gpucomm.units import parse_size

NAMES = (
    *("drop", "zeros", "bitflip", "tail", "overrun", "underrun", "swap", "shift", "stale", "foreign"),
    *("transient", "wrap", "early", "slow", "hang", "crash"),
)
_SIZES = ("min_size", "max_size", "every")
_FACTORS = ("family", "access", "via", "src", "dst", "host", *_SIZES, *VARIANT_FACTORS)
_CHOICES = {"family": FAMILY_NAMES, "access": list(ACCESS), **VARIANT_FACTORS}


class Fault(NamedTuple):
    """A fault to inject, and the filters that select the transfers to damage.

    `text` is the fault as the user wrote it. `factors` holds the filters that must match exactly, such as `via`.
    """

    text: str
    name: str
    factors: dict[str, str | int]
    min_size: int = 0
    max_size: int = 2**64
    every: int = 1  # The fault is injected once per this many bytes of matching transfers.
    host: str = ""

    def is_for(self, *hosts: str) -> bool:
        """Return whether the fault has no host filter, or the filter is the full or short name of one of `hosts`."""
        return not self.host or any(
            self.host.lower() in (each.lower(), each.lower().partition(".")[0]) for each in hosts
        )

    def matches(self, factors: Mapping[str, object], nbytes: int) -> bool:
        fits = self.min_size <= nbytes <= self.max_size
        return fits and all(factors.get(name) == value for name, value in self.factors.items())


def parse_faults(text: str) -> list[Fault]:
    """Parse faults such as `zeros:access=both,min_size=1MiB`, separated by `;`."""
    return [_fault(part) for part in text.split(";")]


def _fault(text: str) -> Fault:
    name, _, filters = (part.strip() for part in text.partition(":"))
    if name not in NAMES:
        raise BadInput(f"{name!r} is not a fault: choose {', '.join(NAMES)}")
    factors: dict[str, str | int] = {}
    for entry in filters.split(",") if filters else ():
        factor, _, value = (part.strip() for part in entry.partition("="))
        if factor not in _FACTORS or not value:
            raise BadInput(f"{entry!r} is not a filter: write factor=value, with one of {', '.join(_FACTORS)}")
        if factor in factors:
            raise BadInput(f"{factor} is given twice in {text!r}: repeat the option for a second fault")
        factors[factor] = _value(factor, value)
    if name == "early" and factors.keys() - {"family"}:
        raise BadInput(f"early takes only the filter family, because a wait has no path or size: {text!r}")
    sizes = {size: int(factors.pop(size)) for size in _SIZES if size in factors}
    host = str(factors.pop("host", ""))
    fault = Fault(text, name, factors, host=host, **sizes)
    if fault.min_size > fault.max_size:
        raise BadInput(f"min_size is above max_size in {text!r}, so no transfer can match")
    if not fault.every:
        raise BadInput(f"every takes a size above 0, as in every=2TB, but got {text!r}")
    return fault


def _value(factor: str, value: str) -> str | int:
    if factor in _SIZES:
        return parse_size(value)
    if factor in ("src", "dst"):
        if not (value.isascii() and value.isdecimal() and len(value) < 6):
            raise BadInput(f"{factor} takes the number of a GPU, not {value!r}")
        return int(value)
    if value not in _CHOICES.get(factor, (value,)):
        raise BadInput(f"{value!r} is not a value of {factor}: choose {', '.join(_CHOICES[factor])}")
    return value
