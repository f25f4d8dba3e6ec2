"""Times whole commands, from their start to their verdict, and shows where the time goes."""

import json
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rows import Row

ROOT = Path(__file__).resolve().parent.parent
SUBJECTS = ROOT / "bench/subjects.py"
TRITON = ROOT / "examples/triton/paged_attention.py"
PARTS = ["import", "compilation", "kernel", "oracle", "shrinking", "rest"]
COLUMNS = ["Work", "Time", *(part.capitalize() for part in PARTS), "Target"]
REPEATS = 5
NOTICES = {"Shrinking case": "Its first failure on the screen", "Found a failure": "Its first shrunk finding"}


@dataclass(frozen=True)
class Run:
    seconds: float
    parts: list[float]
    firsts: dict[str, float]
    """When a line that starts with each key of NOTICES was first printed."""
    text: str

    def row(self, work: str, most: float, unit: float = 1, unit_name: str = "s") -> Row:
        """The target is `most` times `unit` seconds."""
        in_units = f" ({self.seconds / unit:.1f} {unit_name})" if unit != 1 else ""
        digits = 1 if self.seconds > 2 else 3
        parts = [f"{part:.{digits}f}" for part in self.parts] or [""] * len(PARTS)
        cells = [work, f"{self.seconds:.{digits}f} s{in_units}", *parts, f"at most {most:g} {unit_name}"]
        return Row(cells, self.seconds <= most * unit)


class Program:
    """Runs attnfuzz in a scratch folder, in which the compilers' caches start empty."""

    def __init__(self, build: Path, folder: Path) -> None:
        self._path, self.folder = build.resolve() / "bin/attnfuzz", folder
        caches = {name: str(folder / name) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")}
        extras = ROOT / "build/python-extras" / Path(sysconfig.get_path("include")).name
        python = {"ATTNFUZZ_PYTHON": sys.executable, "ATTNFUZZ_PYTHON_EXTRAS": str(extras)}
        self._environment = os.environ | caches | python

    def run(self, *words: object, exits: tuple[int, ...] = (0,)) -> Run:
        command = [str(word) for word in (self._path, *words, "--profile")]
        start, text = time.perf_counter(), ""
        firsts: dict[str, float] = {}
        with subprocess.Popen(
            command,
            cwd=self.folder,
            env=self._environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            for line in process.stdout or ():
                text += line
                for notice in filter(line.startswith, NOTICES):
                    firsts.setdefault(notice, time.perf_counter() - start)
        seconds = time.perf_counter() - start
        if process.returncode not in exits:
            raise RuntimeError(f"{' '.join(command)} exited with {process.returncode}:\n{text}")
        profile = re.search(r"^Profile: .* in all, (.*)", text, re.MULTILINE)
        parts = [float(part.split()[1]) for part in profile[1].split(", ")] if profile else []
        return Run(seconds, parts, firsts, text)


def large_case(program: Program, work: str, subject: str, call: dict[str, Any], most: float) -> Iterator[Row]:
    """Starting the program and its worker is not part of a case, so the time of one case is subtracted from
    that of several."""
    files = [program.folder / f"large-{seed}.json" for seed in range(REPEATS + 1)]
    for seed, file in enumerate(files):
        calls = [call | {"values": {"seed": seed}}]
        file.write_text(json.dumps({"format": "attnfuzz-case", "version": 2, "calls": calls}))
    flags = ("--subject", subject, "--device", "cuda")
    one, several = program.run("replay", files[0], *flags), program.run("replay", *files, *flags)
    if "sample of the rows" in several.text:
        raise RuntimeError(f"not every row was judged:\n{several.text}")
    parts = [max(b - a, 0) / REPEATS for a, b in zip(one.parts, several.parts, strict=True)]
    yield Run((several.seconds - one.seconds) / REPEATS, parts, {}, "").row(work, most)


def paged_call(heads: int, requests: int, rows: int, keys: int) -> dict[str, Any]:
    pages = keys // 16
    # An odd step through a pool whose size is a power of two visits every page once.
    table = [
        [(first + n) * 7919 % (requests * pages) for n in range(pages)]
        for first in range(0, requests * pages, pages)
    ]
    compute = {
        "dtype": "bf16",
        "heads": {"q": heads, "kv": 8, "qk_size": 128},
        "causal": True,
        "requests": [{"q_len": rows, "kv_len": keys}] * requests,
    }
    return {"compute": compute, "placement": {"paging": {"page_size": 16, "table": table}, "with_lse": True}}


def large_rows(build: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        program = Program(build, Path(folder))
        work = "One decode case: 16 requests of 32,768 keys, 64/8 heads of 128"
        yield from large_case(program, work, "decode", paged_call(64, 16, 1, 32_768), 0.3)
        work = "One causal prefill of 8,192 tokens, 32/8 heads of 128, every row"
        yield from large_case(program, work, "prefill", paged_call(32, 1, 8192, 8192), 0.15)


def gpu_rows(build: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        program = Program(build, Path(folder))
        for subject, most in (("torch-flash", 30), ("torch-varlen", 45)):
            run = program.run("check", subject, exits=(0, 1))
            yield run.row(f"`check {subject}`", most)
            for notice, seconds in run.firsts.items():
                yield Run(seconds, [], {}, "").row(NOTICES[notice], 15)
        for cache, most in (("cold", 30), ("warm", 12)):
            run = program.run("check", f"{TRITON}:flash_attn_varlen_func")
            yield run.row(f"`check` of the Triton example, with a {cache} cache", most)


def flex_rows(build: Path) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield (
            Program(build, Path(folder))
            .run("check", "torch-flex", exits=(0, 1))
            .row("`check torch-flex`", 300)
        )


def import_seconds() -> float:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", "import torch"], check=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(REPEATS))


def cpu_rows(build: Path) -> Iterator[Row]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    with tempfile.TemporaryDirectory() as folder:
        program = Program(build, Path(folder))
        check = ("check", "--device=cpu")
        unit = import_seconds()
        run = program.run(*check, f"{SUBJECTS}:flash_attn_func")
        yield run.row("`check` of a correct kernel in plain PyTorch", 25)
        run = program.run(*check, f"{SUBJECTS}:crashing", "--cases=100", exits=(1,))
        yield run.row("`check` of 100 cases that finds, shrinks and confirms a crash", 6, unit, "imports")
        wrong = program.folder / "wrong.py"
        wrong.write_text(
            TRITON.read_text().replace("range(0, kv_len, TILE)", "range(0, tl.minimum(kv_len, TILE), TILE)")
        )
        run = program.run(*check, f"{wrong}:flash_attn_varlen_func", "--fail-fast", exits=(1,))
        yield run.row("A shrunk, explained finding in an interpreted Triton kernel", 20)
        run = program.run(*check, f"{SUBJECTS}:unknown_signature", exits=(2,))
        yield run.row("Refusing a signature", 1, unit, "imports")
    os.sched_setaffinity(0, cores)
