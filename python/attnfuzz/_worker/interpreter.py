"""Patches Triton's interpreter, which runs kernels on the CPU, where it would make a correct kernel fail."""

import ast
import contextlib
import dataclasses
import functools
import os
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from attnfuzz._worker.imports import after_import
from attnfuzz._worker.pretended_gpu import pretend_cuda, pretend_driver, pretend_tensors

_modules_with_kernels: set[str] = set()


def mend_loops(interpreter: Any) -> None:
    """The interpreter turns a loop's bounds into ints in a way that NumPy 2.4 and later refuse."""
    patch = interpreter._patch_lang_tensor

    def mended(tensor: Any, *scope: Any) -> None:
        patch(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = mended


def mend_loop_variables(interpreter: Any) -> None:
    """A loop's variable is a Python int in the interpreter, so it lacks `.to()`."""

    def visit_for(self: Any, loop: ast.For) -> Any:
        name = getattr(loop.target, "id", None)
        uses = (node for node in ast.walk(loop) if isinstance(node, ast.Attribute) and node.attr == "to")
        if any(isinstance(use.value, ast.Name) and use.value.id == name for use in uses):
            # The interpreter makes a tensor of whatever is assigned.
            assignment = ast.Assign([ast.Name(str(name), ast.Store())], ast.Name(str(name), ast.Load()))
            loop.body.insert(0, ast.copy_location(assignment, loop.target))
        return self.generic_visit(loop)

    interpreter.ASTTransformer.visit_For = visit_for


def mend_aliases(interpreter: Any) -> None:
    """The interpreter replaces the functions in `tl`, but not an earlier alias such as `exp = tl.exp`."""
    tl, rewrite = interpreter.tl, interpreter.FunctionRewriter.rewrite_ast

    def looked_up_late(name: str) -> Any:
        return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)

    def mended(self: Any) -> Any:
        scope = self.fn.__globals__
        for alias, one in list(scope.items()):
            is_builtin = isinstance(one, FunctionType) and tl.core.is_builtin(one)
            if is_builtin and hasattr(tl, one.__name__) and not scope["__name__"].startswith("triton."):
                scope[alias] = looked_up_late(one.__name__)
        return rewrite(self)

    interpreter.FunctionRewriter.rewrite_ast = mended


def mend_cpu_device(cpu: Any) -> None:
    """Without a GPU, flash-linear-attention's copies enter torch.cpu.device(), which PyTorch lacks."""
    if not hasattr(cpu, "device"):
        cpu.device = contextlib.nullcontext


def mend_annotations(interpreter: Any) -> None:
    """The interpreter ignores `stride: tl.int64`, so offsets overflow that would not on a GPU."""
    tl, launch = interpreter.tl, interpreter.GridExecutor.__call__

    def mended(self: Any, *args: Any, **kwargs: Any) -> Any:
        def typed(name: str, value: Any) -> Any:
            wide = str(self.fn.__annotations__.get(name)).endswith(("int64", "i64"))
            if type(value) is not int or not wide:
                return value
            return tl.core.tensor(interpreter.TensorHandle(np.array([value], np.int64), tl.int64), tl.int64)

        keywords = {name: typed(name, one) for name, one in kwargs.items()}
        return launch(self, *map(typed, self.arg_names, args), **keywords)

    interpreter.GridExecutor.__call__ = mended


def mend_bf16(interpreter: Any) -> None:
    """The interpreter computes on bf16 bits as on integers, and truncates where a GPU rounds to nearest."""
    tl = interpreter.tl
    handle, builder = interpreter.TensorHandle, interpreter.InterpreterBuilder

    def is_bf16(x: Any) -> bool:
        return isinstance(x, handle) and bool(x.dtype.scalar == tl.bfloat16) and x.data.dtype == np.uint16

    def widen(x: Any) -> Any:
        return handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if is_bf16(x) else x

    def narrow(x: Any) -> Any:
        values = np.array(x.data, dtype=np.float32, ndmin=1)
        bits = values.view(np.uint32)
        words = np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return handle(words.astype(np.uint16), tl.bfloat16)

    def mend(name: str, gives_bf16: Any) -> None:
        plain = getattr(builder, name)

        def mended(self: Any, *args: Any) -> Any:
            result = plain(self, *map(widen, args))
            return narrow(result) if gives_bf16(*args) and result.data.dtype != bool else result

        setattr(builder, name, mended)

    for name in ("binary_op", "unary_op", "ternary_op", "create_fma"):
        mend(name, lambda *args: any(map(is_bf16, args)))
    mend("create_dot", lambda a, b, total, *rest: is_bf16(total))
    cast, add_up = builder.cast_impl, interpreter.ReduceOps.sum
    builder.cast_impl = (
        lambda self, x, to: narrow(widen(x)) if to.scalar == tl.bfloat16 else cast(self, widen(x), to)
    )
    builder.get_bf16 = lambda self, value: narrow(handle(np.array([value], dtype=np.float32), tl.float32))

    def mended_sum(self: Any, x: Any) -> Any:
        if not is_bf16(x.handle):
            return add_up(self, x)
        total = add_up(self, tl.core.tensor(widen(x.handle), x.type.with_element_ty(tl.float32)))
        return self.to_tensor(
            narrow(total.handle).data.reshape([int(n) for n in total.shape])[()], tl.bfloat16
        )

    interpreter.ReduceOps.sum = mended_sum


def mend_fp8(interpreter: Any) -> None:
    """The interpreter loses the carry when it rounds to FP8, and handles neither saturation nor NaN."""
    tl, convert = interpreter.tl, interpreter._convert_float
    codes = np.arange(256, dtype=np.uint16)
    e4m3 = np.where(codes & 127 == 127, 0x7E00, (codes & 128) << 8 | (codes & 127) << 7).astype(np.uint16)
    values = {"fp8e4nv": e4m3.view(np.float16) * 256, "fp8e5": (codes << 8).view(np.float16)}

    def mended(data: Any, source: Any, target: Any, rounding: Any) -> Any:
        source, target = source.scalar, target.scalar
        if source.name in values:
            wide = values[source.name][data].astype(np.float32)
        elif target.name not in values:
            return convert(data, source, target, rounding)
        else:
            wide = (data.astype(np.uint32) << 16).view(np.float32) if source == tl.bfloat16 else data
        if target == tl.bfloat16:
            return (wide.view(np.uint32) >> 16).astype(np.uint16)
        if target.name not in values:
            return wide.astype(interpreter._get_np_dtype(target))
        steps = values[target.name][:128].astype(np.float64)
        steps = steps[np.isfinite(steps)]
        edges = steps[1:] if rounding == interpreter._ir.ROUNDING_MODE.RTZ else (steps[:-1] + steps[1:]) / 2
        below, above = np.searchsorted(edges, abs(wide), "left"), np.searchsorted(edges, abs(wide), "right")
        code = above if rounding == interpreter._ir.ROUNDING_MODE.RTZ else np.where(below % 2, above, below)
        return np.where(np.isnan(wide), 127, code | np.signbit(wide) << 7).astype(np.uint8)

    interpreter._convert_float = mended


def mend_precisions(interpreter: Any) -> None:
    """The interpreter refuses two precisions of tl.dot that a GPU takes. It always multiplies in fp32."""
    builder = interpreter.interpreter_builder
    allowed = (*builder.options.allowed_dot_input_precisions, "bf16x3", "bf16x6")
    builder.options = dataclasses.replace(builder.options, allowed_dot_input_precisions=allowed)


def mend_libdevice(libdevice: Any) -> None:
    """The interpreter has none of libdevice. This supplies the functions that attention kernels use."""

    def computed_by(function: Any) -> Any:
        def compute(*operands: Any, **_: Any) -> Any:
            from triton.runtime import interpreter

            values = (one.handle.data if hasattr(one, "handle") else one for one in operands)
            like = max(operands, key=lambda one: one.handle.data.size if hasattr(one, "handle") else 0)
            result = function(*values).astype(like.handle.data.dtype)
            return interpreter.tl.core.tensor(interpreter.TensorHandle(result, like.handle.dtype), like.type)

        return compute

    functions = {
        name: getattr(np, name) for name in ("tanh", "exp", "exp2", "log", "log2", "log1p", "sqrt", "floor")
    }
    functions |= {"pow": np.power, "rsqrt": lambda x: 1 / np.sqrt(x), "div_rn": np.divide}
    functions |= {"fast_tanhf": np.tanh, "fast_expf": np.exp, "fast_logf": np.log, "fast_dividef": np.divide}
    for name, function in functions.items():
        setattr(libdevice, name, computed_by(function))


def speed_up(interpreter: Any) -> None:
    """The interpreter spends two thirds of its time on overflow checks whose result it drops, and on
    patching the language again for each function that a kernel calls. This removes both."""
    builder = interpreter.interpreter_builder
    if hasattr(builder.options, "sanitize_overflow") and not builder.options.debug:
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched: dict[object, Any] = {}

    def patch_once(function: Any) -> Any:
        if function not in patched:
            patched[function] = patch(function)
        return patched[function]

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


def skip_tuning(_interpreter: Any) -> None:
    """An autotuner cannot time anything without a GPU, so it takes its first configuration."""
    from triton.runtime.autotuner import Autotuner

    Autotuner._bench = lambda self, *args, **kwargs: [0.0] * 3


def _note_kernels(interpreter: Any) -> None:
    define = interpreter.InterpretedFunction.__init__

    def noted(self: Any, fn: Any, *args: Any, **kwargs: Any) -> None:
        _modules_with_kernels.add(str(fn.__module__))
        if is_interpreting() and "attnfuzz.ready" not in sys.modules:
            pretend_tensors()
        define(self, fn, *args, **kwargs)

    interpreter.InterpretedFunction.__init__ = noted


def _mend(interpreter: ModuleType) -> None:
    mends = (mend_loops, mend_annotations, mend_bf16, mend_fp8, mend_precisions)
    for change in (*mends, mend_loop_variables, mend_aliases, speed_up, _note_kernels, skip_tuning):
        change(interpreter)


@functools.cache
def interpret_triton() -> None:
    """Makes Triton kernels run on the CPU, as `check` does without a GPU. Call it before importing one."""
    os.environ["TRITON_INTERPRET"] = "1"
    after_import("triton.runtime.interpreter", _mend)
    after_import("triton.runtime.driver", pretend_driver)
    for module in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        after_import(module, mend_libdevice)
    after_import("torch.cuda", pretend_cuda)
    after_import("torch.cpu", mend_cpu_device)


def is_interpreting() -> bool:
    """Whether a kernel has been defined for the interpreter, apart from Triton's and PyTorch's own."""
    return any(module.partition(".")[0] not in ("triton", "torch") for module in _modules_with_kernels)
