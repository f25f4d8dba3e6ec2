"""Rebuilds corpus/fuzz: fuzzes each target from its seeds, then keeps the few inputs that cover most edges.

After a change to the generators, the seeds decode to different cases. Run this then, and fuzz/coverage next.
"""

import argparse
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

CORPUS = Path(__file__).resolve().parent.parent / "corpus/fuzz"
SEEDS = {
    "attention": 44,
    "backward": 28,
    "batch-split": 50,
    "case-file": 28,
    "delta": 20,
    "key-lists": 20,
    "merge": 16,
    "page-table": 38,
    "recordings": 30,
    "state-slots": 10,
}


def edges_of_inputs(program: Path, folders: list[Path], scratch: Path) -> dict[bytes, set[str]]:
    """Reads the edges that each input covers from the control file of libFuzzer's corpus minimisation."""
    control, kept = scratch / "control", scratch / "kept"
    kept.mkdir()
    flags = ["-set_cover_merge=1", "-use_counters=0", f"-merge_control_file={control}"]
    flags += [f"-artifact_prefix={scratch}/"]
    subprocess.run([program, *flags, kept, *folders], check=True, capture_output=True)
    lines = control.read_text().splitlines()
    names = lines[2 : 2 + int(lines[0])]
    rows = (line.split() for line in lines[2 + len(names) :] if line.startswith("FT "))
    return {Path(names[int(row[1])]).read_bytes(): set(row[2:]) for row in rows}


def choose(edges: dict[bytes, set[str]], most: int) -> tuple[list[bytes], set[str]]:
    """Repeatedly picks the input that adds the most edges, preferring the shortest in a tie."""
    chosen: list[bytes] = []
    covered: set[str] = set()
    while len(chosen) < most:
        best = max(edges, key=lambda data: (len(edges[data] - covered), -len(data), data))
        if edges[best] <= covered:
            break
        chosen.append(best)
        covered |= edges[best]
    return chosen, covered


def reseed(target: str, arguments: argparse.Namespace, scratch: Path) -> None:
    seeds, grown, programs = CORPUS / target, scratch / "grown", arguments.build / "bin"
    seeds.mkdir(parents=True, exist_ok=True)
    folders = [seeds]
    if arguments.add:
        folders.append(arguments.add / target)
    else:
        command = [programs / "attnfuzz", "fuzz", target, "--time", arguments.time, "--corpus", grown]
        environment = os.environ | {"ATTNFUZZ_CORPUS": str(CORPUS), "ATTNFUZZ_FUZZERS": str(programs)}
        subprocess.run([*command, "--jobs", str(len(os.sched_getaffinity(0)))], check=True, env=environment)
        folders.append(grown)

    edges = edges_of_inputs(programs / f"attnfuzz_fuzz_{target.replace('-', '_')}", folders, scratch)
    chosen, covered = choose(edges, SEEDS[target])
    # Files with other names stay. They are pickles, written examples, or inputs that once failed.
    for old in seeds.glob("[0-9a-f]" * 12):
        old.unlink()
    for data in chosen:
        (seeds / hashlib.sha1(data).hexdigest()[:12]).write_bytes(data)
    known = set().union(*edges.values())
    print(f"{target}: {len(chosen)} of {len(edges)} inputs cover {len(covered)} of their {len(known)} edges")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/sanitize"), help="a sanitize build folder")
    parser.add_argument("--time", default="60s", help="how long to fuzz each target")
    parser.add_argument("--add", type=Path, help="take inputs from ADD/TARGET instead of fuzzing")
    parser.add_argument("--target", action="append", choices=list(SEEDS), help="reseed only this target")
    arguments = parser.parse_args()
    subprocess.run(
        ["cmake", "--build", arguments.build, "--target", "attnfuzz", "attnfuzz_fuzzers"], check=True
    )
    for target in arguments.target or SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            reseed(target, arguments, Path(scratch))


if __name__ == "__main__":
    main()
