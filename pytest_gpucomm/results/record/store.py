"""Reads and writes report files."""

import json
import os
import re
import socket
import uuid
from pathlib import Path
from typing import Any

import msgspec

from pytest_gpucomm.errors import BadInput
from pytest_gpucomm.logs import plain
from pytest_gpucomm.logs.text import name_of
from pytest_gpucomm.results.lines import first_line
from pytest_gpucomm.results.record import FORMAT, Report
from pytest_gpucomm.results.record.migration import migrate
from pytest_gpucomm.results.record.plausibility import flaws
from pytest_gpucomm.units import MiB, exact_size

MAX_REPORT_SIZE = 256 * MiB
_START_OF_A_REPORT = re.compile(r'{"format":[0-9]+,"version":"[^"]*","started":')


class _Header(msgspec.Struct):
    format: int | None = None


class _AnyReport(msgspec.Struct):
    """The keys that a report of every format has."""

    format: int
    verdict: str
    simulated: bool


def expand_host(path: str) -> Path:
    return Path(os.path.expanduser(path.replace("{host}", socket.gethostname())))


def check_writable(path: str) -> Path:
    """Return where a report will go, as an absolute path because a test may change the working folder.

    Raises:
        BadInput: The file cannot be written, or writing it would destroy a file that is not a report.
    """
    target = expand_host(path).absolute()
    try:
        if target.is_dir():
            raise BadInput(f"cannot write a report to {target}: it is a folder; name a .json or .html file")
        if target.suffix.lower() not in (".json", ".html"):
            raise BadInput(f"cannot write a report to {target}: the name must end in .json or .html")
        if _holds_other_data(target):
            raise BadInput(f"will not overwrite {target}, which is not a gpucomm report: move it, or name another file")
        target.parent.mkdir(parents=True, exist_ok=True)
        (draft := _draft_of(target)).touch()  # On Windows, tempfile retries for ever in a folder that it may not write.
        draft.unlink()
    except FileExistsError as error:
        raise BadInput(f"cannot write a report to {target}: {error.filename} is not a folder") from error
    except OSError as error:
        raise BadInput(f"cannot write a report to {target}: {error.strerror}") from error
    return target


def _draft_of(path: Path) -> Path:
    return path.with_name(f".gpucomm-{uuid.uuid4().hex}.tmp")


def _holds_other_data(path: Path) -> bool:
    """Return whether a file exists at `path` that is neither empty nor one of our reports."""
    if not path.exists() or not path.stat().st_size:
        return False
    try:
        text = read_text(path, MAX_REPORT_SIZE)
        if path.suffix.lower() == ".html":
            return "gpucomm</title>" not in text  # The title of every release's pages ends like that.
        if not _START_OF_A_REPORT.match(text):  # A copy of a report that was cut off still starts like one.
            msgspec.json.decode(text, type=_AnyReport)
    except (BadInput, msgspec.DecodeError, RecursionError):
        return True
    return False


def as_json(report: Report) -> bytes:
    # Output that was not UTF-8 arrives as lone surrogates, which msgspec refuses to write.
    text = json.dumps(msgspec.to_builtins(report), ensure_ascii=False).encode(errors="replace")
    return msgspec.json.encode(json.loads(text)) + b"\n"


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file, so that a reader finds either the old file or the whole new one."""
    draft = _draft_of(path)
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise BadInput(f"cannot write a report to {path}: {error.strerror}") from error
    finally:
        draft.unlink(missing_ok=True)


def read_text(path: str | Path, limit: int) -> str:
    """Return a file's text, in whichever Unicode encoding it was saved. Refuse a file of more than `limit` bytes."""
    return _read_utf8(path, limit).decode()


def _read_utf8(path: str | Path, limit: int) -> bytes:
    """Return a file's text as UTF-8 bytes. Refuse a file of more than `limit` bytes.

    An ASCII file is returned without being decoded and encoded again, because `fleet` reads gigabytes of reports.
    """
    name = name_of(Path(path))
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size or limit  # A pipe has no size, so the limit bounds its read.
            if size > limit or len(data := file.read(size + 1)) > limit:
                raise BadInput(f"{name} is larger than the limit of {exact_size(limit)}")
        encoding = json.detect_encoding(data)
        return data if encoding == "utf-8" and data.isascii() else data.decode(encoding).encode()
    except IsADirectoryError as error:
        raise BadInput(f"{name} is a folder; name a file, or give fleet a folder that holds .json reports") from error
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{name} is not Unicode text (byte {error.start:,}); save it as UTF-8") from error


def load(path: str | Path) -> Report:
    text = _read_utf8(path, MAX_REPORT_SIZE)
    try:
        return decode(text)
    except BadInput as fault:
        raise BadInput(f"{name_of(Path(path))} {plain(first_line(str(fault)))}") from fault


def decode(text: bytes) -> Report:
    """Decode a report of the current format or an earlier one.

    Raises:
        BadInput: The text is not a usable report. The message, such as "is empty", is meant to follow the file's name.
    """
    start = text.lstrip()[:1]
    if not start:
        raise BadInput("is empty")
    if start == b"<":
        raise BadInput("is HTML or XML, not a JSON report; write one with --gpucomm-report=FILE.json")
    if start != b"{":
        raise BadInput("is not a gpucomm report: it does not start with a JSON object")
    try:
        # A newer format may change any other field, so the number is read first. `as_json` puts it at the start.
        is_current = text.startswith(b'{"format":%d,' % FORMAT)
        number = FORMAT if is_current else msgspec.json.decode(text, type=_Header).format
        if number is None:
            raise BadInput("is not a gpucomm report: it has no format number")
        if not 1 <= number <= FORMAT:
            fix = "; upgrade pytest-gpucomm to read this newer report" if number > FORMAT else ""
            raise BadInput(f"has format {number}, and this release reads formats 1 to {FORMAT}{fix}")
        report = msgspec.json.decode(text, type=Report)
        migrate(report, text)
    except (msgspec.ValidationError, RecursionError) as error:
        raise BadInput(f"is damaged, or not a gpucomm report: {error}") from error
    except msgspec.DecodeError as error:
        raise BadInput(f"is damaged or cut off: {error}") from error
    if flaw := next(flaws(report), None):
        raise BadInput(flaw)
    return report


def schema() -> dict[str, Any]:
    """The JSON Schema that is published as docs/report.schema.json."""
    published = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Report)}
    report = published["$defs"]["Report"]
    report["properties"]["format"] = {"const": FORMAT}
    report["required"].insert(0, "format")
    return published
