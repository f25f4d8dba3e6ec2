"""Runs the marked blocks of Markdown pages against a moved installation, outside the checkout.

A mark is a comment on the line before a fence:

    <!-- check: run -->               bash runs the block, which must exit with 0
    <!-- check: run exit=1 -->        or with that code
    <!-- check: run needs=gpu -->     and is skipped without a gpu, nvcc or clang; join several by commas
    <!-- check: output -->            the last run printed these lines; ... stands for any text
    <!-- check: write file=NAME -->   the block is saved under that name
    <!-- check: quote file=PATH -->   the block is part of that file of the checkout

Each page gets an empty folder, where each of its blocks starts in a shell of its own. ATTNFUZZ_PREFIX names
the installation, whose program is on the PATH. The compile commands of the examples are left in
build/examples, for tidy.py.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MARK = re.compile(r"^[ \t]*<!--\s*check:(.*?)-->\n(?:```.*\n((?:.*\n)*?)```$)?", re.MULTILINE)
OPTIONS = {"run": {"exit", "needs"}, "output": set(), "write": {"file"}, "quote": {"file"}}
PROBES = {"gpu": "attnfuzz list --device cuda", "nvcc": "nvcc --version", "clang": "clang++-19 --version"}
INCLUDE_FOLDERS = ["gtest/include", "harness/include", "kernels/include", "kernels/simt/include"]
WATCHDOG_SECONDS = 900


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Block:
    place: str
    kind: str
    options: dict[str, str]
    text: str


def blocks_of(page: Path) -> Iterator[Block]:
    """A mark that cannot be obeyed is an error, so that a typo cannot leave a command unchecked."""
    text = page.read_text()
    for match in MARK.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        place = f"{page.name}:{line}"
        kind, *words = match[1].split() or [""]
        options = {key: value for key, _, value in (word.partition("=") for word in words)}
        if kind not in OPTIONS or not options.keys() <= OPTIONS[kind] or not all(options.values()):
            raise Failure(f"{place}: cannot read the mark '{match[1].strip()}'")
        if "file" in OPTIONS[kind] and "file" not in options:
            raise Failure(f"{place}: the mark needs file=")
        if not match[2]:
            raise Failure(f"{place}: the mark is not directly before a fenced block")
        yield Block(place, kind, options, match[2])


def marked_pages() -> list[Path]:
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    if marked := [page for page in pages if MARK.search(page.read_text())]:
        return marked
    raise Failure("no page of the manual has a marked block")


class Reader:
    """Follows the blocks of one page."""

    def __init__(self, prefix: Path, folder: Path) -> None:
        self.folder = folder
        self.output: str | None = ""  # This is None after a run that was skipped.
        self.runs = 0
        # The fuzz targets are not installed, so the guide has its reader name their folder.
        self.environment = {
            key: value
            for key, value in os.environ.items()
            if key == "ATTNFUZZ_FUZZERS" or not key.startswith("ATTNFUZZ")
        }
        self.environment |= {
            "ATTNFUZZ_PREFIX": str(prefix),
            "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
            "CMAKE_BUILD_PARALLEL_LEVEL": str(len(os.sched_getaffinity(0))),
        }

    def follow(self, block: Block) -> None:
        if block.kind == "run":
            self.run(block)
        elif block.kind == "output":
            self.compare(block)
        elif block.kind == "write":
            path = self.folder / block.options["file"]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(block.text)
        elif block.text not in (ROOT / block.options["file"]).read_text():
            raise Failure(f"{block.place}: this text is not in {block.options['file']}")

    def bash(self, script: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["bash", "-euo", "pipefail", "-c", script],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=WATCHDOG_SECONDS,
            check=False,
        )

    def run(self, block: Block) -> None:
        for need in filter(None, block.options.get("needs", "").split(",")):
            if need not in PROBES:
                raise Failure(f"{block.place}: needs= takes {', '.join(PROBES)}, not {need}")
            if self.bash(PROBES[need]).returncode != 0:
                print(f"skipped {block.place}: no {need}", flush=True)
                self.output = None
                return
        start = time.monotonic()
        done = self.bash(block.text)
        self.output = done.stdout
        self.runs += 1
        if str(done.returncode) != (wanted := block.options.get("exit", "0")):
            raise Failure(
                f"{block.text}{done.stdout}{block.place}: exit code {done.returncode}, not {wanted}"
            )
        print(f"ok      {block.place} in {time.monotonic() - start:.1f} s", flush=True)

    def compare(self, block: Block) -> None:
        if self.output is None:
            return
        for line in block.text.splitlines():
            pattern = ".*".join(re.escape(part) for part in line.split("..."))
            if not re.search(f"^{pattern}$", self.output, re.MULTILINE):
                raise Failure(f"{self.output}{block.place}: the output above lacks the line\n{line}")


def install(build: Path, scratch: Path) -> Path:
    first = scratch / "installed"
    subprocess.run(["cmake", "--install", build, "--prefix", first], stdout=subprocess.DEVNULL, check=True)
    return first.rename(scratch / "moved elsewhere")


def lint_entries(prefix: Path, folder: Path) -> Iterator[dict[str, str]]:
    """Yields the compile commands under `folder`, with the checkout's files in place of their copies."""
    includes = [f"-I{ROOT / name}" for name in INCLUDE_FOLDERS]
    for database in sorted(folder.rglob("compile_commands.json")):
        for entry in json.loads(database.read_text()):
            source = Path(entry["file"])
            if wrapped := re.fullmatch(r'#include "(.*)"\n', source.read_text()):
                source = Path(wrapped[1])
            if source.is_relative_to(prefix):
                originals = [ROOT / "cmake/package" / source.name]
            else:
                originals = list((ROOT / "examples").glob(f"{source.parent.name}/{source.name}"))
            compiler, *words = shlex.split(entry["command"])
            if "--options-file" in words:  # It only lists the installation's include folders.
                del words[words.index("--options-file") : words.index("--options-file") + 2]
            for original in filter(Path.exists, originals):
                command = shlex.join([compiler, *includes, *words[:-1], str(original)])
                # The folder's name is random, and would keep tidy.py from reusing a clean result.
                command = command.replace(str(folder), "/scratch")
                yield {"directory": str(ROOT), "file": str(original), "command": command}


def check(build: Path, pages: list[Path], scratch: Path) -> None:
    prefix = install(build, scratch)
    for page in pages or marked_pages():
        reader = Reader(prefix, Path(tempfile.mkdtemp(prefix=f"{page.stem}-", dir=scratch)))
        blocks = list(blocks_of(page))
        for block in blocks:
            reader.follow(block)
        if reader.runs == 0 and {block.kind for block in blocks} != {"quote"}:
            raise Failure(f"{page.name}: no block was run")
    database = ROOT / "build/examples/compile_commands.json"
    database.parent.mkdir(parents=True, exist_ok=True)
    database.write_text(json.dumps(list(lint_entries(prefix, scratch)), indent=2))


def main() -> int:
    try:
        with tempfile.TemporaryDirectory(prefix="attnfuzz-examples-") as scratch:
            check(Path(sys.argv[1]), [Path(page) for page in sys.argv[2:]], Path(scratch).resolve())
    except (Failure, OSError, subprocess.SubprocessError) as failure:
        print(failure, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
