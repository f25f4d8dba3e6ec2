"""Attention kernels as subjects."""

import ast
import dataclasses
import inspect
import json
import sys
from collections.abc import Callable
from typing import Any, Literal

from attnfuzz import _core
from attnfuzz._arrays import copy_result, on_stream
from attnfuzz._calling import Calling
from attnfuzz._ops.attention.call import Call, Capacities
from attnfuzz._ops.attention.no_glue import NoGlue
from attnfuzz._ops.attention.recognise import family_of
from attnfuzz._ops.attention.roles import Roles, takes_jax_arrays
from attnfuzz._ops.attention.script import AttentionWriter
from attnfuzz._ops.attention.skeleton import skeleton
from attnfuzz._ops.attention.views import make_call
from attnfuzz._ops.backward.passes import autograd_pass, deliver_gradients, uses_autograd
from attnfuzz._ops.backward.script import BackwardWriter
from attnfuzz._ops.subject import LoadError, Subject, Traits, cases_per_configuration
from attnfuzz._repro.calls import Script
from attnfuzz._signature import REQUIRED, is_autograd_function, name_of, parameters_of
from attnfuzz._subject import Arrays, Declaration, Device, T, check_choice, contract_text, declaration_of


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

    With `backward=True`, it is a backward kernel. It gets a `Call` that has `dout`, and writes or returns
    dq, dk and dv.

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


def _callable_of(thing: Any, calling: Calling) -> tuple[Any, Calling, str]:
    """Makes an instance of a module's class, whose constructor takes its share of --set. Also returns the
    text that does the same in a script."""
    suffix = ""
    if is_autograd_function(thing):
        return thing.apply, calling, ".apply"
    if inspect.isclass(thing) and hasattr(thing, "forward"):
        wanted = parameters_of(thing.__init__)
        given = {name: ast.literal_eval(text) for name, text in calling.fixed.items() if name in wanted}
        rest = {name: text for name, text in calling.fixed.items() if name not in given}
        if lacking := [
            name for name, one in list(wanted.items())[1:] if one.default is REQUIRED and name not in given
        ]:
            raise LoadError(
                f"its constructor needs {', '.join(lacking)}; give each with --set, or name an instance"
            )
        thing, calling = thing(**given), dataclasses.replace(calling, fixed=rest)
        suffix = f"({', '.join(f'{name}={value!r}' for name, value in given.items())})"
    if hasattr(thing, "forward") and hasattr(thing, "eval"):
        # Dropout is on in a module that is training.
        thing, suffix = thing.eval(), f"{suffix}.eval()"
    return thing, calling, suffix


def _no_glue_for(name: str, thing: Any, declaration: Declaration, calling: Calling) -> NoGlue | None:
    """Returns None for a subject that takes a `Call`."""
    if type(thing).__module__.startswith("triton"):
        raise LoadError("it is a Triton kernel; name the Python function that launches it")
    if hasattr(thing, "run"):
        return None
    if not callable(thing):
        raise LoadError(f"it is a {type(thing).__name__}, which cannot be called")
    function, calling, suffix = _callable_of(thing, calling)
    try:
        roles = Roles(function, calling, declaration.arrays == "numpy" and takes_jax_arrays(thing))
    except TypeError as error:
        raise LoadError(str(error)) from None
    required = [one for one, parameter in roles.own.items() if parameter.default is REQUIRED]
    family = family_of(f"{name} {name_of(function)}", roles.all_by_role(), declaration.contract.get("form"))
    if family is None and len(required) == 1 and (declaration_of(thing) or required == ["call"]):
        return None
    reason = f"attnfuzz does not know which of its parameters ({', '.join(roles.own)}) is Q"
    if family is not None and not inspect.isclass(function):
        try:
            roles.check_fixed_values(family)
            return NoGlue(function, suffix, roles, family, declaration)
        except TypeError as error:
            reason = str(error)
    raise LoadError(
        f"{reason}.\nGive a parameter its role with --bind PARAMETER=ROLE, or a value with --set "
        "PARAMETER=VALUE. Or wrap it in a function under @attnfuzz.subject, starting from this one:\n\n"
        + skeleton(name, roles.own)
    )


def _declaration_for(thing: Any, calling: Calling) -> Declaration:
    declared = declaration_of(thing) or Declaration()
    if calling.layout:
        declared = dataclasses.replace(declared, contract=declared.contract | {"form": calling.layout})
    takes_call = hasattr(thing, "run") or not callable(thing) or len(parameters_of(thing)) < 3
    if declared.arrays == "torch" and not takes_call and takes_jax_arrays(thing):
        return dataclasses.replace(declared, arrays="numpy", device="host")
    return declared


class AttentionSubject(Subject):
    marker = ""
    writer_type = AttentionWriter
    argument = staticmethod(make_call)

    def __init__(self, name: str, thing: Any, calling: Calling) -> None:
        super().__init__(name, thing, _declaration_for(thing, calling))
        self.no_glue = _no_glue_for(name, thing, self.declaration, calling)
        if self.no_glue is None and calling != Calling():
            raise LoadError("it takes an attnfuzz.Call, so --layout, --bind and --set do not apply to it")
        if glue := self.no_glue:
            self.instance = glue.function
            self.function, self.is_adapted = lambda call: glue.run(call, self.fields), True
        self._call: Call | None = None
        self._uses_autograd = False

    def contract(self, defaults: dict[str, Any]) -> str:
        """The subject's own contract amends what its signature and its imported libraries imply."""
        implied = defaults | (self.no_glue.contract() if self.no_glue else {})
        implied["cases_per_configuration"] = cases_per_configuration()
        if self.no_glue and ("triton" in sys.modules or self.no_glue.takes_jax):
            # By default, tl.dot multiplies fp32 operands as TF32, and so does JAX on a GPU.
            implied["arithmetic"] = [*implied.get("arithmetic", []), "tf32"]
        return _core.amended_contract(json.dumps(implied), json.dumps(self.declaration.contract))

    def adopt(self, contract: dict[str, Any]) -> None:
        self._uses_autograd = uses_autograd(contract)
        self.writer_type = BackwardWriter if "backward" in contract else AttentionWriter
        if self.no_glue:
            self.no_glue.form = contract.get("form", "thd")

    def result_of(self, call: Call) -> Any:
        wrapper = autograd_pass(self.arrays, call.dout is not None) if self._uses_autograd else None
        return wrapper(self.function, call) if wrapper else self.function(call)

    def deliver(self, result: Any, call: Call) -> None:
        (super().deliver if call.dout is None else deliver_gradients)(result, call)
        if call.max_logits is not None and isinstance(result, tuple | list) and len(result) > 2:
            copy_result(result[2], call.max_logits, "max_logits", "float32", "float64")

    def short_scripts(self, request: dict[str, Any]) -> list[Script]:
        if self.arrays != "torch" or hasattr(self.thing, "_attnfuzz_own_scores"):
            return []
        from attnfuzz._ops.attention.short_script import short_scripts as forward_scripts
        from attnfuzz._ops.backward.short_script import short_scripts as backward_scripts

        if self.writer_type is not BackwardWriter:
            return forward_scripts(self, request)
        return backward_scripts(self, request) if self._uses_autograd else []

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
            mixed_types=len({one.dtype for one in (*floats, k, v)}) > 1,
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
