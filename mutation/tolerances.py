"""Runs the baselines: a grid of usual shapes, and the gate's own cases, each under two tolerances."""

import resource
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from attnfuzz_mutate import NoResult
from attnfuzz_mutate.campaign import Journal
from attnfuzz_mutate.workspace import Workspace, refuse_if_killed

SOURCES = ("grid", "own")
RULES = ("allclose", "twice")
# A baseline runs all its cases on the library where the gate caught a mutant, and this share on the others.
ELSEWHERE = 0.06


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@dataclass
class Baselines:
    program: Path
    journal: Journal
    seed: int
    sources: Sequence[str]

    def _command(self, library: str, source: str, *limit: object) -> list[str]:
        return [str(word) for word in (self.program, f"./{library}", source, self.seed, *limit)]

    def calibrate(self, workspace: Workspace, library: str, source: str, cases: int, seconds: float) -> None:
        """Runs the right kernel: on the gate's `cases`, or on the grid for the gate's processor time."""

        def measure() -> list[str]:
            if complaint := workspace.build(library):
                raise NoResult(complaint)
            limit = ("cases", cases) if source == "own" else ("seconds", seconds)
            command = self._command(library, source, *limit)
            done = subprocess.run(command, cwd=workspace.folder, stdout=subprocess.PIPE, text=True)
            if done.returncode != 0:
                raise NoResult(f"the baseline fails on {library} without any change")
            return done.stdout.splitlines()

        self.journal.recall(f"right {source} {library}", measure)

    def right_lines(self, library: str, source: str) -> list[str]:
        return list(self.journal.get(f"right {source} {library}"))

    def false_alarms(self, libraries: Sequence[str], source: str, rule: str) -> tuple[int, int]:
        """Returns how many cases of the correct kernels the rule rejects, and the number of cases."""
        lines = [line.split() for library in libraries for line in self.right_lines(library, source)]
        return sum(line[2 + RULES.index(rule)] == "1" for line in lines), len(lines)

    def _rules_that_catch(self, workspace: Workspace, library: str, source: str, share: float) -> set[str]:
        lines = self.right_lines(library, source)
        lines = lines[: max(round(len(lines) * share), 1)]
        try:
            done = subprocess.run(
                self._command(library, source, "like", "/dev/stdin"),
                cwd=workspace.folder,
                input="\n".join(lines),
                capture_output=True,
                text=True,
                errors="replace",
                timeout=20 + 4 * float(lines[-1].split()[-1]),
            )
        except subprocess.TimeoutExpired:
            return set(RULES)
        refuse_if_killed(done)
        if done.returncode != 0:
            return set(RULES)
        found = [line.split() for line in done.stdout.splitlines()]
        return {rule for column, rule in enumerate(RULES, 2) if any(line[column] == "1" for line in found)}

    def catches(self, workspace: Workspace, library: str, others: Sequence[str]) -> list[str]:
        """Returns the baselines, such as "grid allclose", that catch the change in the workspace."""
        found: dict[str, set[str]] = {source: set() for source in self.sources}
        for one in [library, *(other for other in others if other != library)]:
            wanting = [source for source in self.sources if found[source] != set(RULES)]
            if not wanting:
                break
            if complaint := workspace.build(one):
                raise NoResult(complaint)
            run = partial(self._rules_that_catch, workspace, one)
            for source in wanting if workspace.digest(one) != workspace.originals[one] else []:
                found[source] |= run(source, 1 if one == library else ELSEWHERE)
        return sorted(f"{source} {rule}" for source, rules in found.items() for rule in rules)
