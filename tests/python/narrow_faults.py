"""Kernels in NumPy that are wrong only under a narrow condition, for the tests of explanations."""

import os
import zlib

import numpy as np
from host_kernels import SMALL, attend

import attnfuzz

PLAIN = {**SMALL, "without": ["strides", "far_offsets"], "max_heads": 8, "max_batch": 8}


def requests(call):
    """Yields each request's slice of the rows, and its K and V."""
    for b, keys in enumerate(call.kv_lens):
        rows = slice(call.cu_seqlens_q[b], call.cu_seqlens_q[b + 1])
        if call.block_table is None:
            at = slice(call.cu_seqlens_k[b], call.cu_seqlens_k[b + 1])
        else:
            pages, slots = np.divmod(np.arange(keys), call.page_size)
            at = call.block_table[b][pages], slots
        yield rows, call.k[at], call.v[at]


def attend_to(call, rows, k, v):
    call.out[rows] = attend(call.q[rows], k, v, call.scale, call.causal)


@attnfuzz.subject(**PLAIN, features=["gqa"])
def crashes_on_long_groups_of_4(call):
    if call.q.shape[1] == 4 * call.k.shape[1] and max(call.kv_lens, default=0) > 100:
        os.abort()
    for request in requests(call):
        attend_to(call, *request)


@attnfuzz.subject(**PLAIN, features=[])
def loses_a_key_at_one_offset_in_a_tile(call):
    for rows, k, v in requests(call):
        keys = len(k) - (len(k) % 48 == 17)
        attend_to(call, rows, k[:keys], v[:keys])


@attnfuzz.subject(**PLAIN, features=[])
def is_wrong_with_one_seed_in_eight_from_41_keys(call):
    for rows, k, v in requests(call):
        attend_to(call, rows, k, v)
        if len(k) > 40 and zlib.crc32(call.q[rows].tobytes() + k.tobytes() + v.tobytes()) % 8 == 0:
            call.out[rows] = np.nan


@attnfuzz.subject(**PLAIN, features=["paged"], page_sizes=[8, 16, 32, 64])
def wraps_slots(call):
    for rows, k, v in requests(call):
        keys = np.arange(len(k))
        if call.page_size:
            keys -= keys % call.page_size // 16 * 16
        attend_to(call, rows, k[keys], v[keys])


@attnfuzz.subject(**PLAIN, features=[], lengths=["same_kv"])
def reads_the_first_request(call):
    every = list(requests(call))
    for rows, _, _ in every:
        attend_to(call, rows, *every[0][1:])


@attnfuzz.subject(**PLAIN, features=["causal"])
def divides_by_zero(call):
    for rows, k, v in requests(call):
        attend_to(call, rows, k, v)
        if call.causal and len(k):
            call.out[rows][: max(len(call.q[rows]) - len(k), 0)] = np.nan


@attnfuzz.subject(**PLAIN, features=["scale"])
def forgets_the_maximum(call):
    for rows, k, v in requests(call):
        attend_to(call, rows, k, v)
        scores = np.einsum("ihd,jhd->ihj", call.q[rows], k, dtype=np.float64) * call.scale
        call.out[rows][scores.max(-1, initial=0) > 88.7] = np.nan


@attnfuzz.subject(**{**PLAIN, "head_dims": [64]}, features=[])
def stores_one_half_twice(call):
    for rows, k, v in requests(call):
        attend_to(call, rows, k, v)
        call.out[rows, :, 32:] = call.out[rows, :, :32]


@attnfuzz.subject(**PLAIN, features=["causal"])
def leaks_in_the_first_row(call):
    for rows, k, v in requests(call):
        attend_to(call, rows, k, v)
        call.out[rows][:1] = attend(call.q[rows], k, v, call.scale, call.causal, shift=1)[:1]
