"""scripts/check_layers.py, on small trees of files."""

import runpy
from pathlib import Path

import pytest

CHECK = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_layers.py"))


def write(name, *includes):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(f'#include "{header}"\n' for header in includes))


def violations():
    return list(CHECK["violations"](Path.cwd()))


@pytest.fixture(autouse=True)
def tree_with_every_named_path(in_scratch_folder):
    for name in CHECK["NAMED_PATHS"]:
        write(name if Path(name).suffix else f"{name}/empty.hpp")
    assert violations() == []


def test_a_layer_may_use_only_those_below_it():
    write("problem/a.cpp", "support/empty.hpp")
    write("support/b.cpp", "problem/empty.hpp")
    assert violations() == [
        "support/b.cpp may not reach problem/empty.hpp: support/b.cpp -> problem/empty.hpp"
    ]


def test_an_allowed_header_cannot_bring_in_a_forbidden_one():
    write("fuzz/a.hpp", "kernels/empty.hpp", "a.hpp")
    write("driver/b.cpp", "fuzz/a.hpp")
    (found,) = violations()
    assert found.endswith("driver/b.cpp -> fuzz/a.hpp -> kernels/empty.hpp")


@pytest.mark.parametrize("hidden", ["case", "attention/call", "attention/shapes", "tensor/layout"])
def test_the_oracle_cannot_reach_the_layout_indirectly(hidden):
    write("problem/attention/describe.hpp", f"problem/{hidden}.hpp")
    write("oracle/attention/a.cpp", "problem/attention/describe.hpp")
    (found,) = violations()
    assert found.startswith(f"oracle/attention/a.cpp may not reach problem/{hidden}.hpp")


def test_only_an_operations_own_files_and_the_dispatch_may_include_its_headers():
    allowed = ["harness/merge/a.cpp", "harness/operations.cpp", "python/src/merge.cpp"]
    refused = ["harness/attention/a.cpp", "harness/runner.cpp"]
    for name in allowed + refused:
        write(name, "problem/merge/empty.hpp")
    assert [line.split()[0] for line in violations()] == refused


def test_a_path_that_is_gone_fails_the_check():
    Path("problem/tensor/layout.hpp").unlink()
    assert violations() == ["check_layers.py names problem/tensor/layout.hpp, which does not exist"]
