"""Compares a result of the corpus with the line that its test marks as `delayed`."""

import re
from pathlib import Path

CORPUS = Path(__file__).parent


def grade(result):
    """Return "found" or "clean" for the right result of a racy or a correct test, and otherwise what went wrong."""
    search = result.get("races") or {}
    races = search.get("found", [])
    if search.get("status") != "searched":
        return f"not searched: {search.get('reason') or result['message']}"
    file, name = re.match(r"(.*)::(\w+)", result["id"]).groups()
    if "racy" not in result["id"]:
        return "false alarm" if races else "clean"
    named = [(race.get("access") or race["delayed"]).get("line") for race in races]
    return "found" if named == [marked_line(file, name)] else f"named {named}" if races else "missed"


def marked_line(file, test):
    """Return the first marked line of the kernel that has the test's name, or else of the test or its helper."""
    for path, start in ("kernels.cu", f"void {test.removeprefix('test_')}("), (file, f"def {test}("), (file, "def "):
        lines = list(enumerate((CORPUS / path).read_text().splitlines(), 1))
        first = next((number for number, line in lines if start in line), len(lines))
        if marked := next((number for number, line in lines[first:] if line.endswith(" delayed")), None):
            return f"{path}:{marked}"
    raise LookupError(f"{test} marks no line")
