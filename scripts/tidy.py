"""Runs clang-tidy once on each source file of the project that one of the given builds compiles.

    python3 scripts/tidy.py CACHE_FOLDER BUILD_FOLDER...

Files that only nvcc compiles are read as CUDA host code. Most of the time goes to parsing headers, so files
that a build compiles as one are linted as one. A clean result leaves an empty file in the cache folder, whose
name is a hash of everything that the result depends on.
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TIDY = ["clang-tidy-22", "--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)


@dataclass(frozen=True)
class Unit:
    paths: list[Path]
    flags: list[str]


def flags_of(command: str, directory: Path) -> list[str]:
    """Returns the flags that affect what the code means, in a form that clang takes."""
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


def units(builds: list[str]) -> Iterator[Unit]:
    entries = [
        entry for build in builds for entry in json.loads(Path(build, "compile_commands.json").read_text())
    ]
    seen: set[Path] = set()
    # A kernel's source is compiled twice, and is linted as the CPU back end sees it.
    for entry in sorted(entries, key=lambda entry: "nvcc" in entry["command"].split()[0]):
        file = Path(entry["file"])
        included = re.findall(r'#include "(.+)"', file.read_text()) if file.parent.name == "Unity" else [file]
        paths = [
            path
            for path in (Path(os.path.normpath(one)) for one in included)
            if path.is_relative_to(ROOT) and not path.is_relative_to(ROOT / "build") and path not in seen
        ]
        seen.update(paths)
        if paths:
            yield Unit(paths, flags_of(entry["command"], Path(entry["directory"])))


def joined(paths: list[Path]) -> str:
    """Some checks look only at the main file, so this pastes the files in and does not include them.

    It blanks an include that an earlier file has too, since only a repeat within one file is a fault.
    """
    seen: set[str] = set()
    parts = []
    for path in paths:
        text = path.read_text()
        parts.append(INCLUDE.sub(lambda line: "" if line[0] in seen else line[0], text))
        seen.update(INCLUDE.findall(text))
    return "".join(parts)


def with_own_places(said: str, source: Path, paths: list[Path]) -> str:
    """Replaces each line number in the joined `source` with the file and line that it came from."""
    places = [f"{path}:{line + 1}:" for path in paths for line in range(path.read_text().count("\n"))]
    return re.sub(rf"{re.escape(str(source))}:(\d+):", lambda match: places[int(match[1]) - 1], said)


def fingerprint(source: Path, flags: list[str], tools: str) -> str:
    """Hashes the source with all its headers pasted in. It leaves out the checkout's path, for clones."""
    text = subprocess.check_output(["clang-22", "-E", "-frewrite-includes", "-w", *flags, source])
    text += f"{flags}{tools}".encode()
    return hashlib.sha256(text.replace(bytes(source), b"").replace(bytes(ROOT), b"")).hexdigest()


def lint(unit: Unit, cache: Path, tools: str) -> str:
    """Prints any complaints, and returns "unchanged", "clean" or "faulty"."""
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, f"joined{unit.paths[0].suffix}")
        source.write_text(joined(unit.paths))
        flags = [*unit.flags, *sorted({f"-iquote{path.parent}" for path in unit.paths})]
        record = cache / fingerprint(source, flags, tools)
        if record.exists():
            return "unchanged"
        done = subprocess.run([*TIDY, source, "--", *flags], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        print(with_own_places(done.stdout or done.stderr, source, unit.paths), flush=True)
        return "faulty"
    record.touch()
    return "clean"


def main() -> int:
    cache = Path(sys.argv[1])
    cache.mkdir(parents=True, exist_ok=True)
    tools = subprocess.check_output([TIDY[0], "--version"], text=True)
    tools += (ROOT / ".clang-tidy").read_text() + Path(__file__).read_text()
    found = sorted(units(sys.argv[2:]), key=lambda unit: -len(unit.paths))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(lambda unit: lint(unit, cache, tools), found))
    counts = ", ".join(f"{results.count(result)} {result}" for result in ("clean", "unchanged", "faulty"))
    print(f"clang-tidy: {sum(len(unit.paths) for unit in found)} files in {len(found)} units: {counts}")
    return 0 if found and "faulty" not in results else 1


if __name__ == "__main__":
    sys.exit(main())
