"""A child process that the search cannot trace is reported. `test_cuda_backend.py` tests the traced children."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the search needs Linux")

RANK = """
import multiprocessing, os, pathlib, sys, unittest.mock
from subprocess import run
from pytest_gpucomm.races.children import tracer_with_children
from pytest_gpucomm.races.messages import Rerun

python = sys.executable

def start(method):
    child = multiprocessing.get_context(method).Process(target=int)
    child.start()
    child.join()

def script(text=python):
    pathlib.Path("launcher").write_text(f"#!{text}\\n")
    os.chmod("launcher", 0o755)
    return "./launcher"

def path_without_the_package():
    pathlib.Path("other/pytest_gpucomm").mkdir(parents=True)
    pathlib.Path("other/pytest_gpucomm/__init__.py").write_text("raise ImportError")
    return os.environ["PYTHONPATH"] + os.pathsep + "other"

def fork_with_a_broken_backend():
    if not os.fork():
        tracer.note_problem("no driver")
        os._exit(0)
    os.wait()

with tracer_with_children(Rerun(), 0, "") as tracer:
    exec(sys.argv[1])
assert not tracer.trace.problem
print(*tracer.trace.gaps, end="")
"""
NO_PATH = ", because it did not inherit PYTHONPATH."
ISOLATED = ", because its Python was started with -I, -E or -S."


def gaps(folder, code):
    return subprocess.check_output([sys.executable, "-c", RANK, code], text=True, cwd=folder)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("start('forkserver')", ', because its start method is "forkserver" and not "spawn".'),
        ("run([python, '-u', '-I', '-c', ''])", ISOLATED),
        ("run([python, '-X', 'faulthandler', '-uE', '-c', ''])", ISOLATED),
        ("run([python, '-c', ''], env={})", NO_PATH),
        ("run(f'{python} -c pass', shell=True, env={})", NO_PATH),
        ("run(f'PYTHONPATH=. {python} -c pass', shell=True)", NO_PATH),
        ("os.system(f'PYTHONPATH=. {python} -c pass')", NO_PATH),
        ("run(['env', 'PYTHONPATH=.', python, '-c', ''])", NO_PATH),
        ("run([script()], env=os.environ | {'PYTHONPATH': pathlib.Path('.')})", NO_PATH),
        (
            "run([python, '-c', ''], env={'PYTHONPATH': os.environ['PYTHONPATH']})",
            ", because it did not inherit GPUCOMM_RERUN_FOLDER.",
        ),
        ("os.environ['PYTHONPATH'] = 'src'; run([script(f'/bin/sh\\n{python} -c pass')])", NO_PATH),
        ("os.waitpid(os.posix_spawn(python, [python, '-c', ''], {}), 0)", NO_PATH),
        ("os.environ['PYTHONPATH'] = 'src'; start('spawn')", NO_PATH),
        ("del os.environ['PYTHONPATH']; start('spawn')", NO_PATH),
        (
            "run([python, '-c', ''], env=os.environ | {'PYTHONPATH': path_without_the_package()})",
            ", because its Python cannot import pytest_gpucomm.",
        ),
        ("fork_with_a_broken_backend()", ": no driver"),
    ],
)
def test_a_child_that_cannot_be_traced_is_reported(tmp_path, code, reason):
    assert gaps(tmp_path, code) == f"A child process was not searched{reason}"


@pytest.mark.parametrize(
    "code",
    [
        "run(['true'], env={})",
        "start('spawn')",
        "run([script()])",
        "run([python, '-c', 'dict(PYTHONPATH=1)'])",
        "with unittest.mock.patch('shutil.which'): run(['true'])",
        "with unittest.mock.patch('os.access', side_effect=KeyError): run(['true'])",
        "run(f'PYTHONPATH=.:$PYTHONPATH {python} -c pass', shell=True)",
        "run([python, '-Werror::SyntaxWarning', '-c', '', '-I'])",
        "with unittest.mock.patch.dict(os.environ, PYTHONPATH='src'): pass",
    ],
)
def test_no_other_child_is_reported_as_lacking_the_environment(tmp_path, code):
    assert "because" not in gaps(tmp_path, code)
