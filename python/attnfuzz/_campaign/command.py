"""Reads the command line, runs the shards, and joins their records. See docs/reference/campaigns.md."""

import argparse
import importlib.util
import json
import os
import re
import secrets
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from attnfuzz._campaign.shard import RECORD_SUFFIX, tell
from attnfuzz._check import NoVerdict
from attnfuzz._program import become_program, command_name, native_program

_NO_VERDICT = 2


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise NoVerdict(f"{message}; see {self.prog} --help")


def _parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = _Parser(
        prog=f"{command_name()} campaign",
        usage="%(prog)s --ray ADDRESS [OPTIONS] [SUBJECT...] [OPTIONS OF check]",
        description="Spreads the shards of a check over a Ray cluster, and merges their results.",
        epilog="Exit codes: 0 pass; 1 the subject is at fault; 2 no verdict.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--ray", required=True, metavar="ADDRESS", help="A running cluster: auto, or HOST:PORT of its head")
    add("--gate", action="store_true", help="Run gate, with its options, instead of check")
    add("--shards", type=int, metavar="N", help="The number of shards [as many as can run at once]")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes the GPUs, if any")
    add(
        "-j", "--jobs", type=int, metavar="N", help="Workers of each shard [a GPU's share of the cores, or 1]"
    )
    add("--retries", type=int, default=3, metavar="N", help="How often a lost shard is started again [3]")
    add("--upload", action="store_true", help="Send the working folder to the nodes")
    add("--out", default="attnfuzz-out", metavar="DIR", help="Where records and reports go [attnfuzz-out]")
    add("--resume", action="store_true", help="Continue the campaign in the --out folder, if there is one")
    add("--mixed-builds", action="store_true", help="Accept shards that ran different builds of a subject")
    add("--json", action="store_true", help="Print the result as JSON")
    add("--verbose", action="store_true", help="Print the tables of properties and features too")
    add("--seed", help=argparse.SUPPRESS)
    add("--shard", help=argparse.SUPPRESS)
    options, rest = parser.parse_known_args(words)
    if options.shard is not None:
        parser.error("a campaign runs every shard, and --shards says how many")
    for name, low, high in [("shards", 1, 10_000), ("jobs", 1, 256), ("retries", 0, 1_000_000)]:
        if (value := getattr(options, name)) is not None and not low <= value <= high:
            parser.error(f"--{name} must be from {low} to {high}, not {value}")
    return options, rest


def _earlier_shards(options: argparse.Namespace, root: Path) -> int | None:
    """Returns the shard count of the campaign in the folder, if any. It holds even on another cluster."""
    records = sorted(root.glob(f"*/shard-*{RECORD_SUFFIX}"))
    named = re.fullmatch(r"shard-\d+-of-(\d+)", records[0].stem) if records else None
    if named is None:
        return None
    if not options.resume:
        raise NoVerdict(f"{root} holds an earlier campaign; add --resume to go on, or choose another --out")
    if options.shards not in (None, int(named[1])):
        raise NoVerdict(f"cannot resume: the campaign in {root} has {named[1]} shards, not {options.shards}")
    return int(named[1])


def _seed_words(seed: str | None, resumes: bool) -> list[str]:
    """All shards need the same seed, so a random one is drawn here."""
    if seed == "random":
        if resumes:
            raise NoVerdict("cannot resume with --seed random; give the number that the campaign printed")
        seed = str(secrets.randbelow(2**31))
        tell(f"seed: {seed}")
    return [] if seed is None else [f"--seed={seed}"]


def _withdraw_old_result(words: list[str]) -> None:
    """Runs `merge` without records. That fails, and so replaces an earlier result with no verdict."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", default="attnfuzz-out")
    with suppress(NoVerdict, OSError):
        out = parser.parse_known_args(words)[0].out
        subprocess.run([native_program(), "merge", f"--out={out}"], capture_output=True)


def _spread(options: argparse.Namespace, rest: list[str], root: Path) -> None:
    earlier = _earlier_shards(options, root)
    rest = _seed_words(options.seed, resumes=earlier is not None) + rest
    if importlib.util.find_spec("ray") is None:
        raise NoVerdict(f"{sys.executable} has no Ray; install it, or attnfuzz with its extra [ray]")
    from attnfuzz._campaign import cluster

    signals: list[int] = []
    try:
        slots = cluster.slots_in(cluster.connect(options.ray, options.upload), options.device, options.jobs)
        # Set the handlers after connecting, because Ray installs one of its own.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda caught, _: signals.append(caught))
        shards = earlier or options.shards or slots.count
        folders = [root / str(index) for index in range(1, shards + 1)]
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
        words = ["gate" if options.gate else "check", "--device", options.device]
        # A gate's file fixes its number of workers.
        if options.jobs or not options.gate:
            words += ["--jobs", str(options.jobs or max(slots.cpus, 1))]
        where = "with a GPU each" if slots.gpus else "with no GPU"
        tell(f"shards: {shards}, up to {slots.count} at once, {where}")
        cwd = None if options.upload else os.getcwd()
        cluster.Spread(words + rest, slots, cwd, options.retries, lambda: bool(signals)).run(folders)
    finally:
        cluster.disconnect()


@contextmanager
def _output_as_errors() -> Iterator[None]:
    """Sends standard output to standard error, because Ray's messages would corrupt the printed result."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def campaign(words: list[str]) -> int:
    """This normally ends by becoming `attnfuzz merge`. It returns only if there is nothing to merge."""
    try:
        options, rest = _parse(words)
        root = Path(options.out) / "shards"
        with _output_as_errors():
            _spread(options, rest, root)
        flags = ["--json"] * options.json + ["--mixed-builds"] * options.mixed_builds
        flags += ["--verbose"] * options.verbose
        become_program(["merge", f"--out={options.out}", *flags, "--", str(root)])
    except KeyboardInterrupt:
        why = "interrupted"
    # Python's own exit code, 1, would blame the subject.
    except Exception as error:
        why = str(error) if isinstance(error, NoVerdict | OSError) else f"{type(error).__name__}: {error}"
    tell(why)
    _withdraw_old_result(words)
    if "--json" in words:
        head = {"format": "attnfuzz-result", "version": 1, "command": "campaign"}
        print(json.dumps({**head, "status": "no-verdict", "trouble": why, "subjects": []}))
    return _NO_VERDICT
