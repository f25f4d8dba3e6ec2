"""Scores the gate on mutants of the bundled kernels. mutation/run starts it."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import table
from measure import (
    BACKWARD_KERNELS,
    KERNELS,
    PATCHED_KERNELS,
    PLANNER,
    ROOT,
    Bench,
    backward_mutants,
    fresh_backward_mutants,
    fresh_mutants,
    mechanical_mutants,
    shipped_in,
)
from shipped import all_shipped

from attnfuzz_mutate import NoResult

README_LEAD = (
    "Faults planted in the bundled kernels, and which checks catch them "
    "([method](docs/internals/mutation.md)):"
)
PAGE = ROOT / "docs/internals/mutation.md"
QUICK_FAULTS = ("infinity_is_50000", "page_id_taken_as_unique", "decodes_told_by_shape")


def shortfalls(bench: Bench, timed: bool, percent: int) -> list[str]:
    figures, tally = bench.figures, bench.figures.mechanical
    found = [f"{mutant.name} is listed as equivalent, but was caught" for mutant in tally.contradictions()]
    for fault, runs in figures.shipped.items():
        if any(run.status != "caught" or (timed and run.seconds > 60) for run in runs):
            found.append(f"{fault.name} is not caught on every seed, or not within 60 s")
    for seed in zip(*figures.shipped.values(), strict=True):
        if timed and median(run.seconds for run in seed) > 2:
            found.append("the median time of a seed is above 2 s")
    if len(tally.group("caught")) < percent / 100 * len(tally.group("caught", "missed", "no-verdict")):
        found.append(f"under {percent}% of the mechanical mutants are caught")
    return found


def report(short: list[str]) -> int:
    """Prints the shortfalls, and returns the exit code."""
    print("".join(f"\nShort: {line}" for line in short))
    return 1 if short else 0


def whole(programs: Path, out: Path, scratch: Path, seed: int, count: int) -> Bench:
    bench = Bench(programs, out, scratch, len(os.sched_getaffinity(0)))
    bench.right_kernels([*KERNELS, PLANNER])
    bench.shipped(shipped_in([*KERNELS, PLANNER]), (1, 2, 3))
    bench.mechanical(fresh_mutants(seed), count)
    bench.compare()
    comparison = table.comparison(bench)
    table.write_between_marks(ROOT / "README.md", "comparison", f"{README_LEAD}\n\n{comparison}")
    table.write_between_marks(PAGE, "comparison", comparison)
    table.write_between_marks(
        PAGE, "details", f"## Figures\n\n{table.machine()}\n\n{table.details(bench.figures)}"
    )
    table.write_between_marks(PAGE, "faults", table.faults(bench))
    return bench


def backward(programs: Path, out: Path, scratch: Path, seed: int, count: int) -> Bench:
    bench = Bench(programs, out, scratch, len(os.sched_getaffinity(0)), BACKWARD_KERNELS, sources=["grid"])
    bench.right_kernels(BACKWARD_KERNELS)
    bench.shipped(shipped_in(BACKWARD_KERNELS), (1, 2, 3))
    bench.mechanical(fresh_backward_mutants(seed), count)
    bench.compare()
    table.write_between_marks(PAGE, "backward comparison", table.comparison(bench, off_the_grid=set()))
    table.write_between_marks(
        PAGE, "backward details", f"{table.machine()}\n\n{table.details(bench.figures)}"
    )
    table.write_between_marks(PAGE, "backward faults", table.faults(bench))
    return bench


def patches_alone(programs: Path, out: Path, scratch: Path, group: str) -> int:
    """Scores one group's patches, with no baselines."""
    kernels = PATCHED_KERNELS[group]
    bench = Bench(programs, out, scratch, 1, kernels, sources=[])
    bench.right_kernels(kernels)
    bench.shipped(shipped_in(kernels), (1, 2, 3))
    figures = f"{table.machine()} {table.caught_by_seed(bench.figures)}\n\n{table.faults(bench)}"
    table.write_between_marks(PAGE, f"{group} faults", figures)
    print(figures)
    return report(shortfalls(bench, timed=False, percent=0))


def quick(programs: Path, scratch: Path) -> Bench:
    """Gates only the plain kernel and the planner, which compile quickest. Other patches need only apply."""
    bench = Bench(programs, scratch, scratch, 1, [KERNELS[0], PLANNER], cases=200)
    workspace = bench.campaign.workspaces[0]
    for fault in all_shipped():
        with workspace.restoring(fault.files):
            fault.plant(workspace.folder)
    mutants = mechanical_mutants(1)
    if stale := set(bench.figures.mechanical.reasons) - {
        mutant.name for mutant in mutants + backward_mutants(1)
    }:
        raise NoResult(f"equivalent.txt names mutants that no longer exist: {', '.join(sorted(stale))}")
    bench.right_kernels([KERNELS[0]])
    bench.shipped([fault for fault in all_shipped() if fault.name in QUICK_FAULTS], (1,))
    bench.mechanical([mutant for mutant in mutants if mutant.path.endswith("plain.cu")], 3)
    bench.compare()
    return bench


def equivalents(programs: Path, out: Path, scratch: Path, of_backward: bool) -> int:
    """Runs the whole gate on each mutant that is listed as equivalent, and leaves the docs alone."""
    kernels = BACKWARD_KERNELS if of_backward else KERNELS
    bench = Bench(programs, out, scratch, len(os.sched_getaffinity(0)), kernels)
    bench.right_kernels(kernels)
    tally = bench.figures.mechanical
    mutants = backward_mutants(1) if of_backward else mechanical_mutants(1)
    listed = [mutant for mutant in mutants if mutant.name in tally.reasons]
    bench.mechanical(listed, len(listed), trusts_list=False)
    print(tally.text())
    return int(bool(tally.contradictions()))


def main() -> int:
    parser = argparse.ArgumentParser(prog="mutation/run", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few mutants, and leave the docs alone")
    parser.add_argument(
        "--equivalents",
        action="store_true",
        help="the whole gate on the mutants that are listed as equivalent",
    )
    parser.add_argument("--backward", action="store_true", help="the backward kernels, and not the others")
    groups = parser.add_mutually_exclusive_group()
    for group in PATCHED_KERNELS:
        groups.add_argument(
            f"--{group}",
            dest="group",
            action="store_const",
            const=group,
            help=f"only the {group} kernels' faults",
        )
    parser.add_argument("--seed", type=int, default=2, help="it chooses the mechanical mutants")
    parser.add_argument("--count", type=int, default=100, help="the number of mechanical mutants")
    parser.add_argument("--programs", type=Path, required=True, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.quick and options.backward:
        parser.error("--quick has no backward mutants")
    if options.group and (options.quick or options.equivalents or options.backward):
        parser.error(f"--{options.group} takes none of --quick, --equivalents and --backward")
    measure = backward if options.backward else whole
    out = ROOT / "build/mutation"
    out.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix="attnfuzz-mutation-") as scratch:
            if options.group:
                return patches_alone(options.programs, out, Path(scratch), options.group)
            if options.equivalents:
                return equivalents(options.programs, out, Path(scratch), options.backward)
            bench = (
                quick(options.programs, Path(scratch))
                if options.quick
                else measure(options.programs, out, Path(scratch), options.seed, options.count)
            )
    except NoResult as error:
        print(f"mutation/run: {error}", file=sys.stderr)
        return 2
    comparison = table.comparison(bench, off_the_grid=set() if options.backward else table.OFF_THE_GRID)
    print(comparison, table.details(bench.figures), sep="\n\n")
    short = shortfalls(
        bench, timed=not (options.quick or options.backward), percent=95 if options.backward else 98
    )
    return report(short)


if __name__ == "__main__":
    sys.exit(main())
