"""A child process that the search cannot trace is reported. `test_cuda_backend.py` tests the traced children."""

import subprocess
import sys

import pytest

RANK = """
import multiprocessing, os, subprocess, sys, tempfile
from pytest_gpucomm.races.children import tracer_with_children
from pytest_gpucomm.races.messages import Rerun

def from_the_fork_server():
    child = multiprocessing.get_context("forkserver").Process(target=int)
    child.start()
    child.join()

def isolated():
    subprocess.run([sys.executable, "-u", "-I", "-c", ""])

def without_the_environment():
    subprocess.run([sys.executable, "-c", ""], env={})

def through_a_shell():
    subprocess.run(f"{sys.executable} -c pass", shell=True, env={})

def another_python():
    os.mkdir(folder := os.path.join(tempfile.mkdtemp(dir=sys.argv[1]), "pytest_gpucomm"))
    with open(os.path.join(folder, "__init__.py"), "w") as file:  # This package hides the real one.
        file.write("raise ImportError")
    path = os.environ.get("PYTHONPATH", "") + os.pathsep + os.path.dirname(folder)
    subprocess.run([sys.executable, "-c", ""], env=os.environ | {"PYTHONPATH": path})

def after_a_new_path():
    os.environ["PYTHONPATH"] = "src"

def with_a_broken_backend():
    if not os.fork():
        if tracer:
            tracer.note_problem("no driver")
        os._exit(0)
    os.wait()

def not_python():
    subprocess.run(["true"], env={})

hidden = from_the_fork_server, isolated, without_the_environment, through_a_shell, another_python, after_a_new_path
for start in *hidden, with_a_broken_backend, not_python:
    tracer = None
    start()  # the test's first run
    with tracer_with_children(Rerun(), 0, "") as tracer:
        start()
    assert not tracer.trace.problem
    print(start.__name__, *tracer.trace.gaps)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the search needs Linux")
def test_children_that_cannot_be_traced_are_reported(tmp_path):
    no_path = "A child process was not searched, because it lacks or ignores the rank's PYTHONPATH."
    assert subprocess.check_output([sys.executable, "-c", RANK, tmp_path], text=True).splitlines() == [
        'from_the_fork_server A child process was not searched. Use the start method "spawn", not "forkserver".',
        *(f"{start} {no_path}" for start in ("isolated", "without_the_environment", "through_a_shell")),
        "another_python A child process was not searched, because its Python cannot import pytest_gpucomm.",
        "after_a_new_path The test replaced PYTHONPATH, so no child that it started afterwards was searched.",
        "with_a_broken_backend A child process was not searched: no driver",
        "not_python",
    ]
