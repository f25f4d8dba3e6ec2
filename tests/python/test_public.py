"""Ready subjects on the real libraries. Those whose library is missing are skipped."""

import json
from pathlib import Path

import pytest

import attnfuzz

FAULTS = Path(__file__).parents[2] / "corpus" / "public"


def test_pytorchs_cpu_attention_is_right_with_a_positive_scale():
    contract = {"nonpositive_scale": False, "max_work": 1 << 27}
    subject = attnfuzz.check("torch-cpu", cases=200, jobs=1, device="cpu", contract=contract).result[
        "subjects"
    ][0]
    assert min(subject["features"].values()) > 0


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, marks=pytest.mark.needs(path.parent.name.partition("-")[0]), id=path.stem)
        for path in sorted(FAULTS.glob("*/*.json"))
    ],
)
def test_a_listed_fault_shows_and_its_script_agrees(path, command, run_script):
    """With the versions that docs/public-kernels.md names. A later one may have mended it."""
    done = command("replay", path, "--subject", path.parent.name, "--device", "cpu", "--json")
    assert done.returncode == 1, done.stdout + done.stderr
    (finding,) = json.loads(done.stdout)["subjects"][0]["findings"]
    if finding["fault"] != "crash":
        expected = (
            "AssertionError: out[" if finding["fault"] == "wrong-output" else finding["detail"].split()[1]
        )
        assert expected in run_script(finding["script"]).stderr
