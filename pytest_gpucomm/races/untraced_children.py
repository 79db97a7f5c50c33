"""Recognises a Python child process that the search cannot trace, from the audit event that its start raises.

A child is traced only if it imports our `sitecustomize.py`. For that, the child must inherit two environment variables,
and its interpreter must not ignore them.
"""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from shutil import which
from typing import Any

FOLDER_VARIABLE = "GPUCOMM_RERUN_FOLDER"
STARTUP_FOLDER = str(Path(__file__).with_name("startup"))  # It must be on PYTHONPATH.

_SCRIPT_BYTES = 65536  # how much of a script is read
_PYTHON = re.compile(r"\b(python[\d.]*|torchrun)(\s|$)")
# Matches Python with -I, -E or -S among its own options. -X and -W take a value, and -c and -m end the options.
_ISOLATED_PYTHON = re.compile(r"\bpython[\d.]*( -[XW] ?\S+| -[^\scm]+)* -[^\sXWcm]*[IES]")
# Matches a shell's `PYTHONPATH=src`, but not `PYTHONPATH=src:$PYTHONPATH`.
_REPLACED_PATH = re.compile(r"[\s;&]PYTHONPATH=(?!\S*\$\{?PYTHONPATH)")


def why_untraced(event: str, arguments: tuple[Any, ...]) -> str:
    """If this event starts a child that cannot be traced, return the reason.

    The audit hook must call this function directly, because the code that raised the event is found by its stack depth.
    """
    if event in ("subprocess.Popen", "os.posix_spawn"):
        command, environment = arguments[1], arguments[-1]
        return _why_command_is_untraced(command, os.environ if environment is None else environment)
    if event == "os.system":
        return _why_command_is_untraced(["sh", "-c", *arguments], os.environ)
    # multiprocessing raises no event of its own, so its start methods are recognised by their other calls.
    if event in ("open", "socket.connect"):
        caller = sys._getframe(1).f_back
        module = caller and caller.f_globals.get("__name__")
        if module == "multiprocessing.popen_spawn_posix":
            return _why_command_is_untraced([sys.executable], os.environ)
        if module == "multiprocessing.forkserver":  # The child is a copy of a server that started before the rerun.
            return 'its start method is "forkserver" and not "spawn"'
    return ""


def _why_command_is_untraced(command: Sequence[Any], environment: Mapping[Any, Any]) -> str:
    words = list(map(os.fsdecode, command))
    text = " ".join([_script_text(words[0]), *words])
    if not _PYTHON.search(text):
        return ""
    if _ISOLATED_PYTHON.search(text):
        return "its Python was started with -I, -E or -S"
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    is_path_replaced = _REPLACED_PATH.search(text) and STARTUP_FOLDER not in text
    if is_path_replaced or STARTUP_FOLDER not in variables.get("PYTHONPATH", ""):
        return "it did not inherit PYTHONPATH"
    return "" if FOLDER_VARIABLE in variables else f"it did not inherit {FOLDER_VARIABLE}"


def _script_text(program: str) -> str:
    """Return the text of `program` if it is a script, and otherwise an empty string.

    A command such as `accelerate` mentions Python only inside its script.
    """
    if not (path := which(program)) or not os.access(path, os.R_OK):
        return ""
    with Path(path).open("rb") as file:
        start = file.read(_SCRIPT_BYTES)
    return os.fsdecode(start) if start.startswith(b"#!") else ""
