"""Which MPI is there, and whether it takes GPU memory. It is asked in a child of its own, as it may abort or hang."""

import ctypes
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_gpucomm.probe.child import Child

# With these, MPI_Init would join the job that launched pytest, and spend its one connection.
_LAUNCHER_VARIABLE = r"PMI_|PMIX_(?!MCA_)|SLURM_|HYDRA_|OMPI_COMM_WORLD_|OMPI_MCA_(ess|orte)"


def ask(env: Mapping[str, str], timeout: float = 60) -> AbstractContextManager["Child"]:
    """Starts the child, which must then be told whether there is a GPU."""
    from pytest_gpucomm.probe import child  # the child itself loads this module, and needs none of that one

    singleton = {name: value for name, value in env.items() if not re.match(_LAUNCHER_VARIABLE, name)}
    return child.start("mpi:describe", timeout=timeout, env=singleton)


def describe() -> Iterator[dict[str, object]]:
    """Fields of a `Topology`."""
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    # The extension's handle also finds the symbols of the MPI library that it is linked to.
    symbols = ctypes.CDLL(MPI.__file__)
    origin = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    ctypes.CDLL(None).dladdr(symbols.PMPI_Get_version, origin)
    found: dict[str, object] = {
        "libraries": {"mpi": f"{vendor} {'.'.join(map(str, version))}"},
        "mpi_library": os.fsdecode(origin[0] or b""),
    }
    yield found

    query = getattr(symbols, "MPIX_Query_cuda_support", None)
    if query and input() == "gpu":
        MPI.Init()
        yield found | {"cuda_mpi": bool(query())}
        MPI.Finalize()
