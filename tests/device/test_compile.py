"""NVRTC and the linker need no GPU, so every kernel is at least built in CI."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import pytest_gpucomm
from pytest_gpucomm.device import compile as compilation
from pytest_gpucomm.device import cuda

PACKAGE = Path(pytest_gpucomm.__file__).parent
SOURCE = 'extern "C" __global__ void nothing() {}'


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compilation.machine_code.cache_clear()


@pytest.mark.parametrize("file", sorted(PACKAGE.rglob("*.cu")), ids=lambda file: file.parent.name)
def test_every_kernel_builds_for_the_oldest_architecture(file):
    code = compilation.machine_code(file.read_text(), "sm_75", file.parent.name == "nvshmem")
    assert code.startswith(b"\x7fELF")


def test_a_second_process_finds_the_code_on_disk(monkeypatch):
    code = compilation.machine_code(SOURCE, "sm_90", False)
    compilation.machine_code.cache_clear()
    monkeypatch.delattr(compilation, "_build")
    assert compilation.machine_code(SOURCE, "sm_90", False) == code


def test_another_nvrtc_does_not_reuse_the_code(monkeypatch):
    compilation.machine_code(SOURCE, "sm_90", False)
    compilation.machine_code.cache_clear()
    status, major, minor = compilation.nvrtc.nvrtcVersion()
    monkeypatch.setattr(compilation.nvrtc, "nvrtcVersion", lambda: (status, major, minor + 1))
    monkeypatch.setattr(compilation, "_build", lambda *arguments: b"built again")
    assert compilation.machine_code(SOURCE, "sm_90", False) == b"built again"


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "pytest-gpucomm").write_text("a file is in the way")
    assert compilation.machine_code(SOURCE, "sm_90", False).startswith(b"\x7fELF")


def test_source_that_does_not_compile_gives_the_compilers_message():
    with pytest.raises(pytest_gpucomm.BadInput, match=r'(?s)does not compile.*"missing" is undefined'):
        compilation.machine_code("__global__ void broken() { missing(); }", "sm_90", False)


@pytest.mark.parametrize(
    ("gpu", "newest", "nvshmem", "target"),
    [
        ("sm_103", 121, False, "sm_103"),
        ("sm_103", 100, False, "sm_100"),
        ("sm_100", 90, False, "compute_90"),
        ("sm_103", 121, True, "sm_100"),
        ("sm_121", 121, True, "sm_120"),
        ("sm_75", 121, True, "sm_75"),
    ],
)
def test_the_target_runs_on_the_gpu(monkeypatch, gpu, newest, nvshmem, target):
    known = [each for each in (75, 80, 86, 89, 90, 100, 103, 120, 121) if each <= newest]
    monkeypatch.setattr(compilation.nvrtc, "nvrtcGetSupportedArchs", lambda: (0, known))
    assert compilation._target(gpu, nvshmem) == target


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx_but_no_nvshmem(tmp_path):
    # Before cuda.core makes PTX, it asks the driver for its version.
    driver = Path(__file__).with_name("accepting_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", driver], check=True)
    build = f"from {compilation.__name__} import *; print(machine_code({SOURCE!r}, 'sm_990', False))"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert b".entry nothing" in subprocess.check_output([sys.executable, "-c", build], env=environment)
    with pytest.raises(pytest_gpucomm.Unavailable, match="compiles for sm_990 to link with NVSHMEM"):
        compilation.machine_code(SOURCE, "sm_990", True)


def test_tma_loads_are_not_emulated_on_sm_120():
    assert b"syscall" not in compilation.machine_code((PACKAGE / "device/tma.cu").read_text(), "sm_120", False)


@pytest.mark.parametrize(
    ("major", "nvrtc_version", "has_tma"),
    [(8, (13, 0), False), (9, (12, 6), True), (12, (12, 6), False), (12, (12, 8), True)],
)
def test_tma_is_not_offered_where_the_gpu_would_emulate_the_load(monkeypatch, major, nvrtc_version, has_tma):
    monkeypatch.setattr(cuda.nvrtc, "nvrtcVersion", lambda: (0, *nvrtc_version))
    driver = SimpleNamespace(_attribute=lambda device, name: major)
    assert cuda.CudaDriver.attribute(driver, 0, "tma") == has_tma
