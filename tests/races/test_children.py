"""A child process that the search cannot trace is reported. `test_cuda_backend.py` tests the traced children."""

import subprocess
import sys

import pytest

RANK = """
import multiprocessing, subprocess, sys
from pytest_gpucomm.races.children import tracer_with_children
from pytest_gpucomm.races.messages import Rerun

def from_the_fork_server():
    child = multiprocessing.get_context("forkserver").Process(target=int)
    child.start()
    child.join()

def isolated():
    subprocess.run([sys.executable, "-I", "-c", ""])

def without_the_environment():
    subprocess.run([sys.executable, "-c", ""], env={})

def not_python():
    subprocess.run(["true"], env={})

for start in from_the_fork_server, isolated, without_the_environment, not_python:
    start()  # the test's first run
    with tracer_with_children(Rerun(), 0, "") as tracer:
        start()
    print(start.__name__, *tracer.trace.gaps)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the search needs Linux")
def test_children_that_cannot_be_traced_are_reported():
    assert subprocess.check_output([sys.executable, "-c", RANK], text=True).splitlines() == [
        'from_the_fork_server A child process was not searched. Use the start method "spawn", not "forkserver".',
        "isolated A child process was not searched, because it did not inherit PYTHONPATH.",
        "without_the_environment A child process was not searched, because it did not inherit PYTHONPATH.",
        "not_python",
    ]
