"""Gets the gradients of a forward function from its framework. Scripts copy these functions, so they use
nothing else of attnfuzz."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attnfuzz._arrays import Array
from attnfuzz._ops.attention.call import Call


def differentiated(call: Call) -> dict[str, Array]:
    """Returns the inputs that get a gradient."""
    names = ["q", "k", "v", *["sinks"] * (call.sinks is not None), *["mask"] * (call.dmask is not None)]
    return {name: getattr(call, name) for name in names}


def outputs_of(result: Any, out: Array, lse: Array | None) -> list[Array]:
    """Returns the output, and the log-sum-exp if there is one, whether they were returned or written."""
    first, second, *_ = (*result, None, None) if isinstance(result, (tuple, list)) else (result, None)
    return [out if first is None else first, *[lse if second is None else second] * (lse is not None)]


def torch_forward(forward: Callable[[Call], Any], call: Call) -> Any:
    """Runs the forward pass as training does, which may take another path than inference."""
    import torch

    leaves = {name: one.detach().requires_grad_() for name, one in differentiated(call).items()}
    with torch.enable_grad():
        return forward(replace(call, **leaves))


def torch_gradients(forward: Callable[[Call], Any], call: Call) -> list[Array]:
    import torch

    leaves = {name: one.detach().requires_grad_() for name, one in differentiated(call).items()}
    upstream = [one for one in (call.dout, call.dlse) if one is not None]
    out, lse, *_ = (*(one.new_empty(one.shape) for one in upstream), None)
    has_scores = any(rows and keys for rows, keys in zip(call.q_lens, call.kv_lens, strict=True))
    # With one thread, an exception in the backward pass keeps its traceback.
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        outputs = outputs_of(forward(replace(call, **leaves, out=out, lse=lse, dout=None)), out, lse)
        pairs = [
            pair for pair in zip(outputs, upstream, strict=True) if getattr(pair[0], "requires_grad", False)
        ]
        if has_scores and len(pairs) < len(upstream):
            raise NotImplementedError("its result is not connected to Q, K and V, so it has no gradient")
        found: Any = [None] * len(leaves)
        if pairs:
            roots, seeds = zip(*pairs, strict=True)
            found = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
    gradients = []
    for (name, leaf), one in zip(leaves.items(), found, strict=True):
        if one is None and has_scores and name in ("sinks", "mask"):
            raise NotImplementedError(f"it gives no gradient for {name}")
        gradients.append(leaf.new_zeros(leaf.shape) if one is None else one)
    return gradients


def jax_gradients(forward: Callable[[Call], Any], call: Call) -> list[Array]:
    import jax

    upstream = [jax.numpy.asarray(one) for one in (call.dout, call.dlse) if one is not None]

    def traced(leaves: dict[str, Array]) -> list[Array]:
        # These stand for the outputs, and keep whatever is assigned to them.
        def keep(holder: Any, index: object, value: Array) -> None:
            holder.value = value

        holders = [
            type(
                "Output", (), {"__setitem__": keep, "shape": one.shape, "ndim": one.ndim, "dtype": one.dtype}
            )()
            for one in upstream
        ]
        out, lse, *_ = (*holders, None)
        outputs = outputs_of(forward(replace(call, **leaves, out=out, lse=lse, dout=None)), out, lse)
        return [
            getattr(one, "value", one) if any(one is each for each in holders) else one for one in outputs
        ]

    inputs = {name: jax.numpy.asarray(one) for name, one in differentiated(call).items()}
    try:
        (found,) = jax.vjp(traced, inputs)[1](upstream)
    except jax.errors.TracerArrayConversionError:
        raise NotImplementedError(
            "it converts its inputs to NumPy arrays, which JAX cannot differentiate"
        ) from None
    return [found[name] for name in inputs]
