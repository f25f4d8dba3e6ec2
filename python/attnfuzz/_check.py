"""`check`, for tests and notebooks. It runs the native program, and turns a failure into an exception."""

import hashlib
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from attnfuzz._live_state import is_importable
from attnfuzz._program import command_name, native_program, program_environment
from attnfuzz._shipping import CannotShip, Shipment, import_path
from attnfuzz._subject import contract_text

overrides: dict[str, Any] = {}
"""These replace the arguments of every `check`. The pytest plugin sets them."""


@dataclass(frozen=True, repr=False)
class Report:
    text: str
    """The report as the command prints it."""
    result: dict[str, Any]
    """The result as `attnfuzz check --json` prints it."""

    @property
    def scope(self) -> dict[str, Any]:
        """What the verdict covers, under "tested", and what it does not, under "not_tested"."""
        return dict(self.result["subjects"][0]["scope"])

    def __repr__(self) -> str:
        return self.text


class Failed(AssertionError):
    """The kernel is at fault."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


class NoVerdict(RuntimeError):
    """The run has no verdict, for example because a device is missing or too little could be judged."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def _keep(folder: Path, name: str, suffix: str, content: bytes, made: list[Path]) -> str:
    """Saves a file that the report's commands refer to. Its name has a hash, so it overwrites no other."""
    stem = re.sub(r"\W+", "-", name).strip("-") or "subject"
    path = folder / f"{stem}-{hashlib.sha256(content).hexdigest()[:12]}{suffix}"
    folder.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        path.write_bytes(content)
        made.append(path)
    return str(path)


def _word_for(thing: object) -> str | None:
    """Returns the function's name for a command line, or None if another process cannot import it."""
    module = sys.modules.get(getattr(thing, "__module__", None) or "")
    name = getattr(thing, "__name__", "")
    if module is None or getattr(module, name, None) is not thing or not is_importable(module.__name__):
        return None
    file = inspect.getsourcefile(module) if hasattr(module, "__file__") else None
    if file is None or "site-packages" in file or module.__name__.startswith("attnfuzz."):
        return f"{module.__name__}:{name}"
    path = Path(file).resolve()
    return f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path}:{name}"


def _with_mods(
    function: Callable[..., Any], mods: tuple[Any, Any, Any], device: object, contract: dict[str, Any] | None
) -> object:
    import torch

    from attnfuzz._ops.attention.flex_subject import flex_subject

    try:
        return flex_subject(function, *mods, device != "cpu" and torch.cuda.is_available(), contract or {})
    except ValueError as error:
        raise NoVerdict(str(error)) from None


def check(
    subject: object,
    *,
    cases: int | None = None,
    time: float | str | None = None,
    seed: int | Literal["random"] | None = None,
    device: Literal["auto", "cpu", "cuda"] | None = None,
    contract: dict[str, Any] | str | os.PathLike[str] | None = None,
    layout: Literal["thd", "bshd", "bhsd"] | None = None,
    bind: Mapping[str, str] | None = None,
    set: Mapping[str, object] | None = None,
    properties: Sequence[str] = (),
    like: str | os.PathLike[str] | None = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    block_mask: object = None,
    backward: bool = False,
    untrusted: bool = False,
    strict: bool = False,
    verbose: bool = False,
    jobs: int | None = None,
    hang_timeout: float | str | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Runs the property suites on a subject, in worker processes, like `attnfuzz check`.

    The subject is a function, a class or an object, or any word that the command takes. Times are seconds, or
    text such as "2m". Raises `Failed`, an AssertionError that holds the report, or `NoVerdict`.
    """
    __tracebackhide__ = True
    flags = {"cases": cases, "time": time, "seed": seed, "device": device, "jobs": jobs, "out": out}
    if overrides.keys() & {"cases", "time"}:
        flags.update(cases=None, time=None)
    flags.update(overrides)
    folder = Path(flags["out"] or "attnfuzz-out")  # type: ignore[arg-type]
    had_folder = folder.exists()
    made: list[Path] = []
    if any(one is not None for one in (score_mod, mask_mod, block_mask)):
        if untrusted or not callable(subject) or not isinstance(contract, dict | None):
            raise TypeError(
                "with FlexAttention's mods, give a function, a contract only as a dict, and no untrusted"
            )
        subject, contract = (
            _with_mods(subject, (score_mod, mask_mod, block_mask), flags["device"], contract),
            None,
        )
    name = str(getattr(subject, "__name__", type(subject).__name__))
    if isinstance(subject, str | os.PathLike):
        word = os.fspath(subject)
    else:
        try:
            shipment = Shipment(subject)
            importable = None if shipment.changed else _word_for(subject)
            word = importable or _keep(folder, name, ".pkl", shipment.pack(), made)
        except CannotShip as error:
            raise NoVerdict(f"{name} cannot be sent to a worker process: {error}") from error
    if isinstance(contract, dict):
        contract = _keep(folder, "contract", ".contract", contract_text(contract).encode(), made)
    flags.update({"contract": contract, "layout": layout, "like": like, "hang-timeout": hang_timeout})
    for key in ("time", "hang-timeout"):
        if isinstance(flags[key], int | float):
            flags[key] = f"{flags[key]:f}s"
    words = [f"--{key}={value}" for key, value in flags.items() if value is not None]
    words += ["--untrusted"] * untrusted + ["--backward"] * backward
    words += [f"--bind={name}={role}" for name, role in (bind or {}).items()]
    words += [f"--set={name}={value!r}" for name, value in (set or {}).items()]
    words += [f"--property={one}" for one in properties] + ["--strict"] * strict + ["--verbose"] * verbose

    code, report = _run([*words, "--", word])
    if code == 1:
        raise Failed(report.text, report)
    for path in made:
        path.unlink(missing_ok=True)
    if not had_folder and folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()
    if code != 0:
        raise NoVerdict(report.text, report)
    return report


def _run(words: list[str]) -> tuple[int, Report]:
    environment = program_environment(command_name()) | {"PYTHONPATH": import_path()}
    with tempfile.TemporaryDirectory() as scratch:
        record = Path(scratch) / "result.json"
        done = subprocess.run(
            [native_program(), "check", *words],
            env={**environment, "ATTNFUZZ_RESULT_FILE": str(record)},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        result = json.loads(record.read_bytes()) if record.exists() else {}
    return done.returncode, Report(done.stdout.decode(errors="replace").rstrip(), result)
