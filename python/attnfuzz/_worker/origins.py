"""Finds where an exception arose: in whose code, and at what kind of statement."""

import ast
import dis
import inspect
import itertools
import linecache
import re
import sys
import sysconfig
from collections.abc import Iterator
from enum import Enum, auto
from types import FrameType, TracebackType
from typing import Any

# A subject does its own arithmetic with these. Any other package counts as part of the subject.
ARRAY_LIBRARIES = frozenset(
    {"cupy", "einops", "jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "scipy", "torch", "triton"}
)
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen")
_ATTENTION = re.compile(r"attention|attn|sdpa")
_TORCH_ASSERTIONS = re.compile(r"_assert|_check\w*")


class Origin(Enum):
    CHECK = auto()
    """A `raise` or an `assert` in the subject."""
    KERNEL = auto()
    """A compiled kernel, or an array library's attention function, that the subject called."""
    ARITHMETIC = auto()
    """An operator, or any other function of an array library or of Python."""
    UNKNOWN = auto()


def steps_of(error: BaseException) -> list[TracebackType]:
    """Returns the entries of the error's traceback, outermost first."""
    steps, step = [], error.__traceback__
    while step is not None:
        steps.append(step)
        step = step.tb_next
    return steps


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def is_library(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    in_python = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return in_python or module_of(frame).partition(".")[0] in ARRAY_LIBRARIES


def is_subject(frame: FrameType) -> bool:
    return not is_library(frame) and not module_of(frame).startswith("attnfuzz.")


def _instruction(step: TracebackType) -> str:
    """Returns the name of the bytecode instruction that raised. Cython's synthetic frames have none."""
    code = step.tb_frame.f_code.co_code
    return dis.opname[code[step.tb_lasti]] if 0 <= step.tb_lasti < len(code) else ""


def _nodes(step: TracebackType) -> Iterator[ast.AST]:
    """Yields the syntax nodes that span the step's line, outermost first, if the source is available."""
    frame = step.tb_frame
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if getattr(node, "lineno", sys.maxsize) <= step.tb_lineno <= getattr(node, "end_lineno", 0):
            yield node


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """Returns the value of a dotted name in the frame, and None for any other expression."""
    if isinstance(node, ast.Name):
        scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
        return next((scope[node.id] for scope in scopes if node.id in scope), None)
    if isinstance(node, ast.Attribute):
        return getattr(value_of(node.value, frame), node.attr, None)
    return None


def condition_of(step: TracebackType) -> ast.expr | None:
    """Returns the test of the `assert` that failed, or of the innermost `if` around the `raise`."""
    tests = [node.test for node in _nodes(step) if isinstance(node, ast.Assert | ast.If)]
    return tests[-1] if tests else None


def _origin_of_call(node: ast.Call, frame: FrameType) -> Origin:
    callee = value_of(node.func, frame)
    if callee is None:
        # The method belongs to a temporary value, as in `scores.softmax(-1).to(dtype)`.
        kinds = [
            getattr(sys.modules.get(home), kind, None)
            for home, kind in (("torch", "Tensor"), ("numpy", "ndarray"))
        ]
        if isinstance(node.func, ast.Attribute):
            is_method = any(hasattr(kind, node.func.attr) for kind in kinds)
            return Origin.ARITHMETIC if is_method else Origin.KERNEL
        return Origin.UNKNOWN
    if inspect.isfunction(getattr(callee, "__func__", callee)):
        # A Python function that left no frame of its own was called with the wrong parameters.
        return Origin.ARITHMETIC
    owner = getattr(callee, "__self__", None)
    home = getattr(callee, "__module__", None) or type(callee if owner is None else owner).__module__
    package = home.partition(".")[0]
    if package in ARRAY_LIBRARIES or package in sys.stdlib_module_names:
        return Origin.KERNEL if _ATTENTION.search(getattr(callee, "__name__", "")) else Origin.ARITHMETIC
    return Origin.KERNEL


def _origin_of_compiled_call(step: TracebackType) -> Origin:
    calls = [node for node in _nodes(step) if isinstance(node, ast.Call)]
    # Python 3.10 records no columns, so there the origin is known only if all calls on the line agree.
    if sys.version_info >= (3, 11):
        positions = step.tb_frame.f_code.co_positions()
        _, line, _, column = next(itertools.islice(positions, step.tb_lasti // 2, None))
        calls = [node for node in calls if (node.end_lineno, node.end_col_offset) == (line, column)]
    origins = {_origin_of_call(node, step.tb_frame) for node in calls}
    return origins.pop() if len(origins) == 1 else Origin.UNKNOWN


def _is_in_kernel(frame: FrameType) -> bool:
    """Whether a library's frame belongs to an attention function, or calls another package's operator."""
    if module_of(frame) == "torch._ops" and frame.f_code.co_name == "__call__":
        operator = str(frame.f_locals.get("self"))
        return bool(_ATTENTION.search(operator)) or not operator.startswith(("aten.", "prims."))
    return bool(_ATTENTION.search(f"{module_of(frame)}.{frame.f_code.co_name}"))


def origin_of(error: BaseException) -> tuple[Origin, TracebackType | None]:
    """Returns the origin, and the last entry of the traceback that is in the subject, if there is one."""
    steps = steps_of(error)
    own = [index for index, step in enumerate(steps) if is_subject(step.tb_frame)]
    if not own:
        # The subject is itself a compiled function, a library's function or a ready adapter.
        return Origin.KERNEL, None
    last, *below = steps[own[-1] :]
    if below:
        first = below[0].tb_frame
        if module_of(first) == "torch" and _TORCH_ASSERTIONS.fullmatch(first.f_code.co_name):
            return Origin.CHECK, last
        in_kernel = any(_is_in_kernel(step.tb_frame) for step in below)
        return Origin.KERNEL if in_kernel else Origin.ARITHMETIC, last
    instruction = _instruction(last)
    if instruction == "RAISE_VARARGS":
        return Origin.CHECK, last
    if last.tb_frame.f_code.co_filename.endswith(".pyx"):
        return Origin.KERNEL, last
    return _origin_of_compiled_call(last) if "CALL" in instruction else Origin.ARITHMETIC, last
