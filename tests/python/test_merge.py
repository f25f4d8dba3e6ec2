"""Functions that merge two partial results, through `attnfuzz.check`."""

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


def test_a_bad_declaration_of_a_merge_is_refused():
    with pytest.raises(ValueError, match="causal cannot be said"):
        attnfuzz.merger(features=["causal"])
    with pytest.raises(ValueError, match="arrays must be one of"):
        attnfuzz.merger(arrays="jax")
