"""The hunt's table and script, and the drafts of reports beside the cases in corpus/public."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

tomllib = pytest.importorskip("tomllib")

ROOT = Path(__file__).parents[2]
FAULTS = ROOT / "corpus" / "public"
ROWS = tomllib.loads((ROOT / "hunt" / "subjects.toml").read_text())


def hunt(*words):
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, ROOT / "hunt" / "hunt.py", *map(str, words)]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_table_has_every_ready_subject_and_names_only_saved_faults(command):
    ready = command("list").stdout.partition("Ready subjects")[2].partition("\n\n")[0]
    assert set(ROWS) == set(re.findall(r"^  (\S+)", ready, re.MULTILINE))
    rows = ROWS | tomllib.loads((ROOT / "hunt" / "further.toml").read_text())
    named = {fault for row in rows.values() for fault in [*row.get("avoids", {}), *row.get("remains", [])]}
    assert named and {fault for fault in named if not (FAULTS / f"{fault}.json").exists()} == set()


def test_runs_add_up_and_a_repeated_seed_counts_once(tmp_path):
    table = tmp_path / "subjects.toml"
    table.write_text('[planner]\ndevice = "cpu"\n')
    for folder, seed, cases in [("a", 1, 50), ("a", 2, 60), ("b", 2, 70)]:
        done = hunt("run", "--table", table, "--seed", seed, "--cases", cases, "--out", tmp_path / folder)
        assert done.returncode == 0, done.stdout + done.stderr
    assert "| `planner` | the CPU back end | 120 | 0 | | |" in hunt("table", tmp_path).stdout
    assert "missing has no hunt.json" in hunt("table", tmp_path, "missing").stderr


def test_a_row_with_flags_is_counted_apart_from_its_subject(tmp_path):
    table = tmp_path / "subjects.toml"
    table.write_text('[planner]\ndevice = "cpu"\n["planner --strict"]\ndevice = "cpu"\n')
    assert hunt("run", "--table", table, "--cases", 50, "--out", tmp_path).returncode == 0
    assert "| `planner --strict` | the CPU back end | 50 | 0 |" in hunt("table", tmp_path).stdout


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ('[planner]\ndevice = "cpu"\navoid.x = {}\n', [], "unknown key avoid"),
        ("[planner]\n", [], "needs a device"),
        ("[planner\n", [], "line 1"),
        ('[planner]\ndevice = "cpu"\n', ["--device", "cuda"], "no row is left"),
    ],
)
def test_a_mistake_in_the_table_is_named(text, flags, words):
    Path("subjects.toml").write_text(text)
    done = hunt("run", "--table", "subjects.toml", *flags)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr


def test_a_subject_that_cannot_be_loaded_gives_no_verdict(tmp_path):
    table = tmp_path / "subjects.toml"
    table.write_text('["./libmissing.so"]\ndevice = "cpu"\n')
    done = hunt("run", "--table", table, "--out", tmp_path)
    assert done.returncode == 2 and "not run" in done.stdout


def test_each_draft_has_a_case_and_a_script_that_does_not_need_attnfuzz():
    drafts = sorted(FAULTS.glob("*/*.md"))
    assert drafts
    for draft in drafts:
        assert draft.with_suffix(".json").exists(), draft
        (script,) = re.findall(r"```python\n(.*?)```", draft.read_text(), re.DOTALL)
        assert "attnfuzz" not in ast.unparse(ast.parse(script)), draft
