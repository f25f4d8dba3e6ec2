"""Tensors of many megabytes are laid out and checked on the GPU, and every fault must still show."""

import json
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

SUBJECT = """
import torch
import attnfuzz

def at(tensor, offset):
    address = tensor.data_ptr() + 2 * offset
    interface = {{"shape": (1,), "typestr": "<i2", "data": (address, False), "version": 3}}
    return torch.as_tensor(type("Word", (), {{"__cuda_array_interface__": interface}})(), device="cuda")

@attnfuzz.subject(layout="bhsd", dtypes=["bf16"], head_dims=[128], features=["gqa"])
def kernel(call):
    out = torch.nn.functional.scaled_dot_product_attention(call.q, call.k, call.v, enable_gqa=True)
    last = call.out[-1, -1, -1].clone()
    call.out[...] = out
    {fault}
"""
FAULTS = {
    "pass": None,
    "call.out[1, 7, 2999, 5] += 1": "wrong-output",
    "call.out[-1, -1, -1] = last": "wrong-output",
    "call.out[1, 7, 2999] *= 0.95": "excess-error",
    "call.k[1, 3, 4998, 127] += 1": "changed-input",
    "at(call.out, -1).zero_()": "stray-write",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gpu_gives_the_same_verdict_as_the_host(command, fault):
    Path("subject.py").write_text(SUBJECT.format(fault=fault))
    heads = {"q": 8, "kv": 4, "qk_size": 128}
    compute = {"dtype": "bf16", "heads": heads, "requests": [{"q_len": 3000, "kv_len": 5000}] * 2}
    call = {"compute": compute, "placement": {"form": "bhsd", "launch": "stream"}}
    Path("case.json").write_text(json.dumps({"format": "attnfuzz-case", "version": 2, "calls": [call]}))
    replay = ("replay", "case.json", "--subject", "subject.py:kernel", "--json")
    # With the CPU oracle the tensors stay on the host. It samples rows, but always takes a request's last.
    runs = command(*replay), command(*replay, "--oracle", "cpu")
    results = [json.loads(run.stdout)["subjects"][0] for run in runs]
    on_gpu, on_host = ([(one["fault"], one["detail"]) for one in result["findings"]] for result in results)
    assert on_gpu == on_host
    assert [kind for kind, _ in on_gpu] == [FAULTS[fault]] * (fault != "pass")
    assert fault != "pass" or (results[0]["cases"]["passed"], results[0]["features"]["gqa"]) == (1, 1)
