"""Which exceptions of a subject are refusals, and what probing makes of them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from host_kernels import packed

import attnfuzz
from attnfuzz._ops.subject import Traits
from attnfuzz._worker.refusals import Status, classify

sdpa = torch.nn.functional.scaled_dot_product_attention
HALF = torch.zeros(1, 2, 5, 16, dtype=torch.float16)
PLAIN_CALL = Traits(frozenset({"float16"}))
OPEN_TYPES = {"arrays": "numpy", "head_dims": [16], "features": [], "max_work": 1 << 24}


def status_of(function, traits=PLAIN_CALL):
    with pytest.raises(BaseException) as caught:
        function(HALF)
    return classify(caught.value, traits)[0]


def throw(error):
    raise error


def asserts_its_size(q):
    assert q.shape[-1] == 64


def lacks_a_kernel(q):
    try:
        {64: None}[q.shape[-1]]
    except KeyError:
        raise ValueError("unknown head size") from None


def converts_then_asserts_its_size(q):
    q = q.float()
    assert max(q.shape) > 64


LIBRARY = torch.library.Library("attnfuzz_test", "DEF")
LIBRARY.define("forward(Tensor q) -> Tensor")


def without_a_back_end(q):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
        sdpa(q, q, q)


def test_a_check_in_the_subject_or_in_the_kernel_that_it_wraps_is_a_refusal():
    fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    for function in (
        asserts_its_size,
        lacks_a_kernel,
        converts_then_asserts_its_size,
        lambda q: torch.ops.attnfuzz_test.forward(q),  # It has no kernel for the CPU.
        without_a_back_end,
        lambda q: throw(NotImplementedError()),
        lambda q: throw(TypeError("fp32, please")),
        lambda q: throw(RuntimeError("FlashAttention only support fp16 and bf16 data type")),
        lambda q: torch._check(q.shape[-1] == 64),
        lambda q: fused(q[0], q[0], q[0]),
        # This is a function of an extension module that is no array library.
        lambda q: attnfuzz._core.check_contract("[]"),
    ):
        assert status_of(function) is Status.REFUSED, function


@pytest.mark.needs("triton")
def test_an_autotuner_whose_configurations_are_all_pruned_refuses():
    import triton

    pruning = {"early_config_prune": lambda configs, arguments, **keywords: []}
    tuner = triton.autotune([triton.Config({})] * 2, key=[], prune_configs_by=pruning)(triton.jit(throw))
    assert status_of(tuner[(1,)]) is Status.REFUSED


def test_a_subjects_check_of_its_own_result_is_no_refusal():
    def cuts_its_heads(q):
        out = q[..., :8]
        assert out.shape == q.shape, "bad output shape"

    def checks_a_buffer(q, out=HALF):
        assert out.shape[-1] == 64

    assert status_of(cuts_its_heads) is Status.UNCLEAR
    assert status_of(checks_a_buffer) is Status.REFUSED


def test_an_error_in_arithmetic_is_no_refusal_whatever_its_type_and_words():
    for function in (
        lambda q: q.masked_fill(torch.ones(16), 0),
        lambda q: (q + 1).softmax(-1).masked_fill(torch.ones(16), 0),
        lambda q: q.float() @ q.mT,
        lambda q: torch.einsum("bhid,bhjd->bhij", q.float(), q),
        lambda q: torch.where(q, q, q),
        lambda q: q.int().softmax(-1),
        lambda q: torch.nn.functional.pad(q, (1,)),
        lambda q: torch.ops.aten.mm(q, q),
        lambda q: q.numpy() + np.zeros(3),
        lambda q: q.numpy().reshape(7),
        lambda q: np.broadcast_to(q.numpy(), (3,)),
        lambda q: np.stack([q.numpy(), q.numpy()[0]]),
        lambda q: np.zeros(0).max(),
        lambda q: torch.testing.assert_close(q, q + 1),
        lambda q: int("expected"),
        lambda q: [(rows, keys) for rows, keys in [q.shape]],
        lambda q: asserts_its_size(q, unsupported=True),
        lambda q: sdpa(q, q, q, attn_mask=torch.ones(3, 3, dtype=torch.bool)),
        lambda q: throw(IndexError("index must be below 5")),
        lambda q: throw(RuntimeError("CUDA error: invalid argument")),
    ):
        assert status_of(function) is Status.FAILED, function.__code__.co_firstlineno
    assert status_of(lambda q: throw(RuntimeError("CUDA out of memory."))) is Status.OUT_OF_MEMORY


def checks_its_result(q):
    out = q / q
    if out.isnan().any():
        raise ValueError("unsupported input")


def checks_its_own_cast(q):
    weights = q.float()
    assert weights.dtype == q.dtype


def rewords_an_error(q):
    try:
        q.float() @ q.mT
    except RuntimeError as error:
        raise NotImplementedError("unsupported type") from error


def with_a_mask_of_another_type(q):
    sdpa(q, q, q, attn_mask=torch.zeros(5, 5, dtype=torch.bfloat16))


def test_a_check_that_may_concern_the_subjects_own_work_is_unclear():
    for function in (
        checks_its_result,
        checks_its_own_cast,
        rewords_an_error,
        with_a_mask_of_another_type,
        lambda q: sdpa(q.float(), q.float(), q),
        lambda q: sdpa(q, q, q, scale="1"),
        lambda q: throw(RuntimeError("status 7")),
    ):
        assert status_of(function) is Status.UNCLEAR, function
    # Where the call itself mixes types, the kernel objects to what the subject was given.
    assert status_of(with_a_mask_of_another_type, PLAIN_CALL._replace(mixed_types=True)) is Status.REFUSED


def test_a_message_is_not_cut_at_a_nul_or_inside_a_character():
    assert classify(RuntimeError("before \0 after"), PLAIN_CALL)[1] == "RuntimeError: before \\0 after"
    words = classify(RuntimeError("\N{SNOWMAN}" * 500 + " end"), PLAIN_CALL)[1]
    assert words.endswith("\N{SNOWMAN} end") and len(words.encode()) < 700


def test_a_mistake_in_one_type_is_a_fault_and_not_a_narrower_contract():
    @attnfuzz.subject(**OPEN_TYPES)
    def mistaken(call):
        packed(call)
        if call.q.dtype == np.float16:
            call.out[...] += np.zeros(3)

    with pytest.raises(attnfuzz.Failed, match="could not be broadcast"):
        # The run's own first case is in bf16, so only probing meets the mistake.
        attnfuzz.check(mistaken, cases=1, jobs=1)


def test_an_unclear_error_gives_no_verdict_until_a_contract_leaves_the_call_out():
    @attnfuzz.subject(**OPEN_TYPES)
    def doubtful(call):
        if call.q.dtype == np.float16:
            raise RuntimeError("status 7")
        packed(call)

    with pytest.raises(attnfuzz.NoVerdict, match="cannot tell.*fp16\n.*status 7") as caught:
        attnfuzz.check(doubtful, cases=30, jobs=1)
    reason = caught.value.report.result["subjects"][0]["trouble"]
    Path("offered.json").write_text(reason[reason.index("{") :])
    assert json.loads(Path("offered.json").read_text())["dtypes"] == ["bf16", "fp32"]
    attnfuzz.check(doubtful, cases=30, jobs=1, contract="offered.json")


def test_a_subject_that_refuses_at_random_gets_no_contract():
    draws = random.Random(1)

    @attnfuzz.subject(arrays="numpy", features=[])
    def moody(call):
        if draws.random() < 0.3:
            raise NotImplementedError("not now")
        packed(call)

    with pytest.raises(attnfuzz.NoVerdict, match="refused a call and then took the very same one"):
        attnfuzz.check(moody, cases=30, jobs=1)


def test_running_out_of_memory_is_no_way_to_pass():
    @attnfuzz.subject(**OPEN_TYPES, dtypes=["fp16"])
    def hides(call):
        if call.max_seqlen_k > 40:
            raise MemoryError
        packed(call)

    with pytest.raises(attnfuzz.NoVerdict, match="ran out of memory"):
        attnfuzz.check(hides, cases=60, jobs=1)
