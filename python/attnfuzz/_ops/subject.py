"""What the subjects of all operations have in common."""

import contextlib
import functools
import inspect
import json
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from attnfuzz._arrays import deliver, is_contiguous, on_stream, refuse_subclasses, tensors_in, with_arrays
from attnfuzz._repro.calls import CallWriter, Script
from attnfuzz._subject import Declaration, declaration_of
from attnfuzz._worker.untested import default_parameters

_JIT_MODULES = "triton jax torch._dynamo flashinfer cutlass tilelang cupy numba helion"


class LoadError(Exception):
    """A subject cannot be loaded. The message is complete, so no traceback is shown."""


def cases_per_configuration() -> int:
    """A subject that has imported a just-in-time compiler gets more cases for each compilation."""
    return 16 if sys.modules.keys() & _JIT_MODULES.split() else 4


class Traits(NamedTuple):
    """What is unusual about a call's own arguments, and so is a fair reason for a kernel to refuse them."""

    types: frozenset[str] = frozenset()
    mixed_types: bool = False
    mixed_shapes: bool = False
    additive_mask: bool = False
    mask_and_causal: bool = False
    strided: bool = False


@contextlib.contextmanager
def _limited_memory(is_limited: bool) -> Iterator[None]:
    """Limits new memory to 1.5 GiB, because a dense copy of a sparse buffer could exhaust the machine's."""
    with contextlib.ExitStack() as stack:
        if is_limited:
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            room = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize() + (3 << 29)
            resource.setrlimit(resource.RLIMIT_DATA, (room if soft < 0 else min(room, soft), hard))
            stack.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
        yield


class Subject:
    """A user's function, class or object. Each step of the extension calls the method of the same name with
    a dictionary of fields, in which tensors are `_core.Tensor`."""

    marker: ClassVar[str]
    """The feature by which a contract names the operation. Attention has none."""
    argument_type: ClassVar[type]
    writer_type: type[CallWriter] = CallWriter
    has_tensors: ClassVar[bool] = True

    def __init__(self, name: str, thing: Any, declaration: Declaration | None = None) -> None:
        self.name, self.thing = name, thing
        self.declaration = declaration or declaration_of(thing) or Declaration()
        self.arrays = self.declaration.arrays
        self.is_ready = str(getattr(thing, "__module__", "")).startswith("attnfuzz.ready.")
        self.is_adapted = self.is_ready
        """Whether attnfuzz supplies the glue, and so knows which members of the argument are read."""
        self.is_untrusted = False
        self.fields: dict[str, Any] = {}

    @functools.cached_property
    def instance(self) -> Any:
        return self.thing() if inspect.isclass(self.thing) else self.thing

    @functools.cached_property
    def function(self) -> Any:
        return getattr(self.instance, "run", self.instance)

    def contract(self, defaults: dict[str, Any]) -> str:
        return json.dumps(defaults | self.declaration.contract)

    def adopt(self, contract: dict[str, Any]) -> None:
        """Takes note of the contract under which the calls will come, which probing may have changed."""

    def short_scripts(self, request: dict[str, Any]) -> list[Script]:
        """Returns short scripts that may show a finding, with the plainest first."""
        return []

    def default_parameters(self) -> list[str]:
        return default_parameters(self.thing, self.function)

    def traits(self) -> Traits:
        tensors = tensors_in(self.fields).values()
        types = frozenset(one.dtype for one in tensors if "float" in one.dtype)
        return Traits(types, mixed_types=len(types) > 1, strided=not all(map(is_contiguous, tensors)))

    def has_sparse_host_buffer(self) -> bool:
        return any(
            sum((size - 1) * stride for size, stride in zip(one.shape, one.strides, strict=True)) >= 1 << 30
            for one in tensors_in(self.fields).values()
            if not one.on_gpu
        )

    def argument(self, fields: dict[str, Any], arrays: str) -> Any:
        return self.argument_type(**with_arrays(fields, arrays))

    def run(self, fields: dict[str, Any]) -> Any:
        self.fields = fields
        self.launch(self.argument(fields, self.arrays))

    def launch(self, argument: Any) -> None:
        with on_stream(self.fields, self.arrays), _limited_memory(self.has_sparse_host_buffer()):
            result = self.result_of(argument)
            if self.is_untrusted:
                refuse_subclasses(result)
            if self.arrays != "dlpack":
                self.deliver(result, argument)

    def result_of(self, argument: Any) -> Any:
        return self.function(argument)

    def deliver(self, result: Any, argument: Any) -> None:
        deliver(result, argument.out, argument.lse)
