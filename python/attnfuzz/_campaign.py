"""`attnfuzz campaign`: shards on a Ray cluster, and then `merge`. See docs/reference/campaigns.md."""

from __future__ import annotations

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

from attnfuzz._check import NoVerdict
from attnfuzz._program import become_program, command_name, native_program
from attnfuzz._shard import RECORD_SUFFIX, tell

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
    add("--shards", type=int, metavar="N", help="[as many as can run at once]")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto takes the GPUs, if any")
    add(
        "-j", "--jobs", type=int, metavar="N", help="Workers of each shard [a GPU's share of the cores, or 1]"
    )
    add("--retries", type=int, default=3, metavar="N", help="How often a lost shard is started again [3]")
    add("--upload", action="store_true", help="Send the working folder to the nodes")
    add("--out", default="attnfuzz-out", metavar="DIR", help="For records and reports [attnfuzz-out]")
    add("--resume", action="store_true", help="Go on with the campaign in that folder, if there is one")
    add("--mixed-builds", action="store_true", help="Accept nodes whose files of a subject differ")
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
    """How many shards the campaign in the folder has, if there is one. The cluster may have changed since."""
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
    """A `merge` without records cannot start, which turns an earlier result there into no verdict."""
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
    from attnfuzz import _cluster

    signals: list[int] = []
    try:
        slots = _cluster.slots_in(_cluster.connect(options.ray, options.upload), options.device, options.jobs)
        # After connecting, since Ray sets a handler of its own.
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
        _cluster.Spread(words + rest, slots, cwd, options.retries, lambda: bool(signals)).run(folders)
    finally:
        _cluster.disconnect()


@contextmanager
def _output_as_errors() -> Iterator[None]:
    """Ray prints news of lost nodes to standard output, which is the result's alone."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def campaign(words: list[str]) -> int:
    """Returns only if there is nothing to merge."""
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
