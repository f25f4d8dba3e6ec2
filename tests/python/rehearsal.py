"""Cases of one attention call, laid out in this process as a worker would lay them out."""

import json

import attnfuzz
from attnfuzz import _core
from attnfuzz._ops.attention.views import make_call
from attnfuzz._repro.script import scripts_for
from attnfuzz._worker.load import load


def request_for(spec):
    """Returns the request for a script whose failure needs no assertion."""
    return {
        "case": json.dumps({"format": "attnfuzz-case", "version": 2, "calls": [spec]}),
        "contract": json.dumps({"form": spec.get("placement", {}).get("form", "thd")}),
        **{"on_gpu": False, "about": "", "call": 0, "fault": "crash", "detail": ""},
    }


def script_of(request):
    """Returns the script that rebuilds the case exactly."""
    (script,) = scripts_for(*load(request["target"]), request | {"may_run": False})
    return script


def rehearse(spec, arrays, visit):
    """Returns what `visit` makes of the call, whose tensors are valid only while it runs."""
    results = []

    def step(name, fields):
        if name == "plan":
            results.append(visit(make_call(fields, arrays)))

    request = request_for(spec)
    _core.rehearse(request["case"], request["contract"], step)
    (result,) = results
    return result


def script_that_checks(index, target, spec):
    """Writes a script that holds one element of the output to the oracle's value and bound."""

    def expected(call):
        names = "cu_seqlens_q seqused_k block_table causal window_left chunk q_descale k_descale v_descale"
        options = {name: getattr(call, name) for name in names.split()}
        mask = None if call.mask is None else call.flat_mask()[1]
        right = attnfuzz.reference(
            call.q, call.k, call.v, custom_mask=mask, out_dtype=call.out.dtype, **options
        )
        return {"tensor": "out", "index": [*index], "exact": [right.out[index]], "bound": right.bound[index]}

    failure = {"fault": "wrong-output", "expected": rehearse(spec, "torch", expected)}
    return script_of(request_for(spec) | failure | {"target": target})
