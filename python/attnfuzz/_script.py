"""A failure as a script that needs only the subject's own library."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnfuzz import _core, _interpreter
from attnfuzz._arrays import make_call
from attnfuzz._call import Call, Capacities
from attnfuzz._load import Loaded, import_root, load, split_target
from attnfuzz._planner import Batch
from attnfuzz._script_call import call_lines, helpers, literal
from attnfuzz._script_checks import check_for
from attnfuzz._script_values import NOISE
from attnfuzz._source import source_of, with_needs
from attnfuzz._subject import declaration_of

_MEMBERS = [field.name for field in dataclasses.fields(Call)]
_DELIVER = """result = result if isinstance(result, (tuple, list)) else [result]
for got, target in zip(result, [call.out, getattr(call, "lse", None)]):
    if got is not None and target is not None:
        assert tuple(getattr(got, "shape", ())) == tuple(target.shape), "a result is of another shape"
        kind, right = (str(x.dtype).rpartition(".")[2] for x in (got, target))
        assert kind == right or (target is not call.out and kind == "float64"), f"got {kind}, not {right}"
        target[...] = got"""
# A function that has the parameter `out` is judged by that, whatever it returns in its place.
_KEEP_OUT = """result = result if isinstance(result, (tuple, list)) else [result]
result = [call.out, *result[getattr(result[0], "shape", None) == call.out.shape :]]"""
_EITHER_INFINITY = "call.lse[call.lse == inf] = -inf  # Either infinity marks a row without keys."


def _data_class(loaded: Loaded, kind: type, members: list[str], methods: Sequence[str] = ()) -> str:
    """Defines a class like one of attnfuzz's. A subject whose file imports attnfuzz gets the class itself."""
    if loaded.no_glue is None and not loaded.is_ready and declaration_of(loaded.thing):
        return f"from attnfuzz import {kind.__name__}"
    names = " ".join(members)
    made = f'make_dataclass("{kind.__name__}", [(name, object, None) for name in "{names}".split()])'
    return (
        f"class {kind.__name__}({made}):\n" + "\n\n".join(methods) if methods else f"{kind.__name__} = {made}"
    )


def _comment(text: str) -> list[str]:
    """A subject's words stay a comment, and cannot be taken for the declaration of an encoding."""
    lines = ("".join(c if c.isprintable() else " " for c in line) for line in text.splitlines())
    return ["# " + re.sub(r"coding(?=[:=])", "coding ", line) for line in lines]


def _import_subject(target: str, loaded: Loaded) -> list[str]:
    """Definitions after which the subject is `subject`."""
    if loaded.is_ready:
        imports, sources = with_needs(loaded.thing)
        imports = [
            line
            for line in imports
            if loaded.declaration.is_planner or line not in ("import torch", "import numpy as np")
        ]
        return [*filter(None, ["\n".join(imports)]), *sources, f"subject = {loaded.thing.__name__}"]
    source, _ = split_target(target)
    if source.endswith(".pkl"):
        return [
            "from attnfuzz._shipping import unpack\n\n"
            f"subject = unpack(Path({str(Path(source).resolve())!r}))"
        ]
    folder, module = import_root(Path(source)) if source.endswith(".py") else (Path.cwd(), source)
    plain = all(part.isidentifier() for part in module.split("."))
    lines = [f"sys.path.insert(0, {str(folder)!r})"]
    if plain:
        first, dot, rest = loaded.name.partition(".")
        lines.append(
            f"from {module} import {first} as subject" + (f"\n\nsubject = subject.{rest}" if dot else "")
        )
    else:
        lines.append(f"subject = runpy.run_path({str(Path(source).resolve())!r})[{loaded.name!r}]")
    return ["\n".join(lines)]


def _run_lines(loaded: Loaded, call: Call) -> list[str]:
    if loaded.no_glue is not None:
        arguments = [
            f"    {name + '=' if name else ''}{text}," for name, text in loaded.no_glue.expressions(call)
        ]
        keep = [_KEEP_OUT] if loaded.no_glue.writes_out else []
        signs = [_EITHER_INFINITY] if call.lse is not None else []
        return ["result = subject(", *arguments, ")", *keep, _DELIVER, *signs]
    if not hasattr(loaded.thing, "run"):
        return ["result = subject(call)", *([] if loaded.is_ready else [_DELIVER])]
    lines = ["steps = subject()" if inspect.isclass(loaded.thing) else "steps = subject"]
    if hasattr(loaded.thing, "setup"):
        sizes = dict(
            batch=len(call.q_lens),
            total_q=sum(call.q_lens),
            max_seqlen_q=call.max_seqlen_q,
            max_seqlen_k=call.max_seqlen_k,
            q_heads="Q_HEADS",
            kv_heads="KV_HEADS",
            qk_size=call.q.shape[-1],
            v_size=call.v.shape[-1],
            num_splits=call.num_splits,
        )
        setup = ", ".join(f"{name}={value}" for name, value in sizes.items())
        lines.append(_data_class(loaded, Capacities, list(sizes)))
        lines.append(
            f'vars(call).update(workspace=tensor([steps.setup(Capacities({setup})) or 0], "int8", -1))'
        )
    return [
        *lines,
        *(["steps.plan(call)"] if hasattr(loaded.thing, "plan") else []),
        "result = steps.run(call)",
        _DELIVER,
    ]


def _device_lines(arrays: str, on_gpu: bool, bf16: bool, fp8: bool) -> list[str]:
    if arrays != "torch":
        return [
            "import ml_dtypes  # noqa: F401, for the types that NumPy lacks\nimport numpy as np"
            if bf16 or fp8
            else "import numpy as np"
        ]
    if not _interpreter.is_interpreting():
        return [f'import torch\n\nDEVICE = "{"cuda" if on_gpu else "cpu"}"']
    mends = [
        _interpreter.mend_loops,
        _interpreter.mend_annotations,
        _interpreter.skip_tuning,
        *([_interpreter.mend_bf16] if bf16 else []),
        *([_interpreter.mend_fp8] if fp8 else []),
    ]
    return [
        'import torch\n\nDEVICE = "cuda" if torch.cuda.is_available() else "cpu"',
        "# Only for Triton's interpreter, in which this was found. On a GPU these are not called.\n"
        + "\n\n\n".join(map(source_of, mends)),
        'if DEVICE == "cpu":\n    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")\n'
        "    from triton.runtime import interpreter\n\n"
        + "\n".join(f"    {mend.__name__}(interpreter)" for mend in mends),
    ]


def _kernel_parts(loaded: Loaded, case_text: str, request: dict[str, Any], subject: list[str]) -> list[str]:
    specs, contract = json.loads(case_text)["calls"], json.loads(request["contract"])
    arrays = loaded.declaration.arrays
    blocks: list[str] = []
    kinds: list[str] = []
    shared: dict[str, None] = {}

    def visit(fields: dict[str, Any]) -> None:
        index = len(blocks)
        if index > request["call"]:
            return
        spec, call = specs[index], make_call(fields, "words")
        if loaded.no_glue is not None:
            # If that fails, so does the call itself, which is what the script is to show.
            with contextlib.suppress(Exception):
                loaded.no_glue.settle_window(fields, request["on_gpu"])
        form, heads = spec.get("placement", {}).get("form", "thd"), spec["compute"]["heads"]
        run = (
            "\n".join(_run_lines(loaded, call))
            .replace("Q_HEADS", str(heads["q"]))
            .replace("KV_HEADS", str(heads["kv"]))
        )
        fault = request["fault"] if index == request["call"] or request["fault"] == "bits-differ" else ""
        check = check_for(call, form, contract, arrays, fault, request["detail"])
        text = "\n".join([run, *subject, *check.before, *check.after])
        opaque = loaded.no_glue is None and not loaded.is_ready
        useful = {"csr": call.pages, "token_table": call.pages, "flat_mask": "tree" in spec["compute"]}
        methods = [name for name in useful if f"call.{name}(" in text or (opaque and useful[name])]
        sources = ["    " + source_of(getattr(Call, name)).replace("\n", "\n    ") for name in methods]
        used = _MEMBERS if opaque else re.findall(r"\b(?:call|self)\.(\w+)", "\n".join([text, *sources]))
        built = call_lines(spec, fields, call, used)
        members = [name for name in _MEMBERS if any(line.startswith(f"    {name}=") for line in built)]
        kind = _data_class(loaded, Call, _MEMBERS if opaque else members, sources)
        wait = ["torch.cuda.synchronize()"] if request["on_gpu"] and arrays == "torch" else []
        lines = [*built, "", *check.before, run, *wait, *check.after]
        shared.update(dict.fromkeys(filter(None, [check.helper])))
        blocks.append(("" if [kind] == kinds[-1:] else kind + "\n\n") + "\n".join(lines))
        kinds.append(kind)

    _core.rehearse(case_text, request["contract"], visit)
    bf16, fp8, with_view = (word in "".join(blocks) for word in ('"bfloat16"', '"float8_', "=view("))
    return [
        *_device_lines(arrays, request["on_gpu"], bf16, fp8),
        *subject,
        NOISE,
        helpers(arrays, with_view),
        *shared,
        *blocks,
    ]


def _planner_parts(loaded: Loaded, case_text: str, request: dict[str, Any], subject: list[str]) -> list[str]:
    batch = Batch(*_core.batch_of(case_text))
    fields = "".join(f"    {name}={literal(value)},\n" for name, value in dataclasses.asdict(batch).items())
    kind = _data_class(loaded, Batch, list(vars(batch)))
    lines = [kind, f"batch = Batch(\n{fields})", "answer = subject(batch)", "print(answer)"]
    if request["fault"] == "wrong-split":
        answer = loaded.thing(batch)
        parts = list(vars(answer)) if dataclasses.is_dataclass(answer) else []
        parts = [name for name in parts if getattr(answer, name) not in (None, ())]
        now = f"[{', '.join('answer.' + name for name in parts)}]" if parts else "answer"
        then = str([getattr(answer, name) for name in parts] if parts else answer)
        lines.append(f'assert str({now}) != {then!r}, "this answer breaks the rule above"')
    return [*subject, "\n".join(lines)]


def script_for(request: dict[str, Any]) -> str:
    """`request` has the target, the case, the contract, the failure and its description."""
    (loaded,) = load(request["target"])
    case_text = request["case"]
    subject = _import_subject(request["target"], loaded)
    parts_of = _planner_parts if loaded.declaration.is_planner else _kernel_parts
    body = "\n\n\n".join(parts_of(loaded, case_text, request, subject))
    standard = {
        "base64.": "import base64",
        "os.": "import os",
        "runpy.": "import runpy",
        "sys.": "import sys",
        "zlib.": "import zlib",
        "accumulate(": "from itertools import accumulate",
        "product(": "from itertools import product",
        "nan": "from math import inf, nan",
        "make_dataclass(": "from dataclasses import make_dataclass",
        "Path(": "from pathlib import Path",
        "SimpleNamespace": "from types import SimpleNamespace",
    }
    needed = [line for word, line in standard.items() if re.search(rf"(?<![\w.]){re.escape(word)}", body)]
    head = [
        "# Found by attnfuzz. It fails while the fault is there.",
        *_comment(request["about"]),
        *_comment(f"{request['fault']}: {request['detail']}"),
    ]
    if request["fault"] in ("crash", "sanitizer"):
        head.append("# A stray access may show here only under compute-sanitizer or AddressSanitizer.")
    return "\n".join([*head, *needed, "", body, ""])
