"""sglang-jax's ragged paged attention, a TPU kernel, in Pallas's TPU interpreter on the CPU.

The interpreter checks the kernel's logic and its copies, but not what Mosaic makes of it or how a TPU rounds.
"""

import functools
from typing import Any

import jax
import jax._src.callback as callbacks
import jax._src.dispatch as dispatch
import jax._src.pallas.mosaic.interpret.interpret_pallas_call as interpreter
import jax._src.pallas.primitives as primitives
import jax.experimental.pallas.tpu as pltpu
import numpy as np
import sgl_jax.srt.kernels.ragged_paged_attention.ragged_paged_attention as v2
import sgl_jax.srt.kernels.ragged_paged_attention.ragged_paged_attention_v3 as v3

import attnfuzz
from attnfuzz._worker.untested import adapts


def locate(places: Any, dtype: Any, transforms: Any) -> tuple[Any, Any]:
    """Applies a Pallas reference's transforms to a buffer's indices, whose last axis is within an element."""
    for transform in transforms:
        if hasattr(transform, "indices"):
            index = []
            for one, size in zip(transform.indices, places.shape[:-1], strict=True):
                is_slice = hasattr(one, "stride")
                first, count, step = map(int, (one.start, one.size, one.stride) if is_slice else (one, 1, 1))
                last = first + (count - 1) * step
                if count and not 0 <= first <= last < size:
                    raise IndexError(f"the kernel accesses {first} to {last} on an axis of {size}")
                index.append(slice(first, first + count * step, step) if is_slice else first)
            places = places[tuple(index)]
        elif hasattr(transform, "shape"):
            places = places.reshape(*transform.shape, places.shape[-1])
        else:
            # A TPU packs neighbouring rows into a wider element, not neighbouring columns.
            *outer, rows, columns, _ = places.shape
            packing, dtype = np.dtype(transform.dtype).itemsize // dtype.itemsize, np.dtype(transform.dtype)
            places = places.reshape(*outer, rows // packing, packing, columns).swapaxes(-1, -2)
    return places, dtype


def mend_interpreter() -> None:
    """The interpreter takes no reshaped or bitcast reference, hangs on a copy that was never started, and
    computes the approximate reciprocal in bf16. These patches work for one core, without race detection."""
    if interpreter.get.__module__ == __name__:
        return
    indices = functools.lru_cache(16)(np.arange)

    def swap(token: Any, device: Any, core: Any, space: Any, buffer: Any, *access: Any, **_: Any) -> Any:
        transforms, value = access[:2]
        key = (interpreter.TPU_MEMORY_SPACE_NAMES[int(space)], int(buffer), int(device), int(core))
        content = interpreter._get_shared_memory().mem[key].content
        places, dtype = locate(indices(content.size).reshape(*content.shape, 1), content.dtype, transforms)
        old = content.take(places).view(dtype)[..., 0]
        if value is not None:
            content.put(places, np.ascontiguousarray(value).view(content.dtype))
        return token, old

    def get(*args: Any, **_: Any) -> Any:
        return swap(*args[:6], None)

    def store(*args: Any, **_: Any) -> Any:
        return swap(*args)[0]

    def wait(self: Any, size: int, core: int, **_: Any) -> None:
        while self.count_by_core[core] < size:
            if not self.tasks[core]:
                raise RuntimeError("the kernel waits for a copy that it never started")
            self.tasks[core].pop()()
        self.count_by_core[core] -= size

    interpreter.get, interpreter.store, interpreter.swap = map(
        interpreter.fail_on_exception, (get, store, swap)
    )
    interpreter.memory.Semaphore.wait = wait
    interpreter.register_tpu_interpret_impl(primitives.reciprocal_p)(lambda x, **_: 1 / x)
    # The interpreter spends most of its time turning the arguments of each access into JAX arrays.
    callbacks.io_callback_impl = lambda *args, callback, **_: jax.tree.map(np.asarray, callback(*args))


def padded(array: Any, least: int, mode: Any = "constant") -> Any:
    """Pads the first axis to one of a few sizes, because each size is compiled separately."""
    while least < len(array):
        least *= 4
    return np.pad(array, [(0, least - len(array))] + [(0, 0)] * (array.ndim - 1), mode)


def attend(kernel: Any, call: attnfuzz.Call, heads_axes: tuple[int, ...], **options: Any) -> None:
    pages, page_size, heads, columns = call.k.shape
    cache = np.zeros((pages, page_size, heads, 2, -(-columns // 128) * 128), call.k.dtype)
    cache[..., 0, :columns], cache[..., 1, :columns] = call.k, call.v
    cache = padded(cache, max(4096 // page_size, 64))
    requests = len(call.q_lens)
    decodes = next((i for i, rows in enumerate(call.q_lens) if rows != 1), requests)
    q_lens, kv_lens, page_counts = (
        padded(np.array(lens, np.int32), 64) for lens in (call.q_lens, call.kv_lens, [*map(len, call.pages)])
    )
    mend_interpreter()
    # Both of these keep the error of an earlier call, and would raise it again.
    pltpu.reset_tpu_interpret_mode_state()
    dispatch.runtime_tokens.clear()
    with pltpu.force_tpu_interpret_mode(), jax.default_device(jax.devices("cpu")[0]):
        out, updated = kernel(
            *(padded(rows, 512) for rows in (call.q, call.k_new, call.v_new)),
            cache.reshape(len(cache), page_size, *heads_axes, -1),
            kv_lens=kv_lens,
            page_indices=padded(np.array([page for row in call.pages for page in row], np.int32), 4096),
            cu_q_lens=np.cumsum([0, *q_lens], dtype=np.int32),
            cu_kv_lens=np.cumsum([0, *page_counts * page_size], dtype=np.int32),
            distribution=np.array([decodes, decodes, requests], np.int32),
            custom_mask=None,
            causal=int(call.causal),
            sm_scale=call.scale,
            sliding_window=call.window_left + 1 if call.window_left >= 0 else None,
            soft_cap=call.softcap or None,
            xai_temperature_len=call.temperature_len or None,
            **options,
        )
    call.out[...] = np.asarray(out)[: len(call.q)]
    updated = np.asarray(updated).reshape(len(cache), page_size, heads, 2, -1)[:pages, ..., :columns]
    call.k[...], call.v[...] = updated[..., 0, :], updated[..., 1, :]


# The lengths follow the kernel's dynamic_validate_inputs. Arrays are copied, so strides are not tested.
_SERVING: dict[str, Any] = {
    "arrays": "numpy",
    "device": "host",
    "dtypes": ["bf16", "fp32"],
    "head_dims": [64, 128, 192, 256],
    "page_sizes": [1, 16, 64, 128],
    "lengths": ["q_within_kv", "some_request"],
    "without": [
        *("packed", "empty_requests", "empty_batch", "rows_without_keys"),
        *("strides", "fused_kv", "far_offsets", "stream"),
    ],
    # The kernel unrolls its loop over KV heads, so many heads take long to compile.
    "max_heads": 8,
    "max_work": 50_000_000,
}
_FEATURES = ["paged", "append", "causal", "window", "scale", "softcap", "temperature", "gqa"]


@attnfuzz.subject(**_SERVING, features=_FEATURES, always=["append", "causal"])
@adapts(lambda: [v2.ragged_paged_attention])
def ragged_paged(call: attnfuzz.Call) -> None:
    """Version 2. Tuned block sizes exist only for TPUs, so this uses small ones that cases exceed."""
    _, page_size, heads, _ = call.k.shape
    blocks = {"num_kv_pages_per_block": max(64 // page_size, 1), "num_queries_per_block": 16}
    attend(v2.ragged_paged_attention, call, (2 * heads,), **blocks)


# This kernel keeps its running output in Q's type.
@attnfuzz.subject(
    **_SERVING,
    features=[*_FEATURES, "sinks"],
    always=["append"],
    only_with=[["window", "causal"]],
    arithmetic=["narrow_partials"],
)
@adapts(lambda: [v3.ragged_paged_attention])
def ragged_paged_v3(call: attnfuzz.Call) -> None:
    """Version 3, which the server calls. Positions are int32 here, and int16 from TPU v6 on."""
    _, page_size, heads, _ = call.k.shape
    packing = 4 // call.k.itemsize
    keys = max(page_size, 16) * 2
    attend(
        v3.ragged_paged_attention,
        call,
        (2 * heads // packing, packing),
        attention_sink=call.sinks,
        d_block_sizes=(1, keys, 1, keys),
        m_block_sizes=(16, keys, 16, keys // 2),
    )


ragged_paged.device_name = ragged_paged_v3.device_name = "Pallas's TPU interpreter"  # type: ignore[attr-defined]
