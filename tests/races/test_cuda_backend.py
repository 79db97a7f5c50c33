"""The real backend, as far as it can be checked with no GPU: against NVIDIA's headers, NVRTC and a fake driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from cuda import pathfinder
from cuda.core import Program, ProgramOptions

from pytest_gpucomm.races.cuda.contexts import compiled
from pytest_gpucomm.races.cuda.driver_calls import ALLOCATIONS, DRIVER_CALLS, GRAPH_UPDATES, PER_THREAD_STREAM
from pytest_gpucomm.races.cuda.library import sanitizer_library
from pytest_gpucomm.races.cuda.patches import PATCH_OPTION, PLAN, SLOT
from pytest_gpucomm.races.cuda.source_lines import source_line
from pytest_gpucomm.races.symbols import only_computes, readable_name

HERE = Path(__file__).parent
HEADERS = next(sanitizer_library().parents[1].rglob("sanitizer.h")).parent


def gcc(*arguments, source=None):
    folders = HEADERS, pathfinder.find_nvidia_header_directory("cudart")
    command = ["gcc", *(f"-I{folder}" for folder in folders), *arguments]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def cubin_of(source, **options):
    return bytes(Program(source, "c++", ProgramOptions(arch="sm_90", **options)).compile("cubin").code)


def test_the_table_of_driver_calls_matches_the_headers():
    headers = (HEADERS / "generated_cuda_meta.h").read_text()
    lines = ["#include <stddef.h>", "#include <sanitizer.h>", "#include <generated_cuda_meta.h>"]
    for callback_id, call in (DRIVER_CALLS | ALLOCATIONS).items():
        takes_stream = call.stream_offset is not None or call.function == "cuLaunchKernelEx"
        name = call.function + ("_ptsz" if takes_stream else "_ptds") * (call.default_stream == PER_THREAD_STREAM)
        lines.append(f'_Static_assert(SANITIZER_CBID_DRIVER_API_{name} == {callback_id}, "{name}");')
        if call.stream_offset is not None:
            # The header declares some parameters only under the name of their other variant.
            declared = name if f"}} {name}_params;" in headers else f"{call.function}_ptsz"
            declared = declared if f"}} {declared}_params;" in headers else call.function
            member = "stream" if "Value" in name or "BatchMemOp" in name else "hStream"
            lines.append(f'_Static_assert(offsetof({declared}_params, {member}) == {call.stream_offset}, "{name}");')
    lines += [f'_Static_assert(SANITIZER_CBID_DRIVER_API_{name} == {id}, "");' for id, name in GRAPH_UPDATES.items()]
    gcc("-fsyntax-only", "-xc", "-", source="\n".join(lines))


def test_a_search_on_a_fake_driver(tmp_path):
    folder = tmp_path / "nvidia/cu13/lib"
    folder.mkdir(parents=True)
    gcc("-shared", "-fPIC", "-o", folder / "libcuda.so.1", HERE / "fake_cuda.c")
    (folder / "libsanitizer-public.so").symlink_to("libcuda.so.1")
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": path}
    environment.pop("CUDA_MODULE_LOADING", None)
    command = [sys.executable, "-u", "-Wignore::DeprecationWarning", HERE / "drive_backend.py"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")
    launch = "launch send"
    assert run.stdout.splitlines() == [
        *("- trace", launch, launch, "ffffffff", "stream 0x50"),
        *("- hold the second", launch, "hold 0x50 for 10000000 ns", launch),
        *("- hold in a capture", "hold 0x50 for 10000000 ns in a graph", launch, launch),
        *("- survey", "patch", launch, launch, "0x7000 None 48 store 3 k.cu:2 64"),
        *("- hold warps", launch, launch, "1 [3] (49, 0, 3, 0, 0, 10000)"),
        *("- the next test", "unpatch"),
        *("- a module whose loading was not seen", launch, launch),
        *("- has no source line", "patch", launch, launch, "None"),
        *("- a context that is reset", launch, launch),
        "The kernel send was not searched in full: the test destroyed or reset its CUDA context.",
        *("- the new context", launch, launch, "the plan has moved: True", "unpatch"),
        *("- trace children", "launch new", "launch forked", "[('child 1', 'new'), ('child 2', 'forked')]"),
        *("- hold in children", "hold 0x60 for 10000000 ns", "launch new"),
        *("hold 0x70 for 10000000 ns", "launch forked"),
        *("- survey a forked child", "launch new", "launch forked"),
        "The kernels of a child process were not searched, because it was killed or called os._exit.",
        *("- trace a child of multiprocessing", launch, launch, "- survey it", "patch", launch, launch, "1"),
        *("- trace a child's kernel", "EAGER", launch),
        *("- survey it", "None", "patch", launch, "0 (0, 0, 0, 0, 0, 0)", "child 1 48 store 3 k.cu:2 64"),
        *("- hold its warps", "None", "patch", launch, "1 (49, 0, 3, 0, 0, 10000)"),
    ]


@pytest.mark.parametrize("arch", ["sm_75", "sm_100"])
def test_the_kernels_compile(arch):
    assert b".text.gpucomm_hold" in compiled("hold.cu", arch)
    assert b".text.gpucomm_before_access" in compiled("patch.cu", arch, PATCH_OPTION)


def test_a_plan_has_the_same_size_on_both_sides():
    source = Path(sys.modules[compiled.__module__].__file__).with_name("patch.cu").read_text()
    cubin_of(f'{source}static_assert(sizeof(Slot) == {SLOT.itemsize} && sizeof(LaunchPlan) == {PLAN.itemsize}, "");')


def test_each_kernel_of_a_cubin_has_its_own_source_lines():
    source = "".join(f'extern "C" __global__ void {name}(int* x) {{\n *x = 1;\n}}\n' for name in "abc")
    cubin = cubin_of(source, name="folder/three.cu", lineinfo=True)
    for name, first in ("a", 1), ("b", 4), ("c", 7):
        lines = {source_line(cubin, name, offset) for offset in range(0, 0x1000, 16)}
        assert lines == {"", *(f"three.cu:{first + line}" for line in range(3))}
    assert source_line(cubin_of(source), "a", 0) == ""


@pytest.mark.parametrize(
    ("symbol", "name", "computes"),
    [
        ("fill", "fill", False),
        ("_Z10dot_kernelPfS_", "dot_kernel", False),
        ("cupy_my_allreduce", "cupy_my_allreduce", False),
        ("ampere_allreduce", "ampere_allreduce", False),
        ("_Z7all_sumPfi", "all_sum", False),
        ("_ZN2at6native29vectorized_elementwise_kernelILi4EEEviT0_", "at::native::vectorized_elementwise_kernel", True),
        ("_ZN4vllm12_GLOBAL__N_16reduceIfEEvPT_", "vllm::reduce", False),
        (
            "_Z40ncclDevKernel_AllReduce_Sum_f32_RING_LL_24ncclDevKernelArgs",
            "ncclDevKernel_AllReduce_Sum_f32_RING_LL_",
            False,
        ),
        (
            "_ZN50_GLOBAL__N__fa15d16e_17_RangeFactories_cu_38772b0829elementwise_kernel_with_indexIiEEvT_",
            "elementwise_kernel_with_index",
            True,
        ),
        ("cupy_add__float32_float32_float32", "cupy_add__float32_float32_float32", True),
    ],
)
def test_kernel_names(symbol, name, computes):
    assert (readable_name(symbol), only_computes(symbol)) == (name, computes)
