"""The arguments that an attention subject gets."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from attnfuzz import _core
from attnfuzz._arrays import Array
from attnfuzz._subject import T


class Option(NamedTuple):
    """A row of the table in problem/attention/options.hpp. `name` is the option's member of `Call`."""

    name: str
    feature: str
    aliases: str
    is_opt_in: bool
    off: object


OPTIONS = [Option(*row) for row in _core.options()]


def _with_every_option(kind: T) -> T:
    """Adds a member, which defaults to off, for each option in the table that the class does not declare."""
    for option in OPTIONS:
        if option.name not in kind.__annotations__:
            kind.__annotations__[option.name] = "object"
            setattr(kind, option.name, option.off)
    return kind


@dataclass(frozen=True)
class Capacities:
    """The largest sizes among the calls of one case."""

    batch: int
    total_q: int
    max_seqlen_q: int
    max_seqlen_k: int
    q_heads: int
    kv_heads: int
    qk_size: int
    v_size: int
    num_splits: int
    total_k: int = 0


@dataclass(frozen=True, repr=False, eq=False)
@_with_every_option
class Call:
    """One call. Its arrays are views of guarded memory, and must not be used after `teardown`.

    With layout "thd", q is [total_q, Hq, D]; otherwise it is [B, S, Hq, D] or [B, Hq, S, D]. So are out,
    k_new, v_new, and k and v unless there is a block table, which makes them [pages, page_size, Hkv, D].
    With `mla_absorbed`, v is a view of the first columns of k.
    """

    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array | None
    """fp32 [Hq, total_q] or [B, Hq, S], if the log-sum-exp is wanted."""
    cu_seqlens_q: Array
    cu_seqlens_k: Array
    seqused_k: Array
    block_table: Array | None
    alibi_slopes: Array | None
    sinks: Array | None
    mask: Array | None
    """Broadcasts to [B, Hq, Sq, Sk]. It is added to the scores, or is true where a key is seen.

    A draft tree is a bool [B, 1, max_seqlen_q, max_seqlen_k], also with layout "thd".
    """
    k_new: Array | None
    """Each request's last q_len keys, which the subject must write into k. The lengths already count them."""
    v_new: Array | None
    workspace: Array | None
    """It has as many bytes as `setup` returned."""

    max_seqlen_q: int
    max_seqlen_k: int
    scale: float
    default_scale: bool
    """Whether `scale` is 1 / sqrt(D), so that it need not be passed."""
    softcap: float
    causal: bool
    top_left: bool
    window_left: int
    """How many keys a row sees before its own. -1 means all of them."""
    window_right: int
    temperature_len: int
    num_splits: int
    in_graph: bool
    stream: int
    """A cudaStream_t. With torch tensors it is also the current stream."""

    q_lens: list[int]
    kv_lens: list[int]
    pages: list[list[int]]
    """Each request's row of the block table, without padding."""
    indices: Callable[..., Array]
    """Makes an array like the call's others from a list: `indices(values, dtype="int32")`.

    With arrays="dlpack" it is a NumPy array in host memory.
    """

    q_descale: Array | None = None
    """fp32 [B, Hkv], with a stride of 0 where it does not vary. The values of an FP8 q are scaled by this."""
    k_descale: Array | None = None
    v_descale: Array | None = None
    chunk: int = 0
    """A row sees only the keys whose position // chunk is its own; 0 is off."""
    cache_layout: str | None = None
    """One of the contract's `cache_layouts`. Under "vllm_v0", k is [pages, page_size, Hkv, D / x, x]."""
    cache: tuple[Array, ...] = ()
    """The memory of k and v with that layout's own axes: one tensor that holds both, or one for each."""
    page_size: int = 0
    """The number of keys on each page, or 0 without a block table."""
    seqused_q: Array | None = None
    """If present, only this many of each request's rows in `cu_seqlens_q` are queries."""

    dout: Array | None = None
    """If present, the call is the backward pass, in which `out` and `lse` are inputs."""
    dlse: Array | None = None
    dq: Array | None = None
    dk: Array | None = None
    dv: Array | None = None
    dsinks: Array | None = None
    dmask: Array | None = None
    deterministic: bool = False
    """Whether the backward pass must give the same bits on every run."""

    key_lists: Array | None = None
    """int32 [total_q, width], or [B, lists, width] in a dense layout or with blocks: each row's keys.

    An entry is an index along k's token axis, page * page_size + slot, or a block's index in its request.
    """
    topk_length: Array | None = None
    """Only this many leading entries of each list count."""
    max_logits: Array | None = None
    """An output like `lse`: each row's largest score."""
    block_rows: int = 1
    block_keys: int = 1
    scaled_format: str | None = None
    """If this is not None, k and v are uint8 rows of codes. It is "" for a format without a name."""
    k_scale: Array | None = None
    """Like k, with a column for each block, if the format keeps its scales apart."""
    v_scale: Array | None = None
    rotary_cos: Array | None = None
    """[positions, rotary size / 2]. The subject rotates q and k_new."""
    rotary_sin: Array | None = None
    rotary_interleaved: bool = False
    cache_batch_idx: Array | None = None
    cache_leftpad: Array | None = None
    """The unused slots before each request's keys. `seqused_k` does not count them."""

    def csr(self) -> tuple[Array, Array, Array]:
        """Returns the block table in FlashInfer's form: indptr, page ids, and each last page's length."""
        size = self.page_size
        return (
            self.indices([0, *accumulate(len(row) for row in self.pages)]),
            self.indices([page for row in self.pages for page in row]),
            self.indices([(keys - 1) % size + 1 if keys else 0 for keys in self.kv_lens]),
        )

    def token_table(self, part: str = "all", dtype: str = "int64") -> tuple[Array, Array]:
        """Returns the block table in SGLang's form: indptr, and each key's page * page_size + offset.

        `part` is "all", "prefix" for the keys before each request's rows, or "new" for the others.
        """
        size = self.page_size
        rows = []
        for pages, q_len, kv_len in zip(self.pages, self.q_lens, self.kv_lens, strict=True):
            split = max(kv_len - q_len, 0)
            keys = {"all": range(kv_len), "prefix": range(split), "new": range(split, kv_len)}[part]
            rows.append([pages[key // size] * size + key % size for key in keys])
        indptr = self.indices([0, *accumulate(len(row) for row in rows)])
        return indptr, self.indices([slot for row in rows for slot in row], dtype)

    def flat_mask(self) -> tuple[Array, Array]:
        """Returns a tree for SGLang or FlashInfer: indptr, and each request's [q_len, kv_len] end to end."""
        assert self.mask is not None, "the call has no tree"
        # With arrays="dlpack" the mask cannot be indexed, so NumPy wraps it.
        mask = self.mask if hasattr(self.mask, "shape") else np.from_dlpack(self.mask)
        sizes = list(zip(self.q_lens, self.kv_lens, strict=True))
        starts = [0, *accumulate(rows * keys for rows, keys in sizes)]
        flat = self.indices([False], "bool").repeat(starts[-1])
        for b, (rows, keys) in enumerate(sizes):
            flat[starts[b] : starts[b + 1]] = mask[b, 0, :rows, :keys].reshape(-1)
        return self.indices(starts, "int64"), flat
