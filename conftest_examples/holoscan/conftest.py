import socket
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

PROGRAM = Path(__file__).with_name("pipeline.py")
WITH_A_LARGE_STACK = ["sh", "-c", 'ulimit -s 32768 && exec "$@"', "-"]  # Holoscan asks for one.
ENV = {"HOLOSCAN_UCX_SOURCE_ADDRESS": "127.0.0.1", "HOLOSCAN_STOP_ON_DEADLOCK_TIMEOUT": "1500"}


def wait_until_listening(process, port):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.05)


@pytest.fixture
def run_pipeline(ucx_trace):
    """Runs both fragments to their end, with UCX's protocol log on."""
    if not find_spec("holoscan"):  # Only the fragments' own processes import it.
        pytest.skip("needs Holoscan, found none: see README.md")
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Holoscan listens on every interface, so it needs a private network namespace: see README.md")

    def run(memory):
        worker = [*WITH_A_LARGE_STACK, sys.executable, PROGRAM, memory, "--worker", "--address=127.0.0.1:8765"]
        camera = ucx_trace.popen(
            [*worker, "--driver", "--fragments=camera", "--worker-address=127.0.0.1:8766"], env=ENV
        )
        # Holoscan 4.6 sometimes hangs if both workers connect to its driver at the same moment.
        wait_until_listening(camera, 8766)
        viewer = ucx_trace.popen([*worker, "--fragments=viewer", "--worker-address=127.0.0.1:8767"], env=ENV)
        assert (viewer.wait(timeout=60), camera.wait(timeout=60)) == (0, 0)

    return run
