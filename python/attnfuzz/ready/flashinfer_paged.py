"""FlashInfer's wrappers for a paged cache. Each type, head size and option takes minutes to compile."""

from typing import Any

import flashinfer
import torch

import attnfuzz
from attnfuzz._worker.untested import adapts

# FlashInfer needs at least one key on a request's last page, and no more query rows than keys.
_PAGED: dict[str, Any] = {
    "device": "cuda",
    "dtypes": ["fp16", "bf16"],
    "head_dims": [64, 128, 256],
    "page_sizes": {"multiple_of": 1},
    "lengths": ["q_within_kv", "some_request"],
    "without": ["packed", "empty_requests", "empty_batch", "rows_without_keys"],
    "lse_base": "2",
    # It stores each split's result in the output's type, which adds one rounding at any length.
    "arithmetic": ["approx_tanh", "narrow_partials"],
    "keys_per_partial": 1 << 20,
}
_FEATURES = ["paged", "window", "scale", "softcap", "gqa", "lse"]


def workspace() -> Any:
    return torch.zeros(1 << 28, dtype=torch.uint8, device="cuda")


def steps_of(wrapper: Any) -> list[Any]:
    return [wrapper.plan, wrapper.run]


def plan_with(wrapper: Any, call: attnfuzz.Call, *rows: Any, **options: Any) -> None:
    _, page_size, kv_heads, columns = call.k.shape
    wrapper.plan(
        *rows,
        *call.csr(),
        call.q.shape[1],
        kv_heads,
        columns,
        page_size,
        sm_scale=None if call.default_scale else call.scale,
        window_left=call.window_left,
        logits_soft_cap=call.softcap,
        q_data_type=call.q.dtype,
        **options,
    )


def run_with(wrapper: Any, call: attnfuzz.Call) -> None:
    k, v = call.k, call.v
    if k.stride() != v.stride():
        # Most of its kernels need K and V to have equal strides, which a contract cannot state.
        k, v = (one.clone(memory_format=torch.contiguous_format) for one in (k, v))
    if call.lse is None:
        call.out[...] = wrapper.run(call.q, (k, v))
    else:
        call.out[...], call.lse.T[...] = wrapper.run(call.q, (k, v), return_lse=True)


@attnfuzz.subject(**_PAGED, features=[*_FEATURES, "causal"])
@adapts(lambda: steps_of(flashinfer.BatchPrefillWithPagedKVCacheWrapper))
class Prefill:
    """BatchPrefillWithPagedKVCacheWrapper, on the back end that it chooses."""

    def __init__(self) -> None:
        self.memory = workspace()

    def setup(self, capacities: attnfuzz.Capacities) -> None:
        # A wrapper keeps the back end of its first plan, which must not be an earlier case's.
        self.wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(self.memory)

    def plan(self, call: attnfuzz.Call) -> None:
        plan_with(self.wrapper, call, call.cu_seqlens_q, causal=call.causal)

    def run(self, call: attnfuzz.Call) -> None:
        run_with(self.wrapper, call)


@attnfuzz.subject(**_PAGED, features=_FEATURES, max_q_len=1)
@adapts(lambda: steps_of(flashinfer.BatchDecodeWithPagedKVCacheWrapper))
class Decode:
    """BatchDecodeWithPagedKVCacheWrapper, using tensor cores for GQA group sizes that need them."""

    def __init__(self) -> None:
        self.memory = workspace()

    def plan(self, call: attnfuzz.Call) -> None:
        unusual = call.q.shape[1] // call.k.shape[2] not in (1, 2, 3, 4, 8)
        self.wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(self.memory, use_tensor_cores=unusual)
        plan_with(self.wrapper, call)

    def run(self, call: attnfuzz.Call) -> None:
        run_with(self.wrapper, call)
