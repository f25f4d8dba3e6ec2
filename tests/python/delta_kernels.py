"""Kernels of the delta rule in NumPy, with the signatures that libraries use. Each can be given a mistake."""

import os

import numpy as np

import attnfuzz

SMALL = {"arrays": "numpy", "dtypes": ["fp16"], "head_dims": [8], "max_work": 200_000}
MISTAKE = os.environ.get("DELTA_MISTAKE", "")
_last_slots = []


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def log_decay(g, a_log, dt_bias, lower_bound):
    """Activates a raw gate of [B, T, HV] or [B, T, HV, K]."""
    rate = np.exp(a_log.astype(float)).reshape(-1, *[1] * (g.ndim - 3))
    raw = g.astype(float) + dt_bias.reshape(g.shape[2:])
    return -rate * np.logaddexp(0, raw) if lower_bound is None else lower_bound * sigmoid(rate * raw)


class Tokens:
    """A call's inputs in fp64, with the batch flattened and a head of Q and K for each head of V."""

    def __init__(self, q, k, v, g, beta, scale, l2norm, cu_seqlens):
        batch, length, heads, _ = v.shape
        self.starts = [n * length for n in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
        q, k, self.v, g, self.beta = (
            x.astype(float).reshape(batch * length, *x.shape[2:]) for x in (q, k, v, g, beta)
        )
        if l2norm:
            epsilon = 1e-3 if MISTAKE == "large epsilon" else 1e-6
            q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon) for x in (q, k))
        self.q, self.k = (x.repeat(heads // x.shape[1], 1) for x in (q, k))
        self.q *= k.shape[-1] ** -0.5 if scale is None else scale
        self.decay = np.exp(g if g.ndim == 3 else g[..., None])[..., None]
        self.out = np.zeros(v.shape, v.dtype)

    def states(self, sequence, state):
        """Writes a sequence's output, and yields its [HV, K, V] state after each token."""
        for position, t in enumerate(range(*self.starts[sequence : sequence + 2])):
            if MISTAKE == "forgets after 16 tokens" and position == 16:
                state = state * 0
            decayed = state * self.decay[t]
            known = np.einsum("hk,hkv->hv", self.k[t], state if MISTAKE == "late decay" else decayed)
            state = decayed + np.einsum("h,hk,hv->hkv", self.beta[t], self.k[t], self.v[t] - known)
            self.out.reshape(self.v.shape)[t] = np.einsum("hk,hkv->hv", self.q[t], state)
            yield state


def recurrence(tokens, initial_state, v_first):
    """Returns the output and the final states."""
    order = (0, 1, 3, 2) if v_first else (0, 1, 2, 3)
    states = np.zeros((len(tokens.starts) - 1, *tokens.k.shape[1:], tokens.v.shape[2]))
    if initial_state is not None:
        states[...] = initial_state.transpose(order)
    for n, first in enumerate(states):
        history = [first, *tokens.states(n, first)]
        states[n] = history[-2 if MISTAKE == "stale state" and len(history) > 1 else -1]
    return tokens.out, None if MISTAKE == "no state" else states.transpose(order).astype(np.float32)


def on_pool(tokens, pool, slots, accepted):
    """Updates a pool of [V, K] states in place. Slot 0 stands for none."""
    for n, row in enumerate(slots.reshape(len(slots), -1)):
        first = row[0 if accepted is None or MISTAKE == "first column" else accepted[n] - 1]
        if first <= 0:
            if MISTAKE == "writes the null slot":
                pool[0] = 1
            continue
        for t, state in enumerate(tokens.states(n, pool[first].swapaxes(1, 2).astype(float))):
            if (slot := row[t if slots.ndim == 2 else 0]) > 0:
                pool[slot] = state.swapaxes(1, 2) * (2 if MISTAKE == "doubled state" else 1)
    return tokens.out


def with_options(q, k, v, g, beta, scale, initial_state, cu_seqlens, **options):
    """Takes the arguments of any of flash-linear-attention's functions, by their names."""
    if options["use_gate_in_kernel"]:
        g = log_decay(g, options["A_log"], options["dt_bias"], options.get("lower_bound"))
    if options["use_beta_sigmoid_in_kernel"]:
        beta = sigmoid(beta.astype(float)) * (2 if options["allow_neg_eigval"] else 1)
    tokens = Tokens(q, k, v, g, beta, scale, options["use_qk_l2norm_in_kernel"], cu_seqlens)
    out, state = recurrence(tokens, initial_state, options["state_v_first"])
    return out, state if options["output_final_state"] else None


@attnfuzz.delta_rule(**SMALL)
def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    cu_seqlens=None,
    cu_seqlens_cpu=None,
    **kwargs,
):
    return with_options(
        **locals(),
        use_gate_in_kernel=kwargs.get("use_gate_in_kernel"),
        A_log=kwargs.get("A_log"),
        dt_bias=kwargs.get("dt_bias"),
    )


@attnfuzz.delta_rule(**SMALL)
def fused_recurrent_gated_delta_rule(
    q,
    k,
    v,
    g=None,
    gk=None,
    gv=None,
    beta=None,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    A_log=None,
    dt_bias=None,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    state_v_first=False,
    cu_seqlens=None,
):
    assert gv is None
    assert (g is None and gk.ndim == 4 and not use_gate_in_kernel) or (gk is None and g.ndim == 3)
    g = gk if g is None else g
    return with_options(**locals())


@attnfuzz.delta_rule(**SMALL)
def chunk_kda(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    safe_gate=False,
    lower_bound=None,
    state_v_first=False,
    cu_seqlens=None,
    **kwargs,
):
    assert g.ndim == 4
    return with_options(
        **locals(), A_log=kwargs["A_log"] if use_gate_in_kernel else None, dt_bias=kwargs.get("dt_bias")
    )


@attnfuzz.delta_rule(**SMALL)
def fused_recurrent_kda(
    q,
    k,
    v,
    g,
    beta,
    A_log=None,
    dt_bias=None,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    lower_bound=None,
    state_v_first=False,
    cu_seqlens=None,
):
    assert g.ndim == 4
    return with_options(**locals())


@attnfuzz.delta_rule(**SMALL)
def pooled_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta=None,
    scale=None,
    initial_state=None,
    inplace_final_state=True,
    cu_seqlens=None,
    ssm_state_indices=None,
    num_accepted_tokens=None,
    use_qk_l2norm_in_kernel=False,
):
    """It has the signature of vLLM's fused_recurrent_gated_delta_rule."""
    assert inplace_final_state
    tokens = Tokens(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, cu_seqlens)
    return on_pool(tokens, initial_state, ssm_state_indices, num_accepted_tokens), initial_state


@attnfuzz.delta_rule(**SMALL, algorithm="recurrent", features=["l2norm", "channel_gate", "v_first"])
def in_place(call: attnfuzz.Delta):
    tokens = Tokens(call.q, call.k, call.v, call.g, call.beta, call.scale, call.l2norm, call.cu_seqlens)
    call.out[...], state = recurrence(tokens, call.initial_state, call.v_first)
    if call.final_state is not None and state is not None:
        call.final_state[...] = state
    if MISTAKE == "changes the initial state" and call.initial_state is not None:
        call.initial_state[...] = state


@attnfuzz.delta_rule(
    **SMALL, algorithm="recurrent", features=["null_slots"], always=["state_pool", "v_first"], null_slot=0
)
def on_slots(call: attnfuzz.Delta):
    tokens = Tokens(call.q, call.k, call.v, call.g, call.beta, call.scale, call.l2norm, call.cu_seqlens)
    slots = call.state_indices
    if MISTAKE == "32-bit offsets":
        slots = np.where(slots.astype(int) * call.final_state.strides[0] < 4 << 31, slots, 0)
    if (
        MISTAKE == "stale slots"
        and len(slots) == len(_last_slots)
        and max(_last_slots) < len(call.final_state)
    ):
        slots = np.array(_last_slots)
    _last_slots[:] = call.state_indices.tolist()
    out = on_pool(tokens, call.final_state, slots, call.num_accepted)
    return out.astype(np.float32) if MISTAKE == "wide output" else out


def run_exported(case, options):
    """Returns the results of a case, as the README of an exported folder asks for them."""
    is_on = {name: text == "true" for name, text in options.items()}
    g, beta, state = case["g"], case["beta"].astype(float), case.get("initial_state")
    if options["gate_activation"] != "log":
        lower_bound = float(options["lower_bound"]) if "lower_bound" in options else None
        g = log_decay(g, case["a_log"], case["dt_bias"], lower_bound)
    if is_on["beta_sigmoid"]:
        beta = sigmoid(beta) * (2 if is_on["negative_eigenvalues"] else 1)
    inputs = (case["q"], case["k"], case["v"], g, beta)
    tokens = Tokens(*inputs, float(options["scale"]), is_on["l2norm"], case.get("cu_seqlens"))
    if "state_indices" in case:
        pool = state if is_on["v_first"] else state.swapaxes(2, 3)
        out = on_pool(tokens, pool, case["state_indices"], case.get("num_accepted"))
    else:
        out, state = recurrence(tokens, state, is_on["v_first"])
    if not is_on["output_final_state"]:
        return {"out": out}
    return {"out": out, "final_state": state.astype(options["state_dtype"].replace("fp", "float"))}
