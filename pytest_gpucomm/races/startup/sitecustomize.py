"""Starts tracing in each Python process that a test starts during a rerun. Python imports this file at start-up."""

import os
import sys
from contextlib import suppress
from importlib import import_module

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
_this_module = sys.modules.pop("sitecustomize")
with suppress(ImportError):
    import_module("sitecustomize")  # the installation's own `sitecustomize`, which this file shadows
sys.modules.setdefault("sitecustomize", _this_module)

try:
    import_module("pytest_gpucomm.races.children").follow_this_child()
except ImportError:  # The child is another Python, which lacks this package. The rank reports that.
    with suppress(KeyError, OSError):
        open(os.path.join(os.environ["GPUCOMM_RERUN_FOLDER"], "foreign"), "w").close()
