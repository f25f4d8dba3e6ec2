"""Gradients in `assert_attention`, `reference`, `judge` and `export`. PyTorch's autograd is the kernel."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import attnfuzz


def training_call(dtype=torch.bfloat16, keys=12, **options):
    torch.manual_seed(0)
    q = torch.randn(2, 4, 12, 16).to(dtype).requires_grad_()
    k, v = (torch.randn(2, 2, keys, 16).to(dtype).requires_grad_() for _ in "kv")
    out = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
    dout = torch.randn_like(out)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), dout)
    tensors = {"q": q, "k": k, "v": v, "out": out, "dout": dout, "dq": dq, "dk": dk, "dv": dv}
    return {name: one.detach() for name, one in tensors.items()} | options | {"layout": "bhsd"}


def without(call, *names):
    return {name: one for name, one in call.items() if name not in names}


def with_nan(tensor):
    spoiled = tensor.clone()
    spoiled[1, 0, 5, 3] = torch.nan
    return spoiled


def by_definition(q, k, v, *, causal=False, bias=None, sinks=None):
    """Takes [..., heads, tokens, size] in fp64, and returns the output and the log-sum-exp."""
    k, v = (x.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5 + (0 if bias is None else bias)
    rows, keys = scores.shape[-2:]
    if causal:
        scores = scores.masked_fill(torch.ones(rows, keys).tril(keys - rows) == 0, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :keys] @ v, scores.logsumexp(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_right_gradients_pass_and_each_wrong_one_fails(dtype):
    call = training_call(dtype, is_causal=True)
    tally = attnfuzz.assert_attention(**call)
    assert "backward to dQ, dK, dV" in str(tally.report)
    assert tally.judged > attnfuzz.assert_attention(**without(call, "dout", "dq", "dk", "dv")).judged
    attnfuzz.assert_attention(**without(call, "dq", "dv") | {"out": None})
    for name in ("dq", "dk", "dv"):
        with pytest.raises(
            attnfuzz.Failed, match=rf"(?s)d{name[1].upper()}, request 1, .*got nan.*forward pass is right"
        ):
            attnfuzz.assert_attention(**call | {name: with_nan(call[name])})


def test_a_finding_has_its_cause_and_its_pass():
    call = training_call(is_causal=True)
    with pytest.raises(attnfuzz.Failed, match="in dK, the softmax scale is left out"):
        attnfuzz.assert_attention(**call | {"dk": 4 * call["dk"]})
    with pytest.raises(attnfuzz.Failed, match="the forward pass is wrong, but the gradients are within"):
        attnfuzz.assert_attention(**call | {"out": with_nan(call["out"])})
    with pytest.raises(attnfuzz.Failed, match="the forward pass is wrong, and so are the gradients"):
        attnfuzz.assert_attention(**call | {"is_causal": False})


CALL = training_call()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dout": None}, "has the gradient dq, but no dout"),
        ({"dq": None, "dk": None, "dv": None}, "dq, dk and dv are all None"),
        ({"dout": CALL["dout"][:, :, 1:]}, r"dout \[2, 4, 11, 16\] must have the shape of out"),
        ({"dk": CALL["dq"]}, r"dk \[2, 4, 12, 16\] must have the shape of k"),
        ({"dv": CALL["dv"].transpose(1, 2)}, "dv .* must have the shape of v"),
        ({"dk": 0.0}, "dk must be an array"),
        ({"dq": CALL["dq"].half()}, "dq is stored as fp16, but q is bf16"),
        ({"dq": CALL["dq"].int()}, "dq is stored as int32"),
        ({"dout": CALL["dout"].float() * 1.001}, "dout has values that bf16 does not hold"),
        ({"dout": with_nan(CALL["dout"]) * torch.nan}, "most of dQ could not be judged"),
        ({"dsinks": torch.zeros(4)}, "has dsinks but no sinks"),
        ({"dmask": torch.zeros(12, 12)}, "dmask needs an additive mask"),
        ({"dlse": torch.zeros(2, 4, 11)}, "dlse .* cannot be the gradient of the log-sum-exp"),
        ({name: CALL[name][:1] for name in ("k", "v", "dk", "dv")}, "the requests share k"),
        ({name: CALL[name].to(torch.float8_e4m3fn) for name in "kv"}, "has gradients and FP8 inputs"),
        (
            {"block_table": [[0], [1]], "kv_lens": [12, 12], "kv_layout": "phsd"},
            "has gradients and a page table",
        ),
    ],
)
def test_bad_gradients_get_no_verdict(change, message):
    with pytest.raises(attnfuzz.NoVerdict, match=message):
        attnfuzz.assert_attention(**CALL | change)


def test_a_mismatch_that_another_reading_explains_gets_no_verdict():
    widened = {name: one.float() if torch.is_tensor(one) else one for name, one in CALL.items()} | {
        "out": None
    }
    with pytest.raises(attnfuzz.NoVerdict, match='give dtype="bf16"'):
        attnfuzz.assert_attention(**widened)
    attnfuzz.assert_attention(**widened, dtype="bf16")

    mask = torch.zeros(12, 12).index_fill(0, torch.tensor([3]), torch.finfo(torch.float32).min)
    call = training_call(torch.float32, attn_mask=mask) | {"attn_mask": mask == 0}
    with pytest.raises(attnfuzz.NoVerdict, match="hides every key of 2 rows whose dO is not zero"):
        attnfuzz.assert_attention(**call)
    with pytest.raises(attnfuzz.Failed, match="dQ, request 1, row 5"):
        attnfuzz.assert_attention(**call | {"dq": with_nan(call["dq"])})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sinks_a_bias_and_the_lse_against_autograd(dtype):
    torch.manual_seed(0)
    shapes = {"q": (2, 4, 5, 16), "k": (2, 2, 9, 16), "v": (2, 2, 9, 8), "bias": (4, 1, 9), "sinks": (4,)}
    inputs = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    upstream = {"dout": torch.randn(2, 4, 5, 8).to(dtype), "dlse": torch.randn(2, 4, 5)}
    wide = {name: one.double().requires_grad_() for name, one in inputs.items()}
    found = torch.autograd.grad(
        by_definition(**wide, causal=True), list(wide.values()), [x.double() for x in upstream.values()]
    )
    gradients = dict(zip(("dq", "dk", "dv", "dmask", "dsinks"), found, strict=True))

    call = inputs | upstream | {"causal": True, "layout": "bhsd"}
    exact = attnfuzz.reference(**call, with_dmask=True)
    rounded = {name: one.to(dtype) for name, one in gradients.items()}
    for name, one in gradients.items():
        np.testing.assert_allclose(getattr(exact, name), one, rtol=1e-9, atol=1e-12, strict=True)
        assert 0 < getattr(exact, f"{name}_bound").max() < 0.2 * one.abs().max()
        with pytest.raises(attnfuzz.Failed, match=f"(?i)in {name}, the sign is reversed"):
            attnfuzz.assert_attention(None, **call, **rounded | {name: -rounded[name]})
    attnfuzz.assert_attention(None, **call, **rounded)
    with pytest.raises(attnfuzz.Failed, match="grad    dQ"):
        attnfuzz.assert_attention(None, **without(call, "dlse"), **rounded)
    assert attnfuzz.reference(**without(call, "dout", "dlse")).dq is None


def test_the_command_finds_gradients_under_their_usual_names(command):
    forward = without(CALL, "dout", "dq", "dk", "dv")
    dout, dq, dk, dv = CALL["dout"], CALL["dq"], with_nan(CALL["dk"]), CALL["dv"]
    right = without(CALL, "layout")
    dumps = {
        "plain": (CALL | {"dk": dk}, "fail"),
        "prefixed": (forward | {"grad_output": dout, "grad_query": dq, "grad_key": dk}, "fail"),
        "dotted": (forward | {"out.grad": dout, "k.grad": dk}, "fail"),
        "nested": (forward | {"dO": dout, "grads": {"q": dq, "k": dk, "v": dv}}, "fail"),
        "no-output": (without(CALL, "out") | {"dk": dk}, "fail"),
        "reference": (CALL | {"ref": {"dk": dk}, "dk_ref": dk}, "pass"),
        "head-size": (forward | {"d_k": torch.tensor(16), "dv": 16, "x.grad": dq, "grad_out": dout}, "pass"),
        "layers": (
            {"layout": "bhsd"} | {f"layer{n}.{name}": one for n in (0, 1) for name, one in right.items()},
            "pass",
        ),
        "no-dout": (forward | {"dk": dk}, "but no dout"),
        "tuple": (forward | {"dout": dout, "grads": (dq, dk, dv)}, "grads/0 may be a gradient"),
        "unknown": (CALL | {"dK_triton": dk}, "dK_triton may be a gradient"),
        "twice": (CALL | {"k_grad": dk}, "both dk and k_grad could be dk"),
    }
    Path("dumps").mkdir()
    for name, (dump, _) in dumps.items():
        torch.save(dump, f"dumps/{name}.pt")
    subjects = json.loads(command("judge", "dumps", "--json").stdout)["subjects"]
    assert len(subjects) == len(dumps) + 1
    for one in subjects:
        expected = dumps[Path(one["subject"].partition(":")[0]).stem][1]
        assert one["status"] == expected or expected in (one.get("trouble") or ""), one
    assert command("judge", "dumps/no-dout.pt").returncode == 2
    assert command("judge", "dumps/no-dout.pt", "--ignore", "dk").returncode == 0
    assert command("judge", "dumps/unknown.pt", "--tensor", "dk=dK_triton").returncode == 1


def answer(path):
    """Runs an exported case in fp64, one request at a time, and returns what the case asks for."""
    case = load_file(path)
    with safe_open(path, "pt") as file:
        options = file.metadata()
    names = {"dq": "q", "dk": "k", "dv": "v", "dsinks": "sinks", "dmask": "attn_mask"}
    leaves = {name: case[name].double().requires_grad_() for name in names.values() if name in case}
    out = torch.zeros(case["dout"].shape, dtype=torch.float64)
    loss = 0
    for b in range(len(case["seqused_q"]) if "seqused_q" in case else len(case["cu_seqlens_q"]) - 1):
        if options["layout"] == "thd":
            rows, keys = (slice(*case[f"cu_seqlens_{x}"][b : b + 2]) for x in "qk")
            lse_rows, bias = (slice(None), rows), None
        else:
            rows, keys = ((b, slice(case[f"seqused_{x}"][b])) for x in "qk")
            lse_rows, bias = (b, slice(None), rows[1]), leaves.get("attn_mask")
            bias = None if bias is None else bias[min(b, len(bias) - 1), :, rows[1], keys[1]]
        q, k, v = (leaves[x][at].transpose(0, 1) for x, at in zip("qkv", (rows, keys, keys), strict=True))
        own, lse = by_definition(
            q, k, v, causal=options["causal"] == "true", bias=bias, sinks=leaves.get("sinks")
        )
        out[rows] = own.transpose(0, 1).detach()
        loss += (own.transpose(0, 1) * case["dout"][rows]).sum()
        loss += (lse * case["dlse"][lse_rows]).sum() if "dlse" in case else 0
        if "lse" in case:
            torch.testing.assert_close(case["lse"][lse_rows], lse.float())
    loss.backward()
    if "out" in case:
        torch.testing.assert_close(case["out"], out.to(case["out"].dtype))
    found = {name: leaves[own].grad.to(case[own].dtype) for name, own in names.items() if own in leaves}
    return {name: (found | {"out": out.to(case["q"].dtype)})[name] for name in options["to_judge"].split(",")}


SMALL = {
    "dtypes": ["bf16"],
    "head_dims": [16],
    "max_work": 400_000,
    "without": ["rows_without_keys", "empty_requests"],
}
ALONE = {
    "form": "bshd",
    "features": ["causal", "sinks", "lse", "additive_mask"],
    "backward": {"features": ["dlse", "dmask"]},
}


@pytest.mark.parametrize(
    ("contract", "flags"), [({"features": ["causal", "gqa", "packed"]}, ["--backward"]), (ALONE, [])]
)
def test_exported_cases_are_judged_on_their_gradients(command, contract, flags):
    done = command("export", "calls", "--cases", 10, "--contract", json.dumps(SMALL | contract), *flags)
    assert done.returncode == 0 and "`dout`" in Path("calls/README.md").read_text(), done.stderr
    judged = command("judge", "calls")
    assert judged.returncode == 2 and "no output yet in 10 of 10" in judged.stdout
    answers = {path: answer(path) for path in sorted(Path("calls").glob("*.safetensors"))}
    assert set().union(*answers.values()) == {"dq", "dk", "dv", *(["out"] if flags else ["dsinks", "dmask"])}

    def judge(change):
        for path, results in answers.items():
            save_file(
                {name: x.contiguous() for name, x in change(results).items()},
                path.with_suffix(".grads.safetensors"),
            )
        return command("judge", "calls")

    judged = judge(dict)
    assert judged.returncode == 0, judged.stdout
    assert judge(lambda results: without(results, "dv")).returncode == 2
    judged = judge(lambda results: results | {"dk": -results["dk"]})
    assert judged.returncode == 1 and "in dK, the sign is reversed" in judged.stdout


LIBRARY = """
import torch

class Fault(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        {fault}
        return gradient

def attention(q, k, v, is_causal=False):
    return torch.nn.functional.scaled_dot_product_attention(
        q, Fault.apply(k), v, is_causal=is_causal, enable_gqa=True)
"""
GLUE = """
import attnfuzz
import library

@attnfuzz.subject(layout="bshd", dtypes=["fp16"], head_dims=[16], features=["causal", "gqa"])
def glue(call):
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    return library.attention(q, k, v, call.causal).transpose(1, 2)
"""


@pytest.mark.parametrize(
    ("fault", "ending"),
    [("gradient = gradient.roll(1, 2)", "Tensor-likes are not close"), ("{}['key']", "KeyError: 'key'")],
)
def test_a_short_script_differentiates_the_librarys_call(command, run_script, fault, ending):
    Path("library.py").write_text(LIBRARY.format(fault=fault))
    Path("glue.py").write_text(GLUE)
    compute = {"dtype": "fp16", "heads": {"q": 4, "kv": 2, "qk_size": 16}, "causal": True}
    call = {"compute": compute | {"requests": [{"q_len": 7, "kv_len": 7}] * 2}, "placement": {"form": "bshd"}}
    Path("case.json").write_text(
        json.dumps({"format": "attnfuzz-case", "version": 2, "backward": {"call": call}})
    )
    done = command("replay", "case.json", "--subject", "glue.py", "--backward", "--device", "cpu", "--json")
    path = json.loads(done.stdout)["subjects"][0]["findings"][0]["script"]
    script = Path(path).read_text()
    assert len(script.splitlines()) <= 35 and "torch.autograd.grad(result" in script, script
    failed = run_script(path)
    assert failed.returncode != 0 and ending in failed.stderr
    Path("library.py").write_text(LIBRARY.format(fault="pass  # It is mended."))
    assert run_script(path).returncode == 0
