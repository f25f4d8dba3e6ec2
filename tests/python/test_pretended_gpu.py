"""A Triton kernel that was written for a GPU runs unedited in the interpreter."""

from pathlib import Path

KERNEL = """
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
import bystander

DEVICE = triton.runtime.driver.active.get_active_torch_device()
assert triton.runtime.driver.active.get_current_target().backend == "cuda"
assert torch.cuda.is_available() and torch.cuda.get_device_capability() == (8, 0)

@triton.jit
def decode(Q, K, V, O, keys, scale, D: tl.constexpr):
    columns, rows = tl.arange(0, D), tl.arange(0, 64)
    at = (tl.program_id(0) * keys + rows[:, None]) * D + columns
    q = tl.load(Q + tl.program_id(0) * D + columns)
    k, v = tl.load(K + at, rows[:, None] < keys, 0.0), tl.load(V + at, rows[:, None] < keys, 0.0)
    scores = tl.where(rows < keys, tl.sum(k * q, 1) * scale, -float("inf"))
    weights = libdevice.exp(scores - tl.max(scores, 0))
    tl.store(O + tl.program_id(0) * D + columns, tl.sum(weights[:, None] * v, 0) / tl.sum(weights, 0))

def attention(q, k, v, sm_scale):
    assert q.is_cuda and q.device.type == "cuda" and q.device == k.device == DEVICE
    assert q.shape[2] == 1 and q.shape[1] == k.shape[1]
    bystander.expect_no_gpu(q)
    out = torch.empty(q.shape, dtype=q.dtype, device="cuda") + torch.zeros(1, device=q.device).cuda()
    with torch.cuda.device(q.device):
        assert torch.cuda.get_device_properties(q.device).multi_processor_count > 1
        q, k, v = (x.contiguous() for x in (q, k, v))
        decode[(q.shape[0] * q.shape[1],)](q, k, v, out, k.shape[2], sm_scale, q.shape[3])
    torch.cuda.synchronize()
    return out
"""
BYSTANDER = """
import torch

def expect_no_gpu(x):
    if x.is_cuda or x.device.type != "cpu" or torch.cuda.is_available():
        raise SystemError("a package without Triton was told of a GPU")
"""


def test_only_the_kernels_own_package_is_told_of_a_gpu(command):
    Path("kernel.py").write_text(KERNEL)
    Path("bystander.py").write_text(BYSTANDER)
    contract = '{"dtypes": ["fp32"], "head_dims": [16], "max_kv_len": 64, "max_heads": 4, "max_batch": 4}'
    done = command("check", "kernel.py:attention", "--device", "cpu", "--cases", 12, "--contract", contract)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Triton's interpreter" in done.stdout
