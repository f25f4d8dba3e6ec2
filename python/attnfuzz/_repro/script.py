"""Puts a script together: its heading, its imports, the subject, and the calls."""

import re
from pathlib import Path
from typing import Any

from attnfuzz._arrays import FORMATS
from attnfuzz._ops.subject import Subject
from attnfuzz._repro.calls import Script
from attnfuzz._repro.source import alias_of, path_line, with_needs
from attnfuzz._worker import interpreter
from attnfuzz._worker.load import import_root, split_target

# A script gets each import whose pattern starts a word in it.
_STANDARD_IMPORTS = {
    **{
        rf"{module}\.": f"import {module}" for module in ("base64", "functools", "os", "runpy", "sys", "zlib")
    },
    r"accumulate\(": "from itertools import accumulate",
    r"product\(": "from itertools import product",
    r"(inf|nan)\b": "from math import inf, nan",
    r"make_dataclass\(": "from dataclasses import make_dataclass",
    r"Path\(": "from pathlib import Path",
}


_MAYBE_INTERPRETED = """import torch

{name} = "cuda" if torch.cuda.is_available() else "cpu"
if {name} == "cpu":
    __import__("attnfuzz").interpret_triton()  # The fault was found in Triton's interpreter."""


def _comment(text: str) -> list[str]:
    """Keeps a subject's message inside a comment, where Python cannot take it for a declared encoding."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return ["# " + re.sub(r"coding(?=[:=])", "coding ", line) for line in lines]


def _import_of(target: str, subject: Subject, alias: str) -> tuple[list[str], str]:
    """Returns the imports, and then the statements, after which the subject has the name `alias`."""
    source = Path(split_target(target)[0])
    path = str(source.resolve())
    if source.suffix == ".pkl":
        return ["from attnfuzz._shipping import unpack"], f"{alias} = unpack(Path({path!r}))"
    folder, module = import_root(source) if source.suffix == ".py" else (Path.cwd(), str(source))
    first, dot, rest = subject.name.partition(".")
    line = f"from {module} import {first}" + f" as {alias}" * (alias != first)
    line += f"\n\n{alias} = {alias}.{rest}" if dot else ""
    if not all(part.isidentifier() for part in module.split(".")):
        line = f"{alias} = runpy.run_path({path!r})[{subject.name!r}]"
    return [], path_line(module, folder) + line


def _subject_parts(target: str, subject: Subject) -> tuple[list[str], list[str]]:
    """Returns the imports and the definitions after which the subject has the name `subject`."""
    if subject.is_ready:
        imports, sources = with_needs(subject.thing)
        return imports, [*sources, f"subject = {subject.thing.__name__}"]
    imports, statements = _import_of(target, subject, "subject")
    return imports, [statements]


def _device_parts(arrays: str, on_gpu: bool, calls: str) -> list[str]:
    formats = [one for dtype, one in FORMATS.items() if f'"{dtype}"' in calls]
    bf16, fp8 = any(one.name == "bf16" for one in formats), any(one.bits == 8 for one in formats)
    if arrays != "torch":
        rare = "import ml_dtypes  # noqa: F401, for the types that NumPy lacks\n"
        return [rare * (bf16 or fp8) + "import numpy as np"]
    if not interpreter.is_interpreting():
        return [f'import torch\n\nDEVICE = "{"cuda" if on_gpu else "cpu"}"']
    return [_MAYBE_INTERPRETED.format(name="DEVICE")]


def _with_heading(body: str, request: dict[str, Any]) -> str:
    head = _comment(f"{request['about']}\n{request['fault']}: {request['detail']}")
    if request["fault"] in ("crash", "sanitizer"):
        head.append("# A stray access may show here only under compute-sanitizer or AddressSanitizer.")
    head += [line for word, line in _STANDARD_IMPORTS.items() if re.search(rf"(?<![\w.]){word}", body)]
    return "\n".join([*head, body, ""])


def _long_script(subject: Subject, request: dict[str, Any]) -> str:
    """It rebuilds the case exactly, and checks only what the finding showed."""
    imports, definitions = _subject_parts(request["target"], subject)
    calls = subject.writer_type(subject, request, "\n".join(definitions)).write()
    device = _device_parts(subject.arrays, request["on_gpu"], "".join(calls)) if subject.has_tensors else []
    imports = [line for line in imports if line not in "\n".join(device).splitlines()]
    return "\n\n\n".join(filter(None, [*device, "\n".join(imports), *definitions, *calls]))


def _short_script(script: Script, subject: Subject, request: dict[str, Any]) -> str:
    device = f'import torch\n\ndevice = "{"cuda" if request["on_gpu"] else "cpu"}"'
    device = _MAYBE_INTERPRETED.format(name="device") if interpreter.is_interpreting() else device
    imports = list(script.imports)
    if script.uses_subject:
        first, statements = _import_of(request["target"], subject, alias_of(subject.name))
        imports += [*first, statements]
    return "\n".join([device, *imports, "", script.body])


def scripts_for(subject: Subject, request: dict[str, Any]) -> list[str]:
    """Returns scripts to try in order. `request` has the target, the case, the contract and the failure."""
    short = subject.short_scripts(request) if request["may_run"] else []
    bodies = [*(_short_script(one, subject, request) for one in short), _long_script(subject, request)]
    return [_with_heading(body, request) for body in bodies]
