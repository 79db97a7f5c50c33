"""CUDA source to machine code, with NVRTC. The result is cached on disk, so that only the first run waits."""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import __version__ as bindings_version
from cuda.bindings import nvrtc

from pytest_gpucomm.errors import BadInput, Unavailable
from pytest_gpucomm.evidence import ledger
from pytest_gpucomm.system import native_path

# Where NVSHMEM's library has no machine code for a GPU, the linker compiles all of the library from PTX, which takes
# minutes on a slow processor. Before linking, a rank therefore extends the test's deadline by this many seconds.
_LONGEST_LINK = 600

# NVSHMEM's headers name three std:: traits that NVRTC lacks.
_NVSHMEM_PRELUDE = """#include <cuda/std/type_traits>
namespace std { using cuda::std::is_integral; using cuda::std::is_signed; using cuda::std::is_unsigned; }
#include <nvshmem.h>
#include <nvshmemx.h>
#line 1
"""


@cache
def machine_code(source: str, arch: str, nvshmem: bool) -> bytes:
    """Return the code that `cuLibraryLoadData` loads for a GPU of architecture `arch`, such as sm_90.

    Raises:
        BadInput: The source does not compile or link.
        Unavailable: The installed NVRTC cannot produce code for this GPU.
    """
    library = _nvshmem_library() if nvshmem else None
    versions = bindings_version, nvrtc.nvrtcVersion()[1:]
    identity = source, arch, versions, library and (str(library), library.stat().st_size)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-gpucomm")
    file = folder / f"{hashlib.sha256(ascii(identity).encode()).hexdigest()}.cubin"
    with suppress(OSError):
        return file.read_bytes()
    code = _build(source, arch, library)
    with suppress(OSError):  # If the cache cannot be written, the next run compiles again.
        folder.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(f".{os.urandom(8).hex()}")
        draft.write_bytes(code)
        draft.replace(file)
    return code


def _nvshmem_library() -> Path:
    host_library = pathfinder.load_nvidia_dynamic_lib("nvshmem_host").abs_path
    return Path(host_library).with_name("libnvshmem_device.a")


def _target(arch: str, nvshmem: bool) -> str:
    """Return the architecture to compile for, so that the code runs on a GPU of architecture `arch`.

    Machine code also runs on the later minor versions of its major version. NVSHMEM's library has machine code for
    few minor versions, so a kernel that links with NVSHMEM is compiled for the lowest minor version, such as sm_100 for
    sm_103. Other kernels are compiled for the highest minor version that NVRTC knows. If NVRTC does not know the major
    version, the target is PTX, such as compute_90, which the driver compiles further.
    """
    wanted, known = int(arch.removeprefix("sm_").rstrip("af")), nvrtc.nvrtcGetSupportedArchs()[1]
    if wanted < min(known):
        raise Unavailable(
            f"needs an NVRTC that compiles for {arch}, found one that starts at sm_{min(known)}: install the cu12 extra"
        )
    if wanted in known and not nvshmem:
        return arch
    if compatible := [each for each in known if each // 10 == wanted // 10 and each <= wanted]:
        return f"sm_{min(compatible) if nvshmem else max(compatible)}"
    if nvshmem:
        raise Unavailable(
            f"needs an NVRTC that compiles for {arch} to link with NVSHMEM, found one that ends at sm_{max(known)}: "
            "install a newer one"
        )
    return f"compute_{max(each for each in known if each <= wanted)}"


def _build(source: str, arch: str, nvshmem_library: Path | None) -> bytes:
    from cuda.core import Linker, LinkerOptions, ObjectCode, Program, ProgramOptions

    linked = nvshmem_library is not None
    arch = _target(arch, linked)
    if linked and ledger.on_slow_step:
        ledger.on_slow_step(_LONGEST_LINK)
    folders = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if nvshmem_library:  # Several NVSHMEMs may be installed. The headers beside the library match the library.
        folders += [str(nvshmem_library.parents[1] / "include"), pathfinder.find_nvidia_header_directory("nvshmem")]
    options = ProgramOptions(
        arch=arch,
        std="c++17",
        include_path=[native_path(folder) for folder in folders if folder],
        relocatable_device_code=linked,
        device_as_default_execution_space=True,
    )
    program = Program(_NVSHMEM_PRELUDE + source if linked else source, "c++", options)
    try:
        compiled = program.compile("cubin" if arch.startswith("sm_") else "ptx")
    except Exception as error:  # cuda.core does not export its error types
        raise BadInput(f"the kernel does not compile: {error}") from None
    if linked:
        library = ObjectCode.from_library(str(nvshmem_library))
        try:
            compiled = Linker(compiled, library, options=LinkerOptions(arch=arch)).link("cubin")
        except Exception as error:
            raise BadInput(f"the kernel does not link with {nvshmem_library} for {arch}: {error}") from None
    return bytes(compiled.code)
