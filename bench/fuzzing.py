"""Measures the fuzz targets on one core, and fails if one misses its goal. See docs/reference/fuzzing.md.

rate     executions a second, under sanitizers
planted  how soon each planted fault is found from an empty corpus
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

CORPUS = Path(__file__).resolve().parent.parent / "corpus/fuzz"
LEAST_RATES = {"batch-split": 20_000, "page-table": 100, "attention": 0, "case-file": 0, "recordings": 0}
PLANTED = {
    "uniform_boundary": "batch-split",
    "reorder_loses_request": "batch-split",
    "tail_cut_keeps_kv_len": "batch-split",
    "next_page_id_prefetched": "page-table",
}


def fuzz(prefix: Path, target: str, *flags: str) -> dict[str, Any]:
    """The result of a run of the installation at `prefix`, which must reach a verdict."""
    environment = os.environ | {"ATTNFUZZ_CORPUS": str(CORPUS), "ATTNFUZZ_FUZZERS": str(prefix / "bin")}
    with tempfile.TemporaryDirectory() as out:
        command = [str(prefix / "bin/attnfuzz"), "fuzz", target, "--json", "--out", out, *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode not in (0, 1):
        sys.exit(done.stderr + done.stdout)
    result: dict[str, Any] = json.loads(done.stdout)["subjects"][0]
    return result


def rate(build: Path, time: str) -> bool:
    print(f"{'target':<12} {'a second':>9} {'per CPU-second':>15} {'reached':>8} {'goal':>7}")
    met = True
    for target, least in LEAST_RATES.items():
        result = fuzz(build, target, "--time", time)
        counts = result["fuzzing"]
        per_second, per_cpu = (counts["executions"] / counts[clock] for clock in ("seconds", "cpu_seconds"))
        reached = counts["reached"] / counts["executions"]
        print(f"{target:<12} {per_second:9,.0f} {per_cpu:15,.0f} {reached:8.1%} {least or '':>7}", flush=True)
        met = met and result["status"] == "pass" and per_second >= least
    return met


def planted(build: Path, seeds: int) -> bool:
    print("fault                     found  median executions   most  slowest  with shrinking")
    met = True
    for fault, target in PLANTED.items():
        runs = [
            fuzz(build / "planted" / fault, target, "--no-seeds", "--time", "60s", "--seed", str(seed))
            for seed in range(1, seeds + 1)
        ]
        found = sum(run["status"] == "fail" for run in runs)
        executions = [run["fuzzing"]["executions"] for run in runs]
        searching = max(run["fuzzing"]["seconds"] for run in runs)
        print(
            f"{fault:<22} {f'{found} of {seeds}':>8} {statistics.median(executions):18,.0f}",
            f"{max(executions):6,} {searching:6.1f} s {max(run['seconds'] for run in runs):13.1f} s",
            flush=True,
        )
        met = met and found == seeds
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["rate", "planted"])
    parser.add_argument("--build", type=Path, default=Path("build/sanitize"), help="a built sanitize preset")
    parser.add_argument("--time", default="20s", help="for each rate")
    parser.add_argument("--seeds", type=int, default=10, help="runs for each planted fault")
    arguments = parser.parse_args()
    if not (arguments.build / "bin/attnfuzz").exists():
        parser.error(
            f"{arguments.build} is not built: cmake --preset sanitize && cmake --build --preset sanitize"
        )
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    if arguments.what == "rate":
        return 0 if rate(arguments.build, arguments.time) else 1
    return 0 if planted(arguments.build, arguments.seeds) else 1


if __name__ == "__main__":
    sys.exit(main())
