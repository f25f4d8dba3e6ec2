"""The `attnfuzz-mutate` command."""

import argparse
import dataclasses
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from attnfuzz_mutate import NoResult
from attnfuzz_mutate.equivalents import read_equivalents
from attnfuzz_mutate.workspace import Project, project_files

try:
    from attnfuzz_mutate.campaign import Campaign, Journal, fingerprint
    from attnfuzz_mutate.mutants import shuffled
    from attnfuzz_mutate.tally import Tally
except ModuleNotFoundError as error:
    print(f"attnfuzz-mutate: needs {error.name}; install attnfuzz with the extra [mutate]", file=sys.stderr)
    sys.exit(2)


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="attnfuzz-mutate",
        description="Changes a kernel's source in a copy, and tells which changes its gate misses.",
        epilog="Exit codes: 0 all were caught; 1 some were not; 2 no result.",
    )
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="the C++ or CUDA files to change")
    add("--build", metavar="COMMAND", help="builds the library $SUBJECT for the CPU back end, from the root")
    add("--subject", action="append", metavar="LIBRARY", help="a library that --build makes; may be repeated")
    add("--root", type=Path, default=Path(), metavar="DIR", help="the folder to copy [this one]")
    add("--file", metavar="FILE", help="the gate file, inside the root [attnfuzz.toml, if there is one]")
    add("--cases", type=_positive, metavar="N", help="cases per gate, instead of the file's")
    add("--count", type=_positive, default=100, metavar="N", help="how many mutants [100]")
    add("--seed", type=int, default=1, metavar="N", help="chooses the mutants [1]")
    add("--equivalent", type=Path, metavar="FILE", help="lists mutants that cannot change a result, and why")
    add("-j", "--jobs", type=_positive, default=1, metavar="N", help="how many mutants to try at once [1]")
    add("--out", type=Path, default=Path("attnfuzz-out"), metavar="DIR", help="keeps outcomes [attnfuzz-out]")
    add("--program", metavar="FILE", help="the attnfuzz program [the one installed with this]")
    add("--list", action="store_true", help="only print the mutants")
    add("--json", action="store_true", help="print the outcomes as JSON")
    return parser


def _inside(root: Path, name: str) -> str:
    path = Path(os.path.abspath(name))
    path = path.parent.resolve() / path.name
    if not path.is_relative_to(root):
        raise NoResult(f"{name} is outside {root}; give --root a folder that holds it")
    return path.relative_to(root).as_posix()


def _program(named: str | None) -> str:
    installed = Path(__file__).parent.parent / "attnfuzz" / "bin" / "attnfuzz"
    found = shutil.which(named or (str(installed) if installed.exists() else "attnfuzz"))
    if found is None:
        raise NoResult(f"cannot find the program {named or 'attnfuzz'}; give --program")
    return os.path.abspath(found)


def _run(options: argparse.Namespace) -> int:
    root = options.root.resolve()
    sources = sorted({_inside(root, name) for name in options.sources})
    mutants = shuffled(root, sources, options.seed)
    if options.list:
        print("\n".join(f"{one.name}  {one}" for one in mutants[: options.count]))
        return 0
    if not options.build or not options.subject:
        raise NoResult("give --build and --subject")
    flags = [] if options.file is None else ["--file", _inside(root, options.file)]
    flags += [] if options.cases is None else ["--cases", str(options.cases)]
    subjects = [_inside(root, name) for name in options.subject]
    project = Project(root, options.build, subjects, _program(options.program), flags)
    tally = Tally(read_equivalents(options.equivalent) if options.equivalent else {})

    files = project_files(root, options.out.resolve())
    if stray := [name for name in sources if Path(name) not in files]:
        raise NoResult(f"{stray[0]} lies in a folder that is not copied")
    # Leave out notes and logs, so that adding a reason or saving the output does not discard the outcomes.
    inputs = [
        root / file
        for file in files
        if (root / file).is_file()
        and (file.suffix not in (".txt", ".log", ".md") or file.stem == "CMakeLists")
    ]
    inputs = [file for file in inputs if options.equivalent is None or file != options.equivalent.resolve()]
    setting = fingerprint([Path(project.program), *inputs], [project.build, *subjects, *flags])
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="attnfuzz-mutate-") as scratch:
        journal = Journal(options.out / "mutants.jsonl", setting)
        campaign = Campaign(project, files, Path(scratch), options.jobs, journal)
        campaign.check_original()
        for mutant, outcome in campaign.run(mutants, options.count, tally.reasons):
            tally.outcomes[mutant] = outcome
            print(f"{tally.group_of(mutant):<11}{mutant.name}  {mutant}", file=sys.stderr)

    records = [
        {**dataclasses.asdict(mutant), **dataclasses.asdict(outcome), "status": tally.group_of(mutant)}
        for mutant, outcome in tally.outcomes.items()
    ]
    record = {"format": "attnfuzz-mutants", "version": 1, "mutants": records}
    print(json.dumps(record, indent=2) if options.json else tally.text())
    if not tally.group("caught", "missed", "no-verdict", "equivalent"):
        raise NoResult("no mutant changed a library; does --build compile these sources, by relative paths?")
    return 1 if tally.group("missed", "no-verdict") or tally.contradictions() else 0


def main() -> None:
    options = _parser().parse_args()
    try:
        sys.exit(_run(options))
    except (NoResult, OSError) as error:
        print(f"attnfuzz-mutate: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        print("attnfuzz-mutate: interrupted; run the same command again to continue", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main()
