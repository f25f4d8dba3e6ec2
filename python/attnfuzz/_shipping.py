"""Pickles a subject that a worker could not import as this process has it: a closure, a notebook's function,
or a function whose globals have been changed."""

import contextlib
import inspect
import io
import linecache
import marshal
import operator
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from attnfuzz._live_state import Slot, Survey, digest_of


class CannotShip(Exception):
    """A worker would not run the code that this process has."""


def _jit(function: Any) -> Any:
    import triton

    return triton.jit(function)


def _compile(function: Any, backend: Any, fullgraph: bool, dynamic: bool | None) -> Any:
    import torch._dynamo

    return torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic)(function)


def _arguments_of_compile(compiled: Any) -> tuple[Any, ...]:
    from torch._dynamo.eval_frame import innermost_backend

    context = inspect.getclosurevars(compiled).nonlocals["self"]
    return compiled.__wrapped__, innermost_backend(context.callback), context.fullgraph, context._dynamic


def _give_a_module(functions: list[FunctionType]) -> None:
    """torch.compile looks a function's globals up in its module, and a worker has another __main__."""
    for function in functions:
        name = function.__globals__["__name__"] = "attnfuzz_subject_main"
        vars(sys.modules.setdefault(name, ModuleType(name))).update(function.__globals__)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.from_main: list[FunctionType] = []
        """The functions of a script or a notebook that have been pickled so far."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, FunctionType) and thing.__globals__.get("__name__") == "__main__":
            self.from_main.append(thing)
        # A Triton kernel holds locks and compiled code, and the worker may have to interpret it.
        kind = type(thing)
        if kind.__name__ in ("JITFunction", "InterpretedFunction") and kind.__module__.startswith("triton"):
            return _jit, (thing.fn,)
        if kind is FunctionType and thing.__code__.co_name == "compile_wrapper":
            # What torch.compile returns holds the compiler's state, so the worker compiles it again.
            return _compile, _arguments_of_compile(thing)
        if kind is CodeType:
            # cloudpickle may drop the name of the file, from which Triton reads a kernel's source.
            return marshal.loads, (marshal.dumps(thing),)
        return super().reducer_override(thing)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A stored file names the private module that defined a public name when the file was written.
        is_public = module.startswith("attnfuzz._") and name in sys.modules["attnfuzz"].__all__
        return super().find_class("attnfuzz" if is_public else module, name)


class _WhenLoaded:
    """Unpickling it calls the function, and gives the result."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _set_all(changes: dict[Slot, Any]) -> None:
    for slot, value in changes.items():
        slot.set(value)


def import_path() -> str:
    """Returns a PYTHONPATH with which another process finds the same modules as this one."""
    return os.pathsep.join(folder for folder in sys.path if folder)


def write_digests() -> None:
    """Runs in a fresh process. It replaces the request in the file on its command line with the answer."""
    exchange = Path(sys.argv.pop())
    slots, rewritten, packed = pickle.loads(exchange.read_bytes())
    if packed is not None:
        exchange.write_bytes(packed)
        unpack(exchange)
    digests = {}
    for slot in slots:
        with contextlib.suppress(KeyError, AttributeError):
            digests[slot] = digest_of(slot.get(), rewritten)
    exchange.write_bytes(pickle.dumps(digests))
    os._exit(0)


class Shipment:
    """A subject, with the globals that must travel with it. The constructor and `pack` raise CannotShip."""

    def __init__(self, subject: object) -> None:
        self._subject = subject
        self._survey = Survey(subject)
        self._rewritten = frozenset(
            name
            for name, module in sys.modules.copy().items()
            if "@pytest_ar" in getattr(module, "__dict__", ())
        )
        self.changed = self._unlike_a_fresh_process(None)
        """The globals that are not what importing their modules would give."""

    def _unlike_a_fresh_process(self, packed: bytes | None) -> list[Slot]:
        slots = self._survey.slots
        if not slots:
            return []
        with tempfile.TemporaryDirectory() as scratch:
            exchange = Path(scratch) / "digests"
            exchange.write_bytes(pickle.dumps((list(slots), self._rewritten, packed)))
            done = subprocess.run(
                [sys.executable, "-c", f"import {__name__}; {__name__}.write_digests()", exchange],
                env={**os.environ, "PYTHONPATH": import_path()},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
            if done.returncode != 0:
                last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise CannotShip(f"a fresh process cannot load it: {last_words}")
            fresh = pickle.loads(exchange.read_bytes())
        return sorted(slot for slot in slots if fresh.get(slot) != digest_of(slots[slot], self._rewritten))

    def pack(self) -> bytes:
        """The pickle has the import path, the changed globals, and notebook cells, which Triton reads."""
        cells = {
            name: entry
            for name, entry in linecache.cache.items()
            if len(entry) == 4 and not os.path.exists(name)
        }
        packed = io.BytesIO()
        pickle.dump(([os.path.abspath(folder) for folder in sys.path], cells), packed)
        changes = _WhenLoaded(_set_all, {slot: self._survey.slots[slot] for slot in self.changed})
        with contextlib.ExitStack() as stack:
            # The module of a test can have a name that only the test runner can import.
            for name in self._survey.unimportable & sys.modules.keys():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            pickler = _Pickler(packed)
            parts = (changes, self._subject, _WhenLoaded(_give_a_module, pickler.from_main))
            try:
                pickler.dump(_WhenLoaded(operator.getitem, parts, 1))
            except (TypeError, ValueError, AttributeError, RuntimeError, pickle.PicklingError) as error:
                raise CannotShip(f"{error}{_advice_on(self.changed)}") from error
        if self.changed and (still := self._unlike_a_fresh_process(packed.getvalue())):
            raise CannotShip(f"a worker would run other code than this process has{_advice_on(still)}")
        return packed.getvalue()


def _advice_on(changed: list[Slot]) -> str:
    if not changed:
        return ""
    return (
        f". These are not what a fresh import gives: {', '.join(map(str, changed))}. If their file was "
        'edited, reload the module; to check the file as it is on disk, pass "file.py:function"'
    )


def unpack(path: Path) -> Any:
    """The scripts that users have stored import this function from this module."""
    with path.open("rb") as file:
        folders, cells = pickle.load(file)
        sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
        linecache.cache.update(
            {name: (size, None, lines, full) for name, (size, _, lines, full) in cells.items()}
        )
        return _Unpickler(file).load()
