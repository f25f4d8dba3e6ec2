"""Triton kernels, which run in its interpreter where there is no GPU."""

import json
import linecache
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import attnfuzz
from attnfuzz._worker.interpreter import mend_fp8

pytestmark = pytest.mark.needs("triton")

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton" / "paged_attention.py"
TUNED = """@triton.autotune([triton.Config({}, num_warps=4), triton.Config({}, num_warps=8)], key=["D"])
@triton.jit"""


def test_the_example_passes_in_both_types():
    subject = attnfuzz.check(f"{EXAMPLE}:flash_attn_varlen_func", cases=25, jobs=1).result["subjects"][0]
    assert subject["contract"]["dtypes"] == ["fp16", "bf16"]
    assert subject["contract"]["head_dims"] == [32, 64, 128]
    assert subject["features"]["far_offsets"] > 0


def test_an_offset_in_32_bits_is_found_in_an_autotuned_kernel_unless_its_stride_is_wide():
    source = (
        EXAMPLE.read_text().replace("present, 0).to(tl.int64)", "present, 0)").replace("@triton.jit", TUNED)
    )
    Path("narrow.py").write_text(source)
    contract = {
        "dtypes": ["bf16"],
        "head_dims": [64],
        "page_sizes": [16],
        "features": [],
        "without": ["strides"],
    }
    with pytest.raises(attnfuzz.Failed, match="far offsets"):
        attnfuzz.check("narrow.py:flash_attn_varlen_func", cases=8, jobs=1, contract=contract)
    Path("wide.py").write_text(
        source.replace(" k_page,", " k_page: tl.int64,").replace(" v_page,", " v_page: tl.int64,")
    )
    report = attnfuzz.check("wide.py:flash_attn_varlen_func", cases=8, jobs=1, contract=contract)
    assert report.result["subjects"][0]["features"]["far_offsets"] > 0


def test_a_kernel_of_a_notebook_is_checked():
    cell = "<cell 1>"
    source = EXAMPLE.read_text()
    linecache.cache[cell] = (len(source), None, source.splitlines(keepends=True), cell)
    names = {"__name__": "__main__"}
    exec(compile(source, cell, "exec"), names)
    contract = {"dtypes": ["fp16"], "head_dims": [32], "page_sizes": [16], "features": ["causal"]}
    assert "PASS" in attnfuzz.check(names["flash_attn_varlen_func"], cases=2, jobs=1, contract=contract).text


def test_a_kernel_may_alias_a_function_and_convert_a_loops_variable():
    source = EXAMPLE.read_text().replace("@triton.jit", "exp = tl.exp\n\n\n@triton.jit", 1)
    source, aliased = re.subn(r"tl\.exp\(", "exp(", source)
    source, converted = re.subn(r"( +)for (\w+) in range.*\n", r"\g<0>\1    \2.to(tl.int64)\n", source)
    assert aliased > 0
    assert converted > 0
    Path("mine.py").write_text(source)
    contract = {"dtypes": ["fp16"], "head_dims": [32], "page_sizes": [16], "features": ["causal"]}
    attnfuzz.check("mine.py:flash_attn_varlen_func", cases=2, jobs=1, contract=contract)


def test_what_triton_will_not_compile_is_a_refusal(command):
    Path("unchecked.py").write_text(EXAMPLE.read_text().replace(" and size in (32, 64, 128)", ""))
    Path("contract.json").write_text('{"dtypes": ["fp16"], "page_sizes": [16], "features": []}')
    done = command("contract", "unchecked.py:flash_attn_varlen_func", "--contract", "contract.json")
    assert json.loads(done.stdout)["head_dims"][-5:] == [32, 64, 128, 256, 512]


@pytest.mark.parametrize(
    ("name", "dtype"), [("float8e4nv", torch.float8_e4m3fn), ("float8e5", torch.float8_e5m2)]
)
def test_the_interpreter_converts_fp8_as_a_gpu_does(name, dtype):
    from triton.runtime import interpreter

    mended = SimpleNamespace(**vars(interpreter))
    mend_fp8(mended)
    tl, nearest = interpreter.tl, interpreter._ir.ROUNDING_MODE.RTNE
    every_fp16 = torch.arange(1 << 16).short().view(torch.float16)
    numbers = every_fp16[~every_fp16.isnan()]
    right = numbers.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    codes = mended._convert_float(numbers.numpy(), tl.float16, getattr(tl, name), nearest)
    assert (codes == right.view(torch.uint8).numpy()).all()
    assert (mended._convert_float(codes, getattr(tl, name), tl.float32, None) == right.float().numpy()).all()
