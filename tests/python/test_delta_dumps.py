"""`judge` and `export` on calls of the delta rule."""

import json
from pathlib import Path

import delta_kernels
import numpy as np
import pytest
import torch

HEADS, SIZE = 2, 16


def inputs(tokens):
    random = np.random.default_rng(5)
    q, k, v = random.normal(size=(3, 1, tokens, HEADS, SIZE)).astype(np.float16)
    return {
        **{"q": q, "k": k, "v": v, "use_qk_l2norm_in_kernel": True},
        "g": -random.uniform(0, 0.5, (1, tokens, HEADS)).astype(np.float32),
        "beta": random.uniform(size=(1, tokens, HEADS)).astype(np.float16),
    }


def states(count):
    return np.random.default_rng(6).normal(size=(count, HEADS, SIZE, SIZE)).astype(np.float32)


def dense_call():
    call = inputs(40) | {"initial_state": states(1), "output_final_state": True}
    out, state = delta_kernels.chunk_gated_delta_rule(**call)
    return call | {"o": out, "final_state": state}


def pooled_call():
    """The second sequence only pads the batch."""
    call = inputs(6) | {
        "cu_seqlens": np.int32([0, 3, 4, 6]),
        "ssm_state_indices": np.int32([[4, 2, 6], [0, 0, 0], [1, 5, 3]]),
        "num_accepted_tokens": np.int32([2, 1, 3]),
    }
    out, pool = delta_kernels.pooled_gated_delta_rule(**call, initial_state=states(8))
    return call | {"initial_state": states(8), "o": out, "final_state": pool, "null_slot": 0}


@pytest.fixture
def judge(command):
    def run(call, *flags):
        np.savez("call.npz", **{name: one for name, one in call.items() if one is not None})
        done = command("judge", "call.npz", *flags)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    return run


@pytest.mark.parametrize(("make", "layout"), [(dense_call, "[K, V]"), (pooled_call, "[V, K]")])
def test_a_right_call_passes(make, layout, judge):
    code, text = judge(make())
    assert code == 0, text
    assert f"it stores a state as {layout}" in text
    assert "where the L2 norm puts its epsilon" in text


@pytest.mark.parametrize(
    ("make", "mistake", "words"),
    [
        (dense_call, "late decay", "read before the state is decayed"),
        (dense_call, "stale state", "each stored state lacks its last token"),
        (pooled_call, "first column", "the accepted count is ignored"),
        (pooled_call, "writes the null slot", "slot 0 changed"),
    ],
)
def test_a_wrong_call_fails_with_its_cause(make, mistake, words, judge, monkeypatch):
    monkeypatch.setattr(delta_kernels, "MISTAKE", mistake)
    code, text = judge(make(), "--out", "out")
    assert code == 1, text
    assert words in text
    assert words in Path("out/report.html").read_text()


@pytest.mark.parametrize(
    ("make", "name", "change", "words"),
    [
        (dense_call, "g", np.negative, "g is 0."),
        (dense_call, "g", lambda g: g[:, 1:], "g [1, 39, 2]"),
        (dense_call, "g", lambda _: None, "no array for g"),
        (dense_call, "beta", lambda beta: beta[..., :1], "beta [1, 40, 1]"),
        (dense_call, "beta", lambda _: None, "no array for beta"),
        (dense_call, "k", lambda _: None, "no array for k"),
        (dense_call, "o", lambda _: None, "no array for out"),
        (dense_call, "final_state", lambda _: None, "no array for final_state"),
        (dense_call, "initial_state", lambda state: state[:, :1], "initial_state [1, 1, 16, 16]"),
        (dense_call, "use_qk_l2norm_in_kernel", lambda _: None, "give --l2norm true"),
        (pooled_call, "null_slot", lambda _: None, "give --null-slot 0"),
        (pooled_call, "ssm_state_indices", lambda slots: slots * 2, "ssm_state_indices [3, 3] has 8"),
        (pooled_call, "num_accepted_tokens", lambda counts: counts + 1, "num_accepted_tokens [3] has 4"),
        (pooled_call, "cu_seqlens", np.flip, "cu_seqlens [4] must start at 0"),
        (pooled_call, "initial_state", lambda _: None, "a copy from before the call as initial_state"),
    ],
)
def test_a_bad_dump_gets_no_verdict_and_the_fields_name(make, name, change, words, judge):
    call = make()
    code, text = judge(call | {name: change(call[name])})
    assert code == 2, text
    assert words in text


@pytest.mark.parametrize(("tokens", "words"), [(40, "the whole output matches"), (1, "too short to confirm")])
def test_a_dump_that_lacks_its_initial_state_is_told_so(tokens, words, judge):
    call = inputs(tokens) | {"output_final_state": True}
    out, state = delta_kernels.chunk_gated_delta_rule(**call, initial_state=states(1))
    code, text = judge(call | {"o": out, "final_state": state})
    assert code == 1, text
    assert words in text
    assert "the file has no initial state" in text


def test_a_call_without_beta_or_states_is_not_taken_for_attention(judge):
    call = dense_call()
    code, text = judge({name: call[name] for name in [*"qkvgo", "use_qk_l2norm_in_kernel"]})
    assert code == 2, text
    assert "no array for beta" in text


def test_a_token_that_is_repeated_raises_no_false_alarm(judge):
    """All copies round in the same way, so their errors do not average out."""
    tokens, chunk = 1024, 64

    def rounded(x):
        return x.bfloat16().float()

    k, v = torch.randn(2, 1, 64, generator=torch.Generator().manual_seed(0)).expand(2, chunk, 64)
    k, v, beta = rounded(k / k[0].norm()), rounded(v), rounded(torch.tensor(0.002))
    inverse = rounded(torch.linalg.inv(torch.eye(chunk) + (beta * k @ k.T).tril(-1)))
    state, outs = torch.zeros(64, 64), []
    for _ in range(tokens // chunk):
        writes = rounded(inverse @ rounded(beta * v)) - rounded(inverse @ rounded(beta * k)) @ rounded(state)
        outs.append(rounded(k @ rounded(state) + rounded((k @ k.T).tril()) @ rounded(writes)))
        state = state + k.T @ rounded(writes)
    k, v = (x[:1].expand(1, tokens, 1, 64).numpy() for x in (k, v))
    call = {"q": k, "k": k, "v": v, "g": np.zeros((1, tokens, 1), np.float32), "scale": 1.0, "v_first": False}
    call |= {"beta": call["g"] + beta.item(), "o": torch.cat(outs)[None, :, None].numpy()}
    flags = ("--dtype", "bf16", "--algorithm", "chunked", "--chunk-size", "64")
    code, text = judge(call | {"final_state": state[None, None].numpy()}, *flags)
    assert code == 0, text
    assert judge(call | {"final_state": 1.05 * state[None, None].numpy()}, *flags)[0] == 1


def test_the_one_wrong_head_of_a_large_call_is_explained(judge):
    q, v, gate = (np.zeros((1, 64, 64, *size), np.float32) for size in ([128], [128], []))
    out = v.copy()
    out[0, 40, 5] = 1
    code, text = judge(
        {"q": q, "k": q, "v": v, "g": gate, "beta": gate, "o": out}, "--algorithm", "recurrent"
    )
    assert code == 1
    assert "head 5: the output is first wrong at token 40" in text
    assert "of the 64 heads" in text


def test_a_pool_that_was_saved_only_after_the_call_gets_no_verdict(judge):
    call = pooled_call()
    code, text = judge(call | {"initial_state": call["final_state"]})
    assert code == 2, text
    assert "save a copy from before the call" in text


@pytest.mark.needs("transformers")
def test_transformers_own_functions_pass(command):
    import torch
    from transformers.models.qwen3_next import modeling_qwen3_next as model

    call = {name: torch.tensor(one) for name, one in inputs(70).items() if name not in "qkv"}
    call |= {name: torch.tensor(inputs(70)[name[0]]).bfloat16() for name in ("query", "key", "value")}
    call |= {"initial_state": torch.tensor(states(1)), "output_final_state": True}
    call |= {"beta": call["beta"].bfloat16(), "use_qk_l2norm_in_kernel": True}
    for name in ("chunk", "recurrent"):
        out, state = getattr(model, f"torch_{name}_gated_delta_rule")(**call)
        torch.save(call | {"core_attn_out": out, "last_recurrent_state": state}, f"{name}.pt")
    done = command("judge", "chunk.pt", "recurrent.pt")
    assert done.returncode == 0, done.stdout


FEATURES = """delta channel_gate softplus_gate bounded_gate growing_state l2norm beta_sigmoid
negative_eigenvalues narrow_gate wide_beta narrow_state v_first state_pool pooled_prefill drafts null_slots"""
CONTRACT = {
    **{"features": FEATURES.split(), "null_slot": 0, "algorithm": "recurrent"},
    **{"dtypes": ["fp16", "fp32"], "head_dims": [8, 16], "max_work": 300_000},
}


def test_exported_cases_are_judged_as_one_kernel(command, monkeypatch):
    def run_and_judge():
        for case in json.loads(Path("cases/attnfuzz-export.json").read_text())["cases"]:
            arrays = dict(np.load(f"cases/{case['name']}.npz"))
            for name, result in delta_kernels.run_exported(arrays, case["options"]).items():
                np.save(f"cases/{case['name']}.{name}.npy", result)
        return command("judge", "cases")

    command("export", "cases", "--format", "npz", "--cases", 80, "--contract", json.dumps(CONTRACT))
    assert "no output yet in 80 of 80" in command("judge", "cases").stdout
    right = run_and_judge()
    assert right.returncode == 0, right.stdout
    assert "gradients: attnfuzz does not check" in right.stdout
    assert "log-sum-exp" not in right.stdout
    monkeypatch.setattr(delta_kernels, "MISTAKE", "first column")
    wrong = run_and_judge()
    assert wrong.returncode == 1, wrong.stdout
    assert "the accepted count is ignored" in wrong.stdout


def test_export_keeps_the_contracts_chunk_sizes(command):
    contract = (
        '{"features": ["delta"], "dtypes": ["fp16"], "algorithm": "chunked", "chunk_sizes": [128, 256]}'
    )
    command("export", "cases", "--format", "npz", "--cases", 1, "--contract", contract)
    (case,) = json.loads(Path("cases/attnfuzz-export.json").read_text())["cases"]
    results = delta_kernels.run_exported(dict(np.load(f"cases/{case['name']}.npz")), case["options"])
    for name, result in results.items():
        np.save(f"cases/{case['name']}.{name}.npy", result)
    assert "chunks of 128 or 256" in " ".join(command("judge", "cases").stdout.split())


def test_export_refuses_gradients(command):
    done = command("export", "cases", "--backward", "--contract", '{"features": ["delta"]}')
    assert done.returncode == 2
    assert "does not check the gradients of a kernel of the delta rule" in done.stderr
