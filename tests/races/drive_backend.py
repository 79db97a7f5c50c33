"""Takes the real backend through a search on `fake_cuda.c`, which prints what the backend asks of the GPU."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
from cuda.core import Program, ProgramOptions

from pytest_gpucomm.device.kernel import host_bytes
from pytest_gpucomm.races.children import tracer_with_children
from pytest_gpucomm.races.cuda.backend import CudaBackend
from pytest_gpucomm.races.cuda.library import sanitizer_library
from pytest_gpucomm.races.cuda.patches import PLAN
from pytest_gpucomm.races.messages import Rerun

SOURCE = 'extern "C" __global__ void other() {}\nextern "C" __global__ void send(int* flag) { *flag = 1; }'

cubin = bytes(Program(SOURCE, "c++", ProgramOptions(name="k.cu", arch="sm_90", lineinfo=True)).compile("cubin").code)
backend, fake = CudaBackend(), ctypes.CDLL(str(sanitizer_library()))
fake.launch.restype = ctypes.c_void_p


@contextmanager
def running(title, **rerun):
    print(f"- {title}")
    with tracer_with_children(Rerun(**rerun), 0, __file__) as tracer:
        backend.begin(tracer)
        yield tracer.trace
        backend.end()
    assert not tracer.trace.problem, tracer.trace
    for gap in tracer.trace.gaps:
        print(gap)


def launch_twice():
    plans = [fake.launch(b"send", 0x50) for _ in range(2)]
    return [plan and host_bytes(plan, PLAN.itemsize).view(PLAN)[0] for plan in plans]


with running("trace") as trace:
    fake.load_module(cubin, len(cubin))
    launch_twice()
    fake.allocate(ctypes.byref(address := ctypes.c_void_p()), 4)
    print(ctypes.string_at(address, 4).hex())
first, second = (step.site for step in trace.steps)
print(*{step.stream for step in trace.steps})

with running("hold the second", delay=0.01, held=frozenset([second])):
    launch_twice()

fake.capture(0x50)
with running("hold in a capture", delay=0.01, held=frozenset([first])):
    launch_twice()
fake.capture(0)

with running("survey", patched=frozenset(["send"]), surveyed=frozenset([first])) as trace:
    plan, no_plan = launch_twice()
    plan["slots"][3] = 0x31, 0, 0b0011, 2, 64, 0
print(hex(plan["kernel_start"]), no_plan, *trace.accesses[0][1:-1])

with running(
    "hold warps", delay=0.01, patched=frozenset(["send"]), held_warps=(trace.accesses[0]._replace(delay=0.01),)
):
    plan, _ = launch_twice()
print(plan["has_holds"], np.flatnonzero(plan["slots"]["key"]), plan["slots"][3].tolist())

print("- the next test")
backend.end_search()

with running("a module whose loading was not seen") as trace:
    launch_twice()
with running("has no source line", patched=frozenset(["send"]), surveyed=frozenset([first])) as trace:
    launch_twice()[0]["slots"][3] = 0x31, 0, 0b0011, 2, 64, 0
print(trace.accesses[0].line)

with running("a context that is reset", patched=frozenset(["send"]), surveyed=frozenset([first])):
    old_plan, _ = launch_twice()
    fake.reset_context()
with running("the new context", patched=frozenset(["send"]), surveyed=frozenset([first])):
    new_plan, _ = launch_twice()
print("the plan has moved:", new_plan.base.ctypes.data != old_plan.base.ctypes.data)
backend.end_search()


def start_children():
    subprocess.run([sys.executable, "-uc", f"import ctypes; ctypes.CDLL({fake._name!r}).launch(b'new', 0x60)"])
    if not os.fork():
        fake.launch(b"forked", 0x70)
        os._exit(0)
    os.wait()


with running("trace children") as trace:
    start_children()
print([(step.site.process, step.site.name) for step in trace.steps])

with running("hold in children", delay=0.01, held=frozenset(step.site for step in trace.steps)):
    start_children()

with running("survey a forked child", patched=frozenset(["forked"]), surveyed=frozenset([trace.steps[1].site])):
    start_children()


def launch_in_a_new_context():
    fake.reset_context()
    fake.load_module(cubin, len(cubin))
    if (plan := launch_twice()[0]) is not None:
        plan["slots"][3] = 0x31, 0, 0b0011, 2, 64, 0


def run_a_forked_process(title, **rerun):
    with running(title, **rerun) as trace:
        child = multiprocessing.get_context("fork").Process(target=launch_in_a_new_context)
        child.start()
        child.join()
    return trace


step, _ = run_a_forked_process("trace a child of multiprocessing").steps
print(len(run_a_forked_process("survey it", patched=frozenset(["send"]), surveyed=frozenset([step.site])).accesses))

CHILD = f"""
import ctypes, os, sys
from pytest_gpucomm.device.kernel import host_bytes
from pytest_gpucomm.races.cuda.patches import PLAN
fake, cubin = ctypes.CDLL({fake._name!r}), sys.stdin.buffer.read()
fake.launch.restype = ctypes.c_void_p
print(os.environ.get("CUDA_MODULE_LOADING"))
fake.load_module(cubin, len(cubin))
if address := fake.launch(b"send", 0x60):
    plan = host_bytes(address, PLAN.itemsize).view(PLAN)[0]
    print(plan["has_holds"], plan["slots"][3].tolist())
    plan["slots"][3] = 0x31, 0, 0b0011, 2, 64, 0
"""


def run_a_kernel_in_a_child(title, **rerun):
    with running(title, **rerun) as trace:
        subprocess.run([sys.executable, "-uc", CHILD], input=cubin)
    return trace


(step,) = run_a_kernel_in_a_child("trace a child's kernel").steps
patched = frozenset(["send"])
(access,) = run_a_kernel_in_a_child("survey it", patched=patched, surveyed=frozenset([step.site])).accesses
print(access.launch.process, *access[1:-1])
run_a_kernel_in_a_child("hold its warps", delay=0.01, patched=patched, held_warps=(access._replace(delay=0.01),))
