"""A row in the table of options reaches Python with no edit to the package."""

import dataclasses
import runpy

import numpy as np
import pytest
from rehearsal import rehearse

import attnfuzz
from attnfuzz import _core
from attnfuzz._calling import Calling
from attnfuzz._ops.attention import call, families, no_glue
from attnfuzz._ops.attention.roles import Roles
from attnfuzz._subject import Declaration


def test_every_option_is_a_member_of_a_call_and_a_keyword_of_the_reference():
    compute = {"dtype": "fp16", "heads": {"q": 1, "qk_size": 16}, "requests": [{"q_len": 1, "kv_len": 1}]}
    members = rehearse({"compute": compute}, "numpy", vars)
    ones = np.ones((1, 1, 16), np.float16)
    for option in call.OPTIONS:
        assert members[option.name] == (0.25 if option.name == "scale" else option.off)
        for name in [option.name, *option.aliases.split()]:
            assert (attnfuzz.reference(ones, ones, ones, layout="thd", **{name: option.off}).out == 1).all()


@pytest.mark.parametrize("is_opt_in", [False, True])
def test_a_new_row_is_a_member_and_a_keyword_without_glue(is_opt_in, monkeypatch):
    rows = [*_core.options(), ("lookback", "lookback", "keys_back", is_opt_in, 0)]
    monkeypatch.setattr(_core, "options", lambda: rows)
    # Each module is run afresh, and the next one then imports what it made.
    monkeypatch.setattr(call, "OPTIONS", (of_call := runpy.run_path(call.__file__))["OPTIONS"])
    monkeypatch.setattr(
        families, "TABLE_OPTIONS", (table := runpy.run_path(families.__file__))["TABLE_OPTIONS"]
    )
    glue_type = runpy.run_path(no_glue.__file__)["NoGlue"]

    def glue(function, family):
        return glue_type(function, "", Roles(function, Calling(), False), table[family], Declaration())

    members = dict.fromkeys(field.name for field in dataclasses.fields(attnfuzz.Call))
    off, on = of_call["Call"](**members), of_call["Call"](**members, lookback=3)
    for family in ("DENSE", "SDPA"):
        takes, lacks = glue(lambda q, k, v, keys_back=0: q, family), glue(lambda q, k, v: q, family)
        assert ("keys_back", "call.lookback") in takes.expressions(on)
        assert [name for name, _ in takes.expressions(off)] == ["q", "k", "v"]
        assert ("lookback" in takes.contract()["probe"]) == is_opt_in
        assert "lookback" not in takes.contract()["without"]
        assert "lookback" in lacks.contract()["without"]
