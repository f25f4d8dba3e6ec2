"""Measures the gate and the baselines on the bundled kernels' mutants."""

import dataclasses
import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from shipped import Shipped, all_shipped
from tolerances import SOURCES, Baselines, children_seconds

from attnfuzz_mutate import NoResult
from attnfuzz_mutate.campaign import Campaign, Journal, fingerprint
from attnfuzz_mutate.equivalents import read_equivalents
from attnfuzz_mutate.mutants import Mutant, shuffled
from attnfuzz_mutate.tally import Tally
from attnfuzz_mutate.workspace import Outcome, Project, Workspace

ROOT = Path(__file__).resolve().parent.parent
KERNELS = [
    f"build/{name}.so" for name in ("plain", "prefill", "decode", "cascade", "decode-invariant", "mixed")
]
PLANNER = "build/planner.so"
BACKWARD_KERNELS = ["build/plain-backward.so", "build/backward.so"]
# These groups of kernels are scored only on patches.
PATCHED_KERNELS = {
    "serving": ["build/sparse.so", "build/kvcache.so"],
    "delta": ["build/delta-recurrent.so", "build/delta-chunked.so"],
}
BUILD = """
test -f build/build.ninja || cmake -S mutation/libraries -B build -G Ninja \\
  -DCMAKE_CXX_COMPILER=g++ -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
ninja -C build "${SUBJECT#build/}"
"""
GATE_CASES = 1000
SEEN_MUTANTS = 406
SEEN_BACKWARD_MUTANTS = 93


def mechanical_mutants(seed: int, folder: str = "kernels/src") -> list[Mutant]:
    """The kernels' argument checks are not mutated, because a gate passes only valid arguments."""
    files = sorted(path for path in (ROOT / folder).iterdir() if path.stem != "refusals")
    return shuffled(ROOT, [str(path.relative_to(ROOT)) for path in files], seed)


def fresh_mutants(seed: int) -> list[Mutant]:
    """Leaves out the mutants whose results were known while the generators were written."""
    seen = {mutant.name for mutant in mechanical_mutants(1)[:SEEN_MUTANTS]}
    return [mutant for mutant in mechanical_mutants(seed) if mutant.name not in seen]


def backward_mutants(seed: int) -> list[Mutant]:
    return mechanical_mutants(seed, "kernels/backward")


def fresh_backward_mutants(seed: int) -> list[Mutant]:
    seen = {mutant.name for mutant in backward_mutants(2)[:SEEN_BACKWARD_MUTANTS]}
    return [mutant for mutant in backward_mutants(seed) if mutant.name not in seen]


def shipped_in(libraries: Sequence[str]) -> list[Shipped]:
    return [fault for fault in all_shipped() if fault.library in libraries]


def _copied_files() -> list[Path]:
    folders = ("kernels", "subjects", "harness/include", "mutation/libraries")
    paths = [
        ROOT / "mutation/gate.toml",
        *(path for folder in folders for path in (ROOT / folder).rglob("*")),
    ]
    return sorted(path.relative_to(ROOT) for path in paths if path.is_file())


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


@dataclass
class Figures:
    shipped: dict[Shipped, list[Outcome]] = field(default_factory=dict)
    """One outcome for each seed."""
    mechanical: Tally = field(
        default_factory=lambda: Tally(read_equivalents(ROOT / "mutation/equivalent.txt"))
    )
    baselines: dict[str, list[str]] = field(default_factory=dict)
    """The baselines that catch each mutant, by the mutant's name."""
    gate_seconds: dict[str, float] = field(default_factory=dict)
    """Processor time on each right kernel."""

    def kernels(self) -> list[str]:
        return [library for library in self.gate_seconds if library != PLANNER]


class Bench:
    def __init__(
        self,
        programs: Path,
        out: Path,
        scratch: Path,
        jobs: int,
        libraries: Sequence[str] = (*KERNELS, PLANNER),
        cases: int = GATE_CASES,
        sources: Sequence[str] = SOURCES,
    ) -> None:
        self.figures = Figures()
        self._cases = cases
        flags = ["--file", "mutation/gate.toml", *([] if cases == GATE_CASES else ["--cases", str(cases)])]
        project = Project(ROOT, BUILD, libraries, str(programs / "attnfuzz"), flags)
        files = _copied_files()

        def journal(*names: str) -> Journal:
            inputs = [*(programs / name for name in names), *(ROOT / file for file in files)]
            return Journal(out / "outcomes.jsonl", fingerprint(inputs, flags))

        self.campaign = Campaign(project, files, scratch, jobs, journal("attnfuzz"))
        self.baselines = Baselines(
            programs / "attnfuzz_baselines", journal("attnfuzz", "attnfuzz_baselines"), 1, sources
        )

    def right_kernels(self, libraries: Iterable[str]) -> None:
        workspace = self.campaign.workspaces[0]

        def processor_time(library: str) -> float:
            before = children_seconds()
            if (outcome := workspace.gate(library)).status != "survived":
                raise NoResult(f"{library} does not pass its gate without any change: {outcome.detail}")
            return round(children_seconds() - before, 1)

        for library in libraries:
            seconds = self.campaign.journal.recall(f"right {library}", partial(processor_time, library))
            self.figures.gate_seconds[library] = seconds

    def shipped(self, faults: Iterable[Shipped], seeds: Sequence[int]) -> None:
        """Runs the faults one at a time, because they are timed."""
        workspace = self.campaign.workspaces[0]

        def measure(fault: Shipped) -> list[dict[str, object]]:
            with workspace.restoring(fault.files):
                fault.plant(workspace.folder)
                if complaint := workspace.build(fault.library):
                    raise NoResult(f"{fault.patch} does not build:\n{complaint}")
                return [
                    dataclasses.asdict(workspace.gate(fault.library, ["--seed", str(seed)])) for seed in seeds
                ]

        for fault in faults:
            known = self.campaign.journal.recall(f"{fault.key} {list(seeds)}", partial(measure, fault))
            outcomes = self.figures.shipped[fault] = [Outcome(**one) for one in known]
            _say(
                f"{fault.name}: "
                + "; ".join(
                    f"{one.detail or one.status} at case {one.case_index} in {one.seconds} s"
                    for one in outcomes
                )
            )

    def mechanical(self, mutants: Sequence[Mutant], count: int, trusts_list: bool = True) -> None:
        """A mutant that is listed as equivalent gets only a short gate, if the list is trusted."""
        tally = self.figures.mechanical
        for mutant, outcome in self.campaign.run(mutants, count, tally.reasons if trusts_list else ()):
            tally.outcomes[mutant] = outcome
            _say(f"{tally.group_of(mutant):<11}{mutant.name}  {mutant}")

    def compare(self) -> None:
        """Runs the baselines on the kernels' mutants that can change a result."""
        figures = self.figures
        libraries = figures.kernels()

        def calibrate(workspace: Workspace, pair: tuple[str, str]) -> None:
            self.baselines.calibrate(workspace, *pair, self._cases, figures.gate_seconds[pair[0]])

        def measure(workspace: Workspace, mutant: Mutant | Shipped) -> list[str]:
            if isinstance(mutant, Shipped):
                with workspace.restoring(mutant.files):
                    mutant.plant(workspace.folder)
                    return self.baselines.catches(workspace, mutant.library, [])
            with workspace.restoring([mutant.path]):
                file = workspace.folder / mutant.path
                file.write_bytes(mutant.applied_to(file.read_bytes()))
                library = figures.mechanical.outcomes[mutant].subject or next(workspace.changed_subjects())
                return self.baselines.catches(workspace, library, libraries)

        def recall(workspace: Workspace, mutant: Mutant | Shipped) -> list[str]:
            key = mutant.key if isinstance(mutant, Shipped) else mutant.name
            return list(self.baselines.journal.recall(key, partial(measure, workspace, mutant)))

        list(self.campaign.each(itertools.product(libraries, self.baselines.sources), calibrate))
        mutants: list[Mutant | Shipped] = [fault for fault in figures.shipped if fault.library != PLANNER]
        mutants += figures.mechanical.group("caught", "missed", "no-verdict")
        for mutant, catches in zip(mutants, self.campaign.each(mutants, recall), strict=True):
            figures.baselines[mutant.name] = catches
            _say(f"{mutant.name}: {', '.join(catches) or 'no baseline'}")
