"""Kernels of the delta rule as subjects."""

import json
from collections.abc import Callable
from typing import Any

from attnfuzz import _core
from attnfuzz._arrays import WrongResult, copy_result, type_name
from attnfuzz._calling import Calling
from attnfuzz._ops.delta.call import Delta
from attnfuzz._ops.delta.no_glue import NoGlue, is_delta_function
from attnfuzz._ops.delta.script import DeltaWriter
from attnfuzz._ops.subject import LoadError, Subject, cases_per_configuration
from attnfuzz._subject import Arrays, Declaration, Device, T, marked_contract


def delta_rule(
    *, arrays: Arrays = "torch", device: Device | None = None, **contract: Any
) -> Callable[[T], T]:
    """Declares a kernel of the gated delta rule or KDA, and returns it unchanged.

    The kernel is a function with one of the usual signatures, or a function of a `Delta`. It writes `out` and
    `final_state`, or returns the output or both.

    `arrays` and `device` are as for `subject`. Other keywords are keys of its contract, such as `algorithm`,
    `dtypes`, `head_dims` and `features`.
    """
    stated = marked_contract(DeltaSubject.marker, contract)
    _core.check_contract(json.dumps(stated))
    return Declaration(stated, arrays, device).mark


class DeltaSubject(Subject):
    marker = "delta"
    argument_type = Delta
    writer_type = DeltaWriter

    def __init__(self, name: str, thing: Any, calling: Calling) -> None:
        super().__init__(name, thing)
        self.no_glue: NoGlue | None = None
        if not is_delta_function(thing, calling):
            if calling != Calling():
                raise LoadError(
                    "it takes an attnfuzz.Delta, so --layout, --bind and --set do not apply to it"
                )
            return
        try:
            self.no_glue = NoGlue(name, thing, calling)
        except TypeError as error:
            raise LoadError(
                f"it looks like a kernel of the delta rule, but {error}.\nGive a parameter its role with "
                "--bind PARAMETER=ROLE, or a value with --set PARAMETER=VALUE. Or wrap it in a function of "
                "an attnfuzz.Delta, under @attnfuzz.delta_rule()."
            ) from None
        self.function, self.is_adapted = self.no_glue.run, True

    def contract(self, defaults: dict[str, Any]) -> str:
        """The subject's own contract amends what its signature and its imported libraries imply."""
        implied = defaults | (self.no_glue.contract() if self.no_glue else {"features": [self.marker]})
        implied["cases_per_configuration"] = cases_per_configuration()
        stated = dict(self.declaration.contract)
        stated["features"] = list(dict.fromkeys([*implied["features"], *stated.get("features", ())]))
        return _core.amended_contract(json.dumps(implied), json.dumps(stated))

    def default_parameters(self) -> list[str]:
        return self.no_glue.default_parameters() if self.no_glue else super().default_parameters()

    def deliver(self, result: Any, call: Delta) -> None:
        out, state, *_ = (*result, None, None) if isinstance(result, tuple | list) else (result, None)
        if out is not None:
            copy_result(out, call.out, "an output", type_name(call.out))
        elif self.no_glue:
            raise WrongResult("returned nothing")
        if call.final_state is None or call.state_indices is not None:
            return
        if state is not None:
            # Most kernels return fp32, whatever the type of the initial state.
            copy_result(state, call.final_state, "a final state", type_name(call.final_state), "float32")
        elif self.no_glue:
            raise WrongResult("returned no final state")
