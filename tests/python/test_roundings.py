"""Kernels that round as real hardware does, through `attnfuzz.check`."""

import ml_dtypes
import numpy as np
import pytest

import attnfuzz

BF16 = ml_dtypes.bfloat16
QUICK = {"cases": 30, "jobs": 1}


def to_nearest(x):
    return x.astype(BF16)


def towards_zero(x):
    return (x.view(np.uint32) & 0xFFFF0000).view(np.float32).astype(BF16)


def ties_away(x):
    return towards_zero((x.view(np.uint32) + 0x8000).view(np.float32))


def kernel(dtype, narrow, operand=lambda x: x, exp=np.exp):
    """It narrows its weights and its output with `narrow`, and each operand of a product with `operand`."""

    @attnfuzz.subject(
        layout="bhsd",
        arrays="numpy",
        dtypes=[dtype],
        head_dims=[32],
        features=[],
        without=["empty_requests", "far_offsets"],
        max_work=1 << 24,
    )
    def attention(call):
        q, k, v = (operand(x).astype(np.float32) for x in (call.q, call.k, call.v))
        scores = q @ k.swapaxes(2, 3) * np.float32(call.scale)
        weights = exp(scores - scores.max(-1, keepdims=True))
        return narrow(operand(narrow(weights)).astype(np.float32) @ v / weights.sum(-1, keepdims=True))

    return attention


@attnfuzz.subject(**kernel("bf16", to_nearest).__attnfuzz__.contract, arrays="numpy")
def eager(call):
    q, k, v = (x.astype(np.float32) for x in (call.q, call.k, call.v))
    scores = to_nearest(to_nearest(q @ k.swapaxes(2, 3)).astype(np.float32) * call.scale).astype(np.float32)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return to_nearest(to_nearest(weights / weights.sum(-1, keepdims=True)).astype(np.float32) @ v)


def test_eager_attention_gets_its_own_step_first():
    with pytest.raises(attnfuzz.Failed) as failure:
        attnfuzz.check(eager, **QUICK)
    for finding in failure.value.report.result["subjects"][0]["findings"]:
        assert finding["explanation"]["consistent_with"][0]["departures"][0]["name"] == "narrow_scores"


def cubic_exp(x):
    """Its relative error is about 1e-4, like that of the exponentials in some fast kernels."""
    fractions = np.linspace(0, 1, 1000)
    cubic = np.polynomial.Chebyshev.fit(fractions, 2**fractions, 3, w=2**-fractions)
    power = np.maximum(x.astype(np.float64) * np.log2(np.e), -140)
    return (cubic(power - np.floor(power)) * 2 ** np.floor(power)).astype(np.float32)


@pytest.mark.parametrize(
    "subject",
    [kernel("bf16", ties_away), kernel("fp16", lambda x: x.astype(np.float16), exp=cubic_exp)],
    ids=["ties away from zero", "cubic exponential"],
)
def test_it_passes_without_a_declared_step(subject):
    assert attnfuzz.check(subject, **QUICK).result["status"] == "pass"


@pytest.mark.parametrize(
    ("step", "subject"),
    [
        ("truncation", kernel("bf16", towards_zero)),
        ("bf16_operands", kernel("fp32", lambda x: x, to_nearest)),
    ],
)
def test_the_report_names_the_step_with_which_it_passes(step, subject):
    with pytest.raises(attnfuzz.Failed, match=step):
        attnfuzz.check(subject, **QUICK)
    contract = {**subject.__attnfuzz__.contract, "arithmetic": [step]}
    assert attnfuzz.check(subject, contract=contract, **QUICK).result["status"] == "pass"


def fp8_kernel(product, most_weight=np.inf):
    """Its weights are not rounded. The largest of each row is cut off at `most_weight` in the numerator."""

    @attnfuzz.subject(
        layout="bhsd",
        arrays="numpy",
        dtypes=["bf16"],
        fp8_dtypes=["e4m3"],
        head_dims=[64],
        features=["scale", "fp8_qkv"],
        always=["fp8_qkv"],
        without=["empty_requests", "far_offsets"],
        max_work=1 << 24,
    )
    def attention(call):
        q, k, v = (x.astype(np.float64) for x in (call.q, call.k, call.v))
        scores = product(q[..., None, :] * k[:, :, None]) * call.scale
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        return (np.minimum(weights, most_weight) @ v / weights.sum(-1, keepdims=True)).astype(BF16)

    return attention


def sum_of_13_bits(terms):
    total = np.zeros((*terms.shape[:-1], 1))
    for group in np.split(terms, 2, -1):
        addends = np.concatenate([total, group], -1)
        unit = np.ldexp(1.0, np.frexp(np.abs(addends).max(-1, keepdims=True))[1] - 14)
        total = np.trunc(addends / unit).sum(-1, keepdims=True) * unit
    return total[..., 0]


def test_fp8_sums_are_suggested_only_for_errors_of_their_size():
    with pytest.raises(attnfuzz.Failed, match="fp8_sums"):
        attnfuzz.check(fp8_kernel(sum_of_13_bits), **QUICK)
    with pytest.raises(attnfuzz.Failed) as failure:
        attnfuzz.check(fp8_kernel(lambda terms: terms.sum(-1), most_weight=0.97), **QUICK)
    assert "fp8_sums" not in failure.value.report.text
