"""Checks the rules of docs/internals/architecture.md on which folder may include files of which."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SUBJECT_INTERFACE = "harness/include"
CORE = ["problem", "oracle", "kernels", "harness", "subjects", "properties", "recording", "report"]
# The program and the Python extension reach kernels only as plug-ins.
FOR_FRONTS = ["problem", "oracle", "harness", "properties", "recording", "report", "fuzz"]
MAY_USE = {
    "problem": [],
    "oracle": ["problem"],
    "kernels": [],
    "harness": ["problem", "oracle"],
    "subjects": ["kernels", SUBJECT_INTERFACE],
    "properties": ["problem", "oracle", "harness"],
    "recording": ["problem", "oracle"],
    "report": ["problem"],
    "gtest": [],
    "fuzz": CORE,
    "cli": FOR_FRONTS,
    "python": FOR_FRONTS,
    "mutation": CORE,
}
INCLUDE_FOLDERS = [".", SUBJECT_INTERFACE, "kernels/include", "kernels/simt/include"]
# The oracle must not learn where keys lie, or it could share a kernel's mistake.
HIDDEN_FROM_ORACLE = ["problem/case.hpp", "problem/tensor/layout.hpp", "problem/attention/shapes.hpp"]
SUFFIXES = {".c", ".h", ".cpp", ".hpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def included(root: Path, source: Path) -> Iterator[Path]:
    """The project's own files that `source` includes, relative to the root."""
    for name in INCLUDE.findall(source.read_text()):
        for folder in [source.parent, *(root / folder for folder in INCLUDE_FOLDERS)]:
            if (folder / name).is_file():
                yield (folder / name).resolve().relative_to(root)
                break


def breaches(root: Path) -> Iterator[str]:
    for folder, others in MAY_USE.items():
        for source in sorted(path for path in (root / folder).rglob("*") if path.suffix in SUFFIXES):
            for header in included(root, source):
                allowed = any(header.is_relative_to(other) for other in [folder, *others])
                if not allowed or (folder == "oracle" and str(header) in HIDDEN_FROM_ORACLE):
                    yield f"{source.relative_to(root)} may not include {header}"


def main() -> int:
    root = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()
    found = list(breaches(root))
    print("\n".join(found) or "layers: no folder uses one that it may not")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
