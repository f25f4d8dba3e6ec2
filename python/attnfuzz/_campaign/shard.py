"""Runs one shard of a campaign on its node, and reports to the driver. Nothing here depends on Ray."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from attnfuzz._program import native_program, program_environment

RECORD_SUFFIX = ".record"
# These stay behind, because they name paths on the shard's node. Merging writes new ones.
_REPORTS = {"report.html", "junit.xml", "result.json", "summary.md"}
_POLL_SECONDS = 1
_LOG_BYTES = 2000
# This script asks Linux to kill it when its parent dies (PR_SET_PDEATHSIG), and then execs the program.
_TIED_TO_PARENT = """
import ctypes, os, signal, sys
ctypes.CDLL(None).prctl(1, ctypes.c_ulong(signal.SIGKILL))
for number in (signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
if os.getppid() == int(sys.argv[1]):
    os.execv(sys.argv[2], sys.argv[2:])
"""


@dataclass(frozen=True)
class Update:
    files: dict[str, bytes]
    """The files that are new or have changed."""
    code: int | None = None
    """The program's exit code, once it has ended."""
    log: str = ""
    """The node's name and the end of the program's output, once it has ended."""


def tell(text: str) -> None:
    """Prints a message with control characters escaped, since it may quote a node or a subject."""
    shown = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    print(f"attnfuzz: {shown}", file=sys.stderr, flush=True)


def is_finished(record: bytes) -> bool:
    return record.startswith(b"attnfuzz-shard finished:")


def shard_files(folder: Path) -> list[Path]:
    """Returns the record, the failing cases and their scripts."""
    files = [path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")]
    return [path for path in files if path.name not in _REPORTS]


class Shard:
    """Runs the program in a scratch folder that starts with `files`, and hands back what it writes there."""

    def __init__(self, words: list[str], files: dict[str, bytes], cwd: str | None, command: str) -> None:
        self._scratch = Path(tempfile.mkdtemp(prefix="attnfuzz-shard-"))
        self._out = self._scratch / "out"
        self._out.mkdir()
        for name, content in files.items():
            (self._out / name).write_bytes(content)
        self._known = dict(files)
        self._process: subprocess.Popen[bytes] | None = None
        program = [native_program(), words[0], "--resume", "--out", str(self._out), *words[1:]]
        with (self._scratch / "log").open("wb") as log:
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-I", "-c", _TIED_TO_PARENT, str(os.getpid()), *program],
                    cwd=cwd,
                    env=program_environment(command),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            except OSError as error:
                log.write(f"{error}; --upload sends the working folder to nodes that lack it".encode())

    def poll(self, stop: bool) -> Update:
        """Waits up to a second for the program to end. Do not call it again after it returns an exit code."""
        code = 2 if self._process is None else None
        if self._process is not None:
            if stop:
                self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = self._process.wait(_POLL_SECONDS)
        files = {}
        for path in shard_files(self._out):
            may_be_new = path.suffix == RECORD_SUFFIX or path.name not in self._known
            if may_be_new and (content := path.read_bytes()) != self._known.get(path.name):
                files[path.name] = self._known[path.name] = content
        if code is None:
            return Update(files)
        log = (self._scratch / "log").read_bytes()[-_LOG_BYTES:].decode(errors="replace").strip()
        shutil.rmtree(self._scratch, ignore_errors=True)
        return Update(files, code, f"on {socket.gethostname()}: {log}")
