"""Puts a script together: its heading, its imports, the subject, and the calls."""

import re
from pathlib import Path
from typing import Any

from attnfuzz._arrays import FORMATS
from attnfuzz._ops.subject import Subject
from attnfuzz._repro.source import source_of, with_needs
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


def _comment(text: str) -> list[str]:
    """Keeps a subject's message inside a comment, where Python cannot take it for a declared encoding."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return ["# " + re.sub(r"coding(?=[:=])", "coding ", line) for line in lines]


def _subject_parts(target: str, subject: Subject) -> tuple[list[str], list[str]]:
    """Returns the imports and the definitions after which the subject has the name `subject`."""
    if subject.is_ready:
        imports, sources = with_needs(subject.thing)
        return imports, [*sources, f"subject = {subject.thing.__name__}"]
    source = Path(split_target(target)[0])
    path = str(source.resolve())
    if source.suffix == ".pkl":
        return ["from attnfuzz._shipping import unpack"], [f"subject = unpack(Path({path!r}))"]
    folder, module = import_root(source) if source.suffix == ".py" else (Path.cwd(), str(source))
    first, dot, rest = subject.name.partition(".")
    line = f"from {module} import {first} as subject" + (f"\n\nsubject = subject.{rest}" if dot else "")
    if not all(part.isidentifier() for part in module.split(".")):
        line = f"subject = runpy.run_path({path!r})[{subject.name!r}]"
    return [], [f"sys.path.insert(0, {str(folder)!r})\n{line}"]


def _device_parts(arrays: str, on_gpu: bool, calls: str) -> list[str]:
    formats = [one for dtype, one in FORMATS.items() if f'"{dtype}"' in calls]
    bf16, fp8 = any(one.name == "bf16" for one in formats), any(one.bits == 8 for one in formats)
    if arrays != "torch":
        rare = "import ml_dtypes  # noqa: F401, for the types that NumPy lacks\n"
        return [rare * (bf16 or fp8) + "import numpy as np"]
    if not interpreter.is_interpreting():
        return [f'import torch\n\nDEVICE = "{"cuda" if on_gpu else "cpu"}"']
    mends = [interpreter.mend_loops, interpreter.mend_annotations, interpreter.skip_tuning]
    mends += [interpreter.mend_bf16] * bf16 + [interpreter.mend_fp8] * fp8
    return [
        'import torch\n\nDEVICE = "cuda" if torch.cuda.is_available() else "cpu"',
        "# These mend Triton's interpreter, in which the fault was found. On a GPU they are not called.\n"
        + "\n\n\n".join(map(source_of, mends)),
        'if DEVICE == "cpu":\n    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")\n'
        "    from triton.runtime import interpreter\n\n"
        + "\n".join(f"    {mend.__name__}(interpreter)" for mend in mends),
    ]


def script_for(subject: Subject, request: dict[str, Any]) -> str:
    """`request` has the target, the case, the contract, the failure and its description."""
    imports, definitions = _subject_parts(request["target"], subject)
    calls = subject.writer_type(subject, request, "\n".join(definitions)).write()
    device = _device_parts(subject.arrays, request["on_gpu"], "".join(calls)) if subject.has_tensors else []
    imports = [line for line in imports if line not in "\n".join(device).splitlines()]
    body = "\n\n\n".join(filter(None, [*device, "\n".join(imports), *definitions, *calls]))
    head = [
        "# attnfuzz wrote this script. It repeats the call, and checks only the following fault:",
        *_comment(f"{request['about']}\n{request['fault']}: {request['detail']}"),
    ]
    if request["fault"] in ("crash", "sanitizer"):
        head.append("# A stray access may show here only under compute-sanitizer or AddressSanitizer.")
    head += [line for word, line in _STANDARD_IMPORTS.items() if re.search(rf"(?<![\w.]){word}", body)]
    return "\n".join([*head, "", body, ""])
