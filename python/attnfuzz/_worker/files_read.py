"""Tells the parent which modules and data files the subject reads, so that --resume can notice changes."""

import importlib.util
import os
import sys
import sysconfig
from typing import Any

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
# These hold the machine's state, the standard library, and what compilers cache. None is the subject's code.
_PASSED_OVER = (
    *("/proc/", "/sys/", "/dev/", "/etc/", _PACKAGE + "_"),
    *(os.path.expanduser(f"~/{name}/") for name in (".cache", ".triton", ".nv")),
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep


def _source_of(path: str) -> str:
    """Maps cached bytecode to its source file, which an import may never open."""
    try:
        return importlib.util.source_from_cache(path) if path.endswith(".pyc") else path
    except ValueError:
        return path


def report_files_read() -> None:
    """Does nothing unless the run keeps a record."""
    if "ATTNFUZZ_FILES_READ" not in os.environ:
        return
    log = os.open(os.environ["ATTNFUZZ_FILES_READ"], os.O_WRONLY | os.O_APPEND)
    seen: set[str] = set()

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or isinstance(arguments[0], int):
            return
        path = _source_of(os.path.abspath(os.fsdecode(arguments[0])))
        if path in seen:
            return
        seen.add(path)
        # A file that the subject writes before it reads it is a scratch file, not an input.
        is_input = arguments[2] & os.O_ACCMODE == os.O_RDONLY
        is_standard = path.startswith(_STANDARD) and "-packages" not in path
        if is_input and not is_standard and not path.startswith(_PASSED_OVER):
            os.write(log, os.fsencode(path) + b"\0")

    sys.addaudithook(hook)
