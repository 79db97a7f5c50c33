"""What `gpucomm fleet` found, as data. `results/fleet/` fills it in, and `results/render/` puts it into words."""

from collections import Counter
from dataclasses import dataclass, field
from typing import get_args

from pytest_gpucomm.results.record import Action, Problem

ACTIONS: tuple[Action, ...] = get_args(Action)  # the most urgent first


@dataclass
class LinkRates:
    """The rate of each node's slowest link of one kind, in bytes a second, in the baselines and in the new reports."""

    gpu_model: str
    link: str
    before: list[float] = field(default_factory=list)
    after: list[float] = field(default_factory=list)


@dataclass
class VersionCounts:
    """How many nodes have each version of the driver, or of other software, before and after the change."""

    before: Counter[str] = field(default_factory=Counter)
    after: Counter[str] = field(default_factory=Counter)


@dataclass
class Fleet:
    """The verdict on many nodes. A node is named by its host name, or by its report's path if the host is unknown."""

    reports: int
    simulated: int  # how many of the reports come from simulated runs
    good: list[str]
    problems: dict[str, list[Problem]]  # of each bad node
    warnings: dict[str, list[Problem]]  # by node; a warning does not make a node bad
    notes: list[Problem]  # warnings about the fleet as a whole
    slurm_names: dict[str, str]  # of the nodes whose host is known
    paths: dict[str, str]  # of the nodes' reports
    link_rates: list[LinkRates]
    versions: dict[str, VersionCounts]
    require: list[str]
    has_baseline: bool
    newest: float | None  # when the last run ended, in seconds since the epoch

    @property
    def bad(self) -> list[str]:
        return list(self.problems)

    @property
    def actions(self) -> dict[str, Action]:
        """The most urgent action of each bad node."""
        return {
            name: min((problem.action for problem in problems), key=ACTIONS.index)
            for name, problems in self.problems.items()
        }
