"""Runs a default `check` on each replanted public fault, and on the correct kernels that they derive from.

Usage: python3 mutation/score_public.py [--seed N] [--only faults|right] [NAME...]. It needs PyTorch.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import tomllib

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "mutation/public"


def exit_code_for(subject: str, options: argparse.Namespace) -> int:
    words = ["check", f"{FOLDER}/{subject}", "--device=cpu", f"--seed={options.seed}", "--json"]
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as out:
        done = subprocess.run(
            [options.program, *words, "--fail-fast", "--no-shrink", "--out", out],
            capture_output=True,
            text=True,
        )
    if done.returncode == 1:
        finding = json.loads(done.stdout)["subjects"][0]["findings"][0]
        outcome = f"{finding['fault']} in case {finding['case_index']}"
    else:
        outcome = "passes" if done.returncode == 0 else f"no verdict: {done.stderr.strip()}"
    print(f"{subject:<72}{time.monotonic() - start:4.0f} s  {outcome}", flush=True)
    return done.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the faults to run; by default, all of them")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=["faults", "right"])
    parser.add_argument("--program", default=str(ROOT / "run"), help="the attnfuzz command")
    options = parser.parse_args()
    listed = tomllib.loads((FOLDER / "faults.toml").read_text())["fault"]
    if unknown := set(options.names) - {fault["name"] for fault in listed}:
        parser.error(f"there is no fault named {min(unknown)}")
    faults = [fault for fault in listed if fault["name"] in options.names or not options.names]
    is_short = False
    if options.only != "right":
        caught = sum(exit_code_for(fault["subject"], options) == 1 for fault in faults)
        print(f"Caught {caught} of {len(faults)} faults.", flush=True)
        is_short = caught < len(faults)
    if options.only != "faults":
        right = sorted({fault["right"] for fault in faults})
        passed = sum(exit_code_for(subject, options) == 0 for subject in right)
        print(f"{passed} of {len(right)} correct kernels pass.")
        is_short = is_short or passed < len(right)
    return int(is_short)


if __name__ == "__main__":
    sys.exit(main())
