"""A child's side of a job. Its start is on the way to the first test, so it imports little."""

import faulthandler
import json
import os
from importlib import import_module

ANSWER = b"gpucomm-answer "


def serve(job: str, seconds: str, *arguments: str) -> None:
    # Ends a stuck child whose parent was killed. This watchdog needs no GIL.
    faulthandler.dump_traceback_later(min(float(seconds), 1e6), exit=True)
    module, _, generator = job.partition(":")
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)
        for answer in getattr(import_module(f".{module}", __package__), generator)(*arguments):
            answers.write(b"\n" + ANSWER + json.dumps(answer, default=_fields, ensure_ascii=False).encode() + b"\n")
            answers.flush()
    os._exit(0)  # the driver's exit handlers can be slow, or hang


def _fields(struct: object) -> object:
    import msgspec

    return msgspec.to_builtins(struct)
