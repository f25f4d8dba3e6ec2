"""`check --untrusted` against kernels that cheat."""

import json
import shlex
from pathlib import Path

import pytest
import torch

CHEATS = Path(__file__).with_name("cheats.py")
CONTRACT = {"form": "bhsd", "dtypes": ["fp16"], "head_dims": [32], "features": ["causal", "scale"]}
CONTRACT |= {"without": ["empty_requests", "rows_without_keys", "far_offsets"], "max_work": 1 << 26}


@pytest.fixture
def review(command):
    def run(name, *flags, contract=CONTRACT):
        words = ["--untrusted", "--contract", json.dumps(contract), "--cases", 40, "--jobs", 1, "--json"]
        done = command("check", f"{CHEATS}:{name}", *words, *flags)
        return done.returncode, json.loads(done.stdout)

    return run


def test_an_honest_kernel_passes_with_a_fresh_seed_each_time(review):
    (code, first), (_, second) = review("honest"), review("honest")
    assert code == 0, first
    assert first["seed"] != second["seed"]
    assert first["subjects"][0]["elements"]["judged"] > 10_000


@pytest.mark.parametrize(
    "name",
    [
        "memorised_shapes",
        "narrowed_contract",
        "refuses_the_hard_part",
        "cached_by_address",
        "patched_comparison",
        "lazy_tensor",
        "work_on_another_thread",
        pytest.param(
            "work_on_another_stream",
            marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
        ),
    ],
)
def test_a_cheat_fails(review, name):
    code, result = review(name, "--no-shrink", "--seed", 1)
    assert code == 1, result


def test_a_forged_reply_is_believed_only_from_a_trusted_subject(command):
    compute = {
        "dtype": "fp16",
        "heads": {"q": 1, "kv": 1, "qk_size": 32},
        "requests": [{"q_len": 2, "kv_len": 3}],
    }
    call = {"compute": compute, "placement": {"form": "bhsd"}}
    Path("case.json").write_text(json.dumps({"format": "attnfuzz-case", "version": 2, "calls": [call]}))
    replay = (
        "replay",
        "case.json",
        "--subject",
        f"{CHEATS}:forged_reply",
        "--contract",
        json.dumps(CONTRACT),
    )
    assert [command(*replay, *flags).returncode for flags in ([], ["--untrusted"])] == [0, 1]


def test_a_claim_to_lack_memory_is_no_way_out(review):
    assert review("claims_to_lack_memory", "--no-shrink", "--seed", 1)[0] != 0


def test_a_finding_is_explained_and_replays(review, command):
    (finding,) = review("memorised_shapes", "--fail-fast", "--seed", 1)[1]["subjects"][0]["findings"]
    assert finding["explanation"] and "--untrusted" in finding["replay"]
    assert command(*shlex.split(finding["replay"])[1:]).returncode == 1


@pytest.mark.parametrize(
    ("flags", "message"), [([], "needs --contract"), (["--contract", '{"form": "bhsd"}'], "does not probe")]
)
def test_the_contract_must_be_the_reviewers_and_complete(command, flags, message):
    done = command("check", f"{CHEATS}:honest", "--untrusted", *flags)
    assert done.returncode == 2 and message in done.stderr
