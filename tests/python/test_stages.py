"""Lists of keys, scaled caches and fused rotary: verdicts, causes and scripts."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import stage_kernels
from rehearsal import rehearse, request_for, script_of
from scaled_caches import FORMATS
from test_scripts import compare_with_script

from attnfuzz import _core
from attnfuzz._ops.attention.script_scaled import NAMED_FORMATS
from attnfuzz._ops.attention.short_script import short_scripts
from attnfuzz._worker.load import load

MODULE = """import sys
sys.path.insert(0, {folder!r})
import stage_kernels
stage_kernels.declare(globals(), {names!r})
"""
RAGGED = [{"q_len": 2, "kv_len": 7}, {"sequence": 3, "q_len": 3, "kv_len": 5}]
PAGED = {"form": "bshd", "paging": {"page_size": 4}}
PADDED = {"form": "bshd", "left_pad": 3, "spare_requests": 1}


def call_of(size, placement, **compute):
    heads = {"q": 2, "kv": 2, "qk_size": size}
    return {
        "compute": {"dtype": "bf16", "heads": heads, "requests": RAGGED, **compute},
        "placement": placement,
    }


def scaled(name, placement=PAGED, **compute):
    descales = {"k_descale": 0.3, "v_descale": 0.7} if NAMED_FORMATS[name].has_descale else {}
    size = 64 + NAMED_FORMATS[name].wide_columns + 64 * (name == "flashmla_656")
    return call_of(size, placement, scaled={"format": name, **descales}, **compute)


def rotary(placement=PADDED, **turn):
    return call_of(32, placement, append=True, causal=True, rotary={"size": 16, **turn})


ABSORBED = {"v_in_k": True, "heads": {"q": 2, "kv": 1, "qk_size": 64, "v_size": 32}}
LISTS = {"width": 8, "gaps": "scattered", "lengths": "per_row", "repeats": True, "sorted": True}
SPARSE = call_of(16, {"with_lse": True, "with_max_logits": True}, lists=LISTS, sinks=[0.5, 1])
BLOCKS = call_of(16, {}, lists={"width": 2, "block_rows": 1, "block_keys": 8, "sorted": True}, causal=True)
BLOCKS["compute"]["requests"] = [{"q_len": 6, "kv_len": 40}]


@pytest.fixture(autouse=True)
def keep_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    yield
    sys.modules.pop("staged", None)


def declare(names):
    """The subjects of one file share their interpreter's imports."""
    Path("staged.py").write_text(MODULE.format(folder=str(Path(__file__).parent), names=[*names]))


def run_with(name, script):
    """Runs a script in this process, with the subject `name` in place of its own."""
    kernels = {"__name__": __name__}
    stage_kernels.declare(kernels, [name])
    lines = Path(script).read_text().splitlines()
    Path("changed.py").write_text("\n".join(one for one in lines if not one.startswith("from staged import")))
    runpy.run_path("changed.py", {"subject": kernels[name]})


def test_right_kernels_pass(command):
    """The scaled one decodes and encodes with ml_dtypes."""
    declare(stage_kernels.KERNELS)
    done = command("check", "staged.py", "--cases", 70, "--jobs=1", "--json")
    assert done.returncode == 0, done.stdout
    covered = [
        "list_gaps list_repeats topk_length_per_row max_logits sinks paged",
        "block_lists topk_length causal paged",
        "scaled_kv append paged packed",
        "rotary_interleaved partial_rotary cache_batch_idx cache_leftpad",
    ]
    for subject, features in zip(json.loads(done.stdout)["subjects"], covered, strict=True):
        assert [name for name in features.split() if not subject["features"].get(name)] == []


def save(*calls):
    Path("case.json").write_text(json.dumps({"format": "attnfuzz-case", "version": 2, "calls": calls}))
    return "case.json"


def test_every_code_and_scale_means_what_ml_dtypes_says(command):
    declare(["scaled"])
    calls = [scaled(name, append=append) for name in FORMATS for append in (False, True)]
    done = command("replay", save(*calls), "--subject", "staged.py", "--json")
    assert done.returncode == 0, done.stdout
    elements = json.loads(done.stdout)["subjects"][0]["elements"]
    assert elements["judged"] == sum(5 * 2 * call["compute"]["heads"]["qk_size"] for call in calls)


# Each fault has the kind of its finding, and words from its cause or else from its message.
FAULTS = {
    "sparse": (
        SPARSE,
        {
            "lengths_ignored": ("wrong-output", "entries past topk_length count too"),
            "ends_at_first_gap": ("wrong-output", "a list ends at its first invalid entry"),
            "repeats_count_once": ("wrong-output", "a key that is listed twice counts once"),
            "sink_in_lse": ("wrong-lse", "the log-sum-exp includes the sink"),
            "unscaled_max_logits": ("wrong-lse", "max_logits, request 0"),
            "raises_on_gaps": ("error", "KeyError: 'a gap'"),
            "crashes_on_gaps": ("crash", "SIGABRT"),
        },
    ),
    "blocks": (BLOCKS, {"first_list_for_all": ("wrong-output", "each row takes its request's first list")}),
    "scaled": (
        scaled("nvfp4", append=True),
        {
            "nibbles_exchanged": ("wrong-output", "the two codes in each byte are exchanged"),
            "first_scale_of_row": ("wrong-output", "every block takes its row's first scale"),
            "coarse_scales": ("wrong-cache", "but its values need at most"),
        },
    ),
    "rotary": (
        rotary(),
        {
            "q_never_advances": ("wrong-output", "every row of Q is rotated for the position of the first"),
            "q_without_pad": ("wrong-output", "Q's positions leave out cache_leftpad"),
            "k_without_pad": ("wrong-cache", "the key is rotated for position 5 instead of 8"),
        },
    ),
}


@pytest.mark.parametrize("kernel", FAULTS)
def test_a_fault_has_its_cause_and_a_script_that_passes_once_it_is_mended(command, kernel):
    call, faults = FAULTS[kernel]
    declare(f"{kernel}__{fault}" for fault in faults)
    done = command("replay", save(call), "--subject", "staged.py", "--json")
    for subject, (kind, words) in zip(json.loads(done.stdout)["subjects"], faults.values(), strict=True):
        (finding,) = subject["findings"]
        causes = finding["explanation"] and finding["explanation"]["causes"]
        assert finding["fault"] == kind and words in (causes[0]["text"] if causes else finding["detail"])
        assert "It shows this fault" in Path(finding["script"]).read_text()
        run_with(kernel, finding["script"])


def script_for(kernel, call, fault, detail=""):
    declare([kernel])
    failure = {"target": f"staged.py:{kernel}", "fault": fault, "detail": detail}
    Path("script.py").write_text(script_of(request_for(call) | failure))
    return "script.py"


@pytest.mark.parametrize("name", FORMATS)
def test_a_script_checks_a_quantised_row_in_each_format(name):
    script = script_for("scaled", scaled(name, append=True), "wrong-cache")
    run_with("scaled", script)
    for fault in ["coarse_scales", "scales_not_written", "codes_off_by_one"]:
        with pytest.raises(AssertionError, match="of [kv] for request 0"):
            run_with(f"scaled__{fault}", script)


@pytest.mark.parametrize("call", [rotary(angles="any"), rotary(PAGED, interleaved=True)])
def test_a_script_checks_a_rotated_key(call):
    script = script_for("rotary", call, "wrong-cache")
    run_with("rotary", script)
    with pytest.raises(AssertionError, match="of the key is"):
        run_with("rotary__k_in_other_pairs", script)


@pytest.mark.parametrize(
    ("name", "call", "buffer"),
    [
        ("sparse__mends_lists_in_place", SPARSE, "indices"),
        ("scaled__old_scale_cleared", scaled("int8", PADDED, append=True), "k_scale"),
        ("scaled__old_scale_cleared", scaled("flashmla_584", append=True), "k"),
        ("scaled__plain_scale_order", scaled("nvfp4_interleaved", append=True), "v_scale"),
    ],
)
def test_a_script_tells_changed_memory_from_appended_rows(name, call, buffer):
    kernel = name.partition("__")[0]
    script = script_for(kernel, call, "changed-input", f"byte 0 of the buffer of {buffer} changed")
    run_with(kernel, script)
    with pytest.raises(AssertionError, match="changed where it must not"):
        run_with(name, script)


def test_a_script_sees_that_max_logits_was_never_written():
    script = script_for("sparse", SPARSE, "wrong-lse")
    run_with("sparse", script)
    with pytest.raises(AssertionError, match="some of max_logits was never written"):
        run_with("sparse__no_max_logits", script)


LIKE_FLASH_MLA = """import torch
def sparse_fwd(q, kv, indices, sm_scale, d_v=512):
    ones = torch.ones(q.shape[:2])
    return q.new_ones(*ones.shape, d_v), 2 * ones, 3 * ones
"""


@pytest.mark.parametrize("with_max_logits", [False, True])
def test_a_script_reads_results_in_the_order_of_their_signature(with_max_logits):
    Path("staged.py").write_text(LIKE_FLASH_MLA)
    call = call_of(64, {"with_lse": True, "with_max_logits": with_max_logits}, lists=LISTS, **ABSORBED)
    Path("script.py").write_text(script_of(request_for(call) | {"target": "staged.py:sparse_fwd"}))
    made = runpy.run_path("script.py")["call"]
    assert (made.out == 1).all() and (made.lse == 3).all()
    assert (made.max_logits == 2).all() if with_max_logits else made.max_logits is None


PER_REQUEST = {"dtype": "e4m3", "k_descale": [0.1, 0.7], "v_descale": 2, "per_request": True}
UNNAMED = {"format": {"code": "uint4", "block": 8, "scale": "fp16", "place": "page_end"}}
STORAGE = [
    SPARSE,
    BLOCKS,
    call_of(16, {"paging": {"page_size": 4}}, lists={"width": 512, "invalid": "huge", "repeats": True}),
    rotary(angles="any"),
    rotary(PADDED | {"form": "bhsd"}),
    rotary(PAGED | {"cache": "vllm_v0"}),
    call_of(16, {}, fp8=PER_REQUEST),
    call_of(16, PAGED, scaled=UNNAMED),
    scaled("int8", {"unused": "nan"}),
    scaled("fp8", PADDED | {"form": "bhsd"}, append=True),
    scaled("mxfp4", PAGED | {"cache": "P2HSD"}),
    scaled("mxfp8", **ABSORBED),
    *(scaled(name, append=True) for name in ("nvfp4_interleaved", "q4_0", "flashmla_584")),
]


@pytest.mark.parametrize("arrays", ["torch", "numpy"])
@pytest.mark.parametrize("call", STORAGE)
def test_a_script_builds_the_tensors_that_the_harness_does(call, arrays):
    assert {"q", "k", "v"} < compare_with_script(call, arrays)


def test_the_scripts_know_the_named_formats_as_the_harness_does():
    for name, parts in NAMED_FORMATS.items():
        call = scaled(name)
        call["compute"]["scaled"]["format"] = parts._asdict()
        assert rehearse(call, "words", lambda made: made.scaled_format) == name
    with pytest.raises(_core.Error, match=", ".join(NAMED_FORMATS) + "(?!,)"):
        _core.check_contract('{"scaled_formats": ["none of them"]}')


LIBRARY = """import torch
def flash_attn_func(q, k, v, causal=False):
    return torch.zeros_like(q)
"""


def test_no_short_script_is_offered_for_a_stage():
    Path("staged.py").write_text(LIBRARY)
    (subject,) = load("staged.py:flash_attn_func")
    dense = {"form": "bshd"}
    assert short_scripts(subject, request_for(call_of(16, dense)))
    calls = [call_of(16, dense | {name: 1}) for name in ("left_pad", "spare_requests")]
    for call in [*calls, call_of(16, dense, lists=LISTS), scaled("int8", dense), rotary(dense)]:
        assert short_scripts(subject, request_for(call)) == []
