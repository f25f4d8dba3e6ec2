"""Runs clang-tidy once on each source file of the project that one of the given builds compiles.

Files that only nvcc compiles are read as CUDA host code. Most of the time goes to parsing headers, so files
with the same flags are first linted as one. Only if that is not clean, for any reason, is each linted alone.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# What a file defines outside any function or class. Two files with a name in common cannot be read as one.
DEFINED = re.compile(
    r"^(?!TEST|namespace|#|//|INSTANTIATE)"
    r"(?:\w[^(={;\n]*?[ &*])?(?<!::)(\w+)(?:\[\w*\])?(?: final)? *(?:[({=;]|:(?!:))",
    re.MULTILINE,
)
INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)
MOST_IN_A_BATCH = 16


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
        file = Path(entry["file"])
        included = re.findall(r'#include "(.+)"', file.read_text()) if file.parent.name == "Unity" else [file]
        for path in (Path(os.path.normpath(one)) for one in included):
            if path.is_relative_to(ROOT) and not path.is_relative_to(ROOT / "build"):
                found.setdefault(path, flags_of(entry["command"], Path(entry["directory"])))
    return found


def batches(found: dict[Path, list[str]]) -> list[list[Path]]:
    made: list[tuple[list[Path], set[str]]] = []
    for path, flags in found.items():
        text = path.read_text()
        names = set(DEFINED.findall(text))
        alone = path.suffix != ".cpp" or re.search(r"^(#define|using namespace)", text, re.MULTILINE)
        for paths, taken in [] if alone else made:
            fits = (
                paths[0].parent == path.parent and found[paths[0]] == flags and len(paths) < MOST_IN_A_BATCH
            )
            if fits and "*" not in taken and not names & taken:
                paths.append(path)
                taken |= names
                break
        else:
            made.append(([path], {"*"} if alone else names))
    return sorted((paths for paths, _ in made), key=len, reverse=True)


def joined(paths: list[Path]) -> str:
    """A header that an earlier file includes is left out, since only a repeat within a file is a fault."""
    seen: set[str] = set()
    parts = []
    for path in paths:
        text = path.read_text()
        parts.append(INCLUDE.sub(lambda line: "" if line[0] in seen else line[0], text))
        seen.update(INCLUDE.findall(text))
    return "".join(parts)


def complaints(path: Path, flags: list[str]) -> str:
    command = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(path), "--", *flags]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if done.returncode == 0 else done.stdout or done.stderr or f"exit code {done.returncode}"


def clean_together(paths: list[Path], flags: list[str]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as file:
        file.write(joined(paths))
        file.flush()
        said = complaints(Path(file.name), [*flags, f"-iquote{paths[0].parent}"])
    if said:
        first = next((line for line in said.splitlines() if "error" in line), said)
        print(
            f"clang-tidy: reading {len(paths)} files of {paths[0].parent.name}/ singly, after: {first}",
            flush=True,
        )
    return not said


def main() -> int:
    found = units(sys.argv[1:])

    def count_clean(paths: list[Path]) -> int:
        if len(paths) > 1 and clean_together(paths, found[paths[0]]):
            return len(paths)
        said = [complaints(path, found[path]) for path in paths]
        print("".join(said), end="", flush=True)
        return said.count("")

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        clean = sum(pool.map(count_clean, batches(found)))
    print(f"clang-tidy: {clean} of {len(found)} files clean")
    return 0 if found and clean == len(found) else 1


if __name__ == "__main__":
    sys.exit(main())
