"""One correct attention in plain PyTorch, which every subject in this folder builds on.

It computes in fp32, and works on a bounded number of elements at a time. It reads only the keys in use.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate, product

import torch
from torch import Tensor

# This is about how many elements one temporary tensor may have.
BUDGET = 1 << 22


@dataclass(frozen=True)
class Problem:
    """Requests that all have the same lengths. Q, K and V are [requests, heads, tokens, size]."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    top_left: bool = False
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    mask: Tensor | None = None
    slopes: Tensor | None = None
    sinks: Tensor | None = None

    @property
    def batch(self) -> int:
        return int(self.q.shape[0])

    @property
    def heads(self) -> int:
        return int(self.q.shape[1])

    @property
    def rows(self) -> int:
        return int(self.q.shape[2])

    @property
    def size(self) -> int:
        return int(self.q.shape[3])

    @property
    def keys(self) -> int:
        return int(self.k.shape[2])

    @property
    def group(self) -> int:
        """The number of query heads that share one KV head."""
        return self.heads // int(self.k.shape[1])

    def full_mask(self) -> Tensor:
        """Returns a view of the mask as [requests, heads, rows, keys]."""
        assert self.mask is not None
        return self.mask.expand(self.batch, self.heads, self.rows, self.keys)


# A kernel returns the output and the log-sum-exp, both in fp32.
Result = tuple[Tensor, Tensor]
Kernel = Callable[[Problem], Result]


def _slices(total: int, cost: int) -> list[slice]:
    """Cuts `total` items of `cost` elements each into runs that fit the budget."""
    step = max(1, BUDGET // max(1, cost))
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _attend_rows(p: Problem, k: Tensor, v: Tensor, batch: slice, heads: slice, rows: slice) -> Result | None:
    """Computes one block of the result, or returns None if the window hides every key from its rows."""
    shift = 0 if p.top_left else p.keys - p.rows
    right = 0 if p.causal else p.right
    first = max(0, rows.start + shift - p.left) if p.left >= 0 else 0
    end = min(p.keys, rows.stop + shift + right) if right >= 0 else p.keys
    if first >= end:
        return None
    q = p.q[batch, heads, rows].float()
    shape = q.shape[:3]
    s = (q.reshape(*k.shape[:2], -1, p.size) @ k[:, :, first:end].mT).view(*shape, -1).mul_(p.scale)
    if p.softcap:
        s.div_(p.softcap).tanh_().mul_(p.softcap)
    ahead = torch.arange(first, end) - torch.arange(rows.start + shift, rows.stop + shift)[:, None]
    if p.slopes is not None:
        s -= p.slopes.expand(p.batch, p.heads)[batch, heads, None, None] * ahead.abs()
    if p.mask is not None:
        mask = p.full_mask()[batch, heads, rows, first:end]
        s = s.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else s.add_(mask)
    if p.left >= 0:
        s.masked_fill_(ahead < -p.left, -math.inf)
    if right >= 0:
        s.masked_fill_(ahead > right, -math.inf)
    sink = torch.tensor(-math.inf) if p.sinks is None else p.sinks[heads, None, None].float()
    top = torch.maximum(s.amax(-1, keepdim=True), sink)
    top.masked_fill_(top == -math.inf, 0)
    total = s.sub_(top).exp_().sum(-1, keepdim=True) + (sink - top).exp()
    s.div_(total.masked_fill(total == 0, 1))
    out = s.view(*k.shape[:2], -1, end - first) @ v[:, :, first:end]
    return out.view(*shape, -1), (top + total.log())[..., 0]


def attend(p: Problem) -> Result:
    """Returns the output and the log-sum-exp. A row that sees no key has an output of zero."""
    out = torch.zeros(p.batch, p.heads, p.rows, p.v.shape[-1])
    lse = torch.full(out.shape[:3], -math.inf)
    if p.sinks is not None:
        lse[:] = p.sinks[:, None]
    if not out.numel() or not p.keys:
        return out, lse
    kv_heads = p.k.shape[1]
    cost = p.keys * max(p.size, p.group * p.rows)
    for batch, kv in product(_slices(p.batch, cost * kv_heads), _slices(kv_heads, cost)):
        k, v = p.k[batch, kv].float(), p.v[batch, kv].float()
        heads = slice(kv.start * p.group, kv.stop * p.group)
        for rows in _slices(p.rows, k.shape[0] * k.shape[1] * p.group * p.keys):
            block = _attend_rows(p, k, v, batch, heads, rows)
            if block is not None:
                out[batch, heads, rows], lse[batch, heads, rows] = block
    return out, lse


@dataclass(frozen=True)
class Ragged:
    """Requests of any lengths. The tensors of `packed` are [tokens, heads, size], unless K and V are paged.

    With a block table, K and V are [pages, slots, heads, size]. The descales are [requests, KV heads].
    """

    packed: Problem
    q_lens: list[int]
    kv_lens: list[int]
    table: Tensor | None = None
    descales: tuple[Tensor | None, ...] = (None, None, None)


def descaled(tensor: Tensor, descale: Tensor | None) -> Tensor:
    """Multiplies a [requests, heads, tokens, size] tensor by descales of shape [requests, KV heads]."""
    if descale is None or not tensor.numel():
        return tensor
    factors = descale.repeat_interleave(tensor.shape[1] // descale.shape[1], 1)
    return tensor.float() * factors[..., None, None]


def _gather(r: Ragged) -> Iterator[tuple[Tensor, Problem]]:
    """Yields the requests of each shape as one problem, with the packed indices of their rows."""
    p = r.packed
    alike = defaultdict(list)
    for request, lengths in enumerate(zip(r.q_lens, r.kv_lens, strict=True)):
        if lengths[0]:
            alike[lengths].append(request)
    q_starts, k_starts = (torch.tensor([0, *accumulate(lens)]) for lens in (r.q_lens, r.kv_lens))
    key_cost = math.prod(p.v.shape[-2:])
    for (q_len, kv_len), requests in alike.items():
        for part in _slices(len(requests), kv_len * key_cost):
            b, j = torch.tensor(requests[part]), torch.arange(kv_len)
            rows = q_starts[b, None] + torch.arange(q_len)
            where: tuple[Tensor, ...] = (k_starts[b, None] + j,)
            if r.table is not None:
                where = (r.table[b[:, None], j // p.k.shape[1]].long(), j % p.k.shape[1])
            # Flattening joins the two column axes that K has in vLLM's old cache.
            q, k, v = (
                descaled(tensor.flatten(3).transpose(1, 2), None if descale is None else descale[b])
                for tensor, descale in zip((p.q[rows], p.k[where], p.v[where]), r.descales, strict=True)
            )
            slopes = p.slopes[b] if p.slopes is not None and p.slopes.dim() == 2 else p.slopes
            yield rows, replace(p, q=q, k=k, v=v, slopes=slopes)


def attend_ragged(r: Ragged, kernel: Kernel = attend) -> Result:
    """Runs `kernel` on every request. The output is [rows, heads, size], and the LSE is [heads, rows]."""
    out = torch.zeros(*r.packed.q.shape[:2], r.packed.v.shape[-1])
    lse = torch.zeros(out.shape[:2])
    for rows, problem in _gather(r):
        out[rows], lse[rows] = (part.transpose(1, 2) for part in kernel(problem))
    return out, lse.T
