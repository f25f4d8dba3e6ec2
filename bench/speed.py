#!/usr/bin/env python3
"""Prints the tables of docs/internals/speed.md. It exits with 1 for a missed target, and 2 for an error."""

import argparse
import os
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import verdicts
from attention import kernel_rows
from backward import backward_rows
from cases import growth_rows, rate_rows
from delta import delta_rows
from oracles import oracle_rows
from rows import COLUMNS, Row
from sparse import sparse_rows

ROOT = Path(__file__).resolve().parent.parent
VERDICT_PARTS = ["cpu-checks", "gpu-checks", "flex", "large"]
PARTS = [*VERDICT_PARTS, "oracles", "rates", "growth", "kernels", "sparse", "backward", "delta"]


def build_all() -> Path:
    # Listing a Python subject makes ./run build the extension for this interpreter.
    subject = f"{verdicts.SUBJECTS}:flash_attn_func"
    subprocess.run([ROOT / "run", "list", subject, "--python", sys.executable], check=True, stdout=sys.stderr)
    for words in (["--preset=default"], ["--build", "--preset=default", "--target", "attnfuzz_benchmarks"]):
        subprocess.run(["cmake", *words], cwd=ROOT, check=True, stdout=sys.stderr)
    return ROOT / "build/default"


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "a CPU")
    text = f"{len(os.sched_getaffinity(0))} cores of {model} ({torch.backends.cpu.get_cpu_capability()})"
    if torch.cuda.is_available():
        text += f", {torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    return f"{text}, PyTorch {torch.__version__}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--build", type=Path, help="a folder in which attnfuzz_benchmarks is built (default: build it)")
    add("--kernels", nargs="+", type=Path, help="builds of libattnfuzz_bench.so to compare, a row each")
    add("--most-cases", type=int, default=1_000_000, help="of the longest run (default: a million)")
    arguments = parser.parse_args()
    build = arguments.build or build_all()
    kernels = arguments.kernels or [build / "bench/libattnfuzz_bench.so"]
    parts: dict[str, Callable[[], Iterator[Row]]] = {
        "cpu-checks": lambda: verdicts.cpu_rows(build),
        "gpu-checks": lambda: verdicts.gpu_rows(build),
        "flex": lambda: verdicts.flex_rows(build),
        "large": lambda: verdicts.large_rows(build),
        "oracles": lambda: oracle_rows(build / "bench/libattnfuzz_bench_oracle.so"),
        "rates": lambda: rate_rows(build, torch.cuda.is_available()),
        "growth": lambda: growth_rows(build, arguments.most_cases),
        "kernels": lambda: kernel_rows(kernels),
        "sparse": lambda: sparse_rows(kernels),
        "backward": lambda: backward_rows(kernels),
        "delta": lambda: delta_rows(kernels),
    }
    torch.manual_seed(0)
    print(machine())
    missed, last_columns = False, None
    for part in arguments.only:
        if part in VERDICT_PARTS[1:] and not torch.cuda.is_available():
            print(f"\n{part}: not measured, because there is no GPU")
            last_columns = None
            continue
        columns = verdicts.COLUMNS if part in VERDICT_PARTS else COLUMNS
        if columns is not last_columns:
            print("", Row(columns, None), Row(["---"] * len(columns), None), sep="\n", flush=True)
        last_columns = columns
        for row in parts[part]():
            print(row, flush=True)
            missed = missed or row.met is False
    return 1 if missed else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except Exception:
        traceback.print_exc()
        sys.exit(2)
