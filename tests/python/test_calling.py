"""Functions whose parameter names leave something open, and the flags that settle the rest."""

import json
import re
import shlex
from pathlib import Path

import pytest

HERE = Path(__file__).parent
FILE = HERE / "plain_signatures.py"
SMALL = {"dtypes": ["fp16"], "head_dims": [32], "max_work": 1 << 26}


@pytest.fixture
def check(command):
    def run(name, *flags, cases=12, **contract):
        words = ["--cases", cases, "--jobs", 1, "--device", "cpu", "--fail-fast", "--json"]
        done = command("check", f"{FILE}:{name}", "--contract", json.dumps(SMALL | contract), *words, *flags)
        assert done.stdout.startswith("{"), done.stderr
        result = json.loads(done.stdout)
        return (result["subjects"] or [result])[0]

    return run


@pytest.mark.parametrize(
    ("name", "flags", "found"),
    [
        ("heads_first", [], ["layout is bhsd", "top-left"]),
        ("tokens_first", [], ["layout is bshd", "bottom-right"]),
        ("always_causal", [], ["always causal"]),
        ("apply", [], ["bottom-right"]),
        ("Module", ["--set", "version=3"], ["bottom-right"]),
        ("partial", [], ["bottom-right"]),
        ("wrapper", [], ["bottom-right"]),
        ("passes_keywords_on", [], ["bottom-right"]),
        ("operator", [], ["bottom-right"]),
        (
            "odd_names",
            shlex.split("--bind a=q --bind b=k --bind c=v --bind mask_future=causal --set fa_version=3"),
            ["bottom-right"],
        ),
    ],
)
def test_a_right_kernel_passes_and_the_verdict_states_what_was_found(check, name, flags, found):
    result = check(name, *flags)
    assert result["status"] == "pass", result
    assert all(words in " ".join(result["remarks"]) for words in found)
    assert result["features"]["causal"] > 0


def test_a_paged_decode_has_its_cache_layout_and_its_window_found(check):
    result = check("paged_decode", cases=30, page_sizes=[16])
    assert result["status"] == "pass", result
    assert "the cache is PHSD" in " ".join(result["remarks"])
    assert min(result["features"][name] for name in ("window", "gqa", "permuted_pages")) > 0


def test_lengths_that_are_refused_become_a_limit(check):
    result = check("whole_tiles")
    assert result["status"] == "pass", result
    assert (result["contract"]["q_len_multiple"], result["contract"]["kv_len_multiple"]) == (32, 64)


def test_lengths_that_are_wrong_do_not_unless_the_user_says_so(check):
    result = check("drops_the_last_tile", cases=60)
    assert result["status"] == "fail"
    limits = json.loads(re.search(r"--contract '(.*)'", " ".join(result["remarks"]))[1])
    assert limits == {"kv_len_multiple": 64}
    assert check("drops_the_last_tile", **limits)["status"] == "pass"


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("ignores_the_scale", "wrong-output"),
        ("ignores_the_window", "wrong-output"),
        ("loses_a_lone_key", "wrong-output"),
        ("raises_on_a_lone_key", "error"),
        ("fails_when_causal", "error"),
    ],
)
def test_guessing_hides_no_fault_in_what_the_signature_promises(check, name, fault):
    assert [finding["fault"] for finding in check(name, cases=200)["findings"]] == [fault]


def test_a_kernel_that_is_wrong_in_every_layout_needs_one(check, command):
    assert "give --layout" in check("is_no_attention")["trouble"]
    (finding,) = check("is_no_attention", "--layout", "bshd")["findings"]
    assert command(*shlex.split(finding["replay"])[1:]).returncode == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bind", "causal"], "must be PARAMETER=ROLE"),
        (["--bind", "causal=casual"], "did you mean causal?"),
        (["--bind", "nothing=q"], "not one of its parameters"),
        (["--set", "nothing=1"], "not one of its parameters"),
        (["--set", "sm_scale=0.5"], "can only turn it off"),
        (["--layout", "sbhd"], "must be one of thd, bshd, bhsd"),
    ],
)
def test_flags_that_do_not_fit_are_refused(command, flags, message):
    Path("mine.py").write_text("def heads_first(q, k, v, causal, sm_scale): ...")
    done = command("check", "mine.py:heads_first", *flags)
    assert done.returncode == 2 and message in done.stderr, done.stderr


def test_a_value_stays_text(check):
    result = check(
        "odd_names",
        *shlex.split("--bind a=q --bind b=k --bind c=v --set mask_future=False"),
        "--set",
        "fa_version=open('ran', 'w')",
    )
    assert result["status"] != "pass" and not Path("ran").exists()


def test_the_skeleton_works_once_it_is_filled_in(command):
    message = command("check", f"{FILE}:odd_names").stderr
    code = (
        message[message.index("import attnfuzz") :]
        .replace("future=...", "future=call.causal")
        .replace("...", "3")
    )
    code = code.replace(
        "features=[]", 'features=["causal"], dtypes=["fp16"], head_dims=[32], without=["rows_without_keys"]'
    )
    Path("glue.py").write_text(
        f"import sys\nsys.path.append({str(HERE)!r})\nfrom plain_signatures import odd_names\n{code}"
    )
    done = command("check", "glue.py", "--cases", 6, "--jobs", 1)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_gate_file_carries_the_flags(command):
    bind, fixed = ["a=q", "b=k", "c=v", "mask_future=causal"], "fa_version=3"
    flags = [f"--bind={one}" for one in bind] + ["--set", fixed, "--contract", json.dumps(SMALL)]
    Path("odd.json").write_text(command("contract", f"{FILE}:odd_names", *flags).stdout)
    entry = f'name = "{FILE}:odd_names"\ncontract = "odd.json"\nbind = {bind}\nset = "{fixed}"\n'
    Path("attnfuzz.toml").write_text(f"cases = 12\njobs = 1\ncorpus = false\n[[subject]]\n{entry}")
    done = command("gate")
    assert done.returncode == 0, done.stdout + done.stderr
