"""Checks the ready subjects side by side, and adds up the results for docs/reference/hunt.md.

python hunt/hunt.py run --device cuda --cases 2100 --out results     the same command continues after Ctrl-C
python hunt/hunt.py run torch-cpu --time 10m --seed 2 --out results
python hunt/hunt.py table results
"""

import argparse
import json
import math
import os
import shlex
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import tomllib

Json = dict[str, Any]

SUBJECTS = Path(__file__).with_name("subjects.toml")
RESULT = "hunt.json"
NO_VERDICT = 2
DEVICES = ("cpu", "cuda")
ROW_KEYS = {"device", "avoids", "remains", "saves_time"}
HEADER = """\
| Subject | Device | Passed | Failed | Largest error as a fraction of its bound | Output not judged |
|---|---|--:|--:|--:|--:|"""

interrupted = threading.Event()


def contract_of(row: Json) -> Json:
    """Joins a row's amendments. Lists of exclusions add up, and any other key may have only one value."""
    contract: Json = {}
    for amendment in [*row.get("avoids", {}).values(), row.get("saves_time", {})]:
        for key, value in amendment.items():
            if key in ("without", "apart"):
                listed = contract.setdefault(key, [])
                listed += [one for one in value if one not in listed]
            elif contract.setdefault(key, value) != value:
                raise ValueError(f"a row gives {key} both {contract[key]} and {value}")
    return contract


def check(subject: str, row: Json, folder: Path, *flags: str) -> Json:
    """Returns the result of one `attnfuzz check`, or raises a RuntimeError if it did not test the subject."""
    command = ["attnfuzz", "check", *shlex.split(subject), "--device", row["device"]]
    command += ["--json", "--out", str(folder)]
    if contract := contract_of(row):
        command += ["--contract", json.dumps(contract)]
    done = subprocess.run([*command, *flags], capture_output=True, text=True)
    result: Json = json.loads(done.stdout or "{}")
    if not result.get("subjects"):
        raise RuntimeError(result.get("trouble") or done.stderr.strip() or f"exit code {done.returncode}")
    return result


def properties_inside(subject: str, row: Json, folder: Path) -> list[str]:
    """Returns the properties that apply, except just-outside. A result of any length lists exactly those."""
    saved = folder / RESULT
    if saved.exists():
        result = json.loads(saved.read_text())
    else:
        result = check(subject, row, folder, "--cases", "1", "--jobs", "1", "--no-shrink")
    (outcome,) = result["subjects"]
    if not outcome["properties"]:
        raise RuntimeError(outcome["trouble"])
    return list(outcome["properties"])


def cases_in(outcome: Json) -> int:
    return int(outcome["cases"]["passed"] + outcome["cases"]["failed"])


def hunt(subject: str, row: Json, options: argparse.Namespace) -> int:
    """Checks one subject, keeps its result, and returns an exit code like that of `attnfuzz check`."""
    folder = options.out / Path(subject).name / f"seed-{options.seed}"
    flags = ["--resume", "--seed", str(options.seed), "--jobs", str(options.jobs)]
    flags += ["--cases", str(options.cases)] if options.cases else []
    flags += ["--time", options.time] if options.time else []
    try:
        # Failures just outside a contract are no faults, and shrinking them would take most of the time.
        for name in [] if interrupted.is_set() else properties_inside(subject, row, folder):
            flags += ["--property", name]
        if interrupted.is_set():
            raise RuntimeError("it was interrupted before it started")
        result = check(subject, row, folder, *flags)
    except RuntimeError as error:
        print(f"{subject}: not run: {error}", flush=True)
        return NO_VERDICT
    (outcome,) = result["subjects"]
    # A run that could not start must not replace the result of the run that it was to continue.
    if cases_in(outcome) > 0:
        (folder / RESULT).write_text(json.dumps(result, indent=1))
    cases = outcome["cases"]
    lines = [f"{subject}: {cases['passed']:,} passed, {cases['failed']:,} failed, {outcome['seconds']:.0f} s"]
    lines += filter(None, [outcome["trouble"], *outcome["remarks"]])
    for finding in outcome["findings"]:
        detail = finding["detail"].partition("\n")[0]
        lines.append(f"{finding['failing_cases']} x {finding['fault']}, {finding['file']}: {detail}")
    print("\n  ".join(lines), flush=True)
    return {"pass": 0, "fail": 1}.get(outcome["status"], NO_VERDICT)


def rows_of(path: Path) -> Json:
    rows = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    for name, row in rows.items():
        if not isinstance(row, dict) or row.get("device") not in DEVICES:
            raise ValueError(f'the row {name} needs a device, which is "cpu" or "cuda"')
        if unknown := row.keys() - ROW_KEYS:
            raise ValueError(f"the row {name} has the unknown key {min(unknown)}")
        contract_of(row)  # It raises if two amendments disagree.
    return rows


def run(options: argparse.Namespace) -> int:
    rows = rows_of(options.table)
    if unknown := [name for name in options.subjects if name not in rows]:
        raise ValueError(f"{options.table} has no row for {', '.join(unknown)}")
    chosen = [name for name in options.subjects or rows if options.device in (None, rows[name]["device"])]
    if not chosen:
        raise ValueError("no row is left to run; see the device of each in the table")
    # Ctrl-C reaches the checks too. They still print their results, so this process must wait for them.
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    with ThreadPoolExecutor(options.at_once) as pool:
        return max(pool.map(lambda name: hunt(name, rows[name], options), chosen))


def results_in(folder: Path) -> list[Path]:
    if paths := list(folder.rglob(RESULT)):
        return paths
    raise ValueError(f"{folder} has no {RESULT}")


def outcomes_in(folders: Iterable[Path]) -> list[Json]:
    """Runs of a subject with the same seed repeat each other's cases, so only the longest is returned."""
    runs = []
    for path in (path for folder in folders for path in results_in(folder)):
        result = json.loads(path.read_text())
        # Only the folder's name has the flags of the row, such as --backward.
        name = path.resolve().parents[1].name
        runs += [(result["seed"], outcome | {"subject": name}) for outcome in result["subjects"]]
    runs.sort(key=lambda run: cases_in(run[1]))
    return list({(outcome["subject"], seed): outcome for seed, outcome in runs}.values())


def figures(outcomes: list[Json]) -> str:
    passed, failed = (sum(outcome["cases"][key] for outcome in outcomes) for key in ("passed", "failed"))
    # A planner has no types, and no bound.
    counts = [outcome["elements"] for outcome in outcomes if outcome["scope"]["tested"]["dtypes"]]
    judged, unjudged = (
        sum(one[key] - one[f"lse_{key}"] for one in counts) for key in ("judged", "not_judged")
    )
    if judged + unjudged == 0:
        return f"{passed:,} | {failed:,} | |"
    ratio = math.floor(1000 * max(one["worst_ratio"] for one in counts)) / 1000
    return f"{passed:,} | {failed:,} | {ratio:.3f} | {unjudged / (judged + unjudged):.1%}"


def table(options: argparse.Namespace) -> int:
    outcomes = outcomes_in(options.folders)
    rows = defaultdict(list)
    for outcome in outcomes:
        rows[outcome["subject"], outcome["device"]].append(outcome)
    print(HEADER)
    for (subject, device), own in sorted(rows.items()):
        print(f"| `{subject}` | {device} | {figures(own)} |")
    print(f"| All | | {figures(outcomes)} |")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    running = commands.add_parser("run", help="check subjects, with the attnfuzz on the PATH")
    running.set_defaults(command=run)
    running.add_argument("subjects", nargs="*", help="in the order in which they start [all]")
    running.add_argument("--device", choices=DEVICES, help="only the subjects that run there")
    running.add_argument("--cases", type=int, help="for each subject")
    running.add_argument("--time", help="for each subject, such as 30s or 10m")
    running.add_argument("--seed", type=int, default=1)
    running.add_argument("--at-once", type=int, default=os.cpu_count(), help="subjects [one per core]")
    running.add_argument("--jobs", type=int, default=1, help="workers for each subject [1]")
    running.add_argument("--table", type=Path, default=SUBJECTS, help="in place of subjects.toml")
    running.add_argument("--out", type=Path, default=Path("attnfuzz-out/hunt"))
    adding = commands.add_parser("table", help="add up the results of runs, in Markdown")
    adding.set_defaults(command=table)
    adding.add_argument("folders", nargs="+", type=Path)
    options = parser.parse_args()
    try:
        return int(options.command(options))
    except (OSError, ValueError) as error:
        print(f"hunt.py: {error}", file=sys.stderr)
        return NO_VERDICT


if __name__ == "__main__":
    sys.exit(main())
