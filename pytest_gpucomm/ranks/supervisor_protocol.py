"""What pytest and a supervisor say to each other. Each message is a rank, a topic and a value."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

LAUNCHER = -1  # used in place of a rank number when the supervisor's child is the launcher

SCRATCH = "GPUCOMM_SCRATCH"  # a temporary folder that is removed when the rank's supervisor exits
KEY = "OMPI_GPUCOMM_KEY"  # Open MPI passes only variables with this prefix to other hosts

Topic = Literal[
    "control",  # bytes between pytest and the rank, which the supervisor does not read
    "stdout",
    "stderr",
    "stack",  # a request for the rank's stack, or a piece of it
    "start",  # a `Command`
    "world",  # the fields of a `Process`
    "ended",  # the fields of an `Ended`
    "dying",  # the names of the processes that SIGKILL has not ended yet, repeated for as long as there are any
]


class Command(NamedTuple):
    argv: list[str]
    env: dict[str, str]  # on top of the supervisor's own
    cwd: str
    carried: Mapping[str, str] = {}  # the user's settings, used only if the launcher has not set them
