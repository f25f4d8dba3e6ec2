"""Attention kernels as subjects."""

import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, Literal

from attnfuzz import _core
from attnfuzz._arrays import on_stream
from attnfuzz._ops.attention.call import Call, Capacities
from attnfuzz._ops.attention.families import family_of
from attnfuzz._ops.attention.no_glue import NoGlue
from attnfuzz._ops.attention.script import AttentionWriter
from attnfuzz._ops.attention.views import make_call
from attnfuzz._ops.subject import LoadError, Subject, Traits
from attnfuzz._signature import REQUIRED, parameters_of
from attnfuzz._subject import Arrays, Declaration, Device, T, check_choice, contract_text, declaration_of

_JIT_MODULES = "triton jax torch._dynamo flashinfer cutlass tilelang cupy numba helion"


def subject(
    *,
    layout: Literal["thd", "bshd", "bhsd"] | None = None,
    arrays: Arrays = "torch",
    device: Device | None = None,
    **contract: Any,
) -> Callable[[T], T]:
    """Declares an attention kernel, and returns it unchanged.

    The kernel is a function of a `Call`, a function with one of the usual signatures, or a class with
    `run(call)` and optionally `setup(capacities)`, `plan(call)` and `teardown()`.

    `device` restricts it to one device. With "host" it always gets arrays in host memory, and moves them
    itself. Other keywords are keys of its contract, such as `dtypes`, `head_dims` and `features`.
    """
    check_choice("layout", layout, (None, "thd", "bshd", "bhsd"))
    stated = json.loads(contract_text(contract | {"form": layout} if layout else contract))
    # A usual signature supplies its layout later, so the contract only has to be valid with one of the forms.
    try:
        _core.check_contract(json.dumps({"form": "thd", **stated}))
    except _core.Error:
        _core.check_contract(json.dumps({"form": "bshd", **stated}))
    return Declaration(stated, arrays, device).mark


def _takes_jax_arrays(function: Any) -> bool:
    homes = (getattr(function, "__module__", ""), type(function).__module__)
    in_jax = any(str(home).partition(".")[0] in ("jax", "jaxlib", "flax") for home in homes)
    return in_jax or ("jax" in sys.modules and "torch" not in sys.modules)


def _no_glue_for(name: str, thing: Any, declaration: Declaration) -> NoGlue | None:
    """Returns None for a subject that takes a `Call`."""
    if type(thing).__module__.startswith("triton"):
        raise LoadError("it is a Triton kernel; name the Python function that launches it")
    if hasattr(thing, "run"):
        return None
    if not callable(thing):
        raise LoadError(f"it is a {type(thing).__name__}, which cannot be called")
    parameters = parameters_of(thing)
    family = family_of(name, parameters)
    if family is not None and not inspect.isclass(thing):
        if declaration.arrays == "torch" and _takes_jax_arrays(thing):
            raise LoadError(
                "it takes JAX arrays, and a function without glue gets torch tensors. The ready subjects "
                "jax-xla and jax-cudnn check jax.nn.dot_product_attention. To check a function of your own, "
                'wrap it under @attnfuzz.subject(arrays="numpy", device="host", layout=...)'
            )
        try:
            return NoGlue(thing, parameters, family, declaration)
        except TypeError as error:
            raise LoadError(f"{error}; wrap it in a function under @attnfuzz.subject") from None
    required = [one for one, parameter in parameters.items() if parameter.default is REQUIRED]
    if len(required) == 1 and (declaration_of(thing) or required == ["call"]):
        return None
    raise LoadError(
        f"its parameters ({', '.join(parameters)}) are not those of flash_attn_varlen_func, flash_attn_func, "
        "flash_attn_with_kvcache or scaled_dot_product_attention, so the order of its axes is unknown; "
        "wrap it in a function of one attnfuzz.Call under @attnfuzz.subject(layout=...)"
    )


class AttentionSubject(Subject):
    marker = ""
    writer_type = AttentionWriter
    argument = staticmethod(make_call)

    def __init__(self, name: str, thing: Any) -> None:
        super().__init__(name, thing)
        self.no_glue = _no_glue_for(name, thing, self.declaration)
        if glue := self.no_glue:
            self.function, self.is_adapted = lambda call: glue.run(call, self.fields), True
        self._call: Call | None = None

    def contract(self, defaults: dict[str, Any]) -> str:
        """The subject's own contract amends what its signature and its imported libraries imply."""
        implied = defaults | (self.no_glue.contract() if self.no_glue else {})
        implied["cases_per_configuration"] = 16 if sys.modules.keys() & _JIT_MODULES.split() else 4
        if "triton" in sys.modules and self.no_glue:
            # By default, tl.dot multiplies fp32 operands as TF32.
            implied["arithmetic"] = [*implied.get("arithmetic", []), "tf32"]
        return _core.amended_contract(json.dumps(implied), json.dumps(self.declaration.contract))

    def default_parameters(self) -> list[str]:
        return self.no_glue.default_parameters() if self.no_glue else super().default_parameters()

    def traits(self) -> Traits:
        if not self.fields:
            return Traits()
        q, k, v, mask = (self.fields[name] for name in ("q", "k", "v", "mask"))
        floats = [one for one in (q, k, v, mask) if one is not None and "float" in one.dtype]
        # In any layout, one of the axes between the first and the last holds the heads.
        grouped = not set(q.shape[1:-1]) & set(k.shape[1:-1])
        common = super().traits()
        return common._replace(
            mixed_types=len({one.dtype for one in floats}) > 1,
            mixed_shapes=grouped or v.shape[-1] != k.shape[-1] or mask is not None,
            additive_mask=mask in floats,
            mask_and_causal=mask is not None and self.fields["causal"],
        )

    def has_sparse_host_buffer(self) -> bool:
        k, used_pages = self.fields["k"], sum(map(len, self.fields["pages"]))
        is_large_pool = self.fields["page_size"] > 0 and k.shape[0] > max(4 * used_pages, 1 << 15)
        return (is_large_pool and not k.on_gpu) or super().has_sparse_host_buffer()

    def _optional(self, name: str, *arguments: object) -> Any:
        step = getattr(self.instance, name, None)
        return None if step is None else step(*arguments)

    def setup(self, fields: dict[str, Any]) -> int:
        return int(self._optional("setup", Capacities(*fields["sizes"])) or 0)

    def plan(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self._call = make_call(fields, self.arrays)
        with on_stream(fields, self.arrays):
            self._optional("plan", self._call)

    def run(self, fields: dict[str, Any]) -> None:
        self.launch(self._call)

    def teardown(self, fields: dict[str, Any]) -> None:
        self._call, self.fields = None, {}
        self._optional("teardown")
