"""Spreads shards over a Ray cluster. Each shard is an actor that the driver polls, so the driver's folder
always has the latest record, and the nodes need no shared file system."""

import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray

from attnfuzz._campaign.shard import RECORD_SUFFIX, Shard, Update, is_finished, shard_files, tell
from attnfuzz._check import NoVerdict
from attnfuzz._program import command_name

_MOST_WORKERS_ON_A_GPU = 8
_STOP_SECONDS = 5


@dataclass(frozen=True)
class Slots:
    """What each shard reserves, and how many can run at once."""

    gpus: int
    cpus: int
    count: int


def slots_in(nodes: list[dict[str, float]], device: str, jobs: int | None) -> Slots:
    """Gives each shard one GPU and its share of the cores, or `jobs` cores if no GPU is used."""
    sizes = [(int(node.get("GPU", 0)), int(node.get("CPU", 0))) for node in nodes]
    with_gpus = [(gpus, cpus) for gpus, cpus in sizes if gpus > 0 and device != "cpu"]
    if with_gpus:
        share = min(jobs or _MOST_WORKERS_ON_A_GPU, *(cpus // gpus for gpus, cpus in with_gpus))
        return Slots(1, share, sum(gpus for gpus, _ in with_gpus))
    if device == "cuda":
        raise NoVerdict("--device cuda: the Ray cluster has no GPU")
    count = sum(cpus // (jobs or 1) for _, cpus in sizes)
    if count == 0:
        raise NoVerdict(f"no node of the Ray cluster has the cores for --jobs {jobs or 1}")
    return Slots(0, jobs or 1, count)


def _working_folder() -> dict[str, Any]:
    """Excludes all but regular files from the upload, because Ray would block on reading a named pipe."""
    paths = (os.path.join(folder, name) for folder, _, names in os.walk(".") for name in names)
    # Exclusions are patterns as in .gitignore, where a leading slash stands for the folder itself.
    special = (path[1:].replace("\\", "\\\\") for path in paths if not os.path.isfile(path))
    excludes = [re.sub(r"[*?\[\s]", r"[\g<0>]", path) for path in special]
    return {"working_dir": os.getcwd(), "excludes": excludes}


def connect(address: str, upload: bool) -> list[dict[str, float]]:
    """Returns the resources of each live node."""
    try:
        ray.init(
            address=address,
            runtime_env=_working_folder() if upload else None,
            log_to_driver=False,
            logging_level="error",
        )
    except Exception as error:
        raise NoVerdict(f"cannot use the Ray cluster at {address}: {error}") from error
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def disconnect() -> None:
    ray.shutdown()


@dataclass
class _Attempt:
    name: str
    folder: Path
    tries_left: int
    actor: Any = None
    record: bytes | None = None
    """This attempt's latest record. The program writes the first as soon as it has accepted the run."""


@dataclass
class Spread:
    words: list[str]
    """The program's arguments, starting with the command."""
    slots: Slots
    cwd: str | None
    retries: int
    stopping: Callable[[], bool]
    _finished: set[Path] = field(default_factory=set)

    def run(self, folders: list[Path]) -> None:
        """Runs until each shard has finished or has used up its retries. Raises `NoVerdict` if the program
        refuses to start one, because it would refuse the others too."""
        polls: dict[Any, _Attempt] = {}
        for index, folder in enumerate(folders, 1):
            shard = self._start(_Attempt(f"{index}/{len(folders)}", folder, self.retries))
            polls[shard.actor.poll.remote(False)] = shard
        deadline = float("inf")
        while polls and time.monotonic() < deadline:
            if self.stopping():
                deadline = min(deadline, time.monotonic() + _STOP_SECONDS)
            for poll in ray.wait(list(polls), timeout=0.5)[0]:
                shard = polls.pop(poll)
                if going := self._take_update(shard, poll):
                    polls[going.actor.poll.remote(self.stopping())] = going
        # A shard that did not run may have an earlier campaign's record, whose settings nobody has checked.
        stale = ", ".join(folder.name for folder in folders if folder not in self._finished)
        if stale and all(map(_has_finished, folders)):
            raise NoVerdict(f"these shards did not run, so their records may be out of date: {stale}")

    def _start(self, shard: _Attempt) -> _Attempt:
        files = {path.name: path.read_bytes() for path in shard_files(shard.folder)}
        words = [self.words[0], "--shard", shard.name, *self.words[1:]]
        kind: Any = ray.remote(num_gpus=self.slots.gpus, num_cpus=self.slots.cpus)(Shard)
        shard.actor = kind.remote(words, files, self.cwd, command_name())
        return shard

    def _take_update(self, shard: _Attempt, poll: Any) -> _Attempt | None:
        """Returns what to poll next for this shard."""
        try:
            update: Update = ray.get(poll)
        except ray.exceptions.RayError as error:
            return self._again(shard, f"lost its worker: {str(error).strip()}")
        for name in sorted(update.files, key=lambda name: name.endswith(RECORD_SUFFIX)):
            _keep(shard.folder / Path(name).name, update.files[name])
            if name.endswith(RECORD_SUFFIX):
                shard.record = update.files[name]
        if update.code is None:
            return shard
        if shard.record is None and update.code == 2 and not self.stopping():
            raise NoVerdict(f"shard {shard.name} cannot start {update.log}")
        if shard.record is None or not is_finished(shard.record):
            how = f"signal {-update.code}" if update.code < 0 else f"exit code {update.code}"
            return self._again(shard, f"stopped early with {how} {update.log}")
        ray.kill(shard.actor)
        self._finished.add(shard.folder)
        tell(f"shard {shard.name} finished" + (", with findings" if update.code == 1 else ""))
        return None

    def _again(self, shard: _Attempt, why: str) -> _Attempt | None:
        ray.kill(shard.actor)
        if self.stopping():
            return None
        tell(f"shard {shard.name} {why}")
        tell(f"shard {shard.name} " + ("goes on from its record" if shard.tries_left else "is given up"))
        again = _Attempt(shard.name, shard.folder, shard.tries_left - 1)
        return self._start(again) if shard.tries_left else None


def _has_finished(folder: Path) -> bool:
    return any(is_finished(path.read_bytes()) for path in folder.glob(f"*{RECORD_SUFFIX}"))


def _keep(path: Path, content: bytes) -> None:
    """Writes the file atomically. Only a record may replace an existing file."""
    if path.suffix == RECORD_SUFFIX or not path.exists():
        draft = path.with_name(f".draft-{os.getpid()}")
        draft.write_bytes(content)
        draft.replace(path)
