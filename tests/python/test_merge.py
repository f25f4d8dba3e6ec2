"""Functions that merge two partial results, through `attnfuzz.check`."""

import re
from pathlib import Path

import numpy as np
import pytest

import attnfuzz

SMALL = {"head_dims": [8, 64], "max_work": 10_000_000}


def test_a_merge_is_held_to_the_bound():
    @attnfuzz.merger(arrays="numpy", dtypes=["fp16"], features=["lse"], lse_base=2, lse_layout="th", **SMALL)
    def merge(m):
        with np.errstate(invalid="ignore"):
            lse = np.logaddexp2(m.a_lse, m.b_lse)
            of_a, of_b = np.exp2(m.a_lse - lse), np.exp2(m.b_lse - lse)
            return (of_a[..., None] * m.a + of_b[..., None] * m.b).astype(m.out.dtype), lse

    with pytest.raises(attnfuzz.Failed, match="two empty parts merge to NaN") as failed:
        attnfuzz.check(merge, cases=8, jobs=1)
    assert "1 finding; 1 of 8 cases failed" in str(failed.value)


@pytest.mark.needs("torch")
def test_a_merge_may_write_torch_tensors_in_place():
    @attnfuzz.merger(features=["lse", "plus_infinity", "dirty_empty", "fp32_partials"], **SMALL)
    def merge(m):
        lses = [lse.masked_fill(lse.isinf(), -float("inf")) for lse in (m.a_lse, m.b_lse)]
        lse = lses[0].logaddexp(lses[1])
        weights = [(one - lse).exp().T[..., None] for one in lses]
        a, b = ((w * part).where(w > 0, 0) for w, part in zip(weights, (m.a, m.b), strict=True))
        m.out.copy_(a + b)
        if m.lse is not None:
            m.lse.copy_(lse)

    attnfuzz.check(merge, cases=30, jobs=1)


MISTAKEN = """
import numpy as np
import attnfuzz

@attnfuzz.merger(
    arrays="numpy", dtypes=["fp16"], head_dims=[8], features=["lse"], without=["both_empty"], max_work=10**6
)
def merge(m):
    lse = np.logaddexp(m.a_lse, m.b_lse)
    of_a, of_b = (np.exp(part - lse).T[..., None] for part in (m.a_lse, m.b_lse))
    m.out[...] = of_a * m.a + of_b * m.b
    if m.lse is not None:
        m.lse[...] = lse
    {mistake}
"""
# This writes just past the first row, but only if a gap follows it.
INTO_A_GAP = (
    "np.lib.stride_tricks.as_strided(m.out, (1, 1, 9))"
    "[..., 8 : 8 + (m.out.size > 8 and min(m.out.strides[:2]) > 16)] = 0"
)


@pytest.mark.parametrize(
    ("mistake", "fault", "words"),
    [
        ("m.out[1:, :, 3] *= 2", "wrong-output", r"out\[1, 0, 3\] is"),
        ("if m.lse is not None: m.lse[:, 1:] += 1", "wrong-lse", r"lse\[0, 1\] is"),
        (INTO_A_GAP, "stray-write", "the memory of out changed"),
        ("m.b_lse[...] = 0", "changed-input", "the memory of b_lse changed"),
    ],
    ids=["output", "log-sum-exp", "stray write", "changed input"],
)
def test_a_wrong_merges_script_fails_until_the_kernel_is_mended(mistake, fault, words, run_script):
    Path("mine.py").write_text(MISTAKEN.format(mistake=mistake))
    with pytest.raises(attnfuzz.Failed) as failed:
        attnfuzz.check("mine.py:merge", cases=20, jobs=1)
    finding = failed.value.report.result["subjects"][0]["findings"][0]
    assert finding["fault"] == fault
    assert re.search(f"AssertionError: {words}", run_script(finding["script"], with_attnfuzz=True).stderr)
    assert len(Path(finding["script"]).read_text().splitlines()) < 60
    Path("mine.py").write_text(MISTAKEN.format(mistake=""))
    mended = run_script(finding["script"], with_attnfuzz=True)
    assert mended.returncode == 0, mended.stderr


def test_a_bad_declaration_of_a_merge_is_refused():
    with pytest.raises(ValueError, match="a merge kernel cannot list causal"):
        attnfuzz.merger(features=["causal"])
    with pytest.raises(ValueError, match="arrays must be one of"):
        attnfuzz.merger(arrays="jax")
