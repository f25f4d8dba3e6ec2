"""Functions with the usual signatures."""

import dataclasses
import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
import torch_kernels as kernels
from rehearsal import script_that_checks

import attnfuzz
from attnfuzz._ops.attention.recognise import family_of
from attnfuzz._signature import REQUIRED, UNKNOWN, parameters_of

QUICK = {"max_work": 1 << 24, "head_dims": [32, 72], "cases_per_configuration": 1}


@pytest.mark.parametrize(
    ("name", "exercised"),
    [
        (
            "flash_attn_varlen_func",
            "causal window softcap temperature alibi_per_request sinks gqa lse packed paged",
        ),
        ("flash_attn_func", "causal window right_window scale gqa strides"),
        ("flash_attn_with_kvcache", "causal append paged packed"),
        (
            "scaled_dot_product_attention",
            "causal top_left gqa v_head_size bool_mask additive_mask broadcast_mask broadcast_kv",
        ),
    ],
)
def test_a_right_kernel_passes_with_all_that_its_signature_offers(name, exercised):
    result = attnfuzz.check(getattr(kernels, name), cases=80, jobs=1, device="cpu", contract=QUICK).result
    counts = result["subjects"][0]["features"]
    assert [feature for feature in exercised.split() if not counts.get(feature)] == []


NARROW = """
import sys
sys.path.insert(0, {folder!r})
import torch, torch_kernels as kernels

def flash_attn_varlen_func(q, k, v, out, cu_seqlens_q, cu_seqlens_k, *, causal=True, window_size=(-1, -1),
                           softcap=0.0, alibi_slopes=None, block_table=None, unknown_option=3):
    assert q.shape[-1] == 128
    if q.dtype != torch.float16:
        raise RuntimeError("query must be fp16")
    if block_table is not None and k.shape[1] % 256:
        raise ValueError("bad page size")
    if window_size != (-1, -1) and not causal or softcap and alibi_slopes is not None:
        raise NotImplementedError
    left = window_size[0] - {narrower} * (window_size[0] > 0)
    out.copy_(kernels.flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, 0, 0, causal=causal, window_size=(left, window_size[1]),
        softcap=softcap, alibi_slopes=alibi_slopes, block_table=block_table))
"""


def write_narrow(narrower):
    Path("my kernel.py").write_text(
        NARROW.format(folder=str(Path(kernels.__file__).parent), narrower=narrower)
    )
    return "my kernel.py:flash_attn_varlen_func"


def test_probing_finds_a_narrow_contract_in_which_the_kernel_passes(command):
    done = command("check", write_narrow(0), "--cases", 50, "-j1", "--json", "--device", "cpu")
    assert done.returncode == 0, done.stdout
    contract = json.loads(done.stdout)["subjects"][0]["contract"]
    assert (contract["dtypes"], contract["head_dims"], contract["page_sizes"]) == (
        ["fp16"],
        [128],
        [256, 512],
    )
    assert ["window", "causal"] in contract["only_with"]
    assert ["softcap", "alibi"] in contract["apart"]
    assert not {"scale", "sinks", "lse"} & set(contract["features"])


def test_a_script_needs_no_attnfuzz_and_passes_once_the_fault_is_mended(command, run_script):
    done = command("check", write_narrow(1), "--cases", 2, "-j1", "--json", "--device", "cpu")
    assert done.returncode == 1, done.stdout
    (finding,) = json.loads(done.stdout)["subjects"][0]["findings"]
    assert "Tensor-likes are not close" in run_script(finding["script"]).stderr
    assert len(Path(finding["script"]).read_text().splitlines()) < 35
    write_narrow(0)
    assert run_script(finding["script"]).returncode == 0


def test_a_compiled_function_is_read_from_its_docstring():
    assert list(parameters_of(torch.nn.functional.scaled_dot_product_attention))[:4] == [
        "query",
        "key",
        "value",
        "attn_mask",
    ]
    schema = parameters_of(torch.ops.aten.scaled_dot_product_attention)
    assert (schema["query"].default, schema["is_causal"].default) == (REQUIRED, False)

    class Compiled:
        """f(*args, **kwargs)
        Overloaded function.

        1. f(q: object, k: object) -> None

        2. f(q: torch.Tensor, /, window_size: tuple[int, int] = (-1, -1), *, kind: Kind = <Kind.a: 0>,
             stream: int = 0) -> None
        """

        def __call__(self, *args, **kwargs): ...

    found = parameters_of(Compiled())
    assert {name: one.default for name, one in found.items()} == {
        "q": REQUIRED,
        "window_size": (-1, -1),
        "kind": UNKNOWN,
        "stream": 0,
    }
    assert found["q"].positional


def test_a_copy_of_a_sparse_pool_skips_the_case():
    def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table):
        return kernels.flash_attn_varlen_func(
            q, k.float(), v.float(), cu_seqlens_q, cu_seqlens_k, 0, 0, block_table=block_table
        )

    contract = {"dtypes": ["fp16"], "head_dims": [64], "page_sizes": [16], "features": []}
    subject = attnfuzz.check(
        flash_attn_varlen_func, cases=12, jobs=1, device="cpu", contract=contract
    ).result["subjects"][0]
    assert subject["cases"]["too_large"] == 1 and subject["features"]["paged"] > 5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_kernel_on_the_gpu_passes_on_the_callers_stream_and_fails_on_another():
    def on(stream):
        def scaled_dot_product_attention(query, key, value, is_causal=False):
            with torch.cuda.stream(stream()):
                return torch.nn.functional.scaled_dot_product_attention(
                    query.double(), key.double(), value.double(), is_causal=is_causal
                ).to(query.dtype)

        return scaled_dot_product_attention

    attnfuzz.check(on(lambda: None), cases=100, device="cuda", contract=QUICK)
    with pytest.raises(attnfuzz.Failed, match="own stream"):
        attnfuzz.check(on(lambda: torch.cuda.default_stream()), cases=100, device="cuda", contract=QUICK)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_an_error_that_a_refused_call_leaves_in_cuda_is_not_blamed_on_the_next():
    def scaled_dot_product_attention(query, key, value, is_causal=False):
        if is_causal:
            assert int(torch.cuda.cudart().cudaHostUnregister(4096)) == 0
        wide = (x.double() for x in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*wide).to(query.dtype)

    report = attnfuzz.check(scaled_dot_product_attention, cases=20, jobs=1, device="cuda", contract=QUICK)
    assert "causal" in report.scope["not_tested"]["refused"]["features"]


def test_a_kernel_that_is_given_out_is_judged_by_it():
    def flash_attn_func(q, k, v, out=None):
        out.fill_(123)
        return kernels.flash_attn_func(q, k, v)

    with pytest.raises(attnfuzz.Failed, match="got 123"):
        attnfuzz.check(flash_attn_func, cases=2, jobs=1, device="cpu", contract=QUICK)


def test_the_report_names_what_probing_found_refused():
    def flash_attn_func(q, k, v, causal=False, softmax_scale=None):
        assert not causal
        return kernels.flash_attn_func(q, k, v, softmax_scale=softmax_scale)

    report = attnfuzz.check(flash_attn_func, cases=2, jobs=1, device="cpu", contract=QUICK)
    assert "causal" in report.scope["not_tested"]["refused"]["features"]


def test_the_axes_of_an_ambiguous_signature_are_left_to_probing():
    for function in (lambda q, k, v, causal: q, lambda query, key, value, is_causal, softcap: query):
        assert "form" in family_of("mine", parameters_of(function)).contract["guess"]


def test_a_changed_constant_reaches_the_workers(monkeypatch, tmp_path):
    Path("knobbed.py").write_text(
        "import torch_kernels as kernels\nGAIN = 1\n"
        "def flash_attn_func(q, k, v):\n    return GAIN * kernels.flash_attn_func(q, k, v)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("knobbed")
    monkeypatch.setattr(module, "GAIN", 2)
    with pytest.raises(attnfuzz.Failed):
        attnfuzz.check(module.flash_attn_func, cases=2, jobs=1, device="cpu", contract=QUICK)


def test_the_script_for_a_wrong_shape_fails(run_script):
    def flash_attn_func(q, k, v):
        return kernels.flash_attn_func(q, k, v).flatten(2)

    with pytest.raises(attnfuzz.Failed):
        attnfuzz.check(flash_attn_func, cases=1, jobs=1, device="cpu", contract=QUICK)
    (script,) = Path("attnfuzz-out").glob("*-script.py")
    assert "of another shape" in run_script(script, with_attnfuzz=True).stderr


def script_of(name, placement, **compute):
    heads = {"q": 2, "kv": 1, "qk_size": 16}
    compute = {"dtype": "bf16", "heads": heads, "requests": [{"q_len": 2, "kv_len": 9}], **compute}
    return script_that_checks((1, 0, 1), f"{__name__}:{name}", {"compute": compute, "placement": placement})


def counts_its_own_key(
    q, k, v, out, cu_seqlens_q, cu_seqlens_k, block_table, causal=False, window=None, return_lse=False
):
    sides = (-1 if window is None else window - 1, -1)
    options = {"causal": causal, "window_size": sides, "block_table": block_table, "return_attn_probs": True}
    out[...], lse, _ = kernels.flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, 0, 0, **options)
    # A subject that is given `out` is judged by that, so these zeros must not reach it.
    return torch.zeros_like(out), lse


def undeclared(call):
    call = dataclasses.replace(call, scale=None)
    _, slots = call.token_table()
    return kernels.attend(call.q, call.k.flatten(0, 1)[slots], call.v.flatten(0, 1)[slots], call.scale)[0]


def test_the_script_of_a_right_subject_passes_with_pages_out_and_a_replaced_call(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    paged = {"paging": {"page_size": 4}}
    windowed = script_of("counts_its_own_key", {**paged, "with_lse": True}, causal=True, window_left=3)
    assert "window=min(call.window_left + 1" in windowed
    for script in (windowed, script_of("undeclared", paged)):
        assert "import attnfuzz" not in script and "from attnfuzz" not in script
        exec(script, {})
