"""Checks the rules of docs/internals/architecture.md on which folder may include files of which.

python3 scripts/check_layers.py [CHECKOUT]
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SUBJECT_INTERFACE = "harness/include"
LIBRARIES = ["support", "problem", "oracle", "harness", "properties", "recording", "report"]
# The files of a folder may reach only these other folders, directly or through other headers. The program and
# the Python extension do not reach kernels/, because they load all kernels as plug-ins.
MAY_USE = {
    "support": [],
    "problem": ["support"],
    "oracle": ["support", "problem"],
    "harness": ["support", "problem", "oracle"],
    "properties": ["support", "problem", "oracle", "harness"],
    "recording": ["support", "problem", "oracle"],
    "report": ["support", "problem"],
    "kernels": [],
    "subjects": ["kernels", SUBJECT_INTERFACE],
    "gtest": [],
    "fuzz": [*LIBRARIES, "kernels", "subjects"],
    "mutation": [*LIBRARIES, "kernels", "subjects"],
    "driver": [*LIBRARIES, "fuzz"],
    "cli": [*LIBRARIES, "fuzz", "driver"],
    "python": [*LIBRARIES, "fuzz", "driver"],
}
# These headers say where keys lie in memory. An oracle that knew that could share a kernel's mistake.
HIDDEN_FROM_ORACLE = [
    "problem/case.hpp",
    "problem/attention/call.hpp",
    "problem/attention/shapes.hpp",
    "problem/delta/case.hpp",
    "problem/tensor/layout.hpp",
]
OPERATIONS = {"attention", "backward", "delta", "merge", "planner"}
# The first of each pair extends the second, and so may include its headers.
EXTENDS = {"backward": "attention"}
# An operation's headers may be included only from its own folders, from files named after it, from each
# layer's operations.* files, which dispatch to it, and from these.
MAY_NAME_OPERATIONS = [
    "problem/feature.hpp",  # It joins the features of all operations.
    "fuzz/case_file.cpp",  # These two fuzz the readers of all operations.
    "fuzz/recordings.cpp",
    "recording/settings.hpp",  # These three hold the one table of `judge`'s flags, for all operations.
    "recording/settings.cpp",
    "recording/flags.cpp",
    "mutation/baselines",  # This program applies the usual tolerance checks to attention kernels.
]
INCLUDE_FOLDERS = [".", SUBJECT_INTERFACE, "kernels/include", "kernels/simt/include"]
NAMED_PATHS = [*MAY_USE, *HIDDEN_FROM_ORACLE, *MAY_NAME_OPERATIONS, *INCLUDE_FOLDERS]
NAMED_PATHS += [f"problem/{operation}" for operation in sorted(OPERATIONS)]
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)

Includes = dict[Path, list[Path]]


def included(root: Path, source: Path) -> Iterator[Path]:
    """Yields the project's own files that `source` includes directly, relative to the root."""
    for name in INCLUDE.findall(source.read_text()):
        for folder in [source.parent, *(root / folder for folder in INCLUDE_FOLDERS)]:
            if (folder / name).is_file():
                yield (folder / name).resolve().relative_to(root)
                break


def is_within(path: Path, names: list[str]) -> bool:
    return any(path.is_relative_to(name) for name in names)


def forbidden_chains(source: Path, includes: Includes) -> Iterator[list[Path]]:
    """Yields the shortest chain of includes to each header that `source` must not reach."""
    layer = source.parts[0]
    chains, seen = [[source]], {source}
    for chain in chains:
        for header in includes.get(chain[-1], []):
            if header in seen:
                continue
            seen.add(header)
            is_hidden = layer == "oracle" and str(header) in HIDDEN_FROM_ORACLE
            if is_hidden or not is_within(header, [layer, *MAY_USE[layer]]):
                yield [*chain, header]
            else:
                chains.append([*chain, header])


def foreign_operations(source: Path, header: Path) -> set[str]:
    """The operations that `header` belongs to and `source` does not. kernels/planner is only a subject."""
    if header.parts[0] == "kernels" or source.stem == "operations" or is_within(source, MAY_NAME_OPERATIONS):
        return set()
    own = {*source.parent.parts, source.stem}
    return OPERATIONS.intersection(header.parent.parts) - own - {EXTENDS.get(name) for name in own}


def violations(root: Path) -> Iterator[str]:
    for name in NAMED_PATHS:
        if not (root / name).exists():
            yield f"check_layers.py names {name}, which does not exist"

    sources = sorted(path for name in MAY_USE for path in (root / name).rglob("*") if path.suffix in SUFFIXES)
    includes = {path.relative_to(root): list(included(root, path)) for path in sources}
    for source, headers in includes.items():
        for chain in forbidden_chains(source, includes):
            yield f"{source} may not reach {chain[-1]}: {' -> '.join(map(str, chain))}"
        for header in headers:
            for operation in foreign_operations(source, header):
                yield f"{source} is outside the folders of {operation}, so it may not include {header}"


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()
    found = list(violations(root))
    print("\n".join(found) or "layers: every include obeys the rules")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
