"""The short script of a finding, and the bug report beside it."""

import json
from pathlib import Path

import pytest

LIBRARY = """
import torch

def attention(q, k, v, causal, sm_scale, sinks=None, softcap=0.0):
    {fault}
    scores = q.float() @ k.float().repeat_interleave(q.shape[1] // k.shape[1], 1).mT * sm_scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    rows, keys = scores.shape[-2:]
    if causal:
        scores = scores.masked_fill(torch.ones(rows, keys).tril(keys - rows) == 0, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(len(q), -1, rows, 1)], -1)
    weights = scores.softmax(-1)[..., :keys].nan_to_num()
    return (weights @ v.float().repeat_interleave(q.shape[1] // k.shape[1], 1)).to(q.dtype)
"""
GLUE = """
import attnfuzz
import library

@attnfuzz.subject(layout="bshd", dtypes=["fp16"], head_dims=[16],
                  features=["causal", "gqa", "sinks", "softcap"])
def glue(call):
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    return library.attention(q, k, v, call.causal, call.scale, call.sinks, call.softcap).transpose(1, 2)
"""
COMPUTE = {"dtype": "fp16", "heads": {"q": 4, "kv": 2, "qk_size": 16}, "causal": True, "softcap": 2}
COMPUTE |= {"sinks": [0.5, 1, 2, -1], "requests": [{"q_len": 3, "kv_len": 7}] * 2}


def finding_for(command, fault):
    Path("library.py").write_text(LIBRARY.format(fault=fault))
    Path("glue.py").write_text(GLUE)
    call = {"compute": COMPUTE, "placement": {"form": "bshd"}}
    Path("case.json").write_text(json.dumps({"format": "attnfuzz-case", "version": 2, "calls": [call]}))
    done = command("replay", "case.json", "--subject", "glue.py", "--device", "cpu", "--json")
    (subject,) = json.loads(done.stdout)["subjects"]
    return subject["findings"][0], subject["remarks"]


@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ("k, v = k[:, :, 1:], v[:, :, 1:]", "Tensor-likes are not close"),
        ("{}['```']", "KeyError: '```'"),
        ("__import__('os').abort()", ""),
    ],
)
def test_it_calls_the_library_itself_and_passes_once_that_is_mended(command, run_script, fault, ending):
    finding, remarks = finding_for(command, fault)
    script = Path(finding["script"]).read_text()
    assert len(script.splitlines()) <= 35 and "from library import attention" in script and not remarks
    failed = run_script(finding["script"])
    assert failed.returncode != 0 and ending in failed.stderr
    Path("library.py").write_text(LIBRARY.format(fault="pass  # It is mended."))
    assert run_script(finding["script"]).returncode == 0

    report = Path(finding["script"]).with_suffix(".md").read_text()
    fence = "````" if "```" in fault else "```"
    assert f"{fence}python\n{script}{fence}\n" in report
    assert "\ntorch 2." in report and "does not depend on" in report


def test_a_script_that_does_not_fail_says_so(command):
    finding, remarks = finding_for(command, "__import__('ctypes').string_at(v.data_ptr() + 2 * v.numel(), 2)")
    assert finding["fault"] == "crash"
    assert "did not show" in Path(finding["script"]).read_text().partition("\n")[0]
    assert "was not seen to show its fault" in remarks[0]
