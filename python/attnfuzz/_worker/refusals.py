"""Decides whether an exception from a subject is a refusal or a fault.

Only a check of the call's arguments is a refusal, so the place where the exception arose comes first. Its
type and message can then rule a refusal out, but they never turn an error in arithmetic into one.
"""

import ast
import linecache
import re
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from types import TracebackType

from attnfuzz._arrays import WrongResult, type_name
from attnfuzz._ops.subject import Traits
from attnfuzz._worker.origins import (
    Origin,
    condition_of,
    is_subject,
    module_of,
    origin_of,
    steps_of,
    value_of,
)


class Status(IntEnum):
    """The first four are the values of AttnfuzzStatus in subject.h."""

    OK = 0
    REFUSED = 1
    FAILED = 2
    OUT_OF_MEMORY = 3
    UNCLEAR = 4
    """It may be a refusal or a mistake. Inside a contract both are faults, but probing has to stop."""


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_OUT_OF_MEMORY = _pattern(r"out of memory|can't allocate memory|RESOURCE_EXHAUSTED|bad_alloc")
_DEVICE_FAULT = re.compile(
    r"CUDA error|Error \[CUDA\]|illegal (memory|instruction)|INTERNAL ASSERT|EXECUTION_FAILED"
)
# A RuntimeError can report anything, from a failed check to a failed launch. Checks are worded like this.
_ARGUMENT_CHECK = _pattern(
    r"\b(must|should|expected|expects?|requires?|required|needs?|only|invalid|check failed|assertion"
    r"|incompatible|cannot be used|too (large|small|many|long))\b|unsupported"
    r"|(not|n't)( \w+){0,2} ?(support|implement|allow)|no (available |viable )?(kernel|backend)"
)
# These come from PyTorch's arithmetic, even when a compiled function did it.
_TENSOR_MISMATCH = re.compile(
    r"The (expanded )?size of (the )?tensor|Sizes of tensors must match|Expected reduction dim"
    r"|Expected size for first two dim|expected m1 and m2 to have"
)
_TRITON_REFUSALS = {"CompileTimeAssertionFailure", "OutOfResources", "AutotunerError"}
_TRITON_LIMIT = _pattern(
    r"power of 2|Input shapes should have|exceeds triton maximum|not supported in this architecture"
)

_METADATA = re.compile(r"shape|ndim|dim|size|numel|dtype|device|strides?|flags|data_ptr|is_\w+")
_READS_VALUES = re.compile(r"is(nan|inf|finite|close)|allclose|equal|any|all|a?max|a?min|sum|mean|norm|item")
_RESULT = re.compile(r"(\w+_)?(o|y|out|output|res|result|acc|lse|scores?|probs?|weights?|logits)(_\w+)?")


def _chain(error: BaseException) -> Iterator[BaseException]:
    """Yields the error and then those inside it, because Triton and torch.compile wrap a kernel's errors."""
    yield error
    inner = getattr(error, "inner_exception", None) or error.__cause__
    if inner is not None and type(error).__module__.partition(".")[0] in ("triton", "torch"):
        yield from _chain(inner)


def _checks_own_work(step: TracebackType, traits: Traits) -> bool:
    """Whether the failed condition reads a floating-point array's values, a type that the call lacks, or a
    result that the subject has made."""
    condition = condition_of(step)
    nodes = [] if condition is None else list(ast.walk(condition))
    uses: dict[ast.AST, str] = {node.value: node.attr for node in nodes if isinstance(node, ast.Attribute)}
    words = {*uses.values(), *(node.id for node in nodes if isinstance(node, ast.Name))}
    code = step.tb_frame.f_code
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for node in nodes:
        array = value_of(node, step.tb_frame)
        if not hasattr(array, "shape") or "float" not in type_name(array):
            continue
        if isinstance(node, ast.Name) and _RESULT.fullmatch(node.id) and node.id not in parameters:
            return True
        if uses.get(node) == "dtype" and type_name(array) not in traits.types:
            return True
        if not _METADATA.fullmatch(uses.get(node, "")) and any(map(_READS_VALUES.fullmatch, words)):
            return True
    return False


def _objects_to_own_work(words: str, traits: Traits) -> bool:
    """Whether a kernel objects to something that the call's own arguments do not have."""
    objections = (
        (r"(must|should) (be|have)[\w .]* (torch\.)?bool", traits.additive_mask),
        (r"(must|should) (be|have)[\w .]* (torch\.)?int32|must be on CUDA", False),
        (r"same (data |scalar )?d?type|to match \w+ dtype|dtype should be|type mismatch", traits.mixed_types),
        (r"same (shape|size|number|length)|must have shape|shape should be", traits.mixed_shapes),
        (r"attn_mask should not be set", traits.mask_and_causal),
        (r"contiguous", traits.strided),
    )
    return next((not in_call for text, in_call in objections if _pattern(text).search(words)), False)


def _status_of_check(error: BaseException) -> Status:
    if isinstance(error, NotImplementedError | ValueError | AssertionError | TypeError):
        return Status.REFUSED
    if isinstance(error, LookupError | ArithmeticError | OSError) or not isinstance(error, Exception):
        return Status.FAILED
    return Status.REFUSED if _ARGUMENT_CHECK.search(f"{type(error).__name__} {error}") else Status.UNCLEAR


def _status_in_triton(chain: list[BaseException]) -> Status | None:
    """A static assertion, a call for which the kernel prunes all its configurations, or a limit of Triton or
    of the GPU, is a refusal. Other errors of Triton's language are unclear, because they include mistakes
    such as multiplying tensors of two types."""
    kinds = {type(one).__name__ for one in chain if type(one).__module__.startswith("triton")}
    frames = [step.tb_frame for step in steps_of(chain[-1])[-1:]]
    places = "".join(f"{module_of(frame)}.{frame.f_code.co_name}" for frame in frames)
    if kinds & _TRITON_REFUSALS or places.endswith("static_assert"):
        return Status.REFUSED
    if "CompilationError" in kinds or places.startswith(("triton.language.", "triton._utils.")):
        # A CompilationError also quotes the kernel's source, which is not part of the reason.
        reason = str(getattr(chain[-1], "error_message", chain[-1]))
        return Status.REFUSED if _TRITON_LIMIT.search(reason) else Status.UNCLEAR
    return None


def _status(chain: list[BaseException], traits: Traits) -> Status:
    error = chain[-1]
    words = str(error)
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(words)):
        return Status.OUT_OF_MEMORY
    if isinstance(error, WrongResult) or _DEVICE_FAULT.search(words) or _TENSOR_MISMATCH.search(words):
        return Status.FAILED
    if (status := _status_in_triton(chain)) is not None:
        return status
    origin, step = origin_of(error)
    if step is not None and type(error).__module__.startswith("torch._dynamo"):
        # While it traces, torch.compile reports a failed check and a failed operation in the same way.
        return Status.UNCLEAR
    status = Status.FAILED if origin is Origin.ARITHMETIC else _status_of_check(error)
    if status is not Status.REFUSED:
        return status
    if origin is Origin.CHECK and step is not None:
        caught = error.__cause__ or error.__context__
        # A check may reword a KeyError from a table of kernels, but not an error from arithmetic.
        rewords_error = isinstance(caught, RuntimeError | ValueError | TypeError) and (
            classify(caught, traits)[0] is not Status.REFUSED
        )
        return Status.UNCLEAR if rewords_error or _checks_own_work(step, traits) else status
    # From a binding, a TypeError says only that some argument is not what the function takes.
    unclear = origin is Origin.UNKNOWN or isinstance(error, TypeError) or _objects_to_own_work(words, traits)
    return Status.UNCLEAR if unclear else status


def describe(error: BaseException) -> str:
    """Returns the error's type and message, and its last place in the subject, or else in a library."""
    if isinstance(error, WrongResult):
        return str(error)
    steps = [step for step in steps_of(error) if not step.tb_frame.f_code.co_filename.startswith("<frozen")]
    steps = [step for step in steps if is_subject(step.tb_frame)] or [
        step for step in steps if not module_of(step.tb_frame).startswith("attnfuzz._")
    ]
    words, place = str(error).strip(), ""
    if steps:
        file, line = steps[-1].tb_frame.f_code.co_filename, steps[-1].tb_lineno
        words, place = words or linecache.getline(file, line).strip(), f" ({Path(file).name}, line {line})"
    # The text travels as a C string of limited length.
    raw = words.replace("\0", "\\0").encode(errors="backslashreplace")
    words = (raw if len(raw) <= 600 else raw[:200] + b" ... " + raw[-380:]).decode(errors="ignore")
    return f"{type(error).__name__}: {words}{place}".encode(errors="backslashreplace").decode()


def classify(error: BaseException, traits: Traits) -> tuple[Status, str]:
    chain = list(_chain(error))
    return _status(chain, traits), describe(chain[-1])
