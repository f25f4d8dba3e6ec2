"""A script builds the very tensors that the harness does."""

import itertools
import json
import math
from types import SimpleNamespace

import ml_dtypes  # noqa: F401
import numpy as np
import pytest
import torch

from attnfuzz import _core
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
    compared = []

    def visit(fields):
        call = make_call(fields, "words")
        names = {
            "torch": torch,
            "np": np,
            "DEVICE": "cpu",
            "Call": SimpleNamespace,
            "product": itertools.product,
            "nan": math.nan,
            "inf": math.inf,
        }
        exec(
            "\n".join(
                ["import base64, zlib", NOISE, helpers(arrays), *call_lines(spec, fields, call, _MEMBERS)]
            ),
            names,
        )
        for name, tensor in fields.items():
            if isinstance(tensor, _core.Tensor):
                built = to_host(getattr(names["call"], name))
                np.testing.assert_array_equal(as_floats(built), as_floats(tensor.numpy()), name)
                assert [stride // built.itemsize for stride in built.strides] == tensor.strides
                compared.append(name)

    _core.rehearse(json.dumps({"format": "attnfuzz-case", "version": 1, "calls": [spec]}), "{}", visit)
    assert {"q", "k", "v"} < set(compared)


def test_a_subjects_words_stay_a_comment():
    text = "\n".join(_comment('coding: rot13\rimport os\x0c\x00\nraise SystemExit """'))
    assert compile(text.encode(), "script", "exec").co_names == ()
