"""A copy of a project, in which changes are built and gated."""

import contextlib
import hashlib
import json
import os
import resource
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnfuzz_mutate import NoResult

MOST_BYTES = 1 << 30


@dataclass(frozen=True)
class Project:
    root: Path
    build: str
    """A shell command, run in the copy with $SUBJECT set to the library that is wanted."""
    subjects: Sequence[str]
    program: str = "attnfuzz"
    gate_flags: Sequence[str] = ()


@dataclass(frozen=True)
class Outcome:
    status: str
    """caught, survived, same-code (every library is unchanged), no-build or no-verdict."""
    subject: str = ""
    detail: str = ""
    seconds: float = 0
    """The wall time of the gate that caught it."""
    case_index: int | None = None
    requests: int | None = None
    """The number of requests in the shrunk case."""
    needs: Sequence[str] = ()
    """The features that the failing case uses."""


def _is_left_out(folder: Path) -> bool:
    """The copy omits version control, and environments and build folders, which hold the original's paths."""
    return folder.name in (".git", "attnfuzz-out", "__pycache__") or any(
        (folder / name).exists() for name in ("CMakeCache.txt", "pyvenv.cfg")
    )


def _links_into(root: Path, path: Path) -> bool:
    """Whether it is a link to something that the copy has."""
    if not path.is_symlink() or not path.resolve().is_relative_to(root):
        return False
    return not any(_is_left_out(root / parent) for parent in path.resolve().relative_to(root).parents[:-1])


def project_files(root: Path, out: Path) -> list[Path]:
    """Lists what to copy. A link that points outside is followed, so that no build writes through it."""
    found, size = [], 0
    for folder, folders, files in os.walk(root, followlinks=True):
        here = Path(folder)
        real = here.resolve()
        if here != root and (
            real == out
            or _is_left_out(real)
            or _links_into(root, here)
            or any(real == parent.resolve() for parent in here.parents)
        ):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name != ".git"]
        files = [name for name in files if (here / name).is_file()]
        found += [(here / name).relative_to(root) for name in [*files, *folders]]
        size += sum((here / name).stat().st_size for name in files)
        if size > MOST_BYTES:
            raise NoResult(f"{root} holds over 1 GiB, with what it links to; give --root a folder with less")
    return sorted(found)


def refuse_if_killed(done: "subprocess.CompletedProcess[str]") -> None:
    """Stops the run if a command was killed from outside, which says nothing about the mutant."""
    if -done.returncode in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        raise NoResult("a command was interrupted or killed; run the same command again to continue")


def _requests_of(case: dict[str, Any] | None) -> int | None:
    if case is None:
        return None
    calls = [case["backward"]["call"]] if "backward" in case else case.get("calls", [])
    parts = [*case.values(), *(call["compute"] for call in calls)]
    lists = [part["requests"] for part in parts if isinstance(part, dict) and "requests" in part]
    return max(map(len, lists), default=None)


class Workspace:
    def __init__(self, project: Project, files: Sequence[Path], folder: Path) -> None:
        """`folder` must not exist."""
        self.project = project
        self.folder = folder
        for file in files:
            source, target = project.root / file, folder / file
            target.parent.mkdir(parents=True, exist_ok=True)
            if _links_into(project.root, source):
                target.symlink_to(folder / source.resolve().relative_to(project.root))
            elif source.is_dir():
                target.mkdir(exist_ok=True)
            else:
                # The copy gets the current time, so that copied build outputs do not look up to date.
                shutil.copy(source, target)
                target.chmod(target.stat().st_mode | 0o200)
        self.originals: dict[str, str] = {}
        for subject in project.subjects:
            (folder / self.library_of(subject)).unlink(missing_ok=True)
            if complaint := self.build(subject):
                raise NoResult(
                    f"the build fails without any change, in a copy of {project.root}:\n{complaint}"
                )
            self.originals[subject] = self.digest(subject)

    @staticmethod
    def library_of(subject: str) -> str:
        return subject.rpartition(".so:")[0] + ".so" if ".so:" in subject else subject

    def digest(self, subject: str) -> str:
        library = self.folder / self.library_of(subject)
        if not library.is_file():
            raise NoResult(f"the build does not make {self.library_of(subject)}")
        return hashlib.sha256(library.read_bytes()).hexdigest()

    def build(self, subject: str) -> str:
        """Returns the end of a failed build's output, or an empty string if the build succeeds."""
        # With these, ccache serves all copies from one cache.
        cache = {"CCACHE_BASEDIR": str(self.folder), "CCACHE_NOHASHDIR": "1"}
        done = subprocess.run(
            self.project.build,
            shell=True,
            cwd=self.folder,
            env={**os.environ, **cache, "SUBJECT": self.library_of(subject)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        refuse_if_killed(done)
        return "" if done.returncode == 0 else done.stdout[-3000:] or f"exit code {done.returncode}"

    @contextlib.contextmanager
    def restoring(self, paths: Sequence[str]) -> Iterator[None]:
        before = {path: (self.folder / path).read_bytes() for path in paths}
        try:
            yield
        finally:
            for path, contents in before.items():
                if (self.folder / path).read_bytes() != contents:
                    (self.folder / path).write_bytes(contents)

    def gate(self, subject: str, flags: Sequence[str] = ()) -> Outcome:
        out = self.folder / "attnfuzz-out"
        shutil.rmtree(out, ignore_errors=True)
        command = [self.project.program, "gate", f"./{subject}", "--device", "cpu", "--fail-fast", "--json"]
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        start = time.monotonic()
        done = subprocess.run(
            [*command, "--out", out, *self.project.gate_flags, *flags],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        seconds = round(time.monotonic() - start, 2)
        refuse_if_killed(done)
        if done.returncode == 0:
            return Outcome("survived", seconds=seconds)
        result = json.loads(done.stdout) if done.stdout.startswith("{") else {}
        subjects = result.get("subjects", [])
        if done.returncode != 1 or not subjects:
            errors = [one["trouble"] for one in [result, *subjects] if one.get("trouble")]
            return Outcome("no-verdict", subject, "; ".join(errors) or done.stderr.strip())
        finding = next(finding for one in subjects for finding in one["findings"])
        return Outcome(
            "caught",
            subject,
            finding["fault"],
            seconds,
            finding["case_index"],
            _requests_of(finding["case"] if finding["shrink"]["runs"] else None),
            finding["needs"],
        )

    def changed_subjects(self) -> Iterator[str]:
        """Yields the libraries that a change alters, building each on demand. Raises NoBuild."""
        for subject in self.project.subjects:
            if complaint := self.build(subject):
                raise NoBuild(complaint)
            if self.digest(subject) != self.originals[subject]:
                yield subject

    def gate_changes(self, flags: Sequence[str] = ()) -> Outcome:
        outcome = Outcome("same-code")
        try:
            for subject in self.changed_subjects():
                latest = self.gate(subject, flags)
                if latest.status == "caught":
                    return latest
                if outcome.status != "no-verdict":
                    outcome = latest
        except NoBuild:
            return Outcome("no-build")
        return outcome


class NoBuild(Exception):
    pass
