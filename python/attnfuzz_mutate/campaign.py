"""Tries mutants in several copies at once, and remembers the outcomes."""

import dataclasses
import hashlib
import json
import queue
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from attnfuzz_mutate import NoResult
from attnfuzz_mutate.mutants import Mutant
from attnfuzz_mutate.workspace import Outcome, Project, Workspace

# Each mutant first gets the start of its gate, which catches most. A mutant that is listed as equivalent gets
# only this, as a check on its reason. One job and a short timeout keep an endless loop cheap.
SHORT_GATE = ("--first", "60", "--jobs", "1", "--hang-timeout", "2s")
# A hang counts only with the gate's own timeout, since a mutant may just be slow.
PATIENT_GATE = ("--first", "60", "--jobs", "1", "--no-shrink")

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def fingerprint(files: Iterable[Path], words: Iterable[str] = ()) -> str:
    whole = hashlib.sha256("\0".join(words).encode())
    for file in files:
        whole.update(hashlib.sha256(file.read_bytes() if file.is_file() else b"").digest())
    return whole.hexdigest()[:16]


class Journal:
    """An append-only file of outcomes, from which an interrupted run continues."""

    def __init__(self, path: Path, setting: str) -> None:
        self._path, self._setting = path, setting
        self._lock = threading.Lock()
        self._known: dict[str, Any] = {}
        for line in path.read_text(errors="replace").splitlines() if path.exists() else []:
            try:
                entry = json.loads(line)
                if entry["setting"] == setting:
                    self._known[entry["key"]] = entry["value"]
            except (ValueError, KeyError, TypeError):
                continue

    def get(self, key: str) -> Any:
        return self._known.get(key)

    def recall(self, key: str, measure: Callable[[], Any], keep: Callable[[Any], bool] | None = None) -> Any:
        if key not in self._known:
            value = self._known[key] = measure()
            if keep is not None and not keep(value):
                return value
            with self._lock, self._path.open("a") as file:
                file.write("\n" + json.dumps({"setting": self._setting, "key": key, "value": value}))
        return self._known[key]

    def outcome(self, key: str, measure: Callable[[], Outcome]) -> Outcome:
        """An outcome without a result is not saved, because an interrupt or a full disk may be its cause."""

        def keep(value: dict[str, Any]) -> bool:
            return value["status"] not in ("no-build", "no-verdict")

        return Outcome(**self.recall(key, lambda: dataclasses.asdict(measure()), keep))


class Campaign:
    def __init__(self, project: Project, files: Sequence[Path], scratch: Path, jobs: int, journal: Journal):
        self.journal = journal
        self.workspaces = [Workspace(project, files, scratch / str(job)) for job in range(jobs)]

    def each(self, items: Iterable[Item], work: Callable[[Workspace, Item], Answer]) -> Iterator[Answer]:
        idle: queue.SimpleQueue[Workspace] = queue.SimpleQueue()
        for workspace in self.workspaces:
            idle.put(workspace)

        def in_turn(item: Item) -> Answer:
            workspace = idle.get()
            try:
                return work(workspace, item)
            finally:
                idle.put(workspace)

        pool = ThreadPoolExecutor(len(self.workspaces))
        try:
            yield from pool.map(in_turn, items)
        finally:
            pool.shutdown(cancel_futures=True)

    def check_original(self) -> None:
        """The unchanged source must pass its gate, or else every mutant would count as caught."""
        workspace = self.workspaces[0]

        def gate(subject: str) -> float:
            outcome = workspace.gate(subject, SHORT_GATE)
            if outcome.status == "survived":
                outcome = workspace.gate(subject)
            if outcome.status != "survived":
                raise NoResult(f"{subject} does not pass its gate without any change: {outcome.detail}")
            return outcome.seconds

        for subject in workspace.project.subjects:
            self.journal.recall(f"original {subject}", partial(gate, subject))

    def _try(self, workspace: Workspace, mutant: Mutant, listed: bool) -> Outcome:
        def measure(flags: Sequence[str]) -> Outcome:
            if (workspace.folder / mutant.path).read_bytes() == original:
                (workspace.folder / mutant.path).write_bytes(mutant.applied_to(original))
            return workspace.gate_changes(flags)

        original = (workspace.folder / mutant.path).read_bytes()
        with workspace.restoring([mutant.path]):
            outcome = self.journal.outcome(f"{mutant.name} short", lambda: measure(SHORT_GATE))
            if outcome.status == "no-verdict" or outcome.detail == "hang":
                outcome = self.journal.outcome(f"{mutant.name} patient", lambda: measure(PATIENT_GATE))
            if outcome.status in ("survived", "no-verdict") and not listed:
                outcome = self.journal.outcome(mutant.name, lambda: measure(["--no-shrink"]))
        return outcome

    def run(
        self, mutants: Sequence[Mutant], count: int, listed: Collection[str]
    ) -> Iterator[tuple[Mutant, Outcome]]:
        """Tries the first `count` mutants that build."""
        while count > 0 and mutants:
            # Go file by file, because restoring a changed header forces a second build.
            batch = sorted(mutants[:count], key=lambda mutant: (mutant.path, mutant.start))
            mutants = mutants[count:]
            outcomes = self.each(batch, lambda workspace, one: self._try(workspace, one, one.name in listed))
            for mutant, outcome in zip(batch, outcomes, strict=True):
                count -= outcome.status != "no-build"
                yield mutant, outcome
