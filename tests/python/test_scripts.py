"""A script builds the very tensors that the harness does."""

import dataclasses
import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from rehearsal import rehearse, request_for, script_of

import attnfuzz
from attnfuzz import _core
from attnfuzz._arrays import VIEW_AS, as_floats, tensors_in, to_host
from attnfuzz._ops.backward.autograd import jax_gradients
from attnfuzz._repro.script import _comment
from attnfuzz._repro.source import with_needs

SCORES = ["normal", "peaked", "flat", "rising", "falling", "far_below", "far_apart", "needle", "comb"]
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


@pytest.fixture(autouse=True)
def keep_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])


@attnfuzz.subject(arrays="torch")
def idle_in_torch(call): ...


@attnfuzz.subject(arrays="numpy")
def idle_in_numpy(call): ...


def compare_with_script(spec, arrays):
    """Returns the names of the tensors that were compared."""
    Path("script.py").write_text(script_of(request_for(spec) | {"target": f"{__name__}:idle_in_{arrays}"}))
    script = runpy.run_path("script.py")["call"]

    def compare(call):
        members = {field.name: getattr(call, field.name) for field in dataclasses.fields(call)}
        tensors = [name for name, value in members.items() if isinstance(value, np.ndarray)]
        for name in members.keys() - {*tensors, "cache", "indices"}:
            assert getattr(script, name) == members[name], name
        pairs = [(name, getattr(script, name), members[name]) for name in tensors]
        pairs += [("cache", *pair) for pair in zip(script.cache, call.cache, strict=True)]
        for name, built, placed in pairs:
            np.testing.assert_array_equal(as_floats(to_host(built)), as_floats(placed), name)
            assert (to_host(built).dtype, to_host(built).strides) == (placed.dtype, placed.strides)
        return {name for name, _, _ in pairs}

    return rehearse(spec, "words", compare)


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
@pytest.mark.parametrize(("tokens", "dtype"), [(0, "fp16"), (3, "bf16"), (40, "fp32")])
def test_a_merges_tensors_are_spelled_out(tokens, dtype, arrays):
    values = {"empty": ["neither", "a", "both"], "empty_lse": ["-inf", "+inf"], "empty_output": "nan"}
    layouts = {"a": {"pad": {"token": 8}, "offset": 3}, "b_lse": {"pad": {"head": 1}}, "out": {"offset": 8}}
    merge = {"dtype": dtype, "tokens": tokens, "heads": 2, "head_dim": 8, "with_lse": True, "values": values}
    case = json.dumps({"format": "attnfuzz-case", "version": 2, "merge": merge | {"placement": layouts}})
    request = {"case": case, "contract": '{"features": ["merge"]}', "target": f"{__name__}:merge_in_{arrays}"}
    Path("script.py").write_text(script_of(request_for({}) | request))
    script = runpy.run_path("script.py")["call"]
    compared = []

    def compare(step, fields):
        for name, tensor in tensors_in(fields).items():
            built, placed = to_host(getattr(script, name)), VIEW_AS["words"](tensor)
            np.testing.assert_array_equal(as_floats(built), as_floats(placed), name, strict=True)
            assert built.dtype == placed.dtype and (built.strides == placed.strides or tokens == 0)
            compared.append(name)

    _core.rehearse(case, request["contract"], compare)
    assert compared == ["a", "a_lse", "b", "b_lse", "out", "lse"]


@attnfuzz.merger(arrays="torch")
def merge_in_torch(merge): ...


@attnfuzz.merger(arrays="numpy")
def merge_in_numpy(merge): ...


def test_a_subjects_words_stay_a_comment():
    text = "\n".join(_comment('coding: rot13\rimport os\x0c\x00\nraise SystemExit """'))
    assert compile(text.encode(), "script", "exec").co_names == ()


def test_the_imports_of_a_copied_function_run_although_it_names_an_alias_of_a_type():
    imports, _ = with_needs(jax_gradients)
    assert imports
    exec("\n".join(imports), {})
