"""Has the fork server import the large libraries that its workers turn out to need.

The subject's own code is never preloaded. Workers would share whatever it made on import, such as a scratch
file's name or a random generator's state.
"""

import contextlib
import fcntl
import functools
import gc
import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator

from attnfuzz._worker.imports import before_import

# None of these starts CUDA or a thread on import.
_LIBRARIES = (
    "torch",
    "triton",
    "jax",
    "transformers.modeling_utils",
    # PyTorch imports these during some first calls. Autograd needs the first, which brings in SymPy.
    "torch.fx.experimental.symbolic_shapes",
    "torch._dynamo",
    "torch._inductor.compile_fx",
)
_MOST_SECONDS_TO_REPEAT = 0.3


class LoadAgain(BaseException):
    """Abandons a load, so that it can be repeated in a worker that already has a library."""


@contextlib.contextmanager
def _in_surroundings(variables: dict[str, str], path: list[str]) -> Iterator[None]:
    """A subject may set variables or the import path first. Only the library's own changes are kept."""
    own_variables, own_path = dict(os.environ), sys.path[:]
    os.environ.clear()
    os.environ.update(variables)
    sys.path[:] = path
    try:
        yield
    finally:
        added = dict(os.environ.items() - variables.items())
        os.environ.clear()
        os.environ.update(own_variables | added)
        sys.path[:] = own_path + [one for one in sys.path if one not in path]


class Preloads:
    def __init__(self) -> None:
        self._server = os.getpid()
        # Workers append a line to this file for each library, and the server reads them.
        self._requests = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115, since it is never closed
        fcntl.fcntl(self._requests, fcntl.F_SETFL, os.O_APPEND)
        self._read = 0
        self._tried: set[str] = set()
        self._may_abandon_until = 0.0
        self._is_abandoned = False
        for name in _LIBRARIES:
            before_import(name, functools.partial(self._request, name))

    def _request(self, name: str) -> None:
        if os.getpid() == self._server or name in self._tried:
            return
        request = {"name": name, "variables": dict(os.environ), "path": [*map(os.path.abspath, sys.path)]}
        with contextlib.suppress(OSError):  # A subject may have closed the file.
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._is_abandoned = self._is_abandoned or time.monotonic() < self._may_abandon_until
        if self._is_abandoned:
            raise LoadAgain

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """Raises LoadAgain if the block soon needs a library that the server lacks, even if the subject
        catches it. Later on, it is quicker for the server and the worker to import it side by side."""
        self._may_abandon_until = time.monotonic() + _MOST_SECONDS_TO_REPEAT
        try:
            yield
        finally:
            self._may_abandon_until = 0
            if self._is_abandoned:
                raise LoadAgain

    def _import(self, name: str, variables: dict[str, str], path: list[str]) -> None:
        if name in self._tried:
            return
        self._tried.add(name)
        # These imports make many objects and little garbage, so collecting would only cost time.
        gc.disable()
        # A worker that needs the library will meet the same error, and report it.
        with _in_surroundings(variables, path), contextlib.suppress(Exception):
            importlib.import_module(name)
        # A collection in a worker would touch every old object, and so copy the memory that holds it.
        gc.freeze()
        gc.enable()

    def catch_up(self) -> None:
        """The server calls this."""
        file = self._requests.fileno()
        *lines, _ = os.pread(file, os.fstat(file).st_size - self._read, self._read).split(b"\n")
        for line in lines:
            self._read += len(line) + 1
            self._import(**json.loads(line))
