"""Runs a subject's passes under a backward contract, and delivers its gradients."""

import sys
from typing import Any

from attnfuzz._arrays import WrongResult, copy_result, type_name
from attnfuzz._ops.attention.call import Call
from attnfuzz._ops.backward.autograd import jax_gradients, torch_forward, torch_gradients

GRADIENTS = ("dq", "dk", "dv", "dsinks", "dmask")


def uses_autograd(contract: dict[str, Any]) -> bool:
    backward = contract.get("backward")
    return isinstance(backward, dict) and bool(backward.get("with_forward"))


def autograd_pass(arrays: str, is_backward: bool) -> Any:
    """Returns the function that wraps a forward function for one pass, or None if it needs none."""
    if arrays == "torch":
        return torch_gradients if is_backward else torch_forward
    if is_backward and (arrays != "numpy" or "jax" not in sys.modules):
        raise NotImplementedError("only functions in PyTorch or JAX can be differentiated")
    return jax_gradients if is_backward else None


def deliver_gradients(result: Any, call: Call) -> None:
    """Copies the gradients that a subject returned, if any, into the tensors that the harness reads."""
    if result is None:
        return
    names = [name for name in GRADIENTS if getattr(call, name) is not None]
    if not isinstance(result, tuple | list) or len(result) < len(names):
        raise WrongResult(f"returned a {type(result).__name__} that does not hold {', '.join(names)}")
    for name, gradient in zip(names, result, strict=False):
        if gradient is not None:
            copy_result(gradient, getattr(call, name), name, type_name(getattr(call, name)))
