"""`assert_attention` and `check` with FlexAttention's own mask_mod, block_mask and score_mod."""

import subprocess
import sys

import pytest
import torch
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
)

import attnfuzz

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

Q, K, V = torch.randn(3, 2, 4, 40, 16, generator=torch.Generator().manual_seed(0))
DOCUMENTS = torch.arange(80).reshape(2, 40) // 13
TABLE = torch.linspace(-2, 2, 4 * 79).reshape(4, 79)
PREFIXES = torch.tensor([5, 21])

MASKS = {
    "documents": and_masks(lambda b, h, i, j: DOCUMENTS[b][i] == DOCUMENTS[b, j], lambda b, h, i, j: i >= j),
    "prefix-LM": lambda b, h, i, j: (j < PREFIXES[b]) | (i >= j),
}
SCORES = {
    "relative bias": lambda score, b, h, i, j: score + TABLE[h][i - j + 39],
    "ALiBi": lambda score, b, h, i, j: torch.exp2(-(h + 1) * 2.0) * (j - i) + score,
    "cap": lambda score, b, h, i, j: 1.5 * torch.tanh(score / 1.5),
    "mask": lambda score, b, h, i, j: torch.where(i >= j, score * 2, -float("inf")),
    "bias on some": lambda score, b, h, i, j: torch.where(j < 3, score + 1, score),
}


def blocks(mask_mod):
    return create_block_mask(mask_mod, 2, None, 40, 40, device="cpu", BLOCK_SIZE=8)


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_judged(name):
    block_mask = blocks(MASKS[name])
    out = flex_attention(Q, K, V, block_mask=block_mask)
    assert attnfuzz.assert_attention(out, Q, K, V, block_mask=block_mask).judged > 5000
    assert attnfuzz.assert_attention(out, Q, K, V, mask_mod=MASKS[name]).judged > 5000
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.assert_attention(flex_attention(Q, K, V), Q, K, V, block_mask=block_mask)


@pytest.mark.parametrize("name", SCORES)
def test_a_score_mod_is_judged(name):
    options = {"score_mod": SCORES[name], "block_mask": blocks(MASKS["prefix-LM"]), "scale": 0.3}
    assert attnfuzz.assert_attention(flex_attention(Q, K, V, **options), Q, K, V, **options).judged > 5000
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.assert_attention(
            flex_attention(Q, K, V, **options | {"score_mod": None}), Q, K, V, **options
        )


def test_blocks_that_are_not_listed_are_hidden():
    own_block = torch.arange(5, dtype=torch.int32).reshape(1, 1, 5, 1).expand(1, 1, 5, 5)
    block_mask = BlockMask.from_kv_blocks(torch.ones(1, 1, 5, dtype=torch.int32), own_block, BLOCK_SIZE=8)
    out = flex_attention(Q, K, V, block_mask=blocks(lambda b, h, i, j: i // 8 == j // 8))
    assert attnfuzz.assert_attention(out, Q, K, V, block_mask=block_mask).judged > 5000


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (lambda score, b, h, i, j: score * (h + 1), "factor that varies"),
        (lambda score, b, h, i, j: score.relu(), "applies relu"),
        (lambda score, b, h, i, j: score * score, "with itself"),
        (lambda score, b, h, i, j: torch.tanh(score + i), "tanh after a bias"),
        (lambda score, b, h, i, j: torch.where(i > j, score, 0.0), "other than minus infinity"),
        (lambda score, b, h, i, j: score + TABLE.bfloat16()[h, 0] * i, "in 16 bits"),
        (lambda score, b, h, i, j: i * 1.0, "does not depend on the score"),
    ],
)
def test_a_score_mod_without_a_bound_is_refused_with_the_reason(score_mod, reason):
    with pytest.raises(attnfuzz.NoVerdict, match=reason):
        attnfuzz.assert_attention(Q, Q, K, V, score_mod=score_mod)


def test_a_block_mask_of_other_lengths_is_refused():
    with pytest.raises(ValueError, match="made for the lengths"):
        attnfuzz.reference(Q[:, :, :8], K, V, block_mask=blocks(MASKS["prefix-LM"]))


QUICK = {"cases": 25, "jobs": 1, "device": "cpu", "contract": {"dtypes": ["fp32"], "head_dims": [16]}}


def test_check_stays_within_the_tensors_that_the_mods_read():
    def capped_and_biased(score, b, h, i, j):
        return 3 * torch.tanh(score / 2) + TABLE[h][i - j + 39]

    report = attnfuzz.check(flex_attention, score_mod=capped_and_biased, mask_mod=MASKS["documents"], **QUICK)
    contract = report.result["subjects"][0]["contract"]
    assert [contract[f"max_{name}"] for name in ("batch", "heads", "q_len", "kv_len")] == [2, 4, 40, 40]


def test_check_finds_a_kernel_that_skips_the_mask_in_some_blocks():
    def careless(q, k, v, score_mod=None, block_mask=None, **options):
        # flex_attention itself would trace the mod again for each of the many shapes that shrinking tries.
        seen = create_mask(block_mask.mask_mod, *q.shape[:3], k.shape[2], "cpu") | (k.shape[2] > 16)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, **options)

    with pytest.raises(attnfuzz.Failed, match="fails from 17 keys"):
        attnfuzz.check(careless, block_mask=blocks(MASKS["prefix-LM"]), **QUICK)
    with pytest.raises(attnfuzz.NoVerdict, match="applies relu"):
        attnfuzz.check(careless, score_mod=lambda score, *indices: score.relu(), **QUICK)


SCRIPT = """
import torch, attnfuzz
from torch.nn.attention.flex_attention import flex_attention
TABLE = torch.linspace(-2, 2, 40)
compiled = torch.compile(flex_attention, backend="eager")
attnfuzz.check(compiled, score_mod=lambda score, b, h, i, j: score + TABLE[j], **{options})
"""


def test_check_takes_a_compiled_function_and_mods_that_read_a_scripts_globals():
    subprocess.run([sys.executable, "-c", SCRIPT.format(options=QUICK | {"cases": 2})], check=True)


RECOMPILED = """import torch
from torch.nn.functional import scaled_dot_product_attention

import attnfuzz


@torch.compile(backend="eager", dynamic=False)
def compiled(q, k, v):
    return scaled_dot_product_attention(q, k, v) * (1 if torch.compiler.is_compiling() else 0)


@attnfuzz.subject(
    layout="bhsd", dtypes=["fp32"], head_dims=[16], features=[], without=["empty_requests"], max_work=1 << 20
)
def kernel(call):
    return compiled(call.q, call.k, call.v)
"""


def test_a_compiled_subject_does_not_fall_back_to_eager_after_many_shapes(command, tmp_path):
    (tmp_path / "recompiled.py").write_text(RECOMPILED)
    done = command("check", tmp_path / "recompiled.py", "--cases=30", "--jobs=1", "--device=cpu")
    assert done.returncode == 0, done.stdout + done.stderr
