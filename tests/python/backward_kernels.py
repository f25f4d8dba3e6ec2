"""A backward kernel in plain PyTorch, and versions of it with faults that public kernels have shipped."""

import math

import torch

import attnfuzz

FEATURES = [
    "causal",
    "window",
    "scale",
    "softcap",
    "gqa",
    "sinks",
    "v_head_size",
    "lse",
    "seqused_q",
    "spare_tokens",
]
GRADIENTS = ["strided_dout", "broadcast_dout", "strided_gradients", "dlse", "deterministic"]
CONTRACT = {
    "dtypes": ["fp16", "bf16"],
    "head_dims": [32, 64, 128, 192, 256],
    "features": FEATURES,
    "backward": {"features": GRADIENTS},
    "any_unused_memory": True,
    "without": ["far_offsets"],
    "device": "cpu",
}
TILE = 64
runs = 0


def read_as(x, like):
    """Reads x's memory with the strides of `like`, wrapping round at its end."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    index = sum(
        torch.arange(size).view(-1, *[1] * (2 - axis)) * like[axis] for axis, size in enumerate(x.shape)
    )
    return x.as_strided([span], [1])[index % span] if x.numel() else x


def contiguous_strides(x):
    return [x.shape[1] * x.shape[2], x.shape[2], 1]


def request_gradients(fault, call, b, rows, keys, dout_for_delta):
    """Returns dQ, dK and dV for each query head, as [heads, tokens, size], and the sinks' gradient."""
    dtype, group = call.q.dtype, call.q.shape[1] // call.k.shape[1]
    q_source = call.q
    if fault == "strides_from_shapes" and call.q.shape[2] == 256:
        q_source = read_as(call.q, contiguous_strides(call.q))
    q, out, dout, for_delta = (
        x[rows].transpose(0, 1).float() for x in (q_source, call.out, call.dout, dout_for_delta)
    )
    k, v = (x[keys].transpose(0, 1).float().repeat_interleave(group, 0) for x in (call.k, call.v))
    lse = call.lse[:, rows, None]
    scores = q @ k.mT * call.scale
    slope = 1
    if call.softcap:
        tanh = (scores / call.softcap).tanh()
        scores, slope = call.softcap * tanh, 1 - tanh * tanh
    ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
    hidden = (ahead > 0) & call.causal | (ahead < -call.window_left) & (call.window_left >= 0)
    weights = (scores - lse).exp().masked_fill(hidden, 0)
    delta = (for_delta * out).sum(-1, keepdim=True) - (0 if call.dlse is None else call.dlse[:, rows, None])
    dp = dout @ v.mT
    if fault == "slices_overwrite" and v.shape[2] > 64:
        dp = dout[..., -64:] @ v[..., -64:].mT
    ds = weights * (dp - delta)
    dx = (ds * slope).to(dtype).float()
    dq = (
        (ds.to(dtype).float() if fault == "cap_in_packed_dq" and len(call.q_lens) > 1 else dx)
        @ k
        * call.scale
    )
    if fault == "tile_padding_unmasked" and k.shape[1] % TILE and not call.causal:
        dq = dq + ((-lse).exp() * -delta).to(dtype).float() * 0
    dk, dv = dx.mT @ q * call.scale, weights.to(dtype).float().mT @ dout
    if fault == "padded_rows_reach_dk" and group > 1 and q.shape[1] < call.max_seqlen_q:
        dk = dk + 0 * math.nan
    if call.sinks is None:
        return dq, dk, dv, 0
    if fault == "dense_lse_for_sinks" and v.shape[2] not in (64, 128, 256):
        lse = call.lse[
            :, (b * call.max_seqlen_q + torch.arange(q.shape[1])) % max(call.lse.shape[1], 1), None
        ]
    return dq, dk, dv, -((call.sinks[:, None, None] - lse).exp() * delta).sum((1, 2))


def gradients(fault, call):
    global runs
    runs += 1
    dout_for_delta = (
        read_as(call.dout, call.out.stride()) if fault == "dout_with_strides_of_out" else call.dout
    )
    dsinks = torch.zeros(call.q.shape[1])
    for b, (q_len, kv_len) in enumerate(zip(call.q_lens, call.kv_lens, strict=True)):
        first_row, first_key = int(call.cu_seqlens_q[b]), int(call.cu_seqlens_k[b])
        rows, keys = slice(first_row, first_row + q_len), slice(first_key, first_key + kv_len)
        if q_len == 0 and fault == "unvisited_keys_unwritten" and call.seqused_q is not None:
            continue
        dq, dk, dv, of_sinks = request_gradients(fault, call, b, rows, keys, dout_for_delta)
        call.dq[rows] = dq.transpose(0, 1)
        for target, heads in ((call.dk, dk), (call.dv, dv)):
            heads = heads.unflatten(0, (target.shape[1], -1))
            total = torch.zeros_like(heads[:, 0])
            for head in heads.roll(runs if fault == "heads_in_any_order" else 0, 1).unbind(1):
                total += head
            target[keys] = total.transpose(0, 1)
            if q_len == 0 and fault == "no_rows_give_nan":
                target[keys] = math.nan
        if fault == "workspace_not_cleared" and int(call.cu_seqlens_q[b + 1]) > first_row + q_len > first_row:
            call.dq[first_row + q_len - 1] += math.nan
        dsinks = dsinks + of_sinks
    if call.dsinks is not None:
        call.dsinks[...] = dsinks


def with_fault(fault):
    def kernel(call):
        gradients(fault, call)

    kernel.__name__ = fault
    return attnfuzz.subject(**CONTRACT)(kernel)


FAULTS = {
    "no_rows_give_nan": "Dao-AILab/flash-attention#2421",
    "unvisited_keys_unwritten": "Dao-AILab/flash-attention#2167",
    "cap_in_packed_dq": "Dao-AILab/flash-attention#2544",
    "strides_from_shapes": "Dao-AILab/flash-attention#2545",
    "heads_in_any_order": "Dao-AILab/flash-attention#2510",
    "dout_with_strides_of_out": "ROCm/aiter#2808",
    "dense_lse_for_sinks": "NVIDIA/TransformerEngine#3249",
    "slices_overwrite": "fla-org/flash-linear-attention#941",
    "padded_rows_reach_dk": "tile-ai/tilelang#2461",
    "tile_padding_unmasked": "Dao-AILab/flash-attention#443",
    "workspace_not_cleared": "NVIDIA/TransformerEngine#2186",
}
globals().update({name: with_fault(name) for name in ["right", *FAULTS]})
