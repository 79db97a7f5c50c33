"""Recognises a Python child process that the search cannot trace, from the audit event that its start raises.

A child is traced only if it imports our `sitecustomize.py`. For that, the child must inherit two environment variables,
and its interpreter must not ignore them.
"""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

FOLDER_VARIABLE = "GPUCOMM_RERUN_FOLDER"
STARTUP_FOLDER = str(Path(__file__).with_name("startup"))  # It must be on PYTHONPATH.

_PYTHON = re.compile(r"\b(python[\d.]*|torchrun)( |$)")
_ISOLATED_PYTHON = re.compile(r"\bpython[\d.]*( -[XW] ?\S+| -[^\scm]+)* -[^\sXWcm]*[IES]")  # -I, -E or -S
_REPLACED_PATH = re.compile(r"\bPYTHONPATH=(?!\S*\$\{?PYTHONPATH)")


def why_untraced(event: str, arguments: tuple[Any, ...]) -> str:
    """If this event starts a child that cannot be traced, return the reason. Call this directly from an audit hook."""
    if event == "subprocess.Popen":
        _, command, _, environment = arguments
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
    text = " ".join([_interpreter_of(words[0]), *words])
    if not _PYTHON.search(text):
        return ""
    if _ISOLATED_PYTHON.search(text):
        return "its Python was started with -I, -E or -S"
    variables = {os.fsdecode(name): os.fsdecode(value) for name, value in environment.items()}
    is_path_replaced = _REPLACED_PATH.search(text) and STARTUP_FOLDER not in text
    if is_path_replaced or STARTUP_FOLDER not in variables.get("PYTHONPATH", "") or FOLDER_VARIABLE not in variables:
        return f"it did not inherit PYTHONPATH and {FOLDER_VARIABLE}"
    return ""


def _interpreter_of(program: str) -> str:
    """Return the `#!` line of a script, such as the `accelerate` command. For any other program, return nothing."""
    with suppress(OSError), open(shutil.which(program) or "", "rb") as file:
        if file.read(2) == b"#!":
            return os.fsdecode(file.readline()).strip()
    return ""
