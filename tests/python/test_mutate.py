import json
import subprocess
import sys
from pathlib import Path

import pytest

from attnfuzz_mutate import NoResult
from attnfuzz_mutate.equivalents import read_equivalents
from attnfuzz_mutate.mutants import mutants_of, shuffled

INCLUDE = Path(__file__).resolve().parents[2] / "harness/include"
BUILD = f"c++ -O1 -shared -fPIC -I '{INCLUDE}' kernel.cpp -o \"$SUBJECT\""

KERNEL = r"""
#include <attnfuzz/subject.h>
#include <math.h>
#include "keys.hpp"

static float* row(const AttnfuzzTensor& t, int64_t token, int64_t head) {
  return (float*)t.data + token * t.strides[0] + head * t.strides[1];
}

static AttnfuzzStatus run(void*, const AttnfuzzCall* c, AttnfuzzReason*) {
  const int *qs = (int*)c->cu_seqlens_q.data, *ks = (int*)c->cu_seqlens_k.data;
  for (int b = 0; b < c->seqused_k.shape[0]; ++b)
    for (int i = qs[b]; i < qs[b + 1]; ++i)
      for (int h = 0; h < c->q.shape[1]; ++h) {
        double top = -1e300, sum = 0, out[8] = {};
        for (int j = ks[b]; is_before(j, ks[b + 1]); ++j) {
          double s = 0;
          for (int d = 0; d < 8; ++d) s += (double)row(c->q, i, h)[d] * row(c->k, j, h)[d] * c->softmax_scale;
          const double fade = exp(top - larger(top, s)), weight = exp(s - larger(top, s));
          top = larger(top, s);
          sum = sum * fade + weight;
          for (int d = 0; d < 8; ++d) out[d] = out[d] * fade + weight * row(c->v, j, h)[d];
        }
        for (int d = 0; d < 8; ++d) row(c->out, i, h)[d] = sum > 0 ? out[d] / sum : 0;
      }
  return ATTNFUZZ_OK;
}

static const AttnfuzzSubject subject{.abi_major = ATTNFUZZ_ABI_MAJOR, .abi_minor = ATTNFUZZ_ABI_MINOR,
    .name = "mine", .device = ATTNFUZZ_CPU,
    .contract = R"({"dtypes": ["fp32"], "head_dims": [8], "features": ["packed"], "max_work": 1000000})",
    .run = run};
const AttnfuzzSubject* attnfuzz_subject(uint32_t index) { return index == 0 ? &subject : nullptr; }
"""
KEYS = """
inline bool is_before(unsigned key, unsigned end) { return key < end; }
inline double larger(double a, double b) { return a + 0.0 < b ? b : a; }
"""


@pytest.fixture
def mutate(tmp_path):
    (tmp_path / "kernel.cpp").write_text(KERNEL)
    (tmp_path / "keys.hpp").write_text(KEYS)

    def run(*words, build=BUILD):
        program = Path(sys.executable).with_name("attnfuzz-mutate")
        command = [program, "keys.hpp", "--build", build, "--subject", "mine.so", "--cases", "30", *words]
        return subprocess.run(command, capture_output=True, text=True)

    return run


def changes(source):
    return {(one.kind, one.old, one.new) for one in mutants_of("a.cu", source.encode())}


def test_every_kind_of_change_is_made():
    source = """
    constexpr int kTile = 64;
    SIMT_KERNEL(32, 1) void f(SIMT_CONSTANT(Args) a) {
      static_assert(kTile > 3);
      const int64_t at = a.k.row_stride - a.head_stride;  // 5 < 6
      if (at < n) __syncthreads();
      simt::wait_copies();
    }"""
    found = changes(source)
    assert found >= {
        ("comparison", "at < n", "at <= n"),
        ("off-by-one", "a.k.row_stride - a.head_stride", "(a.k.row_stride - a.head_stride) + 1"),
        ("swapped-operands", "at < n", "((n) < (at))"),
        ("swapped-stride", "row_stride", "head_stride"),
        ("swapped-stride", "a.k.row_stride", "a.v.row_stride"),
        ("narrowed", "int64_t", "int"),
        ("dropped-wait", "__syncthreads();", ";"),
        ("dropped-wait", "simt::wait_copies();", ";"),
    }
    assert not any(old.isdigit() for _, old, _ in found)


def test_names_and_order_survive_edits_elsewhere(tmp_path):
    def names(source):
        (tmp_path / "keys.hpp").write_bytes(source)
        return [one.name for one in shuffled(tmp_path, ["keys.hpp"], 7)]

    before = names(KEYS.encode())
    assert len(set(before)) == len(before) > 5
    assert names(b"\xef\xbb\xbf// \xe9\n" + KEYS.replace("\n", "\r\n").encode()) == before
    assert [
        name for name in names(b"int f(int a) { return a - 1; }" + KEYS.encode()) if name in before
    ] == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_reasons_are_read_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "list").write_text("# why\r\n\r\n  0123ABCD:\tcafé  \r\n", encoding=encoding, newline="")
    assert read_equivalents(tmp_path / "list") == {"0123abcd": "café"}


@pytest.mark.parametrize(
    ("encoding", "reason"), [("utf-16", "why"), ("utf-16-le", "why"), ("utf-32", "why"), ("cp1252", "café")]
)
def test_reasons_in_another_encoding_are_refused(tmp_path, encoding, reason):
    (tmp_path / "list").write_text(f"0123abcd {reason}\n", encoding=encoding)
    with pytest.raises(NoResult, match="list is not UTF-8 text"):
        read_equivalents(tmp_path / "list")


def test_survivors_are_named_and_can_be_explained(mutate, tmp_path):
    ran = mutate("--json")
    assert ran.returncode == 1, ran.stderr
    by_change = {one["new"]: one for one in json.loads(ran.stdout)["mutants"]}
    assert by_change["key <= end"]["status"] == "caught"
    assert by_change["a + 0.0 <= b"]["status"] == "missed"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["attnfuzz-out", "kernel.cpp", "keys.hpp"]
    assert (tmp_path / "keys.hpp").read_text() == KEYS

    missed = [one["name"] for one in by_change.values() if one["status"] == "missed"]
    reasons = tmp_path / "reasons.txt"
    reasons.write_text("".join(f"{name} Ties do not matter.\n" for name in missed))
    journal = (tmp_path / "attnfuzz-out/mutants.jsonl").read_text()
    assert mutate("--equivalent", reasons).returncode == 0
    assert (tmp_path / "attnfuzz-out/mutants.jsonl").read_text() == journal

    reasons.write_text(reasons.read_text() + f"{by_change['key <= end']['name']} Wishful.\n")
    ran = mutate("--equivalent", reasons)
    assert ran.returncode == 1 and "Listed as equivalent, but caught" in ran.stdout
    reasons.write_text(missed[0])
    assert "reasons.txt:1: must be" in mutate("--equivalent", reasons).stderr


def test_a_build_never_writes_through_a_link(mutate, tmp_path, tmp_path_factory):
    outside = tmp_path_factory.mktemp("objects")
    (tmp_path / "real").mkdir()
    (tmp_path / "real/note").write_text("mine")
    (outside / "loop").symlink_to(outside)
    for name, target in {"near": "real", "far": outside, "include": "."}.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "kernel.cpp").write_text(KERNEL.replace('"keys.hpp"', '"include/keys.hpp"'))
    ran = mutate("--count", "2", "--json", build=f"echo >near/note && echo >far/made && {BUILD}")
    assert "caught" in {one["status"] for one in json.loads(ran.stdout)["mutants"]}, ran.stderr
    assert (tmp_path / "real/note").read_text() == "mine"
    assert not (outside / "made").exists()


@pytest.mark.parametrize("end", ["kill -TERM $$", "exit 1"])
def test_a_build_that_was_cut_short_is_tried_again(mutate, tmp_path, tmp_path_factory, end):
    flag = tmp_path_factory.mktemp("flags") / "cut"
    build = f"if test -e '{flag}' && ! cmp -s keys.hpp '{tmp_path}/keys.hpp'; then {end}; fi; {BUILD}"
    flag.touch()
    assert mutate("--count", "2", build=build).returncode == 2
    flag.unlink()
    ran = mutate("--count", "2", "--json", build=build)
    assert "caught" in {one["status"] for one in json.loads(ran.stdout)["mutants"]}, ran.stderr


def test_no_score_without_a_right_original_that_the_changes_reach(mutate, tmp_path):
    def error(ran):
        assert ran.returncode == 2
        return ran.stderr

    assert "the build fails without any change" in error(mutate(build="false"))
    assert "does not make mine.so" in error(mutate(build="true"))
    elsewhere = BUILD.replace("kernel.cpp", f"'{tmp_path}/kernel.cpp'")
    assert "no mutant changed a library" in error(mutate("--count", "1", build=elsewhere))
    (tmp_path / "keys.hpp").write_text(KEYS.replace("key < end", "key + 1 < end"))
    assert "does not pass its gate without any change" in error(mutate())
