"""onnxruntime's attention operators on the CPU. The package onnx builds a graph of one node for each call."""

from typing import Any

import numpy as np
import onnx
import onnxruntime

import attnfuzz

# onnxruntime takes only contiguous tensors.
_CONTIGUOUS: dict[str, Any] = {
    "arrays": "numpy",
    "cases_per_configuration": 1,
    "without": ["strides", "far_offsets", "stream", "empty_requests"],
}


def run_node(operator: str, inputs: list[Any], outputs: int | list[Any], **attributes: Any) -> Any:
    """Returns the node's outputs. An input of None is left out. `outputs` lists their types, or counts
    them if they all have the first input's."""
    types = [inputs[0].dtype] * outputs if isinstance(outputs, int) else outputs
    names = ["" if array is None else f"x{i}" for i, array in enumerate(inputs)]
    feeds = {
        name: np.require(array, requirements="C") for name, array in zip(names, inputs, strict=True) if name
    }
    domain, _, kind = operator.rpartition(".")
    helper = onnx.helper
    node = helper.make_node(kind, names, [f"y{i}" for i in range(len(types))], domain=domain, **attributes)
    typed = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    results = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip(node.output, types, strict=True)
    ]
    versions = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph([node], kind, typed, results), opset_imports=versions, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return session.run(None, feeds)


def merged_heads(x: Any) -> Any:
    return x.reshape(*x.shape[:2], -1)


@attnfuzz.subject(
    **_CONTIGUOUS | {"without": [*_CONTIGUOUS["without"], "rows_without_keys"]},
    layout="bshd",
    dtypes=["fp32"],
    head_dims={"max": 256},
    features=["causal", "scale", "v_head_size", "additive_mask"],
    lengths=["same_q", "same_kv", "q_within_kv"],
)
def multi_head(call: attnfuzz.Call) -> None:
    """com.microsoft.MultiHeadAttention. Its CUDA kernels align a causal mask bottom-right, as this does."""
    (out,) = run_node(
        "com.microsoft.MultiHeadAttention",
        [*map(merged_heads, (call.q, call.k, call.v)), None, None, call.mask],
        1,
        num_heads=call.q.shape[2],
        scale=call.scale,
        unidirectional=int(call.causal),
    )
    call.out[...] = out.reshape(call.out.shape)


_GROUP_QUERY: dict[str, Any] = {
    **_CONTIGUOUS,
    "layout": "bshd",
    "dtypes": ["fp16", "fp32"],
    "lengths": ["same_q", "same_kv", "q_within_kv"],
}
_OPTIONS = ["scale", "gqa", "softcap", "window", "sinks"]


def run_group_query(call: attnfuzz.Call) -> None:
    """The last keys are the new ones, and the others are its cache."""
    batch, rows = call.q.shape[:2]
    total = call.k.shape[1]
    # It takes several new rows after a cache only for one request at a time.
    groups = [slice(b, b + 1) for b in range(batch)] if 1 < rows < total else [slice(0, batch)]
    for group in groups:
        q, k, v = call.q[group], call.k[group], call.v[group]
        new = [x[:, total - rows :] for x in (k, v)]
        if call.k_new is not None and call.v_new is not None:
            new = [call.k_new[group], call.v_new[group]]
        cached = [x[:, : total - rows].swapaxes(1, 2) if total > rows else None for x in (k, v)]
        lengths = [np.full(len(q), total - 1, np.int32), np.array(total, np.int32)]
        sinks = [] if call.sinks is None else [None, None, call.sinks.astype(q.dtype)]
        out, *present = run_node(
            "com.microsoft.GroupQueryAttention",
            [
                merged_heads(q),
                *map(merged_heads, new),
                *cached,
                *lengths,
                call.rotary_cos,
                call.rotary_sin,
                *sinks,
            ],
            3,
            num_heads=q.shape[2],
            kv_num_heads=k.shape[2],
            scale=call.scale,
            do_rotary=int(call.rotary_cos is not None),
            rotary_interleaved=int(call.rotary_interleaved),
            softcap=float(call.softcap),
            local_window_size=-1 if call.window_left < 0 else min(call.window_left, total) + 1,
        )
        call.out[group] = out.reshape(call.out[group].shape)
        if call.k_new is not None:
            k[...], v[...] = (x.swapaxes(1, 2) for x in present)


@attnfuzz.subject(
    **_GROUP_QUERY, head_dims={"multiple_of": 8, "max": 256}, features=_OPTIONS, always=["causal"]
)
def group_query(call: attnfuzz.Call) -> None:
    """com.microsoft.GroupQueryAttention."""
    run_group_query(call)


@attnfuzz.subject(
    **_GROUP_QUERY,
    head_dims={"multiple_of": 16, "max": 256},
    features=[*_OPTIONS, "rotary_interleaved", "partial_rotary"],
    always=["causal", "append"],
)
def group_query_rotary(call: attnfuzz.Call) -> None:
    """The same with do_rotary, which needs a multiple of 16 columns. Its present keys are judged too."""
    run_group_query(call)


@attnfuzz.subject(
    **_CONTIGUOUS,
    layout="bhsd",
    dtypes=["fp16", "fp32"],
    head_dims={"max": 256},
    features=["causal", "scale", "gqa", "softcap", "v_head_size", "bool_mask", "additive_mask"],
    always=["top_left"],
    # The standard defines the operator as steps that each keep the type of Q.
    arithmetic=["narrow_scores", "scaled_q"],
)
def standard(call: attnfuzz.Call) -> None:
    """The Attention operator of ONNX's operator set 23."""
    (call.out[...],) = run_node(
        "Attention",
        [call.q, call.k, call.v, call.mask],
        1,
        scale=call.scale,
        softcap=float(call.softcap),
        is_causal=int(call.causal),
    )
