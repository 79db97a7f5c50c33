"""A corpus of races, each with its fix, and of correct programs. `../test_races.py` searches them.

Each test in `races_*.py` runs twice: `racy` lacks one wait, and `fixed` has it. A racy test passes by luck of timing.
The comment `delayed` marks the line that the search should name.
"""

from pathlib import Path

import pytest
from launching import load_kernels


def pytest_addoption(parser):
    parser.addoption("--repeat", type=int, default=1, help="run each test this many times")
    parser.addoption("--under", choices=["torch", "compute-sanitizer"], help="the tool that must be watching each test")


def pytest_generate_tests(metafunc):
    if (count := metafunc.config.getoption("repeat")) > 1:
        metafunc.fixturenames.append("repetition")
        metafunc.parametrize("repetition", range(count), ids="run{}".format)


@pytest.fixture(autouse=True)
def watched(request):
    """Make the test an error unless the tool of `--under` is active in the process that runs the test."""
    if (tool := request.config.getoption("under")) == "torch":
        from torch.cuda._sanitizer import cuda_sanitizer

        assert cuda_sanitizer.enabled
    yield
    if tool == "compute-sanitizer":  # Its library is loaded when CUDA starts.
        assert "libsanitizer-collection" in Path("/proc/self/maps").read_text()


@pytest.fixture(params=[False, True], ids=["racy", "fixed"])
def fixed(request):
    return request.param


@pytest.fixture
def kernels():
    return load_kernels()
