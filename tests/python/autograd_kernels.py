"""Forward functions whose gradients come from autograd."""

import math

import torch


def eager(q, k, v, causal=False, softmax_scale=None, softcap=0.0, return_lse=False):
    """[batch, tokens, heads, size], in fp32 but for the weights, which are rounded."""
    group = q.shape[2] // k.shape[2]
    wide_q, wide_k, wide_v = (x.transpose(1, 2).float() for x in (q, k, v))
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    scores = wide_q @ wide_k.repeat_interleave(group, 1).mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1) & causal
    is_empty = hidden.all(-1, keepdim=True)
    scores = scores.masked_fill(hidden & ~is_empty, -torch.inf)
    weights = scores.softmax(-1).masked_fill(is_empty, 0).to(q.dtype).float()
    out = (weights @ wide_v.repeat_interleave(group, 1)).transpose(1, 2).to(q.dtype)
    return (out, scores.logsumexp(-1).masked_fill(is_empty[:, 0], -torch.inf)) if return_lse else out


class Recomputed(torch.autograd.Function):
    """Computes the forward pass again for its gradients, with the options that `in_backward` changes."""

    @staticmethod
    def forward(ctx, q, k, v, options, in_backward):
        ctx.save_for_backward(q, k, v)
        ctx.options, ctx.in_backward = options, in_backward
        return eager(q, k, v, **options)

    @staticmethod
    def backward(ctx, dout):
        leaves = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        with torch.enable_grad():
            gradients = torch.autograd.grad(eager(*leaves, **ctx.options), leaves, dout)
        return *ctx.in_backward(*gradients), None, None


def scale_twice_in_dk(q, k, v, causal=False):
    return Recomputed.apply(
        q, k, v, {"causal": causal}, lambda dq, dk, dv: (dq, dk * q.shape[-1] ** -0.5, dv)
    )


def loses_late_keys(q, k, v, causal=False):
    def in_backward(dq, dk, dv):
        dv[:, 96:] = 0
        return dq, dk, dv

    return Recomputed.apply(q, k, v, {"causal": causal}, in_backward)


def interleaved_groups(q, k, v, causal=False):
    def repeated(x):
        """Gives each query head its own copy of its KV head, whose gradient then goes to the wrong one."""
        group = q.shape[2] // x.shape[2]
        tiled = x.float().repeat(1, 1, group, 1)
        return x.detach().float().repeat_interleave(group, 2) + (tiled - tiled.detach())

    return eager(q, repeated(k), repeated(v), causal)


def scales_k_in_backward(q, k, v):
    """Recomputes the weights from a K that was scaled and rounded, as Triton's tutorial does."""
    factor = q.shape[-1] ** -0.5 / math.log(2)
    wide_q, wide_k, wide_v = (x.transpose(1, 2).float() for x in (q, k, v))
    wide_k, wide_v = (x.repeat_interleave(q.shape[2] // k.shape[2], 1) for x in (wide_k, wide_v))
    lse = (wide_q @ wide_k.mT * q.shape[-1] ** -0.5).logsumexp(-1, keepdim=True)
    scores = wide_q @ (wide_k * factor).to(k.dtype).float().mT * math.log(2)
    of_v = ((scores - lse).exp().detach() @ (wide_v - wide_v.detach())).transpose(1, 2)
    return eager(q, k, v.detach()) + of_v.to(q.dtype)


def wrong_forward(q, k, v, causal=False, softcap=0.0):
    return eager(q, k, v, causal)


def detached(q, k, v, causal=False):
    with torch.no_grad():
        return eager(q, k, v, causal)


strides_by_shape = {}


def stale_dout_strides(q, k, v, causal=False):
    """Like a cache of plans whose key leaves out the strides of dO."""

    def reread(dout):
        strides = strides_by_shape.setdefault(dout.shape, dout.stride())
        span = 1 + sum((size - 1) * stride for size, stride in zip(dout.shape, strides, strict=True))
        fits = dout.storage_offset() + span <= dout.untyped_storage().nbytes() // dout.itemsize
        return dout.as_strided(dout.shape, strides) if fits and dout.numel() else dout

    out = eager(q, k, v, causal)
    if out.requires_grad:
        out.register_hook(reread)
    return out
