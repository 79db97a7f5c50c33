"""Starts MPI jobs, with the mpiexec of the library that mpi4py loads. Another mpiexec would start unconnected ranks."""

import shutil
import time
from pathlib import Path

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.machine.topology import Topology

_IDLE_PAUSE = 0.005  # seconds
_OPEN_MPI = "Open MPI"
# On Debian, plain `mpiexec` may belong to either library.
_DEBIAN_NAMES = {_OPEN_MPI: "mpiexec.openmpi", "MPICH": "mpiexec.mpich"}
_ELSEWHERE = "name a launcher, as in --gpucomm-launcher='mpiexec -n {n}' or 'srun -n {n}'"


def launcher(machine: Topology) -> tuple[list[str], dict[str, str]]:
    """Return the command that starts ranks on this host without CPU binding, and its environment variables.

    In the command, `{n}` stands for the number of ranks.
    """
    vendor = machine.libraries["mpi"].rpartition(" ")[0]
    mpiexec = find_mpiexec(vendor, Path(machine.mpi_library or ""))
    if vendor == _OPEN_MPI:
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        outside_slurm = {f"{prefix}_MCA_{part}": "^slurm" for prefix in ("OMPI", "PRTE") for part in ("ras", "plm")}
        return [mpiexec, *options, "-n", "{n}"], outside_slurm
    hydra = Path(mpiexec).with_name("hydra_pmi_proxy").exists()
    return [mpiexec, *(["-launcher", "fork", "-hosts", "localhost"] if hydra else []), "-n", "{n}"], {}


def find_mpiexec(vendor: str, library: Path) -> str:
    """Return the mpiexec in the nearest `bin` above the library, or else the one on the PATH."""
    names = [*filter(None, [_DEBIAN_NAMES.get(vendor)]), "mpiexec"]
    folders = [str(parent / "bin") for parent in library.resolve().parents[:4]]
    for path in (*folders, None):
        for name in names:
            if found := shutil.which(name, path=path):
                return found
    raise BadInput(f"mpi4py loads {vendor} from {library}, which has no mpiexec near it or on the PATH: {_ELSEWHERE}")


def wait_for_every_process() -> None:
    """Keep MPI making progress until every process of the launcher's job has called this function.

    MPI starts only with all processes of the job, so a process that has not become a rank runs this function. If that
    process finalised MPI at once, its last message of MPI_Init might never be delivered.
    """
    from mpi4py import MPI

    barrier = MPI.COMM_WORLD.Ibarrier()
    while not barrier.Test():
        time.sleep(_IDLE_PAUSE)


if __name__ == "__main__":
    wait_for_every_process()
