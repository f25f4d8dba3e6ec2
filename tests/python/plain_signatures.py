"""Kernels in the forms that people write, none of which has one of the libraries' signatures."""

import functools

import torch


def attend(q, k, v, causal, scale, top_left=False):
    """The tensors are [B, H, S, D], with as many KV heads as query heads."""
    scores = q.float() @ k.float().mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    rows, keys = scores.shape[-2:]
    if causal:
        seen = torch.ones(rows, keys, dtype=torch.bool, device=q.device).tril(0 if top_left else keys - rows)
        scores = scores.masked_fill(~seen, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def heads_first(q, k, v, causal, sm_scale):
    return attend(q, k, v, causal, sm_scale, top_left=True)


def tokens_first(Q, K, V, causal=False, sm_scale=None):
    return attend(*(x.transpose(1, 2) for x in (Q, K, V)), causal, sm_scale).transpose(1, 2)


def always_causal(q, k, v):
    return attend(q, k, v, True, None)


class Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, bias=None, causal=False, sm_scale=None):
        return attend(q, k, v, causal, sm_scale)


apply = Function.apply


class Module(torch.nn.Module):
    def __init__(self, version):
        super().__init__()
        self.drop = torch.nn.Dropout(0.5 if version == 3 else None)

    def forward(self, query, key, value, causal=False):
        return self.drop(attend(query, key, value, causal, None))


def _versioned(version, q, k, v, causal, sm_scale):
    assert version == 3
    return attend(q, k, v, causal, sm_scale)


partial = functools.partial(_versioned, 3)


def wrapper(*args, **kwargs):
    return tokens_first(*args, **kwargs)


def passes_keywords_on(q, k, v, **options):
    return tokens_first(q, k, v, **options)


@torch.library.custom_op("plain_signatures::attention", mutates_args=())
def operator(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool, sm_scale: float
) -> torch.Tensor:
    return attend(q, k, v, causal, sm_scale)


def odd_names(a, b, c, mask_future, fa_version):
    assert fa_version == 3
    return attend(a, b, c, mask_future, None)


def whole_tiles(q, k, v, causal, sm_scale):
    assert q.shape[2] % 32 == 0 and k.shape[2] % 64 == 0
    return attend(q, k, v, causal, sm_scale)


def drops_the_last_tile(q, k, v, causal, sm_scale):
    keys = max(k.shape[2] // 64 * 64, min(k.shape[2], 64))
    if keys < k.shape[2] and not causal:
        k, v = k[:, :, :keys], v[:, :, :keys]
    return attend(q, k, v, causal, sm_scale)


def loses_a_lone_key(q, k, v):
    keys = k.shape[2] - (k.shape[2] > 64 and k.shape[2] % 64 == 1)
    return attend(q, k[:, :, :keys], v[:, :, :keys], False, None)


def raises_on_a_lone_key(q, k, v):
    return attend(q, k, v, [False][k.shape[2] > 64 and k.shape[2] % 64 == 1], None)


def ignores_the_window(q, k, v, sliding_window=None):
    return attend(q, k, v, True, None)


def ignores_the_scale(q, k, v, causal, sm_scale):
    return tokens_first(q, k, v, causal)


def fails_when_causal(q, k, v, causal, sm_scale):
    return attend(q, k, v, causal and misspelt, sm_scale)  # noqa: F821


def is_no_attention(q, k, v, causal):
    return torch.zeros_like(q)


def paged_decode(q, k_cache, v_cache, block_tables, context_lens, scale, sliding_window=None):
    """The cache is [pages, KV heads, page size, D]."""
    out = torch.empty_like(q)
    for b, keys in enumerate(context_lens.tolist()):
        pages = block_tables[b, : -(-keys // k_cache.shape[2])].long()
        first = max(keys - (sliding_window or keys), 0)
        k, v = (x[pages].transpose(0, 1).flatten(1, 2)[:, first:keys] for x in (k_cache, v_cache))
        out[b] = attend(q[b].unflatten(0, (len(k), -1)), k, v, False, scale).flatten(0, 1)
    return out
