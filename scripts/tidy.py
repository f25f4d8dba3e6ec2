"""Runs clang-tidy once on each source file of the project that one of the given builds compiles.

Files that only nvcc compiles are read as CUDA host code.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The paths that the static analyser follows in one function. With its default, CI would take too long.
ANALYSER = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=30000"]


def flags_of(command: str, directory: Path) -> list[str]:
    """The flags that bear on what the code means, in a form that clang takes."""
    words = shlex.split(command)
    if "--options-file" in words:
        at = words.index("--options-file")
        words[at : at + 2] = shlex.split((directory / words[at + 1]).read_text())
    kept = [word for word in words if word.startswith(("-D", "-I", "-isystem=", "-std="))]
    kept = [word.replace("-isystem=", "-isystem") for word in kept if word != "-DNDEBUG"]
    kept += [f"-isystem{path}" for flag, path in zip(words, words[1:], strict=False) if flag == "-isystem"]
    if Path(words[0]).name == "nvcc":
        toolkit = Path(words[0]).resolve().parent.parent
        cuda = ["-xcuda", "--cuda-host-only", "-nocudalib", "-Wno-unknown-cuda-version"]
        return [*kept, *cuda, f"--cuda-path={toolkit}"]
    return kept if words[-1].endswith(".c") else [*kept, "-xc++"]


def units(builds: list[str]) -> dict[Path, list[str]]:
    entries = [
        entry for build in builds for entry in json.loads(Path(build, "compile_commands.json").read_text())
    ]
    found: dict[Path, list[str]] = {}
    # A kernel's source is compiled twice, and is linted as the CPU back end sees it.
    for entry in sorted(entries, key=lambda entry: "nvcc" in entry["command"].split()[0]):
        path = Path(entry["file"])
        if path.is_relative_to(ROOT) and not path.is_relative_to(ROOT / "build"):
            found.setdefault(path, flags_of(entry["command"], Path(entry["directory"])))
    return found


def tidy(path: Path, flags: list[str]) -> bool:
    command = ["clang-tidy-22", "--quiet", str(path), "--", *flags, *ANALYSER]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(done.stdout or done.stderr, flush=True)
    return done.returncode == 0


def main() -> int:
    found = units(sys.argv[1:])
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = list(pool.map(tidy, found.keys(), found.values()))
    print(f"clang-tidy: {sum(clean)} of {len(clean)} files clean")
    return 0 if clean and all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
