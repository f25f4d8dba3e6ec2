"""Cases judged per second, and how time and memory grow with batch, length and the number of cases."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rows import Row

SUBJECTS = ["plain", "prefill", "decode", "mixed"]
MOST_GPU_WORKERS = 16
# Time and memory may grow this much faster than the work, since two runs differ by about a tenth.
MOST_GROWTH = 1.1
# A million of these cases take only minutes. A cost that grows with the number of cases shows at any size.
TINY = {
    "dtypes": ["fp16", "bf16"],
    "head_dims": [8],
    "page_sizes": [1, 16],
    "features": ["causal", "window", "paged", "packed", "lse"],
    **{"max_q_len": 8, "max_kv_len": 32, "max_batch": 4, "max_heads": 2},
}


@dataclass(frozen=True)
class Sums:
    """The totals that small_cases.cpp prints."""

    cases: int
    seconds: float
    requests: int
    rows: int
    keys: int
    work: int
    kib: int

    @staticmethod
    def of(build: Path, *words: object) -> "Sums":
        command = [str(word) for word in (build / "bin/attnfuzz_bench_cases", *words)]
        return Sums(**json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))

    def size(self) -> str:
        requests, rows, keys = (count / self.cases for count in (self.requests, self.rows, self.keys))
        return f"{requests:.1f} requests, {rows:,.0f} rows, {keys:,.0f} keys"

    def rate(self, work: str, least: int) -> Row:
        rate = self.cases / self.seconds
        return Row([work, self.size(), f"{rate:,.0f} a second", "", "", f"at least {least:,}"], rate >= least)


def rate_rows(build: Path, has_gpu: bool) -> Iterator[Row]:
    jobs = min(MOST_GPU_WORKERS, len(os.sched_getaffinity(0)))
    if not has_gpu:
        yield Row.needs_gpu("Small cases on a GPU")
    for subject in SUBJECTS if has_gpu else ():
        sums = Sums.of(build, subject, "cuda", jobs, 1000, 1, 1)
        yield sums.rate(f"Small cases on a GPU, `{subject}`, {jobs} workers", 4000)
    for subject in SUBJECTS:
        yield Sums.of(build, subject, "cpu", 1, 1000, 1, 1).rate(f"Small cases on a core, `{subject}`", 50)


def growth(work: str, size: str, what: str, factor: float, allowed: float) -> Row:
    ratio = factor / allowed
    cells = [work, size, f"{factor:.2f} times the {what}", f"{allowed:.3g} times", f"{ratio:.2f}"]
    return Row([*cells, f"at most {MOST_GROWTH}"], ratio <= MOST_GROWTH)


def peak_kib(pid: int) -> int:
    """Returns the sum of the peak memory of a process and of each of its children."""
    total = 0
    with suppress(OSError, IndexError):
        total += int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(peak_kib(int(child)) for child in children.read_text().split())
    return total


def long_run(build: Path, cases: int) -> tuple[float, int]:
    """Returns the seconds and the peak memory in KiB."""
    with tempfile.TemporaryDirectory() as folder:
        contract = Path(folder, "tiny.json")
        contract.write_text(json.dumps(TINY))
        words = [
            "check",
            "plain",
            "--device=cpu",
            f"--cases={cases}",
            f"--contract={contract}",
            f"--out={folder}",
        ]
        start, most = time.perf_counter(), 0
        with subprocess.Popen([build / "bin/attnfuzz", *words], stdout=subprocess.DEVNULL) as run:
            while run.poll() is None:
                most = max(most, peak_kib(run.pid))
                time.sleep(0.2)
        if run.returncode != 0 or most == 0:
            raise RuntimeError(f"a check of {cases} cases exited with {run.returncode}, at {most} KiB")
        return time.perf_counter() - start, most


def growth_rows(build: Path, most_cases: int) -> Iterator[Row]:
    usual = Sums.of(build, "plain", "cpu", 1, 200, 1, 1)
    for work, times in [("Ten times the batch", (10, 1)), ("Ten times the lengths", (1, 10))]:
        large = Sums.of(build, "plain", "cpu", 1, 200, *times)
        yield growth(work, large.size(), "time", large.seconds / usual.seconds, large.work / usual.work)
        yield growth(work, large.size(), "memory", large.kib / usual.kib, large.keys / usual.keys)
    (few_seconds, few_kib), (seconds, kib) = (long_run(build, n) for n in (most_cases // 10, most_cases))
    size = f"{most_cases:,} cases"
    yield growth("Ten times the cases", size, "time", seconds / few_seconds, 10)
    yield growth("Ten times the cases", f"{size}, {kib / 1024:.0f} MiB", "memory", kib / few_kib, 1)
