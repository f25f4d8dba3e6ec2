"""Sorts outcomes into a score."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from attnfuzz_mutate.mutants import Mutant
from attnfuzz_mutate.workspace import Outcome


@dataclass
class Tally:
    reasons: Mapping[str, str]
    outcomes: dict[Mutant, Outcome] = field(default_factory=dict)

    def group_of(self, mutant: Mutant) -> str:
        status = self.outcomes[mutant].status
        if status == "survived":
            return "equivalent" if mutant.name in self.reasons else "missed"
        return status

    def group(self, *names: str) -> list[Mutant]:
        return [mutant for mutant in self.outcomes if self.group_of(mutant) in names]

    def contradictions(self) -> list[Mutant]:
        return [mutant for mutant in self.group("caught") if mutant.name in self.reasons]

    def text(self) -> str:
        lines = []
        for mutant in self.group("missed", "no-verdict"):
            error = " ".join(self.outcomes[mutant].detail.split())
            lines += [f"# {mutant}", f"# no verdict: {error!r}"][: 2 if error else 1] + [mutant.name]
        if lines:
            lines.insert(
                0,
                "Not caught. If one cannot change any result, list it with a reason for --equivalent.",
            )
        lines += [f"Listed as equivalent, but caught: {one.name} {one}" for one in self.contradictions()]
        caught, scored = len(self.group("caught")), len(self.group("caught", "missed", "no-verdict"))
        lines.append(
            f"Caught {caught} of {scored}. Left out: {len(self.group('equivalent'))} listed as equivalent, "
            f"{len(self.group('same-code'))} that compile to the same code, "
            f"{len(self.group('no-build'))} that do not build."
        )
        return "\n".join(lines)
