"""Writes the figures into the docs and the README."""

import math
import os
import re
from collections.abc import Set
from pathlib import Path
from statistics import median

from measure import PLANNER, Bench, Figures
from tolerances import RULES

from attnfuzz_mutate.workspace import Outcome

NAMES = {
    "grid allclose": "A grid of usual shapes, `allclose`",
    "grid twice": "The grid, twice the eager error",
    "own allclose": "attnfuzz's cases, `allclose`",
    "own twice": "attnfuzz's cases, twice the eager error",
}
UNCAUGHT = {"survived": "missed", "no-verdict": "no verdict"}

OFF_THE_GRID = {"fp8_kv", "fp8_qkv", "mla", "mla_absorbed", "tree", "chunk", "cache_layout", "v_head_size"}
OFF_THE_GRID |= {"bool_mask", "additive_mask", "append", "spare_tokens", "seqused_q"}


def share(part: int, whole: int) -> str:
    """Rounded down, so that a miss never reads as 100%."""
    return f"{part:,} of {whole:,} ({math.floor(1000 * part / max(whole, 1)) / 10:g}%)"


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [head, ["---"] * len(head), *rows])


def _groups(figures: Figures, off_the_grid: Set[str]) -> tuple[list[str], list[str]]:
    """The names of the mutants on which all methods are compared.

    One is left out if the gate's case needs a feature that the grid lacks, unless the grid catches it.
    """

    def is_on_the_grid(name: str, outcome: Outcome) -> bool:
        caught_by_grid = any(method.startswith("grid") for method in figures.baselines[name])
        return caught_by_grid or off_the_grid.isdisjoint(outcome.needs)

    tally = figures.mechanical
    shipped = [(fault.name, runs[0]) for fault, runs in figures.shipped.items() if fault.library != PLANNER]
    mechanical = [(one.name, tally.outcomes[one]) for one in tally.group("caught", "missed", "no-verdict")]
    return (
        [name for name, outcome in shipped if is_on_the_grid(name, outcome)],
        [name for name, outcome in mechanical if is_on_the_grid(name, outcome)],
    )


def _always_caught(figures: Figures) -> set[str]:
    caught = {
        fault.name for fault, runs in figures.shipped.items() if all(run.status == "caught" for run in runs)
    }
    return caught | {mutant.name for mutant in figures.mechanical.group("caught")}


def comparison(bench: Bench, off_the_grid: Set[str] = OFF_THE_GRID) -> str:
    figures = bench.figures
    groups, caught = _groups(figures, off_the_grid), _always_caught(figures)
    libraries = figures.kernels()
    # A false alarm of the gate would have ended the measurement.
    gate_alarms = "none"
    if "own" in bench.baselines.sources:
        gate_alarms = f"0 of {bench.baselines.false_alarms(libraries, 'own', RULES[0])[1]:,}"
    rows = [
        [
            "**attnfuzz's gate**",
            *(share(len(caught & set(group)), len(group)) for group in groups),
            gate_alarms,
        ]
    ]
    for source in bench.baselines.sources:
        for rule in RULES:
            method = f"{source} {rule}"
            scores = [
                share(sum(method in figures.baselines[name] for name in group), len(group))
                for group in groups
            ]
            rows.append(
                [
                    NAMES[method],
                    *scores,
                    "{:,} of {:,}".format(*bench.baselines.false_alarms(libraries, source, rule)),
                ]
            )
    return _table(["Method", "Faults that shipped", "Mechanical mutants", "False alarms, in cases"], rows)


def machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores = len(os.sched_getaffinity(0))
    return f"On {cores} core{'s' * (cores > 1)} of an {model[1] if model else 'unknown processor'}."


def _caught_on_each_seed(figures: Figures) -> str:
    by_seed = zip(*figures.shipped.values(), strict=True)
    caught = " / ".join(str(sum(run.status == "caught" for run in seed)) for seed in by_seed)
    return f"{caught} of {len(figures.shipped)}"


def caught_by_seed(figures: Figures) -> str:
    return f"On its three seeds, the gate catches {_caught_on_each_seed(figures)}."


def details(figures: Figures) -> str:
    tally = figures.mechanical
    runs = [run for runs in figures.shipped.values() for run in runs]
    by_seed = list(zip(*figures.shipped.values(), strict=True))
    requests = [run.requests for run in runs if run.requests is not None]
    mechanical = [outcome.requests for outcome in tally.outcomes.values() if outcome.requests is not None]
    kinds = sorted({mutant.kind for mutant in tally.outcomes})
    scored = tally.group("caught", "missed", "no-verdict")

    unbuilt = len(tally.group("no-build"))

    def of_kind(kind: str) -> str:
        part, whole = (sum(one.kind == kind for one in group) for group in (tally.group("caught"), scored))
        return f"{kind} {part} of {whole}"

    rows = [
        ["Faults that shipped, caught on each seed", _caught_on_each_seed(figures)],
        [
            "Median time, on each seed",
            " / ".join(f"{median(run.seconds for run in seed):.1f}" for seed in by_seed) + " s",
        ],
        [
            "Longest time, on each seed",
            " / ".join(f"{max(run.seconds for run in seed):.0f}" for seed in by_seed) + " s",
        ],
        [
            "Their shrunk cases with one request",
            f"{share(requests.count(1), len(requests))}; the median has {median(requests):g}",
        ],
        [
            "Mechanical mutants that build",
            f"{len(tally.outcomes) - unbuilt}; {unbuilt} more do not",
        ],
        ["Of those, compiled to the same code", str(len(tally.group("same-code")))],
        ["Unable to change a result, by reading", str(len(tally.group("equivalent")))],
        ["Caught, of the rest", share(len(tally.group("caught")), len(scored))],
        ["By kind", ", ".join(map(of_kind, kinds))],
        [
            "Shrunk to one request, of those caught in 60 cases",
            f"{share(mechanical.count(1), len(mechanical))}; the median has {median(mechanical):g}",
        ],
        [
            "Processor time of a gate that passes",
            ", ".join(
                f"`{Path(library).stem}` {seconds:.0f} s" for library, seconds in figures.gate_seconds.items()
            ),
        ],
    ]
    misses = [f"- `{mutant}`" for mutant in tally.group("missed", "no-verdict")]
    return _table(["Figure", "Value"], rows) + (
        "\n\nThe gate misses:\n\n" + "\n".join(misses) if misses else ""
    )


def faults(bench: Bench) -> str:
    figures = bench.figures
    methods = [(source, rule) for source in bench.baselines.sources for rule in RULES]
    rows = []
    for fault, runs in figures.shipped.items():
        times = " / ".join(UNCAUGHT.get(run.status, f"{run.seconds:.1f}") for run in runs)
        found = figures.baselines.get(fault.name)
        marks = ["" if found is None else "yes" if " ".join(one) in found else "no" for one in methods]
        name = fault.name.replace("_", " ")
        linked = f"[{name}]({fault.report})" if fault.report else name
        rows.append([linked, Path(fault.library).stem, times, *marks])
    names = [f"{source.title()}, {rule.replace('allclose', '`allclose`')}" for source, rule in methods]
    return _table(["Fault", "In", "Gate, seconds", *names], rows)


def write_between_marks(path: Path, name: str, text: str) -> None:
    marked = re.compile(rf"(<!-- mutation: {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    page, count = marked.subn(lambda found: f"{found[1]}{text}\n{found[2]}", path.read_text())
    if count != 1:
        raise ValueError(f"{path} must have one place for the table {name}")
    path.write_text(page)
