"""A script builds the very tensors that the harness does."""

import itertools
import json
import math

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import torch

from attnfuzz import Call, _core
from attnfuzz._arrays import as_floats, make_call, to_host
from attnfuzz._script import _MEMBERS, _comment
from attnfuzz._script_call import call_lines, helpers
from attnfuzz._script_values import NOISE

SCORES = ["normal", "peaked", "flat", "rising", "falling", "far_below", "far_apart", "needle"]
VALUES = ["normal", "stripes", "probe", "spelled", "one_sign"]
REQUESTS = [
    {"q_len": 2, "kv_len": 70},
    {"sequence": 5, "q_len": 3, "kv_len": 9, "prefix": {"sequence": 0, "len": 4}},
]
MASK = {"type": "fp32", "bias": 4, "broadcast": ["head"], "broadcasting": "expanded"}
SHAPES = [
    ({}, {"k": {"order": ["head", "token", "column"], "pad": {"token": 8}, "offset": 3}}),
    ({"append": True}, {"paging": {"page_size": 4}, "with_lse": True}),
    ({"mask": MASK, "broadcast_kv": True}, {"form": "bhsd", "spare_keys": 0}),
    (
        {"mask": {"type": "bool"}, "append": True, "sinks": [1, 2.5]},
        {"form": "bshd", "mask": {"pad": {"token": 2}}},
    ),
]


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
@pytest.mark.parametrize("number", range(len(SCORES)))
def test_every_pattern_and_form(number, arrays):
    compute, placement = SHAPES[number % len(SHAPES)]
    spec = {
        "compute": {
            "dtype": ["bf16", "fp16", "fp32"][number % 3],
            "heads": {"q": 2, "kv": 2, "qk_size": 8, "v_size": 6},
            "requests": REQUESTS,
            **compute,
        },
        "values": {
            "seed": 9,
            "scores": SCORES[number],
            "score_gain": 0.25,
            "needle": 3,
            "v": VALUES[number % 5],
            "v_gain": 4,
            "probes": [1, 60],
        },
        "placement": placement,
    }
    assert {"q", "k", "v"} < compare_with_script(spec, arrays)


FP8 = {"dtype": "e4m3", "with_q": True, "q_descale": 0.3, "k_descale": [0.1, 0.7], "v_descale": 2}
WITH_PATH = [REQUESTS[0], {**REQUESTS[1], "path": [3, 11, 12]}]
PAGED = {"paging": {"page_size": 4}}
STORAGE = [
    ({"fp8": FP8, "requests": WITH_PATH}, {"k_gain": 256}, {}),
    (
        {"fp8": {"dtype": "e5m2"}, "tree": {"seed": 3}},
        {"k_gain": 0.5, "scores": "needle"},
        {"unused": "huge"},
    ),
    ({"fp8": FP8, "append": True}, {"v_gain": 512}, {**PAGED, "cache": "vllm_v0", "unused": "infinity"}),
    ({"append": True}, {}, {**PAGED, "cache": "vllm_v0"}),
    ({"v_in_k": True, "chunk": 4}, {}, {"k": {"offset": 3}}),
    ({"v_in_k": True}, {"scores": "rising", "v": "stripes"}, {**PAGED, "cache": "P2HSD"}),
    *(({}, {}, {**PAGED, "cache": name}) for name in ("PHSD", "2PSHD", "PHS2D")),
]


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
@pytest.mark.parametrize(("compute", "values", "placement"), STORAGE)
def test_every_kind_of_storage(compute, values, placement, arrays):
    heads = {"q": 2, "kv": 2, "qk_size": 16, "v_size": 6}
    compute = {"dtype": "bf16", "heads": heads, "requests": REQUESTS[1:], **compute}
    compared = compare_with_script({"compute": compute, "values": values, "placement": placement}, arrays)
    assert ("cache" in compared) == ("cache" in placement)
    assert ("k_descale" in compared) == (compute.get("fp8") == FP8)


def compare_with_script(spec, arrays):
    """The names of the members that were compared."""
    compared = set()

    def visit(fields):
        call = make_call(fields, "words")
        names = {
            "torch": torch,
            "np": np,
            "DEVICE": "cpu",
            "Call": Call,
            "product": itertools.product,
            "nan": math.nan,
            "inf": math.inf,
        }
        lines = [NOISE, helpers(arrays, with_view=True), *call_lines(spec, fields, call, _MEMBERS)]
        exec("\n".join(["import base64, zlib", *lines]), names)
        script = names["call"]
        tensors = [name for name, value in fields.items() if isinstance(value, _core.Tensor)]
        pairs = [(name, getattr(script, name), getattr(call, name)) for name in tensors]
        pairs += [("cache", *pair) for pair in zip(script.cache, call.cache, strict=True)]
        for name, built, given in pairs:
            np.testing.assert_array_equal(as_floats(to_host(built)), as_floats(given), name)
            assert (to_host(built).dtype, to_host(built).strides) == (given.dtype, given.strides)
            compared.add(name)

    _core.rehearse(json.dumps({"format": "attnfuzz-case", "version": 2, "calls": [spec]}), "{}", visit)
    return compared


def test_a_subjects_words_stay_a_comment():
    text = "\n".join(_comment('coding: rot13\rimport os\x0c\x00\nraise SystemExit """'))
    assert compile(text.encode(), "script", "exec").co_names == ()
